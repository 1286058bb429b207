//! The launches that only move memory, for a few tokens.

use super::planner::{Planner, traffic};
use crate::backend::cuda::abi::{Address, Matrix, RangeArgs};
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::layout::Task;
use crate::backend::profile::Pass;

/// These are as `kernels/transfer.cu` has them.
const THREADS: usize = 256;
const CHUNK_BYTES: usize = 16;
const CACHE_LINE_BYTES: usize = 128;

/// An H100's L2, and how much of it is taken to last, given that some lines are in both of its halves.
const L2_BYTES: usize = 50 << 20;
const LASTING_BYTES: usize = L2_BYTES * 3 / 4;

impl Planner<'_> {
    /// The next launch must read nothing before it waits, and the first of every program does not.
    pub(super) fn fetch_upload(&mut self, source: Address) {
        let bytes = self.io.upload.bytes;
        let args = RangeArgs { source, target: self.upload_at, count: (bytes / CHUNK_BYTES) as i32 };
        let blocks = bytes.div_ceil(THREADS * CHUNK_BYTES);
        self.push(Kernel::Transfer("upload", args), blocks, None, Pass::Forward, traffic(0, 2 * bytes));
    }

    /// The earliest fused operation from which the softmax's head would stay in L2 until it is needed. A few tokens
    /// leave the memory idle in the layers, and are bound by it in the softmax.
    pub(super) fn when_to_prefetch(&self) -> Option<usize> {
        // A smaller model stays in L2 from one batch to the next.
        let outgrows_l2 = self.context.packing.packed_values * Matrix::ELEMENT_BYTES > L2_BYTES;
        let is_sentence = self.shape.task == Task::Score && self.shape.has_few_rows();
        if !is_sentence || !self.forks(|| self.context.target.hopper && outgrows_l2) {
            return None;
        }
        let mut room = LASTING_BYTES.checked_sub(self.operand(self.context.network.softmax.head).bytes())?;
        let mut earliest = None;
        for (index, fused) in self.program.fused_ops.iter().enumerate().rev() {
            let products = fused.forward().map(|forward| forward.core.products()).unwrap_or_default();
            if products.is_empty() {
                continue;
            }
            let bytes: usize = products.into_iter().map(|weights| self.operand(weights).bytes()).sum();
            let Some(left) = room.checked_sub(bytes) else { break };
            (room, earliest) = (left, Some(index));
        }
        earliest
    }

    /// The softmax joins this branch with its own.
    pub(super) fn prefetch_head(&mut self) {
        let head = self.context.network.softmax.head;
        let weights = self.operand(head);
        let args = RangeArgs { source: weights.data, target: 0, count: (weights.bytes() / CHUNK_BYTES) as i32 };
        let blocks = weights.bytes().div_ceil(THREADS * CACHE_LINE_BYTES);
        self.aside(true, |planner| {
            planner.push(Kernel::Transfer("prefetch", args), blocks, None, Pass::Forward, traffic(0, weights.bytes()));
        });
    }
}
