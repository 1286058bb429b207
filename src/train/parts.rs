//! Divides one update's batch between ranks, and each rank's share between its passes.
//!
//! Every target lands in one part, with all the rows that it depends on. Dropout is keyed by position in the corpus, so
//! the parts' gradients add up to the batch's.

use std::ops::Range;

use crate::data::{Batch, Batches, Cursor, NO_TARGET, Order, Segment, Vocabulary};
use crate::error::Result;
use crate::tape::Network;

#[derive(Clone, Copy, Debug)]
pub(super) struct Divider {
    ranks: usize,
    /// The most passes of one rank.
    pub accumulate: usize,
    cut: Cut,
}

#[derive(Clone, Copy, Debug)]
enum Cut {
    /// At any row. The part after a cut first reads this many earlier rows again.
    Rows { overlap: usize },
    /// Between segments, since a recurrence reaches back to a segment's start.
    Segments,
    /// Between the lanes of a full batch, so that each stays with the rank that has its state.
    Lanes { count: usize },
}

impl Divider {
    pub fn new(network: &Network, batches: &Batches, order: Order, ranks: usize, accumulate: usize) -> Result<Divider> {
        let cut = match (order, network.context()) {
            (Order::Lanes { .. }, _) => {
                let mut first = Batch::new();
                batches.fill(Cursor::default(), &mut first)?;
                Cut::Lanes { count: first.lanes.len() }
            }
            (_, Some(context)) => Cut::Rows { overlap: context - 1 },
            (_, None) => Cut::Segments,
        };
        Ok(Divider { ranks, accumulate, cut })
    }

    /// How many passes each rank makes over `batch`.
    pub fn passes(&self, batch: &Batch) -> usize {
        let pieces = match self.cut {
            Cut::Rows { .. } => batch.rows(),
            Cut::Segments => batch.segments.len(),
            Cut::Lanes { count } => count,
        };
        self.accumulate.min(pieces.div_ceil(self.ranks))
    }

    /// The lanes of a rank, among the `live` first ones.
    pub fn lanes_of(&self, rank: usize, live: usize) -> Range<usize> {
        let Cut::Lanes { count } = self.cut else { return 0..0 };
        let lanes = share(count, rank, self.ranks);
        lanes.start.min(live)..lanes.end.min(live)
    }

    /// Fills `part`, and returns its lanes. A part with nothing to do gets one row without a
    /// target, since its rank must still take part in the step.
    pub fn fill(&self, batch: &Batch, rank: usize, pass: usize, part: &mut Batch) -> Range<usize> {
        let passes = self.passes(batch);
        let live = batch.lanes.len();
        let own = |total| share(total, rank * passes + pass, self.ranks * passes);
        let first_from = |row: usize| batch.segments.partition_point(|segment| segment.rows.start < row);
        let rows = own(batch.rows());
        let mut lanes = 0..0;
        let whole = match self.cut {
            Cut::Rows { .. } => 0..0,
            Cut::Segments => first_from(rows.start)..first_from(rows.end),
            Cut::Lanes { count } => {
                lanes = own(count).start.min(live)..own(count).end.min(live);
                let first_of =
                    |lane: usize| batch.lanes.get(lane).map_or(batch.segments.len(), |lane| lane.segments.start);
                first_of(lanes.start)..first_of(lanes.end)
            }
        };
        part.clear();
        for segment in &batch.segments[whole] {
            copy(batch, segment, segment.rows.clone(), 0, part);
        }
        if let Cut::Rows { overlap } = self.cut {
            for segment in &batch.segments[first_from(rows.start + 1) - 1..first_from(rows.end)] {
                let own = segment.rows.start.max(rows.start)..segment.rows.end.min(rows.end);
                if batch.targets[own.clone()].iter().any(|&target| target != NO_TARGET) {
                    copy(batch, segment, own, overlap, part);
                }
            }
        }
        if part.rows() == 0 {
            part.push_at(0, &[Vocabulary::EOS], &[]);
        }
        lanes
    }
}

/// One of `count` nearly equal ranges of `total` things.
pub(super) fn share(total: usize, index: usize, count: usize) -> Range<usize> {
    (total * index).div_ceil(count)..(total * (index + 1)).div_ceil(count)
}

/// Adds some `rows` of a segment to `part`, after up to `overlap` of those before them.
fn copy(batch: &Batch, segment: &Segment, rows: Range<usize>, overlap: usize, part: &mut Batch) {
    let first = rows.start.saturating_sub(overlap).max(segment.rows.start);
    let position = segment.position + (first - segment.rows.start) as u64;
    part.push_at(position, &batch.inputs[first..rows.end], &batch.targets[rows]);
}
