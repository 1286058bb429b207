//! Times one pass of one kernel at one size, and checks its result.
//!
//! The batch's tokens repeat. So the device is checked on the very launch that is timed, however many rows it has,
//! while the CPU computes only the first rows and one more period.

mod cases;
mod shape;

use std::hint::black_box;

pub use cases::cases;
use serde_json::{Value, json};
pub use shape::{Cluster, Kernel, SIZE_NAMES};

use super::agreement::{Outcome, engine_clear_of_the_kink, lively_engine, tolerance, unrounded};
use super::contest::{Contender, limits, merged, setting};
use super::job::Workload;
use super::peer::Assignment;
use super::{Peak, Size, median};
use crate::backend::profile::{KernelTime, Pass, fuses_blocks};
use crate::backend::{Engine, Optimizer, Options, Step};
use crate::data::Batch;
use crate::error::{Result, ensure};
use crate::random::Rng;
use crate::tape::Gate;
use crate::train::Recipe;

/// Longer than any context or memory here, and a prime so that no two tiles hold the same rows.
const PERIOD: usize = 127;
/// Enough for the widest rows that the update's network has. More parameters only add rows.
const MOST_CHECKED_PARAMETERS: usize = 12_000_000;
/// A GPU's run is one graph of so many launches, or of fewer if they take this long.
const MOST_LAUNCHES: f64 = 32.0;
const GRAPH_SECONDS: f64 = 0.005;
/// In a model, other layers run between two uses of a kernel's weights. So between two runs a CPU reads as much as this
/// many layers of that size have, up to several times any cache.
const OTHER_LAYERS: usize = 32;
const MOST_OTHER_BYTES: usize = 256 << 20;

/// One pass of a kernel, in its network on a device.
pub struct Rig {
    kernel: Kernel,
    pass: Pass,
    options: Options,
    /// The engine that runs the network.
    pub engine: Engine,
    /// The launches that make up the pass.
    launches: Vec<KernelTime>,
    /// How often a GPU repeats them in one run. With 0 it launches them once, for a profiler.
    pub graph_launches: usize,
    other_layers: Vec<u64>,
    /// The result's error and the device's limits, once it has been checked.
    findings: Option<(f64, Peak)>,
}

impl Rig {
    /// Opens the device, with weights on which a fault would show. The forward pass is scoring's.
    pub fn new(kernel: Kernel, pass: Pass, options: &Options) -> Result<Rig> {
        let engine = engine_for(kernel, options)?;
        let mut rig = Rig {
            kernel,
            pass,
            options: options.clone(),
            engine,
            launches: Vec::new(),
            graph_launches: 1,
            other_layers: Vec::new(),
            findings: None,
        };
        if rig.engine.card().is_none() {
            let bytes = MOST_OTHER_BYTES.min(OTHER_LAYERS * size_of::<f32>() * kernel.weights());
            rig.other_layers = vec![1; bytes / size_of::<u64>()];
        }
        Ok(rig)
    }

    /// Whether it is what its options ask for. A device may lack a fused block, and a tile may lack a pass.
    pub fn is_as_asked(&mut self) -> Result<bool> {
        if self.engine.card().is_none() {
            return Ok(self.options.fuse_blocks != Some(true));
        }
        let mut launches = self.engine.launches(&self.batch(), self.step().as_ref())?;
        launches.retain(|launch| self.kernel.includes(self.pass, launch));
        let variants = self.engine.variants();
        let mut chosen = launches.iter().filter_map(|launch| Some(launch.variants.as_ref()?.chosen.variant.as_str()));
        let is_other_tile =
            |tile| variants.contains(&tile) && self.options.variant.as_ref().is_some_and(|own| own != tile);
        Ok(!chosen.any(is_other_tile) && (self.options.fuse_blocks != Some(true) || fuses_blocks(&launches)))
    }

    /// Compares its results with what [`Rig::expected`] gave, and notes the device's `peak`. Both go into its record.
    pub fn check(&mut self, expected: &Outcome, peak: Peak) -> Result<bool> {
        let error = match self.pass {
            Pass::Update => updates(self.kernel, &self.options)?,
            Pass::Forward | Pass::Dgrad | Pass::Wgrad => {
                let batch = self.batch();
                outcome(&mut self.engine, self.pass, &batch)?
            }
        }
        .error(expected);
        self.findings = Some((error, peak));
        Ok(self.is_rounding(error))
    }

    fn is_rounding(&self, error: f64) -> bool {
        error <= tolerance(self.engine.device())
    }

    /// The results that `pass` must have, at a cost that does not grow with the rows.
    pub fn expected(kernel: Kernel, pass: Pass, reference: &Options) -> Result<Outcome> {
        if pass == Pass::Update {
            return updates(kernel, reference);
        }
        let mut engine = engine_for(kernel, reference)?;
        let mut run = |length, scored| {
            let batch = repeating(kernel, &engine, Size { batch: 1, length }, scored);
            outcome(&mut engine, pass, &batch)
        };
        let Size { batch, length } = kernel.size();
        let periods = (length / PERIOD).saturating_sub(1);
        let first_rows = length - periods * PERIOD;
        let mut whole = run(first_rows, first_rows)?;
        if periods > 0 {
            let period = run(first_rows + PERIOD, PERIOD)?;
            whole.logprobs.extend(period.logprobs.repeat(periods));
            let share = (periods * PERIOD) as f32 / length as f32;
            for (mean, later) in whole.tensors.iter_mut().flatten().zip(period.tensors.iter().flatten()) {
                *mean += share * (later - *mean);
            }
        }
        Ok(Outcome { logprobs: whole.logprobs.repeat(batch), ..whole })
    }

