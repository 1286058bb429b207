//! Finds the fastest variant of every launch on this card, and checks each variant's result on the way.
//!
//! A *round* gives every launch its next variant at once. The batch is run and compared with the CPU backend's result,
//! and then each launch is timed alone. That misses what launches do for each other, so last of all whole plans are
//! timed too, with and without the variants that won.

use std::time::Instant;

use serde::Serialize;

use super::agreement::{Outcome, reference_options, tame_engine, tolerance};
use super::{Budget, Size, Tokens, median};
use crate::backend::profile::{KernelTime, fuses_blocks};
use crate::backend::tuning::{Card, Choice, LaunchEntry, LaunchKey, PlanEntry, Task, Tuning};
use crate::backend::{Engine, Options, Step, probe};
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::tape::Network;

/// The batch repeats its first sequences, of about this many tokens, so that the CPU need compute only those.
const DISTINCT_TOKENS: usize = 2048;
const DROPOUT: f32 = 0.2;
/// A launch is repeated as often as the whole batch runs in this time, within limits.
const REPEAT_SECONDS: f64 = 0.2;
const MOST_REPEATS: usize = 50;
const PLAN_SECONDS: f64 = 0.5;
const MOST_PLAN_REPEATS: usize = 1000;
/// The formula's choice stays unless another takes less than this share of its time, since less may be noise.
const CLEAR_WIN: f64 = 0.99;

/// One way to run something, and how it did.
#[derive(Clone, Debug, Serialize)]
pub struct Trial<How> {
    /// What was tried.
    #[serde(flatten)]
    pub how: How,
    /// Its median time.
    pub seconds: f64,
    /// The error of the whole batch's result, against the CPU backend.
    pub error: f64,
}

/// All trials of one thing. The first is the formula's choice.
#[derive(Clone, Debug, Serialize)]
pub struct Contest<How> {
    /// The trials, in the order in which they ran.
    pub trials: Vec<Trial<How>>,
}

/// All trials of one launch.
#[derive(Clone, Debug, Serialize)]
pub struct LaunchContest {
    /// What the table knows the launch by.
    #[serde(flatten)]
    pub key: LaunchKey,
    /// The first of the layers that share the key.
    pub layer: String,
    /// Its trials.
    #[serde(flatten)]
    pub contest: Contest<Choice>,
    /// The launch that is timed, and its variants.
    #[serde(skip)]
    index: usize,
    #[serde(skip)]
    candidates: Vec<Choice>,
}

/// The choices that concern a whole plan. `None` leaves one to the formula.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct WholePlan {
    /// Whether its launches are those that won alone, and not the formula's.
    pub tuned_launches: bool,
    /// Whether bottleneck blocks are fused.
    pub fuse_blocks: Option<bool>,
    /// Whether independent launches run side by side.
    pub branches: Option<bool>,
}

/// What was found for one task at one size.
#[derive(Debug, Serialize)]
pub struct Findings {
    /// What the batch was run for.
    pub task: Task,
    /// The batch's size.
    #[serde(flatten)]
    pub size: Size,
    /// The trials of each launch alone.
    pub launches: Vec<LaunchContest>,
    /// The trials of whole plans.
    pub plans: Contest<WholePlan>,
}

impl<How> Contest<How> {
    /// Returns the trial of the formula's choice.
    pub fn formula(&self) -> &Trial<How> {
        &self.trials[0]
    }

    /// Returns the fastest trial, unless that only just beats the formula's.
    pub fn winner(&self) -> &Trial<How> {
        let clear_wins = self.trials.iter().filter(|trial| trial.seconds < CLEAR_WIN * self.formula().seconds);
        clear_wins.min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or(self.formula())
    }
}

impl Findings {
    /// Adds the winners. A launch that the table has already keeps its entry.
    pub fn add_to(&self, table: &mut Tuning) {
        self.add_plan_to(self.plans.winner().how, table);
    }

    fn add_plan_to(&self, WholePlan { tuned_launches, fuse_blocks, branches }: WholePlan, table: &mut Tuning) {
        table.plans.push(PlanEntry { task: self.task, tokens: self.size.tokens(), fuse_blocks, branches });
        for LaunchContest { key, contest, .. } in &self.launches {
            let trial = if tuned_launches { contest.winner() } else { contest.formula() };
            if table.launches.iter().all(|entry| entry.key != *key) {
                table.launches.push(LaunchEntry { key: key.clone(), choice: trial.how.clone() });
            }
        }
    }
}

/// A network on the GPU that is to be tuned, and on the CPU that checks it.
pub struct Tuner {
    /// The engine on the GPU.
    pub engine: Engine,
    /// The GPU.
    pub card: Card,
    reference: Engine,
}

/// One task at one size, with the result that it must have.
struct Work {
    task: Task,
    batch: Batch,
    expected: Outcome,
}

