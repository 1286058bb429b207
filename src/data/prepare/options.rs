//! Which files make a dataset, and how its vocabulary is chosen.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::atomic::folder_of;
use crate::data::{Folder, SplitName, text_files};
use crate::error::{Error, Result, ensure, ensure_setting};
use crate::text::{Alphabet, MARKERS, NANOGPT_ALPHABET, TextFormat, Tokenizer, Unit, Vocabulary, holds_ids};

/// The text of a dataset, and how its vocabulary is chosen. Any file may be compressed, and one may be `-`, for stdin.
/// A folder stands for all texts in it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PrepareOptions {
    /// The training text, in order.
    pub train: Vec<PathBuf>,
    /// The validation text.
    pub valid: Option<PathBuf>,
    /// The test text.
    pub test: Option<PathBuf>,
    /// What each line of these files holds.
    pub format: TextFormat,
    /// Whether, without `valid`, to take up to a twentieth of the training text for validation.
    pub hold_out: bool,
    /// A vocabulary to use, with its own tokenizer, instead of making one from the training text.
    pub vocabulary: Option<Arc<Vocabulary>>,
    /// The tokenizer of a new vocabulary.
    pub tokenizer: Tokenizer,
    /// A `tokenizer.json` or a SentencePiece model. It replaces the unit of `tokenizer`, and gives a new vocabulary all
    /// of its pieces. A `.bin` among the files holds its ids.
    pub tokenizer_file: Option<PathBuf>,
    /// The most entries in a new vocabulary, its four markers included.
    pub max_vocab: Option<usize>,
    /// How often a word must occur to enter a new vocabulary or, in BPE, a pair to be merged.
    pub min_count: u64,
    /// The threads that tokenise; by default as for [`Options::threads`](crate::Options::threads).
    pub threads: Option<usize>,
    /// Whether a new vocabulary of subwords drops the spacing at the ends of a line, as suits sentence mode.
    pub trims_lines: bool,
    /// Whether a given vocabulary takes its counts from the training text.
    pub(crate) recounts: bool,
    /// The other shards of a folder's validation or test text, by the first.
    pub(crate) later_shards: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub(crate) warnings: Vec<String>,
}

impl PrepareOptions {
    /// Training files alone, split on whitespace, with every word kept.
    pub fn new(train: impl IntoIterator<Item = impl Into<PathBuf>>) -> PrepareOptions {
        PrepareOptions { train: train.into_iter().map(Into::into).collect(), ..PrepareOptions::default() }
    }

    /// The options for a folder of splits, such as `train.txt`, `valid.txt` and `test.txt`, which are split on
    /// whitespace. One file, or a folder of other texts, is taken as prose: cut into subwords that are learnt from it,
    /// and a little held out. Token ids keep [their own vocabulary](PrepareOptions::keeping_ids).
    pub fn for_path(path: impl AsRef<Path>) -> Result<PrepareOptions> {
        let path = path.as_ref();
        let tokenizer = Tokenizer::new(Unit::Bpe, false);
        let prose = PrepareOptions { tokenizer, min_count: 2, hold_out: true, ..PrepareOptions::new([path]) };
        if !path.is_dir() {
            return prose.keeping_ids();
        }
        let Folder { mut splits, has_splits, warnings } = Folder::open(path)?;
        let no_training = || Error::file(path, "has neither train.txt nor dataset.json, nor another file named train");
        let train = splits.remove(&SplitName::Train).ok_or_else(no_training)?;
        let [valid, test] = [SplitName::Valid, SplitName::Test].map(|name| Some(splits.get(&name)?[0].clone()));
        let later_shards = splits.into_values().map(|mut files| (files.remove(0), files)).collect();
        let defaults = if has_splits { PrepareOptions::default() } else { prose };
        PrepareOptions { train, valid, test, later_shards, warnings, ..defaults }.keeping_ids()
    }

    /// If the training files hold token ids with their own dictionary or alphabet, makes that the vocabulary.
    pub fn keeping_ids(self) -> Result<PrepareOptions> {
        let Some(first) = self.train.first().filter(|first| holds_ids(first)) else { return Ok(self) };
        Ok(match Alphabet::beside(first)? {
            Some(Alphabet::Dictionary(dictionary)) => self.with_vocabulary(Arc::from(dictionary)),
            Some(Alphabet::Pieces(_)) => {
                PrepareOptions { tokenizer_file: Some(folder_of(first).join(NANOGPT_ALPHABET)), min_count: 0, ..self }
            }
            None => self,
        })
    }

    /// The files that a split is read from, in order.
    pub fn files(&self, split: SplitName) -> Result<Vec<PathBuf>> {
        let named = match split {
            SplitName::Train => &self.train[..],
            SplitName::Valid => self.valid.as_slice(),
            SplitName::Test => self.test.as_slice(),
        };
        let mut files = Vec::new();
        for path in named {
            files.extend(text_files(path)?);
            files.extend(self.later_shards.get(path).into_iter().flatten().cloned());
        }
        Ok(files)
    }

    /// Replaces the settings for a new vocabulary with one that exists.
    #[must_use]
    pub fn with_vocabulary(self, vocabulary: Arc<Vocabulary>) -> PrepareOptions {
        PrepareOptions { vocabulary: Some(vocabulary), tokenizer_file: None, max_vocab: None, min_count: 0, ..self }
    }

    /// Refuses what can be refused without reading any text.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.train.is_empty(), "there is no training file");
        ensure!(
            self.vocabulary.is_none() || (self.max_vocab.is_none() && self.min_count <= 1),
            "a vocabulary that is given stays as it is, so it cannot be limited by size or by count"
        );
        if let Some(size) = self.max_vocab {
            let markers = MARKERS.join(" ");
            ensure_setting!(
                size > MARKERS.len(),
                "preparing",
                "max_vocab" = size,
                "at least 5, as it includes {markers}"
            );
        }
        ensure!(
            self.tokenizer_file.is_none() || (self.max_vocab.is_none() && self.min_count <= 1),
            "a tokenizer's file brings all of its pieces, so the vocabulary cannot be limited by size or by count"
        );
        ensure!(
            self.tokenizer.unit != Unit::File || self.tokenizer_file.is_some() || self.vocabulary.is_some(),
            "the tokenizer is that of a file, and no file is named"
        );
        Ok(())
    }
}
