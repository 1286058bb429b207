//! Prints the scores of `gcnn score`, each with what its line brought along.

use gcnn::data::Vocabulary;
use gcnn::{Error, Label, Result, ScoredText};

use crate::cli::output::{Output, grouped, note};
use crate::cli::record::{Field, Record};
use crate::cli::unknown;

/// The share of unknown words is judged from this many words on, or at the end of the input.
const ENOUGH_WORDS: u64 = 1000;

pub(super) struct Replies<'a> {
    vocabulary: &'a Vocabulary,
    /// Whether a list of tokens is printed, if the score has one.
    pub lists_tokens: bool,
    /// The field whose use as a context is yet to be pointed out.
    pub unasked_context: Option<String>,
    words: u64,
    oov: u64,
    warned_of_oov: bool,
    bad_records: u64,
    first_error: String,
}

impl<'a> Replies<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Replies<'a> {
        Replies {
            vocabulary,
            lists_tokens: true,
            unasked_context: None,
            words: 0,
            oov: 0,
            warned_of_oov: false,
            bad_records: 0,
            first_error: String::new(),
        }
    }

    pub fn answer(&mut self, scored: &ScoredText, output: &mut Output) -> Result<()> {
        self.words += scored.words as u64;
        self.oov += scored.oov as u64;
        if self.words >= ENOUGH_WORDS {
            self.warn_of_oov();
        }
        let ScoredText { logprob, tokens, oov, .. } = scored;
        let record = match &scored.label {
            Label::Bad { error, fields } => return self.refuse(error, fields, output),
            Label::Fields(fields) => {
                self.point_out_context(fields);
                Record::with_own(fields)
            }
            Label::Id(id) if output.json => Record::default().and("id", id),
            Label::Id(id) => return output.line(format_args!("{id}\t{logprob:.6}\t{tokens}\t{oov}")),
            _ if output.json => Record::default(),
            _ => return output.line(format_args!("{logprob:.6}\t{tokens}\t{oov}")),
        };
        let record = record.and("logprob", logprob).and("tokens", tokens).and("oov", oov);
        let mut record = record.and("bytes", scored.bytes).and("bits_per_byte", scored.bits_per_byte());
        if let Some(score) = &scored.listed {
            if self.lists_tokens {
                let words: Vec<_> = score.ids.iter().map(|&id| self.vocabulary.word(id)).collect();
                record = record.and("words", words).and("token_logprobs", &score.token_logprobs);
            }
            record = record.and_any("likeliest", &score.likeliest).and_any("word_logprobs", &score.word_logprobs);
        }
        output.record(&record)
    }

    /// Fails if any record was bad.
    pub fn finish(mut self) -> Result<()> {
        self.warn_of_oov();
        match self.bad_records {
            0 => Ok(()),
            1 => Err(Error::Invalid(self.first_error)),
            count => Err(Error::Invalid(format!("{}; {} records have no score", self.first_error, grouped(count)))),
        }
    }

    fn refuse(&mut self, error: &str, fields: &[Field], output: &mut Output) -> Result<()> {
        if self.bad_records == 0 {
            self.first_error = error.to_owned();
        }
        self.bad_records += 1;
        output.record(&Record::with_own(fields).and("error", error))
    }

    fn warn_of_oov(&mut self) {
        self.warned_of_oov = self.warned_of_oov || unknown::warn_if_many(self.oov, self.words);
    }

    fn point_out_context(&mut self, fields: &[Field]) {
        let is_used = |name: &mut String| fields.iter().any(|(key, value)| key == name && value.get().starts_with('"'));
        if let Some(name) = self.unasked_context.take_if(is_used) {
            note(format_args!("note: a record's {name:?} is read before its text; --context none leaves it out"));
        }
    }
}
