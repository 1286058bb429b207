//! Lays a batch out in rows, and rounds its sizes to the [`PlanShape`] that selects a plan.
//!
//! Segments are separated by as many rows of zeros as the widest convolution reaches back, so a tap is a plain shift of
//! rows and TMA can load it. Every epilogue writes zeros in those rows.

use std::ops::Range;

use super::abi::Report;
use super::blocks::{Block, Blocks, Fusion};
use super::tails::count_targets;
use super::target::Target;
use crate::backend::{Learn, Optimizer, tuning};
use crate::data::{Batch, NO_TARGET};
use crate::tape::program::Goal;
use crate::tape::{MAX_TAILS, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// This only moves states on, since the batch has no targets.
    Advance,
    Score,
    Learn {
        dropout: bool,
        accumulate: bool,
        /// The optimiser, if the pass ends with an update.
        update: Option<Optimizer>,
    },
    /// The logits of the head or of one tail, from states.
    Distribution {
        tail: Option<usize>,
    },
}

/// How a convolution gets the rows in front of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum History {
    /// There are no states, so they are zeros.
    Zeros,
    /// States are copied into the gaps.
    Gaps,
    /// Every segment is one token. There are no gaps, and each convolution reads a window of state and token.
    Windows,
}

/// All that a plan depends on. The sizes are capacities; kernels read the true ones from the batch's upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanShape {
    pub task: Task,
    pub history: History,
    pub fusion: Option<Fusion>,
    /// Whether launches run side by side wherever they can, or nowhere. `None` leaves each place to the formula.
    pub branches: Option<bool>,
    pub rows: usize,
    /// The rows of each tail, which are 0 for one that is skipped.
    pub tail_rows: [usize; MAX_TAILS],
    /// The number of segments, which is 0 unless there are states or an LSTM.
    pub segments: usize,
    /// The length of the longest segment, or 0 without an LSTM.
    pub time_steps: usize,
    /// The channels of the widest scan, or 0 without one.
    pub scan_width: usize,
    /// Whether the gradients are summed over ranks.
    pub reduces: bool,
}

/// Where one batch's tokens lie among the rows of a plan's buffers.
#[derive(Debug)]
pub struct Layout {
    pub shape: PlanShape,
    /// The bottleneck blocks that run as one kernel each.
    pub blocks: Vec<Block>,
    /// Each segment's first row, and its length.
    pub starts: Vec<usize>,
    pub lengths: Vec<usize>,
    /// The rows between two segments.
    pub gap: usize,
    pub tokens: usize,
    pub targets: usize,
    /// The rows of tokens and gaps, rounded up.
    pub live_rows: usize,
    /// How many targets each tail has.
    pub tail_targets: [usize; MAX_TAILS],
}

impl Task {
    pub fn new(batch: &Batch, learn: Option<&Learn>) -> Task {
        match learn {
            Some(Learn { dropout, accumulate, update, .. }) => Task::Learn {
                dropout: dropout.is_on(),
                accumulate: *accumulate,
                update: update.map(|update| update.optimizer),
            },
            None if batch.targets.iter().all(|&target| target == NO_TARGET) => Task::Advance,
            None => Task::Score,
        }
    }

    pub fn learns(&self) -> bool {
        self.goal() != Goal::Score
    }

    pub fn optimizer(&self) -> Option<Optimizer> {
        match *self {
            Task::Learn { update, .. } => update,
            Task::Advance | Task::Score | Task::Distribution { .. } => None,
        }
    }

    pub fn goal(&self) -> Goal {
        match *self {
            Task::Learn { dropout, .. } => Goal::Learn { dropout },
            Task::Advance | Task::Score | Task::Distribution { .. } => Goal::Score,
        }
    }

    /// The part of a tuning table that applies.
    pub fn tuned_as(&self) -> tuning::Task {
        if self.learns() { tuning::Task::Train } else { tuning::Task::Score }
    }

    /// Rounds a row count up to whole warps or, where rows are a weight gradient's reduction, to whole stages.
    pub fn live_rows(&self, rows: usize) -> usize {
        rows.next_multiple_of(if self.learns() { 64 } else { 32 })
    }
}

/// The rows of one block of a scan.
pub const SCAN_CHUNK_ROWS: usize = 64;

pub fn scan_blocks(rows: usize, channels: usize) -> usize {
    const BAND_CHANNELS: usize = 64;
    rows.div_ceil(SCAN_CHUNK_ROWS) * channels.div_ceil(BAND_CHANNELS)
}

/// Rounds up in steps of `finest`, or of about one part in `parts` if those are larger.
fn bucket(size: usize, finest: usize, parts: usize) -> usize {
    size.next_multiple_of(finest.max(size.next_power_of_two() / parts))
}

fn capacity_for(live_rows: usize) -> usize {
    if live_rows <= 128 { live_rows } else { bucket(live_rows, 128, 256) }
}

fn widest_scan(network: &Network) -> usize {
    network.weights.iter().filter(|weights| weights.feeds_scan).map(|weights| weights.width).max().unwrap_or(0)
}

