//! What a job will train: its base with its changes, on its data.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::base::Base;
use super::deadline::Trial;
use super::events::Ending;
use super::job::Job;
use super::record::{DataIdentity, Origin, RunRecord, first_difference};
use super::result;
use super::run::Run;
use crate::backend::{Options, Room, flops, probe};
use crate::data::{Dataset, PrepareOptions, Progress, SplitName, TextOptions, TokenizerChoice, Unit, Vocabulary};
use crate::error::{Conflict, Error, Result, ensure_setting};
use crate::model::Description;
use crate::ranks::Team;
use crate::settings::Recipe;

/// What a [`Job`] trains, once its text is read and everything is chosen.
pub struct Plan {
    pub(super) dataset: Dataset,
    /// Where the data came from.
    pub(super) data: Option<PathBuf>,
    reading: Option<PrepareOptions>,
    description: Description,
    pub(super) record: RunRecord,
    /// The device's options, with the base's own where the job has none.
    pub(super) options: Options,
    pub(super) room: Room,
    resumes: bool,
    rereads: bool,
}

impl Plan {
    /// `options` name this rank's device, and `run` is the one to resume, if the job does.
    pub(super) fn new(
        job: &Job,
        options: Options,
        run: Option<&Run>,
        team: &Arc<Team>,
        start: Instant,
        progress: &mut dyn FnMut(Progress) -> Result<()>,
    ) -> Result<Plan> {
        let base = Base::of(job, run)?;
        base.check(job)?;
        let earlier = if let Base::Resumed(_, earlier) = &base { Some(&**earlier) } else { None };
        job.time.map_or(Ok(()), |time| check_time(time, job, earlier))?;
        let origin = base.origin(job)?;
        let options = Options { precision: origin.precision, kernels: origin.kernels, ..options };
        // A device that cannot be used is refused before the long reading.
        probe(&options)?;

        let saved = run.and_then(Run::saved);
        let data = base.data(job)?;
        let data = data.as_deref();
        let reading = how_to_read(job, &base, &origin, saved.is_some())?;
        let mut last_read = Progress::default();
        let dataset = match &reading {
            Some(reading) => Dataset::temporary(reading, |read| {
                last_read = read;
                progress(read)
            })?,
            None => data.map_or_else(Dataset::built_in, Dataset::open)?,
        };
        let mut from = saved.or(earlier).cloned();
        let rereads =
            from.iter_mut().filter(|_| reading.is_some()).try_fold(false, |_, from| from.follow_new_rules(&dataset))?;
        check_data(job, &base, from.as_ref(), &dataset)?;
        if reading.is_none()
            && earlier.is_none()
            && origin.init.is_none()
            && base.trims_lines(job)
            && dataset.has_padded_lines()?
        {
            let reason = "the prepared lines have tokens for the spacing at their ends, which a sentence to score will lack; \
                 train on the text itself, or prepare it for sentence mode";
            return Err(Error::inapplicable("training", "mode", reason));
        }

        let room = Room::of(&options)?;
        let time = job.time.filter(|_| earlier.is_none());
        let progress = RefCell::new(progress);
        let go_on = || progress.borrow_mut()(last_read);
        let mut trial = time.map(|time| Trial::new(job, (start, time), &dataset, &room, &options, team, &go_on));
        let (shape, recipe) = base.defaults(job, &dataset, room.is_gpu(), trial.as_mut())?;
        let config = job.shape.apply(shape, dataset.vocabulary().len())?;
        let recipe = match trial {
            Some(trial) => trial.fit_length(&config, recipe)?,
            None => job.recipe.apply(&recipe),
        };
        recipe.check()?;
        let description = Description { config, vocabulary: dataset.vocabulary().clone(), mode: recipe.mode };
        check_that_all_count(job, &description, &recipe, &dataset, earlier)?;

        let mut record = RunRecord::new(description.config.clone(), recipe, &dataset, origin);
        if let Some((run, from)) = run.zip(from.as_ref()) {
            record.go_on_from(from).map_err(Error::cannot_resume(run.folder()))?;
            if asks_for_the_full_rate(job, from, &record.origin) {
                record.position.plateaus.count = 0;
            }
        }
        let data = data.map(Path::to_owned);
        let plan =
            Plan { dataset, data, reading, description, record, options, room, resumes: saved.is_some(), rereads };
        plan.check_starting_model(job).map(|()| plan)
    }

