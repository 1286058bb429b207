//! Picks a twentieth of a text for validation, of which training sees no copy.

use std::collections::VecDeque;

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::block::{Block, append};
use crate::text::{Piece, has_words};

/// A line, or a part of a long one, as the choice sees it.
pub(super) struct Line {
    /// Its characters other than whitespace, plus one for its end, so that spacing does not change the choice.
    pub size: usize,
    pub hash: u64,
    pub is_whole: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    Training,
    Validation,
    /// It is a copy of what validation has, and that is full.
    Neither,
}

/// It takes whole lines, in passages spread through the text, because the end of a book is its licence. A line that
/// comes again goes where it went the first time.
#[derive(Default)]
pub(super) struct Chooser {
    seen: usize,
    held: usize,
    /// How much of what was seen stood in lines that were too long to take.
    long_size: usize,
    in_passage: bool,
    /// The hashes of the lines that are held out, and of those that training has had while more could be.
    of_validation: HashSet<u64>,
    of_training: HashSet<u64>,
    /// The last few lines' sizes and hashes.
    recent: VecDeque<(usize, u64)>,
}

impl Chooser {
    const ONE_IN: usize = 20;
    const PASSAGE: usize = 2000;
    const MOST: usize = 1_000_000;
    /// Less than this is not worth dividing a line for.
    const LEAST_FROM_THE_END: usize = 50;
    /// Any text repeats lines shorter than this. Such a line is a copy only if those before it are too.
    const DISTINCTIVE: usize = 32;

    pub fn choose(&mut self, line: Line) -> Destination {
        self.seen += line.size;
        let hash = self.hash_in_context(&line);
        if hash.is_some_and(|hash| self.of_validation.contains(&hash)) {
            let has_room = self.held < Self::MOST.min(self.seen / 4);
            self.held += if has_room { line.size } else { 0 };
            return if has_room { Destination::Validation } else { Destination::Neither };
        }
        // Passages start as single lines and double, so that a short text has some too.
        let may_start = line.size > 1 && self.due() >= self.held.min(Self::PASSAGE);
        let fits = line.is_whole && line.size <= self.due();
        self.long_size += if fits { 0 } else { line.size };
        let is_new = hash.is_none_or(|hash| !self.of_training.contains(&hash));
        self.in_passage = fits && is_new && !self.is_over() && (self.in_passage || may_start);
        if self.in_passage {
            self.held += line.size;
            self.of_validation.extend(hash);
            return Destination::Validation;
        }
        self.of_training.extend(hash.filter(|_| !self.is_over()));
        Destination::Training
    }

    /// It is `None` for a blank line, and for the first few if they are short.
    fn hash_in_context(&mut self, line: &Line) -> Option<u64> {
        if line.size <= 1 || !line.is_whole {
            return None;
        }
        self.recent.truncate(Self::DISTINCTIVE);
        self.recent.push_front((line.size, line.hash));
        let mut so_far = (0, 0u64);
        self.recent.iter().find_map(|&(size, hash)| {
            so_far = (so_far.0 + size, xxh3_64_with_seed(&hash.to_le_bytes(), so_far.1));
            (so_far.0 >= Self::DISTINCTIVE).then_some(so_far.1)
        })
    }

    /// No passage is taken after this much text, which bounds the hashes.
    fn is_over(&self) -> bool {
        self.seen > (Self::ONE_IN + 1) * Self::MOST
    }

    /// How much more validation is owed for the text seen so far.
    fn due(&self) -> usize {
        self.owed(self.seen)
    }

    fn owed(&self, seen: usize) -> usize {
        (seen / Self::ONE_IN).min(Self::MOST).saturating_sub(self.held)
    }

    /// How much to take from the end of a text of which this much is `unseen`. That is nothing unless its lines were too
    /// long for passages. What passages lack because the text repeats itself cannot be had there either.
    pub fn owed_by_the_end(&self, unseen: usize) -> usize {
        let owed = self.owed(self.seen + unseen);
        let lacks_much =
            owed >= Self::LEAST_FROM_THE_END.max(3 * self.held) || owed > (2 * Self::PASSAGE).max(self.held / 2);
        if lacks_much && (self.long_size + unseen >= self.seen / 2 || self.held == 0) { owed } else { 0 }
    }
}

/// The text that is held out.
#[derive(Default)]
pub(super) struct HeldOut {
    chooser: Chooser,
    pub blocks: VecDeque<Block>,
    /// Whether a document has started since training, and since validation, last got a line.
    new_document: [bool; 2],
}

impl HeldOut {
    /// How much of the text's end must still be at hand when that is reached.
    pub const END_BYTES: usize = 5 * Chooser::MOST;

    /// Returns `piece` if it goes to training.
    pub fn pass_on<'a>(&mut self, piece: Piece<'a>) -> Option<Piece<'a>> {
        let letters = piece.text.chars().filter(|letter| !letter.is_whitespace()).count();
        let is_whole = piece.starts_line && piece.ends_line;
        let hash = xxh3_64_with_seed(piece.text.trim().as_bytes(), 0);
        let destination = self.chooser.choose(Line { size: letters + usize::from(piece.ends_line), hash, is_whole });
        self.new_document.iter_mut().for_each(|is_new| *is_new |= piece.starts_document);
        let mut for_split =
            |split: usize| Piece { starts_document: std::mem::take(&mut self.new_document[split]), ..piece };
        match destination {
            Destination::Training => return Some(for_split(0)),
            Destination::Validation => _ = append(&mut self.blocks, for_split(1)),
            Destination::Neither => {}
        }
        None
    }

    /// If passages have given far too little, takes the rest from `blocks`, which are the end of the text.
    pub fn take_end(&mut self, blocks: &mut VecDeque<Block>) {
        let Some((index, at)) = find_cut(blocks, self.chooser.owed_by_the_end(0)) else { return };
        let mut end = blocks[index].text.split_off(at);
        end.extend(blocks.drain(index + 1..).map(|block| block.text));
        blocks[index].text.push('\n');
        for line in end.lines().map(str::trim).filter(|line| line.len() >= Chooser::LEAST_FROM_THE_END) {
            for block in blocks.iter_mut().filter(|block| block.text.contains(line)) {
                let rest = block.text.replace(line, "");
                // A text that is one phrase over and over must keep something to train on.
                if has_words(&rest) && 2 * rest.len() > block.text.len() {
                    block.text = rest;
                }
            }
        }
        Piece::all_of(end.trim_start()).for_each(|piece| _ = append(&mut self.blocks, piece));
    }
}

/// Returns the block and the place in it after which up to `size` characters are left. That is where a word ends, as
/// early as can be, unless that would leave less than half. Chinese and Japanese have a full stop instead.
fn find_cut(blocks: &VecDeque<Block>, size: usize) -> Option<(usize, usize)> {
    let backwards = blocks.iter().enumerate().rev().flat_map(|(index, block)| {
        let nexts = [' '].into_iter().chain(block.text.chars().rev());
        block.text.char_indices().rev().zip(nexts).map(move |((at, letter), next)| (index, at, letter, next))
    });
    let letters = backwards.filter(|&(_, _, letter, _)| !letter.is_whitespace());
    let (mut anywhere, mut after_word) = (None, None);
    for (left, (index, at, letter, next)) in letters.take(size + 1).enumerate().skip(1) {
        anywhere = Some((index, at + letter.len_utf8()));
        if 2 * left >= size && (next.is_whitespace() || letter == '。') {
            after_word = anywhere;
        }
    }
    after_word.or(anywhere)
}