impl Layout {
    pub fn new(
        network: &Network,
        target: &Target,
        blocks: &Blocks,
        batch: &Batch,
        task: Task,
        has_states: bool,
    ) -> Layout {
        let history = match has_states {
            false => History::Zeros,
            true if batch.rows() == batch.segments.len() && !task.learns() => History::Windows,
            true => History::Gaps,
        };
        let chosen = target.plan_choices(task.tuned_as(), batch.rows());
        let can_fuse = !has_states && !task.learns();
        let fusion = blocks.fusion(target, batch.rows(), chosen.fuse_blocks).filter(|_| can_fuse);
        let blocks = if fusion.is_some() { blocks.fusable.clone() } else { Vec::new() };
        // A fused block masks its own taps.
        let needs_gaps = |&id: &usize| blocks.iter().all(|block| block.layers[1].weights != id);
        let reaches = (0..network.weights.len()).filter(needs_gaps).map(|id| network.weights[id].taps - 1);
        let reach = reaches.max().unwrap_or(0);
        let (gap, first_row) = match history {
            // Rows before the first read as zeros anyway.
            History::Zeros => (reach, 0),
            History::Gaps => (reach, reach),
            History::Windows => (0, 0),
        };
        let segments = batch.segments.iter().enumerate();
        let starts: Vec<usize> =
            segments.map(|(index, segment)| first_row + segment.rows.start + index * gap).collect();
        // The data gradient looks ahead, so training also has a gap after the last segment.
        let gaps = if task.learns() { batch.segments.len() } else { batch.segments.len() - 1 };
        let live_rows = task.live_rows(first_row + batch.rows() + gaps * gap);
        let rows = capacity_for(live_rows);

        let (targets, tail_targets) = count_targets(&network.softmax, &batch.targets);
        // Training runs even an empty tail, which must write its zero gradient.
        let smallest_tail = if task.learns() { 256 } else { 32 };
        let mut tail_rows = [0; MAX_TAILS];
        for tail in 0..network.softmax.tails.len() {
            if tail_targets[tail] > 0 || task.learns() {
                tail_rows[tail] = tail_targets[tail].next_power_of_two().max(smallest_tail).min(rows);
            }
        }

        let recurrent = network.has_time_steps();
        let lengths: Vec<usize> = batch.segments.iter().map(|segment| segment.rows.len()).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let shape = PlanShape {
            task,
            history,
            fusion,
            branches: chosen.branches,
            rows,
            tail_rows,
            segments: if recurrent || has_states { bucket(batch.segments.len(), 32, 16) } else { 0 },
            time_steps: if recurrent { bucket(longest, 1, 32) } else { 0 },
            scan_width: widest_scan(network),
            reduces: false,
        };
        Layout { shape, blocks, starts, lengths, gap, tokens: batch.rows(), targets, live_rows, tail_targets }
    }

    /// The layout of a batch whose bounds and targets only the device knows. So every tail has room for all rows.
    pub fn unseen(network: &Network, task: Task, tokens: usize, sequences: usize) -> Layout {
        let gap = network.most_taps() - 1;
        let live_rows = task.live_rows(tokens + sequences * gap);
        let rows = capacity_for(live_rows);
        let for_each_tail =
            |count| std::array::from_fn(|tail| if tail < network.softmax.tails.len() { count } else { 0 });
        let shape = PlanShape {
            task,
            history: History::Zeros,
            fusion: None,
            // There is only the caller's stream.
            branches: Some(false),
            rows,
            tail_rows: for_each_tail(rows),
            segments: 0,
            time_steps: 0,
            scan_width: widest_scan(network),
            reduces: false,
        };
        Layout {
            shape,
            blocks: Vec::new(),
            starts: Vec::new(),
            lengths: Vec::new(),
            gap,
            tokens,
            targets: tokens,
            live_rows,
            tail_targets: for_each_tail(tokens),
        }
    }

    /// The batch's rows in runs that no gap interrupts, each with the row of the layout at which it starts.
    pub fn runs<'a>(&'a self, batch: &'a Batch) -> impl Iterator<Item = (Range<usize>, usize)> + 'a {
        let segments_in_run = if self.gap == 0 { batch.segments.len().max(1) } else { 1 };
        let rows = batch.segments.chunks(segments_in_run).map(|run| run[0].rows.start..run[run.len() - 1].rows.end);
        rows.zip(self.starts.iter().copied())
    }

    pub fn tail_live_rows(&self, tail: usize) -> usize {
        self.shape.task.live_rows(self.tail_targets[tail])
    }
}

impl PlanShape {
    /// The shape that also has room for the batches of `other`.
    pub fn union(self, other: PlanShape) -> PlanShape {
        PlanShape {
            rows: self.rows.max(other.rows),
            tail_rows: std::array::from_fn(|tail| self.tail_rows[tail].max(other.tail_rows[tail])),
            segments: self.segments.max(other.segments),
            time_steps: self.time_steps.max(other.time_steps),
            ..self
        }
    }

    /// Whether no layer has the rows to fill a card, so that the waits between them are most of the time.
    pub fn has_few_rows(&self) -> bool {
        self.rows <= 256
    }

    /// The bytes that the host reads back: a `Report`, or a number for each row.
    pub fn result_bytes(&self) -> usize {
        if self.task.learns() { size_of::<Report>() } else { size_of::<f32>() * self.rows }
    }

    /// All tails' rows share one numbering. This is the number of one tail's first row.
    pub fn first_slot(&self, tail: usize) -> usize {
        self.tail_rows[..tail].iter().sum()
    }

    pub fn slots(&self) -> usize {
        self.first_slot(MAX_TAILS)
    }
}
