//! A plan while it is being made, and what the files of all operations use to add launches to it.

use std::collections::HashMap;

use super::branches::Branches;
use super::buckets::Collective;
use crate::backend::cuda::abi::{ActivateArgs, Address, BackpropArgs, Matrix, RowKeys};
use crate::backend::cuda::arena::Arena;
use crate::backend::cuda::driver::Grid;
use crate::backend::cuda::kernels::{Kernel, Launch};
use crate::backend::cuda::layout::{History, Layout, PlanShape, Task};
use crate::backend::cuda::packing::Packing;
use crate::backend::cuda::parameters::Addresses;
use crate::backend::cuda::parts::Parts;
use crate::backend::cuda::stacks::Stacks;
use crate::backend::cuda::states::StateLayout;
use crate::backend::cuda::target::Target;
use crate::backend::cuda::tiles::TICKETS;
use crate::backend::cuda::upload::{Count, Region, Upload};
use crate::backend::profile::{KernelTime, Pass, Work};
use crate::backend::tuning::LaunchKey;
use crate::tape::program::{Backprop, Buffer, Emit, Program};
use crate::tape::{MAX_TAILS, Network, WeightsId};

/// What all of an engine's plans are made from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub network: &'a Network,
    pub packing: &'a Packing,
    pub states: &'a StateLayout,
    pub target: &'a Target,
    pub stacks: &'a Stacks,
    pub addresses: Addresses,
    /// The host's end of the upload and the result, if kernels can reach it.
    pub mailbox: Option<MailboxAddresses>,
    /// Whether each launch's description is to list the other ways to run it.
    pub lists_candidates: bool,
}

#[derive(Clone, Copy)]
pub struct MailboxAddresses {
    pub upload: Address,
    pub result: Address,
}

/// What the host needs to feed a plan and read its results.
#[derive(Clone)]
pub struct PlanIo {
    /// It lies at the start of the arena.
    pub upload: Upload,
    /// How the log-sum-exp is divided for the head, then for every tail.
    pub parts: [Parts; 1 + MAX_TAILS],
    /// The result is one log-probability per row, a `Report`, or a distribution's log-sums.
    pub result: Address,
    /// Whether the plan itself reads and writes the mailbox, so that no copies go with it.
    pub uses_mailbox: bool,
    /// A distribution's f32 logits.
    pub logits: Address,
}

/// The rows that a kernel runs over.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    /// The `Span` in the upload that says which rows are live.
    pub span: Address,
    /// The most rows that any batch of this shape has.
    pub capacity: usize,
    /// The number of rows that tiles are chosen for.
    pub typical: usize,
    /// This batch's rows, and those of them that hold a token. They only describe the work: no launch depends on them.
    pub live: usize,
    pub tokens: usize,
}

pub(super) struct Planner<'a> {
    pub context: Context<'a>,
    pub layout: &'a Layout,
    pub shape: PlanShape,
    pub program: Program,
    pub arena: Arena,
    pub upload_at: Address,
    pub io: PlanIo,
    pub launches: Vec<Launch>,
    pub collectives: Vec<Collective>,
    /// The values at the end of the gradients that are in a bucket.
    pub reduced_values: usize,
    pub branches: Branches,
    /// This takes the place of the context's target once a reduction has started.
    pub beside_nccl: &'a Target,
    /// The memory of each of the program's buffers.
    pub buffers: Vec<Matrix>,
    /// Memory that is freed when the current fused operation has been planned.
    pub scratch: Vec<Address>,
    /// What each scan's forward pass leaves for its backward pass.
    pub scan_memories: HashMap<WeightsId, Address>,
    pub lstms: HashMap<WeightsId, SavedLstm>,
    /// Where a softmax that learns leaves its log-probabilities, if anything but its loss reads them.
    pub kept_logprobs: Option<Address>,
    /// What the loss of each row, and then of each slot, is multiplied by.
    pub loss_weights: Option<Address>,
}

