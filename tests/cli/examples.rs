//! The examples, which `cargo test` builds beside the command.

use std::env::consts::EXE_SUFFIX;
use std::path::Path;
use std::process::Command;

use crate::runs::scratch;
use crate::scratch::{Outcome, Scratch};

fn run_example(scratch: &Scratch, name: &str, arguments: &[&str]) -> Outcome {
    let program = Path::new(env!("CARGO_BIN_EXE_gcnn")).with_file_name("examples").join(format!("{name}{EXE_SUFFIX}"));
    assert!(program.exists(), "run `cargo build --examples` first, or `cargo test` without naming a target");
    let mut command = Command::new(program);
    command.args(arguments).current_dir(scratch.path("")).env("CUDA_VISIBLE_DEVICES", "");
    Outcome::from(command.output().unwrap()).succeeded()
}

#[test]
fn the_job_and_the_scorer_do_what_the_commands_do() {
    let scratch = scratch();
    run_example(&scratch, "train", &["text", "by-example"]);
    scratch.run("train text --out by-command").succeeded();
    assert!(scratch.read("by-example/model.safetensors") == scratch.read("by-command/model.safetensors"));

    let by_example = run_example(&scratch, "score", &["by-example", "text/valid.txt"]).stdout;
    let by_command = scratch.run("score by-command text/valid.txt").succeeded().stdout;
    let logprobs: Vec<&str> = by_command.lines().map(|line| line.split('\t').next().unwrap()).collect();
    assert_eq!((by_example.lines().collect::<Vec<_>>(), logprobs.len()), (logprobs.clone(), 20));

    let endings = run_example(&scratch, "beam_search", &["by-example", "the s3"]).stdout;
    assert!(endings.lines().next().unwrap().contains("v3"), "{endings}");
}

#[test]
fn the_custom_model_learns() {
    let printed = run_example(&Scratch::new(), "custom_model", &[]).stdout;
    let perplexity: f64 = printed.split("perplexity ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    // The best possible is the square root of ten, and guessing gives ten.
    assert!((3.0..3.5).contains(&perplexity), "{printed}");
}
