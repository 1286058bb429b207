//! The embedding's lookup, and its gradient.

use std::ops::Range;

use super::memory::span;
use super::parameters::ParameterSet;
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
        let tables = self.context.network.tables(table).into_iter();
        let tables: Vec<_> = tables.map(|(id, words)| (self.context.parameter_sets[id].table(), words)).collect();
        self.context.timed("embedding", &parameters.weights.name, Pass::Forward, || {
            self.context.cores.pool.split(self.batch.rows(), width, &|rows, scratch| {
                let y = &mut scratch[..parameters.input_packets()];
                for row in rows {
                    let word = self.batch.inputs[row] as usize;
                    let (vectors, words) = &tables[tables.partition_point(|(_, words)| words.end <= word)];
                    let (channels, padding) = y.as_flattened_mut().split_at_mut(width);
                    channels.copy_from_slice(&vectors[span((word - words.start) * width, width)]);
                    padding.fill(0.0);
                    // SAFETY: tasks have different rows.
                    unsafe { self.emit(emit, row, 0, y) };
                }
            });
            Context::traffic(self.batch.rows() * width * (1 + emit_sweeps(emit)))
        });
    }

    pub fn embed_backward(&self, gradient: Buffer, table: WeightsId) {
        let Context { network, parameter_sets, .. } = self.context;
        // A tied softmax has already written its share of the table's gradient.
        let adds = self.accumulates() || network.softmax.is_tied_to(table);
        self.context.timed("embedding", &network.weights[table].name, Pass::Wgrad, || {
            for (id, words) in network.tables(table) {
                let inputs = self.batch.inputs.iter().map(|&word| word as usize).zip(0..);
                let own = inputs.filter(|(word, _)| words.contains(word));
                let uses = own.map(|(word, row)| (word - words.start, row)).collect();
                self.add_rows(gradient, uses, &parameter_sets[id], adds);
            }
            Context::traffic(2 * self.batch.rows() * network.weights[table].inputs)
        });
    }

    /// Each of the `uses` is a row of the table, and a row of the batch that looked it up. A task owns some packets of
    /// the table's rows, and adds to them in the batch's order. It clears only those that the last batch used.
    fn add_rows(&self, gradient: Buffer, mut uses: Vec<(usize, usize)>, parameters: &ParameterSet, adds: bool) {
        let cores = self.context.cores;
        let width = parameters.weights.inputs;
        uses.sort_unstable();
        let first_use = |word: usize| uses.partition_point(|&(used, _)| used < word);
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
                parameters.set_has_gradient(word / LANES, true);
                copy(&cores.isa, self.buffer(gradient).row(row), RowMut::of(d));
                add_floats(&cores.isa, sums_of(span(word, 1)), d.as_flattened());
            }
        });
    }
}
