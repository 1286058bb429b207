//! Finds the texts in a folder, and its splits by the names that corpora give them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::dataset::SplitName;
use crate::error::{Error, Result};
use crate::text::{Vocabulary, without_compression_suffix};

/// What lies beside a corpus, and is no text.
const OTHER_EXTENSIONS: &str = "idx index metadata shard pyc pkl pt model vocab safetensors md5 sha256 crc lock png \
    jpg svg wav mp3 flac";
/// The same by the name, which may go on after a dot.
const OTHER_NAMES: &str = "readme license licence dict tokenizer.json tokenizer_config special_tokens_map dataset_info \
    dataset_infos _success thumbs.db config.json vocabulary.json dataset.json recipe.json result.json metrics.jsonl \
    events.out";
/// Text that is seldom part of the corpus beside it. It is left out with a warning.
const ASIDE_EXTENSIONS: &str = "log py ipynb sh yaml yml toml ini bak";
/// A message names this many files.
const MOST_NAMED: usize = 8;

/// The texts of a folder.
#[derive(Default)]
pub(crate) struct Folder {
    /// Each split's files, in order. If the folder has no splits, all of its texts are for training.
    pub splits: BTreeMap<SplitName, Vec<PathBuf>>,
    pub has_splits: bool,
    /// What a user should know, such as which texts are in no split.
    pub warnings: Vec<String>,
}

/// A file whose path has a word for a split.
struct Named<'a> {
    path: &'a Path,
    split: SplitName,
    /// How many folders down that word is.
    depth: usize,
    /// The other words of that part of the path, without numbers and extensions.
    others: Vec<String>,
}

/// Returns the files at `path` that hold text: the file itself, or those in the folder and below it, in order.
pub fn text_files(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let path = path.as_ref();
    if path.is_dir() { Ok(texts_and_asides(path)?.0) } else { Ok(vec![path.to_owned()]) }
}

fn texts_and_asides(path: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    // Runs and prepared data may have been written into the folder.
    let is_ours = |folder: &Path| [Vocabulary::FILE_NAME, ".lock"].iter().any(|name| folder.join(name).exists());
    let is_passed_over = |entry: &DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(b".") || (entry.file_type().is_dir() && is_ours(entry.path()))
    };
    let mut files = Vec::new();
    for entry in
        WalkDir::new(path).min_depth(1).follow_links(true).into_iter().filter_entry(|entry| !is_passed_over(entry))
    {
        let entry =
            entry.map_err(|cause| Error::io(cause.path().unwrap_or(path).to_owned().as_path())(cause.into()))?;
        if !entry.file_type().is_dir() && may_hold_text(entry.path()) {
            files.push(entry.into_path());
        }
    }
    // An archive may lie beside the file that was unpacked from it.
    let all: BTreeSet<PathBuf> = files.iter().cloned().collect();
    let is_archive = |file: &Path| {
        let name = file.to_string_lossy();
        (name.ends_with(".zip") || without_compression_suffix(&name) != name) && all.contains(&file.with_extension(""))
    };
    files.retain(|file| !is_archive(file));
    files.sort_by_cached_key(|file| in_number_order(file));
    let (asides, texts): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| has_extension(file, ASIDE_EXTENSIONS));
    match (&texts[..], &asides[..]) {
        ([], []) => Err(Error::file(path, "is a folder without any text")),
        ([], _) => Err(Error::file(path, format!("has only {}; name the files to read", name_files(&asides)))),
        _ => Ok((texts, asides)),
    }
}

