//! A product's left operand in its arithmetic. Floats are multiplied where they lie. Integers, and Toom-Cook's mixed
//! rows, are encoded first, once for all blocks.

use super::arithmetic::{Stretch, SumLayout};
use super::encode::encode_row;
use super::gemm::Panels;
use super::scratch::Scratch;
use super::toom_cook::{Algorithm, mix_rows};
use super::windows::Windows;
use crate::backend::cpu::memory::Matrix;
use crate::backend::cpu::pass::Context;
use crate::backend::cpu::row::{Format, Row};
use crate::backend::cpu::simd::{ByteCode, Isa, Packet, prefetch};
use crate::error::Result;

pub enum Operand<'a> {
    InPlace(&'a Windows<'a>),
    /// The matrix has a row for each source, so that windows still overlap.
    BySource(Matrix<'a>, &'a [usize]),
    /// The matrix has a row for each point of each window, point by point, and there are this many windows.
    ByPoint(Matrix<'a>, usize),
}

impl<'a> Operand<'a> {
    pub fn new(context: &Context<'a>, panels: &Panels, windows: &'a Windows<'a>) -> Result<Operand<'a>> {
        let Context { cores, arena, .. } = *context;
        let Panels { sum, algorithm, .. } = *panels;
        let isa = &cores.isa;
        match algorithm {
            Algorithm::Direct { .. } if !sum.arithmetic.is_scaled() => Ok(Operand::InPlace(windows)),
            Algorithm::Direct { .. } => {
                let encoded = arena.matrix(windows.sources.len(), sum.row_packets(), Format::F32)?;
                cores.pool.split(encoded.rows, sum.terms, &|sources, _| {
                    for source in sources {
                        let row = Row { words: windows.sources[source], format: cores.format };
                        // SAFETY: tasks have different rows.
                        let target = unsafe { encoded.packets_mut(source) };
                        for stretch in sum.stretches() {
                            encode(isa, &sum, &stretch, row.part(stretch.term_packets()), target);
                        }
                    }
                });
                Ok(Operand::BySource(encoded, &windows.starts))
            }
            Algorithm::ToomCook(form) => {
                let points = algorithm.products();
                let encoded = arena.matrix(points * windows.len(), sum.row_packets(), Format::F32)?;
                cores.pool.split(windows.len(), points * sum.terms, &|own, scratch| {
                    let mixed = Scratch::of(scratch).mixed;
                    for window in own {
                        // The next window's new rows are several short streams, which processors do not foresee.
                        let next = windows.sources_of((window + 1).min(windows.len() - 1), points);
                        for stretch in sum.stretches() {
                            let packets = stretch.term_packets();
                            for row in &next[points - algorithm.outputs()..] {
                                packets
                                    .clone()
                                    .for_each(|packet| prefetch(row.as_ptr().cast::<Packet>().wrapping_add(packet)));
                            }
                            mix_rows(
                                isa,
                                &form.inputs,
                                windows.sources_of(window, points),
                                packets.clone(),
                                1.0,
                                mixed,
                            );
                            for (point, values) in mixed.chunks(packets.len()).take(points).enumerate() {
                                // SAFETY: tasks have different windows.
                                let target = unsafe { encoded.packets_mut(point * windows.len() + window) };
                                encode(isa, &sum, &stretch, Row::of(values), target);
                            }
                        }
                    }
                });
                Ok(Operand::ByPoint(encoded, windows.len()))
            }
        }
    }

    /// The words that `window` has for one of its products.
    #[inline]
    pub fn row(&self, window: usize, product: usize) -> &[f32] {
        match self {
            Operand::InPlace(windows) => windows.sources[windows.starts[window] + product],
            Operand::BySource(encoded, starts) => encoded.row(starts[window] + product).words,
            Operand::ByPoint(encoded, windows) => encoded.row(product * windows + window).words,
        }
    }
}

/// Puts one stretch of `values` in its place in a `row`.
fn encode(isa: &Isa, sum: &SumLayout, stretch: &Stretch, values: Row, row: &mut [Packet]) {
    let scaling = encode_row(isa, sum.arithmetic, ByteCode::SIGNED, values, &mut row[stretch.step_packets()], 1);
    if sum.arithmetic.is_scaled() {
        row.as_flattened_mut()[stretch.scale_at..][..2].copy_from_slice(&scaling.words(isa.weight_bytes));
    }
}
