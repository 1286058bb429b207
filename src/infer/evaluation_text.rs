//! Finds the text to evaluate at a path, and checks it before a model is loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::data::{Dataset, PrepareOptions, SplitName, TextFormat, Vocabulary, split_files};
use crate::error::{Error, Result};
use crate::text::TextReader;

/// A text that is ready for [`Model::evaluate_with_progress`](crate::Model::evaluate_with_progress).
pub struct TextToEvaluate {
    pub(super) source: Source,
    split: Option<SplitName>,
    lines: Option<u64>,
}

pub(super) enum Source {
    Prepared(Dataset, SplitName),
    Text(Box<TextReader>),
}

impl TextToEvaluate {
    /// Opens a text file, stdin for `-`, a folder of splits, or a prepared folder, for a model of this `vocabulary`. Of
    /// a folder it takes `split`, or by default the validation split or else the test split. Of a file, the
    /// validation split is the text that training holds out.
    pub fn open(
        path: impl AsRef<Path>,
        split: Option<SplitName>,
        format: &TextFormat,
        vocabulary: &Vocabulary,
    ) -> Result<TextToEvaluate> {
        let path = path.as_ref();
        if Dataset::is_prepared(path) {
            if *format != TextFormat::Detect {
                return Err(Error::inapplicable(
                    "evaluating",
                    "format",
                    "it applies to text, and this data is prepared",
                ));
            }
            TextToEvaluate::of_dataset(path, Dataset::open(path)?, split, vocabulary)
        } else if path.is_dir() {
            let (name, file) = choose_split(path, split, |name| only_file(path, name))?;
            Ok(TextToEvaluate { split: Some(name), ..TextToEvaluate::of_file(&file, format, vocabulary)? })
        } else if split.is_some() {
            // One file has the splits that training makes of it.
            let files = PrepareOptions { format: format.clone(), ..PrepareOptions::for_path(path)? };
            let dataset = Dataset::temporary(&files.with_vocabulary(Arc::new(vocabulary.clone())), |_| {})?;
            TextToEvaluate::of_dataset(path, dataset, split, vocabulary)
        } else {
            TextToEvaluate::of_file(path, format, vocabulary)
        }
    }

    fn of_dataset(
        path: &Path,
        dataset: Dataset,
        split: Option<SplitName>,
        vocabulary: &Vocabulary,
    ) -> Result<TextToEvaluate> {
        let (name, found) = choose_split(path, split, |name| Ok(dataset.split(name)))?;
        found.check_vocabulary(vocabulary)?;
        let lines = Some(found.lines());
        Ok(TextToEvaluate { source: Source::Prepared(dataset, name), split: Some(name), lines })
    }

    fn of_file(path: &Path, format: &TextFormat, vocabulary: &Vocabulary) -> Result<TextToEvaluate> {
        let open = || TextReader::open(path, format, vocabulary.tokenizer_file());
        // Counting a file's lines costs little beside scoring them, and finds a bad one before the long work.
        let lines = path.is_file().then(|| open()?.check(true)).transpose()?;
        Ok(TextToEvaluate { source: Source::Text(Box::new(open()?)), split: None, lines })
    }

    /// The split that was taken, if the path is a folder.
    pub fn split(&self) -> Option<SplitName> {
        self.split
    }

    /// The number of lines, unless they come from a pipe.
    pub fn lines(&self) -> Option<u64> {
        self.lines
    }
}

/// Returns the split that was `asked` for or else the first for evaluating, among those that `find` finds.
fn choose_split<T>(
    folder: &Path,
    asked: Option<SplitName>,
    find: impl Fn(SplitName) -> Result<Option<T>>,
) -> Result<(SplitName, T)> {
    for name in asked.map_or(vec![SplitName::Valid, SplitName::Test], |name| vec![name]) {
        if let Some(split) = find(name)? {
            return Ok((name, split));
        }
    }
    Err(match asked {
        Some(name) => Error::file(folder, format!("has no {name} split")),
        None if find(SplitName::Train)?.is_some() => Error::Setting {
            operation: "evaluating",
            name: "split",
            expected: format!("train, since {} has only a training split", folder.display()),
            found: "the default".to_owned(),
        },
        None => Error::file(folder, "is not a prepared folder, and has no file named for a split, such as valid.txt"),
    })
}

fn only_file(folder: &Path, split: SplitName) -> Result<Option<PathBuf>> {
    let mut files = split_files(folder, split)?;
    if files.len() > 1 {
        return Err(Error::file(folder, format!("has its {split} split in {} files; name one", files.len())));
    }
    Ok(files.pop())
}
