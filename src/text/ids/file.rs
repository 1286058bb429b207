//! The layouts in which programs store ids: bare, after llm.c's or NumPy's header, or beside an index.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// How many ids are read at once.
const IDS_AT_ONCE: u64 = 1 << 14;
const LLM_C_HEADER_BYTES: u64 = 1024;
/// The numbers that llm.c's header starts with, for ids of two and of four bytes.
const LLM_C_MAGICS: [(u64, u64); 2] = [(20_240_520, 2), (20_240_801, 4)];
/// Where the sizes of the sequences start in fairseq's index. Megatron's has one more number before them.
const SIZES_AT: u64 = 26;

pub(super) struct IdFile {
    pub path: PathBuf,
    file: File,
    pub bytes: u64,
    /// The bytes of one id.
    pub width: u64,
    /// What was added to each id.
    offset: u32,
    pub ids: u64,
    pub unread: u64,
    sequences: Option<Sequences>,
    raw: Vec<u8>,
}

/// What an index says follows some ids.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Break {
    None,
    Line,
    Document,
}

impl IdFile {
    /// The ids are below `bound`, which tells their width if nothing else does.
    pub fn open(path: &Path, bound: usize) -> Result<IdFile> {
        let failed = Error::io(path);
        let mut file = File::open(path).map_err(&failed)?;
        let bytes = file.metadata().map_err(&failed)?.len();
        let mut head = Vec::new();
        file.by_ref().take(1 << 16).read_to_end(&mut head).map_err(&failed)?;
        let number = |index: usize| head.get(4 * index..4 * index + 4).map_or(0, little_endian);
        let index = Index::beside(path)?;
        let (start, width, listed) = if let Some(index) = &index {
            (0, index.width, Some(index.ids))
        } else if let Some((_, width)) = LLM_C_MAGICS.into_iter().find(|&(magic, _)| magic == number(0)) {
            (LLM_C_HEADER_BYTES, width, Some(number(2)))
        } else if head.starts_with(b"\x93NUMPY") {
            numpy_layout(&head)
                .ok_or_else(|| Error::file(path, "is a NumPy array, but not of little-endian integers in C's order"))?
        } else {
            (0, bare_width(&head, bound as u64), None)
        };
        let ids = bytes.saturating_sub(start) / width;
        if let Some(listed) = listed.filter(|&listed| listed != ids) {
            let fault = if ids < listed { "cut short" } else { "damaged" };
            let lister = if index.is_some() { "index" } else { "header" };
            return Err(Error::file(path, format!("is {fault}: it has {ids} tokens, and its {lister} lists {listed}")));
        }
        if start + ids * width != bytes {
            return Err(Error::file(path, "is cut short: it ends in the middle of an id"));
        }
        file.seek(SeekFrom::Start(start)).map_err(&failed)?;
        let offset = index.as_ref().map_or(0, |index| index.offset);
        let sequences = index.and_then(|index| index.sequences);
        Ok(IdFile { path: path.to_owned(), file, bytes, width, offset, ids, unread: ids, sequences, raw: Vec::new() })
    }

    /// Replaces `ids` with the next few. One that is negative or too large for 32 bits becomes `u32::MAX`.
    pub fn read(&mut self, ids: &mut Vec<u32>) -> io::Result<Break> {
        let wanted = self.unread.min(IDS_AT_ONCE);
        let (count, after) = self.sequences.as_mut().map_or(Ok((wanted, Break::None)), |index| index.take(wanted))?;
        self.raw.resize((count * self.width) as usize, 0);
        self.file.read_exact(&mut self.raw)?;
        self.unread -= count;
        ids.clear();
        match self.width {
            1 => ids.extend(self.raw.iter().map(|&id| u32::from(id))),
            2 => ids.extend(self.raw.as_chunks().0.iter().map(|&id| u32::from(u16::from_le_bytes(id)))),
            4 => ids.extend(self.raw.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id))),
            _ => ids.extend(self.raw.chunks(8).map(|id| u32::try_from(little_endian(id)).unwrap_or(u32::MAX))),
        }
        ids.iter_mut().for_each(|id| *id = id.wrapping_sub(self.offset));
        Ok(if self.unread == 0 { Break::Document } else { after })
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Narrow ids that are read as wider ones lie far past any vocabulary, so the widest reading that fits is the true one.
fn bare_width(head: &[u8], bound: u64) -> u64 {
    let fits =
        |&width: &usize| head.len().is_multiple_of(width) && head.chunks(width).all(|id| little_endian(id) < bound);
    [8, 4].into_iter().find(fits).unwrap_or(if bound > 1 << 16 { 4 } else { 2 }) as u64
}

