//! Makes a dataset from text, in a folder or in temporary files.

mod options;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

pub use options::PrepareOptions;

use super::corpus::Corpus;
use super::dataset::{Dataset, MANIFEST, SplitName};
use super::encode::{Selection, count_and_encode, encode};
use super::progress::{Flow, Progress};
use super::shard::Split;
use super::shard::writer::ShardWriter;
use crate::atomic::Staged;
use crate::error::{Error, Result, ensure};
use crate::text::{IdReader, STDIN, Subwords, TextReader, Tokenizer, Unit, Vocabulary, holds_ids};
use crate::threads::Limit;

#[derive(Default)]
struct Texts {
    train: Corpus,
    valid: Option<Corpus>,
    test: Option<Corpus>,
    subwords: Option<Subwords>,
    /// The size of all files, if it is known.
    total_bytes: Option<u64>,
}

impl Texts {
    /// Refuses a file that is missing or empty. A bad line in the small files must not wait until all of the training
    /// text has been read, so those are checked whole.
    fn open(options: &PrepareOptions) -> Result<Texts> {
        options.check()?;
        let [train, valid, test] = SplitName::ALL.map(|name| options.files(name));
        let (train, valid, test) = (train?, valid?, test?);
        let files = || train.iter().chain(&valid).chain(&test);
        ensure!(files().filter(|&path| path == Path::new(STDIN)).count() <= 1, "stdin (-) can be read only once");
        let subwords = options
            .tokenizer_file
            .as_deref()
            .filter(|_| options.vocabulary.is_none())
            .map(Subwords::open)
            .transpose()?;
        let of_pieces = |subwords| Arc::new(Vocabulary::of_subwords(subwords, Tokenizer::new(Unit::File, false)));
        let has_ids = files().any(|path| holds_ids(path));
        let of_ids = options.vocabulary.clone().or_else(|| subwords.clone().filter(|_| has_ids).map(of_pieces));
        let mut total_bytes = Some(0);
        for (index, path) in files().enumerate() {
            // A pipe can be read only once, so it has no size and is judged when its turn comes.
            let metadata = (path != Path::new(STDIN)).then(|| path.metadata().map_err(Error::io(path))).transpose()?;
            let bytes = metadata.filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
            if bytes.is_some()
                && of_ids.as_ref().map_or(Ok(None), |vocabulary| IdReader::open(path, vocabulary))?.is_none()
            {
                TextReader::open(path, &options.format)?.check(index >= train.len())?;
            }
            total_bytes = total_bytes.zip(bytes).map(|(total, bytes)| total + bytes);
        }
        let corpus = |files: &[_]| Corpus::of_files(files, &options.format);
        Ok(Texts {
            train: if options.hold_out && valid.is_empty() { corpus(&train).holding_out() } else { corpus(&train) },
            valid: (!valid.is_empty()).then(|| corpus(&valid)),
            test: (!test.is_empty()).then(|| corpus(&test)),
            subwords,
            total_bytes,
        })
    }
}

impl Dataset {
    /// Encodes text into the folder `out`, which must not hold a dataset or a model. A failure leaves nothing behind.
    pub fn prepare<F: Flow>(
        options: &PrepareOptions,
        out: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> F,
    ) -> Result<Dataset> {
        let out = out.as_ref();
        check_vacant(out)?;
        let _limit = Limit::new(options.threads)?;
        let texts = Texts::open(options)?;
        let missing: Vec<&Path> = out.ancestors().take_while(|folder| !folder.exists()).collect();
        let result = prepare_into(texts, options, out, &mut |read| progress(read).into_result());
        if result.is_err() {
            // The first error is the one to report, and a folder that someone else has filled meanwhile stays.
            for folder in missing {
                let _ = fs::remove_dir(folder);
            }
        }
        result
    }

