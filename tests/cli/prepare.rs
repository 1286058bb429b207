use serde_json::json;

use crate::scratch::Scratch;

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("a.txt", "the cat sat\n\nthe dog\n");
    scratch.write("b.txt", "The cat, the end");
    scratch.write("valid.txt", "the bird <unk>\n");
    scratch
}

#[test]
fn every_line_and_word_is_counted() {
    let record = scratch().run("prepare --train a.txt b.txt --valid valid.txt --test a.txt --out data --json").record();
    let splits = json!({
        "train": {"tokens": 13, "lines": 4, "oov": 0},
        "valid": {"tokens": 4, "lines": 1, "oov": 1},
        "test": {"tokens": 8, "lines": 3, "oov": 0},
    });
    assert_eq!(record, json!({"vocab_size": 4 + 7, "splits": splits}));
}

#[test]
fn flags_shape_the_vocabulary() {
    let scratch = scratch();
    let cases = [
        ("--tokenizer words --lowercase", 6, 0),
        ("--tokenizer words --lowercase --min-count 2", 2, 4),
        ("--max-vocab 5", 1, 6),
    ];
    for (index, (flags, words, oov)) in cases.into_iter().enumerate() {
        let record = scratch.run(&format!("prepare --train a.txt b.txt --out {index} --json {flags}")).record();
        assert_eq!(
            (&record["vocab_size"], &record["splits"]["train"]["oov"]),
            (&json!(4 + words), &json!(oov)),
            "{flags}"
        );
    }
    let reused = scratch.feed("prepare --train - --vocab 0 --out reused --json", "THE DOG, END").record();
    assert_eq!(reused, json!({"vocab_size": 10, "splits": {"train": {"tokens": 5, "lines": 1, "oov": 0}}}));
    scratch.write("dict.txt", "zebra 9\n");
    let foreign = scratch.run("prepare --train a.txt --vocab dict.txt --out foreign").succeeded();
    assert!(foreign.stdout.contains("5 unknown") && foreign.stderr.contains("<unk>"), "{foreign:#?}");
}

#[test]
fn bad_input_is_refused_and_leaves_nothing() {
    let scratch = scratch();
    scratch.write("empty.txt", "");
    scratch.write("latin.txt", b"fine\ncaf\xe9\n");
    scratch.run("prepare --train a.txt --out first").succeeded();
    for (arguments, cause) in [
        ("--train missing.txt", "missing.txt"),
        ("--train empty.txt", "empty.txt"),
        ("--train a.txt latin.txt", "latin.txt: line 2"),
        ("--train a.txt --valid latin.txt", "latin.txt: line 2"),
        ("--train a.txt --max-vocab 4", "--max-vocab"),
        ("--train a.txt --vocab first --lowercase", "tokenizer"),
    ] {
        scratch.run(&format!("prepare --out new/data {arguments}")).refused(cause);
        assert!(!scratch.path("new").exists(), "{arguments}");
    }
    scratch.run("prepare --train a.txt --out new --vocab first --min-count 2").misused("--min-count");
    let shard = scratch.read("first/train.shard");
    scratch.run("prepare --train b.txt --out first").refused("already holds data");
    assert_eq!(scratch.read("first/train.shard"), shard);
}

#[test]
fn an_edited_size_is_refused() {
    let scratch = Scratch::with_model();
    scratch.feed("prepare --train text.txt --valid - --vocab model --out data", "solu tamo\n").succeeded();
    scratch.edit("data/dataset.json", "\"bytes\": 10,", "\"bytes\": 90,");
    scratch.run("eval model data").refused("dataset.json: is damaged");
}
