//! `gcnn bench report`, and the tables and plots that every benchmark ends with.

use std::fs;
use std::path::{Path, PathBuf};

use gcnn::bench::{Lead, Verdict};
use gcnn::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use super::launches::{megabytes, profile_table};
use super::plots;
use super::record::{
    describe_contender, describe_setting, describe_sizes, distinct, interval, joined, plain, read_records,
};
use crate::cli::output::Output;
use crate::cli::table::{Table, duration, durations, ratio, rounded};

/// Show saved records as tables, and draw their plots again
#[derive(clap::Args)]
pub(super) struct Args {
    /// Records that a benchmark printed with --json, or wrote with --out
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Write the tables as report.md, and the plots as latency.svg and roofline.svg
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let records = args.files.iter().map(|file| read_records(file)).collect::<Result<Vec<_>>>()?.concat();
    if let Some(folder) = &args.out {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
    }
    if output.json {
        records.iter().try_for_each(|record| output.record(record))?;
    }
    deliver(&records, "report", args.out.as_deref(), output)
}

/// Prints the tables unless the output is JSON. The `folder` gets them as `NAME.md`, with the plots that have points.
pub(super) fn deliver(records: &[Value], name: &str, folder: Option<&Path>, output: &mut Output) -> Result<()> {
    let text = tables(records);
    if !output.json {
        output.line(&text).and_then(|()| output.flush())?;
    }
    let Some(folder) = folder else { return Ok(()) };
    let path = folder.join(format!("{name}.md"));
    fs::write(&path, text + "\n").map_err(Error::io(&path))?;
    let charts = [("latency.svg", plots::latency(records)), ("roofline.svg", plots::roofline(records))];
    let mut drawn = charts.into_iter().filter(|(_, chart)| !chart.curves.is_empty());
    drawn.try_for_each(|(file, chart)| chart.save(&folder.join(file)))
}

fn tables(records: &[Value]) -> String {
    let mut parts = vec![joined(distinct(records.iter().map(describe_setting)), "\n") + "\n"];
    for heading in distinct(records.iter().map(title)) {
        parts.push(format!("{heading}\n\n{}", table(records.iter().filter(|record| title(record) == heading))));
    }
    for record in records.iter().filter(|record| record["profile"].is_array()) {
        let table = profile_table(&record["profile"], Deserialize::deserialize(&record["peak"]).ok());
        parts.push(format!("{}, {}: the kernels\n\n{table}", title(record), subject(record)));
    }
    let failed = records.iter().flat_map(|record| {
        let forms = record["forms"].as_array().into_iter().flatten().filter(|form| !form["failure"].is_null());
        forms.map(|form| {
            format!("{} was not timed on {}: {}", plain(&form["form"]), subject(record), plain(&form["failure"]))
        })
    });
    let has_paper = records.iter().any(|record| record["paper"].is_object());
    let paper = has_paper
        .then(|| "The paper's figures are tokens/s from its Table 4, on hardware that it does not name.".into());
    parts.push(joined(failed.chain(paper), "\n"));
    parts.join("\n").trim_end().to_owned()
}

fn title(record: &Value) -> String {
    match (&*plain(&record["bench"]), &*plain(&record["case"])) {
        ("train", _) => "Training".into(),
        ("score", _) => "Scoring".into(),
        ("kernel", _) => format!("The kernel {}", plain(&record["kernel"])),
        (_, "throughput") => "Throughput".into(),
        (_, "responsiveness") => "Responsiveness".into(),
        (_, "sentence") => "One sentence".into(),
        (_, "token") => "One generated token".into(),
        _ => "Latency by size".into(),
    }
}

fn subject(record: &Value) -> String {
    let [model, pass, optimizer] = ["model", "pass", "optimizer"].map(|key| plain(&record[key]));
    joined([model, pass, describe_sizes(&[record]), optimizer], ", ")
}

fn table<'a>(records: impl Iterator<Item = &'a Value>) -> Table {
    let mut table = Table::new(&[
        "work",
        "by",
        "time",
        "95% interval",
        "99th percentile",
        "pipelined",
        "tokens/s",
        "TFLOP/s",
        "GB/s",
        "of peak",
        "MB",
        "error",
        "lead",
        "paper, CPU",
        "paper, GPU",
    ]);
    for record in records {
        let number = |key: &str| record[key].as_f64();
        let is_kernel = record["bench"] == "kernel";
        let wrong = if record["ok"] == false { " WRONG" } else { "" };
        let leads = record["leads"].as_array().into_iter().flatten().filter_map(describe_lead);
        let cells = [
            Some(subject(record)),
            Some(describe_contender(record)),
            number("seconds").map(duration),
            interval(record).map(durations),
            number("p99_seconds").filter(|_| record["bench"] == "latency").map(duration),
            number("pipelined_seconds").map(duration),
            number("tokens_per_second").map(rounded),
            number("tflops").filter(|_| record["bench"] != "latency").map(rounded),
            number("gbps").map(rounded),
            number("share_of_peak").map(|share| format!("{:.0}% of {}", 100.0 * share, plain(&record["bound"]))),
            record["peak_bytes"].as_u64().filter(|_| !is_kernel && record["bench"] != "latency").map(megabytes),
            number("error").filter(|_| is_kernel).map(|error| format!("{error:.0e}{wrong}")),
            Some(joined(leads, "; ")),
            Some(plain(&record["paper"]["cpu"])),
            Some(plain(&record["paper"]["gpu"])),
        ];
        table.push(cells.map(Option::unwrap_or_default));
    }
    table
}

fn describe_lead(lead: &Value) -> Option<String> {
    let Lead { ratio: factor, interval, verdict } = Lead::deserialize(lead).ok()?;
    let (over, [low, high]) = (plain(&lead["over"]), interval.unwrap_or_default());
    Some(match verdict {
        Verdict::Faster | Verdict::Slower => format!("{} ({low:.2}–{high:.2}) over {over}", ratio(factor)),
        Verdict::Same => format!("no lead ({low:.2}–{high:.2}) over {over}"),
        Verdict::Unknown => format!("too few runs to compare with {over}"),
    })
}
