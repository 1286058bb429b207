//! `--time`. No test here depends on how fast the machine is.

use serde_json::Value;

use crate::runs::{QUICK, metrics, scratch, snapshot};
use crate::scratch::Scratch;

fn recipe(scratch: &Scratch, run: &str) -> Value {
    scratch.json(&format!("{run}/recipe.json"))["recipe"].take()
}

#[test]
fn the_time_becomes_steps_of_a_schedule_that_ends_and_is_never_fitted_again() {
    let scratch = scratch();
    let command = format!("train text --out run --time 500ms --resume {QUICK}");
    let trained = scratch.run(&command).record();
    let fitted = recipe(&scratch, "run");
    assert_eq!([&fitted["steps"], &fitted["epochs"]], [&trained["steps"], &Value::Null]);
    assert_eq!(fitted["schedule"], "linear");
    let last_rate = metrics(&scratch, "run").iter().rev().find_map(|line| line["lr"].as_f64()).unwrap();
    assert!(last_rate * fitted["steps"].as_f64().unwrap() < 1.7, "{last_rate}");

    let before = snapshot(&scratch, "run");
    assert_eq!(scratch.run(&command).record()["resumed_from"], trained["steps"]);
    scratch.run("train text --out run --resume --time 2s").refused("the run was fitted to 0.5 s");
    assert!(snapshot(&scratch, "run") == before);

    // A run that was killed before its first checkpoint starts again with the same fit, and reaches the same bits.
    scratch.write("again/recipe.json", scratch.read("run/recipe.json"));
    scratch.run("train text --out again --resume").succeeded();
    assert!(scratch.read("again/model.safetensors") == scratch.read("run/model.safetensors"));
}

#[test]
fn a_small_text_does_not_fill_a_long_time() {
    let scratch = scratch();
    let trained = scratch.run("train text --out run --time 1h --json").record();
    // Forty epochs of two steps, which differ a little in size.
    assert!((79..=80).contains(&trained["steps"].as_u64().unwrap()), "{trained}");
    // However short the time, there is a model.
    assert_eq!(scratch.run("train text --out hurried --time 1ns --json").record()["steps"], 1);
}

#[test]
fn a_second_length_is_refused() {
    let scratch = scratch();
    scratch.run("train text --time 1m --epochs 2").refused("--time cannot be used here");
    scratch.run("train text --time 0s").refused("--time must be above 0");
    scratch.run("train text --time 10").misused("90s, 10m or 1h30m");
    scratch.run(&format!("train text --out run --steps 1 {QUICK}")).succeeded();
    scratch.run("train text --out run --resume --time 1m").refused("the run has a length already");
}
