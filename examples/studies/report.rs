//! A study's results as JSON, as Markdown tables and as plots.

use std::collections::BTreeSet;
use std::path::Path;

use gcnn::Config;
use gcnn::data::Mode;
use gcnn::plot::{Axis, Chart, Curve};
use serde::Serialize;

use crate::lab::{DeviceUsed, Outcome};
use crate::latency::{Latency, Timing};
use crate::study::Study;
use crate::variant::Settings;
use crate::{Result, folder};

const PERPLEXITY: Axis = Axis { label: "validation perplexity", logarithmic: false };

#[derive(Serialize)]
pub struct Report<'a> {
    pub study: Study,
    pub settings: &'a Settings,
    pub rows: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub latency: Vec<Latency>,
}

#[derive(Serialize)]
pub struct Row {
    pub label: String,
    pub mode: Mode,
    pub shape: Config,
    pub parameters: usize,
    pub context: Option<usize>,
    /// The runs by which the rate was chosen. In `context` they are the base model's.
    pub tried: Vec<Outcome>,
    /// One for each seed, at that rate.
    pub runs: Vec<Outcome>,
    /// The time of a step, in the study that plots against time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_seconds: Option<f64>,
}

impl Report<'_> {
    /// Returns the Markdown.
    pub fn save(&self, out: &Path) -> Result<String> {
        let name = format!("{:?}", self.study).to_lowercase();
        let mut parts = vec![format!("# {name}\n"), self.results(), self.searches()];
        let chart = match self.study {
            Study::Gates => self.curves("Units at equal parameter counts"),
            Study::Context => self.contexts(),
            Study::Training => self.curves("Weight normalisation and clipping"),
            Study::Lstm => self.curves("A GCNN and an LSTM of equal size"),
            Study::Optimizers => self.curves("Optimisers and blocks at equal parameter counts"),
        };
        chart.save(&out.join(format!("{name}.svg")))?;
        if !self.latency.is_empty() {
            parts.push(self.times());
            self.speeds().save(&out.join(format!("{name}-latency.svg")))?;
        }
        let markdown = parts.join("\n");
        folder::write(&out.join(format!("{name}.md")), &markdown)?;
        folder::write_json(&out.join(format!("{name}.json")), self)?;
        Ok(markdown)
    }

    fn results(&self) -> String {
        let rows = self.rows.iter().map(|row| {
            vec![
                row.label.clone(),
                row.context.map_or("no limit".into(), |context| context.to_string()),
                format!("`{}`", row.shape.layers),
                row.parameters.to_string(),
                row.runs[0].lr.to_string(),
                row.runs[0].momentum.to_string(),
                row.spread(|run| run.valid_perplexity),
                row.spread(|run| run.test_perplexity),
            ]
        });
        let heads = ["Variant", "Context", "Layers", "Parameters", "Rate", "Momentum", "Validation", "Test"];
        let devices =
            devices(self.rows.iter().flat_map(|row| row.tried.iter().chain(&row.runs)).map(|run| &run.device));
        let seeds = self.rows[0].runs.len();
        format!("Perplexity: the mean and range over seeds ({seeds}). Trained on {devices}.\n\n{}", table(&heads, rows))
    }

    fn searches(&self) -> String {
        let mut rows = Vec::new();
        for row in &self.rows {
            for runs in row.tried.chunk_by(|a, b| a.momentum == b.momentum) {
                let results = runs.iter().map(|run| match run.valid_perplexity {
                    Some(perplexity) => format!("{}: {perplexity:.1}", run.lr),
                    None => format!("{}: diverged", run.lr),
                });
                rows.push(vec![row.label.clone(), runs[0].momentum.to_string(), Vec::from_iter(results).join(", ")]);
            }
        }
        rows.dedup();
        let whose = if self.study == Study::Context { "the base model" } else { "each variant" };
        let table = table(&["Variant", "Momentum", "Rate: validation perplexity"], rows);
        format!("The rates that were tried on {whose}, with the first seed.\n\n{table}")
    }

    fn times(&self) -> String {
        let first = &self.latency[0];
        let case = |timing: &Timing| format!("{} × {}", timing.sequences, timing.length);
        let cases = first.scoring.iter().map(case).chain(["A generated token".into()]);
        let heads: Vec<String> = ["Model".into()].into_iter().chain(cases).collect();
        let rows = self.latency.iter().map(|model| {
            let times = model.scoring.iter().map(|timing| timing.seconds).chain([model.seconds_per_generated_token]);
            [model.label.clone()].into_iter().chain(times.map(|seconds| format!("{:.3}", 1e3 * seconds))).collect()
        });
        let repeats = first.repeats;
        let device = devices([&first.device]);
        let table = table(&heads, rows);
        format!("Milliseconds to score sequences × tokens: the median of {repeats}, on {device}.\n\n{table}")
    }

    fn curves(&self, title: &str) -> Chart {
        let curves = self.rows.iter().filter_map(|row| {
            let runs: Vec<&Outcome> = row.runs.iter().filter(|run| run.valid_perplexity.is_some()).collect();
            let points = runs.first()?.curve.iter().map(|point| {
                let same_step = runs.iter().flat_map(|run| &run.curve).filter(|other| other.step == point.step);
                (
                    point.step as f64 * row.step_seconds.unwrap_or(1.0),
                    mean(&Vec::from_iter(same_step.map(|other| other.valid_perplexity))),
                )
            });
            Some(Curve { label: row.label.clone(), points: points.collect(), dotted: true })
        });
        Chart {
            title: format!("{title}: the mean over seeds"),
            x: Axis { label: if self.study == Study::Optimizers { "seconds" } else { "updates" }, logarithmic: false },
            y: Axis { logarithmic: true, ..PERPLEXITY },
            curves: curves.collect(),
        }
    }

    fn contexts(&self) -> Chart {
        let curves = self.rows.chunk_by(|a, b| a.mode == b.mode).map(|rows| {
            let mut rows = Vec::from_iter(rows);
            rows.sort_by_key(|row| row.context);
            let points = rows.iter().flat_map(|row| {
                // From the mean by way of each seed back to the mean, which draws the range as a bar.
                let x = row.context.unwrap_or(0) as f64;
                let seeds = row.values(|run| run.valid_perplexity);
                [vec![mean(&seeds)], seeds.clone(), vec![mean(&seeds)]].concat().into_iter().map(move |y| (x, y))
            });
            Curve { label: rows[0].label.clone(), points: points.collect(), dotted: true }
        });
        Chart {
            title: "Context at equal parameter counts: the mean, and each seed".into(),
            x: Axis { label: "context (tokens)", logarithmic: true },
            y: PERPLEXITY,
            curves: curves.collect(),
        }
    }

    fn speeds(&self) -> Chart {
        let curves = self.latency.iter().map(|model| {
            let alone = model.scoring.iter().filter(|timing| timing.sequences == 1);
            let points = alone.map(|timing| (timing.length as f64, 1e3 * timing.seconds)).collect();
            Curve { label: model.label.clone(), points, dotted: true }
        });
        Chart {
            title: format!("Scoring one sequence on {}", devices([&self.latency[0].device])),
            x: Axis { label: "tokens", logarithmic: true },
            y: Axis { label: "milliseconds", logarithmic: true },
            curves: curves.collect(),
        }
    }
}

