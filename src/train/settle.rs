//! Settles what a job trains: from what it asks for, from the run that it resumes, and from defaults.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::automatic::{self, Circumstances};
use super::deadline::Trial;
use super::events::Ending;
use super::folder::RecipeFile;
use super::recipe::Recipe;
use super::recipe_changes::RecipeChanges;
use super::record::{DataIdentity, Origin, RunRecord, StartingModel};
use super::run::Run;
use crate::backend::{Device, Kernels, Options, Precision, probe};
use crate::data::{Dataset, PrepareOptions, Progress, SplitName, TextOptions, Vocabulary};
use crate::error::{Conflict, Error, Result, ensure_setting};
use crate::model::{Config, Description, ShapeChanges};

/// The part of a job that says what to train.
pub(super) struct Request<'a> {
    pub data: Option<&'a Path>,
    pub init: Option<&'a Path>,
    pub resume: bool,
    pub time: Option<Duration>,
    pub shape: &'a ShapeChanges,
    pub recipe: &'a RecipeChanges,
    pub text: &'a TextOptions,
}

/// A request, together with the run that it goes on from.
pub(super) struct Settlement<'a> {
    request: Request<'a>,
    run: &'a Run,
    /// The run as it was last asked for.
    earlier: Option<RunRecord>,
    origin: Origin,
    /// The device's options, with the run's own where the request has none.
    pub options: Options,
}

