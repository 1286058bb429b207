//! What was really said, and how many words and characters each hypothesis gets wrong.

use std::collections::BTreeMap;
use std::path::Path;

use rapidfuzz::distance::levenshtein::BatchComparator;
use xxhash_rust::xxh3::xxh3_64;

use super::Choice;
use super::nbest::{NBest, UTTERANCE_FIELD};
use crate::error::{Error, Result, ensure};
use crate::text::{Case, Entry, Piece, TextFormat, TextReader, composed, is_punctuation, is_unspaced, spoken_words};

/// The most words in a reference or a hypothesis, which is two hours of speech. Comparing takes their product.
const MAX_WORDS: usize = 20_000;

/// Which differences count as errors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counting {
    /// All but spacing. Case counts unless each side has only one.
    #[default]
    AsWritten,
    /// Neither case nor punctuation.
    Normalized,
}

/// Substitutions, insertions and deletions; or the size of a text.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Errors {
    pub words: usize,
    characters: usize,
}

/// The errors of every hypothesis of some lists.
#[derive(Clone, Debug)]
pub struct WordErrors {
    /// For each utterance, each hypothesis's.
    pub(super) errors: Vec<Vec<Errors>>,
    /// The size of all references, and of the unused ones.
    said: Errors,
    missed: Errors,
    /// The references that have no hypotheses, in order of name. All of their words count as deleted.
    pub unused: Vec<String>,
}

/// Errors, as fractions of the references' words or characters. Each letter of a script without spaces is a word.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct ErrorRates {
    /// The rate of the hypotheses that were chosen.
    pub word_error_rate: f64,
    /// The rate of each utterance's first hypothesis.
    pub first_pass_word_error_rate: f64,
    /// The least that any choice could reach.
    pub oracle_word_error_rate: f64,
    /// The rate of the hypotheses that were chosen, with one space between two words.
    pub character_error_rate: f64,
    /// That of each utterance's first hypothesis.
    pub first_pass_character_error_rate: f64,
    /// The least that any choice could reach.
    pub oracle_character_error_rate: f64,
    /// The word errors of the hypotheses that were chosen.
    pub errors: usize,
    /// The words of the references.
    pub reference_words: usize,
}

/// A text as it is compared: a hash of each word, and its characters.
struct Spoken {
    words: Vec<u64>,
    characters: Vec<char>,
}

impl NBest {
    /// Compares every hypothesis with its reference. The file has lines of `utterance words…`, or JSON Lines with `utt`
    /// and `text`.
    pub fn word_errors(&self, references: impl AsRef<Path>) -> Result<WordErrors> {
        self.count_errors(references, Counting::AsWritten)
    }

    /// As [`NBest::word_errors`], with a choice of what counts.
    pub fn count_errors(&self, references: impl AsRef<Path>, counting: Counting) -> Result<WordErrors> {
        let path = references.as_ref();
        let mut references = read(path)?;
        // Corpora are often in capitals and recognisers not, and then no word would match.
        let cases = [
            Case::of(references.values().map(|text| (&text[..], 1))),
            Case::of(self.first_pass().map(|text| (text, 1))),
        ];
        if counting == Counting::AsWritten && cases.contains(&Case::Upper) && cases.contains(&Case::Mixed) {
            let problem = "and the hypotheses differ in case, since only one is in capitals; count on normalised text";
            return Err(Error::file(path, problem));
        }
        let has_case = counting == Counting::AsWritten && cases.contains(&Case::Mixed);
        let spoken = |name: &str, text: &str| {
            let spoken = Spoken::of(text, has_case, counting);
            let words = spoken.words.len().max(spoken.characters.len() / 10);
            ensure!(
                words <= MAX_WORDS,
                "the utterance {name:?} is past the limit of {MAX_WORDS} words; cut it into parts"
            );
            Ok(spoken)
        };
        let mut counted =
            WordErrors { errors: Vec::new(), said: Errors::default(), missed: Errors::default(), unused: Vec::new() };
        for utterance in &self.utterances {
            let name = &utterance.name;
            let missing = || Error::file(path, format!("has no reference for the utterance {name:?}"));
            let said = spoken(name, &references.remove(name).ok_or_else(missing)?)?;
            counted.said.add(&said);
            let (words, characters) = (BatchComparator::new(said.words), BatchComparator::new(said.characters));
            let errors = |heard: Spoken| Errors {
                words: words.distance(heard.words.iter().copied()),
                characters: characters.distance(heard.characters.iter().copied()),
            };
            let heard = utterance.hypotheses.iter().map(|heard| spoken(name, &heard.text).map(errors));
            counted.errors.push(heard.collect::<Result<_>>()?);
        }
        if counted.said.words == 0 {
            return Err(Error::file(path, "has no words for these utterances"));
        }
        for (name, text) in references {
            let said = spoken(&name, &text)?;
            counted.said.add(&said);
            counted.missed.add(&said);
            counted.unused.push(name);
        }
        Ok(counted)
    }
}

