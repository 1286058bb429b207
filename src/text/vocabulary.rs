//! The words that a model knows, their ids, and the tokenizer that finds them in text.

mod align;
mod decode;
mod encode;
mod export;
mod habits;
mod joints;
pub(super) mod lists;
mod quotes;
mod stored;

use std::cmp::Reverse;
use std::fmt;
use std::sync::OnceLock;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub(crate) use self::encode::Encoded;
use self::habits::Habits;
pub(crate) use self::habits::{Case, spelling_of_markers};
use self::joints::Joints;
use super::spelling::Spelling;
use super::subwords::{Definition, Subwords};
use super::tokenizer::{MARKERS, Tokenizer, Unit, composed};
use super::word_table::WordTable;
use crate::error::{Result, ensure};

/// The most entries in a vocabulary, markers included.
const MAX_WORDS: usize = 1 << 24;

/// Words or subwords, and their ids: 0 `<s>`, 1 `<pad>`, 2 `</s>`, 3 `<unk>`, then the rest, the most frequent first.
///
/// ```
/// use gcnn::data::{Tokenizer, Unit, Vocabulary};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let dictionary = scratch.path().join("dict.txt");
/// std::fs::write(&dictionary, "the 9\n. 7\ncat 2\n")?;
/// let vocabulary = Vocabulary::open(&dictionary, Some(Tokenizer::new(Unit::Words, true)))?;
/// assert_eq!(vocabulary.encode("The cat sat."), [4, 6, Vocabulary::UNK, 5]);
/// assert_eq!(vocabulary.decode(&[4, 6, 5, Vocabulary::EOS]), "the cat.\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Vocabulary {
    table: WordTable,
    counts: Vec<u64>,
    tokenizer: Tokenizer,
    subwords: Option<SubwordIds>,
    /// Whether spacing at the ends of a line is dropped, although the subwords could spell it.
    trims_lines: bool,
    hash: u64,
    /// The quotation marks that its training text had.
    quotes: OnceLock<String>,
    // These follow from the words and their counts, when they are first needed.
    spelling: OnceLock<Spelling>,
    habits: OnceLock<Habits>,
    joints: OnceLock<Option<Joints>>,
}

/// A subword tokenizer, whose ids are in another order than the vocabulary's. The two meet in how a piece is spelled.
#[derive(Clone)]
struct SubwordIds {
    subwords: Subwords,
    /// The vocabulary's id for each of the tokenizer's, which is that of `<unk>` for a piece that it lacks.
    ours: Vec<u32>,
    /// The tokenizer's id for each of the vocabulary's.
    theirs: Vec<Option<u32>>,
    /// For each of the tokenizer's ids, the bytes that it takes beyond the first, if it is a special token.
    marker_bytes: Vec<u8>,
    /// Whether more spacing between words, and at the ends of a line, gives more tokens.
    keeps_spacing: [bool; 2],
}

#[expect(clippy::len_without_is_empty, reason = "the markers are always there")]
impl Vocabulary {
    pub(crate) const PAD: u32 = 1;
    /// The id of `</s>`, which ends every line and is the input that starts one.
    pub const EOS: u32 = 2;
    /// The id of `<unk>`, which stands for every word outside the vocabulary.
    pub const UNK: u32 = 3;

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The id of exactly this word.
    pub fn id(&self, word: &str) -> Option<u32> {
        marker_id(word).or_else(|| self.table.id(word))
    }

    /// The word with this id.
    pub fn word(&self, id: u32) -> Option<&str> {
        ((id as usize) < self.len()).then(|| self.table.word(id))
    }

    /// How text is split for this vocabulary.
    pub fn tokenizer(&self) -> Tokenizer {
        self.tokenizer
    }

    /// The natural-log probability that an unknown word is spelled as `word`, which a score adds to that of `<unk>`.
    /// It is finite for every string, and comes from a character model of this vocabulary's own words.
    pub fn spelling_logprob(&self, word: &str) -> f32 {
        self.spelling().word(&composed(&self.tokenizer.set_case(word)))
    }

    /// The natural-log probability that an unknown word starts with `prefix`: what a decoder charges for a word that is
    /// not finished. It falls with each character, and is never below [`Vocabulary::spelling_logprob`] of the whole
    /// word.
    pub fn unfinished_logprob(&self, prefix: &str) -> f32 {
        self.spelling().prefix(&composed(&self.tokenizer.set_case(prefix)))
    }

    fn spelling(&self) -> &Spelling {
        self.spelling.get_or_init(|| {
            let words: Vec<&str> =
                self.table.words().filter(|&word| !MARKERS.contains(&word) && !is_filler(word)).collect();
            Spelling::learn(words.into_iter())
        })
    }

    /// The subword tokenizer, if there is one.
    pub(crate) fn subwords(&self) -> Option<&Subwords> {
        self.subwords.as_ref().map(|ids| &ids.subwords)
    }

