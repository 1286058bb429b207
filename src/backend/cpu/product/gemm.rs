//! Products with packed panels, block by block on all threads.

use std::ops::Range;

use super::arithmetic::SumLayout;
use super::block::{AMX_ROWS, Block, Factors};
use super::grid::{BLOCKS_PER_THREAD, Cut, Grid};
use super::operand::Operand;
use super::scratch::{Limits, Scratch};
use super::toom_cook::{Algorithm, MAX_POINTS, Mix, mix_rows};
use super::windows::Windows;
use crate::backend::cpu::cores::Cores;
use crate::backend::cpu::memory::{span, stride_for};
use crate::backend::cpu::parameters::ParameterSet;
use crate::backend::cpu::pass::Context;
use crate::backend::cpu::simd::{Isa, LANES, Packet};
use crate::backend::profile::Work;
use crate::error::Result;
use crate::tensor::Field;

/// Shallow blocks go to a thread in runs with about this many packets of weights, so that it prefetches what it will
/// use.
const RUN_PACKETS: usize = 1 << 14;

/// Takes `(row, first packet, finished sums)`, and may overwrite the sums. Each packet of each row comes exactly once.
pub type Epilogue<'a> = &'a (dyn Fn(usize, usize, &mut [Packet]) + Sync);

/// The right operand: `count` panels of 16 columns, `stride` apart. Each holds a `sum` for each of the products.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub packets: &'a [Packet],
    pub count: usize,
    pub stride: usize,
    pub algorithm: Algorithm,
    pub sum: SumLayout,
    pub bias: Option<&'a [Packet]>,
}

impl Panels<'_> {
    /// Where one product's part of the panel at `packet` starts.
    pub fn start_of(&self, packet: usize, product: usize) -> usize {
        packet * self.stride + product * self.sum.panel_packets()
    }
}

/// The distance between panels. At a multiple of 64 KB, the stretches of a stretch would share their cache sets.
pub fn panel_stride(algorithm: Algorithm, sum: &SumLayout) -> usize {
    const PERIOD: usize = (64 << 10) / size_of::<Packet>();
    let packets = algorithm.products() * sum.panel_packets();
    if packets >= PERIOD && packets % PERIOD < PERIOD / 16 { packets + PERIOD / 8 } else { packets }
}

/// A block of a product's result.
pub struct Place {
    pub rows: Range<usize>,
    pub packets: Range<usize>,
    /// Where the panels that this thread will probably need next start.
    pub next: usize,
}

