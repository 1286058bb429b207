//! Picks the best of a recogniser's hypotheses with a model's help, as `gcnn rescore` does.
//!
//! ```
#![doc = include_str!("../example_model.rs.in")]
//! use gcnn::rescore::{NBest, Weights};
//!
//! # let scratch = tempfile::tempdir().unwrap();
//! # let path = scratch.path().join("nbest.jsonl");
//! # std::fs::write(&path, r#"{"utt": "a", "am": -1.0, "text": "oslu"}
//! # {"utt": "a", "am": -1.5, "text": "solu"}"#).unwrap();
//! let weights: Weights = "am=1,gcnn=0.8".parse()?;
//! let lists = NBest::open(path, &weights.fields())?.score(&model, &Default::default())?;
//! assert_eq!(lists.choose(&weights)?[0].text, "solu");
//! # Ok::<(), gcnn::Error>(())
//! ```

mod nbest;
mod references;
mod tune;
mod weights;

pub use nbest::NBest;
pub use references::{ErrorRates, WordErrors};
pub use weights::Weights;

use super::tree::sequence_logprobs;
use super::{Oov, Scoring};
use crate::data::Vocabulary;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::text::Piece;
use nbest::Hypothesis;

/// N-best lists that a model has scored.
#[derive(Clone, Debug)]
pub struct ScoredLists {
    /// Each hypothesis's scores go on after its fields with the model's, and then its length.
    lists: NBest,
    /// The words of all hypotheses.
    pub words: u64,
    /// The number of those words that the vocabulary lacks.
    pub oov: u64,
}

/// An utterance's best hypothesis.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Choice<'a> {
    /// The utterance's name.
    pub utt: &'a str,
    /// The hypothesis.
    pub text: &'a str,
    /// Its place in the utterance's list, from 1.
    pub rank: usize,
    /// The weighted sum of its scores.
    pub score: f64,
    /// Its natural-log probability under the model.
    pub logprob: f64,
}

impl NBest {
    /// Scores every hypothesis as a sentence of its own, after its `context` if it has one. A prefix that several
    /// share is computed once.
    pub fn score(mut self, model: &Model, scoring: &Scoring) -> Result<ScoredLists> {
        scoring.check()?;
        let vocabulary = model.vocabulary();
        let mut wholes = Vec::new();
        let mut contexts = Vec::new();
        let mut words = 0;
        let mut oov = 0;
        for Hypothesis { text, context, scores } in self.hypotheses_mut() {
            let text = Piece::whole(text).without_markers().text;
            let length = text.split_whitespace().count();
            let mut spelling = 0.0;
            let mut ids = Vec::new();
            let context_tokens = vocabulary.encode_after(context, text, &mut ids, |_, word| {
                oov += 1;
                if scoring.oov == Oov::Spell {
                    spelling += f64::from(vocabulary.spelling_logprob(word));
                }
            });
            ids.push(Vocabulary::EOS);
            contexts.push(ids[..context_tokens].to_vec());
            wholes.push(ids);
            words += length as u64;
            scores.extend([spelling, length as f64]);
        }

        // A text's share is what it adds to its context. Each context is a prefix, so it costs no further position.
        let mut sequences = wholes;
        let count = sequences.len();
        sequences.extend(contexts);
        let logprobs = sequence_logprobs(model, &sequences, scoring.batch_tokens)?;
        let (of_wholes, of_contexts) = logprobs.split_at(count);
        let model_column = self.fields.len();
        for ((hypothesis, whole), context) in self.hypotheses_mut().zip(of_wholes).zip(of_contexts) {
            hypothesis.scores[model_column] += whole - context;
        }
        Ok(ScoredLists { lists: self, words, oov })
    }
}

impl ScoredLists {
    /// Returns each utterance's best hypothesis, in the order of the file. A tie goes to the earlier one.
    pub fn choose(&self, weights: &Weights) -> Result<Vec<Choice<'_>>> {
        let factors = weights.for_columns(&self.lists.fields)?;
        let model_column = self.lists.fields.len();
        let mut choices = Vec::new();
        for utterance in &self.lists.utterances {
            let utt = &utterance.name;
            let mut best: Option<Choice> = None;
            for (Hypothesis { text, scores, .. }, rank) in utterance.hypotheses.iter().zip(1..) {
                let score = dot(&factors, scores);
                ensure!(score.is_finite(), "the weighted scores of {utt:?} are too large to add");
                if best.is_none_or(|best| score > best.score) {
                    best = Some(Choice { utt, text, rank, score, logprob: scores[model_column] });
                }
            }
            choices.extend(best);
        }
        Ok(choices)
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
