//! What a run starts from. There is always exactly one base, and the job's settings then change it.

use std::path::{Path, PathBuf};

use super::automatic::{self, Circumstances};
use super::deadline::Trial;
use super::folder::RecipeFile;
use super::job::Job;
use super::record::{Origin, RunRecord, StartingModel, absolute, first_difference};
use super::result::RunInfo;
use super::run::Run;
use crate::backend::{Device, Kernels, Optimizer, Precision};
use crate::data::{Dataset, Mode, SplitName};
use crate::error::{Conflict, Error, Result};
use crate::model::{Config, Description, Layers};
use crate::settings::{Preset, Recipe};

/// At the rate that it was trained at, a model forgets more than a little new text teaches it.
const FINE_TUNING_DIVISOR: f32 = 10.0;
const FINE_TUNING_PATIENCE: u64 = 3;
/// A rate from here up ruins a model under Muon, and is usual under the paper's optimiser.
const LOWEST_RATE_OF_NESTEROV: f32 = 0.1;

pub(super) enum Base {
    /// The run in this folder, as it was last asked for.
    Resumed(PathBuf, Box<RunRecord>),
    FineTuned(PathBuf, Description),
    Like(Box<RunInfo>),
    Preset(&'static Preset),
    Automatic,
}

impl Base {
    /// Returns the base of `job`. `run` is the one that it is to resume, if it does.
    pub fn of(job: &Job, run: Option<&Run>) -> Result<Base> {
        let named =
            [("init", job.init.is_some()), ("like", job.like.is_some()), ("preset", job.shape.preset.is_some())];
        let mut named = named.into_iter().filter_map(|(name, is_named)| is_named.then_some(name));
        if let Some((first, second)) = named.next().zip(named.next()) {
            let reason = format!("a run has one base, and {first} names one already");
            return Err(Error::inapplicable("training", second, reason));
        }
        if let Some(run) = run
            && let Some(earlier) = last_asked_for(run)?
        {
            return Ok(Base::Resumed(run.folder().to_owned(), Box::new(earlier)));
        }
        Base::named_by(job)
    }

    fn named_by(job: &Job) -> Result<Base> {
        Ok(if let Some(model) = &job.init {
            Base::FineTuned(model.clone(), Description::open(model)?)
        } else if let Some(run) = &job.like {
            Base::Like(Box::new(RunInfo::open(run)?))
        } else if let Some(preset) = job.shape.preset {
            Base::Preset(preset)
        } else if job.data.is_some() {
            Base::Automatic
        } else {
            Base::Preset(Preset::named("tiny")?)
        })
    }

    /// Refuses what can be refused before any text is read.
    pub fn check(&self, job: &Job) -> Result<()> {
        job.recipe.apply(&Recipe::default()).check()?;
        match self {
            Base::Resumed(..) => return Ok(()),
            Base::Automatic if job.recipe.optimizer.is_none() => {
                if let Some(lr) = job.recipe.lr.filter(|&lr| lr >= LOWEST_RATE_OF_NESTEROV) {
                    return Err(Error::RateForNesterov { lr });
                }
            }
            Base::Automatic | Base::FineTuned(..) | Base::Like(_) | Base::Preset(_) => {}
        }
        job.shape.check()
    }

    /// Whether the run will make its vocabulary for lines that each start afresh.
    pub fn trims_lines(&self, job: &Job) -> bool {
        let own = match self {
            Base::Resumed(_, earlier) if earlier.data.has_old_rules() => return false,
            Base::Resumed(_, earlier) => earlier.recipe.mode,
            Base::FineTuned(_, model) => model.mode,
            Base::Like(run) => run.record.recipe.mode,
            Base::Preset(preset) => preset.recipe().mode,
            Base::Automatic => Recipe::default().mode,
        };
        job.recipe.mode.unwrap_or(own) == Mode::Sentence
    }

    /// The text or the prepared folder to train on, unless that is the built-in corpus.
    pub fn data(&self, job: &Job) -> Result<Option<PathBuf>> {
        match (&job.data, &job.like, self) {
            (None, _, Base::Like(run)) => Ok(run.result.data.clone()),
            // The command that started the run also resumes it, even if the run that it was like has gone.
            (None, Some(_), Base::Resumed(folder, _)) => Ok(RunInfo::open(folder)?.result.data),
            _ => Ok(job.data.clone()),
        }
    }

    /// Returns what the run records beside its shape and its recipe, with the job's changes.
    pub fn origin(&self, job: &Job) -> Result<Origin> {
        let seconds = job.time.map(|time| time.as_secs_f64());
        let new = Origin {
            base: Some(name_of_base(job).unwrap_or_else(|| "automatic".into())),
            seconds,
            ..Origin::default()
        };
        let mut origin = match self {
            Base::Resumed(folder, earlier) => {
                let mut origin = earlier.origin.clone();
                check_start(&origin, job).map_err(Error::cannot_resume(folder))?;
                // The model may have moved since.
                origin.init.iter_mut().zip(&job.init).for_each(|(init, model)| init.folder = absolute(model));
                origin
            }
            Base::FineTuned(model, _) => Origin { init: Some(StartingModel::open(model)?), ..new },
            Base::Like(run) => {
                let Origin { text, init, precision, kernels, .. } = run.record.origin.clone();
                init.iter().try_for_each(StartingModel::check_unchanged)?;
                Origin { text, init, precision, kernels, ..new }
            }
            Base::Preset(_) | Base::Automatic => new,
        };
        origin.text = job.text.clone().with_absolute_paths().or(origin.text);
        // A GPU that is asked for by name cannot keep the f32 of a CPU.
        if job.options.precision != Precision::Auto || matches!(job.options.device, Device::Cuda(_)) {
            origin.precision = job.options.precision;
        }
        if job.options.kernels != Kernels::Auto {
            origin.kernels = job.options.kernels;
        }
        origin.rate_was_given |= job.recipe.lr.is_some();
        origin.precision.check_learns()?;
        Ok(origin)
    }

