//! Where writers put spaces.

use super::tokenizer::composed;

/// Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese are written without spaces between words.
pub(crate) fn is_unspaced(letter: char) -> bool {
    matches!(letter, '\u{e00}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{2e80}'..='\u{9fff}' | '\u{20000}'..='\u{3ffff}')
}

/// Whether a writer would put a space between these, as between `the cat` and `sat down`.
pub(super) fn needs_space(before: &str, after: &str) -> bool {
    let is_spaced_letter = |letter: char| letter.is_alphanumeric() && !is_unspaced(letter);
    let ends_word = composed(before).ends_with(|last| is_spaced_letter(last) || ".,;:!?)”".contains(last));
    ends_word && after.starts_with(is_spaced_letter)
}

/// The words of `text`, with where each starts. Each letter of a script without spaces counts as one.
pub(crate) fn spoken_words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + text[end..].find(|letter: char| !letter.is_whitespace())?;
        let rest = &text[start..];
        let length = match rest.find(|letter: char| letter.is_whitespace() || is_unspaced(letter)) {
            Some(0) => rest.ceil_char_boundary(1),
            found => found.unwrap_or(rest.len()),
        };
        end = start + length;
        Some((start, &rest[..length]))
    })
}
