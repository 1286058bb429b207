//! A shard: one split's token ids and line ends, memory-mapped. `docs/formats.md` gives the layout.
//!
//! Opening checks the header, the length and the table of checksums. A block is checked when it is first read, so
//! that opening costs next to nothing at any size.

pub(super) mod writer;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::batch::Batch;
use crate::error::{Error, Result};
use crate::stored::check_version;
use crate::text::{TextSize, Vocabulary};

const _: () = assert!(cfg!(target_endian = "little"), "shards are little-endian, and are read in place");

const MAGIC: [u8; 8] = *b"GCNNSHRD";
const VERSION: u32 = 2;
/// From version 2 on, this bit of a line's end says that the line starts a document.
const STARTS_DOCUMENT: u64 = 1 << 63;
const HEADER_BYTES: usize = size_of::<Header>();
/// What one checksum covers.
const BLOCK_BYTES: usize = 16 << 10;
/// This limit keeps all arithmetic on offsets far from overflow.
const MAX_TOKENS: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    vocabulary_size: u32,
    vocabulary_hash: u64,
    tokens: u64,
    lines: u64,
    oov: u64,
    table_checksum: u64,
    checksum: u64,
}

impl Header {
    fn expected_checksum(&self) -> u64 {
        xxh3_64(&bytes_of(self)[..std::mem::offset_of!(Header, checksum)])
    }
}

/// Where the sections lie, in bytes.
struct Layout {
    /// The ids are u32, padded with a zero id to a multiple of 8 bytes.
    ids: Range<u64>,
    /// Each line has a u64: the position after its `</s>`.
    line_ends: Range<u64>,
    checksums: Range<u64>,
}

impl Layout {
    fn new(tokens: u64, lines: u64) -> Layout {
        let after = |start: u64, bytes: u64| start..start + bytes;
        let blocks = |section: &Range<u64>| (section.end - section.start).div_ceil(BLOCK_BYTES as u64);
        let ids = after(HEADER_BYTES as u64, (4 * tokens).next_multiple_of(8));
        let line_ends = after(ids.end, 8 * lines);
        let checksums = after(line_ends.end, 8 * (blocks(&ids) + blocks(&line_ends)));
        Layout { ids, line_ends, checksums }
    }
}

/// A run of blocks in the mapped file.
#[derive(Debug)]
struct Section {
    bytes: Range<usize>,
    /// Where its first block's checksum lies.
    checksums: usize,
    /// For each block, whether it has been checked.
    verified: Vec<AtomicBool>,
}

impl Section {
    fn new(bytes: Range<u64>, checksums: usize) -> Section {
        let bytes = bytes.start as usize..bytes.end as usize;
        let verified = (0..bytes.len().div_ceil(BLOCK_BYTES)).map(|_| AtomicBool::new(false)).collect();
        Section { bytes, checksums, verified }
    }
}

/// What a split's ids do not show of the text that they were made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SourceText {
    pub size: TextSize,
    /// The natural-log probability of the spellings of all of its unknown words.
    pub spelling_logprob: f64,
    /// A hash of its first words. With their number, it recognises a text under any tokenizer. Older folders lack it.
    pub opening: Option<u64>,
}

impl SourceText {
    pub fn is_same_text(self, other: SourceText) -> bool {
        self.size.words == other.size.words && self.opening.zip(other.opening).is_none_or(|(own, other)| own == other)
    }

    /// The natural-log probability of the text, if its `tokens` have this mean `loss`.
    pub fn logprob(self, loss: f64, tokens: u64) -> f64 {
        self.spelling_logprob - loss * tokens as f64
    }

    pub fn bits_per_byte(self, loss: f64, tokens: u64) -> f64 {
        TextSize::bits_per_byte(self.size.bytes, self.logprob(loss, tokens))
    }
}

/// The training, validation or test text of a [`Dataset`](super::Dataset), as token ids.
#[derive(Debug)]
pub struct Split {
    path: PathBuf,
    file: File,
    map: Mmap,
    header: Header,
    ids: Section,
    line_ends: Section,
    /// A folder of format version 1 does not record it.
    source: Option<SourceText>,
}

impl Split {
    /// The number of tokens, with one `</s>` for each line.
    pub fn tokens(&self) -> u64 {
        self.header.tokens
    }

