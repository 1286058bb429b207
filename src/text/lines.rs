//! Reads the lines of a file or of stdin, in bounded memory, and refuses bytes that are not text.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::mem;
use std::path::{Path, PathBuf};

use super::piece::{PIECE_BYTES, Piece, last_cut};
use super::source::{self, Source};
use crate::error::{Error, Result};

/// The longest stretch without a space, which cannot go in pieces. All limits are in bytes of UTF-8.
const MAX_WORD_BYTES: usize = 16 << 20;
/// The longest line that is held in memory at once, as a JSON record is.
pub(super) const MAX_WHOLE_LINE_BYTES: usize = 64 << 20;
/// The longest line. It ends a stream that never sends a line break.
const MAX_LINE_BYTES: usize = 1 << 30;

/// The path that stands for stdin.
pub(crate) const STDIN: &str = "-";

/// Reads UTF-8 lines, and hands each over as soon as it has arrived.
pub(crate) struct LineReader {
    name: PathBuf,
    text: BufReader<Source>,
    /// For a regular file, a second handle that shares the position of the one being read.
    file: Option<File>,
    /// Whether the text is spelled by token ids, so that a NUL or a CR in it says nothing of how a file was saved.
    is_from_ids: bool,
    /// The text of the piece last read.
    piece: String,
    starts_line: bool,
    ends_line: bool,
    /// Why the line is not text, in the words that follow "line N". The piece then has U+FFFD for any bad bytes.
    pub(super) fault: Option<String>,
    /// What has been read of the line beyond that piece.
    ahead: Vec<u8>,
    /// The bytes of the line up to the end of that piece.
    line_bytes: usize,
    line_number: u64,
    text_bytes: u64,
}

impl LineReader {
    /// Opens a file, or stdin for `-`. A pipe is waited on for its first line.
    pub fn open(path: &Path) -> Result<LineReader> {
        if path == Path::new(STDIN) {
            return LineReader::new(Path::new("stdin"), io::stdin());
        }
        let failed = Error::io(path);
        let source = File::open(path).map_err(&failed)?;
        let is_regular = source.metadata().map_err(&failed)?.is_file();
        let file = is_regular.then(|| source.try_clone()).transpose().map_err(&failed)?;
        Ok(LineReader::of_utf8(path, source::decode(Box::new(source)).map_err(&failed)?, file))
    }

    /// Reads the `text` that the token ids at `path` spell.
    pub(super) fn of_ids(path: &Path, text: Source) -> LineReader {
        LineReader { is_from_ids: true, ..LineReader::of_utf8(path, text, None) }
    }

    /// Reads from `source`, which errors call `name`.
    pub fn new(name: &Path, source: impl Read + Send + 'static) -> Result<LineReader> {
        let text = source::decode(Box::new(source)).map_err(Error::io(name))?;
        Ok(LineReader::of_utf8(name, text, None))
    }

    fn of_utf8(name: &Path, text: Source, file: Option<File>) -> LineReader {
        LineReader {
            name: name.to_owned(),
            text: BufReader::with_capacity(1 << 18, text),
            file,
            is_from_ids: false,
            piece: String::new(),
            starts_line: true,
            ends_line: true,
            fault: None,
            ahead: Vec::new(),
            line_bytes: 0,
            line_number: 0,
            text_bytes: 0,
        }
    }

    /// The next whole line without its LF or CRLF, or `None` at the end.
    pub fn next_line(&mut self) -> Result<Option<&str>> {
        if !self.advance()? {
            return Ok(None);
        }
        self.complete_line()?;
        self.check_is_text()?;
        Ok(Some(&self.piece))
    }

    pub(super) fn check_is_text(&self) -> Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    /// Reads the next [`LineReader::piece`]. Returns false at the end.
    pub(super) fn advance(&mut self) -> Result<bool> {
        // The last piece's memory is used again.
        let mut bytes = mem::take(&mut self.piece).into_bytes();
        bytes.clear();
        bytes.append(&mut self.ahead);
        self.starts_line = self.ends_line;
        if self.starts_line {
            self.line_number += 1;
            self.line_bytes = 0;
            self.fault = None;
        }
        self.ends_line = self.read_piece(&mut bytes)?;
        if bytes.is_empty() {
            return Ok(false);
        }
        while self.ends_line && matches!(bytes.last(), Some(b'\n' | b'\r')) {
            bytes.pop();
        }
        if !self.is_from_ids {
            self.check_controls(&bytes)?;
        }
        self.check_length(&bytes)?;
        self.piece = String::from_utf8(bytes).unwrap_or_else(|cause| {
            let at = self.line_bytes + cause.utf8_error().valid_up_to() + 1;
            self.fault.get_or_insert(format!("is not UTF-8 (at byte {at})"));
            String::from_utf8_lossy(cause.as_bytes()).into_owned()
        });
        self.line_bytes += self.piece.len();
        Ok(true)
    }

