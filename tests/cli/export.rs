//! `gcnn export`. `python/tests` reads its files with PyTorch and transformers, and
//! `tests/fixtures/check_export.py` with fairseq.

use serde_json::Value;

use crate::runs::scratch;
use crate::scratch::{Scratch, assert_close};

const TRAIN: &str = "train text --preset small --embed 8 --batch-tokens 64 --steps 3 --threads 1";

fn scores(scratch: &Scratch, model: &str, text: &str) -> Value {
    let records = scratch.run(&format!("score {model} {text} --precision f32 --json")).records();
    records.iter().map(|record| record["token_logprobs"].clone()).collect()
}

#[test]
fn an_imported_model_leaves_and_comes_back_unchanged() {
    let scratch = Scratch::with_model();
    scratch.run("export model --to fairseq --out out").succeeded();
    assert_eq!(scratch.read("out/dict.txt"), scratch.read("dict.txt"));
    scratch.run("import out/checkpoint.pt out/dict.txt --out again").succeeded();
    assert!(scratch.read("again/model.safetensors") == scratch.read("model/model.safetensors"));

    let before = scratch.read("out/checkpoint.pt");
    scratch.run("export again --to fairseq --out out").refused("exists already");
    assert!(scratch.read("out/checkpoint.pt") == before);
}

#[test]
fn ties_missing_normalisation_and_other_tokens_keep_their_scores() {
    for (flags, import_flags) in [
        ("--layers [(16,3)]+[(12,2,0),(20,1,2)] --tied --mode sentence", ""),
        ("--layers [(16,3)]*2 --no-weight-norm --cutoffs 8", ""),
        // Without a step, the embedding's row for <pad> is still zero.
        ("--layers [(16,3)] --tied --lr 0", ""),
        ("--layers [(16,3)] --tokenizer chars", "--tokenizer chars"),
        ("--layers [(16,3)] --tokenizer bpe", "--tokenizer out/tokenizer.json"),
    ] {
        let scratch = scratch();
        scratch.run(&format!("{TRAIN} --out run {flags}")).succeeded();
        scratch.run("export run --to fairseq --out out").succeeded();
        scratch.run(&format!("import out/checkpoint.pt out/dict.txt --out again {import_flags}")).succeeded();
        assert_close(&scores(&scratch, "again", "text/valid.txt"), &scores(&scratch, "run", "text/valid.txt"), 1e-4);
        assert_eq!(scratch.json("again/config.json")["mode"], scratch.json("run/config.json")["mode"]);
    }
}

#[test]
fn what_fairseq_cannot_compute_is_refused_by_name() {
    for (flags, cause) in [
        ("--lstm 8", "no LSTM layers"),
        ("--layers [P(8,2)]", "no projected blocks"),
        ("--layers [(8,2)] --gate gtu", "no gtu gate"),
    ] {
        let scratch = scratch();
        scratch.run(&format!("{TRAIN} --out run {flags}")).succeeded();
        scratch.run("export run --to fairseq --out out").refused(cause);
        assert!(!scratch.path("out").exists());
    }
}

#[test]
fn a_folder_for_transformers_is_a_model_too() {
    let scratch = scratch();
    scratch.run(&format!("{TRAIN} --out run --layers [R(8,2)] --tied --cutoffs 8")).succeeded();
    scratch.run("export run --to transformers --out out").succeeded();
    assert_eq!(scores(&scratch, "out", "text/valid.txt"), scores(&scratch, "run", "text/valid.txt"));
    scratch.run("train text --init out --steps 1 --threads 1 --out tuned").succeeded();
    scratch.run("export tuned --to transformers --out out").refused("exists already");
    scratch.run("export run --to transformers --out tuned").refused("exists already");

    std::fs::remove_file(scratch.path("out/vocabulary.json")).unwrap();
    scratch.run("score out text/valid.txt").refused("save the tokenizer there too");
    std::fs::write(scratch.path("out/config.json"), r#"{"model_type": "gpt2"}"#).unwrap();
    scratch.run("score out text/valid.txt").refused(r#"is a "gpt2" model"#);
}
