//! The causal convolution. Each tap reads its row in place: in the input, in a carried state, or in a row of zeros.

use super::gate;
use super::pass::{Context, Execution};
use super::pointwise::{backprop_sweeps, emit_sweeps};
use super::row::Row;
use super::simd::Packet;
use super::weight_gradient::Outer;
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

    pub fn conv(&self, input: Buffer, weights: WeightsId, gate: Gate, preactivations: Option<Buffer>, emit: &Emit) {
        let Context { cores, parameter_sets, layout, .. } = self.context;
        let parameters = &parameter_sets[weights];
        let rows = self.batch.rows();
        let parts = gate.parts();
        self.context.timed("conv", &parameters.weights.name, Pass::Forward, || {
            let taps = |row, tap| self.tap(input, weights, row, tap);
            let mut work = cores.forward(parameters, rows, parts, &taps, &|row, first, sums| {
                if let Some(preactivations) = preactivations {
                    // SAFETY: an epilogue has its part of the row to itself.
                    unsafe { self.buffer(preactivations).write(&cores.isa, row, first, sums) };
                }
                gate::forward(&cores.isa, gate, sums);
                let packets = sums.len() / parts;
                // SAFETY: as above.
                unsafe { self.emit(emit, row, first / parts, &mut sums[..packets]) };
            });
            // A continuation will need all but the oldest of the last row's taps.
            for tap in 1..parameters.weights.taps {
                self.carry(layout.row(weights, tap - 1), &|last| taps(last, tap));
            }
            work += self.context.buffer_traffic(rows * parameters.weights.width * emit_sweeps(emit));
            // The product counted its sums as stored, which they are only if they are kept.
            if preactivations.is_none() {
                work.bytes -= self.context.buffer_traffic(rows * parameters.weights.outputs()).bytes;
            }
            work
        });
    }

    pub fn conv_backward(
        &self,
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        backprop: &Backprop,
    ) -> Result<()> {
        let Context { cores, parameter_sets, .. } = self.context;
        let parameters = &parameter_sets[weights];
        let rows = self.batch.rows();
        let gradient = self.buffer(gradient);
        let last_tap = parameters.weights.taps - 1;
        // Each token of the weight gradient's sum is a row, and the tap of that row that reads the token.
        let mut tokens = Vec::with_capacity(rows);
        let mut starts = Vec::new();
        for (index, segment) in self.batch.segments.iter().enumerate() {
            starts.push(tokens.len());
            // The inputs in a carried state count as tokens without a gradient.
            if self.state_before(index).is_some() {
                tokens.extend((0..last_tap).map(|tap| (segment.rows.start, tap)));
            }
            tokens.extend(segment.rows.clone().map(|row| (row, last_tap)));
        }
        let outer = Outer {
            tokens: tokens.len(),
            gradient: &|token| {
                let (row, tap) = tokens[token];
                if tap == last_tap { gradient.row(row) } else { cores.zeros() }
            },
            input: &|token| {
                let (row, tap) = tokens[token];
                self.tap(input, weights, row, tap)
            },
            starts: &starts,
        };
        self.context.weight_gradient("conv", parameters, &outer, self.accumulates())?;
        self.context.timed("conv", &parameters.weights.name, Pass::Dgrad, || {
            // A row's gradient comes from the later rows of its segment that read it.
            let readers = |row: usize, tap: usize| {
                let reader = row + last_tap - tap;
                let (_, segment_rows) = self.segment(row);
                if reader < segment_rows.end { gradient.row(reader) } else { cores.zeros() }
            };
            // SAFETY: an epilogue has its part of the row to itself.
            let finish = |row, first, d: &mut [Packet]| unsafe { self.backpropagate(backprop, row, first, d) };
            let mut work = cores.input_gradient(parameters, rows, &readers, &finish);
            work += self.context.buffer_traffic(rows * parameters.weights.inputs * (backprop_sweeps(backprop) - 1));
            work
        });
        Ok(())
    }
}
