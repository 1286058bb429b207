//! Reading one token at a time, for decoders that grow and prune hypotheses.

use std::fmt;

use super::scoring::DEFAULT_BATCH_TOKENS;
use crate::backend::Carried;
use crate::data::{Batch, Vocabulary};
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::text::Encoded;

/// What a model has read so far. It never changes, and a clone shares its memory, so a hypothesis forks for free.
///
/// Advancing costs one position per layer, however much was read before. A state works only with the model that made it.
///
/// ```
#[doc = include_str!("example_model.rs.in")]
/// let start = model.start()?;
/// let best = model.top_k([&start], 2)?.remove(0);
/// let forks = model.advance(best.iter().map(|&(word, _)| (&start, word)))?;
///
/// let end = gcnn::data::Vocabulary::EOS;
/// let endings = model.score_next(forks.iter().map(|state| (state, end)))?;
/// assert!((endings[1] - model.distribution(&forks[1])?[end as usize]).abs() < 0.1);
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone)]
pub struct State {
    /// The version of the engine that made it.
    version: u64,
    carried: Carried,
    /// The last few tokens, which tell how text joins on.
    recent: [u32; 4],
}

/// What follows a state. An id or a string converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next<'a> {
    /// One token.
    Id(u32),
    /// Any number of tokens. It joins on to what the state has read, as a [`Line`](crate::Line) does to its context.
    Text(&'a str),
}

impl From<u32> for Next<'_> {
    fn from(id: u32) -> Self {
        Next::Id(id)
    }
}

impl<'a> From<&'a str> for Next<'a> {
    fn from(text: &'a str) -> Self {
        Next::Text(text)
    }
}

impl Model {
    /// The state at the start of a sentence.
    pub fn start(&self) -> Result<State> {
        Ok(self.step([(None, &[Vocabulary::EOS][..])])?.remove(0))
    }

    /// For each pair, the state that has also read the token or the text. All are computed in one batch, and a state may
    /// come several times.
    pub fn advance<'a>(&self, steps: impl IntoIterator<Item = (&'a State, impl Into<Next<'a>>)>) -> Result<Vec<State>> {
        let steps: Vec<_> =
            steps.into_iter().map(|(state, next)| (state, self.tokens_of(state, next.into()).ids)).collect();
        self.read_all(steps.iter().map(|(state, ids)| (*state, &ids[..])))
    }

    /// The state that has also read all of `words`, such as a prompt. They are computed together.
    pub fn read(&self, state: &State, words: &[u32]) -> Result<State> {
        Ok(self.read_all([(state, words)])?.remove(0))
    }

    /// Does [`Model::read`] for each pair, in as few batches as they fit.
    pub(super) fn read_all<'a>(&self, pairs: impl IntoIterator<Item = (&'a State, &'a [u32])>) -> Result<Vec<State>> {
        let pairs = pairs.into_iter().map(|(state, words)| self.carried(state).map(|_| (state.clone(), words)));
        let (mut states, mut unread): (Vec<State>, Vec<&[u32]>) = pairs.collect::<Result<_>>()?;
        loop {
            let live: Vec<usize> = (0..states.len()).filter(|&index| !unread[index].is_empty()).collect();
            let Some(most) = DEFAULT_BATCH_TOKENS.checked_div(live.len()) else { return Ok(states) };
            let pieces = live.iter().map(|&index| {
                let (piece, rest) = unread[index].split_at(most.max(1).min(unread[index].len()));
                unread[index] = rest;
                (Some(&states[index]), piece)
            });
            for (state, &index) in self.step(pieces)?.into_iter().zip(&live) {
                states[index] = state;
            }
        }
    }

    pub(super) fn tokens_of(&self, state: &State, next: Next) -> Encoded {
        match next {
            Next::Id(id) => Encoded { ids: vec![id], ..Encoded::default() },
            Next::Text(text) => self.vocabulary().encode_next(&state.recent, text),
        }
    }

    fn step<'a>(&self, segments: impl IntoIterator<Item = (Option<&'a State>, &'a [u32])>) -> Result<Vec<State>> {
        let mut batch = Batch::new();
        let mut states = Vec::new();
        let mut recents = Vec::new();
        for (state, words) in segments {
            let read = state.iter().flat_map(|state| &state.recent).chain(words);
            let recent = recents.push_mut([Vocabulary::EOS; 4]);
            recent.iter_mut().rev().zip(read.rev()).for_each(|(place, &id)| *place = id);
            states.push(state.map(|state| self.carried(state).cloned()).transpose()?);
            batch.push_at(0, words, &[]);
        }
        let mut engine = self.lock();
        engine.score_from(&batch, &mut states, &mut Vec::new())?;
        let version = engine.version();
        let state =
            |(left, recent): (Option<_>, _)| State { version, carried: left.expect("a segment leaves one"), recent };
        Ok(states.into_iter().zip(recents).map(state).collect())
    }

    /// No state reaches a backend without passing here.
    pub(super) fn carried<'a>(&self, state: &'a State) -> Result<&'a Carried> {
        let is_current = state.version == self.lock().version();
        ensure!(is_current, "the state was made by another model, or before the parameters changed");
        Ok(&state.carried)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}
