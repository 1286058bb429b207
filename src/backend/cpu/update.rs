//! The update, in two sweeps. The first measures the gradient. The second takes sixteen rows at a time through the
//! normalisation's gradient, clipping, the optimiser's step and repacking, while they are in cache. Between the two,
//! Muon turns a hidden matrix's gradient into its direction.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::cores::Cores;
use super::memory::span;
use super::parameters::ParameterSet;
use super::pass::Context;
use super::reduce::{dot, inverse_norm};
use super::rules::{AdamW, Gradient, adamw, descend, find_direction, nesterov};
use super::simd::{Isa, LANES, Packet};
use crate::backend::optimizer::{SMALLEST_DIRECTION, muon_flops, muon_scale};
use crate::backend::profile::{Pass, Work};
use crate::backend::{Optimizer, Step};
use crate::error::Result;
use crate::tensor::Field;

/// What one field's parameters do with their gradient.
#[derive(Clone, Copy)]
enum Rule {
    Nesterov,
    AdamW(AdamW),
    /// The gradient's place holds the orthogonalised direction, which is taken with this factor.
    Muon(f32),
}

/// Takes the step of one [`ParameterSet`].
struct Stepper<'a> {
    isa: &'a Isa,
    parameters: &'a ParameterSet,
    update: &'a Step,
    /// The factor that clipping gives the gradient.
    clip: f32,
    of_matrix: Rule,
    /// The rule of the gains and the biases.
    of_vectors: Rule,
}

/// Returns the gradient's norm, and whether the parameters changed. If they do, this is their `count`th update.
pub(super) fn update(context: &Context, update: &Step, count: u64, loss_is_finite: bool) -> Result<(f64, bool)> {
    let Context { cores, parameter_sets, network, .. } = *context;
    let mut square = 0.0;
    for parameters in parameter_sets {
        context.timed("update_norm", &parameters.weights.name, Pass::Update, || {
            // SAFETY: each packet comes once.
            square +=
                sum_over_packets(context, parameters, &|packet| unsafe { measure(&cores.isa, parameters, packet) });
            traffic(parameters, 1 + usize::from(parameters.weights.normalized))
        });
    }
    let norm = square.sqrt();
    if !(loss_is_finite && norm.is_finite()) {
        return Ok((norm, false));
    }
    let mut clip = 1.0;
    if update.clip > 0.0 {
        clip = (f64::from(update.clip) / (norm + 1e-6)).min(1.0) as f32;
    }
    let mut steppers = Vec::new();
    for (id, parameters) in parameter_sets.iter().enumerate() {
        let adamw_at = |lr| Rule::AdamW(AdamW::new(update, lr, count));
        let (of_matrix, of_vectors) = match update.optimizer {
            Optimizer::Nesterov => (Rule::Nesterov, Rule::Nesterov),
            Optimizer::AdamW | Optimizer::Muon if network.weights[id].is_table => {
                (adamw_at(update.lr * update.table_lr_scale), adamw_at(update.lr))
            }
            Optimizer::AdamW => (adamw_at(update.lr), adamw_at(update.lr)),
            Optimizer::Muon => (Rule::Muon(muon_scale(network, id)), adamw_at(update.lr)),
        };
        steppers.push(Stepper { isa: &cores.isa, parameters, update, clip, of_matrix, of_vectors });
    }
    let by_muon: Vec<&Stepper> = steppers.iter().filter(|stepper| matches!(stepper.of_matrix, Rule::Muon(_))).collect();
    if !by_muon.is_empty() {
        context.try_timed("update_muon", "", Pass::Update, || orthogonalize_all(context, by_muon))?;
    }
    steppers.iter().for_each(|stepper| stepper.take(context));
    Ok((norm, true))
}

