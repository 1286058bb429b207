//! Shapes and storage: activations as a tape sees them, arrays on the host, and the parameters of one operation.

mod weights;

pub(crate) use weights::{Field, Init, Weights, transpose};

use crate::error::{Result, ensure};

/// An activation on a [`Tape`](crate::Tape): one row of `width` channels per token.
///
/// It is a handle and holds no numbers. The batch decides how many rows there are, and the backend where they live
/// and in which precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub(crate) tape: u64,
    /// The operation that produces it.
    pub(crate) op: usize,
    pub(crate) width: usize,
}

impl Tensor {
    /// The number of channels.
    pub fn width(&self) -> usize {
        self.width
    }
}

/// Numbers on the host, in row-major order: a parameter or its gradient.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f32>,
}

impl Array {
    /// Fails unless `values` has one number for each element of `shape`.
    pub fn new(shape: &[usize], values: Vec<f32>) -> Result<Array> {
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(count == Some(values.len()), "{} values do not fill the shape {shape:?}", values.len());
        Ok(Array { shape: shape.to_vec(), values })
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, last dimension fastest.
    pub fn values(&self) -> &[f32] {
        &self.values
    }
}
