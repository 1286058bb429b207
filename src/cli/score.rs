//! `gcnn score`: a log-probability for each line. As a pipe, it batches what has arrived and answers before it waits.

use std::path::{Path, PathBuf};

use gcnn::data::{Mode, Vocabulary, name_files, text_files};
use gcnn::{Description, Error, Oov, Result, Scoring, TextToScore};

use crate::cli::device::DeviceArgs;
use crate::cli::output::{Output, note};
use crate::cli::prepare::FormatArgs;
use crate::cli::replies::Replies;

const EXAMPLES: &str = r#"Prints logprob, tokens and oov for each line, with tabs between them. With --ids, the id comes first.
A record of JSON Lines, Parquet, CSV or TSV comes back as a JSON line, with the scores added.
A record without a text comes back with an "error", and then the exit status is 1.

Examples:
  echo 'the cat sat' | gcnn score runs/1
  gcnn score runs/1 test.txt --json
  gcnn score runs/1 nbest.txt --ids
  gcnn score runs/1 shards/*.parquet --brief
  gcnn score runs/1 stimuli.csv --field sentence --words
  echo '{"text": "sat down", "context": "the cat", "am": -4.5}' | gcnn score runs/1"#;

const STDIN: &str = "-";

/// Give each line's log-probability
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// The files or folders to score, in order
    #[arg(default_value = STDIN)]
    text: Vec<PathBuf>,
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
    /// Add each word's log-probability and its place in the text; the output is JSON
    #[arg(long)]
    words: bool,
    /// Add whether each token was the likeliest; the output is JSON
    #[arg(long)]
    likeliest: bool,
    /// The field that is read before a record's text and not scored, or none [default: context, except in a corpus:
    /// several files, a table, or with --brief or --field]
    #[arg(long, value_name = "FIELD")]
    context: Option<String>,
    /// Join the text to its context as it is, even in the middle of a word
    #[arg(long)]
    exact_context: bool,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let mut scoring = Scoring::default();
    scoring.mode = args.mode;
    scoring.batch_tokens = args.batch_tokens;
    scoring.oov = args.oov;
    scoring.words = args.words;
    scoring.likeliest = args.likeliest;
    scoring.check()?;
    let has_details = args.words || args.likeliest;
    output.json |= has_details;
    let description = Description::open(&args.model)?;
    let files = args.text.iter().map(text_files).collect::<Result<Vec<_>>>()?.concat();
    if args.text.iter().any(|path| path.is_dir()) {
        note(format_args!("text: {}", name_files(&files)));
    }
    // A missing file is refused before the model loads, but stdin is waited for only after that.
    for file in files.iter().filter(|&file| file != Path::new(STDIN)) {
        file.metadata().map_err(Error::io(file))?;
    }
    args.format.format()?;
    let model = args.device.load(description, &args.model)?;

    let mut replies = Replies::new(model.vocabulary());
    replies.lists_tokens = !args.brief;
    for file in &files {
        let mut text = args.open(file, files.len(), model.vocabulary())?;
        text.lists_tokens = has_details || (!args.brief && (output.json || text.has_records()?));
        replies.unasked_context = text.context_field.clone().filter(|_| args.context.is_none() && file.is_file());
        for ready in model.score_text(text, &scoring)? {
            ready?.iter().try_for_each(|scored| replies.answer(scored, output))?;
            output.flush()?;
        }
    }
    replies.finish()
}

impl Args {
    fn open(&self, file: &Path, files: usize, vocabulary: &Vocabulary) -> Result<TextToScore> {
        let mut text = TextToScore::open(file, &self.format.format()?, vocabulary)?;
        text.eos = !self.no_eos;
        text.joins_exactly = self.exact_context;
        if self.context.is_some() || self.brief || files > 1 {
            text.context_field = self.context.clone().filter(|field| field != "none");
        }
        Ok(text)
    }
}
