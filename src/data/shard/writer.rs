//! Writes a shard in bounded memory.
//!
//! A word's final id is known only once all text has been counted, and stdin cannot be read twice. So ids are appended
//! as they come, and a second pass over the file renumbers them in place and derives the other sections.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use xxhash_rust::xxh3::xxh3_64;

use super::{BLOCK_BYTES, HEADER_BYTES, Header, Layout, MAGIC, STARTS_DOCUMENT, SourceText, Split, VERSION};
use crate::error::{Error, Result};
use crate::text::Vocabulary;

const IDS_PER_BLOCK: usize = BLOCK_BYTES / size_of::<u32>();
const ENDS_PER_BLOCK: usize = BLOCK_BYTES / size_of::<u64>();
/// How many ids the second pass holds at once.
const IDS_PER_ROUND: usize = 16 * IDS_PER_BLOCK;
/// Until the second pass, this bit marks the first id of a document.
const MARK: u32 = 1 << 31;

pub(in crate::data) struct ShardWriter {
    file: File,
    path: PathBuf,
    tokens: u64,
    lines: u64,
    has_documents: bool,
}

impl ShardWriter {
    /// `file` is empty and open for reading and writing. Errors call it `path`.
    pub fn new(file: File, path: &Path) -> ShardWriter {
        ShardWriter { file, path: path.to_owned(), tokens: 0, lines: 0, has_documents: false }
    }

    /// Appends `ids`, of which these lines start documents. The last id of a shard must be `</s>`.
    pub fn append(&mut self, ids: &mut [u32], document_lines: &[usize]) -> Result<()> {
        self.lines += ids.iter().map(|&id| u32::from(id == Vocabulary::EOS)).sum::<u32>() as u64;
        let mut start = 0;
        let mut line = 0;
        for &wanted in document_lines {
            while line < wanted && start < ids.len() {
                start = ids.len().min(next_line(ids, start));
                line += 1;
            }
            // Nothing lies before the shard's first id, to be kept apart from it.
            if let Some(first) = ids.get_mut(start).filter(|_| self.tokens + start as u64 > 0) {
                *first |= MARK;
                self.has_documents = true;
            }
        }
        self.write_at(HEADER_BYTES as u64 + 4 * self.tokens, cast_slice(ids)).map_err(Error::io(&self.path))?;
        self.tokens += ids.len() as u64;
        Ok(())
    }

    /// Completes the file and opens it. With `new_ids`, each id appended becomes `new_ids[id]`; `</s>` must stay.
    pub fn finish(
        self,
        vocabulary: &Vocabulary,
        new_ids: Option<&[u32]>,
        oov: u64,
        source: SourceText,
    ) -> Result<Split> {
        let layout = Layout::new(self.tokens, self.lines);
        let failed = Error::io(&self.path);
        let checksums = self.complete_sections(&layout, new_ids).map_err(&failed)?;
        let mut header = Header {
            magic: MAGIC,
            // A shard that needs nothing of version 2 keeps the checksum by which runs know it.
            version: if self.has_documents { VERSION } else { 1 },
            vocabulary_size: vocabulary.len() as u32,
            vocabulary_hash: vocabulary.hash(),
            tokens: self.tokens,
            lines: self.lines,
            oov,
            table_checksum: xxh3_64(cast_slice(&checksums)),
            checksum: 0,
        };
        header.checksum = header.expected_checksum();
        self.write_at(layout.checksums.start, cast_slice(&checksums)).map_err(&failed)?;
        self.write_at(0, bytes_of(&header)).map_err(&failed)?;
        Ok(Split::map(&self.file, &self.path, vocabulary)?.made_from(Some(source)))
    }

    /// Renumbers the ids and writes the line ends. Returns the checksums of both.
    fn complete_sections(&self, layout: &Layout, new_ids: Option<&[u32]>) -> io::Result<Vec<u64>> {
        let checksum_of_ids = |block: &[u32]| xxh3_64(cast_slice(block));
        let mut id_checksums = Vec::new();
        let mut end_checksums = Vec::new();
        let mut ids = Vec::new();
        let mut ends = Vec::new();
        let mut flag = 0;
        let mut ends_at = layout.line_ends.start;
        for first in (0..self.tokens).step_by(IDS_PER_ROUND) {
            let ids_at = layout.ids.start + 4 * first;
            ids.resize((self.tokens - first).min(IDS_PER_ROUND as u64) as usize, 0);
            let is_last = first + ids.len() as u64 == self.tokens;
            self.at(ids_at)?.read_exact(cast_slice_mut(&mut ids))?;
            let mut start = 0;
            while start < ids.len() {
                flag |= if ids[start] & MARK != 0 { STARTS_DOCUMENT } else { 0 };
                start = next_line(&ids, start);
                if start <= ids.len() {
                    ends.push(std::mem::take(&mut flag) | (first + start as u64));
                }
            }
            match new_ids {
                Some(new_ids) => ids.iter_mut().for_each(|id| *id = new_ids[(*id & !MARK) as usize]),
                None => ids.iter_mut().for_each(|id| *id &= !MARK),
            }
            ids.resize(ids.len().next_multiple_of(2), 0);
            self.write_at(ids_at, cast_slice(&ids))?;
            id_checksums.extend(ids.chunks(IDS_PER_BLOCK).map(checksum_of_ids));

            // A checksum covers a whole block, so the ends after the last whole one wait for the next round.
            let ready = if is_last { ends.len() } else { ends.len() - ends.len() % ENDS_PER_BLOCK };
            let bytes: &[u8] = cast_slice(&ends[..ready]);
            self.write_at(ends_at, bytes)?;
            end_checksums.extend(bytes.chunks(BLOCK_BYTES).map(xxh3_64));
            ends_at += bytes.len() as u64;
            ends.drain(..ready);
        }
        Ok([id_checksums, end_checksums].concat())
    }

    fn at(&self, offset: u64) -> io::Result<&File> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(offset))?;
        Ok(file)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.at(offset)?.write_all(bytes)
    }
}

/// Where the line after the one at `start` begins. If `ids` end before that line does, it is past their end.
fn next_line(ids: &[u32], start: usize) -> usize {
    const CHUNK: usize = 16;
    let is_end = |&id: &u32| id & !MARK == Vocabulary::EOS;
    // A whole chunk is compared without a branch.
    let without_end = ids[start..]
        .as_chunks::<CHUNK>()
        .0
        .iter()
        .take_while(|chunk| !chunk.iter().fold(false, |any, id| any | is_end(id)));
    let start = start + CHUNK * without_end.count();
    ids[start..].iter().position(is_end).map_or(ids.len(), |end| start + end) + 1
}
