//! What a run is, and where it stands: all of a checkpoint but its tensors. `docs/formats.md` describes it.

use std::path::{self, Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::events::Ending;
use super::plateaus::Plateaus;
use crate::backend::{Kernels, Precision};
use crate::data::{Cursor, Dataset, SplitName, TextFormat, TextOptions};
use crate::error::{Conflict, Error, Result};
use crate::model::{Config, Description};
use crate::settings::{Recipe, Schedule};
use crate::stored::parse_json;

/// The format of a checkpoint and of `recipe.json`.
pub(super) const VERSION: u32 = 3;
/// This is raised whenever some text comes to give other tokens or another validation text than before.
const READING_RULES: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunRecord {
    pub shape: Config,
    pub recipe: Recipe,
    pub data: DataIdentity,
    #[serde(default)]
    pub position: Position,
    pub origin: Origin,
}

/// What a job was asked for beside its shape and recipe, so that resuming need not ask for it again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Origin {
    /// What the run started from, if that is known: `automatic`, a preset's name, or a folder.
    pub base: Option<String>,
    pub text: TextOptions,
    pub init: Option<StartingModel>,
    pub precision: Precision,
    pub kernels: Kernels,
    /// Whether the learning rate was asked for, and is not a default.
    pub rate_was_given: bool,
    /// The seconds that the recipe's steps were fitted to.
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
    pub vocabulary: String,
    pub train: String,
    pub valid: Option<String>,
    /// The [`READING_RULES`] by which the text was read.
    #[serde(default)]
    rules: u32,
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
    /// The step of the run's model, once it has one.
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

/// Parses the `json` of the file at `path`, whose record is at `pointer`, and brings an older one up to date.
pub(super) fn parse_migrated<T: DeserializeOwned>(path: &Path, json: &[u8], pointer: &str) -> Result<T> {
    let mut file: Value = parse_json(path, json, VERSION)?;
    let version = file["version"].clone();
    if let Some(record) = file.pointer_mut(pointer).and_then(Value::as_object_mut) {
        if record.get("origin").is_none_or(Value::is_null) {
            // Version 1 knew only plain text. Nobody can tell whether its rate was asked for.
            let format = if version == 1 { TextFormat::Plain } else { TextFormat::Detect };
            let text = TextOptions { format, ..TextOptions::default() };
            record.insert("origin".into(), json!(Origin { text, rate_was_given: true, ..Origin::default() }));
        }
        if let Some(position) = record.get_mut("position").filter(|position| position.is_object() && version == 1) {
            let model_step = position.pointer("/best/step").unwrap_or(&position["step"]).clone();
            position["model_step"] = model_step;
        }
    }
    serde_json::from_value(file).map_err(|cause| Error::file(path, format!("is damaged: {cause}")))
}

impl RunRecord {
    /// A run that has yet to take a step.
    pub fn new(shape: Config, recipe: Recipe, dataset: &Dataset, origin: Origin) -> RunRecord {
        RunRecord { shape, recipe, data: DataIdentity::of(dataset), position: Position::default(), origin }
    }

    /// Takes up the position of `earlier`, unless something makes this another run.
    pub fn go_on_from(&mut self, earlier: &RunRecord) -> Result<(), Conflict> {
        /// These settings give the position in the data its meaning.
        const BATCH_SETTINGS: [&str; 4] = ["mode", "window", "batch_tokens", "seed"];
        let of_recipe = |names: &[&str]| first_difference(&earlier.recipe, &self.recipe, |name| names.contains(&name));
        let conflicts = [
            earlier.data.difference(&self.data).map(Conflict::Data),
            first_difference(&earlier.shape, &self.shape, |_| true).map(Conflict::Shape),
            of_recipe(&["optimizer"]).map(Conflict::Optimizer),
            of_recipe(&BATCH_SETTINGS).map(Conflict::Batches),
        ];
        if let Some(conflict) = conflicts.into_iter().flatten().next() {
            return Err(conflict);
        }
        self.position = earlier.position;
        if self.recipe.lr != earlier.recipe.lr {
            self.position.plateaus.count = 0;
        }
        Ok(())
    }

    /// Moves the run to `dataset`, if that is its own text, which older rules had read into other tokens. Its epoch
    /// then starts again, and its validations are forgotten. Returns whether it did.
    pub fn follow_new_rules(&mut self, dataset: &Dataset) -> Result<bool> {
        let read = DataIdentity::of(dataset);
        let was_read_otherwise = self.data.rules != read.rules && self.data.difference(&read).is_some();
        if !was_read_otherwise || self.data.vocabulary != read.vocabulary || !dataset.is_what_was_counted()? {
            return Ok(false);
        }
        self.data = read;
        let position = &mut self.position;
        position.cursor = Cursor::start_of(position.cursor.epoch);
        position.tokens = position.cursor.epoch.saturating_mul(dataset.train().tokens());
        (position.best, position.plateaus.best_loss, position.owed_validation) = (None, None, None);
        Ok(true)
    }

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
        recipe.rate(position.step + 1, share_done, position.plateaus.count)
    }
}

/// Describes the first field that differs, among those that `counts`.
pub(super) fn first_difference<T: Serialize>(saved: &T, given: &T, counts: impl Fn(&str) -> bool) -> Option<String> {
    let saved = json!(saved);
    let given = json!(given);
    let (name, value) = saved.as_object()?.iter().find(|&(name, value)| counts(name) && given[name] != *value)?;
    Some(format!("its {} is {value}, not {}", name.replace('_', "-"), given[name]))
}

impl StartingModel {
    pub fn open(folder: &Path) -> Result<StartingModel> {
        let checksum = Description::open(folder)?.open_weights(folder)?.checksum;
        Ok(StartingModel { folder: absolute(folder), checksum })
    }

    /// The same path counts without a look at it, since a job script names it long after it may have been deleted.
    pub fn is_at(&self, folder: &Path) -> bool {
        let has_its_weights = || StartingModel::open(folder).is_ok_and(|other| other.checksum == self.checksum);
        absolute(folder).to_string_lossy() == self.folder.to_string_lossy()
            || (self.checksum.is_some() && has_its_weights())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if StartingModel::open(&self.folder)?.checksum != self.checksum {
            return Err(Error::file(&self.folder, "has other weights now than those that the run was fine-tuned from"));
        }
        Ok(())
    }
}

pub(super) fn absolute(folder: &Path) -> PathBuf {
    // Collecting the components drops a trailing slash.
    path::absolute(folder).unwrap_or_else(|_| folder.to_owned()).components().collect()
}

impl DataIdentity {
    pub fn has_old_rules(&self) -> bool {
        self.rules < READING_RULES
    }

    pub fn of(dataset: &Dataset) -> DataIdentity {
        let hex = |hash: u64| format!("{hash:016x}");
        DataIdentity {
            vocabulary: hex(dataset.vocabulary().hash()),
            train: hex(dataset.train().fingerprint()),
            valid: dataset.split(SplitName::Valid).map(|split| hex(split.fingerprint())),
            rules: READING_RULES,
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
