//! Splits a line into tokens, and joins tokens back into text.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::piece::split_lines;

/// The words with ids 0 to 3, as in fairseq.
pub(crate) const MARKERS: [&str; 4] = ["<s>", "<pad>", "</s>", "<unk>"];

/// Stands among tokens for the end of a line. No token of a text is spelled so.
pub(crate) const LINE_END: &str = "\n";

/// How much text is searched for whitespace at once: a byte for each bit of a mask.
const CHUNK_BYTES: usize = u64::BITS as usize;

/// What counts as one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Unit {
    /// Whatever stands between whitespace.
    #[default]
    Whitespace,
    /// A word or a punctuation mark.
    Words,
    /// A character; whitespace between two words is one space.
    Chars,
    /// A subword of a byte-level vocabulary that is learnt from the text; nothing is lost or unknown.
    Bpe,
    /// A subword as a `tokenizer.json` or a SentencePiece model cuts it.
    #[cfg_attr(feature = "cli", value(skip))]
    File,
}

impl fmt::Display for Unit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Unit::Whitespace => "whitespace",
            Unit::Words => "words",
            Unit::Chars => "chars",
            Unit::Bpe => "bpe",
            Unit::File => "file",
        })
    }
}

/// How a line becomes tokens. It is stored with the vocabulary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tokenizer {
    /// What counts as one token.
    pub unit: Unit,
    /// Whether the line is put into lower case first.
    pub lowercase: bool,
}

impl fmt::Display for Tokenizer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.unit, if self.lowercase { ", lowercase" } else { "" })
    }
}

impl Tokenizer {
    /// A tokenizer with these settings.
    pub fn new(unit: Unit, lowercase: bool) -> Tokenizer {
        Tokenizer { unit, lowercase }
    }

    /// Calls `emit` with the words or characters of `text`, many at a time, and with [`LINE_END`] for each line break.
    /// Unless `starts_line`, the text goes on with a line. Subwords are not cut here, but by their own model.
    pub(crate) fn split(self, text: &str, mut starts_line: bool, mut emit: impl FnMut(&[&str])) {
        const AT_ONCE: usize = 1024;
        let text = self.set_case(text);
        let mut tokens = Vec::with_capacity(AT_ONCE.min(text.len()));
        let mut push = |token| {
            tokens.push(token);
            if tokens.len() == AT_ONCE {
                emit(&tokens);
                tokens.clear();
            }
        };
        for (line, is_ended) in split_lines(&text) {
            self.split_line(line, starts_line, &mut push);
            if is_ended {
                push(LINE_END);
            }
            starts_line = true;
        }
        emit(&tokens);
    }

    pub(crate) fn set_case(self, text: &str) -> Cow<'_, str> {
        if self.lowercase { Cow::Owned(text.to_lowercase()) } else { Cow::Borrowed(text) }
    }

    fn split_line<'a>(self, line: &'a str, starts_line: bool, mut emit: impl FnMut(&'a str)) {
        // Files that were concatenated bring their byte-order marks along.
        let line = line.trim_start_matches('\u{feff}');
        let mut follows_word = !starts_line && line.starts_with(char::is_whitespace);
        for_each_field(line, |mut field| match self.unit {
            Unit::Whitespace | Unit::Bpe | Unit::File => emit(field),
            Unit::Words => {
                while !field.is_empty() {
                    let (token, rest) = field.split_at(first_token_bytes(field));
                    emit(token);
                    field = rest;
                }
            }
            Unit::Chars => {
                if follows_word {
                    emit(" ");
                }
                follows_word = true;
                for character in field.split_inclusive(|_| true) {
                    emit(character);
                }
            }
        });
    }

    /// Appends one line's tokens to `text`, spaced as a writer would. A token never changes the text before it.
    pub(super) fn join<'a>(self, tokens: impl Iterator<Item = &'a str>, text: &mut String) {
        let mut quotes = OpenQuotes::default();
        let mut space_is_due = false;
        for token in tokens {
            let (space_before, space_after) = match self.unit {
                Unit::Whitespace | Unit::Bpe | Unit::File => (true, true),
                Unit::Words => spacing(token, &mut quotes),
                Unit::Chars => (false, false),
            };
            if space_is_due && space_before {
                text.push(' ');
            }
            text.push_str(token);
            space_is_due = space_after;
        }
    }
}

/// `text` in Unicode's form NFC, in which a letter and its accents are one character where they can be.
pub(crate) fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
        Cow::Borrowed(text)
    } else {
        Cow::Owned(text.nfc().collect())
    }
}

