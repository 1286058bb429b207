//! Muon's orthogonalisation of one matrix, by the products that the layers use and in their arithmetic.

use std::ops::Range;

use super::memory::{Matrix, span};
use super::pass::Context;
use super::product::arithmetic::SumLayout;
use super::product::encode::encode_row;
use super::product::gemm::{Epilogue, Panels, panel_stride};
use super::product::grid::Cut;
use super::product::scratch::Scratch;
use super::product::toom_cook::Algorithm;
use super::product::transpose::{finish_panel, transpose_band, transpose_panel};
use super::product::windows::Windows;
use super::row::{Format, Row, RowMut, copy};
use super::simd::{LANES, Packet, packets_for, vectorized};
use crate::backend::optimizer::{NEWTON_SCHULZ, NEWTON_SCHULZ_ITERATIONS, muon_flops};
use crate::backend::profile::Work;
use crate::error::Result;

const ONE_PRODUCT: Algorithm = Algorithm::Direct { taps: 1 };
/// A symmetric product takes its rows in bands, each only as far as the diagonal. A band is whole tiles and packets.
const BAND_UNIT: usize = 48;
const MOST_BANDS: usize = 8;

/// Which way a product reads its right operand.
#[derive(Clone, Copy)]
enum Right<'a> {
    /// The sum runs down the matrix's rows.
    Plain(&'a Matrix<'a>),
    /// The sum runs along this many values of each row.
    Transposed(&'a Matrix<'a>, usize),
}

