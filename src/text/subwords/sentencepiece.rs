//! A SentencePiece model. A library parses it, normalises and decodes. The two usual searches are here, because the
//! library's try every piece at every position, and so cut only tens of kilobytes a second.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::HashMap;
use sentencepiece_rs::{ModelType, Piece, PieceType, SentencePieceProcessor};

use super::cut::{Cut, Cutter};

/// How much less than the rarest piece an unknown character scores, as in SentencePiece.
const UNKNOWN_PENALTY: f32 = 10.0;

pub(super) struct SentencePiece {
    processor: SentencePieceProcessor,
    trie: Trie,
    search: Search,
    unknown_score: f32,
    /// Each byte's piece, to spell what no other piece does. It is empty if the model has none.
    byte_ids: Vec<u32>,
}

enum Search {
    Unigram,
    Bpe,
    /// Models of words or characters, and BPE with pieces switched off, are rare and are left to the library.
    Library,
}

/// Some bytes of the normalised line, and their piece if they have one.
type Span = (Range<usize>, Option<u32>);

impl SentencePiece {
    pub fn new(model: &[u8]) -> sentencepiece_rs::Result<SentencePiece> {
        let processor = SentencePieceProcessor::from_serialized_model(model)?;
        let pieces = processor.model().pieces();
        let mut trie = Trie { children: HashMap::default(), ids: vec![None] };
        for (id, piece) in (0..).zip(pieces) {
            if matches!(piece.kind, PieceType::Normal | PieceType::UserDefined) {
                trie.insert(&piece.piece, id);
            }
        }
        let search = match processor.model().model_type() {
            ModelType::Unigram => Search::Unigram,
            ModelType::Bpe if pieces.iter().all(|piece| piece.kind != PieceType::Unused) => Search::Bpe,
            ModelType::Bpe | ModelType::Word | ModelType::Char => Search::Library,
        };
        let scores = pieces.iter().filter(|piece| piece.kind == PieceType::Normal).map(|piece| piece.score);
        let unknown_score = scores.reduce(f32::min).unwrap_or(0.0) - UNKNOWN_PENALTY;
        let byte_id = |byte: u8| {
            let id = processor.model().try_piece_to_id(&format!("<0x{byte:02X}>"))?;
            processor.model().is_byte(id).then_some(id as u32)
        };
        let byte_ids = (0..=u8::MAX).map(byte_id).collect::<Option<_>>().unwrap_or_default();
        Ok(SentencePiece { processor, trie, search, unknown_score, byte_ids })
    }

    fn entry(&self, id: u32) -> &Piece {
        &self.processor.model().pieces()[id as usize]
    }

