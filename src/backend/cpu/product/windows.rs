//! The left operand of a product, which is read in place.

use std::ops::Range;

use super::toom_cook::Algorithm;
use crate::backend::cpu::memory::{Matrix, span};
use crate::backend::cpu::row::Row;

/// Each *window* is a few consecutive `sources`, which give one row of a product's result or, by Toom-Cook, a few.
#[derive(Default)]
pub struct Windows<'a> {
    /// The words of rows in the storage format: of a buffer, of a carried state, or of zeros.
    pub sources: Vec<&'a [f32]>,
    /// Each window's first source.
    pub starts: Vec<usize>,
    /// The row of the result that follows each window's last.
    ends: Vec<usize>,
}

impl<'a> Windows<'a> {
    /// A window for each row, for a matrix with one tap.
    pub fn of_rows(rows: impl Iterator<Item = Row<'a>>) -> Windows<'a> {
        let sources: Vec<_> = rows.map(|row| row.words).collect();
        Windows { starts: (0..sources.len()).collect(), ends: (1..=sources.len()).collect(), sources }
    }

    pub fn of_matrix(matrix: &'a Matrix) -> Windows<'a> {
        Windows::of_rows((0..matrix.rows).map(|row| matrix.row(row)))
    }

    /// Adds the windows that give `rows` more rows. They read `sources`, and `zeros` where those run out.
    pub fn push_segment(
        &mut self,
        algorithm: Algorithm,
        rows: usize,
        sources: impl Iterator<Item = Row<'a>>,
        zeros: Row<'a>,
    ) {
        let first_source = self.sources.len();
        let first_row = self.rows();
        let outputs = algorithm.outputs();
        for offset in (0..rows).step_by(outputs) {
            self.starts.push(first_source + offset);
            self.ends.push(first_row + rows.min(offset + outputs));
        }
        self.sources.extend(sources.map(|row| row.words));
        let last_offset = rows.next_multiple_of(outputs) - outputs;
        self.sources.resize(first_source + last_offset + algorithm.products(), zeros.words);
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// How many rows the result has.
    pub fn rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The rows of the result that `window` gives.
    pub fn rows_of(&self, window: usize) -> Range<usize> {
        let first = window.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        first..self.ends[window]
    }

    pub fn sources_of(&self, window: usize, count: usize) -> &[&'a [f32]] {
        &self.sources[span(self.starts[window], count)]
    }
}
