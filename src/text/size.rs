//! The size of a text in units that do not depend on a tokenizer, and the figures that divide by them.

use std::f64::consts::LN_2;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::piece::Piece;
use super::tokenizer::composed;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TextSize {
    /// Bytes of UTF-8 in NFC. A line's end and any whitespace character are one byte, however they were saved.
    pub bytes: u64,
    /// Whatever stands between whitespace, and each line's end, as the benchmarks count words.
    pub words: u64,
}

impl TextSize {
    pub const LINE_END: TextSize = TextSize { bytes: 1, words: 1 };

    pub fn of(text: &str) -> TextSize {
        let bytes = text.as_bytes();
        let is_space = |byte: u8| byte == b' ' || (b'\t'..=b'\r').contains(&byte);
        let first_word = bytes.first().is_some_and(|&byte| !is_space(byte));
        let mut size = TextSize { bytes: bytes.len() as u64, words: first_word.into() };
        // Sums in one byte, over chunks short enough for that, compile to wide vector instructions.
        for (chunk, next) in bytes.chunks(127).zip(bytes.get(1..).unwrap_or_default().chunks(127)) {
            let starts = chunk.iter().zip(next).map(|(&byte, &next)| u8::from(is_space(byte) & !is_space(next)));
            size.words += u64::from(starts.sum::<u8>());
        }
        size.words += text.matches('\n').count() as u64;
        if text.is_ascii() { size } else { size.corrected_for_unicode(text) }
    }

    pub fn of_piece(piece: Piece) -> TextSize {
        let mut size = TextSize::of(piece.text);
        if piece.ends_line {
            size += TextSize::LINE_END;
        }
        size
    }

    /// `self` measured `text` as though it were ASCII. That is right unless it has wide spaces or loose accents.
    fn corrected_for_unicode(self, text: &str) -> TextSize {
        let is_wide_space = |character: char| !character.is_ascii() && character.is_whitespace();
        let mut size = self;
        for line in text.split('\n').filter(|line| !line.is_ascii()) {
            let composed = composed(line);
            size.bytes += composed.len() as u64;
            size.bytes -= line.len() as u64;
            if composed.contains(is_wide_space) {
                let spaces = composed.matches(is_wide_space);
                size.bytes -= spaces.map(|space| space.len() as u64 - 1).sum::<u64>();
                size.words += line.split_whitespace().count() as u64;
                size.words -=
                    line.split([' ', '\t', '\x0b', '\x0c', '\r']).filter(|word| !word.is_empty()).count() as u64;
            }
        }
        size
    }

    /// For a text of `bytes` whose natural-log probability is `logprob`.
    pub fn bits_per_byte(bytes: u64, logprob: f64) -> f64 {
        -logprob / LN_2 / bytes as f64
    }

    /// For a text of this size whose natural-log probability is `logprob`.
    pub fn word_perplexity(self, logprob: f64) -> f64 {
        (-logprob / self.words as f64).exp()
    }
}

impl AddAssign for TextSize {
    fn add_assign(&mut self, other: TextSize) {
        self.bytes += other.bytes;
        self.words += other.words;
    }
}

#[cfg(test)]
mod tests {
    use unicode_normalization::UnicodeNormalization;

    use super::*;
    use crate::random::Rng;

    #[test]
    fn sizes_agree_with_plain_counting() {
        let parts = ["a", "word", " ", "\t", "\x0b", "\n", "é", "e\u{301}", "\u{a0}", "\u{3000}", "人", "𝒜"];
        let mut rng = Rng::new(1);
        for round in 0..400 {
            let kinds = if round % 2 == 0 { 6 } else { parts.len() as u64 };
            let text: String = (0..rng.below(300)).map(|_| parts[rng.below(kinds) as usize]).collect();
            let bytes = text.nfc().map(|character| if character.is_whitespace() { 1 } else { character.len_utf8() });
            let words = text.split_whitespace().count() + text.matches('\n').count();
            assert_eq!(TextSize::of(&text), TextSize { bytes: bytes.sum::<usize>() as u64, words: words as u64 });
        }
    }
}
