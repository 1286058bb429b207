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
    /// The buffers that are read after the last fused operation.
    pub results: Vec<Buffer>,
}

/// One or more operations of a tape that run together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FusedOp {
    Forward(Forward),
    /// Computes each target's log-probability and, with `backprop`, the gradients of the output layer and of `input`.
    Softmax {
        input: Buffer,
        backprop: Option<Backprop>,
    },
    Backward(Backward),
}

/// A fused operation of the forward pass: a result, and what becomes of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Forward {
    pub core: Core,
    pub emit: Emit,
}

/// What a forward operation computes before its epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Core {
    Embed {
        table: WeightsId,
    },
    /// `gate(input ∗ weights + bias)`. The pre-activations, bias included, are kept if the backward pass needs them.
    Conv {
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        preactivations: Option<Buffer>,
    },
    /// What else the backward pass needs of this or of an LSTM is the backend's to keep. It takes no residual.
    Scan {
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
    },
    Lstm {
        input: Buffer,
        weights: LstmWeights,
    },
    /// The input itself, for a residual or a dropout that no other operation could take on.
    Pointwise {
        input: Buffer,
    },
}

/// A fused operation of the backward pass. Each turns the `gradient` of its [`Core`]'s result into those of the
/// parameters and the input. For a convolution, that result is the pre-activations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Backward {
    Embed {
        gradient: Buffer,
        table: WeightsId,
    },
    Conv {
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        backprop: Backprop,
    },
    /// Nothing else reads a scan's input, so its gradient goes to `result` as it is.
    Scan {
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        result: Buffer,
    },
    Lstm {
        gradient: Buffer,
        input: Buffer,
        weights: LstmWeights,
        backprop: Backprop,
    },
    Pointwise {
        gradient: Buffer,
        backprop: Backprop,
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

impl Backprop {
    pub const NOTHING: Backprop = Backprop { dropout: None, addend: None, scale: 1.0, sum: None, gate: None };
}

/// `gradient ← g · ∂gate/∂preactivations`. [`Gate::Linear`] never has one, since there that is `g` itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GateGradient {
    pub gate: Gate,
    pub preactivations: Buffer,
    pub gradient: Buffer,
}

impl Program {
    pub fn add_buffer(&mut self, shape: BufferShape) -> Buffer {
        self.buffers.push(shape);
        self.buffers.len() - 1
    }

    /// For each buffer, the last fused operation that touches it. Its memory is free after that. For a result
    /// it is one past the last.
    pub fn last_uses(&self) -> Vec<usize> {
        let mut last = vec![0; self.buffers.len()];
        for (index, fused) in self.fused_ops.iter().enumerate() {
            for buffer in fused.reads().into_iter().chain(fused.writes()) {
                last[buffer] = index;
            }
        }
        self.results.iter().for_each(|&buffer| last[buffer] = self.fused_ops.len());
        last
    }
}

impl Core {
    pub fn input(mut self) -> Option<Buffer> {
        self.input_mut().copied()
    }

    pub(super) fn input_mut(&mut self) -> Option<&mut Buffer> {
        match self {
            Core::Embed { .. } => None,
            Core::Conv { input, .. }
            | Core::Scan { input, .. }
            | Core::Lstm { input, .. }
            | Core::Pointwise { input } => Some(input),
        }
    }

    /// The gate that it applies, and the buffer of that gate's pre-activations, if they are kept.
    pub fn kept_gate(self) -> Option<(Gate, Buffer)> {
        let Core::Conv { gate, preactivations, .. } = self else { return None };
        Some((gate, preactivations?))
    }

    /// The matrices that it multiplies by.
    pub fn products(self) -> Vec<WeightsId> {
        match self {
            Core::Conv { weights, .. } => vec![weights],
            Core::Lstm { weights, .. } => vec![weights.input, weights.recurrent],
            Core::Embed { .. } | Core::Scan { .. } | Core::Pointwise { .. } => vec![],
        }
    }
}

impl Forward {
    pub fn reads(&self) -> impl Iterator<Item = Buffer> + use<> {
        self.core.input().into_iter().chain(self.emit.residual.map(|residual| residual.skip))
    }

    pub fn writes(&self) -> impl Iterator<Item = Buffer> + use<> {
        let preactivations = self.core.kept_gate().map(|(_, buffer)| buffer);
        [preactivations, self.emit.plain, self.emit.dropped.map(|dropped| dropped.buffer)].into_iter().flatten()
    }
}

impl FusedOp {
    pub fn forward(&self) -> Option<&Forward> {
        if let FusedOp::Forward(forward) = self { Some(forward) } else { None }
    }

    pub fn reads(&self) -> Vec<Buffer> {
        let mut buffers = match *self {
            FusedOp::Forward(forward) => forward.reads().collect(),
            FusedOp::Softmax { input, .. } => vec![input],
            FusedOp::Backward(
                Backward::Conv { gradient, input, .. }
                | Backward::Scan { gradient, input, .. }
                | Backward::Lstm { gradient, input, .. },
            ) => {
                vec![gradient, input]
            }
            FusedOp::Backward(Backward::Embed { gradient, .. } | Backward::Pointwise { gradient, .. }) => {
                vec![gradient]
            }
        };
        if let Some(Backprop { addend, gate, .. }) = self.backprop() {
            buffers.extend(addend.into_iter().chain(gate.map(|gate| gate.preactivations)));
        }
        buffers
    }

    pub fn writes(&self) -> Vec<Buffer> {
        let mut buffers: Vec<Buffer> = self.forward().into_iter().flat_map(Forward::writes).collect();
        if let FusedOp::Backward(Backward::Scan { result, .. }) = *self {
            buffers.push(result);
        }
        if let Some(Backprop { sum, gate, .. }) = self.backprop() {
            buffers.extend(sum.into_iter().chain(gate.map(|gate| gate.gradient)));
        }
        buffers
    }

    fn backprop(&self) -> Option<Backprop> {
        match *self {
            FusedOp::Forward(_) | FusedOp::Backward(Backward::Embed { .. } | Backward::Scan { .. }) => None,
            FusedOp::Softmax { backprop, .. } => backprop,
            FusedOp::Backward(
                Backward::Conv { backprop, .. }
                | Backward::Lstm { backprop, .. }
                | Backward::Pointwise { backprop, .. },
            ) => Some(backprop),
        }
    }
}
