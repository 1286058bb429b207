//! The training loop. It does what [`policy`] says, and records what it sees.
//!
//! One step is in flight while the next is built and submitted, so the device never waits for the host. That changes no
//! bits: the host needs no step's result to build the next, and the loop drains before it validates or saves.
//!
//! Every rank runs this loop on the same batches and takes its share of each. All see the same losses, so they decide
//! alike, except where clocks and signals come in: on those they agree after each action.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::events::{Ending, Event, Summary};
use super::health::{Condition, Health, Sample, is_milestone};
use super::journal::Journal;
use super::metrics::{StepMetrics, Validation};
use super::pace::{Effort, Pace};
use super::policy::{self, Action, MOST_BAD_STEPS_IN_A_ROW, Observation};
use super::record::{Best, Origin, OwedValidation, RunRecord};
use super::stepper::Stepper;
use super::validation::validation_loss;
use crate::backend::{Engine, flops};
use crate::data::{Dataset, SplitName};
use crate::error::{Error, Result, ensure};
use crate::model::{Model, Provenance, WEIGHTS};
use crate::ranks::Team;

pub(super) struct Trainer<'a> {
    team: &'a Team,
    model: &'a mut Model,
    dataset: &'a Dataset,
    report: &'a mut dyn FnMut(&Event) -> ControlFlow<()>,
    /// The run as it stands after the last submitted step.
    record: RunRecord,
    seen: Observation,
    stepper: Stepper<'a>,
    in_flight: VecDeque<Submitted>,
    sample: Sample,
    journal: Journal<'a>,
    pace: Pace,
}

/// A step that has not been collected.
#[derive(Clone, Copy)]
struct Submitted {
    step: u64,
    lr: f32,
    effort: Effort,
    is_last: bool,
}

/// An error, by whom it has struck. That decides whether the weights can still be saved.
enum Failure {
    /// Any other ranks would be left waiting in the next exchange.
    ThisRank(Error),
    AllRanks(Error),
    Device(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::ThisRank(error)
    }
}

