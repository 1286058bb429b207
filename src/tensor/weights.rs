//! The parameters of one matrix product, and how they are named and laid out in files.
//!
//! Backends see every matrix in *row order*, `[output][tap][input]`, with the current position as the last tap.
//! Files use fairseq's names and shapes, which differ from that only for convolutions.

use crate::random::{Rng, derive};
use crate::threads;

/// A matrix, with perhaps a gain and a bias for each of its outputs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Weights {
    /// What its tensors' names start with.
    pub name: String,
    /// What they end with, which tells an LSTM's two matrices apart.
    pub suffix: &'static str,
    /// Whether files hold the matrix with a column for each output, as fairseq does for a convolution.
    pub is_transposed: bool,
    /// The outputs are `parts` consecutive groups of `width`: value and gate, a scan's a, f and g, or an LSTM's
    /// i, f, g and o.
    pub parts: usize,
    pub width: usize,
    pub taps: usize,
    /// The number of input channels.
    pub inputs: usize,
    /// Whether each output's row is used as `gain · row / ‖row‖`.
    pub normalized: bool,
    pub biased: bool,
    pub init: Init,
    /// Whether its second part is a scan's `f`, whose biases do not start at zero.
    pub feeds_scan: bool,
    /// Whether products read the matrix, so that backends keep packed copies of it.
    pub is_multiplied: bool,
    /// Whether it has a row for each word. Such a table takes AdamW's steps even under Muon.
    pub is_table: bool,
    /// Whether a batch gives a gradient to only a few rows, so that an update can pass over the others.
    pub has_sparse_gradient: bool,
}

/// One of the tensors of a [`Weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Matrix,
    Gain,
    Bias,
}

/// The distribution of a new matrix. Gains start at their row's norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Init {
    /// Dropout raises its output's variance by `1 / (1 − p)`, which a matrix that reads it starts by undoing.
    Normal {
        variance: f64,
        after_dropout: bool,
    },
    Uniform {
        bound: f64,
    },
}

/// `<pad>`, whose row starts at zero, as in fairseq, in an embedding that is only looked up.
const PAD_ID: usize = 1;

/// A scan's channels start with biases of `f` from 0 down to this, and so with memories of 2 to about 20 tokens.
const SLOWEST_SCAN_BIAS: f32 = -3.0;

impl Weights {
    /// A plain matrix, which products read. It has no gain and no bias.
    pub fn matrix(name: &str, width: usize, inputs: usize, init: Init) -> Weights {
        Weights {
            name: name.to_owned(),
            suffix: "",
            is_transposed: false,
            parts: 1,
            width,
            taps: 1,
            inputs,
            normalized: false,
            biased: false,
            init,
            feeds_scan: false,
            is_multiplied: true,
            is_table: false,
            has_sparse_gradient: false,
        }
    }

    pub fn outputs(&self) -> usize {
        self.parts * self.width
    }

    pub fn row_len(&self) -> usize {
        self.taps * self.inputs
    }

    pub fn fields(&self) -> impl Iterator<Item = Field> + use<> {
        [Some(Field::Matrix), self.normalized.then_some(Field::Gain), self.biased.then_some(Field::Bias)]
            .into_iter()
            .flatten()
    }

    pub fn len(&self, field: Field) -> usize {
        match field {
            Field::Matrix => self.outputs() * self.row_len(),
            Field::Gain | Field::Bias => self.outputs(),
        }
    }

    pub fn tensor_name(&self, field: Field) -> String {
        let stem = match field {
            Field::Matrix if self.normalized => "weight_v",
            Field::Matrix => "weight",
            Field::Gain => "weight_g",
            Field::Bias => "bias",
        };
        format!("{}.{stem}{}", self.name, self.suffix)
    }

    pub fn file_shape(&self, field: Field) -> Vec<usize> {
        match field {
            Field::Matrix if self.is_transposed => vec![self.taps, self.inputs, self.outputs()],
            Field::Matrix => vec![self.outputs(), self.inputs],
            Field::Gain if self.is_transposed => vec![1, 1, self.outputs()],
            Field::Gain => vec![self.outputs(), 1],
            Field::Bias => vec![self.outputs()],
        }
    }

