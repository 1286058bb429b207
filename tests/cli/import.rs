use std::fs::File;
use std::io::{self, Cursor, Write};

use serde_json::Value;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::scratch::{Scratch, assert_close};

fn legacy() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_fixture("fairseq/full-legacy");
    scratch
}

#[track_caller]
fn assert_refused(scratch: &Scratch, files: &str, cause: &str) {
    scratch.run(&format!("import {files} --out model")).refused(cause);
    assert!(!scratch.path("model").exists());
}

#[test]
fn the_shape_is_the_checkpoints() {
    let info = Scratch::with_model().run("info model --json").record();
    assert_eq!(info["layers"], "[(19,3)]+[(7,1,0),(7,5,0),(27,1,3)]+[(27,4)]+[(35,2)]");
    assert_eq!((&info["embed"], &info["vocab_size"], &info["context"]), (&13.into(), &208.into(), &11.into()));
    assert_eq!(info["cutoffs"], Value::from([41, 110]));
}

#[test]
fn every_form_of_a_checkpoint_gives_fairseqs_scores() {
    let scratch = legacy();
    for (name, mode) in [("checkpoint", "stream"), ("version-1", "sentence"), ("folded", "stream")] {
        let imported = scratch.run(&format!("import {name}.pt dict.txt --out {name} --json"));
        assert_eq!(imported.record()["mode"], mode);
        let scores = scratch.run(&format!("score {name} text.txt --oov unk --precision f32 --json")).records();
        let logprobs = scores.iter().map(|score| score["token_logprobs"].clone()).collect();
        assert_close(&logprobs, &scratch.json("expected.json")["sentence_logprobs"], 1e-4);
    }
}

#[test]
fn the_tokenizer_is_stored_with_the_model() {
    let scratch = legacy();
    scratch.run("import checkpoint.pt dict.txt --out model --lowercase --tokenizer words").succeeded();
    let score = scratch.feed("score model --json", "SOLU Tamo!").record();
    assert_eq!(score["words"], Value::from(["solu", "tamo", "<unk>", "</s>"]));
}

#[test]
fn a_dictionary_of_another_size_is_refused() {
    let scratch = legacy();
    scratch.write("longer.txt", [&scratch.read("dict.txt")[..], b"extra 1\n"].concat());
    assert_refused(&scratch, "checkpoint.pt longer.txt", "144 words, but the dictionary gives 145");
}

#[test]
fn other_models_are_refused() {
    // The names in a pickle can be changed for others of the same length.
    for (old, new, cause) in [
        ("fconv_lm", "lstm_lm_", r#"architecture "lstm_lm_""#),
        ("decoder.projections.4.bias", "decoder.attention.4.x.bias", "uses attention"),
        ("decoder.projections.4.bias", "decoder.embed_positions.xy", "uses positional embeddings"),
        ("decoder.projections.4.bias", "decoder.projections.3.bias", "has no tensor decoder.projections.4.bias"),
        ("\x14\0\0\0decoder.fc3.weight_v", "\x12\0\0\0decoder.fc3.weight", "uses tied embeddings"),
        ("decoder.version", "decoder.verbose", r#""decoder.verbose", which the model does not have"#),
        ("(9,3,0)", "(9,2,0)", "decoder.convolutions.3.weight_v with the shape [3, 9, 18]"),
        ("(9,3,0)", "exit(0)", "malformed layer list"),
    ] {
        let scratch = legacy();
        scratch.edit("checkpoint.pt", old, new);
        assert_refused(&scratch, "checkpoint.pt dict.txt", cause);
    }
    let scratch = adaptive_with_names(&[("adaptive_softmax.version", "adaptive_softmax.verbose")]);
    assert_refused(&scratch, "checkpoint.pt dict.txt", "first form of the adaptive softmax");
}

/// The zip checkpoint with some names changed, and checksums to match.
fn adaptive_with_names(changes: &[(&str, &str)]) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_fixture("fairseq/adaptive");
    let mut archive = ZipArchive::new(Cursor::new(scratch.read("checkpoint.pt"))).unwrap();
    let mut changed = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).unwrap();
        let name = entry.name().unwrap().into_owned();
        io::copy(&mut entry, &mut File::create(scratch.path("entry")).unwrap()).unwrap();
        if name.ends_with("data.pkl") {
            changes.iter().for_each(|(old, new)| scratch.edit("entry", old, new));
        }
        changed.start_file(name, SimpleFileOptions::default()).unwrap();
        changed.write_all(&scratch.read("entry")).unwrap();
    }
    scratch.write("checkpoint.pt", changed.finish().unwrap().into_inner());
    scratch
}

