//! Sets runs side by side, by the settings in which they differ.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::curves::{self, Curves};
use super::folder::METRICS;
use super::record::absolute;
use super::result::{RunInfo, RunResult, Status};
use crate::error::{Result, ensure};
use crate::plot::{Axis, Chart, Curve};

/// These settings change no weight, and the seed is what a row's runs differ in.
const NOT_COMPARED: [&str; 3] = ["seed", "log_every", "save_every"];

/// What a plot has on its horizontal axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Against {
    /// The number of updates
    #[default]
    Steps,
    /// The seconds of training
    Time,
}

/// Some runs, as `gcnn compare` shows them.
///
/// ```no_run
/// let comparison = gcnn::train::Comparison::open(["runs/glu", "runs/relu"])?;
/// for row in &comparison.rows {
///     println!("{:?}: {:?}", row.settings, row.bits_per_byte);
/// }
/// comparison.plot("gates.svg", Default::default())?;
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The rows, in the order in which their first runs were named.
    pub rows: Vec<Row>,
    /// Whatever keeps some of the figures from being compared.
    pub warnings: Vec<String>,
}

/// Runs that differ only in their seeds. Each figure is their mean, if all of them have it.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// Their folders.
    pub runs: Vec<String>,
    /// Their seeds.
    pub seeds: Vec<u64>,
    /// Its values of the settings in which the rows differ. It lacks those that have no effect on it.
    pub settings: Map<String, Value>,
    /// How far they have come.
    pub status: Status,
    /// The number of parameters.
    pub parameters: usize,
    /// The multiply-adds of scoring a token.
    pub multiply_adds: Option<u64>,
    /// The steps taken.
    pub steps: u64,
    /// The time of training.
    pub seconds: Option<f64>,
    /// The validation perplexity, which compares only models of one vocabulary.
    pub valid_perplexity: Option<f64>,
    /// The cost of the validation text.
    pub bits_per_byte: Option<f64>,
    /// The lowest and the highest bits per byte, if there are several runs.
    pub spread: Option<[f64; 2]>,
    #[serde(skip)]
    members: Vec<RunInfo>,
}

impl Comparison {
    /// Reads the runs in these folders.
    pub fn open(folders: impl IntoIterator<Item: AsRef<Path>>) -> Result<Comparison> {
        let mut runs: Vec<RunInfo> = Vec::new();
        for folder in folders {
            if !runs.iter().any(|run| absolute(&run.folder) == absolute(folder.as_ref())) {
                runs.push(RunInfo::open(folder)?);
            }
        }
        ensure!(!runs.is_empty(), "there is no run to compare");
        let mut groups: Vec<(Map<String, Value>, Vec<RunInfo>)> = Vec::new();
        for run in &runs {
            let settings = compared_settings(run, &runs)?;
            let is_alike = |members: &[RunInfo]| {
                members[0].result.status == run.result.status && members[0].was_validated_like(run)
            };
            match groups.iter_mut().find(|(theirs, members)| *theirs == settings && is_alike(members)) {
                Some((_, members)) => members.push(run.clone()),
                None => groups.push((settings, vec![run.clone()])),
            }
        }
        let differs = |name: &String, value: &Value| {
            groups.iter().any(|(other, _)| other.get(name).is_some_and(|other| other != value))
        };
        let rows = groups.iter().map(|(settings, members)| {
            Row::new(settings.clone().into_iter().filter(|(name, value)| differs(name, value)).collect(), members)
        });
        Ok(Comparison { rows: rows.collect(), warnings: warnings(&runs) })
    }

