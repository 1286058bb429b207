//! The gradient of a matrix and its biases: the same product, with the sum running over windows of tokens.
//!
//! Windows come a chunk at a time. All threads make panels of the chunk's inputs, once. Then each task transposes the
//! gradient of its own outputs, and multiplies it with the panels block by block.

use std::ops::Range;

use super::arithmetic::{Stretch, SumLayout};
use super::columns::{MOST_PANELS, Terms};
use super::gemm::{Panels, Place, mix_points, panel_stride};
use super::grid::{Cut, Grid};
use super::packed::output_at;
use super::scratch::{Limits, Scratch};
use super::toom_cook::{Algorithm, MAX_POINTS};
use super::transpose::transpose_panel;
use super::windows::Windows;
use crate::backend::cpu::memory::{Matrix, pairs, span, stride_for};
use crate::backend::cpu::parameters::ParameterSet;
use crate::backend::cpu::pass::Context;
use crate::backend::cpu::pointwise::add_floats;
use crate::backend::cpu::row::{Format, Row};
use crate::backend::cpu::simd::{LANES, Packet, vectorized};
use crate::backend::profile::Work;
use crate::error::Result;
use crate::tensor::Field;

/// The most words that a chunk's panels may take.
const CHUNK_WORDS: usize = 1 << 23;
/// Shorter blocks would wait for their panels to come from memory.
const SHORTEST_BLOCK: usize = 96;

/// The operands of a weight gradient, which have equally many windows.
pub struct Outer<'a> {
    /// Each window starts with the gradients of the pre-activations that it gave.
    pub gradient: &'a Windows<'a>,
    pub input: &'a Windows<'a>,
}

impl Context<'_> {
    /// Sets the gradients of the matrix and biases of `parameters`, or with `add` adds to them.
    pub fn weight_gradient(&self, parameters: &ParameterSet, outer: &Outer, add: bool) -> Result<Work> {
        let cores = self.cores;
        let algorithm = parameters.algorithm;
        let count = parameters.input_packets();
        let windows = outer.input.len();
        if windows == 0 && !add {
            self.clear_gradients(parameters);
        }
        let words_per_step = algorithm.products() * count * LANES;
        let chunk_steps = (CHUNK_WORDS / words_per_step).clamp(LANES, Limits::of(algorithm).chunk_steps);
        let per_word = cores.arithmetic.per_word();
        let grid = self.weight_gradient_grid(parameters);
        let mut depth = 0;
        for chunk in Cut::new(windows, LANES * per_word, chunk_steps * per_word).pieces() {
            let sum = SumLayout::new(&cores.isa, cores.arithmetic, chunk.len());
            let inputs = self.arena.matrix(count, panel_stride(algorithm, &sum), Format::F32)?;
            self.make_panels(outer.input, chunk.start, algorithm, &sum, &inputs);
            let (packets, stride) = inputs.whole();
            let panels = Panels { packets, count, stride, algorithm, sum, bias: None };
            let add = add || chunk.start > 0;
            cores.pool.run(grid.blocks(), &|index, scratch| {
                let (columns, packets) = grid.block(index);
                let task = Task { context: self, parameters, gradient: outer.gradient, chunk: &chunk, columns, add };
                task.run(&panels, packets, Scratch::of(scratch));
            });
            depth += algorithm.products() * sum.steps;
        }
        Ok(cores.work(&grid, parameters, outer.input.rows(), depth))
    }

    /// Tasks that share outputs each transpose their gradient, so inputs are divided only if threads would be idle.
    fn weight_gradient_grid(&self, parameters: &ParameterSet) -> Grid {
        let threads = self.cores.pool.threads();
        let columns = parameters.output_packets() * LANES;
        let rows = Cut::new(columns, LANES, Limits::of(parameters.algorithm).rows);
        let rows = rows.refined(rows.count().next_multiple_of(threads).min(columns.div_ceil(SHORTEST_BLOCK)));
        let packets = Cut::whole(parameters.input_packets()).refined(threads.div_ceil(rows.count()));
        Grid { rows, packets }
    }

    fn clear_gradients(&self, parameters: &ParameterSet) {
        for field in parameters.weights.fields() {
            // SAFETY: tasks have different parts.
            let clear = |part, _: &mut [Packet]| unsafe { parameters.gradients().part_mut(field, part) }.fill(0.0);
            self.cores.pool.split(parameters.weights.len(field), 1, &clear);
        }
    }

    /// Makes each row of `panels` the panel of one packet of the `input`, for the windows from `first_window` on.
    pub fn make_panels(
        &self,
        input: &Windows,
        first_window: usize,
        algorithm: Algorithm,
        sum: &SumLayout,
        panels: &Matrix,
    ) {
        let cores = self.cores;
        let groups = panels.rows.div_ceil(MOST_PANELS);
        cores.pool.run(sum.stretches().len() * groups, &|task, scratch| {
            let mixed = Scratch::of(scratch).mixed;
            let stretch = sum.stretch(task / groups);
            let starts = &input.starts[first_window + stretch.terms.start..];
            let first_panel = task % groups * MOST_PANELS;
            let own = first_panel..panels.rows.min(first_panel + MOST_PANELS);
            let part = |(panel, product): (usize, usize)| {
                let packets = span(product * sum.panel_packets() + stretch.in_panel.start, stretch.in_panel.len());
                // SAFETY: tasks have different stretches or panels.
                unsafe { panels.part_mut(panel, packets) }.words.as_chunks_mut().0
            };
            for (first, mix) in algorithm.mixes(|form| &form.inputs) {
                let sources = &input.sources[first..];
                let terms =
                    Terms { sources, format: cores.format, starts, count: stretch.terms.len(), mix, scales: None };
                let parts = pairs(own.clone(), span(first, mix.outputs)).map(part);
                terms.encode(&cores.isa, sum.arithmetic, own.clone(), mixed, parts);
            }
        });
    }
}