/// What an LSTM's forward pass leaves for the backward pass, by packed row.
pub(super) struct SavedLstm {
    pub input: Matrix,
    pub preactivations: Matrix,
    /// The outputs, after one row per sequence for the initial states.
    pub outputs: Matrix,
    pub previous_cells: Address,
}

impl Planner<'_> {
    /// Adds a launch to the current branch, and returns its description.
    pub(super) fn push(
        &mut self,
        kernel: Kernel,
        grid: impl Into<Grid>,
        layer: Option<WeightsId>,
        pass: Pass,
        work: Work,
    ) -> &mut KernelTime {
        let layer = layer.map_or("", |id| &self.context.network.weights[id].name);
        let waits_for = self.branches.add(self.launches.len());
        // The driver documents the overlap only with the kernel in front on the same stream. The first launch has
        // none. Beside NCCL, a kernel that starts early would sit on the SMs that are left to it.
        let follows_own_kernel = !self.launches.is_empty() && waits_for.is_empty();
        let description = KernelTime {
            dependent: self.context.target.abilities.dependent_launch && follows_own_kernel && !self.shape.reduces,
            branch: self.branches.current,
            ..KernelTime::new(kernel.name(), layer, pass, work)
        };
        let launch = self.launches.push_mut(Launch { kernel, grid: grid.into(), waits_for, description });
        &mut launch.description
    }

    /// What a tuning table knows a launch by.
    pub(super) fn key(&self, kernel: &str, weights: WeightsId, rows: Rows) -> LaunchKey {
        let weights = &self.context.network.weights[weights];
        LaunchKey {
            task: self.shape.task.tuned_as(),
            kernel: kernel.to_owned(),
            outputs: weights.outputs(),
            inputs: weights.inputs,
            taps: weights.taps,
            rows: rows.capacity,
        }
    }

    /// The grid of a kernel that loops over `jobs`.
    pub(super) fn grid(&self, jobs: usize, blocks_per_sm: usize) -> usize {
        jobs.min(self.context.target.sm_count * blocks_per_sm)
    }

    pub(super) fn matrix(&mut self, rows: usize, width: usize) -> Matrix {
        let bytes = Matrix::new(0, rows, width).bytes();
        Matrix::new(self.arena.take(bytes), rows, width)
    }

    pub(super) fn scratch_matrix(&mut self, rows: usize, width: usize) -> Matrix {
        let bytes = Matrix::new(0, rows, width).bytes();
        Matrix::new(self.scratch_bytes(bytes), rows, width)
    }

    pub(super) fn scratch_bytes(&mut self, bytes: usize) -> Address {
        let address = self.arena.take(bytes);
        self.scratch.push(address);
        address
    }

    /// The device address of one element of an array in the upload.
    pub(super) fn uploaded<T: bytemuck::Pod>(&self, region: impl Fn(&Upload) -> Region<T>, index: usize) -> Address {
        region(&self.io.upload).address(self.upload_at, index)
    }

    pub(super) fn span(&self, count: Count) -> Address {
        self.uploaded(|upload| upload.spans, count.index())
    }

    pub(super) fn settings(&self) -> Address {
        self.uploaded(|upload| upload.settings, 0)
    }

    pub(super) fn batch_rows(&self) -> Rows {
        let capacity = self.shape.rows;
        let live = self.layout.live_rows;
        let tokens = self.layout.tokens;
        Rows { span: self.span(Count::Rows), capacity, typical: capacity, live, tokens }
    }

    pub(super) fn has_states(&self) -> bool {
        self.shape.history != History::Zeros
    }

    pub(super) fn accumulates(&self) -> bool {
        match self.shape.task {
            Task::Learn { accumulate, .. } => accumulate,
            Task::Advance | Task::Score | Task::Distribution { .. } => false,
        }
    }

    /// The matrix of `buffer`, or a null one, which makes a kernel leave that work out.
    pub(super) fn optional(&self, buffer: Option<Buffer>) -> Matrix {
        buffer.map_or_else(Matrix::default, |buffer| self.buffers[buffer])
    }

    pub(super) fn row_keys(&self, site: Option<u32>) -> RowKeys {
        let site = site.map_or(-1, |site| site as i32);
        RowKeys { keys: self.uploaded(|upload| upload.keys, 0), settings: self.settings(), site }
    }

    /// An epilogue without a gate.
    pub(super) fn activate(&self, emit: &Emit) -> ActivateArgs {
        ActivateArgs {
            rows: self.row_keys(emit.dropped.map(|dropped| dropped.site)),
            skip: self.optional(emit.residual.map(|residual| residual.skip)),
            scale: emit.residual.map_or(1.0, |residual| residual.scale),
            plain: self.optional(emit.plain),
            dropped: self.optional(emit.dropped.map(|dropped| dropped.buffer)),
            ..ActivateArgs::default()
        }
    }

    pub(super) fn backprop(&self, backprop: &Backprop) -> BackpropArgs {
        BackpropArgs {
            rows: self.row_keys(backprop.dropout),
            gate: backprop.gate.map(|gate| gate.gate.into()).unwrap_or_default(),
            addend: self.optional(backprop.addend),
            addend_rows: 0,
            scale: backprop.scale,
            preactivations: self.optional(backprop.gate.map(|gate| gate.preactivations)),
            sum: self.optional(backprop.sum),
            preactivation_gradient: self.optional(backprop.gate.map(|gate| gate.gradient)),
        }
    }
}

