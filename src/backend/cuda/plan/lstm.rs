//! An LSTM layer. Its rows are gathered into time-major order, so that each step's are consecutive, and gathered back.

use super::planner::{EVERY_ROW, Planner, Rows, SavedLstm, gradient_into, store_into};
use crate::backend::cuda::abi::*;
use crate::backend::cuda::kernels::Epilogue;
use crate::backend::cuda::tiles::ProductKind;
use crate::backend::cuda::upload::{Region, TimeMajor};
use crate::tape::LstmWeights;
use crate::tape::program::{Backprop, Buffer, Emit};

impl Planner<'_> {
    pub(super) fn lstm(&mut self, input: Buffer, weights: LstmWeights, emit: &Emit) {
        let rows = self.batch_rows();
        let sequences = self.shape.segments;
        let learns = self.shape.task.learns();
        let input = self.buffers[input];
        let channels = self.context.packing.placements[weights.recurrent].columns;
        let saved = SavedLstm {
            input: self.matrix(rows.capacity, input.columns as usize),
            preactivations: self.matrix(rows.capacity, 4 * channels),
            outputs: self.matrix(sequences + rows.capacity, channels),
            previous_cells: if learns { self.arena.take(4 * rows.capacity * channels) } else { 0 },
        };
        let batch_rows = self.time_major(|order| order.batch_rows);
        self.pointwise_forward(rows, input, batch_rows, store_into(saved.input));
        let packed_keys = RowKeys { keys: self.time_major(|order| order.keys), ..EVERY_ROW };
        let args = ActivateArgs { rows: packed_keys, ..store_into(saved.preactivations) };
        self.launch_forward(weights.input, rows, saved.input, Epilogue::Activate(args));

        // The carry kernel copies bytes, so it sees the f32 cells as a bf16 matrix of twice the width.
        let cells = self.scratch_matrix(sequences, 2 * channels);
        let initial = saved.outputs.slice_rows(0, sequences);
        let output = saved.outputs.slice_rows(sequences, rows.capacity);
        let h_offset = self.context.states.offsets[weights.recurrent];
        let c_offset = h_offset + channels * Matrix::ELEMENT_BYTES;
        let ranks = self.time_major(|order| order.rank_ends);
        self.carry_rows(initial, h_offset, 1, ranks, 0);
        self.carry_rows(cells, c_offset, 1, ranks, 0);

        // A step reads all of h while it writes the next, so two buffers alternate.
        let states = [self.scratch_matrix(sequences, channels), self.scratch_matrix(sequences, channels)];
        for (time, step_rows) in self.time_steps().enumerate() {
            let args = LstmForwardArgs {
                step: step_rows.span,
                preactivations: saved.preactivations,
                cells: cells.data,
                previous_cells: saved.previous_cells,
                next_state: states[time % 2],
                output,
            };
            let state = if time == 0 { initial } else { states[(time - 1) % 2] };
            self.launch_forward(weights.recurrent, step_rows, state, Epilogue::LstmForward(args));
        }

        if self.has_states() {
            self.carry_rows(output, h_offset, 1, 0, self.time_major(|order| order.packed_ends));
            self.carry_rows(cells, c_offset, 1, 0, ranks);
        }
        let packed_rows = self.time_major(|order| order.packed_rows);
        self.pointwise_forward(rows, output, packed_rows, self.activate(emit));
        if learns {
            self.lstms.insert(weights.recurrent, saved);
        } else {
            self.scratch.extend([saved.input.data, saved.preactivations.data, saved.outputs.data]);
        }
    }

    pub(super) fn lstm_backward(&mut self, gradient: Buffer, weights: LstmWeights, backprop: &Backprop) {
        let saved = self.lstms.remove(&weights.recurrent).expect("the forward pass comes first");
        self.scratch.extend([saved.input.data, saved.preactivations.data, saved.outputs.data, saved.previous_cells]);
        let rows = self.batch_rows();
        let channels = saved.outputs.columns as usize;
        let cell_gradients = self.scratch_bytes(4 * self.shape.segments * channels);
        for step_rows in self.time_steps().rev() {
            let args = LstmBackwardArgs {
                step: step_rows.span,
                preactivations: saved.preactivations,
                previous_cells: saved.previous_cells,
                cell_gradients,
                output_gradient: self.buffers[gradient],
                batch_rows: self.time_major(|order| order.batch_rows),
            };
            let span = step_rows.span + std::mem::offset_of!(LstmStep, backward) as u64;
            let step_rows = Rows { span, ..step_rows };
            let product = self.dgrad(ProductKind::LstmBackward, weights.recurrent, step_rows, saved.preactivations);
            self.launch(&product, Epilogue::LstmBackward(args));
        }

        let previous = self.scratch_matrix(rows.capacity, channels);
        let previous_rows = self.time_major(|order| order.previous_rows);
        self.pointwise_forward(rows, saved.outputs, previous_rows, store_into(previous));
        let recurrent_gradient = self.wgrad(weights.recurrent, rows, saved.preactivations, previous);
        self.launch_wgrad(&recurrent_gradient);

        let input_gradient = self.scratch_matrix(rows.capacity, saved.input.columns as usize);
        self.backward_products(weights.input, rows, saved.preactivations, saved.input, gradient_into(input_gradient));
        let packed_rows = self.time_major(|order| order.packed_rows);
        self.pointwise_backward(input_gradient, packed_rows, self.backprop(backprop));
    }

    fn time_major<T: bytemuck::Pod>(&self, region: impl Fn(&TimeMajor) -> Region<T>) -> Address {
        self.uploaded(|upload| region(&upload.time_major), 0)
    }

    /// Each step's rows. An `LstmStep` starts with its forward span.
    fn time_steps(&self) -> std::vec::IntoIter<Rows> {
        let capacity = self.shape.segments;
        let steps = (0..self.shape.time_steps).map(|time| {
            let live = self.layout.lengths.iter().filter(|&&length| length > time).count();
            let span = self.uploaded(|upload| upload.time_major.steps, time);
            Rows { span, capacity, typical: capacity, live, tokens: live }
        });
        steps.collect::<Vec<_>>().into_iter()
    }
}
