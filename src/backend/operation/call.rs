//! The tensors of one call of an operation.

/// The type of a tensor's numbers. `kernels/abi.cuh` numbers them alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the formats'")]
pub enum Element {
    F32,
    Bf16,
    F16,
}

/// A contiguous tensor in the caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed {
    /// Where it starts, on the device of the call.
    pub address: u64,
    /// What it holds.
    pub element: Element,
}

/// One pass of an operation. It is a backward pass if it has an `input_gradient`. Tensors have a row for each token.
///
/// | | reads | writes |
/// | --- | --- | --- |
/// | a convolution, forward | `input` | `output`, and `kept` if it is there |
/// | backward | `input`, `output_gradient`, and `kept` unless the gate is linear | `input_gradient`, `gradients` |
/// | a scan, forward | `input` | `output` |
/// | backward | `input`, `output_gradient` | `input_gradient` |
/// | a softmax, forward | `input`, `targets` | `output`, which is each target's log-probability |
/// | backward | the same, and perhaps `output_gradient` | `output`, `input_gradient`, `gradients` |
///
/// A softmax's gradients are those of its summed loss, in which `output_gradient` weighs each token if it is there.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "the table above describes the tensors")]
pub struct Call {
    pub tokens: usize,
    /// The tokens make so many sequences, one after another, which never see each other.
    pub sequences: usize,
    /// The address of each sequence's first token and then `tokens`, as `i32`. Without it, all are equally long.
    pub starts: Option<u64>,
    /// The address of each token's target, as `i64`. A GPU cannot refuse one outside the vocabulary, and gives NaN.
    pub targets: Option<u64>,
    /// The target that stands for none, and gets a log-probability of zero.
    pub ignored_target: i64,
    pub input: Option<Borrowed>,
    pub output: Option<Borrowed>,
    /// The pre-activations, in the backend's own order. Each part of a row is rounded up to a multiple of 32 values.
    pub kept: Option<Borrowed>,
    pub output_gradient: Option<Borrowed>,
    pub input_gradient: Option<Borrowed>,
    /// In the order that the operation's constructor gives.
    pub parameters: Vec<Borrowed>,
    /// In a backward pass, one for each of the parameters.
    pub gradients: Vec<Borrowed>,
}

/// One of a call's tensors that has a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Input,
    Output,
    Kept,
    OutputGradient,
    InputGradient,
}

impl Element {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Element::F32 => 4,
            Element::Bf16 | Element::F16 => 2,
        }
    }
}

impl Port {
    /// The values that each part of a row takes in the caller's tensor, if it has `width` channels.
    pub fn part_len(self, width: usize) -> usize {
        if self == Port::Kept { width.next_multiple_of(32) } else { width }
    }
}

impl Call {
    pub(crate) fn learns(&self) -> bool {
        self.input_gradient.is_some()
    }

    pub(crate) fn ports(&self) -> [Option<Borrowed>; 5] {
        [self.input, self.output, self.kept, self.output_gradient, self.input_gradient]
    }

    pub(crate) fn port(&self, port: Port) -> Option<Borrowed> {
        self.ports()[port as usize]
    }
}
