//! One layer of a gated convolutional model.

pub(super) const MAX_LAYERS: usize = 512;

/// One gated convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// The number of output channels, after the gate.
    pub width: usize,
    /// How many positions it reads, the current one included.
    pub taps: usize,
    /// How many layers, this one included, the residual block that ends here has. It is 0 if none ends here.
    pub back: usize,
}

impl Layer {
    /// The layer that fairseq writes as `(width, taps, back)`.
    pub fn new(width: usize, taps: usize, back: usize) -> Layer {
        Layer { width, taps, back }
    }
}