impl Tuner {
    /// Opens both devices, and refuses options that lead to no GPU.
    pub fn new(network: Network, options: &Options) -> Result<Tuner> {
        let device = probe(options)?;
        let Some(card) = device.card().cloned() else {
            let reason = device.device().fallback.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            return Err(Error::Device(format!("tuning needs a GPU, and the device is the CPU{reason}")));
        };
        let engine = tame_engine(network.clone(), options)?;
        let reference = tame_engine(network, &reference_options(device.device(), options.threads))?;
        Ok(Tuner { engine, card, reference })
    }

    /// `progress` hears of each round, with their number. A wrong result is an error, which names the variant.
    pub fn tune(&mut self, task: Task, size: Size, progress: &mut dyn FnMut(usize, usize)) -> Result<Findings> {
        let work = self.work(task, size)?;
        let mut findings = Findings { task, size, launches: Vec::new(), plans: Contest { trials: Vec::new() } };

        // Fused blocks also change the other launches' rows, so each form of the plan has rounds of its own.
        self.engine.follow(self.table(&work, Some(true)))?;
        let can_fuse = fuses_blocks(&self.launches(&work)?);
        let forms: &[Option<bool>] = if can_fuse { &[Some(false), Some(true)] } else { &[None] };
        for &fuse_blocks in forms {
            let contests = self.run_rounds(&work, fuse_blocks, &findings.launches, progress)?;
            findings.launches.extend(contests);
        }

        let mut plans = vec![WholePlan { tuned_launches: false, fuse_blocks: None, branches: None }];
        for &fuse_blocks in forms {
            for tuned_launches in [false, true] {
                let with = |branches| WholePlan { tuned_launches, fuse_blocks, branches };
                plans.extend([None, Some(false), Some(true)].map(with));
            }
        }
        let mut seen = Vec::new();
        for plan in plans {
            let mut table = Tuning::new(self.card.clone());
            findings.add_plan_to(plan, &mut table);
            self.engine.follow(table)?;
            let launches = self.launches(&work)?;
            if !seen.contains(&launches) {
                seen.push(launches);
                let error = self.check(&work, || format!("the plan {}", serde_json::json!(plan)))?;
                let repeats = ((PLAN_SECONDS / self.time_batch(&work, 1)?) as usize).clamp(1, MOST_PLAN_REPEATS);
                let seconds = self.time_batch(&work, repeats)?;
                findings.plans.trials.push(Trial { how: plan, seconds, error });
            }
        }
        Ok(findings)
    }

    fn work(&mut self, task: Task, size: Size) -> Result<Work> {
        let fits = |sequences: &usize| size.batch.is_multiple_of(*sequences);
        let distinct = (1..=DISTINCT_TOKENS / size.length).rev().find(fits).unwrap_or(1);
        let first = Tokens::new(self.engine.network().vocab_size).batch(Size { batch: distinct, ..size });
        let copies = size.batch / distinct;
        let mut batch = Batch::new();
        for segment in first.segments.iter().cycle().take(size.batch) {
            // The same position gives a copy the same dropout masks, and so the batch the same mean gradient.
            batch.push_at(segment.position, &first.inputs[segment.rows.clone()], &first.targets[segment.rows.clone()]);
        }
        let once = outcome(&mut self.reference, task, &first)?;
        Ok(Work { task, batch, expected: Outcome { logprobs: once.logprobs.repeat(copies), ..once } })
    }

