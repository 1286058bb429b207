//! Where each parameter lives on the device.
//!
//! Values, gradients and an optimiser's state are flat f32 arrays with one layout, and one more holds the bf16 operands. All
//! are padded with zeros, and a gate's parts are interleaved so that they meet in one lane of an epilogue.

use std::ops::Range;

use super::abi::{Address, Matrix, Slab, padded, pitch};
use crate::backend::optimizer::muon_scale;
use crate::tape::{Network, WeightsId};
use crate::tensor::{Field, Weights};

/// The values per block of the update, where rows do not dictate it.
const SLAB_VALUES: usize = 4096;

/// The place of one [`Weights`]. Offsets count elements.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The number of outputs, padded.
    pub rows: usize,
    /// The number of inputs, padded, which is a tap's length in the f32 arrays.
    pub columns: usize,
    /// A tap's length in the bf16 copy.
    pub tap_pitch: usize,
    pub taps: usize,
    /// The offsets of the three fields in the f32 arrays.
    pub matrix: usize,
    pub gain: Option<usize>,
    pub bias: Option<usize>,
    /// The offset of the bf16 copy.
    pub packed: Option<usize>,
    /// The slabs of the matrix, without those of the bias.
    pub slabs: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Packing {
    pub placements: Vec<Placement>,
    pub slabs: Vec<Slab>,
    /// The length of each f32 array, and that of the bf16 one.
    pub values: usize,
    pub packed_values: usize,
}

/// The device row of an output.
fn packed_row(weights: &Weights, output: usize) -> usize {
    let part = output / weights.width;
    let channel = output % weights.width;
    // Parts take turns by an epilogue's fragment. An LSTM's four must meet within two fragments.
    let group = if weights.parts == 4 { 16 } else { 32 };
    (channel / group * weights.parts + part) * group + channel % group
}

impl Packing {
    pub fn new(network: &Network) -> Packing {
        let mut packing = Packing::default();
        for id in 0..network.weights.len() {
            packing.place(network, id);
        }
        packing
    }

    fn place(&mut self, network: &Network, id: WeightsId) {
        let weights = &network.weights[id];
        let rows = weights.parts * padded(weights.width);
        let columns = padded(weights.inputs);
        let tap_pitch = pitch(weights.inputs);
        let take = |used: &mut usize, count: usize| {
            let start = *used;
            *used += count.next_multiple_of(128);
            start
        };
        let matrix = take(&mut self.values, rows * weights.taps * columns);
        let gain = weights.normalized.then(|| take(&mut self.values, rows));
        let bias = weights.biased.then(|| take(&mut self.values, rows));
        let packed = weights.is_multiplied.then(|| take(&mut self.packed_values, rows * weights.taps * tap_pitch));
        let slabs = self.slabs.len()..self.slabs.len();
        let mut placement =
            Placement { rows, columns, tap_pitch, taps: weights.taps, matrix, gain, bias, packed, slabs };

        let slab = |first_row: usize, rows: usize| Slab {
            first: (placement.matrix + first_row * placement.row_len()) as i64,
            packed: placement.packed.map_or(-1, |packed| (packed + first_row * weights.taps * tap_pitch) as i64),
            gain: placement.gain.map_or(-1, |gain| (gain + first_row) as i64),
            length: (rows * placement.row_len()) as i32,
            columns: columns as i32,
            pitch: tap_pitch as i32,
            sparse: weights.has_sparse_gradient.into(),
            is_table: weights.is_table.into(),
            muon_scale: if weights.is_table { 0.0 } else { muon_scale(network, id) },
        };
        if weights.normalized {
            self.slabs.extend((0..weights.outputs()).map(|output| slab(packed_row(weights, output), 1)));
        } else {
            let most_rows = placement.rows_per_slab();
            for first in (0..rows).step_by(most_rows) {
                self.slabs.push(slab(first, most_rows.min(rows - first)));
            }
        }
        placement.slabs.end = self.slabs.len();

        if let Some(bias) = placement.bias {
            self.slabs.extend((0..rows).step_by(SLAB_VALUES).map(|first| Slab {
                first: (bias + first) as i64,
                length: SLAB_VALUES.min(rows - first) as i32,
                packed: -1,
                gain: -1,
                ..Slab::default()
            }));
        }
        self.placements.push(placement);
    }
}

impl Placement {
    pub fn row_len(&self) -> usize {
        self.taps * self.columns
    }

    /// The matrix's shorter side and its longer one, both padded.
    pub fn sides(&self) -> (usize, usize) {
        (self.rows.min(self.row_len()), self.rows.max(self.row_len()))
    }

    /// How many rows a slab holds, if they are not weight-normalised.
    pub fn rows_per_slab(&self) -> usize {
        (SLAB_VALUES / self.row_len()).max(1)
    }

    /// The bf16 copy, with a row's taps side by side.
    pub fn operand(&self, packed: Address) -> Matrix {
        let offset = self.packed.expect("an embedding is not an operand") * Matrix::ELEMENT_BYTES;
        let row_len = (self.taps * self.tap_pitch) as i32;
        Matrix { data: packed + offset as u64, rows: self.rows as i32, columns: row_len, pitch: row_len }
    }

    /// A field's elements in the f32 arrays.
    pub fn range(&self, field: Field) -> Range<usize> {
        let (start, len) = match field {
            Field::Matrix => (Some(self.matrix), self.rows * self.row_len()),
            Field::Gain => (self.gain, self.rows),
            Field::Bias => (self.bias, self.rows),
        };
        start.map_or(0..0, |start| start..start + len)
    }

    /// Each run of a field's true values, in row order, as a range within [`Placement::range`].
    pub fn runs(&self, weights: &Weights, field: Field) -> impl Iterator<Item = Range<usize>> {
        let (taps, len, stride) = match field {
            Field::Matrix => (self.taps, weights.inputs, self.columns),
            Field::Gain | Field::Bias => (1, 1, 1),
        };
        (0..weights.outputs() * taps).map(move |run| {
            let row = packed_row(weights, run / taps);
            let tap = run % taps;
            let start = (row * taps + tap) * stride;
            start..start + len
        })
    }
}
