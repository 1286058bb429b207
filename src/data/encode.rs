//! Turns a stream of text into a shard, on all cores and in one reading.
//!
//! Text comes in rounds of blocks. The blocks of a round are tokenized in parallel while the next round is read, and
//! are then appended in order, so the result does not depend on the number of threads.

use super::block::Block;
use super::corpus::Corpus;
use super::id_corpus;
use super::progress::Report;
use super::shard::writer::ShardWriter;
use super::shard::{SourceText, Split};
use crate::error::{Result, ensure};
use crate::text::{Encoded, LINE_END, Subwords, TextSize, Tokenizer, Unit, Vocabulary, WordTable, composed, learn_bpe};
use crate::threads;

/// A little under what is usual, so that a block's list of ids seldom has to grow.
const BYTES_PER_TOKEN: usize = 4;
/// This bit marks the id of a word that the shared table did not have when its block was tokenized.
const NEW_WORD: u32 = 1 << 31;
/// The most distinct words that are counted. It keeps ids clear of [`NEW_WORD`].
const MAX_DISTINCT_WORDS: usize = 1 << 30;

/// How a new vocabulary is chosen from a text.
#[derive(Clone, Copy)]
pub(super) struct Selection {
    pub tokenizer: Tokenizer,
    /// The most entries, markers included.
    pub max_vocab: Option<usize>,
    pub min_count: u64,
    pub trims_lines: bool,
}

/// What is known of the ids that have gone to a shard.
pub(super) struct Appended {
    shard: ShardWriter,
    source: SourceText,
    oov: u64,
    pub counts: Vec<u64>,
}

impl Appended {
    pub fn is_empty(&self) -> bool {
        self.source.size.words == 0
    }

    pub fn finish(self, vocabulary: &Vocabulary, new_ids: Option<&[u32]>) -> Result<Split> {
        self.shard.finish(vocabulary, new_ids, self.oov, self.source)
    }
}

/// Encodes `text` with a vocabulary that is given.
pub(super) fn encode(
    text: &mut Corpus,
    vocabulary: &Vocabulary,
    shard: ShardWriter,
    report: Report,
) -> Result<Appended> {
    let mut all = Appended { shard, source: SourceText::default(), oov: 0, counts: vec![0; vocabulary.len()] };
    let mut append = |encoded: &mut Encoded, document_lines: &[usize]| {
        all.source.size += encoded.size;
        all.source.spelling_logprob += encoded.spelling_logprob();
        all.oov += encoded.unknown.len() as u64;
        encoded.ids.iter().for_each(|&id| all.counts[id as usize] += 1);
        all.shard.append(&mut encoded.ids, document_lines)
    };
    if id_corpus::suit(&text.paths, vocabulary)? {
        text.finished_bytes = id_corpus::read(&text.paths, text.part, vocabulary, report, append)?;
        return Ok(all);
    }
    let tokenize = |_: &(), block: &Block| {
        let mut encoded = Encoded { ids: Vec::with_capacity(block.text.len() / BYTES_PER_TOKEN), ..Encoded::default() };
        vocabulary.encode_into(&block.text, block.starts_line, &mut encoded);
        encoded
    };
    for_each_block(text, &mut (), report, tokenize, |_, block, mut encoded| {
        append(&mut encoded, &block.document_lines)
    })?;
    all.source.opening = text.opening;
    Ok(all)
}

/// Encodes `text` with the vocabulary that `selection` takes from it, or with the pieces of `subwords`.
pub(super) fn count_and_encode(
    text: &mut Corpus,
    selection: Selection,
    subwords: Option<Subwords>,
    shard: ShardWriter,
    report: Report,
) -> Result<(Vocabulary, Split)> {
    let mut tokenizer = selection.tokenizer;
    let subwords = match subwords {
        Some(subwords) => {
            tokenizer.unit = Unit::File;
            subwords
        }
        None if tokenizer.unit == Unit::Bpe => {
            let (sample, text_bytes) = text.sample(report)?;
            let sample = threads::map(sample, |block| {
                let block = if selection.trims_lines {
                    block.lines().flat_map(|line| [line.trim(), "\n"]).collect()
                } else {
                    block
                };
                tokenizer.set_case(&block).into_owned()
            });
            learn_bpe(&sample, text_bytes, selection.max_vocab, selection.min_count, &mut || report(0))?
        }
        None => return count_words_and_encode(text, selection, shard, report),
    };
    let unranked = Vocabulary::of_subwords(subwords, tokenizer).trimming_lines(selection.trims_lines);
    let appended = encode(text, &unranked, shard, report)?;
    let (vocabulary, new_ids) = unranked.ranked(&appended.counts)?;
    let split = appended.finish(&vocabulary, Some(&new_ids))?;
    Ok((vocabulary, split))
}

