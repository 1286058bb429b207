//! What a backend tells benchmarks about each kernel that it runs.

use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::tuning::{Choice, LaunchKey};
use crate::error::Result;

/// The part of a step that a launch belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// A layer's output
    Forward,
    /// The gradient of a layer's input
    Dgrad,
    /// The gradient of a layer's parameters
    Wgrad,
    /// The change of the parameters
    #[cfg_attr(feature = "cli", value(skip))]
    Update,
}

impl fmt::Display for Pass {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Pass::Forward => "forward",
            Pass::Dgrad => "dgrad",
            Pass::Wgrad => "wgrad",
            Pass::Update => "update",
        })
    }
}

/// Work as the mathematics needs it, on true widths and tokens, and as the kernel does it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// The operations of its matrix products.
    pub flops: u64,
    /// The same with padding, gap rows and recomputation.
    pub issued_flops: u64,
    /// The bytes of each operand and result, counted once.
    pub bytes: u64,
    /// The same with padding, and once for every tile that loads them. Caches serve the repeats.
    pub issued_bytes: u64,
}

/// One launch of a kernel, with its work and, once it has been timed, its time.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KernelTime {
    /// The kernel's name, with its variant.
    pub kernel: String,
    /// The name of the weights that it works on, or empty.
    pub layer: String,
    /// The part of the step that it belongs to.
    pub pass: Pass,
    /// What it computes and moves.
    #[serde(flatten)]
    pub work: Work,
    /// Its time, or 0 if it has not been timed.
    pub seconds: f64,
    /// Whether it may start before the launch in front of it has ended.
    pub dependent: bool,
    /// Launches on different branches may run side by side. The main one is 0.
    pub branch: usize,
    /// `None` for a kernel that has only one form.
    #[serde(flatten)]
    pub variants: Option<Variants>,
}

/// The ways in which a launch can be run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Variants {
    /// What a tuning table knows the launch by.
    #[serde(skip)]
    pub key: LaunchKey,
    /// The way in which it is run.
    #[serde(flatten)]
    pub chosen: Choice,
    /// The ways that are worth timing. They are listed only for tuning.
    #[serde(skip)]
    pub candidates: Vec<Choice>,
}

/// What a device can do at best.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peak {
    /// The rate of multiplications and additions that wait for no memory.
    pub flops_per_second: f64,
    /// The rate of moving memory that no cache holds.
    pub bytes_per_second: f64,
}

impl Peak {
    /// The time that some work takes if only its arithmetic or only its memory holds it up.
    pub fn least_seconds(self, flops: u64, bytes: u64) -> f64 {
        f64::max(flops as f64 / self.flops_per_second, bytes as f64 / self.bytes_per_second)
    }
}

/// The highest rate that `measure` gives within `seconds`. It runs at least once.
pub(super) fn best_rate(seconds: f64, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    let start = Instant::now();
    let mut best = measure()?;
    while start.elapsed().as_secs_f64() < seconds {
        best = best.max(measure()?);
    }
    Ok(best)
}

/// Several times of one launch.
#[derive(Clone, Debug)]
pub(crate) struct KernelSamples {
    pub launch: KernelTime,
    pub seconds: Vec<f64>,
}

/// Says of a launch, and of its index in its plan, whether it is wanted.
pub(crate) type Selection<'a> = &'a dyn Fn(usize, &KernelTime) -> bool;

impl KernelTime {
    /// A launch that has not been timed, and that overlaps no other.
    pub(crate) fn new(kernel: String, layer: &str, pass: Pass, work: Work) -> KernelTime {
        let layer = layer.to_owned();
        KernelTime { kernel, layer, pass, work, seconds: 0.0, dependent: false, branch: 0, variants: None }
    }
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Work) {
        self.flops += other.flops;
        self.issued_flops += other.issued_flops;
        self.bytes += other.bytes;
        self.issued_bytes += other.issued_bytes;
    }
}

/// Whether a plan with these launches runs any bottleneck block as one kernel.
pub(crate) fn fuses_blocks(launches: &[KernelTime]) -> bool {
    launches.iter().any(|launch| launch.kernel.starts_with("bottleneck"))
}
