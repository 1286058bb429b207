//! One matrix with its gains and biases: their values, gradients and momentum in row order, and the copies packed for
//! the products.
//!
//! Products see its outputs as *columns*, in which the parts take turns packet by packet: 16 values, their 16 gates,
//! the next 16 values. So whatever one channel's gate or cell needs is in the same block.

use std::ops::Range;
use std::sync::Arc;

use super::cores::Cores;
use super::memory::{Memory, Meter, span};
use super::packing::{Panels, Strip, pack_columns, pack_steps, transpose_band};
use super::row::Format;
use super::simd::{Isa, LANES, packets_for, vectorized};
use crate::backend::Store;
use crate::error::Result;
use crate::tensor::{Field, Weights};

/// Threads that fill new memory take about a huge page each, and so share the page faults.
const PAGE_FLOATS: usize = 1 << 19;

/// A matrix, its gains and its biases, end to end.
pub(super) struct Fields {
    memory: Memory,
    matrix_len: usize,
    outputs: usize,
}

impl Fields {
    fn new(meter: &Arc<Meter>, weights: &Weights) -> Result<Fields> {
        let len = weights.len(Field::Matrix) + 2 * weights.outputs();
        let memory = Memory::new(meter, packets_for(len))?;
        Ok(Fields { memory, matrix_len: weights.len(Field::Matrix), outputs: weights.outputs() })
    }

    fn locate(&self, field: Field, range: Range<usize>) -> Range<usize> {
        let start = match field {
            Field::Matrix => 0,
            Field::Gain => self.matrix_len,
            Field::Bias => self.matrix_len + self.outputs,
        };
        span(start + range.start, range.len())
    }

    pub fn part(&self, field: Field, range: Range<usize>) -> &[f32] {
        self.memory.floats(self.locate(field, range))
    }

    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part_mut(&self, field: Field, range: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.floats_mut(self.locate(field, range)) }
    }
}

/// Everything that the backend holds for one [`Weights`].
pub(super) struct ParameterSet {
    pub weights: Weights,
    pub values: Fields,
    gradients: Option<Fields>,
    momentum: Option<Fields>,
    /// The format of the packed copies.
    pub format: Format,
    /// The forward product's copy, with the normalisation folded in: `[packet of columns][tap][input]`, and then the
    /// biases.
    forward: Option<Memory>,
    /// The input gradient's copy: `[packet of inputs][tap][column]`.
    backward: Option<Memory>,
    /// Whether the packed copies that exist hold the present values.
    is_packed: bool,
}

impl ParameterSet {
    pub fn new(meter: &Arc<Meter>, weights: &Weights, format: Format) -> Result<ParameterSet> {
        let values = Fields::new(meter, weights)?;
        let weights = weights.clone();
        Ok(ParameterSet {
            weights,
            values,
            gradients: None,
            momentum: None,
            format,
            forward: None,
            backward: None,
            is_packed: false,
        })
    }

    pub fn input_packets(&self) -> usize {
        packets_for(self.weights.inputs)
    }

    pub fn output_packets(&self) -> usize {
        self.weights.parts * packets_for(self.weights.width)
    }

    /// The outputs in one packet of columns.
    pub fn outputs_in(&self, packet: usize) -> Range<usize> {
        let Weights { parts, width, .. } = self.weights;
        let channel = packet / parts * LANES;
        let part = packet % parts;
        span(part * width + channel, LANES.min(width - channel))
    }

    /// The output in one column, or `None` for padding.
    pub fn output_at(&self, column: usize) -> Option<usize> {
        self.outputs_in(column / LANES).nth(column % LANES)
    }

    /// The steps of one tap's sum over the inputs.
    fn forward_depth(&self) -> usize {
        self.format.packed(self.weights.inputs)
    }

    /// The steps of one tap's sum over the columns, up to the last that is not padding.
    fn backward_depth(&self) -> usize {
        let last = self.output_packets() - 1;
        self.format.packed(last * LANES + self.outputs_in(last).len())
    }

