//! The committed sample of each stored format, which every later build must open.

use std::fs;

use serde_json::{Value, json};

use crate::runs::metrics;
use crate::scratch::{Scratch, assert_close, fixture};

fn scratch() -> Scratch {
    samples("version-1", ["data", "run", "prose"])
}

fn samples(version: &str, folders: [&str; 3]) -> Scratch {
    let scratch = Scratch::new();
    for folder in folders {
        for entry in fixture(version).join(folder).read_dir().unwrap().map(Result::unwrap) {
            scratch.write(&format!("{folder}/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
    }
    scratch.write("text/train.txt", "a b c\nb c a\nc a b\n");
    scratch
}

#[test]
fn a_prepared_folder_and_a_model_of_version_1_score_as_they_did() {
    let scratch = scratch();
    let info = scratch.run("info data --json").record();
    let splits = json!({"train": {"tokens": 12, "lines": 3, "oov": 0}, "valid": {"tokens": 4, "lines": 1, "oov": 1}});
    assert_eq!((&info["vocab_size"], &info["splits"]), (&json!(7), &splits));
    let scored = scratch.feed("score run --oov unk --precision f32 --json", "a b z").record();
    assert_eq!(scored["words"], json!(["a", "b", "<unk>", "</s>"]));
    assert_close(&scored["token_logprobs"], &json!([-1.972_681, -1.969_074, -2.260_326, -1.499_639]), 1e-4);
    assert_close(&scratch.run("eval run data --precision f32 --json").record()["loss"], &json!(1.925_430), 1e-4);
}

/// The losses are those of the command that made the sample, with `--steps 4`.
#[test]
fn a_run_of_version_1_goes_on_as_it_did() {
    let scratch = scratch();
    assert_eq!(
        scratch.run("train text --out run --resume --steps 4 --precision f32 --json").record()["resumed_from"],
        2
    );
    let losses: Vec<Value> = metrics(&scratch, "run").iter().map(|line| line["loss"].clone()).collect();
    assert_close(&losses[2..].into(), &json!([1.747_016, 2.121_387]), 1e-4);
}

/// This text has all that is now read in another way: markers, loose accents, and a line too long to hold out.
#[test]
fn a_run_of_version_1_finds_its_prose_again() {
    let scratch = scratch();
    scratch.write(
        "book.txt",
        format!("{{\"a\n{}{}\n", "<s> cafe\u{301} a b </s>\ncafé b, a\n".repeat(40), "a b ".repeat(900)),
    );
    scratch.write("other.txt", "café b, a\n".repeat(200));
    scratch.run("train other.txt --out prose --resume --steps 3").refused("the training text differs");
    for (flags, step) in [("", 2), ("--min-count 2", 3)] {
        let resumed = scratch.run(&format!("train book.txt --out prose --resume --steps {} {flags} --json", step + 1));
        assert_eq!(resumed.stderr.contains("the epoch starts again"), step == 2);
        assert_eq!(resumed.record()["resumed_from"], step);
    }
    // It knows both forms as words of their own.
    let words = scratch.feed("score prose --json", "cafe\u{301} café").record()["words"].take();
    assert_eq!(words, json!(["cafe\u{301}", "café", "</s>"]));
}

/// Resuming reads the recipe only of a run that has nothing else yet.
#[test]
fn a_recipe_of_version_1_marks_a_run() {
    let scratch = scratch();
    scratch.write("begun/recipe.json", scratch.read("run/recipe.json"));
    let recipe: gcnn::train::Recipe = serde_json::from_value(scratch.json("run/recipe.json")["recipe"].take()).unwrap();
    assert_eq!((recipe.window, recipe.steps, recipe.momentum), (4, Some(2), 0.99));
    scratch.run("train text --out begun --resume --steps 1 --embed 4 --layers [(4,2)]").succeeded();
}

/// The losses are those that the same commands gave in one go.
#[test]
fn runs_of_version_2_go_on_by_their_own_commands() {
    let scratch = samples("version-2", ["data", "run", "lstm"]);
    scratch.write("text/valid.txt", "a b z\n");
    scratch.write(
        "book.txt",
        (0..200).map(|i| format!("w{} and w{}, then w{}.\n", i % 17, i * i % 5, i % 3)).collect::<String>(),
    );
    let evaluation = scratch.run("eval lstm data --precision f32 --json").record();
    assert_close(&json!([evaluation["loss"], evaluation["bits_per_byte"]]), &json!([1.880_199, 4.319_435]), 1e-4);
    assert_close(
        &scratch.run("compare run lstm --out old.svg --json").records()[1]["valid_perplexity"],
        &json!(6.5548),
        1e-3,
    );
    scratch.run("train text --like lstm --out again").succeeded();
    assert_close(&metrics(&scratch, "again")[1]["loss"], &json!(1.948_392), 1e-4);

    let blocks = "--layers [P(4,2)] --optimizer muon --schedule constant --mode sentence --window 8 --batch-tokens 64";
    for (run, command, expected) in [
        // The preset had no scan and no cutoffs then.
        ("run", format!("book.txt --preset ptb-fast {blocks} --tokenizer words"), [3.226_257, 3.230_008]),
        ("lstm", "text --lstm 4 --lr 1 --batch-tokens 4 --window 2".to_owned(), [1.788_598, 1.746_902]),
    ] {
        let command = format!("train {command} --embed 4 --log-every 1 --precision f32 --out {run} --resume --steps 4");
        assert!(!scratch.run(&command).succeeded().stderr.contains("the epoch starts again"));
        let losses: Vec<Value> = metrics(&scratch, run).iter().filter_map(|line| line.get("loss").cloned()).collect();
        assert_close(&losses[2..].into(), &json!(expected), 1e-4);
    }
}
