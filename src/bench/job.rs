//! A whole model at work on batches of one size.

use std::hint::black_box;
use std::time::Instant;

use serde_json::{Value, json};

use super::agreement::tame;
use super::contest::{Contender, merged, setting};
use super::peer::Assignment;
use super::{Size, Tokens, median};
use crate::backend::profile::KernelTime;
use crate::backend::{Engine, Options, Part, Step, flops};
use crate::data::{Batch, Dataset, Mode, Vocabulary};
use crate::error::{Result, ensure, ensure_setting};
use crate::infer::State;
use crate::model::{Config, Description, Model};
use crate::train::Recipe;

/// The ids that come before a vocabulary's words.
const MARKERS: usize = Vocabulary::UNK as usize + 1;
/// A batch's arithmetic depends on the tails that it meets, so it is counted on this many tokens.
const COUNTED_TOKENS: usize = 1 << 16;
/// A pipeline goes round this many batches, which are made before the clock starts.
const PIPELINE_BATCHES: usize = 16;

/// What is done with each batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    /// It is scored.
    Scoring,
    /// Its one token advances a state, which then gives the whole distribution.
    Generating,
    /// It is one such step.
    Training(Step),
}

impl Workload {
    /// The steps of a recipe, at its highest learning rate.
    pub fn training(recipe: &Recipe) -> Workload {
        Workload::Training(recipe.step(recipe.lr))
    }

    /// The step, if the workload trains.
    pub fn step(&self) -> Option<&Step> {
        match self {
            Workload::Scoring | Workload::Generating => None,
            Workload::Training(step) => Some(step),
        }
    }
}

/// A model whose words are numbers. Its weights are random, and large enough that a peer's fault shows in its results.
pub fn random_model(config: Config, vocab_size: usize, options: &Options) -> Result<Model> {
    config.network(vocab_size)?;
    ensure_setting!(vocab_size > MARKERS, "measuring", "vocab_size" = vocab_size, "above its {MARKERS} markers");
    let words: String = (MARKERS..vocab_size).map(|id| format!("{id}\n")).collect();
    let vocabulary = Dataset::from_text(&words, None)?.vocabulary().clone();
    let mut model = Model::blank(Description { config, vocabulary, mode: Mode::Sentence }, options)?;
    tame(model.engine())?;
    Ok(model)
}

/// Times a model from token ids on the host to results on the host, on fresh tokens each time.
pub struct Job<'a> {
    model: &'a mut Model,
    workload: Workload,
    size: Size,
    tokens: Tokens,
    state: Option<State>,
    /// The keys of its record that say what is measured.
    pub case: Value,
}

impl<'a> Job<'a> {
    /// `names` are the keys that only the caller knows, such as `bench` and `model`.
    pub fn new(model: &'a mut Model, workload: Workload, size: Size, names: Value) -> Job<'a> {
        let network = model.network();
        let sample = Tokens::new(network.vocab_size).batch(Size { batch: 1, length: COUNTED_TOKENS });
        let per_token = |count: u64| Some(count as f64 / COUNTED_TOKENS as f64 * size.tokens() as f64);
        let flops = match workload {
            Workload::Scoring => per_token(flops::forward(&network, &sample)),
            Workload::Training(_) => per_token(flops::training(&network, &sample)),
            Workload::Generating => None,
        };
        let case = json!({
            "batch": size.batch, "length": size.length, "shape": model.config(), "vocab_size": network.vocab_size,
            "parameters": network.parameter_count(), "optimizer": workload.step().map(|step| step.optimizer),
            "flops": flops,
        });
        Job { tokens: Tokens::new(network.vocab_size), model, workload, size, state: None, case: merged(names, case) }
    }

    /// The same work for a peer. Its check takes steps, if the workload trains.
    pub fn assignment(&mut self) -> Result<Assignment> {
        Assignment::new(self.model.engine(), self.workload, self.size, None, self.case.clone())
    }

    /// The mean time of `count` batches in a row, each started before the one in front of it is waited for. That is how
    /// training and evaluation run.
    pub fn time_pipelined(&mut self, count: usize) -> Result<f64> {
        let batches: Vec<Batch> = (0..count.min(PIPELINE_BATCHES)).map(|_| self.tokens.batch(self.size)).collect();
        let (engine, step) = (self.model.engine(), self.workload.step());
        // Each of the two host buffers has graphs of its own, which the warm-up makes.
        run_pipelined(engine, step, batches.iter().flat_map(|batch| [batch, batch]))?;
        let start = Instant::now();
        run_pipelined(engine, step, batches.iter().cycle().take(count))?;
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }

    /// Every launch of one batch, in order, with its median time over some `repeats`.
    pub fn profile(&mut self, repeats: usize) -> Result<Vec<KernelTime>> {
        let batch = self.tokens.batch(self.size);
        let runs = (0..repeats.max(1)).map(|_| self.model.engine().profile(&batch, self.workload.step()));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let with_median = |(index, launch): (usize, &KernelTime)| {
            let times: Vec<f64> = runs.iter().filter_map(|run| Some(run.get(index)?.seconds)).collect();
            KernelTime { seconds: median(&times), ..launch.clone() }
        };
        Ok(runs[0].iter().enumerate().map(with_median).collect())
    }
}

impl Contender for Job<'_> {
    fn run(&mut self) -> Result<f64> {
        let batch = self.tokens.batch(self.size);
        let start = Instant::now();
        match &self.workload {
            Workload::Scoring => drop(self.model.engine().score(&batch)?),
            Workload::Training(step) => check_finite(self.model.engine().step(&batch, step)?.applied)?,
            Workload::Generating => {
                let before = self.state.take().map_or_else(|| self.model.start(), Ok)?;
                let after = self.state.insert(self.model.advance([(&before, batch.inputs[0])])?.remove(0));
                black_box(self.model.distribution(after)?);
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }

    fn record(&self) -> Value {
        let engine = self.model.lock();
        merged(merged(self.case.clone(), setting(engine.device())), json!({"peak_bytes": engine.peak_bytes()}))
    }
}

fn run_pipelined<'a>(engine: &mut Engine, step: Option<&Step>, batches: impl Iterator<Item = &'a Batch>) -> Result<()> {
    let mut logprobs = Vec::new();
    let mut finish = |engine: &mut Engine, scores| match scores {
        Some(scores) => {
            logprobs.clear();
            engine.finish_scoring(scores, &mut logprobs)
        }
        None => check_finite(engine.collect()?.applied),
    };
    let mut in_flight = None;
    for batch in batches {
        let scores = match step {
            Some(step) => engine.submit(batch, &mut [], step, Part::whole(batch)).map(|()| None)?,
            None => Some(engine.start_scoring(batch, &mut [])?),
        };
        in_flight.replace(scores).map_or(Ok(()), |earlier| finish(engine, earlier))?;
    }
    in_flight.map_or(Ok(()), |last| finish(engine, last))
}

/// A step that is not applied skips the update, and would look faster than it is.
fn check_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, "the loss or its gradient is not finite, so the time would mean nothing");
    Ok(())
}
