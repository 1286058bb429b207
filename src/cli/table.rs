//! Tables that line up on a terminal and are also Markdown, and the numbers in them.

use std::fmt;

use crate::cli::output::grouped;

/// The first column is aligned left and the others right. A column without any content is left out.
pub(super) struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Table {
        let mut table = Table { rows: Vec::new() };
        table.push(headings.iter().copied());
        table
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let escaped = |cell: &str| cell.replace('|', "\\|").replace(char::is_control, " ");
        self.rows.push(cells.into_iter().map(|cell| escaped(cell.as_ref())).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = (0..self.rows[0].len()).filter(|&column| self.rows[1..].iter().any(|row| !row[column].is_empty()));
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let columns: Vec<(usize, usize)> = used.map(|column| (column, width(column))).collect();
        for (index, row) in self.rows.iter().enumerate() {
            for &(column, width) in &columns {
                let cell = &row[column];
                if column == 0 { write!(f, "| {cell:width$} ") } else { write!(f, "| {cell:>width$} ") }?;
            }
            writeln!(f, "|")?;
            if index == 0 {
                for &(column, width) in &columns {
                    write!(f, "|{}{}", "-".repeat(width + 1), if column == 0 { '-' } else { ':' })?;
                }
                writeln!(f, "|")?;
            }
        }
        Ok(())
    }
}

/// To three significant digits, or as a whole number if that has more.
pub(super) fn rounded(value: f64) -> String {
    if value >= 99.95 {
        return grouped(value.round() as u64).to_string();
    }
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).min(6.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

/// To three significant digits, with k, M or B.
pub(super) fn abbreviated(value: f64) -> String {
    let units = [(1e9, "B"), (1e6, "M"), (1e3, "k")];
    let unit = units.into_iter().find(|(size, _)| value >= 0.9995 * size);
    unit.map_or(format!("{value:.0}"), |(size, letter)| format!("{}{letter}", rounded(value / size)))
}

pub(super) fn duration(seconds: f64) -> String {
    let (scale, unit) = unit_for(seconds);
    format!("{} {unit}", rounded(seconds * scale))
}

/// A range of times, in one unit.
pub(super) fn durations([low, high]: [f64; 2]) -> String {
    format!("{}–{}", rounded(low * unit_for(high).0), duration(high))
}

fn unit_for(seconds: f64) -> (f64, &'static str) {
    match seconds {
        1.0.. => (1.0, "s"),
        1e-3.. => (1e3, "ms"),
        _ => (1e6, "µs"),
    }
}

pub(super) fn ratio(value: f64) -> String {
    format!("{value:.2}×")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_lines_up_and_drops_its_empty_columns() {
        let mut table = Table::new(&["model", "peer", "t"]);
        table.push(["a|b", "", "1 µs"]);
        assert_eq!(table.to_string(), "| model |    t |\n|-------|-----:|\n| a\\|b  | 1 µs |\n");
    }

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!(
            [0.0, 0.01234, 1.234, 12.34, 99.99, 12345.6].map(rounded),
            ["0", "0.0123", "1.23", "12.3", "100", "12,346"]
        );
        assert_eq!([1.5e-4, 0.0123, 20.0].map(duration), ["150 µs", "12.3 ms", "20.0 s"]);
    }
}
