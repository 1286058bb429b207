//! Makes a dataset from text, in a folder or in temporary files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::corpus::{Corpus, Reading};
use super::dataset::{Dataset, MANIFEST, SplitName};
use super::encode::{Selection, count_and_encode, encode};
use super::shard::Split;
use super::shard::writer::ShardWriter;
use super::split_files::split_files;
use crate::atomic::Staged;
use crate::error::{Error, Result, ensure, ensure_setting};
use crate::text::{MARKERS, STDIN, Subwords, TextFormat, Tokenizer, Unit, Vocabulary, is_fairseq_data};
use crate::threads::Limit;

/// The text of a dataset, and how its vocabulary is chosen. Any file may be compressed, and one may be `-`, for stdin.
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
}

/// How much of the text has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes read so far, over all files.
    pub bytes: u64,
    /// What `bytes` will reach. It is unknown if there is a pipe among the files.
    pub total_bytes: Option<u64>,
}

impl PrepareOptions {
    /// Training files alone, split on whitespace, with every word kept.
    pub fn new(train: impl IntoIterator<Item = impl Into<PathBuf>>) -> PrepareOptions {
        PrepareOptions { train: train.into_iter().map(Into::into).collect(), ..PrepareOptions::default() }
    }

    /// The options for a folder of splits, such as `train.txt`, `valid.txt` and `test.txt`, which are split on
    /// whitespace; for a folder from `fairseq-preprocess`, with its dictionary; or for one file, which is taken as
    /// prose: cut into subwords that are learnt from it, and a little held out.
    pub fn for_path(path: impl AsRef<Path>) -> Result<PrepareOptions> {
        let path = path.as_ref();
        if !path.is_dir() {
            let tokenizer = Tokenizer::new(Unit::Bpe, false);
            return Ok(PrepareOptions { tokenizer, min_count: 2, hold_out: true, ..PrepareOptions::new([path]) });
        }
        let train = split_files(path, SplitName::Train)?;
        let Some(first) = train.first() else {
            return Err(Error::file(
                path,
                format!("has neither train.txt nor {MANIFEST}, nor another file named train"),
            ));
        };
        let valid = split_files(path, SplitName::Valid)?.pop();
        let test = split_files(path, SplitName::Test)?.pop();
        let mut vocabulary = None;
        if is_fairseq_data(first) {
            vocabulary = Some(Arc::new(Vocabulary::open(path, None)?));
        }
        Ok(PrepareOptions { valid, test, vocabulary, ..PrepareOptions::new(train) })
    }

    /// Replaces the settings for a new vocabulary with one that exists.
    #[must_use]
    pub fn with_vocabulary(self, vocabulary: Arc<Vocabulary>) -> PrepareOptions {
        PrepareOptions { vocabulary: Some(vocabulary), tokenizer_file: None, max_vocab: None, min_count: 0, ..self }
    }

    /// Refuses what can be refused without reading the training text.
    fn open(&self) -> Result<Texts> {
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
        let files = || self.train.iter().chain(&self.valid).chain(&self.test);
        ensure!(files().filter(|&path| path == Path::new(STDIN)).count() <= 1, "stdin (-) can be read only once");
        let subwords = match &self.vocabulary {
            Some(given) => given.tokenizer_file().cloned(),
            None => self.tokenizer_file.as_deref().map(Subwords::open).transpose()?,
        };
        let reading = Reading { format: self.format.clone(), subwords };
        // A bad line in the small files must not wait until all of the training text has been read.
        let sizes = files().enumerate().map(|(index, path)| reading.check_ahead(path, index >= self.train.len()));
        let total_bytes = sizes.collect::<Result<Vec<_>>>()?.into_iter().sum();
        let train = Corpus::of_files(&self.train, &reading);
        let corpus = |path: &Option<PathBuf>| path.is_some().then(|| Corpus::of_files(path.as_slice(), &reading));
        Ok(Texts {
            train: if self.hold_out && self.valid.is_none() { train.holding_out() } else { train },
            valid: corpus(&self.valid),
            test: corpus(&self.test),
            subwords: reading.subwords,
            total_bytes,
        })
    }
}

#[derive(Default)]
struct Texts {
    train: Corpus,
    valid: Option<Corpus>,
    test: Option<Corpus>,
    subwords: Option<Subwords>,
    /// The size of all files, if it is known.
    total_bytes: Option<u64>,
}

