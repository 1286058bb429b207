//! How the learning rate falls.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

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

impl Schedule {
    /// Returns the share of the rate that is left when the share `done` of the run is over.
    pub(super) fn factor(self, done: f64, hold: f32, plateaus: u32) -> f64 {
        match self {
            Schedule::Plateau => 0.5f64.powf(plateaus.into()),
            Schedule::Cosine => (1.0 + (PI * done.min(1.0)).cos()) / 2.0,
            Schedule::Linear => ((1.0 - done) / (1.0 - f64::from(hold))).clamp(0.0, 1.0),
            Schedule::Constant => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Recipe;

    #[test]
    fn each_schedule_has_its_formulas_values() {
        let shares = [0.0, 1.0 / 3.0, 0.5, 0.625, 1.0, 1.5];
        let rates =
            |schedule| shares.map(|done| Recipe { lr: 2.0, schedule, hold: 0.5, ..Recipe::default() }.rate(9, done, 2));
        assert_eq!(rates(Schedule::Plateau), [0.5; 6]);
        assert_eq!(rates(Schedule::Constant), [2.0; 6]);
        assert_eq!(rates(Schedule::Linear), [2.0, 2.0, 2.0, 1.5, 0.0, 0.0]);
        assert_eq!(rates(Schedule::Cosine), [2.0, 1.5, 1.0, 0.617_316_54, 0.0, 0.0]);
    }

    #[test]
    fn warm_up_reaches_the_rate_at_its_last_step() {
        let recipe = Recipe { lr: 2.0, warmup: 4, ..Recipe::default() };
        assert_eq!([1, 2, 3, 4, 5].map(|step| recipe.rate(step, 0.0, 0)), [0.5, 1.0, 1.5, 2.0, 2.0]);
    }
}