/// Lists some of `files`, for a message.
pub fn name_files<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> String {
    let names: Vec<String> = files.into_iter().map(|file| file.display().to_string()).collect();
    match names.split_at_checked(MOST_NAMED) {
        Some((first, rest @ [_, .., last])) => format!("{} and {} more, up to {last}", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn may_hold_text(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named = |other: &str| name.strip_prefix(other).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    !has_extension(file, OTHER_EXTENSIONS) && !OTHER_NAMES.split(' ').any(is_named)
}

fn has_extension(file: &Path, extensions: &str) -> bool {
    let name = file.to_string_lossy().to_lowercase();
    let own = without_compression_suffix(&name).rsplit_once('.').unwrap_or_default().1;
    extensions.split(' ').any(|extension| extension == own)
}

/// The numbers in a name.
fn numbers(name: &str) -> impl Iterator<Item = u64> {
    name.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok())
}

/// A key by which `train-2` comes before `train-10`, compressed or not.
fn in_number_order(file: &Path) -> (String, Vec<u64>, PathBuf) {
    let name = file.to_string_lossy();
    let name = without_compression_suffix(&name);
    (name.replace(|letter: char| letter.is_ascii_digit(), ""), numbers(name).collect(), file.to_owned())
}

impl Folder {
    pub fn open(folder: &Path) -> Result<Folder> {
        let (files, asides) = texts_and_asides(folder)?;
        let mut named: Vec<Named> = files.iter().filter_map(|file| Named::of(file, folder)).collect();
        // A folder further down may hold other forms of the same text.
        let depth = named.iter().map(|file| file.depth).min();
        named.retain(|file| Some(file.depth) == depth);
        // `night-train.txt` and `test-pilot.txt` are books. Splits have plain names, or names that match.
        let have_one_name = |first: &Named| named.iter().all(|file| file.others == first.others);
        let are_alike =
            |first: &Named| named.iter().any(|file| file.split != first.split && file.others == first.others);
        let has_splits = named.iter().any(|file| {
            file.others.is_empty() || are_alike(file) || (named.len() == files.len() && have_one_name(file))
        });
        let mut found = Folder { has_splits, ..Folder::default() };
        if has_splits {
            for split in SplitName::ALL {
                let own = choose(folder, named.iter().filter(|file| file.split == split).collect())?;
                found.splits.extend((!own.is_empty()).then_some((split, own)));
            }
        } else {
            found.splits.insert(SplitName::Train, files.clone());
        }
        let read: BTreeSet<&PathBuf> = found.splits.values().flatten().collect();
        let left_out: Vec<&PathBuf> = files.iter().filter(|file| !read.contains(file)).collect();
        if !left_out.is_empty() {
            found.warnings.push(format!("these are in no split, and are not read: {}", name_files(left_out)));
        }
        if !asides.is_empty() {
            found.warnings.push(format!("these are not taken for text, and are not read: {}", name_files(&asides)));
        }
        found.warnings.extend(found.splits.values().filter_map(|files| missing_shards(files)));
        Ok(found)
    }
}

impl<'a> Named<'a> {
    fn of(path: &'a Path, folder: &Path) -> Option<Named<'a>> {
        let split_of = |word: &str| match word {
            "train" | "training" => Some(SplitName::Train),
            "valid" | "validation" | "val" | "dev" => Some(SplitName::Valid),
            "test" => Some(SplitName::Test),
            _ => None,
        };
        path.strip_prefix(folder).ok()?.iter().enumerate().find_map(|(depth, part)| {
            let part = part.to_string_lossy().to_lowercase();
            let name = without_compression_suffix(&part);
            let stem =
                name.rsplit_once('.').filter(|(_, last)| split_of(last).is_none()).map_or(name, |(stem, _)| stem);
            let words = || stem.split(|letter: char| !letter.is_alphabetic()).filter(|word| !["", "of"].contains(word));
            let others = words().filter(|word| split_of(word).is_none()).map(String::from).collect();
            Some(Named { path, split: words().find_map(split_of)?, depth, others })
        })
    }
}

/// Takes all of one split's files, unless some are other forms of the rest, or further sets to evaluate on.
fn choose(folder: &Path, mut files: Vec<&Named>) -> Result<Vec<PathBuf>> {
    let name_of = |file: &Named| {
        let name = file.path.strip_prefix(folder).unwrap_or(file.path).to_string_lossy();
        without_compression_suffix(&name).to_owned()
    };
    let Some(split) = files.first().map(|file| file.split) else { return Ok(Vec::new()) };
    let is_plainest =
        |file: &&Named| name_of(file).split('.').next() == Some(&split.to_string()) && file.others.is_empty();
    if split != SplitName::Train && files.iter().any(is_plainest) {
        files.retain(is_plainest);
    }
    let plain_text = format!("{split}.txt");
    if files.iter().any(|file| name_of(file) == plain_text) {
        files.retain(|file| name_of(file) == plain_text || !is_plainest(file));
    }
    let several = |first: &str, second: &str| {
        Err(Error::file(folder, format!("has several files for the {split} split, {first:?} and {second:?}; name one")))
    };
    // `ptb.char.train.txt` is another form of `ptb.train.txt`.
    let kinds: BTreeMap<&[String], String> = files.iter().map(|file| (&file.others[..], name_of(file))).collect();
    for ((kind, name), (next_kind, next_name)) in kinds.iter().zip(kinds.iter().skip(1)) {
        if !kind.is_empty() && next_kind.starts_with(kind) && name.starts_with(&kind[0]) {
            return several(name, next_name);
        }
    }
    // `train.en` and `train.de` are translations, and so are fairseq's `train.en-de.en.bin` and `train.en-de.de.bin`.
    let mut stems = BTreeMap::new();
    for name in files.iter().map(|file| name_of(file)) {
        let without_bin = name.trim_end_matches(".bin");
        let has_split = |stem: &str| Named::of(Path::new(&format!("{stem}.x")), Path::new("")).is_some();
        let stem = match without_bin.rsplit_once('.') {
            Some((stem, last)) if last.chars().all(char::is_alphabetic) && has_split(stem) => stem,
            _ => without_bin,
        };
        if let Some(other) = stems.insert(stem.to_owned(), name.clone()) {
            return several(&other, &name);
        }
    }
    Ok(files.iter().map(|file| file.path.to_owned()).collect())
}

/// Names the gaps among files that differ only in a number, as `train-00001-of-00003` and its like do.
fn missing_shards(files: &[PathBuf]) -> Option<String> {
    let pattern = |file: &PathBuf| in_number_order(file).0;
    files.chunk_by(|first, next| pattern(first) == pattern(next)).find_map(|alike| {
        let parse = |file: &PathBuf| {
            let name = file.file_name()?.to_string_lossy();
            let name = without_compression_suffix(&name);
            let (before, after) = name.split_once("-of-").unwrap_or((name, ""));
            Some((numbers(before).last()?, numbers(after).next()))
        };
        let present: BTreeMap<u64, Option<u64>> = alike.iter().map(parse).collect::<Option<_>>()?;
        let ((&first, &total), (&last, _)) = (present.first_key_value()?, present.last_key_value()?);
        let expected = match total {
            Some(total) if last == total => 1..total + 1,
            Some(total) => 0..total,
            // Years and dates are no numbers of shards.
            None if first <= 1 => first..last,
            None => return None,
        };
        let missing: Vec<String> = expected
            .filter(|number| !present.contains_key(number))
            .take(MOST_NAMED)
            .map(|number| number.to_string())
            .collect();
        (!missing.is_empty())
            .then(|| format!("the shards beside {} are missing number {}", alike[0].display(), missing.join(", ")))
    })
}
