//! Models trained by fairseq and PyTorch, against what those computed with them.

use std::fs;
use std::path::{Path, PathBuf};

use gcnn::data::{Batch, Mode, Vocabulary};
use gcnn::{Config, Layers, Model, Oov, Scoring, Step, import_fairseq};
use safetensors::SafeTensors;
use serde::Deserialize;

use super::Case;
use super::support::compare::{assert_logprobs, assert_relative, assert_tensors};
use super::support::{
    Platform, Setup, Tensors, Values, fixtures_folder, read_gradients, shared_folder, widen, write_parameters,
};

struct Fixture {
    folder: PathBuf,
    text: String,
    expected: Expected,
}

#[derive(Deserialize)]
struct Expected {
    sentence_logprobs: Vec<Vec<f64>>,
    stream_logprobs: Vec<f64>,
    steps: Vec<ExpectedStep>,
    /// The model's shape, where there is no checkpoint to hold it.
    #[serde(flatten)]
    lstm: Option<LstmShape>,
}

#[derive(Deserialize)]
struct ExpectedStep {
    loss: f64,
    grad_norm: f64,
}

#[derive(Deserialize)]
struct LstmShape {
    embed: usize,
    lstm: Vec<usize>,
    cutoffs: Vec<usize>,
}

type Check = fn(&Fixture, &Setup);

pub(super) fn cases() -> Vec<Case> {
    let committed = fixtures_folder();
    let shared = shared_folder();
    let folders = [
        ("adaptive", committed.join("fairseq/adaptive")),
        ("full", committed.join("fairseq/full-legacy")),
        ("lstm", committed.join("lstm")),
        ("shared_adaptive", shared.join("fairseq/adaptive")),
        ("shared_full", shared.join("fairseq/full-legacy")),
    ];
    let checks: [(&str, Check); 4] =
        [("scores", scores), ("small_batches", small_batches), ("gradients", gradients), ("updates", updates)];
    let mut all = Vec::new();
    for (fixture, folder) in folders {
        let is_absent = fixture.starts_with("shared") && !folder.exists();
        let missing = is_absent.then(|| format!("{} is absent; GCNN_SHARED moves it", folder.display()));
        for (name, check) in checks {
            let folder = folder.clone();
            let run = move |platform: &Platform| {
                let fixture = Fixture::open(folder);
                for setup in platform.usual() {
                    check(&fixture, setup);
                }
            };
            all.push(Case { missing: missing.clone(), ..Case::new(format!("{fixture}_{name}"), run) });
        }
    }
    all.push(Case::new("adaptive_on_every_variant", |platform| {
        let fixture = Fixture::open(fixtures_folder().join("fairseq/adaptive"));
        for setup in &platform.variants {
            scores(&fixture, setup);
            gradients(&fixture, setup);
        }
    }));
    all
}

impl Fixture {
    fn open(folder: PathBuf) -> Fixture {
        let read = |name| fs::read_to_string(folder.join(name)).expect("GCNN_FIXTURES moves the committed fixtures");
        Fixture { text: read("text.txt"), expected: serde_json::from_str(&read("expected.json")).unwrap(), folder }
    }

    fn model(&self, setup: &Setup) -> Model {
        let vocabulary = Vocabulary::open(self.folder.join("dict.txt"), None).unwrap();
        let Some(LstmShape { embed, lstm, cutoffs }) = &self.expected.lstm else {
            let scratch = tempfile::tempdir().unwrap();
            let imported = scratch.path().join("model");
            import_fairseq(self.folder.join("checkpoint.pt"), vocabulary, &imported).unwrap();
            return Model::load(imported, &setup.0).unwrap();
        };
        let mut config = Config::preset("lstm-small").unwrap();
        config.embed = *embed;
        config.layers = Layers::Lstm(lstm.clone());
        config.cutoffs = cutoffs.clone();
        let mut model = Model::new(config, vocabulary, &setup.0).unwrap();
        write_parameters(model.engine(), &read_tensors(&self.folder.join("weights.safetensors")));
        model
    }

    /// Every line as a sentence.
    fn batch(&self, vocabulary: &Vocabulary) -> Batch {
        let mut batch = Batch::new();
        for line in self.text.lines() {
            let ids = [vec![Vocabulary::EOS], vocabulary.encode(line), vec![Vocabulary::EOS]].concat();
            batch.push(&ids[..ids.len() - 1], &ids[1..]).unwrap();
        }
        batch
    }

    /// Scores the first `lines` in both modes.
    fn check_scores(&self, model: &Model, setup: &Setup, lines: usize, batch_tokens: usize) {
        let Expected { sentence_logprobs, stream_logprobs, .. } = &self.expected;
        let sentences = sentence_logprobs[..lines].concat();
        for (mode, expected) in [(Mode::Sentence, &sentences[..]), (Mode::Stream, &stream_logprobs[..sentences.len()])]
        {
            let mut scoring = Scoring::default();
            scoring.mode = mode;
            scoring.batch_tokens = batch_tokens;
            // The references charge nothing for an unknown word's spelling.
            scoring.oov = Oov::Unk;
            let document: String = self.text.lines().take(lines).flat_map(|line| [line, "\n"]).collect();
            let scores = model.score([&document], &scoring).unwrap();
            let actual: Vec<f64> = scores.iter().flat_map(|score| widen(&score.token_logprobs)).collect();
            let what = format!("{setup}, {mode} mode, {batch_tokens} tokens a batch");
            assert_logprobs(&what, &actual, expected, setup.tolerance().logprob);
        }
    }
}

fn read_tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        (name, Values { shape: view.shape().to_vec(), data: widen(&bytemuck::pod_collect_to_vec(view.data())) })
    });
    tensors.collect()
}

fn scores(fixture: &Fixture, setup: &Setup) {
    fixture.check_scores(&fixture.model(setup), setup, fixture.text.lines().count(), 100_000);
}

/// One token at a time, fewer than any of these models' contexts, and about one line.
fn small_batches(fixture: &Fixture, setup: &Setup) {
    let model = fixture.model(setup);
    for (lines, batch_tokens) in [(2, 1), (2, 5), (4, 23)] {
        fixture.check_scores(&model, setup, lines, batch_tokens);
    }
}

fn gradients(fixture: &Fixture, setup: &Setup) {
    let mut model = fixture.model(setup);
    let batch = fixture.batch(model.vocabulary());
    let actual = read_gradients(model.engine(), &batch, &Step::default());
    let expected = read_tensors(&fixture.folder.join("gradients.safetensors"));
    assert_tensors(&format!("{setup}, gradients"), &actual, &expected, setup.tolerance().gradient);
}

fn updates(fixture: &Fixture, setup: &Setup) {
    let mut model = fixture.model(setup);
    let mut step = Step::default();
    let tolerance = setup.tolerance();
    step.lr = 1.0;
    step.momentum = 0.99;
    step.clip = 0.1;
    step.weight_decay = 1e-3;
    let batch = fixture.batch(model.vocabulary());
    assert_eq!(fixture.expected.steps.len(), 5);
    for (number, expected) in (1..).zip(&fixture.expected.steps) {
        let report = model.engine().step(&batch, &step).unwrap();
        let what = format!("{setup}, step {number}");
        assert_relative(&format!("{what}: the loss"), report.loss, expected.loss, tolerance.loss);
        assert_relative(&format!("{what}: the norm"), report.grad_norm, expected.grad_norm, tolerance.grad_norm);
    }
}
