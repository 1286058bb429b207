//! `gcnn bench train` and `gcnn bench score`.

use std::path::PathBuf;

use gcnn::bench::contest::{limits, merged};
use gcnn::bench::job::{Job, Workload, random_model};
use gcnn::bench::{Preview, Size, Task, Tokens, peak, preview};
use gcnn::{Build, Optimizer, Options, Result};
use serde_json::{Value, json};

use super::launches::{megabytes, profile_table};
use super::measuring::{Measuring, MeasuringArgs};
use super::positive;
use crate::cli::device::{DeviceArgs, announce};
use crate::cli::output::Output;
use crate::cli::subject::{Subject, SubjectArgs};

/// A profile takes each launch's median over at most this many batches.
const PROFILED_BATCHES: usize = 5;

pub(super) const TRAIN_EXAMPLES: &str = "\
Examples:
  gcnn bench train ptb-fast --batch 96 --length 21 --beside pytorch
  gcnn bench train runs/book
  gcnn bench train gcnn-14 --batch 32 --length 1024 --profile
  gcnn bench train gcnn-14 --batch 32 --length 256 --plan
  gcnn bench train --layers '[(512,4)]*6' --vocab-size 50000 --cutoffs 2000,10000 --json";

pub(super) const SCORE_EXAMPLES: &str = "\
Examples:
  gcnn bench score gcnn-8b --batch 750 --length 20 --profile
  gcnn bench score gcnn-8b --batch 750 --length 20 --precision int8 --beside onnx";

#[derive(clap::Args)]
pub(super) struct Args {
    /// A preset, or a model's folder; a model is timed in its shape, with random weights [default: small]
    #[arg(value_name = "PRESET|MODEL", conflicts_with = "preset")]
    model: Option<PathBuf>,
    /// Sequences in a batch
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = positive())]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = positive())]
    length: usize,
    /// Also time each kernel, and show its work as issued against what is needed, and against the device's peak
    #[arg(long)]
    profile: bool,
    /// Run nothing: show the kernels, work and memory that a GPU would be given. That is an H100, which need not be
    /// there, unless --device or --tuning names another
    #[arg(long, conflicts_with_all = ["profile", "beside", "out"])]
    plan: bool,
    /// Force a kernel variant, such as avx2; `bench kernel --variant all` names them
    #[arg(long, value_name = "V")]
    variant: Option<String>,
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    measuring: MeasuringArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
pub(super) struct TrainArgs {
    /// How each step changes the parameters [default: as in the preset or the run]
    #[arg(long, value_enum)]
    optimizer: Option<Optimizer>,
    #[command(flatten)]
    common: Args,
}

pub(super) fn train(TrainArgs { optimizer, common: args }: TrainArgs, output: &mut Output) -> Result<()> {
    let subject = args.subject.resolve(args.model.as_deref())?;
    let recipe = subject.recipe.clone().with_optimizer(optimizer.unwrap_or(subject.recipe.optimizer));
    run(Workload::training(&recipe), subject, args, output)
}

pub(super) fn score(args: Args, output: &mut Output) -> Result<()> {
    run(Workload::Scoring, args.subject.resolve(args.model.as_deref())?, args, output)
}

fn run(workload: Workload, subject: Subject, args: Args, output: &mut Output) -> Result<()> {
    let task = workload.step().map_or(Task::Score, |_| Task::Train);
    let size = Size { batch: args.batch, length: args.length };
    size.check()?;
    let mut options = args.device.options();
    options.variant = args.variant;
    let names = json!({"bench": task, "model": subject.name, "preset": subject.preset.map(|preset| preset.name)});
    if args.plan {
        return show_plan(workload, &subject, size, &options, names, output);
    }
    let mut measuring = Measuring::new(&args.measuring, output)?;
    let mut model = random_model(subject.config, subject.vocab_size, &options)?;
    let device = model.device();
    announce(&device);

    let mut peers = measuring.start_peers(&device)?;
    let mut job = Job::new(&mut model, workload, size, names);
    measuring.assign(&mut peers, &mut job, Job::assignment)?;
    let mut records = measuring.time(std::slice::from_mut(&mut job), &mut peers)?;
    drop(peers);

    let own = &mut records[0];
    let repeats = own["repeats"].as_u64().unwrap_or(1) as usize;
    // The CPU has no second processor to overlap with, and one batch has no next.
    if device.device != "cpu" && repeats > 1 {
        own["pipelined_seconds"] = job.time_pipelined(repeats)?.into();
    }
    if args.profile {
        let launches = job.profile(repeats.min(PROFILED_BATCHES))?;
        let work = || launches.iter().map(|launch| (launch.work.flops, launch.work.bytes));
        let total: f64 = launches.iter().map(|launch| launch.seconds).sum();
        let shares = launches.iter().map(|launch| merged(json!(launch), json!({"share": launch.seconds / total})));
        let limits = limits(peak(&options, measuring.peak_seconds())?, work());
        let found = json!({
            "share_of_peak": limits["least_seconds"].as_f64().map(|least| least / total),
            "bytes": work().map(|(_, bytes)| bytes).sum::<u64>(), "profile": Value::from_iter(shares),
        });
        *own = [limits, found].into_iter().fold(own.take(), merged);
    }
    let added = measuring.add(records);
    measuring.finish(if task == Task::Train { "train" } else { "score" }, added)
}

fn show_plan(
    workload: Workload,
    subject: &Subject,
    size: Size,
    options: &Options,
    names: Value,
    output: &mut Output,
) -> Result<()> {
    let network = subject.network()?;
    let batch = Tokens::new(subject.vocab_size).batch(size);
    let optimizer = workload.step().map(|step| step.optimizer);
    let Preview { card, tuning, launches, bytes } = preview(&network, &batch, optimizer, options)?;
    let fits = bytes <= card.memory_bytes;
    let Build { version, commit, .. } = Build::current();
    let plan = json!({
        "batch": size.batch, "length": size.length, "shape": subject.config, "vocab_size": subject.vocab_size,
        "parameters": network.parameter_count(), "optimizer": optimizer,
        "device_name": card.name, "sm_count": card.sm_count, "kernels": card.kernels, "tuning": tuning,
        "version": version, "commit": commit,
        "peak_bytes": bytes, "device_bytes": card.memory_bytes, "fits": fits, "plan": launches,
    });

    let table = profile_table(&plan["plan"], None);
    let [needed, available] = [bytes, card.memory_bytes].map(|bytes| megabytes(bytes as u64));
    let verdict = if fits { String::new() } else { format!(", which does not fit: the card has {available} MB") };
    let text = format!("The plan for {card}\n\n{table}\n{needed} MB of device memory{verdict}");
    output.result(&merged(names, plan), text)
}
