//! `gcnn export`: writes a model for another program.

use std::path::PathBuf;

use gcnn::data::Unit;
use gcnn::{Description, Result, export_fairseq, export_transformers};
use serde_json::json;

use crate::cli::output::{Output, note};

const EXAMPLES: &str = "\
Examples:
  gcnn export runs/wiki --to transformers --out shared/wiki
  gcnn export runs/wiki --to fairseq --out exported/wiki

In Python, gcnn.torch.load(MODEL) gives any model as a torch.nn.Module.";

/// Write a model for Hugging Face's transformers, or for fairseq
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// The program that is to read it
    #[arg(long, value_enum)]
    to: Target,
    /// The folder to write to; no file in it is replaced
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Target {
    /// A folder with the model's code, its tokenizer and a model card
    Transformers,
    /// checkpoint.pt and dict.txt, for fconv_lm
    Fairseq,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let files = match args.to {
        Target::Transformers => export_transformers(&args.model, &args.out)?,
        Target::Fairseq => to_fairseq(&args)?,
    };
    let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
    output.result(&json!({"out": args.out.to_string_lossy(), "files": files}), files.join("\n"))
}

fn to_fairseq(args: &Args) -> Result<Vec<PathBuf>> {
    let tokenizer = Description::open(&args.model)?.vocabulary.tokenizer();
    let files = export_fairseq(&args.model, &args.out)?;
    if tokenizer.unit != Unit::Whitespace || tokenizer.lowercase {
        note(format_args!(
            "note: fairseq splits text only on whitespace, so give it text that is cut as the model's ({tokenizer}); \
             gcnn import needs --tokenizer and --lowercase to match"
        ));
    }
    Ok(files)
}
