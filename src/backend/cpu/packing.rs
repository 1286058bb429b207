//! Reorders a matrix: from a file's columns into rows, and from rows into panels. A panel is 16 columns, with
//! a packet of words for each step of the sum.

use super::row::{Format, RowMut};
use super::simd::{LANES, Packet, Vector, vectorized};

/// The right operand of a product: `count` panels, `stride` apart, each of `depth` packets per tap.
pub(super) struct Panels<'a> {
    pub packets: &'a [Packet],
    pub count: usize,
    pub stride: usize,
    pub taps: usize,
    pub depth: usize,
    pub bias: Option<&'a [Packet]>,
}

/// `len` values from each of up to 16 rows that are `stride` apart, and a scale for each row that is there.
pub(super) struct Strip<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub len: usize,
    pub scales: &'a [f32],
}

impl Strip<'_> {
    /// One packet of a row, times its scale. Whatever lies outside the strip is zero.
    #[inline(always)]
    fn load<V: Vector>(&self, row: usize, packet: usize) -> V {
        let Some(&scale) = self.scales.get(row) else { return V::splat(0.0) };
        let first = self.len.min(packet * LANES);
        let values = &self.values[row * self.stride..];
        first_packet::<V>(&values[first..self.len]) * V::splat(scale)
    }
}

/// Loads the start of `values`. Zeros make up for what it lacks.
#[inline(always)]
fn first_packet<V: Vector>(values: &[f32]) -> V {
    match values.first_chunk() {
        Some(whole) => V::load(whole),
        None => V::load(&padded(values)),
    }
}

#[cold]
fn padded(values: &[f32]) -> Packet {
    let mut packet = [0.0; LANES];
    packet[..values.len()].copy_from_slice(values);
    packet
}

vectorized! {
    /// Fills the rows of `band` with the columns of `matrix`, from column `first` on.
    pub(super) fn transpose_band<V>(matrix: &[f32], columns: usize, first: usize, band: &mut [f32]) {
        let row_len = matrix.len() / columns;
        let mut square = [[0.0; LANES]; LANES];
        let mut turned = [[0.0; LANES]; LANES];
        for (group, sources) in matrix.chunks(LANES * columns).enumerate() {
            for (packet, targets) in band.chunks_mut(LANES * row_len).enumerate() {
                for (values, source) in square.iter_mut().zip(sources.chunks(columns)) {
                    *values = first_packet::<V>(&source[first + packet * LANES..]).packet();
                }
                V::transpose(&square, &mut turned, 1);
                for (values, target) in turned.iter().zip(targets.chunks_mut(row_len)) {
                    let rest = &mut target[group * LANES..];
                    if rest.len() < LANES {
                        rest.copy_from_slice(&values[..rest.len()]);
                    } else {
                        rest[..LANES].copy_from_slice(values);
                    }
                }
            }
        }
    }

    /// Packs for the forward product: the strip's rows become the columns of `panel`.
    pub(super) fn pack_columns<V>(format: Format, strip: &Strip, panel: &mut [Packet]) {
        let mut rows = [[0.0; LANES]; LANES];
        let mut last = [[0.0; LANES]; LANES];
        for (index, steps) in panel.chunks_mut(LANES).enumerate() {
            for (row, words) in rows.iter_mut().enumerate() {
                let mut target = RowMut { words, format };
                for packet in 0..format.per_word() {
                    target.store(packet, strip.load::<V>(row, index * format.per_word() + packet));
                }
            }
            if steps.len() == LANES {
                V::transpose(&rows, steps, 1);
            } else {
                V::transpose(&rows, &mut last, 1);
                steps.copy_from_slice(&last[..steps.len()]);
            }
        }
    }

    /// Packs for the input's gradient: the strip is one packet wide, and its rows become the `steps` of a panel.
    pub(super) fn pack_steps<V>(format: Format, strip: &Strip, steps: &mut [Packet]) {
        for (step, words) in steps.iter_mut().enumerate() {
            let values = match format {
                Format::F32 => strip.load::<V>(step, 0),
                Format::Bf16 => {
                    let low = strip.load::<V>(2 * step, 0).narrow();
                    let high = strip.load::<V>(2 * step + 1, 0).narrow();
                    V::pairs(low, high)
                }
            };
            *words = values.packet();
        }
    }
}
