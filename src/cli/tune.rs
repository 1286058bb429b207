//! `gcnn tune`: finds the fastest kernels for one model on this card, and writes them as a table.

use std::path::PathBuf;

use gcnn::Result;
use gcnn::bench::contest::{merged, setting};
use gcnn::bench::tune::{Findings, LaunchContest, Tuner, WholePlan};
use gcnn::bench::{Size, Task, Tuning};
use serde_json::json;

use crate::cli::bench::{describe_setting, positive};
use crate::cli::device::announce;
use crate::cli::output::{Output, grouped};
use crate::cli::progress::Progress;
use crate::cli::subject::SubjectArgs;
use crate::cli::table::{Table, duration, ratio};

const EXAMPLES: &str = "\
A table applies to batches of about the size that it was timed on. Pass it to other commands with --tuning.

Examples:
  gcnn tune --preset gcnn-14 --vocab-size 267735 --batch 32 --length 1024 --out gcnn-14.json
  gcnn tune runs/wiki --task score --batch 1,750 --length 20 --out scoring.json";

/// Time every variant of a model's kernels on this GPU, and keep the fastest
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A preset, or a model's folder [default: small]
    #[arg(value_name = "PRESET|MODEL", conflicts_with = "preset")]
    model: Option<PathBuf>,
    /// Where to write the table
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Sequences in a batch; every one is tuned at every length
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "8", value_parser = positive())]
    batch: Vec<usize>,
    /// Tokens in a sequence
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "256", value_parser = positive())]
    length: Vec<usize>,
    /// What the batches are for
    #[arg(long, value_enum, value_name = "TASK,…", value_delimiter = ',', default_value = "train,score")]
    task: Vec<Task>,
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    device: gcnn::Options,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let sizes = args.batch.iter().flat_map(|&batch| args.length.iter().map(move |&length| Size { batch, length }));
    let sizes: Vec<Size> = sizes.collect();
    sizes.iter().try_for_each(|size| size.check())?;
    let subject = args.subject.resolve(args.model.as_deref())?;
    Tuning::check_destination(&args.out)?;
    let mut tuner = Tuner::new(subject.network()?, &args.device.clone())?;
    let info = tuner.engine.device().clone();
    announce(&info);

    let mut table = Tuning::new(tuner.card.clone());
    let mut all_findings = Vec::new();
    for size in sizes {
        for &task in &args.task {
            let mut bar = None;
            let mut show_round = |round: usize, rounds: usize| {
                if round == 0 {
                    bar = Some(Progress::new("rounds", Some(rounds as u64)));
                }
                bar.iter_mut().for_each(|bar| bar.set(round as u64, title(task, size)));
            };
            let findings = tuner.tune(task, size, &mut show_round)?;
            findings.add_to(&mut table);
            all_findings.push(findings);
        }
    }
    table.save(&args.out)?;

    let record = json!({
        "bench": "tune", "model": subject.name, "shape": subject.config, "vocab_size": subject.vocab_size,
        "out": args.out.to_string_lossy(), "hash": table.hash(), "findings": all_findings,
    });
    let mut sections = vec![describe_setting(&setting(&info))];
    sections.extend(all_findings.iter().map(describe));
    sections.push(format!("wrote {}, whose hash is {}", args.out.display(), table.hash()));
    output.result(&merged(record, setting(&info)), sections.join("\n\n"))
}

fn title(task: Task, Size { batch, length }: Size) -> String {
    let work = match task {
        Task::Train => "training",
        Task::Score => "scoring",
    };
    format!("{work} on {batch} × {length} tokens")
}

fn describe(findings: &Findings) -> String {
    let mut table = Table::new(&["layer", "kernel", "rows", "tried", "formula", "time", "fastest alone", "time"]);
    for LaunchContest { key, layer, contest, .. } in &findings.launches {
        let formula = contest.formula();
        let winner = Some(contest.winner()).filter(|winner| winner.how != formula.how);
        table.push([
            layer.clone(),
            key.kernel.clone(),
            grouped(key.rows).to_string(),
            contest.trials.len().to_string(),
            formula.how.to_string(),
            duration(formula.seconds),
            winner.map(|winner| winner.how.to_string()).unwrap_or_default(),
            winner.map(|winner| duration(winner.seconds)).unwrap_or_default(),
        ]);
    }
    let formula = findings.plans.formula();
    let winner = findings.plans.winner();
    format!(
        "{}\n\n{table}\nA batch takes {} by the formula, and {} by the table ({} as fast), which has {}.",
        title(findings.task, findings.size),
        duration(formula.seconds),
        duration(winner.seconds),
        ratio(formula.seconds / winner.seconds),
        describe_plan(winner.how),
    )
}

fn describe_plan(WholePlan { tuned_launches, fuse_blocks, branches }: WholePlan) -> String {
    let parts = [
        Some(if tuned_launches { "the fastest variants" } else { "the formula's variants" }),
        fuse_blocks.map(|fused| if fused { "fused blocks" } else { "no fused blocks" }),
        branches.map(|everywhere| if everywhere { "branches everywhere" } else { "no branches" }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
