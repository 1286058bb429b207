//! Text as people really have it: saved in any way, of any size, with anything in it.

use std::io::Write;
use std::process::Stdio;

use flate2::write::GzEncoder;
use serde_json::json;

use crate::runs::snapshot;
use crate::scratch::Scratch;

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes_of).collect()
}

fn files(scratch: &Scratch, folder: &str) -> Vec<(String, Vec<u8>)> {
    snapshot(scratch, folder).into_iter().map(|(name, (bytes, _))| (name, bytes)).collect()
}

/// Saves the fixture's text and dictionary through `save`.
fn save_both(scratch: &Scratch, save: fn(&str) -> Vec<u8>) {
    for name in ["text", "dict"] {
        scratch.write(name, save(str::from_utf8(&scratch.read(&format!("{name}.txt"))).unwrap()));
    }
}

#[test]
fn text_and_dictionary_give_the_same_results_however_they_were_saved() {
    type Save = fn(&str) -> Vec<u8>;
    let scratch = Scratch::with_model();
    let results = |out: &str, save: Save| {
        save_both(&scratch, save);
        scratch.run(&format!("prepare --train text --out {out}/counted")).succeeded();
        scratch.run(&format!("prepare --train text --vocab dict --out {out}/given")).succeeded();
        let scores = scratch.feed("score model --json", scratch.read("text")).records();
        let folders = ["counted", "given"].map(|name| files(&scratch, &format!("{out}/{name}")));
        (folders, scores, scratch.run("eval model text --json").record())
    };
    let clean = results("clean", |text| text.into());
    let ways: [(&str, Save); 8] = [
        ("mark", |text| format!("\u{feff}{text}").into()),
        ("crlf", |text| text.replace('\n', "\r\n").into()),
        ("utf-16le", |text| utf16(&format!("\u{feff}{text}").replace('\n', "\r\n"), u16::to_le_bytes)),
        ("utf-16be", |text| utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
        ("tabs", |text| text.replace(' ', "\t").into()),
        ("no-break", |text| text.replace(' ', "\u{a0}").into()),
        ("unended", |text| text.trim_end().into()),
        ("members", |text| text.as_bytes().chunks(501).flat_map(gzip).collect()),
    ];
    for (name, save) in ways {
        assert!(results(name, save) == clean, "{name}");
    }
}

#[test]
fn a_file_that_would_be_misread_is_refused_with_the_cause() {
    let scratch = Scratch::with_model();
    let ways: [(fn(&str) -> _, _); 2] = [
        (|text| text.replace('\n', "\r").into(), "end with CR alone"),
        (|text| utf16(text, u16::to_le_bytes), "UTF-16 without a byte-order mark"),
    ];
    for (save, cause) in ways {
        save_both(&scratch, save);
        scratch.run("prepare --train text.txt --vocab dict --out data").refused(cause);
        for command in ["prepare --train text --out data", "train text", "eval model text", "score model text"] {
            scratch.run(command).refused(cause);
        }
    }
}

#[test]
fn a_pipe_among_the_files_gives_what_a_file_does() {
    let scratch = Scratch::new();
    // Larger than a pipe's buffer.
    let text: String = (0..30_000).map(|line| format!("w{} é{}\n", line % 1000, line % 7)).collect();
    scratch.write("long.txt", &text);
    scratch.write("short.gz", gzip(b"w1 other"));
    for (index, (flags, input)) in [
        ("--train short.gz - short.gz", text.clone().into_bytes()),
        ("--train -", gzip(text.as_bytes())),
        ("--train short.gz --valid -", text.into_bytes()),
    ]
    .into_iter()
    .enumerate()
    {
        let mut command = scratch.command(&format!("prepare {flags} --out piped{index}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(&input).unwrap();
        assert!(child.wait().unwrap().success());
        scratch
            .run(&format!("prepare {} --out read{index}", format!("{flags} ").replace(" - ", " long.txt ")))
            .succeeded();
        assert!(files(&scratch, &format!("piped{index}")) == files(&scratch, &format!("read{index}")), "{flags}");
    }
    scratch.run("prepare --train - --out data").refused("stdin: is empty");
    scratch.run("prepare --train - --valid - --out data").refused("only once");
}

#[test]
fn what_a_killed_prepare_left_is_removed_by_the_next() {
    let scratch = Scratch::new();
    let mut child = scratch.command("prepare --train - --out data").stdin(Stdio::piped()).spawn().unwrap();
    let sizes =
        || scratch.path("data").read_dir().into_iter().flatten().map(|entry| entry.unwrap().metadata().unwrap().len());
    let line = format!("{}\n", "long".repeat(1 << 16));
    while sizes().sum::<u64>() == 0 {
        child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    scratch.run("info data").refused("data");
    scratch.feed("prepare --train - --out data", "a b").succeeded();
    assert_eq!(
        Vec::from_iter(snapshot(&scratch, "data").into_keys()),
        ["dataset.json", "train.shard", "vocabulary.json"]
    );
}

#[test]
fn blank_lines_and_literal_markers_are_counted_by_every_command() {
    let scratch = Scratch::with_model();
    assert_eq!(scratch.feed("score model", "a\n\n \nb").succeeded().stdout.lines().count(), 4);
    let text = "solu </s> <s> <pad> <unk> tamo\n";
    let scored = scratch.feed("score model --json", text).record();
    assert_eq!(scored["words"], json!(["solu", "<unk>", "<unk>", "<unk>", "<unk>", "tamo", "</s>"]));
    let prepared = ["--out counted", "--vocab model --out given", "--tokenizer words --out words"].map(|flags| {
        scratch.feed(&format!("prepare --train - {flags} --json"), text).record()["splits"]["train"].take()
    });
    for found in [scored, scratch.feed("eval model - --json", text).record()].iter().chain(&prepared) {
        assert_eq!([&found["tokens"], &found["oov"]], [7, 3], "{found}");
    }
}

#[test]
fn a_truncated_or_altered_shard_is_refused_by_name() {
    let scratch = Scratch::with_model();
    scratch.run("prepare --train text.txt --vocab model --out data").succeeded();
    let whole = scratch.read("data/train.shard");
    let mut altered = whole.clone();
    altered[67] = 0x7f;
    for bytes in [&whole[..whole.len() - 1], &altered, &[]] {
        scratch.write("data/train.shard", bytes);
        for command in ["info data", "train data", "eval model data --split train"] {
            scratch.run(command).refused("train.shard: is ");
        }
    }
}

#[test]
fn a_vocabulary_of_a_million_words_trains_and_scores() {
    let scratch = Scratch::new();
    let line = |line: usize| (0..20).map(|word| format!("w{:06} ", 20 * line + word)).collect::<String>() + "\n";
    scratch.write("text/train.txt", (0..50_000).map(line).collect::<String>());
    let shape = "--preset small --embed 2 --layers [(16,2)] --cutoffs 100,10000";
    scratch.run(&format!("train text --out run {shape} --steps 2 --batch-tokens 8 --threads 1")).succeeded();
    let scored = scratch.feed("score run --json --threads 1", "w000000 w500000 w999999").record();
    assert_eq!(scored["words"], json!(["w000000", "w500000", "w999999", "</s>"]));
    // A model that is all but new shares its probability among 102 classes, and the last among 990,004 words.
    let last = scored["token_logprobs"][2].as_f64().unwrap();
    assert!((last + (102.0 * 990_004_f64).ln()).abs() < 1.0, "{last}");
}

/// Linux counts all of a process's own memory towards `ulimit -d`.
#[cfg(target_os = "linux")]
mod in_bounded_memory {
    use safetensors::SafeTensors;
    use serde_json::Value;

    use super::*;
    use crate::runs::QUICK;

    const LIMIT: &str = "export OMP_NUM_THREADS=2; ulimit -d 100000";

    #[test]
    fn one_line_of_300_000_words_is_trained_on_and_scored_whole() {
        let scratch = Scratch::new();
        scratch.write("text/train.txt", "a b c d e f ".repeat(50_000));
        for mode in ["sentence", "stream"] {
            let flags = format!("--embed 8 --layers [(32,2)] --mode {mode} --epochs 1 --threads 1");
            scratch.run_after(LIMIT, &format!("train text --out {mode} {flags}")).succeeded();
            let (_, header) =
                SafeTensors::read_metadata(&scratch.read(&format!("{mode}/checkpoint.safetensors"))).unwrap();
            let note: Value = header.metadata().as_ref().unwrap()["gcnn_checkpoint"].parse().unwrap();
            assert_eq!(note["state"]["position"]["tokens"], 300_001);

            let scored = scratch.run_after(LIMIT, &format!("score {mode} text/train.txt --mode {mode} --threads 1"));
            assert!(scored.succeeded().stdout.ends_with("\t300001\t0\n"));
        }
        let at_once = scratch.run_after(
            LIMIT,
            "train text --out whole --embed 8 --layers [(32,2)] --steps 1 --batch-tokens 400000 --threads 1",
        );
        assert_ne!(at_once.code, Some(0), "the limit is too high to show anything");
    }

    #[test]
    fn a_line_of_17_megabytes_trains_with_its_end_held_out_and_is_scored_whole() {
        let scratch = Scratch::new();
        let word = format!("{} ", "long".repeat(25));
        scratch.write("line", word.repeat(170_000));
        let flags = "--tokenizer whitespace --embed 4 --layers [(4,2)] --steps 1 --threads 1";
        let trained = scratch.run_after(LIMIT, &format!("train line --out run {flags}")).succeeded();
        assert!(trained.stderr.contains("161,501 tokens to train on, 8,501 to validate on"), "{trained:#?}");
        scratch.write("record", json!({"text": word.repeat(170_000)}).to_string());
        let scored = scratch.run_after(LIMIT, "score run line --brief --json --threads 1").record();
        assert_eq!((&scored["tokens"], &scored["bytes"]), (&json!(170_001), &json!(17_170_001)));
        assert_eq!(scratch.run("score run record --brief --threads 1").record()["logprob"], scored["logprob"]);
        let evaluated = scratch.run_after(LIMIT, "eval run line --json --threads 1").record();
        assert_eq!(evaluated["lines"], 1);
        crate::scratch::assert_close(&evaluated["bits_per_byte"], &scored["bits_per_byte"], 1e-6);
    }

    #[test]
    fn input_past_a_limit_is_refused() {
        let scratch = Scratch::with_model();
        let run = |arguments: &str| scratch.run_after(LIMIT, arguments);
        scratch.write("line.gz", gzip(&[b'a'; 1 << 20]).repeat(1000));
        run("prepare --train line.gz --out data").refused("line 1 is longer than the limit of 16 MiB");
        run("eval model line.gz --threads 1").refused("line 1 is longer than the limit of 16 MiB");
        run("train --layers [(8,2)]*99999999999").misused("at most 512 layers");
        run("train --layers [(99999999999,2)]").misused("1 to 16384");
        run("train --embed 99999999999").refused("16384");

        // PyTorch's magic number, then tuples within tuples for as long as the file goes on.
        scratch.write(
            "deep.pt",
            [&b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.]"[..], &b"\x85".repeat(20 << 20)].concat(),
        );
        run("import deep.pt dict.txt --out deep").refused("deep.pt: the pickle has more than 1048576 opcodes");
        scratch.run(&format!("train text.txt --out run --steps 1 {QUICK}")).succeeded();
        let header = format!("{{\"__metadata__\":{}", "[".repeat(1 << 20));
        scratch.write("run/checkpoint.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        run("train text.txt --out run --resume").refused("checkpoint.safetensors: is truncated or damaged");
    }
}
