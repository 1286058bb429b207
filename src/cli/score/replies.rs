//! Prints the scores of `gcnn score`, each with what its line brought along.

use std::mem;

use serde::Serialize;

use crate::cli::output::{Output, note};
use crate::cli::unknown;
use crate::data::Vocabulary;
use crate::error::Result;
use crate::infer::{Recipient, Score};
use crate::text::{Fields, TextSize};

/// The share of unknown words is judged from this many words on, or at the end of the input.
const ENOUGH_WORDS: u64 = 1000;

/// What of a line comes back with its score.
pub(super) enum Echo {
    Nothing,
    Id(String),
    Fields(Fields),
}

#[derive(Serialize)]
struct Reply<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(flatten)]
    fields: Option<&'a Fields>,
    #[serde(flatten)]
    totals: Totals,
    bits_per_byte: f64,
    #[serde(flatten)]
    tokens: Option<Tokens<'a>>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Totals {
    logprob: f64,
    tokens: usize,
    oov: usize,
    bytes: u64,
}

#[derive(Serialize)]
struct Tokens<'a> {
    words: Vec<Option<&'a str>>,
    token_logprobs: &'a [f32],
}

/// The keys that a [`Reply`] adds to a JSON line's own. The last two are those of [`Tokens`].
const REPLY_KEYS: [&str; 7] = ["logprob", "tokens", "oov", "bytes", "bits_per_byte", "words", "token_logprobs"];

pub(super) struct Replies<'a> {
    pub output: &'a mut Output,
    vocabulary: &'a Vocabulary,
    /// Whether replies list their tokens. Without that, a text of any length takes no memory here.
    lists_tokens: bool,
    /// These two cover the parts so far of the text that is next to be answered.
    totals: Totals,
    tokens: Score,
    words: u64,
    oov: u64,
    warned_of_oov: bool,
    warned_of_keys: bool,
}

impl<'a> Replies<'a> {
    pub fn new(output: &'a mut Output, vocabulary: &'a Vocabulary, lists_tokens: bool) -> Replies<'a> {
        Replies {
            output,
            vocabulary,
            lists_tokens,
            totals: Totals::default(),
            tokens: Score::default(),
            words: 0,
            oov: 0,
            warned_of_oov: false,
            warned_of_keys: false,
        }
    }

    pub fn warn_of_oov(&mut self) {
        self.warned_of_oov = self.warned_of_oov || unknown::warn_if_many(self.oov, self.words);
    }

    fn answer(&mut self, mut echo: Echo) -> Result<()> {
        let totals = mem::take(&mut self.totals);
        let score = mem::take(&mut self.tokens);
        let (id, fields) = match &mut echo {
            Echo::Nothing => (None, None),
            Echo::Id(id) => (Some(id.as_str()), None),
            Echo::Fields(fields) => {
                self.remove_reply_keys(fields);
                (None, Some(&*fields))
            }
        };
        if self.output.json || fields.is_some() {
            let tokens = self.lists_tokens.then(|| Tokens {
                words: score.ids.iter().map(|&id| self.vocabulary.word(id)).collect(),
                token_logprobs: &score.token_logprobs,
            });
            let bits_per_byte = TextSize::bits_per_byte(totals.bytes, totals.logprob);
            return self.output.record(&Reply { id, fields, totals, bits_per_byte, tokens });
        }
        if let Some(id) = id {
            self.output.text(format_args!("{id}\t"))?;
        }
        self.output.line(format_args!("{:.6}\t{}\t{}", totals.logprob, totals.tokens, totals.oov))
    }

    fn remove_reply_keys(&mut self, fields: &mut Fields) {
        let keys = &REPLY_KEYS[..REPLY_KEYS.len() - if self.lists_tokens { 0 } else { 2 }];
        for (key, _) in fields.0.extract_if(.., |(key, _)| keys.contains(&key.as_str())) {
            if !mem::replace(&mut self.warned_of_keys, true) {
                note(format_args!("warning: the input's {key:?} is replaced, as is any of {}", keys.join(", ")));
            }
        }
    }
}

impl Recipient for Replies<'_> {
    type Tag = Echo;

    fn receive(&mut self, part: Score, echo: Option<Echo>) -> Result<()> {
        self.totals.logprob += part.logprob();
        self.totals.tokens += part.ids.len();
        self.totals.oov += part.oov;
        self.totals.bytes += part.bytes;
        self.words += part.ids.iter().filter(|&&id| id != Vocabulary::EOS).count() as u64;
        self.oov += part.oov as u64;
        if self.words >= ENOUGH_WORDS {
            self.warn_of_oov();
        }
        if self.lists_tokens {
            self.tokens.extend(part);
        }
        echo.map_or(Ok(()), |echo| self.answer(echo))
    }
}
