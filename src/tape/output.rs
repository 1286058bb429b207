//! The softmaxes that end a tape.

use std::ops::Range;

use super::network::{Network, Op, Softmax, Tail};
use super::{Gate, MAX_TAILS, Tape};
use crate::error::{Error, Result, ensure};
use crate::tensor::{Init, Tensor, Weights};

impl Tape {
    /// Ends the tape with a linear map to the whole vocabulary and a softmax.
    pub fn softmax(mut self, name: &str, x: Tensor) -> Result<Network> {
        let vectors = self.layer_weights(name, x, self.vocab_size, 1, Gate::Linear)?;
        let head = self.add_weights(Weights { is_table: true, ..vectors })?;
        let softmax = Softmax { input: x.op, head, head_words: self.vocab_size, tails: Vec::new() };
        self.finish(softmax)
    }

    /// Ends the tape with a softmax over the whole vocabulary whose word vectors are the table that `embedded` was
    /// looked up in. The table gains a bias for each word, under its own name.
    ///
    /// ```
    /// let mut tape = gcnn::Tape::new(1000)?;
    /// let x = tape.embed("words", 64)?;
    /// let h = tape.lstm("layer", x, 64)?;
    /// let parameters = tape.tied_softmax(x, h)?.parameters();
    /// assert_eq!(parameters[..2], [("words.weight".into(), vec![1000, 64]), ("words.bias".into(), vec![1000])]);
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn tied_softmax(self, embedded: Tensor, x: Tensor) -> Result<Network> {
        self.tied_adaptive_softmax(embedded, x, &[])
    }

    /// As [`Tape::tied_softmax`], in two levels. The table keeps the words below `cutoffs[0]`, and gains a row for each
    /// tail. Tail `i` has the words up to the next cutoff, in a table of the same width whose name ends in `.tail.i`.
    pub fn tied_adaptive_softmax(mut self, embedded: Tensor, x: Tensor, cutoffs: &[usize]) -> Result<Network> {
        let input = self.own(x)?;
        let Op::Embed { table: head } = self.ops[self.own(embedded)?] else {
            return Err(Error::Invalid("a softmax can only be tied to the result of `embed`".into()));
        };
        let table =
            Weights { biased: true, is_multiplied: true, has_sparse_gradient: false, ..self.weights[head].clone() };
        let Weights { name, inputs, .. } = &table;
        ensure!(x.width == *inputs, "{name}: a softmax tied to it reads {inputs} channels, not {}", x.width);
        let head_words = cutoffs.first().copied().unwrap_or(self.vocab_size);
        let mut tails = Vec::new();
        for (index, ids) in tail_ids(cutoffs, self.vocab_size)?.enumerate() {
            self.add_weights(Weights { name: format!("{name}.tail.{index}"), width: ids.len(), ..table.clone() })?;
            tails.push(Tail { ids, projection: None, words: head + 1 + index });
        }
        self.weights[head] = Weights { width: head_words + tails.len(), ..table };

        // Ranks sum gradients from the last weights to the first, as they are finished. The lookup finishes the tails'
        // last of all, so they move up beside the head.
        self.weights[head + 1..].rotate_right(tails.len());
        for id in self.ops.iter_mut().flat_map(Op::weights_mut).filter(|id| **id > head) {
            *id += tails.len();
        }
        self.finish(Softmax { input, head, head_words, tails })
    }

    /// Ends the tape with an adaptive softmax. The head holds the words below `cutoffs[0]`; each tail holds those up to
    /// the next cutoff, and is a quarter as wide as the one before.
    pub fn adaptive_softmax(mut self, name: &str, x: Tensor, cutoffs: &[usize]) -> Result<Network> {
        let input = self.own(x)?;
        let count = cutoffs.len();
        ensure!(count > 0, "an adaptive softmax has 1 to {MAX_TAILS} cutoffs, not 0");
        let tail_ids = tail_ids(cutoffs, self.vocab_size)?;
        ensure!(
            tail_width(x.width, count - 1) > 0,
            "{count} cutoffs need a last layer of at least {} channels, not {}: each tail is a quarter as wide",
            1 << (2 * count),
            x.width
        );
        let xavier = |name: String, outputs: usize, inputs: usize| {
            let bound = (6.0 / (outputs + inputs) as f64).sqrt();
            Weights::matrix(&name, outputs, inputs, Init::Uniform { bound })
        };
        let table = |name, words, inputs| Weights { is_table: true, ..xavier(name, words, inputs) };
        let head = self.add_weights(table(format!("{name}.head"), cutoffs[0] + cutoffs.len(), x.width))?;
        let mut tails = Vec::new();
        for (index, ids) in tail_ids.enumerate() {
            let width = tail_width(x.width, index);
            let projection = self.add_weights(xavier(format!("{name}.tail.{index}.0"), width, x.width))?;
            let words = self.add_weights(table(format!("{name}.tail.{index}.2"), ids.len(), width))?;
            tails.push(Tail { ids, projection: Some(projection), words });
        }
        self.finish(Softmax { input, head, head_words: cutoffs[0], tails })
    }

    fn finish(self, softmax: Softmax) -> Result<Network> {
        let mut used = vec![false; self.ops.len()];
        for op in self.ops.iter().flat_map(Op::inputs).chain([softmax.input]) {
            used[op] = true;
        }
        if let Some(unused) = used.iter().position(|&used| !used) {
            return Err(Error::Invalid(format!("the result of the tape's operation {} is never used", unused + 1)));
        }
        Ok(Network { ops: self.ops, widths: self.widths, weights: self.weights, softmax, vocab_size: self.vocab_size })
    }
}

fn tail_width(width: usize, tail: usize) -> usize {
    width >> (2 * (tail + 1))
}

/// Checks `cutoffs`, and returns the words of each tail.
fn tail_ids(cutoffs: &[usize], vocab_size: usize) -> Result<impl Iterator<Item = Range<usize>>> {
    ensure!(cutoffs.len() <= MAX_TAILS, "an adaptive softmax has 1 to {MAX_TAILS} cutoffs, not {}", cutoffs.len());
    ensure!(
        !cutoffs.contains(&0) && cutoffs.is_sorted_by(|a, b| a < b),
        "the cutoffs {cutoffs:?} are out of order: each must be above 0 and above the one before"
    );
    if let Some(&last) = cutoffs.last() {
        ensure!(last < vocab_size, "the cutoff {last} is past the vocabulary: it must be below its {vocab_size} words");
    }
    let ends = cutoffs.iter().copied().skip(1).chain([vocab_size]);
    Ok(cutoffs.iter().zip(ends).map(|(&first, end)| first..end))
}
