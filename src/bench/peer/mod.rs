//! Another library at the same work, in a process of its own. The Python files beside this one are its program.

mod assignment;
mod process;

use std::time::Duration;

pub use assignment::Assignment;
use process::Process;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::contest::{Contender, merged, setting};
use super::{Budget, Size, Tokens};
use crate::backend::DeviceInfo;
use crate::error::{Error, Result};

/// A form is tried at least twice, for this share of the time that the winner gets.
const TRIAL_SHARE: f64 = 0.5;
const MOST_TRIAL_RUNS: usize = 200;

/// Who the peer is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Library {
    /// PyTorch, in its fastest form
    Pytorch,
    /// ONNX Runtime in int8, which scores batches on the CPU
    Onnx,
}

/// How one form did: it has a time, or a reason for having none.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// Its mode, operator and precision, such as `eager-matmul-f32`.
    pub form: String,
    /// Its time, from a few runs.
    pub seconds: Option<f64>,
    /// Its time over ours, in the same turns.
    pub ratio: Option<f64>,
    /// How far its results are from ours.
    pub error: Option<f64>,
    /// Why it does not count.
    pub failure: Option<String>,
}

/// A library that can be given work.
pub struct Peer {
    library: Library,
    device: DeviceInfo,
    /// How long any one answer may take.
    limit: Duration,
    budget: Budget,
    /// There is none after a fault, until one is needed.
    process: Option<Process>,
    /// Its batches are drawn as gcnn's are.
    work: Option<(Tokens, Size)>,
    record: Value,
}

impl Peer {
    /// Starts the library on the device that gcnn uses, with as many threads.
    pub fn start(library: Library, device: &DeviceInfo, budget: Budget, limit: Duration) -> Result<Peer> {
        let process = Some(Process::start(library, device)?);
        Ok(Peer { library, device: device.clone(), limit, budget, process, work: None, record: Value::Null })
    }

    /// Tries the forms that match `patterns`, or all, and keeps the fastest whose results agree with ours.
    ///
    /// Forms are built one at a time, and the machine's speed may change meanwhile. So each takes turns with `ours`.
    pub fn take_on(
        &mut self,
        assignment: &Assignment,
        patterns: &[String],
        ours: &mut dyn Contender,
        tried: &dyn Fn(&Trial),
    ) -> Result<()> {
        let listed = self.ask(json!({"call": "forms", "work": assignment.work, "patterns": patterns}), &[])?;
        let mut trials = Vec::new();
        for form in Vec::<String>::deserialize(&listed["forms"]).unwrap_or_default() {
            let mut trial = Trial { form, seconds: None, ratio: None, error: None, failure: None };
            trial.failure = self.try_form(assignment, ours, &mut trial).err().map(|error| error.to_string());
            tried(&trial);
            trials.push(trial);
        }

        let timed = trials.iter().filter_map(|trial| Some((trial.ratio?, trial)));
        let Some((_, best)) = timed.min_by(|a, b| a.0.total_cmp(&b.0)) else {
            let reason = trials.first().and_then(|trial| trial.failure.as_deref()).unwrap_or_default();
            return Err(Error::Invalid(format!("no form of the peer could be timed: {reason}")));
        };
        if trials.last().is_some_and(|last| last.form != best.form) {
            // The other forms have fragmented this process's heap, which could slow the winner.
            self.process = None;
            self.open(assignment, &best.form)?;
        }
        let own = json!({
            "implementation": self.library, "library_version": self.process.as_ref().map(Process::version),
            "form": best.form, "precision": precision_of(&best.form), "kernels": null, "tuning": null,
            "error": best.error, "forms": trials,
        });
        self.record = merged(merged(assignment.case.clone(), setting(&self.device)), own);
        Ok(())
    }

    /// Builds a form, and returns how far its results are from ours.
    fn open(&mut self, assignment: &Assignment, form: &str) -> Result<f64> {
        self.work = Some((Tokens::new(assignment.vocab_size), assignment.size));
        let request = json!({"call": "open", "work": assignment.work, "form": form, "check": assignment.check});
        let results = Vec::<f64>::deserialize(&self.ask(request, &assignment.weights)?["results"]).unwrap_or_default();
        assignment.error(&results, [precision_of(form), self.device.precision])
    }

    fn try_form(&mut self, assignment: &Assignment, ours: &mut dyn Contender, trial: &mut Trial) -> Result<()> {
        trial.error = Some(self.open(assignment, &trial.form)?);
        let fitting = (TRIAL_SHARE * self.budget.seconds / self.run()?) as usize;
        let repeats = self.budget.repeats.unwrap_or(fitting).clamp(2, MOST_TRIAL_RUNS);
        let budget = Budget { warmup: Some(0), repeats: Some(repeats), seconds: 0.0 };
        let samples = budget.take_turns(2, |index| if index == 0 { ours.run() } else { self.run() })?;
        trial.seconds = Some(samples[1].timing().seconds);
        trial.ratio = Some(samples[0].lead_over(&samples[1]).ratio);
        Ok(())
    }

    fn ask(&mut self, request: Value, weights: &[Vec<f32>]) -> Result<Value> {
        let mut process = self.process.take().map_or_else(|| Process::start(self.library, &self.device), Ok)?;
        // A fault may have broken its CUDA context, so only a process that has answered is kept.
        let reply = process.ask(&request, weights, self.limit)?;
        self.process = Some(process);
        Ok(reply)
    }
}

impl Contender for Peer {
    fn run(&mut self) -> Result<f64> {
        let (tokens, size) = self.work.as_mut().expect("a peer is timed once it has taken on work");
        let request = json!({"call": "run", "batch": assignment::as_rows(&tokens.batch(*size), *size)});
        let reply = self.ask(request, &[])?;
        self.record["peak_bytes"] = reply["peak_bytes"].clone();
        reply["seconds"].as_f64().ok_or_else(|| Error::Invalid(format!("the peer gave no time: {reply}")))
    }

    fn record(&self) -> Value {
        self.record.clone()
    }
}

fn precision_of(form: &str) -> &str {
    form.rsplit('-').next().unwrap_or_default()
}