impl Row {
    fn values(&self, value: fn(&Outcome) -> Option<f64>) -> Vec<f64> {
        self.runs.iter().filter_map(value).collect()
    }

    /// Such as `150.2 (149.8–150.9)`.
    fn spread(&self, value: fn(&Outcome) -> Option<f64>) -> String {
        let mut values = self.values(value);
        values.sort_by(f64::total_cmp);
        let finite = match values[..] {
            [] => None,
            [only] => Some(format!("{only:.1}")),
            [low, .., high] => Some(format!("{:.1} ({low:.1}–{high:.1})", mean(&values))),
        };
        let diverged = self.runs.iter().filter(|run| run.valid_perplexity.is_none()).count();
        Vec::from_iter(finite.into_iter().chain((diverged > 0).then(|| format!("{diverged} diverged")))).join("; ")
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Each one once.
fn devices<'a>(used: impl IntoIterator<Item = &'a DeviceUsed>) -> String {
    let described = used.into_iter().map(|DeviceUsed { name, precision, threads }| match threads {
        None => format!("{name}, {precision}"),
        Some(1) => format!("{name}, {precision}, 1 thread"),
        Some(count) => format!("{name}, {precision}, {count} threads"),
    });
    Vec::from_iter(BTreeSet::from_iter(described)).join(" and on ")
}

fn table(heads: &[impl ToString], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let top = [heads.iter().map(ToString::to_string).collect(), vec!["---".to_owned(); heads.len()]];
    top.into_iter().chain(rows).map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}
