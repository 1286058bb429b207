//! Turns a program into a list of launches over an arena. It touches no device, so plans can be inspected anywhere.

mod bottleneck;
mod branches;
mod conv;
mod embedding;
mod lstm;
mod narrow_tail;
mod product;
mod reduce;
mod softmax;
#[cfg(test)]
mod tests;
mod update;

use std::collections::HashMap;

pub use reduce::{Reductions, reserved_sms};
pub use update::pack_launch;

use super::abi::{self, ActivateArgs, Address, BackpropArgs, Matrix, RowKeys, padded};
use super::arena::Arena;
use super::driver::Grid;
use super::kernels::{Kernel, Launch};
use super::layout::{History, Layout, Shape, Task};
use super::packing::Packing;
use super::parameters::Addresses;
use super::parts::Parts;
use super::states::StateLayout;
use super::target::Target;
use super::upload::{Count, Region, Upload};
use crate::backend::profile::{KernelTime, Pass, Work};
use crate::backend::tuning::LaunchKey;
use crate::tape::program::{Backprop, Buffer, Emit, Goal, Program, Step};
use crate::tape::{MAX_TAILS, Network, WeightsId};

/// What all of an engine's plans are made from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub network: &'a Network,
    pub packing: &'a Packing,
    pub states: &'a StateLayout,
    pub target: &'a Target,
    pub addresses: Addresses,
    /// Whether each launch's description is to list the other ways to run it.
    pub lists_candidates: bool,
}

pub struct Plan {
    pub launches: Vec<Launch>,
    pub reductions: Reductions,
    pub arena_bytes: usize,
    pub io: PlanIo,
}

/// What the host needs to feed a plan and read its results.
#[derive(Clone)]
pub struct PlanIo {
    /// It lies at the start of the arena.
    pub upload: Upload,
    /// For the head, then every tail.
    pub parts: [Parts; 1 + MAX_TAILS],
    /// One log-probability per row, a `Report`, or a distribution's log-sums.
    pub result: Address,
    pub result_bytes: usize,
    /// A distribution's f32 logits.
    pub logits: Address,
}

/// The rows that a kernel runs over.
#[derive(Clone, Copy)]
struct Rows {
    span: Address,
    capacity: usize,
    /// What tiles are chosen for.
    typical: usize,
    /// This batch's rows, and those of them that hold a token. They only describe the work: no launch depends on them.
    live: usize,
    tokens: usize,
}

struct Planner<'a> {
    context: Context<'a>,
    layout: &'a Layout,
    shape: Shape,
    program: Program,
    arena: Arena,
    upload_at: Address,
    io: PlanIo,
    launches: Vec<Launch>,
    reductions: Reductions,
    branches: branches::Branches,
    /// Takes the place of the context's target once a reduction has started.
    beside_nccl: &'a Target,
    buffers: Vec<Matrix>,
    /// Freed when the current step has been planned.
    scratch: Vec<Address>,
    lstms: HashMap<WeightsId, lstm::Saved>,
}

/// Any batch of `layout`'s shape can run the result, in an arena at `base`.
pub fn plan(context: Context, layout: &Layout, base: Address) -> Plan {
    let shape = layout.shape;
    let goal = match shape.task {
        Task::Learn { dropout, .. } => Goal::Learn { dropout },
        _ => Goal::Score,
    };
    let (program, upload, mut arena) = (Program::new(context.network, goal), Upload::new(&shape), Arena::new(base));
    let upload_at = arena.take(upload.bytes);
    let result_bytes = if shape.task.learns() { size_of::<abi::Report>() } else { 4 * shape.rows };
    let io = PlanIo { upload, parts: [Parts::Fixed(1); _], result: arena.take(result_bytes), result_bytes, logits: 0 };
    let buffers = vec![Matrix::default(); program.buffers.len()];
    let (launches, reductions, scratch, lstms) = Default::default();
    let sm_count = (context.target.sm_count - reserved_sms(context.target)).max(1);
    let beside_nccl = &Target { sm_count, ..context.target.clone() };
    let mut planner = Planner {
        context,
        layout,
        shape,
        program,
        arena,
        upload_at,
        io,
        launches,
        reductions,
        branches: branches::Branches::default(),
        beside_nccl,
        buffers,
        scratch,
        lstms,
    };
    match shape.task {
        Task::Distribution { tail } => planner.distribution(tail),
        _ => planner.steps(),
    }
    if let Task::Learn { update, .. } = shape.task {
        planner.end_pass(update);
    }
    Plan {
        arena_bytes: planner.arena.bytes(),
        launches: planner.launches,
        reductions: planner.reductions,
        io: planner.io,
    }
}

