//! `gcnn score`: a log-probability for each line. As a pipe, it batches what has arrived and answers before it waits.

mod replies;

use std::path::{Path, PathBuf};

use replies::{Echo, Replies};

use super::device::DeviceArgs;
use super::output::Output;
use super::prepare::FormatArgs;
use crate::data::Mode;
use crate::error::Result;
use crate::infer::{Line, LineScorer, Oov, Scoring};
use crate::model::Description;
use crate::text::{Entry, STDIN, TextReader};

const EXAMPLES: &str = r#"Prints logprob, tokens and oov for each line, with tabs between them. With --ids, the id comes first. A JSON line
comes back with the scores added, and its "context" is read but not scored.

Examples:
  echo 'the cat sat' | gcnn score runs/1
  gcnn score runs/1 test.txt --json
  gcnn score runs/1 nbest.txt --ids
  gcnn score runs/1 documents.jsonl.zst --brief
  echo '{"text": "sat down", "context": "the cat", "am": -4.5}' | gcnn score runs/1"#;

/// Lines of few tokens or large other fields could pile up without filling a batch; this many bytes of them do.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// About what a waiting line takes beside its own bytes.
const LINE_OVERHEAD_BYTES: usize = 128;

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
    let scoring = Scoring { mode: args.mode, batch_tokens: args.batch_tokens, oov: args.oov };
    scoring.check()?;
    let description = Description::open(&args.model)?;
    // A missing file is refused before the model loads, but stdin is waited for only after that.
    let path = args.text.as_deref().filter(|&path| path != Path::new(STDIN));
    let file = path.map(|path| TextReader::open(path, &format, description.vocabulary.tokenizer_file())).transpose()?;
    let model = args.device.load(description, &args.model)?;
    let mut reader = file.map_or_else(|| TextReader::open(Path::new(STDIN), &format, None), Ok)?;

    let has_records = reader.has_records()?;
    let lists_tokens = (output.json || has_records) && !args.brief;
    let replies = Replies::new(output, model.vocabulary(), lists_tokens);
    let mut scorer = if has_records {
        LineScorer::for_documents(&model, &scoring, replies)?
    } else {
        LineScorer::new(&model, &scoring, replies)?
    };
    let found_lines = read(&mut reader, &mut scorer, !args.no_eos);
    // The lines before a bad one are still answered.
    let answered = scorer.flush();
    if !found_lines? && path.is_some() {
        return Err(reader.lines.empty_error());
    }
    answered.map(|()| scorer.recipient.warn_of_oov())
}

/// Returns whether there was any line.
fn read(reader: &mut TextReader, scorer: &mut LineScorer<Replies>, eos: bool) -> Result<bool> {
    let mut found_lines = false;
    let mut waiting_bytes = 0;
    let mut echo = Echo::Nothing;
    while let Some(entry) = reader.next_entry()? {
        found_lines = true;
        waiting_bytes += LINE_OVERHEAD_BYTES;
        match entry {
            Entry::Text(piece, id) => {
                waiting_bytes += piece.text.len();
                if let Some(id) = id {
                    waiting_bytes += id.len();
                    echo = Echo::Id(id.to_owned());
                }
                if piece.ends_line {
                    scorer.finish("", piece, eos, std::mem::replace(&mut echo, Echo::Nothing))?;
                } else {
                    scorer.push_piece("", piece)?;
                }
            }
            Entry::Record(record) => {
                waiting_bytes += record.fields.bytes();
                let context = record.fields.string("context").map_err(|problem| reader.lines.error(problem))?;
                let line = Line { text: &record.text, context: &context.unwrap_or_default(), eos };
                scorer.push(line, Echo::Fields(record.fields))?;
            }
            Entry::Gap => {}
        }
        if !reader.lines.line_is_ready() || waiting_bytes > MAX_WAITING_BYTES {
            waiting_bytes = 0;
            scorer.flush()?;
        }
        scorer.recipient.output.flush()?;
    }
    Ok(found_lines)
}
