//! The CPU backend: one matrix-product loop with many epilogues, in four number formats. `docs/cpu.md` has the design.

mod conv;
mod cores;
mod embedding;
mod exponentials;
mod footprint;
mod gate;
mod lstm;
mod memory;
mod muon;
mod operation;
mod parameters;
mod pass;
mod peak;
mod plan;
mod pointwise;
mod pool;
mod product;
mod reduce;
mod row;
mod rules;
mod scan;
mod simd;
mod softmax;
mod state;
#[cfg(test)]
mod tests;
mod update;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use cores::{Cores, choose, variants};
pub(super) use footprint::Footprint;
use memory::Arena;
pub(super) use operation::run_operation;
use parameters::ParameterSet;
use pass::{Context, Stopwatch};
pub(super) use peak::peak;
use plan::{Plan, goal_of};
use product::arithmetic::Arithmetic;
use product::toom_cook::Algorithm;
use simd::Isa;
use state::StateLayout;

use super::PendingScores;
use super::profile::{KernelTime, Pass};
use super::{Backend, Carried, DeviceInfo, Learn, Options, StepReport, Store, StoredWeights};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::program::{Goal, Program};
use crate::tape::{Network, WeightsId};
use crate::tensor::Field;

struct Cpu {
    network: Arc<Network>,
    cores: Cores,
    arena: Arena,
    /// One for each of the network's weights.
    parameter_sets: Vec<ParameterSet>,
    layout: StateLayout,
    plans: HashMap<Goal, Plan>,
    /// The reports of passes that have not been collected.
    reports: VecDeque<StepReport>,
    /// The summed loss of all the passes that the gradients come from.
    loss: f64,
    /// How many updates have been applied.
    updates: u64,
    /// The kernels' times, while a batch is profiled.
    profile: Option<Mutex<Vec<KernelTime>>>,
}

pub(super) fn open(network: Arc<Network>, options: &Options) -> Result<Box<dyn Backend>> {
    let (isa, arithmetic) = choose(options)?;
    Ok(Box::new(Cpu::new(network, isa, arithmetic, crate::threads::count(options.threads)?)?))
}

/// Says of each of the weights whether scoring multiplies by it. It leaves alone the tails that it has no target in.
fn needed_to_score(network: &Network, batch: &Batch) -> Vec<bool> {
    let mut needed = vec![true; network.weights.len()];
    // A tied tail is also looked up in.
    for tail in network.softmax.tails.iter().filter(|tail| tail.projection.is_some()) {
        let has_target = batch.targets.iter().any(|&word| tail.ids.contains(&(word as usize)));
        tail.products().for_each(|weights| needed[weights] = has_target);
    }
    needed
}

impl Cpu {
    fn new(network: Arc<Network>, isa: Isa, arithmetic: Arithmetic, threads: usize) -> Result<Cpu> {
        let arena = Arena::default();
        Ok(Cpu {
            cores: Cores::new(isa, arithmetic, threads, &arena.meter)?,
            parameter_sets: network.weights.iter().map(ParameterSet::new).collect(),
            layout: StateLayout::new(&network, arithmetic.storage()),
            plans: HashMap::new(),
            reports: VecDeque::new(),
            loss: 0.0,
            updates: 0,
            profile: None,
            network,
            arena,
        })
    }

