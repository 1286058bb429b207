//! `gcnn generate`: continues a prompt.

use std::mem;
use std::path::PathBuf;

use gcnn::data::{Mode, Vocabulary};
use gcnn::{Description, Generated, Generator, Result, Sampling};
use serde::Serialize;

use crate::cli::device::DeviceArgs;
use crate::cli::output::Output;
use crate::cli::unknown;

const EXAMPLES: &str = "\
Examples:
  gcnn generate runs/1
  gcnn generate runs/1 --prompt 'the company said' --tokens 30 --temperature 0
  gcnn generate runs/1 --top-p 0.9 --seed 7 --json";

/// Continue a prompt
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// The text to continue; it is not printed
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to generate, line ends included
    #[arg(long, value_name = "N", default_value_t = Sampling::default().tokens)]
    tokens: usize,
    /// Below 1 favours likely words, and 0 always takes the likeliest
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature)]
    temperature: f32,
    /// Sample among the K likeliest words
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest likeliest words that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = Sampling::default().seed)]
    seed: u64,
    /// What is read before a line [default: as the model was trained]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Serialize)]
struct Record<'a> {
    text: &'a str,
    words: Vec<Option<&'a str>>,
    token_logprobs: &'a [f32],
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let mut sampling = Sampling::default();
    sampling.tokens = args.tokens;
    sampling.temperature = args.temperature;
    sampling.top_k = args.top_k;
    sampling.top_p = args.top_p;
    sampling.seed = args.seed;
    sampling.mode = args.mode;
    sampling.check()?;
    let model = args.device.load(Description::open(&args.model)?, &args.model)?;
    let vocabulary = model.vocabulary();
    let (prompt, oov) = vocabulary.encode_prompt(&args.prompt);
    unknown::warn_if_many(oov as u64, prompt.len() as u64);

    if output.json {
        let Generated { text, ids, token_logprobs, .. } = &model.generate(&args.prompt, &sampling)?;
        let words = ids.iter().map(|&id| vocabulary.word(id)).collect();
        return output.record(&Record { text, words, token_logprobs });
    }
    let mut line = Vec::new();
    // Only the first line goes on from the prompt.
    let mut before = args.prompt.as_str();
    for token in Generator::new(&model, &args.prompt, &sampling)? {
        line.push(token?.0);
        if line.ends_with(&[Vocabulary::EOS]) {
            output.text(vocabulary.decode_after(mem::take(&mut before), &mem::take(&mut line)))?;
            output.flush()?;
        }
    }
    output.line(vocabulary.decode_after(before, &line))
}
