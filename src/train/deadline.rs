//! Fits a run to the time that it may take.
//!
//! A few steps of a model that is then thrown away show how fast the device is. They give a number of steps, which goes
//! into the recipe. From there on nothing depends on the clock, so the run resumes like any other.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::automatic::{Circumstances, MOST_EPOCHS, SIZES, Size};
use super::fit::check_fit;
use super::job::Job;
use super::stepper::Stepper;
use super::validation;
use crate::backend::{Engine, Options, Room, flops};
use crate::data::{Cursor, Dataset, SplitName};
use crate::error::{Error, Result};
use crate::model::{Config, Description, Model};
use crate::ranks::Team;
use crate::settings::{Recipe, Schedule};

/// A trial takes this share of the time, within these limits, and ends with an epoch.
const TRIAL_SHARE: f64 = 0.02;
const LONGEST_TRIAL: Duration = Duration::from_secs(20);
const FEWEST_TRIAL_STEPS: usize = 3;
/// The size is settled after this many trials at most.
const MOST_TRIALS: usize = 3;
/// Validation is timed on about this many tokens.
const SAMPLE_TOKENS: u64 = 4096;
/// This share of the time is kept for saving, and for a device that slows down.
const RESERVE: f64 = 0.05;
/// Short epochs are validated no more often than this in all.
const MOST_VALIDATIONS: u64 = 10;

/// All that a trial needs but the shape and the recipe. Every rank takes part, and gets rank 0's result.
pub(super) struct Trial<'a> {
    job: &'a Job,
    /// When the job began, and the time that it may take.
    deadline: (Instant, Duration),
    dataset: &'a Dataset,
    room: &'a Room,
    options: &'a Options,
    team: &'a Arc<Team>,
    /// It is asked before each step.
    go_on: &'a dyn Fn() -> Result<()>,
    /// The shape that the time was found to suit, with its speed.
    chosen: Option<(Config, Speed)>,
}

/// What a trial has shown.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
struct Speed {
    step_seconds: f64,
    validation_seconds: f64,
    tokens_per_step: f64,
    /// What is left for steps and validations.
    seconds_left: f64,
}

