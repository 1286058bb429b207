//! What the training loop writes, and in which order, so that neither a kill nor an error loses work.

use std::path::Path;
use std::time::{Duration, Instant};

use super::checkpoint::{CHECKPOINT, Checkpoint};
use super::folder::{CURVE, METRICS, RunFolder};
use super::metrics::Metrics;
use super::record::RunRecord;
use super::result::{RunResult, Status};
use crate::data::Dataset;
use crate::error::Result;
use crate::model::{Description, Model};
use crate::ranks::Team;

const SAVE_INTERVAL: Duration = Duration::from_secs(15 * 60);

/// Every rank has one, and only rank 0's writes.
pub(super) struct Journal<'a> {
    folder: &'a RunFolder,
    writes: bool,
    /// Whether the folder was a run before this process began.
    was_a_run: bool,
    /// The run as its checkpoint has it.
    pub saved: Option<RunRecord>,
    /// The metrics are opened with the first write, so that a finished run changes nothing.
    metrics: Option<Metrics>,
    /// Its time is that of the earlier processes.
    result: RunResult,
    start: Instant,
    interval_start: Instant,
}

impl<'a> Journal<'a> {
    pub fn new(
        folder: &'a RunFolder,
        team: &Team,
        saved: Option<RunRecord>,
        model: &Model,
        dataset: &Dataset,
        data: Option<&Path>,
    ) -> Result<Journal<'a>> {
        let mut result = RunResult::new(model, dataset, data, team.size)?;
        if saved.is_some() {
            result.seconds = RunResult::open(folder.path()).ok().flatten().and_then(|earlier| earlier.seconds);
        }
        let now = Instant::now();
        let (writes, was_a_run) = (team.leads(), folder.is_run());
        Ok(Journal { folder, writes, was_a_run, saved, metrics: None, result, start: now, interval_start: now })
    }

    pub fn folder(&self) -> &'a Path {
        self.folder.path()
    }

    pub fn saved_step(&self) -> Option<u64> {
        self.saved.as_ref().map(|saved| saved.position.step)
    }

    /// Writes the recipe before the first step, so that a kill at any moment leaves the run that was started.
    pub fn begin(&mut self, record: &RunRecord) -> Result<()> {
        if !self.writes {
            return Ok(());
        }
        self.folder.begin(record, self.saved.is_some())?;
        self.metrics = Some(Metrics::open_after(&self.folder().join(METRICS), self.saved_step().unwrap_or(0))?);
        self.write_result(record, Status::Unfinished)
    }

    pub fn log(&mut self, write: impl FnOnce(&mut Metrics) -> Result<()>) -> Result<()> {
        self.metrics.as_mut().map_or(Ok(()), write)
    }

    /// Brings the plot up to date, and waits for the disk, so that a checkpoint is never ahead of the metrics.
    pub fn flush(&mut self) -> Result<()> {
        let folder = self.folder();
        self.log(|metrics| metrics.curves.plot(folder, &folder.join(CURVE)).and(metrics.sync()))
    }

    /// Writes the checkpoint, and the model if `record` has just made these weights it. The checkpoint goes last, so that
    /// it never claims a model that is not there. The first time it goes first, so that a model without a checkpoint is
    /// never one to train over.
    pub fn save(&mut self, record: &RunRecord, model: &mut Model, lanes: Vec<Vec<u8>>) -> Result<()> {
        if self.writes {
            let folder = self.folder();
            let is_the_model = record.position.model_step == Some(record.position.step);
            let is_first = !Description::is_complete(folder);
            if is_the_model && !is_first {
                model.save(folder)?;
            }
            self.write_result(record, Status::of(record))?;
            Checkpoint::save(&folder.join(CHECKPOINT), record, model.engine(), lanes)?;
            if is_the_model && is_first {
                model.save(folder)?;
            }
        }
        self.saved = Some(record.clone());
        self.restart_interval();
        Ok(())
    }

    pub fn interval_has_passed(&self) -> bool {
        self.interval_start.elapsed() >= SAVE_INTERVAL
    }

    pub fn restart_interval(&mut self) {
        self.interval_start = Instant::now();
    }

    /// Leaves the folder as it should be after an error that nothing could be saved from.
    pub fn close_after_error(&mut self, record: &RunRecord, has_diverged: bool) -> Result<()> {
        // Windows cannot remove the metrics while they are open.
        let has_begun = self.metrics.take().is_some();
        let is_empty = record.position.step == 0 && !self.folder().join(CHECKPOINT).exists();
        if self.writes && is_empty && !self.was_a_run {
            self.folder.discard()
        } else if has_begun && has_diverged {
            // Resuming must not take up again the recipe that diverged.
            self.saved.iter().try_for_each(|saved| self.folder.write_recipe(saved))?;
            self.write_result(record, Status::Diverged)
        } else {
            Ok(())
        }
    }

    fn write_result(&self, record: &RunRecord, status: Status) -> Result<()> {
        let seconds = self.result.seconds.map(|earlier| earlier + self.start.elapsed().as_secs_f64());
        RunResult { seconds, ..self.result.at(&record.position, status) }.save(self.folder())
    }
}