impl Errors {
    fn add(&mut self, text: &Spoken) {
        self.words += text.words.len();
        self.characters += text.characters.len();
    }
}

impl WordErrors {
    /// The rates of `choices`, which were made among the same lists.
    pub fn rates(&self, choices: &[Choice]) -> Result<ErrorRates> {
        let lists = || self.errors.iter();
        let chosen: Option<Vec<&Errors>> =
            lists().zip(choices).map(|(list, choice)| list.get(choice.rank - 1)).collect();
        let chosen = chosen.filter(|_| choices.len() == self.errors.len());
        let chosen = chosen.ok_or_else(|| Error::Invalid("the choices were made among other lists".into()))?;
        let totals = |of: fn(&Errors) -> usize| {
            let first_pass = lists().map(|list| of(&list[0])).sum();
            let oracle = lists().filter_map(|list| list.iter().map(of).min()).sum();
            [chosen.iter().copied().map(of).sum(), first_pass, oracle].map(|errors: usize| errors + of(&self.missed))
        };
        let rates = |of: fn(&Errors) -> usize| totals(of).map(|errors| errors as f64 / of(&self.said) as f64);
        let (words, characters) = (rates(|errors| errors.words), rates(|errors| errors.characters));
        Ok(ErrorRates {
            word_error_rate: words[0],
            first_pass_word_error_rate: words[1],
            oracle_word_error_rate: words[2],
            character_error_rate: characters[0],
            first_pass_character_error_rate: characters[1],
            oracle_character_error_rate: characters[2],
            errors: totals(|errors| errors.words)[0],
            reference_words: self.said.words,
        })
    }

    pub(super) fn check_lists(&self, lists: &NBest) -> Result<()> {
        let lengths = lists.utterances.iter().map(|utterance| utterance.hypotheses.len());
        ensure!(lengths.eq(self.errors.iter().map(Vec::len)), "the word errors are those of other lists");
        Ok(())
    }
}

impl Spoken {
    fn of(text: &str, has_case: bool, counting: Counting) -> Spoken {
        let mut text = composed(Piece::whole(text).without_markers().text).replace(['’', 'ʼ'], "'");
        if !has_case {
            text = text.to_lowercase();
        }
        if counting == Counting::Normalized {
            text = text.replace(|letter| letter != '\'' && is_punctuation(letter), " ");
        }
        let mut spoken = Spoken { words: Vec::new(), characters: Vec::with_capacity(text.len()) };
        let trimmed = |(_, word)| if counting == Counting::Normalized { str::trim_matches(word, '\'') } else { word };
        for word in spoken_words(&text).map(trimmed).filter(|word| !word.is_empty()) {
            if spoken.characters.last().is_some_and(|&last| !is_unspaced(last)) && !word.starts_with(is_unspaced) {
                spoken.characters.push(' ');
            }
            spoken.characters.extend(word.chars());
            spoken.words.push(xxh3_64(word.as_bytes()));
        }
        spoken
    }
}

/// Returns each utterance's text by its name.
fn read(path: &Path) -> Result<BTreeMap<String, String>> {
    // A name, a tab and the words need no header.
    let format =
        if path.extension().is_some_and(|kind| kind == "tsv") { TextFormat::Plain } else { TextFormat::Detect };
    let mut reader = TextReader::open_with_fields(path, &format)?.with_whole_lines();
    let mut references = BTreeMap::new();
    while let Some(entry) = reader.next_entry()? {
        let (name, text) = match entry {
            Entry::Record(record) => {
                (record.fields.name(UTTERANCE_FIELD).map_err(|problem| reader.error(problem))?, record.text)
            }
            Entry::Bad(bad) => return Err(reader.error(bad.problem)),
            Entry::Text(piece, _) => {
                let line = piece.text.trim_start_matches('\u{feff}').trim();
                if line.is_empty() {
                    continue;
                }
                let (name, text) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
                (name.to_owned(), text.to_owned())
            }
            Entry::Gap => continue,
        };
        if references.contains_key(&name) {
            return Err(reader.error(format!("repeats the utterance {name:?}")));
        }
        references.insert(name, text);
    }
    Ok(references)
}
