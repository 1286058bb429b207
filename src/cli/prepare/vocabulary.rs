//! The flags that say how text is cut into tokens, and which of those get an id.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueEnum;

use crate::data::{PrepareOptions, Tokenizer, Unit, Vocabulary};
use crate::error::Result;

#[derive(clap::Args)]
#[command(next_help_heading = "Vocabulary")]
pub(in crate::cli) struct VocabularyArgs {
    /// What counts as one token: whitespace, words, chars, bpe, or a tokenizer.json or SentencePiece model
    #[arg(long, value_name = "UNIT|FILE", value_parser = TokenizerArg::parse)]
    tokenizer: Option<TokenizerArg>,
    /// Put the text into lower case
    #[arg(long)]
    lowercase: bool,
    /// Keep the N most frequent entries, or learn that many subwords; the four markers are included
    #[arg(long, value_name = "N")]
    max_vocab: Option<usize>,
    /// Keep the words that occur at least N times
    #[arg(long, value_name = "N")]
    min_count: Option<u64>,
    /// Keep the ids of a model, a prepared folder, a fairseq dictionary or a list of words
    #[arg(long, value_name = "FROM", conflicts_with_all = ["max_vocab", "min_count"])]
    vocab: Option<PathBuf>,
}

#[derive(Clone)]
pub(in crate::cli) enum TokenizerArg {
    Unit(Unit),
    File(PathBuf),
}

impl TokenizerArg {
    pub fn parse(text: &str) -> Result<TokenizerArg, &'static str> {
        match Unit::from_str(text, true) {
            Ok(unit) => Ok(TokenizerArg::Unit(unit)),
            Err(_) if Path::new(text).exists() => Ok(TokenizerArg::File(text.into())),
            Err(_) => Err("it is none of whitespace, words, chars and bpe, and no file has that name"),
        }
    }

    /// The vocabulary at `from`. One that has its own tokenizer keeps it, and is refused if another is asked for.
    pub fn open_vocabulary(asked: Option<&TokenizerArg>, lowercase: bool, from: &Path) -> Result<Vocabulary> {
        match asked {
            Some(TokenizerArg::File(file)) => Vocabulary::open_subwords(from, file, lowercase),
            Some(&TokenizerArg::Unit(unit)) => Vocabulary::open(from, Some(Tokenizer::new(unit, lowercase))),
            None => Vocabulary::open(from, lowercase.then(|| Tokenizer::new(Unit::default(), true))),
        }
    }
}

impl VocabularyArgs {
    pub fn is_given(&self) -> bool {
        let VocabularyArgs { tokenizer, lowercase, max_vocab, min_count, vocab } = self;
        tokenizer.is_some() || *lowercase || max_vocab.is_some() || min_count.is_some() || vocab.is_some()
    }

    /// `options`, with what was given in place of its settings.
    pub fn apply(&self, mut options: PrepareOptions) -> Result<PrepareOptions> {
        if let Some(from) = &self.vocab {
            let vocabulary = TokenizerArg::open_vocabulary(self.tokenizer.as_ref(), self.lowercase, from)?;
            return Ok(options.with_vocabulary(Arc::new(vocabulary)));
        }
        if self.is_given() {
            options.vocabulary = None;
        }
        match &self.tokenizer {
            Some(TokenizerArg::Unit(unit)) => options.tokenizer.unit = *unit,
            Some(TokenizerArg::File(file)) => {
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
}
