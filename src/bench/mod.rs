//! Benchmarks and tuning: what `gcnn bench` and `gcnn tune` measure.
//!
//! A model's [`job`], a [`kernel`] and a [`peer`] are all [`Contender`]s. They take turns in a [`contest`](mod@contest),
//! which gives a record for each. This module follows the kernels, so unlike the rest it may change between versions.

pub mod agreement;
pub mod compare;
pub mod contest;
pub mod job;
pub mod kernel;
pub mod peer;
mod timing;
mod tokens;
pub mod tune;

pub use contest::Contender;
pub use timing::{Budget, Lead, Samples, Timing, Verdict, median};
pub use tokens::{Size, Tokens};

pub use crate::backend::cuda::{Preview, preview};
pub use crate::backend::profile::{KernelTime, Pass, Peak, Variants, Work};
pub use crate::backend::tuning::{Card, Choice, LaunchKey, Task, Tuning};
pub use crate::backend::{peak, probe};
