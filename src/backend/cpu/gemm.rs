//! Products with packed panels, cut into blocks that fit a core's cache and spread over the threads.

use std::ops::Range;

use super::cores::Cores;
use super::memory::stride_for;
use super::packing::Panels;
use super::parameters::ParameterSet;
use super::row::Row;
use super::scratch::{BLOCK_PACKETS, BLOCK_ROWS};
use super::simd::{LANES, Packet};
use super::tile::{Block, Slab};
use crate::backend::profile::Work;
use crate::tensor::{Field, Role};

/// Blocks are cut smaller until each thread has this many, unless that leaves fewer multiply-adds than this in one.
const BLOCKS_PER_THREAD: usize = 4;
const SMALLEST_BLOCK: usize = 1 << 16;
/// Shallow blocks go to a thread in runs with about this many packets of weights, so that it prefetches what it will
/// use.
const RUN_PACKETS: usize = 1 << 14;

/// Gives the row that `(row, tap)` reads, in place: of a buffer, of a carried state, or of zeros.
pub(super) type Source<'a, 'b> = &'b (dyn Fn(usize, usize) -> Row<'a> + Sync);

/// Takes `(row, first packet, finished sums)`, and may overwrite the sums. Each packet of each row comes exactly once.
pub(super) type Epilogue<'a> = &'a (dyn Fn(usize, usize, &mut [Packet]) + Sync);

/// A result of `rows` by `packets`, cut into blocks.
pub(super) struct Grid {
    rows: Cut,
    packets: Cut,
}

/// `0..len` in `count` nearly equal pieces that start at multiples of `unit`.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    len: usize,
    unit: usize,
    count: usize,
}

impl Cut {
    /// The fewest pieces that are at most `longest`.
    pub fn new(len: usize, unit: usize, longest: usize) -> Cut {
        Cut { len, unit, count: len.div_ceil(longest / unit * unit) }
    }

    fn piece(&self, index: usize) -> Range<usize> {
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

    /// The work of a product that applies `parameters` to `tokens` tokens, with sums of `depth` steps.
    pub fn work(&self, parameters: &ParameterSet, tokens: usize, depth: usize) -> Work {
        let weights = &parameters.weights;
        let rows = self.rows.len;
        let columns = self.packets.len * LANES;
        let loaded_words = depth * (rows * self.packets.count + columns * self.rows.count);
        let per_word = parameters.format.per_word();
        let values = weights.len(Field::Matrix) + tokens * (weights.inputs + weights.outputs());
        Work {
            flops: 2 * tokens as u64 * weights.len(Field::Matrix) as u64,
            issued_flops: 2 * rows as u64 * columns as u64 * (depth * per_word) as u64,
            bytes: (4 / per_word * values) as u64,
            issued_bytes: (4 * loaded_words + 4 / per_word * rows * columns) as u64,
        }
    }
}

impl Cores {
    /// Computes `input ∗ weights + bias`. The epilogue's pieces start at multiples of `unit` packets.
    pub fn forward(
        &self,
        parameters: &ParameterSet,
        rows: usize,
        unit: usize,
        input: Source,
        epilogue: Epilogue,
    ) -> Work {
        self.product(parameters, &parameters.forward(), rows, unit, input, epilogue)
    }

    /// Computes the gradient of the input, from that of the pre-activations that read it through each tap.
    pub fn input_gradient(&self, parameters: &ParameterSet, rows: usize, gradient: Source, epilogue: Epilogue) -> Work {
        self.product(parameters, &parameters.backward(), rows, 1, gradient, epilogue)
    }

    fn product(
        &self,
        parameters: &ParameterSet,
        panels: &Panels,
        rows: usize,
        unit: usize,
        source: Source,
        epilogue: Epilogue,
    ) -> Work {
        let tile = self.isa.tile;
        let depth = panels.taps * panels.depth;
        let unit = unit.max(tile.widest(rows.min(tile.rows)));
        let row_cut = Cut::new(rows, tile.rows, BLOCK_ROWS);
        let packet_cut = Cut::new(panels.count, unit, BLOCK_PACKETS);
        let grid = Grid::new(row_cut, packet_cut, depth, self.pool.threads());
        // An LSTM's steps sweep their weights back and forth, so that each begins with those that are still cached.
        let backwards = parameters.weights.role == Role::LstmRecurrent && self.next_turn();
        let blocks = grid.blocks();
        let threads = self.pool.threads();
        let wanted_run = RUN_PACKETS / (BLOCK_PACKETS * depth);
        // Runs stay short enough to share the work evenly.
        let longest_run = blocks / (4 * BLOCKS_PER_THREAD * threads);
        let run = wanted_run.min(longest_run).max(1);
        self.pool.run(blocks.div_ceil(run), &|task, scratch| {
            for index in task * run..blocks.min((task + 1) * run) {
                let index = if backwards { blocks - 1 - index } else { index };
                let (rows, packets) = grid.block(index);
                let mut block = self.multiply(panels, rows.clone(), packets.clone(), source, scratch);
                for (offset, row) in rows.enumerate() {
                    epilogue(row, packets.start, block.row(offset));
                }
            }
        });
        grid.work(parameters, rows, depth)
    }

    /// Computes one block, on the calling thread.
    pub fn multiply<'a>(
        &self,
        panels: &Panels,
        rows: Range<usize>,
        packets: Range<usize>,
        source: Source,
        sums: &'a mut [Packet],
    ) -> Block<'a> {
        let mut block = Block { sums, packets: packets.len(), stride: stride_for(packets.len()) };
        let tile = self.isa.tile;
        let panel_stride = panels.stride;
        let bias = match panels.bias {
            Some(bias) => &bias[packets.start..],
            None => self.zero_packets(),
        };
        // Only the first slab starts from the bias.
        let mut start = Some(bias);
        let mut slices: [&[f32]; BLOCK_ROWS] = [&[]; BLOCK_ROWS];
        // A single tile reads each weight once, so it takes its panels in one long stream.
        let deepest = if rows.len() <= tile.rows { usize::MAX } else { tile.depth };
        let slabs = Cut::new(panels.depth, LANES, deepest);
        let mut first = packets.start * panel_stride;
        for tap in 0..panels.taps {
            for steps in slabs.pieces() {
                for (slice, row) in slices.iter_mut().zip(rows.clone()) {
                    *slice = &source(row, tap).words[steps.clone()];
                }
                let depth = steps.len();
                let is_last = tap + 1 == panels.taps && steps.end == panels.depth;
                // After the last slab, the next block's panels are prefetched.
                let next_first = if is_last { packets.end * panel_stride } else { first + depth };
                let next = panels.packets.as_ptr().wrapping_add(next_first);
                let rows = &slices[..rows.len()];
                let panels = &panels.packets[first..];
                let slab = Slab { rows, panels, panel_stride, depth, start: start.take(), next };
                block.advance(&self.isa, self.format, &slab);
                first += depth;
            }
        }
        block
    }
}
