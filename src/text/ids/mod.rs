//! Corpora that are stored as token ids.
//!
//! A model of the same tokens gets the ids one for one, from an [`IdReader`]. For any other model, a file that brings
//! its own alphabet is turned back into text.

mod alphabet;
mod file;
mod reader;

use std::io::{self, BufRead, Cursor, Read};
use std::path::Path;

pub(super) use alphabet::read_nanogpt_alphabet;
pub(crate) use alphabet::{Alphabet, NANOGPT_ALPHABET};
pub(crate) use reader::IdReader;

use super::lines::LineReader;
use super::tokenizer::{Tokenizer, Unit};
use super::vocabulary::{Encoded, Vocabulary};
use crate::error::{Error, Result};

const NEEDS_TOKENIZER: &str = "holds token ids, which need the tokenizer.json or SentencePiece model that made them";

pub(crate) fn holds_ids(path: &Path) -> bool {
    path.extension().is_some_and(|extension| ["bin", "ds", "npy"].iter().any(|own| extension == *own))
}

/// The text of a file that has its own alphabet.
pub(super) fn as_text(path: &Path) -> Result<LineReader> {
    let vocabulary = match Alphabet::beside(path)?.ok_or_else(|| Error::file(path, NEEDS_TOKENIZER))? {
        Alphabet::Dictionary(dictionary) => *dictionary,
        Alphabet::Pieces(pieces) => Vocabulary::of_subwords(pieces, Tokenizer::new(Unit::File, false)),
    };
    let ids = IdReader::open(path, &vocabulary)?.expect("an alphabet suits its own file");
    Ok(LineReader::of_ids(path, Box::new(Spelled { ids, vocabulary, starts_line: true, text: Cursor::default() })))
}

struct Spelled {
    ids: IdReader,
    vocabulary: Vocabulary,
    starts_line: bool,
    text: Cursor<String>,
}

impl Read for Spelled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut line = Encoded::default();
        if self.text.fill_buf()?.is_empty()
            && let Some(place) = self.ids.next_line(&self.vocabulary, 1 << 14, &mut line).map_err(io::Error::other)?
        {
            let goes_on_with_words = !self.starts_line && self.vocabulary.tokenizer().unit != Unit::File;
            self.text =
                Cursor::new([if goes_on_with_words { " " } else { "" }, &self.vocabulary.decode(&line.ids)].concat());
            self.starts_line = place.ends_line;
        }
        self.text.read(buffer)
    }
}