    /// The number of lines, blank ones included.
    pub fn lines(&self) -> u64 {
        self.header.lines
    }

    /// The number of tokens that became `<unk>` because the vocabulary lacks them.
    pub fn oov(&self) -> u64 {
        self.header.oov
    }

    /// What its text costs a model of this `perplexity` on it, with the spelling of unknown words. A split that was
    /// prepared in format version 1 does not know the size of its text.
    pub fn bits_per_byte(&self, perplexity: f64) -> Option<f64> {
        Some(self.source?.bits_per_byte(perplexity.ln(), self.tokens()))
    }

    pub(crate) fn source(&self) -> Option<SourceText> {
        self.source
    }

    pub(super) fn made_from(self, source: Option<SourceText>) -> Split {
        Split { source, ..self }
    }

    pub(super) fn open(path: &Path, vocabulary: &Vocabulary) -> Result<Split> {
        Split::map(&File::open(path).map_err(Error::io(path))?, path, vocabulary)
    }

    /// Errors call the file `path`.
    fn map(file: &File, path: &Path, vocabulary: &Vocabulary) -> Result<Split> {
        // SAFETY: gcnn never writes to a finished shard, and readers call `check_unchanged` in case anyone else has.
        let map = unsafe { Mmap::map(file) }.map_err(Error::io(path))?;
        let (header, layout) = read_header(&map, path)?;
        let ids = Section::new(layout.ids, layout.checksums.start as usize);
        let line_ends = Section::new(layout.line_ends, ids.checksums + 8 * ids.verified.len());
        let file = file.try_clone().map_err(Error::io(path))?;
        let split = Split { path: path.to_owned(), file, map, header, ids, line_ends, source: None };
        split.check_vocabulary(vocabulary)?;
        Ok(split)
    }

    /// Refuses a vocabulary other than the one that the split was prepared with.
    pub(crate) fn check_vocabulary(&self, vocabulary: &Vocabulary) -> Result<()> {
        let size = self.header.vocabulary_size as usize;
        let wanted = vocabulary.len();
        if self.header.vocabulary_hash != vocabulary.hash() || size != wanted {
            let problem = format!(
                "was prepared with another vocabulary ({size} words) than the one in use ({wanted} words); \
                 prepare the text again with the one in use"
            );
            return Err(Error::file(&self.path, problem));
        }
        Ok(())
    }

