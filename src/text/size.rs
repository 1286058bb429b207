//! The size of a text in units that do not depend on a tokenizer, and the figures that divide by them.

use std::f64::consts::LN_2;
use std::iter;
use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use super::tokenizer::composed;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TextSize {
    /// Bytes of UTF-8 in NFC. A line's end and any whitespace character are one byte, however they were saved. A
    /// vocabulary takes off what its tokens do not pay for.
    pub bytes: u64,
    /// Whatever stands between whitespace, and each line's end, as the benchmarks count words.
    pub words: u64,
}

impl TextSize {
    pub const LINE_END: TextSize = TextSize { bytes: 1, words: 1 };

    pub fn of(text: &str) -> TextSize {
        let bytes = text.as_bytes();
        let first_word = bytes.first().is_some_and(|&byte| !is_space(byte));
        let mut size = TextSize { bytes: bytes.len() as u64, words: first_word.into() };
        size.words += count_pairs(bytes, |byte, next| is_space(byte) & !is_space(next));
        size.words += memchr::memchr_iter(b'\n', bytes).count() as u64;
        non_ascii_words(text).fold(size, TextSize::corrected_for)
    }

    /// The size for a model to which all spacing is the same. A run of it is one byte.
    pub fn with_free_spacing(text: &str) -> TextSize {
        let size = TextSize::of(text);
        TextSize { bytes: size.bytes - repeated_spaces(text), ..size }
    }

    /// `self` has measured `word` as though it were ASCII. That is right unless it has wide spaces or loose accents.
    fn corrected_for(self, word: &str) -> TextSize {
        let width = |character: char| if character.is_whitespace() { 1 } else { character.len_utf8() as u64 };
        TextSize {
            bytes: self.bytes - word.len() as u64 + composed(word).chars().map(width).sum::<u64>(),
            words: self.words - 1 + word.split_whitespace().count() as u64,
        }
    }

    /// The bits per byte of a text of `bytes` whose natural-log probability is `logprob`.
    pub fn bits_per_byte(bytes: u64, logprob: f64) -> f64 {
        -logprob / LN_2 / bytes as f64
    }

    /// The perplexity per word of a text of this size whose natural-log probability is `logprob`.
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

impl SubAssign for TextSize {
    fn sub_assign(&mut self, other: TextSize) {
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.words = self.words.saturating_sub(other.words);
    }
}

/// How many whitespace characters of `text` follow another within a line.
pub(super) fn repeated_spaces(text: &str) -> u64 {
    if non_ascii_words(text).any(|word| word.contains(char::is_whitespace)) {
        let spaces = || text.chars().map(|character| character.is_whitespace() && character != '\n');
        return spaces().zip(spaces().skip(1)).filter(|&(first, second)| first && second).count() as u64;
    }
    count_pairs(text.as_bytes(), |byte, next| is_space(byte) & is_space(next) & (byte != b'\n') & (next != b'\n'))
}

/// How many bytes `matches` holds for, with the next.
#[inline]
fn count_pairs(bytes: &[u8], matches: impl Fn(u8, u8) -> bool) -> u64 {
    // Sums in one byte, over chunks short enough for that, compile to wide vector instructions.
    let chunks = bytes.chunks(127).zip(bytes.get(1..).unwrap_or_default().chunks(127));
    let count =
        |(chunk, next): (&[u8], &[u8])| chunk.iter().zip(next).map(|(&a, &b)| u8::from(matches(a, b))).sum::<u8>();
    chunks.map(count).map(u64::from).sum()
}

fn is_space(byte: u8) -> bool {
    byte == b' ' || (b'\t'..=b'\r').contains(&byte)
}

/// The stretches between ASCII whitespace that hold more than ASCII. The rest is passed over a chunk at a time.
fn non_ascii_words(text: &str) -> impl Iterator<Item = &str> {
    const CHUNK: usize = 64;
    let mut rest = text;
    iter::from_fn(move || {
        let bytes = rest.as_bytes();
        let chunk_start = CHUNK * bytes.chunks(CHUNK).position(|chunk| !chunk.is_ascii())?;
        let found = chunk_start + bytes[chunk_start..].iter().position(|byte| !byte.is_ascii())?;
        let start = bytes[..found].iter().rposition(|&byte| is_space(byte)).map_or(0, |space| space + 1);
        let end = bytes[found..].iter().position(|&byte| is_space(byte)).map_or(bytes.len(), |space| found + space);
        let word = &rest[start..end];
        rest = &rest[end..];
        Some(word)
    })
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
            // The first six parts are ASCII. The others are absent, rare or common.
            let percent = [0, 2, 100][round % 3];
            let mut text = String::new();
            for _ in 0..rng.below(300) {
                let kinds = if rng.below(100) < percent { parts.len() as u64 } else { 6 };
                text += parts[rng.below(kinds) as usize];
            }
            let bytes = text.nfc().map(|character| if character.is_whitespace() { 1 } else { character.len_utf8() });
            let words = text.split_whitespace().count() + text.matches('\n').count();
            assert_eq!(TextSize::of(&text), TextSize { bytes: bytes.sum::<usize>() as u64, words: words as u64 });
            let runs = text.split(|character: char| character == '\n' || !character.is_whitespace());
            let repeats: usize = runs.map(|run| run.chars().count().saturating_sub(1)).sum();
            assert_eq!(repeated_spaces(&text), repeats as u64);
        }
    }
}
