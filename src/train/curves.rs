//! A run's losses as curves, and its `loss.svg`.

use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;

use super::record::absolute;
use crate::error::{Error, Result};
use crate::plot::{Axis, Chart, Curve};

/// A smoothed curve has at most this many points, each the mean of up to this share of all losses around it.
const MOST_POINTS: usize = 400;
const SMOOTHED_SHARE: f64 = 0.04;

/// What is read back of a line of the metrics, of either kind.
#[derive(Deserialize)]
pub(super) struct Line {
    pub step: u64,
    loss: Option<f64>,
    pub tokens_per_second: Option<f64>,
    valid_loss: Option<f64>,
}

/// Returns each line of the metrics at `path`, as it stands and parsed. A kill may have torn the last, which is left out.
pub(super) fn lines(path: &Path) -> Result<Vec<(Vec<u8>, Line)>> {
    let text = match std::fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.map_err(Error::io(path))?,
    };
    let parse = |line: &[u8]| Some((line.to_vec(), serde_json::from_slice(line).ok()?));
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// Each point is a step and its loss.
pub(super) struct Curves {
    pub training: Vec<(f64, f64)>,
    pub validation: Vec<(f64, f64)>,
}

impl Curves {
    pub fn of<'a>(lines: impl Iterator<Item = &'a Line> + Clone) -> Curves {
        let curve = |loss: fn(&Line) -> Option<f64>| {
            lines.clone().filter_map(|line| Some((line.step as f64, loss(line)?))).collect()
        };
        Curves { training: curve(|line| line.loss), validation: curve(|line| line.valid_loss) }
    }

    /// Returns the training loss without the noise of single batches. The means are centred, so the curve does not lag.
    pub fn smoothed_training(&self) -> Vec<(f64, f64)> {
        let points = &self.training;
        let widest = (SMOOTHED_SHARE * points.len() as f64 / 2.0).ceil() as usize;
        let mean_around = |middle: usize| {
            // The loss falls fastest at the start, where a wide mean would hide that.
            let reach = widest.min(middle / 4).min(points.len() - 1 - middle);
            let around = &points[middle - reach..=middle + reach];
            (points[middle].0, around.iter().map(|point| point.1).sum::<f64>() / around.len() as f64)
        };
        // The last points have too few after them for a mean.
        let end = if points.len() > 4 * widest { points.len() - widest } else { points.len() };
        (0..end).step_by(end.div_ceil(MOST_POINTS).max(1)).map(mean_around).collect()
    }

    pub fn plot(&self, run: &Path, path: &Path) -> Result<()> {
        let mut title = absolute(run).file_name().unwrap_or_default().to_string_lossy().into_owned();
        if let Some((step, loss)) = self.validation.iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
            title += &format!(": best validation perplexity {:.2}, at step {step}", loss.exp());
        }
        let chart = Chart {
            title: format!("Run {title}"),
            x: Axis { label: "step", logarithmic: false },
            y: Axis { label: "loss (nats per token)", logarithmic: false },
            caption: Vec::new(),
            curves: vec![
                Curve { label: "training, smoothed".into(), points: self.smoothed_training(), ..Curve::default() },
                Curve { label: "validation".into(), points: self.validation.clone(), dotted: true, ..Curve::default() },
            ],
        };
        chart.save(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smoothing_removes_the_noise_and_keeps_the_trend() {
        let trend = |step: f64| 9.0 - step / 200.0;
        let noisy = (0..1000).map(|step| (f64::from(step), trend(step.into()) + [0.5, -0.5][step as usize % 2]));
        let smoothed = Curves { training: noisy.collect(), validation: Vec::new() }.smoothed_training();
        assert!((300..=MOST_POINTS).contains(&smoothed.len()));
        assert!(
            smoothed.iter().filter(|point| point.0 >= 100.0).all(|&(step, loss)| (loss - trend(step)).abs() < 0.02)
        );
    }
}
