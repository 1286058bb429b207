//! Warns of a text that the vocabulary does not fit.

use crate::cli::output::{grouped, note};

/// A rare name is no cause for a warning; the wrong case or language is.
const WARNING_SHARE: f64 = 0.2;

/// Warns if many of `words` are `unknown`, and says whether it did.
pub(super) fn warn_if_many(unknown: u64, words: u64) -> bool {
    warn_with_advice(unknown, words, "are case and punctuation as in the text that it was made from?")
}

pub(super) fn warn_with_advice(unknown: u64, words: u64, advice: &str) -> bool {
    let is_many = unknown as f64 > WARNING_SHARE * words as f64;
    if is_many {
        note(format_args!(
            "warning: {} of {} words are not in the vocabulary, and are read as <unk>; {advice}",
            grouped(unknown),
            grouped(words)
        ));
    }
    is_many
}
