//! The whole program, at a toy size.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use gcnn::data::{Dataset, Mode, PrepareOptions, SplitName};
use gcnn::{Model, Scoring};
use serde_json::Value;
use tempfile::TempDir;

use super::*;

const TOY: &str = "--device cpu --threads 1 --embed 8 --width 8 --blocks 1 --cutoffs 10 --steps 12 --batch-tokens 32 \
                   --window 16 --validations 1 --momentum 0.9 --momenta 0.9 --contexts 3,7 --seeds 2 --repeats 1";

/// A folder whose `data` has lines that count up in steps of `stride`.
fn scratch(stride: usize) -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    let write = |name: &str, lines: usize| {
        let line = |first| (0..6).map(|index| format!("w{} ", (first + index * stride) % 17)).collect::<String>();
        let path = scratch.path().join(name);
        fs::write(&path, (0..lines).map(|first| line(first) + "\n").collect::<String>()).unwrap();
        path
    };
    let mut text = PrepareOptions::new([write("train.txt", 60)]);
    text.valid = Some(write("valid.txt", 9));
    text.test = Some(write("test.txt", 5));
    Dataset::prepare(&text, scratch.path().join("data"), |_| {}).unwrap();
    scratch
}

fn args(scratch: &Path, out: &Path, words: &str) -> Args {
    let data = scratch.join("data");
    let paths = ["studies", "--out", out.to_str().unwrap(), data.to_str().unwrap()];
    let command = <Args as clap::CommandFactory>::command().args_override_self(true);
    let matches = command.get_matches_from(paths.into_iter().chain(words.split_whitespace()));
    clap::FromArgMatches::from_arg_matches(&matches).unwrap()
}

/// Runs the program until it has asked `patience` times whether to stop. Returns how often it asked.
fn toy(scratch: &Path, out: &Path, words: &str, patience: usize) -> Result<usize, String> {
    let asked = Cell::new(0);
    let must_stop = || asked.replace(asked.get() + 1) >= patience;
    run(&args(scratch, out, &format!("{TOY} {words}")), &must_stop).map_err(|error| error.to_string())?;
    Ok(asked.get())
}

fn rows(out: &Path, study: &str) -> Vec<Value> {
    folder::read_json::<Value>(&out.join(format!("{study}.json"))).unwrap()["rows"].as_array().unwrap().clone()
}

#[test]
fn every_study_reports_the_perplexity_of_its_best_rate() {
    let scratch = scratch(1);
    let out = scratch.path().join("out");
    toy(scratch.path(), &out, "gates context training lstm optimizers", usize::MAX).unwrap();
    for (study, count) in [("gates", 6), ("context", 4), ("training", 4), ("lstm", 2), ("optimizers", 9)] {
        let read = |kind| fs::read_to_string(out.join(format!("{study}.{kind}"))).unwrap();
        let rows = rows(&out, study);
        let markdown = read("md");
        let plot = read("svg");
        assert_eq!(rows.len(), count);
        for row in rows {
            let perplexities = |key: &str| {
                Vec::from_iter(row[key].as_array().unwrap().iter().filter_map(|run| run["valid_perplexity"].as_f64()))
            };
            let label = row["label"].as_str().unwrap();
            let seeds = perplexities("runs");
            assert_ne!(seeds[0], seeds[1]);
            assert!(markdown.contains(&format!("| {:.1} (", seeds[0].midpoint(seeds[1]))) && plot.contains(label));
            assert!(study == "context" || perplexities("tried").iter().all(|&tried| seeds[0] <= tried), "{label}");
        }
    }
    assert!(fs::read_to_string(out.join("lstm-latency.svg")).unwrap().contains("LSTM"));

    let run = &rows(&out, "context")[2]["runs"][1];
    let folder = out.join(format!("runs/glu-context3-stream-momentum0.9/lr{}-seed2", run["lr"].as_f64().unwrap()));
    let mut options = Options::default();
    let mut scoring = Scoring::default();
    options.device = Device::Cpu;
    scoring.mode = Mode::Stream;
    let model = Model::load(folder, &options).unwrap();
    let data = Dataset::open(scratch.path().join("data")).unwrap();
    for (split, key) in [(SplitName::Valid, "valid_perplexity"), (SplitName::Test, "test_perplexity")] {
        let measured = model.evaluate(data.split(split).unwrap(), &scoring).unwrap().perplexity;
        assert!((run[key].as_f64().unwrap() / measured - 1.0).abs() < 1e-4, "{key}");
    }
}