impl Dataset {
    /// Encodes text into the folder `out`, which must not hold a dataset or a model. A failure leaves nothing behind.
    pub fn prepare(
        options: &PrepareOptions,
        out: impl AsRef<Path>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Dataset> {
        let out = out.as_ref();
        check_vacant(out)?;
        let texts = options.open()?;
        let missing: Vec<&Path> = out.ancestors().take_while(|folder| !folder.exists()).collect();
        let result = prepare_into(texts, options, out, &mut progress);
        if result.is_err() {
            // The first error is the one to report, and a folder that someone else has filled meanwhile stays.
            for folder in missing {
                let _ = fs::remove_dir(folder);
            }
        }
        result
    }

    /// Encodes text into temporary files, which vanish with the dataset or the process.
    pub fn temporary(options: &PrepareOptions, mut progress: impl FnMut(Progress)) -> Result<Dataset> {
        build(options.open()?, options, &mut temporary_shard, &mut progress)
    }

    /// A temporary dataset of text in memory, split on whitespace.
    pub(crate) fn from_text(train: &str, valid: Option<&str>) -> Result<Dataset> {
        let train = Corpus::of_text("training text", train.to_owned())?;
        let valid = valid.map(|text| Corpus::of_text("validation text", text.to_owned())).transpose()?;
        build(Texts { train, valid, ..Texts::default() }, &PrepareOptions::default(), &mut temporary_shard, &mut |_| {})
    }
}

fn check_vacant(out: &Path) -> Result<()> {
    if out.exists() && !out.is_dir() {
        return Err(Error::file(out, "is a file, and the output must be a folder"));
    }
    let names = [MANIFEST, Vocabulary::FILE_NAME].map(String::from);
    match names.into_iter().chain(SplitName::ALL.map(SplitName::file_name)).find(|name| out.join(name).exists()) {
        Some(name) => Err(Error::file(out, format!("already holds data ({name}); choose another folder or remove it"))),
        None => Ok(()),
    }
}

fn prepare_into(
    texts: Texts,
    options: &PrepareOptions,
    out: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<Dataset> {
    fs::create_dir_all(out).map_err(Error::io(out))?;
    let mut staged = Vec::new();
    let mut staged_shard = |name: SplitName| {
        let path = out.join(name.file_name());
        let file = Staged::new(&path)?;
        let shard = ShardWriter::new(file.file().try_clone().map_err(Error::io(&path))?, &path);
        staged.push(file);
        Ok(shard)
    };
    let dataset = build(texts, options, &mut staged_shard, progress)?;
    staged.push(Staged::holding(&out.join(Vocabulary::FILE_NAME), |out| dataset.vocabulary.write(out))?);
    staged.push(Staged::holding(&out.join(MANIFEST), |out| dataset.write_manifest(out))?);
    // A full disk may show only now, and must do so before any file has its name.
    for file in &staged {
        file.file().sync_all().map_err(Error::io(out))?;
    }
    check_vacant(out)?;
    // Not every system renames a file that is mapped.
    let sources: Vec<_> = dataset.splits.into_iter().map(|(name, split)| (name, split.source())).collect();
    for file in staged {
        file.commit()?;
    }
    let mut splits = BTreeMap::new();
    for (name, source) in sources {
        let split = Split::open(&out.join(name.file_name()), &dataset.vocabulary)?;
        splits.insert(name, split.made_from(source));
    }
    Ok(Dataset { splits, ..dataset })
}

fn temporary_shard(name: SplitName) -> Result<ShardWriter> {
    let folder = std::env::temp_dir();
    let file = tempfile::tempfile_in(&folder).map_err(Error::io(&folder))?;
    Ok(ShardWriter::new(file, &folder.join(name.file_name())))
}

fn build(
    Texts { mut train, valid, test, subwords, total_bytes }: Texts,
    options: &PrepareOptions,
    new_shard: &mut dyn FnMut(SplitName) -> Result<ShardWriter>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Dataset> {
    let _limit = Limit::new(options.threads)?;
    let report = &mut |bytes| progress(Progress { bytes, total_bytes });
    let shard = new_shard(SplitName::Train)?;
    let (vocabulary, split) = match &options.vocabulary {
        Some(given) => (Arc::clone(given), encode(&mut train, given, shard, report)?),
        None => {
            let PrepareOptions { tokenizer, max_vocab, min_count, .. } = *options;
            let selection = Selection { tokenizer, max_vocab, min_count };
            let (new, split) = count_and_encode(&mut train, selection, subwords, shard, report)?;
            (Arc::new(new), split)
        }
    };
    let mut splits = BTreeMap::from([(SplitName::Train, split)]);
    let mut done = train.bytes_read();
    if let Some(mut text) = train.into_held_out() {
        let shard = new_shard(SplitName::Valid)?;
        let split = encode(&mut text, &vocabulary, shard, &mut |_| {})?;
        splits.insert(SplitName::Valid, split);
    }
    for (name, text) in [(SplitName::Valid, valid), (SplitName::Test, test)] {
        let Some(mut text) = text else { continue };
        let shard = new_shard(name)?;
        let split = encode(&mut text, &vocabulary, shard, &mut |bytes| report(done + bytes))?;
        splits.insert(name, split);
        done += text.bytes_read();
    }
    Ok(Dataset { vocabulary, splits, best_perplexity: None })
}

#[cfg(test)]
mod tests;
