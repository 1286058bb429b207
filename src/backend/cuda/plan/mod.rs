//! Turns a program into a list of launches over an arena. It touches no device, so plans can be inspected anywhere.

mod bottleneck;
mod branches;
mod buckets;
mod cluster;
mod conv;
mod embedding;
mod lstm;
mod muon;
mod narrow_tail;
mod planner;
mod product;
mod reduce;
mod softmax;
#[cfg(test)]
mod tests;
mod update;

use std::collections::HashMap;

use branches::Branches;
pub use buckets::Reductions;
use planner::Planner;
pub use planner::{Context, PlanIo};
pub use reduce::reserved_sms;
pub use update::pack_launch;

use super::abi::{Address, Matrix, Report, padded};
use super::arena::Arena;
use super::kernels::Launch;
use super::layout::{Layout, Task};
use super::packing::Packing;
use super::parameters::Addresses;
use super::parts::Parts;
use super::states::StateLayout;
use super::target::Target;
use super::upload::Upload;
use crate::tape::Network;
use crate::tape::program::{FusedOp, Program};

/// This stands in for the arena while a plan is only measured. It is not null, since that means "none".
pub const NOWHERE: Address = 1 << 20;

pub struct Plan {
    pub launches: Vec<Launch>,
    pub reductions: Reductions,
    pub arena_bytes: usize,
    pub io: PlanIo,
}

/// Any batch of `layout`'s shape can run the result, in an arena at `base`.
pub fn plan(context: Context, layout: &Layout, base: Address) -> Plan {
    let shape = layout.shape;
    let program = Program::new(context.network, shape.task.goal());
    let upload = Upload::new(&shape);
    let mut arena = Arena::new(base);
    let upload_at = arena.take(upload.bytes);
    let result_bytes = if shape.task.learns() { size_of::<Report>() } else { 4 * shape.rows };
    let result = arena.take(result_bytes);
    let io = PlanIo { upload, parts: [Parts::Fixed(1); _], result, result_bytes, logits: 0 };
    let buffers = vec![Matrix::default(); program.buffers.len()];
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
        launches: Vec::new(),
        reductions: Reductions::default(),
        branches: Branches::default(),
        beside_nccl,
        buffers,
        scratch: Vec::new(),
        lstms: HashMap::new(),
    };
    match shape.task {
        Task::Distribution { tail } => planner.distribution(tail),
        Task::Advance | Task::Score => planner.whole_program(),
        Task::Learn { update, .. } => {
            planner.whole_program();
            planner.end_pass(update);
        }
    }
    Plan {
        arena_bytes: planner.arena.bytes(),
        launches: planner.launches,
        reductions: planner.reductions,
        io: planner.io,
    }
}

/// A plan that can be measured and listed, but not run.
pub fn plan_without_device(network: &Network, target: &Target, layout: &Layout) -> (Plan, Packing) {
    let packing = Packing::new(network);
    let states = StateLayout::new(network);
    let addresses = Addresses::default();
    let context = Context { network, packing: &packing, states: &states, target, addresses, lists_candidates: false };
    (plan(context, layout, NOWHERE), packing)
}

impl Planner<'_> {
    fn whole_program(&mut self) {
        let fused_ops = self.program.fused_ops.clone();
        let last_uses = self.program.last_uses();
        let mut next = 0;
        while next < fused_ops.len() {
            let first = next;
            if let Some(block) = self.layout.blocks.iter().find(|block| block.first_op == first) {
                next += block.layers.len();
                // Only the last layer's results reach memory.
                self.allocate_results(&fused_ops[next - 1]);
                self.bottleneck(block);
            } else {
                next += 1;
                self.allocate_results(&fused_ops[first]);
                self.fused_op(&fused_ops[first]);
            }
            for address in self.scratch.drain(..) {
                self.arena.release(address);
            }
            for (buffer, last_use) in self.buffers.iter().zip(&last_uses) {
                // The buffers inside a block were never allocated.
                if (first..next).contains(last_use) && buffer.data != 0 {
                    self.arena.release(buffer.data);
                }
            }
            if self.shape.reduces {
                self.reduce_finished(&fused_ops[next..]);
            }
        }
    }

    fn allocate_results(&mut self, fused: &FusedOp) {
        for buffer in fused.writes() {
            let shape = self.program.buffers[buffer];
            self.buffers[buffer] = self.matrix(self.shape.rows, shape.parts * padded(shape.width));
        }
    }

    fn fused_op(&mut self, fused: &FusedOp) {
        match *fused {
            FusedOp::Embed { table, emit } => self.embed(table, &emit),
            FusedOp::Conv { input, weights, gate, preactivations, emit } => {
                self.conv(input, weights, gate, preactivations, &emit);
            }
            FusedOp::Lstm { input, weights, emit } => self.lstm(input, weights, &emit),
            FusedOp::Pointwise { input, emit } => {
                self.pointwise_forward(self.batch_rows(), self.buffers[input], 0, self.activate(&emit));
            }
            FusedOp::Softmax { input, backprop } => self.softmax(input, backprop.as_ref()),
            FusedOp::ConvBackward { gradient, input, weights, backprop } => {
                let rows = self.batch_rows();
                let backprop = self.backprop(&backprop);
                self.backward_products(weights, rows, self.buffers[gradient], self.buffers[input], backprop);
            }
            FusedOp::LstmBackward { gradient, weights, backprop, .. } => {
                self.lstm_backward(gradient, weights, &backprop)
            }
            FusedOp::PointwiseBackward { gradient, backprop } => {
                self.pointwise_backward(self.buffers[gradient], 0, self.backprop(&backprop));
            }
            FusedOp::EmbedBackward { gradient, table } => self.embed_backward(gradient, table),
        }
    }
}
