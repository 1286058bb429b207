//! What may follow a state. A word of a tail has the log-probability of the tail's class in the head plus its own
//! within the tail, so the head alone tells which tails can matter.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use super::{Next, State};
use crate::backend::{Carried, Engine};
use crate::data::{Batch, NO_TARGET};
use crate::error::{Result, ensure};
use crate::model::Model;

/// A word and its log-probability.
pub(super) type Candidate = (u32, f32);

/// The most log-probabilities that are fetched at once. A tail can hold 600,000 words.
const MAX_ENTRIES: usize = 1 << 24;

impl Model {
    /// For each pair, the natural-log probability that the token or the text follows the state. An unknown word in a text
    /// pays for its spelling. A state is computed once however often it comes, and only with the tails of the softmax
    /// that hold its tokens.
    pub fn score_next<'a>(
        &self,
        candidates: impl IntoIterator<Item = (&'a State, impl Into<Next<'a>>)>,
    ) -> Result<Vec<f32>> {
        let mut logprobs = Vec::new();
        let mut firsts = Vec::new();
        // The tokens after a text's first are scored as a sequence.
        let (mut batch, mut states, mut owners) = (Batch::new(), Vec::new(), Vec::new());
        for (index, (state, next)) in candidates.into_iter().enumerate() {
            let encoded = self.tokens_of(state, next.into());
            logprobs.push(encoded.spelling_logprob() as f32);
            firsts.extend(encoded.ids.first().map(|&first| (index, state, first)));
            if let [_, later @ ..] = &encoded.ids[..]
                && !later.is_empty()
            {
                batch.push_at(0, &encoded.ids[..later.len()], later);
                states.push(Some(self.carried(state)?.clone()));
                owners.resize(batch.rows(), index);
            }
        }
        let mut scores = Vec::new();
        self.lock().score_from(&batch, &mut states, &mut scores)?;
        scores.extend(self.score_tokens(firsts.iter().map(|&(_, state, first)| (state, first)))?);
        for (index, score) in owners.into_iter().chain(firsts.iter().map(|first| first.0)).zip(scores) {
            logprobs[index] += score;
        }
        Ok(logprobs)
    }

    fn score_tokens<'a>(&self, candidates: impl Iterator<Item = (&'a State, u32)>) -> Result<Vec<f32>> {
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
        self.top_k_without(&states.into_iter().map(|state| self.carried(state)).collect::<Result<Vec<_>>>()?, k, &[])
    }

    /// The natural-log probability of every word of the vocabulary after `state`, by id.
    pub fn distribution(&self, state: &State) -> Result<Vec<f32>> {
        Ok(self.distributions(&[self.carried(state)?])?.remove(0))
    }

    pub(super) fn distributions(&self, states: &[&Carried]) -> Result<Vec<Vec<f32>>> {
        let mut engine = self.lock();
        let softmax = engine.network().softmax.clone();
        let (mut all, mut classes) = (Vec::new(), Vec::new());
        visit_cluster(&mut engine, states, 0..states.len(), None, |_, head| {
            all.push(head[..softmax.head_words].to_vec());
            classes.push(head[softmax.head_words..].to_vec());
        })?;
        for (tail, _) in softmax.tails.iter().enumerate() {
            visit_cluster(&mut engine, states, 0..states.len(), Some(tail), |state, within| {
                all[state].extend(within.iter().map(|logprob| classes[state][tail] + logprob));
            })?;
        }
        Ok(all)
    }

    /// Whether each target of `batch` is the likeliest token in its place. `states` are those that its segments start
    /// from, if they have any. The segments go from target to target together.
    pub(super) fn are_likeliest(&self, batch: &Batch, mut states: Vec<Option<Carried>>) -> Result<Vec<bool>> {
        states.resize(batch.segments.len(), None);
        let mut unread: Vec<_> = batch.segments.iter().map(|segment| segment.rows.clone()).collect();
        let mut answers = vec![None; batch.rows()];
        while !unread.is_empty() {
            let mut step = Batch::new();
            let mut live = Vec::new();
            for (rows, state) in unread.into_iter().zip(states) {
                if let Some(target) = rows.clone().find(|&row| batch.targets[row] != NO_TARGET) {
                    step.push_at(0, &batch.inputs[rows.start..=target], &[]);
                    live.push((target + 1..rows.end, state));
                }
            }
            (unread, states) = live.into_iter().unzip();
            self.lock().score_from(&step, &mut states, &mut Vec::new())?;
            for (rows, best) in
                unread.iter().zip(self.top_k_without(&states.iter().flatten().collect::<Vec<_>>(), 1, &[])?)
            {
                answers[rows.start - 1] = Some(best[0].0 == batch.targets[rows.start - 1]);
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// As [`Model::top_k`], leaving out the `barred` words, which are in rising order.
    pub(super) fn top_k_without(&self, states: &[&Carried], k: usize, barred: &[u32]) -> Result<Vec<Vec<Candidate>>> {
        let mut best = vec![Vec::new(); states.len()];
        if k == 0 {
            return Ok(best);
        }
        let mut engine = self.lock();
        let softmax = engine.network().softmax.clone();
        let mut classes = Vec::new();
        visit_cluster(&mut engine, states, 0..states.len(), None, |state, head| {
            let (words, tails) = head.split_at(softmax.head_words);
            keep_best(&mut best[state], 0, 0.0, words, k, barred);
            classes.push(tails.to_vec());
        })?;
        for (index, tail) in softmax.tails.iter().enumerate() {
            let can_matter =
                |&state: &usize| best[state].get(k - 1).is_none_or(|worst| classes[state][index] > worst.1);
            let needing: Vec<usize> = (0..states.len()).filter(can_matter).collect();
            visit_cluster(&mut engine, states, needing, Some(index), |state, within| {
                keep_best(&mut best[state], tail.ids.start, classes[state][index], within, k, barred);
            })?;
        }
        Ok(best)
    }
}

/// Calls `visit`, in order, with each `chosen` index into `states` and that state's log-softmax over one cluster.
pub(super) fn visit_cluster(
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

/// Leaves in `best`, sorted, the `k` best of it and of a cluster whose ids are higher. Those start at `first`, and their
/// log-probabilities are `class` plus what they have `within` the cluster.
fn keep_best(best: &mut Vec<Candidate>, first: usize, class: f32, within: &[f32], k: usize, barred: &[u32]) {
    const GROUP: usize = 32;
    let mut floor = best.get(k - 1).map_or(f32::NEG_INFINITY, |worst| worst.1);
    for (first, group) in (first as u32..).step_by(GROUP).zip(within.chunks(GROUP)) {
        // Most groups have no word above the worst of the best so far. Without a branch, vectors find that out.
        if !group.iter().fold(false, |has_any, logprob| has_any | (class + logprob > floor)) {
            continue;
        }
        let words = (first..).zip(group.iter().map(|logprob| class + logprob));
        best.extend(words.filter(|&(word, logprob)| logprob > floor && barred.binary_search(&word).is_err()));
        if best.len() >= k.saturating_mul(2) {
            floor = best.select_nth_unstable_by(k - 1, likelier_first).1.1;
            best.truncate(k);
        }
    }
    best.sort_unstable_by(likelier_first);
    best.truncate(k);
}

/// Ties go to the lower id.
pub(super) fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}
