//! Everything that differs between two batches of one shape, in one buffer that a graph's first node copies in.

use std::cmp::Reverse;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::abi::{Address, Cluster, LstmStep, Settings, Span, StatePair};
use super::layout::{Layout, PlanShape, scan_blocks};
use super::parts::Parts;
use super::tails::TailLists;
use crate::backend::optimizer::ADAMW_EPSILON;
use crate::backend::{Dropout, Learn};
use crate::data::Batch;
use crate::tape::{MAX_TAILS, Network};

/// On a card that multiplies in f16, a gradient of 1 in one token's own loss is scaled to between this and twice this,
/// however large the batch. Such gradients are then exact down to 2⁻²⁵. One above 128 may overflow, and skips the step.
pub const F16_GRADIENT_UNIT: f32 = 256.0;

/// An array within the upload.
#[derive(Clone, Copy, Debug)]
pub struct Region<T> {
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    fn take(used: &mut usize, len: usize) -> Region<T> {
        let offset = *used;
        *used += (len * size_of::<T>()).next_multiple_of(16);
        Region { offset, len, element: PhantomData }
    }

    pub fn address(&self, upload: Address, index: usize) -> Address {
        upload + (self.offset + index * size_of::<T>()) as u64
    }

    fn byte_range(&self) -> Range<usize> {
        self.offset..self.offset + self.len * size_of::<T>()
    }

    fn of<'a>(&self, bytes: &'a mut [u8]) -> &'a mut [T] {
        bytemuck::cast_slice_mut(&mut bytes[self.byte_range()])
    }

    /// Writes `values`, and `rest` after them.
    fn write(&self, bytes: &mut [u8], values: impl IntoIterator<Item = T>, rest: T) {
        let mut values = values.into_iter().fuse();
        self.of(bytes).fill_with(|| values.next().unwrap_or(rest));
    }
}

/// The entries of [`Upload::spans`].
#[derive(Clone, Copy)]
pub enum Count {
    Rows,
    Slots,
    Segments,
    DistinctWords,
}

impl Count {
    const LEN: usize = 4;

    pub fn index(self) -> usize {
        match self {
            Count::Rows => 0,
            Count::Slots => 1,
            Count::Segments => 2,
            Count::DistinctWords => 3,
        }
    }
}

/// Where each array lies in the upload of one shape. Wherever an entry is a row or a target, -1 is none.
#[derive(Clone, Debug)]
pub struct Upload {
    pub bytes: usize,
    pub settings: Region<Settings>,
    pub spans: Region<Span>,
    /// The head, then every tail.
    pub clusters: Region<Cluster>,

    // These have an entry for each row.
    pub inputs: Region<i32>,
    pub keys: Region<u32>,
    pub head_targets: Region<i32>,
    pub slots: Region<i32>,

    // These have an entry for each slot; see `TailLists`.
    pub slot_rows: Region<i32>,
    pub slot_targets: Region<i32>,

    // The embedding's gradient reads these.
    pub sorted_rows: Region<i32>,
    pub word_starts: Region<i32>,

    // These have an entry for each segment.
    pub states: Region<StatePair>,
    pub segment_starts: Region<i32>,
    pub segment_ends: Region<i32>,

    // Scans read each row's segment, and count in the other two from zero.
    pub row_segments: Region<i32>,
    pub scan_tickets: Region<u64>,
    pub scan_flags: Region<u32>,

    pub time_major: TimeMajor,
}

/// An LSTM's order: by time step, and within one by *rank*, longest segment first. Its `h` buffer has one row per rank
/// for the initial states, and then the packed rows.
#[derive(Clone, Debug)]
pub struct TimeMajor {
    pub steps: Region<LstmStep>,
    /// Each packed row's row in the batch.
    pub batch_rows: Region<i32>,
    /// For each packed row, 1 if it holds a token.
    pub keys: Region<u32>,
    /// For each packed row, the row of `h` that its step starts from.
    pub previous_rows: Region<i32>,
    /// The packed row of each row of the batch.
    pub packed_rows: Region<i32>,
    /// Each segment's rank, plus one.
    pub rank_ends: Region<i32>,
    /// Each segment's last packed row, plus one.
    pub packed_ends: Region<i32>,
}

/// What goes into one upload.
pub struct Contents<'a> {
    pub network: &'a Network,
    pub batch: &'a Batch,
    pub layout: &'a Layout,
    pub learn: Option<&'a Learn>,
    pub states: &'a [StatePair],
}

fn span(count: usize) -> Span {
    Span { first: 0, count: count as i32 }
}