impl<'a> Settlement<'a> {
    /// Refuses what can be refused before any text is read.
    pub fn new(request: Request<'a>, run: &'a Run, options: Options) -> Result<Settlement<'a>> {
        let earlier = if request.resume { last_asked_for(run)? } else { None };
        let earlier_origin = earlier.as_ref().and_then(|earlier| earlier.origin.clone());
        if request.init.is_some() && !request.shape.is_empty() {
            return Err(Error::inapplicable("training", "init", "the model to start from has a shape of its own"));
        }
        let fine_tunes = request.init.is_some() || earlier_origin.as_ref().is_some_and(|origin| origin.init.is_some());
        if let Some(name) = request.text.first_about_the_vocabulary().filter(|_| fine_tunes) {
            return Err(Error::inapplicable("training", name, "the model to start from has a vocabulary of its own"));
        }
        if earlier.is_none() {
            request.shape.check()?;
        }
        if let Some(time) = request.time {
            check_time(time, request.recipe, earlier.as_ref())?;
        }
        let origin = match earlier_origin {
            Some(origin) => resumed_origin(origin, &request, run, &options)?,
            None => Origin {
                text: request.text.clone().with_absolute_paths(),
                init: request.init.map(StartingModel::open).transpose()?,
                precision: options.precision,
                kernels: options.kernels,
                rate_was_given: request.recipe.lr.is_some(),
                seconds: request.time.map(|time| time.as_secs_f64()),
            },
        };
        origin.precision.check_learns()?;
        let options = Options { precision: origin.precision, kernels: origin.kernels, ..options };
        Ok(Settlement { request, run, earlier, origin, options })
    }

    /// Returns the model whose weights training starts from, unless a checkpoint has later ones.
    pub fn model_to_load(&self) -> Option<PathBuf> {
        self.starting_model().filter(|_| self.run.saved().is_none()).map(Path::to_owned)
    }

    fn starting_model(&self) -> Option<&Path> {
        self.request.init.or(self.origin.init.as_ref().map(|init| init.folder.as_path()))
    }

    /// Returns the data, and how it was read if it is text.
    pub fn open_data(&self, progress: &mut dyn FnMut(Progress)) -> Result<(Dataset, Option<PrepareOptions>)> {
        let Some(text) = self.request.data.filter(|path| !Dataset::is_prepared(path)) else {
            if let Some(name) = self.request.text.first_given() {
                return Err(Error::inapplicable("training", name, "it applies to text, and this data is prepared"));
            }
            let dataset = self.request.data.map_or_else(Dataset::built_in, Dataset::open)?;
            return Ok((dataset, None));
        };
        let files = PrepareOptions::for_path(text)?;
        let folder = self.run.folder();
        let has_vocabulary = self.run.saved().is_some() && folder.join(Vocabulary::FILE_NAME).exists();
        let format_only = TextOptions { format: self.origin.text.format.clone(), ..TextOptions::default() };
        let mut options = if has_vocabulary && !self.request.text.chooses_vocabulary() {
            // The run's own copy needs no file that may have moved, and no subwords to be learnt again.
            format_only.apply(files)?.with_vocabulary(Arc::new(Vocabulary::load(folder)?))
        } else if let Some(model) = self.starting_model() {
            format_only.apply(files)?.with_vocabulary(Description::open(model)?.vocabulary)
        } else {
            self.origin.text.apply(files)?
        };
        if has_vocabulary && Vocabulary::has_version_1(folder)? {
            options = options.for_version_1();
        }
        // A device that cannot be used is refused before the long reading.
        probe(&self.options)?;
        Ok((Dataset::temporary(&options, progress)?, Some(options)))
    }

    /// Returns the run as it is to be trained. There is a `trial` if the request has a time.
    pub fn record(&self, dataset: &Dataset, is_gpu: bool, trial: Option<&Trial>) -> Result<RunRecord> {
        let (shape, recipe) = match &self.earlier {
            Some(earlier) => self.as_before(earlier, dataset)?,
            None => self.afresh(dataset, is_gpu, trial)?,
        };
        self.request.recipe.check_that_all_count(&recipe)?;
        let mut record = self.run.record_for(&shape, dataset, &recipe)?;
        if self.asks_for_the_full_rate() {
            record.position.plateaus.restore_the_rate();
        }
        record.origin = Some(self.origin.clone());
        Ok(record)
    }

    /// A rate that is asked for is used as it is, whatever plateaus had made of it. But a job script repeats its
    /// request at each restart, and that must change nothing.
    fn asks_for_the_full_rate(&self) -> bool {
        let Some(saved) = self.run.saved() else { return false };
        let had_no_request = saved.origin.as_ref().is_some_and(|origin| !origin.rate_was_given);
        let had_stopped = saved.ending() == Some(Ending::NoImprovement);
        (had_no_request && self.origin.rate_was_given) || (had_stopped && self.request.recipe.lr.is_some())
    }

    fn as_before(&self, earlier: &RunRecord, dataset: &Dataset) -> Result<(Config, Recipe)> {
        let refuse = |conflict| Err(Error::CannotResume { folder: self.run.folder().to_owned(), conflict });
        if let Some(part) = earlier.data.difference(&DataIdentity::of(dataset)) {
            return refuse(if self.request.data.is_none() { Conflict::NoData } else { Conflict::Data(part) });
        }
        let vocab_size = dataset.vocabulary().len();
        let changes = self.request.shape;
        let shape = match self.request.init {
            // A run of format version 1 does not say where it started, but its shape can still tell.
            Some(model) if earlier.origin.is_none() => Description::open(model)?.config,
            _ if changes.is_empty() => earlier.shape.clone(),
            _ if changes.preset.is_some() => changes.resolve(vocab_size)?,
            _ => changes.apply(earlier.shape.clone(), vocab_size)?,
        };
        let recipe = self.request.recipe.apply(&earlier.recipe);
        earlier.conflict_with(&shape, dataset, &recipe).map_or(Ok((shape, recipe)), refuse)
    }

    fn afresh(&self, dataset: &Dataset, is_gpu: bool, trial: Option<&Trial>) -> Result<(Config, Recipe)> {
        let Request { data, init, shape: changes, .. } = self.request;
        let vocab_size = dataset.vocabulary().len();
        let validates = dataset.split(SplitName::Valid).is_some();
        let (shape, mut recipe) = if let Some(folder) = init {
            let model = Description::open(folder)?;
            let same_words = dataset.train().check_vocabulary(&model.vocabulary);
            if same_words.is_err() && data.is_none() {
                let reason = "it needs data, since the model's vocabulary is not the built-in corpus's";
                return Err(Error::inapplicable("training", "init", reason));
            }
            same_words?;
            let recipe = automatic::for_fine_tuning(folder, &model, self.request.recipe.optimizer, validates)?;
            (model.config, recipe)
        } else if !changes.is_empty() {
            (changes.resolve(vocab_size)?, Recipe::for_preset(changes.base().name)?)
        } else if data.is_some() {
            let training_tokens = dataset.train().tokens();
            let circumstances = Circumstances { training_tokens, vocab_size, validates, is_gpu };
            match trial {
                _ if self.request.recipe.are_for_nesterov() => automatic::for_the_papers_optimizer(circumstances)?,
                Some(trial) => return trial.fit_size_and_length(circumstances, self.request.recipe),
                None => automatic::for_corpus(circumstances)?,
            }
        } else {
            (Config::preset("tiny")?, Recipe::for_preset("tiny")?)
        };
        if let Some(trial) = trial {
            let recipe = trial.fit_length(&shape, recipe, self.request.recipe)?;
            return Ok((shape, recipe));
        }
        if self.request.recipe.set_length() {
            recipe.patience = None;
        }
        Ok((shape, self.request.recipe.apply(&recipe)))
    }
}

