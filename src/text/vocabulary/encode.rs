//! From text to a vocabulary's ids, and back.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

use super::{SubwordIds, Vocabulary, marker_id};
use crate::text::piece::{Piece, split_lines};
use crate::text::subwords::cut::Cut;
use crate::text::tokenizer::{LINE_END, MARKERS, Unit, composed};

impl Vocabulary {
    /// The ids of a line's tokens, without `</s>`. A `<s>` that opens the line and a `</s>` that closes it are dropped.
    /// Unknown words become `<unk>`, and among words so does any other literal marker.
    pub fn encode(&self, line: &str) -> Vec<u32> {
        let line = Piece::whole(line).without_markers().text;
        let mut ids = Vec::new();
        match &self.subwords {
            Some(subwords) => {
                subwords.encode(&self.tokenizer.set_case(line), true, &mut Cut::default(), &mut ids, |_, _| {})
            }
            None => self.encode_text(&line.replace('\n', " "), true, &mut ids, |_, _| {}),
        }
        ids
    }

    /// Readable text, with `</s>` as a newline and ids that do not exist as `<unk>`. More ids only extend the text,
    /// except that a character whose bytes have not all come is U+FFFD meanwhile.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut text = String::new();
        for (index, line) in ids.split(|&id| id == Self::EOS).enumerate() {
            if index > 0 {
                text.push('\n');
            }
            match &self.subwords {
                Some(subwords) => {
                    let line = subwords.decode(line);
                    // Our own BPE puts a space before each line.
                    match line.strip_prefix(' ') {
                        Some(unspaced) if self.tokenizer.unit == Unit::Bpe => text.push_str(unspaced),
                        _ => text.push_str(&line),
                    }
                }
                None => {
                    let words = line.iter().map(|&id| self.word(id).unwrap_or(MARKERS[Self::UNK as usize]));
                    self.tokenizer.join(words, &mut text);
                }
            }
        }
        text
    }

    /// Appends the ids of `text`, with `</s>` for each line break. Unless `starts_line`, the text goes on with a line.
    /// `unknown` is told the place in `ids` and the spelling of each token that the vocabulary lacks.
    pub(crate) fn encode_text(
        &self,
        text: &str,
        mut starts_line: bool,
        ids: &mut Vec<u32>,
        mut unknown: impl FnMut(usize, &str),
    ) {
        let Some(subwords) = &self.subwords else { return self.encode_words(text, starts_line, ids, unknown) };
        let mut cut = Cut::default();
        for (line, is_ended) in split_lines(&self.tokenizer.set_case(text)) {
            subwords.encode(line, starts_line, &mut cut, ids, &mut unknown);
            if is_ended {
                ids.push(Self::EOS);
            }
            starts_line = true;
        }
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

    /// Appends the ids of `context` and then of `text`, which is part of one line. Returns where the text's ids start.
    pub(crate) fn encode_after(
        &self,
        context: &str,
        text: &str,
        ids: &mut Vec<u32>,
        mut unknown: impl FnMut(usize, &str),
    ) -> usize {
        let context = without_markers(context);
        let (earlier_lines, open_line) = context.split_at(context.rfind('\n').map_or(0, |end| end + 1));
        self.encode_text(earlier_lines, true, ids, |_, _| {});
        let line_start = ids.len();
        self.encode_text(open_line, true, ids, |_, _| {});
        let mut start = ids.len();
        if open_line.is_empty() || matches!(self.tokenizer.unit, Unit::Whitespace | Unit::Words) {
            self.encode_text(text, true, ids, unknown);
            return start;
        }
        // A space is a token of characters only between two of them, and is part of a subword. So both sides are cut
        // together, or one at the seam would be lost.
        let alone = ids.split_off(line_start);
        let seam = if self.subwords.is_some() && needs_space(open_line, text) { " " } else { "" };
        let mut lost = Vec::new();
        self.encode_text(&[open_line, seam, text].concat(), true, ids, |at, word| lost.push((at, word.to_owned())));
        if self.subwords.is_some() {
            let unchanged = ids[line_start..].iter().zip(&alone).take_while(|(joined, alone)| joined == alone).count();
            start = line_start + unchanged;
        } else {
            start = start.min(ids.len());
            if let Some(space) = self.trailing_space(open_line)
                && ids.get(start) == Some(&space)
            {
                start += 1;
            }
        }
        for (at, word) in lost {
            if at >= start {
                unknown(at, &word);
            }
        }
        start
    }

    /// The ids of a text that is to be continued, and how many of them are unknown.
    pub fn encode_prompt(&self, prompt: &str) -> (Vec<u32>, usize) {
        let prompt = without_markers(prompt);
        // A subword brings its own space, and is not found after one that stands alone.
        let prompt = prompt.strip_suffix(' ').filter(|_| self.subwords.is_some()).unwrap_or(&prompt);
        let mut ids = Vec::new();
        let mut unknown = 0;
        self.encode_text(prompt, true, &mut ids, |_, _| unknown += 1);
        ids.extend(self.trailing_space(prompt));
        (ids, unknown)
    }

    /// The text of `ids`, which follow `prompt`. That of subwords joins on to the prompt as it is.
    pub fn decode_after(&self, prompt: &str, ids: &[u32]) -> String {
        if self.subwords.is_none() {
            return self.decode(ids);
        }
        let (prompt_ids, _) = self.encode_prompt(prompt);
        let whole = self.decode(&[&prompt_ids, ids].concat());
        let Some(rest) = whole.strip_prefix(&self.decode(&prompt_ids)) else { return self.decode(ids) };
        match rest.strip_prefix(' ') {
            Some(unspaced) if prompt.ends_with(' ') => unspaced.to_owned(),
            _ => rest.to_owned(),
        }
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

/// Whether a writer would put a space between these, as between `the cat` and `sat down`.
fn needs_space(before: &str, after: &str) -> bool {
    // Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese are written without spaces.
    let is_unspaced = |letter: char| matches!(letter, '\u{e00}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{2e80}'..='\u{9fff}' | '\u{20000}'..);
    let is_spaced_letter = |letter: char| letter.is_alphanumeric() && !is_unspaced(letter);
    let ends_word = composed(before).ends_with(|last| is_spaced_letter(last) || ".,;:!?)”".contains(last));
    ends_word && after.starts_with(is_spaced_letter)
}

impl SubwordIds {
    /// Does what [`Vocabulary::encode_text`] does, for one line. `cut` is only working memory.
    fn encode(
        &self,
        line: &str,
        starts_line: bool,
        cut: &mut Cut,
        ids: &mut Vec<u32>,
        mut unknown: impl FnMut(usize, &str),
    ) {
        self.subwords.cut(line, starts_line, cut);
        let start = ids.len();
        ids.extend(cut.ids.iter().map(|&id| self.ours.get(id as usize).copied().unwrap_or(Vocabulary::UNK)));
        if !ids[start..].contains(&Vocabulary::UNK) {
            return;
        }
        let mut lost = cut.lost.iter().peekable();
        for (at, &their_id) in cut.ids.iter().enumerate().filter(|&(at, _)| ids[start + at] == Vocabulary::UNK) {
            if let Some((_, text)) = lost.next_if(|&&(place, _)| place == at) {
                unknown(start + at, text);
            } else if let Some(piece) = self.missing_piece(their_id) {
                unknown(start + at, piece);
            }
        }
    }

    /// The spelling of a piece that has become `<unk>`, unless it is a literal unknown token, which is never spelled.
    fn missing_piece(&self, their_id: u32) -> Option<&str> {
        let piece = self.subwords.piece(their_id)?;
        let is_literal = Some(their_id) == self.subwords.unknown_id() || marker_id(piece) == Some(Vocabulary::UNK);
        (!is_literal).then_some(piece)
    }

    /// The text of one line's ids.
    fn decode(&self, line: &[u32]) -> String {
        let their_id = |&id: &u32| self.theirs.get(id as usize).copied().flatten();
        let runs = line.split(|id| their_id(id).is_none());
        let texts = runs.map(|run| self.subwords.decode(&run.iter().filter_map(their_id).collect::<Vec<_>>()));
        texts.collect::<Vec<_>>().join(MARKERS[Vocabulary::UNK as usize])
    }
}
