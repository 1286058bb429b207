//! From text to a vocabulary's ids, with all else that a score needs.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

use super::{SubwordIds, Vocabulary, marker_id};
use crate::text::piece::{Piece, split_lines};
use crate::text::script::needs_space;
use crate::text::size::{TextSize, repeated_spaces};
use crate::text::subwords::cut::Cut;
use crate::text::tokenizer::{LINE_END, Unit, composed};

/// A text as a model reads it. Its probability is that of the ids times that of the spellings, and that pays for all of
/// its size.
#[derive(Clone, Debug, Default)]
pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// For each unknown word, its place among the ids and the natural-log probability of its spelling.
    pub unknown: Vec<(usize, f32)>,
    pub size: TextSize,
}

impl Encoded {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.unknown.clear();
        self.size = TextSize::default();
    }

    pub fn end_line(&mut self) {
        self.ids.push(Vocabulary::EOS);
        self.size += TextSize::LINE_END;
    }

    pub fn append(&mut self, next: &Encoded) {
        self.unknown.extend(next.unknown.iter().map(|&(at, spelling)| (self.ids.len() + at, spelling)));
        self.ids.extend(&next.ids);
        self.size += next.size;
    }

    pub fn spelling_logprob(&self) -> f64 {
        self.unknown.iter().fold(0.0, |sum, &(_, spelling)| sum + f64::from(spelling))
    }
}

impl Vocabulary {
    /// The ids of a line's tokens, without `</s>`. A `<s>` that opens the line and a `</s>` that closes it are dropped.
    /// Unknown words become `<unk>`, and among words so does any other literal marker.
    pub fn encode(&self, line: &str) -> Vec<u32> {
        let line = self.with_known_quotes(Piece::whole(line).without_markers().text);
        let mut ids = Vec::new();
        match &self.subwords {
            Some(subwords) => {
                let line = self.tokenizer.set_case(if self.trims_lines { line.trim() } else { &line });
                subwords.encode(&line, true, &mut Cut::default(), &mut ids, |_, _| {});
            }
            None => self.encode_words(&line.replace('\n', " "), true, &mut ids, |_, _| {}),
        }
        ids
    }

    pub(crate) fn encoded(&self, text: &str, starts_line: bool) -> Encoded {
        let mut encoded = Encoded::default();
        self.encode_into(text, starts_line, &mut encoded);
        encoded
    }

    /// Appends a piece of a line without its markers, and `</s>` if it ends the line.
    pub(crate) fn encode_piece(&self, piece: Piece, encoded: &mut Encoded) {
        self.encode_into(piece.without_markers().text, piece.starts_line, encoded);
        if piece.ends_line {
            encoded.end_line();
        }
    }

    /// Appends `text`, with `</s>` for each line break. Unless `starts_line`, the text goes on with a line.
    pub(crate) fn encode_into(&self, text: &str, starts_line: bool, encoded: &mut Encoded) {
        let Encoded { ids, unknown, .. } = encoded;
        let first = ids.len();
        let known = self.with_known_quotes(text);
        let mut size = self.size_of(if known.len() < text.len() { &known } else { text });
        let unpaid_bytes = self.cut_into(&known, starts_line, ids, |at, word| {
            unknown.push((at, if word.is_empty() { 0.0 } else { self.spelling_logprob(word) }));
            size -= self.joint_of_word(word);
        });
        size -= TextSize { bytes: unpaid_bytes, words: 0 };
        self.take_off_joints(&ids[first..], &mut size);
        encoded.size += size;
    }

    /// Spacing that gives no tokens is one byte, however much of it there is.
    fn size_of(&self, text: &str) -> TextSize {
        if !self.subwords.as_ref().is_some_and(|ids| ids.keeps_spacing[0]) {
            return TextSize::with_free_spacing(text);
        }
        let mut size = TextSize::of(text);
        if !self.keeps_spacing_at_ends() {
            size.bytes -=
                split_lines(text).map(|(line, _)| repeated_spaces(line) - repeated_spaces(line.trim())).sum::<u64>();
        }
        size
    }