impl Context<'_> {
    /// Replaces `direction`, which has rows of `row_len` and a norm of `norm`, with its orthogonalised form.
    pub fn orthogonalize(&self, direction: &mut [f32], row_len: usize, norm: f32) -> Result<Work> {
        let rows = direction.len() / row_len;
        if rows <= row_len {
            return self.iterate(direction, row_len, norm);
        }
        // The cost grows with the cube of the number of rows, so a tall matrix is turned on its side.
        let memory = self.arena.matrix(1, packets_for(direction.len()), Format::F32)?;
        // SAFETY: nothing else has the matrix.
        let turned = unsafe { memory.floats_mut(0, 0..direction.len()) };
        self.transpose(direction, row_len, turned);
        let work = self.iterate(turned, rows, norm)?;
        self.transpose(turned, rows, direction);
        Ok(work)
    }

    fn transpose(&self, matrix: &[f32], columns: usize, target: &mut [f32]) {
        let band = LANES * matrix.len() / columns;
        self.cores.pool.split_mut(target, band, band, &|index, rows| {
            transpose_band(&self.cores.isa, matrix, columns, index * LANES, rows);
        });
    }

    fn iterate(&self, direction: &mut [f32], long: usize, norm: f32) -> Result<Work> {
        let Context { cores, arena, .. } = *self;
        let isa = &cores.isa;
        let short = direction.len() / long;
        let x = arena.matrix(short, packets_for(long), cores.format)?;
        let gram = arena.matrix(short, packets_for(short), cores.format)?;
        let factor = arena.matrix(short, packets_for(short), cores.format)?;
        let lower = arena.matrix(short, packets_for(short), Format::F32)?;
        cores.pool.split(short, long, &|rows, _| {
            for row in rows {
                // SAFETY: tasks have different rows.
                let target = unsafe { x.part_mut(row, 0..x.packets) };
                load(isa, &direction[span(row * long, long)], norm.recip(), target);
            }
        });

        let [a, b, c] = NEWTON_SCHULZ;
        for _ in 0..NEWTON_SCHULZ_ITERATIONS {
            self.multiply_symmetric(&x, Right::Transposed(&x, long), [&lower, &gram], &|_, _, _| ())?;
            self.multiply_symmetric(&gram, Right::Plain(&gram), [&lower, &factor], &|row, first, sums| {
                blend(isa, sums, c, gram.part(row, span(first, sums.len())), b);
            })?;
            self.multiply_bands(&factor, Right::Plain(&x), [(0..short, x.packets)], &|row, first, sums| {
                blend(isa, sums, 1.0, x.part(row, span(first, sums.len())), a);
                // SAFETY: an epilogue has its part of the row to itself, and the product reads panels that were copied.
                unsafe { x.write(isa, row, first, sums) };
            })?;
        }

        cores.pool.split_mut(direction, long, long, &|first, rows| {
            for (row, target) in (first..).zip(rows.chunks_mut(long)) {
                let (whole, rest) = target.as_chunks_mut();
                let packets = whole.len();
                copy(isa, x.part(row, 0..packets), RowMut::of(whole));
                let mut last = [[0.0; LANES]];
                copy(isa, x.part(row, packets..x.packets), RowMut::of(&mut last));
                rest.copy_from_slice(&last[0][..rest.len()]);
            }
        });
        let flops = muon_flops(short, long);
        let below: usize = bands(short).map(|(rows, packets)| rows.len() * packets * LANES).sum();
        let issued_flops = (NEWTON_SCHULZ_ITERATIONS * 2 * (below * (long + short) + short * short * long)) as u64;
        Ok(Work { flops, issued_flops, ..Context::traffic(2 * direction.len()) })
    }

    /// Computes the `lower` half of a symmetric product, which `finish` may change, and mirrors it into the `result`.
    fn multiply_symmetric(
        &self,
        left: &Matrix,
        right: Right,
        [lower, result]: [&Matrix; 2],
        finish: Epilogue,
    ) -> Result<()> {
        let isa = &self.cores.isa;
        self.multiply_bands(left, right, bands(left.rows), &|row, first, sums| {
            finish(row, first, sums);
            // SAFETY: an epilogue has its part of the row to itself.
            unsafe { lower.write(isa, row, first, sums) };
        })?;
        let rows_of = |packet: usize| packet * LANES..lower.rows.min((packet + 1) * LANES);
        self.cores.pool.split(lower.packets, LANES * lower.rows, &|own, _| {
            for packet in own {
                for row in rows_of(packet) {
                    // SAFETY: tasks have different rows, and the product has ended.
                    copy(isa, lower.part(row, 0..packet + 1), unsafe { result.part_mut(row, 0..packet + 1) });
                }
                for later in packet + 1..lower.packets {
                    let [mut square, mut turned] = [[[0.0; LANES]; LANES]; 2];
                    for (values, row) in square.iter_mut().zip(rows_of(later)) {
                        values.copy_from_slice(lower.part(row, span(packet, 1)).words);
                    }
                    transpose_panel(isa, &square, &mut turned, 1);
                    for (row, values) in rows_of(packet).zip(turned.chunks(1)) {
                        // SAFETY: as above.
                        copy(isa, Row::of(values), unsafe { result.part_mut(row, span(later, 1)) });
                    }
                }
            }
        });
        Ok(())
    }

    /// Computes some bands of the product's rows, each for its first so many packets.
    fn multiply_bands(
        &self,
        left: &Matrix,
        right: Right,
        bands: impl IntoIterator<Item = (Range<usize>, usize)>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let cores = self.cores;
        let (count, terms) = match right {
            Right::Plain(matrix) => (matrix.packets, matrix.rows),
            Right::Transposed(matrix, terms) => (packets_for(matrix.rows), terms),
        };
        let sum = SumLayout::new(&cores.isa, cores.arithmetic, terms);
        let memory = self.arena.matrix(count, panel_stride(ONE_PRODUCT, &sum), Format::F32)?;
        match right {
            Right::Plain(matrix) => self.make_panels(&Windows::of_matrix(matrix), 0, ONE_PRODUCT, &sum, &memory),
            Right::Transposed(matrix, _) => self.make_panels_of_rows(matrix, &sum, &memory),
        }
        let (packets, stride) = memory.whole();
        bands.into_iter().try_for_each(|(rows, count)| {
            let panels = Panels { packets, count, stride, algorithm: ONE_PRODUCT, sum, bias: None };
            let windows = Windows::of_rows(rows.clone().map(|row| left.row(row)));
            self.multiply(&panels, &windows, 1, false, &|row, first, sums| epilogue(rows.start + row, first, sums))
                .map(drop)
        })
    }

    /// Makes each 16 rows of `matrix` the columns of a panel.
    fn make_panels_of_rows(&self, matrix: &Matrix, sum: &SumLayout, panels: &Matrix) {
        let cores = self.cores;
        let isa = &cores.isa;
        cores.pool.split(panels.rows, LANES * sum.terms, &|own, scratch| {
            let squares = Scratch::of(scratch).words;
            for panel in own {
                for stretch in sum.stretches() {
                    let mut scales = [0.0; LANES];
                    for (column, scale) in scales.iter_mut().enumerate() {
                        let row = panel * LANES + column;
                        let packets = stretch.term_packets();
                        let values = if row < matrix.rows {
                            matrix.part(row, packets)
                        } else {
                            cores.zeros().part(0..packets.len())
                        };
                        *scale =
                            encode_row(isa, sum.arithmetic, isa.weight_bytes, values, &mut squares[column..], LANES)
                                .scale;
                    }
                    // SAFETY: tasks have different panels.
                    let target = unsafe { &mut panels.packets_mut(panel)[stretch.in_panel] };
                    finish_panel(isa, squares, scales, stretch.steps.len(), target);
                }
            }
        });
    }
}

/// The bands of a symmetric matrix, each with the packets that reach its last row's place on the diagonal.
fn bands(side: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    Cut::new(side, BAND_UNIT, side.next_multiple_of(BAND_UNIT))
        .refined(MOST_BANDS)
        .pieces()
        .map(|rows| (rows.clone(), packets_for(rows.end)))
}

vectorized! {
    fn load<V>(values: &[f32], scale: f32, target: RowMut) {
        let mut target = target;
        for (packet, values) in values.chunks(LANES).enumerate() {
            target.store(packet, V::load_start(values) * V::splat(scale));
        }
    }

    /// Sets `sums` to `of_sums · sums + of_row · row`.
    fn blend<V>(sums: &mut [Packet], of_sums: f32, row: Row, of_row: f32) {
        for (packet, sum) in sums.iter_mut().enumerate() {
            *sum = V::load(sum).mul_add(V::splat(of_sums), row.load::<V>(packet) * V::splat(of_row)).packet();
        }
    }
}
