//! Finds the text in a file: plain lines, lines after an id, or a field of JSON Lines or of a table.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::ids;
use super::lines::{LineReader, STDIN, empty_error};
use super::piece::{Piece, has_words};
use super::record::{BadRecord, Record};
use super::source::without_compression_suffix;
use super::tables::Table;
use crate::error::{Error, Result};

/// A file whose first records are all bad, up to this many, is not what it was taken for.
const MOST_BAD_AT_THE_START: u64 = 100;

/// What each line of a file holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TextFormat {
    /// Records with the field `text` if the file is Parquet, starts with a JSON object, or is named as JSON, CSV or TSV.
    /// Otherwise plain text.
    #[default]
    Detect,
    /// The text itself.
    Plain,
    /// An id, whitespace, and then the text, as Kaldi writes it.
    WithIds,
    /// A record, whose field of this name holds the text: a JSON object, unless the file is a table.
    JsonLines(String),
    /// A row of CSV or TSV, whatever the file is named, whose column of this name holds the text.
    Table(String),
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
    Bad(BadRecord),
    /// A blank line between records.
    Gap,
}

/// The records that have been passed over.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Skipped {
    pub count: u64,
    /// The file, the place and the problem of the first.
    first: String,
}

impl Skipped {
    pub fn add(&mut self, other: Skipped) {
        if self.count == 0 {
            self.first = other.first;
        }
        self.count += other.count;
    }

    pub fn warning(&self) -> Option<String> {
        let Skipped { count, first } = self;
        (*count > 0).then(|| format!("{count} of the records had no text and are left out. The first is in {first}"))
    }
}

pub(crate) struct TextReader {
    input: Input,
    good_records: u64,
    pub skipped: Skipped,
}

enum Input {
    Lines(Box<Lines>),
    Table(Table),
}

struct Lines {
    lines: LineReader,
    format: TextFormat,
    /// Whether the first line has been read and not yet handed over. It is `None` until reading starts.
    first_line_waits: Option<bool>,
    /// Whether even a long line comes as one piece.
    are_whole: bool,
}

impl TextReader {
    /// Opens a file, or stdin for `-`, for its text alone.
    pub fn open(path: &Path, format: &TextFormat) -> Result<TextReader> {
        TextReader::open_with(path, format, false)
    }

    /// The same for a caller that wants all fields of a table's records.
    pub fn open_with_fields(path: &Path, format: &TextFormat) -> Result<TextReader> {
        TextReader::open_with(path, format, true)
    }

    fn open_with(path: &Path, format: &TextFormat, keeps_fields: bool) -> Result<TextReader> {
        if ids::holds_ids(path) {
            return Ok(TextReader::new(ids::as_text(path)?, TextFormat::Plain));
        }
        let field = match format {
            TextFormat::Detect => TextFormat::DEFAULT_FIELD,
            TextFormat::JsonLines(field) | TextFormat::Table(field) => field,
            TextFormat::Plain | TextFormat::WithIds => {
                return Ok(TextReader::new(LineReader::open(path)?, format.clone()));
            }
        };
        if path != Path::new(STDIN)
            && path.is_file()
            && let Some(table) = Table::of_parquet(path, field, keeps_fields)?
        {
            return Ok(TextReader::of(Input::Table(table)));
        }
        let lines = LineReader::open(path)?;
        let name = path.to_string_lossy().to_ascii_lowercase();
        Ok(match (format, without_compression_suffix(&name).rsplit('.').next()) {
            (TextFormat::Table(_), _) | (_, Some("csv" | "tsv")) => {
                TextReader::of(Input::Table(Table::of_separated(lines, field, keeps_fields)?))
            }
            (_, Some("json" | "jsonl" | "ndjson")) => TextReader::new(lines, TextFormat::JsonLines(field.into())),
            _ => TextReader::new(lines, format.clone()),
        })
    }

    pub fn new(lines: LineReader, format: TextFormat) -> TextReader {
        TextReader::of(Input::Lines(Box::new(Lines { lines, format, first_line_waits: None, are_whole: false })))
    }