impl Planner<'_> {
    fn steps(&mut self) {
        let (steps, last_uses) = (self.program.steps.clone(), self.program.last_uses());
        let mut next = 0;
        while next < steps.len() {
            let first = next;
            if let Some(block) = self.layout.blocks.iter().find(|block| block.first_step == first) {
                next += block.layers.len();
                self.allocate_results(&steps[next - 1]);
                self.bottleneck(block);
            } else {
                next += 1;
                self.allocate_results(&steps[first]);
                self.step(&steps[first]);
            }
            let dead = (0..self.buffers.len()).filter(|&buffer| (first..next).contains(&last_uses[buffer]));
            self.scratch.extend(dead.map(|buffer| self.buffers[buffer].data).filter(|&address| address != 0));
            self.scratch.drain(..).for_each(|address| self.arena.release(address));
            if self.shape.reduces {
                self.reduce_finished(&steps[next..]);
            }
        }
    }

    fn allocate_results(&mut self, step: &Step) {
        for buffer in step.writes() {
            let shape = self.program.buffers[buffer];
            self.buffers[buffer] = self.matrix(self.shape.rows, shape.parts * padded(shape.width));
        }
    }

    fn step(&mut self, step: &Step) {
        match *step {
            Step::Embed { table, emit } => self.embed(table, &emit),
            Step::Conv { input, weights, gate, preactivations, emit } => {
                self.conv(input, weights, gate, preactivations, &emit);
            }
            Step::Lstm { input, weights, emit } => self.lstm(input, weights, &emit),
            Step::Pointwise { input, emit } => {
                self.pointwise_forward(self.batch_rows(), self.buffers[input], 0, self.activate(&emit));
            }
            Step::Softmax { input, backprop } => self.softmax(input, backprop.as_ref()),
            Step::ConvBackward { gradient, input, weights, backprop } => {
                let (rows, backprop) = (self.batch_rows(), self.backprop(&backprop));
                self.backward_products(weights, rows, self.buffers[gradient], self.buffers[input], backprop);
            }
            Step::LstmBackward { gradient, weights, backprop, .. } => self.lstm_backward(gradient, weights, &backprop),
            Step::PointwiseBackward { gradient, backprop } => {
                self.pointwise_backward(self.buffers[gradient], 0, self.backprop(&backprop));
            }
            Step::EmbedBackward { gradient, table } => self.embed_backward(gradient, table),
        }
    }

    /// Adds a launch to the current branch, and returns its description.
    fn push(
        &mut self,
        kernel: Kernel,
        grid: impl Into<Grid>,
        layer: Option<WeightsId>,
        pass: Pass,
        work: Work,
    ) -> &mut KernelTime {
        let layer = layer.map_or("", |id| &self.context.network.weights[id].name);
        let waits_for = self.branches.take_dependencies();
        // The driver documents the overlap only with the kernel in front on the same stream. The first launch follows a
        // copy instead. Beside NCCL, a kernel that starts early would sit on the SMs that are left to it.
        let follows_own_kernel = !self.launches.is_empty() && waits_for.is_empty();
        let description = KernelTime {
            dependent: self.context.target.dependent_launch && follows_own_kernel && !self.shape.reduces,
            branch: self.branches.current,
            ..KernelTime::new(kernel.name(), layer, pass, work)
        };
        &mut self.launches.push_mut(Launch { kernel, grid: grid.into(), waits_for, description }).description
    }

    /// What a tuning table knows a launch by.
    fn key(&self, kernel: &str, weights: WeightsId, rows: Rows) -> LaunchKey {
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
    fn grid(&self, jobs: usize, blocks_per_sm: usize) -> usize {
        jobs.min(self.context.target.sm_count * blocks_per_sm)
    }

    fn matrix(&mut self, rows: usize, width: usize) -> Matrix {
        Matrix::new(self.arena.take(Matrix::new(0, rows, width).bytes()), rows, width)
    }

    fn scratch_matrix(&mut self, rows: usize, width: usize) -> Matrix {
        Matrix::new(self.scratch_bytes(Matrix::new(0, rows, width).bytes()), rows, width)
    }

    fn scratch_bytes(&mut self, bytes: usize) -> Address {
        let address = self.arena.take(bytes);
        self.scratch.push(address);
        address
    }

    fn uploaded<T: bytemuck::Pod>(&self, region: impl Fn(&Upload) -> Region<T>, index: usize) -> Address {
        region(&self.io.upload).address(self.upload_at, index)
    }

    fn span(&self, count: Count) -> Address {
        self.uploaded(|upload| upload.spans, count as usize)
    }

    fn settings(&self) -> Address {
        self.uploaded(|upload| upload.settings, 0)
    }

    fn batch_rows(&self) -> Rows {
        let (capacity, live, tokens) = (self.shape.rows, self.layout.live_rows, self.layout.tokens);
        Rows { span: self.span(Count::Rows), capacity, typical: capacity, live, tokens }
    }

    fn has_states(&self) -> bool {
        self.shape.history != History::Zeros
    }

    fn accumulates(&self) -> bool {
        matches!(self.shape.task, Task::Learn { accumulate: true, .. })
    }

    fn optional(&self, buffer: Option<Buffer>) -> Matrix {
        buffer.map_or_else(Matrix::default, |buffer| self.buffers[buffer])
    }

    fn row_keys(&self, site: Option<u32>) -> RowKeys {
        let site = site.map_or(-1, |site| site as i32);
        RowKeys { keys: self.uploaded(|upload| upload.keys, 0), settings: self.settings(), site }
    }

    /// An epilogue without a gate.
    fn activate(&self, emit: &Emit) -> ActivateArgs {
        ActivateArgs {
            rows: self.row_keys(emit.dropped.map(|dropped| dropped.site)),
            skip: self.optional(emit.residual.map(|residual| residual.skip)),
            scale: emit.residual.map_or(1.0, |residual| residual.scale),
            plain: self.optional(emit.plain),
            dropped: self.optional(emit.dropped.map(|dropped| dropped.buffer)),
            ..ActivateArgs::default()
        }
    }

    fn backprop(&self, backprop: &Backprop) -> BackpropArgs {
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

const EVERY_ROW: RowKeys = RowKeys { keys: 0, settings: 0, site: -1 };

/// The forward epilogue that only stores.
fn store_into(plain: Matrix) -> ActivateArgs {
    ActivateArgs { rows: EVERY_ROW, plain, ..ActivateArgs::default() }
}

/// The backward epilogue that only stores.
fn gradient_into(sum: Matrix) -> BackpropArgs {
    BackpropArgs { rows: EVERY_ROW, scale: 1.0, sum, ..BackpropArgs::default() }
}

/// The work of a kernel that multiplies nothing.
fn traffic(bytes: usize, issued_bytes: usize) -> Work {
    Work { bytes: bytes as u64, issued_bytes: issued_bytes as u64, ..Work::default() }
}

/// The bytes in one row of each of these matrices. A null one has no columns.
fn row_bytes(matrices: &[Matrix]) -> usize {
    matrices.iter().map(|matrix| matrix.columns as usize * Matrix::ELEMENT_BYTES).sum()
}

impl ActivateArgs {
    fn row_bytes(&self) -> usize {
        row_bytes(&[self.skip, self.plain, self.dropped, self.preactivations])
    }
}

impl BackpropArgs {
    fn row_bytes(&self) -> usize {
        row_bytes(&[self.addend, self.preactivations, self.sum, self.preactivation_gradient])
    }
}
