//! `--optimizer`, its flags, and projected blocks.

use serde_json::{Value, json};

use crate::runs::{QUICK, assert_same_run, metrics, scratch, snapshot};

const PROJECTED: &str =
    "--preset small --embed 8 --layers [P(16,3,12)]*2 --window 16 --batch-tokens 64 --log-every 1 --json";
const LSTM: &str = "--preset small --embed 8 --lstm 16 --window 8 --batch-tokens 64 --log-every 1 --json";

#[test]
fn each_learns_at_its_own_defaults_and_resumes_to_the_same_bits() {
    for (optimizer, shape) in [("adamw", QUICK), ("muon", QUICK), ("muon", PROJECTED), ("muon", LSTM)] {
        let scratch = scratch();
        let flags = format!("{shape} --optimizer {optimizer} --accumulate 2");
        scratch.run(&format!("train text --out whole --epochs 8 {flags}")).succeeded();
        scratch.run(&format!("train text --out parts --epochs 1 {flags}")).succeeded();
        scratch.run("train text --out parts --epochs 8 --resume").succeeded();
        assert_same_run(&scratch, ["whole", "parts"]);
        let losses: Vec<f64> = metrics(&scratch, "whole").iter().filter_map(|line| line["loss"].as_f64()).collect();
        assert!(losses[losses.len() - 1] < losses[0] - 0.3, "{flags}: {losses:?}");
    }
}

#[test]
fn a_flag_that_would_have_no_effect_is_refused_by_name() {
    let scratch = scratch();
    for (flags, cause) in [
        ("--optimizer adamw --momentum 0.9", "--momentum cannot be used here"),
        ("--betas 0.9,0.99", "--betas cannot be used here"),
        ("--optimizer nesterov --table-lr-scale 2", "--table-lr-scale cannot be used here"),
        ("--hold 0.5", "--hold cannot be used here"),
        ("--schedule linear --hold 1", "--hold must be"),
        ("--optimizer muon --betas 0.9,1", "--betas must be"),
        ("--optimizer muon --table-lr-scale -1", "--table-lr-scale must be"),
    ] {
        scratch.run(&format!("train text --out run {QUICK} {flags}")).refused(cause);
        assert!(!scratch.path("run").exists(), "{flags}");
    }
}

#[test]
fn a_run_keeps_its_optimizer_and_fine_tuning_may_change_it() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 2 --optimizer muon {QUICK}")).succeeded();
    let before = snapshot(&scratch, "run");
    let resume = "train text --out run --resume --steps 4 --optimizer adamw";
    scratch.run(resume).refused(r#"another optimiser: its optimizer is "muon", not "adamw""#);
    assert!(snapshot(&scratch, "run") == before);

    scratch.run("train text --init run --out tuned --steps 1 --optimizer nesterov").succeeded();
    let recipe = &serde_json::from_slice::<Value>(&scratch.read("tuned/recipe.json")).unwrap()["recipe"];
    assert_eq!([&recipe["optimizer"], &recipe["lr"]], [&json!("nesterov"), &json!(0.1)]);
}

#[test]
fn a_new_projected_block_is_the_identity_and_a_trained_one_scores_in_int8() {
    let scratch = scratch();
    let loss = |run: &str, flags: &str| {
        scratch.run(&format!("train text --out {run} --optimizer muon {PROJECTED} {flags}")).succeeded();
        ["f32", "int8"].map(|precision| {
            let evaluation = scratch.run(&format!("eval {run} text/valid.txt --precision {precision} --json"));
            evaluation.record()["loss"].as_f64().unwrap()
        })
    };
    let [untrained, _] = loss("new", "--steps 1 --lr 0");
    let [exact, rounded] = loss("trained", "--epochs 8");
    assert!(exact < untrained - 0.3 && (rounded - exact).abs() < 0.01, "{untrained}, {exact}, {rounded}");

    // With blocks that add nothing, a word's score depends only on the word before it.
    scratch.write("lines.txt", "the s1 v1\ns2 s1 v1\n");
    let scores = scratch.run("score new lines.txt --json").records();
    assert_eq!(scores[0]["token_logprobs"][2], scores[1]["token_logprobs"][2]);
}
