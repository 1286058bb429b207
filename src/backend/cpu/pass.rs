//! Runs a program's steps on one batch, and lends each buffer its memory for as long as it is live.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::gemm::Cores;
use super::lstm::Recurrence;
use super::memory::{Arena, Matrix, Memory};
use super::parameters::Layer;
use super::row::{Format, Row};
use super::simd::{LANES, lines_for};
use super::state::{self, Slot, StateLayout};
use crate::backend::profile::{KernelTime, Pass, Work};
use crate::backend::{Carried, Dropout, Learn};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::program::{Buffer, Goal, Program, Step};
use crate::tape::{Network, WeightsId};

/// A program, and the buffers that each of its steps takes and gives back.
pub(super) struct Plan {
    program: Program,
    births: Vec<Vec<Buffer>>,
    deaths: Vec<Vec<Buffer>>,
}

impl Plan {
    pub fn new(network: &Network, goal: Goal) -> Plan {
        let program = Program::new(network, goal);
        let mut deaths = vec![Vec::new(); program.steps.len()];
        program.last_uses().into_iter().enumerate().for_each(|(buffer, step)| deaths[step].push(buffer));
        Plan { births: program.steps.iter().map(Step::writes).collect(), deaths, program }
    }
}

/// The backend as kernels see it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub network: &'a Network,
    pub cores: &'a Cores,
    pub arena: &'a Arena,
    pub layers: &'a [Layer],
    pub layout: &'a StateLayout,
    pub profile: Option<&'a Mutex<Vec<KernelTime>>>,
}

impl Context<'_> {
    /// Runs `kernel`. When profiling, adds its time and work to those of the same name, layer and pass.
    pub fn timed(&self, name: &str, layer: &str, pass: Pass, kernel: impl FnOnce() -> Work) {
        let started = self.profile.map(|profile| (profile, Instant::now()));
        let work = kernel();
        let Some((profile, started)) = started else { return };
        let seconds = started.elapsed().as_secs_f64();
        let mut times = profile.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same = |time: &&mut KernelTime| time.kernel == name && time.layer == layer && time.pass == pass;
        // Pointwise steps have no layer to tell them apart.
        match times.iter_mut().find(is_same).filter(|_| !layer.is_empty()) {
            Some(time) => {
                time.work += work;
                time.seconds += seconds;
            }
            None => times.push(KernelTime { seconds, ..KernelTime::new(name.to_owned(), layer, pass, work) }),
        }
    }

    /// The work of reading or writing `floats` floats once.
    pub fn traffic(floats: usize) -> Work {
        Work { bytes: 4 * floats as u64, issued_bytes: 4 * floats as u64, ..Work::default() }
    }

    /// The same for `values` values of buffers, which are in the products' format.
    pub fn buffer_traffic(&self, values: usize) -> Work {
        Context::traffic(self.cores.format.packed(values))
    }
}

/// One batch on its way through a program.
pub(super) struct Run<'a> {
    pub context: Context<'a>,
    pub batch: &'a Batch,
    pub learn: Option<&'a Learn>,
    pub dropout: Dropout,
    /// Each row's dropout key, if dropout is on.
    pub row_keys: Vec<u32>,
    segment_of: Vec<u32>,
    /// Empty, or the state that each segment starts from.
    before: Vec<Option<&'a Memory>>,
    /// Empty, or the state that each segment leaves.
    after: Vec<Memory>,
    program: &'a Program,
    buffers: Vec<Option<Matrix<'a>>>,
}

