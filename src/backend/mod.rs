//! Compiles a network's fused steps to a plan for one device, and runs it.

mod cpu;
pub(crate) mod cuda;
mod dropout;
mod engine;
pub(crate) mod flops;
pub mod operation;
pub(crate) mod optimizer;
mod options;
mod pending;
pub(crate) mod profile;
mod room;
mod step;
pub(crate) mod tuning;

use std::any::Any;
use std::sync::Arc;

pub(crate) use dropout::Dropout;
pub use engine::{Engine, StepReport};
pub(crate) use engine::{MAX_BATCH_ROWS, Part};
pub use optimizer::Optimizer;
pub use options::{Device, Kernels, Options, Precision};
pub(crate) use pending::PendingScores;
use profile::{KernelSamples, KernelTime, Peak, Selection};
pub(crate) use room::Room;
use serde::Serialize;
pub use step::Step;
use tuning::{Card, Tuning, TuningInfo};

use crate::data::Batch;
use crate::error::{Error, Result};
use crate::ranks::Team;
use crate::tape::{Network, Tape, WeightsId};
use crate::tensor::{Field, transpose};

/// What a segment leaves behind for its continuation: each convolution's last inputs, each LSTM's `(h, c)`, and the
/// last row of the softmax's input. It is immutable, and only the backend that made it can read it.
pub(crate) type Carried = Arc<dyn Any + Send + Sync>;

/// The arrays of a parameter store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Store {
    Values,
    /// For a normalised matrix, the gradient of `gain · row / ‖row‖`; its gains have none until the update.
    Gradients,
    Momentum,
    /// AdamW's running mean of the squared gradient.
    Squares,
}

/// A copy of a model's file, whose tensors can be read where they lie.
pub(crate) trait StoredWeights: Send + Sync {
    /// One of the network's parameters, in its file's layout.
    fn tensor(&self, name: &str) -> &[f32];
}

/// One forward and backward pass, and perhaps the update after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Learn {
    pub dropout: Dropout,
    /// The loss is this times the summed negative log-probability: one over the targets of the whole update.
    pub loss_scale: f32,
    /// Adds to the gradients and the loss instead of replacing them.
    pub accumulate: bool,
    /// The step whose optimiser then changes the parameters.
    pub update: Option<Step>,
}

/// What an engine runs on.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// `cpu` or `cuda:N`.
    pub device: String,
    /// The processor or card.
    pub name: String,
    /// `f32`, `bf16`, `int16` or `int8`.
    pub precision: &'static str,
    /// The instruction set or kernel family.
    pub kernels: &'static str,
    /// The CPU's number of threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<usize>,
    /// The CUDA version that the driver supports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// Why `auto` did not take a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    /// The table that picks the kernels, if there is one.
    #[serde(skip)]
    pub tuning: Option<TuningInfo>,
}

/// A device with one network's parameters on it. [`Engine`] checks every batch, id and length before it gets here.
///
/// Wherever there are `states`, they are either empty, or one per segment: what it starts from (`None` is the start of
/// a sequence), replaced by what it leaves. No gradient flows into a state. States made while scoring and while
/// learning are not mixed.
pub(crate) trait Backend: Send {
    fn info(&self) -> DeviceInfo;

    /// Values in row order. The other stores take memory only once they are used, and start at zero.
    fn read(&mut self, store: Store, weights: WeightsId, field: Field) -> Result<Vec<f32>>;

    /// Never for [`Store::Gradients`]. Packed copies follow before the next batch.
    fn write(&mut self, store: Store, weights: WeightsId, field: Field, values: &[f32]) -> Result<()>;

    /// Writes a matrix that has a column for each of its `outputs`.
    fn write_transposed(&mut self, store: Store, weights: WeightsId, matrix: &[f32], outputs: usize) -> Result<()> {
        self.write(store, weights, Field::Matrix, &transpose(matrix, outputs))
    }

    /// Takes all values from `stored`, and copies none until they change. Returns false if the device cannot.
    fn freeze(&mut self, _stored: &Arc<dyn StoredWeights>) -> bool {
        false
    }

    /// Sets how many updates have been applied, which AdamW corrects its means by.
    fn set_updates(&mut self, updates: u64) -> Result<()>;

    /// Starts on the log-probability of each target, in row order, and may return before it has them. A batch without
    /// targets skips the softmax.
    fn start_scoring(&mut self, batch: &Batch, states: &mut [Option<Carried>]) -> Result<PendingScores>;

    /// Returns once `scores` are ready. It is called only if they were not.
    fn wait_for(&mut self, _scores: &PendingScores) -> Result<()> {
        unreachable!("this backend's scores are ready when it returns them")
    }

