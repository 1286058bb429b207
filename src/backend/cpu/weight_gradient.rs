//! The gradient of a matrix and its biases: the same product, with the sum running over tokens.
//!
//! Tokens come a chunk at a time. All threads pack the chunk's inputs into panels, once: a tap reads them a few steps
//! earlier. Then each task transposes the gradient of its own outputs, and multiplies it with its panels block by
//! block.

use std::ops::Range;

use super::gemm::{Cut, Grid};
use super::memory::{Matrix, span};
use super::packing::Panels;
use super::parameters::ParameterSet;
use super::pass::Context;
use super::pointwise::add_floats;
use super::row::{Format, Row, RowMut};
use super::scratch::{BLOCK_PACKETS, BLOCK_ROWS, CHUNK_STEPS, SUMS_PACKETS, TRANSPOSED_STRIDE};
use super::simd::{LANES, Packet, Vector, prefetch, vectorized};
use crate::backend::profile::Pass;
use crate::error::Result;
use crate::tensor::Field;

/// The most words that a chunk's packed inputs may take.
const CHUNK_WORDS: usize = 1 << 23;

type ByToken<'a, 'b> = &'b (dyn Fn(usize) -> Row<'a> + Sync);

/// The operands of a weight gradient, each with a row for each of `tokens`.
pub(super) struct Outer<'a, 'b> {
    pub tokens: usize,
    /// The gradient of the pre-activations.
    pub gradient: ByToken<'a, 'b>,
    pub input: ByToken<'a, 'b>,
    /// The tokens that no tap reaches back past, in order.
    pub starts: &'b [usize],
}

/// In bf16, a step pairs a token of the chunk's first half with the one as far into its second. Unlike neighbours, such
/// pairs stay together when a tap shifts them.
struct Chunk {
    tokens: Range<usize>,
    steps: usize,
}

impl Chunk {
    /// The tokens of a step, or of the one `back` before it, where they exist. Only bf16 uses the second.
    fn pair(&self, step: usize, back: usize) -> [Option<usize>; 2] {
        let token = |offset: usize| {
            let token = (self.tokens.start + offset).checked_sub(back)?;
            (token < self.tokens.end).then_some(token)
        };
        [token(step), token(step + self.steps)]
    }
}

impl Context<'_> {
    /// Sets the gradients of the matrix and biases of `parameters`, or with `add` adds to them.
    pub fn weight_gradient(&self, kernel: &str, parameters: &ParameterSet, outer: &Outer, add: bool) -> Result<()> {
        let format = self.cores.format;
        let taps = parameters.weights.taps;
        let words_per_step = parameters.input_packets() * LANES;
        let chunk_steps = (CHUNK_WORDS / words_per_step).clamp(LANES, CHUNK_STEPS);
        let longest = chunk_steps * format.per_word();
        let most_steps = taps - 1 + format.packed(longest.min(outer.tokens));
        let panels = self.arena.matrix(parameters.input_packets(), most_steps, Format::F32)?;
        self.timed(kernel, &parameters.weights.name, Pass::Wgrad, || {
            if outer.tokens == 0 && !add {
                self.clear_gradients(parameters);
            }
            // Blocks consist of whole tiles and whole packets.
            let outputs = Cut::new(parameters.output_packets() * LANES, 3 * LANES, BLOCK_ROWS);
            let packets = taps * parameters.input_packets();
            let depth = format.packed(outer.tokens);
            let grid = Grid::new(outputs, Cut::new(packets, 1, packets), depth, self.cores.pool.threads());
            for tokens in Cut::new(outer.tokens, LANES, longest).pieces() {
                let add = add || tokens.start > 0;
                let chunk = Chunk { steps: format.packed(tokens.len()), tokens };
                self.pack_inputs(outer, &chunk, taps - 1, &panels);
                self.cores.pool.run(grid.blocks(), &|index, scratch| {
                    let task = Task { context: self, parameters, outer, chunk: &chunk, add };
                    let (columns, packets) = grid.block(index);
                    task.run(columns, packets, &panels, scratch);
                });
            }
            grid.work(parameters, outer.tokens, depth)
        });
        Ok(())
    }

    fn clear_gradients(&self, parameters: &ParameterSet) {
        for field in parameters.weights.fields() {
            // SAFETY: tasks have different parts.
            let clear = |part, _: &mut [Packet]| unsafe { parameters.gradients().part_mut(field, part) }.fill(0.0);
            self.cores.pool.split(parameters.weights.len(field), 1, &clear);
        }
    }

    /// Each row of `panels` takes one packet of the input, for the `lead` steps before the chunk and then for its own.
    fn pack_inputs(&self, outer: &Outer, chunk: &Chunk, lead: usize, panels: &Matrix) {
        let cores = self.cores;
        let steps = lead + chunk.steps;
        cores.pool.split(steps.div_ceil(LANES), LANES * panels.rows * LANES, &|groups, _| {
            for group in groups {
                let steps = group * LANES..steps.min((group + 1) * LANES);
                let tokens = steps.clone().map(|step| chunk.pair(step, lead));
                let rows = self.rows_of(|token| (outer.input)(token), tokens);
                for packet in 0..panels.rows {
                    // SAFETY: tasks have different steps.
                    let panel = unsafe { panels.part_mut(packet, steps.clone()) };
                    gather(&cores.isa, cores.format, &rows, packet, panel.words.as_chunks_mut().0);
                }
            }
        });
    }

    /// The rows of up to 16 steps, and zeros for what is missing.
    fn rows_of<'a>(
        &'a self,
        source: impl Fn(usize) -> Row<'a>,
        steps: impl Iterator<Item = [Option<usize>; 2]>,
    ) -> Group<'a> {
        let mut group = [[self.cores.zeros().words; 2]; LANES];
        for (rows, tokens) in group.iter_mut().zip(steps) {
            for (row, token) in rows.iter_mut().zip(tokens).take(self.cores.format.per_word()) {
                if let Some(token) = token {
                    *row = source(token).words;
                }
            }
        }
        group
    }
}