/// Returns the log-probability of each target, and replaces `states` only if all went well.
pub(super) fn run(
    context: Context,
    plan: &Plan,
    batch: &Batch,
    states: &mut [Option<Carried>],
    learn: Option<&Learn>,
) -> Result<Vec<f32>> {
    let dropout = learn.map_or(Dropout::OFF, |learn| learn.dropout);
    let (mut segment_of, mut row_keys) = (Vec::with_capacity(batch.rows()), Vec::new());
    for (index, segment) in batch.segments.iter().enumerate() {
        segment_of.resize(segment.rows.end, index as u32);
        if dropout.is_on() {
            row_keys.extend((0..segment.rows.len() as u64).map(|offset| dropout.row_key(segment.position + offset)));
        }
    }
    let after = states.iter().map(|_| context.layout.allocate(&context.arena.meter));
    let mut run = Run {
        context,
        batch,
        learn,
        dropout,
        row_keys,
        segment_of,
        before: states.iter().map(|state| state.as_ref().map(state::open)).collect(),
        after: after.collect::<Result<_>>()?,
        program: &plan.program,
        buffers: plan.program.buffers.iter().map(|_| None).collect(),
    };
    let logprobs = run.steps(plan)?;
    let after = std::mem::take(&mut run.after);
    drop(run);
    states.iter_mut().zip(after).for_each(|(state, memory)| *state = Some(Arc::new(memory)));
    Ok(logprobs)
}

impl<'a> Run<'a> {
    fn steps(&mut self, plan: &Plan) -> Result<Vec<f32>> {
        let mut logprobs = Vec::new();
        let mut recurrences: HashMap<WeightsId, Recurrence<'a>> = HashMap::new();
        for (index, step) in plan.program.steps.iter().enumerate() {
            for &buffer in &plan.births[index] {
                let shape = plan.program.buffers[buffer];
                self.buffers[buffer] =
                    Some(self.matrix(shape.parts * lines_for(shape.width), self.context.cores.format)?);
            }
            match *step {
                Step::Embed { table, emit } => self.embed(table, &emit),
                Step::Conv { input, weights, gate, preactivations, emit } => {
                    self.conv(input, weights, gate, preactivations, &emit);
                }
                Step::Lstm { input, weights, emit } => {
                    let recurrence = self.lstm(input, weights, &emit)?;
                    recurrences.extend(self.learn.map(|_| (weights.recurrent, recurrence)));
                }
                Step::Pointwise { input, emit } => self.pointwise(input, &emit),
                Step::Softmax { input, backprop } => logprobs = self.softmax(input, backprop.as_ref())?,
                Step::ConvBackward { gradient, input, weights, backprop } => {
                    self.conv_backward(gradient, input, weights, &backprop)?;
                }
                Step::LstmBackward { gradient, input, weights, backprop } => {
                    let recurrence = recurrences.remove(&weights.recurrent).expect("the forward step has run");
                    self.lstm_backward(&recurrence, gradient, input, weights, &backprop)?;
                }
                Step::PointwiseBackward { gradient, backprop } => {
                    self.pointwise_backward(self.buffer(gradient), self.width(gradient), &backprop);
                }
                Step::EmbedBackward { gradient, table } => self.embed_backward(gradient, table),
            }
            plan.deaths[index].iter().for_each(|&buffer| self.buffers[buffer] = None);
        }
        Ok(logprobs)
    }

    /// A matrix with a row for each token.
    pub fn matrix(&self, lines: usize, format: Format) -> Result<Matrix<'a>> {
        self.context.arena.matrix(self.batch.rows(), lines, format)
    }

    #[inline]
    pub fn buffer(&self, buffer: Buffer) -> &Matrix<'a> {
        self.buffers[buffer].as_ref().expect("a step only touches live buffers")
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
        self.state_before(segment).map_or(cores.zeros(), |state| layout.row(weights, row).of(state))
    }

    /// Fills `slot` of each state that the batch leaves with `source` of its segment's last row.
    pub fn carry<'b>(&self, slot: Slot, source: &(dyn Fn(usize) -> Row<'b> + Sync)) {
        self.context.cores.pool.split(self.after.len(), slot.lines * LANES, &|segments, _| {
            for segment in segments {
                let last = source(self.batch.segments[segment].rows.end - 1).part(0..slot.lines);
                // SAFETY: tasks have different segments, and nothing reads these states during the run.
                unsafe { slot.of_mut(&self.after[segment]) }.words.copy_from_slice(last.words);
            }
        });
    }
}
