//! The LSTM: one product for the inputs of all steps, then one per step over all live segments, with the cell in its
//! epilogue. Gates come as four packets at a time: i, f, g and o.

use std::cmp::Reverse;
use std::ops::Range;

use super::memory::{Matrix, span};
use super::pass::{Context, Execution};
use super::product::weight_gradient::Outer;
use super::product::windows::Windows;
use super::row::{Format, Row, RowMut};
use super::simd::{Packet, vectorized};
use crate::backend::profile::{Pass, Work};
use crate::error::Result;
use crate::tape::program::{Backprop, Buffer, Emit};
use crate::tape::{LstmWeights, WeightsId};

const GATES: usize = 4;
/// The rows of a carried state.
const HIDDEN: usize = 0;
const CELL: usize = 1;

/// What the forward pass leaves for the backward one, with a row per token.
pub(super) struct Recurrence<'a> {
    /// This holds first the input's share of the pre-activations, then the gates, and last the pre-activations'
    /// gradient.
    gates: Matrix<'a>,
    /// The states after each token, indexed by [`HIDDEN`] and [`CELL`]. Cells sum over many steps, so they are in f32
    /// at any precision.
    states: [Matrix<'a>; 2],
    /// The segments' rows, longest first, so that those still live at any step come first.
    segments: Vec<Range<usize>>,
}

impl Recurrence<'_> {
    fn time_steps(&self) -> Range<usize> {
        0..self.segments[0].len()
    }

    /// How many segments are long enough to have this time step.
    fn live(&self, step: usize) -> usize {
        self.segments.partition_point(|rows| rows.len() > step)
    }
}

impl<'a> Execution<'a> {
    /// The [`HIDDEN`] or [`CELL`] state that `row` starts from.
    fn previous<'b>(&'b self, recurrence: &'b Recurrence, weights: WeightsId, which: usize, row: usize) -> Row<'b> {
        let (segment, rows) = self.segment(row);
        if row > rows.start { recurrence.states[which].row(row - 1) } else { self.carried(segment, weights, which) }
    }

    pub fn lstm(&self, input: Buffer, weights: LstmWeights, emit: &Emit) -> Result<Recurrence<'a>> {
        let Context { cores, parameter_sets, layout, .. } = self.context;
        let parameters = &parameter_sets[weights.recurrent];
        let input = self.buffer(input);
        let mut segments: Vec<_> = self.batch.segments.iter().map(|segment| segment.rows.clone()).collect();
        segments.sort_by_key(|rows| Reverse(rows.len()));
        let hidden_states = self.matrix(parameters.input_packets(), cores.format)?;
        let cell_states = self.matrix(parameters.input_packets(), Format::F32)?;
        let gates = self.matrix(parameters.output_packets(), cores.format)?;
        let recurrence = Recurrence { gates, states: [hidden_states, cell_states], segments };
        let Recurrence { gates, states, segments } = &recurrence;