/// Does what [`str::split_whitespace`] does, but faster, because it looks only at the bytes that could start
/// whitespace.
#[inline]
fn for_each_field<'a>(text: &'a str, mut visit: impl FnMut(&'a str)) {
    let mut start = 0;
    for (index, chunk) in text.as_bytes().chunks(CHUNK_BYTES).enumerate() {
        let mut candidates = possible_spaces(chunk);
        while candidates != 0 {
            let at = index * CHUNK_BYTES + candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            let byte = text.as_bytes()[at];
            let space_bytes = match byte {
                b' ' | b'\t'..=b'\r' => 1,
                0xc2.. if text[at..].starts_with(char::is_whitespace) => byte.leading_ones() as usize,
                _ => continue,
            };
            if start < at {
                visit(&text[start..at]);
            }
            start = at + space_bytes;
        }
    }
    if start < text.len() {
        visit(&text[start..]);
    }
}

/// A bit for each byte of `chunk` that could start whitespace. A branch on each byte would be mispredicted at the end
/// of most words, and this has none.
#[inline]
fn possible_spaces(chunk: &[u8]) -> u64 {
    /// Multiplying by this gathers the lowest bits of eight bytes into the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut flags = [0; CHUNK_BYTES];
    for (flag, &byte) in flags.iter_mut().zip(chunk) {
        *flag = u8::from((byte <= b' ') | (byte == 0xc2) | (0xe1..=0xe3).contains(&byte));
    }
    let groups = flags.as_chunks().0.iter().map(|&group| u64::from_le_bytes(group).wrapping_mul(GATHER) >> 56);
    groups.rfold(0, |bits, group| bits << 8 | group)
}

/// The length of the word, marker or punctuation mark that starts `field`.
fn first_token_bytes(field: &str) -> usize {
    if let Some(marker) = MARKERS.iter().find(|&marker| field.starts_with(marker)) {
        return marker.len();
    }
    let mut characters = field.char_indices().peekable();
    let mut previous = ' ';
    while let Some((at, character)) = characters.next() {
        if is_punctuation(character) {
            if at == 0 {
                return character.len_utf8();
            }
            let is_inside_word = characters.peek().is_some_and(|&(_, next)| match character {
                '\'' | '’' | '-' | '‐' => !is_punctuation(next),
                '.' | ',' | ':' => previous.is_ascii_digit() && next.is_ascii_digit(),
                _ => false,
            });
            if !is_inside_word {
                return at;
            }
        }
        previous = character;
    }
    field.len()
}

/// A fixed list rather than a Unicode category, so that stored vocabularies split text the same way for ever.
pub(crate) fn is_punctuation(character: char) -> bool {
    character.is_ascii_punctuation()
        || matches!(character,
            '¡' | '£' | '¥' | '§' | '«' | '¶' | '»' | '¿' | '€'
            | '\u{37e}' | '\u{387}' | '\u{589}' // Greek, Armenian
            | '\u{60c}' | '\u{61b}' | '\u{61f}' | '\u{6d4}' // Arabic
            | '\u{964}' | '\u{965}' | '\u{f0d}' | '\u{104a}' | '\u{104b}' // Devanagari, Tibetan, Myanmar
            | '\u{1361}'..='\u{1368}' | '\u{17d4}' | '\u{17d5}' // Ethiopic, Khmer
            | '\u{2010}'..='\u{2027}' | '\u{2030}'..='\u{205e}' // general punctuation
            | '\u{3001}'..='\u{3003}' | '\u{3008}'..='\u{3011}' | '\u{3014}'..='\u{301f}' // CJK
            | '\u{ff01}'..='\u{ff0f}' | '\u{ff1a}'..='\u{ff20}' | '\u{ff3b}'..='\u{ff40}' | '\u{ff5b}'..='\u{ff65}')
}

/// The marks that open and close with the same character, and so take turns.
#[derive(Default)]
struct OpenQuotes([bool; 3]);

/// Whether `token` lets a space stand before it, and after it.
fn spacing(token: &str, quotes: &mut OpenQuotes) -> (bool, bool) {
    let Some(mark) = token.parse::<char>().ok().filter(|&mark| is_punctuation(mark)) else {
        return (true, true);
    };
    if let Some(kind) = ['"', '\'', '_'].iter().position(|&quote| quote == mark) {
        let opens = !quotes.0[kind];
        quotes.0[kind] = opens;
        return (opens, !opens);
    }
    match mark {
        '(' | '[' | '{' | '‘' | '“' | '„' | '«' | '‹' | '¡' | '¿' | '$' | '£' | '¥' | '#' => (true, false),
        '-' | '—' | '/' | '\\' | '@' | '\u{3001}'.. => (false, false),
        '&' | '*' | '+' | '<' | '=' | '>' | '|' | '~' | '–' | '•' | '§' | '€' => (true, true),
        _ => (false, true),
    }
}

#[cfg(test)]
mod tests;
