//! `gcnn bench`: one file per benchmark, and what they share.

mod compare;
mod comparison;
mod kernel;
mod latency;
mod launches;
mod peak;
mod throughput;

use clap::builder::RangedU64ValueParser;
use gcnn::bench::Budget;
use gcnn::bench::throughput::Workload;
use gcnn::{Build, DeviceInfo, Result};
use serde_json::{Value, json};

use super::output::Output;

const EXAMPLES: &str = "\
Examples:
  gcnn bench train --preset gcnn-14 --batch 32 --length 1024
  gcnn bench score --preset gcnn-8b --batch 750 --length 20 --profile
  gcnn bench kernel conv --width 850 --taps 4 --variant all
  gcnn bench latency --out latency
  gcnn bench peak --threads 1
  gcnn bench compare ./gcnn-before ./gcnn-after -- kernel conv";

/// Measure speed, with random weights and tokens
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Time training steps: forward with dropout 0.2, backward and the update
    #[command(after_help = throughput::TRAIN_EXAMPLES)]
    Train(throughput::TrainArgs),
    /// Time the scoring of batches
    #[command(after_help = throughput::SCORE_EXAMPLES)]
    Score(throughput::Args),
    Kernel(kernel::Args),
    Latency(latency::Args),
    Peak(peak::Args),
    Compare(compare::Args),
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    match args.benchmark {
        Benchmark::Train(args) => throughput::run(Workload::Training(args.optimizer), args.common, output),
        Benchmark::Score(args) => throughput::run(Workload::Scoring, args, output),
        Benchmark::Kernel(args) => kernel::run(args, output),
        Benchmark::Latency(args) => latency::run(args, output),
        Benchmark::Peak(args) => peak::run(args, output),
        Benchmark::Compare(args) => compare::run(args, output),
    }
}

/// How long each measurement takes.
#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Timing")]
struct BudgetArgs {
    /// Repeat each measurement for this long, after warming up for a fifth as long; each runs at least once
    #[arg(long, value_name = "S", default_value_t = 3.0, value_parser = seconds)]
    seconds: f64,
    /// Time exactly N runs instead
    #[arg(long, value_name = "N", value_parser = positive())]
    repeats: Option<usize>,
    /// Warm up with exactly N runs instead
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,
}

impl BudgetArgs {
    fn budget(self) -> Budget {
        Budget { warmup: self.warmup, repeats: self.repeats, seconds: self.seconds }
    }
}

pub(super) fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0)
        .ok_or("a time is 0 or more seconds")
}

/// `record` with the device, its driver and this build.
pub(super) fn with_setting(mut record: Value, info: &DeviceInfo) -> Value {
    let DeviceInfo { device, name, precision, kernels, threads, driver, .. } = info;
    let Build { version, commit, .. } = Build::current();
    let setting = [
        ("device", json!(device)),
        ("device_name", json!(name)),
        ("precision", json!(precision)),
        ("kernels", json!(kernels)),
        ("threads", json!(threads)),
        ("driver", json!(driver)),
        ("tuning", json!(info.tuning.as_ref().map(|table| &table.hash))),
        ("version", json!(version)),
        ("commit", json!(commit)),
    ];
    setting.into_iter().for_each(|(key, value)| record[key] = value);
    record
}

/// The same for people.
pub(super) fn setting(info: &DeviceInfo) -> String {
    let DeviceInfo { device, name, precision, kernels, threads, driver, .. } = info;
    let threads = threads.map(|count| format!(", threads: {count}")).unwrap_or_default();
    let driver = driver.as_ref().map(|version| format!(", driver: {version}")).unwrap_or_default();
    let tuning = info.tuning.as_ref().map(|table| format!(", tuning: {}", table.hash)).unwrap_or_default();
    let Build { version, commit, .. } = Build::current();
    let commit = commit.map(|commit| format!(" ({commit})")).unwrap_or_default();
    format!("gcnn {version}{commit} on {device} ({name}), {precision}, {kernels} kernels{threads}{driver}{tuning}")
}
