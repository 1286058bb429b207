//! Trains a model that the caller has made, into a folder from which it can be resumed.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::events::{Event, Summary};
use super::folder::RunFolder;
use super::journal::Journal;
use super::record::RunRecord;
use super::trainer::Trainer;
use crate::data::{Dataset, SplitName};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::ranks::Team;
use crate::settings::Recipe;

/// A folder to train into, locked against other processes for as long as this value lives.
///
/// A run that is dropped before training, or that cannot take its first step, leaves nothing behind. A
/// [`Job`](super::Job) also prepares the text, chooses a size, checks memory and starts ranks.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use gcnn::train::{Recipe, Run};
/// use gcnn::{Config, Model, Options, data::Dataset};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let folder = scratch.path().join("run");
/// let dataset = Dataset::built_in()?;
/// let mut recipe = Recipe::for_preset("tiny")?;
/// recipe.steps = Some(3);
/// let mut model = Model::new(Config::preset("tiny")?, dataset.vocabulary().clone(), &Options::default())?;
///
/// let summary = Run::create(&folder)?.train(&mut model, &dataset, &recipe, |_| ControlFlow::Continue(()))?;
/// assert_eq!(summary.steps, 3);
/// let best = Model::load(&folder, &Options::default())?;
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct Run {
    folder: RunFolder,
    checkpoint: Option<Checkpoint>,
}

impl Run {
    /// Claims `folder` for a new run. It must not hold a checkpoint, a model or prepared data. A run that ended before
    /// its first checkpoint has nothing to go on from, and is replaced.
    pub fn create(folder: impl AsRef<Path>) -> Result<Run> {
        let folder = RunFolder::claim(folder.as_ref())?;
        folder.check_replaceable()?;
        Ok(Run { folder, checkpoint: None })
    }

    /// Claims `folder` to go on from its checkpoint. Where there is none yet, the run starts afresh.
    pub fn resume(folder: impl AsRef<Path>) -> Result<Run> {
        let folder = RunFolder::claim(folder.as_ref())?;
        let checkpoint = Checkpoint::open(folder.path())?;
        if checkpoint.is_none() {
            folder.check_replaceable()?;
        }
        Ok(Run { folder, checkpoint })
    }

    /// Claims a new folder in `parent`, named by the number after the highest there.
    pub fn create_numbered(parent: impl AsRef<Path>) -> Result<Run> {
        Ok(Run { folder: RunFolder::claim_numbered(parent.as_ref())?, checkpoint: None })
    }

    /// Opens a run only to read it, as a rank does whose leader has claimed it.
    pub(super) fn follow(folder: PathBuf) -> Result<Run> {
        let checkpoint = Checkpoint::open(&folder)?;
        Ok(Run { folder: RunFolder::unclaimed(folder), checkpoint })
    }

    /// The run's folder. Once trained, it opens with [`Model::load`].
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn saved(&self) -> Option<&RunRecord> {
        self.checkpoint.as_ref().map(Checkpoint::record)
    }

    /// Trains `model` from the checkpoint or, without one, from the weights that it has.
    ///
    /// A model from [`Model::new`] whose weights nobody has set gets them from the recipe's seed. One from
    /// [`Model::load`] is fine-tuned: it is the run's model until a step improves on it.
    ///
    /// The folder keeps the model that validated best, or the last if `dataset` has no validation text; `model` itself
    /// ends with the last weights. Weights that have diverged are never saved. If `report` breaks, training saves and
    /// returns within two steps, and any other error is returned after the last good step has been saved. A resumed
    /// run reaches the same bits as an unbroken one, on the same device and build and in the same precision.
    pub fn train(
        self,
        model: &mut Model,
        dataset: &Dataset,
        recipe: &Recipe,
        mut report: impl FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Summary> {
        recipe.check()?;
        if recipe.patience.is_some() && dataset.split(SplitName::Valid).is_none() {
            return Err(Error::inapplicable("training", "patience", "it needs validation text, and the data has none"));
        }
        let origin = self.saved().map(|saved| saved.origin.clone()).unwrap_or_default();
        let mut record = RunRecord::new(model.config().clone(), recipe.clone(), dataset, origin);
        if let Some(saved) = self.saved() {
            record.go_on_from(saved).map_err(Error::cannot_resume(self.folder()))?;
        }
        self.train_as(&Team::alone(), model, (dataset, None), record, &mut report)
    }

    /// Trains as one rank of a job, on the dataset that came from `path`. If any rank's `report` breaks, all stop at the same step.
    pub(super) fn train_as(
        self,
        team: &Arc<Team>,
        model: &mut Model,
        (dataset, path): (&Dataset, Option<&Path>),
        record: RunRecord,
        report: &mut dyn FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Summary> {
        dataset.train().check_vocabulary(model.vocabulary())?;
        let _limit = model.engine().limit_threads()?;
        let journal = Journal::new(&self.folder, team, self.saved().cloned(), model, dataset, path)?;
        Trainer::new(journal, team, self.checkpoint, model, dataset, record, report)?.run()
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("folder", &self.folder()).finish_non_exhaustive()
    }
}
