//! Turns a program into a list of launches over an arena. It touches no device, so plans can be inspected anywhere.

mod bottleneck;
#[cfg(test)]
mod branch_tests;
mod branches;
mod buckets;
mod cluster;
mod conv;
mod embedding;
mod lstm;
mod muon;
mod narrow_tail;
mod operation;
mod planner;
mod product;
mod reduce;
mod scan;
mod softmax;
#[cfg(test)]
mod tests;
mod transfer;
mod update;

use std::collections::HashMap;

use branches::Branches;
pub use buckets::Collective;
pub use operation::{Stretch, plan_operation};
use planner::Planner;
pub use planner::{Context, MailboxAddresses, PlanIo};
pub use reduce::reserved_sms;
pub use update::{catch_up_launch, pack_launch};

use super::abi::{Address, Matrix, padded};
use super::arena::Arena;
use super::kernels::Launch;
use super::layout::{Layout, Task};
use super::packing::Packing;
use super::parameters::Addresses;
use super::parts::Parts;
use super::stacks::Stacks;
use super::states::StateLayout;
use super::target::Target;
use super::upload::Upload;
use crate::tape::Network;
use crate::tape::program::{Backward, Buffer, Core, Forward, FusedOp, Program};

/// This stands in for the arena while a plan is only measured. It is not null, since that means "none".
pub const NOWHERE: Address = 1 << 20;

pub struct Plan {
    pub launches: Vec<Launch>,
    pub collectives: Vec<Collective>,
    pub arena_bytes: usize,
    pub io: PlanIo,
}

/// Any batch of `layout`'s shape can run the result, in an arena at `base`.
pub fn plan(context: Context, layout: &Layout, base: Address) -> Plan {
    let shape = layout.shape;
    let sm_count = (context.target.sm_count - reserved_sms(context.target)).max(1);
    let beside_nccl = &Target { sm_count, ..context.target.clone() };
    let program = Program::new(context.network, shape.task.goal());
    let mut planner = Planner { beside_nccl, ..Planner::new(context, layout, program, base) };
    if let Some(mailbox) = context.mailbox.filter(|_| planner.io.uses_mailbox) {
        planner.fetch_upload(mailbox.upload);
    }
    match shape.task {
        Task::Distribution { tail } => planner.distribution(tail),
        Task::Advance | Task::Score => planner.whole_program(),
        Task::Learn { update, .. } => {
            planner.whole_program();
            planner.end_pass(update);
        }
    }
    planner.finish()
}

/// A plan that can be measured and listed, but not run.
pub fn plan_without_device(network: &Network, target: &Target, layout: &Layout) -> (Plan, Packing) {
    let packing = Packing::new(network);
    let states = StateLayout::new(network);
    let context = Context {
        network,
        packing: &packing,
        states: &states,
        target,
        stacks: &Stacks::new(network, &packing, 0, 1),
        addresses: Addresses::default(),
        mailbox: Some(MailboxAddresses { upload: NOWHERE, result: NOWHERE }),
        lists_candidates: false,
    };
    (plan(context, layout, NOWHERE), packing)
}

