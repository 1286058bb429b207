//! What a run's folder says of the run: what was asked for, where it ran, and what came of it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::checkpoint::Checkpoint;
use super::folder::{RESULT, RecipeFile, is_run};
use super::record::{DataIdentity, Position, RunRecord, absolute};
use crate::backend::flops;
use crate::data::{Dataset, SourceText, SplitName};
use crate::error::{Error, Result};
use crate::model::{Config, Description, Layers, Model};
use crate::settings::Recipe;
use crate::stored::{lossy_optional_path, parse_json, read_checked, write_json};

const VERSION: u32 = 1;

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It is still training, or was stopped and can be resumed.
    #[default]
    Unfinished,
    /// It has reached its end.
    Finished,
    /// Its weights became useless.
    Diverged,
}

/// Where a run was trained and what it has reached, as of its last checkpoint. A run of version 0.1.0 lacks most of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunResult {
    /// The version of gcnn that last trained it.
    pub gcnn: Option<String>,
    /// The text or the prepared folder. The built-in corpus has no path.
    #[serde(serialize_with = "lossy_optional_path")]
    pub data: Option<PathBuf>,
    /// How text is cut into tokens.
    pub tokenizer: String,
    /// The number of tokens in the vocabulary.
    pub vocab_size: usize,
    /// The model's number of parameters.
    pub parameters: usize,
    /// The multiply-adds of scoring a token of the training text.
    pub multiply_adds: Option<u64>,
    /// The processor or the cards.
    pub device: Option<String>,
    /// The number format.
    pub precision: Option<String>,
    /// The time of all steps, validations and saves, over every start.
    pub seconds: Option<f64>,
    /// How far it has come.
    pub status: Status,
    /// The steps taken.
    pub steps: u64,
    /// The step after which the run's model was saved.
    pub model_step: Option<u64>,
    /// The validation perplexity of that model.
    pub valid_perplexity: Option<f64>,
    /// The cost of the validation text under that model, which compares across vocabularies.
    pub bits_per_byte: Option<f64>,
    pub(super) training_text: Option<SourceText>,
    /// The validation text, and its number of tokens.
    pub(super) validation_text: Option<(SourceText, u64)>,
}

#[derive(Serialize, Deserialize)]
struct ResultFile {
    version: u32,
    #[serde(flatten)]
    result: RunResult,
}

/// All that is known of a run without opening its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunInfo {
    /// Its folder, as it was named.
    pub folder: PathBuf,
    /// What it has reached.
    pub result: RunResult,
    pub(super) record: RunRecord,
}

