//! What may follow a state. A word of a tail has the log-probability of the tail's class in the head plus its own
//! within the tail, so the head alone tells which tails can matter.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use super::State;
use crate::backend::{Carried, Engine};
use crate::error::{Result, ensure};
use crate::model::Model;

/// A word and its log-probability.
pub(super) type Candidate = (u32, f32);

/// The most log-probabilities that are fetched at once. A tail can hold 600,000 words.
const MAX_ENTRIES: usize = 1 << 24;

impl Model {
    /// For each pair, the natural-log probability that the word follows the state. A state is computed once however
    /// often it comes, and only with the tails of the softmax that hold its words.
    pub fn score_next<'a>(&self, candidates: impl IntoIterator<Item = (&'a State, u32)>) -> Result<Vec<f32>> {
        let mut index_of = HashMap::new();
        let mut states = Vec::new();
        let mut asked = Vec::new();
        let mut logprobs = Vec::new();
        let size = self.vocabulary().len();
        for (state, word) in candidates {
            ensure!((word as usize) < size, "the token id {word} is outside the vocabulary of {size} words");
            let carried = self.carried(state)?;
            let index = *index_of.entry(Arc::as_ptr(carried).cast::<()>()).or_insert_with(|| {
                states.push(carried);
                asked.push(Vec::new());
                states.len() - 1
            });
            asked[index].push((logprobs.len(), word));
            logprobs.push(0.0);
        }

        let mut engine = self.lock();
        let softmax = engine.network().softmax.clone();
        visit_cluster(&mut engine, &states, 0..states.len(), None, |state, head| {
            for &(at, word) in &asked[state] {
                logprobs[at] = head[softmax.tail_of(word).map_or(word as usize, |tail| softmax.head_words + tail)];
            }
        })?;
        for (index, tail) in softmax.tails.iter().enumerate() {
            let inside = |state: usize| asked[state].iter().filter(|&&(_, word)| tail.ids.contains(&(word as usize)));
            let needing = (0..states.len()).filter(|&state| inside(state).next().is_some());
            visit_cluster(&mut engine, &states, needing, Some(index), |state, within| {
                inside(state).for_each(|&(at, word)| logprobs[at] += within[word as usize - tail.ids.start]);
            })?;
        }
        Ok(logprobs)
    }

    /// For each state, the `k` likeliest next words with their natural-log probabilities, best first. The result is
    /// exact: a tail of the softmax is skipped only when all of it together is less likely than the `k`th word.
    pub fn top_k<'a>(&self, states: impl IntoIterator<Item = &'a State>, k: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        self.top_k_without(states, k, &[])
    }

    /// The natural-log probability of every word of the vocabulary after `state`, by id.
    pub fn distribution(&self, state: &State) -> Result<Vec<f32>> {
        let state = std::slice::from_ref(self.carried(state)?);
        let mut engine = self.lock();
        let mut logprobs = engine.cluster_logprobs(state, None)?;
        let classes = logprobs.split_off(engine.network().softmax.head_words);
        for (tail, class) in classes.into_iter().enumerate() {
            logprobs.extend(engine.cluster_logprobs(state, Some(tail))?.into_iter().map(|within| class + within));
        }
        Ok(logprobs)
    }

    /// As [`Model::top_k`], leaving out the `barred` words, which are in rising order.
    pub(super) fn top_k_without<'a>(
        &self,
        states: impl IntoIterator<Item = &'a State>,
        k: usize,
        barred: &[u32],
    ) -> Result<Vec<Vec<Candidate>>> {
        let states = states.into_iter().map(|state| self.carried(state)).collect::<Result<Vec<_>>>()?;
        let mut best = vec![Vec::new(); states.len()];
        if k == 0 {
            return Ok(best);
        }
        let mut engine = self.lock();
        let softmax = engine.network().softmax.clone();
        let mut classes = Vec::new();
        visit_cluster(&mut engine, &states, 0..states.len(), None, |state, head| {
            let (words, tails) = head.split_at(softmax.head_words);
            keep_best(&mut best[state], (0..).zip(words.iter().copied()), k, barred);
            classes.push(tails.to_vec());
        })?;
        for (index, tail) in softmax.tails.iter().enumerate() {
            let can_matter =
                |&state: &usize| best[state].get(k - 1).is_none_or(|worst| classes[state][index] > worst.1);
            let needing: Vec<usize> = (0..states.len()).filter(can_matter).collect();
            visit_cluster(&mut engine, &states, needing, Some(index), |state, within| {
                let logprobs = within.iter().map(|logprob| classes[state][index] + logprob);
                keep_best(&mut best[state], (tail.ids.start as u32..).zip(logprobs), k, barred);
            })?;
        }
        Ok(best)
    }
}

/// Calls `visit`, in order, with each `chosen` index into `states` and that state's log-softmax over one cluster.
fn visit_cluster(
    engine: &mut Engine,
    states: &[&Carried],
    chosen: impl IntoIterator<Item = usize>,
    tail: Option<usize>,
    mut visit: impl FnMut(usize, &[f32]),
) -> Result<()> {
    let softmax = &engine.network().softmax;
    let entries = tail.map_or(softmax.head_words + softmax.tails.len(), |tail| softmax.tails[tail].ids.len());
    let chosen: Vec<usize> = chosen.into_iter().collect();
    for group in chosen.chunks(MAX_ENTRIES.div_ceil(entries)) {
        let carried: Vec<Carried> = group.iter().map(|&state| states[state].clone()).collect();
        let logprobs = engine.cluster_logprobs(&carried, tail)?;
        group.iter().zip(logprobs.chunks(entries)).for_each(|(&state, row)| visit(state, row));
    }
    Ok(())
}

/// Leaves in `best`, sorted, the `k` best of it and of `others`, whose ids are higher.
fn keep_best(best: &mut Vec<Candidate>, others: impl Iterator<Item = Candidate>, k: usize, barred: &[u32]) {
    // Most words fail one comparison with the worst of the best so far.
    let mut floor = best.get(k - 1).map(|worst| worst.1);
    for (word, logprob) in others {
        if floor.is_none_or(|floor| logprob > floor) && barred.binary_search(&word).is_err() {
            best.push((word, logprob));
            if best.len() == k.saturating_mul(2) {
                floor = Some(best.select_nth_unstable_by(k - 1, likelier_first).1.1);
                best.truncate(k);
            }
        }
    }
    best.sort_unstable_by(likelier_first);
    best.truncate(k);
}

/// Ties go to the lower id.
pub(super) fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}
