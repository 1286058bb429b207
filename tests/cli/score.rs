use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close};

const SCORE: &str = "score model --precision f32";

fn logprobs(record: &Value) -> &[Value] {
    record["token_logprobs"].as_array().unwrap()
}

fn spawn(scratch: &Scratch, flags: &str) -> Child {
    let mut command = scratch.command(&format!("{SCORE} {flags}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn both_modes_give_fairseqs_scores_at_any_batch_size() {
    let scratch = Scratch::with_model();
    let expected = scratch.json("expected.json");
    let sentences = expected["sentence_logprobs"].as_array().unwrap().iter();
    let sentences: Value = sentences.flat_map(|line| line.as_array().unwrap().clone()).collect();
    for (flag, expected) in [("", &sentences), ("--mode stream", &expected["stream_logprobs"])] {
        for tokens in [1, 7, 8192] {
            let scores =
                scratch.run(&format!("{SCORE} text.txt {flag} --oov unk --batch-tokens {tokens} --json")).records();
            assert_eq!(scores.len(), 40);
            assert_close(&scores.iter().flat_map(logprobs).cloned().collect(), expected, 1e-4);
        }
    }
}

#[test]
fn every_line_gets_one_result_as_text_or_json() {
    let scratch = Scratch::with_model();
    let input = "solu zzz <unk> tamo\n\n \nlimo";
    let records = scratch.feed(&format!("{SCORE} --json"), input).records();
    assert_eq!(records[0]["words"], json!(["solu", "<unk>", "<unk>", "tamo", "</s>"]));
    let text = scratch.feed(SCORE, input).succeeded().stdout;
    let counts: Vec<&str> = text.lines().map(|line| line.split_once('\t').unwrap().1).collect();
    assert_eq!(counts, ["5\t1", "1\t0", "1\t0", "2\t0"]);
    for (line, record) in text.lines().zip(&records) {
        let sum: f64 = logprobs(record).iter().map(|logprob| logprob.as_f64().unwrap()).sum();
        assert_close(&record["logprob"], &sum.into(), 1e-5);
        assert_close(&line.split('\t').next().unwrap().parse().unwrap(), &sum.into(), 1e-5);
    }
    assert_eq!(scratch.run(SCORE).succeeded().stdout, "");
}

#[test]
fn ids_pass_through() {
    let scratch = Scratch::with_model();
    let plain = scratch.feed(SCORE, "solu tamo\nlimo\n\n\n").succeeded().stdout;
    let expected: String =
        ["a-1", "é\"2", "c", ""].iter().zip(plain.lines()).map(|(id, line)| format!("{id}\t{line}\n")).collect();
    let input = "\u{feff}a-1 solu tamo\r\n  é\"2\tlimo\nc\n\n";
    assert_eq!(scratch.feed(&format!("{SCORE} --ids"), input).succeeded().stdout, expected);
    assert_eq!(scratch.feed(&format!("{SCORE} --ids --json"), input).records()[1]["id"], "é\"2");
}

#[test]
fn no_eos_leaves_out_the_last_token_only() {
    let scratch = Scratch::with_model();
    for mode in ["sentence", "stream"] {
        let command = format!("{SCORE} --json --mode {mode}");
        let [with, without] =
            ["", "--no-eos"].map(|flag| scratch.feed(&format!("{command} {flag}"), "solu tamo\n\nlimo\n").records());
        assert_eq!((without.len(), &without[1]["logprob"], &without[1]["tokens"]), (3, &json!(0.0), &json!(0)));
        for (with, without) in with.iter().zip(&without) {
            assert_close(&without["token_logprobs"], &logprobs(with).split_last().unwrap().1.into(), 1e-5);
        }
    }
}

#[test]
fn a_context_is_read_but_not_scored() {
    let scratch = Scratch::with_model();
    let expected = scratch.json("expected.json");
    let text = String::from_utf8(scratch.read("text.txt")).unwrap();
    let lines: Vec<&str> = text.lines().collect();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let mut input = String::new();
    for cut in 0..=words.len() {
        input += &format!("{}\n", json!({"context": words[..cut].join(" "), "text": words[cut..].join(" ")}));
    }
    input += &json!({"context": format!("{}\n", lines[0]), "text": format!("{}\n", lines[1])}).to_string();
    for tokens in [3, 8192] {
        let mut records =
            scratch.feed(&format!("{SCORE} --input jsonl --oov unk --batch-tokens {tokens}"), &input).records();
        let second_line =
            &expected["stream_logprobs"].as_array().unwrap()[words.len() + 1..][..=lines[1].split(' ').count()];
        assert_close(&records.pop().unwrap()["token_logprobs"], &second_line.into(), 1e-4);
        assert_eq!(records.len(), words.len() + 1);
        for (cut, record) in records.iter().enumerate() {
            let rest = &expected["sentence_logprobs"][0].as_array().unwrap()[cut..];
            assert_close(&record["token_logprobs"], &rest.into(), 1e-4);
        }
    }
}

#[test]
fn other_fields_are_kept_exactly() {
    let scratch = Scratch::with_model();
    let kept = r#"{"z":123456789012345678901234567890,"am":-1.50e400,"text":"s\u006flu","context":null,"a":{"b": [1.0, "\ud800"]}"#;
    let outcome = scratch.feed(&format!("{SCORE} --input jsonl"), format!("\n{kept},\"oov\":7}}\n\n")).succeeded();
    let added = outcome.stdout.strip_prefix(kept).unwrap();
    let added: Value = format!("{{{}", &added[1..]).parse().unwrap();
    assert_eq!((&added["words"], &added["oov"], &added["gcnn_oov"]), (&json!(["solu", "</s>"]), &json!(7), &json!(0)));
    assert!(outcome.stderr.contains(r#"its own "oov", so the result is "gcnn_oov""#));
}

#[test]
fn a_bad_record_is_answered_with_its_error_and_the_rest_are_scored() {
    let scratch = Scratch::with_model();
    for (bad, cause) in [
        (&b"caf\xe9"[..], "stdin: line 3 is not UTF-8"),
        (b"solu tamo", "line 3 is not a JSON object"),
        (b"[1]", "line 3 is not a JSON object"),
        (br#"{"txt": "solu"}"#, r#"line 3 has no "text""#),
        (br#"{"text": 3}"#, r#"line 3 has a "text" that is not a string"#),
        (br#"{"text": null}"#, r#"line 3 has null for its "text""#),
    ] {
        let good = &br#"{"text": "solu"}"#[..];
        let outcome = scratch.feed(&format!("{SCORE} --input jsonl"), [good, good, bad, good].join(&b'\n'));
        let replies: Vec<Value> = outcome.refused(cause).stdout.lines().map(|line| line.parse().unwrap()).collect();
        assert!(replies[2]["error"].as_str().unwrap().contains(cause) && replies[2].get("logprob").is_none());
        assert_close(&replies[3]["logprob"], &replies[0]["logprob"], 1e-4);
    }
}

#[test]
fn bad_arguments_are_refused() {
    let scratch = Scratch::with_model();
    scratch.write("empty.txt", "");
    scratch.run("score model absent.txt").refused("absent.txt: ");
    scratch.run("score model empty.txt").refused("empty.txt: is empty");
    scratch.run("score model model").refused("model: ");
    scratch.run("score model --ids --input jsonl").refused("--ids is for text");
    scratch.run("score model --batch-tokens 99999999").refused("--batch-tokens must be 1 to");
    scratch.run("score model --mode paragraph").misused("paragraph");
}

#[test]
fn many_unknown_words_get_one_warning() {
    let scratch = Scratch::with_model();
    assert!(!scratch.run("score model text.txt").succeeded().stderr.contains("<unk>"));
    for lines in [1, 2000] {
        let outcome = scratch.feed("score model --batch-tokens 64", "SOLU TAMO\n".repeat(lines)).succeeded();
        assert_eq!(outcome.stderr.matches("<unk>").count(), 1);
    }
}

#[test]
fn a_writer_that_waits_gets_its_reply() {
    let scratch = Scratch::with_model();
    for mode in ["sentence", "stream"] {
        let flags = format!("--json --mode {mode}");
        let expected = scratch.feed(&format!("{SCORE} {flags}"), "\nsolu tamo\nlimo bude\n").records();
        let mut child = spawn(&scratch, &flags);
        let mut stdin = child.stdin.take().unwrap();
        let stdout = child.stdout.take().unwrap();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || BufReader::new(stdout).lines().try_for_each(|line| sender.send(line.unwrap())));
        // Half of the next line does not hold an answer back. The time limit only turns a hang into a failure.
        for (written, expected) in ["\n", "solu tamo\nlimo b", "ude\n"].iter().zip(&expected) {
            stdin.write_all(written.as_bytes()).unwrap();
            let reply: Value = replies.recv_timeout(Duration::from_secs(120)).unwrap().parse().unwrap();
            assert_close(&reply["token_logprobs"], &expected["token_logprobs"], 1e-5);
        }
        drop(stdin);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let scratch = Scratch::with_model();
    let mut child = spawn(&scratch, "");
    drop(child.stdout.take());
    let mut stdin = child.stdin.take().unwrap();
    while stdin.write_all(b"solu tamo\n").is_ok() {}
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stderr).unwrap().lines().count(), 1);
}
