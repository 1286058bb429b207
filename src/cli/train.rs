//! `gcnn train`: resolves data, shape and recipe, then trains into a run folder.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use super::device::{DeviceArgs, announce};
use super::job::{Signals, give_up, options_for};
use super::output::{Output, grouped, note};
use super::prepare::{FormatArgs, VocabularyArgs, show_reading, warn_of_unknown_words};
use super::progress::Progress;
use super::recipe::{RecipeArgs, describe};
use super::shape::{Cutoffs, ShapeArgs};
use crate::backend::{Engine, Options, Room, probe};
use crate::data::{Dataset, PrepareOptions, Split, SplitName, Vocabulary};
use crate::error::{Error, Result, ensure};
use crate::infer::Sampling;
use crate::model::{Config, Description, Model};
use crate::ranks::{Launch, Team};
use crate::train::{Ending, Event, Recipe, Run, Summary, check_fit, choose_for_corpus};

const RUNS: &str = "runs";
const EXAMPLES: &str = "\
Examples:
  gcnn train                                          the built-in corpus
  gcnn train book.txt                                 one text, with a size to suit it
  gcnn train ptb --preset small --out runs/ptb        a folder with train.txt and valid.txt
  gcnn train data/wiki --preset gcnn-14 --out runs/wiki --resume
  gcnn train data/news --preset gcnn-14b --gpus 8 --batch-tokens 65536 --valid-every 3125
  gcnn train notes.txt --init runs/wiki --lr 0.1 --epochs 2";

/// Train a model
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A prepared folder, a folder of splits such as train.txt and valid.txt, or one text file [default: the built-in corpus]
    data: Option<PathBuf>,
    /// The folder for the model, its checkpoint and its metrics [default: the next free runs/N]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Start from this model's shape, vocabulary and weights
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["ShapeArgs", "VocabularyArgs"])]
    init: Option<PathBuf>,
    /// Go on from the run's checkpoint, if it has one; omitted shape and recipe flags are taken from it
    #[arg(long, requires = "out")]
    resume: bool,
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

/// What a rank knows when training has ended.
struct Trained {
    summary: Summary,
    dataset: Dataset,
    folder: PathBuf,
    parameters: usize,
    /// The signal that stopped it, on any rank.
    signal: Option<u8>,
    /// A hash of each rank's last weights, if there are several ranks.
    rank_weights: Vec<String>,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<ExitCode> {
    args.recipe.apply(&Recipe::default()).check()?;
    let launch = Launch::detect(args.gpus.map(usize::from))?;
    let (launch, options) = (launch.as_ref(), options_for(launch.as_ref(), args.device.options())?);
    let claimed = launch.is_none_or(|launch| launch.rank == 0).then(|| args.claim()).transpose()?;
    let meeting_place = args.out.as_deref().unwrap_or(Path::new(RUNS));
    let team = launch.map_or_else(|| Ok(Team::alone()), |launch| launch.meet(meeting_place, give_up))?;
    let trained = match train(&args, claimed, &options, &team).map_err(|error| team.fail(error)) {
        Err(_) if launch.is_some_and(Launch::is_child) && !team.has_vanished() => return Ok(ExitCode::FAILURE),
        result => result?,
    };
    team.finish();
    if team.leads() {
        // Whoever sent a signal may have ended the reader of stdout too, and the status must still name it.
        conclude(&trained, output).or_else(|error| trained.signal.map(drop).ok_or(error))?;
        if trained.signal.is_none() && !output.json && std::io::stdout().is_terminal() {
            show_samples(&Model::load(&trained.folder, &options)?, output)?;
        }
    }
    Ok(trained.signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal)))
}

