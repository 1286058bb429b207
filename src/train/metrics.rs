//! A run's `metrics.jsonl`, and the other views that are written with it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::curves::{Curves, lines};
use super::tensorboard::EventFile;
use crate::atomic;
use crate::error::{Error, Result};

/// A logged step, as a line of `metrics.jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// The step, counted from 1.
    pub step: u64,
    /// The mean negative log-probability of this step's targets, under dropout and before its update.
    pub loss: f64,
    /// The gradient's norm, before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f32,
    /// The speed since the last logged step, without the time of validations and checkpoints.
    pub tokens_per_second: f64,
    /// The model's matrix products over the same time, in 10¹² operations a second. The line leaves it out.
    #[serde(skip)]
    pub tflops: f64,
}

/// A validation, as a line of `metrics.jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Validation {
    /// The step that it followed.
    pub step: u64,
    /// That step's epoch, counted from 1. Fine-tuning validates its start as step 0 of epoch 0.
    pub epoch: u64,
    /// The mean negative log-probability of the validation text.
    pub valid_loss: f64,
    /// The exponential of that loss.
    pub valid_perplexity: f64,
}

pub(super) struct Metrics {
    file: File,
    path: PathBuf,
    events: EventFile,
    pub curves: Curves,
}

impl Metrics {
    /// Opens the file to go on after `step`. Later lines are of steps that will be taken again, so they go.
    pub fn open_after(path: &Path, step: u64) -> Result<Metrics> {
        let mut kept = lines(path)?;
        kept.retain(|(_, line)| line.step <= step);
        atomic::replace(path, |out| kept.iter().try_for_each(|(text, _)| out.write_all(text).and(writeln!(out))))?;
        Ok(Metrics {
            file: File::options().append(true).open(path).map_err(Error::io(path))?,
            path: path.to_owned(),
            events: EventFile::open_after(atomic::folder_of(path), step)?,
            curves: Curves::of(kept.iter().map(|(_, line)| line)),
        })
    }

    pub fn log_step(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.curves.training.extend(metrics.loss.is_finite().then_some((metrics.step as f64, metrics.loss)));
        let StepMetrics { step, loss, grad_norm, lr, tokens_per_second, tflops } = *metrics;
        let scalars = [
            ("loss", loss),
            ("grad_norm", grad_norm),
            ("lr", lr.into()),
            ("tokens_per_second", tokens_per_second),
            ("tflops", tflops),
        ];
        self.events.log(step, &scalars)?;
        self.append(metrics)
    }

    pub fn log_validation(&mut self, validation: &Validation) -> Result<()> {
        let Validation { step, valid_loss, valid_perplexity, .. } = *validation;
        self.curves.validation.push((step as f64, valid_loss));
        // An event file keeps step 0 for its own opening, so the start of a fine-tuning is only in the other views.
        if step > 0 {
            self.events.log(step, &[("valid_loss", valid_loss), ("valid_perplexity", valid_perplexity)])?;
        }
        self.append(validation)
    }

    pub fn sync(&self) -> Result<()> {
        self.events.sync()?;
        crate::atomic::sync(&self.file, &self.path)
    }

    fn append(&mut self, record: &impl Serialize) -> Result<()> {
        // One write a line, so that a reader who follows the file never sees half of one.
        let line = serde_json::to_string(record).map_err(|cause| Error::file(&self.path, cause))? + "\n";
        self.file.write_all(line.as_bytes()).map_err(Error::io(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn opening_drops_later_steps_and_a_torn_line() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let kept = "{\"step\":1,\"loss\":null}\n{\"step\":2,\"loss\":4.0}\n{\"step\":2,\"valid_loss\":4.5}\n";
        fs::write(&path, format!("{kept}{{\"step\":3,\"loss\":3.0}}\n{{\"step\":4,\"lo")).unwrap();
        let metrics = Metrics::open_after(&path, 2).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), kept);
        assert_eq!((metrics.curves.training, metrics.curves.validation), (vec![(2.0, 4.0)], vec![(2.0, 4.5)]));
    }
}
