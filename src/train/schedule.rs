//! The learning rate of each step.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use super::recipe::Recipe;

/// After this many halvings the rate is a millionth of the recipe's, and steps change nothing that could be measured.
const MOST_HALVINGS: u32 = 20;

/// How the learning rate falls, after any warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Halve it after each validation that does not improve on the best
    Plateau,
    /// Follow half a cosine to zero at the end of the run
    Cosine,
    /// Hold it for a share of the run, then lower it in a line to zero at the end
    Linear,
    /// Keep it
    Constant,
}

/// What the schedule and the stopping rule remember of the regular validations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Plateaus {
    best_loss: Option<f64>,
    /// The validations that did not improve, each of which has halved the rate.
    count: u32,
    /// The validations since the best.
    pub in_a_row: u64,
}

impl Plateaus {
    pub fn have_spent_the_rate(&self) -> bool {
        self.count >= MOST_HALVINGS
    }

    pub fn restore_the_rate(&mut self) {
        self.count = 0;
    }

    pub fn observe(&mut self, loss: f64) {
        if self.best_loss.is_none_or(|best| loss < best) {
            self.best_loss = Some(loss);
            self.in_a_row = 0;
        } else {
            self.count = self.count.saturating_add(1);
            self.in_a_row = self.in_a_row.saturating_add(1);
        }
    }
}

/// The rate of `step`, counted from 1, which starts when the share `done` of the run is over.
pub(super) fn learning_rate(recipe: &Recipe, plateaus: &Plateaus, step: u64, done: f64) -> f32 {
    let rise = if step < recipe.warmup { step as f64 / recipe.warmup as f64 } else { 1.0 };
    let fall = match recipe.schedule {
        Schedule::Plateau => 0.5f64.powf(plateaus.count.into()),
        Schedule::Cosine => (1.0 + (PI * done.min(1.0)).cos()) / 2.0,
        Schedule::Linear => ((1.0 - done) / (1.0 - f64::from(recipe.hold))).clamp(0.0, 1.0),
        Schedule::Constant => 1.0,
    };
    (f64::from(recipe.lr) * rise * fall) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates_after(schedule: Schedule, losses: &[f64]) -> Vec<(f32, u64)> {
        let recipe = Recipe { lr: 2.0, schedule, ..Recipe::default() };
        let mut plateaus = Plateaus::default();
        let observe = |&loss: &f64| {
            plateaus.observe(loss);
            (learning_rate(&recipe, &plateaus, 1, 0.0), plateaus.in_a_row)
        };
        losses.iter().map(observe).collect()
    }

    #[test]
    fn plateau_halves_after_each_validation_that_is_not_the_best() {
        // 4.5 improves on the one before it but not on the best, and a tie is no improvement.
        let rates = rates_after(Schedule::Plateau, &[5.0, 4.0, 4.8, 4.5, 3.0, 3.0]);
        assert_eq!(rates, [(2.0, 0), (2.0, 0), (1.0, 1), (0.5, 2), (0.5, 0), (0.25, 1)]);
    }

    #[test]
    fn other_schedules_ignore_validation() {
        for schedule in [Schedule::Constant, Schedule::Cosine] {
            assert_eq!(rates_after(schedule, &[4.0, 5.0]), [(2.0, 0), (2.0, 1)]);
        }
    }

    #[test]
    fn cosine_falls_from_the_rate_to_zero_and_stays_there() {
        let recipe = Recipe { lr: 2.0, schedule: Schedule::Cosine, ..Recipe::default() };
        let rates = [0.0, 1.0 / 3.0, 0.5, 1.0, 1.5].map(|done| learning_rate(&recipe, &Plateaus::default(), 9, done));
        assert_eq!(rates, [2.0, 1.5, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn linear_holds_and_then_falls_in_a_line_to_zero() {
        let recipe = Recipe { lr: 2.0, schedule: Schedule::Linear, hold: 0.5, ..Recipe::default() };
        let rates = [0.0, 0.5, 0.625, 1.0, 1.5].map(|done| learning_rate(&recipe, &Plateaus::default(), 9, done));
        assert_eq!(rates, [2.0, 2.0, 1.5, 0.0, 0.0]);
    }

    #[test]
    fn warm_up_reaches_the_rate_at_its_last_step() {
        let recipe = Recipe { lr: 2.0, warmup: 4, ..Recipe::default() };
        let rates = [1, 2, 3, 4, 5].map(|step| learning_rate(&recipe, &Plateaus::default(), step, 0.0));
        assert_eq!(rates, [0.5, 1.0, 1.5, 2.0, 2.0]);
    }
}