    /// Refuses a vocabulary or a shape that the weights to start from do not have.
    fn check_starting_model(&self, job: &Job) -> Result<()> {
        let Some(model) = self.starting_model().map(Description::open).transpose()? else { return Ok(()) };
        let same_words = self.dataset.train().check_vocabulary(&model.vocabulary);
        if same_words.is_err() && job.data.is_none() {
            let reason = "it needs data, since the model's vocabulary is not the built-in corpus's";
            return Err(Error::inapplicable("training", "init", reason));
        }
        same_words?;
        match first_difference(&model.config, &self.description.config, |_| true) {
            Some(difference) => {
                Err(Error::inapplicable("training", "init", format!("the model has a shape of its own: {difference}")))
            }
            None => Ok(()),
        }
    }

    /// The model whose weights training starts from, unless a checkpoint has later ones.
    pub(super) fn starting_model(&self) -> Option<&Path> {
        self.record.origin.init.as_ref().filter(|_| !self.resumes).map(|init| init.folder.as_path())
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
        &self.description
    }

    /// The settings that training will follow.
    pub fn recipe(&self) -> &Recipe {
        &self.record.recipe
    }

    /// The settings of the shape and the recipe that have an effect, by the names of their fields.
    pub fn settings(&self) -> Result<Map<String, Value>> {
        let RunRecord { shape, recipe, data, .. } = &self.record;
        result::settings(shape, recipe, self.description.vocabulary.len(), data.valid.is_some())
    }

    /// The multiply-adds of scoring a token of the training text. Training takes three times as many.
    pub fn multiply_adds(&self) -> Result<u64> {
        Ok(flops::multiply_adds_per_token(&self.description.network()?, &self.dataset.sample()?))
    }

    /// Whether training starts from another model's weights.
    pub fn fine_tunes(&self) -> bool {
        self.starting_model().is_some()
    }

    /// Whether training goes on from a checkpoint.
    pub fn resumes(&self) -> bool {
        self.resumes
    }

    /// Whether an earlier version had read the resumed run's text into other tokens, so that its epoch starts again.
    pub fn rereads(&self) -> bool {
        self.rereads
    }
}

/// Returns how to read the data, unless it is prepared.
fn how_to_read(job: &Job, base: &Base, origin: &Origin, has_checkpoint: bool) -> Result<Option<PrepareOptions>> {
    let refuse = |name, reason| Err(Error::inapplicable("training", name, reason));
    let Some(text) = base.data(job)?.filter(|path| !Dataset::is_prepared(path)) else {
        return job
            .text
            .first_given()
            .map_or(Ok(None), |name| refuse(name, "it applies to text, and this data is prepared"));
    };
    let mut files = PrepareOptions::for_path(text)?;
    files.threads = job.options.threads;
    files.trims_lines = base.trims_lines(job);
    let with = |vocabulary| {
        let format_only = TextOptions { format: origin.text.format.clone(), ..TextOptions::default() };
        Ok(Some(format_only.apply(files.clone())?.with_vocabulary(vocabulary)))
    };
    let has_vocabulary = |folder: &Path| folder.join(Vocabulary::FILE_NAME).exists();
    let own = match base {
        Base::Resumed(folder, _) if has_checkpoint && has_vocabulary(folder) => {
            Some(Arc::new(Vocabulary::load(folder)?))
        }
        _ => None,
    };
    if let Some(model) = &origin.init {
        let vocabulary = own.map_or_else(|| Description::open(&model.folder).map(|model| model.vocabulary), Ok)?;
        return match job.text.beyond(vocabulary.tokenizer()).first_about_the_vocabulary() {
            Some(name) => refuse(name, "the model to start from has a vocabulary of its own"),
            None => with(vocabulary),
        };
    }
    let mut changes = origin.text.clone();
    match (base, own) {
        // The run's own copy needs no file that may have moved, and no subwords to be learnt again.
        (Base::Resumed(_, earlier), Some(own)) if keeps(&own, &job.text, &earlier.origin) => return with(own),
        (Base::Like(run), _)
            if has_vocabulary(&run.folder) && changes.tokenizer.is_none() && changes.vocab.is_none() =>
        {
            // The defaults for this data, or for these flags, may be other than the run had.
            let tokenizer = Vocabulary::load(&run.folder)?.tokenizer();
            changes.lowercase |= tokenizer.lowercase;
            if tokenizer.unit == Unit::File {
                changes.vocab = Some(run.folder.clone());
            } else if tokenizer.unit != changes.apply(files.clone())?.tokenizer.unit {
                changes.tokenizer = Some(TokenizerChoice::Unit(tokenizer.unit));
            }
        }
        _ => {}
    }
    changes.apply(files).map(Some)
}

