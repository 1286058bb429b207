//! The blocks of text that threads tokenize.

use std::collections::VecDeque;

use crate::text::Piece;

/// The work of one thread at a time.
pub(super) const BLOCK_BYTES: usize = 128 << 10;

/// Lines that end with LF. A long line may begin in one block and go on in the next, from a space.
#[derive(Default)]
pub(super) struct Block {
    pub text: String,
    pub starts_line: bool,
    /// The lines that start a document, counted from 0.
    pub document_lines: Vec<usize>,
    pub lines: usize,
}

/// Adds `piece` to the last block, or to a new one if that is full. Returns how many bytes it has added.
pub(super) fn append(blocks: &mut VecDeque<Block>, piece: Piece) -> usize {
    let line_end = if piece.ends_line { "\n" } else { "" };
    if blocks.back().is_none_or(|block| block.text.len() >= BLOCK_BYTES) {
        let text = String::with_capacity(BLOCK_BYTES + BLOCK_BYTES / 8);
        blocks.push_back(Block { text, starts_line: piece.starts_line, ..Block::default() });
    }
    let block = blocks.back_mut().expect("there is one now");
    block.text.extend([piece.text, line_end]);
    block.document_lines.extend(piece.starts_document.then_some(block.lines));
    block.lines += usize::from(piece.ends_line);
    piece.text.len() + line_end.len()
}
