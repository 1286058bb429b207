//! Gated convolutional language models on hand-written CUDA and CPU kernels.
//!
//! - [`Model`] loads a trained model, and scores, generates and keeps [`State`]s for decoders.
//! - [`data`] prepares text, and [`train`] trains a model on it.
//! - [`Tape`] records a model of your own, which an [`Engine`] scores and trains.
//!
//! [`Options`] says where they compute: on the first GPU if there is one, and otherwise on the CPU.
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
mod bench;
#[doc(hidden)]
pub mod cli;
pub mod data;
mod doctor;
mod error;
mod infer;
mod model;
#[doc(hidden)]
pub mod plot;
mod random;
mod ranks;
mod stored;
mod tape;
mod tensor;
mod text;
pub mod train;

pub use backend::{Device, Engine, Kernels, Options, Precision, Step, StepReport};
#[doc(hidden)]
pub use bench::kernel::paper as paper_kernels;
pub use error::{Error, Result};
pub use infer::{Evaluation, Generated, Line, Oov, Sampling, Score, Scoring, State};
pub use model::{Config, Layer, Layers, Model, import_fairseq};
pub use tape::{Gate, Network, Tape};
pub use tensor::{Array, Tensor};