/// A matrix that has more than a thread's share of the work gets all threads. Each of the others gets one, in whose
/// cache it then stays through its fifteen products.
fn orthogonalize_all(context: &Context, mut steppers: Vec<&Stepper>) -> Result<Work> {
    let Context { cores, arena, .. } = *context;
    let cost =
        |stepper: &&Stepper| muon_flops(stepper.parameters.weights.outputs(), stepper.parameters.weights.row_len());
    steppers.sort_by_key(|stepper| Reverse(cost(stepper)));
    let threads = cores.pool.threads();
    let share = steppers.iter().map(cost).sum::<u64>() / threads as u64;
    let (large, small) = steppers.split_at(steppers.partition_point(|stepper| threads == 1 || cost(stepper) > share));
    let mut works = large.iter().map(|stepper| stepper.orthogonalize(context)).collect::<Vec<_>>();

    let shared = Mutex::new((small.iter(), &mut works));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    cores.pool.run(threads.min(small.len()), &|_, _| match Cores::new(cores.isa, cores.arithmetic, 1, &arena.meter) {
        Ok(alone) => {
            for stepper in std::iter::from_fn(|| lock().0.next()) {
                let work = stepper.orthogonalize(&Context { cores: &alone, ..*context });
                lock().1.push(work);
            }
        }
        Err(refusal) => lock().1.push(Err(refusal)),
    });
    works.into_iter().try_fold(Work::default(), |mut total, work| {
        total += work?;
        Ok(total)
    })
}

/// Sums `term` over the packets of columns that have a gradient, on all threads and in a fixed order.
fn sum_over_packets(context: &Context, parameters: &ParameterSet, term: &(dyn Fn(usize) -> f64 + Sync)) -> f64 {
    let mut terms = vec![0.0; parameters.output_packets()];
    context.cores.pool.split_mut(&mut terms, 1, LANES * parameters.weights.row_len(), &|first, terms| {
        for (packet, place) in (first..).zip(terms).filter(|&(packet, _)| parameters.has_gradient(packet)) {
            *place = term(packet);
        }
    });
    terms.iter().sum()
}

fn traffic(parameters: &ParameterSet, sweeps: usize) -> Work {
    Context::traffic(sweeps * parameters.weights.len(Field::Matrix))
}

/// Returns the squared norm of the gradient of one packet of columns, and sets the gradient of their gains.
///
/// # Safety
/// Nothing else may use that packet's gradients meanwhile.
unsafe fn measure(isa: &Isa, parameters: &ParameterSet, packet: usize) -> f64 {
    let outputs = parameters.outputs_in(packet);
    let row_len = parameters.weights.row_len();
    let gradients = parameters.gradients();
    let square = |field, range| {
        let values = gradients.part(field, range);
        dot(isa, values, values)
    };
    let mut total = if parameters.weights.biased { square(Field::Bias, outputs.clone()) } else { 0.0 };
    if !parameters.weights.normalized {
        return total + square(Field::Matrix, outputs.start * row_len..outputs.end * row_len);
    }
    for output in outputs {
        let place = span(output * row_len, row_len);
        let row = parameters.values().part(Field::Matrix, place.clone());
        let inverse = f64::from(inverse_norm(isa, row));
        // The gain takes the gradient along the row, and the row takes the rest, scaled.
        let along = dot(isa, gradients.part(Field::Matrix, place.clone()), row) * inverse;
        let scale = f64::from(parameters.values().part(Field::Gain, span(output, 1))[0]) * inverse;
        let across_squared = (square(Field::Matrix, place) - along * along).abs();
        total += along * along + scale * scale * across_squared;
        // SAFETY: the caller's promise.
        unsafe { gradients.part_mut(Field::Gain, span(output, 1))[0] = along as f32 };
    }
    total
}

