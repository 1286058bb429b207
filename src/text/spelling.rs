//! The probability of a string, for words that a vocabulary lacks.
//!
//! It is a character 4-gram of the vocabulary's own words with Witten-Bell interpolation. Each word counts once,
//! however frequent it is, because unknown words resemble rare words and not common ones.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

/// How many characters of context the model sees.
const CONTEXT: u32 = 3;
/// Of a larger vocabulary about this many words are learnt, which bounds the time that the first score waits.
const MOST_WORDS: usize = 1 << 15;

/// A character's code, or one of the two marks below.
type Symbol = u32;
const SYMBOL_BITS: u32 = 21;
const START: Symbol = char::MAX as u32 + 1;
const END: Symbol = char::MAX as u32 + 2;

/// The last [`CONTEXT`] symbols, with the latest in the lowest bits.
#[derive(Clone, Copy)]
struct History(u64);

impl History {
    fn at_start() -> History {
        (0..CONTEXT).fold(History(0), |history, _| history.then(START))
    }

    fn then(self, symbol: Symbol) -> History {
        History(self.0 << SYMBOL_BITS | u64::from(symbol))
    }

    /// Keys for the last 0, 1, … symbols. A bit above them keeps contexts of different lengths apart.
    fn contexts(self) -> impl Iterator<Item = u64> {
        (0..=CONTEXT).map(move |length| {
            let top = 1u64 << (length * SYMBOL_BITS);
            let symbols = self.0 & (top - 1);
            top | symbols
        })
    }
}

/// What has followed one context.
#[derive(Clone, Default)]
struct Followers {
    total: u32,
    distinct: u32,
}

#[derive(Clone, Default)]
pub(super) struct Spelling {
    followers: HashMap<u64, Followers>,
    /// How often each symbol has followed each context.
    counts: HashMap<(u64, Symbol), u32>,
}

impl Spelling {
    /// The result does not depend on the order of `words`.
    pub fn learn<'a>(words: impl ExactSizeIterator<Item = &'a str>) -> Spelling {
        let one_in = words.len().div_ceil(MOST_WORDS) as u64;
        let mut spelling = Spelling::default();
        for word in words.filter(|word| xxh3_64(word.as_bytes()).is_multiple_of(one_in)) {
            let mut history = History::at_start();
            for symbol in word.chars().map(Symbol::from).chain([END]) {
                spelling.count(history, symbol);
                history = history.then(symbol);
            }
        }
        spelling
    }

    fn count(&mut self, history: History, symbol: Symbol) {
        for context in history.contexts() {
            let count = self.counts.entry((context, symbol)).or_default();
            let followers = self.followers.entry(context).or_default();
            followers.distinct += u32::from(*count == 0);
            followers.total += 1;
            *count += 1;
        }
    }

    /// The natural-log probability of exactly this word.
    pub fn word(&self, word: &str) -> f32 {
        self.logprob(word.chars().map(Symbol::from).chain([END]))
    }

    /// The natural-log probability that a word starts with `prefix`.
    pub fn prefix(&self, prefix: &str) -> f32 {
        self.logprob(prefix.chars().map(Symbol::from))
    }

    fn logprob(&self, symbols: impl Iterator<Item = Symbol>) -> f32 {
        let mut history = History::at_start();
        let mut logprob = 0.0;
        for symbol in symbols {
            logprob += self.probability(history, symbol).ln();
            history = history.then(symbol);
        }
        logprob as f32
    }

    /// Each context leans on the next shorter one in proportion to how many different symbols have followed it.
    fn probability(&self, history: History, symbol: Symbol) -> f64 {
        let mut probability = prior(symbol);
        for context in history.contexts() {
            let Some(followers) = self.followers.get(&context) else { break };
            let count = f64::from(self.counts.get(&(context, symbol)).copied().unwrap_or(0));
            let distinct = f64::from(followers.distinct);
            probability = (count + distinct * probability) / (f64::from(followers.total) + distinct);
        }
        probability
    }
}

/// Each of UTF-8's four lengths has a quarter, shared equally among its characters. The end of a word is one of
/// ASCII's.
fn prior(symbol: Symbol) -> f64 {
    let alike = match symbol {
        0..0x80 | END => 0x80 + 1,
        0x80..0x800 => 0x800 - 0x80,
        // Surrogates are no characters.
        0x800..0x1_0000 => 0x1_0000 - 0x800 - 0x800,
        _ => 0x10_0000,
    };
    0.25 / f64::from(alike)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_history_shares_out_all_of_its_probability() {
        let spelling = Spelling::learn(["night", "light", "é人"].into_iter());
        for prefix in ["", "ni", "xyz"] {
            let history = prefix.chars().fold(History::at_start(), |history, letter| history.then(letter.into()));
            let symbols = ('\0'..=char::MAX).map(Symbol::from).chain([END]);
            let total: f64 = symbols.map(|symbol| spelling.probability(history, symbol)).sum();
            assert!((total - 1.0).abs() < 1e-9, "{total} after {prefix:?}");
        }
    }

    /// Worked out from the definition. The empty context has seen a, b and the end: 3 kinds, 5 times.
    #[test]
    fn a_small_case_has_the_value_of_witten_and_bells_formula() {
        let spelling = Spelling::learn(["ab", "a"].into_iter());
        let unigram = |count: f64| (count + 3.0 * 0.25 / 129.0) / (5.0 + 3.0);
        // All three contexts at the start have seen a, twice. All three after it have seen b and the end, once each.
        let a = (0..3).fold(unigram(2.0), |shorter, _| (2.0 + shorter) / 3.0);
        let end = (0..3).fold(unigram(2.0), |shorter, _| (1.0 + 2.0 * shorter) / 4.0);
        assert!((f64::from(spelling.prefix("a")) - a.ln()).abs() < 1e-6);
        assert!((f64::from(spelling.word("a")) - (a * end).ln()).abs() < 1e-6);
        assert_eq!(spelling.prefix(""), 0.0);
    }
}
