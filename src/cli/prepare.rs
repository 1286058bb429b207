//! `gcnn prepare`: turns text into a vocabulary and token shards.

mod format;

use std::path::PathBuf;

use gcnn::Result;
use gcnn::data::{self, Dataset, Mode, PrepareOptions, Split, SplitName, TextOptions, name_files};
use serde_json::{Map, Value, json};

use crate::cli::output::{Output, grouped, note, warn_of};
use crate::cli::progress::Progress;
use crate::cli::unknown::{warn_if_many, warn_with_advice};
pub(crate) use format::FormatArgs;

const EXAMPLES: &str = "\
Examples:
  gcnn prepare --train train.txt --valid valid.txt --test test.txt --out data/ptb
  gcnn prepare --train news/*.gz --valid heldout.txt --min-count 3 --out data/news
  gcnn prepare --train wikitext-103 --out data/wiki
  gcnn prepare --train book.txt --tokenizer bpe --out data/book
  gcnn prepare --train web.jsonl.zst --field content --tokenizer tokenizer.json --out data/web
  gcnn prepare --train clips.tsv --field sentence --tokenizer bpe --mode sentence --out data/speech
  gcnn prepare --train more.txt --vocab runs/1 --out data/more";

/// Turn text into a vocabulary and token shards
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The training text, plain or compressed, or a folder of splits or of texts; - is stdin
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    train: Vec<PathBuf>,
    /// The validation text
    #[arg(long, value_name = "FILE")]
    valid: Option<PathBuf>,
    /// The test text
    #[arg(long, value_name = "FILE")]
    test: Option<PathBuf>,
    /// The folder to write
    #[arg(long, value_name = "DATA")]
    out: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

/// All flags but those that name files. Python's keyword arguments are these too.
#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The threads that tokenise [default: OMP_NUM_THREADS, or one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// How the model will read; for sentence mode, subwords drop the spacing at the ends of a line
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    text: TextOptions,
}

impl Settings {
    pub fn options(
        mut self,
        train: &[PathBuf],
        valid: Option<PathBuf>,
        test: Option<PathBuf>,
    ) -> Result<PrepareOptions> {
        self.text.format = self.format.format()?;
        let mut files = match train {
            [folder] if folder.is_dir() => PrepareOptions::for_path(folder)?,
            files => PrepareOptions::new(files).keeping_ids()?,
        };
        files.valid = valid.or(files.valid);
        files.test = test.or(files.test);
        files.threads = self.threads;
        files.trims_lines = self.mode == Some(Mode::Sentence);
        self.text.apply(files)
    }
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let options = args.settings.options(&args.train, args.valid, args.test)?;
    let dataset = Dataset::prepare(&options, &args.out, show_reading())?;
    report_reading(&dataset, &options)?;

    let vocab_size = dataset.vocabulary().len();
    let mut lines = vec![format!("{}: a vocabulary of {} words", args.out.display(), grouped(vocab_size))];
    let mut splits = Map::new();
    for (name, split) in dataset.splits() {
        let (record, text) = describe_split(split);
        splits.insert(name.to_string(), record);
        lines.push(format!("{name:5}  {text}"));
    }
    output.result(&json!({"vocab_size": vocab_size, "splits": splits}), lines.join("\n"))
}

/// A split's counts, as JSON and as text.
pub(super) fn describe_split(split: &Split) -> (Value, String) {
    let tokens = split.tokens();
    let lines = split.lines();
    let oov = split.oov();
    let text = format!("{} tokens, {} lines, {} unknown", grouped(tokens), grouped(lines), grouped(oov));
    (json!({"tokens": tokens, "lines": lines, "oov": oov}), text)
}

/// A callback that shows how much text has been read, until it is dropped.
pub(super) fn show_reading() -> impl FnMut(data::Progress) {
    let mut bar = None;
    move |read| bar.get_or_insert_with(|| Progress::new("bytes", read.total_bytes)).set(read.bytes, "")
}

/// Names the files that were read, and what was left out or is unknown.
pub(super) fn report_reading(dataset: &Dataset, options: &PrepareOptions) -> Result<()> {
    for split in [SplitName::Train, SplitName::Valid, SplitName::Test] {
        let files = options.files(split)?;
        if !files.is_empty() {
            note(format_args!("{split}: {}", name_files(&files)));
        }
    }
    warn_of(dataset.warnings());
    warn_of_unknown_words(dataset, options);
    Ok(())
}

/// Warns once, of the first split that has many.
fn warn_of_unknown_words(dataset: &Dataset, options: &PrepareOptions) {
    dataset.splits().any(|(name, split)| {
        let unknown = split.oov();
        let words = split.tokens() - split.lines();
        match options.vocabulary {
            Some(_) => warn_if_many(unknown, words),
            None if options.tokenizer_file.is_some() => warn_if_many(unknown, words),
            None if name == SplitName::Train => {
                warn_with_advice(unknown, words, "--min-count or --max-vocab left them out")
            }
            None => warn_with_advice(
                unknown,
                words,
                &format!("that is in the {name} split, and they are rare or absent in training"),
            ),
        }
    });
}
