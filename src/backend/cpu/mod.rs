//! The CPU backend: one matrix-product loop with many epilogues, in f32 or bf16. `docs/cpu.md` has the design.

mod conv;
mod embedding;
mod footprint;
mod gate;
mod gemm;
mod lstm;
mod memory;
mod packing;
mod parameters;
mod pass;
mod peak;
mod pointwise;
mod pool;
mod row;
mod simd;
mod softmax;
mod state;
#[cfg(test)]
mod tests;
mod tile;
mod update;
mod weight_gradient;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

pub(super) use footprint::Footprint;
use gemm::Cores;
use memory::Arena;
use parameters::Layer;
use pass::{Context, Plan};
pub(crate) use peak::peak;
use row::Format;
use simd::Isa;
use state::StateLayout;

use super::PendingScores;
use super::profile::KernelTime;
use super::{Backend, Carried, DeviceInfo, Kernels, Learn, Options, Precision, StepReport, Store};
use crate::data::Batch;
use crate::error::{Error, Result, ensure};
use crate::tape::program::Goal;
use crate::tape::{Network, WeightsId};
use crate::tensor::Field;

const MAX_THREADS: usize = 1024;

struct Cpu {
    network: Arc<Network>,
    cores: Cores,
    arena: Arena,
    layers: Vec<Layer>,
    layout: StateLayout,
    plans: HashMap<Goal, Plan>,
    /// Of passes that have not been collected.
    reports: VecDeque<StepReport>,
    /// Of all the passes that the gradients come from.
    loss: f64,
    /// Collects the kernels' times while a batch is profiled.
    profile: Option<Mutex<Vec<KernelTime>>>,
}

pub(super) fn open(network: Arc<Network>, options: &Options) -> Result<Box<dyn Backend>> {
    let (isa, format) = choose(options)?;
    Ok(Box::new(Cpu::new(network, isa, format, threads(options)?)?))
}

fn threads(options: &Options) -> Result<usize> {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let threads = options.threads.unwrap_or_else(cores);
    ensure!((1..=MAX_THREADS).contains(&threads), "the number of threads must be 1 to {MAX_THREADS}, not {threads}");
    Ok(threads)
}

fn choose(options: &Options) -> Result<(Isa, Format)> {
    let available = Isa::available();
    let isa = match (&options.variant, options.kernels) {
        (Some(name), _) => *available.iter().find(|isa| isa.name == name).ok_or_else(|| {
            Error::Invalid(format!("this CPU has no kernel variant {name:?}: it has {}", variants().join(", ")))
        })?,
        (None, Kernels::Portable) => Isa::PLAIN,
        (None, Kernels::Auto) => available[0],
    };
    let format = match options.precision {
        Precision::Bf16 => Format::Bf16,
        Precision::Auto if isa.has_bf16() => Format::Bf16,
        Precision::Auto | Precision::F32 => Format::F32,
    };
    Ok((isa, format))
}

fn describe(cores: &Cores) -> DeviceInfo {
    DeviceInfo {
        device: "cpu".into(),
        name: simd::processor_name(),
        precision: cores.format.name(),
        kernels: cores.isa.name,
        threads: Some(cores.pool.threads()),
        driver: None,
        fallback: None,
        tuning: None,
    }
}

fn variants() -> Vec<&'static str> {
    Isa::available().iter().map(|isa| isa.name).collect()
}

impl Cpu {
    fn new(network: Arc<Network>, isa: Isa, format: Format, threads: usize) -> Result<Cpu> {
        let arena = Arena::default();
        let layers = network.weights.iter().map(|weights| Layer::new(&arena.meter, weights, format));
        Ok(Cpu {
            cores: Cores::new(isa, format, threads, &arena.meter)?,
            layers: layers.collect::<Result<_>>()?,
            layout: StateLayout::new(&network, format),
            plans: HashMap::new(),
            reports: VecDeque::new(),
            loss: 0.0,
            profile: None,
            network,
            arena,
        })
    }

