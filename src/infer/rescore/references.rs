//! What was really said, and how many words each hypothesis gets wrong.

use std::collections::HashMap;
use std::path::Path;

use super::Choice;
use super::nbest::{NBest, UTTERANCE_FIELD};
use crate::error::{Error, Result, ensure};
use crate::text::{Entry, Piece, TextFormat, TextReader, composed};

/// The word errors of every hypothesis of some lists.
#[derive(Clone, Debug)]
pub struct WordErrors {
    /// For each utterance, each hypothesis's substitutions, insertions and deletions.
    pub(super) errors: Vec<Vec<usize>>,
    reference_words: usize,
    /// The references that have no hypotheses, in order of name. They count for nothing.
    pub unused: Vec<String>,
}

/// Word errors, as fractions of the references' words.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct ErrorRates {
    /// The rate of the hypotheses that were chosen.
    pub word_error_rate: f64,
    /// The rate of each utterance's first hypothesis.
    pub first_pass_word_error_rate: f64,
    /// The least that any choice could reach.
    pub oracle_word_error_rate: f64,
    /// The errors of the hypotheses that were chosen.
    pub errors: usize,
    /// The words of the references.
    pub reference_words: usize,
}

impl NBest {
    /// Compares every hypothesis with its reference. The file has lines of `utterance words…`, or JSON Lines with `utt`
    /// and `text`. Words are what stands between whitespace, and case counts.
    pub fn word_errors(&self, references: impl AsRef<Path>) -> Result<WordErrors> {
        let path = references.as_ref();
        let mut references = read(path)?;
        let mut errors = Vec::new();
        let mut reference_words = 0;
        let mut cases = [Case::default(); 2];
        for utterance in &self.utterances {
            let name = &utterance.name;
            let missing = || Error::file(path, format!("has no reference for the utterance {name:?}"));
            let reference = references.remove(name).ok_or_else(missing)?;
            cases[0].observe(&reference);
            cases[1].observe(&utterance.hypotheses[0].text);
            let said = words(&reference);
            reference_words += said.len();
            errors.push(utterance.hypotheses.iter().map(|heard| edit_distance(&said, &words(&heard.text))).collect());
        }
        if reference_words == 0 {
            return Err(Error::file(path, "has no words for these utterances"));
        }
        if let [Some(said), Some(heard)] = cases.map(Case::only)
            && said != heard
        {
            return Err(Error::file(path, format!("is in {said} case and the hypotheses are in {heard} case")));
        }
        let mut unused: Vec<String> = references.into_keys().collect();
        unused.sort();
        Ok(WordErrors { errors, reference_words, unused })
    }
}

impl WordErrors {
    /// The rates of `choices`, which were made among the same lists.
    pub fn rates(&self, choices: &[Choice]) -> Result<ErrorRates> {
        let of_choices = self.errors.iter().zip(choices).map(|(list, choice)| list.get(choice.rank - 1));
        let errors = of_choices.sum::<Option<usize>>().filter(|_| choices.len() == self.errors.len());
        let errors = errors.ok_or_else(|| Error::Invalid("the choices were made among other lists".into()))?;
        let rate = |errors: usize| errors as f64 / self.reference_words as f64;
        Ok(ErrorRates {
            word_error_rate: rate(errors),
            first_pass_word_error_rate: rate(self.errors.iter().map(|list| list[0]).sum()),
            oracle_word_error_rate: rate(self.errors.iter().filter_map(|list| list.iter().min()).sum()),
            errors,
            reference_words: self.reference_words,
        })
    }

    pub(super) fn check_lists(&self, lists: &NBest) -> Result<()> {
        let lengths = lists.utterances.iter().map(|utterance| utterance.hypotheses.len());
        ensure!(lengths.eq(self.errors.iter().map(Vec::len)), "the word errors are those of other lists");
        Ok(())
    }
}

/// Returns each utterance's text by its name.
fn read(path: &Path) -> Result<HashMap<String, String>> {
    let mut reader = TextReader::open(path, &TextFormat::Detect, None)?.with_whole_lines(true);
    let mut references = HashMap::new();
    while let Some(entry) = reader.next_entry()? {
        let (name, text) = match entry {
            Entry::Record(record) => {
                (record.fields.name(UTTERANCE_FIELD).map_err(|problem| reader.lines.error(problem))?, record.text)
            }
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
            return Err(reader.lines.error(format!("repeats the utterance {name:?}")));
        }
        references.insert(name, text);
    }
    Ok(references)
}

fn words(text: &str) -> Vec<String> {
    composed(Piece::whole(text).without_markers().text).split_whitespace().map(String::from).collect()
}

/// Levenshtein's distance, one row of its table at a time.
fn edit_distance(said: &[String], heard: &[String]) -> usize {
    let mut row: Vec<usize> = (0..=heard.len()).collect();
    for said_word in said {
        let mut diagonal = row[0];
        row[0] += 1;
        for (column, heard_word) in heard.iter().enumerate() {
            let by_substitution = diagonal + usize::from(said_word != heard_word);
            diagonal = row[column + 1];
            row[column + 1] = by_substitution.min(diagonal + 1).min(row[column] + 1);
        }
    }
    row[heard.len()]
}

/// Counts a text's letters. Corpora are often in capitals and recognisers not, and then no word would match.
#[derive(Clone, Copy, Default)]
struct Case {
    upper: usize,
    lower: usize,
}

impl Case {
    fn observe(&mut self, text: &str) {
        self.upper += text.matches(char::is_uppercase).count();
        self.lower += text.matches(char::is_lowercase).count();
    }

    /// Names the case of nearly all letters. Markers such as `<unk>` may be of the other.
    fn only(self) -> Option<&'static str> {
        let cases = [("upper", self.upper > 10 * self.lower), ("lower", self.lower > 10 * self.upper)];
        cases.into_iter().find_map(|(name, prevails)| prevails.then_some(name))
    }
}
