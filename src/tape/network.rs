//! A finished tape: the operations of a model and its parameters' shapes, as plain data.

use std::ops::Range;

use super::gate::Gate;
use crate::tensor::Weights;

/// An index into [`Network::weights`].
pub(crate) type WeightsId = usize;

/// An index into [`Network::ops`], standing for that operation's result.
pub(crate) type OpId = usize;

/// A model's function from token ids to log-probabilities, without its numbers. An [`Engine`](crate::Engine) runs it.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub(crate) ops: Vec<Op>,
    /// The width of each operation's result.
    pub(crate) widths: Vec<usize>,
    pub(crate) weights: Vec<Weights>,
    pub(crate) softmax: Softmax,
    pub(crate) vocab_size: usize,
}

/// One operation, as a tape records it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Op {
    Embed {
        table: WeightsId,
    },
    /// `site` numbers a tape's dropouts from 0, which gives each its own mask.
    Dropout {
        input: OpId,
        site: u32,
    },
    Conv {
        input: OpId,
        weights: WeightsId,
        gate: Gate,
    },
    Residual {
        input: OpId,
        skip: OpId,
        scale: f32,
    },
    Lstm {
        input: OpId,
        weights: LstmWeights,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LstmWeights {
    pub input: WeightsId,
    pub recurrent: WeightsId,
}

/// The output layer. A full softmax is a head that holds every word.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Softmax {
    pub input: OpId,
    /// This matrix scores the first `head_words` words, then one class per tail. It may be the table of an
    /// [`Op::Embed`].
    pub head: WeightsId,
    pub head_words: usize,
    pub tails: Vec<Tail>,
}

/// A cluster of rare words, which is scored from a narrower projection of the softmax's input.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tail {
    pub ids: Range<usize>,
    pub projection: WeightsId,
    pub words: WeightsId,
}

impl Op {
    pub fn inputs(&self) -> Vec<OpId> {
        match *self {
            Op::Embed { .. } => vec![],
            Op::Dropout { input, .. } | Op::Conv { input, .. } | Op::Lstm { input, .. } => vec![input],
            Op::Residual { input, skip, .. } => vec![input, skip],
        }
    }

    /// The operation that this one drops out, if it is a dropout.
    pub fn dropout_input(&self) -> Option<OpId> {
        match *self {
            Op::Dropout { input, .. } => Some(input),
            Op::Embed { .. } | Op::Conv { .. } | Op::Residual { .. } | Op::Lstm { .. } => None,
        }
    }
}

impl Softmax {
    /// Whether the word vectors are this embedding table. If so, the softmax sets its gradient, and the lookup adds.
    pub fn is_tied_to(&self, table: WeightsId) -> bool {
        self.head == table
    }

    /// The index of the tail that holds `word`; `None` for a word of the head.
    pub fn tail_of(&self, word: u32) -> Option<usize> {
        self.tails.iter().position(|tail| tail.ids.contains(&(word as usize)))
    }
}

impl Network {
    /// The number of words that it reads and predicts.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The number of trained values, gains and biases included.
    pub fn parameter_count(&self) -> usize {
        self.weights.iter().flat_map(|weights| weights.fields().map(|field| weights.len(field))).sum()
    }

    /// Each parameter's name and shape, in the order in which they were recorded.
    pub fn parameters(&self) -> Vec<(String, Vec<usize>)> {
        let mut parameters = Vec::new();
        for weights in &self.weights {
            for field in weights.fields() {
                parameters.push((weights.tensor_name(field), weights.file_shape(field)));
            }
        }
        parameters
    }

    /// Whether the matrix of `weights` has a row for each word, as an embedding and a softmax's clusters do.
    pub(crate) fn is_table(&self, weights: WeightsId) -> bool {
        let is_cluster = weights == self.softmax.head || self.softmax.tails.iter().any(|tail| tail.words == weights);
        is_cluster || !self.weights[weights].role.is_multiplied()
    }

    /// How many tokens a prediction can depend on. It is `None` for a recurrent network, which has no limit.
    pub fn context(&self) -> Option<usize> {
        let mut reach: Vec<usize> = Vec::new();
        for op in &self.ops {
            let longest_input = op.inputs().into_iter().map(|input| reach[input]).max().unwrap_or(1);
            reach.push(match *op {
                Op::Lstm { .. } => return None,
                Op::Conv { weights, .. } => longest_input + self.weights[weights].taps - 1,
                Op::Embed { .. } | Op::Dropout { .. } | Op::Residual { .. } => longest_input,
            });
        }
        Some(reach[self.softmax.input])
    }
}
