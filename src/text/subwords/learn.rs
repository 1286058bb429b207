//! Learns byte-level BPE, and writes it as a `tokenizer.json`. The library that runs such files has no trainer.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fancy_regex::Regex;
use foldhash::HashMap;
use serde_json::{Map, Value, json};

use super::{Definition, Subwords};
use crate::error::{Error, Result, ensure};
use crate::text::tokenizer::{MARKERS, composed};
use crate::threads;

/// The most text that merges are learnt from, which bounds memory. More would change only the rarest of them.
pub(crate) const SAMPLE_BYTES: usize = 32 << 20;
/// The entries that every vocabulary has: the markers and the bytes.
const BASE_SIZE: usize = MARKERS.len() + 256;
const LARGEST_DEFAULT_SIZE: usize = 1 << 15;
/// Longer words are learnt from in parts, so that merging in one stays cheap.
const MAX_WORD_BYTES: usize = 96;

/// Divides a line into the words that no token crosses: letters with their marks and the space or sign before them,
/// single digits, other signs, and whitespace. It is Qwen's pattern, for which the library has a fast path.
const WORD_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// A symbol below 256 is a byte, and any other is the result of a merge.
type Symbol = u32;
type Pair = (Symbol, Symbol);

/// Learns from `sample`, which stands for a text of `text_bytes`. The vocabulary gets up to `size` entries, markers
/// included, or else as many as suit the text. A pair must occur `min_count` times to be merged. `go_on`
/// is asked every so often.
pub(crate) fn learn_bpe(
    sample: &[String],
    text_bytes: u64,
    size: Option<usize>,
    min_count: u64,
    go_on: &mut dyn FnMut() -> Result<()>,
) -> Result<Subwords> {
    let size = size.unwrap_or_else(|| suitable_size(text_bytes));
    ensure!(size >= BASE_SIZE, "a BPE vocabulary has at least {BASE_SIZE} entries, the bytes and markers, not {size}");
    let merges = Learner::new(count_words(sample, go_on)?).learn(size - BASE_SIZE, min_count.max(2), go_on)?;
    Subwords::new(Definition::Json(definition(&merges).to_string())).map_err(Error::Invalid)
}

/// A token needs many examples to be learnt, so the vocabulary grows more slowly than the text.
fn suitable_size(text_bytes: u64) -> usize {
    (BASE_SIZE + 2 * text_bytes.isqrt() as usize).min(LARGEST_DEFAULT_SIZE)
}

fn count_words(sample: &[String], go_on: &mut dyn FnMut() -> Result<()>) -> Result<HashMap<Vec<u8>, u64>> {
    /// A thread counts this many blocks into a table of its own.
    const PART_BLOCKS: usize = 8;
    let pattern = Regex::new(WORD_PATTERN).expect("the pattern is well formed");
    let count_block = |mut counts: HashMap<Vec<u8>, u64>, block: &String| {
        for line in block.lines().filter(|line| !line.is_empty()) {
            let line = format!(" {}", composed(line));
            // The pattern gives up only on enormous runs of whitespace, which teach nothing.
            let words = pattern.find_iter(&line).map_while(Result::ok);
            for word in words.flat_map(|word| word.as_str().as_bytes().chunks(MAX_WORD_BYTES)) {
                match counts.get_mut(word) {
                    Some(count) => *count += 1,
                    None => drop(counts.insert(word.to_vec(), 1)),
                }
            }
        }
        counts
    };
    let count_part = |blocks: &[String]| blocks.iter().fold(HashMap::default(), count_block);
    let mut all = HashMap::default();
    for round in sample.chunks(PART_BLOCKS * threads::limit()) {
        for (word, count) in threads::map(round.chunks(PART_BLOCKS), count_part).into_iter().flatten() {
            *all.entry(word).or_default() += count;
        }
        go_on()?;
    }
    Ok(all)
}

struct Word {
    symbols: Vec<Symbol>,
    count: u64,
}

/// Where a pair of neighbours stands.
#[derive(Default)]
struct Occurrences {
    count: u64,
    /// The indices of the words that have had it.
    words: Vec<u32>,
}

struct Learner {
    words: Vec<Word>,
    pairs: HashMap<Pair, Occurrences>,
    /// The pairs that are not yet in the queue.
    new_pairs: Vec<Pair>,
}

impl Learner {
    fn new(counts: HashMap<Vec<u8>, u64>) -> Learner {
        let mut learner = Learner { words: Vec::new(), pairs: HashMap::default(), new_pairs: Vec::new() };
        for (index, (bytes, count)) in (0..).zip(counts) {
            let symbols: Vec<Symbol> = bytes.into_iter().map(Symbol::from).collect();
            for pair in symbols.windows(2) {
                learner.add((pair[0], pair[1]), index, count);
            }
            learner.words.push(Word { symbols, count });
        }
        learner
    }