    pub fn store(&self, store: Store) -> Option<&Fields> {
        match store {
            Store::Values => Some(&self.values),
            Store::Gradients => self.gradients.as_ref(),
            Store::Momentum => self.momentum.as_ref(),
        }
    }

    /// Allocates `store` on first use.
    pub fn reserve(&mut self, meter: &Arc<Meter>, store: Store) -> Result<&mut Fields> {
        let slot = match store {
            Store::Values => return Ok(&mut self.values),
            Store::Gradients => &mut self.gradients,
            Store::Momentum => &mut self.momentum,
        };
        Ok(match slot {
            Some(fields) => fields,
            None => slot.insert(Fields::new(meter, &self.weights)?),
        })
    }

    pub fn gradients(&self) -> &Fields {
        self.gradients.as_ref().expect("gradients are reserved before learning")
    }

    pub fn momentum(&self) -> &Fields {
        self.momentum.as_ref().expect("momentum is reserved before an update")
    }

    /// A field that is about to be replaced.
    fn overwritten(&mut self, meter: &Arc<Meter>, store: Store, field: Field) -> Result<&mut [f32]> {
        if store == Store::Values {
            self.is_packed = false;
        }
        let len = self.weights.len(field);
        // SAFETY: `self` is borrowed exclusively.
        Ok(unsafe { self.reserve(meter, store)?.part_mut(field, 0..len) })
    }

    pub fn write(&mut self, cores: &Cores, meter: &Arc<Meter>, store: Store, field: Field, new: &[f32]) -> Result<()> {
        let target = self.overwritten(meter, store, field)?;
        cores.pool.split_mut(target, PAGE_FLOATS, PAGE_FLOATS, &|page, target| {
            target.copy_from_slice(&new[span(page * PAGE_FLOATS, target.len())]);
        });
        Ok(())
    }

    /// Transposes straight into place: the page faults of a copy in between would cost more than the transposition.
    pub fn write_transposed(&mut self, cores: &Cores, meter: &Arc<Meter>, store: Store, new: &[f32]) -> Result<()> {
        let outputs = self.weights.outputs();
        let row_len = self.weights.row_len();
        let band = (PAGE_FLOATS / row_len).max(1).next_multiple_of(LANES);
        let target = self.overwritten(meter, store, Field::Matrix)?;
        cores.pool.split_mut(target, band * row_len, band * row_len, &|index, rows| {
            transpose_band(&cores.isa, new, outputs, index * band, rows);
        });
        Ok(())
    }

    fn forward_len(&self) -> usize {
        self.output_packets() * self.weights.taps * self.forward_depth()
    }

