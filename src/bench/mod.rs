//! Benchmarks. Models are timed from token ids on the host to results on the host, on fresh random tokens each time.
//! A kernel is timed alone, by its backend.

pub(crate) mod agreement;
pub(crate) mod compare;
pub(crate) mod kernel;
pub(crate) mod latency;
pub(crate) mod peer;
pub(crate) mod throughput;
mod timing;
mod tokens;
pub(crate) mod tune;

pub(crate) use timing::{Budget, Timing};
pub(crate) use tokens::{Size, Tokens};
