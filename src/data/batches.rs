//! Training batches. A batch is a function of the split, the settings, the seed and a [`Cursor`], so a run can start
//! anywhere at no cost. In an epoch, every token is a target exactly once.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batch::{Batch, Lane};
use super::permutation::Permutation;
use super::shard::Split;
use crate::error::{Result, ensure};
use crate::random::derive;

/// What a model sees before a line's first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Each line starts afresh.
    Sentence,
    /// The lines are joined.
    Stream,
    /// What suits the job. Evaluating and generating follow the mode that the model was trained in, and scoring starts
    /// each line afresh. Training needs one of the other two.
    #[serde(skip_deserializing)]
    #[cfg_attr(feature = "cli", value(skip))]
    Auto,
}

impl Mode {
    /// This mode, or `usual` in place of [`Mode::Auto`].
    pub(crate) fn or(self, usual: Mode) -> Mode {
        if self == Mode::Auto { usual } else { self }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Mode::Sentence => "sentence",
            Mode::Stream => "stream",
            Mode::Auto => "auto",
        })
    }
}

/// How a split is cut into segments, and in which order they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Whole lines, shuffled. A line longer than a batch goes in pieces, each after up to `context` unscored rows.
    Sentences { context: usize },
    /// The joined lines in windows, shuffled and without context.
    Windows { window: usize },
    /// The joined lines in contiguous lanes: within an epoch, lane `i` continues lane `i` of the batch before.
    /// The lanes that are missing from an epoch's last batch are the last ones.
    Lanes { window: usize },
}

/// Names a batch. The default is the first batch of the first epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cursor {
    /// The epoch's number, from 0.
    pub epoch: u64,
    /// The batch's number in its epoch, from 0.
    pub index: u64,
    /// In the order of sentences, these say how many of the shuffled lines are done, and how many tokens of the next
    /// one.
    line: u64,
    offset: u64,
}

impl Cursor {
    pub fn start_of(epoch: u64) -> Cursor {
        Cursor { epoch, ..Cursor::default() }
    }
}

/// Up to this many lines are all packed to count an epoch's batches.
const MOST_LINES_COUNTED: u64 = 1 << 17;
/// Of a larger split, this many are packed. Each may cost a read from the disk, and training waits for them.
const LINES_SAMPLED: u64 = 1 << 13;
/// This keeps the shuffles apart from whatever else is derived from a run's seed.
const SHUFFLE_STREAM: u64 = u64::from_le_bytes(*b"shuffles");

pub(crate) struct Batches<'a> {
    split: &'a Split,
    order: Order,
    batch_tokens: u64,
    seed: u64,
}

