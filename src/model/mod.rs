//! Language models: their shapes, their functions on the tape, their files, and their exchange with other programs.

mod config;
mod export;
mod folder;
mod gcnn;
mod import;
mod layer;
mod layers;
mod lstm;
mod notation;
mod output;
mod tensor_file;
mod torch;
mod transformers;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use config::Config;
pub use export::export_fairseq;
pub use folder::Description;
pub(crate) use folder::WEIGHTS;
pub use import::import_fairseq;
pub use layer::Layer;
pub use layers::Layers;
pub(crate) use tensor_file::{Notes, TensorFile};
pub use transformers::export_transformers;

use crate::backend::{DeviceInfo, Engine, Options, Store};
use crate::data::{Mode, Vocabulary};
use crate::error::Result;
use crate::tape::Network;
use crate::threads::Limit;

/// A language model on a device: a shape, a vocabulary and weights. Threads can share one, and take turns on the
/// device.
///
/// ```
/// use gcnn::{Config, Model, Options, data::Vocabulary};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None)?;
/// let model = Model::new(Config::preset("tiny")?, vocabulary, &Options::default())?;
/// model.save(&folder)?;
///
/// let loaded = Model::load(&folder, &Options::default())?;
/// let logprob = |model: &Model| model.score(["the cat"], &Default::default()).map(|scores| scores[0].logprob());
/// assert_eq!(logprob(&loaded)?, logprob(&model)?);
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Debug)]
pub struct Model {
    description: Description,
    engine: Mutex<Engine>,
    /// Where the weights came from, and the engine's version for which that holds.
    provenance: (Provenance, u64),
    checksum: Option<String>,
}

/// Where a model's weights came from, which decides how a run starts from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// Nobody has chosen them.
    New,
    Loaded,
    /// The caller has set or trained them through the engine.
    Set,
}

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Model>();
};

impl Model {
    /// A model to be trained, in sentence mode, with random weights.
    pub fn new(config: Config, vocabulary: impl Into<Arc<Vocabulary>>, options: &Options) -> Result<Model> {
        let description = Description { config, vocabulary: vocabulary.into(), mode: Mode::Sentence };
        let engine = Engine::new(description.network()?, options)?;
        Ok(Model::around(engine, description, Provenance::New))
    }

    /// Opens a folder written by [`Model::save`], by training or by importing. The model then depends on no file.
    pub fn load(folder: impl AsRef<Path>, options: &Options) -> Result<Model> {
        Model::load_described(Description::open(&folder)?, folder, options)
    }

    /// As [`Model::load`], for a caller that has opened the folder's description to check its input first.
    pub fn load_described(description: Description, folder: impl AsRef<Path>, options: &Options) -> Result<Model> {
        let _limit = Limit::new(options.threads)?;
        let weights = Arc::new(description.read_weights(folder.as_ref())?);
        let mut engine = Engine::blank(description.network()?, options)?;
        let is_frozen = weights.is_aligned() && engine.freeze(&(weights.clone() as _));
        if !is_frozen {
            for (name, shape) in engine.network().parameters() {
                engine.write(Store::Values, &name, &shape, &weights.values(&name)?)?;
            }
        }
        Ok(Model { checksum: Some(weights.identity()), ..Model::around(engine, description, Provenance::Loaded) })
    }

    /// A model of zeros for a run, which draws its weights or restores them.
    pub(crate) fn blank(description: Description, options: &Options) -> Result<Model> {
        let engine = Engine::blank(description.network()?, options)?;
        Ok(Model::around(engine, description, Provenance::New))
    }

    fn around(engine: Engine, description: Description, provenance: Provenance) -> Model {
        Model { description, provenance: (provenance, engine.version()), engine: Mutex::new(engine), checksum: None }
    }

    /// Writes the model to `folder`, which is made if need be. An earlier save of the same shape and vocabulary is
    /// replaced atomically, and any other model is refused.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut engine = self.lock();
        let _limit = engine.limit_threads()?;
        self.description.save(folder.as_ref(), |name| engine.parameter(name))
    }

    /// The checksum of the weights that were loaded, by which another process can tell that it has loaded the same.
    pub fn loaded_checksum(&self) -> Option<&str> {
        self.checksum.as_deref()
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.description.config
    }

    /// All of the model but its weights.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// What the model computes.
    pub fn network(&self) -> Arc<Network> {
        self.lock().shared_network()
    }

    /// What the model runs on and, if that is the CPU for want of a GPU, why.
    pub fn device(&self) -> DeviceInfo {
        self.lock().device().clone()
    }

    /// The words that the model knows.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.description.vocabulary
    }

    /// The mode that the model was trained in.
    pub fn mode(&self) -> Mode {
        self.description.mode
    }

    /// Records the mode that the model is trained in, which is saved with it.
    pub fn set_mode(&mut self, mode: Mode) {
        self.description.mode = mode.or(self.description.mode);
    }

    /// The engine, to read, set or train the parameters. States stay valid until the parameters change.
    pub fn engine(&mut self) -> &mut Engine {
        self.engine.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// The engine, for work that leaves the parameters alone.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn provenance(&self) -> Provenance {
        let (provenance, version) = self.provenance;
        if self.lock().version() == version { provenance } else { Provenance::Set }
    }
}
