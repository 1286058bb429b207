//! `gcnn rescore`.

use std::io::Write;

use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close};

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// Two utterances whose lines take turns. By `am` alone the first lines win.
fn with_lists() -> Scratch {
    let scratch = Scratch::with_model();
    let hypothesis = |utt: Value, am: f64, cost: f64, text| json!({"utt": utt, "am": am, "cost": cost, "text": text});
    let records = [
        hypothesis(json!("a"), -1.0, 9.0, "one too three four five"),
        hypothesis(json!(7), -1.0, 9.0, "six"),
        hypothesis(json!("a"), -2.0, 1.0, "one two three"),
        hypothesis(json!(7), -3.0, 1.0, "six seven eight"),
        hypothesis(json!("a"), -4.0, 5.0, "one two three four"),
    ];
    scratch.write("nbest.jsonl", lines(records));
    scratch.write("said.txt", "a one two three four\n7 six seven eight\n");
    scratch
}

#[test]
fn shared_prefixes_give_the_scores_of_separate_lines() {
    let scratch = Scratch::with_model();
    let text = String::from_utf8(scratch.read("text.txt")).unwrap();
    let words: Vec<&str> = text.split_whitespace().take(30).collect();
    // Each forks from the others at another place. Some are equal, some empty, and some have a context.
    let hypothesis = |index: usize| {
        let text = [&words[..index % 25], &["qzx", words[index % 4]][..index % 3]].concat().join(" ");
        json!({"utt": index, "text": text, "context": if index % 5 == 4 { words[27..].join(" ") + "\n" } else { "".into() }})
    };
    scratch.write("nbest.jsonl", lines((0..90).map(hypothesis)));
    let logprobs = |command: &str| -> Value {
        let records = scratch.run(&format!("{command} --precision f32 --json")).records();
        records.iter().map(|record| record["logprob"].clone()).collect()
    };
    let expected = logprobs("score model nbest.jsonl");
    for batch_tokens in [1, 7, 16_000] {
        let found = logprobs(&format!("rescore model nbest.jsonl --weights gcnn=1 --batch-tokens {batch_tokens}"));
        assert_close(&found, &expected, 1e-3);
    }
    let unspelled = logprobs("rescore model nbest.jsonl --weights gcnn=1 --oov unk");
    assert_close(&unspelled, &logprobs("score model nbest.jsonl --oov unk"), 1e-3);
}

#[test]
fn weights_choose_and_references_count_the_errors() {
    let scratch = with_lists();
    let best = |weights: &str| scratch.run(&format!("rescore model nbest.jsonl --weights {weights}")).succeeded();
    assert_eq!(best("am=1,gcnn=0").stdout, "a one too three four five\n7 six\n");
    assert_eq!(best("am=1,cost=-1,gcnn=0").stdout, "a one two three\n7 six seven eight\n");
    assert_eq!(best("am=1,length=2,gcnn=0").stdout, "a one too three four five\n7 six seven eight\n");
    assert_eq!(best("am=1,gcnn=1").stdout, "a one two three\n7 six\n");
    assert!(best("am=1").stderr.contains("none for gcnn"));

    // The first pass has a substitution, an insertion and two deletions, and the choice one deletion.
    let records = scratch.run("rescore model nbest.jsonl --weights cost=-1 --references said.txt --json").records();
    assert_eq!([&records[0]["rank"], &records[0]["score"]], [&json!(2), &json!(-1.0)]);
    let rates = ["word_error_rate", "first_pass_word_error_rate", "oracle_word_error_rate"];
    assert_close(&json!(rates.map(|key| &records[2][key])), &json!([1.0 / 7.0, 4.0 / 7.0, 0.0]), 1e-12);
}

