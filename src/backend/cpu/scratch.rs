//! The sizes of each thread's scratch memory: a block's sums, and after them a weight gradient's transposed operand.

use super::memory::stride_for;
use super::simd::LANES;
use crate::tape::MAX_WIDTH;

/// The size of the largest block.
pub(super) const BLOCK_ROWS: usize = 144;
pub(super) const BLOCK_PACKETS: usize = 16;
/// The scratch memory that a block's sums take.
pub(super) const SUMS_PACKETS: usize = BLOCK_ROWS * stride_for(BLOCK_PACKETS);
const _: () = assert!(MAX_WIDTH <= SUMS_PACKETS * LANES, "the scratch must also hold a row");

/// The most steps of a weight gradient's sum that are packed at once.
pub(super) const CHUNK_STEPS: usize = 1024;
/// The distance between the rows of a transposed gradient, in packets.
pub(super) const TRANSPOSED_STRIDE: usize = stride_for(CHUNK_STEPS / LANES);
const TRANSPOSED_PACKETS: usize = BLOCK_ROWS * TRANSPOSED_STRIDE;

pub(super) const SCRATCH_PACKETS: usize = SUMS_PACKETS + TRANSPOSED_PACKETS;
