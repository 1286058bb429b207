//! Finds the text to evaluate at a path, and checks it before a model is loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::data::{Dataset, Folder, PrepareOptions, SplitName, TextFormat, Vocabulary};
use crate::error::{Error, Result};
use crate::text::{TextReader, holds_ids};

/// A text that is ready for [`Model::evaluate_with_progress`](crate::Model::evaluate_with_progress).
pub struct TextToEvaluate {
    pub(super) source: Source,
    split: Option<SplitName>,
    lines: Option<u64>,
    warnings: Vec<String>,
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
            let Folder { splits, has_splits, warnings } = Folder::open(path)?;
            let asked = split.or((!has_splits).then_some(SplitName::Train));
            if !has_splits && asked != Some(SplitName::Train) {
                return TextToEvaluate::held_out_of(path, split, format, vocabulary);
            }
            let (name, files) = choose_split(path, asked, |name| splits.get(&name))?;
            let mut text = TextToEvaluate::of_files(files, format, vocabulary)?;
            text.warnings.extend(warnings);
            Ok(TextToEvaluate { split: has_splits.then_some(name), ..text })
        } else if split.is_some() {
            TextToEvaluate::held_out_of(path, split, format, vocabulary)
        } else {
            TextToEvaluate::of_files(&[path.to_owned()], format, vocabulary)
        }
    }

    /// Prose has the splits that training makes of it.
    fn held_out_of(
        path: &Path,
        split: Option<SplitName>,
        format: &TextFormat,
        vocabulary: &Vocabulary,
    ) -> Result<TextToEvaluate> {
        TextToEvaluate::of_dataset(
            path,
            encode(PrepareOptions::for_path(path)?, format, vocabulary)?,
            split,
            vocabulary,
        )
    }

    fn of_dataset(
        path: &Path,
        dataset: Dataset,
        split: Option<SplitName>,
        vocabulary: &Vocabulary,
    ) -> Result<TextToEvaluate> {
        let (name, found) = choose_split(path, split, |name| dataset.split(name))?;
        found.check_vocabulary(vocabulary)?;
        let lines = Some(found.lines());
        let warnings = dataset.warnings().to_vec();
        Ok(TextToEvaluate { source: Source::Prepared(dataset, name), split: Some(name), lines, warnings })
    }

    fn of_files(files: &[PathBuf], format: &TextFormat, vocabulary: &Vocabulary) -> Result<TextToEvaluate> {
        let path = &files[0];
        if files.len() > 1 || holds_ids(path) {
            let dataset = encode(PrepareOptions::new(files), format, vocabulary)?;
            let text = TextToEvaluate::of_dataset(path, dataset, Some(SplitName::Train), vocabulary)?;
            return Ok(TextToEvaluate { split: None, ..text });
        }
        // Counting a file's lines costs little beside scoring them, and finds a bad one before the long work.
        let lines = path.is_file().then(|| TextReader::open(path, format)?.check(true)).transpose()?;
        let source = Source::Text(Box::new(TextReader::open(path, format)?));
        Ok(TextToEvaluate { source, split: None, lines, warnings: Vec::new() })
    }

    /// What is left out of a folder, as [`Dataset::warnings`] has it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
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
    find: impl Fn(SplitName) -> Option<T>,
) -> Result<(SplitName, T)> {
    for name in asked.map_or(vec![SplitName::Valid, SplitName::Test], |name| vec![name]) {
        if let Some(split) = find(name) {
            return Ok((name, split));
        }
    }
    Err(match asked {
        Some(name) => Error::file(folder, format!("has no {name} split")),
        None if find(SplitName::Train).is_some() => Error::Setting {
            operation: "evaluating",
            name: "split",
            expected: format!("train, since {} has only a training split", folder.display()),
            found: "the default".to_owned(),
        },
        None => Error::file(folder, "is not a prepared folder, and has no file named for a split, such as valid.txt"),
    })
}

fn encode(mut files: PrepareOptions, format: &TextFormat, vocabulary: &Vocabulary) -> Result<Dataset> {
    files.format = format.clone();
    Dataset::temporary(&files.with_vocabulary(Arc::new(vocabulary.clone())), drop)
}