impl<'a> Batches<'a> {
    /// Batches of at most `batch_tokens` targets. A window longer than that is shortened to it.
    pub fn new(split: &'a Split, order: Order, batch_tokens: usize, seed: u64) -> Result<Batches<'a>> {
        ensure!(batch_tokens > 0, "a batch needs at least one token");
        ensure!(
            !matches!(order, Order::Windows { window: 0 } | Order::Lanes { window: 0 }),
            "a window needs at least one token"
        );
        let batch_tokens = (batch_tokens as u64).min(split.tokens());
        Ok(Batches { split, order, batch_tokens, seed: derive(seed, SHUFFLE_STREAM) })
    }

    /// Replaces `batch` with the one at `cursor`. Returns the next cursor: after an epoch's last batch, the start of
    /// the following epoch.
    pub fn fill(&self, cursor: Cursor, batch: &mut Batch) -> Result<Cursor> {
        batch.clear();
        self.split.check_unchanged()?;
        match self.order {
            Order::Sentences { context } => self.pack_lines(cursor, |line_start, targets| {
                let context = (targets.start - line_start).min(context as u64);
                self.split.push_segment(targets, context, batch)
            }),
            Order::Windows { window } => {
                let grid = self.grid(window);
                let next = grid.after(cursor)?;
                let shuffle = self.shuffle(grid.windows, cursor.epoch);
                let first = cursor.index * grid.per_batch;
                for index in (first..grid.windows).take(grid.per_batch as usize) {
                    self.push_window(grid.window(shuffle.at(index)), batch)?;
                }
                Ok(next)
            }
            Order::Lanes { window } => {
                let grid = self.grid(window);
                let next = grid.after(cursor)?;
                // A lane has `shortest` windows, and the first `longer_lanes` lanes have one more.
                let shortest = grid.windows / grid.per_batch;
                let longer_lanes = grid.windows % grid.per_batch;
                let lanes = if cursor.index < shortest { grid.per_batch } else { longer_lanes };
                for lane in 0..lanes {
                    let lane_start = lane * shortest + lane.min(longer_lanes);
                    let lane = self.push_window(grid.window(lane_start + cursor.index), batch)?;
                    batch.lanes.push(lane);
                }
                Ok(next)
            }
        }
    }

    /// Adds a segment for each document in `window`.
    fn push_window(&self, window: Range<u64>, batch: &mut Batch) -> Result<Lane> {
        let first = batch.segments.len();
        let starts = self.split.document_starts(window.clone())?;
        let starts_afresh = starts.first() == Some(&window.start);
        let mut start = window.start;
        for end in starts.into_iter().skip(starts_afresh.into()).chain([window.end]) {
            self.split.push_segment(start..end, 0, batch)?;
            start = end;
        }
        Ok(Lane { segments: first..batch.segments.len(), starts_afresh })
    }

    /// The number of batches in `epoch`. For sentences it varies a little between epochs, and past 131,072 lines it
    /// is extrapolated from a sample.
    pub fn count(&self, epoch: u64) -> Result<u64> {
        match self.order {
            Order::Windows { window } | Order::Lanes { window } => Ok(self.grid(window).batches()),
            Order::Sentences { .. } => self.count_by_packing(epoch),
        }
    }

    fn count_by_packing(&self, epoch: u64) -> Result<u64> {
        self.split.check_unchanged()?;
        let mut cursor = Cursor::start_of(epoch);
        let mut batches = 0u64;
        let mut tokens = 0u64;
        let lines = if self.split.lines() > MOST_LINES_COUNTED { LINES_SAMPLED } else { MOST_LINES_COUNTED };
        while cursor.epoch == epoch && cursor.line < lines {
            batches += 1;
            cursor = self.pack_lines(cursor, |_, targets| {
                tokens += targets.end - targets.start;
                Ok(())
            })?;
        }
        Ok((u128::from(batches) * u128::from(self.split.tokens())).div_ceil(u128::from(tokens)) as u64)
    }

    /// Calls `emit` with the start of the line and the targets, for each segment of the batch at `cursor`.
    fn pack_lines(&self, mut cursor: Cursor, mut emit: impl FnMut(u64, Range<u64>) -> Result<()>) -> Result<Cursor> {
        let lines = self.split.lines();
        ensure!(cursor.line < lines, "{OUTSIDE}");
        let shuffle = self.shuffle(lines, cursor.epoch);
        let mut room = self.batch_tokens;
        while room > 0 && cursor.line < lines {
            let line = self.split.line(shuffle.at(cursor.line))?;
            let length = line.end - line.start;
            ensure!(cursor.offset < length, "{OUTSIDE}");
            let left = length - cursor.offset;
            // A line that fits a batch of its own is not divided.
            if left > room && length <= self.batch_tokens {
                break;
            }
            let first = line.start + cursor.offset;
            let taken = left.min(room);
            emit(line.start, first..first + taken)?;
            room -= taken;
            cursor.offset += taken;
            if taken == left {
                cursor.line += 1;
                cursor.offset = 0;
            }
        }
        cursor.index = cursor.index.saturating_add(1);
        Ok(if cursor.line < lines { cursor } else { Cursor::start_of(cursor.epoch.wrapping_add(1)) })
    }

    fn shuffle(&self, length: u64, epoch: u64) -> Permutation {
        Permutation::new(length, derive(self.seed, epoch))
    }

    fn grid(&self, window: usize) -> Grid {
        let tokens = self.split.tokens();
        let window = (window as u64).min(self.batch_tokens);
        let windows = tokens.div_ceil(window);
        let per_batch = if tokens == self.batch_tokens { windows } else { self.batch_tokens / window };
        Grid { tokens, window, windows, per_batch }
    }
}

const OUTSIDE: &str = "the saved position lies outside the training data";

/// The joined lines, cut into windows of which only the last may be short.
struct Grid {
    tokens: u64,
    window: u64,
    windows: u64,
    per_batch: u64,
}

impl Grid {
    fn window(&self, index: u64) -> Range<u64> {
        index * self.window..self.tokens.min((index + 1) * self.window)
    }

    fn batches(&self) -> u64 {
        self.windows.div_ceil(self.per_batch)
    }

    fn after(&self, cursor: Cursor) -> Result<Cursor> {
        ensure!(cursor.index < self.batches(), "{OUTSIDE}");
        let index = cursor.index + 1;
        Ok(if index < self.batches() {
            Cursor { index, ..cursor }
        } else {
            Cursor::start_of(cursor.epoch.wrapping_add(1))
        })
    }
}

#[cfg(test)]
mod tests;
