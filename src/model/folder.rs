//! A model on disk. `docs/formats.md` describes the folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tensor_file::compare_shapes;
use super::{Config, Layers, Notes, TensorFile};
use crate::atomic::Staged;
use crate::data::{Mode, Vocabulary};
use crate::error::{Error, Occupant, Result, ensure};
use crate::stored::{parse_json, read_json};
use crate::tape::Network;
use crate::tensor::Array;

/// This file is written last, so a folder that has it is complete.
pub(super) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
const VERSION: u32 = 1;
/// The `model_type` in a `config.json` for transformers, and the key there that holds our own.
pub(super) const MODEL_TYPE: &str = "gcnn";

/// The weights' notes of what they belong to.
const SHAPE_NOTE: &str = "gcnn_shape";
const VOCABULARY_NOTE: &str = "gcnn_vocabulary";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    version: u32,
    mode: Mode,
    shape: Config,
}

/// Returns the `config.json` at `path` if it is one for transformers.
fn transformers_config(path: &Path) -> Option<Value> {
    let file: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    file.get("model_type").is_some().then_some(file)
}

/// All of a model but its weights. It needs no device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The model's shape.
    pub config: Config,
    /// The words that the model knows.
    pub vocabulary: Arc<Vocabulary>,
    /// The mode that the model was trained in.
    pub mode: Mode,
}

impl Description {
    /// Whether `folder` holds a model, sound or not.
    pub fn exists(folder: impl AsRef<Path>) -> bool {
        folder.as_ref().join(CONFIG).exists()
    }

    /// Whether `folder` has each of a model's files.
    pub(crate) fn is_complete(folder: &Path) -> bool {
        [CONFIG, WEIGHTS, Vocabulary::FILE_NAME].iter().all(|name| folder.join(name).exists())
    }

    /// Refuses a `folder` in which a save would replace something.
    pub(crate) fn check_vacant(folder: &Path) -> Result<()> {
        match [CONFIG, WEIGHTS].into_iter().find(|name| folder.join(name).exists()) {
            Some(name) => Err(Error::file(folder, format!("already holds a model or a run: it has a {name}"))),
            None => Ok(()),
        }
    }

    /// Reads the shape and the vocabulary of the model in `folder`, which may be an export for transformers.
    pub fn open(folder: impl AsRef<Path>) -> Result<Description> {
        let folder = folder.as_ref();
        if !folder.metadata().map_err(Error::io(folder))?.is_dir() {
            return Err(Error::file(
                folder,
                "is not a model, which is a folder; gcnn import makes one of a checkpoint",
            ));
        }
        if !Description::exists(folder) {
            return Err(Error::file(folder, format!("is not a model: it has no {CONFIG}")));
        }
        let path = folder.join(CONFIG);
        let ConfigFile { mode, shape: config, .. } = match transformers_config(&path) {
            None => read_json(&path, VERSION)?,
            Some(file) if file["model_type"] != MODEL_TYPE => {
                return Err(Error::file(folder, format!("is a {} model, which gcnn cannot run", file["model_type"])));
            }
            Some(_) if !folder.join(Vocabulary::FILE_NAME).exists() => {
                return Err(Error::file(
                    folder,
                    "has no vocabulary; save the tokenizer there too, with save_pretrained",
                ));
            }
            Some(file) => parse_json(&path, file[MODEL_TYPE].to_string().as_bytes(), VERSION)?,
        };
        let description = Description { config, vocabulary: Arc::new(Vocabulary::load(folder)?), mode };
        description.network().map_err(|problem| Error::file(&path, problem))?;
        Ok(description)
    }

    /// What the model computes.
    pub fn network(&self) -> Result<Network> {
        self.config.network(self.vocabulary.len())
    }

    /// Checks that the weights in `folder` are whole and this model's.
    pub fn check_weights(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.open_weights(folder.as_ref()).map(drop)
    }

    /// Maps the weights in `folder`, and checks that they are whole and this model's.
    pub(crate) fn open_weights(&self, folder: &Path) -> Result<TensorFile> {
        self.own_weights(folder, TensorFile::open)
    }

    /// The same for a copy of them in memory.
    pub(super) fn read_weights(&self, folder: &Path) -> Result<TensorFile> {
        self.own_weights(folder, TensorFile::read)
    }

    fn own_weights(&self, folder: &Path, open: fn(&Path) -> Result<TensorFile>) -> Result<TensorFile> {
        let path = folder.join(WEIGHTS);
        let file = open(&path)?;
        let is_other_shape = |note: &String| serde_json::from_str::<Config>(note).ok().as_ref() != Some(&self.config);
        if file.notes.get(SHAPE_NOTE).is_some_and(is_other_shape) {
            return Err(Error::file(&path, format!("was saved with another shape than the one in {CONFIG}")));
        }
        if file.notes.get(VOCABULARY_NOTE).is_some_and(|note| *note != self.vocabulary_note()) {
            return Err(Error::file(&path, format!("was saved with other words than {}", Vocabulary::FILE_NAME)));
        }
        file.check_shapes(&self.network()?.parameters())?;
        Ok(file)
    }

