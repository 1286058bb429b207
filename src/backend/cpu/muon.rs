//! Muon's orthogonalisation of one matrix, by the products that the layers use and in their arithmetic.

use super::memory::{Matrix, span};
use super::pass::Context;
use super::product::arithmetic::SumLayout;
use super::product::encode::encode_row;
use super::product::gemm::{Epilogue, Panels, panel_stride};
use super::product::scratch::Scratch;
use super::product::toom_cook::Algorithm;
use super::product::transpose::{finish_panel, transpose_band};
use super::product::windows::Windows;
use super::row::{Format, Row, RowMut, copy};
use super::simd::{LANES, Packet, packets_for, vectorized};
use crate::backend::optimizer::{NEWTON_SCHULZ, NEWTON_SCHULZ_ITERATIONS};
use crate::backend::profile::Work;
use crate::error::Result;

const ONE_PRODUCT: Algorithm = Algorithm::Direct { taps: 1 };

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
        cores.pool.split(short, long, &|rows, _| {
            for row in rows {
                // SAFETY: tasks have different rows.
                let target = unsafe { x.part_mut(row, 0..x.packets) };
                load(isa, &direction[span(row * long, long)], norm.recip(), target);
            }
        });

        let [a, b, c] = NEWTON_SCHULZ;
        for _ in 0..NEWTON_SCHULZ_ITERATIONS {
            // SAFETY: an epilogue has its part of the row to itself, and the operands are other matrices.
            let keep = |row, first, sums: &mut [Packet]| unsafe { gram.write(isa, row, first, sums) };
            self.multiply_matrices(&x, Right::Transposed(&x, long), &keep)?;
            self.multiply_matrices(&gram, Right::Plain(&gram), &|row, first, sums| {
                blend(isa, sums, c, gram.part(row, span(first, sums.len())), b);
                // SAFETY: as above.
                unsafe { factor.write(isa, row, first, sums) };
            })?;
            self.multiply_matrices(&factor, Right::Plain(&x), &|row, first, sums| {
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
        let flops = (NEWTON_SCHULZ_ITERATIONS * 2 * short * short * (2 * long + short)) as u64;
        Ok(Work { flops, issued_flops: flops, ..Context::traffic(2 * direction.len()) })
    }

    fn multiply_matrices(&self, left: &Matrix, right: Right, epilogue: Epilogue) -> Result<()> {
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
        let panels = Panels { packets, count, stride, algorithm: ONE_PRODUCT, sum, bias: None };
        self.multiply(&panels, &Windows::of_matrix(left), 1, false, epilogue).map(drop)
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
