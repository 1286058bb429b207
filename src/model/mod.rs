//! Language models: their shapes, their functions on the tape, their files, and importing from fairseq.

mod config;
mod folder;
mod gcnn;
mod import;
mod layer;
mod layers;
mod lstm;
mod notation;
mod output;
mod presets;
mod tensor_file;
mod torch;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use config::Config;
pub(crate) use folder::Description;
pub(crate) use import::import;
pub use import::import_fairseq;
pub use layer::Layer;
pub use layers::Layers;
pub(crate) use presets::{PRESETS, Preset};
pub(crate) use tensor_file::{Notes, TensorFile};

use crate::backend::{Engine, Options, Store};
use crate::data::{Mode, Vocabulary};
use crate::error::Result;

/// A language model on a device: a shape, a vocabulary and weights. Threads can share one, and take turns on the
/// device.
///
/// ```
/// use gcnn::{Config, Model, Options, data::Vocabulary};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None)?;
/// let mut model = Model::new(Config::preset("tiny")?, vocabulary, &Options::default())?;
/// model.engine().initialize(1, 0.0)?;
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
    /// Stands for these weights on this device, so that a state of others is recognised.
    identity: u64,
}

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Model>();
};

impl Model {
    /// A model to be trained, in sentence mode. Its parameters are zero until [`Engine::initialize`] draws them.
    pub fn new(config: Config, vocabulary: impl Into<Arc<Vocabulary>>, options: &Options) -> Result<Model> {
        Model::blank(Description { config, vocabulary: vocabulary.into(), mode: Mode::Sentence }, options)
    }

    /// Opens a folder written by [`Model::save`], by training or by importing.
    pub fn load(folder: impl AsRef<Path>, options: &Options) -> Result<Model> {
        Model::load_described(Description::open(folder.as_ref())?, folder.as_ref(), options)
    }

    /// As [`Model::load`], for a caller that has already opened the folder's description.
    pub(crate) fn load_described(description: Description, folder: &Path, options: &Options) -> Result<Model> {
        let weights = description.open_weights(folder)?;
        let mut model = Model::blank(description, options)?;
        let engine = model.engine();
        for (name, shape) in engine.network().parameters() {
            engine.write(Store::Values, &name, &shape, &weights.values(&name)?)?;
        }
        Ok(model)
    }

    fn blank(description: Description, options: &Options) -> Result<Model> {
        let engine = Mutex::new(Engine::new(description.network()?, options)?);
        Ok(Model { description, engine, identity: new_identity() })
    }

    /// Writes the model to `folder`, which is made if need be. An earlier save of the same shape and vocabulary is
    /// replaced atomically, and any other model is refused.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut engine = self.lock();
        self.description.save(folder.as_ref(), |name| engine.parameter(name))
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.description.config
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

    /// The engine, to read, set or train the parameters. Since they may change, earlier states are no longer accepted.
    pub fn engine(&mut self) -> &mut Engine {
        self.identity = new_identity();
        self.engine.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// The engine, for work that leaves the parameters alone.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn identity(&self) -> u64 {
        self.identity
    }
}

fn new_identity() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
