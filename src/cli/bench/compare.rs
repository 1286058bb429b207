//! `gcnn bench compare`: two builds on the same benchmark.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use encoding_rs_io::DecodeReaderBytes;
use gcnn::bench::compare::{Difference, Side, Verdict, compare, seconds};
use gcnn::{Error, Result};
use serde_json::{Value, json};

use super::positive;
use crate::cli::output::{Output, note};
use crate::cli::table::{Table, duration, ratio};

const EXAMPLES: &str = "\
Examples:
  gcnn bench compare ./gcnn-before target/release/gcnn -- kernel conv --pass forward,dgrad,wgrad
  gcnn bench compare ./gcnn-before target/release/gcnn -- train --preset gcnn-14 --batch 32 --length 1024
  gcnn bench compare before.jsonl after.jsonl";

/// What two builds must share for their times to compare.
const SETTING_KEYS: [&str; 5] = ["device_name", "precision", "kernels", "threads", "driver"];

/// Compare two builds, and mark the differences that exceed the spread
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
        let [old, new] = [&old[0], &new[0]].map(describe_build);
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

fn read_records(path: &Path) -> Result<Vec<Value>> {
    parse_records(path, DecodeReaderBytes::new(File::open(path).map_err(Error::io(path))?))
}

/// Returns at least one record.
fn parse_records(source: &Path, json: impl Read) -> Result<Vec<Value>> {
    let values = serde_json::Deserializer::from_reader(BufReader::new(json)).into_iter();
    let mut records: Vec<Value> = values.collect::<Result<_, _>>().map_err(|cause| {
        Error::file(source, format!("does not hold a benchmark's records ({cause}); a program needs `-- BENCHMARK`"))
    })?;
    records.retain(|record| seconds(record).is_some());
    if records.is_empty() { Err(Error::file(source, "gave no record that holds a time")) } else { Ok(records) }
}

/// A JSON value as text, with no quotes around a string and no control characters in it.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.replace(char::is_control, " "))
}

fn describe_build(record: &Value) -> String {
    let commit = if record["commit"].is_null() { "unknown".into() } else { plain(&record["commit"]) };
    format!("commit {commit}, on {}", plain(&record["device_name"]))
}

fn table(differences: &[Difference]) -> Table {
    let mut table = Table::new(&["case", "old", "spread", "new", "spread", "new / old", "verdict"]);
    for Difference { case, old, new, ratio: change, verdict } in differences {
        let words = case.iter().filter(|(key, _)| *key != "shape").map(|(key, value)| match value {
            Value::String(_) => plain(value),
            _ => format!("{key} {value}"),
        });
        let time = |side: &Option<Side>| side.as_ref().map(|side| duration(side.seconds));
        let spread = |side: &Option<Side>| Some(format!("{:.1}%", 100.0 * side.as_ref()?.spread?));
        let mark = match verdict {
            Verdict::Faster => "FASTER",
            Verdict::Slower => "SLOWER",
            Verdict::Same => "within the spread",
            Verdict::Unknown if change.is_some() => "no spread to judge by",
            Verdict::Unknown => "timed by one build",
        };
        let name = words.collect::<Vec<_>>().join(", ");
        let cells = [Some(name), time(old), spread(old), time(new), spread(new), change.map(ratio), Some(mark.into())];
        table.push(cells.map(Option::unwrap_or_default));
    }
    table
}
