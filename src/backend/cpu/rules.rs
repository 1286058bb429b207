//! What each optimiser does to a run of parameters, given their gradient.

use super::simd::{SUBNORMAL_GUARD, vectorized};
use crate::backend::Step;
use crate::backend::optimizer::ADAMW_EPSILON;

/// AdamW's mean squares stop shrinking here, short of subnormal numbers and far below its epsilon's square.
const SMALLEST_SQUARE: f32 = 1e-30;

/// A clipped gradient, with the normalisation's share: `mix[0] · raw + mix[1] · value`. It is zero without `raw`.
#[derive(Clone, Copy)]
pub(super) struct Gradient<'a> {
    pub raw: Option<&'a [f32]>,
    pub mix: [f32; 2],
}

/// AdamW's factors for one step.
#[derive(Clone, Copy)]
pub(super) struct AdamW {
    betas: [f32; 2],
    decay: f32,
    /// These two undo the bias of means that started from zero.
    step_size: f32,
    root_correction: f32,
}

impl AdamW {
    /// The factors for the `count`th update, from 1, at the rate `lr`.
    pub fn new(update: &Step, lr: f32, count: u64) -> AdamW {
        let [first, second] = update.betas.map(|beta| 1.0 - f64::from(beta).powf(count as f64));
        AdamW {
            betas: update.betas,
            decay: lr * update.weight_decay,
            step_size: (f64::from(lr) / first) as f32,
            root_correction: second.sqrt().recip() as f32,
        }
    }

    #[inline(always)]
    fn move_one(self, value: &mut f32, mean: &mut f32, square: &mut f32, gradient: f32) {
        let [beta1, beta2] = self.betas;
        *mean = beta1 * *mean + (1.0 - beta1) * gradient + SUBNORMAL_GUARD - SUBNORMAL_GUARD;
        *square = (beta2 * *square + (1.0 - beta2) * gradient * gradient).max(SMALLEST_SQUARE);
        let root = square.sqrt() * self.root_correction + ADAMW_EPSILON;
        *value -= self.decay * *value + self.step_size * *mean / root;
    }
}

/// Adds `gradient` to the `velocity`, and returns Nesterov's direction.
#[inline(always)]
fn look_ahead(velocity: &mut f32, gradient: f32, momentum: f32) -> f32 {
    // A word that is not seen for long has a velocity that only ever shrinks.
    *velocity = momentum * *velocity + gradient + SUBNORMAL_GUARD - SUBNORMAL_GUARD;
    gradient + momentum * *velocity
}

vectorized! {
    pub(super) fn nesterov<V>(values: &mut [f32], velocities: &mut [f32], gradient: Gradient, update: &Step) {
        let Step { lr, momentum, weight_decay, .. } = *update;
        let decay = lr * weight_decay;
        let Gradient { raw, mix } = gradient;
        let pairs = values.iter_mut().zip(velocities);
        if let Some(raw) = raw {
            for ((value, velocity), raw) in pairs.zip(raw) {
                *value -= decay * *value + lr * look_ahead(velocity, mix[0] * raw + mix[1] * *value, momentum);
            }
        } else {
            for (value, velocity) in pairs {
                *value -= decay * *value + lr * look_ahead(velocity, 0.0, momentum);
            }
        }
    }

    pub(super) fn adamw<V>(values: &mut [f32], means: &mut [f32], squares: &mut [f32], gradient: Gradient, rule: AdamW) {
        let Gradient { raw, mix } = gradient;
        let triples = values.iter_mut().zip(means).zip(squares);
        if let Some(raw) = raw {
            for (((value, mean), square), raw) in triples.zip(raw) {
                rule.move_one(value, mean, square, mix[0] * raw + mix[1] * *value);
            }
        } else {
            for ((value, mean), square) in triples {
                rule.move_one(value, mean, square, 0.0);
            }
        }
    }

    /// Muon's first half: replaces `gradients`, which take `mix` as a [`Gradient`] does, with Nesterov's direction.
    pub(super) fn find_direction<V>(
        values: &[f32],
        velocities: &mut [f32],
        gradients: &mut [f32],
        mix: [f32; 2],
        momentum: f32,
    ) {
        for ((value, velocity), gradient) in values.iter().zip(velocities).zip(gradients) {
            *gradient = look_ahead(velocity, mix[0] * *gradient + mix[1] * value, momentum);
        }
    }

    /// Muon's second half, once the `direction` has been orthogonalised.
    pub(super) fn descend<V>(values: &mut [f32], direction: &[f32], step_size: f32, decay: f32) {
        for (value, direction) in values.iter_mut().zip(direction) {
            *value -= decay * *value + step_size * direction;
        }
    }
}
