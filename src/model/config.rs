//! A model's shape: everything about its function but the vocabulary and the weights.

use serde::{Deserialize, Serialize};

use super::{Layers, gcnn, lstm, output};
use crate::error::Result;
use crate::tape::{Gate, Network, Tape};

/// A model's shape. Start from a preset and set fields.
///
/// ```
/// let mut config = gcnn::Config::preset("small")?;
/// config.layers = "[(256, 4)] * 8".parse()?;
/// assert_eq!(config.network(10_000)?.context(), Some(25));
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The width of the word embedding.
    pub embed: usize,
    /// What lies between the embedding and the softmax.
    pub layers: Layers,
    /// The first word of each tail of the adaptive softmax. Without any, the softmax is a full one.
    pub cutoffs: Vec<usize>,
    /// The unit of each convolution. An LSTM ignores it.
    pub gate: Gate,
    /// Whether convolutions and linear maps are weight-normalised. An LSTM, a projected block and an adaptive
    /// softmax never are.
    pub weight_norm: bool,
    /// Whether the softmax takes its word vectors from the embedding. Its tails are then as wide as its head.
    #[serde(default)]
    pub tied: bool,
}

impl Config {
    /// Drops the cutoffs that leave a tail without words, or without channels.
    pub fn fit_cutoffs(&mut self, vocab_size: usize) {
        self.cutoffs.retain(|&cutoff| cutoff < vocab_size);
        if !self.tied {
            // Each tail is a quarter as wide as the one before.
            self.cutoffs.truncate(self.layers.output_width().max(1).ilog(4) as usize);
        }
    }

    /// The model's function over `vocab_size` words, with fairseq's names for its parameters.
    pub fn network(&self, vocab_size: usize) -> Result<Network> {
        self.layers.check()?;
        let mut tape = Tape::new(vocab_size)?;
        tape.set_weight_norm(self.weight_norm);
        let embedded = tape.embed("decoder.embed_tokens", self.embed)?;
        let words = tape.dropout(embedded)?;
        let hidden = match &self.layers {
            Layers::Gcnn(layers) => gcnn::record(&mut tape, words, layers, self)?,
            Layers::Lstm(widths) => lstm::record(&mut tape, words, widths)?,
        };
        output::record(tape, embedded, hidden, self)
    }
}
