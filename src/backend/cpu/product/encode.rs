//! Turns one stretch of floats into a product's words: along a row, or down the 16 columns of a panel.
//!
//! A stretch of 16-bit integers is scaled to a norm of at most [`INT16_NORM`]. By Cauchy and Schwarz, the sum of the
//! products of two such stretches then fits 32 bits, whatever they hold. A stretch with an infinity or a NaN gets such
//! a scale, which every sum that it enters inherits.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use crate::backend::cpu::row::{Format, Row};
use crate::backend::cpu::simd::{ByteCode, LANES, Packet, ROUNDER, Vector, vectorized};

const INT16_LIMIT: f32 = 32_767.0;
/// The root of 2³¹ is 46,340, and rounding adds at most 8 to the norm of 256 terms.
const INT16_NORM: f32 = 46_000.0;
/// Smaller stretches are scaled as if they reached this, so that their factor stays finite.
const SMALLEST_MAGNITUDE: f32 = 1e-30;
/// A stretch whose largest magnitude is in this range has a sum of squares that f32 holds without scaling.
const SQUARABLE: Range<f32> = 1e-12..1e16;
/// Sums of squares start here. That is negligible beside such a stretch's, and keeps them from being subnormal.
const LEAST_SQUARES: f32 = 1e-34;

/// What a product needs of a stretch of integers, besides their words.
#[derive(Clone, Copy)]
pub struct Scaling {
    /// The value of the integer 1.
    pub scale: f32,
    /// The sum of the integers, in 8 bits.
    pub total: f32,
}

impl Scaling {
    const NONE: Scaling = Scaling { scale: 1.0, total: 0.0 };

    /// The two words that follow an activation's row. The second is the integer that its sums start from, which cancels
    /// the offset of the weights.
    pub fn words(self, weights: ByteCode) -> [f32; 2] {
        let start = -(self.total * weights.offset) as i32;
        [self.scale, f32::from_bits(start.cast_unsigned())]
    }
}

/// The factor that takes each lane's `largest` magnitude to `limit`.
#[inline(always)]
fn factor_to<V: Vector>(limit: f32, largest: V) -> V {
    V::splat(limit) / V::splat(SMALLEST_MAGNITUDE).max(largest)
}

/// Lowers `factor` where the `squares` of the values that it gives add up to too much.
#[inline(always)]
fn within_norm<V: Vector>(factor: V, squares: V) -> V {
    factor * V::splat(1.0).min(V::splat(INT16_NORM) / squares.sqrt())
}

/// Writes the bytes that `$piece` makes of each packet of `$row`, end to end, to every `$stride`th packet of `$target`.
/// It is a macro because a closure would be compiled without the vector instructions.
macro_rules! fill {
    ($row:ident, $target:ident, $stride:ident, $per_word:literal, |$values:ident| $piece:expr) => {
        let packets = $row.packets();
        for index in 0..packets.div_ceil($per_word) {
            let pieces: &mut [[f32; LANES / $per_word]; $per_word] =
                bytemuck::must_cast_mut(&mut $target[index * $stride]);
            for (place, piece) in pieces.iter_mut().enumerate() {
                let packet = index * $per_word + place;
                let $values = if packet < packets { $row.load::<V>(packet) } else { V::splat(0.0) };
                *piece = bytemuck::must_cast($piece);
            }
        }
    };
}

/// The largest magnitude of `row` times `factor`, and the sum of its squares. A short row waits for latencies, so both
/// come from one pass.
#[inline(always)]
fn measure<V: Vector>(row: Row, factor: f32) -> (f32, f32) {
    let mut largest = V::splat(0.0);
    let mut squares = V::splat(LEAST_SQUARES);
    for packet in 0..row.packets() {
        let values = row.load::<V>(packet) * V::splat(factor);
        largest = largest.max_magnitude(values);
        squares = values.mul_add(values, squares);
    }
    (largest.largest_magnitude(), squares.sum())
}

