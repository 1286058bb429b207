//! How the training text was written, as far as the vocabulary shows: its letters, case, apostrophes and spacing.
//! A recogniser's words are put into that form, since they are spoken and have no form of their own.

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::HashSet;

use super::{Vocabulary, is_filler};
use crate::error::{Result, ensure};
use crate::text::script::{is_unspaced, spoken_words};
use crate::text::tokenizer::Unit;

/// The spelling that a recogniser's `<unk>` pays for. It is about that of a rare English word.
const TYPICAL_SPELLING: f32 = -20.0;
/// Case is judged on this many of the most frequent entries.
const JUDGED_ENTRIES: usize = 2000;
const APOSTROPHES: [char; 3] = ['\'', '’', 'ʼ'];

#[derive(Clone)]
pub(super) struct Habits {
    /// The characters of the entries that occurred.
    letters: HashSet<char>,
    /// About how many tokens the text had.
    tokens: f64,
    case: Case,
    unspaced: Unspaced,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Case {
    Lower,
    Upper,
    Mixed,
}

/// Where the text had spaces within a script that is written without any.
#[derive(Clone, Copy, PartialEq)]
enum Unspaced {
    Nowhere,
    BetweenLetters,
    BetweenWords,
}

impl Case {
    /// Returns the case of nearly all letters, of texts that each come with a count. Markers may be of the other.
    pub fn of<'a>(texts: impl Iterator<Item = (&'a str, u64)>) -> Case {
        let [mut upper, mut lower] = [0, 0];
        for (text, count) in texts {
            for word in text.split_whitespace().filter(|word| !word.starts_with(['<', '['])) {
                upper += count * word.matches(char::is_uppercase).count() as u64;
                lower += count * word.matches(char::is_lowercase).count() as u64;
            }
        }
        match (upper, lower) {
            _ if upper <= lower / 500 => Case::Lower,
            _ if lower <= upper / 500 => Case::Upper,
            _ => Case::Mixed,
        }
    }
}

impl Vocabulary {
    /// The entries that occurred, with their counts. Without any counts, all did.
    fn occurring(&self) -> impl Iterator<Item = (u32, &str, u64)> {
        let least = u64::from(!self.is_counted());
        let entries = (0..).zip(self.table.words()).zip(&self.counts).skip(Self::UNK as usize + 1);
        entries
            .map(move |((id, word), &count)| (id, word, count.max(least)))
            .filter(|&(_, word, count)| count > 0 && !is_filler(word))
    }

    fn habits(&self) -> &Habits {
        self.habits.get_or_init(|| {
            let letters = self.occurring().flat_map(|(_, word, _)| word.chars()).collect();
            let mut entries: Vec<_> = self.occurring().collect();
            entries.sort_by_key(|&(_, _, count)| std::cmp::Reverse(count));
            let texts: Vec<_> =
                entries.iter().take(JUDGED_ENTRIES).map(|&(id, _, count)| (self.added_text(id), count)).collect();
            // Penn Treebank is in lower case, but writes N for a number.
            let worded = texts.iter().filter(|(text, _)| text.trim() != "N");
            let case = Case::of(worded.map(|(text, count)| (&text[..], *count)));
            Habits {
                letters,
                tokens: entries.iter().map(|&(_, _, count)| count as f64).sum::<f64>().max(1.0),
                case,
                unspaced: self.spacing_of_unspaced(&texts),
            }
        })
    }

    fn spacing_of_unspaced(&self, texts: &[(String, u64)]) -> Unspaced {
        let sum = |count: &dyn Fn(&str) -> usize| {
            texts.iter().map(|(text, times)| count(text) as f64 * *times as f64).sum::<f64>()
        };
        let letters = sum(&|text| text.matches(is_unspaced).count());
        let spaces = sum(&|text| {
            usize::from(text == " " || text.strip_prefix(' ').is_some_and(|rest| rest.starts_with(is_unspaced)))
        });
        match spaces / letters {
            0.95.. if letters > 0.0 && spaces < 1.2 * letters => Unspaced::BetweenLetters,
            ..0.3 if !matches!(self.tokenizer.unit, Unit::Whitespace | Unit::Words) => Unspaced::Nowhere,
            _ => Unspaced::BetweenWords,
        }
    }

    /// Whether the training text may have had `character`.
    pub(super) fn has_seen(&self, character: char) -> bool {
        let letters = &self.habits().letters;
        let text = self.tokenizer.set_case(&character.to_string()).into_owned();
        if self.subwords.is_none() {
            return text.chars().all(|letter| letters.contains(&letter));
        }
        let mut ids = Vec::new();
        self.cut_into(&text, true, &mut ids, |_, _| {});
        // Its piece may have occurred only as a part of longer ones, unless it is a byte such as `<0xE4>`.
        let is_made_of_known =
            |piece: &str| !piece.starts_with("<0x") && piece.chars().all(|letter| letters.contains(&letter));
        let has_occurred =
            |&id: &u32| self.counts[id as usize] > 0 || !self.is_counted() || is_made_of_known(self.table.word(id));
        !ids.contains(&Self::UNK) && ids.iter().all(has_occurred)
    }

