//! What a user says about reading text and choosing its vocabulary, over the defaults that suit the files.

use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::prepare::PrepareOptions;
use crate::error::{Error, Result};
#[cfg(feature = "cli")]
use crate::settings::flags::count;
use crate::stored::{lossy_optional_path, lossy_path};
use crate::text::{NANOGPT_ALPHABET, TextFormat, Tokenizer, Unit, Vocabulary};

/// Changes to the [`PrepareOptions`] that suit some files. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Vocabulary", about = None, long_about = None))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TextOptions {
    /// What each line holds.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub format: TextFormat,
    /// What counts as one token: whitespace, words, chars, bpe, or a tokenizer.json or SentencePiece model.
    #[cfg_attr(feature = "cli", arg(long, value_name = "UNIT|FILE"))]
    pub tokenizer: Option<TokenizerChoice>,
    /// Puts the text into lower case.
    #[cfg_attr(feature = "cli", arg(long))]
    pub lowercase: bool,
    /// Keeps this many of the most frequent entries, or learns that many subwords; the four markers are included.
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_parser = count::<usize>))]
    pub max_vocab: Option<usize>,
    /// Makes a vocabulary of the words that occur at least this often.
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_parser = count::<u64>))]
    pub min_count: Option<u64>,
    /// Keeps the ids of a model, a prepared folder, a fairseq dictionary or a list of words.
    #[cfg_attr(feature = "cli", arg(long, value_name = "FROM", conflicts_with_all = ["max_vocab", "min_count"]))]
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

impl FromStr for TokenizerChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<TokenizerChoice> {
        let units = [Unit::Whitespace, Unit::Words, Unit::Chars, Unit::Bpe];
        if let Some(unit) = units.into_iter().find(|unit| unit.to_string().eq_ignore_ascii_case(text)) {
            return Ok(TokenizerChoice::Unit(unit));
        }
        let neither = "it is none of whitespace, words, chars and bpe, and no file has that name";
        let file = Path::new(text);
        file.metadata().map_err(|cause| Error::io(file)(std::io::Error::new(cause.kind(), neither)))?;
        Ok(TokenizerChoice::File(file.to_owned()))
    }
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
            options.recounts = true;
            return Ok(options.with_vocabulary(Arc::new(self.open_vocabulary(from)?)));
        }
        if self.chooses_vocabulary() {
            options.vocabulary = None;
            options.tokenizer_file.take_if(|file| file.ends_with(NANOGPT_ALPHABET));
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

    /// Returns these options without those that only repeat what `tokenizer` does.
    pub(crate) fn beyond(&self, tokenizer: Tokenizer) -> TextOptions {
        let is_other = |choice: &TokenizerChoice| *choice != TokenizerChoice::Unit(tokenizer.unit);
        let lowercase = self.lowercase && !tokenizer.lowercase;
        TextOptions { tokenizer: self.tokenizer.clone().filter(is_other), lowercase, ..self.clone() }
    }

    /// Returns these options, with those of `earlier` where they set nothing.
    pub(crate) fn or(self, earlier: TextOptions) -> TextOptions {
        // A vocabulary that is kept and limits for a new one rule each other out.
        let is_limited = self.max_vocab.is_some() || self.min_count.is_some();
        let makes_its_own = self.vocab.is_none();
        TextOptions {
            format: if self.chooses_format() { self.format } else { earlier.format },
            tokenizer: self.tokenizer.or(earlier.tokenizer),
            lowercase: self.lowercase || earlier.lowercase,
            max_vocab: self.max_vocab.or(earlier.max_vocab.filter(|_| makes_its_own)),
            min_count: self.min_count.or(earlier.min_count.filter(|_| makes_its_own)),
            vocab: self.vocab.or(earlier.vocab.filter(|_| !is_limited)),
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
