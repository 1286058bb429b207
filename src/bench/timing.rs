//! How often a piece of work is repeated, and what is kept of its times.

use std::time::Instant;

use crate::error::Result;

/// Enough for a steady 99th percentile.
const MOST_RUNS: usize = 10_000;
/// Of [`Budget::seconds`], on top of it.
const WARM_UP_SHARE: f64 = 0.2;

/// Where a count is not given, time decides it, and there is at least one run.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The runs that are not timed.
    pub warmup: Option<usize>,
    /// The runs that are timed.
    pub repeats: Option<usize>,
    /// How long to go on, if `repeats` is not given.
    pub seconds: f64,
}

/// The times of several runs, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// The median time.
    pub median: f64,
    /// The 99th percentile by nearest rank, which is the slowest of fewer than 100 runs.
    pub p99: f64,
    /// The range of the middle half of the times, as a share of the median. One run has none.
    pub spread: Option<f64>,
    /// The number of times.
    pub runs: usize,
}

impl Budget {
    /// Times `work`. Each run has an input of its own, which `prepare` makes off the clock.
    pub fn time<Input>(
        self,
        mut prepare: impl FnMut() -> Input,
        mut work: impl FnMut(&Input) -> Result<()>,
    ) -> Result<Timing> {
        let mut repeat = |count: Option<usize>, seconds: f64| {
            let mut times = Vec::new();
            let start = Instant::now();
            let has_time = |runs| runs == 0 || (runs < MOST_RUNS && start.elapsed().as_secs_f64() < seconds);
            while count.map_or_else(|| has_time(times.len()), |count| times.len() < count) {
                let input = prepare();
                let start = Instant::now();
                work(&input)?;
                times.push(start.elapsed().as_secs_f64());
            }
            Result::<_>::Ok(times)
        };
        repeat(self.warmup, WARM_UP_SHARE * self.seconds)?;
        Ok(Timing::of(repeat(self.repeats.map(|count| count.max(1)), self.seconds)?))
    }
}

impl Timing {
    /// There must be at least one time.
    pub fn of(mut times: Vec<f64>) -> Timing {
        times.sort_by(f64::total_cmp);
        let runs = times.len();
        let last = runs - 1;
        let median = (times[last / 2] + times[runs / 2]) / 2.0;
        let middle_half = times[last - last / 4] - times[last / 4];
        let spread = (runs > 1).then(|| middle_half / median);
        Timing { median, p99: times[(runs * 99).div_ceil(100) - 1], spread, runs }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_rank() {
        let timing = |count: u32| Timing::of((1..=count).rev().map(f64::from).collect());
        assert_eq!(timing(1), Timing { median: 1.0, p99: 1.0, spread: None, runs: 1 });
        assert_eq!(timing(10), Timing { median: 5.5, p99: 10.0, spread: Some(5.0 / 5.5), runs: 10 });
        assert_eq!(timing(201), Timing { median: 101.0, p99: 199.0, spread: Some(100.0 / 101.0), runs: 201 });
    }

    #[test]
    fn given_counts_are_exact_and_no_time_still_gives_one_run() {
        for (warmup, repeats, expected) in
            [(Some(0), Some(1), (1, 1)), (Some(2), Some(5), (7, 5)), (None, None, (2, 1))]
        {
            let mut calls = 0;
            let timing = Budget { warmup, repeats, seconds: 0.0 }.time(|| calls += 1, |()| Ok(())).unwrap();
            assert_eq!((calls, timing.runs), expected);
        }
    }
}
