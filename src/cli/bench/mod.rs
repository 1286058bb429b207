//! `gcnn bench`: one file for each benchmark. They all make records, which `report` turns into tables and plots.

mod compare;
mod kernel;
mod latency;
mod launches;
mod measuring;
mod peak;
mod plots;
mod record;
mod report;
mod throughput;

use clap::builder::RangedU64ValueParser;
use gcnn::Result;
pub(super) use record::describe_setting;

use super::output::Output;

const EXAMPLES: &str = "\
Examples:
  gcnn bench train ptb-fast --batch 96 --length 21 --beside pytorch
  gcnn bench score gcnn-8b --batch 750 --length 20 --profile
  gcnn bench kernel conv --width 128,256,512 --out conv
  gcnn bench latency --out latency
  gcnn bench report latency/latency.jsonl conv/kernel.jsonl --out paper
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
    /// Time training steps, with the dropout and the optimiser of the preset or the run
    #[command(after_help = throughput::TRAIN_EXAMPLES)]
    Train(throughput::TrainArgs),
    /// Time the scoring of batches
    #[command(after_help = throughput::SCORE_EXAMPLES)]
    Score(throughput::Args),
    Kernel(kernel::Args),
    Latency(latency::Args),
    Peak(peak::Args),
    Report(report::Args),
    Compare(compare::Args),
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    match args.benchmark {
        Benchmark::Train(args) => throughput::train(args, output),
        Benchmark::Score(args) => throughput::score(args, output),
        Benchmark::Kernel(args) => kernel::run(args, output),
        Benchmark::Latency(args) => latency::run(args, output),
        Benchmark::Peak(args) => peak::run(args, output),
        Benchmark::Report(args) => report::run(args, output),
        Benchmark::Compare(args) => compare::run(args, output),
    }
}

pub(super) fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds)).ok_or("a time is 0 to a million seconds")
}
