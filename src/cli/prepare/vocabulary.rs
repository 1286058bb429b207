//! The flags that say how text is cut into tokens, and which of those get an id.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use gcnn::data::{TextFormat, TextOptions, TokenizerChoice, Unit};

#[derive(clap::Args)]
#[command(next_help_heading = "Vocabulary")]
pub(crate) struct VocabularyArgs {
    /// What counts as one token: whitespace, words, chars, bpe, or a tokenizer.json or SentencePiece model
    #[arg(long, value_name = "UNIT|FILE", value_parser = parse_tokenizer)]
    tokenizer: Option<TokenizerChoice>,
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

pub(crate) fn parse_tokenizer(text: &str) -> Result<TokenizerChoice, &'static str> {
    match Unit::from_str(text, true) {
        Ok(unit) => Ok(TokenizerChoice::Unit(unit)),
        Err(_) if Path::new(text).exists() => Ok(TokenizerChoice::File(text.into())),
        Err(_) => Err("it is none of whitespace, words, chars and bpe, and no file has that name"),
    }
}

impl VocabularyArgs {
    pub fn options(&self, format: TextFormat) -> TextOptions {
        let mut options = TextOptions::default();
        options.format = format;
        options.tokenizer.clone_from(&self.tokenizer);
        options.lowercase = self.lowercase;
        options.max_vocab = self.max_vocab;
        options.min_count = self.min_count;
        options.vocab.clone_from(&self.vocab);
        options
    }
}
