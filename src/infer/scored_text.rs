//! Scores a file or a pipe in bounded memory. It batches what has arrived, and answers before it waits for more.

use std::mem;
use std::path::Path;

use serde_json::value::RawValue;

use super::lines::{Line, LineScorer, Recipient, Score};
use super::scoring::Scoring;
use crate::data::{TextFormat, Vocabulary};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::{Encoded, Entry, IdReader, STDIN, TextReader, TextSize};

/// Lines of few tokens or large other fields could pile up without filling a batch; this many bytes of them do.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// A waiting line takes about this much beside its own bytes.
const LINE_OVERHEAD_BYTES: usize = 128;
/// A longer line of stored ids is read in parts.
const IDS_AT_ONCE: usize = 1 << 14;

/// A file or a pipe that is ready for [`Model::score_text`].
pub struct TextToScore {
    source: Source,
    is_stdin: bool,
    /// The field of a record that is read before its text and not scored, if it is a string. By default that is
    /// `context` in JSON Lines whose text is in `text`, and otherwise none.
    pub context_field: Option<String>,
    /// See [`Line::joins_exactly`].
    pub joins_exactly: bool,
    /// Whether a `</s>` is scored after each text. It is by default.
    pub eos: bool,
    /// Whether each result lists its tokens, as it does by default. Without that, a text of any length takes no memory.
    pub lists_tokens: bool,
}

enum Source {
    Text(Box<TextReader>),
    Ids(Box<IdReader>),
}

/// The score of one line, or of one JSON record.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ScoredText {
    /// What came with the text.
    pub label: Label,
    /// The natural-log probability of the text.
    pub logprob: f64,
    /// The number of tokens that were scored.
    pub tokens: usize,
    /// The number of those tokens that are not `</s>`.
    pub words: usize,
    /// The number of words that the vocabulary lacks.
    pub oov: usize,
    /// The size of the text, as [`Score::bytes`] counts it.
    pub bytes: u64,
    /// Each token with its score, if the tokens are listed.
    pub listed: Option<Score>,
}

/// What a line holds beside its text.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Label {
    /// A plain line has nothing else.
    #[default]
    Nothing,
    /// The id that opens the line.
    Id(String),
    /// All fields of a JSON record, in order and as they were written.
    Fields(Vec<(String, Box<RawValue>)>),
    /// A record that has no text, and so no score.
    Bad {
        /// Its file, its line and what is wrong with it.
        error: String,
        /// Its fields, as far as they could be read.
        fields: Vec<(String, Box<RawValue>)>,
    },
}

/// Yields a text's scores in order, as many at a time as have become ready. A bad record has its place among them. After
/// any other error, the lines before it still come first.
pub struct TextScores<'a> {
    text: TextToScore,
    vocabulary: &'a Vocabulary,
    scorer: LineScorer<'a, Collector>,
    /// The id of the line whose pieces are being read.
    label: Label,
    waiting_bytes: usize,
    found_lines: bool,
    has_ended: bool,
    error: Option<Error>,
}

impl TextToScore {
    /// Opens a file, or stdin for `-`, for a model of this `vocabulary`.
    pub fn open(path: impl AsRef<Path>, format: &TextFormat, vocabulary: &Vocabulary) -> Result<TextToScore> {
        let path = path.as_ref();
        let source = match IdReader::open(path, vocabulary)? {
            Some(ids) => Source::Ids(Box::new(ids)),
            None => Source::Text(Box::new(TextReader::open_with_fields(path, format)?)),
        };
        let has_other_field = matches!(format, TextFormat::JsonLines(field) if field != TextFormat::DEFAULT_FIELD);
        let has_requests = !has_other_field && matches!(&source, Source::Text(reader) if !reader.is_table());
        let context_field = has_requests.then(|| "context".to_owned());
        let is_stdin = path == Path::new(STDIN);
        Ok(TextToScore { source, is_stdin, context_field, joins_exactly: false, eos: true, lists_tokens: true })
    }

    /// Returns whether the text is JSON Lines or a table. It may have to wait for the first line to tell.
    pub fn has_records(&mut self) -> Result<bool> {
        match &mut self.source {
            Source::Text(reader) => reader.has_records(),
            Source::Ids(_) => Ok(false),
        }
    }
}

impl ScoredText {
    /// The figure that ranks texts of different lengths; see [`Score::bits_per_byte`].
    pub fn bits_per_byte(&self) -> f64 {
        TextSize::bits_per_byte(self.bytes, self.logprob)
    }
}