impl<'a> Trial<'a> {
    pub fn new(
        job: &'a Job,
        deadline: (Instant, Duration),
        dataset: &'a Dataset,
        room: &'a Room,
        options: &'a Options,
        team: &'a Arc<Team>,
        go_on: &'a dyn Fn() -> Result<()>,
    ) -> Trial<'a> {
        Trial { job, deadline, dataset, room, options, team, go_on, chosen: None }
    }

    /// Returns `base` with the job's changes, and with as many steps as there is time for. If the size was chosen too, a
    /// corpus that is too small to fill the time gets a run that ends early.
    pub fn fit_length(self, shape: &Config, base: Recipe) -> Result<Recipe> {
        // Only a schedule that knows the run's end can finish the model by then.
        let schedule = match base.schedule {
            Schedule::Plateau | Schedule::Constant | Schedule::Linear => Schedule::Linear,
            Schedule::Cosine => Schedule::Cosine,
        };
        let mut recipe = self.job.recipe.apply(&Recipe { schedule, patience: None, steps: Some(1), ..base });
        let epoch_tokens = self.dataset.train().tokens();
        let most_tokens = if self.chosen.is_some() { (MOST_EPOCHS * epoch_tokens) as f64 } else { f64::INFINITY };
        let speed = match &self.chosen {
            Some((chosen, speed)) if chosen == shape => *speed,
            Some(_) | None => self.measure(shape, &recipe)?,
        };
        speed.fit(&mut recipe, epoch_tokens, most_tokens);
        Ok(recipe)
    }

    /// Returns the widest model that there is time to train, and its recipe, which has no length yet.
    pub fn choose_size(&mut self, corpus: Circumstances) -> Result<(Config, Recipe)> {
        let useful_tokens = (MOST_EPOCHS * corpus.training_tokens) as f64;
        let speed_of = |size: Size| {
            let recipe = Recipe { steps: Some(1), ..self.job.recipe.apply(&size.recipe(useful_tokens, corpus)?) };
            self.measure(&size.shape(corpus)?, &recipe)
        };
        // The first trial is narrow, so that it is short on any device.
        let mut size = Size::for_corpus(corpus).min(SIZES[2]);
        let mut speed = speed_of(size)?;
        for _ in 1..MOST_TRIALS {
            let better =
                self.widest(speed.affordable_tokens() * self.token_cost(size, corpus)?, useful_tokens, corpus)?;
            if better == size {
                break;
            }
            (size, speed) = (better, speed_of(better)?);
        }

        let shape = size.shape(corpus)?;
        self.chosen = Some((shape.clone(), speed));
        Ok((shape, size.recipe(speed.affordable_tokens().min(useful_tokens), corpus)?))
    }

    /// Returns the largest size that fits the memory, and whose tokens cost at most these `multiply_adds`.
    fn widest(&self, multiply_adds: f64, useful_tokens: f64, corpus: Circumstances) -> Result<Size> {
        let mut widest = SIZES[0];
        for size in SIZES {
            let needed = size.fewest_tokens as f64;
            if needed > useful_tokens || needed * self.token_cost(size, corpus)? > multiply_adds {
                break;
            }
            let recipe = size.recipe(needed, corpus)?;
            match self.check_fit(&size.shape(corpus)?, &recipe) {
                Err(Error::OutOfMemory { .. }) => break,
                other => other?,
            }
            widest = size;
        }
        self.team.broadcast(self.team.leads().then_some(widest))
    }

    fn token_cost(&self, size: Size, corpus: Circumstances) -> Result<f64> {
        let network = size.shape(corpus)?.network(corpus.vocab_size)?;
        Ok(flops::multiply_adds_per_token(&network, &self.dataset.sample()?) as f64)
    }

    fn check_fit(&self, shape: &Config, recipe: &Recipe) -> Result<()> {
        let network = shape.network(self.dataset.vocabulary().len())?;
        check_fit(self.room, &network, self.dataset, recipe, self.team.size)
    }

    fn measure(&self, shape: &Config, recipe: &Recipe) -> Result<Speed> {
        let Trial { deadline: (start, time), dataset, options, team, .. } = *self;
        recipe.check()?;
        self.check_fit(shape, recipe)?;
        let setup_start = Instant::now();
        let vocabulary = dataset.vocabulary().clone();
        let mut model = Model::blank(Description { config: shape.clone(), vocabulary, mode: recipe.mode }, options)?;
        model.engine().initialize(recipe.seed, recipe.dropout)?;
        model.engine().join(team)?;
        // The run will have to do as much again.
        let setup = setup_start.elapsed();

        let (step_seconds, tokens_per_step) = self.time_steps(model.engine(), recipe)?;
        let validation_seconds = self.time_validation(&model, recipe)?;
        let left = time.mul_f64(1.0 - RESERVE).saturating_sub(start.elapsed() + setup);
        let speed = Speed { step_seconds, validation_seconds, tokens_per_step, seconds_left: left.as_secs_f64() };
        team.broadcast(team.leads().then_some(speed))
    }

    /// Returns the mean seconds and targets of a step.
    fn time_steps(&self, engine: &mut Engine, recipe: &Recipe) -> Result<(f64, f64)> {
        let Trial { deadline: (_, time), dataset, team, .. } = *self;
        let mut stepper = Stepper::new(engine.network(), dataset, recipe, team.size)?;
        let mut cursor = Cursor::default();
        let mut submit = |engine: &mut Engine| {
            (self.go_on)()?;
            let next = stepper.fill(cursor)?;
            // At a rate of zero no step can diverge, and then be skipped and cheap.
            stepper.submit(engine, team, cursor, &recipe.step(0.0))?;
            cursor = next;
            Result::<u64>::Ok(stepper.batch.target_count() as u64)
        };
        // The first step allocates, and does not count.
        submit(engine)?;
        engine.collect()?;

        let length = time.mul_f64(TRIAL_SHARE).min(LONGEST_TRIAL);
        let start = Instant::now();
        let goes_on = |steps, targets| {
            steps < FEWEST_TRIAL_STEPS || (start.elapsed() < length && targets < dataset.train().tokens())
        };
        let mut steps = 1;
        let mut targets = submit(engine)?;
        while team.broadcast(team.leads().then(|| goes_on(steps, targets)))? {
            // As in training, one step is in flight while the next is built.
            targets += submit(engine)?;
            engine.collect()?;
            steps += 1;
        }
        engine.collect()?;
        Ok((start.elapsed().as_secs_f64() / steps as f64, targets as f64 / steps as f64))
    }

    /// Returns the seconds of a whole validation, from those of its first lines.
    fn time_validation(&self, model: &Model, recipe: &Recipe) -> Result<f64> {
        let Some(split) = self.dataset.split(SplitName::Valid) else { return Ok(0.0) };
        let scoring = validation::scoring(&model.network(), recipe, self.team.size);
        let mut tokens = split.tokens();
        let start = Instant::now();
        model.evaluate_lines(split, 0..split.lines(), &scoring, &mut |so_far| {
            if so_far.tokens < SAMPLE_TOKENS {
                return ControlFlow::Continue(());
            }
            tokens = so_far.tokens;
            ControlFlow::Break(())
        })?;
        let readers = validation::readers(&model.network(), recipe, self.team.size);
        Ok(start.elapsed().as_secs_f64() * split.tokens() as f64 / tokens as f64 / readers as f64)
    }
}