/// Where the ids start, their width and their number. The header is a Python dict with `descr` and `shape`.
fn numpy_layout(head: &[u8]) -> Option<(u64, u64, Option<u64>)> {
    let header_at = if *head.get(6)? == 1 { 10 } else { 12 };
    let end = header_at + little_endian(head.get(8..header_at)?) as usize;
    let header = str::from_utf8(head.get(header_at..end)?).ok().filter(|header| !header.contains("True"))?;
    let between = |before: &str, after: char| header.split_once(before)?.1.split(after).next();
    let kind = between("'descr': '", '\'')?.strip_prefix(['<', '|'])?;
    let width = kind.strip_prefix(['u', 'i'])?.parse().ok().filter(|width| [1, 2, 4, 8].contains(width))?;
    let mut sizes = between("'shape': (", ')')?.split(',').map(str::trim).filter(|size| !size.is_empty());
    Some((end as u64, width, Some(sizes.try_fold(1u64, |count, size| count.checked_mul(size.parse().ok()?))?)))
}

/// What the `.idx` of fairseq or of Megatron says of its `.bin`.
pub(super) struct Index {
    width: u64,
    offset: u32,
    ids: u64,
    /// Only Megatron's has these. fairseq ends each line with `</s>`.
    sequences: Option<Sequences>,
}

/// Two of the index's lists, which are read along with the ids.
struct Sequences {
    sizes: BufReader<File>,
    /// The first sequence of each document after the first.
    document_starts: BufReader<File>,
    begun: u64,
    ids_left: u64,
    next_document: u64,
}

fn number(file: &mut impl Read, bytes: usize) -> io::Result<u64> {
    let mut value = [0; 8];
    file.read_exact(&mut value[..bytes]).map(|()| u64::from_le_bytes(value))
}

impl Index {
    pub fn beside(ids: &Path) -> Result<Option<Index>> {
        let path = &ids.with_extension("idx");
        match Index::read(path) {
            Ok(Some(index)) => Ok(Some(index)),
            Ok(None) => {
                Err(Error::file(path, "is not an index of Megatron's, or of fairseq's kinds mmap, cached or lazy"))
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(Error::file(path, "is cut short")),
            Err(cause) => Err(Error::io(path)(cause)),
        }
    }

    pub fn is_fairseqs(&self) -> bool {
        self.sequences.is_none()
    }

    fn read(path: &Path) -> io::Result<Option<Index>> {
        let open_at = |start| {
            let mut file = BufReader::new(File::open(path)?);
            file.seek(SeekFrom::Start(start)).map(|_| file)
        };
        let file = &mut open_at(0)?;
        let mut index = Index { width: 0, offset: 0, ids: 0, sequences: None };
        let type_code;
        match &number(file, 8)?.to_le_bytes() {
            b"MMIDIDX\0" if number(file, 1)? == 0 && number(file, 8)? == 1 => {
                type_code = number(file, 1)?;
                let count = number(file, 8)?;
                // Each sequence has a size and a place. Megatron's index goes on with its documents.
                let end = count.saturating_mul(4 + 8).saturating_add(SIZES_AT);
                if file.get_ref().metadata()?.len() > end {
                    let _documents = number(file, 8)?;
                    let (sizes, document_starts) = (open_at(SIZES_AT + 8)?, open_at(end + 16)?);
                    index.sequences =
                        Some(Sequences { sizes, document_starts, begun: 0, ids_left: 0, next_document: 0 });
                }
                for _sequence in 0..count {
                    index.ids = index.ids.saturating_add(number(file, 4)?);
                }
            }
            b"TNTIDX\0\0" if number(file, 8)? == 1 => {
                type_code = number(file, 8)?;
                // This format comes from Lua, which counts from 1.
                index.offset = 1;
                let _width = number(file, 8)?;
                let lines = number(file, 8)?;
                let _sizes = number(file, 8)?;
                // Two tables follow, each with an entry more than there are lines. The second ends with the total.
                for _entry in 0..lines.saturating_add(1).saturating_mul(2) {
                    index.ids = number(file, 8)?;
                }
            }
            _ => return Ok(None),
        }
        // These are both programs' codes for NumPy's integer types, signed and unsigned.
        index.width = match type_code {
            1 | 2 => 1,
            3 | 8 => 2,
            4 | 9 => 4,
            5 | 10 => 8,
            _ => return Ok(None),
        };
        Ok(Some(index))
    }
}

impl Sequences {
    /// Takes up to `wanted` ids of one sequence. Returns how many, and what follows them.
    fn take(&mut self, wanted: u64) -> io::Result<(u64, Break)> {
        if self.ids_left == 0 {
            self.ids_left = number(&mut self.sizes, 4)?;
            self.begun += 1;
            while self.next_document < self.begun {
                self.next_document = number(&mut self.document_starts, 8)?;
            }
        }
        let count = wanted.min(self.ids_left);
        self.ids_left -= count;
        let after = if self.next_document == self.begun { Break::Document } else { Break::Line };
        Ok((count, if self.ids_left > 0 { Break::None } else { after }))
    }
}
