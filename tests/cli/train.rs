use std::fs;
use std::io::{BufRead, BufReader};
use std::path::MAIN_SEPARATOR;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::runs::{QUICK, metrics, scratch, snapshot};
use crate::scratch::Scratch;

fn recipe(scratch: &Scratch, run: &str) -> Value {
    scratch.json(&format!("{run}/recipe.json"))["recipe"].take()
}

#[test]
fn with_no_arguments_it_learns_the_built_in_corpus() {
    let scratch = Scratch::new();
    let record = scratch.run("train --json").record();
    let [found, best] = ["valid_perplexity", "best_perplexity"].map(|key| record[key].as_f64().unwrap());
    assert!(found > best && found < 1.15 * best, "{record}");
    assert_eq!(record["run"], format!("runs{MAIN_SEPARATOR}1"));
    assert_eq!(scratch.run("train --steps 1 --json").record()["run"], format!("runs{MAIN_SEPARATOR}2"));
}

#[test]
fn a_run_is_a_model_with_its_recipe_metrics_and_curve() {
    let scratch = scratch();
    let record = scratch.run(&format!("train text --out run --epochs 2 --lr 0.5 --warmup 2 {QUICK}")).record();
    assert_eq!((&record["steps"], &record["resumed_from"]), (&json!(16), &Value::Null));
    let evaluation = scratch.run("eval run text/valid.txt --json").record();
    assert_eq!(evaluation["perplexity"], record["valid_perplexity"]);

    let (validations, steps): (Vec<_>, Vec<_>) =
        metrics(&scratch, "run").into_iter().partition(|line| line["epoch"].is_u64());
    let column = |lines: &[Value], key: &str| lines.iter().map(|line| line[key].as_f64().unwrap()).collect::<Vec<_>>();
    assert_eq!(column(&steps, "step"), (1..=16).map(f64::from).collect::<Vec<_>>());
    assert_eq!(column(&steps, "lr")[..3], [0.25, 0.5, 0.5]);
    assert!(column(&steps, "loss")[15] < column(&steps, "loss")[0]);
    assert!(column(&steps, "grad_norm")[0] > 0.1 && column(&steps, "tokens_per_second")[15] > 0.0);
    assert_eq!([column(&validations, "step"), column(&validations, "epoch")], [[8.0, 16.0], [1.0, 2.0]]);
    assert_eq!(validations[1]["valid_perplexity"], record["valid_perplexity"]);

    let recipe = recipe(&scratch, "run");
    assert_eq!([&recipe["lr"], &recipe["momentum"], &recipe["dropout"]], [&json!(0.5), &json!(0.99), &json!(0.2)]);
    assert_eq!(String::from_utf8(scratch.read("run/loss.svg")).unwrap().matches("<circle").count(), 2);
}

#[test]
fn prepared_data_trains_as_its_text_does_and_the_seed_matters() {
    let scratch = scratch();
    scratch.run("prepare --train text/train.txt --valid text/valid.txt --out data").succeeded();
    let [text, data, reseeded] = [("text", 1), ("data", 1), ("data", 2)].map(|(data, seed)| {
        scratch.run(&format!("train {data} --out {data}{seed} --seed {seed} --steps 50 {QUICK}")).record()
    });
    assert_eq!(text["steps"], 50, "--steps alone overrides the preset's five epochs");
    assert_eq!(text["valid_perplexity"], data["valid_perplexity"]);
    assert_ne!(data["valid_perplexity"], reseeded["valid_perplexity"]);
}

#[test]
fn one_file_is_prose_and_gets_a_size_and_a_length() {
    let scratch = Scratch::new();
    let line = |index: usize| format!("Well, w{} met w{}!\n", index * index % 13, index.pow(3) % 11);
    scratch.write("book.txt", (0..60).map(line).collect::<String>() + "hapax\n");
    let outcome = scratch.run("train book.txt --out run --threads 1").succeeded();
    assert!(outcome.stderr.contains("stop: after epoch 40\n"), "{outcome:#?}");
    assert!(outcome.stdout.contains("validation perplexity"), "{outcome:#?}");
    let scored = scratch.feed("score run --json", "Well, hapax!\n").record();
    // The common word is one subword, and the one that occurs once is spelled in bytes.
    assert_eq!(scored["words"], json!(["ĠWell", ",", "Ġ", "h", "a", "p", "a", "x", "!", "</s>"]));
    assert_eq!(scored["oov"], 0);
    scratch.run("train book.txt --out words --steps 1 --tokenizer words").succeeded();
    let scored = scratch.feed("score words --json", "Well, hapax!\n").record();
    assert_eq!((&scored["tokens"], &scored["oov"]), (&json!(5), &json!(1)));
}

#[test]
fn init_takes_a_models_shape_vocabulary_and_weights() {
    let scratch = scratch();
    let base = scratch.run(&format!("train text --out base --epochs 2 {QUICK}")).record();
    scratch.write("other/train.txt", "o1 v2 zebra the the the the\n");
    scratch.write("other/valid.txt", scratch.read("text/valid.txt"));
    let tuned = scratch.run("train other --init base --out tuned --steps 1 --lr 0 --json").record();
    assert_eq!((&tuned["valid_perplexity"], &tuned["parameters"]), (&base["valid_perplexity"], &base["parameters"]));
    assert_eq!(scratch.run("train other --out tuned --resume --steps 2 --json").record()["resumed_from"], 1);

    scratch.run("prepare --train other/train.txt --out foreign").succeeded();
    scratch.run("train foreign --init base").refused("vocabulary");
    scratch.run("train text --init base --embed 4").refused("the model has a shape of its own: its embed is 8, not 4");
    assert!(!scratch.path("runs").exists());
}

