//! `gcnn train`: runs a training job, and shows how it goes.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use gcnn::data::{SplitName, TextOptions};
use gcnn::train::{Ending, Event, Job, Outcome, Plan, RecipeChanges, StepMetrics, Summary};
use gcnn::{Model, Result, Sampling};
use serde_json::{Value, json};

use crate::cli::device::{DeviceArgs, announce};
use crate::cli::output::{Output, grouped, note};
use crate::cli::prepare::{FormatArgs, report_reading, show_reading};
use crate::cli::progress::{Progress, shown_time};
use crate::cli::shape::ShapeArgs;
use crate::cli::table::abbreviated;
use crate::cli::{recipe, shape};

const EXAMPLES: &str = "\
A run starts from one base: --resume, --init, --like, --preset, or else what suits the text.
Each other flag changes only what it names.

Examples:
  gcnn train                                          the built-in corpus
  gcnn train book.txt                                 one text, with a size to suit it
  gcnn train --like runs/1 --gate gtu                 the same run with another gate
  gcnn train news.txt --time 10m                      the best model that ten minutes allow
  gcnn train ptb --preset small --out runs/ptb        a folder with train.txt and valid.txt
  gcnn train data/wiki --preset gcnn-14 --out runs/wiki --resume
  gcnn train data/news --preset gcnn-14b --gpus 8 --batch-tokens 65536 --valid-every 3125
  gcnn train notes.txt --init runs/wiki               fine-tune";

/// Train a model
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("resume", |resume| resume.requires("out")))]
pub(super) struct Args {
    /// A prepared folder, a folder of splits such as train.txt and valid.txt, a folder of texts, or one file [default: the built-in corpus]
    data: Option<PathBuf>,
    /// The folder for the model, its checkpoint and its metrics [default: the next free runs/N]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Print what would be trained, and stop
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    settings: Settings,
}

/// All flags but the data and the folder. Python's keyword arguments are these too.
#[derive(clap::Args)]
pub(crate) struct Settings {
    /// Fine-tune this model, with its shape, vocabulary, mode and recipe
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// Take this run's shape, recipe and way of reading text, and its data unless DATA is given
    #[arg(long, value_name = "RUN")]
    like: Option<PathBuf>,
    /// Go on with the run in --out, if there is one; omitted flags are taken from it
    #[arg(long)]
    resume: bool,
    /// Fit the run to this much time, such as 90s, 10m or 1h30m; without another base, its size too
    #[arg(long, value_name = "TIME", value_parser = duration)]
    time: Option<Duration>,
    /// Train on the first N GPUs of this machine
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    gpus: Option<u16>,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    recipe: RecipeChanges,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    text: TextOptions,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<u8> {
    let mut job = args.settings.job(args.data, args.out)?;
    job.catch_signals = true;
    job.give_up = Some(give_up);
    if args.dry_run {
        let plan = job.plan(show_reading())?;
        warn(&plan, &args.settings.shape)?;
        return output.result(&plan_as_json(&plan)?, describe(&plan)?).map(|()| super::SUCCESS);
    }
    let ready = job.prepare(show_reading())?;
    let leads = ready.leads();
    let best_perplexity = ready.dataset().best_perplexity();
    if leads {
        warn(&ready, &args.settings.shape)?;
        announce(&ready.device());
        if ready.ranks() > 1 {
            note(format_args!("ranks: {}, each with one GPU and a share of every batch", ready.ranks()));
        }
        note(format_args!("{}\nrun: {}", describe(&ready)?, ready.folder().display()));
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

impl Settings {
    pub fn job(&self, data: Option<PathBuf>, out: Option<PathBuf>) -> Result<Job> {
        let mut job = Job::default();
        job.data = data;
        job.out = out;
        job.init = self.init.clone();
        job.like = self.like.clone();
        job.resume = self.resume;
        job.time = self.time;
        job.gpus = self.gpus.map(usize::from);
        job.shape = self.shape.changes();
        job.recipe = self.recipe;
        job.text = self.text.clone();
        job.text.format = self.format.format()?;
        job.options = self.device.options();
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

fn warn(plan: &Plan, shape: &ShapeArgs) -> Result<()> {
    let train = plan.dataset().train();
    if let Some(reading) = plan.reading() {
        report_reading(plan.dataset(), reading)?;
    }
    // Even a few matter when fine-tuning: the new text's own words are often what it is for, and cannot be learnt.
    if plan.fine_tunes() {
        let words = grouped(train.tokens() - train.lines());
        note(format_args!("unknown to the model: {} of the {words} words to train on", grouped(train.oov())));
    }
    if plan.rereads() {
        note("warning: the version that began this run read its text a little differently, so the epoch starts again");
    }
    if !plan.resumes() {
        shape.note_fitted_cutoffs(&plan.description().config, plan.description().vocabulary.len());
    }
    Ok(())
}

fn describe(plan: &Plan) -> Result<String> {
    let (dataset, model) = (plan.dataset(), plan.description());
    let tokens = grouped(dataset.train().tokens());
    let valid = dataset.split(SplitName::Valid).map_or("none".into(), |split| grouped(split.tokens()).to_string());
    let words = grouped(model.vocabulary.len());
    let tokenizer = plan.reading().map(|_| format!(" ({})", model.vocabulary.tokenizer())).unwrap_or_default();
    let lines = [
        format!("data: {tokens} tokens to train on, {valid} to validate on, a vocabulary of {words}{tokenizer}"),
        format!(
            "model: {} parameters, {}",
            grouped(model.network()?.parameter_count()),
            shape::describe(&model.config)
        ),
        format!("arithmetic: {} multiply-adds a token", grouped(plan.multiply_adds()?)),
        recipe::describe(plan.recipe()),
    ];
    Ok(lines.join("\n"))
}

pub(crate) fn plan_as_json(plan: &Plan) -> Result<Value> {
    let (dataset, model) = (plan.dataset(), plan.description());
    Ok(json!({
        "parameters": model.network()?.parameter_count(),
        "multiply_adds": plan.multiply_adds()?,
        "vocab_size": model.vocabulary.len(),
        "tokenizer": model.vocabulary.tokenizer().unit,
        "train_tokens": dataset.train().tokens(),
        "valid_tokens": dataset.split(SplitName::Valid).map(|split| split.tokens()),
        "settings": plan.settings()?,
    }))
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
                self.note(format!("time: about {} more, unless it stops early", shown_time(seconds)));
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
        let speed = abbreviated(*tokens_per_second);
        let digits = if *tflops < 10.0 { 2 } else { 0 };
        if let Some(bar) = &mut self.bar {
            bar.set(step.step, format_args!("loss {loss:.3}, {speed} tokens/s, {tflops:.digits$} TFLOP/s"));
        }
    }

    fn note(&self, text: String) {
        match &self.bar {
            Some(bar) => bar.note(text),
            None => note(text),
        }
    }
}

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
