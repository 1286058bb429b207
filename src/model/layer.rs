//! One layer of a gated convolutional model.

pub(super) const MAX_LAYERS: usize = 512;

/// One gated convolution, alone or in a projected block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// The number of output channels.
    pub width: usize,
    /// How many positions it reads, the current one included.
    pub taps: usize,
    /// How many layers, this one included, the residual block that ends here has. It is 0 if none ends here.
    pub back: usize,
    /// In a projected block, the number of channels after the gate, which a linear map takes to `width`.
    pub inner: Option<usize>,
    /// Whether the gate of a projected block remembers, by a scan.
    pub remembers: bool,
}

impl Layer {
    /// The layer that fairseq writes as `(width, taps, back)`.
    pub fn new(width: usize, taps: usize, back: usize) -> Layer {
        Layer { width, taps, back, inner: None, remembers: false }
    }

    /// The projected block `P(width, taps, inner)`: a gated convolution, then a linear map that starts at zero, added to
    /// the block's input.
    pub fn projected(width: usize, taps: usize, inner: usize) -> Layer {
        Layer { width, taps, back: 1, inner: Some(inner), remembers: false }
    }

    /// The block `R(width, taps, inner)`: a projected block whose gate [remembers](crate::Tape::scanned_conv).
    pub fn remembering(width: usize, taps: usize, inner: usize) -> Layer {
        Layer { remembers: true, ..Layer::projected(width, taps, inner) }
    }
}
