//! `gcnn eval`: a model's perplexity on a text or on a split of a folder.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::device::DeviceArgs;
use super::output::{Output, grouped, note};
use super::prepare::FormatArgs;
use super::progress::Progress;
use super::unknown;
use crate::data::{Dataset, Mode, SplitName, split_files};
use crate::error::{Error, Result, ensure};
use crate::infer::{Evaluation, Scoring};
use crate::model::Description;
use crate::text::TextReader;

const EXAMPLES: &str = "\
Examples:
  gcnn eval runs/1 test.txt
  gcnn eval runs/1 data/ptb --split test --mode sentence --json";

/// Measure a model's perplexity and bits per byte
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// A text file, - for stdin, a prepared folder, or a folder of splits
    #[arg(value_name = "TEXT|DATA")]
    text: PathBuf,
    /// The split of a folder [default: valid, or else test]
    #[arg(long, value_enum)]
    split: Option<SplitName>,
    /// What is read before a line [default: as the model was trained]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// The most tokens that are computed at once
    #[arg(long, value_name = "N", default_value_t = Scoring::default().batch_tokens)]
    batch_tokens: usize,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let description = Description::open(&args.model)?;
    let mode = args.mode.unwrap_or(description.mode);
    let scoring = Scoring { mode, batch_tokens: args.batch_tokens, ..Scoring::default() };
    scoring.check()?;
    let (evaluation, split) = if Dataset::is_prepared(&args.text) {
        ensure!(!args.format.is_given(), "--input, --field and --ids apply to text, and this data is prepared");
        let dataset = Dataset::open(&args.text)?;
        let (name, split) = args.choose_split(|name| Ok(dataset.split(name)))?;
        split.check_vocabulary(&description.vocabulary)?;
        let model = args.device.load(description, &args.model)?;
        (model.evaluate_split(split, &scoring, &mut show_progress(Some(split.lines())))?, Some(name))
    } else if args.text.is_dir() {
        let (name, file) = args.choose_split(|name| only_file(&args.text, name))?;
        (args.evaluate_file(&file, description, &scoring)?, Some(name))
    } else {
        ensure!(args.split.is_none(), "--split needs a folder, and {} is not one", args.text.display());
        (args.evaluate_file(&args.text, description, &scoring)?, None)
    };

    let Evaluation { tokens, lines, oov, loss, perplexity, bits_per_byte, word_perplexity } = evaluation;
    unknown::warn_if_many(oov, tokens - lines);
    let mut record = json!(evaluation);
    record["mode"] = json!(mode);
    record["split"] = json!(split);
    let mut text = format!("perplexity {perplexity:.2}, loss {loss:.4}");
    match bits_per_byte.zip(word_perplexity) {
        Some((bits, per_word)) => text += &format!(", {bits:.4} bits per byte, word perplexity {per_word:.2}"),
        None => note("note: this folder does not record the size of its text; prepare it again for bits per byte"),
    }
    let split = split.map(|name| format!(", {name} split")).unwrap_or_default();
    let counts = format!("{} tokens, {} unknown", grouped(tokens), grouped(oov));
    output.result(&record, format_args!("{text} ({counts}{split}, {mode} mode)"))
}

impl Args {
    /// The split that was asked for or else the first for evaluating, among those that `find` finds.
    fn choose_split<T>(&self, find: impl Fn(SplitName) -> Result<Option<T>>) -> Result<(SplitName, T)> {
        for name in self.split.map_or(vec![SplitName::Valid, SplitName::Test], |name| vec![name]) {
            if let Some(split) = find(name)? {
                return Ok((name, split));
            }
        }
        let problem = match self.split {
            Some(name) => format!("has no {name} split"),
            None if find(SplitName::Train)?.is_some() => "has only a training split; pass --split train".to_owned(),
            None => "is not a prepared folder, and has no file named for a split, such as valid.txt".to_owned(),
        };
        Err(Error::file(&self.text, problem))
    }

    fn evaluate_file(&self, path: &Path, description: Description, scoring: &Scoring) -> Result<Evaluation> {
        let format = self.format.format()?;
        let open = || TextReader::open(path, &format, description.vocabulary.tokenizer_file());
        // Counting a file's lines costs little beside scoring them, and finds a bad one before the long work.
        let lines = path.is_file().then(|| open()?.check(true)).transpose()?;
        let reader = open()?;
        self.device.load(description, &self.model)?.evaluate_reader(reader, scoring, &mut show_progress(lines))
    }
}

fn only_file(folder: &Path, split: SplitName) -> Result<Option<PathBuf>> {
    let mut files = split_files(folder, split)?;
    if files.len() > 1 {
        return Err(Error::file(folder, format!("has its {split} split in {} files; name one", files.len())));
    }
    Ok(files.pop())
}

fn show_progress(lines: Option<u64>) -> impl FnMut(Evaluation) {
    let mut progress = Progress::new("lines", lines);
    move |so_far| progress.set(so_far.lines, format_args!("perplexity {:.2}", so_far.perplexity))
}