impl Model {
    /// Scores each line or JSON record of a text, as `gcnn score` does.
    ///
    /// ```
    #[doc = include_str!("example_model.rs.in")]
    /// let path = "tests/fixtures/fairseq/adaptive/text.txt";
    /// let text = gcnn::TextToScore::open(path, &Default::default(), model.vocabulary())?;
    /// for ready in model.score_text(text, &Default::default())? {
    ///     for line in ready? {
    ///         println!("{:.2}", line.logprob);
    ///     }
    /// }
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn score_text(&self, mut text: TextToScore, scoring: &Scoring) -> Result<TextScores<'_>> {
        if scoring.words && matches!(text.source, Source::Ids(_)) {
            return Err(Error::inapplicable("scoring", "words", "a file of token ids has no text to find them in"));
        }
        let collector = Collector { lists_tokens: text.lists_tokens, ..Collector::default() };
        let scorer = if text.has_records()? {
            LineScorer::for_documents(self, scoring, collector)?
        } else {
            LineScorer::new(self, scoring, collector)?
        };
        let label = Label::Nothing;
        Ok(TextScores {
            text,
            vocabulary: self.vocabulary(),
            scorer,
            label,
            waiting_bytes: 0,
            found_lines: false,
            has_ended: false,
            error: None,
        })
    }
}

impl Iterator for TextScores<'_> {
    type Item = Result<Vec<ScoredText>>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.has_ended && self.scorer.recipient.finished.is_empty() {
            match self.read_entry() {
                Ok(true) => {}
                Ok(false) => self.end(None),
                Err(error) => self.end(Some(error)),
            }
        }
        let ready = mem::take(&mut self.scorer.recipient.finished);
        if ready.is_empty() { self.error.take().map(Err) } else { Some(Ok(ready)) }
    }
}

impl TextScores<'_> {
    /// Returns false at the end of the text.
    fn read_entry(&mut self) -> Result<bool> {
        let TextToScore { source, eos, context_field, joins_exactly, .. } = &mut self.text;
        let reader = match source {
            Source::Text(reader) => reader,
            Source::Ids(ids) => {
                let line = &mut Encoded::default();
                let Some(place) = ids.next_line(self.vocabulary, IDS_AT_ONCE, line)? else { return Ok(false) };
                if place.starts_document {
                    self.scorer.start_document();
                }
                return self.scorer.push_ids(line, place.ends_line.then_some((*eos, Label::Nothing))).map(|()| true);
            }
        };
        let Some(entry) = reader.next_entry()? else { return Ok(false) };
        self.found_lines = true;
        self.waiting_bytes += LINE_OVERHEAD_BYTES;
        match entry {
            Entry::Text(piece, id) => {
                self.waiting_bytes += piece.text.len();
                if let Some(id) = id {
                    self.waiting_bytes += id.len();
                    self.label = Label::Id(id.to_owned());
                }
                self.scorer.push_piece(piece, piece.ends_line.then(|| (*eos, mem::take(&mut self.label))))?;
            }
            Entry::Record(record) => {
                self.waiting_bytes += record.fields.bytes();
                let context =
                    context_field.as_ref().and_then(|field| record.fields.string(field).ok()?).unwrap_or_default();
                let line = Line { text: &record.text, context: &context, joins_exactly: *joins_exactly, eos: *eos };
                self.scorer.push(line, Label::Fields(record.fields.0))?;
            }
            Entry::Bad(bad) => {
                self.waiting_bytes += bad.fields.bytes();
                self.scorer
                    .pass_over(Label::Bad { error: reader.error(bad.problem).to_string(), fields: bad.fields.0 })?;
            }
            Entry::Gap => {}
        }
        if !reader.entry_is_ready() || self.waiting_bytes > MAX_WAITING_BYTES {
            self.waiting_bytes = 0;
            self.scorer.flush()?;
        }
        Ok(true)
    }

    fn end(&mut self, error: Option<Error>) {
        self.has_ended = true;
        let flush_error = self.scorer.flush().err();
        // A pipe that closes without a request is no mistake, but an empty file is.
        let empty_error = match &self.text.source {
            Source::Text(reader) if !self.found_lines && !self.text.is_stdin => Some(reader.empty_error()),
            Source::Text(_) | Source::Ids(_) => None,
        };
        self.error = error.or(empty_error).or(flush_error);
    }
}

/// Adds up the parts of each text.
#[derive(Default)]
struct Collector {
    lists_tokens: bool,
    unfinished: ScoredText,
    finished: Vec<ScoredText>,
}

impl Recipient for Collector {
    type Tag = Label;

    fn receive(&mut self, part: Score, label: Option<Label>) -> Result<()> {
        let text = &mut self.unfinished;
        text.logprob += part.logprob();
        text.tokens += part.ids.len();
        text.words += part.ids.iter().filter(|&&id| id != Vocabulary::EOS).count();
        text.oov += part.oov;
        text.bytes += part.bytes;
        if self.lists_tokens {
            text.listed.get_or_insert_default().extend(part);
        }
        if let Some(label) = label {
            self.finished.push(ScoredText { label, ..mem::take(text) });
        }
        Ok(())
    }
}
