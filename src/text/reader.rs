//! Finds the text in a file: plain lines, lines after an id, a field of JSON Lines, or token ids.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::id_files;
use super::lines::LineReader;
use super::piece::{Piece, has_words};
use super::record::Record;
use super::source::without_compression_suffix;
use super::subwords::Subwords;
use crate::error::Result;

/// What each line of a file holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TextFormat {
    /// JSON Lines with the field `text` if the file starts with a JSON object or is named so, and otherwise plain text.
    #[default]
    Detect,
    /// The text itself.
    Plain,
    /// An id, whitespace, and then the text, as Kaldi writes it.
    WithIds,
    /// A JSON object, whose field of this name holds the text.
    JsonLines(String),
}

impl TextFormat {
    /// The field of a JSON line that usually holds the text.
    pub const DEFAULT_FIELD: &str = "text";
}

/// What one step of reading gives.
pub(crate) enum Entry<'a> {
    /// A piece of a plain line. If lines have ids, a line's first piece comes with its id.
    Text(Piece<'a>, Option<&'a str>),
    Record(Record),
    /// A blank line between records.
    Gap,
}

pub(crate) struct TextReader {
    pub lines: LineReader,
    format: TextFormat,
    /// Whether the first line has been read and not yet handed over. It is `None` until reading starts.
    first_line_waits: Option<bool>,
    /// Whether even a long line comes as one piece.
    reads_whole_lines: bool,
}

impl TextReader {
    /// Opens a file, or stdin for `-`. A file of token ids is turned back into text by `subwords`.
    pub fn open(path: &Path, format: &TextFormat, subwords: Option<&Subwords>) -> Result<TextReader> {
        if id_files::holds_ids(path) {
            let lines = LineReader::open_ids(path, |file| id_files::as_text(path, file, subwords))?;
            return Ok(TextReader::new(lines, TextFormat::Plain));
        }
        let is_named_json = without_compression_suffix(&path.to_string_lossy())
            .rsplit_once('.')
            .is_some_and(|(_, extension)| ["json", "jsonl", "ndjson"].contains(&extension));
        let format = match format {
            TextFormat::Detect if is_named_json => TextFormat::JsonLines(TextFormat::DEFAULT_FIELD.into()),
            other => other.clone(),
        };
        Ok(TextReader::new(LineReader::open(path)?, format))
    }

    pub fn new(lines: LineReader, format: TextFormat) -> TextReader {
        TextReader { lines, format, first_line_waits: None, reads_whole_lines: false }
    }

    pub fn with_whole_lines(self, reads_whole_lines: bool) -> TextReader {
        TextReader { reads_whole_lines, ..self }
    }

    /// Whether the file is JSON Lines. It may have to read the first line to tell.
    pub fn has_records(&mut self) -> Result<bool> {
        if self.first_line_waits.is_none() {
            self.first_line_waits = Some(self.lines.advance()?);
            self.settle_format()?;
        }
        Ok(matches!(self.format, TextFormat::JsonLines(_)))
    }

    /// The next entry, or `None` at the end.
    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        let has_records = self.has_records()?;
        let is_waiting = self.first_line_waits == Some(true);
        self.first_line_waits = Some(false);
        if !is_waiting && !self.lines.advance()? {
            return Ok(None);
        }
        if has_records || self.reads_whole_lines {
            self.lines.complete_line()?;
        }
        let piece = self.lines.piece();
        // Files that were concatenated bring their byte-order marks along.
        let trimmed = || piece.text.trim_start_matches('\u{feff}').trim_start();
        Ok(Some(match &self.format {
            TextFormat::JsonLines(_) if trimmed().is_empty() => Entry::Gap,
            TextFormat::JsonLines(field) => {
                Entry::Record(Record::parse(trimmed(), field).map_err(|problem| self.lines.error(problem))?)
            }
            TextFormat::WithIds if piece.starts_line => {
                let (id, text) = trimmed().split_once(char::is_whitespace).unwrap_or((trimmed(), ""));
                Entry::Text(Piece { text: text.trim_start(), ..piece }, Some(id))
            }
            TextFormat::Detect | TextFormat::Plain | TextFormat::WithIds => Entry::Text(piece, None),
        }))
    }

    /// Calls `visit` with the pieces of the next entry. Returns false at the end.
    pub fn next_pieces(&mut self, mut visit: impl FnMut(Piece) -> Result<()>) -> Result<bool> {
        match self.next_entry()? {
            // A line without even an id is no utterance.
            Some(Entry::Text(_, Some("")) | Entry::Gap) => {}
            Some(Entry::Text(piece, _)) => visit(piece)?,
            Some(Entry::Record(record)) => Piece::all_of(&record.text).try_for_each(visit)?,
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Refuses a text without a word or, with `to_the_end`, with any bad line. Returns how many lines it has read.
    pub fn check(mut self, to_the_end: bool) -> Result<u64> {
        let mut found_words = false;
        let mut lines = 0;
        let mut goes_on = true;
        while goes_on && (to_the_end || !found_words) {
            goes_on = self.next_pieces(|piece| {
                found_words = found_words || has_words(piece.text);
                lines += u64::from(piece.ends_line);
                Ok(())
            })?;
        }
        if found_words { Ok(lines) } else { Err(self.lines.empty_error()) }
    }

    /// Looks at the first line or, if that is blank, at what has arrived after it. It never waits for more.
    fn settle_format(&mut self) -> Result<()> {
        let first_line = self.lines.piece().text;
        let start = if has_words(first_line) { first_line.as_bytes() } else { self.lines.buffered() };
        match self.format {
            TextFormat::Detect if starts_as_json(start) => {
                self.format = TextFormat::JsonLines(TextFormat::DEFAULT_FIELD.into());
            }
            TextFormat::WithIds if starts_as_json(start) => {
                return Err(self.lines.error("starts with JSON, not with an id"));
            }
            TextFormat::Detect | TextFormat::Plain | TextFormat::WithIds | TextFormat::JsonLines(_) => {}
        }
        Ok(())
    }
}

/// An array of objects counts too, so that it is refused and not read as words.
fn starts_as_json(text: &[u8]) -> bool {
    let start: Vec<u8> = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(3).collect();
    start.starts_with(b"{\"") || start == b"[{\""
}