    /// Tries every variant of the launches that are not among those `done`.
    fn run_rounds(
        &mut self,
        work: &Work,
        fuse_blocks: Option<bool>,
        done: &[LaunchContest],
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Vec<LaunchContest>> {
        let by_formula = self.table(work, fuse_blocks);
        self.engine.follow(by_formula.clone())?;
        self.check(work, || "the formula's plan".into())?;
        let mut contests = contests_of(self.launches(work)?);
        contests.retain(|contest| done.iter().all(|other| other.key != contest.key));
        let batch_seconds = self.time_batch(work, 1)?;
        let repeats = ((REPEAT_SECONDS / batch_seconds) as usize).clamp(1, MOST_REPEATS);

        let rounds = contests.iter().map(|contest| contest.candidates.len()).max().unwrap_or(0);
        for round in 0..rounds {
            progress(round, rounds);
            let mut entrants: Vec<_> = contests.iter_mut().filter(|contest| round < contest.candidates.len()).collect();
            let entry = |contest: &LaunchContest| LaunchEntry {
                key: contest.key.clone(),
                choice: contest.candidates[round].clone(),
            };
            let launches = entrants.iter().map(|contest| entry(contest)).collect();
            let error = self.check_variants(work, Tuning { launches, ..by_formula.clone() })?;

            let is_entrant = |index, _: &KernelTime| entrants.iter().any(|contest| contest.index == index);
            let timed = self.engine.time_kernels(&work.batch, step(work.task).as_ref(), &is_entrant, repeats)?;
            for (contest, samples) in entrants.iter_mut().zip(timed) {
                let how = samples.launch.variants.expect("an entrant has variants").chosen;
                assert_eq!(how, contest.candidates[round], "the plan follows the table");
                contest.contest.trials.push(Trial { how, seconds: median(&samples.seconds), error });
            }
        }
        Ok(contests)
    }

    /// Follows `table` and checks the result. If that is wrong, it tries each entry alone to name the one at fault.
    fn check_variants(&mut self, work: &Work, table: Tuning) -> Result<f64> {
        self.engine.follow(table.clone())?;
        let together = self.check(work, || "a combination of variants".into());
        if together.is_err() {
            for entry in &table.launches {
                self.engine.follow(Tuning { launches: vec![entry.clone()], ..table.clone() })?;
                let LaunchKey { kernel, outputs, inputs, rows, .. } = &entry.key;
                self.check(work, || format!("{kernel} as {}, on {rows} × {inputs} × {outputs},", entry.choice))?;
            }
        }
        together
    }

    /// Returns the error of the engine's present plan. `subject` names that plan.
    fn check(&mut self, work: &Work, subject: impl FnOnce() -> String) -> Result<f64> {
        let error = outcome(&mut self.engine, work.task, &work.batch)?.error(&work.expected);
        let limit = tolerance(self.engine.device());
        if error <= limit {
            return Ok(error);
        }
        Err(Error::Device(format!(
            "{} gives a result that is off by {error:.2e}, where rounding explains {limit}",
            subject()
        )))
    }

    fn time_batch(&mut self, work: &Work, repeats: usize) -> Result<f64> {
        let run = |_| {
            let start = Instant::now();
            match step(work.task) {
                Some(step) => drop(self.engine.step(&work.batch, &step)?),
                None => drop(self.engine.score(&work.batch)?),
            }
            Ok(start.elapsed().as_secs_f64())
        };
        let budget = Budget { warmup: Some(0), repeats: Some(repeats), seconds: 0.0 };
        Ok(budget.take_turns(1, run)?[0].timing().seconds)
    }

    fn launches(&mut self, work: &Work) -> Result<Vec<KernelTime>> {
        self.engine.launches(&work.batch, step(work.task).as_ref())
    }

    /// A table with no launches. It has no branches either, so that each launch has the grid for running alone.
    fn table(&self, work: &Work, fuse_blocks: Option<bool>) -> Tuning {
        let plan = PlanEntry { task: work.task, tokens: work.batch.rows(), fuse_blocks, branches: Some(false) };
        Tuning { plans: vec![plan], ..Tuning::new(self.card.clone()) }
    }
}

/// Without a learning rate the update does all of its work and changes no weight.
fn step(task: Task) -> Option<Step> {
    (task == Task::Train).then(|| Step { lr: 0.0, dropout: DROPOUT, ..Step::default() })
}

fn outcome(engine: &mut Engine, task: Task, batch: &Batch) -> Result<Outcome> {
    // The dropout masks follow the count of steps, which timing has moved on.
    engine.steps = 0;
    match task {
        Task::Train => Outcome::gradients(engine, batch, DROPOUT),
        Task::Score => Outcome::scores(engine, batch),
    }
}

/// One contest for each key, in the order of the launches that are to be timed. Of launches that share a key, that is
/// the one with the most work: an LSTM's last steps may have none.
fn contests_of(launches: Vec<KernelTime>) -> Vec<LaunchContest> {
    let mut by_work: Vec<(usize, KernelTime)> = launches.into_iter().enumerate().collect();
    by_work.sort_by_key(|(_, launch)| std::cmp::Reverse(launch.work.flops));
    let mut contests: Vec<LaunchContest> = Vec::new();
    for (index, launch) in by_work {
        let Some(variants) = launch.variants else { continue };
        if contests.iter().all(|contest| contest.key != variants.key) {
            let others = variants.candidates.into_iter().filter(|candidate| *candidate != variants.chosen);
            let candidates = [variants.chosen.clone()].into_iter().chain(others).collect();
            let contest = Contest { trials: Vec::new() };
            contests.push(LaunchContest { key: variants.key, layer: launch.layer, contest, index, candidates });
        }
    }
    contests.sort_by_key(|contest| contest.index);
    contests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formula_keeps_its_place_unless_it_is_clearly_beaten() {
        let winner = |seconds: &[f64]| {
            let trials = seconds.iter().enumerate().map(|(how, &seconds)| Trial { how, seconds, error: 0.0 });
            Contest { trials: trials.collect() }.winner().how
        };
        assert_eq!(winner(&[1.0, 0.995, 1.2]), 0);
        assert_eq!(winner(&[1.0, 0.9, 0.8, 0.85]), 2);
    }
}
