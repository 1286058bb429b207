//! A run's folder: who may write to it, and what is in it.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::checkpoint::{Checkpoint, DataIdentity};
use super::metrics::Metrics;
use super::trainer::Trainer;
use super::{Event, Recipe, Summary};
use crate::atomic;
use crate::data::{Dataset, SplitName, Vocabulary, read_json};
use crate::error::{Error, Result, ensure};
use crate::model::{Config, Description, Model};
use crate::ranks::Team;

pub(super) const CHECKPOINT: &str = "checkpoint.safetensors";
pub(super) const CURVE: &str = "loss.svg";
const METRICS: &str = "metrics.jsonl";
/// It is written first, so it marks a folder as a run.
const RECIPE: &str = "recipe.json";
const LOCK: &str = ".lock";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct RecipeFile {
    version: u32,
    recipe: Recipe,
}

/// A folder to train into, locked against other processes for as long as this value lives.
///
/// Nothing is written before the first step has ended, and a run that is dropped before then leaves nothing behind.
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
/// model.engine().initialize(recipe.seed, recipe.dropout)?;
///
/// let summary = Run::create(&folder)?.train(&mut model, &dataset, &recipe, |_| ControlFlow::Continue(()))?;
/// assert_eq!(summary.steps, 3);
/// let best = Model::load(&folder, &Options::default())?;
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct Run {
    folder: PathBuf,
    checkpoint: Option<Checkpoint>,
    /// The operating system releases it when the process ends, however that happens. Only rank 0 has it.
    lock: Option<File>,
    /// The folders that did not exist before, innermost first.
    created: Vec<PathBuf>,
}

impl Run {
    /// Claims `folder` for a new run. It must not hold a checkpoint, a model or prepared data. A run that ended before
    /// its first checkpoint has nothing to go on from, and is replaced.
    pub fn create(folder: impl AsRef<Path>) -> Result<Run> {
        let run = Run::claim(folder.as_ref())?;
        if run.folder.join(CHECKPOINT).exists() {
            return Err(Error::file(&run.folder, "already holds a run: choose another --out, or go on with --resume"));
        }
        run.check_replaceable()?;
        Ok(run)
    }

    /// Claims `folder` to go on from its checkpoint. Where there is none yet, the run starts afresh.
    pub fn resume(folder: impl AsRef<Path>) -> Result<Run> {
        let mut run = Run::claim(folder.as_ref())?;
        let path = run.folder.join(CHECKPOINT);
        if path.exists() {
            run.checkpoint = Some(Checkpoint::open(&path)?);
        } else {
            run.check_replaceable()?;
        }
        Ok(run)
    }

    /// A folder without a checkpoint is trained into afresh, so it must have no model and no other program's recipe.
    fn check_replaceable(&self) -> Result<()> {
        if Description::exists(&self.folder) {
            let problem = format!("holds a model but no {CHECKPOINT}: start a new run from it with --init");
            return Err(Error::file(&self.folder, problem));
        }
        if is_run(&self.folder) {
            read_json::<RecipeFile>(&self.folder.join(RECIPE), VERSION)?;
        }
        Ok(())
    }

    /// The run that rank 0 has claimed, for another rank. It writes nothing.
    pub(crate) fn follow(folder: PathBuf, resumes: bool) -> Result<Run> {
        let checkpoint = resumes.then(|| Checkpoint::open(&folder.join(CHECKPOINT))).transpose()?;
        Ok(Run { folder, checkpoint, lock: None, created: Vec::new() })
    }

    /// A new run in `parent`, named by the number after the highest there.
    pub(crate) fn create_numbered(parent: &Path) -> Result<Run> {
        let created = create_folders(parent)?;
        let entries = fs::read_dir(parent).map_err(Error::io(parent))?.flatten();
        let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        let mut number = u64::from(numbers.max().unwrap_or(0));
        loop {
            number += 1;
            let folder = parent.join(number.to_string());
            match fs::create_dir(&folder) {
                // Another job was started at the same moment.
                Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(Error::io(&folder)(cause)),
                Ok(()) => {
                    let mut run = Run::claim(&folder)?;
                    run.created = [vec![folder], created].concat();
                    return Ok(run);
                }
            }
        }
    }

    /// The run's folder. Once trained, it opens with [`Model::load`].
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The shape in the checkpoint, if there is one.
    pub fn saved_config(&self) -> Option<&Config> {
        self.checkpoint.as_ref().map(|checkpoint| &checkpoint.state().shape)
    }

    /// The recipe in the checkpoint, if there is one.
    pub fn saved_recipe(&self) -> Option<&Recipe> {
        self.checkpoint.as_ref().map(|checkpoint| &checkpoint.state().recipe)
    }