    /// The same work for a peer. Its check may change the weights, so it comes after [`Rig::check`].
    pub fn assignment(&mut self) -> Result<Assignment> {
        let weights = self.engine.network().weights.iter().enumerate();
        let matrices: Vec<usize> = weights.filter(|(_, each)| self.kernel.owns(&each.name)).map(|(id, _)| id).collect();
        let part = json!({"name": self.kernel.name(), "direction": self.pass, "matrices": matrices});
        let recipe = Recipe::default().with_optimizer(self.kernel.optimizer());
        let workload = if self.pass == Pass::Forward { Workload::Scoring } else { Workload::training(&recipe) };
        let case = self.kernel.case(self.pass, &Options::default());
        Assignment::new(&mut self.engine, workload, self.kernel.size(), Some(part), case)
    }

    /// Without a learning rate the update does all of its work and changes nothing.
    fn step(&self) -> Option<Step> {
        (self.pass != Pass::Forward).then(|| Step { optimizer: self.kernel.optimizer(), lr: 0.0, ..Step::default() })
    }

    fn batch(&self) -> Batch {
        repeating(self.kernel, &self.engine, self.kernel.size(), self.kernel.size().length)
    }
}

impl Contender for Rig {
    fn run(&mut self) -> Result<f64> {
        black_box(black_box(&self.other_layers).iter().fold(0, |all, word| all ^ word));
        let Rig { kernel, pass, .. } = *self;
        let is_timed = |_, launch: &KernelTime| kernel.includes(pass, launch);
        let timed = self.engine.time_kernels(&self.batch(), self.step().as_ref(), &is_timed, self.graph_launches)?;
        ensure!(!timed.is_empty(), "no kernel of its own does that pass of {} ({kernel})", kernel.name());
        let seconds: f64 = timed.iter().map(|each| median(&each.seconds)).sum();
        self.launches = timed.into_iter().map(|each| each.launch).collect();
        if self.engine.card().is_some() && self.graph_launches > 0 {
            self.graph_launches = (GRAPH_SECONDS / seconds).clamp(1.0, MOST_LAUNCHES) as usize;
        }
        Ok(seconds)
    }

    fn record(&self) -> Value {
        let mut names: Vec<&str> = self.launches.iter().map(|launch| launch.kernel.as_str()).collect();
        names.dedup();
        let traffic = self.launches.iter().map(|launch| launch.work.bytes).sum();
        let bytes = self.kernel.bytes().unwrap_or(traffic);
        let findings = self.findings.map(|(error, peak)| {
            merged(json!({"error": error, "ok": self.is_rounding(error)}), limits(peak, [(self.kernel.flops(), bytes)]))
        });
        let parts = [setting(self.engine.device()), json!({"bytes": bytes, "launches": names}), json!(findings)];
        parts.into_iter().fold(self.kernel.case(self.pass, &self.options), merged)
    }
}

fn engine_for(kernel: Kernel, options: &Options) -> Result<Engine> {
    if matches!(kernel, Kernel::Conv { gate: Gate::Relu, .. }) {
        return engine_clear_of_the_kink(kernel.network()?, options);
    }
    lively_engine(kernel.network()?, options, unrounded)
}

/// Copies of the start of the repeating sequence. The last `scored` rows of each have targets.
fn repeating(kernel: Kernel, engine: &Engine, Size { batch: copies, length }: Size, scored: usize) -> Batch {
    let ids = kernel.targets(engine.network());
    let mut rng = Rng::new(1);
    let period: Vec<u32> = (0..PERIOD).map(|_| (ids.start as u64 + rng.below(ids.len() as u64)) as u32).collect();
    let tokens: Vec<u32> = period.into_iter().cycle().take(length + 1).collect();
    let mut batch = Batch::new();
    (0..copies).for_each(|_| batch.push_at(0, &tokens[..length], &tokens[length + 1 - scored..]));
    batch
}

fn outcome(engine: &mut Engine, pass: Pass, batch: &Batch) -> Result<Outcome> {
    if pass == Pass::Forward { Outcome::scores(engine, batch) } else { Outcome::gradients(engine, batch, 0.0) }
}

/// Updates change the parameters, so they get an engine of their own.
fn updates(mut kernel: Kernel, options: &Options) -> Result<Outcome> {
    if let Kernel::Update { parameters } = &mut kernel {
        *parameters = MOST_CHECKED_PARAMETERS.min(*parameters);
    }
    let mut engine = engine_for(kernel, options)?;
    let batch = repeating(kernel, &engine, kernel.size(), kernel.size().length);
    let mut outcome = Outcome::updates(&mut engine, [&batch; 2], kernel.optimizer())?;
    // A small batch's gradient has few directions, and Muon magnifies the rounding in all others. The batch's own scores
    // do not depend on those.
    if kernel.optimizer() == Optimizer::Muon {
        outcome.tensors.clear();
    }
    Ok(outcome)
}
