//! Turns matrices on their side, a square of 16 × 16 words at a time.

use crate::backend::cpu::simd::{Isa, LANES, Packet, vectorized};

/// Fills a stretch of a `panel` that has this many `steps` from `squares` of words and, if it has room, their `scales`.
pub fn finish_panel(isa: &Isa, squares: &[Packet], scales: Packet, steps: usize, panel: &mut [Packet]) {
    let (steps, rest) = panel.split_at_mut(steps);
    transpose_steps(isa, squares, steps);
    rest.fill(scales);
}

vectorized! {
    /// Fills the rows of `band` with the columns of `matrix`, from column `first` on.
    pub fn transpose_band<V>(matrix: &[f32], columns: usize, first: usize, band: &mut [f32]) {
        let row_len = matrix.len() / columns;
        let mut square = [[0.0; LANES]; LANES];
        let mut turned = [[0.0; LANES]; LANES];
        for (group, sources) in matrix.chunks(LANES * columns).enumerate() {
            for (packet, targets) in band.chunks_mut(LANES * row_len).enumerate() {
                for (values, source) in square.iter_mut().zip(sources.chunks(columns)) {
                    *values = V::load_start(&source[first + packet * LANES..]).packet();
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

    /// Makes the `steps` of a panel from `squares`, each of which has 16 steps of each column.
    fn transpose_steps<V>(squares: &[Packet], steps: &mut [Packet]) {
        for (square, steps) in squares.as_chunks().0.iter().zip(steps.chunks_mut(LANES)) {
            if steps.len() == LANES {
                V::transpose(square, steps, 1);
            } else {
                let mut last = [[0.0; LANES]; LANES];
                V::transpose(square, &mut last, 1);
                steps.copy_from_slice(&last[..steps.len()]);
            }
        }
    }

    /// Makes each column of `squares` of steps a row of `rows`, which are `stride` apart.
    pub fn transpose_panel<V>(squares: &[Packet], rows: &mut [Packet], stride: usize) {
        for (index, square) in squares.as_chunks().0.iter().enumerate() {
            V::transpose(square, &mut rows[index..], stride);
        }
    }
}