/// The words of the one or two rows in each of 16 steps.
type Group<'a> = [[&'a [f32]; 2]; LANES];

/// One thread's share of a chunk.
struct Task<'a, 'b> {
    context: &'b Context<'b>,
    parameters: &'b ParameterSet,
    outer: &'b Outer<'a, 'b>,
    chunk: &'b Chunk,
    add: bool,
}

impl Task<'_, '_> {
    /// Computes the gradient for `columns` of the output and `packets` of their weight rows, counted over all taps.
    fn run(&self, columns: Range<usize>, packets: Range<usize>, panels: &Matrix, scratch: &mut [Packet]) {
        let cores = self.context.cores;
        let weights = &self.parameters.weights;
        let steps = self.chunk.steps;
        let outputs: [Option<usize>; BLOCK_ROWS] =
            std::array::from_fn(|row| columns.clone().nth(row).and_then(|column| self.parameters.output_at(column)));
        // These are the block's rows that are not padding, each with its output.
        let outputs = || outputs.iter().enumerate().filter_map(|(row, &output)| Some((row, output?)));
        let height = outputs().next_back().map_or(0, |(row, _)| row + 1);

        let (sums, transposed) = scratch.split_at_mut(SUMS_PACKETS);
        self.transpose_gradient(columns.start / LANES..columns.end / LANES, transposed);
        if weights.biased && packets.start == 0 {
            for (row, output) in outputs() {
                let words = &transposed[span(row * TRANSPOSED_STRIDE, steps.div_ceil(LANES))];
                let bias_gradient = sum(&cores.isa, cores.format, words);
                self.store(Field::Bias, span(output, 1), &[bias_gradient]);
            }
        }
        let (inputs, stride) = panels.whole();
        let count = panels.rows;
        for tap in (packets.start / count..weights.taps).rev() {
            self.mask(weights.taps - 1 - tap, &mut transposed[..height * TRANSPOSED_STRIDE]);
            let gradient = |row: usize, _| Row::of(&transposed[row * TRANSPOSED_STRIDE..]);
            let panels = Panels { packets: &inputs[tap..], count, stride, taps: 1, depth: steps, bias: None };
            // The task has this share of the tap's packets.
            let tap_start = tap * count;
            let own = packets.start.saturating_sub(tap_start)..count.min(packets.end.saturating_sub(tap_start));
            for piece in Cut::new(own.len(), 4, BLOCK_PACKETS).pieces() {
                let piece = span(own.start + piece.start, piece.len());
                let mut block = cores.multiply(&panels, 0..height, piece.clone(), &gradient, sums);
                for (row, output) in outputs() {
                    let base = (output * weights.taps + tap) * weights.inputs;
                    let end = weights.inputs.min(piece.end * LANES);
                    let place = base + piece.start * LANES..base + end;
                    self.store(Field::Matrix, place, block.row(row).as_flattened());
                }
            }
        }
    }