    /// Extends `bytes` to the end of the line or to a place to cut it. Returns whether the line has ended.
    fn read_piece(&mut self, bytes: &mut Vec<u8>) -> Result<bool> {
        loop {
            let start = bytes.len();
            let read = (&mut self.text).take(PIECE_BYTES as u64).read_until(b'\n', bytes);
            let read = read.map_err(|cause| self.read_error(cause))?;
            self.text_bytes += read as u64;
            if read < PIECE_BYTES || bytes.ends_with(b"\n") {
                return Ok(true);
            }
            if let Some(cut) = last_cut(&bytes[start..]) {
                self.ahead = bytes.split_off(start + cut);
                return Ok(false);
            }
            if bytes.len() > MAX_WORD_BYTES + "\r".len() {
                return Ok(false);
            }
        }
    }

    fn check_controls(&mut self, piece: &[u8]) -> Result<()> {
        if memchr::memchr(0, piece).is_some() {
            self.fault = Some("holds a NUL: the file is not text, or is UTF-16 without a byte-order mark".into());
            // One damaged record can be passed over, but a file that starts so is of another kind.
            return if self.line_number == 1 { self.check_is_text() } else { Ok(()) };
        }
        // A stray CR is whitespace, as web text needs. But a text whose lines end with CR would be misread as one line.
        let is_first = self.line_number == 1 && self.starts_line;
        if is_first && piece.trim_ascii().contains(&b'\r') && (!self.ends_line || self.nothing_follows()?) {
            return Err(Error::file(&self.name, "has lines that end with CR alone; save it with LF or CRLF"));
        }
        Ok(())
    }

    fn check_length(&self, piece: &[u8]) -> Result<()> {
        if piece.len() > MAX_WORD_BYTES {
            self.check_is_text()?;
            let limit = MAX_WORD_BYTES >> 20;
            return Err(self.error(format!("is longer than the limit of {limit} MiB for text without a space")));
        }
        if self.line_bytes + piece.len() > MAX_LINE_BYTES {
            return Err(self.error(format!("is longer than the limit of {} GiB", MAX_LINE_BYTES >> 30)));
        }
        Ok(())
    }

    /// A pipe is judged by what has arrived, since its writer may be waiting for an answer.
    fn nothing_follows(&mut self) -> Result<bool> {
        if self.file.is_some() {
            self.text.fill_buf().map_err(Error::io(&self.name))?;
        }
        Ok(self.buffered().trim_ascii().is_empty())
    }

    /// Extends the piece, which starts a line, to all of that line.
    pub(super) fn complete_line(&mut self) -> Result<()> {
        let mut line = mem::take(&mut self.piece);
        while !self.ends_line {
            self.advance()?;
            line.push_str(&self.piece);
            if line.len() > MAX_WHOLE_LINE_BYTES {
                let limit = MAX_WHOLE_LINE_BYTES >> 20;
                return Err(self.error(format!("is longer than the limit of {limit} MiB for a record")));
            }
        }
        self.piece = line;
        self.starts_line = true;
        Ok(())
    }

    /// The piece last read.
    pub(super) fn piece(&self) -> Piece<'_> {
        Piece { text: &self.piece, starts_line: self.starts_line, ends_line: self.ends_line, starts_document: false }
    }

    /// The text of a file that no line has been read of.
    pub(super) fn into_text(self) -> (BufReader<Source>, Option<File>) {
        (self.text, self.file)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    /// What has arrived and is not yet read.
    pub(super) fn buffered(&self) -> &[u8] {
        self.text.buffer()
    }

    /// Whether the next line is sure to come without waiting for a writer. For a regular file it always is.
    pub fn line_is_ready(&self) -> bool {
        self.file.is_some() || self.is_from_ids || self.buffered().contains(&b'\n')
    }

    /// An error that reads "FILE: line N `problem`", about the line last read.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.name, format!("line {} {problem}", self.line_number))
    }

    fn read_error(&self, cause: io::Error) -> Error {
        let cause = match cause.downcast::<Error>() {
            Ok(of_ids) => return of_ids,
            Err(cause) => cause,
        };
        let cause = io::Error::new(cause.kind(), format!("{cause}, at line {}", self.line_number));
        Error::io(&self.name)(cause)
    }

    /// How far reading has come: in a regular file's own bytes, and otherwise in bytes of text.
    pub fn bytes_read(&self) -> u64 {
        self.file.as_ref().and_then(|mut file| file.stream_position().ok()).unwrap_or(self.text_bytes)
    }
}

/// The error for a file in which no word was found.
pub(crate) fn empty_error(path: &Path) -> Error {
    Error::file(path, "is empty: it holds no words")
}

#[cfg(test)]
mod tests;