    /// Appends only the ids of `text`. `unknown` is told the place and the spelling of each token that the vocabulary
    /// lacks. Returns how many bytes the tokens do not pay for: those of a special token after its first, and those
    /// that the tokenizer folds away.
    pub(in crate::text) fn cut_into(
        &self,
        text: &str,
        mut starts_line: bool,
        ids: &mut Vec<u32>,
        mut unknown: impl FnMut(usize, &str),
    ) -> u64 {
        let Some(subwords) = &self.subwords else {
            self.encode_words(text, starts_line, ids, unknown);
            return 0;
        };
        let mut cut = Cut::default();
        let mut unpaid_bytes = 0;
        for (mut line, is_ended) in split_lines(&self.tokenizer.set_case(text)) {
            if self.trims_lines {
                line = if starts_line { line.trim() } else { line.trim_end() };
            }
            unpaid_bytes += subwords.encode(line, starts_line, &mut cut, ids, &mut unknown);
            if is_ended {
                ids.push(Self::EOS);
            }
            starts_line = true;
        }
        unpaid_bytes
    }

    fn encode_words(&self, text: &str, starts_line: bool, ids: &mut Vec<u32>, mut unknown: impl FnMut(usize, &str)) {
        let text = if self.tokenizer.unit == Unit::Chars { self.with_known_accents(text) } else { Cow::Borrowed(text) };
        self.tokenizer.split(&text, starts_line, |tokens| {
            self.table.look_up(tokens, |token, id| {
                let id = match marker_id(token).or(id) {
                    _ if token == LINE_END => Some(Self::EOS),
                    // Of the markers, text can spell only `<unk>`.
                    Some(id) => Some(id).filter(|&id| id >= Self::UNK),
                    None => self.id_with_other_accents(token),
                };
                if id.is_none() {
                    unknown(ids.len(), token);
                }
                ids.push(id.unwrap_or(Self::UNK));
            });
        });
    }

    /// A new vocabulary has its words composed, but an imported or older one may have either form.
    fn id_with_other_accents(&self, word: &str) -> Option<u32> {
        if word.is_ascii() {
            return None;
        }
        self.table.id(&composed(word)).or_else(|| self.table.id(&word.nfd().collect::<String>()))
    }

    /// For a vocabulary of characters: each word composed, unless the vocabulary can spell it only in another form.
    fn with_known_accents<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if text.is_ascii() {
            return Cow::Borrowed(text);
        }
        let is_known = |word: &str| word.trim_end().split_inclusive(|_| true).all(|letter| self.id(letter).is_some());
        let mut known = String::with_capacity(text.len());
        for word in self.tokenizer.set_case(text).split_inclusive(char::is_whitespace) {
            let mut form = composed(word);
            if !is_known(&form) {
                let others = [word.to_owned(), word.nfd().collect()];
                form = others.into_iter().find(|other| is_known(other)).map_or(form, Cow::Owned);
            }
            known.push_str(&form);
        }
        Cow::Owned(known)
    }

    /// Appends `context` and then `text`, which is part of one line, and returns where the text's ids start. Only the
    /// text adds to the size and the unknown words. Unless `is_exact`, words at the seam are kept apart.
    pub(crate) fn encode_after(&self, context: &str, text: &str, is_exact: bool, encoded: &mut Encoded) -> usize {
        let context = without_markers(context);
        let (earlier_lines, open_line) = context.split_at(context.rfind('\n').map_or(0, |end| end + 1));
        encoded.ids.extend(self.encoded(earlier_lines, true).ids);
        let line_start = encoded.ids.len();
        let mut alone = self.encoded(open_line, true);
        let has_words = matches!(self.tokenizer.unit, Unit::Whitespace | Unit::Words);
        if open_line.is_empty() || (has_words && !is_exact) {
            encoded.ids.extend(&alone.ids);
            self.encode_into(text, true, encoded);
            return line_start + alone.ids.len();
        }
        // A space is a token of characters only between two of them, and is part of a subword. So both sides are cut
        // together, or one at the seam would be lost.
        let seam = if self.subwords.is_some() && !is_exact && needs_space(open_line, text) { " " } else { "" };
        let mut joined = self.encoded(&[open_line, seam, text].concat(), true);
        alone.ids.extend(self.trailing_space(open_line));
        let mut unchanged = joined.ids.iter().zip(&alone.ids).take_while(|(joined, alone)| joined == alone).count();
        // An unknown word that the text makes longer is still `<unk>`.
        let is_longer = |unknown: &&(usize, f32)| unknown.0 < unchanged && !alone.unknown.contains(unknown);
        unchanged = joined.unknown.iter().find(is_longer).map_or(unchanged, |&(at, _)| at);
        joined.unknown.retain(|&(at, _)| at >= unchanged);
        joined.size -= alone.size;
        joined.size -= TextSize { bytes: seam.len() as u64, words: 0 };
        encoded.append(&joined);
        line_start + unchanged
    }

    /// The tokens of `text` when it follows those that have `recently` been read, as they would be after a context.
    pub(crate) fn encode_next(&self, recently: &[u32], text: &str) -> Encoded {
        if let Some(id) = if self.subwords.is_some() { marker_id(text) } else { self.id(text) } {
            return Encoded { ids: vec![id], ..Encoded::default() };
        }
        let line = recently.rsplit(|&id| id == Self::EOS).next().unwrap_or_default();
        let before = self.decode(line);
        let mut encoded = Encoded::default();
        let read = self.encode_prompt(&before).0.len();
        let start = self.encode_after(&before, text, false, &mut encoded);
        if start < read {
            // The text would change a token that has been read already, so it is cut by itself.
            let seam = if needs_space(&before, text) { " " } else { "" };
            return self.encoded(&[seam, text].concat(), false);
        }
        encoded.ids.drain(..start);
        encoded.unknown.iter_mut().for_each(|(at, _)| *at -= start);
        encoded.ids.extend(self.trailing_space(&[before.trim_end(), text].concat()).filter(|_| !text.is_empty()));
        encoded
    }

    /// The ids of a text that is to be continued, and how many of them are unknown.
    pub fn encode_prompt(&self, prompt: &str) -> (Vec<u32>, usize) {
        let prompt = without_markers(prompt);
        // A subword brings its own space, and is not found after one that stands alone.
        let prompt = prompt.strip_suffix(' ').filter(|_| self.subwords.is_some()).unwrap_or(&prompt);
        let Encoded { mut ids, unknown, .. } = self.encoded(prompt, true);
        ids.extend(self.trailing_space(prompt));
        (ids, unknown.len())
    }

    /// The space that `text` ends with, for a vocabulary of characters. Tokenizing drops it, as it does at the end of a
    /// line, but a prompt or a context goes on.
    fn trailing_space(&self, text: &str) -> Option<u32> {
        let line = text.rsplit('\n').next()?;
        let has_space = line.ends_with(char::is_whitespace) && !line.trim().is_empty();
        self.id(" ").filter(|_| has_space && self.tokenizer.unit == Unit::Chars)
    }
}

