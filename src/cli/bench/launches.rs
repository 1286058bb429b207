//! The table of a batch's launches, for `--profile` and `--plan`.

use gcnn::bench::{KernelTime, Pass, Work};

use crate::cli::output::grouped;
use crate::cli::table::{Table, duration, ratio, rounded};

/// Launches of one kernel in one pass.
#[derive(Default)]
struct Group {
    launches: usize,
    work: Work,
    seconds: f64,
}

impl Group {
    fn add(&mut self, launch: &KernelTime) {
        self.launches += 1;
        self.work += launch.work;
        self.seconds += launch.seconds;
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
            ]);
        }
        cells
    }
}

/// With times, the slowest kernel comes first; without, they are in the order of their first launch.
pub(super) fn profile_table(launches: &[KernelTime], total_seconds: Option<f64>) -> Table {
    let mut groups: Vec<((&str, Pass), Group)> = Vec::new();
    let mut total = Group::default();
    for launch in launches {
        let key = (launch.kernel.as_str(), launch.pass);
        let index = groups.iter().position(|group| group.0 == key).unwrap_or_else(|| {
            groups.push((key, Group::default()));
            groups.len() - 1
        });
        groups[index].1.add(launch);
        total.add(launch);
    }
    groups.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let mut headings = vec!["kernel", "pass", "launches", "GFLOP needed", "issued", "ratio", "MB needed", "issued"];
    if total_seconds.is_some() {
        headings.extend(["time", "share", "TFLOP/s", "GB/s"]);
    }
    let mut table = Table::new(&headings);
    for ((kernel, pass), group) in groups {
        table.push(group.row(kernel, &pass.to_string(), total_seconds));
    }
    table.push(total.row("all", "", total_seconds));
    table
}

pub(super) fn megabytes(bytes: u64) -> String {
    rounded(bytes as f64 / 1e6)
}