impl<'a> Trainer<'a> {
    pub fn new(
        journal: Journal<'a>,
        team: &'a Arc<Team>,
        checkpoint: Option<Checkpoint>,
        model: &'a mut Model,
        dataset: &'a Dataset,
        record: RunRecord,
        report: &'a mut dyn FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Trainer<'a>> {
        let provenance = model.provenance();
        let recipe = &record.recipe;
        model.set_mode(recipe.mode);
        let engine = model.engine();
        let mut stepper = Stepper::new(engine.network(), dataset, recipe, team.size)?;
        if let Some(checkpoint) = &checkpoint {
            checkpoint.keep_tuning(engine)?;
            let lanes = checkpoint.restore(engine)?;
            stepper.lanes = stepper.lanes.and(Some(lanes));
        } else {
            if provenance == Provenance::New {
                engine.initialize(recipe.seed, recipe.dropout)?;
            }
            // A new run starts without the momentum that earlier steps of the same engine have left.
            engine.start_optimizer(recipe.optimizer, 0)?;
        }
        check_that_ranks_are_alike(team, &record, engine)?;
        engine.steps = record.position.step;
        engine.join(team)?;

        let sample = Sample::draw(&stepper.batches)?;
        let steps_in_epochs =
            recipe.epochs.map(|epochs| Ok::<_, Error>(epochs.saturating_mul(stepper.batches.count(0)?)));
        let pace = Pace::new(steps_in_epochs.transpose()?.into_iter().chain(recipe.steps).min().unwrap_or(u64::MAX));
        let (seen, in_flight) = Default::default();
        let mut trainer =
            Trainer { team, model, dataset, report, record, seen, stepper, in_flight, sample, journal, pace };
        if checkpoint.is_none() && provenance == Provenance::Loaded {
            // The start of a fine-tuning is the run's model until a step does better.
            trainer.record.position.start_loss = Some(trainer.sample_loss()?);
            trainer.owe_validation(OwedValidation { epoch: 0, steers: true });
        }
        Ok(trainer)
    }

    pub fn run(mut self) -> Result<Summary> {
        let resumed_from = self.journal.saved_step();
        self.train().map_err(|failure| self.salvage(failure))?;
        // The run stands where its checkpoint does, which after an interruption may be before the last step.
        let position = self.journal.saved.map(|saved| saved.position).unwrap_or_default();
        let ending = self.record.ending().filter(|_| self.record.position.owed_validation.is_none());
        Ok(Summary {
            ending: ending.unwrap_or(Ending::Interrupted),
            steps: position.step,
            skipped_steps: position.skipped,
            resumed_from,
            model_step: position.model_step.unwrap_or(0),
            valid_perplexity: position.best.map(|best| best.loss.exp()),
        })
    }

    fn train(&mut self) -> Result<(), Failure> {
        let mut action = self.start()?;
        loop {
            match action {
                Action::Step => self.step()?,
                Action::Examine => self.examine()?,
                Action::Validate { may_be_best } => self.validate(may_be_best)?,
                Action::Save { as_model } => self.journal.flush().and_then(|()| self.save(as_model))?,
                Action::Diverge => return Err(self.diverged(self.health().symptom(self.examined_loss())).into()),
                Action::Stop => return Ok(()),
            }
            action = self.next_action()?;
        }
    }

    /// An interruption of any rank is one of all, and rank 0's clock decides when to save.
    fn next_action(&mut self) -> Result<Action> {
        let own = (self.seen.is_interrupted, self.journal.interval_has_passed());
        let (interruptions, intervals): (Vec<bool>, Vec<bool>) = self.team.exchange(own)?.into_iter().unzip();
        self.seen.is_interrupted = interruptions.contains(&true);
        self.seen.interval_has_passed = intervals[0];
        Ok(policy::next(&self.record, self.journal.saved.as_ref(), &self.seen, self.health()))
    }

    /// Returns the first action. A run that is finished stops without a write or an event.
    fn start(&mut self) -> Result<Action> {
        let lost_model = self.look_for_the_model()?;
        let has_ended = self.record.ending().is_some();
        // A limit that has been lowered ends the run at its checkpoint, with the validation that every end has.
        if lost_model.is_some()
            || (has_ended && self.journal.saved.as_ref().is_some_and(|saved| saved.ending().is_none()))
        {
            self.owe_last_validation();
        }
        if has_ended && lost_model.is_none() && self.record.position.owed_validation.is_none() {
            return Ok(Action::Stop);
        }
        self.journal.begin(&self.record)?;
        let first_loss = self.sample_loss()?;
        if first_loss.is_finite() {
            self.record.position.lowest_loss.get_or_insert(first_loss);
        }
        let lr = self.record.next_rate(self.dataset.train().tokens());
        self.tell(Event::Started { step: self.record.position.step, last_step: self.pace.last_step, lr });
        if let Some(step) = lost_model {
            self.tell(Event::ModelLost { step });
        }
        self.next_action()
    }

    /// Sees to it that a resumed run has a model, which a kill during its first save or a deletion may have taken.
    /// If the checkpoint's weights are not that model's, they are to take its place, and its step is returned.
    fn look_for_the_model(&mut self) -> Result<Option<u64>> {
        let Some(model_step) = self.record.position.model_step else { return Ok(None) };
        let folder = self.journal.folder();
        let has_weights = self.team.broadcast(self.team.leads().then(|| folder.join(WEIGHTS).exists()))?;
        if !has_weights && model_step != self.record.position.step {
            (self.record.position.best, self.record.position.model_step) = (None, None);
            return Ok(Some(model_step));
        }
        if self.team.leads() && has_weights {
            // This also refuses damaged weights, which must not be reported as the run's result.
            self.model.description().complete(folder)?;
        } else if self.team.leads() {
            self.model.save(folder)?;
        }
        Ok(None)
    }

    fn step(&mut self) -> Result<(), Failure> {
        if self.seen.sample_loss.take().is_some() {
            // Weights that could not be saved, or that looked hopeless and were not, get a rest before the next look.
            if self.seen.interval_has_passed {
                self.journal.restart_interval();
            }
            if self.seen.hopeless_steps_in_a_row >= MOST_BAD_STEPS_IN_A_ROW {
                self.seen.hopeless_steps_in_a_row = 0;
            }
        }
        if self.in_flight.is_empty() {
            self.pace.lap();
        }
        self.submit()?;
        if self.in_flight.len() > 1 { self.collect() } else { Ok(()) }
    }

    /// Starts the next step. If that fails, the record is still that of the step before.
    fn submit(&mut self) -> Result<(), Failure> {
        let cursor = self.record.position.cursor;
        // Every rank builds the whole batch, so all meet damaged data at the same step.
        let next = self.stepper.fill(cursor).map_err(Failure::AllRanks)?;
        let lr = self.record.next_rate(self.dataset.train().tokens());
        self.stepper.submit(self.model.engine(), self.team, cursor, &self.record.recipe.step(lr))?;

        let tokens = self.stepper.batch.target_count() as u64;
        let position = &mut self.record.position;
        position.step += 1;
        position.cursor = next;
        position.tokens += tokens;
        let step = position.step;
        let is_last = self.record.ending().is_some();
        let is_regular =
            self.record.recipe.valid_every.map_or(next.epoch != cursor.epoch, |every| step.is_multiple_of(every));
        if is_regular || is_last {
            self.owe_validation(OwedValidation { epoch: cursor.epoch + 1, steers: is_regular });
        }
        let flops = flops::training(self.model.engine().network(), &self.stepper.batch) as f64;
        let effort = Effort { tokens, flops, time: self.pace.lap() };
        self.in_flight.push_back(Submitted { step, lr, effort, is_last });
        Ok(())
    }

    /// Waits for the oldest step in flight, if there is one, and reports it.
    fn collect(&mut self) -> Result<(), Failure> {
        let Some(Submitted { step, lr, effort, is_last }) = self.in_flight.pop_front() else { return Ok(()) };
        let result = self.model.engine().collect().map_err(Failure::Device)?;
        let position = &mut self.record.position;
        position.skipped += u64::from(!result.applied);
        position.skipped_in_a_row = if result.applied { 0 } else { position.skipped_in_a_row + 1 };
        let is_hopeless = self.health().is_hopeless(result.loss);
        self.seen.hopeless_steps_in_a_row = if is_hopeless { self.seen.hopeless_steps_in_a_row + 1 } else { 0 };

        let is_logged = is_last || step.is_multiple_of(self.record.recipe.log_every);
        let (tokens_per_second, tflops) = self.pace.add(effort, is_logged);
        let measured =
            StepMetrics { step, loss: result.loss, grad_norm: result.grad_norm, lr, tokens_per_second, tflops };
        if is_logged {
            self.journal.log(|metrics| metrics.log_step(&measured))?;
        }
        self.tell(Event::Stepped(measured));
        if let Some(seconds) = self.pace.take_estimate(step) {
            self.tell(Event::Estimated { seconds });
        }
        if self.record.position.skipped_in_a_row >= MOST_BAD_STEPS_IN_A_ROW {
            let symptom =
                format!("the loss or its gradient was not finite for {MOST_BAD_STEPS_IN_A_ROW} steps in a row");
            return Err(self.diverged(symptom).into());
        }
        Ok(())
    }

    fn examine(&mut self) -> Result<(), Failure> {
        self.collect()?;
        let loss = self.sample_loss()?;
        self.seen.sample_loss = Some(loss);
        let position = &mut self.record.position;
        if is_milestone(position.step) {
            position.lowest_loss = position.lowest_loss.map(|lowest| lowest.min(loss));
        }
        Ok(())
    }

    /// Makes the validation that is owed. An interruption leaves it owed.
    fn validate(&mut self, may_be_best: bool) -> Result<()> {
        let OwedValidation { epoch, steers } = self.record.position.owed_validation.expect("one is owed");
        let split = self.dataset.split(SplitName::Valid).expect("only data that has validation text owes any");
        let mut progress = |lines| (self.report)(&Event::Validating { lines });
        let Some(loss) = validation_loss(self.model, split, &self.record.recipe, self.team, &mut progress)? else {
            self.seen.is_interrupted = true;
            return Ok(());
        };
        if !loss.exp().is_finite() {
            return Err(self.diverged("the validation perplexity is not finite".to_owned()));
        }
        let step = self.record.position.step;
        let validation = Validation { step, epoch, valid_loss: loss, valid_perplexity: loss.exp() };
        self.journal.log(|metrics| metrics.log_validation(&validation))?;
        self.tell(Event::Validated(validation));

        let position = &mut self.record.position;
        position.owed_validation = None;
        if steers {
            position.plateaus.observe(loss);
        }
        if may_be_best && position.best.is_none_or(|best| loss < best.loss) {
            position.best = Some(Best { step, loss });
            // The save that follows brings the plot up to date.
            return Ok(());
        }
        self.journal.flush()
    }

    fn save(&mut self, as_model: bool) -> Result<()> {
        if as_model {
            self.record.position.model_step = Some(self.record.position.step);
            self.record.position.model_loss = self.seen.sample_loss;
        }
        let lanes = self.stepper.gather_lanes(self.model.engine(), self.team)?;
        self.journal.save(&self.record, self.model, lanes)
    }

    /// Keeps what can be kept, and returns the error. Further errors are ignored, since the first is the one to report.
    fn salvage(&mut self, failure: Failure) -> Error {
        let (error, mut can_save) = match failure {
            Failure::ThisRank(error) => (error, self.team.size == 1),
            Failure::AllRanks(error) => (error, true),
            Failure::Device(error) => (error, false),
        };
        // The caller gets its model back with nothing left on the device.
        while !self.in_flight.is_empty() {
            can_save &= !matches!(self.collect(), Err(Failure::Device(_)));
        }
        can_save &= self.model.engine().abandon_step().is_ok();

        let has_diverged = matches!(error, Error::Diverged { .. });
        let has_unsaved_steps = self.record.position.step > self.journal.saved_step().unwrap_or(0);
        if has_unsaved_steps && can_save && !has_diverged && self.rescue().unwrap_or(false) {
            self.tell(Event::Rescued { step: self.record.position.step });
        } else {
            let _ = self.journal.close_after_error(&self.record, has_diverged);
        }
        error
    }

    /// Saves the present weights if they are sound, and returns whether they were.
    fn rescue(&mut self) -> Result<bool> {
        let loss = self.sample_loss()?;
        if self.health().judge(loss) != Condition::Sound {
            return Ok(false);
        }
        self.seen.sample_loss = Some(loss);
        // The metrics may be the very thing that failed.
        let _ = self.journal.flush();
        self.save(policy::is_the_model(&self.record.position, loss, self.health())).map(|()| true)
    }

    fn owe_validation(&mut self, validation: OwedValidation) {
        if self.dataset.split(SplitName::Valid).is_some() {
            self.record.position.owed_validation.get_or_insert(validation);
        }
    }

    fn owe_last_validation(&mut self) {
        let cursor = self.record.position.cursor;
        self.owe_validation(OwedValidation { epoch: cursor.epoch + u64::from(cursor.index > 0), steers: false });
    }

    fn health(&self) -> Health {
        Health::new(self.model.vocabulary().len(), self.record.position.lowest_loss)
    }

    fn sample_loss(&mut self) -> Result<f64> {
        self.sample.loss(self.model.engine(), &self.stepper.divider, self.team)
    }

    fn examined_loss(&self) -> f64 {
        self.seen.sample_loss.expect("the weights have been examined")
    }

    fn diverged(&self, symptom: String) -> Error {
        let step = self.record.position.step - self.in_flight.len() as u64;
        Error::Diverged { step, lr: self.record.recipe.lr, symptom, saved_step: self.journal.saved_step() }
    }

    fn tell(&mut self, event: Event) {
        self.seen.is_interrupted |= (self.report)(&event).is_break();
    }
}

fn check_that_ranks_are_alike(team: &Team, record: &RunRecord, engine: &Engine) -> Result<()> {
    // The origin holds paths, which may differ between machines.
    let record = RunRecord { origin: Origin::default(), ..record.clone() };
    let tuning = engine.tuning().map(|table| table.hash());
    let jobs = team.exchange((env!("CARGO_PKG_VERSION").to_owned(), serde_json::json!(record), tuning))?;
    for (rank, job) in jobs.iter().enumerate() {
        ensure!(*job == jobs[0], "ranks 0 and {rank} differ in their settings, data or version of gcnn");
    }
    Ok(())
}
