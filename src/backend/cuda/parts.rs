//! Into how many parts a cluster's log-sum-exp is divided.

/// `KEPT_ROWS` in `kernels/narrow_tail.cuh`.
pub const KEPT_ROWS: usize = 128;
/// Starting and ending a job takes about as long as this many of its steps.
const JOB_OVERHEAD_STEPS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub enum Parts {
    /// There is one for each strip of a matrix product.
    Fixed(usize),
    /// A narrow tail divides its `steps` of words so that `blocks` are busy, however few its rows. Several waves of
    /// shorter jobs may fill them more evenly than one.
    Spread { blocks: usize, steps: usize, most_waves: usize },
}

impl Parts {
    pub fn count(&self, live_rows: usize) -> usize {
        match *self {
            Parts::Fixed(count) => count,
            Parts::Spread { blocks, steps, most_waves } => {
                let tiles = live_rows.div_ceil(KEPT_ROWS).max(1);
                let duration = |&parts: &usize| {
                    let waves = (tiles * parts).div_ceil(blocks);
                    waves * (steps.div_ceil(parts) + JOB_OVERHEAD_STEPS)
                };
                let choices = (1..=most_waves).map(|waves| (waves * blocks / tiles).clamp(1, steps));
                choices.min_by_key(duration).expect("there is at least one wave")
            }
        }
    }

    /// The most that any number of rows can have.
    pub fn most(&self) -> usize {
        match *self {
            Parts::Fixed(count) => count,
            Parts::Spread { steps, .. } => steps,
        }
    }

    /// The most rows × parts that there can be.
    pub fn capacity(&self, max_rows: usize) -> usize {
        (32..=max_rows).step_by(32).map(|rows| rows * self.count(rows)).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_waves_keep_the_blocks_busy_at_any_number_of_rows() {
        let least_busy = |most_waves| {
            let parts = Parts::Spread { blocks: 132, steps: 1407, most_waves };
            let jobs = (1..=64).map(|tiles| tiles * parts.count(tiles * KEPT_ROWS));
            jobs.map(|jobs| 100 * jobs / jobs.next_multiple_of(132)).min().unwrap()
        };
        assert_eq!(least_busy(1), 68);
        assert!(least_busy(8) >= 95, "{}", least_busy(8));
    }
}
