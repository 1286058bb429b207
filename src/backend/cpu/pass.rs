//! What kernels see during one pass: the backend, the batch, its buffers and its states.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::cores::Cores;
use super::memory::{Arena, Matrix, Memory};
use super::parameters::ParameterSet;
use super::row::{Format, Row};
use super::simd::{LANES, packets_for};
use super::state::{self, Slot, StateLayout};
use crate::backend::profile::{KernelTime, Pass, Work};
use crate::backend::{Carried, Dropout, Learn};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::program::{Buffer, Program};
use crate::tape::{Network, WeightsId};

/// Times one kernel for a profile, if there is one.
pub(super) struct Stopwatch<'a>(Option<(&'a Mutex<Vec<KernelTime>>, Instant)>);

impl Stopwatch<'_> {
    pub fn start(profile: Option<&Mutex<Vec<KernelTime>>>) -> Stopwatch<'_> {
        Stopwatch(profile.map(|profile| (profile, Instant::now())))
    }

    pub fn stop(self, name: &str, layer: &str, pass: Pass, work: Work) {
        let Stopwatch(Some((profile, started))) = self else { return };
        let seconds = started.elapsed().as_secs_f64();
        let mut times = profile.lock().unwrap_or_else(PoisonError::into_inner);
        // Pointwise kernels have no layer to tell them apart, so each call keeps its own entry.
        let is_same = |time: &&mut KernelTime| {
            !layer.is_empty() && time.kernel == name && time.layer == layer && time.pass == pass
        };
        match times.iter_mut().find(is_same) {
            Some(time) => {
                time.work += work;
                time.seconds += seconds;
            }
            None => times.push(KernelTime { seconds, ..KernelTime::new(name.to_owned(), layer, pass, work) }),
        }
    }
}

/// The backend as kernels see it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub network: &'a Network,
    pub cores: &'a Cores,
    pub arena: &'a Arena,
    pub parameter_sets: &'a [ParameterSet],
    pub layout: &'a StateLayout,
    pub profile: Option<&'a Mutex<Vec<KernelTime>>>,
}

impl Context<'_> {
    /// Runs `kernel`. When profiling, adds its time and work to those of the same name, layer and pass.
    pub fn timed(&self, name: &str, layer: &str, pass: Pass, kernel: impl FnOnce() -> Work) {
        let stopwatch = Stopwatch::start(self.profile);
        stopwatch.stop(name, layer, pass, kernel());
    }

    /// Does the same for a kernel that borrows memory, which the system may refuse.
    pub fn try_timed(&self, name: &str, layer: &str, pass: Pass, kernel: impl FnOnce() -> Result<Work>) -> Result<()> {
        let stopwatch = Stopwatch::start(self.profile);
        stopwatch.stop(name, layer, pass, kernel()?);
        Ok(())
    }

    /// The work of reading or writing `floats` floats once.
    pub fn traffic(floats: usize) -> Work {
        Work { bytes: 4 * floats as u64, issued_bytes: 4 * floats as u64, ..Work::default() }
    }

    /// The work of reading or writing `values` values of buffers.
    pub fn buffer_traffic(&self, values: usize) -> Work {
        Context::traffic(self.cores.format.packed(values))
    }
}

/// One batch on its way through a program.
pub(super) struct Execution<'a> {
    pub context: Context<'a>,
    pub batch: &'a Batch,
    pub learn: Option<&'a Learn>,
    pub dropout: Dropout,
    /// Each row's dropout key, if dropout is on.
    pub row_keys: Vec<u32>,
    /// What each row's loss is multiplied by. It is empty if all count alike.
    pub loss_weights: &'a [f32],
    /// Whether the parts that a scan reads lie one after another in a row, as a caller's do, and do not take turns.
    pub has_whole_parts: bool,
    /// Each row's segment.
    segment_of: Vec<u32>,
    /// The state that each segment starts from. It is empty if the batch carries no states.
    before: Vec<Option<&'a Memory>>,
    /// The state that each segment leaves, which is likewise empty.
    after: Vec<Memory>,
    program: &'a Program,
    /// The memory of each of the program's buffers, while it is live.
    buffers: Vec<Option<Matrix<'a>>>,
}

