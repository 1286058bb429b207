//! Corpora that are stored as token ids: the `.bin` and `.idx` of `fairseq-preprocess`, and a bare `.bin` of 16-bit
//! ids.
//!
//! Both are turned back into text as they are read. So they get lines, sizes and held-out text as any other file does,
//! and can be read with any vocabulary.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use super::source::Source;
use super::subwords::Subwords;
use super::vocabulary::Vocabulary;
use super::vocabulary::lists::dictionary_in;
use crate::atomic::folder_of;
use crate::error::{Error, Result};

/// How many ids are turned into text at once.
const IDS_AT_ONCE: usize = 1 << 14;
/// llm.c puts a header of 1,024 bytes before its ids, which starts with this number.
const LLM_C_MAGIC: [u8; 4] = 20_240_520u32.to_le_bytes();
const LLM_C_HEADER_BYTES: usize = 1024;

pub(super) fn holds_ids(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "bin")
}

/// Whether `path` is a split that `fairseq-preprocess` wrote.
pub(crate) fn is_fairseq_data(path: &Path) -> bool {
    holds_ids(path) && path.with_extension("idx").exists() && dictionary_in(folder_of(path)).is_some()
}

/// The text of `file`, which is at `path`.
pub(super) fn as_text(path: &Path, file: File, subwords: Option<&Subwords>) -> Result<Source> {
    if is_fairseq_data(path) {
        return fairseq_text(path, file, subwords);
    }
    let problem = "holds token ids, which need the tokenizer.json or SentencePiece model that made them";
    let subwords = subwords.ok_or_else(|| Error::file(path, problem))?.clone();
    let mut file = BufReader::new(file);
    let head = file.fill_buf().map_err(Error::io(path))?;
    if head.starts_with(&LLM_C_MAGIC) && head.len() >= LLM_C_HEADER_BYTES {
        file.consume(LLM_C_HEADER_BYTES);
    }
    let ids = IdReader { file, width: 2, offset: 0, bound: subwords.len(), position: 0 };
    let writer = SubwordWriter { subwords, before: None, unwritten: Vec::new(), line_is_open: false };
    Ok(Box::new(Decoded::new(ids, writer)))
}

fn fairseq_text(path: &Path, file: File, subwords: Option<&Subwords>) -> Result<Source> {
    let dictionary = Vocabulary::open(folder_of(path), None)?;
    let index = Index::read(&path.with_extension("idx"))?;
    let found = file.metadata().map_err(Error::io(path))?.len();
    let expected = index.ids.saturating_mul(index.width as u64);
    if found != expected {
        return Err(Error::file(path, format!("is damaged: it has {found} bytes, and its index lists {expected}")));
    }
    let bound = dictionary.len();
    let ids = IdReader { file: BufReader::new(file), width: index.width, offset: index.offset, bound, position: 0 };
    // Text that was cut into these subwords before fairseq saw it has to be put together again.
    let dictionary = match subwords {
        Some(subwords) if dictionary.consists_of(subwords) => dictionary.cut_by(subwords.clone(), false),
        _ => dictionary,
    };
    Ok(Box::new(Decoded::new(ids, LineWriter { dictionary, line: Vec::new() })))
}

/// What an `.idx` says of its `.bin`.
struct Index {
    /// The bytes of one id.
    width: usize,
    /// What was added to each id.
    offset: u64,
    ids: u64,
}

impl Index {
    fn read(path: &Path) -> Result<Index> {
        let mut file = BufReader::new(File::open(path).map_err(Error::io(path))?);
        match Index::parse(&mut file) {
            Ok(Some(index)) => Ok(index),
            Ok(None) => Err(Error::file(path, "is not an index of fairseq's kinds mmap, cached or lazy")),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(Error::file(path, "is cut short")),
            Err(cause) => Err(Error::io(path)(cause)),
        }
    }

    fn parse(file: &mut impl Read) -> io::Result<Option<Index>> {
        let mut number = |bytes: usize| {
            let mut value = [0; 8];
            file.read_exact(&mut value[..bytes]).map(|()| u64::from_le_bytes(value))
        };
        let type_code;
        let offset;
        let mut ids = 0u64;
        match &number(8)?.to_le_bytes() {
            b"MMIDIDX\0" if number(1)? == 0 && number(8)? == 1 => {
                type_code = number(1)?;
                offset = 0;
                for _line in 0..number(8)? {
                    ids = ids.saturating_add(number(4)?);
                }
            }
            b"TNTIDX\0\0" if number(8)? == 1 => {
                type_code = number(8)?;
                // This format comes from Lua, which counts from 1.
                offset = 1;
                let _width = number(8)?;
                let lines = number(8)?;
                let _sizes = number(8)?;
                // Two tables follow, each with an entry more than there are lines. The second ends with the total.
                for _entry in 0..lines.saturating_add(1).saturating_mul(2) {
                    ids = number(8)?;
                }
            }
            _ => return Ok(None),
        }
        // These are fairseq's codes for NumPy's integer types, signed and unsigned.
        let width = match type_code {
            1 | 2 => 1,
            3 | 8 => 2,
            4 | 9 => 4,
            5 | 10 => 8,
            _ => return Ok(None),
        };
        Ok(Some(Index { width, offset, ids }))
    }
}

