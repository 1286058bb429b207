//! The update, in two sweeps. The first measures the gradient. The second takes sixteen rows at a time through the
//! normalisation's gradient, clipping, the Nesterov step and repacking, while they are in cache.

use super::cores::Cores;
use super::memory::span;
use super::parameters::ParameterSet;
use super::pass::Context;
use super::reduce::{dot, inverse_norm};
use super::simd::{Isa, LANES, Packet, SUBNORMAL_GUARD, vectorized};
use crate::backend::Update;
use crate::backend::profile::{Pass, Work};
use crate::tensor::Field;

/// Returns the gradient's norm, and whether the parameters changed.
pub(super) fn update(context: &Context, update: &Update, loss_is_finite: bool) -> (f64, bool) {
    let Context { cores, parameter_sets, .. } = *context;
    let mut square = 0.0;
    for parameters in parameter_sets {
        context.timed("update_norm", &parameters.weights.name, Pass::Update, || {
            let mut squares = vec![0.0; parameters.output_packets()];
            cores.pool.split_mut(&mut squares, 1, LANES * parameters.weights.row_len(), &|first, squares| {
                for (packet, square) in (first..).zip(squares).filter(|&(packet, _)| parameters.has_gradient(packet)) {
                    // SAFETY: tasks have different packets.
                    *square = unsafe { measure(&cores.isa, parameters, packet) };
                }
            });
            square += squares.iter().sum::<f64>();
            traffic(parameters, 1 + usize::from(parameters.weights.normalized))
        });
    }
    let norm = square.sqrt();
    let applies = loss_is_finite && norm.is_finite();
    let mut clip = 1.0;
    if update.clip > 0.0 {
        clip = (f64::from(update.clip) / (norm + 1e-6)).min(1.0) as f32;
    }
    for parameters in parameter_sets {
        context.timed("update_step", &parameters.weights.name, Pass::Update, || {
            if !applies {
                return Work::default();
            }
            cores.pool.split(parameters.output_packets(), LANES * parameters.weights.row_len(), &|packets, scratch| {
                for packet in packets {
                    // SAFETY: tasks have different packets.
                    unsafe { step(cores, parameters, packet, update, clip, scratch) };
                }
            });
            // Values and momentum are read and written. Multiplied weights also read a gradient, and are packed.
            let mut work = traffic(parameters, 4);
            if parameters.weights.role.is_multiplied() {
                let len = parameters.weights.len(Field::Matrix);
                work += Context::traffic(len + len / cores.arithmetic.per_word());
            }
            work
        });
    }
    (norm, applies)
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

/// Updates the parameters of one packet of columns, and packs them again.
///
/// # Safety
/// Nothing else may use that packet's parameters, momentum or packed weights meanwhile.
unsafe fn step(
    cores: &Cores,
    parameters: &ParameterSet,
    packet: usize,
    update: &Update,
    clip: f32,
    scratch: &mut [Packet],
) {
    let isa = &cores.isa;
    let outputs = parameters.outputs_in(packet);
    let row_len = parameters.weights.row_len();
    let gradients = parameters.gradients();
    let apply = |field, place: std::ops::Range<usize>, mix| {
        // SAFETY: the caller's promise.
        let values = unsafe { parameters.values().part_mut(field, place.clone()) };
        // SAFETY: as above.
        let momentum = unsafe { parameters.momentum().part_mut(field, place.clone()) };
        let gradients = parameters.has_gradient(packet).then(|| gradients.part(field, place));
        nesterov(isa, values, momentum, gradients, mix, update);
    };
    if parameters.weights.normalized {
        for output in outputs.clone() {
            let place = span(output * row_len, row_len);
            let inverse = inverse_norm(isa, parameters.values().part(Field::Matrix, place.clone()));
            let scale = clip * parameters.values().part(Field::Gain, span(output, 1))[0] * inverse;
            let along = gradients.part(Field::Gain, span(output, 1))[0];
            apply(Field::Matrix, place, [scale, -scale * along * inverse]);
        }
    } else {
        apply(Field::Matrix, outputs.start * row_len..outputs.end * row_len, [clip, 0.0]);
    }
    for field in parameters.weights.fields().filter(|&field| field != Field::Matrix) {
        apply(field, outputs.clone(), [clip, 0.0]);
    }
    if let Some(copy) = parameters.forward_copy() {
        let source = parameters.values().source(&parameters.weights, outputs);
        // SAFETY: the caller's promise.
        unsafe { copy.pack_columns(isa, source, packet, scratch) };
    }
}

#[inline(always)]
fn move_one(value: &mut f32, velocity: &mut f32, gradient: f32, update: &Update) {
    let Update { lr, momentum, weight_decay, .. } = *update;
    // A word that is not seen for long has a velocity that only ever shrinks.
    *velocity = momentum * *velocity + gradient + SUBNORMAL_GUARD - SUBNORMAL_GUARD;
    *value -= lr * weight_decay * *value + lr * (gradient + momentum * *velocity);
}

vectorized! {
    /// Takes one Nesterov step, whose gradient is `mix[0] · gradient + mix[1] · value`, or zero if there is none.
    fn nesterov<V>(
        values: &mut [f32],
        velocities: &mut [f32],
        gradients: Option<&[f32]>,
        mix: [f32; 2],
        update: &Update,
    ) {
        let pairs = values.iter_mut().zip(velocities);
        match gradients {
            Some(gradients) => {
                for ((value, velocity), gradient) in pairs.zip(gradients) {
                    move_one(value, velocity, mix[0] * gradient + mix[1] * *value, update);
                }
            }
            None => {
                for (value, velocity) in pairs {
                    move_one(value, velocity, 0.0, update);
                }
            }
        }
    }
}
