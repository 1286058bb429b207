//! Signals to a run that is training.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, c_int};

use crate::runs::{QUICK, await_a_step, metrics, scratch};

/// Whatever started the tests may itself ignore the signal.
fn with_action(command: &mut Command, signal: c_int, action: libc::sighandler_t) {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        });
    }
}

fn send(child: &Child, signal: c_int) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

#[test]
fn a_signal_saves_and_exits_with_its_number() {
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU] {
        let code = 128 + signal;
        let scratch = scratch();
        let arguments = |run: &str, steps: u64| {
            format!("train text --out {run} --resume --steps {steps} --schedule constant {QUICK}")
        };
        let mut command = scratch.command(&arguments("run", 1_000_000));
        with_action(&mut command, signal, libc::SIG_DFL);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        await_a_step(&scratch, "run", &mut child);
        send(&child, signal);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");

        let step = metrics(&scratch, "run").last().unwrap()["step"].as_u64().unwrap();
        assert_eq!(scratch.run(&arguments("run", step + 3)).record()["resumed_from"], step);
        scratch.run(&arguments("whole", step + 3)).succeeded();
        assert!(scratch.read("run/checkpoint.safetensors") == scratch.read("whole/checkpoint.safetensors"));
    }
}

#[test]
fn a_hangup_that_was_ignored_stays_ignored() {
    let scratch = scratch();
    let mut command = scratch.command(&format!("train text --out run --steps 1000000 --schedule constant {QUICK}"));
    with_action(&mut command, SIGHUP, libc::SIG_IGN);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    await_a_step(&scratch, "run", &mut child);
    send(&child, SIGHUP);
    let logged = || scratch.read("run/metrics.jsonl").iter().filter(|&&byte| byte == b'\n').count();
    let at_the_hangup = logged();
    while logged() < at_the_hangup + 20 {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(1));
    }
    send(&child, SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(128 + SIGTERM));
}

/// The run is stuck writing to a pipe that nobody reads, so only a second Ctrl-C can end it.
#[test]
fn a_second_interrupt_ends_the_process_at_once() {
    let scratch = scratch();
    let arguments = format!("train text --out run --steps 1000000 --valid-every 1 --schedule constant {QUICK}");
    let (reader, writer) = std::io::pipe().unwrap();
    let mut filler = writer.try_clone().unwrap();
    let mut child = scratch.command(&arguments).stdout(Stdio::null()).stderr(writer).spawn().unwrap();
    let mut notes = BufReader::new(reader).lines();
    assert!(notes.any(|line| line.unwrap().starts_with("run: ")));
    thread::spawn(move || std::io::copy(&mut std::io::repeat(b' '), &mut filler));
    while child.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(200));
        send(&child, SIGINT);
    }
    assert_eq!(child.wait().unwrap().code(), Some(128 + SIGINT));
}
