//! The training loop.
//!
//! One step is in flight while the next is built and submitted, so the device never waits for the host. That changes no
//! bits: the host needs no step's result to build the next, and the loop drains before it validates or saves.
//!
//! Every rank runs this loop on the same batches and takes its share of each. All see the same losses, so they decide
//! alike, except where clocks and signals come in: on those they agree after each step. Only rank 0 writes.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checkpoint::{Best, Checkpoint, DataIdentity, State};
use super::metrics::Metrics;
use super::parts::Divider;
use super::run::{CHECKPOINT, CURVE};
use super::schedule::learning_rate;
use super::validation::validation_loss;
use super::{Ending, Event, Recipe, Run, StepMetrics, Summary, Validation};
use crate::backend::{Carried, Part, Store, flops};
use crate::data::{Batch, Batches, Dataset, Order, SplitName};
use crate::error::{Error, Result, ensure};
use crate::model::{Description, Model};
use crate::ranks::Team;

const SAVE_INTERVAL: Duration = Duration::from_secs(15 * 60);
pub(super) const MOST_SKIPPED_IN_A_ROW: u64 = 20;

pub(super) struct Trainer<'a> {
    run: &'a Run,
    team: &'a Team,
    model: &'a mut Model,
    dataset: &'a Dataset,
    report: &'a mut dyn FnMut(&Event) -> ControlFlow<()>,
    /// Its position is that after the last submitted step.
    state: State,
    resumed_from: Option<u64>,
    batches: Batches<'a>,
    batch: Batch,
    divider: Divider,
    part: Batch,
    /// Each lane's recurrent state, if state carries from one batch to the next. Only this rank's are up to date.
    lanes: Option<Vec<Option<Carried>>>,
    /// Opened when the first step has ended, so that a run that cannot take one changes nothing.
    metrics: Option<Metrics>,
    /// Since the last logged step.
    effort: Effort,
    lap_start: Instant,
    last_save: Instant,
    interval_has_passed: bool,
    interrupted: bool,
}

/// A step that has not been collected.
#[derive(Clone, Copy)]
struct Submitted {
    step: u64,
    /// From 1.
    epoch: u64,
    lr: f32,
    effort: Effort,
    is_last: bool,
    validates: bool,
}

/// A step's time is that of submitting it and of collecting it, whichever of the two a device works in.
#[derive(Clone, Copy, Default)]
struct Effort {
    tokens: u64,
    flops: f64,
    time: Duration,
}

