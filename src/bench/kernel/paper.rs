//! The kernels at the shapes of the paper's models, for `cargo bench`.

use std::time::Duration;

pub use super::Amount;
use super::{Cluster, Kernel, Rig};
use crate::backend::profile::Pass;
use crate::backend::{DeviceInfo, Options, probe};
use crate::error::Result;
use crate::tape::Gate;

/// One pass of a kernel at one size.
pub struct Benchmark {
    /// The kernel's name.
    pub group: &'static str,
    /// The device, the precision, the pass and the sizes.
    pub name: String,
    /// The work of one run.
    pub amount: Option<Amount>,
    kernel: Kernel,
    pass: Pass,
    options: Options,
    /// Made when first needed, so that a benchmark that is filtered out costs nothing.
    rig: Option<Rig>,
}

/// Every benchmark for the first GPU or, with fewer rows, for the CPU. Those of one group are consecutive.
pub fn benchmarks() -> Result<Vec<Benchmark>> {
    let engine = probe(&Options::default())?;
    let DeviceInfo { device, precision, .. } = engine.device();
    let (rows, parameters) = if device == "cpu" { (1024, 23_000_000) } else { (8192, 229_000_000) };
    let block = Kernel::Bottleneck { rows: 256, width: 512, inner: 128, taps: 5 };
    let can_fuse = Rig::new(block, &Options { fuse_blocks: Some(true), ..Options::default() })?.fuses_blocks()?;

    let mut benchmarks = Vec::new();
    let mut add = |kernel: Kernel, passes: &[Pass], fuse_blocks| {
        benchmarks.extend(passes.iter().map(|&pass| {
            let what = if fuse_blocks == Some(true) { "fused".to_owned() } else { pass.to_string() };
            let name = format!("{device}-{precision}/{what}/{kernel}");
            let options = Options { fuse_blocks, ..Options::default() };
            Benchmark { group: kernel.name(), name, amount: kernel.amount(), kernel, pass, options, rig: None }
        }));
    };
    let all_passes = [Pass::Forward, Pass::Dgrad, Pass::Wgrad];

    // GCNN-14's usual and last layers, GCNN-9's, and the last of GCNN-14B.
    for (inputs, width, taps) in [(850, 850, 4), (1024, 2048, 4), (807, 807, 4), (1024, 4096, 1)] {
        add(Kernel::Conv { rows, inputs, width, taps, gate: Gate::Glu }, &all_passes, None);
    }
    add(Kernel::Conv { rows: 21, inputs: 850, width: 850, taps: 4, gate: Gate::Glu }, &[Pass::Forward], None);
    // GCNN-8B's blocks.
    for (inner, fused) in [(128, false), (128, true), (256, false), (256, true)] {
        if can_fuse || !fused {
            add(Kernel::Bottleneck { rows: 2 * rows, width: 512, inner, taps: 5 }, &[Pass::Forward], Some(fused));
        }
    }
    // GCNN-14's clusters. A tail gets a small share of the rows.
    add(Kernel::Softmax { rows, width: 2048, words: 10_003, cluster: Cluster::Head }, &all_passes, None);
    for (width, words) in [(512, 10_000), (128, 180_000), (32, 67_735)] {
        add(Kernel::Softmax { rows: rows / 8, width, words, cluster: Cluster::Tail }, &all_passes, None);
    }
    add(Kernel::Update { parameters }, &[Pass::Update], None);
    Ok(benchmarks)
}

impl Benchmark {
    /// Opens the device, unless it is open. The result gives the time that the kernel alone takes for so many runs.
    pub fn timer(&mut self) -> Result<impl FnMut(u64) -> Result<Duration>> {
        let rig = match &mut self.rig {
            Some(rig) => rig,
            none => none.insert(Rig::new(self.kernel, &self.options)?),
        };
        Ok(|runs| {
            let (_, timing) = rig.time(self.pass, runs as usize)?;
            Ok(Duration::from_secs_f64(timing.median * runs as f64))
        })
    }
}
