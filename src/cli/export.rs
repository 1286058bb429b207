//! `gcnn export`: writes a model for another program.

use std::path::PathBuf;

use gcnn::data::Unit;
use gcnn::{Description, Result, export_fairseq};
use serde_json::json;

use crate::cli::output::{Output, note};

const EXAMPLES: &str = "\
Examples:
  gcnn export runs/wiki --to fairseq --out exported/wiki

In Python, gcnn.torch.load(MODEL) gives any model as a torch.nn.Module.";

/// Write a model as a checkpoint of fairseq's fconv_lm
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// The program that is to read it
    #[arg(long, value_enum)]
    to: Target,
    /// The folder for checkpoint.pt and dict.txt
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Target {
    Fairseq,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let tokenizer = Description::open(&args.model)?.vocabulary.tokenizer();
    let files = match args.to {
        Target::Fairseq => export_fairseq(&args.model, &args.out)?,
    };
    if tokenizer.unit != Unit::Whitespace || tokenizer.lowercase {
        note(format_args!(
            "note: fairseq splits text only on whitespace, so give it text that is cut as the model's ({tokenizer}); \
             gcnn import needs --tokenizer and --lowercase to match"
        ));
    }
    let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
    output.result(&json!({"out": args.out.to_string_lossy(), "files": files}), files.join("\n"))
}