#[inline(always)]
fn encode_row_in<V: Vector>(
    arithmetic: Arithmetic,
    bytes: ByteCode,
    row: Row,
    target: &mut [Packet],
    stride: usize,
) -> Scaling {
    match arithmetic {
        Arithmetic::F32 => {
            fill!(row, target, stride, 1, |values| values.packet());
            Scaling::NONE
        }
        Arithmetic::Bf16 => {
            fill!(row, target, stride, 2, |values| values.narrow());
            Scaling::NONE
        }
        Arithmetic::Int16 => {
            let (largest, squares) = measure::<V>(row, 1.0);
            let factor = factor_to(INT16_LIMIT, V::splat(largest));
            let factor = if SQUARABLE.contains(&largest) {
                factor.min(V::splat(INT16_NORM / squares.sqrt()))
            } else {
                within_norm(factor, V::splat(measure::<V>(row, factor.packet()[0]).1))
            };
            fill!(row, target, stride, 2, |values| values.mul_add(factor, V::splat(ROUNDER)).low_16_bits());
            Scaling { scale: factor.packet()[0].recip(), total: 0.0 }
        }
        Arithmetic::Int8 => {
            let factor = factor_to(bytes.limit, V::splat(measure::<V>(row, 1.0).0));
            let rounder = V::splat(ROUNDER + bytes.offset);
            let mut total = V::splat(0.0);
            fill!(row, target, stride, 4, |values| {
                let rounded = values.mul_add(factor, rounder);
                total = total + (rounded - rounder);
                rounded.low_8_bits()
            });
            Scaling { scale: factor.packet()[0].recip(), total: total.sum() }
        }
    }
}

/// The values of one step of a panel that holds pairs. Past the last term they are zero.
#[inline(always)]
fn pair<V: Vector>(terms: &[Packet], step: usize) -> (V, V) {
    let low = terms.get(2 * step).unwrap_or(&[0.0; LANES]);
    let high = terms.get(2 * step + 1).unwrap_or(&[0.0; LANES]);
    (V::load(low), V::load(high))
}

vectorized! {
    /// Writes the words of `row` to every `stride`th packet of `target`, and fills the last with zeros.
    pub fn encode_row<V>(
        arithmetic: Arithmetic,
        bytes: ByteCode,
        row: Row,
        target: &mut [Packet],
        stride: usize,
    ) -> Scaling {
        // Naming the format gives each its own loops.
        match row.format {
            Format::F32 => encode_row_in::<V>(arithmetic, bytes, Row { format: Format::F32, ..row }, target, stride),
            Format::Bf16 => encode_row_in::<V>(arithmetic, bytes, Row { format: Format::Bf16, ..row }, target, stride),
        }
    }

    /// Fills a stretch of a `panel`, with its scales, from a packet of columns for each of its `terms`.
    pub fn encode_panel<V>(arithmetic: Arithmetic, terms: &[Packet], panel: &mut [Packet]) {
        match arithmetic {
            Arithmetic::F32 => panel.copy_from_slice(terms),
            Arithmetic::Int16 => {
                let (scales, panel) = panel.split_last_mut().expect("a stretch of integers ends with its scales");
                let mut largest = V::splat(0.0);
                for term in terms {
                    largest = largest.max_magnitude(V::load(term));
                }
                let factor = factor_to(INT16_LIMIT, largest);
                // Two sums hide half of the multiply-add's latency.
                let mut squares = [V::splat(0.0); 2];
                for step in 0..panel.len() {
                    let (low, high) = pair::<V>(terms, step);
                    squares[0] = (low * factor).mul_add(low * factor, squares[0]);
                    squares[1] = (high * factor).mul_add(high * factor, squares[1]);
                }
                let factor = within_norm(factor, squares[0] + squares[1]);
                let rounder = V::splat(ROUNDER);
                for (step, words) in panel.iter_mut().enumerate() {
                    let (low, high) = pair::<V>(terms, step);
                    *words = low.mul_add(factor, rounder).join_low_bits(high.mul_add(factor, rounder)).packet();
                }
                *scales = (V::splat(1.0) / factor).packet();
            }
            Arithmetic::Bf16 => unreachable!("bf16 is never mixed, and goes straight from its rows to its panels"),
            Arithmetic::Int8 => unreachable!("only gradients sum down columns, and 8 bits do not learn"),
        }
    }
}
