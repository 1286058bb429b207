//! Runs an operation on a caller's tensors: packs its parameters and runs its program. Rows are used where they lie,
//! and are copied in and out only if they need padding or another format.

use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use super::cores::{Cores, choose};
use super::memory::{Arena, Memory, span};
use super::parameters::ParameterSet;
use super::pass::{Context, Execution};
use super::plan::Plan;
use super::product::packed::{Direction, Source};
use super::product::toom_cook::Algorithm;
use super::row::{Format, Row, RowMut, copy};
use super::simd::{LANES, packets_for};
use super::state::StateLayout;
use crate::backend::operation::{Borrowed, Call, Kind, Operation, Port, Wiring};
use crate::backend::{Dropout, Learn, Options, Precision};
use crate::data::{Batch, NO_TARGET, Segment};
use crate::error::{Result, ensure};
use crate::tape::program::{Buffer, BufferShape};
use crate::tensor::Field;

/// The threads and the scratch memory that calls have in common.
struct Workshop {
    threads: usize,
    precision: Precision,
    cores: Cores,
    arena: Arena,
}

/// Those that no call is using. There is one for each thread that has called at once, and for each precision.
static IDLE: Mutex<Vec<Workshop>> = Mutex::new(Vec::new());

/// # Safety
/// As for [`Operation::run_on_cpu`].
pub(in crate::backend) unsafe fn run_operation(
    operation: &Operation,
    call: &Call,
    threads: usize,
    precision: Precision,
) -> Result<()> {
    let idle = || IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    let found = idle().extract_if(.., |workshop| workshop.precision == precision).next();
    let workshop = match found.filter(|workshop| workshop.threads == threads) {
        Some(workshop) => workshop,
        None => Workshop::new(threads, precision)?,
    };
    let result = Job { operation, call, cores: &workshop.cores, arena: &workshop.arena }.run();
    idle().push(workshop);
    result
}

impl Workshop {
    fn new(threads: usize, precision: Precision) -> Result<Workshop> {
        let (isa, arithmetic) = choose(&Options { precision, ..Options::default() })?;
        let arena = Arena::default();
        let cores = Cores::new(isa, arithmetic, crate::threads::count(Some(threads))?, &arena.meter)?;
        Ok(Workshop { threads, precision, cores, arena })
    }
}

/// One call, whose tensors the caller of [`run_operation`] has vouched for.
struct Job<'a> {
    operation: &'a Operation,
    call: &'a Call,
    cores: &'a Cores,
    arena: &'a Arena,
}

/// A caller's tensor, and the buffer that stands for it. Each row starts with `parts` runs of `width` values.
struct Rows {
    buffer: Buffer,
    values: *mut [f32],
    row_len: usize,
    parts: usize,
    width: usize,
}

impl<'a> Job<'a> {
    fn run(&self) -> Result<()> {
        let Job { operation, call, cores, arena } = *self;
        let network = &operation.network;
        let batch = self.batch()?;
        let parameter_sets = &self.parameter_sets(&batch)?;
        let layout = &StateLayout::new(network, cores.format);
        let context = Context { network, cores, arena, parameter_sets, layout, profile: None };
        let learn = Learn { dropout: Dropout::OFF, loss_scale: 1.0, accumulate: false, update: None };

        let Wiring { program, imports, exports } = Wiring::new(operation, call);
        let plan = Plan::new(program);
        let mut run = Execution::new(context, &plan.program, &batch, &[], call.learns().then_some(&learn))?;
        run.has_whole_parts = true;
        let rows_of = |(port, buffer): (Port, Buffer)| self.rows(port, buffer, plan.program.buffers[buffer]);
        let [mut imports, mut exports] =
            [imports, exports].map(|wires| wires.into_iter().map(rows_of).collect::<Vec<_>>());
        for rows in [&mut imports, &mut exports].into_iter().flat_map(|all| all.extract_if(.., |rows| self.suits(rows)))
        {
            // SAFETY: the run ends with the call, and no program writes a buffer that it imports.
            let memory = unsafe { Memory::borrowing(rows.values) };
            run.place(rows.buffer, arena.view(memory, rows.parts * packets_for(rows.width)));
        }
        for rows in imports {
            run.allocate(rows.buffer)?;
            self.import(&run, rows);
        }
        let is_softmax = operation.kind == Kind::Softmax;
        if let Some(weights) = call.output_gradient.filter(|_| is_softmax) {
            run.loss_weights = self.read(weights.address, call.tokens);
        }
        let mut logprobs = plan.execute(&mut run)?.into_iter();

        exports.into_iter().for_each(|rows| self.export(&run, rows));
        if let Some(output) = call.output.filter(|_| is_softmax) {
            for (logprob, &target) in self.written(output, call.tokens).iter_mut().zip(&batch.targets) {
                *logprob = if target == NO_TARGET { 0.0 } else { logprobs.next().expect("each target is scored") };
            }
        }
        for ((id, field), &gradient) in operation.parameters().zip(&call.gradients) {
            // A matrix's gradient is already in place.
            if field == Field::Bias {
                let outputs = network.weights[id].outputs();
                self.written(gradient, outputs).copy_from_slice(parameter_sets[id].gradients().part(field, 0..outputs));
            }
        }
        Ok(())
    }