    /// Trains `model` from the checkpoint or, without one, from the weights that it has.
    ///
    /// The folder keeps the model that validated best, or the last if `dataset` has no validation text; `model` itself
    /// ends with the last weights. If `report` breaks, training saves and returns within two steps. A resumed run
    /// reaches the same bits as an unbroken one, on the same device and build and in the same precision.
    pub fn train(
        self,
        model: &mut Model,
        dataset: &Dataset,
        recipe: &Recipe,
        report: impl FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Summary> {
        self.train_with(&Team::alone(), model, dataset, recipe, report)
    }

    /// [`Run::train`], as one rank of a job. If any rank's `report` breaks, all stop at the same step.
    pub(crate) fn train_with(
        mut self,
        team: &Arc<Team>,
        model: &mut Model,
        dataset: &Dataset,
        recipe: &Recipe,
        mut report: impl FnMut(&Event) -> ControlFlow<()>,
    ) -> Result<Summary> {
        self.check(model.config(), dataset, recipe)?;
        dataset.train().check_vocabulary(model.vocabulary())?;
        let checkpoint = self.checkpoint.take();
        Trainer::new(&self, team, checkpoint, model, dataset, recipe, &mut report)?.run()
    }

    /// Refuses what [`Run::train`] would, without a model on a device.
    pub(crate) fn check(&self, shape: &Config, dataset: &Dataset, recipe: &Recipe) -> Result<()> {
        recipe.check()?;
        let validates = dataset.split(SplitName::Valid).is_some();
        ensure!(validates || recipe.patience.is_none(), "--patience needs validation text, and the data has none");
        let Some(saved) = self.checkpoint.as_ref().map(Checkpoint::state) else { return Ok(()) };
        let refuse = |how: String| Err(Error::file(&self.folder, format!("cannot resume: the run has {how}")));
        if let Some(part) = saved.data.difference(&DataIdentity::of(dataset)) {
            return refuse(format!("other data: the {part} differs"));
        }
        if let Some(difference) = first_difference(&saved.shape, shape, &[]) {
            return refuse(format!("another shape: {difference}"));
        }
        // These give the position in the data its meaning.
        match first_difference(&saved.recipe, recipe, &["mode", "window", "batch_tokens", "seed"]) {
            Some(difference) => refuse(format!("other batches: {difference}")),
            None => Ok(()),
        }
    }

    /// Writes the recipe, and opens the metrics to go on after `step`.
    pub(super) fn begin(&self, recipe: &Recipe, step: u64) -> Result<Metrics> {
        atomic::remove_leftovers(&self.folder)?;
        atomic::replace(&self.folder.join(RECIPE), |out| {
            serde_json::to_writer_pretty(&mut *out, &RecipeFile { version: VERSION, recipe: recipe.clone() })?;
            writeln!(out)
        })?;
        Metrics::open_after(&self.folder.join(METRICS), step)
    }

    fn claim(folder: &Path) -> Result<Run> {
        if folder.is_file() {
            return Err(Error::file(folder, "is a file, and a run is a folder"));
        }
        let taken = [Vocabulary::FILE_NAME, METRICS, CURVE].into_iter().find(|name| folder.join(name).exists());
        if (taken.is_some() || Description::exists(folder)) && !is_run(folder) {
            let what = if Description::exists(folder) { "a model" } else { taken.unwrap_or_default() };
            return Err(Error::file(folder, format!("already holds {what}, and is not a run: choose another --out")));
        }
        let (created, path) = (create_folders(folder)?, folder.join(LOCK));
        let lock = File::options().append(true).create(true).open(&path).map_err(Error::io(&path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Run { folder: folder.to_owned(), checkpoint: None, lock: Some(lock), created }),
            Err(TryLockError::WouldBlock) => Err(Error::file(folder, "is locked: another job is training into it")),
            Err(TryLockError::Error(cause)) => Err(Error::io(&path)(cause)),
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Failures are ignored: a folder that someone else has filled meanwhile stays.
        if self.lock.is_some() && !is_run(&self.folder) {
            let _ = fs::remove_file(self.folder.join(LOCK));
            // On NFS and Windows, a removed file can keep its folder from being empty until it is closed.
            self.lock = None;
            self.created.iter().for_each(|folder| drop(fs::remove_dir(folder)));
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("folder", &self.folder).finish_non_exhaustive()
    }
}

fn is_run(folder: &Path) -> bool {
    [RECIPE, CHECKPOINT].iter().any(|name| folder.join(name).exists())
}

/// Returns those that did not exist, innermost first.
fn create_folders(folder: &Path) -> Result<Vec<PathBuf>> {
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    Ok(missing)
}

/// Describes the first field that differs, among `fields` unless that is empty.
fn first_difference<T: Serialize>(saved: &T, given: &T, fields: &[&str]) -> Option<String> {
    let (saved, given) = (serde_json::json!(saved), serde_json::json!(given));
    let mut compared = saved.as_object()?.iter().filter(|(name, _)| fields.is_empty() || fields.contains(&&name[..]));
    let (name, value) = compared.find(|&(name, value)| given[name] != *value)?;
    Some(format!("its {} is {value}, not {}", name.replace('_', "-"), given[name]))
}
