//! Signals, launchers and memory, as far as they need no GPU. `tests/ranks.rs` has the rest.

use crate::runs::{QUICK, scratch};

#[cfg(unix)]
#[test]
fn a_signal_saves_and_exits_with_its_number() {
    use std::process::{Command, Stdio};

    use crate::runs::{await_a_step, metrics};

    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let scratch = scratch();
        let arguments = |run: &str, steps: u64| format!("train text --out {run} --resume --steps {steps} {QUICK}");
        let mut command = scratch.command(&arguments("run", 1_000_000));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        await_a_step(&scratch, "run", &mut child);
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");

        let step = metrics(&scratch, "run").last().unwrap()["step"].as_u64().unwrap();
        assert_eq!(scratch.run(&arguments("run", step + 3)).record()["resumed_from"], step);
        scratch.run(&arguments("whole", step + 3)).succeeded();
        assert!(scratch.read("run/checkpoint.safetensors") == scratch.read("whole/checkpoint.safetensors"));
    }
}

#[test]
fn only_a_launcher_or_gpus_rules_out_the_cpu() {
    let scratch = scratch();
    let run = |environment: &str, flags: &str| {
        let mut command = scratch.command(&format!("train text --steps 1 {QUICK} {flags}"));
        let output = command.envs(environment.split(' ').filter_map(|pair| pair.split_once('='))).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    let sbatch = "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0";
    for (environment, flags, code, message) in [
        (sbatch, "", 0, "device: cpu"),
        ("RANK=0 WORLD_SIZE=1", "--device cpu", 0, "device: cpu"),
        (&format!("{sbatch} SLURM_STEP_ID=0"), "", 1, "every rank needs a GPU"),
        ("RANK=0 WORLD_SIZE=1", "", 1, "every rank needs a GPU"),
        ("", "--gpus 1", 1, "every rank needs a GPU"),
        ("", "--gpus 2 --device cpu", 1, "2 ranks cannot share --device cpu"),
        ("", "--gpus 0", 2, "--gpus"),
        ("", "--accumulate 0", 1, "--accumulate must be at least 1"),
    ] {
        let outcome = run(environment, flags);
        assert!(outcome.0 == code && outcome.1.contains(message), "{environment} {flags}: {outcome:?}");
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_allocated() {
    let scratch = scratch();
    let outcome = scratch.run("train text --out run --layers [(16384,16)]*200");
    outcome.refused("MB of memory, and this machine has").refused("make the model smaller with --preset");
    assert!(!scratch.path("run").exists());
}
