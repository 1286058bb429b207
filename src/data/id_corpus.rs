//! Takes the ids of a split's files one for one, and holds some out as it would of a text.

use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64;

use super::held_out::{Chooser, Destination, Line};
use super::progress::Report;
use crate::error::{Error, Result};
use crate::text::{Encoded, IdReader, Vocabulary};

/// The choice counts characters, and a token has about this many.
const LETTERS_PER_TOKEN: usize = 4;
/// A longer line comes in parts.
const PART_IDS: usize = 1 << 14;
const IDS_PER_ROUND: usize = 1 << 16;

/// Whether the files' ids are tokens of `vocabulary`, and need not be turned into text.
pub(super) fn suit(paths: &[PathBuf], vocabulary: &Vocabulary) -> Result<bool> {
    let mut suited = Vec::new();
    for path in paths {
        suited.push(IdReader::open(path, vocabulary)?.is_some());
        if suited[0] != suited[suited.len() - 1] {
            let problem = format!(
                "cannot be read together with {}, since only one has this vocabulary's ids",
                paths[0].display()
            );
            return Err(Error::file(path, problem));
        }
    }
    Ok(suited.first() == Some(&true))
}

/// Hands `append` whole rounds of ids, each with the lines in it that start a document. With `part`, only those lines
/// come that holding out sends there. Returns the size of the files.
pub(super) fn read(
    paths: &[PathBuf],
    part: Option<Destination>,
    vocabulary: &Vocabulary,
    report: Report,
    mut append: impl FnMut(&mut Encoded, &[usize]) -> Result<()>,
) -> Result<u64> {
    let mut chooser = Chooser::default();
    let (mut line, mut round) = (Encoded::default(), Encoded::default());
    let mut document_lines = Vec::new();
    let (mut lines, mut bytes) = (0, 0);
    let (mut new_document, mut line_is_open, mut takes_the_end) = (false, false, false);
    for (number, path) in (1..).zip(paths) {
        let mut reader = IdReader::open(path, vocabulary)?.expect("the ids suit the vocabulary");
        // The end can only be cut off between parts.
        let most = if part.is_some() { (reader.ids_left() as usize / 100).clamp(256, PART_IDS) } else { PART_IDS };
        while let Some(place) = reader.next_line(vocabulary, most, &mut line)? {
            new_document |= place.starts_document;
            if let Some(part) = part {
                let size = LETTERS_PER_TOKEN * (line.ids.len() - usize::from(place.ends_line)) + 1;
                let left = LETTERS_PER_TOKEN * reader.ids_left() as usize + size;
                takes_the_end |= number == paths.len() && left <= chooser.owed_by_the_end(left);
                let is_whole = place.starts_line && place.ends_line;
                let chosen = Line { size, hash: xxh3_64(bytemuck::cast_slice(&line.ids)), is_whole };
                if part != if takes_the_end { Destination::Validation } else { chooser.choose(chosen) } {
                    continue;
                }
            }
            document_lines.extend(std::mem::take(&mut new_document).then_some(lines));
            round.append(&line);
            lines += usize::from(place.ends_line);
            line_is_open = !place.ends_line;
            if round.ids.len() >= IDS_PER_ROUND {
                append(&mut round, &document_lines)?;
                report(bytes + reader.bytes_read())?;
                round.clear();
                document_lines.clear();
                lines = 0;
            }
        }
        bytes += reader.bytes_read();
    }
    if line_is_open {
        round.end_line();
    }
    append(&mut round, &document_lines)?;
    report(bytes).map(|()| bytes)
}
