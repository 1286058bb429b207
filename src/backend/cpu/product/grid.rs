//! Cuts the result of a product into blocks that fit a core's cache, and that give every thread work.

use std::ops::Range;

use crate::backend::cpu::simd::LANES;

/// Blocks are cut smaller until each thread has this many, unless that leaves fewer multiply-adds than this in one.
pub const BLOCKS_PER_THREAD: usize = 4;
const SMALLEST_BLOCK: usize = 1 << 16;

/// `0..len` in `count` nearly equal pieces that start at multiples of `unit`.
#[derive(Clone, Copy)]
pub struct Cut {
    pub len: usize,
    unit: usize,
    count: usize,
}

impl Cut {
    /// The fewest pieces that are at most `longest`.
    pub fn new(len: usize, unit: usize, longest: usize) -> Cut {
        Cut { len, unit, count: len.div_ceil(longest / unit * unit) }
    }

    pub fn whole(len: usize) -> Cut {
        Cut { len, unit: 1, count: 1 }
    }

    /// The same with at least `count` pieces, as far as there are units.
    pub fn refined(self, count: usize) -> Cut {
        Cut { count: self.count.max(count).min(self.len.div_ceil(self.unit)), ..self }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn piece(&self, index: usize) -> Range<usize> {
        let units = self.len.div_ceil(self.unit);
        let start = |index: usize| (index * units / self.count * self.unit).min(self.len);
        start(index)..start(index + 1)
    }

    pub fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.piece(index))
    }

    fn can_refine(&self) -> bool {
        self.count < self.len.div_ceil(self.unit)
    }
}

/// A result of `rows` by `packets`, cut into blocks.
pub struct Grid {
    pub rows: Cut,
    pub packets: Cut,
}

impl Grid {
    /// Cuts the longer side of the blocks until `threads` have enough of them.
    pub fn new(mut rows: Cut, mut packets: Cut, depth: usize, threads: usize) -> Grid {
        let worthwhile = rows.len * packets.len * LANES * depth / SMALLEST_BLOCK;
        let wanted = if threads == 1 { 0 } else { worthwhile.min(threads * BLOCKS_PER_THREAD) };
        while rows.count * packets.count < wanted && (rows.can_refine() || packets.can_refine()) {
            // Cutting rows makes more threads read the same weights, which is the whole cost when rows are few.
            let wide = 2 * packets.len * LANES / packets.count >= rows.len / rows.count;
            if packets.can_refine() && (wide || !rows.can_refine()) {
                packets.count += 1;
            } else {
                rows.count += 1;
            }
        }
        Grid { rows, packets }
    }

    pub fn blocks(&self) -> usize {
        self.rows.count * self.packets.count
    }

    /// The rows and the packets of a block. Consecutive blocks share their panels.
    pub fn block(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let rows = self.rows.piece(index % self.rows.count);
        let packets = self.packets.piece(index / self.rows.count);
        (rows, packets)
    }

    /// The same blocks in another order, in which consecutive ones share their rows.
    pub fn block_by_rows(&self, index: usize) -> (Range<usize>, Range<usize>) {
        (self.rows.piece(index / self.packets.count), self.packets.piece(index % self.packets.count))
    }
}