impl<'a> Execution<'a> {
    pub fn new(
        context: Context<'a>,
        program: &'a Program,
        batch: &'a Batch,
        states: &'a [Option<Carried>],
        learn: Option<&'a Learn>,
    ) -> Result<Execution<'a>> {
        let dropout = learn.map_or(Dropout::OFF, |learn| learn.dropout);
        let mut segment_of = Vec::with_capacity(batch.rows());
        let mut row_keys = Vec::new();
        for (index, segment) in batch.segments.iter().enumerate() {
            segment_of.resize(segment.rows.end, index as u32);
            if dropout.is_on() {
                let offsets = 0..segment.rows.len() as u64;
                row_keys.extend(offsets.map(|offset| dropout.row_key(segment.position + offset)));
            }
        }
        let before = states.iter().map(|state| state.as_ref().map(state::open)).collect();
        let after = states.iter().map(|_| context.layout.allocate(&context.arena.meter)).collect::<Result<_>>()?;
        let buffers = program.buffers.iter().map(|_| None).collect();
        Ok(Execution {
            context,
            batch,
            learn,
            dropout,
            row_keys,
            loss_weights: &[],
            has_whole_parts: false,
            segment_of,
            before,
            after,
            program,
            buffers,
        })
    }

    /// Ends the run, and returns the state that each segment leaves.
    pub fn into_new_states(self) -> Vec<Memory> {
        self.after
    }

    /// Has `buffer` use this matrix, and no memory of the arena.
    pub fn place(&mut self, buffer: Buffer, matrix: Matrix<'a>) {
        self.buffers[buffer] = Some(matrix);
    }

    pub fn allocate(&mut self, buffer: Buffer) -> Result<()> {
        if self.buffers[buffer].is_some() {
            return Ok(());
        }
        let shape = self.program.buffers[buffer];
        let packets = shape.parts * packets_for(shape.width);
        self.buffers[buffer] = Some(self.matrix(packets, self.context.cores.format)?);
        Ok(())
    }

    pub fn release(&mut self, buffer: Buffer) {
        self.buffers[buffer] = None;
    }

    /// A matrix with a row for each token.
    pub fn matrix(&self, packets: usize, format: Format) -> Result<Matrix<'a>> {
        self.context.arena.matrix(self.batch.rows(), packets, format)
    }

    #[inline]
    pub fn buffer(&self, buffer: Buffer) -> &Matrix<'a> {
        self.buffers[buffer].as_ref().expect("a kernel only touches live buffers")
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.program.buffers[buffer].width
    }

    pub fn accumulates(&self) -> bool {
        self.learn.is_some_and(|learn| learn.accumulate)
    }

    /// The index and the rows of the segment that holds `row`.
    #[inline]
    pub fn segment(&self, row: usize) -> (usize, &Range<usize>) {
        let index = self.segment_of[row] as usize;
        (index, &self.batch.segments[index].rows)
    }

    /// The state that `segment` starts from, unless it starts a sequence.
    pub fn state_before(&self, segment: usize) -> Option<&'a Memory> {
        self.before.get(segment).copied().flatten()
    }

    /// A row of that state. A sequence starts from zeros.
    pub fn carried(&self, segment: usize, weights: WeightsId, row: usize) -> Row<'a> {
        let Context { cores, layout, .. } = self.context;
        match self.state_before(segment) {
            Some(state) => layout.row(weights, row).of(state),
            None => cores.zeros(),
        }
    }

    /// The state that `segment` leaves, if the batch carries states.
    pub fn state_after(&self, segment: usize) -> Option<&Memory> {
        self.after.get(segment)
    }

    /// Fills `slot` of each state that the batch leaves with `source` of its segment's last row.
    pub fn carry<'b>(&self, slot: Slot, source: &(dyn Fn(usize) -> Row<'b> + Sync)) {
        self.context.cores.pool.split(self.after.len(), slot.packets * LANES, &|segments, _| {
            for segment in segments {
                let last_row = self.batch.segments[segment].rows.end - 1;
                let last = source(last_row).part(0..slot.packets);
                // SAFETY: tasks have different segments, and nothing reads these states during the run.
                let target = unsafe { slot.of_mut(&self.after[segment]) };
                target.words.copy_from_slice(last.words);
            }
        });
    }
}