    /// Whether files hold `field` with a column for each output.
    pub fn is_transposed_in_files(&self, field: Field) -> bool {
        self.is_transposed && field == Field::Matrix
    }

    pub fn to_file_order(&self, field: Field, row_order: Vec<f32>) -> Vec<f32> {
        if self.is_transposed_in_files(field) { transpose(&row_order, self.row_len()) } else { row_order }
    }

    /// A new matrix in row order. Each row has its own random stream, so the thread count changes nothing.
    pub fn initial_matrix(&self, seed: u64, dropout: f32) -> Vec<f32> {
        let mut matrix = vec![0.0; self.len(Field::Matrix)];
        threads::map(matrix.chunks_mut(self.row_len()).enumerate(), |(index, row)| {
            if !self.is_multiplied && index == PAD_ID {
                return;
            }
            let mut rng = Rng::new(derive(seed, index as u64));
            match self.init {
                Init::Normal { variance, after_dropout } => {
                    let kept = if after_dropout { 1.0 - f64::from(dropout) } else { 1.0 };
                    let deviation = (variance * kept).sqrt();
                    let draws = std::iter::repeat_with(|| rng.normal_pair()).flatten();
                    for (weight, draw) in row.iter_mut().zip(draws) {
                        *weight = (draw * deviation) as f32;
                    }
                }
                Init::Uniform { bound } => row.fill_with(|| ((2.0 * rng.uniform() - 1.0) * bound) as f32),
            }
        });
        matrix
    }

    pub fn initial_biases(&self) -> Vec<f32> {
        let mut biases = vec![0.0; self.outputs()];
        if self.feeds_scan {
            for (channel, bias) in biases[self.width..2 * self.width].iter_mut().enumerate() {
                *bias = SLOWEST_SCAN_BIAS * channel as f32 / self.width as f32;
            }
        }
        biases
    }

    pub fn row_norms(&self, matrix: &[f32]) -> Vec<f32> {
        threads::map(matrix.chunks(self.row_len()), |row| dot(row, row).sqrt() as f32)
    }

    /// Turns the gradient of the normalised matrix into that of the stored one, and returns that of the gains. A row
    /// of zeros has no direction and gets none, as in the backends' updates.
    pub fn backpropagate_norm(&self, matrix: &[f32], gains: &[f32], gradient: &mut [f32]) -> Vec<f32> {
        let mut gain_gradients = vec![0.0; gains.len()];
        let rows = gradient.chunks_mut(self.row_len()).zip(matrix.chunks(self.row_len()));
        for (output, (gradient, row)) in rows.enumerate() {
            let norm = dot(row, row).sqrt();
            if norm == 0.0 {
                gradient.fill(0.0);
                continue;
            }
            // The gain takes the part of the gradient that lies along the row, and the row takes the rest.
            let along = dot(gradient, row) / norm;
            let scale = f64::from(gains[output]) / norm;
            for (gradient, &weight) in gradient.iter_mut().zip(row) {
                let across = f64::from(*gradient) - along * f64::from(weight) / norm;
                *gradient = (scale * across) as f32;
            }
            gain_gradients[output] = along as f32;
        }
        gain_gradients
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Transposes a row-major matrix of `columns` columns.
pub(crate) fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    // A band of columns is one cache line of each source row.
    const BAND: usize = 16;
    let rows = matrix.len() / columns;
    let mut transposed = vec![0.0; matrix.len()];
    threads::map(transposed.chunks_mut(BAND * rows).enumerate(), |(band, target)| {
        for (row, source) in matrix.chunks(columns).enumerate() {
            for (column, &value) in source[band * BAND..].iter().take(BAND).enumerate() {
                target[column * rows + row] = value;
            }
        }
    });
    transposed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_normalised_row_of_zeros_has_no_gradient() {
        let weights = Weights { normalized: true, ..Weights::matrix("layer", 2, 2, Init::Uniform { bound: 1.0 }) };
        let mut gradient = [1.0f32, 2.0, 3.0, 4.0];
        let of_gains = weights.backpropagate_norm(&[0.0, 0.0, 2.0, 0.0], &[1.0, 1.0], &mut gradient);
        assert_eq!(of_gains, [0.0, 3.0]);
        assert_eq!(gradient, [0.0, 0.0, 0.0, 2.0]);
    }
}
