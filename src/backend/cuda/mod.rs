//! The CUDA backend.
//!
//! A batch is laid out in rows (`layout`), and its rounded shape selects a plan (`plan`): launches of the kernels in
//! `kernels/` over one arena. The plan is captured as a graph, which then runs every batch of that shape (`runner`)
//! from one small upload (`upload`).

mod abi;
mod arena;
mod blocks;
mod branches;
mod cost;
mod device;
mod driver;
mod guest;
mod kernels;
mod layout;
mod nccl;
mod packing;
mod parameters;
mod parts;
mod peak;
mod plan;
mod preview;
mod reducer;
mod rehearsal;
mod runner;
mod scoring;
mod stacks;
mod states;
mod tails;
mod target;
mod tiles;
mod timing;
mod upload;

use std::collections::VecDeque;
use std::sync::Arc;

use abi::{Report, StatePair, padded};
use blocks::Blocks;
pub(crate) use device::{ARCHITECTURES, Gpu, device_count, survey};
pub(crate) use guest::{Guest, OperationPlacement};
use layout::{Layout, Task};
pub(crate) use nccl::probe as probe_nccl;
use packing::Packing;
use parameters::{MOST_MISSED_UPDATES, Parameters};
use plan::{Context, plan_without_device};
pub use preview::{Preview, preview};
use reducer::Reducer;
use runner::Runner;
use scoring::ScoringQueue;
use states::{StateLayout, StatePool, address_of};
#[cfg(test)]
pub(crate) use target::h100;
use upload::Contents;

use super::profile::{KernelSamples, KernelTime, Selection};
use super::tuning::{Card, Tuning};
use super::{Backend, Carried, DeviceInfo, Learn, Optimizer, PendingScores, StepReport, Store};
use crate::data::Batch;
use crate::error::{Error, Result, ensure};
use crate::ranks::Team;
use crate::tape::{Network, WeightsId};
use crate::tensor::Field;

struct Cuda {
    // It comes first, so that its graphs are dropped before the parameters that they name.
    runner: Runner,
    model: Resident,
    pool: Arc<StatePool>,
    /// The mailboxes of the training passes that are on the device, oldest first.
    in_flight: VecDeque<usize>,
    /// Older passes that have not been collected.
    finished: VecDeque<StepReport>,
    scoring: ScoringQueue,
}

/// A network on a GPU.
struct Resident {
    gpu: Gpu,
    network: Arc<Network>,
    parameters: Parameters,
    states: StateLayout,
    blocks: Blocks,
}

pub(super) fn open(gpu: Gpu, network: Arc<Network>) -> Result<Box<dyn Backend>> {
    let stream = gpu.stream.clone();
    let states = StateLayout::new(&network);
    let blocks = Blocks::new(&network, &gpu.target);
    Ok(Box::new(Cuda {
        runner: Runner::new(stream.clone())?,
        pool: StatePool::new(stream.clone(), states.bytes),
        model: Resident { parameters: Parameters::new(stream, &network)?, gpu, network, states, blocks },
        in_flight: VecDeque::new(),
        finished: VecDeque::new(),
        scoring: ScoringQueue::default(),
    }))
}

/// The size of the parameter store while training.
pub(super) fn parameter_bytes(network: &Network, optimizer: Optimizer) -> usize {
    let packing = Packing::new(network);
    parameters::scoring_bytes(&packing).iter().sum::<usize>() + parameters::training_bytes(&packing, optimizer)
}

/// The size of an arena that any of `batches` fits in.
pub(super) fn pass_bytes(gpu: &Gpu, network: &Network, batches: &[Batch], learn: Option<&Learn>) -> usize {
    let blocks = Blocks::new(network, &gpu.target);
    let lay_out = |batch| Layout::new(network, &gpu.target, &blocks, batch, Task::new(batch, learn), false);
    let widen = |first: Layout, next: Layout| Layout { shape: first.shape.union(next.shape), ..first };
    let Some(largest) = batches.iter().map(lay_out).reduce(widen) else { return 0 };
    let (plan, _) = plan_without_device(network, &gpu.target, &largest);
    plan.arena_bytes
}

impl Resident {
    fn context(&self) -> Context<'_> {
        let Parameters { packing, stacks, addresses, .. } = &self.parameters;
        Context {
            network: &self.network,
            packing,
            states: &self.states,
            target: &self.gpu.target,
            stacks,
            addresses: *addresses,
            mailbox: None,
            lists_candidates: false,
        }
    }
}

impl Cuda {
    /// Brings the parameter store up to date for `task`, and lays the batch out.
    fn prepare(&mut self, batch: &Batch, task: Task, has_states: bool) -> Result<Layout> {
        // A plan that learns has its own words catch up.
        if !task.learns() || self.model.parameters.lag == MOST_MISSED_UPDATES {
            self.catch_up()?;
        }
        let Resident { gpu, parameters, network, blocks, .. } = &mut self.model;
        gpu.stream.bind()?;
        parameters.lag += usize::from(task.optimizer().is_some());
        if task.learns() {
            parameters.prepare_to_train(task.optimizer().unwrap_or_default())?;
        }
        if std::mem::take(&mut parameters.stale) {
            let pack = [plan::pack_launch(&parameters.packing, parameters.addresses)];
            self.runner.kernels.prepare(&pack)?[0].enqueue(&gpu.stream, false)?;
        }
        Ok(Layout::new(network, &gpu.target, blocks, batch, task, has_states))
    }

