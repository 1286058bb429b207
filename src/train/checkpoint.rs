//! All that a run needs to go on, in one file of tensors. `docs/formats.md` describes it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Recipe;
use super::schedule::Plateaus;
use crate::backend::tuning::Tuning;
use crate::backend::{Carried, Engine, Store};
use crate::data::{Cursor, Dataset, SplitName, parse_json};
use crate::error::{Error, Result};
use crate::model::{Config, Notes, TensorFile};
use crate::tensor::Array;

const VERSION: u32 = 1;
const STATE_NOTE: &str = "gcnn_checkpoint";
/// The tuning table that the run follows, with its hash. It has a version of its own.
const TUNING_NOTE: &str = "gcnn_tuning";
/// What tensors' names start with.
const STORES: [(&str, Store); 2] = [("weights.", Store::Values), ("momentum.", Store::Momentum)];
const LANE: &str = "lane.";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    state: State,
    /// How many recurrent lanes have a state.
    lanes: usize,
    /// `cpu` or `cuda`: the kind of device that can read those.
    device: String,
}

/// What a run is, and where it stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct State {
    pub shape: Config,
    pub recipe: Recipe,
    pub data: DataIdentity,
    pub position: Position,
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
    /// Steps taken, skipped ones included.
    pub step: u64,
    /// Their targets.
    pub tokens: u64,
    /// The next batch.
    pub cursor: Cursor,
    pub skipped: u64,
    pub skipped_in_a_row: u64,
    pub plateaus: Plateaus,
    /// The validation of the run's model.
    pub best: Option<Best>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Best {
    pub step: u64,
    pub loss: f64,
}

/// A checkpoint on disk, checked whole.
pub(super) struct Checkpoint {
    stored: Stored,
    path: PathBuf,
    file: TensorFile,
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

    /// The first part in which the two differ.
    pub fn difference(&self, other: &DataIdentity) -> Option<&'static str> {
        let parts = [
            ("vocabulary", self.vocabulary == other.vocabulary),
            ("training text", self.train == other.train),
            ("validation text", self.valid == other.valid),
        ];
        parts.into_iter().find_map(|(part, same)| (!same).then_some(part))
    }
}

impl Checkpoint {
    /// Replaces the checkpoint at `path`. `lanes` are exported states.
    pub fn save(path: &Path, state: &State, engine: &mut Engine, lanes: Vec<Vec<u8>>) -> Result<()> {
        let mut tensors = Vec::new();
        for (prefix, _) in STORES {
            let parameters = engine.network().parameters().into_iter();
            tensors.extend(parameters.map(|(name, shape)| (format!("{prefix}{name}"), shape)));
        }
        tensors.extend(lanes.iter().enumerate().map(|(index, lane)| (format!("{LANE}{index}"), vec![lane.len()])));
        let stored = Stored { version: VERSION, state: state.clone(), lanes: lanes.len(), device: device_kind(engine) };
        let mut notes = Notes::from([(STATE_NOTE.to_owned(), json!(stored).to_string())]);
        notes.extend(engine.tuning().map(|table| (TUNING_NOTE.to_owned(), table.to_json().to_string())));
        let mut lanes = lanes.into_iter();
        TensorFile::write(path, &tensors, &notes, |tensor| {
            match STORES.iter().find_map(|&(prefix, store)| Some((store, tensor.strip_prefix(prefix)?))) {
                Some((store, name)) => engine.read(store, name),
                None => {
                    let lane = lanes.next().expect("the other tensors are lanes");
                    Array::new(&[lane.len()], lane.into_iter().map(f32::from).collect())
                }
            }
        })
    }

    pub fn open(path: &Path) -> Result<Checkpoint> {
        let file = TensorFile::open(path)?;
        let json = file.notes.get(STATE_NOTE).ok_or_else(|| Error::file(path, "is not a checkpoint of gcnn"))?;
        Ok(Checkpoint { stored: parse_json(path, json.as_bytes(), VERSION)?, path: path.to_owned(), file })
    }

    pub fn state(&self) -> &State {
        &self.stored.state
    }

    /// On the card that it was tuned for, a run keeps its table: another would change its bits. On any other device
    /// they change anyway.
    pub fn keep_tuning(&self, engine: &mut Engine) -> Result<()> {
        let Some(json) = self.file.notes.get(TUNING_NOTE) else { return Ok(()) };
        let saved = Tuning::parse(json.as_bytes())
            .map_err(|problem| Error::file(&self.path, format!("holds what {problem}")))?;
        if !engine.card().is_some_and(|card| card.is_like(&saved.card)) {
            return Ok(());
        }
        match engine.tuning().map(|given| given.hash()) {
            Some(given) if given != saved.hash() => Err(Error::file(
                &self.path,
                format!("cannot resume with the tuning table {given}: the run has its own, {}", saved.hash()),
            )),
            Some(_) => Ok(()),
            // A build that lacks one of the table's variants has other kernels, and goes on by its formula.
            None => engine.follow(saved).or(Ok(())),
        }
    }

    /// Puts weights and momentum on the device. Returns the lanes' states, unless another kind of device made them.
    pub fn restore(&self, engine: &mut Engine) -> Result<Vec<Option<Carried>>> {
        for (prefix, store) in STORES {
            for (name, shape) in engine.network().parameters() {
                let values = self.file.values(&format!("{prefix}{name}"))?;
                engine.write(store, &name, &shape, &values).map_err(|problem| Error::file(&self.path, problem))?;
            }
        }
        let readable = if self.stored.device == device_kind(engine) { self.stored.lanes } else { 0 };
        let import = |index| {
            let bytes: Vec<u8> = self.file.values(&format!("{LANE}{index}"))?.iter().map(|&byte| byte as u8).collect();
            engine.import_state(&bytes).map(Some).map_err(|problem| Error::file(&self.path, problem))
        };
        (0..readable).map(import).collect()
    }
}

fn device_kind(engine: &Engine) -> String {
    let device = engine.info().device.as_str();
    device.split_once(':').map_or(device, |(kind, _)| kind).to_owned()
}