impl Status {
    pub(super) fn of(record: &RunRecord) -> Status {
        let is_finished = record.ending().is_some() && record.position.owed_validation.is_none();
        if is_finished { Status::Finished } else { Status::Unfinished }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl RunResult {
    /// The result of a run that has yet to take a step.
    pub(super) fn new(model: &Model, dataset: &Dataset, data: Option<&Path>, ranks: usize) -> Result<RunResult> {
        let device = model.device();
        let workers = match device.threads {
            Some(threads) => format!("{threads} thread{}", if threads == 1 { "" } else { "s" }),
            None => format!("{ranks} GPU{}", if ranks == 1 { "" } else { "s" }),
        };
        Ok(RunResult {
            gcnn: Some(env!("CARGO_PKG_VERSION").to_owned()),
            data: data.map(absolute),
            multiply_adds: Some(flops::multiply_adds_per_token(&model.network(), &dataset.sample()?)),
            device: Some(format!("{} ({}), {workers}", device.device, device.name)),
            precision: Some(device.precision.to_owned()),
            seconds: Some(0.0),
            training_text: dataset.train().source(),
            validation_text: dataset.split(SplitName::Valid).and_then(|split| Some((split.source()?, split.tokens()))),
            ..RunResult::of_model(model.description())?
        })
    }

    fn of_model(model: &Description) -> Result<RunResult> {
        Ok(RunResult {
            tokenizer: model.vocabulary.tokenizer().to_string(),
            vocab_size: model.vocabulary.len(),
            parameters: model.network()?.parameter_count(),
            ..RunResult::default()
        })
    }

    pub(super) fn at(&self, position: &Position, status: Status) -> RunResult {
        RunResult {
            status,
            steps: position.step,
            model_step: position.model_step,
            valid_perplexity: position.best.map(|best| best.loss.exp()),
            bits_per_byte: position.best.and_then(|best| self.in_bits_per_byte(best.loss)),
            ..self.clone()
        }
    }

    pub(super) fn in_bits_per_byte(&self, valid_loss: f64) -> Option<f64> {
        self.validation_text.map(|(text, tokens)| text.bits_per_byte(valid_loss, tokens))
    }

    pub(super) fn open(folder: &Path) -> Result<Option<RunResult>> {
        let path = folder.join(RESULT);
        path.exists()
            .then(|| parse_json(&path, &read_checked(&path, 1)?, VERSION).map(|file: ResultFile| file.result))
            .transpose()
    }

    pub(super) fn save(self, folder: &Path) -> Result<()> {
        write_json(&folder.join(RESULT), &ResultFile { version: VERSION, result: self })
    }
}

impl RunInfo {
    /// Whether `folder` holds a run, finished or not.
    pub fn exists(folder: impl AsRef<Path>) -> bool {
        is_run(folder.as_ref())
    }

    /// Reads the run in `folder`, which may still be training.
    pub fn open(folder: impl AsRef<Path>) -> Result<RunInfo> {
        let folder = folder.as_ref();
        folder.metadata().map_err(Error::io(folder))?;
        let (record, result) = (RecipeFile::record(folder)?, RunResult::open(folder)?);
        if let Some((record, result)) = record.clone().zip(result) {
            return Ok(RunInfo { folder: folder.to_owned(), result, record });
        }
        // An older run has only its checkpoint to say where it stands.
        let saved = Checkpoint::open(folder)?.map(|checkpoint| checkpoint.record().clone());
        let record = saved.or(record).ok_or_else(|| Error::file(folder, "is not a run that gcnn has trained"))?;
        let result = RunResult::of_model(&Description::open(folder)?)?.at(&record.position, Status::of(&record));
        Ok(RunInfo { folder: folder.to_owned(), result, record })
    }

    /// The settings of its shape and its recipe that have an effect, by the names of their fields.
    pub fn settings(&self) -> Result<Map<String, Value>> {
        let RunRecord { shape, recipe, data, .. } = &self.record;
        settings(shape, recipe, self.result.vocab_size, data.valid.is_some())
    }

    /// Whether it was trained on the text that has this identity as tokens, and this `source`.
    pub(super) fn was_trained_on(&self, data: &DataIdentity, source: Option<SourceText>) -> bool {
        self.has_text(data, self.record.data.train == data.train, self.result.training_text.zip(source))
    }

    pub(super) fn was_validated_like(&self, other: &RunInfo) -> bool {
        let sources = self.result.validation_text.zip(other.result.validation_text).map(|(a, b)| (a.0, b.0));
        self.has_text(&other.record.data, self.record.data.valid == other.record.data.valid, sources)
    }

    /// Under one vocabulary the tokens tell exactly.
    fn has_text(&self, data: &DataIdentity, has_tokens: bool, sources: Option<(SourceText, SourceText)>) -> bool {
        has_tokens
            || (self.record.data.vocabulary != data.vocabulary && sources.is_some_and(|(a, b)| a.is_same_text(b)))
    }

    /// The recipe that it was last given.
    pub fn recipe(&self) -> &Recipe {
        &self.record.recipe
    }
}

/// Lists the settings that have an effect. Each value is one that its flag takes.
pub(super) fn settings(
    shape: &Config,
    recipe: &Recipe,
    vocab_size: usize,
    validates: bool,
) -> Result<Map<String, Value>> {
    // Through text, so that a rate of 0.016 is not widened to the f64 that lies nearest to its f32.
    let fields = |text: serde_json::Result<String>| text.and_then(|text| serde_json::from_str::<Map<_, _>>(&text));
    let mut settings = fields(serde_json::to_string(shape)).expect("a shape is an object");
    settings["layers"] = json!(shape.layers.to_string());
    if let Layers::Lstm(_) = shape.layers {
        settings.shift_remove("gate");
    }
    settings.extend(fields(serde_json::to_string(recipe)).expect("a recipe is an object"));
    for (name, _) in recipe.idle_settings(&shape.network(vocab_size)?, validates) {
        settings.shift_remove(name);
    }
    Ok(settings)
}
