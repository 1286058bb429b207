//! Makes a dataset from text, in a folder or in temporary files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::corpus::{Corpus, check_ahead};
use super::dataset::MANIFEST;
use super::encode::{count_and_encode, encode};
use super::shard::ShardWriter;
use super::text::STDIN;
use super::vocabulary::MARKERS;
use super::{Dataset, Split, SplitName, Tokenizer, Unit, Vocabulary};
use crate::atomic::Staged;
use crate::error::{Error, Result, ensure};

/// The text of a dataset, and how its vocabulary is chosen. Any file may be gzipped, and one may be `-`, for stdin.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PrepareOptions {
    /// The training text, in order.
    pub train: Vec<PathBuf>,
    /// The validation text.
    pub valid: Option<PathBuf>,
    /// The test text.
    pub test: Option<PathBuf>,
    /// Whether, without `valid`, to take up to a twentieth of the training lines for validation.
    pub hold_out: bool,
    /// A vocabulary to use, with its own tokenizer, instead of making one from the training text.
    pub vocabulary: Option<Arc<Vocabulary>>,
    /// The tokenizer of a new vocabulary.
    pub tokenizer: Tokenizer,
    /// The most entries in a new vocabulary, its four markers included.
    pub max_vocab: Option<usize>,
    /// How often a word must occur to enter a new vocabulary.
    pub min_count: u64,
}

/// How much of the text has been read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Over all files.
    pub bytes: u64,
    /// What `bytes` will reach; unknown if there is a pipe among the files.
    pub total_bytes: Option<u64>,
}

impl PrepareOptions {
    /// Training files alone, split on whitespace, with every word kept.
    pub fn new(train: impl IntoIterator<Item = impl Into<PathBuf>>) -> PrepareOptions {
        PrepareOptions { train: train.into_iter().map(Into::into).collect(), ..PrepareOptions::default() }
    }

    /// The options for a folder with `train.txt`, and perhaps `valid.txt` and `test.txt`; or for one file, which is
    /// taken as prose: split into words and punctuation, without the words that occur once, and a little held out.
    pub fn for_path(path: impl AsRef<Path>) -> Result<PrepareOptions> {
        let path = path.as_ref();
        if !path.is_dir() {
            let tokenizer = Tokenizer::new(Unit::Words, false);
            return Ok(PrepareOptions { tokenizer, min_count: 2, hold_out: true, ..PrepareOptions::new([path]) });
        }
        let [train, valid, test] = SplitName::ALL.map(|name| {
            let candidates = ["txt", "txt.gz"].map(|extension| path.join(format!("{name}.{extension}")));
            candidates.into_iter().find(|file| file.symlink_metadata().is_ok())
        });
        let train = train.ok_or_else(|| Error::file(path, format!("has neither train.txt nor {MANIFEST}")))?;
        Ok(PrepareOptions { valid, test, ..PrepareOptions::new([train]) })
    }

    /// Replaces the settings for a new vocabulary with one that exists.
    #[must_use]
    pub fn with_vocabulary(self, vocabulary: Arc<Vocabulary>) -> PrepareOptions {
        PrepareOptions { vocabulary: Some(vocabulary), max_vocab: None, min_count: 0, ..self }
    }

    /// Refuses what can be refused without reading the training text. Returns the size of all files, if known.
    fn check(&self) -> Result<Option<u64>> {
        ensure!(!self.train.is_empty(), "there is no training file");
        ensure!(
            self.vocabulary.is_none() || (self.max_vocab.is_none() && self.min_count <= 1),
            "--vocab keeps a vocabulary as it is, so it cannot go with --max-vocab or --min-count"
        );
        ensure!(
            self.max_vocab.is_none_or(|size| size > MARKERS.len()),
            "--max-vocab must be at least 5: it includes {}",
            MARKERS.join(" ")
        );
        let files = || self.train.iter().chain(&self.valid).chain(&self.test);
        ensure!(files().filter(|&path| path == Path::new(STDIN)).count() <= 1, "stdin (-) can be read only once");
        // A bad line in the small files must not wait until all of the training text has been read.
        let sizes = files().enumerate().map(|(index, path)| check_ahead(path, index >= self.train.len()));
        Ok(sizes.collect::<Result<Vec<_>>>()?.into_iter().sum())
    }

    fn texts(&self) -> Texts {
        let train = Corpus::of_files(&self.train);
        let [valid, test] =
            [&self.valid, &self.test].map(|path| path.is_some().then(|| Corpus::of_files(path.as_slice())));
        Texts { train: if self.hold_out && valid.is_none() { train.holding_out() } else { train }, valid, test }
    }
}

