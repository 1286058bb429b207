//! Preparing, training and comparing. Results and events go to Python as JSON.

use std::path::PathBuf;

use gcnn::data::Dataset;
use gcnn::train::{Comparison, Event, Job, Outcome};
use pyo3::prelude::*;
use serde_json::{Map, Value, json};

use crate::cli;
use crate::errors::exception;
use crate::interpreter::{compute, compute_with_pauses};
use crate::settings::{Settings, choice};

#[pyfunction]
pub fn prepare(
    py: Python,
    train: PathBuf,
    valid: Option<PathBuf>,
    test: Option<PathBuf>,
    out: PathBuf,
    settings: &str,
) -> PyResult<String> {
    let settings: cli::prepare::Settings = Settings::parse(settings)?.into_flags()?;
    compute_with_pauses(py, |pauses| {
        let options = settings.options(&[train], valid, test)?;
        let dataset = Dataset::prepare(&options, out, |_| pauses.check())?;
        let tokens = dataset.splits().map(|(name, split)| (name.to_string(), split.tokens().into()));
        let tokens: Map<_, _> = tokens.collect();
        Ok(json!({"vocab_size": dataset.vocabulary().len(), "tokens": tokens, "warnings": dataset.warnings()})
            .to_string())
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
    let job = job(data, out, settings)?;
    compute_with_pauses(py, |pauses| {
        let mut last_step = 0;
        let ready = job.prepare(|_| pauses.check())?;
        let warnings = json!({"warnings": ready.dataset().warnings()}).to_string();
        if pauses.pause(|py| report.call1(py, (warnings,)).map(drop)).is_break() {
            return Err(gcnn::Error::Interrupted);
        }
        let outcome = ready.train(|event| {
            if let Event::Started { last_step: last, .. } = *event {
                last_step = last;
            }
            let record = describe(event, last_step);
            pauses.pause(|py| record.map_or(Ok(()), |record| report.call1(py, (record.to_string(),)).map(drop)))
        })?;
        Ok(summarize(&outcome).to_string())
    })
}

#[pyfunction]
pub fn plan(py: Python, data: Option<PathBuf>, out: Option<PathBuf>, settings: &str) -> PyResult<String> {
    let job = job(data, out, settings)?;
    compute_with_pauses(py, |pauses| {
        let plan = job.plan(|_| pauses.check())?;
        let mut record = cli::train::plan_as_json(&plan)?;
        record["warnings"] = json!(plan.dataset().warnings());
        Ok(record.to_string())
    })
}

#[pyfunction]
pub fn compare(py: Python, runs: Vec<PathBuf>, out: Option<PathBuf>, against: &str) -> PyResult<String> {
    let against = choice("against", against)?;
    compute(py, || {
        let comparison = Comparison::open(runs)?;
        out.map_or(Ok(()), |path| comparison.plot(path, against))?;
        let table = cli::compare::table(&comparison.rows);
        Ok(json!({"rows": comparison.rows, "warnings": comparison.warnings, "table": table}).to_string())
    })
}

fn job(data: Option<PathBuf>, out: Option<PathBuf>, settings: &str) -> PyResult<Job> {
    Settings::parse(settings)?.into_flags::<cli::train::Settings>()?.job(data, out).map_err(exception)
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