    fn batch(&self) -> Result<Batch> {
        let Call { tokens, sequences, ignored_target, .. } = *self.call;
        let starts: Vec<usize> = match self.call.starts {
            Some(address) => self.read::<i32>(address, sequences + 1).iter().map(|&start| start as usize).collect(),
            None => (0..=tokens).step_by(tokens / sequences).collect(),
        };
        let is_in_order = starts[0] == 0 && starts.is_sorted() && starts[sequences] == tokens;
        ensure!(is_in_order, "the sequences' bounds must rise from 0 to the number of tokens, {tokens}");
        let rows = starts.windows(2).map(|bounds| bounds[0]..bounds[1]).filter(|rows| !rows.is_empty());
        let segments = rows.map(|rows| Segment { rows, position: 0 }).collect();

        let words = self.operation.network.vocab_size as i64;
        let given = self.call.targets.map_or(&[][..], |address| self.read::<i64>(address, tokens));
        let id_of = |&target: &i64| {
            let is_word = (0..words).contains(&target);
            ensure!(is_word || target == ignored_target, "the target {target} is outside the {words} words");
            Ok(if target == ignored_target { NO_TARGET } else { target as u32 })
        };
        let targets = given.iter().map(id_of).collect::<Result<_>>()?;
        Ok(Batch { inputs: vec![0; tokens], targets, segments, lanes: Vec::new() })
    }

    /// Packs the copies that this pass multiplies with.
    fn parameter_sets(&self, batch: &Batch) -> Result<Vec<ParameterSet>> {
        let Job { operation, call, cores, arena: Arena { meter, .. } } = *self;
        let network = &operation.network;
        let mut sets: Vec<_> = network.weights.iter().map(ParameterSet::new).collect();
        let needed = if call.learns() { vec![true; sets.len()] } else { super::needed_to_score(network, batch) };
        let matrices =
            operation.parameters().enumerate().filter(|&(_, (id, field))| field == Field::Matrix && needed[id]);
        for (index, (id, _)) in matrices {
            let weights = &network.weights[id];
            let set = &mut sets[id];
            let len = weights.len(Field::Matrix);
            let matrix = self.read(call.parameters[index].address, len);
            let bias = weights.biased.then(|| self.read(call.parameters[index + 1].address, weights.outputs()));
            let source = Source { weights, first_output: 0, matrix, gains: &[], biases: bias.unwrap_or_default() };
            if call.learns() || call.kept.is_some() {
                let lengths = batch.segments.iter().map(|segment| segment.rows.len());
                set.algorithm = Algorithm::for_training(weights, cores.arithmetic, lengths);
            }
            if !call.learns() || operation.kind == Kind::Softmax {
                set.pack(cores, meter, source, Direction::Forward)?;
            }
            if call.learns() {
                set.pack(cores, meter, source, Direction::Backward)?;
                // SAFETY: the sets end with the call, and a weight gradient is stored float by float.
                set.borrow_gradient(meter, unsafe { Memory::borrowing(self.written(call.gradients[index], len)) })?;
            }
        }
        Ok(sets)
    }

    fn rows(&self, port: Port, buffer: Buffer, BufferShape { width, parts }: BufferShape) -> Rows {
        let tensor = self.call.port(port).expect("the operation has checked its call");
        let row_len = parts * port.part_len(width);
        let values = ptr::slice_from_raw_parts_mut(tensor.address as *mut f32, self.call.tokens * row_len);
        match port {
            // Only we read it, so it stays as it is, with its parts in turns.
            Port::Kept => Rows { buffer, values, row_len, parts: 1, width: parts * packets_for(width) * LANES },
            _ => Rows { buffer, values, row_len, parts, width },
        }
    }

    /// Whether kernels can use the caller's rows where they lie.
    fn suits(&self, rows: &Rows) -> bool {
        self.cores.format == Format::F32 && rows.width.is_multiple_of(LANES) && rows.row_len == rows.parts * rows.width
    }

    fn import(&self, run: &Execution, Rows { buffer, values, row_len, parts, width }: Rows) {
        // SAFETY: as in `read`.
        let theirs = unsafe { &*values };
        self.cores.pool.split(self.call.tokens, row_len, &|rows, scratch| {
            let packets = &mut scratch[..parts * packets_for(width)];
            packets.fill([0.0; LANES]);
            for row in rows {
                let their_parts = theirs[span(row * row_len, parts * width)].chunks(width);
                for (ours, theirs) in packets.chunks_mut(packets_for(width)).zip(their_parts) {
                    ours.as_flattened_mut()[..width].copy_from_slice(theirs);
                }
                // SAFETY: tasks have different rows.
                copy(&self.cores.isa, Row::of(packets), unsafe { run.buffer(buffer).part_mut(row, 0..packets.len()) });
            }
        });
    }

    fn export(&self, run: &Execution, Rows { buffer, values, row_len, parts, width }: Rows) {
        // SAFETY: as in `written`.
        self.cores.pool.split_mut(unsafe { &mut *values }, row_len, row_len, &|first, rows| {
            let mut packets = vec![[0.0; LANES]; parts * packets_for(width)];
            for (row, theirs) in (first..).zip(rows.chunks_mut(row_len)) {
                copy(&self.cores.isa, run.buffer(buffer).row(row), RowMut::of(&mut packets));
                let (their_parts, padding) = theirs.split_at_mut(parts * width);
                for (theirs, ours) in their_parts.chunks_mut(width).zip(packets.chunks(packets_for(width))) {
                    theirs.copy_from_slice(&ours.as_flattened()[..width]);
                }
                padding.fill(0.0);
            }
        });
    }

    fn read<T>(&self, address: u64, len: usize) -> &'a [T] {
        // SAFETY: `run_operation`'s caller has promised a tensor of this type and size.
        unsafe { slice::from_raw_parts(address as *const T, len) }
    }

    fn written(&self, tensor: Borrowed, len: usize) -> &'a mut [f32] {
        // SAFETY: as in `read`, and each tensor that a call writes is asked for once.
        unsafe { slice::from_raw_parts_mut(tensor.address as *mut f32, len) }
    }
}
