//! A network as a list of fused operations over buffers: what every backend compiles to its plan.

use super::gate::Gate;
use super::network::{LstmWeights, WeightsId};

/// An index into [`Program::buffers`]. Exactly one fused operation writes each buffer, before any reads it.
pub(crate) type Buffer = usize;

/// A buffer has one row per token, of `parts` groups of `width` channels. Only pre-activations have several parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BufferShape {
    pub width: usize,
    pub parts: usize,
}

/// What a program is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Goal {
    Score,
    /// Runs forward and backward. Without `dropout` the dropped-out copies are not made.
    Learn {
        dropout: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Program {
    pub buffers: Vec<BufferShape>,
    pub fused_ops: Vec<FusedOp>,
}

/// One or more operations of a tape that run together, forward or backward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FusedOp {
    Embed {
        table: WeightsId,
        emit: Emit,
    },
    /// `gate(input ∗ weights + bias)`. The pre-activations, bias included, are kept if the backward pass needs them.
    Conv {
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        preactivations: Option<Buffer>,
        emit: Emit,
    },
    /// What else the backward pass needs of the recurrence is the backend's to keep.
    Lstm {
        input: Buffer,
        weights: LstmWeights,
        emit: Emit,
    },
    /// A residual or a dropout that no other fused operation could take on.
    Pointwise {
        input: Buffer,
        emit: Emit,
    },
    /// Computes each target's log-probability and, with `backprop`, the gradients of the output layer and of `input`.
    Softmax {
        input: Buffer,
        backprop: Option<Backprop>,
    },
    /// Turns the gradient of a convolution's pre-activations into those of its weights, its bias and its input.
    ConvBackward {
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        backprop: Backprop,
    },
    /// Turns the gradient of an LSTM's output into those of its parameters and its input.
    LstmBackward {
        gradient: Buffer,
        input: Buffer,
        weights: LstmWeights,
        backprop: Backprop,
    },
    PointwiseBackward {
        gradient: Buffer,
        backprop: Backprop,
    },
    EmbedBackward {
        gradient: Buffer,
        table: WeightsId,
    },
}

/// The forward epilogue: what a fused operation does with its result `y` while that is still in registers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Emit {
    /// This comes first: `y ← (y + skip) · scale`.
    pub residual: Option<Residual>,
    /// Where `y` is stored.
    pub plain: Option<Buffer>,
    /// Where `dropout(y)` is stored.
    pub dropped: Option<Dropped>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Residual {
    pub skip: Buffer,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dropped {
    pub buffer: Buffer,
    pub site: u32,
}

/// The backward epilogue: carries a fused operation's input gradient `d` back through the [`Emit`] and the gate that
/// made that input. It computes `g = (dropout(d) + addend) · scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Backprop {
    /// The site whose mask the fused operation's input went through.
    pub dropout: Option<u32>,
    /// The gradient from the input's other readers. A softmax is the last reader, so it never has one.
    pub addend: Option<Buffer>,
    pub scale: f32,
    /// Where `g` is stored.
    pub sum: Option<Buffer>,
    pub gate: Option<GateGradient>,
}

/// `gradient ← g · ∂gate/∂preactivations`. [`Gate::Linear`] never has one, since there that is `g` itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GateGradient {
    pub gate: Gate,
    pub preactivations: Buffer,
    pub gradient: Buffer,
}

impl Program {
    pub(super) fn add_buffer(&mut self, shape: BufferShape) -> Buffer {
        self.buffers.push(shape);
        self.buffers.len() - 1
    }

    /// For each buffer, the last fused operation that touches it. Its memory is free after that.
    pub fn last_uses(&self) -> Vec<usize> {
        let mut last = vec![0; self.buffers.len()];
        for (index, fused) in self.fused_ops.iter().enumerate() {
            for buffer in fused.reads().into_iter().chain(fused.writes()) {
                last[buffer] = index;
            }
        }
        last
    }
}

impl FusedOp {
    pub fn emit(&self) -> Option<&Emit> {
        match self {
            FusedOp::Embed { emit, .. } | FusedOp::Conv { emit, .. } => Some(emit),
            FusedOp::Lstm { emit, .. } | FusedOp::Pointwise { emit, .. } => Some(emit),
            FusedOp::Softmax { .. }
            | FusedOp::ConvBackward { .. }
            | FusedOp::LstmBackward { .. }
            | FusedOp::PointwiseBackward { .. }
            | FusedOp::EmbedBackward { .. } => None,
        }
    }

    pub fn backprop(&self) -> Option<&Backprop> {
        match self {
            FusedOp::Softmax { backprop, .. } => backprop.as_ref(),
            FusedOp::ConvBackward { backprop, .. } | FusedOp::LstmBackward { backprop, .. } => Some(backprop),
            FusedOp::PointwiseBackward { backprop, .. } => Some(backprop),
            FusedOp::Embed { .. }
            | FusedOp::Conv { .. }
            | FusedOp::Lstm { .. }
            | FusedOp::Pointwise { .. }
            | FusedOp::EmbedBackward { .. } => None,
        }
    }

    /// The gate that it applies, and the buffer of that gate's pre-activations, if they are kept.
    pub fn kept_gate(&self) -> Option<(Gate, Buffer)> {
        match *self {
            FusedOp::Conv { gate, preactivations, .. } => Some((gate, preactivations?)),
            FusedOp::Embed { .. }
            | FusedOp::Lstm { .. }
            | FusedOp::Pointwise { .. }
            | FusedOp::Softmax { .. }
            | FusedOp::ConvBackward { .. }
            | FusedOp::LstmBackward { .. }
            | FusedOp::PointwiseBackward { .. }
            | FusedOp::EmbedBackward { .. } => None,
        }
    }

    pub fn residual(&self) -> Option<Residual> {
        self.emit()?.residual
    }

    pub fn reads(&self) -> Vec<Buffer> {
        let mut buffers = match *self {
            FusedOp::Embed { .. } => vec![],
            FusedOp::Conv { input, .. } | FusedOp::Lstm { input, .. } => vec![input],
            FusedOp::Pointwise { input, .. } | FusedOp::Softmax { input, .. } => vec![input],
            FusedOp::ConvBackward { gradient, input, .. } | FusedOp::LstmBackward { gradient, input, .. } => {
                vec![gradient, input]
            }
            FusedOp::PointwiseBackward { gradient, .. } | FusedOp::EmbedBackward { gradient, .. } => vec![gradient],
        };
        buffers.extend(self.residual().map(|residual| residual.skip));
        if let Some(backprop) = self.backprop() {
            buffers.extend(backprop.addend);
            buffers.extend(backprop.gate.map(|gate| gate.preactivations));
        }
        buffers
    }

    pub fn writes(&self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        if let Some((_, preactivations)) = self.kept_gate() {
            buffers.push(preactivations);
        }
        if let Some(emit) = self.emit() {
            buffers.extend(emit.plain);
            buffers.extend(emit.dropped.map(|dropped| dropped.buffer));
        }
        if let Some(backprop) = self.backprop() {
            buffers.extend(backprop.sum);
            buffers.extend(backprop.gate.map(|gate| gate.gradient));
        }
        buffers
    }
}
