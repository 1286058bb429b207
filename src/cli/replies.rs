//! Prints the scores of `gcnn score`, each with what its line brought along.

use std::mem;

use gcnn::data::Vocabulary;
use gcnn::{Label, Result, ScoredText};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::cli::output::{Output, note};
use crate::cli::unknown;

/// The share of unknown words is judged from this many words on, or at the end of the input.
const ENOUGH_WORDS: u64 = 1000;
/// The keys that a [`Reply`] adds to a JSON line's own, and those that its [`Tokens`] add.
const REPLY_KEYS: [&str; 5] = ["logprob", "tokens", "oov", "bytes", "bits_per_byte"];
const TOKEN_KEYS: [&str; 2] = ["words", "token_logprobs"];

type Field = (String, Box<RawValue>);

#[derive(Serialize)]
struct Reply<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(flatten, serialize_with = "as_map")]
    fields: &'a [Field],
    logprob: f64,
    tokens: usize,
    oov: usize,
    bytes: u64,
    bits_per_byte: f64,
    #[serde(flatten)]
    listed: Option<Tokens<'a>>,
}

#[derive(Serialize)]
struct Tokens<'a> {
    words: Vec<Option<&'a str>>,
    token_logprobs: &'a [f32],
}

fn as_map<S: Serializer>(fields: &[Field], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(key, value)| (key, value)))
}

pub(super) struct Replies<'a> {
    vocabulary: &'a Vocabulary,
    words: u64,
    oov: u64,
    warned_of_oov: bool,
    warned_of_keys: bool,
}

impl<'a> Replies<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Replies<'a> {
        Replies { vocabulary, words: 0, oov: 0, warned_of_oov: false, warned_of_keys: false }
    }

    pub fn warn_of_oov(&mut self) {
        self.warned_of_oov = self.warned_of_oov || unknown::warn_if_many(self.oov, self.words);
    }

    pub fn answer(&mut self, mut scored: ScoredText, output: &mut Output) -> Result<()> {
        self.words += scored.words as u64;
        self.oov += scored.oov as u64;
        if self.words >= ENOUGH_WORDS {
            self.warn_of_oov();
        }
        if let Label::Fields(fields) = &mut scored.label {
            self.remove_reply_keys(fields, scored.listed.is_some());
        }

        let ScoredText { logprob, tokens, oov, bytes, .. } = scored;
        let (id, fields) = match &scored.label {
            Label::Id(id) => (Some(id.as_str()), None),
            Label::Fields(fields) => (None, Some(&fields[..])),
            _ => (None, None),
        };
        if output.json || fields.is_some() {
            let listed = scored.listed.as_ref().map(|score| Tokens {
                words: score.ids.iter().map(|&id| self.vocabulary.word(id)).collect(),
                token_logprobs: &score.token_logprobs,
            });
            let fields = fields.unwrap_or_default();
            let bits_per_byte = scored.bits_per_byte();
            return output.record(&Reply { id, fields, logprob, tokens, oov, bytes, bits_per_byte, listed });
        }
        if let Some(id) = id {
            output.text(format_args!("{id}\t"))?;
        }
        output.line(format_args!("{logprob:.6}\t{tokens}\t{oov}"))
    }

    fn remove_reply_keys(&mut self, fields: &mut Vec<Field>, lists_tokens: bool) {
        let token_keys = if lists_tokens { &TOKEN_KEYS[..] } else { &[] };
        let is_taken = |key: &str| REPLY_KEYS.contains(&key) || token_keys.contains(&key);
        for (key, _) in fields.extract_if(.., |(key, _)| is_taken(key)) {
            if !mem::replace(&mut self.warned_of_keys, true) {
                let keys = [&REPLY_KEYS, token_keys].concat().join(", ");
                note(format_args!("warning: the input's {key:?} is replaced, as is any of {keys}"));
            }
        }
    }
}
