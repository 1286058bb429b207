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

use serde_json::value::RawValue;

pub use nbest::NBest;
pub use references::{Counting, ErrorRates, WordErrors};
pub use weights::Weights;

use super::tree::sequence_logprobs;
use super::{Oov, Scoring};
use crate::data::Vocabulary;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::text::{Case, Encoded, Piece, is_unspaced, spelling_of_markers, spoken_words};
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
    /// share is computed once. The words take the case and the spacing of the model's training text.
    pub fn score(mut self, model: &Model, scoring: &Scoring) -> Result<ScoredLists> {
        scoring.check()?;
        let vocabulary = model.vocabulary();
        vocabulary.check_can_spell(self.first_pass())?;
        let has_one_case = Case::of(self.first_pass().map(|text| (text, 1))) != Case::Mixed;
        let mut wholes = Vec::new();
        let mut contexts = Vec::new();
        let mut words = 0;
        let mut oov = 0;
        for Hypothesis { text, context, scores, .. } in self.hypotheses_mut() {
            let spoken = Piece::whole(text).without_markers().text;
            let written = vocabulary.as_written(spoken, has_one_case);
            let lines: Vec<String> =
                context.split('\n').map(|line| vocabulary.as_written(line, has_one_case)).collect();
            let seam =
                lines[lines.len() - 1].chars().next_back().filter(|&last| vocabulary.has_space_between(last, &written));
            let mut encoded = Encoded::default();
            let context = lines.join("\n") + if seam.is_some() { " " } else { "" };
            let context_tokens = vocabulary.encode_after(&context, &written, false, &mut encoded);
            let spelling = encoded.spelling_logprob() + f64::from(spelling_of_markers(&written));
            let length = spoken_words(spoken).count();
            words += length as u64;
            oov += encoded.unknown.len() as u64;
            scores.extend([if scoring.oov == Oov::Spell { spelling } else { 0.0 }, length as f64]);
            encoded.ids.push(Vocabulary::EOS);
            contexts.push(encoded.ids[..context_tokens].to_vec());
            wholes.push(encoded.ids);
        }
        let is_uncut = |text: &str| text.matches(is_unspaced).count() > 8 * text.split_whitespace().count();
        ensure!(
            !vocabulary.needs_spaces()
                || 2 * self.first_pass().filter(|text| is_uncut(text)).count() <= self.utterances.len(),
            "the model knows only whole words, and the hypotheses are not cut into words; use a model of characters"
        );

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
                let can_win = scores.iter().all(|score| score.is_finite());
                ensure!(score.is_finite() || !can_win, "the weighted scores of {utt:?} are too large to add");
                let score = if can_win { score } else { f64::NEG_INFINITY };
                if best.is_none_or(|best| score > best.score) {
                    best = Some(Choice { utt, text, rank, score, logprob: scores[model_column] });
                }
            }
            choices.extend(best);
        }
        Ok(choices)
    }

    /// The fields of a hypothesis besides its name, its text and its scores, by its utterance's place and its rank.
    pub fn other_fields(&self, utterance: usize, rank: usize) -> &[(String, Box<RawValue>)] {
        &self.lists.utterances[utterance].hypotheses[rank - 1].others
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