    /// Refuses a recogniser's labels or hypotheses if the training text had hardly any of their letters.
    pub(crate) fn check_can_spell<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let words = texts.into_iter().flat_map(str::split_whitespace).filter(|word| !word.starts_with(['<', '[']));
        let letters: BTreeSet<char> = words.flat_map(str::chars).filter(|letter| letter.is_alphabetic()).collect();
        let is_known =
            |letter: &&char| letter.to_lowercase().chain(letter.to_uppercase()).any(|form| self.has_seen(form));
        let unknown: String = letters.iter().filter(|letter| !is_known(letter)).collect();
        let some: String = unknown.chars().take(8).collect();
        ensure!(
            letters.len() < 8 || 10 * unknown.chars().count() <= 9 * letters.len(),
            "the model cannot spell the recogniser's words: its training text never had letters such as {some}"
        );
        Ok(())
    }

    /// Returns a recogniser's `words` with the case, the apostrophes and the spacing of the training text. Where that
    /// had both cases, the words keep theirs unless the recogniser `has_one_case`.
    pub(crate) fn as_written(&self, words: &str, has_one_case: bool) -> String {
        let mut written = String::with_capacity(words.len());
        for word in words.split_whitespace() {
            let word = self.with_own_apostrophes(self.in_own_case(word, has_one_case));
            let is_split = self.habits().unspaced == Unspaced::BetweenLetters;
            for part in if is_split { spoken_words(&word).map(|(_, part)| part).collect() } else { vec![&word[..]] } {
                if written.chars().next_back().is_some_and(|last| self.has_space_between(last, part)) {
                    written.push(' ');
                }
                written.push_str(part);
            }
        }
        written
    }

    /// Whether the training text had a space between a word that ends with `last` and the `next`.
    pub(crate) fn has_space_between(&self, last: char, next: &str) -> bool {
        !(is_unspaced(last) && next.starts_with(is_unspaced) && self.habits().unspaced == Unspaced::Nowhere)
    }

    /// Whether `letters` are of a script without spaces, and the vocabulary needs none to find their tokens.
    pub(crate) fn reads_letter_by_letter(&self, letters: &str) -> bool {
        letters.contains(is_unspaced) && !self.needs_spaces()
    }

    pub(crate) fn needs_spaces(&self) -> bool {
        matches!(self.tokenizer.unit, Unit::Whitespace | Unit::Words)
            && self.habits().unspaced == Unspaced::BetweenWords
    }

    fn in_own_case<'a>(&self, word: &'a str, has_one_case: bool) -> Cow<'a, str> {
        if is_unknown_marker(word) {
            return "<unk>".into();
        }
        match (self.habits().case, has_one_case) {
            (Case::Mixed, false) => word.into(),
            (_, false) if self.id(word).is_some() && self.subwords.is_none() => word.into(),
            (Case::Lower, _) => word.to_lowercase().into(),
            (Case::Upper, _) => word.to_uppercase().into(),
            (Case::Mixed, true) => {
                let lower = word.to_lowercase();
                let first = lower.ceil_char_boundary(1);
                let title = lower[..first].to_uppercase() + &lower[first..];
                let is_a_name = self.frequency(&title) > self.frequency(&lower);
                if is_a_name { title.into() } else { lower.into() }
            }
        }
    }

    /// Returns `don't` as `dont` if the training text had no apostrophes, and as `do n't` or `don 't` if it cut words so.
    fn with_own_apostrophes<'a>(&self, word: Cow<'a, str>) -> Cow<'a, str> {
        let Some(at) = word.rfind(APOSTROPHES).filter(|&at| at > 0) else { return word };
        if !self.quotes().contains(APOSTROPHES) {
            return word.replace(APOSTROPHES, "").into();
        }
        let is_known = |part: &str| self.encoded(part, true).unknown.is_empty();
        if self.tokenizer.unit != Unit::Whitespace || is_known(&word) {
            return word;
        }
        let cuts = [word.floor_char_boundary(at - 1), at];
        let cut = cuts.into_iter().find(|&cut| cut > 0 && is_known(&word[cut..]));
        cut.map(|cut| format!("{} {}", &word[..cut], &word[cut..])).map_or(word, Cow::Owned)
    }

    /// The natural-log probability of `word` by the counts of its tokens.
    fn frequency(&self, word: &str) -> f64 {
        let encoded = self.encoded(&format!(" {word}"), false);
        let of_token = |&id: &u32| ((self.counts[id as usize] + 1) as f64 / self.habits().tokens).ln();
        encoded.ids.iter().map(of_token).sum::<f64>() + encoded.spelling_logprob()
    }
}

/// What the words of a hypothesis pay beyond their tokens, for those that the recogniser could not spell.
pub(crate) fn spelling_of_markers(words: &str) -> f32 {
    TYPICAL_SPELLING * words.split_whitespace().filter(|word| is_unknown_marker(word)).count() as f32
}

fn is_unknown_marker(word: &str) -> bool {
    word.eq_ignore_ascii_case("<unk>") || word.eq_ignore_ascii_case("[unk]")
}
