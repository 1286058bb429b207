//! Results on stdout, as text or as JSON Lines, and notes on stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::path::Path;

use gcnn::{Error, Result};
use serde::Serialize;

const NAME: &str = "standard output";

/// Buffered stdout. It is flushed when a command returns; a command that goes on working after a result calls
/// [`Output::flush`] itself.
pub(super) struct Output {
    /// Whether `--json` was given.
    pub json: bool,
    stdout: BufWriter<Stdout>,
    is_terminal: bool,
}

impl Output {
    pub fn new(json: bool) -> Output {
        Output { json, stdout: BufWriter::new(io::stdout()), is_terminal: io::stdout().is_terminal() }
    }

    /// One result: `record` under `--json`, and otherwise `text`.
    pub fn result(&mut self, record: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { self.record(record) } else { self.line(text) }
    }

    /// One line of JSON.
    pub fn record(&mut self, record: &impl Serialize) -> Result<()> {
        if self.is_terminal {
            return self.line(serde_json::to_string(record).map_err(|error| failed(error.into()))?);
        }
        serde_json::to_writer(&mut self.stdout, record).map_err(|error| failed(error.into()))?;
        self.line("")
    }

    pub fn line(&mut self, text: impl Display) -> Result<()> {
        self.text(format_args!("{text}\n"))
    }

    /// Text that does not end its line.
    pub fn text(&mut self, text: impl Display) -> Result<()> {
        if self.is_terminal {
            return self.stdout.write_all(harmless(text).as_bytes()).map_err(failed);
        }
        write!(self.stdout, "{text}").map_err(failed)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.stdout.flush().map_err(failed)
    }
}

fn failed(cause: io::Error) -> Error {
    Error::io(Path::new(NAME))(cause)
}

/// Whether the reader of stdout has had enough, as `head` does. That is no failure.
pub(super) fn is_closed_pipe(error: &Error) -> bool {
    matches!(error, Error::Io { path, cause, .. } if path == Path::new(NAME) && cause.kind() == io::ErrorKind::BrokenPipe)
}

/// A line on stderr. Unlike `eprintln!`, it does not panic if nobody is reading.
pub(super) fn note(text: impl Display) {
    let _ = io::stderr().write_all(harmless(format_args!("{text}\n")).as_bytes());
}

pub(super) fn warn_of(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

/// `text` with its control characters written out, so that a corpus cannot steer the terminal. JSON stays valid.
fn harmless(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// `1234567` as `1,234,567`.
pub(super) fn grouped(count: impl TryInto<u64>) -> indicatif::HumanCount {
    indicatif::HumanCount(count.try_into().unwrap_or(u64::MAX))
}
