//! Preparing and training. Results and events go to Python as JSON.

use std::path::PathBuf;
use std::time::Duration;

use gcnn::data::{Dataset, PrepareOptions};
use gcnn::train::{Event, Job, Outcome};
use pyo3::prelude::*;
use serde_json::{Map, Value, json};

use crate::interpreter::compute_with_pauses;
use crate::settings::{Settings, invalid};

#[pyfunction]
pub fn prepare(
    py: Python,
    train: PathBuf,
    valid: Option<PathBuf>,
    test: Option<PathBuf>,
    out: PathBuf,
    settings: &str,
) -> PyResult<String> {
    let mut settings = Settings::parse(settings)?;
    let text = settings.text()?;
    settings.finish()?;
    compute_with_pauses(py, |pauses| {
        let mut files = if train.is_dir() { PrepareOptions::for_path(train)? } else { PrepareOptions::new([train]) };
        files.valid = valid.or(files.valid);
        files.test = test.or(files.test);
        // Preparing cannot stop halfway, so an exception waits for its end.
        let dataset = Dataset::prepare(&text.apply(files)?, out, |_| _ = pauses.pause(|_| Ok(())))?;
        let tokens = dataset.splits().map(|(name, split)| (name.to_string(), split.tokens().into()));
        Ok(json!({"vocab_size": dataset.vocabulary().len(), "tokens": tokens.collect::<Map<_, _>>()}).to_string())
    })
}

#[pyfunction]
pub fn train(
    py: Python,
    data: Option<PathBuf>,
    out: Option<PathBuf>,
    settings: &str,
    report: Py<PyAny>,
) -> PyResult<String> {
    let mut job = job(Settings::parse(settings)?)?;
    job.data = data;
    job.out = out;
    compute_with_pauses(py, |pauses| {
        let mut last_step = 0;
        let outcome = job.run(|event| {
            if let Event::Started { last_step: last, .. } = *event {
                last_step = last;
            }
            let record = describe(event, last_step);
            pauses.pause(|py| record.map_or(Ok(()), |record| report.call1(py, (record.to_string(),)).map(drop)))
        })?;
        Ok(summarize(&outcome).to_string())
    })
}

fn job(mut settings: Settings) -> PyResult<Job> {
    let mut job = Job::default();
    job.init = settings.take("init")?;
    job.resume = settings.take("resume")?.unwrap_or_default();
    job.gpus = settings.take("gpus")?;
    job.time = settings.take("time")?.map(duration).transpose()?;
    job.options = settings.device()?;
    job.text = settings.text()?;
    job.shape = settings.shape()?;
    job.recipe = settings.recipe()?;
    Ok(job)
}

/// A time is a number of seconds, or is written as for the command.
fn duration(time: Value) -> PyResult<Duration> {
    match time.as_str() {
        Some(text) => humantime::parse_duration(text).map_err(|cause| invalid("time", cause)),
        None => Duration::try_from_secs_f64(time.as_f64().unwrap_or(f64::NAN)).map_err(|cause| invalid("time", cause)),
    }
}

/// Returns `None` for an event that Python does not hear of.
fn describe(event: &Event, last_step: u64) -> Option<Value> {
    match *event {
        Event::Stepped(step) => Some(json!({
            "step": step.step,
            "last_step": last_step,
            "loss": step.loss,
            "lr": step.lr,
            "tokens_per_second": step.tokens_per_second,
        })),
        Event::Validated(validation) => Some(
            json!({"step": validation.step, "last_step": last_step, "valid_perplexity": validation.valid_perplexity}),
        ),
        _ => None,
    }
}

fn summarize(outcome: &Outcome) -> Value {
    let summary = outcome.summary;
    json!({
        "path": outcome.folder.to_string_lossy(),
        "parameters": outcome.parameters,
        "steps": summary.steps,
        "model_step": summary.model_step,
        "resumed_from": summary.resumed_from,
        "valid_perplexity": summary.valid_perplexity,
        "bits_per_byte": outcome.bits_per_byte,
    })
}