    fn context(&self) -> Context<'_> {
        let Cpu { network, cores, arena, parameter_sets, layout, profile, .. } = self;
        Context { network, cores, arena, parameter_sets, layout, profile: profile.as_ref() }
    }

    /// Allocates and packs what `batch` needs.
    fn prepare(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<()> {
        let needed =
            learn.map_or_else(|| needed_to_score(&self.network, batch), |_| vec![true; self.parameter_sets.len()]);
        let Cpu { cores, arena: Arena { meter, .. }, parameter_sets, .. } = self;
        let lengths = batch.segments.iter().map(|segment| segment.rows.len());
        for (parameters, _) in parameter_sets.iter_mut().zip(needed).filter(|&(_, is_needed)| is_needed) {
            let learning =
                learn.map(|_| Algorithm::for_training(&parameters.weights, cores.arithmetic, lengths.clone()));
            parameters.prepare(cores, meter, learning)?;
            if let Some(learn) = learn {
                parameters.reserve(cores, meter, Store::Gradients)?;
                if let Some(update) = learn.update {
                    parameters.reserve(cores, meter, Store::Momentum)?;
                    if update.optimizer.uses_adamw() {
                        parameters.reserve(cores, meter, Store::Squares)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Packs what an update has left out of date, which the next pass would otherwise wait for.
    fn repack(&mut self) -> Result<()> {
        for parameters in &mut self.parameter_sets {
            parameters.note_update();
            if parameters.weights.is_multiplied {
                let stopwatch = Stopwatch::start(self.profile.as_ref());
                parameters.prepare(&self.cores, &self.arena.meter, Some(parameters.algorithm))?;
                let len = parameters.weights.len(Field::Matrix);
                let work = Context::traffic(len + len / self.cores.arithmetic.per_word());
                stopwatch.stop("update_pack", &parameters.weights.name, Pass::Update, work);
            }
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: Option<&Learn>) -> Result<Vec<f32>> {
        self.prepare(batch, learn)?;
        let goal = goal_of(learn);
        self.plans.entry(goal).or_insert_with(|| Plan::new(Program::new(&self.network, goal)));
        self.plans[&goal].run(self.context(), batch, states, learn)
    }

    fn learn(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: &Learn) -> Result<StepReport> {
        let logprobs = self.run(batch, states, Some(learn))?;
        let loss = -f64::from(learn.loss_scale) * logprobs.into_iter().map(f64::from).sum::<f64>();
        self.loss = if learn.accumulate { self.loss + loss } else { loss };
        let (grad_norm, applied) = match &learn.update {
            Some(update) => update::update(&self.context(), update, self.updates + 1, self.loss.is_finite())?,
            None => (0.0, false),
        };
        if applied {
            self.updates += 1;
            self.repack()?;
        }
        Ok(StepReport { loss: self.loss, grad_norm, applied })
    }
}

impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        self.cores.describe()
    }

    fn read(&mut self, store: Store, weights: WeightsId, field: Field) -> Result<Vec<f32>> {
        Ok(self.parameter_sets[weights].read(store, field))
    }

    fn write(&mut self, store: Store, weights: WeightsId, field: Field, values: &[f32]) -> Result<()> {
        let fields = self.parameter_sets[weights].overwritten(&self.cores, &self.arena.meter, store)?;
        fields.write(&self.cores, field, values);
        Ok(())
    }

    fn write_transposed(&mut self, store: Store, weights: WeightsId, matrix: &[f32], _outputs: usize) -> Result<()> {
        let fields = self.parameter_sets[weights].overwritten(&self.cores, &self.arena.meter, store)?;
        fields.write_transposed(&self.cores, matrix);
        Ok(())
    }

    fn freeze(&mut self, stored: &Arc<dyn StoredWeights>) -> bool {
        self.parameter_sets =
            self.network.weights.iter().map(|weights| ParameterSet::frozen(weights, stored)).collect();
        true
    }

    fn set_updates(&mut self, updates: u64) -> Result<()> {
        self.updates = updates;
        Ok(())
    }

    fn start_scoring(&mut self, batch: &Batch, states: &mut [Option<Carried>]) -> Result<PendingScores> {
        self.run(batch, states, None).map(PendingScores::ready)
    }

    fn cluster_logprobs(&mut self, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>> {
        let softmax = &self.network.softmax;
        let used = match tail {
            Some(tail) => softmax.tails[tail].products().collect(),
            None => vec![softmax.head],
        };
        for weights in used {
            self.parameter_sets[weights].prepare(&self.cores, &self.arena.meter, None)?;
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
