//! What a run is, and where it stands: all of a checkpoint but its tensors. `docs/formats.md` describes it.

use std::path::{self, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::events::Ending;
use super::recipe::Recipe;
use super::schedule::{Plateaus, Schedule, learning_rate};
use crate::backend::{Kernels, Precision};
use crate::data::{Cursor, Dataset, SplitName, TextOptions};
use crate::error::{Conflict, Result};
use crate::model::{Config, Description};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunRecord {
    pub shape: Config,
    pub recipe: Recipe,
    pub data: DataIdentity,
    pub position: Position,
    /// A run has none if it is of format version 1, or if no job started it.
    pub origin: Option<Origin>,
}

/// What a job was asked for beside its shape and recipe, so that resuming need not ask for it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Origin {
    pub text: TextOptions,
    pub init: Option<StartingModel>,
    pub precision: Precision,
    pub kernels: Kernels,
    /// Whether the learning rate was asked for, and is not a default.
    pub rate_was_given: bool,
    /// The seconds that the recipe's steps were fitted to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

/// The model that a run fine-tunes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StartingModel {
    #[serde(serialize_with = "crate::stored::lossy_path")]
    pub folder: PathBuf,
    /// The checksum of its weights, which recognises it after a move.
    checksum: Option<String>,
}

/// Hashes of what a run reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DataIdentity {
    vocabulary: String,
    train: String,
    valid: Option<String>,
}

/// How far a run has come. With the recipe's seed, this is all of its random state too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Position {
    /// The steps taken, skipped ones included.
    pub step: u64,
    /// The targets of those steps.
    pub tokens: u64,
    /// The next batch.
    pub cursor: Cursor,
    pub skipped: u64,
    pub skipped_in_a_row: u64,
    pub plateaus: Plateaus,
    /// The validation of the run's model.
    pub best: Option<Best>,
    /// The step of the run's model. Format version 1 has none, and goes by `best` or else by `step`.
    pub model_step: Option<u64>,
    /// A validation of this step that was put off, so that an interrupted run could be saved at once.
    pub owed_validation: Option<OwedValidation>,
    /// The lowest loss on the sample of the training text, at the run's start and its milestones.
    pub lowest_loss: Option<f64>,
    /// The loss of the run's model on that sample.
    pub model_loss: Option<f64>,
    /// In fine-tuning, the starting model's loss on that sample.
    pub start_loss: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Best {
    pub step: u64,
    pub loss: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OwedValidation {
    pub epoch: u64,
    /// A validation that is only there because the run ends must not steer the run if it is extended later.
    pub steers: bool,
}

impl RunRecord {
    /// Returns why the run takes no more steps, or `None` if it does.
    pub fn ending(&self) -> Option<Ending> {
        let RunRecord { recipe, position, .. } = self;
        let reached = |limit: Option<u64>, count: u64| limit.is_some_and(|limit| count >= limit);
        if reached(recipe.steps, position.step) || reached(recipe.epochs, position.cursor.epoch) {
            Some(Ending::Completed)
        } else if reached(recipe.patience, position.plateaus.in_a_row) {
            Some(Ending::NoImprovement)
        } else if recipe.schedule == Schedule::Plateau && position.plateaus.have_spent_the_rate() {
            Some(Ending::RateVanished)
        } else {
            None
        }
    }

    /// Returns the learning rate of the next step, on a training split of `epoch_tokens`.
    pub fn next_rate(&self, epoch_tokens: u64) -> f32 {
        let RunRecord { recipe, position, .. } = self;
        // Epochs are measured in tokens, since their number of steps is not known ahead in sentence mode.
        let epochs_done = position.tokens as f64 / epoch_tokens as f64;
        let share = |done: f64, limit: Option<u64>| limit.map_or(0.0, |limit| done / limit as f64);
        let share_done = share(position.step as f64, recipe.steps).max(share(epochs_done, recipe.epochs));
        learning_rate(recipe, &position.plateaus, position.step + 1, share_done)
    }

    /// Returns the first way in which going on with these would make it another run.
    pub fn conflict_with(&self, shape: &Config, dataset: &Dataset, recipe: &Recipe) -> Option<Conflict> {
        /// These settings give the position in the data its meaning.
        const BATCH_SETTINGS: [&str; 4] = ["mode", "window", "batch_tokens", "seed"];
        if let Some(part) = self.data.difference(&DataIdentity::of(dataset)) {
            return Some(Conflict::Data(part));
        }
        if let Some(difference) = first_difference(&self.shape, shape, |_| true) {
            return Some(Conflict::Shape(difference));
        }
        if let Some(difference) = first_difference(&self.recipe, recipe, |name| name == "optimizer") {
            return Some(Conflict::Optimizer(difference));
        }
        first_difference(&self.recipe, recipe, |name| BATCH_SETTINGS.contains(&name)).map(Conflict::Batches)
    }
}

/// Describes the first field that differs, among those that `counts`.
fn first_difference<T: Serialize>(saved: &T, given: &T, counts: impl Fn(&str) -> bool) -> Option<String> {
    let saved = serde_json::json!(saved);
    let given = serde_json::json!(given);
    let (name, value) = saved.as_object()?.iter().find(|&(name, value)| counts(name) && given[name] != *value)?;
    Some(format!("its {} is {value}, not {}", name.replace('_', "-"), given[name]))
}

impl Position {
    pub fn model_step(&self) -> u64 {
        self.model_step.or(self.best.map(|best| best.step)).unwrap_or(self.step)
    }
}

impl StartingModel {
    pub fn open(folder: &Path) -> Result<StartingModel> {
        let checksum = Description::open(folder)?.open_weights(folder)?.checksum;
        Ok(StartingModel { folder: absolute(folder), checksum })
    }

    /// The same path counts without a look at it, since a job script names it long after it may have been deleted.
    pub fn is_at(&self, folder: &Path) -> Result<bool> {
        if absolute(folder).to_string_lossy() == self.folder.to_string_lossy() {
            return Ok(true);
        }
        Ok(self.checksum.is_some() && StartingModel::open(folder)?.checksum == self.checksum)
    }
}

fn absolute(folder: &Path) -> PathBuf {
    // Collecting the components drops a trailing slash.
    path::absolute(folder).unwrap_or_else(|_| folder.to_owned()).components().collect()
}

impl DataIdentity {
    pub fn of(dataset: &Dataset) -> DataIdentity {
        let hex = |hash: u64| format!("{hash:016x}");
        DataIdentity {
            vocabulary: hex(dataset.vocabulary().hash()),
            train: hex(dataset.train().fingerprint()),
            valid: dataset.split(SplitName::Valid).map(|split| hex(split.fingerprint())),
        }
    }

    /// Returns the first part in which the two differ.
    pub fn difference(&self, other: &DataIdentity) -> Option<&'static str> {
        let parts = [
            ("vocabulary", self.vocabulary == other.vocabulary),
            ("training text", self.train == other.train),
            ("validation text", self.valid == other.valid),
        ];
        parts.into_iter().find_map(|(part, same)| (!same).then_some(part))
    }
}