impl Planner<'_> {
    /// Whether to use branches, where the formula's answer is `pays`. Beside NCCL there are none: its stream is one
    /// already, and must not lose SMs to another.
    pub(super) fn forks(&self, pays: impl FnOnce() -> bool) -> bool {
        !self.shape.reduces && self.shape.branches.unwrap_or_else(pays)
    }

    /// Plans `launches` on a new side branch if `forks`, and otherwise on the main one.
    pub(super) fn aside<T>(&mut self, forks: bool, launches: impl FnOnce(&mut Self) -> T) -> T {
        if !forks {
            return launches(self);
        }
        self.branches.fork();
        let result = launches(self);
        self.branches.return_to_main();
        result
    }

    /// Later launches wait for all side branches.
    pub(super) fn join(&mut self) {
        for address in self.branches.join() {
            self.arena.release(address);
        }
    }

    /// Frees memory that the launches so far are the last to use.
    pub(super) fn release(&mut self, address: Address) {
        if let Some(free) = self.branches.release(address) {
            self.arena.release(free);
        }
    }

    /// The current branch's counters for split reductions.
    pub(super) fn tickets(&self) -> Address {
        self.context.addresses.tickets + (self.branches.current * TICKETS * size_of::<u32>()) as u64
    }
}

/// The keys of an epilogue that masks nothing.
pub(super) const EVERY_ROW: RowKeys = RowKeys { keys: 0, settings: 0, site: -1 };

/// The forward epilogue that only stores.
pub(super) fn store_into(plain: Matrix) -> ActivateArgs {
    ActivateArgs { rows: EVERY_ROW, plain, ..ActivateArgs::default() }
}

/// The backward epilogue that only stores.
pub(super) fn gradient_into(sum: Matrix) -> BackpropArgs {
    BackpropArgs { rows: EVERY_ROW, scale: 1.0, sum, ..BackpropArgs::default() }
}

/// The work of a kernel that multiplies nothing.
pub(super) fn traffic(bytes: usize, issued_bytes: usize) -> Work {
    Work { bytes: bytes as u64, issued_bytes: issued_bytes as u64, ..Work::default() }
}

/// The bytes in one row of each of these matrices. A null one has no columns.
pub(super) fn row_bytes(matrices: &[Matrix]) -> usize {
    matrices.iter().map(|matrix| matrix.columns as usize * Matrix::ELEMENT_BYTES).sum()
}

impl ActivateArgs {
    pub(super) fn row_bytes(&self) -> usize {
        row_bytes(&[self.skip, self.plain, self.dropped, self.preactivations])
    }
}

impl BackpropArgs {
    pub(super) fn row_bytes(&self) -> usize {
        row_bytes(&[self.addend, self.preactivations, self.sum, self.preactivation_gradient])
    }
}
