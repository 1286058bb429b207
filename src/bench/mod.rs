//! Benchmarks and tuning: what `gcnn bench` and `gcnn tune` measure.
//!
//! Models are timed from token ids on the host to results on the host, on fresh random tokens each time. A kernel is
//! timed alone, by its backend. This module follows the kernels, so unlike the rest it may change between versions.

pub mod agreement;
pub mod compare;
pub mod kernel;
pub mod latency;
pub mod peer;
pub mod throughput;
mod timing;
mod tokens;
pub mod tune;

pub use timing::{Budget, Timing};
pub use tokens::{Size, Tokens};

pub use crate::backend::cuda::{Preview, preview};
pub use crate::backend::profile::{KernelTime, Pass, Variants, Work, fuses_blocks};
pub use crate::backend::tuning::{Card, Choice, LaunchKey, Task, Tuning};
pub use crate::backend::{Peak, cpu_peak, probe};