struct Texts {
    train: Corpus,
    valid: Option<Corpus>,
    test: Option<Corpus>,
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
        let total_bytes = options.check()?;
        let missing: Vec<&Path> = out.ancestors().take_while(|folder| !folder.exists()).collect();
        let result = prepare_into(options, out, &mut |bytes| progress(Progress { bytes, total_bytes }));
        if result.is_err() {
            // The first error is the one to report, and a folder that someone else has filled meanwhile stays.
            missing.into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
        }
        result
    }

    /// Encodes text into temporary files, which vanish with the dataset or the process.
    pub fn temporary(options: &PrepareOptions, mut progress: impl FnMut(Progress)) -> Result<Dataset> {
        let total_bytes = options.check()?;
        build(options.texts(), options, &mut temporary_shard, &mut |bytes| progress(Progress { bytes, total_bytes }))
    }

    /// A temporary dataset of text in memory, split on whitespace.
    pub(crate) fn from_text(train: &str, valid: Option<&str>) -> Result<Dataset> {
        let train = Corpus::of_text("training text", train.to_owned())?;
        let valid = valid.map(|text| Corpus::of_text("validation text", text.to_owned())).transpose()?;
        build(Texts { train, valid, test: None }, &PrepareOptions::default(), &mut temporary_shard, &mut |_| {})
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

fn prepare_into(options: &PrepareOptions, out: &Path, report: &mut dyn FnMut(u64)) -> Result<Dataset> {
    fs::create_dir_all(out).map_err(Error::io(out))?;
    let mut staged = Vec::new();
    let mut staged_shard = |name: SplitName| {
        let path = out.join(name.file_name());
        let file = Staged::new(&path)?;
        let shard = ShardWriter::new(file.file().try_clone().map_err(Error::io(&path))?, &path);
        staged.push(file);
        Ok(shard)
    };
    let dataset = build(options.texts(), options, &mut staged_shard, report)?;
    let (vocabulary, manifest) = (Staged::new(&out.join(Vocabulary::FILE_NAME))?, Staged::new(&out.join(MANIFEST))?);
    vocabulary.write(|out| dataset.vocabulary.write(out))?;
    manifest.write(|out| dataset.write_manifest(out))?;
    staged.extend([vocabulary, manifest]);
    // A full disk may show only now, and must do so before any file has its name.
    staged.iter().try_for_each(|file| file.file().sync_all()).map_err(Error::io(out))?;
    check_vacant(out)?;
    // Not every system renames a file that is mapped.
    let names: Vec<SplitName> = dataset.splits.into_keys().collect();
    staged.into_iter().try_for_each(Staged::commit)?;
    let splits =
        names.into_iter().map(|name| Ok((name, Split::open(&out.join(name.file_name()), &dataset.vocabulary)?)));
    Ok(Dataset { splits: splits.collect::<Result<_>>()?, ..dataset })
}

fn temporary_shard(name: SplitName) -> Result<ShardWriter> {
    let folder = std::env::temp_dir();
    let file = tempfile::tempfile_in(&folder).map_err(Error::io(&folder))?;
    Ok(ShardWriter::new(file, &folder.join(name.file_name())))
}

fn build(
    Texts { mut train, valid, test }: Texts,
    options: &PrepareOptions,
    new_shard: &mut dyn FnMut(SplitName) -> Result<ShardWriter>,
    report: &mut dyn FnMut(u64),
) -> Result<Dataset> {
    let shard = new_shard(SplitName::Train)?;
    let (vocabulary, split) = match &options.vocabulary {
        Some(given) => (Arc::clone(given), encode(&mut train, given, shard, report)?),
        None => count_and_encode(&mut train, options, shard, report).map(|(new, split)| (Arc::new(new), split))?,
    };
    let mut splits = BTreeMap::from([(SplitName::Train, split)]);
    let mut done = train.bytes_read();
    if let Some(text) = train.into_held_out() {
        let mut text = Corpus::of_text("held-out text", text)?;
        splits.insert(SplitName::Valid, encode(&mut text, &vocabulary, new_shard(SplitName::Valid)?, &mut |_| {})?);
    }
    for (name, text) in [(SplitName::Valid, valid), (SplitName::Test, test)] {
        let Some(mut text) = text else { continue };
        splits.insert(name, encode(&mut text, &vocabulary, new_shard(name)?, &mut |bytes| report(done + bytes))?);
        done += text.bytes_read();
    }
    Ok(Dataset { vocabulary, splits, best_perplexity: None })
}

#[cfg(test)]
mod tests;