    /// Draws each row's mean validation curve, in bits per byte. If a run lacks that figure, all show their loss, and if
    /// one was never validated, their training loss.
    pub fn plot(&self, path: impl AsRef<Path>, against: Against) -> Result<()> {
        let runs = || self.rows.iter().flat_map(|row| &row.members);
        let validates = runs().all(|run| run.record.data.valid.is_some());
        let in_bits = runs().all(|run| run.result.validation_text.is_some());
        let curve_of = |run: &RunInfo| {
            let lines: Vec<_> = curves::lines(&run.folder.join(METRICS))?.into_iter().map(|(_, line)| line).collect();
            let curves = Curves::of(lines.iter());
            let points = if validates { curves.validation } else { curves.smoothed_training() };
            let clock = Clock::new(run, &lines);
            let x = |step| if against == Against::Time { clock.seconds_at(step) } else { step };
            let y = |loss| run.result.in_bits_per_byte(loss).filter(|_| in_bits).unwrap_or(loss);
            Ok(points.into_iter().map(|(step, loss)| (x(step), y(loss))).collect())
        };
        let mut curves = Vec::new();
        for row in &self.rows {
            let of_seeds: Vec<Vec<(f64, f64)>> = row.members.iter().map(curve_of).collect::<Result<_>>()?;
            curves.push(Curve {
                label: row.label(),
                points: mean_curve(&of_seeds),
                dotted: validates,
                ..Curve::default()
            });
        }
        let measure = if in_bits { "bits per byte" } else { "loss (nats per token)" };
        let chart = Chart {
            title: if validates { "On the validation text" } else { "On the training text" }.to_owned(),
            x: Axis { label: if against == Against::Time { "seconds" } else { "step" }, logarithmic: false },
            y: Axis { label: measure, logarithmic: false },
            curves,
            caption: Vec::new(),
        };
        chart.save(path.as_ref())
    }
}

impl Row {
    fn new(settings: Map<String, Value>, members: &[RunInfo]) -> Row {
        let figures = |figure: fn(&RunResult) -> Option<f64>| {
            members.iter().map(|run| figure(&run.result)).collect::<Option<Vec<_>>>()
        };
        let mean = |figure| figures(figure).map(|all| all.iter().sum::<f64>() / all.len() as f64);
        let bits = figures(|result| result.bits_per_byte).filter(|bits| bits.len() > 1);
        let first = &members[0].result;
        Row {
            runs: members.iter().map(|run| run.folder.to_string_lossy().into_owned()).collect(),
            seeds: members.iter().map(|run| run.recipe().seed).collect(),
            settings,
            status: first.status,
            parameters: first.parameters,
            multiply_adds: first.multiply_adds,
            steps: mean(|result| Some(result.steps as f64)).unwrap_or_default().round() as u64,
            seconds: mean(|result| result.seconds),
            valid_perplexity: mean(|result| result.valid_perplexity),
            bits_per_byte: mean(|result| result.bits_per_byte),
            spread: bits.map(|bits| [f64::min, f64::max].map(|extreme| bits.iter().copied().fold(bits[0], extreme))),
            members: members.to_vec(),
        }
    }

    /// A setting's value as its flag takes it.
    pub fn show(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) if !items.is_empty() => items.iter().map(Row::show).collect::<Vec<_>>().join(","),
            Value::Array(_) | Value::Null => "none".to_owned(),
            other => other.to_string(),
        }
    }

    /// Its settings or, where those would be too long for a legend, its first run's name.
    fn label(&self) -> String {
        const MOST_CHARACTERS: usize = 90;
        let named =
            self.settings.iter().map(|(name, value)| format!("{} {}", name.replace('_', "-"), Row::show(value)));
        let settings = named.collect::<Vec<_>>().join(", ");
        if (1..=MOST_CHARACTERS).contains(&settings.chars().count()) { settings } else { self.runs[0].clone() }
    }
}

