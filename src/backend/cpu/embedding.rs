//! The embedding's lookup, and its gradient.

use super::memory::span;
use super::pass::{Context, Execution};
use super::pointwise::{add_floats, emit_sweeps};
use super::row::{RowMut, copy};
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tape::program::{Buffer, Emit};
use crate::tensor::Field;

impl Execution<'_> {
    pub fn embed(&self, table: WeightsId, emit: &Emit) {
        let parameters = &self.context.parameter_sets[table];
        let width = parameters.weights.inputs;
        self.context.timed("embedding", &parameters.weights.name, Pass::Forward, || {
            self.context.cores.pool.split(self.batch.rows(), width, &|rows, scratch| {
                let y = &mut scratch[..parameters.input_packets()];
                for row in rows {
                    let word = self.batch.inputs[row] as usize;
                    let (channels, padding) = y.as_flattened_mut().split_at_mut(width);
                    channels.copy_from_slice(parameters.values.part(Field::Matrix, span(word * width, width)));
                    padding.fill(0.0);
                    // SAFETY: tasks have different rows.
                    unsafe { self.emit(emit, row, 0, y) };
                }
            });
            Context::traffic(self.batch.rows() * width * (1 + emit_sweeps(emit)))
        });
    }

    /// Each task owns a range of words, and adds their rows in the batch's order.
    pub fn embed_backward(&self, gradient: Buffer, table: WeightsId) {
        let cores = self.context.cores;
        let parameters = &self.context.parameter_sets[table];
        let words = parameters.weights.outputs();
        let width = parameters.weights.inputs;
        // A tied softmax has already written its share of the table's gradient.
        let adds = self.accumulates() || self.context.network.softmax.is_tied_to(table);
        self.context.timed("embedding", &parameters.weights.name, Pass::Wgrad, || {
            // Each use is a word and the row that looked it up.
            let mut uses: Vec<(u32, u32)> = self.batch.inputs.iter().copied().zip(0..).collect();
            uses.sort_unstable();
            cores.pool.split(words, width, &|words, scratch| {
                let d = &mut scratch[..parameters.input_packets()];
                let place = words.start * width..words.end * width;
                // SAFETY: tasks have different words.
                let sums = unsafe { parameters.gradients().part_mut(Field::Matrix, place) };
                if !adds {
                    sums.fill(0.0);
                }
                let first_use = |word: usize| uses.partition_point(|&(used, _)| (used as usize) < word);
                let own_uses = &uses[first_use(words.start)..first_use(words.end)];
                for &(word, row) in own_uses {
                    let own_word = word as usize - words.start;
                    let sum = &mut sums[span(own_word * width, width)];
                    copy(&cores.isa, self.buffer(gradient).row(row as usize), RowMut::of(d));
                    add_floats(&cores.isa, sum, d.as_flattened());
                }
            });
            let written_rows = if adds { uses.len() } else { words };
            Context::traffic((uses.len() + written_rows) * width)
        });
    }
}
