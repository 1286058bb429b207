//! A vocabulary in the files that other programs read.

use std::collections::HashSet;

use super::Vocabulary;
use super::lists::OVERWRITE;
use crate::error::{Result, ensure};
use crate::text::tokenizer::MARKERS;

impl Vocabulary {
    /// Returns the text of fairseq's `dict.txt`, which has a line for each id after the markers.
    pub(crate) fn fairseq_dictionary(&self) -> Result<String> {
        let mut seen = HashSet::from(MARKERS);
        let mut text = String::new();
        for (word, count) in self.table.words().zip(&self.counts).skip(MARKERS.len()) {
            let fits_a_line = !word.is_empty() && !word.contains(['\n', '\r']);
            ensure!(fits_a_line, "the token {word:?} cannot stand on a line of fairseq's dictionary");
            let flag = if seen.insert(word) { String::new() } else { format!(" {OVERWRITE}") };
            text += &format!("{word} {count}{flag}\n");
        }
        Ok(text)
    }

    /// Returns the usual name and the bytes of the file that cuts text into this vocabulary's subwords, if it has any.
    pub(crate) fn subwords_file(&self) -> Option<(&'static str, Vec<u8>)> {
        Some(self.subwords()?.file())
    }
}
