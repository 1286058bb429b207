//! `gcnn eval`: a model's perplexity on a text or on a split of a folder.

use std::ops::ControlFlow;
use std::path::PathBuf;

use gcnn::data::{Mode, SplitName};
use gcnn::{Description, Evaluation, Result, Scoring, TextToEvaluate};
use serde_json::json;

use crate::cli::device::DeviceArgs;
use crate::cli::output::{Output, grouped, note, warn_of};
use crate::cli::prepare::FormatArgs;
use crate::cli::progress::Progress;
use crate::cli::unknown;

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
    /// A text file, - for stdin, a prepared folder, or a folder of splits or of texts
    #[arg(value_name = "TEXT|DATA")]
    text: PathBuf,
    /// The split of a folder [default: valid, or else test]; of a file, valid is the text that training holds out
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
    let mut scoring = Scoring::default();
    scoring.mode = mode;
    scoring.batch_tokens = args.batch_tokens;
    scoring.check()?;
    let text = TextToEvaluate::open(&args.text, args.split, &args.format.format()?, &description.vocabulary)?;
    let split = text.split();
    warn_of(text.warnings());
    let model = args.device.load(description, &args.model)?;
    let progress = show_progress(text.lines());
    let evaluation = model.evaluate_with_progress(text, &scoring, progress)?.expect("nothing stops it");

    let Evaluation { tokens, lines, oov, loss, perplexity, bits_per_byte, word_perplexity, bad_records, .. } =
        evaluation;
    if bad_records > 0 {
        note(format_args!("warning: {} of the records had no text and are left out", grouped(bad_records)));
    }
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

fn show_progress(lines: Option<u64>) -> impl FnMut(Evaluation) -> ControlFlow<()> {
    let mut progress = Progress::new("lines", lines);
    move |so_far| {
        progress.set(so_far.lines, format_args!("perplexity {:.2}", so_far.perplexity));
        ControlFlow::Continue(())
    }
}
