//! A whole training job, from a text or a prepared folder to a saved model.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::deadline::{Deadline, Trial};
use super::events::{Ending, Event, Summary};
use super::fit::check_fit;
use super::recipe::Recipe;
use super::recipe_changes::RecipeChanges;
use super::record::RunRecord;
use super::run::Run;
use super::settle::{Request, Settlement};
use super::signals;
use crate::backend::{DeviceInfo, Engine, Options, Room};
use crate::data::{Dataset, PrepareOptions, Progress, SplitName, TextOptions};
use crate::error::{Error, Result};
use crate::model::{Description, Model, ShapeChanges};
use crate::ranks::{Launch, Membership, Team};

/// Where runs go that are given no folder.
const RUNS: &str = "runs";

/// All that `gcnn train` does. Whatever is not set is chosen for the corpus and the device, or taken from the run that
/// is resumed. `Job::default()` trains on the built-in corpus.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use gcnn::train::{Event, Job};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (book, folder) = (scratch.path().join("book.txt"), scratch.path().join("run"));
/// # std::fs::write(&book, "It was a dark night.\n".repeat(50)).unwrap();
/// let mut job = Job::new(book);
/// job.out = Some(folder);
/// job.recipe.epochs = Some(2);
/// let outcome = job.run(|event| {
///     if let Event::Validated(validation) = event {
///         println!("perplexity {:.1}", validation.valid_perplexity);
///     }
///     ControlFlow::Continue(())
/// })?;
/// let model = gcnn::Model::load(&outcome.folder, &job.options)?;
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// A text file, a folder of splits or a prepared folder. Without one, the data is the built-in corpus.
    pub data: Option<PathBuf>,
    /// The folder for the model, its checkpoint and its metrics; by default the next free `runs/N`.
    pub out: Option<PathBuf>,
    /// A model to fine-tune. It brings its shape, vocabulary, mode and recipe.
    pub init: Option<PathBuf>,
    /// Whether to go on with the run in `out`, if there is one.
    pub resume: bool,
    /// The shape to train.
    pub shape: ShapeChanges,
    /// The settings that replace those of the preset, the resumed run or the fine-tuned model.
    pub recipe: RecipeChanges,
    /// The time that the job may take from its start. A trial then sets the recipe's steps, and the size of a model
    /// that has no `shape`. They are stored, so a resumed run is the same run.
    pub time: Option<Duration>,
    /// How text is read and cut into tokens.
    pub text: TextOptions,
    /// The device.
    pub options: Options,
    /// Trains on this many GPUs, by starting the program again with the same arguments for each but the first. A
    /// program that torchrun or `srun` started is a rank without it.
    pub gpus: Option<usize>,
    /// Whether the signals that would end the process make training save and stop instead. They stay caught after the
    /// job. A second Ctrl-C ends the process at once.
    pub catch_signals: bool,
    /// Ends the process, if it is stuck in a call to the device after another rank has died. It is given the reason.
    pub give_up: Option<fn(&str) -> !>,
}

/// A job that has its data, its model on the device and its folder, and has yet to take a step.
pub struct Ready {
    membership: Membership,
    run: Run,
    record: RunRecord,
    dataset: Dataset,
    reading: Option<PrepareOptions>,
    model: Model,
    fine_tunes: bool,
    catches_signals: bool,
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's folder, which opens with [`Model::load`].
    pub folder: PathBuf,
    /// Where the run stands.
    pub summary: Summary,
    /// The model's number of parameters.
    pub parameters: usize,
    /// The cost of the validation text under the run's model, which compares across vocabularies.
    pub bits_per_byte: Option<f64>,
    /// The signal that stopped the job, on any rank.
    pub signal: Option<u8>,
    /// A hash of each rank's last weights, if there are several ranks. They are all the same.
    pub rank_weights: Vec<String>,
}