    /// Refuses a shard that was cut short or written over since it was opened. Reading the part that is gone would
    /// kill the process, so a reader asks this each time that it has been away.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let bytes = self.file.metadata().map_err(Error::io(&self.path))?.len();
        if bytes != self.map.len() as u64 || self.map[..HEADER_BYTES] != *bytes_of(&self.header) {
            return Err(Error::file(&self.path, "was cut short or written over while it was in use"));
        }
        Ok(())
    }

    /// Identifies the split's whole content and its vocabulary.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.header.checksum
    }

    /// The ids at `positions`, which lie within `0..tokens()`. Each is below the size of the vocabulary.
    pub(crate) fn ids(&self, positions: Range<u64>) -> Result<&[u32]> {
        assert!(positions.end <= self.tokens(), "position {} is past the split's end", positions.end);
        self.read(&self.ids, positions, u64::from(self.header.vocabulary_size))
    }

    /// The positions of line `index`, with its `</s>`. `index` is below `lines()`.
    pub(crate) fn line(&self, index: u64) -> Result<Range<u64>> {
        let end = |index| self.line_end(index).map(|end| end & !STARTS_DOCUMENT);
        let line = if index == 0 { 0 } else { end(index - 1)? }..end(index)?;
        if line.is_empty() || (index + 1 == self.lines() && line.end != self.tokens()) {
            return Err(damaged(&self.path, format!("the end of line {} is out of order", index + 1)));
        }
        Ok(line)
    }

    fn line_end(&self, index: u64) -> Result<u64> {
        Ok(self.read(&self.line_ends, index..index + 1, self.tokens() + 1)?[0])
    }

    /// Whether line `index` is the first of a record, and not the split's first.
    pub(crate) fn starts_document(&self, index: u64) -> Result<bool> {
        Ok(self.line_end(index)? & STARTS_DOCUMENT != 0)
    }

    /// The `positions` at which a line [starts a document](Split::starts_document).
    pub(crate) fn document_starts(&self, positions: Range<u64>) -> Result<Vec<u64>> {
        let mut starts = Vec::new();
        let mut lines = 0..if self.header.version == 1 { 0 } else { self.lines() };
        let end = lines.end;
        while !lines.is_empty() {
            let middle = lines.start.midpoint(lines.end);
            lines =
                if self.line(middle)?.start < positions.start { middle + 1..lines.end } else { lines.start..middle };
        }
        for index in lines.start..end {
            let start = self.line(index)?.start;
            if start >= positions.end {
                break;
            }
            starts.extend(self.starts_document(index)?.then_some(start));
        }
        Ok(starts)
    }

    /// Adds to `batch` a segment that predicts the tokens at `targets`, after `context` rows that are only read.
    pub(crate) fn push_segment(&self, targets: Range<u64>, context: u64, batch: &mut Batch) -> Result<()> {
        let first = targets.start - context;
        let scored = self.ids(targets.clone())?;
        // A row's input is the token before its target, so at the start of a line it is the previous line's `</s>`.
        if first > 0 {
            let inputs = self.ids(first - 1..targets.end - 1)?;
            batch.push_at(first, inputs, scored);
        } else {
            let inputs = [&[Vocabulary::EOS], self.ids(0..targets.end - 1)?].concat();
            batch.push_at(first, &inputs, scored);
        }
        Ok(())
    }

    /// Checks every block now, instead of when it is first read.
    pub(crate) fn verify(&self) -> Result<()> {
        self.ids(0..self.tokens())?;
        for index in 0..self.lines() {
            self.line(index)?;
        }
        Ok(())
    }

    /// Some of a section's values, from blocks that match their checksums and hold only values below `bound`.
    fn read<T: Pod + Into<u64>>(&self, section: &Section, range: Range<u64>, bound: u64) -> Result<&[T]> {
        let values: &[T] = cast_slice(&self.map[section.bytes.clone()]);
        let range = range.start as usize..range.end as usize;
        let per_block = BLOCK_BYTES / size_of::<T>();
        for index in range.start / per_block..range.end.div_ceil(per_block) {
            if section.verified[index].load(Relaxed) {
                continue;
            }
            let block = &values[index * per_block..values.len().min((index + 1) * per_block)];
            let at = section.bytes.start + index * BLOCK_BYTES;
            let checksum_at = section.checksums + 8 * index;
            let stored = &self.map[checksum_at..checksum_at + 8];
            if xxh3_64(cast_slice(block)).to_le_bytes() != *stored {
                return Err(damaged(&self.path, format!("the block at byte {at} does not match its checksum")));
            }
            if block.iter().fold(false, |any, &value| any | (value.into() & !STARTS_DOCUMENT >= bound)) {
                return Err(damaged(&self.path, format!("the block at byte {at} holds a value out of range")));
            }
            section.verified[index].store(true, Relaxed);
        }
        Ok(&values[range])
    }
}

/// Checks everything in `file` but the blocks.
fn read_header(file: &[u8], path: &Path) -> Result<(Header, Layout)> {
    if !file.starts_with(&MAGIC[..file.len().min(MAGIC.len())]) {
        return Err(Error::file(path, "is not a gcnn shard"));
    }
    let Some(header) = file.get(..HEADER_BYTES).map(bytemuck::pod_read_unaligned::<Header>) else {
        return Err(Error::file(path, format!("is truncated: it has {} bytes", file.len())));
    };
    check_version(path, header.version, VERSION)?;
    if header.checksum != header.expected_checksum() {
        return Err(damaged(path, "its header does not match its checksum"));
    }
    if header.tokens > MAX_TOKENS || !(1..=header.tokens).contains(&header.lines) || header.oov > header.tokens {
        return Err(damaged(path, "the counts in its header are impossible"));
    }
    let layout = Layout::new(header.tokens, header.lines);
    let found = file.len() as u64;
    let expected = layout.checksums.end;
    if found != expected {
        let fault = if found < expected { "truncated" } else { "damaged" };
        return Err(Error::file(path, format!("is {fault}: it has {found} bytes, and should have {expected}")));
    }
    if xxh3_64(&file[layout.checksums.start as usize..]) != header.table_checksum {
        return Err(damaged(path, "its table of checksums was altered"));
    }
    Ok((header, layout))
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::file(path, format!("is damaged: {problem}"))
}

#[cfg(test)]
mod tests;