    pub fn forward(&self) -> Panels<'_> {
        let memory = self.forward.as_ref().expect("a matrix is packed before it is used");
        let (packets, bias) = memory.packets(0..memory.len()).split_at(self.forward_len());
        let taps = self.weights.taps;
        let depth = self.forward_depth();
        Panels { packets, count: self.output_packets(), stride: taps * depth, taps, depth, bias: Some(bias) }
    }

    pub fn backward(&self) -> Panels<'_> {
        let memory = self.backward.as_ref().expect("a matrix is packed before it learns");
        let packets = memory.packets(0..memory.len());
        let taps = self.weights.taps;
        let depth = self.backward_depth();
        Panels { packets, count: self.input_packets(), stride: taps * depth, taps, depth, bias: None }
    }

    /// Brings the packed copies up to date, including the one for the backward pass if `learning`.
    pub fn prepare(&mut self, cores: &Cores, meter: &Arc<Meter>, learning: bool) -> Result<()> {
        if !self.weights.role.is_multiplied() {
            return Ok(());
        }
        if self.forward.is_none() {
            self.forward = Some(Memory::new(meter, self.forward_len() + self.output_packets())?);
        }
        if learning && self.backward.is_none() {
            self.backward = Some(Memory::new(meter, self.input_packets() * self.weights.taps * self.backward_depth())?);
            self.is_packed = false;
        }
        if !self.is_packed {
            cores.pool.split(self.output_packets(), LANES * self.weights.row_len(), &|packets, _| {
                for packet in packets {
                    // SAFETY: `self` is borrowed exclusively, and tasks have different packets.
                    unsafe { self.pack(&cores.isa, packet) };
                }
            });
            self.is_packed = true;
        }
        Ok(())
    }

    /// Copies one packet of columns to the packed weights.
    ///
    /// # Safety
    /// Nothing else may use that packet's packed weights meanwhile.
    pub unsafe fn pack(&self, isa: &Isa, packet: usize) {
        let Some(forward) = &self.forward else { return };
        let Weights { taps, inputs, normalized, biased, .. } = self.weights;
        let outputs = self.outputs_in(packet);
        let row_len = self.weights.row_len();
        let matrix = self.values.part(Field::Matrix, outputs.start * row_len..outputs.end * row_len);
        let mut scales = [0.0; LANES];
        let gains = self.values.part(Field::Gain, outputs.clone());
        for ((scale, row), gain) in scales.iter_mut().zip(matrix.chunks(row_len)).zip(gains) {
            *scale = if normalized { gain * inverse_norm(isa, row) } else { 1.0 };
        }
        let strip = |first: usize, len| Strip {
            values: &matrix[first..],
            stride: row_len,
            len,
            scales: &scales[..outputs.len()],
        };
        let format = self.format;
        let depth = self.forward_depth();
        for tap in 0..taps {
            let first_step = (packet * taps + tap) * depth;
            // SAFETY: the panel belongs to this packet.
            let steps = unsafe { forward.packets_mut(span(first_step, depth)) };
            pack_columns(isa, format, &strip(tap * inputs, inputs), steps);
        }
        if biased {
            let first_bias = (self.forward_len() + packet) * LANES;
            // SAFETY: these biases belong to this packet too.
            let bias = unsafe { forward.floats_mut(span(first_bias, outputs.len())) };
            bias.copy_from_slice(self.values.part(Field::Bias, outputs.clone()));
        }

        let Some(backward) = &self.backward else { return };
        let depth = self.backward_depth();
        let first_step = format.packed(packet * LANES);
        for tap in 0..taps {
            for panel in 0..self.input_packets() {
                let first_input = panel * LANES;
                let strip = strip(tap * inputs + first_input, LANES.min(inputs - first_input));
                let tap_start = (panel * taps + tap) * depth;
                // SAFETY: these steps of the panel are this packet's columns.
                let steps = unsafe { backward.packets_mut(span(tap_start + first_step, format.packed(outputs.len()))) };
                pack_steps(isa, format, &strip, steps);
            }
        }
    }
}

/// Returns `1 / ‖row‖`, or zero for a row of zeros, which has no direction.
pub(super) fn inverse_norm(isa: &Isa, row: &[f32]) -> f32 {
    let square = dot(isa, row, row);
    if square == 0.0 { 0.0 } else { square.sqrt().recip() as f32 }
}

vectorized! {
    pub(super) fn dot<V>(a: &[f32], b: &[f32]) -> f64 {
        // Short runs in f32, summed in f64, keep the error independent of the length.
        const RUN: usize = 64 * LANES;
        let mut total = 0.0;
        for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
            let (a, a_rest) = a.as_chunks::<LANES>();
            let (b, b_rest) = b.as_chunks::<LANES>();
            let mut sum = V::splat(0.0);
            for (a, b) in a.iter().zip(b) {
                sum = V::load(a).mul_add(V::load(b), sum);
            }
            total += f64::from(sum.sum());
            for (a, b) in a_rest.iter().zip(b_rest) {
                total += f64::from(a * b);
            }
        }
        total
    }
}