    /// The cut whose pieces' scores have the highest sum, by Viterbi's algorithm. Sums are in f32, and ties go to the
    /// earlier start, as in SentencePiece.
    fn likeliest_cut(&self, text: &str) -> Vec<Span> {
        #[derive(Clone, Copy)]
        struct Path {
            score: f32,
            last_start: usize,
            last_id: Option<u32>,
        }
        let mut best_ending_at: Vec<Option<Path>> = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            let so_far = best_ending_at[start].map_or(0.0, |path| path.score);
            let mut offer = |length: usize, score: f32, last_id: Option<u32>| {
                let best = &mut best_ending_at[start + length];
                if best.is_none_or(|best| so_far + score > best.score) {
                    *best = Some(Path { score: so_far + score, last_start: start, last_id });
                }
            };
            let mut is_known = false;
            for (length, id) in self.trie.prefixes(&text[start..]) {
                let entry = self.entry(id);
                // A symbol that the user defined scores above any other way to spell it.
                let score = if entry.kind == PieceType::UserDefined { 0.1 * (length - 1) as f32 } else { entry.score };
                offer(length, score, Some(id));
                is_known |= length == character.len_utf8();
            }
            if !is_known {
                offer(character.len_utf8(), self.unknown_score, None);
            }
        }
        let mut spans = Vec::new();
        let mut end = text.len();
        while let Some(path) = best_ending_at[end] {
            spans.push((path.last_start..end, path.last_id));
            end = path.last_start;
        }
        spans.reverse();
        spans
    }

    /// Starts from characters, and keeps joining the two neighbours that make the piece of the highest score.
    fn merged_cut(&self, text: &str) -> Vec<Span> {
        // A symbol is known by the byte at which it starts. `ends` is 0 wherever none does.
        let mut ends = vec![0; text.len() + 1];
        let mut previous = vec![None; text.len() + 1];
        let mut is_frozen = vec![false; text.len() + 1];
        let mut start = 0;
        while let Some(character) = text[start..].chars().next() {
            let prefixes = self.trie.prefixes(&text[start..]);
            let user_symbol = prefixes.filter(|&(_, id)| self.entry(id).kind == PieceType::UserDefined).last();
            is_frozen[start] = user_symbol.is_some();
            ends[start] = start + user_symbol.map_or(character.len_utf8(), |(length, _)| length);
            previous[ends[start]] = Some(start);
            start = ends[start];
        }

        let merge_at = |start: usize, ends: &[usize]| {
            let middle = ends[start];
            let end = ends[middle];
            if end == 0 || is_frozen[start] || is_frozen[middle] {
                return None;
            }
            let id = self.trie.id(&text[start..end])?;
            Some((Score(self.entry(id).score), Reverse(start), end))
        };
        let starts = (0..text.len()).filter(|&start| ends[start] != 0);
        let mut merges: BinaryHeap<_> = starts.filter_map(|start| merge_at(start, &ends)).collect();
        while let Some((_, Reverse(start), end)) = merges.pop() {
            let middle = ends[start];
            // Either symbol may have gone into another merge meanwhile.
            if middle == 0 || ends[middle] != end {
                continue;
            }
            ends[start] = end;
            ends[middle] = 0;
            previous[end] = Some(start);
            merges.extend(previous[start].and_then(|before| merge_at(before, &ends)));
            merges.extend(merge_at(start, &ends));
        }
        let symbols = (0..text.len()).filter(|&start| ends[start] != 0).map(|start| start..ends[start]);
        symbols.map(|bytes| (bytes.clone(), self.trie.id(&text[bytes]))).collect()
    }

    /// Unknown text becomes bytes if the model has them. Otherwise a run of it is one token.
    fn push(&self, text: &str, id: Option<u32>, cut: &mut Cut) {
        match (id, cut.lost.last_mut()) {
            (Some(id), _) => cut.ids.push(id),
            (None, _) if !self.byte_ids.is_empty() => {
                cut.ids.extend(text.bytes().map(|byte| self.byte_ids[usize::from(byte)]));
            }
            (None, Some((at, lost))) if *at + 1 == cut.ids.len() => lost.push_str(text),
            (None, _) => {
                cut.lost.push((cut.ids.len(), text.to_owned()));
                cut.ids.push(self.processor.unk_id() as u32);
            }
        }
    }

    fn try_cut(&self, line: &str, cut: &mut Cut) -> sentencepiece_rs::Result<()> {
        let search = match self.search {
            Search::Unigram => SentencePiece::likeliest_cut,
            Search::Bpe => SentencePiece::merged_cut,
            Search::Library => {
                for piece in self.processor.encode(line)? {
                    let id = self.processor.piece_to_id(&piece);
                    self.push(&piece, (id != self.processor.unk_id()).then_some(id as u32), cut);
                }
                return Ok(());
            }
        };
        let text = self.processor.normalize(line)?;
        for (bytes, id) in search(self, &text) {
            self.push(&text[bytes], id, cut);
        }
        Ok(())
    }
}

impl Cutter for SentencePiece {
    fn pieces(&self) -> Vec<Option<String>> {
        self.processor.model().pieces().iter().map(|entry| Some(entry.piece.clone())).collect()
    }

    fn unknown_id(&self) -> Option<u32> {
        Some(self.processor.unk_id() as u32)
    }

    fn is_special(&self, id: u32) -> bool {
        self.processor.model().is_control(id as usize)
    }

    fn cut(&self, line: &str, cut: &mut Cut) {
        if self.try_cut(line, cut).is_err() {
            cut.fail(line);
        }
    }

    fn decode(&self, ids: &[u32]) -> String {
        let ids: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
        self.processor.decode_ids(&ids).unwrap_or_else(|_| char::REPLACEMENT_CHARACTER.into())
    }
}

/// The pieces, character by character. Node 0 is the root.
struct Trie {
    children: HashMap<(u32, char), u32>,
    /// For each node, the piece that ends there.
    ids: Vec<Option<u32>>,
}

impl Trie {
    fn insert(&mut self, piece: &str, id: u32) {
        let mut node = 0;
        for character in piece.chars() {
            node = *self.children.entry((node, character)).or_insert_with(|| {
                self.ids.push(None);
                self.ids.len() as u32 - 1
            });
        }
        self.ids[node as usize] = Some(id);
    }

    fn id(&self, piece: &str) -> Option<u32> {
        let node = piece.chars().try_fold(0, |node, character| self.children.get(&(node, character)).copied())?;
        self.ids[node as usize]
    }

    /// The length in bytes and the id of each piece that starts `text`, shortest first.
    fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        let nodes = text.char_indices().scan(0, |node, (at, character)| {
            *node = *self.children.get(&(*node, character))?;
            Some((at + character.len_utf8(), *node))
        });
        nodes.filter_map(|(length, node)| Some((length, self.ids[node as usize]?)))
    }
}

/// A score that a heap can order.
#[derive(PartialEq)]
struct Score(f32);

impl Eq for Score {}

impl Ord for Score {
    fn cmp(&self, other: &Score) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Score {
    fn partial_cmp(&self, other: &Score) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
