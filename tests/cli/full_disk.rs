//! Writes that fail halfway. A limit on the size of files makes them fail as a full disk does, and needs no privileges.

use crate::runs::{QUICK, assert_same_run, scratch, snapshot};
use crate::scratch::Scratch;

/// A shell's commands after which a write past about `bytes` is an error.
fn limit(bytes: usize) -> String {
    format!("trap '' XFSZ; ulimit -f {}", bytes / 512)
}

#[test]
fn a_run_stops_with_a_message_keeps_what_it_had_and_resumes_to_the_same_bits() {
    let scratch = scratch();
    scratch.run("prepare --train text/train.txt --valid text/valid.txt --out data").succeeded();
    let flags = format!("--resume {}", QUICK.replace("(16,3)", "(32,3)"));
    let train = |out: &str, epochs: u32| format!("train data --out {out} --epochs {epochs} {flags}");
    scratch.run(&train("whole", 3)).succeeded();
    scratch.run(&train("full", 1)).succeeded();
    let size = |name: &str| scratch.read(&format!("full/{name}")).len();
    let checkpoint = scratch.read("full/checkpoint.safetensors");
    // A run writes these in the order of their sizes, so each in turn is the first to fail.
    for (bytes, file) in [
        (0, "recipe.json"),
        (size("recipe.json").max(size("metrics.jsonl")) + 600, "events.out.tfevents"),
        (size("loss.svg") - 600, "loss.svg"),
        (size("model.safetensors") - 600, "model.safetensors"),
        (checkpoint.len() - 600, "checkpoint.safetensors"),
    ] {
        let stopped = scratch.run_after(&limit(bytes), &train("full", 3)).refused(&format!("full/{file}"));
        assert!(stopped.stderr.contains("File too large"), "{stopped:#?}");
        assert!(!snapshot(&scratch, "full").keys().any(|name| name.starts_with(".partial-")), "{file}");
        assert!(scratch.read("full/checkpoint.safetensors") == checkpoint, "{file}");
        scratch.run("eval full text/valid.txt").succeeded();
    }
    assert_eq!(scratch.run(&train("full", 3)).record()["resumed_from"], 8);
    assert_same_run(&scratch, ["whole", "full"]);
}

#[test]
fn prepare_import_and_export_leave_no_file() {
    let scratch = Scratch::with_model();
    for command in [
        "prepare --train text.txt --out out",
        "import checkpoint.pt dict.txt --out out",
        "export model --to fairseq --out out",
    ] {
        let outcome = scratch.run_after(&limit(1024), command).refused("File too large");
        assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:#?}");
        assert_eq!(scratch.path("out").read_dir().into_iter().flatten().count(), 0, "{command}");
    }
}

#[test]
fn an_import_can_be_tried_again_whichever_file_filled_the_disk() {
    let scratch = Scratch::with_model();
    // Long words make the vocabulary larger than the weights.
    scratch.write("long.txt", (0..204).map(|word| format!("{word:01000} 1\n")).collect::<String>());
    let weights = scratch.read("model/model.safetensors").len();
    for (dictionary, bytes, file) in
        [("dict", weights - 600, "model.safetensors"), ("long", weights + 600, "vocabulary.json")]
    {
        let import = format!("import checkpoint.pt {dictionary}.txt --out {dictionary}");
        scratch.run_after(&limit(bytes), &import).refused(file);
        assert!(snapshot(&scratch, dictionary).is_empty());
        scratch.run(&import).succeeded();
    }
}