    fn of(input: Input) -> TextReader {
        TextReader { input, good_records: 0, skipped: Skipped::default() }
    }

    /// Makes even a long line come as one piece.
    pub fn with_whole_lines(mut self) -> TextReader {
        if let Input::Lines(lines) = &mut self.input {
            lines.are_whole = true;
        }
        self
    }

    pub fn is_table(&self) -> bool {
        matches!(self.input, Input::Table(_))
    }

    /// Whether the file is JSON Lines or a table. It may have to read the first line to tell.
    pub fn has_records(&mut self) -> Result<bool> {
        match &mut self.input {
            Input::Lines(lines) => lines.are_records(),
            Input::Table(_) => Ok(true),
        }
    }

    /// The next entry, or `None` at the end.
    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        if self.good_records == 0 && self.skipped.count == MOST_BAD_AT_THE_START {
            return Err(self.first_bad_record());
        }
        if self.has_records()? {
            return self.next_record();
        }
        let Input::Lines(lines) = &mut self.input else { unreachable!("a table has records") };
        lines.next_text()
    }

    fn next_record(&mut self) -> Result<Option<Entry<'static>>> {
        let record = match &mut self.input {
            Input::Lines(lines) => match lines.next_record()? {
                Some(None) => return Ok(Some(Entry::Gap)),
                found => found.flatten(),
            },
            Input::Table(table) => table.next_record()?,
        };
        Ok(record.map(|record| match record {
            Ok(record) => {
                self.good_records += 1;
                Entry::Record(record)
            }
            Err(bad) => {
                self.skipped.add(Skipped { count: 1, first: self.error(&bad.problem).to_string() });
                Entry::Bad(bad)
            }
        }))
    }

    /// Calls `visit` with the pieces of the next entry. Returns false at the end. Bad records are passed over, unless
    /// they are most of the file.
    pub fn next_pieces(&mut self, mut visit: impl FnMut(Piece) -> Result<()>) -> Result<bool> {
        match self.next_entry()? {
            // A line without even an id is no utterance.
            Some(Entry::Text(_, Some("")) | Entry::Gap | Entry::Bad(_)) => {}
            Some(Entry::Text(piece, _)) => visit(piece)?,
            Some(Entry::Record(record)) => {
                for (index, piece) in Piece::all_of(&record.text).enumerate() {
                    visit(Piece { starts_document: index == 0, ..piece })?;
                }
            }
            None => {
                return if self.skipped.count > self.good_records { Err(self.first_bad_record()) } else { Ok(false) };
            }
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
        if found_words { Ok(lines) } else { Err(self.empty_error()) }
    }

    /// Whether the next entry is sure to come without waiting for a writer.
    pub fn entry_is_ready(&self) -> bool {
        match &self.input {
            Input::Lines(input) => input.lines.line_is_ready(),
            Input::Table(table) => table.row_is_ready(),
        }
    }

    /// How far reading has come: in a regular file's own bytes, and otherwise in bytes of text.
    pub fn bytes_read(&self) -> u64 {
        match &self.input {
            Input::Lines(input) => input.lines.bytes_read(),
            Input::Table(table) => table.bytes_read(),
        }
    }

    /// An error that reads "FILE: line N `problem`", about the entry last read.
    pub fn error(&self, problem: impl Display) -> Error {
        match &self.input {
            Input::Lines(input) => input.lines.error(problem),
            Input::Table(table) => Error::file(&table.name, format!("{} {problem}", table.place())),
        }
    }

    /// The error for a file in which no word was found.
    pub fn empty_error(&self) -> Error {
        empty_error(self.name())
    }

    fn first_bad_record(&self) -> Error {
        let prefix = format!("{}: ", self.name().display());
        Error::file(self.name(), self.skipped.first.trim_start_matches(&prefix))
    }

    fn name(&self) -> &Path {
        match &self.input {
            Input::Lines(input) => input.lines.name(),
            Input::Table(table) => &table.name,
        }
    }
}