    /// Makes each column in `packets` of the gradient a row of `target`, with a word for each step.
    fn transpose_gradient(&self, packets: Range<usize>, target: &mut [Packet]) {
        let cores = self.context.cores;
        let steps = self.chunk.steps;
        let group = |index: usize| {
            let tokens = (index * LANES..steps).map(|step| self.chunk.pair(step, 0));
            // A row of zeros is shorter than the logits of a large cluster.
            self.context.rows_of(|token| (self.outer.gradient)(token).part(packets.clone()), tokens)
        };
        let mut next = group(0);
        for index in 0..steps.div_ceil(LANES) {
            let rows = std::mem::replace(&mut next, group(index + 1));
            transpose_group(&cores.isa, cores.format, &rows, &next, packets.len(), &mut target[index..]);
        }
    }

    /// Clears the gradient of the tokens that a tap `back` positions ago is the first to miss: it would read another
    /// sequence. So taps must come latest first.
    fn mask(&self, back: usize, transposed: &mut [Packet]) {
        let format = self.context.cores.format;
        let Chunk { tokens, steps } = self.chunk;
        let Some(offset) = back.checked_sub(1) else { return };
        let first_start = self.outer.starts.partition_point(|start| start + offset < tokens.start);
        for start in &self.outer.starts[first_start..] {
            let token = start + offset - tokens.start;
            if token >= tokens.len() {
                break;
            }
            let step = token % steps;
            let place_in_word = token / steps;
            let value = step * format.per_word() + place_in_word;
            for row in transposed.chunks_mut(TRANSPOSED_STRIDE) {
                RowMut { words: row.as_flattened_mut(), format }.clear(value);
            }
        }
    }

    fn store(&self, field: Field, place: Range<usize>, sums: &[f32]) {
        // SAFETY: tasks do not overlap, and only the first of each output writes its bias.
        let target = unsafe { self.parameters.gradients().part_mut(field, place) };
        if self.add {
            add_floats(&self.context.cores.isa, target, sums);
        } else {
            target.copy_from_slice(&sums[..target.len()]);
        }
    }
}

/// Loads one packet of the channels of each step, as words.
#[inline(always)]
fn load_steps<V: Vector>(format: Format, rows: &Group, packet: usize, steps: &mut [Packet]) {
    match format {
        Format::F32 => {
            for (step, &[words, _]) in steps.iter_mut().zip(rows) {
                *step = Row { words, format }.load::<V>(packet).packet();
            }
        }
        Format::Bf16 => {
            for (step, rows) in steps.iter_mut().zip(rows) {
                let low = Row { words: rows[0], format };
                let high = Row { words: rows[1], format };
                *step = V::pairs(low.half_packet(packet), high.half_packet(packet)).packet();
            }
        }
    }
}

vectorized! {
    fn transpose_group<V>(format: Format, rows: &Group, next: &Group, packets: usize, target: &mut [Packet]) {
        let mut square = [[0.0; LANES]; LANES];
        for packet in 0..packets {
            // In bf16 two packets share a cache line, so they take turns with a step's two rows.
            let row = packet & (format.per_word() - 1);
            let word = format.words(packet..packet).start;
            for rows in next {
                prefetch(rows[row].as_ptr().wrapping_add(word).cast());
            }
            load_steps::<V>(format, rows, packet, &mut square);
            V::transpose(&square, &mut target[packet * LANES * TRANSPOSED_STRIDE..], TRANSPOSED_STRIDE);
        }
    }

    fn gather<V>(format: Format, rows: &Group, packet: usize, panel: &mut [Packet]) {
        load_steps::<V>(format, rows, packet, panel);
    }

    fn sum<V>(format: Format, packets: &[Packet]) -> f32 {
        let mut sum = V::splat(0.0);
        for words in packets {
            let words = V::load(words);
            let values = match format {
                Format::F32 => words,
                Format::Bf16 => words.low_halves() + words.high_halves(),
            };
            sum = sum + values;
        }
        sum.sum()
    }
}