    /// For each state, the log-softmax of one cluster at its last row: the head (`None`), whose last entries are the
    /// tails' classes, or a tail on its own. The result is `[state][entry]`.
    fn cluster_logprobs(&mut self, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>>;

    /// A state as bytes, which only the same kind of device can import.
    fn export_state(&mut self, state: &Carried) -> Result<Vec<u8>>;

    fn import_state(&mut self, bytes: &[u8]) -> Result<Carried>;

    /// Starts the work and may return before it ends. Each call has one [`Backend::collect`], in order.
    fn submit(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: &Learn) -> Result<()>;

    /// Takes rank 0's parameters. From now on, a pass with an update first sums gradients and loss over all ranks.
    fn join(&mut self, _team: &Arc<Team>) -> Result<()> {
        Err(Error::Device("only GPUs can train together".into()))
    }

    /// Waits for the oldest uncollected pass. Without an update, only its `loss` means anything.
    fn collect(&mut self) -> Result<StepReport>;

    /// Scores or learns from one batch, and times every kernel.
    fn profile(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<Vec<KernelTime>>;

    /// What [`Backend::profile`] would run. A device that makes plans runs nothing for it.
    fn launches(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<Vec<KernelTime>> {
        let without_update = learn.map(|learn| Learn { update: None, ..*learn });
        self.profile(batch, without_update.as_ref())
    }

    /// As [`Backend::profile`], for the chosen kernels only, each run `repeats` times or more. All get as many samples.
    fn time_kernels(
        &mut self,
        batch: &Batch,
        learn: Option<&Learn>,
        chosen: Selection,
        repeats: usize,
    ) -> Result<Vec<KernelSamples>> {
        let runs = (0..repeats.max(1)).map(|_| self.profile(batch, learn)).collect::<Result<Vec<_>>>()?;
        let samples = |(index, launch): (usize, &KernelTime)| KernelSamples {
            launch: launch.clone(),
            seconds: runs.iter().map(|run| run[index].seconds).collect(),
        };
        Ok(runs[0].iter().enumerate().filter(|&(index, launch)| chosen(index, launch)).map(samples).collect())
    }

    /// The GPU kernels that have run so far, in any order.
    fn launched_kernels(&self) -> Vec<String> {
        Vec::new()
    }

    /// The names that [`Options::variant`] accepts on this device.
    fn variants(&self) -> Vec<&'static str>;

    /// `None` for a device that is not a GPU, which has nothing to tune.
    fn card(&self) -> Option<&Card> {
        None
    }

    fn tuning(&self) -> Option<&Arc<Tuning>> {
        None
    }

    /// Picks kernels by this table from now on. The error completes a sentence whose subject is the table's file.
    fn follow(&mut self, table: Arc<Tuning>) -> Result<()> {
        Err(Error::Invalid(not_for_the_cpu(&table)))
    }

    /// The most memory that parameters, plans and states have held at once, in bytes.
    fn peak_bytes(&self) -> usize;
}

/// Where `Options::device` leads on this machine.
enum Choice {
    Gpu(Box<cuda::Gpu>),
    /// With the reason, if `auto` could not take a GPU.
    Cpu(Option<String>),
}

fn choose(options: &Options) -> Result<Choice> {
    let choice = match options.device {
        Device::Cpu => Choice::Cpu(None),
        Device::Cuda(index) => Choice::Gpu(Box::new(cuda::Gpu::open(index, options)?)),
        Device::Auto => match cuda::Gpu::open(0, options) {
            Err(Error::Device(reason)) => Choice::Cpu(Some(reason)),
            opened => Choice::Gpu(Box::new(opened?)),
        },
    };
    if let (Choice::Cpu(fallback), Some(path)) = (&choice, &options.tuning) {
        let reason = fallback.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        return Err(Error::file(path, not_for_the_cpu(&Tuning::open(path)?) + &reason));
    }
    Ok(choice)
}

fn not_for_the_cpu(table: &Tuning) -> String {
    format!("is a tuning table for a GPU, {}, and the device is the CPU", table.card)
}

/// Opens the device that `options` asks for, with every parameter zero.
fn open(network: &Arc<Network>, options: &Options) -> Result<(Box<dyn Backend>, DeviceInfo)> {
    let (backend, fallback) = match choose(options)? {
        Choice::Gpu(gpu) => (cuda::open(*gpu, network.clone())?, None),
        Choice::Cpu(fallback) => (cpu::open(network.clone(), options)?, fallback),
    };
    let tuning = backend.tuning().map(|table| TuningInfo::new(table, network));
    let info = DeviceInfo { fallback, tuning, ..backend.info() };
    Ok((backend, info))
}

/// Returns an engine with the smallest network, to learn what a device has or to refuse it before any long work.
pub fn probe(options: &Options) -> Result<Engine> {
    let mut tape = Tape::new(1)?;
    let words = tape.embed("embedding", 1)?;
    Engine::new(tape.softmax("output", words)?, options)
}

/// Measures the limits of the device that `options` lead to, in their precision. Each is the best within `seconds`.
pub fn peak(options: &Options, seconds: f64) -> Result<Peak> {
    match choose(options)? {
        Choice::Gpu(gpu) => gpu.peak(seconds),
        Choice::Cpu(_) => cpu::peak(options, seconds),
    }
}
