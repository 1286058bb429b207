//! The training loop.
//!
//! One step is in flight while the next is built and submitted, so the device never waits for the host. That changes no
//! bits: the host needs no step's result to build the next, and the loop drains before it validates or saves.
//!
//! Every rank runs this loop on the same batches and takes its share of each. All see the same losses, so they decide
//! alike, except where clocks and signals come in: on those they agree after each step. Only rank 0 writes.

mod saving;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checkpoint::Checkpoint;
use super::events::{Ending, Event, Summary};
use super::folder::{CURVE, RunFolder};
use super::health::{Condition, Health, Sample, is_milestone};
use super::metrics::{Metrics, StepMetrics, Validation};
use super::pace::{Effort, Pace};
use super::parts::Divider;
use super::record::{Best, OwedValidation, RunRecord};
use super::validation::validation_loss;
use crate::backend::{Carried, Engine, Part, flops};
use crate::data::{Batch, Batches, Dataset, Order, SplitName};
use crate::error::{Error, Result, ensure};
use crate::model::{Model, Provenance};
use crate::ranks::Team;

const SAVE_INTERVAL: Duration = Duration::from_secs(15 * 60);
/// This many steps in a row that are not finite end training. As many with a hopeless loss have the weights examined.
pub(super) const MOST_BAD_STEPS_IN_A_ROW: u64 = 20;

pub(super) struct Trainer<'a> {
    folder: &'a RunFolder,
    team: &'a Team,
    model: &'a mut Model,
    dataset: &'a Dataset,
    report: &'a mut dyn FnMut(&Event) -> ControlFlow<()>,
    /// The run as it stands after the last submitted step.
    record: RunRecord,
    /// The run as its checkpoint has it.
    saved: Option<RunRecord>,
    resumed_from: Option<u64>,
    fine_tunes: bool,

    batches: Batches<'a>,
    last_step: u64,
    batch: Batch,
    divider: Divider,
    part: Batch,
    /// Each lane's recurrent state, if state carries from one batch to the next. Only this rank's are up to date.
    lanes: Option<Vec<Option<Carried>>>,
    in_flight: VecDeque<Submitted>,

    sample: Sample,
    hopeless_in_a_row: u64,
    /// Whether the next save must write the model as well as the checkpoint.
    model_is_due: bool,
    /// Whether an error would leave every rank with the weights that `record` describes, and able to save them.
    can_be_rescued: bool,

    /// The metrics are opened with the first write, so that a finished run changes nothing.
    metrics: Option<Metrics>,
    pace: Pace,
    last_save: Instant,
    interval_has_passed: bool,
    interrupted: bool,
}

/// A step that has not been collected.
#[derive(Clone, Copy)]
struct Submitted {
    step: u64,
    lr: f32,
    effort: Effort,
    is_last: bool,
}

