//! Times one kernel at one size, and checks its result.
//!
//! The batch is one sequence whose tokens repeat. So the device is checked on the very launch that is timed, however
//! many rows it has, while the CPU computes only the first rows and one more period.

pub mod paper;
mod shape;

pub use shape::{Amount, Cluster, Kernel};

use super::Timing;
use super::agreement::{Outcome, engine_clear_of_the_kink, lively_engine, unrounded};
use crate::backend::profile::{KernelTime, Pass, fuses_blocks};
use crate::backend::{Engine, Optimizer, Options, Step};
use crate::data::Batch;
use crate::error::{Result, ensure};
use crate::random::Rng;
use crate::tape::Gate;

/// Longer than any context or memory here, and a prime so that no two tiles hold the same rows.
const PERIOD: usize = 127;
/// Enough for the widest rows that the update's network has. More parameters only add rows.
const MOST_CHECKED_PARAMETERS: usize = 12_000_000;

/// A kernel's network on a device.
pub struct Rig {
    kernel: Kernel,
    options: Options,
    /// The engine that runs the network.
    pub engine: Engine,
}

impl Rig {
    /// Opens the device, with weights on which a fault would show.
    pub fn new(kernel: Kernel, options: &Options) -> Result<Rig> {
        let engine = if matches!(kernel, Kernel::Conv { gate: Gate::Relu, .. }) {
            engine_clear_of_the_kink(kernel.network()?, options)?
        } else {
            lively_engine(kernel.network()?, options, unrounded)?
        };
        Ok(Rig { kernel, options: options.clone(), engine })
    }

    /// The launches that make up `pass`, and their time together. The forward pass is scoring's.
    pub fn time(&mut self, pass: Pass, repeats: usize) -> Result<(Vec<KernelTime>, Timing)> {
        let kernel = self.kernel;
        let rows = self.kernel.rows();
        // Without a learning rate the update does all of its work and changes nothing.
        let step = (pass != Pass::Forward).then(|| Step { lr: 0.0, ..Step::default() });
        let batch = self.batch(rows, rows);
        let timed =
            self.engine.time_kernels(&batch, step.as_ref(), &|_, launch| kernel.includes(pass, launch), repeats)?;
        ensure!(!timed.is_empty(), "no kernel of its own does that pass of {} ({kernel})", kernel.name());
        let totals = (0..timed[0].seconds.len()).map(|sample| timed.iter().map(|each| each.seconds[sample]).sum());
        let timing = Timing::of(totals.collect());
        Ok((timed.into_iter().map(|each| each.launch).collect(), timing))
    }

    /// Whether scoring runs a bottleneck block as one kernel.
    pub fn fuses_blocks(&mut self) -> Result<bool> {
        let batch = self.batch(self.kernel.rows(), 1);
        Ok(fuses_blocks(&self.engine.launches(&batch, None)?))
    }

    /// Results that `pass` has a part in.
    pub fn outcome(&mut self, pass: Pass) -> Result<Outcome> {
        let rows = self.kernel.rows();
        match self.kernel {
            Kernel::Update { .. } => updates(self.kernel, &self.options),
            Kernel::Conv { .. } | Kernel::Scan { .. } | Kernel::Bottleneck { .. } | Kernel::Softmax { .. } => {
                self.run(pass, rows, rows)
            }
        }
    }

    /// What [`Rig::outcome`] must be, at a cost that does not grow with the rows.
    pub fn expected(kernel: Kernel, pass: Pass, reference: &Options) -> Result<Outcome> {
        if pass == Pass::Update {
            return updates(kernel, reference);
        }
        let mut rig = Rig::new(kernel, reference)?;
        let rows = kernel.rows();
        let periods = (rows / PERIOD).saturating_sub(1);
        let first_rows = rows - periods * PERIOD;
        let mut whole = rig.run(pass, first_rows, first_rows)?;
        if periods > 0 {
            let period = rig.run(pass, first_rows + PERIOD, PERIOD)?;
            whole.logprobs.extend(period.logprobs.repeat(periods));
            let share = (periods * PERIOD) as f32 / rows as f32;
            for (mean, later) in whole.tensors.iter_mut().flatten().zip(period.tensors.iter().flatten()) {
                *mean += share * (later - *mean);
            }
        }
        Ok(whole)
    }

    fn run(&mut self, pass: Pass, rows: usize, scored: usize) -> Result<Outcome> {
        let batch = self.batch(rows, scored);
        match pass {
            Pass::Forward => Outcome::scores(&mut self.engine, &batch),
            Pass::Dgrad | Pass::Wgrad => Outcome::gradients(&mut self.engine, &batch, 0.0),
            Pass::Update => Outcome::updates(&mut self.engine, [&batch; 2], Optimizer::Nesterov),
        }
    }

    /// The first `rows` of the repeating sequence, of which the last `scored` have targets.
    fn batch(&self, rows: usize, scored: usize) -> Batch {
        let ids = self.kernel.targets(self.engine.network());
        let mut rng = Rng::new(1);
        let period: Vec<u32> = (0..PERIOD).map(|_| (ids.start as u64 + rng.below(ids.len() as u64)) as u32).collect();
        let tokens: Vec<u32> = period.into_iter().cycle().take(rows + 1).collect();
        let mut batch = Batch::new();
        batch.push_at(0, &tokens[..rows], &tokens[rows + 1 - scored..]);
        batch
    }
}

/// Updates change the parameters, so they get a rig of their own.
fn updates(mut kernel: Kernel, options: &Options) -> Result<Outcome> {
    if let Kernel::Update { parameters } = &mut kernel {
        *parameters = MOST_CHECKED_PARAMETERS.min(*parameters);
    }
    Rig::new(kernel, options)?.run(Pass::Update, kernel.rows(), kernel.rows())
}
