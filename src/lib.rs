//! Gated convolutional language models on hand-written CUDA and CPU kernels.
//!
//! - [`train::Job`] takes a text to a saved model, as `gcnn train` does.
//! - [`Model`] loads a trained model, and scores, evaluates, generates and keeps [`State`]s for decoders.
//! - [`WordScorer`] serves a speech decoder, and [`rescore`] picks from its n-best lists.
//! - [`data`] prepares text.
//! - [`import_fairseq`], [`export_fairseq`] and [`export_transformers`] read and write other programs' models.
//! - [`Tape`] records a model of your own, which an [`Engine`] scores and trains.
//! - [`operation`] runs single layers on the memory of another framework.
//! - [`bench`](mod@bench) and [`doctor`] measure and check a device.
//!
//! [`Options`] says where they compute: on the first GPU if there is one, and otherwise on the CPU. The library never
//! prints. The `gcnn` command is a client of it, behind the default feature `cli`.
//!
//! ```
#![doc = include_str!("infer/example_model.rs.in")]
//! let scores = model.score(["the cat sat", "a dog"], &gcnn::Scoring::default())?;
//! for score in &scores {
//!     println!("{:.2} over {} tokens", score.logprob(), score.ids.len());
//! }
//! println!("{}", model.generate("the", &gcnn::Sampling::default())?.text);
//! # Ok::<(), gcnn::Error>(())
//! ```

mod atomic;
mod backend;
pub mod bench;
pub mod data;
pub mod doctor;
mod error;
mod infer;
mod model;
mod pickle;
pub mod plot;
mod random;
mod ranks;
mod settings;
mod stored;
mod tape;
mod tensor;
mod text;
mod threads;
pub mod train;

pub use backend::operation;
pub use backend::tuning::{Build, TuningInfo};
pub use backend::{Device, DeviceInfo, Engine, Kernels, Optimizer, Options, Precision, Step, StepReport};
pub use error::{Conflict, Error, Occupant, Remedy, Result};
pub use infer::{
    Evaluation, Generated, Generation, Generator, Label, Line, Next, Oov, Prefix, Sampling, Score, ScoredText, Scoring,
    State, TextScores, TextToEvaluate, TextToScore, WordScore, WordScorer, rescore,
};
pub use model::{Config, Description, Layer, Layers, Model, export_fairseq, export_transformers, import_fairseq};
pub use settings::{Preset, ShapeChanges};
pub use tape::{Gate, Network, Tape};
pub use tensor::{Array, Tensor};
