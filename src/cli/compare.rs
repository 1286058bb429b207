//! `gcnn compare`: runs side by side, in one table and one plot.

use std::path::PathBuf;

use gcnn::Result;
use gcnn::train::{Against, Comparison, Row, Status};

use crate::cli::output::{Output, grouped, warn_of};
use crate::cli::table::{Table, abbreviated, duration};

const EXAMPLES: &str = "\
The table has only the settings that differ. Runs that differ only by --seed are one row, with their mean and range.

Examples:
  gcnn compare runs/1 runs/2
  gcnn compare runs/gates/* --out gates.svg
  gcnn compare runs/gcnn runs/lstm --out race.svg --against time";

/// Set runs side by side
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The folders of the runs
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Plot their validation curves
    #[arg(long, value_name = "FILE.svg")]
    out: Option<PathBuf>,
    /// The plot's horizontal axis
    #[arg(long, value_enum, default_value_t, requires = "out")]
    against: Against,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let comparison = Comparison::open(&args.runs)?;
    if let Some(path) = &args.out {
        comparison.plot(path, args.against)?;
    }
    if output.json {
        comparison.rows.iter().try_for_each(|row| output.record(row))?;
    } else {
        output.text(table(&comparison.rows))?;
    }
    output.flush()?;
    warn_of(&comparison.warnings);
    Ok(())
}

pub(crate) fn table(rows: &[Row]) -> String {
    let mut names: Vec<&String> = Vec::new();
    for name in rows.iter().flat_map(|row| row.settings.keys()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let has_seeds = rows.iter().any(|row| row.runs.len() > 1);
    let has_one_vocabulary = !names.iter().any(|name| ["data", "tokenizer", "vocab_size"].contains(&name.as_str()));
    let flags: Vec<String> = names.iter().map(|name| name.replace('_', "-")).collect();
    let figures = ["seeds", "parameters", "multiply-adds", "time", "perplexity", "bits per byte", "range", "status"];
    let headings = ["run"].into_iter().chain(flags.iter().map(String::as_str)).chain(figures);
    let mut table = Table::new(&headings.collect::<Vec<_>>());
    for row in rows {
        let settings = names.iter().map(|&name| row.settings.get(name).map(Row::show));
        let figures = [
            has_seeds.then(|| row.runs.len().to_string()),
            Some(grouped(row.parameters).to_string()),
            row.multiply_adds.map(|count| abbreviated(count as f64)),
            row.seconds.map(duration),
            row.valid_perplexity.filter(|_| has_one_vocabulary).map(|perplexity| format!("{perplexity:.2}")),
            row.bits_per_byte.map(|bits| format!("{bits:.3}")),
            row.spread.map(|[lowest, highest]| format!("{lowest:.3}–{highest:.3}")),
            (row.status != Status::Finished).then(|| format!("{} at step {}", row.status, grouped(row.steps))),
        ];
        let cells = [Some(row.runs[0].clone())].into_iter().chain(settings).chain(figures);
        table.push(cells.map(Option::unwrap_or_default));
    }
    table.to_string()
}