    /// The shape as `config.json` has it, but with an object for each layer, for programs that do not read the notation.
    pub fn spelled_shape(&self) -> Value {
        let mut shape = json!(self.config);
        if let Layers::Gcnn(layers) = &self.config.layers {
            shape["layers"]["gcnn"] = json!(layers);
        }
        shape
    }

    /// Reads the weights in `folder`, by name.
    pub fn read_parameters(&self, folder: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
        let file = self.open_weights(folder.as_ref())?;
        let read = |(name, shape): (String, Vec<usize>)| {
            let array = Array::new(&shape, file.values(&name)?.into_owned())?;
            Ok((name, array))
        };
        self.network()?.parameters().into_iter().map(read).collect()
    }

    /// Does what [`Model::save`](super::Model::save) does, with `parameters` that another program has trained. They
    /// must be finite, and have the names and shapes of [`Network::parameters`].
    pub fn save_with(&self, folder: impl AsRef<Path>, mut parameters: BTreeMap<String, Array>) -> Result<()> {
        let shapes = parameters.iter().map(|(name, array)| (name.clone(), array.shape.clone())).collect();
        compare_shapes(shapes, &self.network()?.parameters())
            .map_err(|problem| Error::Invalid(format!("the set of parameters {problem}")))?;
        for (name, array) in &parameters {
            ensure!(array.values.iter().all(|value| value.is_finite()), "{name} holds values that are not finite");
        }
        self.save(folder.as_ref(), |name| Ok(parameters.remove(name).expect("the names were compared")))
    }

    /// Writes the model whose parameters `read` gives. Over an earlier save only the weights and the mode can change,
    /// and each is in one file, so the folder opens at every moment.
    pub(crate) fn save(&self, folder: &Path, read: impl FnMut(&str) -> Result<Array>) -> Result<()> {
        // A prepared folder has a vocabulary too, which its shards need.
        let has_vocabulary = folder.join(Vocabulary::FILE_NAME).exists();
        if has_vocabulary && Vocabulary::load(folder)?.hash() != self.vocabulary.hash() {
            return Err(Error::file(folder, "already holds another vocabulary"));
        }
        let path = folder.join(CONFIG);
        if transformers_config(&path).is_some() {
            return Err(Error::file(folder, "already holds a model for transformers"));
        }
        if path.exists() && read_json::<ConfigFile>(&path, VERSION)?.shape != self.config {
            return Err(Error::file(folder, "already holds a model of another shape"));
        }
        // Weights without a shape beside them are either of a first save that was killed, or another program's.
        let weights = folder.join(WEIGHTS);
        let is_ours = || TensorFile::open(&weights).is_ok_and(|file| file.notes.contains_key(SHAPE_NOTE));
        if weights.exists() && !path.exists() && !is_ours() {
            return Err(Error::Occupied { folder: folder.to_owned(), occupant: Occupant::File(WEIGHTS) });
        }
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        // The small files are on the disk before the weights get their name, so a full disk leaves no half of a model.
        let staged = self.stage_small_files(folder)?;
        TensorFile::write(&weights, &self.network()?.parameters(), &self.notes(), read)?;
        staged.into_iter().try_for_each(Staged::commit)
    }

    /// Checks the weights in `folder`, and writes the model's other files if any is missing.
    pub(crate) fn complete(&self, folder: &Path) -> Result<()> {
        self.check_weights(folder)?;
        if Description::is_complete(folder) {
            return Description::open(folder).map(drop);
        }
        self.stage_small_files(folder)?.into_iter().try_for_each(Staged::commit)
    }

    fn stage_small_files(&self, folder: &Path) -> Result<Vec<Staged>> {
        let mut staged = Vec::new();
        let vocabulary = folder.join(Vocabulary::FILE_NAME);
        if !vocabulary.exists() {
            staged.push(Staged::holding(&vocabulary, |out| self.vocabulary.write(out))?);
        }
        staged.push(Staged::holding(&folder.join(CONFIG), |out| writeln!(out, "{:#}", self.config_file()))?);
        Ok(staged)
    }

    pub(super) fn config_file(&self) -> Value {
        json!(ConfigFile { version: VERSION, mode: self.mode, shape: self.config.clone() })
    }

    pub(super) fn notes(&self) -> Notes {
        Notes::from([
            (SHAPE_NOTE.to_owned(), json!(self.config).to_string()),
            (VOCABULARY_NOTE.to_owned(), self.vocabulary_note()),
        ])
    }

    fn vocabulary_note(&self) -> String {
        format!("{:016x}", self.vocabulary.hash())
    }
}
