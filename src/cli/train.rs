//! `gcnn train`: runs a training job, and shows how it goes.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use gcnn::data::SplitName;
use gcnn::train::{Ending, Event, Job, Outcome, Ready, StepMetrics, Summary};
use gcnn::{Config, Model, Result, Sampling};
use indicatif::HumanDuration;
use serde_json::json;

use crate::cli::device::{DeviceArgs, announce};
use crate::cli::output::{Output, grouped, note};
use crate::cli::prepare::{FormatArgs, VocabularyArgs, show_reading, warn_of_unknown_words};
use crate::cli::progress::Progress;
use crate::cli::recipe::{RecipeArgs, describe};
use crate::cli::shape::{Cutoffs, ShapeArgs};

const EXAMPLES: &str = "\
Examples:
  gcnn train                                          the built-in corpus
  gcnn train book.txt                                 one text, with a size to suit it
  gcnn train news.txt --time 10m                      the best model that ten minutes allow
  gcnn train ptb --preset small --out runs/ptb        a folder with train.txt and valid.txt
  gcnn train data/wiki --preset gcnn-14 --out runs/wiki --resume
  gcnn train data/news --preset gcnn-14b --gpus 8 --batch-tokens 65536 --valid-every 3125
  gcnn train notes.txt --init runs/wiki               fine-tune";

/// Train a model
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A prepared folder, a folder of splits such as train.txt and valid.txt, or one text file [default: the built-in corpus]
    data: Option<PathBuf>,
    /// The folder for the model, its checkpoint and its metrics [default: the next free runs/N]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Fine-tune this model, with its shape, vocabulary, mode and recipe
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["ShapeArgs", "VocabularyArgs"])]
    init: Option<PathBuf>,
    /// Go on with the run in --out, if there is one; omitted flags are taken from it
    #[arg(long, requires = "out")]
    resume: bool,
    /// Fit the run to this much time, such as 90s, 10m or 1h30m; without a shape, its size too
    #[arg(long, value_name = "TIME", value_parser = duration)]
    time: Option<Duration>,
    /// Train on the first N GPUs of this machine
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    gpus: Option<u16>,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    words: VocabularyArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<u8> {
    let job = args.job()?;
    let ready = job.prepare(show_reading())?;
    let leads = ready.leads();
    let best_perplexity = ready.dataset().best_perplexity();
    if leads {
        introduce(&ready, &args.shape)?;
    }
    let mut display = Display { best_perplexity, bar: None, smoothed: None };
    let outcome = ready.train(move |event| {
        if leads {
            display.show(event);
        }
        ControlFlow::Continue(())
    })?;

    let concluded = if leads { conclude(&outcome, best_perplexity, output) } else { Ok(()) };
    // Whoever sent a signal may have ended the reader of stdout too, and the status must still name it.
    if let Some(signal) = outcome.signal {
        return Ok(128 + signal);
    }
    concluded?;
    if leads && !output.json && std::io::stdout().is_terminal() {
        show_samples(&Model::load(&outcome.folder, &job.options)?, output)?;
    }
    Ok(super::SUCCESS)
}

impl Args {
    fn job(&self) -> Result<Job> {
        let mut job = Job::default();
        job.data = self.data.clone();
        job.out = self.out.clone();
        job.init = self.init.clone();
        job.resume = self.resume;
        job.time = self.time;
        job.gpus = self.gpus.map(usize::from);
        job.shape = self.shape.changes();
        job.recipe = self.recipe.changes();
        job.text = self.words.options(self.format.format()?);
        job.options = self.device.options();
        job.catch_signals = true;
        job.give_up = Some(give_up);
        Ok(job)
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|cause| format!("{cause}; write it as 90s, 10m or 1h30m"))
}

/// Ends a process that is stuck in a call to the device. Exit handlers would wait for the device too.
fn give_up(reason: &str) -> ! {
    note(format_args!("error: {reason}"));
    signal_hook::low_level::exit(1)
}

fn introduce(ready: &Ready, shape: &ShapeArgs) -> Result<()> {
    let dataset = ready.dataset();
    let train = dataset.train();
    let model = ready.description();
    if let Some(reading) = ready.reading() {
        warn_of_unknown_words(dataset, reading);
    }
    // Even a few matter when fine-tuning: the new text's own words are often what it is for, and cannot be learnt.
    if ready.fine_tunes() {
        let words = grouped(train.tokens() - train.lines());
        note(format_args!("unknown to the model: {} of the {words} words to train on", grouped(train.oov())));
    }
    if !ready.resumes() {
        shape.note_fitted_cutoffs(&model.config, model.vocabulary.len());
    }
    announce(&ready.device());
    if ready.ranks() > 1 {
        note(format_args!("ranks: {}, each with one GPU and a share of every batch", ready.ranks()));
    }

    let tokens = grouped(train.tokens());
    let valid = dataset.split(SplitName::Valid).map_or("none".into(), |split| grouped(split.tokens()).to_string());
    let words = grouped(model.vocabulary.len());
    note(format_args!("data: {tokens} tokens to train on, {valid} to validate on, a vocabulary of {words}"));
    let parameters = grouped(model.network()?.parameter_count());
    let Config { embed, layers, cutoffs, tied, .. } = &model.config;
    let tied = if *tied { " (tied)" } else { "" };
    let cutoffs = Cutoffs(cutoffs.clone());
    note(format_args!("model: {parameters} parameters, embedding {embed}{tied}, layers {layers}, cutoffs {cutoffs}"));
    note(format_args!("{}\nrun: {}", describe(ready.recipe()), ready.folder().display()));
    Ok(())
}

/// Shows a job's events on stderr.
struct Display {
    best_perplexity: Option<f64>,
    bar: Option<Progress>,
    /// The recent steps' loss and speeds, averaged so that they can be read.
    smoothed: Option<StepMetrics>,
}