    /// The tokenizer, if it came from a file. No other can have made a corpus of ids.
    pub(crate) fn tokenizer_file(&self) -> Option<&Subwords> {
        self.subwords().filter(|_| self.tokenizer.unit == Unit::File)
    }

    /// By id, how often each word stood in the text that the vocabulary was made from.
    pub(crate) fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Identifies the words, their order and the tokenizer.
    pub(crate) fn hash(&self) -> u64 {
        self.hash
    }

    /// The ids, in rising order, that generated text must not hold: `<s>`, `<pad>`, `<unk>`, fairseq's fillers, and
    /// subwords that no line is cut into.
    pub(crate) fn never_sampled(&self) -> Vec<u32> {
        let is_no_text = |id: u32| {
            let Some(SubwordIds { subwords, theirs, .. }) = &self.subwords else { return false };
            theirs[id as usize].is_none_or(|id| subwords.is_special(id) || subwords.decode(&[id]).contains('\n'))
        };
        let is_barred = |id, word| id != Self::EOS && (MARKERS.contains(&word) || is_filler(word) || is_no_text(id));
        (0..).zip(self.table.words()).filter(|&(id, word)| is_barred(id, word)).map(|(id, _)| id).collect()
    }

    /// A table that holds the markers alone.
    pub(crate) fn marker_table(capacity: usize) -> WordTable {
        let mut table = WordTable::with_capacity(capacity);
        for marker in MARKERS {
            table.push(marker);
        }
        table
    }

    /// Ranks the words of `seen`, which starts with the markers. Also returns the new id of each of them.
    pub(crate) fn from_counts(
        seen: &WordTable,
        seen_counts: &[u64],
        tokenizer: Tokenizer,
        min_count: u64,
        max_size: Option<usize>,
    ) -> Result<(Vocabulary, Vec<u32>)> {
        let count = |id: u32| seen_counts[id as usize];
        let kept = (Self::UNK + 1..seen.len() as u32).filter(|&id| count(id) >= min_count);
        // The keys settle nearly every comparison without a look at the table, which would miss the cache.
        let mut kept: Vec<_> = kept.map(|id| ((Reverse(count(id)), prefix(seen.word(id))), id)).collect();
        crate::threads::sort_unstable_by(&mut kept, |a, b| {
            a.0.cmp(&b.0).then_with(|| seen.word(a.1).cmp(seen.word(b.1)))
        });
        kept.truncate(max_size.map_or(usize::MAX, |size| size - MARKERS.len()));
        let size = MARKERS.len() + kept.len();
        ensure!(size <= MAX_WORDS, "{size} words are past the vocabulary's limit of {MAX_WORDS}; keep fewer of them");

        let mut table = Vocabulary::marker_table(size);
        let mut new_ids = vec![Self::UNK; seen.len()];
        new_ids[Self::EOS as usize] = Self::EOS;
        let ranks = table.intern_all(kept.iter().map(|&(_, id)| seen.word(id)));
        for (&(_, id), new_id) in kept.iter().zip(ranks) {
            new_ids[id as usize] = new_id;
        }
        let mut counts = vec![0; size];
        for (&id, &count) in new_ids.iter().zip(seen_counts) {
            counts[id as usize] += count;
        }
        let vocabulary = Vocabulary::new(table, counts, tokenizer);
        // The words that are left out count too, so that the text is read in the same way the next time.
        Ok((Vocabulary { quotes: quotes::among(seen.words()).into(), ..vocabulary }, new_ids))
    }

    /// Every piece of `subwords`, in the tokenizer's own order and not yet counted.
    pub(crate) fn of_subwords(subwords: Subwords, tokenizer: Tokenizer) -> Vocabulary {
        let mut table = Vocabulary::marker_table(subwords.len());
        let ids = (0..subwords.len() as u32).filter(|&id| Some(id) != subwords.unknown_id());
        for piece in ids.filter_map(|id| subwords.piece(id)) {
            table.intern(piece);
        }
        let counts = vec![0; table.len()];
        Vocabulary::new(table, counts, tokenizer).with_subwords(subwords)
    }

    /// The same entries in the order of `counts`, as an adaptive softmax needs them. Also returns the new id of each.
    pub(crate) fn ranked(&self, counts: &[u64]) -> Result<(Vocabulary, Vec<u32>)> {
        let (mut ranked, new_ids) = Vocabulary::from_counts(&self.table, counts, self.tokenizer, 0, None)?;
        if let Some(subwords) = self.subwords() {
            ranked = ranked.with_subwords(subwords.clone());
        }
        Ok((ranked.trimming_lines(self.trims_lines), new_ids))
    }

    /// The same ids with the counts of another text.
    pub(crate) fn recounted(&self, counts: Vec<u64>) -> Vocabulary {
        // Text must go on being read as the model that this vocabulary is from reads it.
        let quotes = if self.is_counted() { self.quotes().to_owned().into() } else { OnceLock::new() };
        Vocabulary { counts, quotes, habits: OnceLock::new(), ..self.clone() }
    }

