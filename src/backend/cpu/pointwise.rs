//! The forward and backward epilogues (residual, dropout and the gate's derivative), and the fused operations that are
//! only that.

use std::ops::Range;

use super::gate;
use super::memory::{Matrix, span};
use super::pass::Execution;
use super::row::{Row, RowMut, copy};
use super::simd::{LANES, Packet, vectorized};
use crate::backend::Dropout;
use crate::backend::dropout::pair_bits;
use crate::backend::profile::Pass;
use crate::tape::program::{Backprop, Buffer, Emit};

impl Execution<'_> {
    /// Finishes `y`, the part of a fused operation's result at `row` from packet `first` on.
    ///
    /// # Safety
    /// Nothing else may use that part of the fused operation's output buffers meanwhile.
    pub unsafe fn emit(&self, emit: &Emit, row: usize, first: usize, y: &mut [Packet]) {
        let isa = &self.context.cores.isa;
        if let Some(residual) = emit.residual {
            add_and_scale(isa, y, self.read(residual.skip, row, span(first, y.len())), residual.scale);
        }
        if let Some(plain) = emit.plain {
            // SAFETY: the caller's promise.
            unsafe { self.buffer(plain).write(isa, row, first, y) };
        }
        if let Some(dropped) = emit.dropped {
            drop_out(isa, y, &self.dropout, self.row_keys[row], dropped.site, first);
            // SAFETY: the caller's promise.
            unsafe { self.buffer(dropped.buffer).write(isa, row, first, y) };
        }
    }

    /// Finishes `d`, the part of a fused operation's input gradient at `row` from packet `first` on.
    ///
    /// # Safety
    /// As for [`Execution::emit`].
    pub unsafe fn backpropagate(&self, backprop: &Backprop, row: usize, first: usize, d: &mut [Packet]) {
        let cores = self.context.cores;
        if let Some(site) = backprop.dropout {
            drop_out(&cores.isa, d, &self.dropout, self.row_keys[row], site, first);
        }
        if backprop.addend.is_some() || backprop.scale != 1.0 {
            let addend = match backprop.addend {
                Some(addend) => self.read(addend, row, span(first, d.len())),
                None => cores.zeros(),
            };
            add_and_scale(&cores.isa, d, addend, backprop.scale);
        }
        if let Some(sum) = backprop.sum {
            // SAFETY: the caller's promise.
            unsafe { self.buffer(sum).write(&cores.isa, row, first, d) };
        }
        if let Some(unit) = backprop.gate {
            let packets = span(first * unit.gate.parts(), d.len() * unit.gate.parts());
            self.buffer(unit.gradient).prefetch_after(row, packets.clone());
            // SAFETY: the caller's promise.
            let target = unsafe { self.buffer(unit.gradient).part_mut(row, packets.clone()) };
            let preactivations = self.read(unit.preactivations, row, packets);
            gate::backward(&cores.isa, unit.gate, preactivations, d, target);
        }
    }

    pub fn read(&self, buffer: Buffer, row: usize, packets: Range<usize>) -> Row<'_> {
        self.buffer(buffer).prefetch_after(row, packets.clone());
        self.buffer(buffer).part(row, packets)
    }

    pub fn pointwise(&self, input: Buffer, emit: &Emit) {
        self.context.timed("pointwise", "", Pass::Forward, || {
            // SAFETY: each row comes once.
            self.for_each_row(self.buffer(input), &|row, y| unsafe { self.emit(emit, row, 0, y) });
            self.context.buffer_traffic(self.batch.rows() * self.width(input) * (1 + emit_sweeps(emit)))
        });
    }

    pub fn pointwise_backward(&self, gradient: &Matrix, width: usize, backprop: &Backprop) {
        self.context.timed("pointwise", "", Pass::Dgrad, || {
            // SAFETY: each row comes once.
            self.for_each_row(gradient, &|row, d| unsafe { self.backpropagate(backprop, row, 0, d) });
            self.context.buffer_traffic(self.batch.rows() * width * (1 + backprop_sweeps(backprop)))
        });
    }

    /// Hands `task` a copy of each row.
    fn for_each_row(&self, matrix: &Matrix, task: &(dyn Fn(usize, &mut [Packet]) + Sync)) {
        let cores = self.context.cores;
        cores.pool.split(self.batch.rows(), matrix.packets * LANES, &|rows, scratch| {
            let values = &mut scratch[..matrix.packets];
            for row in rows {
                copy(&cores.isa, matrix.row(row), RowMut::of(values));
                task(row, values);
            }
        });
    }
}

/// How many values the forward epilogue reads and writes for each channel.
pub(super) fn emit_sweeps(emit: &Emit) -> usize {
    usize::from(emit.residual.is_some()) + usize::from(emit.plain.is_some()) + usize::from(emit.dropped.is_some())
}

/// How many values the backward epilogue reads and writes for each channel.
pub(super) fn backprop_sweeps(backprop: &Backprop) -> usize {
    let gate = backprop.gate.map_or(0, |unit| 2 * unit.gate.parts());
    usize::from(backprop.addend.is_some()) + usize::from(backprop.sum.is_some()) + gate
}

vectorized! {
    pub(super) fn add_floats<V>(sums: &mut [f32], addends: &[f32]) {
        for (sum, addend) in sums.iter_mut().zip(addends) {
            *sum += addend;
        }
    }

    fn add_and_scale<V>(values: &mut [Packet], addends: Row, scale: f32) {
        for (packet, value) in values.iter_mut().enumerate() {
            *value = ((V::load(value) + addends.load(packet)) * V::splat(scale)).packet();
        }
    }

    /// Applies a dropout mask to `values`, which begin at packet `first` of their row.
    fn drop_out<V>(values: &mut [Packet], dropout: &Dropout, row_key: u32, site: u32, first: usize) {
        let scale = dropout.scale();
        let threshold = dropout.threshold;
        let first_pair = (first * LANES / 2) as u32;
        let (pairs, _) = values.as_flattened_mut().as_chunks_mut();
        for (pair, [low, high]) in pairs.iter_mut().enumerate() {
            let bits = pair_bits(row_key, site, first_pair.wrapping_add(pair as u32));
            *low *= if bits & 0xffff >= threshold { scale } else { 0.0 };
            *high *= if bits >> 16 >= threshold { scale } else { 0.0 };
        }
    }
}
