//! Trains one variant at one rate and seed, or reads the outcome if that has been done.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use gcnn::data::{Dataset, SplitName};
use gcnn::train::{Ending, Event, Run};
use gcnn::{Config, Error, Model, Options, Scoring};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::folder::{self, about};
use crate::variant::{Settings, Variant};

/// It is written last, so it marks a run as finished.
const OUTCOME: &str = "outcome.json";

pub struct Lab<'a> {
    pub settings: &'a Settings,
    dataset: Dataset,
    options: Options,
    runs: PathBuf,
    must_stop: &'a dyn Fn() -> bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    pub lr: f32,
    pub momentum: f32,
    pub seed: u64,
    /// Of the weights that validated best. `None` if the run diverged.
    pub valid_perplexity: Option<f64>,
    /// Of the same weights, if the data has test text.
    pub test_perplexity: Option<f64>,
    pub curve: Vec<Point>,
    pub device: DeviceUsed,
}

/// A validation, as `metrics.jsonl` has it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Point {
    pub step: u64,
    pub valid_perplexity: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceUsed {
    pub name: String,
    pub precision: String,
    /// As `--threads` gave them.
    pub threads: Option<usize>,
}

impl Outcome {
    /// The validation perplexity, by which a diverged run comes last.
    pub fn badness(&self) -> f64 {
        self.valid_perplexity.unwrap_or(f64::INFINITY)
    }
}

impl<'a> Lab<'a> {
    pub fn open(
        data: &Path,
        out: &Path,
        settings: &'a Settings,
        options: Options,
        must_stop: &'a dyn Fn() -> bool,
    ) -> Result<Lab<'a>> {
        let dataset = Dataset::open(data)?;
        if dataset.split(SplitName::Valid).is_none() {
            return Err(about(data)("has no validation text: prepare it with --valid").into());
        }
        folder::claim(out, data, settings)?;
        Ok(Lab { settings, dataset, options, runs: out.join(folder::RUNS), must_stop })
    }

    pub fn vocab_size(&self) -> usize {
        self.dataset.vocabulary().len()
    }

    /// The variant's shape for this data.
    pub fn config(&self, variant: &Variant) -> Result<Config> {
        variant.config(self.settings, self.vocab_size())
    }

    /// The best weights of a run.
    pub fn load(&self, variant: &Variant, lr: f32, seed: u64) -> Result<Model> {
        Ok(Model::load(self.folder(variant, lr, seed), &self.options)?)
    }

    pub fn device_of(&self, model: &mut Model) -> DeviceUsed {
        let name = model.engine().device_name().to_owned();
        let precision = model.engine().precision();
        DeviceUsed { name, precision: format!("{precision:?}").to_lowercase(), threads: self.options.threads }
    }

    pub fn outcome(&self, variant: &Variant, lr: f32, seed: u64) -> Result<Outcome> {
        let folder = self.folder(variant, lr, seed);
        let path = folder.join(OUTCOME);
        if !path.exists() {
            let outcome = self.train(variant, lr, seed)?;
            let result = outcome.valid_perplexity.map_or("diverged".into(), |perplexity| format!("{perplexity:.1}"));
            eprintln!("{}, rate {lr}, seed {seed}: {result}", variant.name());
            folder::write_json(&path, outcome)?;
            // It is twice the model's size, and a finished run has no use for it. A diverged one may have none.
            let _ = fs::remove_file(folder.join("checkpoint.safetensors"));
        }
        folder::read_json(&path)
    }

    /// The time of a step of a finished run, from the median of the rates that it has logged.
    pub fn step_seconds(&self, variant: &Variant, lr: f32, seed: u64) -> Result<f64> {
        #[derive(Deserialize)]
        struct Pace {
            tokens_per_second: f64,
        }
        let folder = self.folder(variant, lr, seed);
        let mut rates: Vec<f64> = metrics::<Pace>(&folder)?.iter().map(|pace| pace.tokens_per_second).collect();
        rates.sort_by(f64::total_cmp);
        let median = rates.get(rates.len() / 2).ok_or_else(|| about(&folder)("has logged no step"))?;
        Ok(self.settings.batch_tokens as f64 / median)
    }

    fn folder(&self, variant: &Variant, lr: f32, seed: u64) -> PathBuf {
        self.runs.join(variant.name()).join(format!("lr{lr}-seed{seed}"))
    }

    fn train(&self, variant: &Variant, lr: f32, seed: u64) -> Result<Outcome> {
        let folder = self.folder(variant, lr, seed);
        let recipe = variant.recipe(self.settings, lr, seed);
        let mut model = Model::new(self.config(variant)?, self.dataset.vocabulary().clone(), &self.options)?;
        model.engine().initialize(seed, recipe.dropout)?;
        let mut is_hopeless = false;
        let summary = Run::resume(&folder)?.train(&mut model, &self.dataset, &recipe, |event| {
            is_hopeless |= matches!(event, Event::Validated(valid) if self.is_hopeless(valid.valid_perplexity));
            if is_hopeless || (self.must_stop)() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let (summary, curve) = match summary {
            Err(Error::Diverged { .. }) => (None, metrics::<Point>(&folder)?),
            summary => (Some(summary?), metrics::<Point>(&folder)?),
        };
        // From the curve, since an earlier process may have been killed between that validation and the outcome.
        let summary = summary.filter(|_| !curve.iter().any(|point| self.is_hopeless(point.valid_perplexity)));
        if summary.is_some_and(|summary| summary.ending == Ending::Interrupted) {
            return Err("interrupted; the same command goes on from here".into());
        }
        let valid_perplexity = summary.and_then(|s| s.valid_perplexity);
        let device = self.device_of(&mut model);
        drop(model);
        let mut test_perplexity = None;
        if let (Some(_), Some(test)) = (valid_perplexity, self.dataset.split(SplitName::Test)) {
            let mut scoring = Scoring::default();
            scoring.mode = variant.mode;
            test_perplexity = Some(self.load(variant, lr, seed)?.evaluate(test, &scoring)?.perplexity);
        }
        Ok(Outcome { lr, momentum: variant.momentum, seed, valid_perplexity, test_perplexity, curve, device })
    }

    /// Far worse than guessing. Such a run has diverged, though its numbers are finite.
    fn is_hopeless(&self, perplexity: f64) -> bool {
        perplexity > 10.0 * self.vocab_size() as f64
    }
}

/// The lines of one kind in the metrics of the run in `folder`, those of earlier processes included.
fn metrics<Line: DeserializeOwned>(folder: &Path) -> Result<Vec<Line>> {
    let path = folder.join("metrics.jsonl");
    let metrics = fs::read_to_string(&path).map_err(about(&path))?;
    Ok(metrics.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}
