//! A batch: packed rows, divided into segments that never see each other.

use std::ops::Range;

use crate::error::{Result, ensure};

/// The target of a row that is read but not scored.
pub(crate) const NO_TARGET: u32 = u32::MAX;

/// Sequences of token ids that are computed together. Each row has an input and, if it is scored, a target.
///
/// ```
/// let mut batch = gcnn::data::Batch::new();
/// batch.push(&[2, 5, 6], &[5, 6, 2])?;
/// // Only the last input is scored; the others are its context.
/// batch.push(&[2, 5, 6], &[7])?;
/// assert_eq!(batch.target_count(), 4);
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub(crate) inputs: Vec<u32>,
    /// Each row's target, or [`NO_TARGET`] where the row is only context.
    pub(crate) targets: Vec<u32>,
    /// The segments in row order. None is empty, and together they cover every row.
    pub(crate) segments: Vec<Segment>,
    /// They are empty unless the batch goes on from the one before.
    pub(crate) lanes: Vec<Lane>,
}

/// A stretch of a corpus that goes on from batch to batch. It has a segment for each document that it touches.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lane {
    pub segments: Range<usize>,
    /// Whether even its first segment starts a document, and so takes no state from the batch before.
    pub starts_afresh: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Segment {
    pub rows: Range<usize>,
    /// Where the first row stands in its corpus. Dropout is keyed by it, so masks do not depend on packing.
    pub position: u64,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Batch {
        Batch::default()
    }

    /// Adds one sequence. `targets` are what the last `targets.len()` inputs predict; earlier inputs are context.
    pub fn push(&mut self, inputs: &[u32], targets: &[u32]) -> Result<()> {
        ensure!(!inputs.is_empty(), "a sequence needs at least one input");
        ensure!(targets.len() <= inputs.len(), "{} targets are more than the {} inputs", targets.len(), inputs.len());
        ensure!(!targets.contains(&NO_TARGET), "{NO_TARGET} is not a token id");
        self.push_at(self.inputs.len() as u64, inputs, targets);
        Ok(())
    }

    /// Adds a well-formed sequence that starts at `position` in its corpus.
    pub(crate) fn push_at(&mut self, position: u64, inputs: &[u32], targets: &[u32]) {
        let first = self.inputs.len();
        self.inputs.extend_from_slice(inputs);
        self.targets.resize(self.inputs.len() - targets.len(), NO_TARGET);
        self.targets.extend_from_slice(targets);
        self.segments.push(Segment { rows: first..self.inputs.len(), position });
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.inputs.clear();
        self.targets.clear();
        self.segments.clear();
        self.lanes.clear();
    }

    /// The number of rows that are scored.
    pub fn target_count(&self) -> usize {
        self.targets.iter().filter(|&&target| target != NO_TARGET).count()
    }

    pub(crate) fn rows(&self) -> usize {
        self.inputs.len()
    }
}
