//! The batches that are being scored, so that the host can build the next while the device works on one.

use std::collections::VecDeque;
use std::ops::Range;

use super::layout::Layout;
use super::runner::{Runner, SCORING_MAILBOXES};
use crate::backend::PendingScores;
use crate::data::{Batch, NO_TARGET};
use crate::error::Result;

/// Whoever started a batch may never come back for it, and another thread may need its mailbox first. So results are
/// handed over through a [`PendingScores`], by whichever call needs the oldest batch out of the way.
#[derive(Default)]
pub struct ScoringQueue(VecDeque<Started>);

struct Started {
    mailbox: usize,
    /// The rows of the layout that have a target.
    scored_rows: Vec<Range<usize>>,
    scores: PendingScores,
}

impl ScoringQueue {
    /// This prefers the first, so that a caller who waits for each batch needs only that mailbox's graphs.
    pub fn free_mailbox(&mut self, runner: &mut Runner) -> Result<usize> {
        if self.0.len() == SCORING_MAILBOXES.len() {
            self.deliver_oldest(runner)?;
        }
        let is_free = |mailbox: &usize| self.0.iter().all(|started| started.mailbox != *mailbox);
        Ok(SCORING_MAILBOXES.into_iter().find(is_free).expect("one has just been freed"))
    }

    pub fn push(&mut self, mailbox: usize, batch: &Batch, layout: &Layout) -> PendingScores {
        let scores = PendingScores::default();
        self.0.push_back(Started { mailbox, scored_rows: scored_rows(batch, layout), scores: scores.clone() });
        scores
    }

    pub fn wait_for(&mut self, scores: &PendingScores, runner: &mut Runner) -> Result<()> {
        while !scores.is_ready() {
            self.deliver_oldest(runner)?;
        }
        Ok(())
    }

    /// A batch that fails stays in the queue, so that everyone who waits for it gets the error.
    fn deliver_oldest(&mut self, runner: &mut Runner) -> Result<()> {
        let oldest = self.0.front().expect("scores go back to the backend that started them");
        let by_row: &[f32] = bytemuck::cast_slice(runner.result(oldest.mailbox)?);
        let mut logprobs = Vec::with_capacity(oldest.scored_rows.iter().map(Range::len).sum());
        for rows in &oldest.scored_rows {
            logprobs.extend_from_slice(&by_row[rows.clone()]);
        }
        oldest.scores.set(logprobs);
        self.0.pop_front();
        Ok(())
    }
}

fn scored_rows(batch: &Batch, layout: &Layout) -> Vec<Range<usize>> {
    let mut scored = Vec::new();
    for (batch_rows, mut row) in layout.runs(batch) {
        if layout.targets == layout.tokens {
            scored.push(row..row + batch_rows.len());
            continue;
        }
        for alike in batch.targets[batch_rows].chunk_by(|a, b| (*a == NO_TARGET) == (*b == NO_TARGET)) {
            if alike[0] != NO_TARGET {
                scored.push(row..row + alike.len());
            }
            row += alike.len();
        }
    }
    scored
}
