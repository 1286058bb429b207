//! A run's folder: who may write to it, and what is in it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::checkpoint::CHECKPOINT;
use super::record::{DataIdentity, Origin, Position, RunRecord, VERSION, parse_migrated};
use super::tensorboard;
use crate::atomic;
use crate::data::Vocabulary;
use crate::error::{Error, Occupant, Result};
use crate::model::{Config, Description, WEIGHTS};
use crate::settings::Recipe;
use crate::stored::{read_checked, write_json};

pub(super) const CURVE: &str = "loss.svg";
pub(super) const METRICS: &str = "metrics.jsonl";
pub(super) const RESULT: &str = "result.json";
/// This file is written first, so it marks a folder as a run.
const RECIPE: &str = "recipe.json";
const FIRST_CHECKED_VERSION: u32 = 3;
const LOCK: &str = ".lock";

/// What a run was started as. Format version 1 has no shape and no data.
#[derive(Serialize, Deserialize)]
pub(super) struct RecipeFile {
    version: u32,
    pub recipe: Recipe,
    shape: Option<Config>,
    data: Option<DataIdentity>,
    pub origin: Origin,
}

impl RecipeFile {
    /// Returns `None` for a folder that has no such file.
    pub fn open(folder: &Path) -> Result<Option<RecipeFile>> {
        let path = folder.join(RECIPE);
        path.exists().then(|| parse_migrated(&path, &read_checked(&path, FIRST_CHECKED_VERSION)?, "")).transpose()
    }

    /// Returns the run in `folder` as it stood before its first step, if this file says.
    pub fn record(folder: &Path) -> Result<Option<RunRecord>> {
        Ok(RecipeFile::open(folder)?.and_then(|RecipeFile { recipe, shape, data, origin, .. }| {
            Some(RunRecord { shape: shape?, recipe, data: data?, position: Position::default(), origin })
        }))
    }
}

/// A folder that is locked against other processes for as long as this value lives. If it is dropped before it has
/// become a run, it leaves nothing behind.
pub(super) struct RunFolder {
    path: PathBuf,
    /// The operating system releases the lock when the process ends, however that happens. Only rank 0 has it.
    lock: Option<File>,
    /// The folders that did not exist before, innermost first.
    created: Vec<PathBuf>,
}

impl RunFolder {
    /// Takes a folder that is a run already, or that holds none of a run's files.
    pub fn claim(path: &Path) -> Result<RunFolder> {
        if path.is_file() {
            return Err(Error::file(path, "is a file, and a run is a folder"));
        }
        if !is_run(path) {
            let in_the_way = [WEIGHTS, Vocabulary::FILE_NAME, METRICS, CURVE, RESULT];
            if Description::exists(path) {
                return Err(occupied(path, Occupant::Model));
            } else if let Some(name) = in_the_way.into_iter().find(|name| path.join(name).exists()) {
                return Err(occupied(path, Occupant::File(name)));
            }
        }
        let created = create_folders(path)?;
        let lock_path = path.join(LOCK);
        let lock = File::options().append(true).create(true).open(&lock_path).map_err(Error::io(&lock_path))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::file(path, "is locked: another job is training into it")),
            // Some file systems have no locks, as Lustre often has not. Nothing then keeps two jobs apart.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(RunFolder { path: path.to_owned(), lock: Some(lock), created }),
        }
    }

    /// Takes a new folder in `parent`, named by the number after the highest there.
    pub fn claim_numbered(parent: &Path) -> Result<RunFolder> {
        let created = create_folders(parent)?;
        let entries = fs::read_dir(parent).map_err(Error::io(parent))?.flatten();
        let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        let mut number = u64::from(numbers.max().unwrap_or(0));
        loop {
            number += 1;
            let path = parent.join(number.to_string());
            match fs::create_dir(&path) {
                // Another job was started at the same moment.
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(Error::io(&path)(cause)),
                Ok(()) => {
                    let mut folder = RunFolder::claim(&path)?;
                    folder.created = [vec![path], created].concat();
                    return Ok(folder);
                }
            }
        }
    }

    /// Stands for a folder to which this process writes nothing.
    pub fn unclaimed(path: PathBuf) -> RunFolder {
        RunFolder { path, lock: None, created: Vec::new() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_run(&self) -> bool {
        is_run(&self.path)
    }

    /// Refuses a folder that cannot be trained into afresh: one with a checkpoint, a model or another program's recipe.
    pub fn check_replaceable(&self) -> Result<()> {
        if self.path.join(CHECKPOINT).exists() {
            return Err(occupied(&self.path, Occupant::Run));
        }
        if Description::exists(&self.path) || self.path.join(WEIGHTS).exists() {
            return Err(occupied(&self.path, Occupant::ModelWithoutCheckpoint));
        }
        RecipeFile::open(&self.path).map(drop)
    }

    /// Writes the recipe. Unless the run `resumes`, it also removes what an earlier attempt has left.
    pub fn begin(&self, record: &RunRecord, resumes: bool) -> Result<()> {
        atomic::remove_leftovers(&self.path)?;
        self.write_recipe(record)?;
        if resumes { Ok(()) } else { self.remove(&[METRICS, CURVE, RESULT, Vocabulary::FILE_NAME]) }
    }

    pub fn write_recipe(&self, record: &RunRecord) -> Result<()> {
        let RunRecord { shape, recipe, data, origin, .. } = record.clone();
        let file = RecipeFile { version: VERSION, recipe, shape: Some(shape), data: Some(data), origin };
        write_json(&self.path.join(RECIPE), &file)
    }

    /// Undoes [`RunFolder::begin`], for a new run that could not take its first step.
    pub fn discard(&self) -> Result<()> {
        tensorboard::remove_files(&self.path)?;
        self.remove(&[METRICS, CURVE, RESULT, RECIPE])
    }

    fn remove(&self, names: &[&str]) -> Result<()> {
        let mut present = names.iter().map(|name| self.path.join(name)).filter(|path| path.exists());
        present.try_for_each(|path| fs::remove_file(&path).map_err(Error::io(&path)))
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let Some(lock) = &self.lock else { return };
        // Closing would not release it while a process that was forked meanwhile lives.
        let _ = lock.unlock();
        if self.is_run() {
            return;
        }
        // Failures are ignored, since a folder that someone else has filled meanwhile is to stay.
        let _ = fs::remove_file(self.path.join(LOCK));
        // On NFS and Windows, a removed file can keep its folder from being empty until it is closed.
        self.lock = None;
        for folder in &self.created {
            let _ = fs::remove_dir(folder);
        }
    }
}

pub(super) fn is_run(folder: &Path) -> bool {
    [RECIPE, CHECKPOINT].iter().any(|name| folder.join(name).exists())
}

fn occupied(folder: &Path, occupant: Occupant) -> Error {
    Error::Occupied { folder: folder.to_owned(), occupant }
}

/// Returns the folders that did not exist, innermost first.
fn create_folders(folder: &Path) -> Result<Vec<PathBuf>> {
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    Ok(missing)
}
