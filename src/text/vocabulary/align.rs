//! Tells which tokens of a text belong to which word, for any tokenizer.

use std::ops::Range;

use super::Vocabulary;
use crate::text::script::spoken_words;
use crate::text::tokenizer::Unit;

/// After this many words whose tokens do not match, they are taken by their number alone.
const MOST_JOINED_WORDS: usize = 8;

impl Vocabulary {
    /// Returns the bytes of each word of `text`, and how many of its `ids` that has. Words that share a token are one.
    /// `cut` gives the ids of a part of the text, which end where that does unless a token goes on past it.
    pub(crate) fn align(
        &self,
        text: &str,
        ids: &[u32],
        cut: impl Fn(Range<usize>) -> Vec<u32>,
    ) -> Vec<(Range<usize>, usize)> {
        let keeps_words_whole = matches!(self.tokenizer.unit, Unit::Whitespace | Unit::Words);
        let ends_word = |end: usize| !text[end..].starts_with(|next: char| !next.is_whitespace());
        let mut words = Vec::new();
        let (mut rest, mut done) = (ids, 0);
        let mut starts = Vec::new();
        for (start, word) in spoken_words(text) {
            let end = start + word.len();
            starts.push(start);
            if keeps_words_whole && !ends_word(end) {
                continue;
            }
            let own = cut(done..end);
            if rest.starts_with(&own) || starts.len() >= MOST_JOINED_WORDS {
                let count = own.len().min(rest.len());
                words.push((starts[0]..end, count));
                (rest, done) = (&rest[count..], end);
                starts.clear();
            }
        }
        words.extend(starts.first().map(|&start| (start..text.trim_end().len(), rest.len())));
        words
    }
}