impl Job {
    /// A job that trains on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Job {
        Job { data: Some(data.into()), ..Job::default() }
    }

    /// Does [`Job::prepare`] and [`Ready::train`]. If `report` breaks while the text is read, the job stops as soon as
    /// it has something to save.
    pub fn run(&self, mut report: impl FnMut(&Event) -> ControlFlow<()>) -> Result<Outcome> {
        let mut stop_was_asked = false;
        let ready = self.prepare(|read| stop_was_asked |= report(&Event::Reading(read)).is_break())?;
        ready.train(|event| {
            let flow = report(event);
            if stop_was_asked { ControlFlow::Break(()) } else { flow }
        })
    }

    /// Claims the folder, meets any other ranks, reads the text, chooses the shape and the recipe, checks that they
    /// fit in memory, and makes the model. An error leaves nothing behind. Only rank 0 calls `progress`.
    pub fn prepare(&self, mut progress: impl FnMut(Progress)) -> Result<Ready> {
        let start = Instant::now();
        self.recipe.apply(&Recipe::default()).check()?;
        if self.resume && self.out.is_none() {
            return Err(Error::inapplicable("training", "resume", "no folder is named"));
        }
        let launch = Launch::detect(self.gpus)?;
        let options = match &launch {
            Some(launch) => launch.choose_device(self.options.clone())?,
            None => self.options.clone(),
        };
        let leads = launch.as_ref().is_none_or(|launch| launch.rank == 0);
        let claimed = leads.then(|| self.claim()).transpose()?;
        let membership = Membership::join(launch, self.out.as_deref().unwrap_or(Path::new(RUNS)), self.give_up)?;

        let mut progress = |read| {
            if leads {
                progress(read);
            }
        };
        let (run, settled) = match self.settle(claimed, options, start, membership.team(), &mut progress) {
            Ok(settled) => settled,
            Err(error) => return Err(membership.fail(error)),
        };
        if self.catch_signals {
            signals::catch();
        }
        let Settled { record, dataset, reading, model, fine_tunes } = settled;
        let catches_signals = self.catch_signals;
        Ok(Ready { membership, run, record, dataset, reading, model, fine_tunes, catches_signals })
    }

    fn claim(&self) -> Result<Run> {
        match &self.out {
            Some(folder) if self.resume => Run::resume(folder),
            Some(folder) => Run::create(folder),
            None => Run::create_numbered(RUNS),
        }
    }

    /// Only rank 0 has `claimed` the run.
    fn settle(
        &self,
        claimed: Option<Run>,
        options: Options,
        start: Instant,
        team: &Arc<Team>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(Run, Settled)> {
        let folder = team.broadcast(claimed.as_ref().map(|run| run.folder().as_os_str().to_owned()))?;
        let run = claimed.map_or_else(|| Run::follow(folder.into()), Ok)?;
        let request = Request {
            data: self.data.as_deref(),
            init: self.init.as_deref(),
            resume: self.resume,
            time: self.time,
            shape: &self.shape,
            recipe: &self.recipe,
            text: &self.text,
        };
        let settlement = Settlement::new(request, &run, options)?;
        let (dataset, reading) = settlement.open_data(progress)?;
        let room = Room::of(&settlement.options)?;
        let options = &settlement.options;
        let deadline = self.time.map(|time| Deadline { start, time });
        let trial = deadline.map(|deadline| Trial { deadline, dataset: &dataset, room: &room, options, team });
        let record = settlement.record(&dataset, room.is_gpu(), trial.as_ref())?;
        let vocabulary = dataset.vocabulary().clone();
        check_fit(&room, &record.shape.network(vocabulary.len())?, &dataset, &record.recipe, team.size)?;

        let starting_model = settlement.model_to_load();
        let model = match &starting_model {
            Some(folder) => Model::load(folder, &settlement.options)?,
            None => {
                let description = Description { config: record.shape.clone(), vocabulary, mode: record.recipe.mode };
                Model::blank(description, &settlement.options)?
            }
        };
        Ok((run, Settled { record, dataset, reading, model, fine_tunes: starting_model.is_some() }))
    }
}

struct Settled {
    record: RunRecord,
    dataset: Dataset,
    reading: Option<PrepareOptions>,
    model: Model,
    fine_tunes: bool,
}

impl Ready {
    /// The folder that has been claimed.
    pub fn folder(&self) -> &Path {
        self.run.folder()
    }

    /// The data, encoded.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// How the data was read, if it was text.
    pub fn reading(&self) -> Option<&PrepareOptions> {
        self.reading.as_ref()
    }

    /// The shape, the vocabulary and the mode of the model.
    pub fn description(&self) -> &Description {
        self.model.description()
    }

    /// The device that the model is on.
    pub fn device(&self) -> DeviceInfo {
        self.model.device()
    }

    /// The settings that training will follow.
    pub fn recipe(&self) -> &Recipe {
        &self.record.recipe
    }

    /// Whether training starts from another model's weights.
    pub fn fine_tunes(&self) -> bool {
        self.fine_tunes
    }

    /// Whether training goes on from a checkpoint.
    pub fn resumes(&self) -> bool {
        self.run.saved().is_some()
    }

    /// The number of processes that train together.
    pub fn ranks(&self) -> usize {
        self.membership.team().size
    }

    /// Whether this process is rank 0, which writes the files and should be the one to show progress.
    pub fn leads(&self) -> bool {
        self.membership.team().leads()
    }

    /// Trains, with the guarantees of [`Run::train`]. If `report` breaks on any rank, all save and stop.
    pub fn train(self, mut report: impl FnMut(&Event) -> ControlFlow<()>) -> Result<Outcome> {
        let Ready { membership, run, record, dataset, mut model, catches_signals, .. } = self;
        let signal = || signals::received().filter(|_| catches_signals);
        let mut report = |event: &Event| {
            let flow = report(event);
            if signal().is_some() { ControlFlow::Break(()) } else { flow }
        };
        let team = membership.team();
        let folder = run.folder().to_owned();
        let outcome = run.train_as(team, &mut model, &dataset, record, &mut report).and_then(|summary| {
            let first_signal = team.exchange(signal())?.into_iter().flatten().next();
            let valid = dataset.split(SplitName::Valid).zip(summary.valid_perplexity);
            Ok(Outcome {
                folder,
                summary,
                parameters: model.network().parameter_count(),
                bits_per_byte: valid.and_then(|(split, perplexity)| split.bits_per_byte(perplexity)),
                signal: first_signal.filter(|_| summary.ending == Ending::Interrupted),
                rank_weights: compare_weights(model.engine(), team)?,
            })
        });
        // The model's communicator is closed first, since the other ranks may wait for that before they end.
        drop(model);
        match outcome {
            Ok(_) => membership.finish(),
            Err(error) => return Err(membership.fail(error)),
        }
        outcome
    }
}

/// Returns a hash of each rank's weights, if there are several, and fails unless they are the same.
fn compare_weights(engine: &mut Engine, team: &Team) -> Result<Vec<String>> {
    if team.size == 1 {
        return Ok(Vec::new());
    }
    let mut hasher = Xxh3::new();
    for (name, _) in engine.network().parameters() {
        hasher.update(bytemuck::cast_slice(&engine.parameter(&name)?.values));
    }
    let hashes = team.exchange(format!("{:016x}", hasher.digest()))?;
    match hashes.iter().position(|hash| *hash != hashes[0]) {
        Some(rank) => {
            Err(Error::Device(format!("ranks 0 and {rank} ended with different weights; the run has rank 0's")))
        }
        None => Ok(hashes),
    }
}