/// A job script repeats its time at each restart. Any other would make the `earlier` run another one.
fn check_time(time: Duration, changes: &RecipeChanges, earlier: Option<&RunRecord>) -> Result<()> {
    ensure_setting!(!time.is_zero(), "training", "time" = 0, "above 0");
    let refuse = |reason: &str| Err(Error::inapplicable("training", "time", reason));
    if changes.set_length() {
        return refuse("it sets the length of the run, and so do epochs and steps");
    }
    match earlier.map(|earlier| earlier.origin.as_ref().and_then(|origin| origin.seconds)) {
        Some(None) => refuse("the run has a length already, which epochs or steps can change"),
        Some(Some(seconds)) if seconds != time.as_secs_f64() => {
            refuse(&format!("the run was fitted to {seconds} s, and only epochs or steps can change its length"))
        }
        Some(Some(_)) | None => Ok(()),
    }
}

/// Returns the run as the last job on it had it. That job may have been killed before any checkpoint had its settings.
fn last_asked_for(run: &Run) -> Result<Option<RunRecord>> {
    let started = RecipeFile::open(run.folder()).map(|file| file.and_then(RecipeFile::into_record));
    let Some(saved) = run.saved() else { return started };
    // The checkpoint alone is enough to go on from, whatever has become of the other file.
    let started = started.ok().flatten().filter(|started| started.data == saved.data && started.shape == saved.shape);
    Ok(Some(started.unwrap_or_else(|| saved.clone())))
}

/// Returns a run's `origin` with what the request sets anew.
fn resumed_origin(mut origin: Origin, request: &Request, run: &Run, options: &Options) -> Result<Origin> {
    if let Some(model) = request.init {
        let is_the_same = origin.init.as_ref().map_or(Ok(false), |init| init.is_at(model))?;
        if !is_the_same {
            let conflict = Conflict::Start(origin.init.map(|init| init.folder));
            return Err(Error::CannotResume { folder: run.folder().to_owned(), conflict });
        }
    }
    origin.text = request.text.clone().with_absolute_paths().or(origin.text);
    // A GPU that is asked for by name cannot keep the f32 of a CPU.
    if options.precision != Precision::Auto || matches!(options.device, Device::Cuda(_)) {
        origin.precision = options.precision;
    }
    if options.kernels != Kernels::Auto {
        origin.kernels = options.kernels;
    }
    origin.rate_was_given |= request.recipe.lr.is_some();
    Ok(origin)
}