    fn context(&self) -> Context<'_> {
        let Cpu { network, cores, arena, layers, layout, profile, .. } = self;
        Context { network, cores, arena, layers, layout, profile: profile.as_ref() }
    }

    /// Allocates and packs what `batch` needs. Scoring leaves alone the tails that it has no target in.
    fn prepare(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<()> {
        let mut needed = vec![true; self.layers.len()];
        for tail in self.network.softmax.tails.iter().filter(|_| learn.is_none()) {
            let has_target = batch.targets.iter().any(|&word| tail.ids.contains(&(word as usize)));
            (needed[tail.projection], needed[tail.words]) = (has_target, has_target);
        }
        for (layer, _) in self.layers.iter_mut().zip(needed).filter(|&(_, needed)| needed) {
            layer.prepare(&self.cores, &self.arena.meter, learn.is_some())?;
            if let Some(learn) = learn {
                layer.reserve(&self.arena.meter, Store::Gradients)?;
                if learn.update.is_some() {
                    layer.reserve(&self.arena.meter, Store::Momentum)?;
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: Option<&Learn>) -> Result<Vec<f32>> {
        self.prepare(batch, learn)?;
        let goal = learn.map_or(Goal::Score, |learn| Goal::Learn { dropout: learn.dropout.is_on() });
        self.plans.entry(goal).or_insert_with(|| Plan::new(&self.network, goal));
        pass::run(self.context(), &self.plans[&goal], batch, states, learn)
    }

    fn learn(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: &Learn) -> Result<StepReport> {
        let logprobs = self.run(batch, states, Some(learn))?;
        let loss = -f64::from(learn.loss_scale) * logprobs.into_iter().map(f64::from).sum::<f64>();
        self.loss = if learn.accumulate { self.loss + loss } else { loss };
        let outcome = learn.update.map(|update| update::update(&self.context(), &update, self.loss.is_finite()));
        let (grad_norm, applied) = outcome.unwrap_or((0.0, false));
        Ok(StepReport { loss: self.loss, grad_norm, applied })
    }
}

impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        describe(&self.cores)
    }

    fn read(&mut self, store: Store, weights: WeightsId, field: Field) -> Result<Vec<f32>> {
        let layer = &self.layers[weights];
        let len = layer.weights.len(field);
        Ok(layer.store(store).map_or_else(|| vec![0.0; len], |fields| fields.part(field, 0..len).to_vec()))
    }

    fn write(&mut self, store: Store, weights: WeightsId, field: Field, values: &[f32]) -> Result<()> {
        self.layers[weights].write(&self.cores, &self.arena.meter, store, field, values)
    }

    fn write_transposed(&mut self, store: Store, weights: WeightsId, matrix: &[f32], _outputs: usize) -> Result<()> {
        self.layers[weights].write_transposed(&self.cores, &self.arena.meter, store, matrix)
    }

    fn start_scoring(&mut self, batch: &Batch, states: &mut [Option<Carried>]) -> Result<PendingScores> {
        self.run(batch, states, None).map(PendingScores::ready)
    }

    fn cluster_logprobs(&mut self, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>> {
        let softmax = &self.network.softmax;
        let used =
            tail.map_or(vec![softmax.head], |tail| vec![softmax.tails[tail].projection, softmax.tails[tail].words]);
        for weights in used {
            self.layers[weights].prepare(&self.cores, &self.arena.meter, false)?;
        }
        softmax::cluster_logprobs(&self.context(), states, tail)
    }

    fn export_state(&mut self, state: &Carried) -> Result<Vec<u8>> {
        Ok(self.layout.export(&self.cores.isa, state))
    }

    fn import_state(&mut self, bytes: &[u8]) -> Result<Carried> {
        self.layout.import(&self.cores.isa, &self.arena.meter, bytes)
    }

    fn submit(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: &Learn) -> Result<()> {
        let report = self.learn(batch, states, learn)?;
        self.reports.push_back(report);
        Ok(())
    }

    fn collect(&mut self) -> Result<StepReport> {
        Ok(self.reports.pop_front().expect("each collect follows a submit"))
    }

    fn profile(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<Vec<KernelTime>> {
        if batch.rows() == 0 {
            return Ok(Vec::new());
        }
        self.profile = Some(Mutex::default());
        let outcome = match learn {
            Some(learn) => self.learn(batch, &mut [], learn).map(drop),
            None => self.run(batch, &mut [], None).map(drop),
        };
        let times = self.profile.take().unwrap_or_default();
        outcome.map(|()| times.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn variants(&self) -> Vec<&'static str> {
        variants()
    }

    fn peak_bytes(&self) -> usize {
        self.arena.meter.peak()
    }
}
