use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::runs::{QUICK, assert_same_run, scratch, snapshot};

#[test]
fn more_epochs_end_as_an_unbroken_run_does_and_omitted_flags_come_from_the_checkpoint() {
    let scratch = scratch();
    let flags = format!("--lr 0.7 --seed 5 --max-vocab 18 {QUICK}");
    scratch.run(&format!("train text --out whole --epochs 4 {flags}")).succeeded();
    let first = scratch.run(&format!("train text --out parts --epochs 1 --resume {flags}")).record();
    let second = scratch.run("train text --out parts --epochs 4 --resume --embed 8 --json").record();
    assert_eq!(
        [&first["resumed_from"], &second["resumed_from"], &second["steps"]],
        [&Value::Null, &json!(8), &json!(32)]
    );
    assert_same_run(&scratch, ["whole", "parts"]);

    let before = snapshot(&scratch, "parts");
    let third = scratch.run("train text --out parts --resume --json").record();
    assert_eq!((&third["resumed_from"], &third["valid_perplexity"]), (&json!(32), &second["valid_perplexity"]));
    assert!(snapshot(&scratch, "parts") == before);
}

#[test]
fn a_tied_model_that_remembers_resumes_and_stays_tied() {
    let scratch = scratch();
    let flags = "--preset small --tied --cutoffs 5 --embed 8 --layers [R(16,2)] --batch-tokens 64 --log-every 1 --valid-every 2";
    scratch.run(&format!("train text --out whole --steps 4 {flags}")).succeeded();
    scratch.run(&format!("train text --out parts --steps 2 {flags}")).succeeded();
    scratch.run("train text --out parts --steps 4 --resume --tied=false").refused("its tied is true, not false");
    scratch.run("train text --out parts --steps 4 --resume").succeeded();
    assert_same_run(&scratch, ["whole", "parts"]);
    assert_eq!(scratch.run("info parts --json").record()["tied"], true);
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_same_bits() {
    let scratch = scratch();
    let arguments = |out: &str| format!("train text --out {out} --resume --steps 120 --save-every 3 {QUICK}");
    scratch.run(&arguments("whole")).succeeded();
    let logged = || fs::read_to_string(scratch.path("killed/metrics.jsonl")).map_or(0, |text| text.lines().count());
    let staged = || snapshot(&scratch, "killed").into_keys().filter(|name| name.starts_with(".partial-")).count();
    for round in 0..20 {
        let mut child =
            scratch.command(&arguments("killed")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // The moment within a step or a save is left to chance.
        while logged() <= 5 * round && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_micros(300));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        if scratch.path("killed/config.json").exists() {
            scratch.run("info killed").succeeded();
        }
        // One save stages a model's three files together.
        assert!(staged() <= 3, "half-written files pile up");
    }
    assert!(scratch.run(&arguments("killed")).record()["resumed_from"].is_u64());
    assert_same_run(&scratch, ["whole", "killed"]);
}

#[test]
fn a_resumed_run_removes_what_a_killed_one_had_half_written() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 2 {QUICK}")).succeeded();
    scratch.write("run/.partial-gcnn-empty", "");
    scratch.write("run/.partial-gcnn-begun", "half");
    scratch.run("train text --out run --resume --steps 4").succeeded();
    assert!(!snapshot(&scratch, "run").into_keys().any(|name| name.starts_with(".partial-")));
}

#[test]
fn other_data_shapes_and_batches_are_refused_by_name() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 2 {QUICK}")).succeeded();
    let [train, valid] = ["train", "valid"].map(|name| scratch.read(&format!("text/{name}.txt")));
    for (folder, texts) in [("new-train", [&valid, &valid]), ("new-valid", [&train, &train])] {
        scratch.write(&format!("{folder}/train.txt"), texts[0]);
        scratch.write(&format!("{folder}/valid.txt"), texts[1]);
    }
    let before = snapshot(&scratch, "run");
    for (arguments, cause) in [
        ("", "give the same DATA again"),
        ("new-train", "the training text differs"),
        ("new-valid", "the validation text differs"),
        ("text --embed 12", "another shape: its embed is 8, not 12"),
        ("text --tied --cutoffs none", "another shape"),
        ("text --preset tiny", "another shape"),
        ("text --lstm 16", "its layers"),
        ("text --batch-tokens 32", "its batch-tokens is 64, not 32"),
        ("text --seed 2", "its seed is 1, not 2"),
    ] {
        scratch.run(&format!("train {arguments} --out run --resume --steps 4")).refused(cause);
        assert!(snapshot(&scratch, "run") == before, "{arguments}");
    }
}

#[test]
fn a_damaged_checkpoint_is_refused() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 2 {QUICK}")).succeeded();
    let whole = scratch.read("run/checkpoint.safetensors");
    let mut altered = whole.clone();
    altered[whole.len() - 9] ^= 1;
    for bytes in [&whole[..whole.len() - 1], &altered, &[], &scratch.read("run/model.safetensors")] {
        scratch.write("run/checkpoint.safetensors", bytes);
        scratch.run("train text --out run --resume --steps 4").refused("checkpoint.safetensors");
    }
    scratch.write("run/checkpoint.safetensors", whole);
    scratch.edit("run/checkpoint.safetensors", "gcnn_checksum_1", "something_else_");
    scratch.run("train text --out run --resume --steps 4").refused("checkpoint.safetensors: is damaged or was edited");
}