impl Upload {
    pub fn new(shape: &PlanShape) -> Upload {
        let used = &mut 0;
        let rows_if = |needed: bool| if needed { shape.rows } else { 0 };
        let learning_rows = rows_if(shape.task.learns());
        let lstm_rows = rows_if(shape.time_steps > 0);
        Upload {
            settings: Region::take(used, 1),
            spans: Region::take(used, Count::LEN),
            clusters: Region::take(used, 1 + MAX_TAILS),
            inputs: Region::take(used, shape.rows),
            keys: Region::take(used, shape.rows),
            head_targets: Region::take(used, shape.rows),
            slots: Region::take(used, rows_if(shape.slots() > 0)),
            slot_rows: Region::take(used, shape.slots()),
            slot_targets: Region::take(used, shape.slots()),
            sorted_rows: Region::take(used, learning_rows),
            word_starts: Region::take(used, learning_rows + 1),
            states: Region::take(used, shape.segments),
            segment_starts: Region::take(used, shape.segments),
            segment_ends: Region::take(used, shape.segments),
            row_segments: Region::take(used, rows_if(shape.scan_width > 0)),
            scan_tickets: Region::take(used, usize::from(shape.scan_width > 0)),
            scan_flags: Region::take(used, scan_blocks(shape.rows, shape.scan_width)),
            time_major: TimeMajor {
                steps: Region::take(used, shape.time_steps),
                batch_rows: Region::take(used, lstm_rows),
                keys: Region::take(used, lstm_rows),
                previous_rows: Region::take(used, lstm_rows),
                packed_rows: Region::take(used, lstm_rows),
                rank_ends: Region::take(used, shape.segments.min(lstm_rows)),
                packed_ends: Region::take(used, shape.segments.min(lstm_rows)),
            },
            bytes: *used,
        }
    }

    pub fn write(&self, bytes: &mut [u8], contents: &Contents, parts: &[Parts; 1 + MAX_TAILS]) {
        let Contents { batch, layout, learn, .. } = *contents;
        let dropout = learn.map_or(Dropout::OFF, |learn| learn.dropout);
        let loss_scale = learn.map_or(1.0, |learn| learn.loss_scale);
        let mut settings = Settings {
            dropout_threshold: dropout.threshold,
            dropout_scale: dropout.scale(),
            loss_scale,
            gradient_scale: F16_GRADIENT_UNIT / loss_scale.log2().floor().exp2(),
            ..Settings::default()
        };
        if let Some(update) = learn.and_then(|learn| learn.update) {
            settings.lr = update.lr;
            settings.momentum = update.momentum;
            settings.clip = update.clip;
            settings.weight_decay = update.weight_decay;
            settings.table_lr = update.lr * update.table_lr_scale;
            settings.betas = update.betas;
            settings.log_betas = update.betas.map(f32::ln);
            settings.epsilon = ADAMW_EPSILON;
            settings.uses_adamw = update.optimizer.uses_adamw().into();
        }
        self.settings.of(bytes)[0] = settings;

        lay_out(self.inputs.of(bytes), &batch.inputs, contents);
        lay_out(self.head_targets.of(bytes), &batch.targets, contents);
        write_keys(self.keys.of(bytes), dropout, contents);
        self.write_tails(bytes, contents);
        let live_rows = [layout.live_rows].into_iter().chain((0..MAX_TAILS).map(|tail| layout.tail_live_rows(tail)));
        let clusters =
            live_rows.zip(parts).map(|(rows, parts)| Cluster { rows: span(rows), parts: parts.count(rows) as i32 });
        self.clusters.write(bytes, clusters, Cluster::default());

        let distinct_words =
            if learn.is_some() { self.write_word_order(bytes, contents.network.vocab_size) } else { 0 };
        let spans = self.spans.of(bytes);
        spans[Count::Rows.index()] = span(layout.live_rows);
        spans[Count::Slots.index()] = span(layout.shape.slots());
        spans[Count::Segments.index()] = span(batch.segments.len());
        spans[Count::DistinctWords.index()] = span(distinct_words);

        self.states.write(bytes, contents.states.iter().copied(), StatePair::default());
        self.segment_starts.write(bytes, layout.starts.iter().map(|&start| start as i32), 0);
        let ends = layout.starts.iter().zip(&layout.lengths).map(|(start, length)| (start + length) as i32);
        self.segment_ends.write(bytes, ends, 0);
        if layout.shape.scan_width > 0 {
            self.write_for_scans(bytes, layout);
        }
        if layout.shape.time_steps > 0 {
            self.time_major.write(bytes, layout);
        }
    }

    fn write_for_scans(&self, bytes: &mut [u8], layout: &Layout) {
        let rows = self.row_segments.of(bytes);
        rows.fill(-1);
        for (segment, (&start, &length)) in (0..).zip(layout.starts.iter().zip(&layout.lengths)) {
            rows[start..][..length].fill(segment);
        }
        self.scan_tickets.of(bytes).fill(0);
        self.scan_flags.of(bytes).fill(0);
    }

    fn write_tails(&self, bytes: &mut [u8], contents: &Contents) {
        let shape = &contents.layout.shape;
        if shape.slots() == 0 {
            return;
        }
        let ranges = [self.head_targets, self.slots, self.slot_rows, self.slot_targets].map(|list| list.byte_range());
        let lists = bytes.get_disjoint_mut(ranges).expect("regions do not overlap");
        let [head_targets, slots, slot_rows, slot_targets] = lists.map(bytemuck::cast_slice_mut);
        let first_slots = std::array::from_fn(|tail| shape.first_slot(tail));
        TailLists { head_targets, slots, slot_rows, slot_targets }.fill(&contents.network.softmax, first_slots);
    }