impl Speed {
    /// Returns about how many tokens there is time to train on.
    fn affordable_tokens(&self) -> f64 {
        self.seconds_left / self.step_seconds * self.tokens_per_step
    }

    /// Gives `recipe` as many steps as there is time for, up to `most_tokens`, and at least one step. An epoch has
    /// `epoch_tokens`.
    fn fit(&self, recipe: &mut Recipe, epoch_tokens: u64, most_tokens: f64) {
        let useful_steps = most_tokens / self.tokens_per_step;
        let steps_in = |seconds: f64| ((seconds / self.step_seconds).min(useful_steps) as u64).max(1);
        let most_steps = steps_in(self.seconds_left);
        let epoch_steps = (epoch_tokens as f64 / self.tokens_per_step).ceil() as u64;
        if recipe.valid_every.is_none() && most_steps > MOST_VALIDATIONS * epoch_steps {
            recipe.valid_every = Some(most_steps.div_ceil(MOST_VALIDATIONS));
        }
        // The last validation comes on top of the regular ones.
        let validation_share = self.validation_seconds / recipe.valid_every.unwrap_or(epoch_steps) as f64;
        let stepping_share = self.step_seconds / (self.step_seconds + validation_share);
        recipe.steps = Some(steps_in((self.seconds_left - self.validation_seconds) * stepping_share));
        recipe.epochs = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(seconds_left: f64, epoch_tokens: u64, valid_every: Option<u64>) -> (Option<u64>, Option<u64>) {
        let speed = Speed { step_seconds: 0.5, validation_seconds: 50.0, tokens_per_step: 1000.0, seconds_left };
        let mut recipe = Recipe { valid_every, ..Recipe::default() };
        speed.fit(&mut recipe, epoch_tokens, 2e6);
        assert_eq!(recipe.epochs, None);
        (recipe.steps, recipe.valid_every)
    }

    #[test]
    fn steps_and_validations_together_fill_the_time() {
        // Four epochs of 100 steps take 200 s, their validations as much, and the last validation 50 s.
        assert_eq!(fit(450.0, 100_000, None), (Some(400), None));
        assert_eq!(fit(550.0, 1000, Some(100)), (Some(500), Some(100)));
        // Epochs of one step are not each validated.
        assert_eq!(fit(500.0, 1000, None), (Some(450), Some(100)));
        // More time does not lengthen a run beyond its most tokens.
        assert_eq!(fit(1e6, 1000, None), (Some(2000), Some(200)));
        assert_eq!(fit(0.0, 100_000, None), (Some(1), None));
    }
}