        self.context.try_timed("lstm_input", &parameters.weights.name, Pass::Forward, || {
            // SAFETY: an epilogue has its part of the row to itself.
            let store = |row, first, sums: &mut [Packet]| unsafe { gates.write(&cores.isa, row, first, sums) };
            self.context.forward(&parameter_sets[weights.input], &Windows::of_matrix(input), 1, &store)
        })?;
        self.context.try_timed("lstm_step", &parameters.weights.name, Pass::Forward, || {
            let mut work = Work::default();
            for step in recurrence.time_steps() {
                let previous = |which, row| self.previous(&recurrence, weights.recurrent, which, row);
                let live_segments = segments[..recurrence.live(step)].iter();
                let hidden = Windows::of_rows(live_segments.map(|rows| previous(HIDDEN, rows.start + step)));
                work += self.context.product(
                    parameters,
                    &parameters.forward(),
                    &hidden,
                    GATES,
                    cores.next_turn(),
                    &|live, first, sums| {
                        let row = segments[live].start + step;
                        let packets = span(first / GATES, sums.len() / GATES);
                        // SAFETY: an epilogue has its part of the row to itself, and this step reads only earlier rows.
                        unsafe {
                            let gates = gates.part_mut(row, span(first, sums.len()));
                            let cells = states[CELL].part_mut(row, packets.clone());
                            cell(&cores.isa, sums, gates, previous(CELL, row).part(packets.clone()), cells);
                            states[HIDDEN].write(&cores.isa, row, packets.start, &sums[..packets.len()]);
                            self.emit(emit, row, packets.start, &mut sums[..packets.len()]);
                        }
                    },
                )?;
            }
            for which in [HIDDEN, CELL] {
                self.carry(layout.row(weights.recurrent, which), &|last| states[which].row(last));
            }
            Ok(work)
        })?;
        Ok(recurrence)
    }

    pub fn lstm_backward(
        &self,
        recurrence: &Recurrence,
        gradient: Buffer,
        input: Buffer,
        weights: LstmWeights,
        backprop: &Backprop,
    ) -> Result<()> {
        let Context { cores, parameter_sets, arena, .. } = self.context;
        let parameters = &parameter_sets[weights.recurrent];
        let rows = self.batch.rows();
        let name = &parameter_sets[weights.input].weights.name;
        let Recurrence { gates, states, segments } = recurrence;
        let previous = |which, row| self.previous(recurrence, weights.recurrent, which, row);
        let cell_gradients = arena.matrix(segments.len(), parameters.input_packets(), Format::F32)?;

        self.context.try_timed("lstm_step", name, Pass::Dgrad, || {
            let mut work = Work::default();
            for step in recurrence.time_steps().rev() {
                let continuing = recurrence.live(step + 1);
                let next_gates = |live: usize| {
                    if live < continuing { gates.row(segments[live].start + step + 1) } else { cores.zeros() }
                };
                let later = Windows::of_rows((0..recurrence.live(step)).map(next_gates));
                work += self.context.product(
                    parameters,
                    &parameters.backward(),
                    &later,
                    1,
                    cores.next_turn(),
                    &|live, first, d_hidden| {
                        let row = segments[live].start + step;
                        let packets = span(first, d_hidden.len());
                        // SAFETY: an epilogue has its part of the row to itself, and this step reads only later gates.
                        let gates = unsafe { gates.part_mut(row, packets.start * GATES..packets.end * GATES) };
                        // SAFETY: as above.
                        let d_cells = unsafe { cell_gradients.part_mut(live, packets.clone()) };
                        // A segment that ends here has no gradient from later steps.
                        if live >= continuing {
                            d_cells.words.fill(0.0);
                        }
                        let cells =
                            [previous(CELL, row).part(packets.clone()), states[CELL].part(row, packets.clone())];
                        let d_outputs = [Row::of(d_hidden), self.buffer(gradient).part(row, packets)];
                        cell_backward(&cores.isa, d_outputs, cells, d_cells, gates);
                    },
                )?;
            }
            Ok(work)
        })?;
        let gradient = &Windows::of_matrix(gates);
        let add = self.accumulates();
        self.context.try_timed("lstm_step", name, Pass::Wgrad, || {
            let input = &Windows::of_rows((0..rows).map(|row| previous(HIDDEN, row)));
            self.context.weight_gradient(parameters, &Outer { gradient, input }, add)
        })?;
        let input_parameters = &parameter_sets[weights.input];
        self.context.try_timed("lstm_input", name, Pass::Wgrad, || {
            let input = &Windows::of_matrix(self.buffer(input));
            self.context.weight_gradient(input_parameters, &Outer { gradient, input }, add)
        })?;
        self.context.try_timed("lstm_input", name, Pass::Dgrad, || {
            // SAFETY: an epilogue has its part of the row to itself.
            let finish = |row, first, d: &mut [Packet]| unsafe { self.backpropagate(backprop, row, first, d) };
            self.context.input_gradient(input_parameters, gradient, &finish)
        })
    }
}

vectorized! {
    /// The pre-activations are `sums + gates`. This leaves the gates in `gates`, and the output at the start of `sums`.
    fn cell<V>(sums: &mut [Packet], gates: RowMut, previous: Row, cells: RowMut) {
        let mut gates = gates;
        let mut cells = cells;
        for index in 0..sums.len() / GATES {
            let first = GATES * index;
            let i = (V::load(&sums[first]) + gates.load(first)).sigmoid();
            let f = (V::load(&sums[first + 1]) + gates.load(first + 1)).sigmoid();
            let g = (V::load(&sums[first + 2]) + gates.load(first + 2)).tanh();
            let o = (V::load(&sums[first + 3]) + gates.load(first + 3)).sigmoid();
            let c = f.mul_add(previous.load(index), i * g);
            for (packet, gate) in (first..).zip([i, f, g, o]) {
                gates.store(packet, gate);
            }
            cells.store(index, c);
            sums[index] = (o * c.tanh()).packet();
        }
    }

    /// Turns `gates` into the pre-activations' gradient, and moves `d_cells` a step back. `d_hidden` is the two shares
    /// of the output's gradient, and `cells` are those before and after the step.
    fn cell_backward<V>(d_hidden: [Row; 2], cells: [Row; 2], d_cells: RowMut, gates: RowMut) {
        let one = V::splat(1.0);
        let mut d_cells = d_cells;
        let mut gates = gates;
        for index in 0..d_hidden[0].packets() {
            let first = GATES * index;
            let i: V = gates.load(first);
            let f: V = gates.load(first + 1);
            let g: V = gates.load(first + 2);
            let o: V = gates.load(first + 3);
            let squashed = cells[1].load::<V>(index).tanh();
            let d_h = d_hidden[0].load::<V>(index) + d_hidden[1].load(index);
            let d_c = (d_h * o).mul_add(one - squashed * squashed, d_cells.load(index));
            gates.store(first, d_c * g * i * (one - i));
            gates.store(first + 1, d_c * cells[0].load(index) * f * (one - f));
            gates.store(first + 2, d_c * i * (one - g * g));
            gates.store(first + 3, d_h * squashed * o * (one - o));
            d_cells.store(index, d_c * f);
        }
    }
}
