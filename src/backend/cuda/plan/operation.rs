//! The plan of an operation on a caller's tensors: its program, between launches that bring them in and take them out.

use std::ops::Range;

use super::Plan;
use super::planner::{Context, Planner};
use crate::backend::cuda::abi::{Address, Elements, ExchangeArgs, Interleaving, Matrix, SequencesArgs, TargetsArgs};
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::layout::{Layout, Task};
use crate::backend::cuda::upload::{Count, F16_GRADIENT_UNIT};
use crate::backend::operation::{Borrowed, Call, Element, Kind, Operation, Port, Wiring};
use crate::backend::profile::{Pass, Work};
use crate::tape::WeightsId;
use crate::tape::program::Buffer;
use crate::tensor::Field;

/// These are as `kernels/exchange.cu` and `kernels/describe.cu` have them.
const THREADS: usize = 256;
const STRETCH_COLUMNS: usize = 256;

/// A gradient from the caller lowers this scale until it fits f16.
const UNFITTED_GRADIENT_SCALE: f32 = (1u128 << 100) as f32;

/// Some of a call's tokens, which have a plan to themselves. Only a softmax has several.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub operation: &'a Operation,
    pub call: &'a Call,
    pub tokens: &'a Range<usize>,
}

/// The first stretch's plan packs the parameters, and the last one's hands over their gradients.
pub fn plan_operation(context: Context, stretch: Stretch, base: Address) -> Plan {
    let Stretch { operation, call, tokens } = stretch;
    let is_first = tokens.start == 0;
    let learn = Task::Learn { dropout: false, accumulate: !is_first, update: None };
    let task = if call.learns() || call.kept.is_some() { learn } else { Task::Score };
    let layout = Layout::unseen(context.network, task, tokens.len(), stretch.sequences());
    let Wiring { program, imports, exports } = Wiring::new(operation, call);
    let mut planner = Planner::new(context, &layout, program, base);

    if is_first {
        for ((id, field), &parameter) in operation.parameters().zip(&call.parameters) {
            planner.copy("in", planner.parameter_args(id, field, parameter));
        }
    }
    planner.describe_sequences(stretch);
    let sorting = call.targets.map(|_| planner.launches.len());
    if sorting.is_some() {
        planner.push(Kernel::DescribeTargets(TargetsArgs::default()), 1, None, Pass::Forward, Work::default());
        planner.prepare_softmax(stretch);
    }
    for (port, buffer) in imports {
        planner.allocate(buffer);
        planner.copy("in", planner.buffer_args(stretch, port, buffer));
    }

    planner.whole_program();

    for (port, buffer) in exports {
        planner.copy("out", planner.buffer_args(stretch, port, buffer));
    }
    if let Some(sorting) = sorting {
        // Its arguments depend on the kernels that the softmax has now chosen.
        planner.launches[sorting].kernel = Kernel::DescribeTargets(planner.targets_args(stretch));
        planner.launches[sorting].grid = (1 + context.network.softmax.tails.len()).into();
        if let Some(output) = call.output {
            let logprobs = planner.kept_logprobs.unwrap_or(planner.io.result);
            planner.copy("out", vector_args(stretch.part_of(output, 1), logprobs, tokens.len(), tokens.len()));
        }
    }
    if tokens.end == call.tokens {
        for ((id, field), &gradient) in operation.parameters().zip(&call.gradients) {
            planner.copy("out", planner.field_args(id, field, gradient, context.addresses.gradients));
        }
    }
    planner.finish()
}

impl Stretch<'_> {
    fn sequences(self) -> usize {
        if self.operation.kind == Kind::Softmax { 1 } else { self.call.sequences }
    }

    /// Its own rows of a `tensor` that has `row_len` values for each token.
    fn part_of(self, tensor: Borrowed, row_len: usize) -> Elements {
        let skipped = self.tokens.start * row_len * tensor.element.bytes();
        elements(tensor.address + skipped as u64, tensor.element)
    }
}

fn elements(data: Address, element: Element) -> Elements {
    Elements { data, element: element as i32 }
}

fn interleaving(parts: usize, width: usize) -> Interleaving {
    Interleaving { parts: parts as i32, width: width as i32 }
}

/// For `len` floats of ours, of which the caller has the first `their_len`.
fn vector_args(theirs: Elements, ours: Address, len: usize, their_len: usize) -> ExchangeArgs {
    ExchangeArgs {
        theirs,
        ours: elements(ours, Element::F32),
        rows: 1,
        taps: 1,
        columns: len as i32,
        row_parts: interleaving(1, 1),
        column_parts: interleaving(1, their_len),
        ..ExchangeArgs::default()
    }
}