impl Context<'_> {
    /// Computes `input ∗ weights + bias`. The epilogue's pieces start at multiples of `unit` packets.
    pub fn forward(&self, parameters: &ParameterSet, input: &Windows, unit: usize, epilogue: Epilogue) -> Result<Work> {
        self.product(parameters, &parameters.forward(), input, unit, false, epilogue)
    }

    /// Computes the gradient of the input. Each window starts with that of the row's own pre-activations.
    pub fn input_gradient(&self, parameters: &ParameterSet, gradient: &Windows, epilogue: Epilogue) -> Result<Work> {
        self.product(parameters, &parameters.backward(), gradient, 1, false, epilogue)
    }

    /// Multiplies by one of the packed copies of `parameters`, and returns the work that it took.
    pub fn product(
        &self,
        parameters: &ParameterSet,
        panels: &Panels,
        windows: &Windows,
        unit: usize,
        backwards: bool,
        epilogue: Epilogue,
    ) -> Result<Work> {
        let grid = self.multiply(panels, windows, unit, backwards, epilogue)?;
        Ok(self.cores.work(&grid, parameters, windows.rows(), panels.algorithm.products() * panels.sum.steps))
    }

    /// Multiplies on all threads, and returns the blocks that it took, first to last or `backwards`.
    pub fn multiply(
        &self,
        panels: &Panels,
        windows: &Windows,
        unit: usize,
        backwards: bool,
        epilogue: Epilogue,
    ) -> Result<Grid> {
        let cores = self.cores;
        let operand = Operand::new(self, panels, windows)?;
        let limits = Limits::of(panels.algorithm);
        let depth = panels.algorithm.products() * panels.sum.steps;
        let (tile_rows, tile_packets) = cores.tile_for(windows.len());
        let row_cut = Cut::new(windows.len(), tile_rows, limits.rows);
        let packet_cut = Cut::new(panels.count, unit.max(tile_packets), limits.packets);
        let threads = cores.pool.threads();
        let grid = Grid::new(row_cut, packet_cut, depth, threads);
        let blocks = grid.blocks();
        // A thread keeps its part of the larger operand in cache, while the smaller one passes by it.
        let keeps_rows = windows.len() > panels.count * LANES * panels.algorithm.products();
        let block_at = |turn: usize| {
            let index = if backwards { blocks - 1 - turn } else { turn };
            if keeps_rows { grid.block_by_rows(index) } else { grid.block(index) }
        };
        let wanted_run = if keeps_rows { grid.packets.count() } else { RUN_PACKETS / (limits.packets * depth) };
        // Runs stay short enough to share the work evenly.
        let longest_run = blocks / (4 * BLOCKS_PER_THREAD * threads);
        let run = wanted_run.min(longest_run).max(1);
        let left = |window, product| operand.row(window, product);
        cores.pool.run(blocks.div_ceil(run), &|task, scratch| {
            let Scratch { sums, mixed, .. } = Scratch::of(scratch);
            let end = blocks.min((task + 1) * run);
            for turn in task * run..end {
                let (rows, packets) = block_at(turn);
                // After its run, the other threads will have claimed theirs.
                let next_turn = if turn + 1 < end { turn + 1 } else { (task + threads) * run };
                let (_, next_packets) = block_at(next_turn.min(blocks - 1));
                let place = Place { rows, packets, next: panels.start_of(next_packets.start, 0) };
                let first = place.packets.start;
                match panels.algorithm {
                    Algorithm::Direct { taps } => {
                        let mut block = cores.multiply_block(panels, 0..taps, &place, &left, sums, mixed);
                        for (offset, row) in place.rows.enumerate() {
                            epilogue(row, first, block.row(offset));
                        }
                    }
                    Algorithm::ToomCook(form) => {
                        cores.multiply_points(panels, &place, &left, sums, mixed);
                        for (offset, window) in place.rows.enumerate() {
                            let outputs =
                                mix_points(&cores.isa, &form.outputs, sums, offset, place.packets.len(), mixed);
                            for (row, sums) in windows.rows_of(window).zip(outputs) {
                                epilogue(row, first, sums);
                            }
                        }
                    }
                }
            }
        });
        Ok(grid)
    }
}

impl Cores {
    /// The rows and the packets of the tile that a product of `rows` rows takes.
    pub fn tile_for(&self, rows: usize) -> (usize, usize) {
        let tile = self.isa.tile;
        if self.arithmetic.runs_on_amx(&self.isa) {
            (AMX_ROWS, 2)
        } else {
            (tile.rows, tile.widest(rows.min(tile.rows)))
        }
    }

    /// The work of a product that applies `parameters` to `tokens` tokens, with sums of `depth` steps.
    pub fn work(&self, grid: &Grid, parameters: &ParameterSet, tokens: usize, depth: usize) -> Work {
        let weights = &parameters.weights;
        let rows = grid.rows.len;
        let columns = grid.packets.len * LANES;
        let loaded_words = depth * (rows * grid.packets.count() + columns * grid.rows.count());
        let per_word = self.arithmetic.per_word();
        let weight_bytes = 4 * weights.len(Field::Matrix) / per_word;
        let row_bytes = 4 * self.format.packed(tokens * (weights.inputs + weights.outputs()));
        Work {
            flops: 2 * tokens as u64 * weights.len(Field::Matrix) as u64,
            issued_flops: 2 * rows as u64 * columns as u64 * (depth * per_word) as u64,
            bytes: (weight_bytes + row_bytes) as u64,
            issued_bytes: 4 * (loaded_words + self.format.packed(rows * columns)) as u64,
        }
    }