    /// Merges the most frequent pair, up to `most` times. Ties go to the lower symbols, so no order of words matters.
    fn learn(mut self, most: usize, min_count: u64, go_on: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Pair>> {
        let mut merges = Vec::new();
        let mut queue = BinaryHeap::new();
        while merges.len() < most {
            let counted = self.new_pairs.drain(..).map(|pair| (self.pairs[&pair].count, Reverse(pair)));
            queue.extend(counted.filter(|&(count, _)| count >= min_count));
            let Some((queued_count, Reverse(pair))) = queue.pop() else { break };
            // Counts only fall once they are queued, so one that is out of date can wait for its true turn.
            if self.pairs[&pair].count < queued_count {
                self.new_pairs.push(pair);
                continue;
            }
            let merged = 256 + merges.len() as Symbol;
            let occurrences = self.pairs.get_mut(&pair).expect("a queued pair has been counted");
            for index in std::mem::take(&mut occurrences.words) {
                self.merge_in(index, pair, merged);
            }
            merges.push(pair);
            // The first merges touch the most words.
            if merges.len().is_multiple_of(1 + merges.len() / 16) {
                go_on()?;
            }
        }
        Ok(merges)
    }

    /// Replaces `pair` in one word, and moves the counts of its neighbours over to the `merged` symbol.
    fn merge_in(&mut self, index: u32, pair: Pair, merged: Symbol) {
        let count = self.words[index as usize].count;
        let mut symbols = std::mem::take(&mut self.words[index as usize].symbols);
        let mut at = 0;
        while at + 1 < symbols.len() {
            if (symbols[at], symbols[at + 1]) == pair {
                if let Some(&before) = symbols[..at].last() {
                    self.subtract((before, pair.0), count);
                    self.add((before, merged), index, count);
                }
                if let Some(&after) = symbols.get(at + 2) {
                    self.subtract((pair.1, after), count);
                    self.add((merged, after), index, count);
                }
                symbols[at] = merged;
                symbols.remove(at + 1);
            }
            at += 1;
        }
        self.words[index as usize].symbols = symbols;
    }

    fn add(&mut self, pair: Pair, word: u32, count: u64) {
        let occurrences = self.pairs.entry(pair).or_insert_with(|| {
            self.new_pairs.push(pair);
            Occurrences::default()
        });
        occurrences.count += count;
        if occurrences.words.last() != Some(&word) {
            occurrences.words.push(word);
        }
    }

    fn subtract(&mut self, pair: Pair, count: u64) {
        self.pairs.entry(pair).and_modify(|occurrences| occurrences.count -= count);
    }
}

/// The `tokenizer.json` of `merges`. It puts a space before each line, so that a word is the same token everywhere.
fn definition(merges: &[Pair]) -> Value {
    let mut pieces: Vec<String> = byte_characters().map(String::from).collect();
    for &(left, right) in merges {
        pieces.push([&pieces[left as usize][..], &pieces[right as usize]].concat());
    }
    let merges: Vec<_> =
        merges.iter().map(|&(left, right)| [&pieces[left as usize], &pieces[right as usize]]).collect();
    let vocab: Map<String, Value> = pieces.iter().cloned().zip((0..).map(|id: u32| id.into())).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let words = json!({"type": "Split", "pattern": {"Regex": WORD_PATTERN}, "behavior": "Isolated", "invert": false});
    json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Prepend", "prepend": " "}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}

/// How byte-level tokenizers write each byte: a visible character of Latin-1 as itself, and the others from U+0100 on.
fn byte_characters() -> impl Iterator<Item = char> {
    let mut stand_ins = '\u{100}'..;
    (0..=u8::MAX).filter_map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => Some(char::from(byte)),
        _ => stand_ins.next(),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::random::Rng;

    /// Counts every pair afresh before each merge.
    fn plain_merges(counts: &HashMap<Vec<u8>, u64>, most: usize) -> Vec<Pair> {
        let symbols = |word: &[u8]| word.iter().map(|&byte| Symbol::from(byte)).collect::<Vec<_>>();
        let mut words: Vec<_> = counts.iter().map(|(word, &count)| (symbols(word), count)).collect();
        let mut merges = Vec::new();
        for merged in (256..).take(most) {
            let mut pairs = BTreeMap::<Pair, u64>::new();
            for (word, count) in &words {
                for pair in word.windows(2) {
                    *pairs.entry((pair[0], pair[1])).or_default() += count;
                }
            }
            let Some((pair, 2..)) = pairs.into_iter().max_by_key(|&(pair, count)| (count, Reverse(pair))) else {
                break;
            };
            for (word, _) in &mut words {
                while let Some(at) = word.windows(2).position(|found| found == [pair.0, pair.1]) {
                    word.splice(at..at + 2, [merged]);
                }
            }
            merges.push(pair);
        }
        merges
    }

    #[test]
    fn merges_are_those_of_the_plain_algorithm() {
        let mut rng = Rng::new(1);
        for letters in [1, 2, 3, 5] {
            let mut counts = HashMap::default();
            for _ in 0..60 {
                let word: Vec<u8> = (0..rng.below(14)).map(|_| b'a' + rng.below(letters) as u8).collect();
                counts.insert(word, 1 + rng.below(3));
            }
            assert_eq!(Learner::new(counts.clone()).learn(80, 2, &mut || Ok(())).unwrap(), plain_merges(&counts, 80));
        }
    }
}