impl<'a> Trainer<'a> {
    pub fn new(
        folder: &'a RunFolder,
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
        let order = recipe.order(engine.network());
        let batches = Batches::new(dataset.train(), order, recipe.batch_tokens, recipe.seed)?;
        let divider = Divider::new(engine.network(), &batches, order, team.size, recipe.accumulate)?;

        let mut lanes = Vec::new();
        if let Some(checkpoint) = &checkpoint {
            checkpoint.keep_tuning(engine)?;
            lanes = checkpoint.restore(engine)?;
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

        let sample = Sample::draw(&batches)?;
        let steps_in_epochs = recipe.epochs.map(|epochs| Ok::<_, Error>(epochs.saturating_mul(batches.count(0)?)));
        let last_step = steps_in_epochs.transpose()?.into_iter().chain(recipe.steps).min().unwrap_or(u64::MAX);
        let saved = checkpoint.map(|checkpoint| checkpoint.record().clone());
        Ok(Trainer {
            folder,
            team,
            model,
            dataset,
            report,
            record,
            resumed_from: saved.as_ref().map(|saved| saved.position.step),
            fine_tunes: saved.is_none() && provenance == Provenance::Loaded,
            saved,
            batches,
            last_step,
            batch: Batch::new(),
            divider,
            part: Batch::new(),
            lanes: matches!(order, Order::Lanes { .. }).then_some(lanes),
            in_flight: VecDeque::new(),
            sample,
            hopeless_in_a_row: 0,
            model_is_due: false,
            // One rank's error would leave the others waiting in the next exchange.
            can_be_rescued: team.size == 1,
            metrics: None,
            pace: Pace::new(),
            last_save: Instant::now(),
            interval_has_passed: false,
            interrupted: false,
        })
    }

    pub fn run(mut self) -> Result<Summary> {
        let was_a_run = self.folder.is_run();
        if let Err(error) = self.train() {
            self.salvage(&error, was_a_run);
            return Err(error);
        }
        // The run stands where its checkpoint does, which after an interruption may be before the last step.
        let position = self.saved.as_ref().map(|saved| saved.position).unwrap_or_default();
        let ending = self.record.ending().filter(|_| self.record.position.owed_validation.is_none());
        Ok(Summary {
            ending: ending.unwrap_or(Ending::Interrupted),
            steps: position.step,
            skipped_steps: position.skipped,
            resumed_from: self.resumed_from,
            model_step: position.model_step(),
            valid_perplexity: position.best.map(|best| best.loss.exp()),
        })
    }

    fn train(&mut self) -> Result<()> {
        let lost_model = self.replace_missing_model()?;
        // A limit that has been lowered ends the run at its checkpoint, with the validation that every end has.
        if self.record.ending().is_some() && self.saved.as_ref().is_some_and(|saved| saved.ending().is_none()) {
            self.owe_last_validation();
        }
        if self.record.ending().is_some() && !self.has_arrears() {
            return Ok(());
        }
        // The recipe is written before the first step, so that a kill at any moment leaves the run that was started.
        self.log(|_| Ok(()))?;
        let first_loss = self.sample_loss()?;
        if first_loss.is_finite() {
            self.record.position.lowest_loss.get_or_insert(first_loss);
        }
        let lr = self.record.next_rate(self.dataset.train().tokens());
        self.tell(Event::Started { step: self.record.position.step, last_step: self.last_step, lr });
        if let Some(step) = lost_model {
            self.tell(Event::ModelLost { step });
        }
        if self.fine_tunes {
            self.record.position.start_loss = Some(first_loss);
            self.model_is_due = true;
            self.owe_validation(OwedValidation { epoch: 0, steers: true });
        }
        if self.has_arrears() && self.pause()?.is_break() {
            return Ok(());
        }
        self.take_steps()
    }

    /// Returns whether the present weights have yet to be validated, or saved as the model.
    fn has_arrears(&self) -> bool {
        self.model_is_due || self.record.position.owed_validation.is_some()
    }

    fn take_steps(&mut self) -> Result<()> {
        self.pace.lap();
        loop {
            self.submit()?;
            if self.in_flight.len() > 1 {
                self.collect()?;
            }
            self.agree()?;
            if self.verdict_is_due() || self.save_is_due() {
                self.collect()?;
                if self.pause()?.is_break() {
                    return Ok(());
                }
                self.pace.lap();
            }
        }
    }

    /// Returns whether hopeless weights end the run at this step. That does not depend on when it is saved.
    fn verdict_is_due(&self) -> bool {
        let looks_diverged = self.hopeless_in_a_row >= MOST_BAD_STEPS_IN_A_ROW;
        self.has_arrears()
            || self.record.ending().is_some()
            || is_milestone(self.record.position.step)
            || looks_diverged
    }

    /// Starts the next step. If that fails, the record and the lanes are still those of the step before.
    fn submit(&mut self) -> Result<()> {
        let cursor = self.record.position.cursor;
        // Every rank builds the whole batch, so all meet damaged data at the same step.
        let next = self.batches.fill(cursor, &mut self.batch).inspect_err(|_| self.can_be_rescued = true)?;
        let mut lanes = self.lanes.clone();
        if let Some(lanes) = &mut lanes {
            if cursor.index == 0 {
                lanes.clear();
            }
            lanes.resize(self.batch.segments.len(), None);
        }
        let lr = self.record.next_rate(self.dataset.train().tokens());
        let targets = self.batch.target_count();
        let passes = self.divider.passes(&self.batch);
        for pass in 0..passes {
            let segments = self.divider.fill(&self.batch, self.team.rank, pass, &mut self.part);
            let states: &mut [_] = match &mut lanes {
                Some(_) if segments.is_empty() => &mut [None],
                Some(lanes) => &mut lanes[segments],
                None => &mut [],
            };
            let part = Part { targets, is_first: pass == 0, is_last: pass + 1 == passes };
            self.model.engine().submit(&self.part, states, &self.record.recipe.step(lr), part)?;
        }

        self.lanes = lanes;
        let position = &mut self.record.position;
        position.step += 1;
        position.cursor = next;
        position.tokens += targets as u64;
        let step = position.step;
        let is_last = self.record.ending().is_some();
        let is_regular = match self.record.recipe.valid_every {
            Some(every) => step.is_multiple_of(every),
            None => next.epoch != cursor.epoch,
        };
        if is_regular || is_last {
            self.owe_validation(OwedValidation { epoch: cursor.epoch + 1, steers: is_regular });
        }
        let flops = flops::training(self.model.engine().network(), &self.batch) as f64;
        let effort = Effort { tokens: targets as u64, flops, time: self.pace.lap() };
        self.in_flight.push_back(Submitted { step, lr, effort, is_last });
        Ok(())
    }

    fn owe_validation(&mut self, validation: OwedValidation) {
        if self.dataset.split(SplitName::Valid).is_some() {
            self.record.position.owed_validation = Some(validation);
        }
    }

    fn owe_last_validation(&mut self) {
        let position = &self.record.position;
        if position.owed_validation.is_none() {
            let epoch = position.cursor.epoch + u64::from(position.cursor.index > 0);
            self.owe_validation(OwedValidation { epoch, steers: false });
        }
    }

    /// Waits for the oldest step in flight, and reports it.
    fn collect(&mut self) -> Result<()> {
        let Submitted { step, lr, effort, is_last } = self.in_flight.pop_front().expect("a step is in flight");
        let result = self.model.engine().collect().inspect_err(|_| self.can_be_rescued = false)?;
        let position = &mut self.record.position;
        position.skipped += u64::from(!result.applied);
        position.skipped_in_a_row = if result.applied { 0 } else { position.skipped_in_a_row + 1 };
        self.hopeless_in_a_row = if self.health().is_hopeless(result.loss) { self.hopeless_in_a_row + 1 } else { 0 };

        let is_logged = is_last || step.is_multiple_of(self.record.recipe.log_every);
        let (tokens_per_second, tflops) = self.pace.add(effort, is_logged);
        let measured =
            StepMetrics { step, loss: result.loss, grad_norm: result.grad_norm, lr, tokens_per_second, tflops };
        if is_logged {
            self.log(|metrics| metrics.log_step(&measured))?;
        }
        self.tell(Event::Stepped(measured));
        if let Some(step_time) = self.pace.take_estimate() {
            let steps_left = self.last_step.saturating_sub(step);
            self.tell(Event::Estimated { seconds: step_time.as_secs_f64() * steps_left as f64 });
        }

        if self.record.position.skipped_in_a_row >= MOST_BAD_STEPS_IN_A_ROW {
            let symptom =
                format!("the loss or its gradient was not finite for {MOST_BAD_STEPS_IN_A_ROW} steps in a row");
            return Err(self.diverged(step, symptom));
        }
        Ok(())
    }

    /// Examines, validates and saves the weights, as far as each is due. No step is in flight.
    fn pause(&mut self) -> Result<ControlFlow<()>> {
        let step = self.record.position.step;
        self.agree()?;
        let loss = self.sample_loss()?;
        let condition = self.health().judge(loss);
        if self.verdict_is_due() {
            self.hopeless_in_a_row = 0;
            if condition == Condition::Hopeless {
                return Err(self.diverged(step, self.health().symptom(loss)));
            }
        }
        if is_milestone(step) {
            let lowest = &mut self.record.position.lowest_loss;
            *lowest = lowest.map(|lowest| lowest.min(loss));
        }
        let validates = self.record.position.owed_validation.is_some() && !self.interrupted;
        if validates {
            self.validate(condition)?;
        }
        self.agree()?;

        let has_ended = self.record.ending().is_some();
        let flow = if has_ended || self.interrupted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        if condition != Condition::Sound {
            // The next try at saving is an interval away, and not after every step.
            self.last_save = Instant::now();
            return if has_ended { Err(self.diverged(step, self.health().symptom(loss))) } else { Ok(flow) };
        }
        // A new best model comes with a checkpoint, which is what remembers that it is the best.
        let saves = self.model_is_due || has_ended || self.save_is_due();
        if validates || saves {
            let curve = self.folder.path().join(CURVE);
            self.log(|metrics| metrics.plot(&curve))?;
        }
        if saves {
            self.log(|metrics| metrics.sync())?;
            self.save(loss)?;
        }
        Ok(flow)
    }

    /// Makes the validation that is owed, if any. An interruption leaves it owed.
    fn validate(&mut self, condition: Condition) -> Result<()> {
        let Some(OwedValidation { epoch, steers }) = self.record.position.owed_validation else { return Ok(()) };
        let split = self.dataset.split(SplitName::Valid).expect("only data that has validation text owes any");
        let mut progress = |lines| (self.report)(&Event::Validating { lines });
        let Some(loss) = validation_loss(self.model, split, &self.record.recipe, self.team, &mut progress)? else {
            self.interrupted = true;
            return Ok(());
        };
        let step = self.record.position.step;
        if !loss.exp().is_finite() {
            return Err(self.diverged(step, "the validation perplexity is not finite".to_owned()));
        }
        let validation = Validation { step, epoch, valid_loss: loss, valid_perplexity: loss.exp() };
        self.log(|metrics| metrics.log_validation(&validation))?;
        self.tell(Event::Validated(validation));

        let position = &mut self.record.position;
        position.owed_validation = None;
        if steers {
            position.plateaus.observe(loss);
        }
        if condition == Condition::Sound && position.best.is_none_or(|best| loss < best.loss) {
            position.best = Some(Best { step, loss });
            self.model_is_due = true;
        }
        Ok(())
    }

    fn health(&self) -> Health {
        Health::new(self.model.vocabulary().len(), self.record.position.lowest_loss)
    }

    fn sample_loss(&mut self) -> Result<f64> {
        self.sample.loss(self.model.engine(), &self.divider, self.team)
    }

    fn diverged(&self, step: u64, symptom: String) -> Error {
        let saved_step = self.saved.as_ref().map(|saved| saved.position.step);
        Error::Diverged { step, lr: self.record.recipe.lr, symptom, saved_step }
    }

    /// Writes to the metrics, on rank 0.
    fn log(&mut self, write: impl FnOnce(&mut Metrics) -> Result<()>) -> Result<()> {
        if !self.team.leads() {
            return Ok(());
        }
        let metrics = match self.metrics.take() {
            Some(metrics) => metrics,
            None => self.folder.begin(&self.record, self.resumed_from)?,
        };
        write(self.metrics.insert(metrics))
    }

    /// An interruption of any rank is one of all, and rank 0's clock decides when to save.
    fn agree(&mut self) -> Result<()> {
        let own = (self.interrupted, self.last_save.elapsed() >= SAVE_INTERVAL);
        let (interruptions, intervals): (Vec<bool>, Vec<bool>) = self.team.exchange(own)?.into_iter().unzip();
        self.interrupted = interruptions.contains(&true);
        self.interval_has_passed = intervals[0];
        Ok(())
    }

    fn tell(&mut self, event: Event) {
        self.interrupted |= (self.report)(&event).is_break();
    }

    fn save_is_due(&self) -> bool {
        let is_scheduled = match self.record.recipe.save_every {
            Some(every) => self.record.position.step.is_multiple_of(every),
            None => self.interval_has_passed,
        };
        is_scheduled || self.interrupted
    }
}

fn check_that_ranks_are_alike(team: &Team, record: &RunRecord, engine: &Engine) -> Result<()> {
    // The origin holds paths, which may differ between machines.
    let record = RunRecord { origin: None, ..record.clone() };
    let tuning = engine.tuning().map(|table| table.hash());
    let jobs = team.exchange((env!("CARGO_PKG_VERSION").to_owned(), serde_json::json!(record), tuning))?;
    for (rank, job) in jobs.iter().enumerate() {
        ensure!(*job == jobs[0], "ranks 0 and {rank} differ in their settings, data or version of gcnn");
    }
    Ok(())
}
