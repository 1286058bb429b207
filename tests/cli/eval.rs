use gcnn::data::{Dataset, PrepareOptions, Vocabulary};

use crate::scratch::{Scratch, assert_close};

/// Prepares `text.txt` as both the training and the test split.
fn prepare(scratch: &Scratch, out: &str, vocabulary: Option<&str>) {
    let mut options = PrepareOptions::new([scratch.path("text.txt")]);
    options.test = Some(scratch.path("text.txt"));
    options.vocabulary = vocabulary.map(|from| Vocabulary::open(scratch.path(from), None).unwrap().into());
    Dataset::prepare(&options, scratch.path(out), |_| {}).unwrap();
}

#[test]
fn text_stdin_and_shards_give_fairseqs_perplexity_at_any_batch_size() {
    let scratch = Scratch::with_model();
    prepare(&scratch, "data", Some("model"));
    let expected = scratch.json("expected.json");
    let oov = scratch.run("info data --json").record()["splits"]["test"]["oov"].clone();
    assert_ne!(oov, 0);
    for (flag, mode) in [("", "stream"), ("--mode sentence", "sentence")] {
        for source in ["text.txt", "text.txt --batch-tokens 1", "- --batch-tokens 17", "data", "data --split train"] {
            let command = format!("eval model {source} {flag} --precision f32 --json");
            let found = scratch.feed(&command, scratch.read("text.txt")).record();
            assert_eq!((&found["tokens"], &found["oov"]), (&expected["tokens"], &oov), "{command}");
            assert_close(&found["perplexity"], &expected[format!("{mode}_perplexity")], 1e-3);
            assert_close(&found["loss"].as_f64().unwrap().exp().into(), &found["perplexity"], 1e-9);
        }
    }
    let text = scratch.run("eval model text.txt --mode sentence --precision f32").succeeded().stdout;
    assert!(text.starts_with("perplexity 37.77"), "{text}");
}

#[test]
fn many_unknown_words_get_a_warning() {
    let scratch = Scratch::with_model();
    assert!(!scratch.run("eval model text.txt").succeeded().stderr.contains("<unk>"));
    assert!(scratch.feed("eval model -", "SOLU TAMO limo").succeeded().stderr.contains("2 of 3 words"));
}

#[test]
fn bad_input_is_refused_before_the_model_loads() {
    let scratch = Scratch::with_model();
    prepare(&scratch, "data", Some("model"));
    prepare(&scratch, "other", None);
    scratch.write("empty.txt", "");
    scratch.write("blank.txt", "\n \n");
    scratch.write("latin1.txt", b"solu\ncaf\xe9\n");
    for (arguments, cause) in [
        ("absent.txt", "absent.txt: "),
        ("empty.txt", "empty.txt: is empty"),
        ("blank.txt", "blank.txt: is empty"),
        ("latin1.txt", "latin1.txt: line 2 is not UTF-8"),
        ("other", "another vocabulary"),
        ("data --split valid", "has no valid split"),
        ("text.txt --split test", "text.txt: has no test split"),
        ("model", "model: is a folder without any text"),
        ("text.txt --batch-tokens 0", "--batch-tokens must be 1 to"),
    ] {
        let outcome = scratch.run(&format!("eval model {arguments}")).refused(cause);
        assert_eq!((outcome.stdout.as_str(), outcome.stderr.lines().count()), ("", 1), "{outcome:?}");
    }
    scratch.run("eval model -").refused("stdin: is empty");
}
