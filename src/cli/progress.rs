//! Progress on stderr, within 80 columns: a bar on a terminal, and otherwise a plain line now and then.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::output::{grouped, note};

const PLAIN_LINE_INTERVAL: Duration = Duration::from_secs(10);
const COLUMNS: usize = 80;

/// The bar disappears when this is dropped.
pub(super) struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    /// The units that were done before this began.
    first: u64,
    last_plain_line: Instant,
}

impl Progress {
    /// Counts `unit`s, such as "tokens", up to `total` if that is known.
    pub fn new(unit: &'static str, total: Option<u64>) -> Progress {
        let (bar, template) = match total {
            Some(total) => (ProgressBar::new(total), "{msg} {wide_bar}"),
            None => (ProgressBar::no_length(), "{msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is well formed");
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        Progress { bar, unit, first: 0, last_plain_line: Instant::now() }
    }

    /// For work of which `done` units were finished earlier, and so tell nothing of the time left.
    pub fn starting_at(self, done: u64) -> Progress {
        Progress { first: done, ..self }
    }

    /// Moves to `done` units, with `message` beside the count.
    pub fn set(&mut self, done: u64, message: impl Display) {
        self.bar.set_position(done);
        if !self.bar.is_hidden() {
            self.bar.set_message(self.line(done, message));
        } else if self.last_plain_line.elapsed() >= PLAIN_LINE_INTERVAL {
            self.last_plain_line = Instant::now();
            note(self.line(done, message));
        }
    }

    /// The time left goes by the mean speed since the start, pauses included, so it does not jump after one.
    fn line(&self, done: u64, message: impl Display) -> String {
        let mut line = grouped(done).to_string();
        if let Some(total) = self.bar.length() {
            let times_as_long = total.saturating_sub(done) as f64 / done.saturating_sub(self.first).max(1) as f64;
            let left = shown_time(self.bar.elapsed().as_secs_f64() * times_as_long);
            line += &format!("/{} {}, {left:#} left", grouped(total), self.unit);
        } else {
            line += &format!(" {}", self.unit);
        }
        line += &format!(", {message}");
        // What does not fit goes whole, from the end.
        while line.len() >= COLUMNS
            && let Some(last_part) = line.rfind(", ")
        {
            line.truncate(last_part);
        }
        line.trim_end_matches(", ").to_owned()
    }

    /// A line that stays, above the bar.
    pub fn note(&self, text: impl Display) {
        self.bar.suspend(|| note(text));
    }
}

/// An estimate is shown as a second at least, and a century at most. A longer one would overflow when it is rounded.
pub(super) fn shown_time(seconds: f64) -> HumanDuration {
    const A_CENTURY: f64 = 100.0 * 365.0 * 24.0 * 3600.0;
    HumanDuration(Duration::try_from_secs_f64(seconds.clamp(1.0, A_CENTURY)).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_loses_whole_parts_until_it_fits() {
        let message = "loss 10.123, 1.23M tokens/s, 312 TFLOP/s";
        let line = |total| Progress::new("steps", Some(total)).line(total, message);
        assert_eq!(line(1_234_567), format!("1,234,567/1,234,567 steps, 1s left, {message}"));
        assert_eq!(line(1_234_567_890), "1,234,567,890/1,234,567,890 steps, 1s left, loss 10.123, 1.23M tokens/s");
        assert_eq!(Progress::new("bytes", None).line(1000, ""), "1,000 bytes");
    }
}
