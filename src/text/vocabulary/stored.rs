//! A vocabulary on disk, as `vocabulary.json`. `docs/formats.md` describes it.

use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::lists::{dictionary_in, read_list};
use super::{MAX_WORDS, Vocabulary};
use crate::error::{Error, Result, ensure};
use crate::stored::read_json;
use crate::text::subwords::{Definition, Subwords};
use crate::text::tokenizer::{MARKERS, Tokenizer, Unit};
use crate::text::word_table::WordTable;

const VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored<Word, Subwords> {
    version: u32,
    tokenizer: Unit,
    lowercase: bool,
    #[serde(default)]
    trims_lines: bool,
    /// Versions 1 and 2 do not record them.
    quotes: Option<String>,
    checksum: String,
    words: Vec<Word>,
    counts: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subwords: Option<Subwords>,
}

impl Vocabulary {
    /// The vocabulary's file in a model or a prepared folder.
    pub(crate) const FILE_NAME: &str = "vocabulary.json";

    /// Reads the vocabulary of a model or a prepared folder, or a list of words, and keeps its order. The list may be
    /// fairseq's `dict.txt` or the folder that has it, Kaldi's `words.txt`, an ARPA model, or a word on each line.
    ///
    /// A list is given `tokenizer`, or the default. A folder has its own, and is refused if `tokenizer` differs.
    pub fn open(from: impl AsRef<Path>, tokenizer: Option<Tokenizer>) -> Result<Vocabulary> {
        let from = from.as_ref();
        let vocabulary = if from.ends_with(Self::FILE_NAME) {
            Vocabulary::load(&from.with_file_name(""))?
        } else if from.join(Self::FILE_NAME).exists() {
            Vocabulary::load(from)?
        } else {
            let tokenizer = tokenizer.unwrap_or_default();
            let is_subword = matches!(tokenizer.unit, Unit::Bpe | Unit::File);
            ensure!(!is_subword, "a list of words does not say how to cut text into subwords: give a tokenizer's file");
            let missing = || Error::file(from, format!("has neither {} nor dict.txt", Self::FILE_NAME));
            let list = if from.is_dir() { dictionary_in(from, None).ok_or_else(missing)? } else { from.to_owned() };
            let (table, counts) = read_list(&list)?;
            Vocabulary::new(table, counts, tokenizer)
        };
        if let Some(asked) = tokenizer
            && asked != vocabulary.tokenizer
        {
            return Err(Error::file(from, format!("its tokenizer is ({}), not ({asked})", vocabulary.tokenizer)));
        }
        Ok(vocabulary)
    }

    /// Does what [`Vocabulary::open`] does, for a list of the pieces of the `tokenizer.json` or SentencePiece model in
    /// `tokenizer`.
    pub fn open_subwords(from: impl AsRef<Path>, tokenizer: impl AsRef<Path>, lowercase: bool) -> Result<Vocabulary> {
        let subwords = Subwords::open(tokenizer.as_ref())?;
        let list = Vocabulary::open(&from, None)?;
        if !list.consists_of(&subwords) {
            let problem = format!("does not list the pieces of {}", tokenizer.as_ref().display());
            return Err(Error::file(from.as_ref(), problem));
        }
        Ok(list.cut_by(subwords, lowercase))
    }

    /// Reads the vocabulary stored in `folder`.
    pub(crate) fn load(folder: &Path) -> Result<Vocabulary> {
        let path = folder.join(Self::FILE_NAME);
        let stored: Stored<String, Definition> = read_json(&path, VERSION)?;
        let size = stored.words.len();
        if size > MAX_WORDS {
            return Err(Error::file(&path, format!("has {size} words, past the limit of {MAX_WORDS}")));
        }
        if size != stored.counts.len() || !stored.words.iter().take(MARKERS.len()).eq(MARKERS) {
            return Err(Error::file(&path, "is damaged: it needs the four markers first, and a count for each word"));
        }
        let mut table = WordTable::with_capacity(size);
        for word in &stored.words {
            table.push(word);
        }
        let mut vocabulary = Vocabulary::new(table, stored.counts, Tokenizer::new(stored.tokenizer, stored.lowercase));
        if let Some(definition) = stored.subwords {
            let damaged = |problem| Error::file(&path, format!("is damaged: its tokenizer {problem}"));
            vocabulary = vocabulary.with_subwords(Subwords::new(definition).map_err(damaged)?);
        }
        vocabulary = vocabulary.trimming_lines(stored.trims_lines);
        if vocabulary.checksum(stored.quotes.as_deref()) != stored.checksum {
            return Err(Error::file(&path, "is damaged or was edited: its checksum does not match"));
        }
        Ok(Vocabulary { quotes: stored.quotes.map(OnceLock::from).unwrap_or_default(), ..vocabulary })
    }

    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let stored = Stored {
            version: VERSION,
            tokenizer: self.tokenizer.unit,
            lowercase: self.tokenizer.lowercase,
            trims_lines: self.trims_lines,
            quotes: Some(self.quotes().to_owned()),
            checksum: self.checksum(Some(self.quotes())),
            words: self.table.words().collect(),
            counts: self.counts.clone(),
            subwords: self.subwords().map(Subwords::definition),
        };
        serde_json::to_writer(&mut *out, &stored)?;
        writeln!(out)
    }

    fn checksum(&self, quotes: Option<&str>) -> String {
        let of_counts = xxh3_64_with_seed(bytemuck::cast_slice(&self.counts), self.hash);
        format!("{:016x}", quotes.map_or(of_counts, |quotes| xxh3_64_with_seed(quotes.as_bytes(), of_counts)))
    }
}