impl<'a> Planner<'a> {
    fn new(context: Context<'a>, layout: &'a Layout, program: Program, base: Address) -> Planner<'a> {
        let shape = layout.shape;
        let upload = Upload::new(&shape);
        let mut arena = Arena::new(base);
        let upload_at = arena.take(upload.bytes);
        // Training's kernels also read their result, which the host's memory would be slow for.
        let mailbox = context.mailbox.filter(|_| shape.has_few_rows() && !shape.task.learns());
        let result = mailbox.map_or_else(|| arena.take(shape.result_bytes()), |mailbox| mailbox.result);
        Planner {
            context,
            layout,
            shape,
            buffers: vec![Matrix::default(); program.buffers.len()],
            program,
            arena,
            upload_at,
            io: PlanIo { upload, parts: [Parts::Fixed(1); _], result, uses_mailbox: mailbox.is_some(), logits: 0 },
            launches: Vec::new(),
            collectives: Vec::new(),
            reduced_values: 0,
            branches: Branches::default(),
            beside_nccl: context.target,
            scratch: Vec::new(),
            scan_memories: HashMap::new(),
            lstms: HashMap::new(),
            kept_logprobs: None,
            loss_weights: None,
        }
    }

    fn finish(self) -> Plan {
        Plan { arena_bytes: self.arena.bytes(), launches: self.launches, collectives: self.collectives, io: self.io }
    }

    fn whole_program(&mut self) {
        let fused_ops = self.program.fused_ops.clone();
        let last_uses = self.program.last_uses();
        let mut prefetch_at = self.when_to_prefetch();
        let mut next = 0;
        while next < fused_ops.len() {
            let first = next;
            if prefetch_at.take_if(|at| *at <= first).is_some() {
                self.prefetch_head();
            }
            let block = self.layout.blocks.iter().find(|block| block.first_op == first);
            if let Some((block, fusion)) = block.zip(self.shape.fusion) {
                next += block.layers.len();
                // Only the last layer's results reach memory.
                self.allocate_results(&fused_ops[next - 1]);
                self.bottleneck(block, fusion);
            } else {
                next += 1;
                self.allocate_results(&fused_ops[first]);
                self.fused_op(&fused_ops[first]);
            }
            let mut dead = std::mem::take(&mut self.scratch);
            for (buffer, last_use) in self.buffers.iter().zip(&last_uses) {
                // The buffers inside a block were never allocated.
                if (first..next).contains(last_use) && buffer.data != 0 {
                    dead.push(buffer.data);
                }
            }
            dead.into_iter().for_each(|address| self.release(address));
            if self.shape.reduces {
                self.reduce_finished(&fused_ops[next..]);
            }
        }
    }

    fn allocate_results(&mut self, fused: &FusedOp) {
        fused.writes().into_iter().for_each(|buffer| self.allocate(buffer));
    }

    fn allocate(&mut self, buffer: Buffer) {
        let shape = self.program.buffers[buffer];
        self.buffers[buffer] = self.matrix(self.shape.rows, shape.parts * padded(shape.width));
    }

    fn fused_op(&mut self, fused: &FusedOp) {
        match *fused {
            FusedOp::Forward(forward) => self.forward_op(forward),
            FusedOp::Softmax { input, backprop } => self.softmax(input, backprop.as_ref()),
            FusedOp::Backward(backward) => self.backward_op(backward),
        }
    }

    fn forward_op(&mut self, Forward { core, emit }: Forward) {
        match core {
            Core::Embed { table } => self.embed(table, &emit),
            Core::Conv { input, weights, gate, preactivations } => {
                self.conv(input, weights, gate, preactivations, &emit)
            }
            Core::Scan { input, weights, gate } => self.scan(input, weights, gate, &emit),
            Core::Lstm { input, weights } => self.lstm(input, weights, &emit),
            Core::Pointwise { input } => {
                self.pointwise_forward(self.batch_rows(), self.buffers[input], 0, self.activate(&emit));
            }
        }
    }

    fn backward_op(&mut self, backward: Backward) {
        match backward {
            Backward::Embed { gradient, table } => self.embed_backward(gradient, table),
            Backward::Conv { gradient, input, weights, backprop } => {
                let rows = self.batch_rows();
                let backprop = self.backprop(&backprop);
                self.backward_products(weights, rows, self.buffers[gradient], self.buffers[input], backprop);
            }
            Backward::Scan { gradient, input, weights, gate, result } => {
                self.scan_backward(gradient, input, weights, gate, result)
            }
            Backward::Lstm { gradient, weights, backprop, .. } => self.lstm_backward(gradient, weights, &backprop),
            Backward::Pointwise { gradient, backprop } => {
                self.pointwise_backward(self.buffers[gradient], 0, self.backprop(&backprop));
            }
        }
    }
}
