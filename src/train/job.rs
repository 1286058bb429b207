//! A whole training job, from a text or a prepared folder to a saved model.

use std::ops::{ControlFlow, Deref};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::events::{Ending, Event, Summary};
use super::fit::check_fit;
use super::plan::Plan;
use super::run::Run;
use super::signals;
use crate::backend::{Device, DeviceInfo, Engine, Options, cuda};
use crate::data::{Flow, Progress, SplitName, TextOptions};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::ranks::{Launch, Membership, Team};
use crate::settings::{RecipeChanges, ShapeChanges};
use crate::threads::Limit;

/// Where runs go that are given no folder.
const RUNS: &str = "runs";

/// All that `gcnn train` does. `Job::default()` trains on the built-in corpus.
///
/// A run starts from one base: the run that it resumes, the model of `init`, the run of `like`, the preset of `shape`,
/// or else what suits the text and the device. Each setting then changes only itself.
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
    /// A run whose shape, recipe and way of reading text to take, and its data if there is none.
    pub like: Option<PathBuf>,
    /// Whether to go on with the run in `out`, if there is one.
    pub resume: bool,
    /// A preset, and changes to the base's shape.
    pub shape: ShapeChanges,
    /// Changes to the base's recipe.
    pub recipe: RecipeChanges,
    /// The time that the job may take from its start. A trial then sets the recipe's steps, and without another
    /// base the model's size. They are stored, so a resumed run is the same run.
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

/// A job that has its [`Plan`], its model on the device and its folder, and has yet to take a step.
pub struct Ready {
    plan: Plan,
    membership: Membership,
    run: Run,
    model: Model,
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

    /// Reads the text and chooses the shape and the recipe, as `gcnn train --dry-run` does. It writes nothing.
    pub fn plan<F: Flow>(&self, mut progress: impl FnMut(Progress) -> F) -> Result<Plan> {
        let _limit = Limit::new(self.options.threads)?;
        let run = self.resumed_folder()?.map(|folder| Run::follow(folder.to_owned())).transpose()?;
        Plan::new(self, self.options.clone(), run.as_ref(), &Team::alone(), Instant::now(), &mut |read| {
            progress(read).into_result()
        })
    }

    /// Claims the folder, meets any other ranks, makes the [plan](Job::plan), checks that it fits in memory, and makes
    /// the model. An error leaves nothing behind. Only rank 0 calls `progress`.
    pub fn prepare<F: Flow>(&self, mut progress: impl FnMut(Progress) -> F) -> Result<Ready> {
        let start = Instant::now();
        let _limit = Limit::new(self.options.threads)?;
        let resumes = self.resumed_folder()?.is_some();
        let launch = Launch::detect(self.gpus)?;
        let options = match &launch {
            Some(launch) => Options { device: device_of_rank(launch, self.options.device)?, ..self.options.clone() },
            None => self.options.clone(),
        };
        let leads = launch.as_ref().is_none_or(|launch| launch.rank == 0);
        let claimed = leads.then(|| self.claim()).transpose()?;
        let membership = Membership::join(launch, self.out.as_deref().unwrap_or(Path::new(RUNS)), self.give_up)?;

        let team = membership.team();
        let set_up = || {
            let folder = team.broadcast(claimed.as_ref().map(|run| run.folder().as_os_str().to_owned()))?;
            let run = claimed.map_or_else(|| Run::follow(folder.into()), Ok)?;
            let progress = &mut |read| if leads { progress(read).into_result() } else { Ok(()) };
            let plan = Plan::new(self, options, resumes.then_some(&run), team, start, progress)?;
            check_fit(&plan.room, &plan.description().network()?, &plan.dataset, plan.recipe(), team.size)?;
            let model = match plan.starting_model() {
                Some(folder) => Model::load(folder, &plan.options)?,
                None => Model::blank(plan.description().clone(), &plan.options)?,
            };
            Ok((run, plan, model))
        };
        let (run, plan, model) = match set_up() {
            Ok(parts) => parts,
            Err(error) => return Err(membership.fail(error)),
        };
        if self.catch_signals {
            signals::catch();
        }
        Ok(Ready { plan, membership, run, model, catches_signals: self.catch_signals })
    }

    fn resumed_folder(&self) -> Result<Option<&Path>> {
        let unnamed = || Error::inapplicable("training", "resume", "no folder is named");
        self.resume.then(|| self.out.as_deref().ok_or_else(unnamed)).transpose()
    }

    fn claim(&self) -> Result<Run> {
        match &self.out {
            Some(folder) if self.resume => Run::resume(folder),
            Some(folder) => Run::create(folder),
            None => Run::create_numbered(RUNS),
        }
    }
}

/// Returns the device of one rank of a job, which is a GPU unless a launcher has started only this one.
fn device_of_rank(launch: &Launch, asked: Device) -> Result<Device> {
    let leaves_the_choice = matches!(asked, Device::Auto | Device::Cuda(0));
    if launch.size == 1 && (launch.is_by_launcher() || !leaves_the_choice) {
        return Ok(asked);
    }
    if !leaves_the_choice {
        let reason = format!("{} ranks cannot share {asked}; CUDA_VISIBLE_DEVICES chooses their GPUs", launch.size);
        return Err(Error::inapplicable("training", "device", reason));
    }
    let visible = cuda::device_count().map_err(|cause| Error::Device(format!("every rank needs a GPU: {cause}")))?;
    let device = Device::Cuda(launch.gpu(visible)?);
    if launch.size > 1 {
        cuda::probe_nccl()?;
    }
    Ok(device)
}

impl Deref for Ready {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Ready {
    /// The folder that has been claimed.
    pub fn folder(&self) -> &Path {
        self.run.folder()
    }

    /// The device that the model is on.
    pub fn device(&self) -> DeviceInfo {
        self.model.device()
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
        let Ready { plan: Plan { dataset, data, record, .. }, membership, run, mut model, catches_signals } = self;
        let signal = || signals::received().filter(|_| catches_signals);
        let mut report = |event: &Event| {
            let flow = report(event);
            if signal().is_some() { ControlFlow::Break(()) } else { flow }
        };
        let team = membership.team();
        let folder = run.folder().to_owned();
        let outcome =
            run.train_as(team, &mut model, (&dataset, data.as_deref()), record, &mut report).and_then(|summary| {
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