#[test]
fn an_interrupted_study_goes_on_to_the_same_results_and_repeats_nothing() {
    let scratch = scratch(1);
    let study = |out: &str, words, patience| toy(scratch.path(), &scratch.path().join(out), words, patience);
    let whole = study("unbroken", "lstm --validations 2", usize::MAX).unwrap();
    // Past the first run, and past the second one's first validation.
    assert!(study("broken", "lstm --validations 2", 24).unwrap_err().starts_with("interrupted"));
    assert!(study("broken", "lstm --validations 2", usize::MAX).unwrap() <= whole - 24);
    assert_eq!(rows(&scratch.path().join("broken"), "lstm"), rows(&scratch.path().join("unbroken"), "lstm"));
    assert_eq!(study("broken", "lstm --validations 2 --seeds 1", 0), Ok(0));
}

#[test]
fn a_folder_of_other_data_or_settings_is_refused() {
    let other = scratch(2);
    let scratch = scratch(1);
    let data = scratch.path();
    let out = scratch.path().join("out");
    // Settings that trained nothing bind nothing.
    assert_eq!(toy(data, &out, "context --contexts 40 --steps 5", 0).unwrap_err(), "a context of 40 needs --blocks 2");
    assert!(toy(data, &out, "gates", 3).unwrap_err().starts_with("interrupted"));
    assert!(toy(data, &out, "gates --clip 0.3", 0).unwrap_err().contains("holds runs with --clip 0.1, not 0.3"));
    assert!(toy(other.path(), &out, "gates", 0).unwrap_err().contains("holds runs on other data"));
    assert!(toy(data, other.path(), "gates", 0).unwrap_err().contains("is not empty"));
}

#[test]
fn a_diverged_run_is_a_result() {
    let scratch = scratch(1);
    // The first overflows, and the second stays finite.
    for lr in ["1e30", "3e4"] {
        let out = scratch.path().join(lr);
        toy(scratch.path(), &out, &format!("lstm --lr {lr}"), usize::MAX).unwrap();
        let tried = rows(&out, "lstm")[0]["tried"].as_array().unwrap().clone();
        assert!(tried.len() > 3 && tried.last().unwrap()["valid_perplexity"].is_null());
        assert!(fs::read_to_string(out.join("lstm.md")).unwrap().contains(": diverged"));
    }
}

#[test]
fn variants_have_the_base_models_size_and_their_own_context() {
    for size in ["", "--width 512 --blocks 4 --taps 5 --embed 128 --cutoffs 2000"] {
        let Args { settings, scope, studies, .. } =
            args(Path::new("."), Path::new("."), &format!("gates context training lstm optimizers {size}"));
        let network = |variant: &variant::Variant| variant.config(&settings, 10_000).unwrap().network(10_000).unwrap();
        // The embedding is the same in all, and would hide a difference.
        let count = |variant| (network(&variant).parameter_count() - 10_000 * settings.embed) as f64;
        for (label, variant) in studies.iter().flat_map(|study| study.variants(&settings, &scope)) {
            assert!((count(variant) / count(settings.base(variant.mode)) - 1.0).abs() < 0.02, "{label}");
            assert!(!network(&variant).parameters().iter().any(|(name, _)| name.contains("projections")), "{label}");
        }
        let width = settings.width;
        let taps = settings.taps;
        let blocks = settings.blocks;
        let layers = format!("[({width},1)]+[({width},{taps},0),({width},{taps},2)]*{blocks}");
        assert_eq!(settings.base(Mode::Stream).config(&settings, 10_000).unwrap().layers, layers.parse().unwrap());
        let variants = Study::Context.variants(&settings, &scope);
        let contexts = Vec::from_iter(variants.iter().filter_map(|(_, variant)| network(variant).context()));
        assert_eq!(contexts, [3, 5, 9, 13, 29, 61].repeat(2));
    }
}
