//! All that a run needs to go on, in one file of tensors. `docs/formats.md` describes it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::record::{RunRecord, VERSION, parse_migrated};
use crate::backend::tuning::Tuning;
use crate::backend::{Carried, Engine, Store};
use crate::error::{Error, Result};
use crate::model::{Notes, TensorFile};
use crate::tensor::Array;

pub(super) const CHECKPOINT: &str = "checkpoint.safetensors";
const RECORD_NOTE: &str = "gcnn_checkpoint";
/// The tuning table that the run follows, with its hash. It has a version of its own.
const TUNING_NOTE: &str = "gcnn_tuning";
/// What tensors' names start with.
const STORES: [(&str, Store); 3] =
    [("weights.", Store::Values), ("momentum.", Store::Momentum), ("squares.", Store::Squares)];
const LANE: &str = "lane.";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    #[serde(rename = "state")]
    record: RunRecord,
    /// How many recurrent lanes have a state.
    lanes: usize,
    /// `cpu` or `cuda`: the kind of device that can read those.
    device: String,
}

/// A checkpoint on disk, checked whole.
pub(super) struct Checkpoint {
    stored: Stored,
    path: PathBuf,
    file: TensorFile,
}

impl Checkpoint {
    /// Replaces the checkpoint at `path`. `lanes` are exported states.
    pub fn save(path: &Path, record: &RunRecord, engine: &mut Engine, lanes: Vec<Vec<u8>>) -> Result<()> {
        let mut tensors = Vec::new();
        for (prefix, store) in STORES {
            let parameters = engine.kept_by(record.recipe.optimizer, store).into_iter();
            tensors.extend(parameters.map(|(name, shape)| (format!("{prefix}{name}"), shape)));
        }
        tensors.extend(lanes.iter().enumerate().map(|(index, lane)| (format!("{LANE}{index}"), vec![lane.len()])));
        let stored =
            Stored { version: VERSION, record: record.clone(), lanes: lanes.len(), device: device_kind(engine) };
        let mut notes = Notes::from([(RECORD_NOTE.to_owned(), json!(stored).to_string())]);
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

    /// Opens the checkpoint in `folder`, if there is one.
    pub fn open(folder: &Path) -> Result<Option<Checkpoint>> {
        let path = &folder.join(CHECKPOINT);
        if !path.exists() {
            return Ok(None);
        }
        let file = TensorFile::open(path)?;
        let json = file.notes.get(RECORD_NOTE).ok_or_else(|| Error::file(path, "is not a checkpoint of gcnn"))?;
        Ok(Some(Checkpoint { stored: parse_migrated(path, json.as_bytes(), "/state")?, path: path.to_owned(), file }))
    }

    pub fn record(&self) -> &RunRecord {
        &self.stored.record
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

    /// Puts the weights and the optimiser's state on the device. Returns the lanes' states, unless another kind of device made them.
    pub fn restore(&self, engine: &mut Engine) -> Result<Vec<Option<Carried>>> {
        let RunRecord { recipe, position, .. } = self.record();
        engine.start_optimizer(recipe.optimizer, position.step.saturating_sub(position.skipped))?;
        for (prefix, store) in STORES {
            for (name, shape) in engine.kept_by(recipe.optimizer, store) {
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
    let device = engine.device().device.as_str();
    device.split_once(':').map_or(device, |(kind, _)| kind).to_owned()
}
