//! `gcnn bench compare`: two builds on the same benchmark, or two files of records.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gcnn::bench::Verdict;
use gcnn::bench::compare::{Difference, Side, compare};
use gcnn::{Error, Result};
use serde_json::{Value, json};

use super::positive;
use super::record::{describe_setting, parse_records, plain, read_records};
use crate::cli::output::{Output, note};
use crate::cli::table::{Table, duration, durations, ratio};

const EXAMPLES: &str = "\
Examples:
  gcnn bench compare ./gcnn-before target/release/gcnn -- kernel conv --pass forward,dgrad,wgrad
  gcnn bench compare ./gcnn-before target/release/gcnn -- train --preset gcnn-14 --batch 32 --length 1024
  gcnn bench compare before.jsonl after.jsonl";

/// What two builds must share for their times to compare.
const SETTING_KEYS: [&str; 5] = ["device_name", "precision", "kernels", "threads", "driver"];

/// Compare two builds or two files of records, and mark the differences that exceed their intervals
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A gcnn program or, without a benchmark to run, a file of the records that `bench --json` printed
    old: PathBuf,
    /// The same for the other build
    new: PathBuf,
    /// How often each program runs the benchmark; they take turns
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = positive(), requires = "benchmark")]
    rounds: usize,
    /// What follows `gcnn bench`
    #[arg(last = true, value_name = "BENCHMARK")]
    benchmark: Vec<OsString>,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let builds = [&args.old, &args.new];
    let mut records = [Vec::new(), Vec::new()];
    if args.benchmark.is_empty() {
        records = [read_records(&args.old)?, read_records(&args.new)?];
    } else {
        for round in 0..args.rounds {
            note(format_args!("round {} of {}", round + 1, args.rounds));
            // Each goes first in every other round, so that a card that warms up favours neither.
            for side in [round % 2, 1 - round % 2] {
                records[side].extend(run_benchmark(builds[side], &args.benchmark)?);
            }
        }
    }

    let [old, new] = &records;
    for key in SETTING_KEYS.into_iter().filter(|&key| old[0][key] != new[0][key]) {
        note(format_args!("warning: the {key} differs: {} and {}", old[0][key], new[0][key]));
    }
    let differences = compare(old, new);
    if !output.json {
        let [old, new] = [&old[0], &new[0]].map(describe_setting);
        return output.text(format_args!("old: {old}\nnew: {new}\n\n{}", table(&differences)));
    }
    for difference in differences {
        let mut record = json!(difference);
        record["bench"] = "compare".into();
        record["old_commit"] = old[0]["commit"].clone();
        record["new_commit"] = new[0]["commit"].clone();
        output.record(&record)?;
    }
    Ok(())
}

fn run_benchmark(program: &Path, benchmark: &[OsString]) -> Result<Vec<Value>> {
    let mut command = Command::new(program);
    command.arg("bench").args(benchmark).stdin(Stdio::null());
    if !benchmark.contains(&"--json".into()) {
        command.arg("--json");
    }
    let finished = command.output().map_err(Error::io(program))?;
    if !finished.status.success() {
        let said = String::from_utf8_lossy(&finished.stderr);
        return Err(Error::file(program, format!("failed ({}):\n{}", finished.status, said.trim_end())));
    }
    parse_records(program, &finished.stdout[..])
}

fn table(differences: &[Difference]) -> Table {
    let mut table = Table::new(&["case", "old", "interval", "new", "interval", "new / old", "interval", "verdict"]);
    for Difference { case, old, new, ratio: change, interval, verdict } in differences {
        let words = case.iter().filter(|(key, _)| *key != "shape").map(|(key, value)| match value {
            Value::String(_) => plain(value),
            _ => format!("{key} {value}"),
        });
        let time = |side: &Option<Side>| side.as_ref().map(|side| duration(side.seconds));
        let range = |side: &Option<Side>| side.as_ref()?.interval.map(durations);
        let ratios = interval.map(|[low, high]| format!("{low:.2}–{high:.2}"));
        let mark = match verdict {
            Verdict::Faster => "FASTER",
            Verdict::Slower => "SLOWER",
            Verdict::Same => "no difference",
            Verdict::Unknown if change.is_some() => "no interval to judge by",
            Verdict::Unknown => "timed on one side",
        };
        let name = words.collect::<Vec<_>>().join(", ");
        let cells =
            [Some(name), time(old), range(old), time(new), range(new), change.map(ratio), ratios, Some(mark.into())];
        table.push(cells.map(Option::unwrap_or_default));
    }
    table
}
