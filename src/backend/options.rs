//! Where and how an engine computes.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The processor to compute on. It parses from `auto`, `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if it can be used, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this index.
    Cuda(usize),
}

/// The number format of matrix operands. Sums and master weights are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Precision {
    /// The fastest that is at least as exact as bf16: bf16 on a GPU or with AMX, int16 on other x86-64, or else f32
    #[default]
    Auto,
    /// 32 bits; CPU only
    F32,
    /// 16 bits, with the range of f32
    Bf16,
    /// 16-bit integers with scales, which are more exact than bf16; CPU only
    Int16,
    /// 8-bit integers with scales, for scoring; CPU only
    Int8,
}

impl Precision {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Precision::Auto => "auto",
            Precision::F32 => "f32",
            Precision::Bf16 => "bf16",
            Precision::Int16 => "int16",
            Precision::Int8 => "int8",
        }
    }

    /// The format that a [`DeviceInfo`](super::DeviceInfo) names.
    pub(crate) fn named(name: &str) -> Precision {
        let formats = [Precision::F32, Precision::Bf16, Precision::Int16, Precision::Int8];
        formats.into_iter().find(|format| format.name() == name).expect("a device names one of the formats")
    }

    /// Refuses a format that is too coarse for gradients.
    pub(crate) fn check_learns(self) -> Result<(), Error> {
        match self {
            Precision::Auto | Precision::F32 | Precision::Bf16 | Precision::Int16 => Ok(()),
            Precision::Int8 => {
                Err(Error::Invalid("int8 is only for scoring: train in auto, f32, bf16 or int16".into()))
            }
        }
    }
}

/// Which kernels a device may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Kernels {
    /// The fastest that the device has
    #[default]
    Auto,
    /// Those that every supported device of its kind has
    Portable,
}

/// Where and how to compute. Start from `Options::default()` and set fields.
///
/// ```
/// let mut options = gcnn::Options::default();
/// options.device = "cuda:1".parse()?;
/// assert_eq!(options.device, gcnn::Device::Cuda(1));
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(next_help_heading = "Device", about = None, long_about = None))]
#[non_exhaustive]
pub struct Options {
    /// The processor: auto, cpu, cuda or cuda:N.
    #[cfg_attr(feature = "cli", arg(long, default_value_t))]
    pub device: Device,
    /// The number format of matrix products.
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t))]
    pub precision: Precision,
    /// The most threads that work at once; by default `OMP_NUM_THREADS`, or else one for each core.
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_parser = crate::threads::parser()))]
    pub threads: Option<usize>,
    /// The family of kernels.
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t))]
    pub kernels: Kernels,
    /// A table that `gcnn tune` wrote, which then picks a GPU's kernels. It must be for the card that is used.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub tuning: Option<PathBuf>,
    /// Uses this kernel variant wherever it applies. [`Engine::variants`](crate::Engine::variants) has the names, which
    /// may change between versions.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub variant: Option<String>,
    /// Overrides the choice to run each bottleneck block as one kernel, where the device has such a kernel.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub fuse_blocks: Option<bool>,
    /// Overrides the choice to run a GPU's independent kernels side by side.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub branches: Option<bool>,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device, Error> {
        let device = match text {
            "auto" => Some(Device::Auto),
            "cpu" => Some(Device::Cpu),
            "cuda" => Some(Device::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Device::Cuda),
        };
        device.ok_or_else(|| Error::Invalid(format!("{text:?} is not a device: use auto, cpu, cuda or cuda:N")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Auto => f.write_str("auto"),
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}
