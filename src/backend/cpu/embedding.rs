//! The embedding's lookup, and its gradient.

use std::ops::Range;

use super::memory::span;
use super::pass::{Context, Execution};
use super::pointwise::{add_floats, emit_sweeps};
use super::row::{RowMut, copy};
use super::simd::LANES;
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tape::program::{Buffer, Emit};
use crate::tensor::Field;

impl Execution<'_> {
    pub fn embed(&self, table: WeightsId, emit: &Emit) {
        let parameters = &self.context.parameter_sets[table];
        let width = parameters.weights.inputs;
        let vectors = parameters.table();
        self.context.timed("embedding", &parameters.weights.name, Pass::Forward, || {
            self.context.cores.pool.split(self.batch.rows(), width, &|rows, scratch| {
                let y = &mut scratch[..parameters.input_packets()];
                for row in rows {
                    let word = self.batch.inputs[row] as usize;
                    let (channels, padding) = y.as_flattened_mut().split_at_mut(width);
                    channels.copy_from_slice(&vectors[span(word * width, width)]);
                    padding.fill(0.0);
                    // SAFETY: tasks have different rows.
                    unsafe { self.emit(emit, row, 0, y) };
                }
            });
            Context::traffic(self.batch.rows() * width * (1 + emit_sweeps(emit)))
        });
    }

    /// Each task owns some packets of words, and adds their rows in the batch's order. It clears only those that the
    /// last batch used.
    pub fn embed_backward(&self, gradient: Buffer, table: WeightsId) {
        let cores = self.context.cores;
        let parameters = &self.context.parameter_sets[table];
        let width = parameters.weights.inputs;
        // A tied softmax has already written its share of the table's gradient.
        let adds = self.accumulates() || self.context.network.softmax.is_tied_to(table);
        self.context.timed("embedding", &parameters.weights.name, Pass::Wgrad, || {
            // Each use is a word and the row that looked it up.
            let mut uses: Vec<(u32, u32)> = self.batch.inputs.iter().copied().zip(0..).collect();
            uses.sort_unstable();
            let first_use = |word: usize| uses.partition_point(|&(used, _)| (used as usize) < word);
            cores.pool.split(parameters.output_packets(), width, &|packets, scratch| {
                let d = &mut scratch[..parameters.input_packets()];
                // SAFETY: tasks have different words.
                let sums_of = |words: Range<usize>| unsafe {
                    parameters.gradients().part_mut(Field::Matrix, words.start * width..words.end * width)
                };
                for packet in packets.clone().filter(|&packet| !adds && parameters.has_gradient(packet)) {
                    sums_of(parameters.outputs_in(packet)).fill(0.0);
                    parameters.set_has_gradient(packet, false);
                }
                for &(word, row) in &uses[first_use(packets.start * LANES)..first_use(packets.end * LANES)] {
                    let word = word as usize;
                    parameters.set_has_gradient(word / LANES, true);
                    copy(&cores.isa, self.buffer(gradient).row(row as usize), RowMut::of(d));
                    add_floats(&cores.isa, sums_of(span(word, 1)), d.as_flattened());
                }
            });
            Context::traffic(2 * uses.len() * width)
        });
    }
}
