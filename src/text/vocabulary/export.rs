//! A vocabulary in the files that other programs read.

use std::collections::{BTreeMap, HashSet};

use super::Vocabulary;
use super::lists::OVERWRITE;
use crate::error::{Result, ensure};
use crate::text::tokenizer::{MARKERS, Unit, is_punctuation};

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

    /// Returns the marks that are words of their own, each with whether decoding puts a space before it and after it.
    pub(crate) fn punctuation(&self) -> BTreeMap<String, [bool; 2]> {
        let marks = ('\0'..=char::MAX).filter(|&mark| self.tokenizer.unit == Unit::Words && is_punctuation(mark));
        let with_spacing = |mark: String| {
            let mut text = String::new();
            self.tokenizer.join(["a", &mark, "a"].into_iter(), &mut text);
            (mark, [text.starts_with("a "), text.ends_with(" a")])
        };
        marks.map(String::from).map(with_spacing).collect()
    }

    /// Returns the usual name and the bytes of the file that cuts text into this vocabulary's subwords, if it has any.
    pub(crate) fn subwords_file(&self) -> Option<(&'static str, Vec<u8>)> {
        Some(self.subwords()?.file())
    }
}
