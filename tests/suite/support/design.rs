//! A test model, described once: the tape and the oracle are both built from it.

use std::f32::consts::FRAC_1_SQRT_2;

use gcnn::{Gate, Network, Tape, Tensor};

pub const GATES: [Gate; 6] = [Gate::Glu, Gate::Gtu, Gate::Bilinear, Gate::Relu, Gate::Tanh, Gate::Linear];

/// The index of an operation, standing for its result.
pub type Node = usize;

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Embed,
    Dropout { x: Node },
    Conv { x: Node, taps: usize, gate: Gate, normalized: bool },
    ScannedConv { x: Node, taps: usize, gate: Gate, normalized: bool },
    Linear { x: Node, normalized: bool },
    Residual { x: Node, skip: Node, scale: f32 },
    Lstm { x: Node },
}

/// The softmax over the last result.
#[derive(Clone, Debug)]
pub enum Output {
    Full,
    /// Its word vectors are the table of this embedding. Without cutoffs it is a full one.
    Tied(Node, Vec<usize>),
    Adaptive(Vec<usize>),
}

#[derive(Clone, Debug)]
pub struct Design {
    pub vocab_size: usize,
    pub operations: Vec<Operation>,
    pub widths: Vec<usize>,
    pub output: Output,
    /// This applies to the operations added from now on. Its last value applies to a full softmax.
    pub weight_norm: bool,
}

impl Design {
    /// A model with no operations yet. Without `cutoffs` its softmax is full.
    pub fn new(vocab_size: usize, cutoffs: &[usize]) -> Design {
        let output = if cutoffs.is_empty() { Output::Full } else { Output::Adaptive(cutoffs.to_vec()) };
        Design { vocab_size, operations: Vec::new(), widths: Vec::new(), output, weight_norm: true }
    }

    /// A small model of the paper's kind: a residual layer, a projection and two tails.
    pub fn typical() -> Design {
        let mut design = Design::new(90, &[20, 50]);
        let x = design.embed(24);
        let x = design.block(x, &[(24, 3)], Gate::Glu);
        design.block(x, &[(40, 4)], Gate::Glu);
        design
    }

    /// A small model with a convolution and an LSTM.
    pub fn recurrent() -> Design {
        let mut design = Design::new(60, &[25]);
        let x = design.embed(12);
        let x = design.conv(x, 18, 2, Gate::Glu);
        let x = design.dropout(x);
        design.lstm(x, 20);
        design
    }

    /// A small model with a block that remembers.
    pub fn remembering() -> Design {
        let mut design = Design::new(60, &[25]);
        let words = design.embed(20);
        let x = design.dropout(words);
        let x = design.scanned_conv(x, 70, 2, Gate::Glu);
        let x = design.linear(x, 20);
        design.residual(x, words, 1.0);
        design
    }

    /// A small model whose softmax is tied to its embedding.
    pub fn tied(vocab_size: usize, width: usize, cutoffs: &[usize]) -> Design {
        let mut design = Design::new(vocab_size, &[]);
        let words = design.embed(width);
        let x = design.dropout(words);
        let h = design.conv(x, width, 3, Gate::Glu);
        // The table's entries are near 1, so this keeps the logits there too.
        design.residual(h, words, (width as f32).powf(-0.5) / 2.0);
        Design { output: Output::Tied(words, cutoffs.to_vec()), ..design }
    }

    pub fn embed(&mut self, width: usize) -> Node {
        self.add(Operation::Embed, width)
    }

    pub fn dropout(&mut self, x: Node) -> Node {
        self.add(Operation::Dropout { x }, self.widths[x])
    }

    pub fn conv(&mut self, x: Node, width: usize, taps: usize, gate: Gate) -> Node {
        self.add(Operation::Conv { x, taps, gate, normalized: self.weight_norm }, width)
    }

    pub fn scanned_conv(&mut self, x: Node, width: usize, taps: usize, gate: Gate) -> Node {
        self.add(Operation::ScannedConv { x, taps, gate, normalized: self.weight_norm }, width)
    }