/// Returns what decides the result of `run`, which is one of `runs`.
fn compared_settings(run: &RunInfo, runs: &[RunInfo]) -> Result<Map<String, Value>> {
    let RunResult { tokenizer, vocab_size, precision, .. } = &run.result;
    // One text may have been read from several paths, and one path may have held several texts.
    let first = runs.iter().find(|other| share_training(other, run)).unwrap_or(run);
    let is_ambiguous = runs.iter().any(|other| other.result.data == first.result.data && !share_training(other, run));
    let mut data = first.result.data.as_deref().map(shortened).unwrap_or_default();
    if is_ambiguous || data.is_empty() {
        data = format!("{data} #{:.4}", first.record.data.train).trim_start().to_owned();
    }
    let init = run.record.origin.init.as_ref().map(|model| shortened(&model.folder));
    let of_text = [
        ("data", json!(data)),
        ("tokenizer", json!(tokenizer)),
        ("vocab_size", json!(vocab_size)),
        ("init", json!(init)),
    ];
    let mut settings: Map<_, _> = of_text.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    settings.extend(run.settings()?.into_iter().filter(|(name, _)| !NOT_COMPARED.contains(&name.as_str())));
    settings.extend(precision.as_ref().map(|precision| ("precision".to_owned(), json!(precision))));
    Ok(settings)
}

fn shortened(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_else(|_| PathBuf::new());
    path.strip_prefix(here).unwrap_or(path).to_string_lossy().into_owned()
}

fn share_training(a: &RunInfo, b: &RunInfo) -> bool {
    a.was_trained_on(&b.record.data, b.result.training_text)
}

fn warnings(runs: &[RunInfo]) -> Vec<String> {
    let pair_that = |differ: &dyn Fn(&RunInfo, &RunInfo) -> bool| {
        let (a, b) = runs.iter().find_map(|a| Some((a, runs.iter().find(|b| differ(a, b))?)))?;
        Some(format!("{} and {}", a.folder.display(), b.folder.display()))
    };
    let validates = |run: &RunInfo| run.record.data.valid.is_some();
    let of_text = pair_that(&|a, b| validates(a) && validates(b) && !a.was_validated_like(b));
    let of_device =
        pair_that(&|a, b| a.result.device.as_ref().zip(b.result.device.as_ref()).is_some_and(|(a, b)| a != b));
    let unvalidated = runs.iter().find(|run| !validates(run));
    let warnings = [
        of_text.map(|pair| format!("{pair} were validated on different text, so their results do not compare")),
        of_device.map(|pair| format!("{pair} ran on different devices or threads, so their times do not compare")),
        unvalidated.map(|run| format!("{} has no validation text, and so no result", run.folder.display())),
    ];
    warnings.into_iter().flatten().collect()
}

/// When a run reached each logged step. The metrics give the speeds, and the result gives the whole time.
struct Clock(Vec<(f64, f64)>);

impl Clock {
    fn new(run: &RunInfo, lines: &[curves::Line]) -> Clock {
        let mut times = vec![(0.0, 0.0)];
        for (step, speed) in lines.iter().filter_map(|line| Some((line.step as f64, line.tokens_per_second?))) {
            let (last_step, seconds) = times[times.len() - 1];
            times.push((step, seconds + (step - last_step) * run.recipe().batch_tokens as f64 / speed));
        }
        let mut clock = Clock(times);
        let scale = run.result.seconds.map(|whole| whole / clock.seconds_at(run.result.steps as f64));
        let scale = scale.filter(|scale| scale.is_finite()).unwrap_or(1.0);
        clock.0.iter_mut().for_each(|(_, seconds)| *seconds *= scale);
        clock
    }

    fn seconds_at(&self, step: f64) -> f64 {
        let after = self.0.partition_point(|time| time.0 < step).clamp(1, self.0.len().max(2) - 1);
        let Some(&[(from, start), (to, end)]) = self.0.get(after - 1..=after) else { return 0.0 };
        start + (end - start) * (step - from) / (to - from)
    }
}

/// Averages the curves point by point, as far as all of them go.
fn mean_curve(curves: &[Vec<(f64, f64)>]) -> Vec<(f64, f64)> {
    let count = curves.len() as f64;
    let mean_at = |index: usize| {
        curves.iter().try_fold((0.0, 0.0), |(x, y), curve| {
            curve.get(index).map(|point| (x + point.0 / count, y + point.1 / count))
        })
    };
    (0..).map_while(mean_at).collect()
}
