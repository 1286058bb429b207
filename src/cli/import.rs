//! `gcnn import`: turns a fairseq checkpoint into a model.

use std::path::PathBuf;

use serde_json::json;

use super::output::{Output, grouped};
use super::prepare::TokenizerArg;
use crate::error::Result;
use crate::model::import;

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
    #[arg(long, value_name = "UNIT|FILE", value_parser = TokenizerArg::parse)]
    tokenizer: Option<TokenizerArg>,
    /// Have the model put text into lower case first
    #[arg(long)]
    lowercase: bool,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let vocabulary = TokenizerArg::open_vocabulary(args.tokenizer.as_ref(), args.lowercase, &args.dict)?;
    let model = import(&args.checkpoint, vocabulary.into(), &args.out)?;
    let (network, out) = (model.network()?, args.out.to_string_lossy());
    let (parameters, vocab_size, mode) = (network.parameter_count(), model.vocabulary.len(), model.mode);
    let record = json!({
        "out": out, "parameters": parameters, "context": network.context(), "vocab_size": vocab_size, "mode": mode,
    });
    let sizes = format!("{} parameters, {} words", grouped(parameters), grouped(vocab_size));
    output.result(&record, format_args!("{out}: {sizes}, trained in {mode} mode"))
}
