//! No text of a folder is left out in silence, and what is held out is not trained on.

use serde_json::json;

use crate::real_files::gzip;
use crate::scratch::Scratch;

#[test]
fn every_text_is_read_or_named() {
    // Each file has one line. The last column is what a warning must name.
    for (files, train_lines, valid_lines, warning) in [
        ("letters.txt sea-stories.txt night-train.txt test-pilot.txt", 4, 0, ""),
        ("license-to-kill.txt readme-first.txt README.md LICENSE", 2, 0, ""),
        ("book.txt chat.log", 1, 0, "not read: corpus/chat.log"),
        ("train.txt train1.txt train_news.txt", 3, 0, ""),
        ("train-0.txt train-1.txt.gz", 2, 0, ""),
        ("train/a.txt train/b.txt valid.txt notes.txt", 2, 1, "not read: corpus/notes.txt"),
        ("train.txt validation-00000-of-00002.txt validation-00001-of-00002.txt", 1, 2, ""),
        ("train-00000-of-00003.txt train-00002-of-00003.txt", 2, 0, "missing number 1"),
    ] {
        let scratch = Scratch::new();
        for name in files.split(' ') {
            scratch
                .write(&format!("corpus/{name}"), if name.ends_with(".gz") { gzip(b"a b\n") } else { b"a b\n".into() });
        }
        let outcome = scratch.run("prepare --train corpus --out data --json");
        let stderr = outcome.stderr.clone();
        let splits = outcome.record()["splits"].take();
        let lines = ["train", "valid"].map(|split| splits[split]["lines"].as_u64().unwrap_or(0));
        assert_eq!(lines, [train_lines, valid_lines], "{files}");
        assert!(stderr.contains(&format!("corpus/{}", files.split(' ').next().unwrap())), "{stderr}");
        assert!(stderr.contains(warning) && stderr.contains("warning") != warning.is_empty(), "{stderr}");
    }
}

#[test]
fn files_and_folders_are_scored_in_order_whatever_their_other_fields() {
    let scratch = Scratch::with_model();
    for (name, context) in [("first", json!("limo")), ("shards/9", json!({"url": 1})), ("shards/10", json!(null))] {
        scratch.write(&format!("{name}.jsonl"), json!({"name": name, "text": "solu", "context": context}).to_string());
    }
    let outcome = scratch.run("score model first.jsonl shards");
    assert!(outcome.stderr.contains("shards/9.jsonl, shards/10.jsonl"), "{outcome:#?}");
    let scores = outcome.records();
    assert_eq!(scores.iter().map(|score| &score["name"]).collect::<Vec<_>>(), ["first", "shards/9", "shards/10"]);
    assert!(scores.iter().all(|score| score["logprob"] == scores[0]["logprob"]));
    assert_eq!(scratch.run("score model first.jsonl --brief").record()["logprob"], scores[0]["logprob"]);
}

#[test]
fn what_is_held_out_is_new_and_about_a_twentieth() {
    let scratch = Scratch::new();
    // Each line has a word of its own, which is unknown unless training has that line.
    let passage: String = (0..100).map(|line| format!("this is the line that has the word w{line}\n")).collect();
    scratch.write("repeated/book.txt", passage.repeat(5));
    let valid =
        &scratch.run("prepare --train repeated --tokenizer whitespace --out 1 --json").record()["splits"]["valid"];
    assert!(valid["lines"].as_u64() > Some(9) && valid["oov"] == valid["lines"], "{valid}");

    let letters =
        |seed: usize| -> String { (0..15_000).map(|at| ['A', 'C', 'G', 'T'][at * at / (seed + 7) % 4]).collect() };
    scratch.write("genes/all.txt", (0..4).map(|gene| format!(">gene{gene}\n{}\n", letters(gene))).collect::<String>());
    let splits = &scratch.run("prepare --train genes --tokenizer chars --out 2 --json").record()["splits"];
    assert!((2500..3500).contains(&splits["valid"]["tokens"].as_u64().unwrap()), "{splits}");
}