impl Planner<'_> {
    fn copy(&mut self, direction: &'static str, args: ExchangeArgs) {
        let stretches = (args.rows as usize * args.taps as usize) * (args.columns as usize).div_ceil(STRETCH_COLUMNS);
        let grid = self.grid(stretches.div_ceil(THREADS / 32), 12);
        self.push(Kernel::Exchange(direction, args), grid, None, Pass::Forward, Work::default());
    }

    /// For a field in one of the f32 arrays.
    fn field_args(&self, id: WeightsId, field: Field, theirs: Borrowed, array: Address) -> ExchangeArgs {
        let weights = &self.context.network.weights[id];
        let placement = &self.context.packing.placements[id];
        let outputs = interleaving(weights.parts, weights.width);
        let ours = array + 4 * placement.range(field).start as u64;
        let vector = vector_args(elements(theirs.address, theirs.element), ours, placement.rows, 0);
        if field != Field::Matrix {
            return ExchangeArgs { column_parts: outputs, ..vector };
        }
        ExchangeArgs {
            rows: placement.rows as i32,
            taps: placement.taps as i32,
            columns: placement.columns as i32,
            tap_pitch: placement.columns as i32,
            row_pitch: placement.row_len() as i32,
            row_parts: outputs,
            column_parts: interleaving(1, weights.inputs),
            ..vector
        }
    }

    /// A matrix goes straight to the copy that products read.
    fn parameter_args(&self, id: WeightsId, field: Field, theirs: Borrowed) -> ExchangeArgs {
        let args = self.field_args(id, field, theirs, self.context.addresses.values);
        if field != Field::Matrix {
            return args;
        }
        let Matrix { data, pitch, .. } = self.operand(id);
        let tap_pitch = self.context.packing.placements[id].tap_pitch as i32;
        ExchangeArgs { ours: elements(data, Element::Bf16), columns: tap_pitch, tap_pitch, row_pitch: pitch, ..args }
    }

    fn buffer_args(&self, stretch: Stretch, port: Port, buffer: Buffer) -> ExchangeArgs {
        let shape = self.program.buffers[buffer];
        let matrix = self.buffers[buffer];
        let part_len = port.part_len(shape.width);
        let tensor = stretch.call.port(port).expect("the operation has checked its call");
        // A row with a bad target is still handed back.
        let is_looked_up = stretch.operation.kind != Kind::Softmax || port == Port::Input;
        ExchangeArgs {
            theirs: stretch.part_of(tensor, shape.parts * part_len),
            ours: elements(matrix.data, Element::Bf16),
            rows: matrix.rows,
            taps: 1,
            columns: matrix.columns,
            tap_pitch: 0,
            row_pitch: matrix.pitch,
            row_parts: interleaving(1, stretch.tokens.len()),
            column_parts: interleaving(shape.parts, part_len),
            tokens: if is_looked_up { self.row_tokens() } else { 0 },
            settings: if port == Port::OutputGradient { self.settings() } else { 0 },
        }
    }

    /// Where a model has each row's word, an operation has its token's place in the caller's tensors.
    fn row_tokens(&self) -> Address {
        self.uploaded(|upload| upload.inputs, 0)
    }

    fn describe_sequences(&mut self, stretch: Stretch) {
        let is_fitted = stretch.call.output_gradient.is_some();
        let args = SequencesArgs {
            starts: stretch.call.starts.unwrap_or(0),
            sequences: stretch.sequences() as i32,
            token_count: stretch.tokens.len() as i32,
            gap: self.layout.gap as i32,
            rows: self.shape.rows as i32,
            live_rows: self.layout.live_rows as i32,
            slot_count: self.shape.slots() as i32,
            gradient_scale: if is_fitted { UNFITTED_GRADIENT_SCALE } else { F16_GRADIENT_UNIT },
            settings: self.settings(),
            row_span: self.span(Count::Rows),
            slot_span: self.span(Count::Slots),
            tokens: self.row_tokens(),
            keys: self.uploaded(|upload| upload.keys, 0),
            segments: if self.shape.scan_width > 0 { self.uploaded(|upload| upload.row_segments, 0) } else { 0 },
        };
        let blocks = self.shape.rows.div_ceil(THREADS);
        self.push(Kernel::DescribeSequences(args), blocks, None, Pass::Forward, Work::default());
    }

    fn prepare_softmax(&mut self, stretch: Stretch) {
        let [rows, slots] = [self.shape.rows, self.shape.slots()];
        self.kept_logprobs = stretch.call.learns().then(|| self.arena.take(4 * rows));
        let Some(weights) = stretch.call.output_gradient else { return };
        let all = self.arena.take(4 * (rows + slots));
        self.loss_weights = Some(all);
        let by_row = vector_args(stretch.part_of(weights, 1), all, rows, stretch.tokens.len());
        self.copy("in", ExchangeArgs { settings: self.settings(), ..by_row });
        if slots > 0 {
            let by_slot = vector_args(by_row.theirs, all + 4 * rows as u64, 1, 1);
            let tokens = self.uploaded(|upload| upload.slot_rows, 0);
            self.copy("in", ExchangeArgs { rows: slots as i32, row_pitch: 1, tokens, ..by_slot });
        }
    }

    fn targets_args(&self, stretch: Stretch) -> TargetsArgs {
        let network = self.context.network;
        let mut first_words = [network.vocab_size as i32; _];
        first_words[0] = 0;
        for (first, tail) in first_words[1..].iter_mut().zip(&network.softmax.tails) {
            *first = tail.ids.start as i32;
        }
        TargetsArgs {
            targets: stretch.call.targets.unwrap_or(0) + (stretch.tokens.start * size_of::<i64>()) as u64,
            ignored: stretch.call.ignored_target,
            token_count: stretch.tokens.len() as i32,
            rows: self.shape.rows as i32,
            row_multiple: self.shape.task.live_rows(1) as i32,
            first_words,
            fewest_parts: self.io.parts.map(|parts| parts.count(self.shape.rows) as i32),
            most_parts: self.io.parts.map(|parts| parts.most() as i32),
            clusters: self.uploaded(|upload| upload.clusters, 0),
            tokens: self.row_tokens(),
            head_targets: self.uploaded(|upload| upload.head_targets, 0),
            slots: if self.shape.slots() > 0 { self.uploaded(|upload| upload.slots, 0) } else { 0 },
            slot_rows: self.uploaded(|upload| upload.slot_rows, 0),
            slot_targets: self.uploaded(|upload| upload.slot_targets, 0),
        }
    }
}