impl Stepper<'_> {
    /// Replaces the matrix's gradient with Muon's direction.
    fn orthogonalize(&self, context: &Context) -> Result<Work> {
        let (parameters, weights) = (self.parameters, &self.parameters.weights);
        // SAFETY: each packet comes once.
        let square = sum_over_packets(context, parameters, &|packet| unsafe { self.find_direction(packet) });
        // SAFETY: that job has ended, and any other has a different matrix.
        let direction = unsafe { parameters.gradients().part_mut(Field::Matrix, 0..weights.len(Field::Matrix)) };
        context.orthogonalize(direction, weights.row_len(), (square.sqrt() as f32).max(SMALLEST_DIRECTION))
    }

    fn take(&self, context: &Context) {
        let parameters = self.parameters;
        let weights = &parameters.weights;
        context.timed("update_step", &weights.name, Pass::Update, || {
            context.cores.pool.split(parameters.output_packets(), LANES * weights.row_len(), &|packets, scratch| {
                for packet in packets {
                    // SAFETY: tasks have different packets.
                    unsafe { self.move_packet(packet, scratch) };
                }
            });
            // The values and the optimiser's state are read and written.
            let sweeps = match self.of_matrix {
                Rule::Muon(_) => 2,
                Rule::Nesterov => 4,
                Rule::AdamW(_) => 6,
            };
            let mut work = traffic(parameters, sweeps);
            if weights.is_multiplied {
                // These also read a gradient, and are packed.
                let len = weights.len(Field::Matrix);
                work += Context::traffic(len + len / context.cores.arithmetic.per_word());
            }
            work
        });
    }

    /// Calls `piece` with each run of the matrix in one packet of columns, and the mix of its [`Gradient`].
    fn for_each_piece(&self, packet: usize, mut piece: impl FnMut(Range<usize>, [f32; 2])) {
        let Stepper { isa, parameters, clip, .. } = *self;
        let outputs = parameters.outputs_in(packet);
        let row_len = parameters.weights.row_len();
        if !parameters.weights.normalized {
            return piece(outputs.start * row_len..outputs.end * row_len, [clip, 0.0]);
        }
        for output in outputs {
            let place = span(output * row_len, row_len);
            let inverse = inverse_norm(isa, parameters.values().part(Field::Matrix, place.clone()));
            let scale = clip * parameters.values().part(Field::Gain, span(output, 1))[0] * inverse;
            let along = parameters.gradients().part(Field::Gain, span(output, 1))[0];
            piece(place, [scale, -scale * along * inverse]);
        }
    }

    /// Turns the gradient of one packet of columns into Muon's direction, and returns its squared norm.
    ///
    /// # Safety
    /// Nothing else may use that packet's gradients or momentum meanwhile.
    unsafe fn find_direction(&self, packet: usize) -> f64 {
        let parameters = self.parameters;
        let mut square = 0.0;
        self.for_each_piece(packet, |place, mix| {
            let stores = [parameters.momentum(), parameters.gradients()];
            // SAFETY: the caller's promise.
            let [velocities, direction] = stores.map(|store| unsafe { store.part_mut(Field::Matrix, place.clone()) });
            let values = parameters.values().part(Field::Matrix, place);
            find_direction(self.isa, values, velocities, direction, mix, self.update.momentum);
            square += dot(self.isa, direction, direction);
        });
        square
    }

    /// Updates the parameters of one packet of columns, and packs them again.
    ///
    /// # Safety
    /// Nothing else may use that packet's parameters, optimiser's state or packed weights meanwhile.
    unsafe fn move_packet(&self, packet: usize, scratch: &mut [Packet]) {
        let Stepper { isa, parameters, update, .. } = *self;
        let apply = |rule, field, place: Range<usize>, mix| {
            let raw = parameters.gradients().part(field, place.clone());
            let gradient = Gradient { raw: parameters.has_gradient(packet).then_some(raw), mix };
            let stores = [parameters.values(), parameters.momentum()];
            // SAFETY: the caller's promise.
            let [values, momentum] = stores.map(|store| unsafe { store.part_mut(field, place.clone()) });
            match rule {
                Rule::Nesterov => nesterov(isa, values, momentum, gradient, update),
                Rule::AdamW(factors) => {
                    // SAFETY: as above.
                    let squares = unsafe { parameters.squares().part_mut(field, place) };
                    adamw(isa, values, momentum, squares, gradient, factors);
                }
                Rule::Muon(scale) => descend(isa, values, raw, update.lr * scale, update.lr * update.weight_decay),
            }
        };
        self.for_each_piece(packet, |place, mix| apply(self.of_matrix, Field::Matrix, place, mix));
        let outputs = parameters.outputs_in(packet);
        for field in parameters.weights.fields().filter(|&field| field != Field::Matrix) {
            apply(self.of_vectors, field, outputs.clone(), [self.clip, 0.0]);
        }
        if let Some(copy) = parameters.forward_copy() {
            let source = parameters.values().source(&parameters.weights, outputs);
            // SAFETY: the caller's promise.
            unsafe { copy.pack_columns(isa, source, packet, scratch) };
        }
    }
}
