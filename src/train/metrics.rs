//! A run's `metrics.jsonl`, and its other views: the loss curve and TensorBoard's events.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::tensorboard::EventFile;
use crate::atomic;
use crate::error::{Error, Result};
use crate::plot::{Axis, Chart, Curve};

/// More logged steps than this are averaged in groups for the curve.
const MOST_POINTS: usize = 400;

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

/// What is read back of either kind of line.
#[derive(Deserialize)]
struct Record {
    step: u64,
    loss: Option<f64>,
    valid_loss: Option<f64>,
}

pub(super) struct Metrics {
    file: File,
    path: PathBuf,
    events: EventFile,
    /// Each point of these two curves is a step and its loss.
    training: Vec<(f64, f64)>,
    validation: Vec<(f64, f64)>,
}

impl Metrics {
    /// Opens the file to go on after `step`. Later lines are of steps that will be taken again, so they go.
    pub fn open_after(path: &Path, step: u64) -> Result<Metrics> {
        let old = match fs::read(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.map_err(Error::io(path))?,
        };
        let parsed =
            old.split(|&byte| byte == b'\n').filter_map(|line| Some((line, serde_json::from_slice(line).ok()?)));
        let kept: Vec<(&[u8], Record)> = parsed.filter(|(_, record): &(_, Record)| record.step <= step).collect();
        atomic::replace(path, |out| kept.iter().try_for_each(|(line, _)| out.write_all(line).and(writeln!(out))))?;
        let curve = |loss: fn(&Record) -> Option<f64>| {
            kept.iter().filter_map(|(_, record)| Some((record.step as f64, loss(record)?))).collect()
        };
        Ok(Metrics {
            file: File::options().append(true).open(path).map_err(Error::io(path))?,
            path: path.to_owned(),
            events: EventFile::open_after(atomic::folder_of(path), step)?,
            training: curve(|record| record.loss),
            validation: curve(|record| record.valid_loss),
        })
    }

    pub fn log_step(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.training.extend(metrics.loss.is_finite().then_some((metrics.step as f64, metrics.loss)));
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
        self.validation.push((step as f64, valid_loss));
        // An event file keeps step 0 for its own opening, so the start of a fine-tuning is only in the other views.
        if step > 0 {
            self.events.log(step, &[("valid_loss", valid_loss), ("valid_perplexity", valid_perplexity)])?;
        }
        self.append(validation)
    }

    /// Waits for the disk, so that a checkpoint is never ahead of the metrics.
    pub fn sync(&self) -> Result<()> {
        self.events.sync()?;
        self.file.sync_data().map_err(Error::io(&self.path))
    }

    pub fn plot(&self, path: &Path) -> Result<()> {
        let mean = |group: &[(f64, f64)]| {
            let (steps, losses) = group.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0, sum.1 + point.1));
            (steps / group.len() as f64, losses / group.len() as f64)
        };
        let training = self.training.chunks(self.training.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
        let best = self.validation.iter().min_by(|a, b| a.1.total_cmp(&b.1));
        let chart = Chart {
            title: best.map_or("Training loss".into(), |(step, loss)| {
                format!("Best validation perplexity {:.2}, at step {step}", loss.exp())
            }),
            x: Axis { label: "step", logarithmic: false },
            y: Axis { label: "loss (nats per token)", logarithmic: false },
            curves: vec![
                Curve { label: "training".into(), points: training, dotted: false },
                Curve { label: "validation".into(), points: self.validation.clone(), dotted: true },
            ],
        };
        chart.save(path)
    }

    fn append(&mut self, record: &impl Serialize) -> Result<()> {
        // One write a line, so that a reader who follows the file never sees half of one.
        let line = serde_json::to_string(record).map_err(|cause| Error::file(&self.path, cause))? + "\n";
        self.file.write_all(line.as_bytes()).map_err(Error::io(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opening_drops_later_steps_and_a_torn_line() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let kept = "{\"step\":1,\"loss\":null}\n{\"step\":2,\"loss\":4.0}\n{\"step\":2,\"valid_loss\":4.5}\n";
        fs::write(&path, format!("{kept}{{\"step\":3,\"loss\":3.0}}\n{{\"step\":4,\"lo")).unwrap();
        let metrics = Metrics::open_after(&path, 2).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), kept);
        assert_eq!((metrics.training, metrics.validation), (vec![(2.0, 4.0)], vec![(2.0, 4.5)]));
    }
}