    /// Binds the device, and makes up for every update that the embeddings have missed.
    fn catch_up(&mut self) -> Result<()> {
        let Resident { gpu, parameters, .. } = &mut self.model;
        gpu.stream.bind()?;
        if std::mem::take(&mut parameters.lag) > 0 {
            let catch_up = [plan::catch_up_launch(&parameters.packing, parameters.addresses)];
            self.runner.kernels.prepare(&catch_up)?[0].enqueue(&gpu.stream, false)?;
        }
        Ok(())
    }

    /// Starts scoring or learning, and replaces `states` with those that the batch will leave.
    fn start(
        &mut self,
        batch: &Batch,
        states: &mut [Option<Carried>],
        learn: Option<&Learn>,
        mailbox: usize,
    ) -> Result<Layout> {
        let mut layout = self.prepare(batch, Task::new(batch, learn), !states.is_empty())?;
        let updates = learn.is_some_and(|learn| learn.update.is_some());
        if updates && let Some(reducer) = &self.runner.reducer {
            layout.shape = reducer.common_shape(layout.shape)?;
        }
        let next = states.iter().map(|_| self.pool.take()).collect::<Result<Vec<_>>>()?;
        let pair = |(from, to): (&Option<Carried>, &Carried)| StatePair {
            from: from.as_ref().map_or(0, address_of),
            to: address_of(to),
        };
        let pairs: Vec<StatePair> = states.iter().zip(&next).map(pair).collect();
        let contents = Contents { network: &self.model.network, batch, layout: &layout, learn, states: &pairs };
        self.runner.start(self.model.context(), &contents, mailbox)?;
        for (state, next) in states.iter_mut().zip(next) {
            *state = Some(next);
        }
        Ok(layout)
    }

    fn finish_oldest(&mut self) -> Result<()> {
        let mailbox = self.in_flight.pop_front().expect("each collect has its submit");
        self.model.gpu.stream.bind()?;
        let result = self.runner.result(mailbox)?;
        let report: Report = bytemuck::pod_read_unaligned(&result[..size_of::<Report>()]);
        self.finished.push_back(StepReport {
            loss: report.loss,
            grad_norm: report.grad_norm.into(),
            applied: report.applied != 0,
        });
        Ok(())
    }
}

impl Backend for Cuda {
    fn info(&self) -> DeviceInfo {
        self.model.gpu.info.clone()
    }

    fn read(&mut self, store: Store, weights: WeightsId, field: Field) -> Result<Vec<f32>> {
        self.catch_up()?;
        self.model.parameters.read(store, weights, &self.model.network.weights[weights], field)
    }

    fn write(&mut self, store: Store, weights: WeightsId, field: Field, values: &[f32]) -> Result<()> {
        self.catch_up()?;
        self.model.parameters.write(store, weights, &self.model.network.weights[weights], field, values)
    }

    fn set_updates(&mut self, updates: u64) -> Result<()> {
        self.catch_up()?;
        self.model.parameters.set_updates(updates)
    }

    fn start_scoring(&mut self, batch: &Batch, states: &mut [Option<Carried>]) -> Result<PendingScores> {
        self.model.gpu.stream.bind()?;
        let mailbox = self.scoring.free_mailbox(&mut self.runner)?;
        let layout = self.start(batch, states, None, mailbox)?;
        Ok(self.scoring.push(mailbox, batch, &layout))
    }

    fn wait_for(&mut self, scores: &PendingScores) -> Result<()> {
        self.model.gpu.stream.bind()?;
        self.scoring.wait_for(scores, &mut self.runner)
    }

