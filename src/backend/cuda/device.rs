//! Finds a GPU that the embedded kernels can run on, or says why there is none.

use std::sync::Arc;

use super::driver::{self, Stream};
use super::kernels::Kernels as Modules;
use super::target::{Abilities, Target};
use super::tiles::{LARGE_TILE_SHARED_BYTES, MAX_CLUSTER_BLOCKS};
use crate::backend::tuning::Card;
use crate::backend::{DeviceInfo, Kernels, Options, Precision};
use crate::error::{Error, Result};

/// The architectures whose kernels this build holds. It is empty for a CPU-only build.
pub(crate) const ARCHITECTURES: &str = env!("GCNN_ARCHITECTURES");

/// The CUDA version from which a graph can hold a dependent launch.
const DEPENDENT_LAUNCH_IN_GRAPHS: i32 = 12_030;

pub(crate) struct Gpu {
    pub(super) stream: Arc<Stream>,
    pub(super) card: Card,
    pub(super) target: Target,
    pub(super) info: DeviceInfo,
}

/// The driver's CUDA version, and its number of devices.
fn probe() -> Result<(i32, usize)> {
    let found = driver::probe()?;
    if ARCHITECTURES.is_empty() {
        // Cargo watches that variable. It would not notice an nvcc that has been installed since.
        let advice = "build it again with nvcc on the PATH and GCNN_REQUIRE_CUDA=1";
        return Err(Error::Device(format!("this build has no CUDA kernels: {advice}")));
    }
    Ok(found)
}

/// Which of the `built` architectures a card would run, by compute capabilities written as 10 · major + minor. The
/// driver takes the latest, and compiles its PTX if the card is of a later major version.
fn architecture_for(built: &str, capability: i32) -> Option<i32> {
    let runs = |name: &str| match name.strip_suffix('a') {
        Some(only) => only.parse().ok().filter(|&only| only == capability),
        None => name.parse().ok().filter(|&oldest| oldest <= capability),
    };
    built.split(", ").filter_map(|name| runs(name.strip_prefix("sm_")?)).max()
}

/// How many of Hopper's clusters of each size run at once, if a block takes a whole SM.
fn resident_clusters(stream: &Arc<Stream>) -> Result<[usize; MAX_CLUSTER_BLOCKS + 1]> {
    let mut modules = Modules::new(stream.clone());
    let function = modules.function("bottleneck_cluster", "bottleneck_cluster_256".into())?;
    let mut clusters = [0; _];
    for (size, count) in clusters.iter_mut().enumerate().skip(2) {
        *count = stream.resident_clusters(function, size)?;
    }
    Ok(clusters)
}

pub(crate) fn device_count() -> Result<usize> {
    let (_, count) = probe()?;
    Ok(count)
}

/// Every GPU, or why there is none that can be used.
pub(crate) fn survey() -> Result<Vec<DeviceInfo>> {
    // Without any device, opening the first gives the reason.
    let count = device_count()?.max(1);
    let gpus: Vec<Result<Gpu>> = (0..count).map(|index| Gpu::open(index, &Options::default())).collect();
    let usable = gpus.iter().any(Result::is_ok);
    gpus.into_iter().filter(|gpu| gpu.is_ok() || !usable).map(|gpu| Ok(gpu?.info)).collect()
}

impl Gpu {
    pub fn free_bytes(&self) -> Result<usize> {
        self.stream.free_bytes()
    }

    /// Fails with [`Error::Device`] wherever the CPU would be the way out.
    pub fn open(index: usize, options: &Options) -> Result<Gpu> {
        let refuse = |reason: String| Err(Error::Device(reason));
        let (version, count) = probe()?;
        if index >= count {
            return refuse(format!("there is no cuda:{index}: the driver shows {count} devices"));
        }
        if !matches!(options.precision, Precision::Auto | Precision::Bf16) {
            return refuse(format!("the CUDA kernels compute in bf16; {} needs the CPU", options.precision.name()));
        }
        let stream = Stream::open(index)?;
        let name = stream.context.device_name()?;
        let (major, minor) = stream.context.capability()?;
        let Some(architecture) = architecture_for(ARCHITECTURES, 10 * major + minor) else {
            let advice =
                if (major, minor) < (7, 5) { "gcnn needs sm_75 or later" } else { "build it without GCNN_CUDA_ARCH" };
            return refuse(format!("{name} is sm_{major}{minor}, and this build is for {ARCHITECTURES}: {advice}"));
        };
        // Machine code needs a driver of nvcc's major version. Later cards compile PTX, which needs its minor one too.
        let built_with: i32 = env!("GCNN_NVCC_VERSION").parse().unwrap_or(0);
        let needed = if major > architecture / 10 { built_with } else { built_with / 1000 * 1000 };
        let supported = driver::version_text(version);
        if version < needed {
            let built_with = driver::version_text(built_with);
            let needed = driver::version_text(needed);
            return refuse(format!(
                "the NVIDIA driver supports CUDA {supported}, but kernels from nvcc {built_with} need {needed} on \
                 {name}: update the driver, or build with an older nvcc"
            ));
        }

        let is_free = options.kernels == Kernels::Auto;
        let hopper = architecture == 90 && is_free;
        let kernels = if hopper { "hopper" } else { "portable" };
        let card = Card {
            name: name.clone(),
            architecture: format!("sm_{major}{minor}"),
            sm_count: stream.context.sm_count()?,
            kernels: kernels.into(),
            memory_bytes: stream.context.memory_bytes()?,
        };
        let abilities = Abilities {
            // Older code has no wait for the kernel in front.
            dependent_launch: architecture >= 90 && is_free && version >= DEPENDENT_LAUNCH_IN_GRAPHS,
            large_tile: ![75, 90].contains(&architecture) && stream.context.shared_bytes()? >= LARGE_TILE_SHARED_BYTES,
            resident_clusters: if hopper { resident_clusters(&stream)? } else { [0; _] },
        };
        let target = Target::new(&card, abilities, options)?;
        let info = DeviceInfo {
            device: format!("cuda:{index}"),
            name,
            precision: "bf16",
            kernels,
            threads: None,
            driver: Some(supported),
            fallback: None,
            tuning: None,
        };
        Ok(Gpu { stream, card, target, info })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_runs_the_latest_code_that_it_can() {
        let all = "sm_75, sm_80, sm_90a, sm_100, sm_120";
        let chosen = [70, 75, 80, 89, 90, 103, 110, 121].map(|card| architecture_for(all, card).unwrap_or(0));
        assert_eq!(chosen, [0, 75, 80, 80, 90, 100, 100, 120]);
        assert_eq!(architecture_for("sm_75, sm_80, sm_90a", 120), Some(80));
        assert_eq!(architecture_for("sm_75", 90), Some(75));
        assert_eq!(architecture_for("sm_90a", 100), None);
    }
}
