//! `gcnn score`: a log-probability for each line. As a pipe, it batches what has arrived and answers before it waits.

use std::path::{Path, PathBuf};

use gcnn::data::Mode;
use gcnn::{Description, Oov, Result, Scoring, TextToScore};

use crate::cli::device::DeviceArgs;
use crate::cli::output::Output;
use crate::cli::prepare::FormatArgs;
use crate::cli::replies::Replies;

const EXAMPLES: &str = r#"Prints logprob, tokens and oov for each line, with tabs between them. With --ids, the id comes first. A JSON line
comes back with the scores added, and its "context" is read but not scored.

Examples:
  echo 'the cat sat' | gcnn score runs/1
  gcnn score runs/1 test.txt --json
  gcnn score runs/1 nbest.txt --ids
  gcnn score runs/1 documents.jsonl.zst --brief
  echo '{"text": "sat down", "context": "the cat", "am": -4.5}' | gcnn score runs/1"#;

const STDIN: &str = "-";

/// Give each line's log-probability
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// The lines to score [default: stdin]
    text: Option<PathBuf>,
    /// What is read before a line
    #[arg(long, value_enum, default_value_t = Mode::Sentence)]
    mode: Mode,
    /// What a word outside the vocabulary costs
    #[arg(long, value_enum, default_value_t)]
    oov: Oov,
    /// The most tokens that are computed at once
    #[arg(long, value_name = "N", default_value_t = Scoring::default().batch_tokens)]
    batch_tokens: usize,
    /// Leave out the token that ends each line, as for unfinished sentences
    #[arg(long)]
    no_eos: bool,
    /// Leave the lists of tokens out of JSON, as for filtering documents
    #[arg(long)]
    brief: bool,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let format = args.format.format()?;
    let mut scoring = Scoring::default();
    scoring.mode = args.mode;
    scoring.batch_tokens = args.batch_tokens;
    scoring.oov = args.oov;
    scoring.check()?;
    let description = Description::open(&args.model)?;
    // A missing file is refused before the model loads, but stdin is waited for only after that.
    let path = args.text.as_deref().filter(|&path| path != Path::new(STDIN));
    let file = path.map(|path| TextToScore::open(path, &format, &description.vocabulary)).transpose()?;
    let model = args.device.load(description, &args.model)?;
    let mut text = file.map_or_else(|| TextToScore::open(STDIN, &format, model.vocabulary()), Ok)?;
    text.eos = !args.no_eos;
    text.lists_tokens = (output.json || text.has_records()?) && !args.brief;

    let mut replies = Replies::new(model.vocabulary());
    for ready in model.score_text(text, &scoring)? {
        for scored in ready? {
            replies.answer(scored, output)?;
        }
        output.flush()?;
    }
    replies.warn_of_oov();
    Ok(())
}
