//! The speed of training on, or scoring, batches of one size.

use std::time::Instant;

use super::{Budget, Size, Timing, Tokens};
use crate::backend::profile::KernelTime;
use crate::backend::{Engine, Optimizer, Options, Part, Step, flops};
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::tape::Network;
use crate::train::Recipe;

const DROPOUT: f32 = 0.2;
/// A pipeline goes round this many batches, which are made before the clock starts.
const PIPELINE_BATCHES: usize = 16;

/// The time and the work of batches of one size.
#[derive(Clone, Copy, Debug)]
pub struct Throughput {
    /// The time of one batch.
    pub timing: Timing,
    /// What the mean batch needs.
    pub flops: f64,
}

/// An engine with random weights.
pub fn random_engine(network: Network, options: &Options) -> Result<Engine> {
    let mut engine = Engine::blank(network, options)?;
    engine.initialize(1, DROPOUT)?;
    Ok(engine)
}

/// What is done with each batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    /// It is scored.
    Scoring,
    /// It is a step of this optimiser, with dropout.
    Training(Optimizer),
}

impl Workload {
    /// The optimiser, if the workload trains.
    pub fn optimizer(self) -> Option<Optimizer> {
        match self {
            Workload::Scoring => None,
            Workload::Training(optimizer) => Some(optimizer),
        }
    }

    /// Times batches of fresh tokens, waiting for each.
    pub fn measure(self, engine: &mut Engine, size: Size, budget: Budget) -> Result<Throughput> {
        let network = engine.network().clone();
        let count = if self.optimizer().is_some() { flops::training } else { flops::forward };
        let mut tokens = Tokens::new(network.vocab_size);
        let mut flops = Vec::new();
        let next_batch = || {
            let batch = tokens.batch(size);
            flops.push(count(&network, &batch) as f64);
            batch
        };
        let timing = budget.time(next_batch, |batch| match self.step() {
            Some(step) => check_finite(engine.step(batch, &step)?.applied),
            None => engine.score(batch).map(drop),
        })?;
        let timed = &flops[flops.len() - timing.runs..];
        Ok(Throughput { timing, flops: timed.iter().sum::<f64>() / timed.len() as f64 })
    }

    /// The mean time of `count` batches in a row, each started before the one in front of it is waited for. That is how
    /// training and evaluation run.
    pub fn measure_pipelined(self, engine: &mut Engine, size: Size, count: usize) -> Result<f64> {
        let mut tokens = Tokens::new(engine.network().vocab_size);
        let batches: Vec<Batch> = (0..count.min(PIPELINE_BATCHES)).map(|_| tokens.batch(size)).collect();
        // Each of the two host buffers has graphs of its own, which the warm-up makes.
        let warm_up = batches.iter().flat_map(|batch| [batch, batch]);
        self.run_pipelined(engine, warm_up)?;
        let start = Instant::now();
        self.run_pipelined(engine, batches.iter().cycle().take(count))?;
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }

    fn run_pipelined<'a>(self, engine: &mut Engine, batches: impl Iterator<Item = &'a Batch>) -> Result<()> {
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
            let scores = match self.step() {
                Some(step) => engine.submit(batch, &mut [], &step, Part::whole(batch)).map(|()| None)?,
                None => Some(engine.start_scoring(batch, &mut [])?),
            };
            in_flight.replace(scores).map_or(Ok(()), |earlier| finish(engine, earlier))?;
        }
        in_flight.map_or(Ok(()), |last| finish(engine, last))
    }

    /// Every launch of one batch, in order.
    pub fn profile(self, engine: &mut Engine, size: Size) -> Result<Vec<KernelTime>> {
        let batch = Tokens::new(engine.network().vocab_size).batch(size);
        engine.profile(&batch, self.step().as_ref())
    }

    fn step(self) -> Option<Step> {
        let recipe = Recipe { dropout: DROPOUT, ..Recipe::default() }.with_optimizer(self.optimizer()?);
        Some(recipe.step(recipe.lr))
    }
}

/// A step that is not applied skips the update, and would look faster than it is.
fn check_finite(is_finite: bool) -> Result<()> {
    let problem = "the loss or its gradient is not finite, so the time would mean nothing";
    if is_finite { Ok(()) } else { Err(Error::Invalid(problem.into())) }
}
