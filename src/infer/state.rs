//! Reading one token at a time, for decoders that grow and prune hypotheses.

use std::fmt;

use super::scoring::DEFAULT_BATCH_TOKENS;
use crate::backend::Carried;
use crate::data::{Batch, Vocabulary};
use crate::error::{Result, ensure};
use crate::model::Model;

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
}

impl Model {
    /// The state at the start of a sentence.
    pub fn start(&self) -> Result<State> {
        Ok(self.step([(None, &[Vocabulary::EOS][..])])?.remove(0))
    }

    /// For each pair, the state that has also read the word. All are computed in one batch, and a state may come
    /// several times.
    pub fn advance<'a>(&self, steps: impl IntoIterator<Item = (&'a State, u32)>) -> Result<Vec<State>> {
        let steps: Vec<_> = steps.into_iter().map(|(state, word)| (state, [word])).collect();
        self.step(steps.iter().map(|(state, word)| (Some(*state), &word[..])))
    }

    /// The state that has also read all of `words`, such as a prompt. They are computed together.
    pub fn read(&self, state: &State, words: &[u32]) -> Result<State> {
        self.carried(state)?;
        let mut pieces = words.chunks(DEFAULT_BATCH_TOKENS);
        pieces.try_fold(state.clone(), |state, piece| Ok(self.step([(Some(&state), piece)])?.remove(0)))
    }

    fn step<'a>(&self, segments: impl IntoIterator<Item = (Option<&'a State>, &'a [u32])>) -> Result<Vec<State>> {
        let mut batch = Batch::new();
        let mut states = Vec::new();
        for (state, words) in segments {
            states.push(state.map(|state| self.carried(state).cloned()).transpose()?);
            batch.push_at(0, words, &[]);
        }
        let mut engine = self.lock();
        engine.score_from(&batch, &mut states, &mut Vec::new())?;
        let version = engine.version();
        Ok(states.into_iter().map(|left| State { version, carried: left.expect("a segment leaves one") }).collect())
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
