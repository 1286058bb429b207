//! What loading makes of a folder that is not as it was saved.

use std::fs;

use safetensors::SafeTensors;

use crate::scratch::Scratch;

#[track_caller]
fn assert_refused(scratch: &Scratch, cause: &str) {
    scratch.run("info model").refused(cause);
    assert_eq!(scratch.run("score model text.txt").refused(cause).stdout, "");
}

#[test]
fn an_edited_configuration_is_refused() {
    for (old, new, cause) in [
        (r#""version": 1"#, r#""version": 2"#, "format version 2"),
        (r#""mode""#, r#""colour": 1, "mode""#, "unknown field `colour`"),
        (r#""embed""#, r#""heads": 8, "embed""#, "unknown field `heads`"),
        ("glu", "swish", "unknown variant `swish`"),
        ("glu", "gtu", "another shape"),
        ("110", "208", "config.json: the cutoff 208 is past the vocabulary"),
        ("[(19,3)]", "[(19,3)]*999999999999", "at most 512 layers"),
    ] {
        let scratch = Scratch::with_model();
        scratch.edit("model/config.json", old, new);
        assert_refused(&scratch, cause);
    }
}

#[test]
fn damaged_weights_are_refused() {
    let scratch = Scratch::with_model();
    let mut weights = scratch.read("model/model.safetensors");
    *weights.last_mut().unwrap() ^= 1;
    scratch.write("model/model.safetensors", &weights);
    assert_refused(&scratch, "model.safetensors: is damaged or was edited");
    scratch.edit("model/model.safetensors", "gcnn_checksum_1", "something_else_");
    assert_refused(&scratch, "model.safetensors: is damaged or was edited: it has lost");
    for length in [weights.len() - 4, 100, 0] {
        scratch.write("model/model.safetensors", &weights[..length]);
        assert_refused(&scratch, "model.safetensors: is truncated");
    }
    fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    assert_refused(&scratch, "model.safetensors: ");
}

#[test]
fn another_models_vocabulary_is_refused() {
    let scratch = Scratch::with_model();
    scratch.edit("dict.txt", "solu 5470", "other 5470");
    scratch.run("import checkpoint.pt dict.txt --out other").succeeded();
    scratch.write("model/vocabulary.json", scratch.read("other/vocabulary.json"));
    assert_refused(&scratch, "saved with other words");
}

#[test]
fn weights_from_another_program_load_if_their_tensors_are_right() {
    let scratch = Scratch::with_model();
    let expected = scratch.run("score model text.txt").succeeded().stdout;
    let weights = scratch.read("model/model.safetensors");
    let mut tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    scratch.write("model/model.safetensors", safetensors::serialize(tensors.clone(), None).unwrap());
    assert_eq!(scratch.run("score model text.txt").succeeded().stdout, expected);
    let (name, _) = tensors.remove(0);
    scratch.write("model/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    assert_refused(&scratch, &format!("has no tensor {name}"));
}

#[test]
fn what_is_no_model_is_refused() {
    let scratch = Scratch::with_model();
    scratch.run("generate absent").refused("absent: ");
    scratch.run("generate .").refused("it has no config.json");
    scratch.run("generate checkpoint.pt").refused("gcnn import");
}

#[test]
fn an_export_holds_no_path_of_this_machine() {
    let scratch = Scratch::with_model();
    scratch.run(&format!("export model --to fairseq --out '{}'", scratch.path("private").display())).succeeded();
    assert!(!String::from_utf8_lossy(&scratch.read("private/checkpoint.pt")).contains("private"));
}
