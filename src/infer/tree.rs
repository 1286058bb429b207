//! Scores sequences that start alike, and computes each distinct prefix once.
//!
//! Sorted, the sequences are the leaves of a tree. A *branch* is a stretch of tokens without a fork, and runs as one
//! segment from the state that the branch above it left. The branches of one level share batches.

use std::ops::Range;

use crate::backend::Carried;
use crate::data::{Batch, Vocabulary};
use crate::error::Result;
use crate::model::Model;

/// A tree has at most this many sequences, which bounds the states that are alive.
const TREE_SEQUENCES: usize = 2048;

struct Branch {
    /// The sorted sequences that pass through it.
    sequences: Range<usize>,
    /// Its place in each of them.
    tokens: Range<usize>,
    state: Option<Carried>,
    /// The log-probability of the tokens before it.
    logprob: f64,
}

struct Tree<'a> {
    model: &'a Model,
    batch_tokens: usize,
    sorted: Vec<&'a [u32]>,
    /// Each sequence's log-probability, once its last branch has run.
    logprobs: Vec<f64>,
}

/// Returns the natural-log probability of each sequence, read from the start of a sentence.
pub(super) fn sequence_logprobs(model: &Model, sequences: &[Vec<u32>], batch_tokens: usize) -> Result<Vec<f64>> {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.sort_by_key(|&index| &sequences[index]);
    let mut logprobs = vec![0.0; sequences.len()];
    for indices in order.chunks(TREE_SEQUENCES) {
        let sorted = indices.iter().map(|&index| &sequences[index][..]).collect();
        let tree = Tree { model, batch_tokens, sorted, logprobs: vec![0.0; indices.len()] };
        for (&index, logprob) in indices.iter().zip(tree.score()?) {
            logprobs[index] = logprob;
        }
    }
    Ok(logprobs)
}

impl Tree<'_> {
    fn score(mut self) -> Result<Vec<f64>> {
        let mut level = Vec::new();
        self.fork(Branch { sequences: 0..self.sorted.len(), tokens: 0..0, state: None, logprob: 0.0 }, &mut level);
        while !level.is_empty() {
            let mut next_level = Vec::new();
            while !level.is_empty() {
                for branch in self.run_batch(&mut level)? {
                    self.fork(branch, &mut next_level);
                }
            }
            level = next_level;
        }
        Ok(self.logprobs)
    }

    /// Takes as many branches from the end of `level` as fit a batch, and returns them as they stand after their tokens.
    fn run_batch(&self, level: &mut Vec<Branch>) -> Result<Vec<Branch>> {
        let mut batch = Batch::new();
        let mut branches = Vec::new();
        let mut states = Vec::new();
        while let Some(mut branch) = level.pop_if(|branch| batch.rows() + branch.tokens.len() <= self.batch_tokens) {
            let sequence = self.sorted[branch.sequences.start];
            let before = |at: usize| at.checked_sub(1).map_or(Vocabulary::EOS, |previous| sequence[previous]);
            let inputs: Vec<u32> = branch.tokens.clone().map(before).collect();
            batch.push_at(0, &inputs, &sequence[branch.tokens.clone()]);
            states.push(branch.state.take());
            branches.push(branch);
        }
        let mut logprobs = Vec::new();
        self.model.lock().score_from(&batch, &mut states, &mut logprobs)?;
        for ((branch, state), segment) in branches.iter_mut().zip(states).zip(batch.segments) {
            branch.state = state;
            branch.logprob += logprobs[segment.rows].iter().copied().map(f64::from).sum::<f64>();
        }
        Ok(branches)
    }

    /// Settles the sequences that end with a branch that has run, and adds the branches below it to `level`.
    fn fork(&mut self, parent: Branch, level: &mut Vec<Branch>) {
        let start = parent.tokens.end;
        let mut first = parent.sequences.start;
        for alike in self.sorted[parent.sequences].chunk_by(|a, b| a.get(start) == b.get(start)) {
            let sequences = first..first + alike.len();
            first = sequences.end;
            // What the first and the last of a sorted group share, all of it shares.
            let pairs = alike[0][start..].iter().zip(&alike[alike.len() - 1][start..]);
            let shared = pairs.take(self.batch_tokens).take_while(|(a, b)| a == b).count();
            if shared == 0 {
                self.logprobs[sequences].fill(parent.logprob);
            } else {
                let tokens = start..start + shared;
                level.push(Branch { sequences, tokens, state: parent.state.clone(), logprob: parent.logprob });
            }
        }
    }
}