    pub fn linear(&mut self, x: Node, width: usize) -> Node {
        self.add(Operation::Linear { x, normalized: self.weight_norm }, width)
    }

    pub fn residual(&mut self, x: Node, skip: Node, scale: f32) -> Node {
        self.add(Operation::Residual { x, skip, scale }, self.widths[x])
    }

    pub fn lstm(&mut self, x: Node, width: usize) -> Node {
        self.add(Operation::Lstm { x }, width)
    }

    /// Convolutions of `(width, taps)`, each after a dropout, with a residual around them all.
    pub fn block(&mut self, input: Node, layers: &[(usize, usize)], gate: Gate) -> Node {
        let (width, _) = layers[layers.len() - 1];
        let skip = if width == self.widths[input] { input } else { self.linear(input, width) };
        let mut x = input;
        for &(width, taps) in layers {
            x = self.dropout(x);
            x = self.conv(x, width, taps, gate);
        }
        self.residual(x, skip, FRAC_1_SQRT_2)
    }

    /// A ReLU layer whose operands are exact in bf16. Otherwise rounding moves a few pre-activations across the kink,
    /// and each of those changes a term of the gradient by all of its size.
    pub fn exact_relu(&mut self, inputs: usize, width: usize, taps: usize) -> Node {
        let x = self.embed(inputs);
        self.add(Operation::Conv { x, taps, gate: Gate::Relu, normalized: false }, width)
    }

    /// What the names of an operation's parameters start with.
    pub fn name(&self, node: Node) -> String {
        let kind = match self.operations[node] {
            Operation::Embed => "embedding",
            Operation::Lstm { .. } => "lstm",
            Operation::Linear { .. } => "linear",
            Operation::Conv { .. } => "conv",
            Operation::ScannedConv { .. } => "scan",
            Operation::Dropout { .. } => "dropout",
            Operation::Residual { .. } => "residual",
        };
        format!("{kind}{node}")
    }

    /// The ids of the head's words, then those of each tail.
    pub fn clusters(&self) -> Vec<std::ops::Range<usize>> {
        let cutoffs = match &self.output {
            Output::Full => &[][..],
            Output::Tied(_, cutoffs) | Output::Adaptive(cutoffs) => cutoffs,
        };
        let bounds = [&[0], cutoffs, &[self.vocab_size]].concat();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub fn network(&self) -> gcnn::Result<Network> {
        let mut tape = Tape::new(self.vocab_size)?;
        let mut results: Vec<Tensor> = Vec::new();
        for (node, (&operation, &width)) in self.operations.iter().zip(&self.widths).enumerate() {
            let name = &self.name(node);
            let result = match operation {
                Operation::Embed => tape.embed(name, width),
                Operation::Dropout { x } => tape.dropout(results[x]),
                Operation::Conv { x, taps, gate, normalized } => {
                    tape.set_weight_norm(normalized);
                    tape.conv(name, results[x], width, taps, gate)
                }
                Operation::ScannedConv { x, taps, gate, normalized } => {
                    tape.set_weight_norm(normalized);
                    tape.scanned_conv(name, results[x], width, taps, gate)
                }
                Operation::Linear { x, normalized } => {
                    tape.set_weight_norm(normalized);
                    tape.linear(name, results[x], width)
                }
                Operation::Residual { x, skip, scale } => tape.residual(results[x], results[skip], scale),
                Operation::Lstm { x } => tape.lstm(name, results[x], width),
            };
            results.push(result?);
        }
        let last = results[results.len() - 1];
        tape.set_weight_norm(self.weight_norm);
        match &self.output {
            Output::Full => tape.softmax("output", last),
            Output::Tied(embedding, cutoffs) => tape.tied_adaptive_softmax(results[*embedding], last, cutoffs),
            Output::Adaptive(cutoffs) => tape.adaptive_softmax("output", last, cutoffs),
        }
    }

    fn add(&mut self, operation: Operation, width: usize) -> Node {
        self.operations.push(operation);
        self.widths.push(width);
        self.operations.len() - 1
    }
}
