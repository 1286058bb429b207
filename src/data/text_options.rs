//! What a user says about reading text and choosing its vocabulary, over the defaults that suit the files.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::prepare::PrepareOptions;
use crate::error::{Error, Result};
use crate::stored::{lossy_optional_path, lossy_path};
use crate::text::{TextFormat, Tokenizer, Unit, Vocabulary};

/// Changes to the [`PrepareOptions`] that suit some files. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TextOptions {
    /// What each line holds.
    pub format: TextFormat,
    /// What counts as one token.
    pub tokenizer: Option<TokenizerChoice>,
    /// Whether text is put into lower case.
    pub lowercase: bool,
    /// The most entries in the vocabulary, its four markers included.
    pub max_vocab: Option<usize>,
    /// How often a word must occur to enter the vocabulary.
    pub min_count: Option<u64>,
    /// A model, a prepared folder, a fairseq dictionary or a list of words, whose ids are kept.
    #[serde(serialize_with = "lossy_optional_path")]
    pub vocab: Option<PathBuf>,
}

/// How text is to be cut into tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TokenizerChoice {
    /// By one of gcnn's own rules.
    Unit(Unit),
    /// By a `tokenizer.json` or a SentencePiece model.
    File(#[serde(serialize_with = "lossy_path")] PathBuf),
}

impl TextOptions {
    /// Returns `options` with these changes.
    pub fn apply(&self, mut options: PrepareOptions) -> Result<PrepareOptions> {
        options.format = self.format.clone();
        if let Some(from) = &self.vocab {
            if self.max_vocab.is_some() || self.min_count.is_some() {
                let reason = "it keeps a vocabulary as it is, which cannot then be limited by size or by count";
                return Err(Error::inapplicable("preparing", "vocab", reason));
            }
            return Ok(options.with_vocabulary(Arc::new(self.open_vocabulary(from)?)));
        }
        if self.chooses_vocabulary() {
            options.vocabulary = None;
        }
        match &self.tokenizer {
            Some(TokenizerChoice::Unit(unit)) => options.tokenizer.unit = *unit,
            Some(TokenizerChoice::File(file)) => {
                options.tokenizer_file = Some(file.clone());
                options.min_count = 0;
            }
            // Whoever counts words wants a vocabulary of words.
            None if self.min_count.is_some() && options.tokenizer.unit == Unit::Bpe => {
                options.tokenizer.unit = Unit::Words;
            }
            None => {}
        }
        options.tokenizer.lowercase = self.lowercase;
        options.max_vocab = self.max_vocab;
        options.min_count = self.min_count.unwrap_or(options.min_count);
        Ok(options)
    }

    /// Opens the vocabulary at `from` with this tokenizer. One that has its own keeps it, and is refused if another is
    /// asked for.
    pub fn open_vocabulary(&self, from: &Path) -> Result<Vocabulary> {
        match &self.tokenizer {
            Some(TokenizerChoice::File(file)) => Vocabulary::open_subwords(from, file, self.lowercase),
            Some(TokenizerChoice::Unit(unit)) => Vocabulary::open(from, Some(Tokenizer::new(*unit, self.lowercase))),
            None => Vocabulary::open(from, self.lowercase.then(|| Tokenizer::new(Unit::default(), true))),
        }
    }

    fn chooses_format(&self) -> bool {
        self.format != TextFormat::Detect
    }

    pub(crate) fn chooses_vocabulary(&self) -> bool {
        self.first_about_the_vocabulary().is_some()
    }

    /// Returns the name of the first field that is set.
    pub(crate) fn first_given(&self) -> Option<&'static str> {
        self.first_about_the_vocabulary().or(self.chooses_format().then_some("format"))
    }

    pub(crate) fn first_about_the_vocabulary(&self) -> Option<&'static str> {
        let TextOptions { format: _, tokenizer, lowercase, max_vocab, min_count, vocab } = self;
        let fields = [
            ("tokenizer", tokenizer.is_some()),
            ("lowercase", *lowercase),
            ("max_vocab", max_vocab.is_some()),
            ("min_count", min_count.is_some()),
            ("vocab", vocab.is_some()),
        ];
        fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
    }

    /// Returns these options, with those of `earlier` where they set nothing.
    pub(crate) fn or(self, earlier: TextOptions) -> TextOptions {
        TextOptions {
            format: if self.chooses_format() { self.format } else { earlier.format },
            tokenizer: self.tokenizer.or(earlier.tokenizer),
            lowercase: self.lowercase || earlier.lowercase,
            max_vocab: self.max_vocab.or(earlier.max_vocab),
            min_count: self.min_count.or(earlier.min_count),
            vocab: self.vocab.or(earlier.vocab),
        }
    }

    /// Returns options that mean the same from any working directory.
    pub(crate) fn with_absolute_paths(mut self) -> TextOptions {
        let tokenizer_file = match &mut self.tokenizer {
            Some(TokenizerChoice::File(file)) => Some(file),
            Some(TokenizerChoice::Unit(_)) | None => None,
        };
        for file in tokenizer_file.into_iter().chain(&mut self.vocab) {
            if let Ok(absolute) = path::absolute(&file) {
                *file = absolute;
            }
        }
        self
    }
}