/// Only rank 0 has `claimed` the run.
fn train(args: &Args, claimed: Option<Run>, options: &Options, team: &Arc<Team>) -> Result<Trained> {
    let found = claimed.as_ref().map(|run| (run.folder().as_os_str().to_owned(), run.saved_recipe().is_some()));
    let (folder, resumes) = team.broadcast(found)?;
    let run = claimed.map_or_else(|| Run::follow(folder.into(), resumes), Ok)?;
    let folder = run.folder().to_owned();
    if !resumes {
        args.shape.check()?;
    }
    let init = args.init.as_deref().map(Description::open).transpose()?;
    let vocabulary = match &init {
        Some(init) => Some(init.vocabulary.clone()),
        // The run may have begun with another model's vocabulary, or with flags that are now omitted.
        None if resumes && !args.words.is_given() && Description::exists(&folder) => {
            Some(Arc::new(Vocabulary::load(&folder)?))
        }
        None => None,
    };
    let is_version_1 = resumes && Description::exists(&folder) && Vocabulary::has_version_1(&folder)?;
    let dataset = args.open_data(vocabulary, is_version_1, options, team)?;
    if let Some(init) = &init {
        let matches = dataset.train().check_vocabulary(&init.vocabulary);
        ensure!(
            matches.is_ok() || args.data.is_some(),
            "--init needs DATA: its vocabulary is not the built-in corpus's"
        );
        matches?;
        if team.leads() {
            tell_unknown_words(dataset.train());
        }
    }
    let (config, recipe) = args.resolve(&run, init.as_ref(), &dataset)?;
    if let Some(mode) = init.as_ref().map(|init| init.mode).filter(|&mode| mode != recipe.mode && team.leads()) {
        note(format_args!("the model was trained in {mode} mode, and goes on in {} mode; --mode chooses", recipe.mode));
    }
    run.check(&config, &dataset, &recipe)?;
    let room = Room::of(options)?;
    check_fit(&room, &config.network(dataset.vocabulary().len())?, &dataset, &recipe, team.size)?;

    let mut model = match init.zip(args.init.as_ref()).filter(|_| !resumes) {
        Some((init, folder)) => Model::load_described(init, folder, options)?,
        None => Model::new(config, dataset.vocabulary().clone(), options)?,
    };
    if !resumes && args.init.is_none() {
        model.engine().initialize(recipe.seed, recipe.dropout)?;
    }
    // Until now it has kept the GPU's context alive, which is slow to make.
    drop(room);
    let signals = Signals::catch();
    if team.leads() {
        introduce(&mut model, &dataset, &recipe, &folder, team.size);
    }
    let mut show = team.leads().then(|| show_training(&dataset));
    let summary = run.train_with(team, &mut model, &dataset, &recipe, |event| {
        show.iter_mut().for_each(|show| show(event));
        signals.received().map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
    })?;
    drop(show);
    let signal = team.exchange(signals.received())?.into_iter().flatten().next();
    let signal = signal.filter(|_| summary.ending == Ending::Interrupted);
    let rank_weights = if team.size > 1 { team.exchange(hash_weights(model.engine())?)? } else { Vec::new() };
    if let Some(rank) = rank_weights.iter().position(|hash| *hash != rank_weights[0]) {
        return Err(Error::Device(format!("ranks 0 and {rank} ended with different weights; the run has rank 0's")));
    }
    let parameters = model.engine().network().parameter_count();
    Ok(Trained { summary, dataset, folder, parameters, signal, rank_weights })
}

fn hash_weights(engine: &mut Engine) -> Result<String> {
    let mut hasher = Xxh3::new();
    for (name, _) in engine.network().parameters() {
        hasher.update(bytemuck::cast_slice(&engine.parameter(&name)?.values));
    }
    Ok(format!("{:016x}", hasher.digest()))
}

impl Args {
    fn claim(&self) -> Result<Run> {
        match &self.out {
            Some(folder) if self.resume => Run::resume(folder),
            Some(folder) => Run::create(folder),
            None => Run::create_numbered(Path::new(RUNS)),
        }
    }

    /// Text is encoded with `vocabulary`, if there is one. A run that `is_version_1` reads it as it did then.
    fn open_data(
        &self,
        vocabulary: Option<Arc<Vocabulary>>,
        is_version_1: bool,
        device: &Options,
        team: &Team,
    ) -> Result<Dataset> {
        let Some(text) = self.data.as_deref().filter(|path| !Dataset::is_prepared(path)) else {
            ensure!(
                !self.words.is_given(),
                "--tokenizer, --lowercase, --max-vocab, --min-count and --vocab apply to text, and this data has its vocabulary"
            );
            ensure!(!self.format.is_given(), "--input, --field and --ids apply to text, and this data is prepared");
            return self.data.as_ref().map_or_else(Dataset::built_in, Dataset::open);
        };
        let files = PrepareOptions { format: self.format.format()?, ..PrepareOptions::for_path(text)? };
        let mut options = self.words.apply(files)?;
        if let Some(vocabulary) = vocabulary {
            options = options.with_vocabulary(vocabulary);
        }
        if is_version_1 {
            options = options.for_version_1();
        }
        probe(device)?;
        if !team.leads() {
            return Dataset::temporary(&options, |_| {});
        }
        let dataset = Dataset::temporary(&options, show_reading())?;
        warn_of_unknown_words(&dataset, &options);
        Ok(dataset)
    }

    fn resolve(&self, run: &Run, init: Option<&Description>, dataset: &Dataset) -> Result<(Config, Recipe)> {
        let vocab_size = dataset.vocabulary().len();
        if let Some((saved, recipe)) = run.saved_config().zip(run.saved_recipe()) {
            let config = match init {
                Some(init) => init.config.clone(),
                None if self.shape.preset.is_some() => self.shape.resolve(vocab_size)?,
                None if self.shape.is_given() => self.shape.change(saved.clone(), vocab_size)?,
                None => saved.clone(),
            };
            return Ok((config, self.recipe.apply(recipe)));
        }
        let (config, mut recipe) = match init {
            Some(init) => (init.config.clone(), Recipe::default()),
            None if self.shape.is_given() => {
                (self.shape.resolve(vocab_size)?, Recipe::for_preset(self.shape.base().name)?)
            }
            None if self.data.is_some() => choose_for_corpus(dataset)?,
            None => (Config::preset("tiny")?, Recipe::for_preset("tiny")?),
        };
        if self.recipe.sets_length() {
            recipe.patience = None;
        }
        Ok((config, self.recipe.apply(&recipe)))
    }
}

