//! What a subword tokenizer has to do, and what it makes of a line.

/// The most ids that a tokenizer may have.
pub(super) const MAX_PIECES: usize = 1 << 22;

/// What the two kinds of tokenizer have in common.
pub(super) trait Cutter: Send + Sync {
    /// Each id's piece as the tokenizer spells it, or `None` for an id that is unused.
    fn pieces(&self) -> Vec<Option<String>>;
    /// The id that stands for text which has no piece.
    fn unknown_id(&self) -> Option<u32>;
    /// Whether `id` marks something, as `<|endoftext|>` does, and stands for no text.
    fn is_special(&self, id: u32) -> bool;
    fn cut(&self, line: &str, cut: &mut Cut);
    fn decode(&self, ids: &[u32]) -> String;
}

/// The tokens of a line.
#[derive(Default)]
pub(in crate::text) struct Cut {
    pub ids: Vec<u32>,
    /// The text behind unknown tokens, each with its place in `ids`, in order.
    pub lost: Vec<(usize, String)>,
}

impl Cut {
    /// It is no id of any tokenizer, so a vocabulary reads it as `<unk>`.
    const NO_ID: u32 = u32::MAX;

    /// Adds one unknown token for `text`, to which the tokenizer has given none, so that it still has a probability.
    pub(super) fn push_lost(&mut self, text: String) {
        self.lost.push((self.ids.len(), text));
        self.ids.push(Cut::NO_ID);
    }

    /// Appends the tokens of `other`, but for its first `skipped`.
    pub(super) fn append(&mut self, other: Cut, skipped: usize) {
        let lost = other.lost.into_iter().filter(|&(at, _)| at >= skipped);
        self.lost.extend(lost.map(|(at, text)| (self.ids.len() + at - skipped, text)));
        self.ids.extend(&other.ids[skipped..]);
    }

    /// Makes all of `line` one unknown token, when the tokenizer has failed on it.
    pub(super) fn fail(&mut self, line: &str) {
        *self = Cut::default();
        self.push_lost(line.to_owned());
    }
}