    /// Encodes text into temporary files, which vanish with the dataset or the process.
    pub fn temporary<F: Flow>(options: &PrepareOptions, mut progress: impl FnMut(Progress) -> F) -> Result<Dataset> {
        let _limit = Limit::new(options.threads)?;
        build(Texts::open(options)?, options, &mut temporary_shard, &mut |read| progress(read).into_result())
    }

    /// A temporary dataset of text in memory, split on whitespace.
    pub(crate) fn from_text(train: &str, valid: Option<&str>) -> Result<Dataset> {
        let train = Corpus::of_text("training text", train.to_owned())?;
        let valid = valid.map(|text| Corpus::of_text("validation text", text.to_owned())).transpose()?;
        build(Texts { train, valid, ..Texts::default() }, &PrepareOptions::default(), &mut temporary_shard, &mut |_| {
            Ok(())
        })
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
    progress: &mut dyn FnMut(Progress) -> Result<()>,
) -> Result<Dataset> {
    fs::create_dir_all(out).map_err(Error::io(out))?;
    let mut shards = BTreeMap::new();
    let mut staged_shard = |name: SplitName| {
        let path = out.join(name.file_name());
        let file = Staged::new(&path)?;
        let shard = ShardWriter::new(file.file().try_clone().map_err(Error::io(&path))?, &path);
        shards.insert(name, file);
        Ok(shard)
    };
    let dataset = build(texts, options, &mut staged_shard, progress)?;
    // A short text has nothing to hold out.
    let mut staged: Vec<Staged> = dataset.splits.keys().filter_map(|name| shards.remove(name)).collect();
    staged.push(Staged::holding(&out.join(Vocabulary::FILE_NAME), |out| dataset.vocabulary.write(out))?);
    staged.push(Staged::holding(&out.join(MANIFEST), |out| dataset.write_manifest(out))?);
    // A full disk may show only now, and must do so before any file has its name.
    staged.iter().try_for_each(Staged::sync)?;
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
    progress: &mut dyn FnMut(Progress) -> Result<()>,
) -> Result<Dataset> {
    let report = &mut |bytes| progress(Progress { bytes, total_bytes });
    let shard = new_shard(SplitName::Train)?;
    let (vocabulary, split) = match &options.vocabulary {
        Some(given) => {
            let mut appended = encode(&mut train, given, shard, report)?;
            let counts = std::mem::take(&mut appended.counts);
            let vocabulary = if options.recounts { Arc::new(given.recounted(counts)) } else { given.clone() };
            (vocabulary, appended.finish(given, None)?)
        }
        None => {
            let PrepareOptions { tokenizer, max_vocab, min_count, trims_lines, .. } = *options;
            // Ids stay as they are, so a model of them has to read spacing.
            let trims_lines = trims_lines && !train.paths.iter().any(|path| holds_ids(path));
            let selection = Selection { tokenizer, max_vocab, min_count, trims_lines };
            let (new, split) = count_and_encode(&mut train, selection, subwords, shard, report)?;
            (Arc::new(new), split)
        }
    };
    let mut splits = BTreeMap::from([(SplitName::Train, split)]);
    let mut done = train.bytes_read();
    let mut skipped = train.skipped.clone();
    for (name, text) in [(SplitName::Valid, valid.or(train.into_held_out())), (SplitName::Test, test)] {
        let Some(mut text) = text else { continue };
        // What is held out has been counted with the training text.
        let share = u64::from(text.part.is_none());
        let appended = encode(&mut text, &vocabulary, new_shard(name)?, &mut |bytes| report(done + share * bytes))?;
        if !appended.is_empty() {
            splits.insert(name, appended.finish(&vocabulary, None)?);
        }
        done += share * text.bytes_read();
        skipped.add(text.skipped);
    }
    let warnings = options.warnings.iter().cloned().chain(skipped.warning()).collect();
    Ok(Dataset { vocabulary, splits, best_perplexity: None, warnings })
}

#[cfg(test)]
mod tests;