    /// Lists the rows by their input word, and returns the number of distinct words.
    fn write_word_order(&self, bytes: &mut [u8], vocab_size: usize) -> usize {
        let by_word = rows_by_word(self.inputs.of(bytes), vocab_size);
        self.sorted_rows.write(bytes, by_word.iter().map(|&(_, row)| row), -1);
        let starts = self.word_starts.of(bytes);
        let mut words = 0;
        let mut previous = -1;
        for (index, &(word, _)) in by_word.iter().enumerate() {
            // Only the start of a new word is not overwritten by the next row.
            starts[words] = index as i32;
            words += usize::from(word != previous);
            previous = word;
        }
        starts[words..].fill(by_word.len() as i32);
        words
    }
}

/// Copies one value for each of the batch's rows to its row of the layout, and gives the other rows -1.
fn lay_out(rows: &mut [i32], values: &[u32], contents: &Contents) {
    rows.fill(-1);
    for (batch_rows, start) in contents.layout.runs(contents.batch) {
        rows[start..][..batch_rows.len()].copy_from_slice(bytemuck::cast_slice(&values[batch_rows]));
    }
}

/// See `RowKeys` in `kernels/abi.cuh`.
fn write_keys(keys: &mut [u32], dropout: Dropout, contents: &Contents) {
    keys.fill(0);
    for (segment, &start) in contents.batch.segments.iter().zip(&contents.layout.starts) {
        let own = keys[start..][..segment.rows.len()].iter_mut();
        if dropout.is_on() {
            for (key, position) in own.zip(segment.position..) {
                *key = dropout.row_key(position);
            }
        } else {
            for (offset, key) in own.enumerate() {
                *key = offset as u32 + 1;
            }
        }
    }
}

/// Each input with its row, sorted by word and then by row. A radix sort does it without unpredictable branches.
fn rows_by_word(inputs: &[i32], vocab_size: usize) -> Vec<(i32, i32)> {
    const DIGIT_BITS: usize = 10;
    let mut pairs: Vec<(i32, i32)> = inputs.iter().copied().zip(0..).filter(|&(word, _)| word >= 0).collect();
    let mut sorted = pairs.clone();
    for shift in (0..=vocab_size.ilog2()).step_by(DIGIT_BITS) {
        let digit = |word: i32| (word >> shift) as usize % (1 << DIGIT_BITS);
        let mut places = [0u32; 1 << DIGIT_BITS];
        for &(word, _) in &pairs {
            places[digit(word)] += 1;
        }
        // Each digit's count becomes the place of its first pair.
        let mut before = 0;
        for place in &mut places {
            let count = *place;
            *place = before;
            before += count;
        }
        for &(word, row) in &pairs {
            let place = &mut places[digit(word)];
            sorted[*place as usize] = (word, row);
            *place += 1;
        }
        std::mem::swap(&mut pairs, &mut sorted);
    }
    pairs
}

impl TimeMajor {
    fn write(&self, bytes: &mut [u8], layout: &Layout) {
        let mut ranked: Vec<usize> = (0..layout.lengths.len()).collect();
        ranked.sort_by_key(|&segment| Reverse(layout.lengths[segment]));
        let live_at = |time: usize| ranked.partition_point(|&segment| layout.lengths[segment] > time);
        for region in [self.batch_rows, self.previous_rows, self.packed_rows] {
            region.of(bytes).fill(-1);
        }
        self.keys.write(bytes, std::iter::repeat_n(1, layout.tokens), 0);

        let mut first_row = 0;
        let mut previous_first = 0;
        for time in 0..layout.shape.time_steps {
            let live = live_at(time);
            self.steps.of(bytes)[time] = LstmStep {
                forward: span(live),
                backward: Span { first: (first_row + live) as i32, count: live as i32 },
                first_row: first_row as i32,
                continuing: live_at(time + 1) as i32,
            };
            for (rank, &segment) in ranked[..live].iter().enumerate() {
                let packed = first_row + rank;
                let row = layout.starts[segment] + time;
                self.batch_rows.of(bytes)[packed] = row as i32;
                self.packed_rows.of(bytes)[row] = packed as i32;
                self.previous_rows.of(bytes)[packed] = (previous_first + rank) as i32;
                self.rank_ends.of(bytes)[segment] = rank as i32 + 1;
                self.packed_ends.of(bytes)[segment] = packed as i32 + 1;
            }
            previous_first = layout.shape.segments + first_row;
            first_row += live;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    #[test]
    fn the_radix_sort_agrees_with_a_comparison_sort() {
        let mut rng = Rng::new(1);
        for vocab_size in [1, 1024, 1025, 267_735, 1 << 24] {
            let mut inputs: Vec<i32> = (0..3000).map(|_| rng.below(vocab_size as u64 + 1) as i32 - 1).collect();
            inputs.extend([vocab_size as i32 - 1, -1, 0]);
            let mut expected: Vec<_> = inputs.iter().copied().zip(0..).filter(|&(word, _)| word >= 0).collect();
            expected.sort();
            assert_eq!(rows_by_word(&inputs, vocab_size), expected);
        }
    }
}
