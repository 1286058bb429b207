//! The table of a batch's launches, for `--profile` and `--plan`.

use gcnn::bench::{Peak, Work};
use serde::Deserialize;
use serde_json::Value;

use super::record::{distinct, plain};
use crate::cli::output::grouped;
use crate::cli::table::{Table, duration, ratio, rounded};

/// Some launches together.
#[derive(Default)]
struct Group {
    launches: usize,
    work: Work,
    seconds: f64,
    /// The time that they would take at the device's peak.
    least_seconds: f64,
}

impl Group {
    fn of<'a>(launches: impl Iterator<Item = &'a Value>, peak: Option<Peak>) -> Group {
        let mut group = Group::default();
        for launch in launches {
            let work = Work::deserialize(launch).unwrap_or_default();
            group.launches += 1;
            group.work += work;
            group.seconds += launch["seconds"].as_f64().unwrap_or_default();
            group.least_seconds += peak.map_or(0.0, |peak| peak.least_seconds(work.flops, work.bytes));
        }
        group
    }

    fn row(&self, kernel: &str, pass: &str, total_seconds: Option<f64>) -> Vec<String> {
        let Work { flops, issued_flops, bytes, issued_bytes } = self.work;
        let unless_zero = |needed: u64, cell: String| if needed > 0 { cell } else { String::new() };
        let mut cells = vec![kernel.to_owned(), pass.to_owned(), grouped(self.launches).to_string()];
        cells.extend([flops, issued_flops].map(|flops| unless_zero(flops, rounded(flops as f64 / 1e9))));
        cells.push(unless_zero(flops, ratio(issued_flops as f64 / flops as f64)));
        cells.extend([bytes, issued_bytes].map(|bytes| unless_zero(bytes, megabytes(bytes))));
        if let Some(total) = total_seconds {
            cells.extend([
                duration(self.seconds),
                format!("{:.1}%", 100.0 * self.seconds / total),
                unless_zero(flops, rounded(flops as f64 / self.seconds / 1e12)),
                unless_zero(bytes, rounded(bytes as f64 / self.seconds / 1e9)),
                format!("{:.0}%", 100.0 * self.least_seconds / self.seconds),
            ]);
        }
        cells
    }
}

/// One row for each kernel and pass. With a `peak` they have times, and the slowest comes first.
pub(super) fn profile_table(launches: &Value, peak: Option<Peak>) -> Table {
    let launches = || launches.as_array().into_iter().flatten();
    let key = |launch: &Value| ["kernel", "pass"].map(|key| plain(&launch[key]));
    let group = |name| (Group::of(launches().filter(|launch| key(launch) == name), peak), name);
    let mut groups: Vec<_> = distinct(launches().map(key)).into_iter().map(group).collect();
    groups.sort_by(|a, b| b.0.seconds.total_cmp(&a.0.seconds));
    let mut headings = vec!["kernel", "pass", "launches", "GFLOP needed", "issued", "ratio", "MB needed", "issued"];
    if peak.is_some() {
        headings.extend(["time", "share", "TFLOP/s", "GB/s", "of peak"]);
    }
    let total = Group::of(launches(), peak);
    let total_seconds = peak.map(|_| total.seconds);
    let mut table = Table::new(&headings);
    for (group, [kernel, pass]) in groups {
        table.push(group.row(&kernel, &pass, total_seconds));
    }
    table.push(total.row("all", "", total_seconds));
    table
}

pub(super) fn megabytes(bytes: u64) -> String {
    rounded(bytes as f64 / 1e6)
}
