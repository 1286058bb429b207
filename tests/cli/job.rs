//! Launchers and memory, as far as they need no GPU. `tests/ranks.rs` has the rest.

use crate::runs::{QUICK, scratch};

#[test]
fn only_several_ranks_or_gpus_rule_out_the_cpu() {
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
        ("SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_ID=0", "", 0, "device: cpu"),
        ("", "--gpus 1", 1, "every rank needs a GPU"),
        ("", "--gpus 2 --device cpu", 1, "--device cannot be used here: 2 ranks cannot share cpu"),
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