/// Reads little-endian ids, and checks their range.
struct IdReader {
    file: BufReader<File>,
    width: usize,
    offset: u64,
    /// Ids are below this.
    bound: usize,
    /// How many have been read.
    position: u64,
}

impl IdReader {
    /// The next few ids, or none at the end.
    fn next_ids(&mut self) -> io::Result<Vec<u32>> {
        let mut bytes = Vec::new();
        (&mut self.file).take((IDS_AT_ONCE * self.width) as u64).read_to_end(&mut bytes)?;
        if !bytes.len().is_multiple_of(self.width) {
            return Err(io::Error::other("ends in the middle of an id"));
        }
        let mut ids = Vec::with_capacity(IDS_AT_ONCE);
        for stored in bytes.chunks(self.width) {
            self.position += 1;
            let value = stored.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
            let id = value.wrapping_sub(self.offset);
            if id >= self.bound as u64 {
                let Self { position, bound, .. } = self;
                return Err(io::Error::other(format!(
                    "token {position} has the id {id}, past a vocabulary of {bound}"
                )));
            }
            ids.push(id as u32);
        }
        // No tokenizer's text alternates with id 0, but 32-bit ids do when they are read as 16-bit ones.
        if self.width == 2 && ids.len() >= 16 && ids.iter().skip(1).step_by(2).all(|&id| id == 0) {
            return Err(io::Error::other("holds ids of 32 bits, not of 16"));
        }
        Ok(ids)
    }
}

/// Turns ids into text, a few at a time.
trait Writer: Send {
    /// Appends as much as can be written with `ids` added. No ids mean the end.
    fn write(&mut self, ids: &[u32], text: &mut String);
}

/// Writes ids in which `</s>` ends each line.
struct LineWriter {
    dictionary: Vocabulary,
    line: Vec<u32>,
}

impl Writer for LineWriter {
    fn write(&mut self, ids: &[u32], text: &mut String) {
        self.line.extend(ids);
        let finished = match ids.iter().rev().position(|&id| id == Vocabulary::EOS) {
            Some(unfinished) => self.line.len() - unfinished,
            None if ids.is_empty() => self.line.len(),
            None => return,
        };
        text.push_str(&self.dictionary.decode(&self.line[..finished]));
        self.line.drain(..finished);
    }
}

/// Writes a tokenizer's own ids. A special token, such as `<|endoftext|>`, ends the line if it has begun.
struct SubwordWriter {
    subwords: Subwords,
    /// The last id that was written, unless a special token has come since.
    before: Option<u32>,
    unwritten: Vec<u32>,
    line_is_open: bool,
}

impl SubwordWriter {
    /// Writes the first `count` of the unwritten ids.
    fn write_first(&mut self, count: usize, text: &mut String) {
        let written = self.subwords.decode_after(self.before.as_slice(), &self.unwritten[..count]);
        if !written.is_empty() {
            self.line_is_open = !written.ends_with('\n');
        }
        text.push_str(&written);
        if let Some(last) = self.unwritten.drain(..count).next_back() {
            self.before = Some(last);
        }
    }
}

impl Writer for SubwordWriter {
    fn write(&mut self, ids: &[u32], text: &mut String) {
        for &id in ids {
            if !self.subwords.is_special(id) {
                self.unwritten.push(id);
                continue;
            }
            self.write_first(self.unwritten.len(), text);
            self.before = None;
            if self.line_is_open {
                text.push('\n');
                self.line_is_open = false;
            }
        }
        if ids.is_empty() {
            return self.write_first(self.unwritten.len(), text);
        }
        // A character can span several tokens, so writing pauses only after a token that is text by itself.
        let is_whole = |&id: &u32| !self.subwords.decode(&[id]).contains(char::REPLACEMENT_CHARACTER);
        let mut newest_first = self.unwritten.iter().rev().take(ids.len());
        if let Some(kept) = newest_first.position(is_whole) {
            self.write_first(self.unwritten.len() - kept, text);
        }
    }
}

/// The text of a file of ids, as a stream of bytes.
struct Decoded<W> {
    ids: IdReader,
    writer: W,
    text: Cursor<String>,
    has_ended: bool,
}

impl<W> Decoded<W> {
    fn new(ids: IdReader, writer: W) -> Decoded<W> {
        Decoded { ids, writer, text: Cursor::default(), has_ended: false }
    }
}

impl<W: Writer> Read for Decoded<W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.text.fill_buf()?.is_empty() && !self.has_ended {
            let ids = self.ids.next_ids()?;
            self.has_ended = ids.is_empty();
            self.text = Cursor::default();
            self.writer.write(&ids, self.text.get_mut());
        }
        self.text.read(buffer)
    }
}