    /// Computes the sum of some `products` for one block, on the calling thread. `left` gives the words that a row has
    /// for a product.
    pub fn multiply_block<'a, 's>(
        &self,
        panels: &Panels,
        products: Range<usize>,
        place: &Place,
        left: &impl Fn(usize, usize) -> &'a [f32],
        sums: &'s mut [Packet],
        scratch: &mut [Packet],
    ) -> Block<'s> {
        let Place { rows, packets, next } = place;
        let mut block = Block { sums, packets: packets.len(), stride: stride_for(packets.len()) };
        let bias = match panels.bias {
            Some(bias) if products.start == 0 => &bias[packets.start..],
            Some(_) | None => self.zero_packets(),
        };
        // Only the first stretch starts from the bias.
        let mut start = Some(bias);
        let mut words = Vec::with_capacity(rows.len());
        // A single tile reads each weight once, so it takes its panels in one long stream.
        let is_one_tile = rows.len() <= self.isa.tile.rows && !self.arithmetic.runs_on_amx(&self.isa);
        let sum = if is_one_tile { panels.sum.unbroken() } else { panels.sum };
        let end = panels.start_of(packets.start, panels.algorithm.products());
        for product in products {
            words.clear();
            words.extend(rows.clone().map(|row| left(row, product)));
            let first = panels.start_of(packets.start, product);
            for stretch in sum.stretches() {
                let after = first + stretch.in_panel.end;
                let factors = Factors {
                    arithmetic: self.arithmetic,
                    rows: &words,
                    first: stretch.steps.start,
                    filled: stretch.terms.len().div_ceil(self.arithmetic.per_word()),
                    scale_at: stretch.scale_at,
                    panels: &panels.packets[first + stretch.in_panel.start..],
                    panel_stride: panels.stride,
                    depth: stretch.steps.len(),
                    start: start.take(),
                    next: panels.packets.as_ptr().wrapping_add(if after == end { *next } else { after }),
                };
                advance(&self.isa, &mut block, &factors, scratch);
            }
        }
        block
    }

    /// Computes each of Toom-Cook's products for one block, into sums of its own.
    pub fn multiply_points<'a>(
        &self,
        panels: &Panels,
        place: &Place,
        left: &impl Fn(usize, usize) -> &'a [f32],
        sums: &mut [Packet],
        scratch: &mut [Packet],
    ) {
        let blocks = sums.chunks_mut(Limits::TOOM_COOK.sums());
        for (point, sums) in blocks.take(panels.algorithm.products()).enumerate() {
            self.multiply_block(panels, span(point, 1), place, left, sums, scratch);
        }
    }
}

/// Adds the product of `factors` to `block`, on the unit that suits them.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn advance(isa: &Isa, block: &mut Block, factors: &Factors, scratch: &mut [Packet]) {
    #[cfg(target_arch = "x86_64")]
    if super::tile_amx::suits(isa, factors) {
        return super::tile_amx::advance(block, factors, scratch);
    }
    super::tile::advance(isa, block, factors);
}

/// Mixes one `row` of the blocks that [`Cores::multiply_points`] left in `sums`, and returns the mix's outputs.
pub fn mix_points<'a>(
    isa: &Isa,
    mix: &Mix,
    sums: &[Packet],
    row: usize,
    packets: usize,
    target: &'a mut [Packet],
) -> impl Iterator<Item = &'a mut [Packet]> + use<'a> {
    let first = row * stride_for(packets);
    let of_point = |point: usize| sums[span(point * Limits::TOOM_COOK.sums() + first, packets)].as_flattened();
    let points: [_; MAX_POINTS] = std::array::from_fn(of_point);
    mix_rows(isa, mix, &points, 0..packets, 1.0, target);
    target.chunks_mut(packets).take(mix.outputs)
}