    /// A list of words may have come without counts.
    fn is_counted(&self) -> bool {
        self.counts[MARKERS.len()..].iter().any(|&count| count > 0)
    }

    /// The same, and with `trims` for lines whose ends are read without their spacing.
    pub(crate) fn trimming_lines(self, trims: bool) -> Vocabulary {
        if !trims || !self.keeps_spacing_at_ends() {
            return self;
        }
        Vocabulary { trims_lines: true, hash: xxh3_64_with_seed(b"trims lines", self.hash), ..self }
    }

    /// Whether spacing at the ends of a line becomes tokens.
    pub(crate) fn keeps_spacing_at_ends(&self) -> bool {
        !self.trims_lines && self.subwords.as_ref().is_some_and(|ids| ids.keeps_spacing[1])
    }

    /// Whether this is a list of the pieces of `subwords`, give or take a few strays.
    pub(crate) fn consists_of(&self, subwords: &Subwords) -> bool {
        let pieces = (0..subwords.len() as u32).filter_map(|id| subwords.piece(id));
        let shared = pieces.filter(|piece| self.id(piece).is_some_and(|id| id > Self::UNK)).count();
        let words = self.table.words().skip(MARKERS.len()).filter(|word| !is_filler(word)).count();
        10 * shared >= 9 * words
    }

    /// The same entries, for text that the file of `subwords` cuts.
    pub(crate) fn cut_by(self, subwords: Subwords, lowercase: bool) -> Vocabulary {
        Vocabulary::new(self.table, self.counts, Tokenizer::new(Unit::File, lowercase)).with_subwords(subwords)
    }

    fn with_subwords(self, subwords: Subwords) -> Vocabulary {
        let our_id = |id: u32| match subwords.unknown_id() {
            Some(unknown) if unknown == id => Some(Self::UNK),
            // Of the markers, text can spell only `<unk>`.
            _ => self.id(subwords.piece(id)?).filter(|&id| id >= Self::UNK),
        };
        let mut ours = vec![Self::UNK; subwords.len()];
        let mut theirs = vec![None; self.len()];
        for their_id in 0..subwords.len() as u32 {
            let Some(our_id) = our_id(their_id) else { continue };
            ours[their_id as usize] = our_id;
            theirs[our_id as usize].get_or_insert(their_id);
        }
        let (Definition::Json(definition) | Definition::SentencePiece(definition)) = subwords.definition();
        let hash = xxh3_64_with_seed(definition.as_bytes(), self.hash);
        let beyond_first = |id| {
            subwords.piece(id).filter(|_| subwords.is_special(id)).map_or(0, |piece| piece.len().saturating_sub(1))
        };
        let marker_bytes = (0..subwords.len() as u32).map(|id| beyond_first(id).min(255) as u8).collect();
        let keeps = |before: &str, after: &str| {
            let padded = |space: char, count| format!("{before}{}{after}", space.to_string().repeat(count));
            [' ', '\t', '\u{a0}', '\u{3000}']
                .into_iter()
                .all(|space| !subwords.confuses(&padded(space, 2), &padded(space, 5)))
        };
        let keeps_spacing = [keeps("a", "a"), keeps("", "a") || keeps("a", "")];
        let subwords = Some(SubwordIds { subwords, ours, theirs, marker_bytes, keeps_spacing });
        Vocabulary { subwords, hash, quotes: OnceLock::new(), ..self }
    }

    fn new(table: WordTable, counts: Vec<u64>, tokenizer: Tokenizer) -> Vocabulary {
        let mut identity = format!("{}\n{}\n", tokenizer.unit, tokenizer.lowercase);
        identity.extend(table.words().flat_map(|word| [word, "\n"]));
        let hash = xxh3_64(identity.as_bytes());
        Vocabulary {
            table,
            counts,
            tokenizer,
            subwords: None,
            trims_lines: false,
            hash,
            quotes: OnceLock::new(),
            spelling: OnceLock::new(),
            habits: OnceLock::new(),
            joints: OnceLock::new(),
        }
    }
}

/// fairseq pads its dictionaries to a multiple of eight with these.
fn is_filler(word: &str) -> bool {
    word.strip_prefix("madeupword").is_some_and(|n| n.len() >= 4 && n.bytes().all(|c| c.is_ascii_digit()))
}

/// It goes before the table's id: a fairseq dictionary may list a marker again, which does not move it.
fn marker_id(word: &str) -> Option<u32> {
    MARKERS.iter().position(|&marker| marker == word).map(|id| id as u32)
}

/// A word's first eight bytes, as a number that orders words as their bytes do, or finds them equal.
fn prefix(word: &str) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| word.as_bytes().get(index).copied().unwrap_or(0)))
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Vocabulary").field("len", &self.len()).field("tokenizer", &self.tokenizer).finish()
    }
}

#[cfg(test)]
mod tests;
