//! Picks a twentieth of a text for validation.

use std::collections::VecDeque;

use super::block::Block;
use crate::text::{Piece, has_words};

/// It takes passages spread through the text, because the end of a book is its licence. Only if lines are too long
/// for that does it take the end.
///
/// Sizes are in characters other than whitespace, plus one a line, so that spacing does not change the choice.
#[derive(Default)]
pub(super) struct HeldOut {
    pub text: String,
    seen: usize,
    held: usize,
    in_passage: bool,
}

impl HeldOut {
    const ONE_IN: usize = 20;
    const PASSAGE: usize = 2000;
    const MOST: usize = 1_000_000;
    /// Less than this is not worth dividing a line for.
    const LEAST_FROM_THE_END: usize = 50;
    /// How much of the text's end must still be at hand when that is reached.
    pub const END_BYTES: usize = 5 * HeldOut::MOST;

    /// Whether `piece` goes to validation. Only whole lines do.
    pub fn takes(&mut self, piece: Piece) -> bool {
        let letters = piece.text.chars().filter(|letter| !letter.is_whitespace()).count();
        let size = letters + usize::from(piece.ends_line);
        self.seen += size;
        // Passages start as single lines and double, so that a short text has some too.
        let may_start = has_words(piece.text) && self.due() >= self.held.min(Self::PASSAGE);
        let fits = piece.starts_line && piece.ends_line && size <= self.due();
        self.in_passage = fits && (self.in_passage || may_start);
        if self.in_passage {
            self.held += size;
            self.text.extend([piece.text, "\n"]);
        }
        self.in_passage
    }

    /// If passages have given far too little, takes the rest from `blocks`, which are the end of the text.
    pub fn take_end(&mut self, blocks: &mut VecDeque<Block>) {
        let mut due = self.due();
        if due < Self::LEAST_FROM_THE_END.max(3 * self.held) {
            return;
        }
        // The cut is where a word ends, as early as the share allows. Chinese and Japanese have a full stop instead.
        let mut cut = None;
        'blocks: for (index, block) in blocks.iter().enumerate().rev() {
            let mut next = ' ';
            for (at, letter) in block.text.char_indices().rev() {
                if !letter.is_whitespace() {
                    if due < self.due() && (next.is_whitespace() || letter == '。') {
                        cut = Some((index, at + letter.len_utf8()));
                    }
                    let Some(rest) = due.checked_sub(1) else { break 'blocks };
                    due = rest;
                }
                next = letter;
            }
        }
        let Some((index, at)) = cut else { return };
        let mut end = blocks[index].text.split_off(at);
        end.extend(blocks.drain(index + 1..).map(|block| block.text));
        blocks[index].text.push('\n');
        self.text.push_str(end.trim_start());
    }

    /// How much more validation is owed for the text seen so far.
    fn due(&self) -> usize {
        (self.seen / Self::ONE_IN).min(Self::MOST) - self.held
    }
}