/// Returns each line of a file, or the text of each of its records.
pub fn read_texts(path: impl AsRef<Path>, format: &TextFormat) -> Result<Vec<String>> {
    let mut reader = TextReader::open(path.as_ref(), format)?.with_whole_lines();
    let mut texts = Vec::new();
    while let Some(entry) = reader.next_entry()? {
        match entry {
            Entry::Text(piece, _) => texts.push(piece.text.to_owned()),
            Entry::Record(record) => texts.push(record.text),
            Entry::Bad(bad) => return Err(reader.error(bad.problem)),
            Entry::Gap => {}
        }
    }
    if texts.is_empty() { Err(reader.empty_error()) } else { Ok(texts) }
}

impl Lines {
    fn are_records(&mut self) -> Result<bool> {
        if self.first_line_waits.is_none() {
            self.first_line_waits = Some(self.lines.advance()?);
            self.settle_format()?;
        }
        Ok(matches!(self.format, TextFormat::JsonLines(_)))
    }

    fn advance(&mut self, whole: bool) -> Result<bool> {
        let found = self.first_line_waits.replace(false) == Some(true) || self.lines.advance()?;
        if found && whole {
            self.lines.complete_line()?;
        }
        Ok(found)
    }

    /// The piece last read, from its first word on. Files that were concatenated bring their byte-order marks along.
    fn trimmed(&self) -> &str {
        self.lines.piece().text.trim_start_matches('\u{feff}').trim_start()
    }

    fn next_text(&mut self) -> Result<Option<Entry<'_>>> {
        if !self.advance(self.are_whole)? {
            return Ok(None);
        }
        self.lines.check_is_text()?;
        let piece = self.lines.piece();
        if self.format != TextFormat::WithIds || !piece.starts_line {
            return Ok(Some(Entry::Text(piece, None)));
        }
        let (id, text) = self.trimmed().split_once(char::is_whitespace).unwrap_or((self.trimmed(), ""));
        Ok(Some(Entry::Text(Piece { text: text.trim_start(), ..piece }, Some(id))))
    }

    /// A blank line gives `Some(None)`.
    fn next_record(&mut self) -> Result<Option<Option<Result<Record, BadRecord>>>> {
        if !self.advance(true)? {
            return Ok(None);
        }
        let TextFormat::JsonLines(field) = &self.format else { unreachable!("the lines are records") };
        Ok(Some(match &self.lines.fault {
            Some(fault) => Some(Err(fault.clone().into())),
            None => has_words(self.trimmed()).then(|| Record::parse(self.trimmed(), field)),
        }))
    }

    /// Looks at the first line or, if that is blank, at what has arrived after it. It never waits for more.
    fn settle_format(&mut self) -> Result<()> {
        let first_line = self.lines.piece().text;
        let arrived = first_line.bytes().chain(self.lines.buffered().iter().copied());
        let start: Vec<u8> = arrived.filter(|byte| !byte.is_ascii_whitespace()).take(3).collect();
        let is_array = start == b"[{\"" || (start.starts_with(b"[\"") && is_list_of_strings(first_line));
        let is_json = is_array || start.starts_with(b"{\"");
        match self.format {
            TextFormat::Detect if is_json => self.format = TextFormat::JsonLines(TextFormat::DEFAULT_FIELD.into()),
            TextFormat::WithIds if is_json => return Err(self.lines.error("starts with JSON, not with an id")),
            _ => {}
        }
        let is_one_value = start.starts_with(b"[") || first_line.trim() == "{";
        if matches!(self.format, TextFormat::JsonLines(_)) && is_one_value {
            let (kind, filter) = if start.starts_with(b"[") { ("an array", ".[]") } else { ("a part of one", ".") };
            let problem = format!("is not a JSON object but {kind}; write one object a line, as jq -c '{filter}' does");
            return Err(self.lines.error(problem));
        }
        Ok(())
    }
}

/// Whether `line` is an array of strings, or the start of one. Prose may start with `["` too.
fn is_list_of_strings(line: &str) -> bool {
    serde_json::from_str::<Vec<String>>(line).map_or_else(|cause| cause.is_eof(), |_| true)
}