/// Whether `asked` leaves a run its `own` vocabulary, as far as the run knows how that was made.
fn keeps(own: &Vocabulary, asked: &TextOptions, origin: &Origin) -> bool {
    let asked = asked.beyond(own.tokenizer()).with_absolute_paths();
    let is_repeated =
        TextOptions { format: origin.text.format.clone(), ..asked.clone() }.or(origin.text.clone()) == origin.text;
    is_repeated || (origin.base.is_none() && asked.tokenizer.is_none() && !asked.lowercase)
}

/// Refuses other data than the resumed run has, and data that stands in for another run's own without being it.
fn check_data(job: &Job, base: &Base, from: Option<&RunRecord>, dataset: &Dataset) -> Result<()> {
    let read = DataIdentity::of(dataset);
    match base {
        Base::Resumed(folder, _) => {
            let Some(part) = from.and_then(|from| from.data.difference(&read)) else { return Ok(()) };
            Err(Error::cannot_resume(folder)(if job.data.is_none() { Conflict::NoData } else { Conflict::Data(part) }))
        }
        Base::Like(run) if job.data.is_none() && !run.was_trained_on(&read, dataset.train().source()) => Err(
            Error::inapplicable("training", "like", "that run's data has changed or is not recorded, so name the data"),
        ),
        Base::Like(_) | Base::FineTuned(..) | Base::Preset(_) | Base::Automatic => Ok(()),
    }
}

/// Refuses a change that would have no effect. A resumed run's own command may repeat one.
fn check_that_all_count(
    job: &Job,
    model: &Description,
    recipe: &Recipe,
    dataset: &Dataset,
    earlier: Option<&RunRecord>,
) -> Result<()> {
    let (changes, repeated) = (json!(job.recipe), json!(earlier.map(|earlier| &earlier.recipe)));
    let mut idle = recipe.idle_settings(&model.network()?, dataset.split(SplitName::Valid).is_some()).into_iter();
    match idle.find(|&(name, _)| !changes[name].is_null() && changes[name] != repeated[name]) {
        Some((name, reason)) => Err(Error::inapplicable("training", name, reason)),
        None => Ok(()),
    }
}

/// A job script repeats its time at each restart. Any other would make the `earlier` run another one.
fn check_time(time: Duration, job: &Job, earlier: Option<&RunRecord>) -> Result<()> {
    ensure_setting!(!time.is_zero(), "training", "time" = 0, "above 0");
    let refuse = |reason: &str| Err(Error::inapplicable("training", "time", reason));
    if job.recipe.epochs.is_some() || job.recipe.steps.is_some() {
        return refuse("it sets the length of the run, and so do epochs and steps");
    }
    match earlier.map(|earlier| earlier.origin.seconds) {
        Some(None) => refuse("the run has a length already, which epochs or steps can change"),
        Some(Some(seconds)) if seconds != time.as_secs_f64() => {
            refuse(&format!("the run was fitted to {seconds} s, and only epochs or steps can change its length"))
        }
        Some(Some(_)) | None => Ok(()),
    }
}

/// A rate that is asked for is used as it is, whatever plateaus had made of it. But a job script repeats its request at
/// each restart, and that must change nothing.
fn asks_for_the_full_rate(job: &Job, saved: &RunRecord, origin: &Origin) -> bool {
    let had_stopped = saved.ending() == Some(Ending::NoImprovement);
    (!saved.origin.rate_was_given && origin.rate_was_given) || (had_stopped && job.recipe.lr.is_some())
}
