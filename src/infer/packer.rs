//! Packs lines of any length into batches of a bounded size, and scores them.

use std::mem;
use std::ops::Range;

use super::Scoring;
use crate::backend::{Carried, PendingScores};
use crate::data::{Batch, Mode, NO_TARGET, Segment, Vocabulary};
use crate::error::{Error, Result};
use crate::model::Model;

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
    /// Whether a batch has given a score that is not finite.
    has_failed: bool,
    /// While a line is being pushed in parts, its last token so far.
    unfinished: Option<u32>,
    /// Whether the next row of a stream starts a document.
    restarts: bool,
    /// The log-probabilities of the batches that have run, in order. The owner takes them out.
    pub logprobs: Vec<f32>,
    /// If that is asked for, whether each of those targets, and perhaps of a few more, was the likeliest token.
    pub likeliest: Vec<bool>,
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
            has_failed: false,
            unfinished: None,
            restarts: false,
            logprobs: Vec::new(),
            likeliest: Vec::new(),
        })
    }

    /// Keeps the next line from seeing those before it, in stream mode too.
    pub fn start_document(&mut self) {
        self.restarts = true;
    }

    /// Adds the start of a line, or more of it. [`Packer::push`] adds its end.
    pub fn push_unfinished(&mut self, part: &[u32], scored: Range<usize>) -> Result<()> {
        if !self.goes_on() {
            self.end_batch()?;
        }
        self.append(part, 0..part.len(), &scored)?;
        self.unfinished = part.last().copied().or(self.unfinished);
        Ok(())
    }

    /// Adds a line that ends with `</s>`, of which the `scored` tokens are targets. Full batches start at once.
    pub fn push(&mut self, line: &[u32], scored: Range<usize>) -> Result<()> {
        if self.goes_on() {
            self.append(line, 0..line.len(), &scored)?;
            self.unfinished = None;
            return if self.goes_on() { Ok(()) } else { self.end_batch() };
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
        self.run(self.goes_on())
    }

    /// Whether the next row continues the sequence of the last.
    fn goes_on(&self) -> bool {
        self.scoring.mode == Mode::Stream || self.unfinished.is_some()
    }

    fn append(&mut self, line: &[u32], mut rows: Range<usize>, scored: &Range<usize>) -> Result<()> {
        let goes_on = self.goes_on();
        let before = self.unfinished.unwrap_or(Vocabulary::EOS);
        while !rows.is_empty() {
            if self.room() == 0 {
                self.run(true)?;
            }
            let piece = rows.start..rows.end.min(rows.start + self.room());
            rows.start = piece.end;
            let Batch { inputs, targets, segments, .. } = &mut self.batch;
            let first = inputs.len();
            inputs.extend(piece.clone().map(|row| if row == 0 { before } else { line[row - 1] }));
            targets.extend(piece.map(|row| if scored.contains(&row) { line[row] } else { NO_TARGET }));
            let restarts = mem::take(&mut self.restarts);
            if restarts && segments.is_empty() {
                self.carried = None;
            }
            match segments.last_mut() {
                Some(segment) if goes_on && !restarts => segment.rows.end = inputs.len(),
                _ => segments.push(Segment { rows: first..inputs.len(), position: 0 }),
            }
        }
        Ok(())
    }

    /// `goes_on` says that the next batch continues this one's sequence.
    fn run(&mut self, goes_on: bool) -> Result<()> {
        // Later scores would be taken for those of the batch that had none.
        if self.has_failed {
            return Err(Error::NotFinite);
        }
        if self.batch.rows() > 0 {
            let mut states = Vec::new();
            if goes_on || self.carried.is_some() {
                states.push(self.carried.take());
                states.resize(self.batch.segments.len(), None);
            }
            if self.scoring.likeliest {
                self.likeliest.extend(self.model.are_likeliest(&self.batch, states.clone())?);
            }
            let started = self.model.lock().start_scoring(&self.batch, &mut states)?;
            self.carried = states.pop().flatten();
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
        let finished = self.model.lock().finish_scoring(scores, &mut self.logprobs);
        self.has_failed = matches!(finished, Err(Error::NotFinite));
        finished
    }

    fn room(&self) -> usize {
        self.scoring.batch_tokens - self.batch.rows()
    }
}
