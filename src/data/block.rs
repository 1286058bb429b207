//! The blocks of text that threads tokenize.

use std::collections::VecDeque;

use crate::text::Piece;

/// The work of one thread at a time.
pub(super) const BLOCK_BYTES: usize = 128 << 10;

/// Lines that end with LF. A long line may begin in one block and go on in the next, from a space.
pub(super) struct Block {
    pub text: String,
    pub starts_line: bool,
}

/// Adds `piece` to the last block, or to a new one if that is full. Returns how many bytes it has added.
pub(super) fn append(blocks: &mut VecDeque<Block>, piece: Piece) -> usize {
    let line_end = if piece.ends_line { "\n" } else { "" };
    match blocks.back_mut().filter(|block| block.text.len() < BLOCK_BYTES) {
        Some(block) => block.text.extend([piece.text, line_end]),
        None => {
            let mut text = String::with_capacity(BLOCK_BYTES + BLOCK_BYTES / 8);
            text.extend([piece.text, line_end]);
            blocks.push_back(Block { text, starts_line: piece.starts_line });
        }
    }
    piece.text.len() + line_end.len()
}
