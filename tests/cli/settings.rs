//! Bases and changes, as the command has them. `tests/library/settings.rs` goes through every pair.

use serde_json::json;

use crate::runs::{QUICK, scratch};
use crate::scratch::Scratch;

fn book() -> Scratch {
    let scratch = Scratch::new();
    let line = |index: usize| format!("Well, W{} met w{} at {index}!\n", index * index % 13, index.pow(3) % 11);
    scratch.write("book.txt", (0..300).map(line).collect::<String>());
    scratch
}

#[test]
fn what_a_run_prints_can_be_passed_back() {
    let scratch = book();
    let flags = "--batch-tokens 1024 --epochs 2";
    for (first, base) in [("gcnn", ""), ("lstm", "--lstm 24,16")] {
        let printed = scratch.run(&format!("train book.txt --out {first} {flags} {base}")).succeeded().stderr;
        let after = |label: &str| {
            printed.split(label).nth(1).unwrap().split_whitespace().next().unwrap().trim_end_matches([',', ')'])
        };
        let labels = [
            ("max-vocab", "vocabulary of "),
            ("parameters", "model: "),
            ("embed", "embedding "),
            ("layers", "layers "),
            ("cutoffs", "cutoffs "),
            ("batch-tokens", "batch: "),
            ("window", "windows of "),
            ("optimizer", "update: "),
            ("epochs", "stop: after epoch "),
        ];
        let mut repeated: Vec<String> = labels.map(|(flag, label)| format!("--{flag} {}", after(label))).into();
        let named = ["lr", "hold", "warmup", "momentum", "betas", "clip", "dropout", "seed"];
        repeated.extend(named.map(|flag| format!("--{flag} {}", after(&format!(" {flag} ")))));
        scratch.run(&format!("train book.txt --out {first}-again {}", repeated.join(" "))).succeeded();
        let [model, again] = ["", "-again"].map(|suffix| scratch.read(&format!("{first}{suffix}/model.safetensors")));
        assert!(model == again, "{repeated:?}");
    }
}

#[test]
fn a_rate_of_the_papers_optimizer_ends_at_once_with_the_upgrade_step() {
    let scratch = book();
    scratch.write("unread.txt", b"\xff");
    scratch.run("train unread.txt --lr 1").refused("add --preset small");
    scratch.run("train unread.txt --lr 0.5 --layers [(16,2)]").refused("add --preset small");
    assert!(!scratch.path("runs").exists());
    scratch.run("train book.txt --lr 1 --preset small --dry-run").succeeded();
    scratch.run("train book.txt --lr 1 --optimizer nesterov --dry-run").succeeded();
}

#[test]
fn like_repeats_a_run_with_its_data_its_tokenizer_and_its_start() {
    let scratch = book();
    scratch.run("train book.txt --out first --tokenizer words --lowercase --steps 3 --lr 0.01 --gate gtu").succeeded();
    scratch.run("train book.txt --out tuned --init first --steps 3").succeeded();
    for run in ["first", "tuned"] {
        scratch.run(&format!("train --like {run} --out {run}-again")).succeeded();
        assert!(
            scratch.read(&format!("{run}/model.safetensors"))
                == scratch.read(&format!("{run}-again/model.safetensors"))
        );
    }
    // A job script may outlive the run that it names.
    std::fs::rename(scratch.path("tuned"), scratch.path("moved")).unwrap();
    scratch.run("train --like tuned --out tuned-again --resume --steps 4").succeeded();

    scratch.run("train book.txt --out subwords --steps 1").succeeded();
    scratch.write("splits/train.txt", scratch.read("book.txt"));
    assert_eq!(scratch.run("train splits --like subwords --dry-run --json").record()["tokenizer"], "bpe");
    scratch.run("train --like first --preset small").refused("a run has one base");
    scratch.run("train --like splits").refused("is not a run");
    scratch.edit("book.txt", "at 7!", "at seven!");
    scratch.run("train --like first").refused("that run's data has changed");
}

#[test]
fn a_dry_run_counts_what_would_be_trained_and_writes_nothing() {
    let scratch = scratch();
    let plan = scratch.run(&format!("train text --dry-run {QUICK}")).record();
    assert!(!scratch.path("runs").exists());
    let multiply_adds = 8 * 16 + 2 * (3 * 16 * 32) + 16 * 8 + 8 * 22;
    assert_eq!((&plan["multiply_adds"], &plan["settings"]["layers"]), (&json!(multiply_adds), &json!("[(16,3)]*2")));
    assert_eq!(scratch.run(&format!("train text --steps 1 {QUICK}")).record()["parameters"], plan["parameters"]);
}

#[test]
fn a_setting_that_would_do_nothing_is_refused() {
    let scratch = scratch();
    scratch.write("bare/train.txt", scratch.read("text/train.txt"));
    scratch.run("train bare --valid-every 5").refused("--valid-every cannot be used here: it needs validation text");
    scratch.run("train text --mode sentence --window 64").refused("--window cannot be used here");
    scratch.run("train text --preset lstm-small --cutoffs 9 --no-weight-norm").refused("--weight-norm cannot be used");
    // An LSTM reads that many tokens again before each piece of a long line.
    scratch.run("train text --mode sentence --window 64 --lstm 8 --dry-run").succeeded();
}

#[test]
fn the_text_that_was_held_out_can_be_evaluated() {
    let scratch = book();
    let trained = scratch.run("train book.txt --out run --steps 3 --json").record();
    let evaluated = scratch.run("eval run book.txt --split valid --json").record();
    crate::scratch::assert_close(&evaluated["bits_per_byte"], &trained["bits_per_byte"], 1e-4);
}

/// The text comes through a pipe, so the process is still alive when it has tokenised most of it.
#[cfg(target_os = "linux")]
#[test]
fn one_thread_is_one_thread_in_all() {
    use std::io::Write;
    use std::process::Stdio;

    let scratch = book();
    let text = scratch.read("book.txt").repeat(2500);
    for (variable, flags, is_alone) in [("1", "", true), ("3", "--threads 1", true), ("1", "--threads 3", false)] {
        let mut command = scratch.command(&format!("train - --tokenizer words --steps 1 {flags}"));
        let mut child =
            command.env("OMP_NUM_THREADS", variable).stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(&text).unwrap();
        let threads = std::fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().count();
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(threads == 1, is_alone, "{variable}, {flags}: {threads}");
    }
}
