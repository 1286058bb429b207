//! From a vocabulary's ids to text.

use super::{SubwordIds, Vocabulary};
use crate::text::tokenizer::{MARKERS, Unit};

impl Vocabulary {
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

    /// The text that `id` adds in the middle of a line, with any space before it.
    pub(crate) fn added_text(&self, id: u32) -> String {
        if self.subwords.is_none() {
            let space = if self.tokenizer.unit == Unit::Chars { "" } else { " " };
            return [space, self.table.word(id)].concat();
        }
        let mut anchor = Vec::new();
        self.cut_into("a", true, &mut anchor, |_, _| {});
        self.decode_after(&anchor, &[id])
    }

    /// The subwords that could follow `before` in place of `last`, and that spell all of those and more.
    pub(crate) fn longer_than(&self, before: &[u32], last: &[u32]) -> Vec<u32> {
        if self.subwords.is_none() || last.iter().any(|&id| id <= Self::UNK) {
            return Vec::new();
        }
        let pieces = last.iter().map(|&id| self.table.word(id)).enumerate();
        // WordPiece marks all pieces of a word but the first.
        let start: String =
            pieces.map(|(at, piece)| piece.strip_prefix("##").filter(|_| at > 0).unwrap_or(piece)).collect();
        let before = &before[before.len().saturating_sub(1)..];
        let text = self.decode_after(before, last);
        let alike =
            (0..).zip(self.table.words()).filter(|(_, piece)| piece.len() > start.len() && piece.starts_with(&start));
        alike.map(|(id, _)| id).filter(|&id| self.decode_after(before, &[id]).starts_with(&text)).collect()
    }

    /// The text that `ids` add to that of `before`. Only subwords bring their own space.
    pub(crate) fn decode_after(&self, before: &[u32], ids: &[u32]) -> String {
        let added = |_| Some(self.decode(&[before, ids].concat()).strip_prefix(&self.decode(before))?.to_owned());
        self.subwords().and_then(added).unwrap_or_else(|| self.decode(ids))
    }
}

impl SubwordIds {
    /// The text of one line's ids.
    fn decode(&self, line: &[u32]) -> String {
        let their_id = |&id: &u32| self.theirs.get(id as usize).copied().flatten();
        let runs = line.split(|id| their_id(id).is_none());
        let texts = runs.map(|run| self.subwords.decode(&run.iter().filter_map(their_id).collect::<Vec<_>>()));
        texts.collect::<Vec<_>>().join(MARKERS[Vocabulary::UNK as usize])
    }
}
