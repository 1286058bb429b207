//! `gcnn import`: turns a fairseq checkpoint into a model.

use std::path::PathBuf;

use gcnn::data::{TextOptions, TokenizerChoice};
use gcnn::{Description, Result, import_fairseq};
use serde_json::json;

use crate::cli::output::{Output, grouped};

const EXAMPLES: &str = "\
Examples:
  gcnn import checkpoint_best.pt data-bin/dict.txt --out models/wiki
  gcnn import lm_librispeech_convlm_word_14B.pt lm_librispeech_convlm_word_14B.dict --lowercase --out models/libri";

/// Turn a checkpoint of fairseq's fconv_lm into a model
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The .pt file; nothing in it is run
    checkpoint: PathBuf,
    /// The dict.txt that it was trained with, or its folder, or wav2letter's .vocab
    dict: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
    /// How the model will split text: whitespace, words, chars, or the file that made its subwords [default: whitespace]
    #[arg(long, value_name = "UNIT|FILE")]
    tokenizer: Option<TokenizerChoice>,
    /// Have the model put text into lower case first
    #[arg(long)]
    lowercase: bool,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let mut text = TextOptions::default();
    text.tokenizer = args.tokenizer;
    text.lowercase = args.lowercase;
    import_fairseq(&args.checkpoint, text.open_vocabulary(&args.dict)?, &args.out)?;

    let model = Description::open(&args.out)?;
    let network = model.network()?;
    let out = args.out.to_string_lossy();
    let parameters = network.parameter_count();
    let vocab_size = model.vocabulary.len();
    let mode = model.mode;
    let record = json!({
        "out": out, "parameters": parameters, "context": network.context(), "vocab_size": vocab_size, "mode": mode,
    });
    let sizes = format!("{} parameters, {} words", grouped(parameters), grouped(vocab_size));
    output.result(&record, format_args!("{out}: {sizes}, trained in {mode} mode"))
}