/// Even a few matter when fine-tuning: the new text's own words are often what it is for, and cannot be learnt.
fn tell_unknown_words(split: &Split) {
    let tokens = grouped(split.tokens() - split.lines());
    note(format_args!("unknown to the model: {} of the {tokens} words to train on", grouped(split.oov())));
}

fn introduce(model: &mut Model, dataset: &Dataset, recipe: &Recipe, folder: &Path, ranks: usize) {
    announce(model.engine().info());
    if ranks > 1 {
        note(format_args!("ranks: {ranks}, each with one GPU and a share of every batch"));
    }
    let valid = dataset.split(SplitName::Valid).map_or("none".into(), |split| grouped(split.tokens()).to_string());
    let (tokens, words) = (grouped(dataset.train().tokens()), grouped(dataset.vocabulary().len()));
    note(format_args!("data: {tokens} tokens to train on, {valid} to validate on, a vocabulary of {words}"));
    let parameters = grouped(model.engine().network().parameter_count());
    let Config { embed, layers, cutoffs, tied, .. } = model.config().clone();
    let tied = if tied { " (tied)" } else { "" };
    note(format_args!(
        "model: {parameters} parameters, embedding {embed}{tied}, layers {layers}, cutoffs {}",
        Cutoffs(cutoffs)
    ));
    note(format_args!("{}\nrun: {}", describe(recipe), folder.display()));
}

fn show_training(dataset: &Dataset) -> impl FnMut(&Event) {
    /// The weight of a new step in the loss and the speed that are shown.
    const SMOOTHING: f64 = 0.05;
    let floor = dataset.best_perplexity().map(|best| format!(" (best possible {best:.2})")).unwrap_or_default();
    let (mut bar, mut shown) = (None, None);
    move |event| match (*event, &mut bar) {
        (Event::Started { step, last_step }, _) => {
            if step > 0 {
                note(format_args!("resuming after step {}", grouped(step)));
            }
            bar = Some(Progress::new("steps", Some(last_step)).starting_at(step));
        }
        (Event::Stepped(step), Some(bar)) if step.loss.is_finite() => {
            let (loss, speed, tflops) = shown.get_or_insert((step.loss, step.tokens_per_second, step.tflops));
            *loss += SMOOTHING * (step.loss - *loss);
            *speed += SMOOTHING * (step.tokens_per_second - *speed);
            *tflops += SMOOTHING * (step.tflops - *tflops);
            let (speed, lr, digits) = (grouped(*speed as u64), step.lr, if *tflops < 10.0 { 3 } else { 0 });
            bar.set(step.step, format_args!("loss {loss:.3}, {speed} tokens/s, {tflops:.digits$} TFLOP/s, lr {lr:.3}"));
        }
        (Event::Validated(validation), Some(bar)) => bar.note(format_args!(
            "epoch {}, step {}: validation perplexity {:.2}{floor}",
            validation.epoch,
            grouped(validation.step),
            validation.valid_perplexity
        )),
        _ => {}
    }
}

fn conclude(trained: &Trained, output: &mut Output) -> Result<()> {
    let Trained { summary, dataset, folder, parameters, rank_weights, .. } = trained;
    let Summary { ending, steps, skipped_steps, resumed_from, model_step, valid_perplexity } = *summary;
    if resumed_from == Some(steps) {
        let limit = if ending == Ending::NoImprovement { "--patience" } else { "--epochs or --steps" };
        note(format_args!("the run is already finished; raise {limit} to go on"));
    } else if ending == Ending::NoImprovement {
        note("stopped: validation no longer improves");
    } else if ending == Ending::Interrupted {
        note(format_args!(
            "interrupted: step {} is saved; go on with --out {} --resume",
            grouped(steps),
            folder.display()
        ));
    }
    if skipped_steps > 0 {
        note(format_args!(
            "warning: {skipped_steps} of the steps were skipped: the loss or its gradient was not finite"
        ));
    }
    let valid = dataset.split(SplitName::Valid).zip(valid_perplexity);
    let bits_per_byte = valid.and_then(|(split, perplexity)| split.bits_per_byte(perplexity));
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
    let mut text = format!("{}: the model of step {} of {}", folder.display(), grouped(model_step), grouped(steps));
    if let Some(perplexity) = valid_perplexity {
        text += &format!(", validation perplexity {perplexity:.2}");
    }
    if let Some(best) = dataset.best_perplexity() {
        record["best_perplexity"] = best.into();
        text += &format!(" (best possible {best:.2})");
    }
    if let Some(bits) = bits_per_byte {
        text += &format!(", {bits:.3} bits per byte");
    }
    output.result(&record, text)?;
    output.flush()
}

fn show_samples(model: &Model, output: &mut Output) -> Result<()> {
    let mut text = model.generate("", &Sampling { tokens: 100, top_p: 0.9, ..Sampling::default() })?.text;
    // The last line is cut short.
    text.truncate(text.trim_end().rfind('\n').unwrap_or(text.len()));
    output.line("\nSamples:")?;
    text.lines().filter(|line| !line.is_empty()).take(5).try_for_each(|line| output.line(format_args!("  {line}")))
}