impl Display {
    fn show(&mut self, event: &Event) {
        match *event {
            Event::Started { step, last_step, lr, .. } => {
                if step > 0 {
                    note(format_args!("resuming after step {}, at a learning rate of {lr}", grouped(step)));
                }
                self.bar = Some(Progress::new("steps", Some(last_step)).starting_at(step));
            }
            Event::Stepped(step) if step.loss.is_finite() => self.show_step(step),
            Event::Estimated { seconds, .. } => {
                let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).clamp(A_SECOND, A_CENTURY);
                self.note(format!("time: about {} more, unless it stops early", HumanDuration(time)));
            }
            Event::Validated(validation) => self.note(format!(
                "epoch {}, step {}: validation perplexity {:.2}{}",
                validation.epoch,
                grouped(validation.step),
                validation.valid_perplexity,
                best_possible(self.best_perplexity),
            )),
            Event::ModelLost { step, .. } => self.note(format!(
                "warning: the model of step {} is lost, and the checkpoint's weights take its place",
                grouped(step)
            )),
            Event::Rescued { step, .. } => self.note(format!("step {} is saved; --resume goes on", grouped(step))),
            _ => {}
        }
    }

    fn show_step(&mut self, step: StepMetrics) {
        /// The weight of a new step in the loss and the speed that are shown.
        const SMOOTHING: f64 = 0.05;
        let StepMetrics { loss, tokens_per_second, tflops, .. } = self.smoothed.get_or_insert(step);
        *loss += SMOOTHING * (step.loss - *loss);
        *tokens_per_second += SMOOTHING * (step.tokens_per_second - *tokens_per_second);
        *tflops += SMOOTHING * (step.tflops - *tflops);
        let speed = grouped(*tokens_per_second as u64);
        let digits = if *tflops < 10.0 { 3 } else { 0 };
        let lr = step.lr;
        if let Some(bar) = &mut self.bar {
            bar.set(step.step, format_args!("loss {loss:.3}, {speed} tokens/s, {tflops:.digits$} TFLOP/s, lr {lr:.3}"));
        }
    }

    fn note(&self, text: String) {
        match &self.bar {
            Some(bar) => bar.note(text),
            None => note(text),
        }
    }
}

/// An estimate is shown within these. A longer one would overflow when it is rounded.
const A_SECOND: Duration = Duration::from_secs(1);
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

fn best_possible(perplexity: Option<f64>) -> String {
    perplexity.map(|best| format!(" (best possible {best:.2})")).unwrap_or_default()
}

fn conclude(outcome: &Outcome, best_perplexity: Option<f64>, output: &mut Output) -> Result<()> {
    let Outcome { summary, folder, parameters, bits_per_byte, rank_weights, .. } = outcome;
    let Summary { ending, steps, skipped_steps, resumed_from, model_step, valid_perplexity, .. } = *summary;
    note_the_ending(outcome);
    let mut record = json!({
        "run": folder.to_string_lossy(),
        "parameters": parameters,
        "steps": steps,
        "skipped_steps": skipped_steps,
        "resumed_from": resumed_from,
        "model_step": model_step,
        "valid_perplexity": valid_perplexity,
        "bits_per_byte": bits_per_byte,
        "interrupted": ending == Ending::Interrupted,
    });
    if !rank_weights.is_empty() {
        record["rank_weights"] = json!(rank_weights);
    }
    if let Some(best) = best_perplexity {
        record["best_perplexity"] = best.into();
    }
    let mut text = format!("{}: the model of step {} of {}", folder.display(), grouped(model_step), grouped(steps));
    if let Some(perplexity) = valid_perplexity {
        text += &format!(", validation perplexity {perplexity:.2}");
    }
    text += &best_possible(best_perplexity);
    if let Some(bits) = bits_per_byte {
        text += &format!(", {bits:.3} bits per byte");
    }
    output.result(&record, text)?;
    output.flush()
}

fn note_the_ending(outcome: &Outcome) {
    let Summary { ending, steps, skipped_steps, resumed_from, model_step, valid_perplexity, .. } = outcome.summary;
    let took_no_step = resumed_from == Some(steps);
    match ending {
        Ending::Interrupted => {
            let folder = outcome.folder.display();
            note(format_args!("interrupted: step {} is saved; go on with --out {folder} --resume", grouped(steps)));
        }
        Ending::RateVanished => note("stopped: the learning rate has fallen too far to matter; another --lr goes on"),
        Ending::NoImprovement if took_no_step => note("the run is already finished; raise --patience to go on"),
        Ending::NoImprovement => note("stopped: validation no longer improves"),
        _ if took_no_step => note("the run is already finished; raise --epochs or --steps to go on"),
        _ => {}
    }
    if model_step == 0 && ending != Ending::Interrupted {
        note("no step improved on the model that the run started from, so that is the run's model");
    } else if model_step < steps && valid_perplexity.is_none() {
        note(
            "warning: the last weights do worse on the training text, so the model is an earlier one; try a lower --lr",
        );
    }
    if skipped_steps > 0 {
        note(format_args!(
            "warning: {skipped_steps} of the steps were skipped: the loss or its gradient was not finite"
        ));
    }
}

fn show_samples(model: &Model, output: &mut Output) -> Result<()> {
    let mut sampling = Sampling::default();
    sampling.tokens = 100;
    sampling.top_p = 0.9;
    let mut text = model.generate("", &sampling)?.text;
    // The last line is cut short.
    text.truncate(text.trim_end().rfind('\n').unwrap_or(text.len()));
    output.line("\nSamples:")?;
    text.lines().filter(|line| !line.is_empty()).take(5).try_for_each(|line| output.line(format_args!("  {line}")))
}
