//! `gcnn rescore`: each utterance's best hypothesis, its word errors, and the weights that make the fewest.

use std::path::PathBuf;

use gcnn::rescore::{Choice, Counting, ErrorRates, NBest, Weights};
use gcnn::{Description, Oov, Result, Scoring};
use serde_json::json;

use crate::cli::device::DeviceArgs;
use crate::cli::errors::ensure;
use crate::cli::output::{Output, grouped, note};
use crate::cli::record::Record;
use crate::cli::unknown;

const EXAMPLES: &str = r#"NBEST has a line for each hypothesis, the recogniser's best first: {"utt": "a", "am": -12.3, "text": "the cat sat"}.
Each utterance's best is printed as its name and its words. The error rates and the weights go to stderr or, with
--json, into a last record.

Examples:
  gcnn rescore runs/1 dev.jsonl --references dev.ref --scores am,ngram --tune
  gcnn rescore runs/1 test.jsonl --weights am=1,ngram=0.45,gcnn=0.8,length=-0.3 > best.txt"#;

/// Pick the best hypothesis of each n-best list
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A run, or an imported model
    model: PathBuf,
    /// Records of utt, text and scores, as JSON Lines or a table; - is stdin
    nbest: PathBuf,
    /// A weight for each score field that counts, for gcnn, the model's score, and for length, the number of words
    #[arg(long, value_name = "NAME=W,…", required_unless_present = "tune", conflicts_with = "tune")]
    weights: Option<Weights>,
    /// What was said, as lines of an utterance's name and its words; error rates are then reported
    #[arg(long, value_name = "FILE")]
    references: Option<PathBuf>,
    /// Count errors without case and punctuation; the text is printed as it came
    #[arg(long, requires = "references")]
    normalize: bool,
    /// The fields that hold scores [default: those that have weights]
    #[arg(long, value_name = "FIELD,…", value_delimiter = ',')]
    scores: Option<Vec<String>>,
    /// Find the weights of --scores, gcnn and length that make the fewest errors
    #[arg(long, requires_all = ["references", "scores"])]
    tune: bool,
    /// What a word outside the vocabulary costs
    #[arg(long, value_enum, default_value_t)]
    oov: Oov,
    /// The most tokens that are computed at once
    #[arg(long, value_name = "N", default_value_t = Scoring::default().batch_tokens)]
    batch_tokens: usize,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let mut scoring = Scoring::default();
    scoring.batch_tokens = args.batch_tokens;
    scoring.oov = args.oov;
    scoring.check()?;
    let named = args.scores.map(|names| names.iter().map(|name| name.trim().to_owned()).collect());
    let fields = named.or(args.weights.as_ref().map(Weights::fields)).unwrap_or_default();
    if let Some(weights) = &args.weights {
        weights.check(&fields)?;
        if weights.get(Weights::MODEL).is_none() {
            note(format_args!("warning: --weights has none for {}, so the model has no say", Weights::MODEL));
        }
    }
    // Both files are checked before the model loads.
    let description = Description::open(&args.model)?;
    let lists = NBest::open(&args.nbest, &fields)?;
    if let Some(name) = lists.utterances().find(|name| name.is_empty() || name.contains(char::is_whitespace)) {
        ensure!(output.json, "the utterance's name {name:?} is not one word, so it would read as text; use --json");
    }
    let counting = if args.normalize { Counting::Normalized } else { Counting::AsWritten };
    let errors = args.references.map(|path| lists.count_errors(path, counting)).transpose()?;
    if let Some(unused @ [first, ..]) = errors.as_ref().map(|errors| &errors.unused[..]) {
        let count = grouped(unused.len());
        note(format_args!(
            "warning: {count} of the references have no hypotheses and count as deleted, such as {first:?}"
        ));
    }

    let lists = lists.score(&args.device.load(description, &args.model)?, &scoring)?;
    unknown::warn_if_many(lists.oov, lists.words);
    let weights = match (args.weights, &errors) {
        (Some(weights), _) => weights,
        (None, Some(errors)) => lists.tune(errors)?,
        (None, None) => unreachable!("--tune requires --references"),
    };
    let choices = lists.choose(&weights)?;
    for (index, Choice { utt, text, rank, score, logprob, .. }) in choices.iter().enumerate() {
        let record = Record::with_own(lists.other_fields(index, *rank)).and("utt", utt).and("text", text);
        let record = record.and("rank", rank).and("score", score).and("logprob", logprob);
        output.result(&record, format_args!("{utt} {text}"))?;
    }
    errors.map_or(Ok(()), |errors| report(errors.rates(&choices)?, &weights, output))
}

fn report(rates: ErrorRates, weights: &Weights, output: &mut Output) -> Result<()> {
    if output.json {
        let mut record = json!(rates);
        record["weights"] = weights.to_string().into();
        return output.record(&record);
    }
    output.flush()?;
    note(format_args!(
        "word error rate {:.2}% ({} errors in {} words); first pass {:.2}%, oracle {:.2}%\n\
         character error rate {:.2}%; first pass {:.2}%, oracle {:.2}%\nweights: {weights}",
        100.0 * rates.word_error_rate,
        grouped(rates.errors),
        grouped(rates.reference_words),
        100.0 * rates.first_pass_word_error_rate,
        100.0 * rates.oracle_word_error_rate,
        100.0 * rates.character_error_rate,
        100.0 * rates.first_pass_character_error_rate,
        100.0 * rates.oracle_character_error_rate,
    ));
    Ok(())
}
