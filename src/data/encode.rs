//! Turns a stream of text into a shard, on all cores and in one reading.
//!
//! Text comes in rounds of blocks. The blocks of a round are tokenized in parallel while the next round is read, and
//! are then appended in order, so the result does not depend on the number of threads.

use super::block::Block;
use super::corpus::Corpus;
use super::shard::writer::ShardWriter;
use super::shard::{SourceText, Split};
use crate::error::{Result, ensure};
use crate::text::{LINE_END, Subwords, TextSize, Tokenizer, Unit, Vocabulary, WordTable, composed, learn_bpe};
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
}

/// Encodes `text` with a vocabulary that is given. `report` is told how many bytes have been read.
pub(super) fn encode(
    text: &mut Corpus,
    vocabulary: &Vocabulary,
    mut shard: ShardWriter,
    report: &mut dyn FnMut(u64),
) -> Result<Split> {
    let (source, oov) = encode_blocks(text, vocabulary, report, |ids| shard.append(ids))?;
    shard.finish(vocabulary, None, oov, source)
}

/// Encodes `text` with the vocabulary that `selection` takes from it, or with the pieces of `subwords`.
pub(super) fn count_and_encode(
    text: &mut Corpus,
    selection: Selection,
    subwords: Option<Subwords>,
    mut shard: ShardWriter,
    report: &mut dyn FnMut(u64),
) -> Result<(Vocabulary, Split)> {
    let mut tokenizer = selection.tokenizer;
    let subwords = match subwords {
        Some(subwords) => {
            tokenizer.unit = Unit::File;
            subwords
        }
        None if tokenizer.unit == Unit::Bpe => {
            let (sample, text_bytes) = text.sample()?;
            let sample = threads::map(sample, |block| tokenizer.set_case(&block).into_owned());
            learn_bpe(&sample, text_bytes, selection.max_vocab, selection.min_count)?
        }
        None => return count_words_and_encode(text, selection, shard, report),
    };
    let unranked = Vocabulary::of_subwords(subwords, tokenizer);
    let mut counts = vec![0; unranked.len()];
    let (source, oov) = encode_blocks(text, &unranked, report, |ids| {
        for &id in ids {
            counts[id as usize] += 1;
        }
        shard.append(ids)
    })?;
    let (vocabulary, new_ids) = unranked.ranked(&counts)?;
    let split = shard.finish(&vocabulary, Some(&new_ids), oov, source)?;
    Ok((vocabulary, split))
}

/// Hands the ids of `text` to `append`, in order. Returns what they do not show, and how many tokens were unknown.
fn encode_blocks(
    text: &mut Corpus,
    vocabulary: &Vocabulary,
    report: &mut dyn FnMut(u64),
    mut append: impl FnMut(&[u32]) -> Result<()>,
) -> Result<(SourceText, u64)> {
    let tokenize = |_: &(), block: &Block| {
        let mut ids = Vec::with_capacity(block.text.len() / BYTES_PER_TOKEN);
        let mut source = SourceText { size: TextSize::of(&block.text), ..SourceText::default() };
        let mut oov = 0;
        vocabulary.encode_text(&block.text, block.starts_line, &mut ids, |_, word| {
            source.spelling_logprob += f64::from(vocabulary.spelling_logprob(word));
            oov += 1;
        });
        (ids, source, oov)
    };
    let mut total = SourceText::default();
    let mut total_oov = 0;
    for_each_block(text, &mut (), report, tokenize, |_, (ids, source, oov)| {
        total.size += source.size;
        total.spelling_logprob += source.spelling_logprob;
        total_oov += oov;
        append(&ids)
    })?;
    Ok((SourceText { opening: text.opening, ..total }, total_oov))
}

fn count_words_and_encode(
    text: &mut Corpus,
    selection: Selection,
    mut shard: ShardWriter,
    report: &mut dyn FnMut(u64),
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
        (ids, new_words, TextSize::of(&block.text))
    };
    let mut seen = Vocabulary::marker_table(0);
    let mut counts = Vec::new();
    let mut size = TextSize::default();
    for_each_block(text, &mut seen, report, tokenize, |seen, (mut ids, new_words, block_size)| {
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
        shard.append(&ids)
    })?;

    let (vocabulary, new_ids) =
        Vocabulary::from_counts(&seen, &counts, tokenizer, selection.min_count, selection.max_vocab)?;
    let unk = Vocabulary::UNK as usize;
    let is_left_out = |&id: &usize| id != unk && counts[id] > 0 && new_ids[id] == Vocabulary::UNK;
    let spell = |id: usize| counts[id] as f64 * f64::from(vocabulary.spelling_logprob(seen.word(id as u32)));
    let spellings = threads::map((0..seen.len()).filter(is_left_out), spell);
    let spelling_logprob = spellings.iter().fold(0.0, |sum, logprob| sum + logprob);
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
    report: &mut dyn FnMut(u64),
    tokenize: impl Fn(&Shared, &Block) -> Tokens + Sync,
    mut merge: impl FnMut(&mut Shared, Tokens) -> Result<()>,
) -> Result<()> {
    let mut round = text.next_round()?;
    while !round.is_empty() {
        let (next, tokenized) = threads::map_beside(&round, |block| tokenize(shared, block), || text.next_round());
        for tokens in tokenized {
            merge(shared, tokens)?;
        }
        report(text.bytes_read());
        round = next?;
    }
    Ok(())
}
