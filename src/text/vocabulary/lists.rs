//! Lists of words, as other toolkits write them. A list's first line says which kind it is.

use std::path::{Path, PathBuf};

use super::{MAX_WORDS, Vocabulary};
use crate::error::{Error, Result};
use crate::text::lines::{LineReader, empty_error};
use crate::text::tokenizer::MARKERS;
use crate::text::word_table::WordTable;

/// Gives a word a second id, which is then the one that text gets.
pub(super) const OVERWRITE: &str = "#fairseq:overwrite";
/// What wav2letter calls id 0.
const WAV2LETTER_START: &str = "<fairseq_style>";

/// The dictionary that `fairseq-preprocess` wrote to `folder`: that of `language`, or `dict.txt`. Without a language,
/// it may also be the only one.
pub(crate) fn dictionary_in(folder: &Path, language: Option<&str>) -> Option<PathBuf> {
    let names = folder.read_dir().ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let names: Vec<String> = names.filter(|name| name.starts_with("dict.") && name.ends_with(".txt")).collect();
    let own = language.and_then(|language| names.iter().find(|&name| *name == format!("dict.{language}.txt")));
    let is_alone = language.is_none() && names.len() == 1;
    own.or_else(|| names.iter().find(|&name| name == "dict.txt" || is_alone)).map(|name| folder.join(name))
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// `word count`, as in fairseq's `dict.txt`.
    Counts,
    /// `word id` from `<eps> 0` on, as in Kaldi's `words.txt`.
    Symbols,
    /// `word score`, as in SentencePiece's `.vocab`.
    Scores,
    /// A word alone, as KenLM and wav2letter take it.
    Words,
    /// A word and its spelling, as in wav2letter's lexicon.
    Lexicon,
    /// An n-gram model, whose unigrams are `logprob word [backoff]`.
    Arpa,
}

impl Kind {
    fn of(first_line: &str) -> Kind {
        match split_last_field(first_line) {
            None if first_line.trim() == "\\data\\" => Kind::Arpa,
            None => Kind::Words,
            Some(("<eps>" | "<epsilon>", "0")) => Kind::Symbols,
            // SentencePiece's lists start with `<unk> 0`, and fairseq's never do.
            Some((word, number)) if number.parse::<u64>().is_ok() && !MARKERS.contains(&word) => Kind::Counts,
            Some((_, number)) if number.parse::<f64>().is_ok() => Kind::Scores,
            Some((_, last)) if last == "|" || (first_line.contains('\t') && last != OVERWRITE) => Kind::Lexicon,
            Some(_) => Kind::Counts,
        }
    }

    /// The word of a line, and its count if the list has counts.
    fn parse(self, line: &str) -> Option<(&str, u64)> {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let is_number = |field: &str| field.parse::<f64>().is_ok();
        match (self, &fields[..]) {
            (Kind::Counts, _) => split_last_field(line).and_then(|(word, count)| Some((word, count.parse().ok()?))),
            (Kind::Symbols | Kind::Scores, &[word, number]) if is_number(number) => Some((word, 0)),
            // Such a list may have a whitespace character for a word.
            (Kind::Symbols | Kind::Scores, &[number]) if is_number(number) => Some((split_last_field(line)?.0, 0)),
            (Kind::Words, &[word]) => Some((word, 0)),
            // A number spells no word but itself: the first line was the title of another kind of list.
            (Kind::Lexicon, &[word, number]) if is_number(number) && number != word => None,
            (Kind::Lexicon, &[word, _, ..]) | (Kind::Arpa, &[_, word, ..]) => Some((word, 0)),
            _ => None,
        }
    }

    fn expected_line(self) -> &'static str {
        match self {
            Kind::Counts => "a word and its count, as in a fairseq dict.txt",
            Kind::Symbols | Kind::Scores => "a word and a number, as the first line is",
            Kind::Words => "one word, as the first line is",
            Kind::Lexicon => "a word and its spelling, as the first line is; remove that line if it is a heading",
            Kind::Arpa => "a unigram of an ARPA model",
        }
    }

    /// Whether `word` is a marker, which every vocabulary has already, or a symbol of the toolkit's own.
    fn is_no_word(self, word: &str) -> bool {
        let is_disambiguator = word.strip_prefix('#').is_some_and(|number| number.parse::<u32>().is_ok());
        let is_kaldis = ["<eps>", "<epsilon>", "<UNK>"].contains(&word) || is_disambiguator;
        MARKERS.contains(&word) || word == WAV2LETTER_START || (self == Kind::Symbols && is_kaldis)
    }
}

/// The four markers and then the words of the list at `path`, with their counts.
pub(super) fn read_list(path: &Path) -> Result<(WordTable, Vec<u64>)> {
    let mut reader = LineReader::open(path)?;
    let mut table = Vocabulary::marker_table(0);
    let mut counts = vec![0; MARKERS.len()];
    let mut kind = None;
    let mut is_among_unigrams = false;
    while let Some(line) = reader.next_line()? {
        let line = line.trim_start_matches('\u{feff}');
        if line.trim().is_empty() {
            continue;
        }
        let kind = *kind.get_or_insert_with(|| Kind::of(line));
        if kind == Kind::Arpa && (!is_among_unigrams || line.starts_with('\\')) {
            if is_among_unigrams {
                break;
            }
            is_among_unigrams = line.trim() == "\\1-grams:";
            continue;
        }
        let overwriting = line.trim_end().strip_suffix(OVERWRITE);
        let Some((word, count)) = kind.parse(overwriting.unwrap_or(line)) else {
            return Err(reader.error(format!("is not {}", kind.expected_line())));
        };
        if overwriting.is_none() && kind.is_no_word(word) {
            continue;
        }
        if overwriting.is_none() && table.id(word).is_some() {
            // A lexicon has a line for each spelling. But in a dictionary, skipping a line would shift the later ids.
            if kind != Kind::Counts {
                continue;
            }
            let problem = format!("repeats the word {word:?}; to allow that, end the line with {OVERWRITE}");
            return Err(reader.error(problem));
        }
        if table.len() == MAX_WORDS {
            return Err(reader.error(format!("is past the limit of {MAX_WORDS} words")));
        }
        table.push(word);
        counts.push(count);
    }
    if table.len() == MARKERS.len() {
        return Err(empty_error(path));
    }
    if is_from_spreadsheet(&table) {
        let problem = "has a comma, a semicolon or quotes in every word; save it with tabs and without quotes";
        return Err(Error::file(path, problem));
    }
    // Numbers that rise from line to line are ids, as in icefall's `tokens.txt`.
    if counts[MARKERS.len()] < counts[counts.len() - 1] && counts[MARKERS.len()..].is_sorted_by(|a, b| a < b) {
        counts.fill(0);
    }
    Ok((table, counts))
}

/// Whether the list is CSV, whose separators or quotes have been taken for parts of words.
fn is_from_spreadsheet(table: &WordTable) -> bool {
    let mut words = table.words().skip(MARKERS.len());
    table.len() > MARKERS.len() + 1 && words.all(|word| word.len() > 2 && word.contains([',', ';', '"']))
}

/// What comes before a line's last field, and that field.
fn split_last_field(line: &str) -> Option<(&str, &str)> {
    let (before, last) = line.trim_end().rsplit_once(char::is_whitespace)?;
    // Dictionaries of characters list whitespace as a word, and it has to keep its id.
    let is_spaced_word = before.trim().is_empty() && last.parse::<f64>().is_ok();
    let word = if is_spaced_word { before } else { before.trim() };
    (!word.is_empty()).then_some((word, last))
}
