//! `gcnn bench train` and `gcnn bench score`.

use gcnn::bench::throughput::{Workload, random_engine};
use gcnn::bench::{Preview, Size, Task, Timing, Tokens, fuses_blocks, preview};
use gcnn::{Build, Network, Optimizer, Options, Result};
use serde_json::{Value, json};

use super::launches::{megabytes, profile_table};
use super::{BudgetArgs, positive, setting, with_setting};
use crate::cli::device::{DeviceArgs, announce};
use crate::cli::output::{Output, grouped};
use crate::cli::subject::SubjectArgs;
use crate::cli::table::{duration, ratio, rounded};

pub(super) const TRAIN_EXAMPLES: &str = "\
Examples:
  gcnn bench train --preset small
  gcnn bench train runs/book
  gcnn bench train --preset gcnn-14 --batch 32 --length 1024 --profile
  gcnn bench train --preset gcnn-14 --batch 32 --length 256 --plan
  gcnn bench train --layers '[(512,4)]*6' --vocab-size 50000 --cutoffs 2000,10000 --json";

pub(super) const SCORE_EXAMPLES: &str = "\
Examples:
  gcnn bench score --preset gcnn-8b --batch 750 --length 20 --profile
  gcnn bench score --preset lstm-2048 --batch 750 --length 20 --json";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Sequences in a batch
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = positive())]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = positive())]
    length: usize,
    /// Also time each kernel, and show its work as issued against what is needed
    #[arg(long)]
    profile: bool,
    /// Run nothing: show the kernels, work and memory that a GPU would be given. That is an H100, which need not be
    /// there, unless --device or --tuning names another
    #[arg(long, conflicts_with = "profile")]
    plan: bool,
    /// Force a kernel variant, such as avx2; `bench kernel --variant all` names them
    #[arg(long, value_name = "V")]
    variant: Option<String>,
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
pub(super) struct TrainArgs {
    /// How each step changes the parameters
    #[arg(long, value_enum, default_value_t)]
    pub optimizer: Optimizer,
    #[command(flatten)]
    pub common: Args,
}

pub(super) fn run(workload: Workload, args: Args, output: &mut Output) -> Result<()> {
    let task = workload.optimizer().map_or(Task::Score, |_| Task::Train);
    let size = Size { batch: args.batch, length: args.length };
    size.check()?;
    let subject = args.subject.resolve()?;
    let network = subject.network()?;
    let vocab_size = subject.vocab_size;
    let mut options = args.device.options();
    options.variant = args.variant;
    let mut record = json!({
        "bench": task, "model": subject.name, "batch": size.batch, "length": size.length,
        "preset": subject.preset.map(|preset| preset.name), "shape": subject.config,
        "vocab_size": vocab_size, "parameters": network.parameter_count(),
    });
    if let Some(optimizer) = workload.optimizer() {
        record["optimizer"] = json!(optimizer);
    }
    if args.plan {
        return show_plan(workload, &network, size, &options, record, output);
    }
    let mut engine = random_engine(network.clone(), &options)?;
    let info = engine.device().clone();
    announce(&info);

    let budget = args.budget.budget();
    let measured = workload.measure(&mut engine, size, budget)?;
    let Timing { median: seconds, spread, runs: repeats, .. } = measured.timing;
    let peak_bytes = engine.peak_bytes();
    let speed = size.tokens() as f64 / seconds;
    let tflops = measured.flops / seconds / 1e12;
    let results = json!({
        "seconds": seconds, "spread": spread, "repeats": repeats,
        "tokens_per_second": speed, "tflops": tflops, "peak_bytes": peak_bytes,
    });
    extend(&mut record, results);
    let spread = spread.map(|share| format!(", with a spread of {:.1}%", 100.0 * share)).unwrap_or_default();
    let mut lines = vec![
        setting(&info),
        format!(
            "{} {} parameters and {} words, on {} × {} tokens",
            if task == Task::Train { "training" } else { "scoring with" },
            grouped(network.parameter_count()),
            grouped(vocab_size),
            size.batch,
            size.length
        ),
        format!(
            "{} tokens/s, {} TFLOP/s, peak memory {} MB",
            rounded(speed),
            rounded(tflops),
            megabytes(peak_bytes as u64)
        ),
        format!("{} a batch, the median of {}{spread}", duration(seconds), grouped(repeats)),
    ];
    // The CPU has no second processor to overlap with, and one batch has no next.
    if info.device != "cpu" && repeats > 1 {
        let pipelined = workload.measure_pipelined(&mut engine, size, repeats)?;
        record["pipelined_seconds"] = pipelined.into();
        let speed = rounded(size.tokens() as f64 / pipelined);
        lines.push(format!("{} and {speed} tokens/s with the next batch built meanwhile", duration(pipelined)));
    }

    // Only a profile shows whether a plan for scoring fuses blocks.
    let launches = if args.profile || task == Task::Score { workload.profile(&mut engine, size)? } else { Vec::new() };
    drop(engine);
    if fuses_blocks(&launches) {
        options.fuse_blocks = Some(false);
        let mut engine = random_engine(network, &options)?;
        let unfused = workload.measure(&mut engine, size, budget)?.timing.median;
        record["unfused_seconds"] = unfused.into();
        lines.push(format!(
            "{} without fused bottleneck blocks, {} as long",
            duration(unfused),
            ratio(unfused / seconds)
        ));
    }
    if args.profile {
        let total: f64 = launches.iter().map(|launch| launch.seconds).sum();
        let with_share = launches.iter().map(|launch| {
            let mut record = json!(launch);
            record["share"] = (launch.seconds / total).into();
            record
        });
        record["profile"] = with_share.collect();
        lines.push(format!("\n{}", profile_table(&launches, Some(total)).to_string().trim_end()));
    }
    output.result(&with_setting(record, &info), lines.join("\n"))
}

fn show_plan(
    workload: Workload,
    network: &Network,
    size: Size,
    options: &Options,
    mut record: Value,
    output: &mut Output,
) -> Result<()> {
    let batch = Tokens::new(network.vocab_size()).batch(size);
    let Preview { card, tuning, launches, bytes } = preview(network, &batch, workload.optimizer(), options)?;
    let fits = bytes <= card.memory_bytes;
    let Build { version, commit, .. } = Build::current();
    let plan = json!({
        "device_name": card.name, "sm_count": card.sm_count, "kernels": card.kernels, "tuning": tuning,
        "version": version, "commit": commit,
        "peak_bytes": bytes, "device_bytes": card.memory_bytes, "fits": fits, "plan": launches,
    });
    extend(&mut record, plan);

    let table = profile_table(&launches, None);
    let [needed, available] = [bytes, card.memory_bytes].map(|bytes| megabytes(bytes as u64));
    let verdict = if fits { String::new() } else { format!(", which does not fit: the card has {available} MB") };
    output.result(&record, format!("The plan for {card}\n\n{table}\n{needed} MB of device memory{verdict}"))
}

fn extend(record: &mut Value, more: Value) {
    more.as_object().into_iter().flatten().for_each(|(key, value)| record[key] = value.clone());
}
