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
    /// Reads the parts `[a, f]` or `[a, f, g]` that the convolution by `weights` has made, and gives `gate(m, g)`, where
    /// `m[t] = m[t−1] + σ(f[t]) · (a[t] − m[t−1])`.
    Scan {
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

/// A cluster of rare words, which is scored only where one of them is the target.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tail {
    pub ids: Range<usize>,
    /// The map from the softmax's input to the width of `words`. A tied tail has none.
    pub projection: Option<WeightsId>,
    pub words: WeightsId,
}

impl Tail {
    /// The matrices that a target in it is multiplied by.
    pub fn products(&self) -> impl Iterator<Item = WeightsId> + use<> {
        self.projection.into_iter().chain([self.words])
    }
}

/// Rows that an operation needs from before a segment, and leaves for the segment that continues it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Carry {
    /// The weights by which a backend finds these rows in a state.
    pub owner: WeightsId,
    pub rows: usize,
    pub width: usize,
    /// Whether the rows are sums over many positions, which stay in f32 at any precision.
    pub is_running_sum: bool,
}

impl Op {
    /// What it needs from before a segment, in the order in which a state holds that.
    fn carries(&self, all: &[Weights]) -> Vec<Carry> {
        let carry =
            |owner: WeightsId, rows, is_running_sum| Carry { owner, rows, width: all[owner].inputs, is_running_sum };
        match *self {
            Op::Conv { weights, .. } => vec![carry(weights, all[weights].taps - 1, false)],
            Op::Scan { weights, .. } => vec![Carry { width: all[weights].width, ..carry(weights, 1, true) }],
            // These are `h` and `c`.
            Op::Lstm { weights, .. } => vec![carry(weights.recurrent, 1, false), carry(weights.recurrent, 1, true)],
            Op::Embed { .. } | Op::Dropout { .. } | Op::Residual { .. } => vec![],
        }
    }

    /// The matrices that every token is multiplied by.
    pub fn products(&self) -> Vec<WeightsId> {
        match *self {
            Op::Conv { weights, .. } => vec![weights],
            Op::Lstm { weights, .. } => vec![weights.input, weights.recurrent],
            Op::Embed { .. } | Op::Dropout { .. } | Op::Scan { .. } | Op::Residual { .. } => vec![],
        }
    }

    pub(super) fn weights_mut(&mut self) -> Vec<&mut WeightsId> {
        match self {
            Op::Embed { table: weights } | Op::Conv { weights, .. } | Op::Scan { weights, .. } => vec![weights],
            Op::Lstm { weights, .. } => vec![&mut weights.input, &mut weights.recurrent],
            Op::Dropout { .. } | Op::Residual { .. } => vec![],
        }
    }

    pub fn inputs(&self) -> Vec<OpId> {
        match *self {
            Op::Embed { .. } => vec![],
            Op::Dropout { input, .. } | Op::Conv { input, .. } | Op::Scan { input, .. } | Op::Lstm { input, .. } => {
                vec![input]
            }
            Op::Residual { input, skip, .. } => vec![input, skip],
        }
    }

    /// The operation that this one drops out, if it is a dropout.
    pub fn dropout_input(&self) -> Option<OpId> {
        match *self {
            Op::Dropout { input, .. } => Some(input),
            Op::Embed { .. } | Op::Conv { .. } | Op::Scan { .. } | Op::Residual { .. } | Op::Lstm { .. } => None,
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

    /// The matrices in which the embedding `table` looks words up, each with the words of its first rows. There are
    /// several if an adaptive softmax is tied to it.
    pub(crate) fn tables(&self, table: WeightsId) -> Vec<(WeightsId, Range<usize>)> {
        let softmax = &self.softmax;
        if !softmax.is_tied_to(table) {
            return vec![(table, 0..self.vocab_size)];
        }
        let tails = softmax.tails.iter().map(|tail| (tail.words, tail.ids.clone()));
        [(table, 0..softmax.head_words)].into_iter().chain(tails).collect()
    }

    /// How many values the result of `op` has for each channel. Only what a scan reads has several.
    pub(crate) fn parts(&self, op: OpId) -> usize {
        let Op::Conv { weights, gate, .. } = self.ops[op] else { return 1 };
        self.weights[weights].parts / gate.parts()
    }

    /// All that a state holds, apart from the softmax's last input.
    pub(crate) fn carries(&self) -> impl Iterator<Item = Carry> {
        self.ops.iter().flat_map(|op| op.carries(&self.weights))
    }

    /// Whether some product has to wait for the position before, so that a batch runs one time step after another.
    pub(crate) fn has_time_steps(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Lstm { .. }))
    }

    /// The most positions that any product reads.
    pub(crate) fn most_taps(&self) -> usize {
        self.weights.iter().map(|weights| weights.taps).max().unwrap_or(1)
    }

    /// How many tokens a prediction can depend on. It is `None` with a scan or an LSTM, which have no limit.
    pub fn context(&self) -> Option<usize> {
        let mut reach: Vec<usize> = Vec::new();
        for op in &self.ops {
            let longest_input = op.inputs().into_iter().map(|input| reach[input]).max().unwrap_or(1);
            let carries = op.carries(&self.weights);
            if carries.iter().any(|carry| carry.is_running_sum) {
                return None;
            }
            reach.push(longest_input + carries.iter().map(|carry| carry.rows).sum::<usize>());
        }
        Some(reach[self.softmax.input])
    }
}