    fn cluster_logprobs(&mut self, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>> {
        let mut batch = Batch::new();
        // Each state gets a segment of one token, whose word and target do not matter.
        for _ in states {
            batch.push_at(0, &[0], &[0]);
        }
        let layout = self.prepare(&batch, Task::Distribution { tail }, true)?;
        let pairs: Vec<StatePair> = states.iter().map(|state| StatePair { from: address_of(state), to: 0 }).collect();
        let network = &*self.model.network;
        let contents = Contents { network, batch: &batch, layout: &layout, learn: None, states: &pairs };
        let mailbox = self.scoring.free_mailbox(&mut self.runner)?;
        let logits = self.runner.start(self.model.context(), &contents, mailbox)?.logits;

        let words = match tail {
            Some(tail) => network.softmax.tails[tail].words,
            None => network.softmax.head,
        };
        let entries = network.weights[words].width;
        let logits = self.model.gpu.stream.download::<f32>(logits, states.len() * padded(entries))?;
        let log_sums: &[f32] = bytemuck::cast_slice(self.runner.result(mailbox)?);
        let mut logprobs = Vec::with_capacity(states.len() * entries);
        for (row, log_sum) in logits.chunks(padded(entries)).zip(log_sums) {
            logprobs.extend(row[..entries].iter().map(|logit| logit - log_sum));
        }
        Ok(logprobs)
    }

    fn export_state(&mut self, state: &Carried) -> Result<Vec<u8>> {
        self.model.gpu.stream.bind()?;
        self.model.gpu.stream.download(address_of(state), self.model.states.bytes)
    }

    fn import_state(&mut self, bytes: &[u8]) -> Result<Carried> {
        let expected = self.model.states.bytes;
        ensure!(bytes.len() == expected, "a state of this model has {expected} bytes, not {}", bytes.len());
        self.model.gpu.stream.bind()?;
        let state = self.pool.take()?;
        self.model.gpu.stream.upload(address_of(&state), bytes)?;
        Ok(state)
    }

    fn submit(&mut self, batch: &Batch, states: &mut [Option<Carried>], learn: &Learn) -> Result<()> {
        // Two passes can be on the device, each on a mailbox of its own.
        if self.in_flight.len() == 2 {
            self.finish_oldest()?;
        }
        let mailbox = self.in_flight.back().map_or(0, |busy| 1 - busy);
        self.start(batch, states, Some(learn), mailbox)?;
        self.in_flight.push_back(mailbox);
        Ok(())
    }

    fn join(&mut self, team: &Arc<Team>) -> Result<()> {
        // Any batch has the same all-reduces. Rehearsing them spoils only gradients, which the first pass replaces.
        let mut batch = Batch::new();
        batch.push_at(0, &[0], &[0]);
        let task = Task::Learn { dropout: false, accumulate: false, update: Some(Optimizer::Nesterov) };
        let mut layout = self.prepare(&batch, task, false)?;
        self.catch_up()?;
        layout.shape.reduces = true;
        let (plan, _) = self.runner.plan(self.model.context(), &layout)?;

        let Resident { gpu, parameters, network, .. } = &mut self.model;
        parameters.share_out(network, team);
        parameters.stale = true;
        let _limit = team.limit_wait()?;
        let mut connect = || {
            let reducer = self.runner.reducer.insert(Reducer::join(team.clone(), gpu.stream.clone(), &gpu.target)?);
            reducer.rehearse(&plan.collectives)?;
            reducer.broadcast(parameters.addresses.values, parameters.packing.values)
        };
        connect().map_err(reducer::mention_hidden_gpus)
    }

    fn collect(&mut self) -> Result<StepReport> {
        if self.finished.is_empty() {
            self.finish_oldest()?;
        }
        Ok(self.finished.pop_front().expect("just finished"))
    }

    fn launches(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<Vec<KernelTime>> {
        let layout = self.prepare(batch, Task::new(batch, learn), false)?;
        let context = Context { lists_candidates: true, ..self.model.context() };
        let launches = plan::plan(context, &layout, plan::NOWHERE).launches;
        Ok(launches.into_iter().map(|launch| launch.description).collect())
    }

    fn profile(&mut self, batch: &Batch, learn: Option<&Learn>) -> Result<Vec<KernelTime>> {
        let layout = self.prepare(batch, Task::new(batch, learn), false)?;
        let contents = Contents { network: &self.model.network, batch, layout: &layout, learn, states: &[] };
        let plan = self.runner.plan(self.model.context(), &layout)?;
        timing::profile(&self.model.gpu.stream, &mut self.runner.kernels, plan, &contents)
    }

    fn time_kernels(
        &mut self,
        batch: &Batch,
        learn: Option<&Learn>,
        chosen: Selection,
        repeats: usize,
    ) -> Result<Vec<KernelSamples>> {
        let layout = self.prepare(batch, Task::new(batch, learn), false)?;
        let contents = Contents { network: &self.model.network, batch, layout: &layout, learn, states: &[] };
        timing::time_kernels(&self.model.gpu.stream, &mut self.runner, self.model.context(), &contents, chosen, repeats)
    }

    fn launched_kernels(&self) -> Vec<String> {
        self.runner.kernels.names()
    }

    fn variants(&self) -> Vec<&'static str> {
        self.model.gpu.target.tiles().map(|tile| tile.name).collect()
    }

    fn card(&self) -> Option<&Card> {
        Some(&self.model.gpu.card)
    }

    fn tuning(&self) -> Option<&Arc<Tuning>> {
        self.model.gpu.target.tuning.as_ref()
    }

    fn follow(&mut self, table: Arc<Tuning>) -> Result<()> {
        let Gpu { card, target, .. } = &mut self.model.gpu;
        target.check(&table, card).map_err(Error::Invalid)?;
        target.tuning = Some(table);
        self.runner.forget_graphs();
        Ok(())
    }

    fn peak_bytes(&self) -> usize {
        self.model.parameters.bytes() + self.runner.arena_bytes() + self.pool.bytes()
    }
}