/// A text that goes on, with its markers dropped and LF for its line breaks. A `</s>` at its very end is a line break.
fn without_markers(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        let piece = Piece::whole(line.trim_end_matches(['\n', '\r']));
        plain.push_str(piece.without_markers().text);
        if line.ends_with('\n') || piece.has_closing_marker() {
            plain.push('\n');
        }
    }
    plain
}

impl SubwordIds {
    /// Does what [`Vocabulary::cut_into`] does, for one line. `cut` is only working memory.
    fn encode(
        &self,
        line: &str,
        starts_line: bool,
        cut: &mut Cut,
        ids: &mut Vec<u32>,
        mut unknown: impl FnMut(usize, &str),
    ) -> u64 {
        self.subwords.cut(line, starts_line, cut);
        let start = ids.len();
        ids.extend(cut.ids.iter().map(|&id| self.ours.get(id as usize).copied().unwrap_or(Vocabulary::UNK)));
        let beyond_first = |&id: &u32| u64::from(self.marker_bytes.get(id as usize).copied().unwrap_or(0));
        let mut unpaid_bytes = cut.ids.iter().map(beyond_first).sum::<u64>() + self.subwords.folded_bytes(line);
        if !ids[start..].contains(&Vocabulary::UNK) {
            return unpaid_bytes;
        }
        let mut lost = cut.lost.iter().peekable();
        let mut literals = None;
        for (at, &their_id) in cut.ids.iter().enumerate().filter(|&(at, _)| ids[start + at] == Vocabulary::UNK) {
            let piece = self.subwords.piece(their_id).unwrap_or_default();
            if let Some((_, text)) = lost.next_if(|&&(place, _)| place == at) {
                unknown(start + at, text);
            } else if Some(their_id) == self.subwords.unknown_id() || marker_id(piece) == Some(Vocabulary::UNK) {
                // The text has the unknown token itself, or an earlier one of this word has paid for the spelling.
                if literals.get_or_insert_with(|| line.matches(piece)).next().is_some() {
                    unpaid_bytes += piece.len().saturating_sub(1) as u64;
                }
                unknown(start + at, "");
            } else {
                unknown(start + at, piece);
            }
        }
        unpaid_bytes
    }
}
