//! Reads an apostrophe or a quotation mark that the training text never had as the kind that it had.

use std::borrow::Cow;

use super::Vocabulary;

/// Each kind's marks, in the order in which they suit the start of a quotation, and then anywhere else.
const KINDS: [[&str; 2]; 2] = [["‘'’ʼ", "’'ʼ‘"], ["“\"„”", "”\"“„"]];

fn marks() -> impl Iterator<Item = char> {
    KINDS.into_iter().flat_map(|[opening, _]| opening.chars())
}

/// The marks that any of `words` has.
pub(super) fn among<'a>(words: impl Iterator<Item = &'a str>) -> String {
    let unusual: String = words.filter(|word| word.bytes().any(|byte| matches!(byte, b'"' | b'\'' | 0x80..))).collect();
    marks().filter(|&mark| unusual.contains(mark)).collect()
}

impl Vocabulary {
    pub(super) fn quotes(&self) -> &str {
        self.quotes.get_or_init(|| marks().filter(|&mark| self.has_seen(mark)).collect())
    }

    pub(in crate::text) fn with_known_quotes<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let is_ascii = text.is_ascii();
        let is_new =
            |mark: char| (mark.is_ascii() || !is_ascii) && text.contains(mark) && !self.quotes().contains(mark);
        if !marks().any(is_new) {
            return Cow::Borrowed(text);
        }
        let mut previous = ' ';
        let known = |character: char| {
            let opens = previous.is_whitespace() || "([{—“‘".contains(previous);
            previous = character;
            let kind = KINDS.iter().find(|kind| !character.is_ascii_alphanumeric() && kind[0].contains(character));
            let others = kind.filter(|_| !self.quotes().contains(character)).map(|kind| kind[usize::from(!opens)]);
            others.and_then(|marks| marks.chars().find(|&mark| self.quotes().contains(mark))).unwrap_or(character)
        };
        Cow::Owned(text.chars().map(known).collect())
    }
}
