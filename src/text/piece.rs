//! Lines of any length, in pieces of a bounded size.

use std::iter;

/// A line longer than this goes in pieces of about this size.
pub(super) const PIECE_BYTES: usize = 64 << 10;

/// A whole line, or a part of a long one. Every part but the first starts with whitespace, so no word is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece<'a> {
    /// It holds no line break.
    pub text: &'a str,
    pub starts_line: bool,
    pub ends_line: bool,
    /// Whether it is the first of a record, which nothing before it bears on.
    pub starts_document: bool,
}

impl<'a> Piece<'a> {
    pub fn whole(line: &'a str) -> Piece<'a> {
        Piece { text: line, starts_line: true, ends_line: true, starts_document: false }
    }

    /// The pieces of the lines of `text`. A line break at its end starts no further line, and an empty text is one
    /// line.
    pub fn all_of(text: &'a str) -> impl Iterator<Item = Piece<'a>> {
        let lines = text.strip_suffix('\n').unwrap_or(text).split('\n');
        lines.flat_map(|line| Piece::of_line(line.trim_end_matches('\r')))
    }

    fn of_line(line: &'a str) -> impl Iterator<Item = Piece<'a>> {
        let mut unread = Some(line);
        iter::from_fn(move || {
            let rest = unread?;
            let mut windows = (PIECE_BYTES..rest.len()).step_by(PIECE_BYTES);
            let cut = windows.find_map(|end| {
                let start = end - PIECE_BYTES;
                Some(start + last_cut(&rest.as_bytes()[start..end])?)
            });
            let text = &rest[..cut.unwrap_or(rest.len())];
            unread = cut.map(|cut| &rest[cut..]);
            Some(Piece {
                text,
                starts_line: rest.len() == line.len(),
                ends_line: cut.is_none(),
                starts_document: false,
            })
        })
    }

    /// The piece without a `<s>` that opens the line and a `</s>` that closes it. Corpora made for other toolkits spell
    /// them out, and they say no more than the line's own ends do.
    pub fn without_markers(self) -> Piece<'a> {
        let mut text = self.text;
        if self.starts_line {
            // Files that were concatenated bring their byte-order marks along.
            text = text.trim_start_matches('\u{feff}');
            let opened = text.trim_start().strip_prefix("<s>");
            let opened = opened.filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace));
            text = opened.map_or(text, str::trim_start);
        }
        if self.ends_line {
            text = before_closing_marker(text).unwrap_or(text);
        }
        Piece { text, ..self }
    }

    /// Whether the last word is a `</s>`.
    pub fn has_closing_marker(self) -> bool {
        before_closing_marker(self.text).is_some()
    }
}

fn before_closing_marker(text: &str) -> Option<&str> {
    let rest = text.trim_end().strip_suffix("</s>")?;
    (rest.is_empty() || rest.ends_with(char::is_whitespace)).then(|| rest.trim_end())
}

/// The last place where a word of `text` ends and whitespace parts it from another. Tokenizers cut there anyway.
pub(super) fn last_cut(text: &[u8]) -> Option<usize> {
    let last_word = text.trim_ascii_end().iter().rposition(u8::is_ascii_whitespace)?;
    let cut = text[..last_word].trim_ascii_end().len();
    (cut > 0).then_some(cut)
}

/// The lines of `text`, each with whether an LF has ended it. It is `split_inclusive`, with a vectorised search.
pub(super) fn split_lines(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let mut rest = text;
    iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let end = memchr::memchr(b'\n', rest.as_bytes());
        let line = &rest[..end.unwrap_or(rest.len())];
        rest = end.map_or("", |end| &rest[end + 1..]);
        Some((line, end.is_some()))
    })
}

pub(crate) fn has_words(text: &str) -> bool {
    !text.trim_start().is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_markers_that_stand_alone_at_the_ends_are_dropped() {
        for (line, expected) in [
            ("<s> a line </s>", "a line"),
            ("\u{feff} <s>\ta line\t</s> ", "a line"),
            ("a line </s>", "a line"),
            ("<s> </s>", ""),
            ("<s>", ""),
            ("  a </s> <s> b ", "  a </s> <s> b "),
            ("<s>struck out</s>", "<s>struck out</s>"),
        ] {
            assert_eq!(Piece::whole(line).without_markers().text, expected);
        }
        let middle = Piece { text: " <s> a </s>", starts_line: false, ends_line: false, starts_document: false };
        assert_eq!(middle.without_markers(), middle);
    }

    #[test]
    fn pieces_join_to_their_text_and_divide_no_word() {
        let long_word = "é".repeat(PIECE_BYTES);
        let text = format!("\n{}{long_word} and on\r\nlast", "some  words ".repeat(20_000));
        let mut joined = String::new();
        for piece in Piece::all_of(&text) {
            assert_eq!(piece.starts_line, joined.is_empty() || joined.ends_with('\n'));
            assert!(piece.starts_line || piece.text.starts_with(' '));
            assert!(piece.text.len() <= PIECE_BYTES || piece.text.contains(&long_word));
            joined.extend([piece.text, if piece.ends_line { "\n" } else { "" }]);
        }
        assert!(joined == text.replace('\r', "") + "\n");
    }
}
