//! What a decoder charges for a word that is not finished: a guess at its cost that needs no context.
//!
//! Each token costs its frequency in the training text. The last may yet grow, so it costs that of all tokens that start
//! with it. In a vocabulary of words those include the unknown ones, by their spelling.

use std::sync::Arc;

use super::tokenizer::composed;
use super::vocabulary::Vocabulary;

pub(crate) struct LookAhead {
    vocabulary: Arc<Vocabulary>,
    /// The ids in the order of their words, which puts those with a common start together.
    sorted: Vec<u32>,
    /// For each place in `sorted`, and for its end, the share of the text that the words before it have.
    shares_before: Vec<f64>,
    total_count: f64,
    unknown_share: f64,
}

impl LookAhead {
    pub fn new(vocabulary: Arc<Vocabulary>) -> LookAhead {
        let counts = vocabulary.counts();
        let mut sorted: Vec<u32> = (Vocabulary::UNK + 1..vocabulary.len() as u32).collect();
        sorted.sort_unstable_by_key(|&id| vocabulary.word(id));
        // By Good and Turing's rule, new words are as frequent as those that were seen once.
        let seen_once = counts.iter().filter(|&&count| count == 1).count();
        let unknown_count = smoothed(counts[Vocabulary::UNK as usize]) + seen_once as f64;
        let mut counts_before = vec![0.0];
        let mut total_count = 0.0;
        for &id in &sorted {
            total_count += smoothed(counts[id as usize]);
            counts_before.push(total_count);
        }
        total_count += unknown_count;
        let shares_before = counts_before.iter().map(|count| count / total_count).collect();
        LookAhead { unknown_share: unknown_count / total_count, vocabulary, sorted, shares_before, total_count }
    }

    /// Returns about the natural-log probability that a word starts with `letters`.
    pub fn logprob(&self, letters: &str) -> f32 {
        let vocabulary = &self.vocabulary;
        let mut ids = Vec::new();
        let mut unknown_words = Vec::new();
        vocabulary.cut_into(&vocabulary.with_known_quotes(letters), true, &mut ids, |at, word| {
            unknown_words.push((at, composed(word).into_owned()));
        });
        let Some((&last, finished)) = ids.split_last() else { return 0.0 };
        let unknown_last = unknown_words.pop_if(|(at, _)| *at == finished.len());
        let start = unknown_last.as_ref().map(|(_, word)| word.as_str()).or(vocabulary.word(last)).unwrap_or_default();

        let of_tokens = finished.iter().map(|&id| (smoothed(vocabulary.counts()[id as usize]) / self.total_count).ln());
        let of_spellings = unknown_words.iter().map(|(_, word)| f64::from(vocabulary.spelling_logprob(word)));
        (of_tokens.chain(of_spellings).sum::<f64>() + self.starting_with(start)) as f32
    }

    /// Returns the logarithm of the share of tokens that start with `start`.
    fn starting_with(&self, start: &str) -> f64 {
        let word = |&id: &u32| self.vocabulary.word(id).unwrap_or_default();
        let first = self.sorted.partition_point(|id| word(id) < start);
        let end = first + self.sorted[first..].partition_point(|id| word(id).starts_with(start));
        let of_unknown = self.unknown_share.ln() + f64::from(self.vocabulary.unfinished_logprob(start));
        if first == end {
            return of_unknown;
        }
        (self.shares_before[end] - self.shares_before[first] + of_unknown.exp()).ln()
    }
}

/// A list of words may have no counts, and then all are equally likely.
fn smoothed(count: u64) -> f64 {
    count as f64 + 1.0
}
