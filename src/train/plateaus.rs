//! Counts the validations that do not improve.

use serde::{Deserialize, Serialize};

/// After this many halvings the rate is a millionth of the recipe's, and steps change nothing that could be measured.
const MOST_HALVINGS: u32 = 20;

/// What the schedule and the stopping rule remember of the regular validations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Plateaus {
    pub best_loss: Option<f64>,
    /// The validations that did not improve, each of which has halved the rate.
    pub count: u32,
    /// The validations since the best.
    pub in_a_row: u64,
}

impl Plateaus {
    pub fn have_spent_the_rate(&self) -> bool {
        self.count >= MOST_HALVINGS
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_validation_that_is_not_the_best_counts() {
        let mut plateaus = Plateaus::default();
        // 4.5 improves on the one before it but not on the best, and a tie is no improvement.
        let counts = [5.0, 4.0, 4.8, 4.5, 3.0, 3.0].map(|loss| {
            plateaus.observe(loss);
            (plateaus.count, plateaus.in_a_row)
        });
        assert_eq!(counts, [(0, 0), (0, 0), (1, 1), (2, 2), (2, 0), (3, 1)]);
    }
}
