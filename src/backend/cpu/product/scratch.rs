//! The sizes of blocks, and each thread's scratch memory. Only the parts that a kernel touches take physical memory.

use super::arithmetic::LONGEST_STRETCH;
use super::columns::mixed_stride;
use super::toom_cook::{Algorithm, MAX_POINTS};
use crate::backend::cpu::memory::stride_for;
use crate::backend::cpu::simd::{LANES, Packet};
use crate::tape::MAX_WIDTH;

/// The largest pieces of a product that a thread takes at once.
#[derive(Clone, Copy)]
pub struct Limits {
    pub rows: usize,
    pub packets: usize,
    /// The steps of a weight gradient's sum that are packed at once.
    pub chunk_steps: usize,
}

impl Limits {
    pub const DIRECT: Limits = Limits { rows: 192, packets: 16, chunk_steps: 1024 };
    /// Each point has sums and operands of its own.
    pub const TOOM_COOK: Limits = Limits { rows: 96, packets: 8, chunk_steps: 256 };

    pub fn of(algorithm: Algorithm) -> Limits {
        match algorithm {
            Algorithm::Direct { .. } => Limits::DIRECT,
            Algorithm::ToomCook(_) => Limits::TOOM_COOK,
        }
    }

    /// The memory of one block's sums.
    pub const fn sums(self) -> usize {
        self.rows * stride_for(self.packets)
    }

    /// The memory of a block's transposed operand. A row has a packet of scales, and one to keep its stride odd.
    const fn transposed(self) -> usize {
        self.rows * (self.chunk_steps / LANES + 2)
    }
}

const SUMS: usize = MAX_POINTS * Limits::TOOM_COOK.sums();
const TRANSPOSED: usize = MAX_POINTS * Limits::TOOM_COOK.transposed();
const STRETCHES: usize = MAX_POINTS * mixed_stride(LONGEST_STRETCH);
const _: () = assert!(Limits::DIRECT.sums() <= SUMS && Limits::DIRECT.transposed() <= TRANSPOSED);
const _: () = assert!(MAX_WIDTH <= SUMS * LANES, "the scratch must also hold a row");

pub const SCRATCH_PACKETS: usize = SUMS + 2 * STRETCHES + TRANSPOSED;

/// One thread's scratch memory, by its uses.
pub struct Scratch<'a> {
    pub sums: &'a mut [Packet],
    /// A stretch of each point's operand in f32, or the rows that AMX is multiplying.
    pub mixed: &'a mut [Packet],
    /// The same in words, before they are transposed.
    pub words: &'a mut [Packet],
    /// The left operand of a weight gradient.
    pub transposed: &'a mut [Packet],
}

impl Scratch<'_> {
    pub fn of(packets: &mut [Packet]) -> Scratch<'_> {
        let (sums, rest) = packets.split_at_mut(SUMS);
        let (mixed, rest) = rest.split_at_mut(STRETCHES);
        let (words, transposed) = rest.split_at_mut(STRETCHES);
        Scratch { sums, mixed, words, transposed }
    }
}