fn count_words_and_encode(
    text: &mut Corpus,
    selection: Selection,
    mut shard: ShardWriter,
    report: Report,
) -> Result<(Vocabulary, Split)> {
    let tokenizer = selection.tokenizer;
    // Threads only read the table of words seen. After the first rounds few words are new, so little is left serial.
    let tokenize = |seen: &WordTable, block: &Block| {
        let mut ids = Vec::with_capacity(block.text.len() / BYTES_PER_TOKEN);
        let mut new_words = WordTable::with_capacity(0);
        // Words are composed only when they are not found, which is rare. Characters have to be before they are cut.
        let text = if tokenizer.unit == Unit::Chars { composed(&block.text) } else { block.text[..].into() };
        tokenizer.split(&text, block.starts_line, |tokens| {
            seen.look_up(tokens, |token, id| {
                ids.push(match id {
                    // A literal `</s>` must not end a line. Like a literal `<pad>`, it will be out of vocabulary.
                    Some(Vocabulary::EOS) => Vocabulary::PAD,
                    Some(id) => id,
                    None if token == LINE_END => Vocabulary::EOS,
                    None => NEW_WORD | new_words.intern(&composed(token)),
                });
            });
        });
        (ids, new_words, TextSize::with_free_spacing(&block.text))
    };
    let mut seen = Vocabulary::marker_table(0);
    let mut counts = Vec::new();
    let mut size = TextSize::default();
    for_each_block(text, &mut seen, report, tokenize, |seen, block, (mut ids, new_words, block_size)| {
        let shared_ids = seen.intern_all(new_words.words());
        ensure!(seen.len() <= MAX_DISTINCT_WORDS, "the text has more than {MAX_DISTINCT_WORDS} distinct words");
        counts.resize(seen.len(), 0);
        for id in &mut ids {
            if *id >= NEW_WORD {
                *id = shared_ids[(*id - NEW_WORD) as usize];
            }
            counts[*id as usize] += 1;
        }
        size += block_size;
        shard.append(&mut ids, &block.document_lines)
    })?;

    let (vocabulary, new_ids) =
        Vocabulary::from_counts(&seen, &counts, tokenizer, selection.min_count, selection.max_vocab)?;
    let unk = Vocabulary::UNK as usize;
    let is_left_out = |&id: &usize| id != unk && counts[id] > 0 && new_ids[id] == Vocabulary::UNK;
    let spell = |id: usize| counts[id] as f64 * f64::from(vocabulary.spelling_logprob(seen.word(id as u32)));
    let spellings = threads::map((0..seen.len()).filter(is_left_out), spell);
    let spelling_logprob = spellings.iter().fold(0.0, |sum, logprob| sum + logprob);
    for (word, &count) in seen.words().zip(&counts).skip(unk + 1) {
        let joint = vocabulary.joint_of_word(word);
        size -= TextSize { bytes: count * joint.bytes, words: count * joint.words };
    }
    let source = SourceText { size, spelling_logprob, opening: text.opening };
    // A literal `<unk>` in the text is not out of vocabulary.
    let oov = vocabulary.counts()[unk] - counts[unk];
    let split = shard.finish(&vocabulary, Some(&new_ids), oov, source)?;
    Ok((vocabulary, split))
}

/// Runs `tokenize` on the blocks in parallel, and `merge` on the results in order. Only `merge` changes `shared`.
fn for_each_block<Shared: Sync, Tokens: Send>(
    text: &mut Corpus,
    shared: &mut Shared,
    report: Report,
    tokenize: impl Fn(&Shared, &Block) -> Tokens + Sync,
    mut merge: impl FnMut(&mut Shared, &Block, Tokens) -> Result<()>,
) -> Result<()> {
    let mut round = text.next_round()?;
    while !round.is_empty() {
        let (next, tokenized) = threads::map_beside(&round, |block| tokenize(shared, block), || text.next_round());
        for (block, tokens) in round.iter().zip(tokenized) {
            merge(shared, block, tokens)?;
        }
        report(text.bytes_read())?;
        round = next?;
    }
    Ok(())
}