    /// Returns the shape and the recipe that the job's changes apply to. There is a `trial` if the job has a time.
    pub fn defaults(
        &self,
        job: &Job,
        dataset: &Dataset,
        is_gpu: bool,
        trial: Option<&mut Trial>,
    ) -> Result<(Config, Recipe)> {
        let validates = dataset.split(SplitName::Valid).is_some();
        Ok(match self {
            Base::Resumed(folder, earlier) => {
                // A job script names the run's first base at every start. Any other must at least give its shape.
                let is_another = name_of_base(job).is_some_and(|name| Some(name) != earlier.origin.base);
                if is_another && (job.init.is_none() || earlier.origin.init.is_none()) {
                    let (named, _) = Base::named_by(job)?.defaults(job, dataset, is_gpu, None)?;
                    if let Some(difference) = difference_from_base(earlier, named, job, dataset.vocabulary().len())? {
                        return Err(Error::cannot_resume(folder)(Conflict::Shape(difference)));
                    }
                }
                (earlier.shape.clone(), earlier.recipe.clone())
            }
            Base::FineTuned(folder, model) => {
                (model.config.clone(), for_fine_tuning(folder, model, job.recipe.optimizer, validates)?)
            }
            Base::Like(run) => {
                let RunRecord { shape, recipe, .. } = run.record.clone();
                (shape, Recipe { patience: recipe.patience.filter(|_| validates), ..recipe })
            }
            Base::Preset(preset) => (preset.config(), preset.recipe()),
            Base::Automatic => match trial {
                Some(trial) => trial.choose_size(Circumstances::of(dataset, is_gpu))?,
                None => automatic::for_corpus(Circumstances::of(dataset, is_gpu))?,
            },
        })
    }
}

/// Says how the shape of the `earlier` run differs from that of another `base` with the job's changes, if it does.
fn difference_from_base(earlier: &RunRecord, mut base: Config, job: &Job, vocab_size: usize) -> Result<Option<String>> {
    if earlier.origin.base.is_none() {
        // A run from before bases were recorded knew no scan, so it began under another meaning of such a preset.
        if matches!(&base.layers, Layers::Gcnn(layers) if layers.iter().any(|layer| layer.remembers)) {
            return Ok(None);
        }
        // Tying then dropped the cutoffs.
        base.cutoffs.retain(|_| !earlier.shape.tied);
    }
    Ok(first_difference(&earlier.shape, &job.shape.apply(base, vocab_size)?, |_| true))
}

/// The name by which a run records the base that `job` names, if it names any.
fn name_of_base(job: &Job) -> Option<String> {
    let folder =
        job.init.as_deref().or(job.like.as_deref()).map(|folder| absolute(folder).to_string_lossy().into_owned());
    folder.or(job.shape.preset.map(|preset| preset.name.to_owned()))
}

/// Refuses another model to start from than the run had, as far as the run knows its own.
fn check_start(origin: &Origin, job: &Job) -> Result<(), Conflict> {
    let is_own = |model: &Path| origin.init.as_ref().map_or(origin.base.is_none(), |init| init.is_at(model));
    if job.init.as_deref().is_none_or(is_own) {
        return Ok(());
    }
    Err(Conflict::Start(origin.init.as_ref().map(|init| init.folder.clone())))
}

/// Returns the run as the last job on it had it. That job may have been killed before any checkpoint had its settings.
fn last_asked_for(run: &Run) -> Result<Option<RunRecord>> {
    let started = RecipeFile::record(run.folder());
    let Some(saved) = run.saved() else { return started };
    // The checkpoint alone is enough to go on from, whatever has become of the other file.
    let started = started.ok().flatten().filter(|started| started.data == saved.data && started.shape == saved.shape);
    Ok(Some(started.unwrap_or_else(|| saved.clone())))
}

/// Returns the recipe that the model in `folder` was trained with, at a rate for fine-tuning. Settings that count the
/// old corpus's steps are left out. A model that is not a run gets the recipe of its kind, in its own mode.
fn for_fine_tuning(
    folder: &Path,
    model: &Description,
    optimizer: Option<Optimizer>,
    validates: bool,
) -> Result<Recipe> {
    let usual = match model.config.layers {
        Layers::Gcnn(_) => Recipe::for_preset("small")?,
        Layers::Lstm(_) => Recipe::for_preset("lstm-small")?,
    };
    let file = RecipeFile::open(folder)?;
    let was_fine_tuned = file.as_ref().is_some_and(|file| file.origin.init.is_some());
    let own = file.map_or_else(|| usual.clone(), |file| file.recipe);
    let optimizer = optimizer.unwrap_or(own.optimizer);
    let rate_is_low = was_fine_tuned && optimizer == own.optimizer;
    let own = own.with_optimizer(optimizer);
    Ok(Recipe {
        mode: model.mode,
        lr: if rate_is_low { own.lr } else { own.lr / FINE_TUNING_DIVISOR },
        // Without validation nothing would end a long run before it has learnt the new text by heart.
        epochs: if validates { own.epochs.or(usual.epochs) } else { usual.epochs },
        steps: None,
        patience: validates.then(|| own.patience.unwrap_or(FINE_TUNING_PATIENCE)),
        warmup: 0,
        valid_every: None,
        save_every: None,
        ..own
    })
}
