//! A prepared corpus: a vocabulary and up to three splits.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::batch::Batch;
use super::shard::{SourceText, Split};
use crate::error::{Error, Result};
use crate::stored::read_json;
use crate::text::Vocabulary;

/// This file lists a prepared folder's shards. It is written last, so a folder that has it is complete.
pub(super) const MANIFEST: &str = "dataset.json";
const VERSION: u32 = 3;
/// A split of up to this size is checked whole when it is opened, so that damage shows before any work.
const MOST_TOKENS_VERIFIED_AT_OPEN: u64 = 1 << 24;

/// A part of a corpus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SplitName {
    /// The text to learn from.
    Train,
    /// The text that steers training.
    Valid,
    /// The text for the final measurement.
    Test,
}

impl SplitName {
    pub(super) const ALL: [SplitName; 3] = [SplitName::Train, SplitName::Valid, SplitName::Test];

    pub(super) fn file_name(self) -> String {
        format!("{self}.shard")
    }
}

impl fmt::Display for SplitName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            SplitName::Train => "train",
            SplitName::Valid => "valid",
            SplitName::Test => "test",
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: u32,
    /// Each split's fingerprint.
    splits: BTreeMap<SplitName, String>,
    /// What each split's ids do not show of its text. Version 1 does not record it.
    #[serde(default)]
    texts: BTreeMap<SplitName, SourceText>,
    /// It covers `texts`, whose numbers enter results. Versions 1 and 2 have none.
    checksum: Option<String>,
}

impl Manifest {
    fn expected_checksum(&self) -> String {
        format!("{:016x}", xxh3_64(serde_json::json!(self.texts).to_string().as_bytes()))
    }

    fn is_whole(&self) -> bool {
        self.checksum.as_ref().map_or(self.version < 3, |checksum| *checksum == self.expected_checksum())
    }
}

/// A vocabulary, and text encoded with it.
///
/// ```
/// use gcnn::data::{Dataset, PrepareOptions};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (text, folder) = (scratch.path().join("train.txt"), scratch.path().join("data"));
/// std::fs::write(&text, "the cat sat\nthe dog sat\n")?;
/// let mut options = PrepareOptions::new([text]);
/// options.min_count = 2;
/// Dataset::prepare(&options, &folder, |_| {})?;
///
/// let dataset = Dataset::open(&folder)?;
/// assert_eq!((dataset.train().tokens(), dataset.train().oov()), (8, 2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Dataset {
    pub(super) vocabulary: Arc<Vocabulary>,
    /// It always has the training split.
    pub(super) splits: BTreeMap<SplitName, Split>,
    pub(super) best_perplexity: Option<f64>,
    pub(super) warnings: Vec<String>,
}

impl Dataset {
    /// Opens a folder made by [`Dataset::prepare`].
    pub fn open(folder: impl AsRef<Path>) -> Result<Dataset> {
        let folder = folder.as_ref();
        if !Dataset::is_prepared(folder) {
            folder.metadata().map_err(Error::io(folder))?;
            return Err(Error::file(folder, format!("is not a prepared folder: it has no {MANIFEST}")));
        }
        let manifest: Manifest = read_json(&folder.join(MANIFEST), VERSION)?;
        if !manifest.splits.contains_key(&SplitName::Train) {
            return Err(Error::file(&folder.join(MANIFEST), "is damaged: it lists no training split"));
        }
        if !manifest.is_whole() {
            return Err(Error::file(&folder.join(MANIFEST), "is damaged or was edited: its checksum does not match"));
        }
        let vocabulary = Arc::new(Vocabulary::load(folder)?);
        let mut splits = BTreeMap::new();
        for (name, listed) in manifest.splits {
            let path = folder.join(name.file_name());
            let split = Split::open(&path, &vocabulary)?.made_from(manifest.texts.get(&name).copied());
            if fingerprint(&split) != listed {
                return Err(Error::file(&path, format!("is not the shard that {MANIFEST} lists")));
            }
            if split.tokens() <= MOST_TOKENS_VERIFIED_AT_OPEN {
                split.verify()?;
            }
            splits.insert(name, split);
        }
        Ok(Dataset { vocabulary, splits, best_perplexity: None, warnings: Vec::new() })
    }

