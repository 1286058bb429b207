//! Packs lines of any length into batches of a bounded size, and scores them.

use std::ops::Range;
use std::slice;

use crate::backend::{Carried, MAX_BATCH_ROWS, PendingScores};
use crate::data::{Batch, Mode, NO_TARGET, Segment, Vocabulary};
use crate::error::{Result, ensure};
use crate::model::Model;

/// Just under one wave of fused bottleneck blocks on an H100.
pub(super) const DEFAULT_BATCH_TOKENS: usize = 16_000;

/// How text is scored. Start from `Scoring::default()`, which is sentence mode, and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scoring {
    /// Whether each line starts afresh.
    pub mode: Mode,
    /// The most tokens that are computed at once. It bounds memory, and changes scores only by rounding.
    pub batch_tokens: usize,
}

impl Default for Scoring {
    fn default() -> Scoring {
        Scoring { mode: Mode::Sentence, batch_tokens: DEFAULT_BATCH_TOKENS }
    }
}

impl Scoring {
    pub(crate) fn check(&self) -> Result<()> {
        let tokens = self.batch_tokens;
        ensure!((1..=MAX_BATCH_ROWS).contains(&tokens), "a batch holds 1 to {MAX_BATCH_ROWS} tokens, not {tokens}");
        Ok(())
    }
}

/// A batch is either whole sentences, which need no state and so take the backends' fast path, or one piece of a
/// longer sequence, which starts from the state that the piece before it left.
pub(super) struct Packer<'a> {
    model: &'a Model,
    scoring: Scoring,
    context: Option<usize>,
    batch: Batch,
    carried: Option<Carried>,
    /// The batch that a GPU works on while the next is built.
    running: Option<PendingScores>,
    /// Those of the batches that have run, in order. The owner takes them out.
    pub logprobs: Vec<f32>,
}

impl<'a> Packer<'a> {
    pub fn new(model: &'a Model, scoring: &Scoring) -> Result<Packer<'a>> {
        scoring.check()?;
        let context = model.lock().network().context();
        Ok(Packer {
            model,
            scoring: *scoring,
            context,
            batch: Batch::new(),
            carried: None,
            running: None,
            logprobs: Vec::new(),
        })
    }

    /// Adds a line that ends with `</s>`, of which the `scored` tokens are targets. Full batches start at once.
    pub fn push(&mut self, line: &[u32], scored: Range<usize>) -> Result<()> {
        if self.scoring.mode == Mode::Stream {
            return self.append(line, 0..line.len(), &scored);
        }
        if scored.is_empty() {
            return Ok(());
        }
        // What lies before the first target's context changes nothing.
        let rows = self.context.map_or(0, |context| scored.start.saturating_sub(context - 1))..scored.end;
        if rows.len() > self.room() {
            self.end_batch()?;
        }
        self.append(line, rows, &scored)?;
        if self.carried.is_some() { self.end_batch() } else { Ok(()) }
    }

    /// Runs what has been pushed, and waits for it.
    pub fn flush(&mut self) -> Result<()> {
        self.end_batch()?;
        self.finish_running()
    }

    fn end_batch(&mut self) -> Result<()> {
        self.run(self.scoring.mode == Mode::Stream)
    }

    fn append(&mut self, line: &[u32], mut rows: Range<usize>, scored: &Range<usize>) -> Result<()> {
        while !rows.is_empty() {
            if self.room() == 0 {
                self.run(true)?;
            }
            let piece = rows.start..rows.end.min(rows.start + self.room());
            rows.start = piece.end;
            let Batch { inputs, targets, segments } = &mut self.batch;
            let first = inputs.len();
            inputs.extend(piece.clone().map(|row| if row == 0 { Vocabulary::EOS } else { line[row - 1] }));
            targets.extend(piece.map(|row| if scored.contains(&row) { line[row] } else { NO_TARGET }));
            match segments.last_mut() {
                Some(segment) if self.scoring.mode == Mode::Stream => segment.rows.end = inputs.len(),
                _ => segments.push(Segment { rows: first..inputs.len(), position: 0 }),
            }
        }
        Ok(())
    }

    /// `goes_on` says that the next batch continues this one's sequence.
    fn run(&mut self, goes_on: bool) -> Result<()> {
        if self.batch.rows() > 0 {
            let states = if goes_on || self.carried.is_some() { slice::from_mut(&mut self.carried) } else { &mut [] };
            let started = self.model.lock().start_scoring(&self.batch, states)?;
            self.batch.clear();
            self.finish_running()?;
            self.running = Some(started);
            if self.running.as_ref().is_some_and(PendingScores::is_ready) {
                self.finish_running()?;
            }
        }
        if !goes_on {
            self.carried = None;
        }
        Ok(())
    }

    fn finish_running(&mut self) -> Result<()> {
        let Some(scores) = self.running.take() else { return Ok(()) };
        self.model.lock().finish_scoring(scores, &mut self.logprobs)
    }

    fn room(&self) -> usize {
        self.scoring.batch_tokens - self.batch.rows()
    }
}
