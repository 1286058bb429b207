//! Tells which tokens of a text belong to which word, for any tokenizer.

use std::ops::Range;

use super::Vocabulary;
use crate::text::script::spoken_words;
use crate::text::tokenizer::Unit;

/// After this many words whose tokens do not match, they are taken by their number alone.
const MOST_JOINED_WORDS: usize = 8;
/// After this many letters of a script without spaces whose tokens do not match, a word goes on to the next space.
const MOST_JOINED_LETTERS: usize = 32;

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
        let (mut first, mut joined_words, mut joined_letters) = (None, 0, 0);
        for (start, word) in spoken_words(text) {
            let end = start + word.len();
            let opening = *first.get_or_insert(start);
            joined_words += usize::from(ends_word(end));
            joined_letters += 1;
            if !ends_word(end) && (keeps_words_whole || joined_letters > MOST_JOINED_LETTERS) {
                continue;
            }
            let mut own = cut(done..end);
            if !rest.starts_with(&own) && !ends_word(done) {
                // BERT starts a new word after each Chinese letter, as if a space were there.
                own = self.encoded(&text[done..end], true).ids;
            }
            // One unknown token may stand for the next letters too.
            let goes_on =
                !ends_word(end) && own.last() == Some(&Self::UNK) && cut(done..text.ceil_char_boundary(end + 1)) == own;
            if (rest.starts_with(&own) && !goes_on) || joined_words >= MOST_JOINED_WORDS {
                let count = own.len().min(rest.len());
                words.push((opening..end, count));
                (rest, done) = (&rest[count..], end);
                (first, joined_words, joined_letters) = (None, 0, 0);
            }
        }
        words.extend(first.map(|start| (start..text.trim_end().len(), rest.len())));
        words
    }
}
