//! The causal convolution. Each tap reads its row in place: in the input, in a carried state, or in a row of zeros.

use super::gate;
use super::pass::{Context, Execution};
use super::pointwise::{backprop_sweeps, emit_sweeps};
use super::product::toom_cook::Algorithm;
use super::product::weight_gradient::Outer;
use super::product::windows::Windows;
use super::row::Row;
use super::simd::Packet;
use crate::backend::profile::Pass;
use crate::error::Result;
use crate::tape::program::{Backprop, Buffer, Emit};
use crate::tape::{Gate, WeightsId};

impl Execution<'_> {
    /// The input that `tap` of `row` reads. The last tap is the row itself.
    fn tap(&self, input: Buffer, weights: WeightsId, row: usize, tap: usize) -> Row<'_> {
        let back = self.context.parameter_sets[weights].weights.taps - 1 - tap;
        let (segment, rows) = self.segment(row);
        let offset = row - rows.start;
        if back <= offset {
            self.buffer(input).row(row - back)
        } else {
            // The tap reaches back past the segment's first row.
            self.carried(segment, weights, offset + tap)
        }
    }

    /// Each segment's inputs, after those that it carries.
    fn input_windows(&self, input: Buffer, weights: WeightsId) -> Windows<'_> {
        let parameters = &self.context.parameter_sets[weights];
        let mut windows = Windows::default();
        for (index, segment) in self.batch.segments.iter().enumerate() {
            let carried = (0..parameters.weights.taps - 1).map(|row| self.carried(index, weights, row));
            let own = segment.rows.clone().map(|row| self.buffer(input).row(row));
            windows.push_segment(
                parameters.algorithm,
                segment.rows.len(),
                carried.chain(own),
                self.context.cores.zeros(),
            );
        }
        windows
    }

    /// A row's gradient comes from that row and the later ones of its segment that read it.
    fn gradient_windows(&self, gradient: Buffer, algorithm: Algorithm) -> Windows<'_> {
        let mut windows = Windows::default();
        for segment in &self.batch.segments {
            let own = segment.rows.clone().map(|row| self.buffer(gradient).row(row));
            windows.push_segment(algorithm, segment.rows.len(), own, self.context.cores.zeros());
        }
        windows
    }

    pub fn conv(
        &self,
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        preactivations: Option<Buffer>,
        emit: &Emit,
    ) -> Result<()> {
        let Context { cores, parameter_sets, layout, .. } = self.context;
        let parameters = &parameter_sets[weights];
        let rows = self.batch.rows();
        let parts = gate.parts();
        self.context.try_timed(kernel_name(parameters.algorithm), &parameters.weights.name, Pass::Forward, || {
            let windows = self.input_windows(input, weights);
            let mut work = self.context.forward(parameters, &windows, parts, &|row, first, sums| {
                if let Some(preactivations) = preactivations {
                    // SAFETY: an epilogue has its part of the row to itself.
                    unsafe { self.buffer(preactivations).write(&cores.isa, row, first, sums) };
                }
                gate::forward(&cores.isa, gate, sums);
                let packets = sums.len() / parts;
                // SAFETY: as above.
                unsafe { self.emit(emit, row, first / parts, &mut sums[..packets]) };
            })?;
            // A continuation will need all but the oldest of the last row's taps.
            for tap in 1..parameters.weights.taps {
                self.carry(layout.row(weights, tap - 1), &|last| self.tap(input, weights, last, tap));
            }
            work += self.context.buffer_traffic(rows * parameters.weights.outputs() / parts * emit_sweeps(emit));
            // The product counted its sums as stored, which they are only if they are kept.
            if preactivations.is_none() {
                work.bytes -= self.context.buffer_traffic(rows * parameters.weights.outputs()).bytes;
            }
            Ok(work)
        })
    }

    pub fn conv_backward(
        &self,
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        backprop: &Backprop,
    ) -> Result<()> {
        let parameters = &self.context.parameter_sets[weights];
        let kernel = kernel_name(parameters.algorithm);
        let layer = &parameters.weights.name;
        let gradient = &self.gradient_windows(gradient, parameters.algorithm);
        self.context.try_timed(kernel, layer, Pass::Wgrad, || {
            let outer = Outer { gradient, input: &self.input_windows(input, weights) };
            self.context.weight_gradient(parameters, &outer, self.accumulates())
        })?;
        self.context.try_timed(kernel, layer, Pass::Dgrad, || {
            // SAFETY: an epilogue has its part of the row to itself.
            let finish = |row, first, d: &mut [Packet]| unsafe { self.backpropagate(backprop, row, first, d) };
            let mut work = self.context.input_gradient(parameters, gradient, &finish)?;
            let values = self.batch.rows() * parameters.weights.inputs;
            work += self.context.buffer_traffic(values * (backprop_sweeps(backprop) - 1));
            Ok(work)
        })
    }
}

fn kernel_name(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::Direct { .. } => "conv",
        Algorithm::ToomCook(_) => "conv_toom_cook",
    }
}