#[test]
fn bad_input_is_refused_and_leaves_no_run() {
    let scratch = scratch();
    scratch.write("empty.txt", "\n");
    scratch.write("latin.txt", b"fine\ncaf\xe9\n");
    let no_gpu = scratch.run("train --device cuda").refused("").stderr.trim_end().to_owned();
    scratch.write("unvalidated/train.txt", "a b\n");
    scratch.write("untrained/valid.txt", "a b\n");
    for (arguments, cause) in [
        ("missing.txt", "missing.txt"),
        ("empty.txt", "empty.txt"),
        ("latin.txt", "latin.txt: line 2"),
        ("untrained", "neither train.txt"),
        ("latin.txt --cutoffs 10,5", "out of order"),
        ("text --preset small --cutoffs 5,500", "past the vocabulary"),
        ("text --init text", "is not a model"),
        // The text is never read, and the cause depends on the build and the machine.
        ("latin.txt --device cuda", &no_gpu),
        ("--lowercase", "--lowercase cannot be used here: it applies to text"),
        ("unvalidated --patience 2", "needs validation text"),
        ("text --precision int8", "int8 is only for scoring"),
        ("text --lr -1", "learning rate"),
        ("text --lr nan", "learning rate"),
        ("text --dropout 1", "dropout"),
        ("text --momentum 1.5", "momentum"),
        ("text --epochs 0", "--epochs"),
        ("text --log-every 0", "--log-every"),
        ("text --batch-tokens 99999999", "--batch-tokens"),
    ] {
        scratch.run(&format!("train {arguments}")).refused(cause);
        scratch.run(&format!("train {arguments} --out runs/deep/run")).refused(cause);
        assert!(!scratch.path("runs").exists(), "{arguments}");
    }
    scratch.run("train text --layers [(16,3]").misused("--layers");
    scratch.run("train text --resume").misused("required");
}

#[test]
fn nothing_is_trained_over() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 1 {QUICK}")).succeeded();
    scratch.run("prepare --train text/train.txt --out data").succeeded();
    for name in ["config.json", "model.safetensors", "vocabulary.json"] {
        scratch.write(&format!("model/{name}"), scratch.read(&format!("run/{name}")));
    }
    for (out, flags, cause) in [
        ("run", "", "already holds a run"),
        ("model", "", "already holds a model"),
        ("model", "--resume", "already holds a model"),
        ("data", "--resume", "already holds vocabulary.json"),
    ] {
        let before = snapshot(&scratch, out);
        scratch.run(&format!("train text --out {out} {flags} {QUICK}")).refused(cause);
        assert!(snapshot(&scratch, out) == before, "{out} {flags}");
    }
    scratch.write("kitchen/recipe.json", "three eggs");
    scratch.run("train text --out kitchen").refused("recipe.json");
    scratch.run("train text --out kitchen --resume").refused("recipe.json");
    assert_eq!(scratch.read("kitchen/recipe.json"), b"three eggs");
    scratch.run("train text --out text/train.txt").refused("is a file");
    fs::remove_file(scratch.path("run/checkpoint.safetensors")).unwrap();
    scratch.run("train text --out run").refused("--init");
    scratch.run("train text --out run --resume").refused("--init");
}

#[test]
fn a_run_is_locked_for_as_long_as_its_process_lives() {
    let scratch = scratch();
    let arguments = format!("train text --out run --resume {QUICK}");
    let mut child = scratch.command(&format!("{arguments} --epochs 1000000")).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    let started = notes.any(|line| line.unwrap().starts_with("run: "));
    let second = scratch.run(&format!("{arguments} --steps 1"));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(started);
    second.refused("another job is training into it");
    scratch.run(&format!("{arguments} --steps 1")).succeeded();
}

#[test]
fn divergence_ends_with_a_message_and_leaves_the_folder_free() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --lr 1e38 --clip 0 {QUICK}")).refused("training has diverged");
    assert!(!scratch.path("run/model.safetensors").exists() && metrics(&scratch, "run").len() >= 8);
    scratch.run(&format!("train text --out run --steps 2 {QUICK}")).succeeded();
    let steps: Vec<Value> = metrics(&scratch, "run").iter().map(|line| line["step"].clone()).collect();
    assert_eq!(steps, [1, 2, 2]);
}

#[test]
fn a_diverged_resume_names_the_rate_and_how_to_go_on() {
    let scratch = scratch();
    scratch.run(&format!("train text --out run --steps 16 {QUICK}")).succeeded();
    let failed = scratch.run("train text --out run --resume --steps 60 --lr 500 --clip 0");
    failed.refused("at a learning rate of 500").refused("the run keeps step 16, so --resume with a lower --lr");
}

#[test]
fn a_run_says_how_long_it_will_take_and_why_it_stopped() {
    let scratch = scratch();
    let outcome = scratch.run(&format!("train text --out run --steps 400 --valid-every 1 --lr 0 {QUICK}")).succeeded();
    assert!(outcome.stderr.contains("time: about "), "{outcome:#?}");
    assert!(outcome.stderr.contains("stopped: the learning rate has fallen too far to matter"), "{outcome:#?}");
}
