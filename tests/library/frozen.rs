//! A loaded model leaves its weights in their file until they change.

use std::fs;
use std::path::Path;

use gcnn::data::{Batch, Vocabulary};
use gcnn::{Config, Model, Options, Precision, Result, Scoring, Step};

use crate::corpus::options;

/// The embedding is most of it, as in the paper's models.
fn saved_model(folder: &Path, seed: u64) -> Model {
    let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None).unwrap();
    let mut config = Config::preset("tiny").unwrap();
    config.embed = 4096;
    config.cutoffs = vec![50];
    let mut model = Model::new(config, vocabulary, &options()).unwrap();
    model.engine().initialize(seed, 0.0).unwrap();
    model.save(folder).unwrap();
    model
}

fn score(model: &Model) -> Result<f64> {
    Ok(model.score(["the cat"], &Scoring::default())?[0].logprob())
}

#[test]
fn it_holds_only_packed_weights_and_scores_and_learns_as_its_original_does() {
    let folder = tempfile::tempdir().unwrap();
    let mut original = saved_model(folder.path(), 1);
    let mut loaded = Model::load(&folder, &options()).unwrap();
    assert_eq!(score(&loaded).unwrap(), score(&original).unwrap());
    let file_bytes = fs::metadata(folder.path().join("model.safetensors")).unwrap().len() as usize;
    assert!(original.engine().peak_bytes() - loaded.engine().peak_bytes() > file_bytes * 9 / 10);

    let mut batch = Batch::new();
    batch.push(&[2, 5, 60], &[5, 60, 2]).unwrap();
    for _ in 0..2 {
        for (name, _) in original.network().parameters() {
            assert!(loaded.engine().parameter(&name).unwrap() == original.engine().parameter(&name).unwrap(), "{name}");
        }
        let [expected, actual] =
            [&mut original, &mut loaded].map(|model| model.engine().step(&batch, &Step::default()));
        assert_eq!(actual.unwrap(), expected.unwrap());
    }
}

#[test]
fn its_file_may_be_replaced_or_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let expected = score(&saved_model(folder.path(), 1)).unwrap();
    let loaded = Model::load(&folder, &options()).unwrap();
    saved_model(folder.path(), 2);
    assert_eq!(score(&loaded).unwrap(), expected);
    drop(folder);
    assert_eq!(score(&loaded).unwrap(), expected);
}

#[test]
fn a_write_into_its_file_changes_no_score() {
    let [folder, other] = [1, 2].map(|seed| {
        let folder = tempfile::tempdir().unwrap();
        saved_model(folder.path(), seed);
        folder
    });
    let mut options: Options = options();
    options.precision = Precision::Int8;
    let loaded = Model::load(&folder, &options).unwrap();
    let expected = score(&Model::load(&folder, &options).unwrap()).unwrap();
    let [path, other_path] = [&folder, &other].map(|folder| folder.path().join("model.safetensors"));
    for bytes in [fs::read(other_path).unwrap(), Vec::new()] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(score(&loaded).unwrap(), expected);
    }
}
