//! Corpora in the formats that they are published in.

use std::fs;

use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close, fixture};

const TINY: &str = "--embed 8 --layers [(16,2)] --window 16 --batch-tokens 64 --steps 2 --threads 1 --json";

fn text_of(scratch: &Scratch) -> String {
    String::from_utf8(scratch.read("text.txt")).unwrap()
}

fn compressed(name: &str) -> Vec<u8> {
    fs::read(fixture("compressed").join(name)).unwrap()
}

/// As `zstd --long=31` writes a stream.
fn with_long_window(text: &str) -> Vec<u8> {
    // The header gives the window as 2 to the power of 10 + 21, and one last block holds the text as it is.
    let block = (text.len() as u32) << 3 | 1;
    [&[0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3][..], &block.to_le_bytes()[..3], text.as_bytes()].concat()
}

/// A table of a number and a text, in row groups of 30.
pub fn parquet(texts: &[Option<&str>]) -> Vec<u8> {
    use parquet::data_type::{ByteArrayType, Int64Type};
    let schema =
        parquet::schema::parser::parse_message_type("message m { required int64 id; optional binary text (UTF8); }");
    let mut writer =
        parquet::file::writer::SerializedFileWriter::new(Vec::new(), schema.unwrap().into(), Default::default())
            .unwrap();
    for texts in texts.chunks(30) {
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int64Type>().write_batch(&vec![7; texts.len()], None, None).unwrap();
        column.close().unwrap();
        let values: Vec<_> = texts.iter().flatten().map(|&text| text.into()).collect();
        let levels: Vec<i16> = texts.iter().map(|text| text.is_some().into()).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

/// What `prepare`, `train`, `eval` and `score` make of `source`, which is a file and its flags.
fn results(scratch: &Scratch, source: &str) -> [Value; 4] {
    ["data", "run"].iter().for_each(|folder| drop(fs::remove_dir_all(scratch.path(folder))));
    let counts = scratch.run(&format!("prepare --out data --train {source} --json")).record();
    let prepared = (counts, scratch.json("data/vocabulary.json"));
    // Stream mode keeps records apart, so only sentence mode reads them as it reads lines.
    let trained =
        scratch.run(&format!("train --out run {source} {} --mode sentence", TINY.replace("--window 16", ""))).record();
    let evaluated = scratch.run(&format!("eval model {source} --mode sentence --json")).record();
    let scores = scratch.run(&format!("score model {source} --json")).records();
    let logprobs: Vec<Value> =
        scores.iter().flat_map(|score| score["token_logprobs"].as_array().unwrap().clone()).collect();
    [json!(prepared), trained, evaluated, logprobs.into()]
}

#[test]
fn every_command_finds_the_same_text_in_any_wrapping() {
    let scratch = Scratch::with_model();
    let text = text_of(&scratch).repeat(2);
    let lines: Vec<&str> = text.lines().collect();
    let each_line = |wrap: fn(usize, &str) -> String| -> Vec<u8> {
        lines.iter().enumerate().flat_map(|(number, line)| (wrap(number, line) + "\n").into_bytes()).collect()
    };
    let documents: String =
        lines.chunks(7).map(|lines| format!("{}\n\n", json!({"text": lines.join("\r\n") + "\n"}))).collect();
    let empty_frame = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 0];
    scratch.write("clean", &text);
    let clean = results(&scratch, "clean");
    for (name, flags, content) in [
        ("manifest", "", each_line(|number, line| json!({"audio": format!("{number}.wav"), "text": line}).to_string())),
        ("other", "--field body", each_line(|_, line| json!({"text": "not this", "body": line}).to_string())),
        ("documents", "", format!("\u{feff}\n{documents}").into()),
        ("kaldi", "--ids", each_line(|number, line| format!("rec-{number} \t{line}"))),
        ("marked", "", each_line(|_, line| format!("<s> {line} </s>"))),
        ("sphinx", "--ids", each_line(|number, line| format!("{number} <s> {line} </s>"))),
        (
            "t.csv",
            "",
            [&b"\xef\xbb\xbfid,text\r\n"[..], &each_line(|number, line| format!("{number},\"{line}\"\r"))].concat(),
        ),
        (
            "t.tsv",
            "--field said",
            [&b"said\tid\n"[..], &each_line(|number, line| format!("{line}\t{number}"))].concat(),
        ),
        ("rows", "--input csv", [&b"id;text\n"[..], &each_line(|number, line| format!("{number};{line}"))].concat()),
        ("padded.csv", "", [&b"ID, Text\n"[..], &each_line(|number, line| format!("{number}, \"{line}\""))].concat()),
        ("long.zst", "", with_long_window(&text)),
        ("t.parquet", "", parquet(&lines.iter().copied().map(Some).collect::<Vec<_>>())),
        ("zstd", "", [&empty_frame[..], &compressed("text.zst")].concat().repeat(2)),
        ("xz", "", compressed("text.xz").repeat(2)),
        ("bzip2", "", compressed("text.bz2").repeat(2)),
    ] {
        scratch.write(name, content);
        assert!(results(&scratch, &format!("{name} {flags}")) == clean, "{name}");
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_format_and_the_way_out() {
    let scratch = Scratch::with_model();
    let tar = [&b"text.txt"[..], &[0; 249], b"ustar\x0000", &[0; 300]].concat();
    let damaged = |name: &str| {
        let mut bytes = compressed(name);
        let last = bytes.len() - 2;
        bytes[last] ^= 0x10;
        bytes
    };
    for (name, content, cause) in [
        ("a.parquet", b"PAR1\x15\x04\x15\0".to_vec(), "a.parquet: cannot be read as Parquet, and may be cut short"),
        ("a.zip", scratch.read("checkpoint.pt"), "a.zip: is a zip archive; unpack it"),
        ("a.tar.gz", crate::real_files::gzip(&tar), "a.tar.gz: is a tar archive; unpack it"),
        ("cut.zst", compressed("text.zst")[..500].to_vec(), "cut.zst: cannot be decompressed as zstd"),
        ("cut.xz", compressed("text.xz")[..500].to_vec(), "cut.xz: cannot be decompressed as xz"),
        ("cut.bz2", compressed("text.bz2")[..500].to_vec(), "cut.bz2: cannot be decompressed as bzip2"),
        ("bad.zst", damaged("text.zst"), "match checksum"),
        ("bad.xz", damaged("text.xz"), "bad.xz: cannot be decompressed as xz"),
        ("bad.bz2", damaged("text.bz2"), "bad.bz2: cannot be decompressed as bzip2"),
        ("endless.zst", compressed("letters.zst").repeat(1000), "line 1 is longer than the limit of 16 MiB"),
        ("endless.xz", compressed("letters.xz").repeat(1000), "line 1 is longer than the limit of 16 MiB"),
        ("endless.bz2", compressed("letters.bz2").repeat(1000), "line 1 is longer than the limit of 16 MiB"),
        ("mac", b"a b\rc d\re f\r\n".to_vec(), "mac: has lines that end with CR alone"),
        ("field", b"{\"id\": 1, \"body\": \"a\"}".to_vec(), r#"line 1 has no "text", only ["id", "body"]"#),
        ("broken", b"{\"text\": \"b".to_vec(), "line 1 is not a JSON object"),
        ("strings", br#"["a b", "c"]"#.to_vec(), "line 1 is not a JSON object but an array"),
        ("clips.tsv", b"client_id\tsentence\nf00d\ta b\n".to_vec(), r#"["client_id", "sentence"]"#),
        ("open.csv", b"id,text\n1,\"a b\n2,c\n".to_vec(), "a quote in line 2 is never closed"),
        ("odd", b"\xff\xfea\0\n\0b".to_vec(), "cut short"),
        ("array", b"[{\"text\": \"a\"}]".to_vec(), "line 1 is not a JSON object but an array"),
        ("pretty.json", b"{\n  \"text\": \"a\"\n}".to_vec(), "write one object a line"),
        ("ids.bin", vec![1; 64], "ids.bin: holds token ids, which need the tokenizer"),
    ] {
        scratch.write(name, content);
        for command in ["prepare --out data --train", "train", "eval model", "score model"] {
            scratch.run(&format!("{command} {name}")).refused(cause);
        }
        assert!(!scratch.path("data").exists() && !scratch.path("runs").exists(), "{name}");
    }
    assert_eq!(scratch.feed("eval model - --ids --json", "one solu\n \nsilence\n\n").record()["lines"], 2);
    assert_eq!(scratch.run("eval model field --input text --json").record()["tokens"], 5);
    scratch.run("eval model field --ids").refused("line 1 starts with JSON");
}

#[test]
fn damaged_parquet_is_read_or_refused_without_a_panic() {
    let scratch = Scratch::new();
    let sound = parquet(&[Some("solu"), None, Some("tamo"), Some("solu")]);
    let mut would_have_panicked = Vec::new();
    for (at, byte) in (4..sound.len()).flat_map(|at| [0, 2, 255].map(|byte| (at, byte))) {
        let mut damaged = sound.clone();
        damaged[at] = byte;
        scratch.write("a.parquet", &damaged);
        let result = gcnn::data::read_texts(scratch.path("a.parquet"), &Default::default());
        if result.is_err_and(|error| error.to_string().ends_with("may be damaged")) {
            would_have_panicked = damaged;
        }
    }
    scratch.write("a.parquet", would_have_panicked);
    let outcome = scratch.run("prepare --train a.parquet --out data").refused("may be damaged");
    assert_eq!(outcome.stderr.lines().count(), 1);
}

#[test]
fn a_flaw_in_one_record_costs_no_other() {
    let scratch = Scratch::with_model();
    let lines = [r#"{"text": "solu \ud83d", "quality": NaN}"#, r#"{"text": null}"#, "{\"text\": \"solu \u{fffd}\"}"];
    scratch.write("a.jsonl", lines.join("\n"));
    scratch.write("a.parquet", parquet(&[Some("solu \u{fffd}"), None, Some("solu \u{fffd}")]));
    scratch.write("a.tsv", "text\tid\nsolu \u{fffd}\t1\n\"broken\nsolu \u{fffd}\t3\n");
    let expected = scratch.feed("eval model - --mode sentence --json", "solu \u{fffd}\n".repeat(2)).record();
    for name in ["a.jsonl", "a.parquet", "a.tsv"] {
        let found = scratch.run(&format!("eval model {name} --mode sentence --json")).record();
        assert_eq!([&found["bits_per_byte"], &found["bad_records"]], [&expected["bits_per_byte"], &json!(1)], "{name}");
    }
    scratch.feed("score model", r#"["a b", "c"]"#).refused("not a JSON object but an array");
}

#[test]
fn splits_are_found_by_their_usual_names() {
    let scratch = Scratch::with_model();
    let text = text_of(&scratch);
    let (first, second) = text.split_at(text.find('\n').unwrap() + 1);
    let layouts: [&[(&str, &str)]; 6] = [
        &[("train.txt", &text), ("valid.txt", second), ("train.old", first)],
        &[("wiki.train.tokens", &text), ("wiki.valid.tokens", second), ("wiki.test.tokens", first)],
        &[("ptb.train.txt", &text), ("ptb.valid.txt", second), ("train.log", first), ("constraints.txt", first)],
        &[("train", &text), ("train.zip", "PK"), ("dev", second)],
        &[("train-9.txt", first), ("train-10.txt", second), ("validation.txt", second)],
        &[("train.raw", &text), ("valid.raw", second), ("valid1.raw", first), ("test.png", "\0")],
    ];
    let results = layouts.iter().enumerate().map(|(index, files)| {
        files.iter().for_each(|(name, content)| scratch.write(&format!("{index}/{name}"), content));
        let trained = scratch.run(&format!("train {index} {TINY}")).record();
        (trained["valid_perplexity"].as_f64().unwrap(), scratch.run(&format!("eval model {index} --json")).record())
    });
    let results: Vec<_> = results.collect();
    assert!(results.iter().all(|result| *result == results[0] && result.1["lines"] == 39), "{results:#?}");
    assert_eq!(scratch.run("eval model 1 --split test --json").record()["lines"], 1);
    scratch.write("2/ptb.char.train.txt", first);
    scratch.run("train 2").refused(r#"several files for the train split, "ptb.train.txt" and "ptb.char.train.txt""#);
}

/// The `.bin` and `.idx` of `lines`, as fairseq's `mmap` builder writes them or as its older one does.
fn fairseq_files(lines: &[Vec<u32>], is_mmap: bool) -> [Vec<u8>; 2] {
    let longs =
        |values: Vec<usize>| values.into_iter().flat_map(|value| (value as u64).to_le_bytes()).collect::<Vec<_>>();
    let sizes: Vec<usize> = lines.iter().map(Vec::len).collect();
    let starts: Vec<usize> = (0..=lines.len()).map(|line| sizes[..line].iter().sum()).collect();
    let ids = lines.iter().flatten();
    if is_mmap {
        let sizes = sizes.iter().flat_map(|&size| (size as u32).to_le_bytes()).collect();
        let pointers = longs(starts[..lines.len()].iter().map(|start| 2 * start).collect());
        let index = [b"MMIDIDX\0\0".to_vec(), longs(vec![1]), vec![8], longs(vec![lines.len()]), sizes, pointers];
        [ids.flat_map(|&id| (id as u16).to_le_bytes()).collect(), index.concat()]
    } else {
        let numbers = [vec![1, 4, 4, lines.len(), lines.len()], (0..=lines.len()).collect(), starts, sizes].concat();
        [ids.flat_map(|id| (id + 1).to_le_bytes()).collect(), [b"TNTIDX\0\0".to_vec(), longs(numbers)].concat()]
    }
}

#[test]
fn a_folder_from_fairseq_preprocess_is_read_with_its_own_ids() {
    let scratch = Scratch::with_model();
    let vocabulary = gcnn::data::Vocabulary::open(scratch.path("dict.txt"), None).unwrap();
    let lines: Vec<Vec<u32>> =
        text_of(&scratch).lines().map(|line| [vocabulary.encode(line), vec![2]].concat()).collect();
    let expected = scratch.json("expected.json");
    for (folder, is_mmap) in [("mmap", true), ("lazy", false)] {
        let [ids, index] = fairseq_files(&lines, is_mmap);
        for split in ["train", "valid"] {
            scratch.write(&format!("{folder}/{split}.bin"), &ids);
            scratch.write(&format!("{folder}/{split}.idx"), &index);
        }
        scratch.write(&format!("{folder}/dict.txt"), scratch.read("dict.txt"));

        scratch.run(&format!("import checkpoint.pt {folder} --out {folder}-model")).succeeded();
        let found = scratch.run(&format!("eval {folder}-model {folder} --precision f32 --json")).record();
        assert_eq!(found["tokens"], expected["tokens"]);
        assert_close(&found["perplexity"], &expected["stream_perplexity"], 1e-3);
        scratch.run(&format!("train {folder} --out {folder}-run {TINY}")).succeeded();
        scratch.run(&format!("prepare --train text.txt --vocab {folder} --out {folder}-data")).succeeded();
        let prepared = scratch.run(&format!("prepare --train {folder} --out {folder}-shards --json")).record();
        assert_eq!(prepared["splits"]["valid"]["tokens"], expected["tokens"]);
        for made in ["model", "run", "data", "shards"] {
            let words = |folder: &str| scratch.json(&format!("{folder}/vocabulary.json"))["words"].take();
            assert!(words(&format!("{folder}-{made}")) == words("model") && words("model").is_array());
        }

        // Of a translation's dictionaries, a split takes that of its own language.
        let split = format!("{folder}-pair/train.de-en.en");
        scratch.write(&format!("{split}.bin"), &ids);
        scratch.write(&format!("{split}.idx"), &index);
        scratch.write(&format!("{folder}-pair/dict.de.txt"), "der 1\n");
        scratch.run(&format!("eval model {split}.bin")).refused("is not beside it");
        scratch.write(&format!("{folder}-pair/dict.en.txt"), scratch.read("dict.txt"));
        let translated = scratch.run(&format!("eval model {split}.bin --precision f32 --json")).record();
        assert_eq!(translated["perplexity"], found["perplexity"]);

        scratch.write(&format!("{folder}/valid.bin"), &ids[4..]);
        scratch.run(&format!("eval model {folder}")).refused("valid.bin: is cut short");
        scratch.write(&format!("{folder}/valid.idx"), &index[..50]);
        scratch.run(&format!("eval model {folder}")).refused("valid.idx: is cut short");
    }
}

#[test]
fn a_bin_of_ids_gives_what_its_text_does() {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    let expected = scratch.json("expected.json");
    let bytes = |ids: &[u16]| ids.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<u8>>();
    // Enough for characters of several tokens to fall across the edges of what is read at once.
    let chosen = [0, 9, 11, 11, 11].repeat(400);
    scratch.write(
        "text",
        chosen.iter().map(|&line| format!("{}\n", expected["lines"][line].as_str().unwrap())).collect::<String>(),
    );
    for (tokenizer, end) in [("bytes.json", 0), ("fallback.model", 2)] {
        let line_ids =
            |&line: &usize| serde_json::from_value::<Vec<u16>>(expected["ids"][tokenizer][line].clone()).unwrap();
        let ids: Vec<u16> = chosen.iter().flat_map(|line| [line_ids(line), vec![end]].concat()).collect();
        scratch.write("ids.bin", bytes(&ids));
        let [from_text, from_ids] = ["text", "ids.bin"].map(|file| {
            let out = format!("{tokenizer}-{file}");
            let prepared = scratch.run(&format!("prepare --train {file} --tokenizer {tokenizer} --out {out} --json"));
            assert_eq!(prepared.record()["splits"]["train"]["tokens"], ids.len());
            (
                scratch.json(&format!("{out}/vocabulary.json")),
                scratch.json(&format!("{out}/dataset.json"))["texts"]["train"]["size"].take(),
            )
        });
        assert!(from_text == from_ids, "{tokenizer}");
    }
    scratch.run(&format!("train ids.bin --tokenizer fallback.model --out run {TINY}")).succeeded();
    let evaluate = |file: &str| scratch.run(&format!("eval run {file} --mode sentence --json")).record();
    assert_eq!(evaluate("ids.bin"), evaluate("text"));
    scratch.run(&format!("train text --out learnt {TINY}")).succeeded();
    scratch.run("eval learnt ids.bin").refused("need the tokenizer.json or SentencePiece model that made them");
    // This model's ids from 4 on are the bytes. A NUL and a CR would be refused in a text file.
    scratch.write("controls.bin", bytes(&[4 + u16::from(b'a'), 4, 4 + u16::from(b'\r'), 4 + u16::from(b'a')]));
    scratch.run("prepare --train controls.bin --tokenizer fallback.model --out controls").succeeded();
    for (content, cause) in [
        (bytes(&[5, 6, 999]), "token 3 has the id 999, past a vocabulary of 330"),
        (vec![5, 0, 6], "ends in the middle of an id"),
    ] {
        scratch.write("bad.bin", content);
        scratch.run("train bad.bin --tokenizer bytes.json").refused(cause);
    }
}