impl<'a> Trainer<'a> {
    pub fn new(
        run: &'a Run,
        team: &'a Arc<Team>,
        checkpoint: Option<Checkpoint>,
        model: &'a mut Model,
        dataset: &'a Dataset,
        recipe: &Recipe,
        report: &'a mut dyn FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Trainer<'a>> {
        let resumed = checkpoint.as_ref().map(|checkpoint| checkpoint.state().position);
        let (shape, data) = (model.config().clone(), DataIdentity::of(dataset));
        let state = State { shape, recipe: recipe.clone(), data, position: resumed.unwrap_or_default() };
        if let Some(checkpoint) = &checkpoint {
            checkpoint.keep_tuning(model.engine())?;
        }
        let tuning = model.engine().tuning().map(|table| table.hash());
        let jobs = team.exchange((env!("CARGO_PKG_VERSION").to_owned(), serde_json::json!(state), tuning))?;
        if let Some(rank) = jobs.iter().position(|job| *job != jobs[0]) {
            return Err(Error::Invalid(format!("ranks 0 and {rank} differ in their flags, data or version of gcnn")));
        }
        model.set_mode(recipe.mode);
        let engine = model.engine();
        let order = recipe.order(engine.network());
        let batches = Batches::new(dataset.train(), order, recipe.batch_tokens, recipe.seed)?;
        let divider = Divider::new(engine.network(), &batches, order, team.size, recipe.accumulate)?;
        let mut lanes = Vec::new();
        if let Some(checkpoint) = checkpoint {
            lanes = checkpoint.restore(engine)?;
        } else if engine.steps > 0 {
            for (name, shape) in engine.network().parameters() {
                engine.write(Store::Momentum, &name, &shape, &vec![0.0; shape.iter().product()])?;
            }
        }
        engine.steps = state.position.step;
        engine.join(team)?;
        Ok(Trainer {
            run,
            team,
            model,
            dataset,
            report,
            state,
            resumed_from: resumed.map(|position| position.step),
            batches,
            batch: Batch::new(),
            divider,
            part: Batch::new(),
            lanes: matches!(order, Order::Lanes { .. }).then_some(lanes),
            metrics: None,
            effort: Effort::default(),
            lap_start: Instant::now(),
            last_save: Instant::now(),
            interval_has_passed: false,
            interrupted: false,
        })
    }

    pub fn run(mut self) -> Result<Summary> {
        self.replace_missing_model()?;
        if self.ending().is_none() {
            self.tell(Event::Started { step: self.state.position.step, last_step: self.last_step()? });
            self.lap();
            self.take_steps()?;
        }
        let position = self.state.position;
        Ok(Summary {
            ending: self.ending().unwrap_or(Ending::Interrupted),
            steps: position.step,
            skipped_steps: position.skipped,
            resumed_from: self.resumed_from,
            model_step: position.best.map_or(position.step, |best| best.step),
            valid_perplexity: position.best.map(|best| best.loss.exp()),
        })
    }

    fn take_steps(&mut self) -> Result<()> {
        let mut in_flight = None;
        loop {
            let submitted = self.submit()?;
            if let Some(Err(error)) = in_flight.take().map(|earlier| self.collect(earlier)) {
                // The caller gets its model back with nothing left on the device.
                let _ = self.model.engine().collect();
                return Err(error);
            }
            self.agree()?;
            if !(submitted.validates || submitted.is_last || self.save_is_due()) {
                in_flight = Some(submitted);
                continue;
            }
            self.collect(submitted)?;
            if self.validate_and_save(submitted)? {
                return Ok(());
            }
            self.lap();
        }
    }

    fn submit(&mut self) -> Result<Submitted> {
        let done = self.share_done();
        let State { recipe, position, .. } = &mut self.state;
        let (step, cursor) = (position.step + 1, position.cursor);
        let next = self.batches.fill(cursor, &mut self.batch)?;
        if let Some(lanes) = &mut self.lanes {
            if cursor.index == 0 {
                lanes.clear();
            }
            lanes.resize(self.batch.segments.len(), None);
        }
        let lr = learning_rate(recipe, &position.plateaus, step, done);
        let (targets, passes) = (self.batch.target_count(), self.divider.passes(&self.batch));
        for pass in 0..passes {
            let segments = self.divider.fill(&self.batch, self.team.rank, pass, &mut self.part);
            let states: &mut [_] = match &mut self.lanes {
                Some(_) if segments.is_empty() => &mut [None],
                Some(lanes) => &mut lanes[segments],
                None => &mut [],
            };
            let part = Part { targets, is_first: pass == 0, is_last: pass + 1 == passes };
            self.model.engine().submit(&self.part, states, &recipe.step(lr), part)?;
        }

        let targets = targets as u64;
        (position.step, position.cursor) = (step, next);
        position.tokens += targets;
        let validates = recipe.valid_every.map_or(next.epoch != cursor.epoch, |every| step.is_multiple_of(every));
        let flops = flops::training(self.model.engine().network(), &self.batch) as f64;
        let effort = Effort { tokens: targets, flops, time: self.lap() };
        Ok(Submitted { step, epoch: cursor.epoch + 1, lr, effort, is_last: self.ending().is_some(), validates })
    }

    fn collect(&mut self, Submitted { step, lr, effort, is_last, .. }: Submitted) -> Result<()> {
        let result = self.model.engine().collect()?;
        let time = effort.time + self.lap();
        self.effort.tokens += effort.tokens;
        self.effort.flops += effort.flops;
        self.effort.time += time;
        let tflops = self.effort.flops / 1e12 / self.effort.time.as_secs_f64();
        let tokens_per_second = self.effort.tokens as f64 / self.effort.time.as_secs_f64();
        let measured =
            StepMetrics { step, loss: result.loss, grad_norm: result.grad_norm, lr, tokens_per_second, tflops };
        let is_logged = is_last || step.is_multiple_of(self.state.recipe.log_every);
        self.record(|metrics| if is_logged { metrics.log_step(&measured) } else { Ok(()) })?;
        if is_logged {
            self.effort = Effort::default();
        }
        self.tell(Event::Stepped(measured));

        let position = &mut self.state.position;
        position.skipped += u64::from(!result.applied);
        position.skipped_in_a_row = if result.applied { 0 } else { position.skipped_in_a_row + 1 };
        ensure!(
            position.skipped_in_a_row < MOST_SKIPPED_IN_A_ROW,
            "training has diverged: the loss or its gradient was not finite for {MOST_SKIPPED_IN_A_ROW} steps in a \
             row, up to step {step}; try a lower --lr or --clip"
        );
        Ok(())
    }

    /// Returns whether training stops here.
    fn validate_and_save(&mut self, after: Submitted) -> Result<bool> {
        let improved = (after.validates || after.is_last) && self.validate(after)?;
        self.agree()?;
        let stops = self.interrupted || self.ending().is_some();
        // A new best model comes with a checkpoint, which is what remembers that it is the best.
        let saves = improved || stops || self.save_is_due();
        if saves || self.dataset.split(SplitName::Valid).is_some() {
            let curve = self.run.folder().join(CURVE);
            self.record(|metrics| metrics.plot(&curve))?;
        }
        if saves {
            self.save(improved || self.state.position.best.is_none())?;
        }
        Ok(stops)
    }

    /// Returns whether these are the best weights so far.
    fn validate(&mut self, Submitted { step, epoch, validates, .. }: Submitted) -> Result<bool> {
        let Some(split) = self.dataset.split(SplitName::Valid) else { return Ok(false) };
        let loss = validation_loss(self.model, split, self.state.recipe.mode, self.team)?;
        ensure!(
            loss.exp().is_finite(),
            "training has diverged: the validation loss after step {step} is {loss:.3e}; try a lower --lr or --clip"
        );
        let validation = Validation { step, epoch, valid_loss: loss, valid_perplexity: loss.exp() };
        self.record(|metrics| metrics.log_validation(&validation))?;
        self.tell(Event::Validated(validation));
        let position = &mut self.state.position;
        // One that is only there because the run ends must not steer the run if it is extended later.
        if validates {
            position.plateaus.observe(loss);
        }
        let improved = position.best.is_none_or(|best| loss < best.loss);
        if improved {
            position.best = Some(Best { step, loss });
        }
        Ok(improved)
    }

    /// The checkpoint goes last, so that it never claims a model that is not there. The first time it goes first, so
    /// that a model without a checkpoint is never one to train over; see [`Trainer::replace_missing_model`].
    fn save(&mut self, with_model: bool) -> Result<()> {
        let lanes = self.gather_lanes()?;
        if !self.team.leads() {
            return Ok(());
        }
        let (folder, is_first) = (self.run.folder(), !Description::exists(self.run.folder()));
        self.record(|metrics| metrics.sync())?;
        if with_model && !is_first {
            self.model.save(folder)?;
        }
        Checkpoint::save(&folder.join(CHECKPOINT), &self.state, self.model.engine(), lanes)?;
        if with_model && is_first {
            self.model.save(folder)?;
        }
        self.last_save = Instant::now();
        Ok(())
    }

    /// Every lane's state, from the rank that has it.
    fn gather_lanes(&mut self) -> Result<Vec<Vec<u8>>> {
        let Some(lanes) = &self.lanes else { return Ok(Vec::new()) };
        let own = lanes[self.divider.lanes_of(self.team.rank, lanes.len())].iter().flatten();
        let exported = own.map(|lane| self.model.engine().export_state(lane)).collect::<Result<Vec<_>>>()?;
        Ok(self.team.exchange(exported)?.concat())
    }

    /// A run that was killed during its first save has a checkpoint and no model yet.
    fn replace_missing_model(&mut self) -> Result<()> {
        let (folder, position) = (self.run.folder(), &mut self.state.position);
        let is_missing = || self.resumed_from.is_some() && !Description::exists(folder);
        if !self.team.broadcast(self.team.leads().then(is_missing))? {
            return Ok(());
        }
        position.best = position.best.filter(|best| best.step == position.step);
        if self.team.leads() { self.model.save(folder) } else { Ok(()) }
    }

    fn record(&mut self, write: impl FnOnce(&mut Metrics) -> Result<()>) -> Result<()> {
        if !self.team.leads() {
            return Ok(());
        }
        let metrics = match self.metrics.take() {
            Some(metrics) => metrics,
            None => self.run.begin(&self.state.recipe, self.resumed_from.unwrap_or(0))?,
        };
        write(self.metrics.insert(metrics))
    }

    /// An interruption of any rank is one of all, and rank 0's clock decides when to save.
    fn agree(&mut self) -> Result<()> {
        let all = self.team.exchange((self.interrupted, self.last_save.elapsed() >= SAVE_INTERVAL))?;
        (self.interrupted, self.interval_has_passed) = (all.iter().any(|rank| rank.0), all[0].1);
        Ok(())
    }

    fn tell(&mut self, event: Event) {
        self.interrupted |= (self.report)(&event).is_break();
    }

    /// The time since the last call.
    fn lap(&mut self) -> Duration {
        std::mem::replace(&mut self.lap_start, Instant::now()).elapsed()
    }

    fn save_is_due(&self) -> bool {
        self.interrupted
            || match self.state.recipe.save_every {
                Some(every) => self.state.position.step.is_multiple_of(every),
                None => self.interval_has_passed,
            }
    }

    fn ending(&self) -> Option<Ending> {
        let State { recipe, position, .. } = &self.state;
        let reached = |limit: Option<u64>, count: u64| limit.is_some_and(|limit| count >= limit);
        if reached(recipe.steps, position.step) || reached(recipe.epochs, position.cursor.epoch) {
            Some(Ending::Completed)
        } else {
            reached(recipe.patience, position.plateaus.in_a_row).then_some(Ending::NoImprovement)
        }
    }

    /// Epochs are measured in tokens, since their number of steps is not known ahead in sentence mode.
    fn share_done(&self) -> f64 {
        let State { recipe, position, .. } = &self.state;
        let epochs_done = position.tokens as f64 / self.dataset.train().tokens() as f64;
        let share = |done: f64, limit: Option<u64>| limit.map_or(0.0, |limit| done / limit as f64);
        share(position.step as f64, recipe.steps).max(share(epochs_done, recipe.epochs))
    }

    fn last_step(&self) -> Result<u64> {
        let (recipe, per_epoch) = (&self.state.recipe, self.batches.count(0)?);
        let limits = [recipe.steps, recipe.epochs.map(|epochs| epochs.saturating_mul(per_epoch))];
        Ok(limits.into_iter().flatten().min().unwrap_or(u64::MAX))
    }
}