/// One thread's share of a chunk.
struct Task<'a> {
    context: &'a Context<'a>,
    parameters: &'a ParameterSet,
    gradient: &'a Windows<'a>,
    /// The chunk's windows.
    chunk: &'a Range<usize>,
    /// The task's columns of the output, which are the rows of its blocks.
    columns: Range<usize>,
    add: bool,
}

impl Task<'_> {
    /// Computes the gradient of the weights that the task's outputs have for some `packets` of the input.
    fn run(&self, panels: &Panels, packets: Range<usize>, mut scratch: Scratch) {
        let cores = self.context.cores;
        let weights = &self.parameters.weights;
        let stride = stride_for(panels.sum.row_packets());
        self.transpose_gradient(&panels.sum, stride, weights.biased && packets.start == 0, &mut scratch);
        let Scratch { sums, mixed, transposed, .. } = scratch;

        // These are the block's rows that are not padding, each with its output.
        let with_output = |(row, column)| Some((row, output_at(weights, column)?));
        let outputs: Vec<(usize, usize)> = self.columns.clone().enumerate().filter_map(with_output).collect();
        let height = outputs.last().map_or(0, |(row, _)| row + 1);
        let words = |row: usize| transposed[span(row * stride, stride)].as_flattened();
        let (_, tile_packets) = cores.tile_for(height);
        for piece in Cut::new(packets.len(), tile_packets, Limits::of(panels.algorithm).packets).pieces() {
            let piece = span(packets.start + piece.start, piece.len());
            let place = Place { rows: 0..height, next: panels.start_of(piece.end, 0), packets: piece.clone() };
            let channels = piece.start * LANES..weights.inputs.min(piece.end * LANES);
            let store = |output: usize, tap: usize, sums: &[Packet]| {
                let first = (output * weights.taps + tap) * weights.inputs + channels.start;
                self.store(Field::Matrix, span(first, channels.len()), sums);
            };
            match panels.algorithm {
                Algorithm::Direct { taps } => {
                    for tap in 0..taps {
                        let mut block =
                            cores.multiply_block(panels, span(tap, 1), &place, &|row, _| words(row), sums, mixed);
                        for &(row, output) in &outputs {
                            store(output, tap, block.row(row));
                        }
                    }
                }
                Algorithm::ToomCook(form) => {
                    let left = |row, point| words(point * self.columns.len() + row);
                    cores.multiply_points(panels, &place, &left, sums, mixed);
                    for &(row, output) in &outputs {
                        let taps = mix_points(&cores.isa, &form.weight_gradients, sums, row, piece.len(), mixed);
                        for (tap, sums) in taps.enumerate() {
                            store(output, tap, sums);
                        }
                    }
                }
            }
        }
    }

    fn packets(&self) -> Range<usize> {
        self.columns.start / LANES..self.columns.end / LANES
    }

    /// Makes each of the task's columns of the gradient a row of `scratch.transposed`, point by point. The biases'
    /// gradient is the sum of each column, which it takes while a stretch is in cache.
    fn transpose_gradient(&self, sum: &SumLayout, stride: usize, has_biases: bool, scratch: &mut Scratch) {
        let algorithm = self.parameters.algorithm;
        let own = self.packets();
        // A scale needs its whole stretch, of which the scratch holds one for each point.
        let (cut, at_once) = match sum.arithmetic.is_scaled() {
            true => (*sum, MAX_POINTS / algorithm.gradient_mix().outputs),
            false => (sum.in_squares(), own.len()),
        };
        scratch.sums[..own.len()].fill([0.0; LANES]);
        for stretch in cut.stretches() {
            for piece in Cut::new(own.len(), 1, at_once).pieces() {
                self.transpose_piece(sum, &stretch, span(own.start + piece.start, piece.len()), stride, scratch);
            }
            if has_biases {
                self.add_rows(&stretch, scratch.sums);
            }
        }
        for (packet, sums) in own.zip(scratch.sums.chunks(1)).filter(|_| has_biases) {
            self.store(Field::Bias, self.parameters.outputs_in(packet), sums);
        }
    }

    /// Adds the task's columns of each row of a `stretch` to the first of `sums`.
    fn add_rows(&self, stretch: &Stretch, sums: &mut [Packet]) {
        let cores = self.context.cores;
        let sums = &mut sums[..self.packets().len()];
        for term in stretch.terms.clone() {
            for &words in self.gradient.sources_of(self.chunk.start + term, self.parameters.algorithm.outputs()) {
                add_row(&cores.isa, sums, Row { words, format: cores.format }.part(self.packets()));
            }
        }
    }

    fn transpose_piece(
        &self,
        sum: &SumLayout,
        stretch: &Stretch,
        packets: Range<usize>,
        stride: usize,
        scratch: &mut Scratch,
    ) {
        let cores = self.context.cores;
        let mix = self.parameters.algorithm.gradient_mix();
        let sources = &self.gradient.sources;
        let starts = &self.gradient.starts[self.chunk.start + stretch.terms.start..];
        let terms = Terms { sources, format: cores.format, starts, count: stretch.terms.len(), mix, scales: None };
        // The last square may run past the stretch, into words of the rows that no product reads.
        let square_packets = stretch.step_packets().len() * LANES;
        let panels = scratch.words.chunks_mut(square_packets + 1).take(packets.len() * mix.outputs);
        let panels = panels.map(|panel| &mut panel[..stretch.in_panel.len()]);
        terms.encode(&cores.isa, sum.arithmetic, packets.clone(), scratch.mixed, panels);

        for ((packet, point), panel) in pairs(packets, 0..mix.outputs).zip(scratch.words.chunks(square_packets + 1)) {
            let first_row = point * self.columns.len() + packet * LANES - self.columns.start;
            let rows = &mut scratch.transposed[span(first_row * stride, LANES * stride)];
            transpose_panel(&cores.isa, &panel[..square_packets], &mut rows[stretch.step_packets().start..], stride);
            if sum.arithmetic.is_scaled() {
                for (row, &scale) in rows.chunks_mut(stride).zip(&panel[stretch.steps.len()]) {
                    row.as_flattened_mut()[stretch.scale_at..][..2].copy_from_slice(&[scale, 0.0]);
                }
            }
        }
    }

    fn store(&self, field: Field, place: Range<usize>, sums: &[Packet]) {
        // SAFETY: tasks do not overlap, and only the first of each output writes its bias.
        let target = unsafe { self.parameters.gradients().part_mut(field, place) };
        if self.add {
            add_floats(&self.context.cores.isa, target, sums.as_flattened());
        } else {
            target.copy_from_slice(&sums.as_flattened()[..target.len()]);
        }
    }
}

vectorized! {
    fn add_row<V>(sums: &mut [Packet], row: Row) {
        for (packet, sum) in sums.iter_mut().enumerate() {
            *sum = (V::load(sum) + row.load(packet)).packet();
        }
    }
}