#[test]
fn tuned_weights_find_the_telling_score_and_are_taken_back() {
    let scratch = Scratch::with_model();
    // `cost` is lowest for the right hypothesis, `noise` says nothing, and `fixed` never differs.
    let hypothesis = |index: usize| {
        let is_right = index % 4 == index / 4 % 4;
        let noise = (index * index * 7 % 13) as f64;
        let cost = f64::from(!is_right) * 1000.0 + (index % 7) as f64 * 100.0;
        json!({"utt": index / 4, "fixed": 0.1, "cost": cost, "noise": noise, "text": format!("w{}", index % 4)})
    };
    let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    compressed.write_all(lines((0..160).map(hypothesis)).as_bytes()).unwrap();
    scratch.write("nbest.gz", compressed.finish().unwrap());
    scratch.write("said.jsonl", lines((0..40).map(|utt| json!({"utt": utt, "text": format!("w{}", utt % 4)}))));

    let rescore = |flags: &str| scratch.run(&format!("rescore model nbest.gz --references said.jsonl --json {flags}"));
    let tuned = rescore("--scores fixed,cost,noise --tune").records();
    assert_eq!([&tuned[40]["word_error_rate"], &tuned[40]["first_pass_word_error_rate"]], [0.0, 0.75]);
    let weights = tuned[40]["weights"].as_str().unwrap();
    assert!(weights.starts_with("fixed=0,cost=-1,noise="), "{weights}");
    assert_eq!(rescore(&format!("--weights {weights}")).records(), tuned);

    // Scores that only mark a hypothesis as hopeless change neither the weights nor the choices.
    let hopeless = |cost| format!(r#"{{"utt": 0, "fixed": 0.1, "cost": {cost}, "noise": 1, "text": "w9"}}"#);
    scratch.write("nbest.gz", lines((0..160).map(hypothesis)) + &["9e9", "-Infinity", "null"].map(hopeless).join("\n"));
    assert_eq!(rescore("--scores fixed,cost,noise --tune").records()[40], tuned[40]);
}

#[test]
fn errors_are_counted_by_character_and_on_normalised_text() {
    let scratch = Scratch::with_model();
    for (said, heard, flag, rates) in [
        ("人人 生来 自由", "人人 生而 自由", "", [1.0 / 6.0, 1.0 / 6.0]),
        ("solu tamo", "Solu, tamu.", "", [1.0, 4.0 / 9.0]),
        ("solu tamo", "Solu, tamu.", "--normalize", [0.5, 1.0 / 9.0]),
    ] {
        scratch.write("said.txt", format!("a {said}"));
        let command = format!("rescore model - --weights gcnn=1 --references said.txt --json {flag}");
        let records = scratch.feed(&command, lines([json!({"utt": "a", "text": heard, "start": 1.5})])).records();
        assert_eq!([&records[0]["text"], &records[0]["start"]], [&json!(heard), &json!(1.5)]);
        assert_close(&json!([records[1]["word_error_rate"], records[1]["character_error_rate"]]), &json!(rates), 1e-9);
    }
}

#[test]
fn references_may_be_saved_as_on_windows_and_count_without_hypotheses() {
    let scratch = with_lists();
    scratch.write("saved.txt", "\u{feff}a\tone  two three four \r\n\r\nextra words\r\n7 six seven eight");
    let rescore =
        |file: &str| scratch.run(&format!("rescore model nbest.jsonl --weights gcnn=1 --json --references {file}"));
    let saved = rescore("saved.txt");
    assert!(saved.stderr.contains(r#"1 of the references have no hypotheses and count as deleted, such as "extra""#));
    let [saved, clean] = [saved, rescore("said.txt")].map(|outcome| outcome.records());
    assert_eq!(saved[..2], clean[..2]);
    for key in ["errors", "reference_words"] {
        assert_eq!(saved[2][key], clean[2][key].as_u64().unwrap() + 1);
    }
}

#[test]
fn what_is_missing_is_named() {
    let scratch = with_lists();
    scratch.write("short.txt", "a one\n");
    scratch.write("twice.txt", "a one\n7 six\na two\n");
    scratch.write("long.txt", format!("a {}\n7 six", "one ".repeat(40_000)));
    scratch.write("same.txt", "a x x x x x x\n7 y y y\n");
    scratch.write("spaced.jsonl", lines([json!({"utt": "a b", "am": 1, "text": "x"})]));
    scratch.write("wordless.txt", "a\n7\n");
    scratch.write("nameless.jsonl", lines([json!({"am": 1, "text": "x"})]));
    scratch.write("null.jsonl", lines([json!({"utt": "a", "am": "high", "text": "x"})]));
    scratch.write("empty.jsonl", "\n");
    for (arguments, cause) in [
        ("nbest.jsonl --weights ngram=1", r#"line 1 has no "ngram", only ["utt", "am", "cost", "text"]"#),
        ("nbest.jsonl --weights am=1 --scores am,cost", r#"the score "cost" has no weight"#),
        ("nbest.jsonl --weights am=1,cost=1 --scores am", r#""cost" has a weight, and is not among"#),
        ("nbest.jsonl --weights am=1e308", r#"scores of "a" are too large"#),
        ("nbest.jsonl --scores am,length --tune --references said.txt", r#""length" is a score that rescoring adds"#),
        ("nbest.jsonl --weights am=1 --references short.txt", r#"no reference for the utterance "7""#),
        ("nbest.jsonl --weights am=1 --references twice.txt", r#"line 3 repeats the utterance "a""#),
        ("nbest.jsonl --weights am=1 --references long.txt", "past the limit of 20000 words"),
        ("nbest.jsonl --scores am --tune --references same.txt", "no choice"),
        ("spaced.jsonl --weights am=1", r#""a b" is not one word"#),
        ("nbest.jsonl --weights am=1 --references wordless.txt", "has no words"),
        ("nameless.jsonl --weights am=1", r#"line 1 has no "utt""#),
        ("null.jsonl --weights am=1", r#"line 1 has a "am" that is not a number"#),
        ("empty.jsonl --weights am=1", "is empty"),
        ("said.txt --weights am=1", "line 1 is not a JSON object"),
    ] {
        assert_eq!(scratch.run(&format!("rescore model {arguments}")).refused(cause).stdout, "");
    }
    for (flags, cause) in [
        ("--weights am", r#""am" has no number"#),
        ("--weights am=nan", r#""am" has no number"#),
        ("--weights am=1,am=2", r#""am" has two weights"#),
    ] {
        scratch.run(&format!("rescore model nbest.jsonl {flags}")).misused(cause);
    }
    for (flags, needed) in [("", "--weights"), ("--tune --scores am", "--references")] {
        assert!(scratch.run(&format!("rescore model nbest.jsonl {flags}")).misused("required").stderr.contains(needed));
    }
}
