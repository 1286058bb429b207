//! What the training loop writes, and in which order, so that neither a kill nor an error loses work.

use std::time::Instant;

use super::Trainer;
use crate::error::{Error, Result};
use crate::model::{Description, WEIGHTS};
use crate::train::checkpoint::Checkpoint;
use crate::train::events::Event;
use crate::train::folder::CHECKPOINT;
use crate::train::health::Condition;

impl Trainer<'_> {
    /// Writes the checkpoint, and the model if these weights are to be it. They have been judged sound, with this
    /// `sample_loss`.
    pub(super) fn save(&mut self, sample_loss: f64) -> Result<()> {
        self.model_is_due |= self.record.position.best.is_none() && self.is_fit_to_be_the_model(sample_loss);
        let position = &mut self.record.position;
        if self.model_is_due {
            position.model_step = Some(position.step);
            position.model_loss = Some(sample_loss);
        } else {
            position.model_step = Some(position.model_step());
        }

        let lanes = self.gather_lanes()?;
        if self.team.leads() {
            self.write_files(lanes)?;
        }
        self.model_is_due = false;
        self.saved = Some(self.record.clone());
        self.last_save = Instant::now();
        Ok(())
    }

    /// Until a validation can judge, the model is the latest weights, unless they are worse than a fine-tuning's start
    /// or a setback from the model that is there.
    fn is_fit_to_be_the_model(&self, sample_loss: f64) -> bool {
        let is_worse_than = |other: Option<f64>| other.is_some_and(|other| sample_loss > other);
        let position = &self.record.position;
        let is_setback = is_worse_than(position.model_loss) && self.health().is_setback(sample_loss);
        !is_setback && !is_worse_than(position.start_loss)
    }

    /// The checkpoint goes last, so that it never claims a model that is not there. The first time it goes first, so
    /// that a model without a checkpoint is never one to train over; see [`Trainer::replace_missing_model`].
    fn write_files(&mut self, lanes: Vec<Vec<u8>>) -> Result<()> {
        let folder = self.folder.path();
        let is_first = !Description::is_complete(folder);
        if self.model_is_due && !is_first {
            self.model.save(folder)?;
        }
        Checkpoint::save(&folder.join(CHECKPOINT), &self.record, self.model.engine(), lanes)?;
        if self.model_is_due && is_first {
            self.model.save(folder)?;
        }
        Ok(())
    }

    /// Returns every lane's state, from the rank that has it.
    fn gather_lanes(&mut self) -> Result<Vec<Vec<u8>>> {
        let Some(lanes) = &self.lanes else { return Ok(Vec::new()) };
        let own = lanes[self.divider.lanes_of(self.team.rank, lanes.len())].iter().flatten();
        let exported = own.map(|lane| self.model.engine().export_state(lane)).collect::<Result<Vec<_>>>()?;
        Ok(self.team.exchange(exported)?.concat())
    }

    /// Sees to it that a resumed run has a model, which a kill during its first save or a deletion may have taken.
    /// If the checkpoint's weights are not that model's, they are made due in its place, and its step is returned.
    pub(super) fn replace_missing_model(&mut self) -> Result<Option<u64>> {
        if self.resumed_from.is_none() {
            return Ok(None);
        }
        let folder = self.folder.path();
        let has_weights = self.team.broadcast(self.team.leads().then(|| folder.join(WEIGHTS).exists()))?;
        let model_step = self.record.position.model_step();
        if !has_weights && model_step != self.record.position.step {
            self.record.position.best = None;
            self.model_is_due = true;
            self.owe_last_validation();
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

    /// Keeps what can be kept after `error`. Further errors are ignored, since the first is the one to report.
    pub(super) fn salvage(&mut self, error: &Error, was_a_run: bool) {
        // The caller gets its model back with nothing left on the device.
        while !self.in_flight.is_empty() {
            let _ = self.collect();
        }
        self.can_be_rescued &= self.model.engine().abandon_step().is_ok();

        let has_diverged = matches!(error, Error::Diverged { .. });
        let saved_step = self.saved.as_ref().map_or(0, |saved| saved.position.step);
        let has_unsaved_steps = self.record.position.step > saved_step;
        if has_unsaved_steps && self.can_be_rescued && !has_diverged && self.rescue().unwrap_or(false) {
            return self.tell(Event::Rescued { step: self.record.position.step });
        }
        // Windows cannot remove the metrics while they are open.
        let has_written = self.metrics.take().is_some() || !was_a_run;
        if !has_written || !self.team.leads() {
            return;
        }
        let has_checkpoint = self.folder.path().join(CHECKPOINT).exists();
        let _ = match &self.saved {
            // Resuming must not take up again the recipe that diverged.
            Some(saved) if has_diverged => self.folder.write_recipe(saved),
            None if !has_unsaved_steps && !was_a_run && !has_checkpoint => self.folder.discard(),
            Some(_) | None => Ok(()),
        };
    }

    /// Saves the present weights if they are sound, and returns whether they were.
    fn rescue(&mut self) -> Result<bool> {
        let loss = self.sample_loss()?;
        if self.health().judge(loss) != Condition::Sound {
            return Ok(false);
        }
        // The metrics may be the very thing that failed.
        let _ = self.log(|metrics| metrics.sync());
        self.save(loss)?;
        Ok(true)
    }
}
