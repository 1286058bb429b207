//! Progress on stderr: a bar on a terminal, and otherwise a plain line now and then.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::output::{grouped, note};

const PLAIN_LINE_INTERVAL: Duration = Duration::from_secs(10);

/// The bar disappears when this is dropped.
pub(super) struct Progress {
    bar: ProgressBar,
    last_plain_line: Instant,
}

impl Progress {
    /// Counts `unit`s, such as "tokens", up to `total` if that is known.
    pub fn new(unit: &str, total: Option<u64>) -> Progress {
        let (bar, template) = match total {
            Some(total) => {
                (ProgressBar::new(total), "{bar:10} {human_pos}/{human_len} {prefix}, {eta} left  {wide_msg}")
            }
            None => (ProgressBar::no_length(), "{spinner} {human_pos} {prefix}  {wide_msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is well formed");
        let bar = bar.with_style(style).with_prefix(unit.to_owned()).with_finish(ProgressFinish::AndClear);
        Progress { bar, last_plain_line: Instant::now() }
    }

    /// For work of which `done` units were finished earlier, and so tell nothing of the time left.
    pub fn starting_at(self, done: u64) -> Progress {
        self.bar.set_position(done);
        self.bar.reset_eta();
        self
    }

    /// Moves to `done` units, with `message` beside the count.
    pub fn set(&mut self, done: u64, message: impl Display) {
        self.bar.set_position(done);
        if !self.bar.is_hidden() {
            self.bar.set_message(message.to_string());
        } else if self.last_plain_line.elapsed() >= PLAIN_LINE_INTERVAL {
            self.last_plain_line = Instant::now();
            let total = self.bar.length().map(|total| format!("/{}", grouped(total))).unwrap_or_default();
            let left =
                self.bar.length().map(|_| format!(", {:#} left", HumanDuration(self.bar.eta()))).unwrap_or_default();
            note(format!("{}{total} {}{left}  {message}", grouped(done), self.bar.prefix()).trim_end());
        }
    }

    /// A line that stays, above the bar.
    pub fn note(&self, text: impl Display) {
        self.bar.suspend(|| note(text));
    }
}
