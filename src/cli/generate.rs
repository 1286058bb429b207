//! `gcnn generate`: continues prompts.

use std::path::PathBuf;

use gcnn::data::{Mode, read_texts};
use gcnn::{Description, Generation, Result, Sampling};

use crate::cli::device::DeviceArgs;
use crate::cli::output::Output;
use crate::cli::prepare::FormatArgs;
use crate::cli::record::Record;
use crate::cli::unknown;

const EXAMPLES: &str = r#"Several prompts are continued in one batch, and each gives a line of JSON.

Examples:
  gcnn generate runs/1
  gcnn generate runs/1 --prompt 'the company said' --tokens 30 --temperature 0
  gcnn generate runs/1 --top-p 0.9 --seed 7 --json
  gcnn generate runs/1 --prompts questions.txt --stop '\n' --stop ."#;

/// Continue prompts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// A text to continue, which is not printed; the flag may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A file with a prompt in each line or record; - is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// End before this text, in which \n is a line break; the flag may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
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
    format: FormatArgs,
    #[command(flatten)]
    device: DeviceArgs,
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
    let is_one = args.prompts.is_none() && args.prompt.len() <= 1;
    let prompts = match &args.prompts {
        Some(file) => read_texts(file, &args.format.format()?)?,
        None if is_one => vec![args.prompt.concat()],
        None => args.prompt,
    };
    let model = args.device.load(Description::open(&args.model)?, &args.model)?;
    let vocabulary = model.vocabulary();
    let encoded = prompts.iter().map(|prompt| vocabulary.encode_prompt(prompt));
    let (tokens, oov) = encoded.fold((0, 0), |(tokens, oov), (ids, unknown)| (tokens + ids.len(), oov + unknown));
    unknown::warn_if_many(oov as u64, tokens as u64);

    let stops: Vec<String> = args.stop.iter().map(|stop| stop.replace("\\n", "\n")).collect();
    let mut generation = Generation::new(&model, &prompts, &stops, &sampling)?;
    if is_one && !output.json {
        return print_as_it_comes(generation, stops.iter().any(|stop| stop.contains('\n')), output);
    }
    while generation.step()? {}
    for (prompt, generated) in prompts.iter().zip(generation.finish()) {
        let record = if is_one { Record::default() } else { Record::default().and("prompt", prompt) };
        let words: Vec<_> = generated.ids.iter().map(|&id| vocabulary.word(id)).collect();
        let record = record.and("text", generated.text).and("words", words);
        output.record(&record.and("token_logprobs", generated.token_logprobs))?;
    }
    Ok(())
}

/// Prints each line once it has ended, unless a stop `may_take_back` lines.
fn print_as_it_comes(mut generation: Generation, may_take_back: bool, output: &mut Output) -> Result<()> {
    let mut printed = 0;
    while generation.step()? {
        let text = generation.text_so_far(0);
        if !may_take_back && text.len() > printed {
            output.text(&text[printed..])?;
            output.flush()?;
            printed = text.len();
        }
    }
    output.line(&generation.text_so_far(0)[printed..])
}
