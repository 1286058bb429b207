//! Finds a folder's splits by the names that corpora give them.

use std::path::{Path, PathBuf};

use super::dataset::SplitName;
use crate::error::{Error, Result};
use crate::text::without_compression_suffix;

/// What lies beside a corpus under a split's name, and is no text.
const OTHER_EXTENSIONS: &[&str] = &[
    "idx", "shard", "log", "py", "ipynb", "sh", "md", "yaml", "yml", "toml", "pkl", "pt", "md5", "sha256", "bak",
    "png", "svg", "pdf", "wav",
];

/// The files of one split, such as `train.txt`, `wiki.valid.tokens` or `dev.jsonl.zst`. There are several only for
/// training, if their names differ in nothing but numbers.
pub(crate) fn split_files(folder: &Path, split: SplitName) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in folder.read_dir().map_err(Error::io(folder))? {
        let entry = entry.map_err(Error::io(folder))?;
        if let Ok(name) = entry.file_name().into_string()
            && is_named_for(&name, split)
            && !entry.path().is_dir()
        {
            names.push(name);
        }
    }
    names.sort_by(|a, b| a.len().cmp(&b.len()).then(a.cmp(b)));
    let plainest = format!("{split}.txt");
    if let Some(name) = names.iter().find(|name| without_compression_suffix(name) == plainest) {
        return Ok(vec![folder.join(name)]);
    }
    // An archive may lie beside the file that was unpacked from it.
    let all = names.clone();
    names.retain(|name| !all.iter().any(|other| name.strip_prefix(other).is_some_and(is_archive_suffix)));
    // fairseq numbers further validation and test sets, as in `valid1.bin`.
    let is_unadorned = |name: &String| name.split('.').next() == Some(&split.to_string());
    if split != SplitName::Train && names.iter().any(is_unadorned) {
        names.retain(is_unadorned);
    }
    let pattern = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    let are_parts = split == SplitName::Train && names.iter().all(|name| pattern(name) == pattern(&names[0]));
    if names.len() > 1 && !are_parts {
        let problem = format!("has several files for the {split} split, {:?} and {:?}; name one", names[0], names[1]);
        return Err(Error::file(folder, problem));
    }
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

fn is_named_for(name: &str, split: SplitName) -> bool {
    let words: &[&str] = match split {
        SplitName::Train => &["train", "training"],
        SplitName::Valid => &["valid", "validation", "val", "dev"],
        SplitName::Test => &["test"],
    };
    let name = name.to_ascii_lowercase();
    let extension = without_compression_suffix(&name).rsplit('.').next().unwrap_or_default();
    let mut parts = name.split(|letter: char| !letter.is_alphabetic());
    !name.starts_with('.') && !OTHER_EXTENSIONS.contains(&extension) && parts.any(|part| words.contains(&part))
}

fn is_archive_suffix(suffix: &str) -> bool {
    suffix == ".zip" || (!suffix.is_empty() && without_compression_suffix(suffix).is_empty())
}