#[test]
fn wav2letters_checkpoint_and_vocab_give_the_same_model() {
    let scratch =
        adaptive_with_names(&[("tail.0.2.weight", "tail.0.1.weight"), ("tail.1.2.weight", "tail.1.1.weight")]);
    let dictionary = String::from_utf8(scratch.read("dict.txt")).unwrap();
    let words: String = dictionary.lines().map(|line| format!("{}\n", line.split(' ').next().unwrap())).collect();
    scratch.write("lm.vocab", format!("<fairseq_style>\n<pad>\n</s>\n<unk>\n{words}"));
    scratch.run("import checkpoint.pt lm.vocab --out model").succeeded();
    assert!(scratch.read("model/model.safetensors") == Scratch::with_model().read("model/model.safetensors"));
}

#[test]
fn damage_anywhere_in_a_zip_is_refused_or_changes_nothing() {
    let scratch = Scratch::with_model();
    let whole = scratch.read("checkpoint.pt");
    let mut checksums_failed = 0;
    for at in (0..whole.len() - 2048).step_by(whole.len() / 40) {
        let mut damaged = whole.clone();
        damaged[at..at + 2048].fill(0);
        scratch.write("damaged.pt", damaged);
        let outcome = scratch.run(&format!("import damaged.pt dict.txt --out {at}"));
        if outcome.code == Some(0) {
            assert!(scratch.read(&format!("{at}/model.safetensors")) == scratch.read("model/model.safetensors"));
        } else {
            checksums_failed += outcome.refused("damaged.pt: ").stderr.matches("does not match its checksum").count();
        }
    }
    assert!(checksums_failed >= 10, "{checksums_failed}");
}

#[test]
fn weights_that_are_not_finite_are_refused() {
    let scratch = legacy();
    let mut checkpoint = scratch.read("checkpoint.pt");
    let last = checkpoint.len() - 4;
    checkpoint[last..].copy_from_slice(&f32::NAN.to_le_bytes());
    scratch.write("checkpoint.pt", checkpoint);
    assert_refused(&scratch, "checkpoint.pt dict.txt", "not finite");
}

#[test]
fn other_files_are_refused() {
    let scratch = legacy();
    scratch.copy_fixture("torch");
    scratch.write("empty", "");
    scratch.write("cut.pt", &scratch.read("checkpoint.pt")[..30_000]);
    for name in ["absent.pt", "empty", "cut.pt", "dict.txt", "zip-2.pt"] {
        assert_refused(&scratch, &format!("{name} dict.txt"), &format!("{name}: "));
    }
    for name in ["absent.txt", "empty", "text.txt", "checkpoint.pt"] {
        assert_refused(&scratch, &format!("checkpoint.pt {name}"), &format!("{name}: "));
    }
}

#[test]
fn nothing_is_overwritten() {
    let scratch = Scratch::with_model();
    let weights = scratch.read("model/model.safetensors");
    scratch.copy_fixture("fairseq/full-legacy");
    scratch.run("import checkpoint.pt dict.txt --out model").refused("already holds a model");
    assert_eq!(scratch.read("model/model.safetensors"), weights);

    scratch.write("data/vocabulary.json", scratch.read("model/vocabulary.json"));
    scratch.run("import checkpoint.pt dict.txt --out data").refused("already holds another vocabulary");
    scratch.run("import checkpoint.pt dict.txt --out text.txt").refused("text.txt: ");
}