    /// The vocabulary of every split.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// The training split.
    pub fn train(&self) -> &Split {
        &self.splits[&SplitName::Train]
    }

    /// The split of this name, if there is one.
    pub fn split(&self, name: SplitName) -> Option<&Split> {
        self.splits.get(&name)
    }

    /// The splits that there are, in the order training, validation, test.
    pub fn splits(&self) -> impl Iterator<Item = (SplitName, &Split)> {
        self.splits.iter().map(|(&name, split)| (name, split))
    }

    /// What was left out when its text was read: files that are in no split, missing shards and bad records.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// For the built-in corpus, the validation perplexity of the grammar that generated it.
    pub fn best_perplexity(&self) -> Option<f64> {
        self.best_perplexity
    }

    /// Whether `path` is a folder for [`Dataset::open`].
    pub fn is_prepared(path: impl AsRef<Path>) -> bool {
        path.as_ref().join(MANIFEST).exists()
    }

    /// Whether this is the text that the vocabulary was counted in: its training and validation splits hold every word
    /// as often as it was counted, and hardly more than was held out then.
    pub(crate) fn is_what_was_counted(&self) -> Result<bool> {
        let mut found = vec![0u64; self.vocabulary.len()];
        for split in [SplitName::Train, SplitName::Valid].into_iter().filter_map(|name| self.split(name)) {
            split.ids(0..split.tokens())?.iter().for_each(|&id| found[id as usize] += 1);
        }
        let words = Vocabulary::UNK as usize + 1..;
        let (found, counted) = (&found[words.clone()], &self.vocabulary.counts()[words]);
        let has_all = found.iter().zip(counted).all(|(found, counted)| found >= counted);
        Ok(has_all && 8 * found.iter().sum::<u64>() <= 9 * counted.iter().sum::<u64>())
    }

    /// Whether most of the first lines to train on have tokens for spacing at their ends.
    pub(crate) fn has_padded_lines(&self) -> Result<bool> {
        let train = self.train();
        let lines = if self.vocabulary.keeps_spacing_at_ends() { train.lines().min(200) } else { 0 };
        let mut padded = 0;
        for index in 0..lines {
            let line = train.line(index)?;
            let text = self.vocabulary.decode(train.ids(line.start.max(line.end.saturating_sub(100))..line.end - 1)?);
            let start = self.vocabulary.decode(train.ids(line.start..(line.start + 2).min(line.end - 1))?);
            padded += u64::from(text.ends_with(' ') || start.starts_with(' '));
        }
        Ok(10 * padded > 9 * lines)
    }

    /// The start of the training text, to count arithmetic on.
    pub(crate) fn sample(&self) -> Result<Batch> {
        const SAMPLE_TOKENS: u64 = 1 << 20;
        self.train().check_unchanged()?;
        let ids = self.train().ids(0..self.train().tokens().min(SAMPLE_TOKENS))?;
        let mut batch = Batch::new();
        batch.push(ids, ids)?;
        Ok(batch)
    }

    pub(super) fn write_manifest(&self, out: &mut dyn Write) -> io::Result<()> {
        let splits = self.splits().map(|(name, split)| (name, fingerprint(split))).collect();
        let texts = self.splits().filter_map(|(name, split)| Some((name, split.source()?))).collect();
        let mut manifest = Manifest { version: VERSION, splits, texts, checksum: None };
        manifest.checksum = Some(manifest.expected_checksum());
        serde_json::to_writer_pretty(&mut *out, &manifest)?;
        writeln!(out)
    }
}

fn fingerprint(split: &Split) -> String {
    format!("{:016x}", split.fingerprint())
}
