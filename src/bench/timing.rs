//! The one timing loop, and its statistics.
//!
//! Contenders take turns, so that a machine which is busy for a while slows them alike. Runs within a turn are not
//! independent, so each turn counts as one observation: its median. Intervals come from the observations' ranks, which
//! assumes nothing of their distribution.

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// The share of intervals that hold the true median is at least this.
const CONFIDENCE: f64 = 0.95;
/// Fewer give no interval: the range of six observations is the first to reach that confidence.
const FEWEST_TURNS: usize = 6;
const MOST_TURNS: usize = 20;
const MOST_RUNS_IN_A_TURN: usize = 500;
/// With fewer, no run lies above the 99th percentile.
const RUNS_FOR_A_PERCENTILE: usize = 100;
/// Of [`Budget::seconds`], on top of it.
const WARM_UP_SHARE: f64 = 0.2;

/// Where a count is not given, time decides it.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The runs that are not timed.
    pub warmup: Option<usize>,
    /// The runs that are timed.
    pub repeats: Option<usize>,
    /// How long each contender goes on, if `repeats` is not given. It takes longer if an interval needs more runs.
    pub seconds: f64,
}

/// One contender's times, in seconds.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    runs: Vec<f64>,
    /// The median of each turn.
    turns: Vec<f64>,
}

/// What a contender's times come to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Timing {
    /// The median time.
    pub seconds: f64,
    /// Its 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    /// The 99th percentile by nearest rank.
    pub p99_seconds: Option<f64>,
    /// The range of the middle half of the runs, as a share of the median.
    pub spread: Option<f64>,
    /// The number of runs.
    pub repeats: usize,
}

/// How many times as fast one contender is as another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lead {
    /// The other's time over its own.
    pub ratio: f64,
    /// The ratio's 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    /// What the interval shows.
    pub verdict: Verdict,
}

/// Whether a difference counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The lead's whole interval is above 1.
    Faster,
    /// All of it is below 1.
    Slower,
    /// It holds 1, so there is no lead.
    Same,
    /// There is no interval to judge by.
    Unknown,
}

impl Budget {
    /// Lets some `contenders` take turns. `run` does one run of the contender with that index, and returns its time.
    pub fn take_turns(self, contenders: usize, run: impl FnMut(usize) -> Result<f64>) -> Result<Vec<Samples>> {
        let start = std::time::Instant::now();
        self.take_turns_by(&|| start.elapsed().as_secs_f64(), contenders, run)
    }

    fn take_turns_by(
        self,
        clock: &dyn Fn() -> f64,
        contenders: usize,
        mut run: impl FnMut(usize) -> Result<f64>,
    ) -> Result<Vec<Samples>> {
        let mut repeat = |contender: usize, count: Option<usize>, seconds: f64| {
            let end = clock() + seconds;
            let has_time = |runs| runs == 0 || (runs < MOST_RUNS_IN_A_TURN && clock() < end);
            let mut times = Vec::new();
            while count.map_or_else(|| has_time(times.len()), |count| times.len() < count) {
                times.push(run(contender)?);
            }
            Result::<_>::Ok(times)
        };
        for contender in 0..contenders {
            repeat(contender, self.warmup, WARM_UP_SHARE * self.seconds)?;
        }

        let end = clock() + self.seconds * contenders as f64;
        let turns = self.repeats.map_or(MOST_TURNS, |repeats| repeats.clamp(1, MOST_TURNS));
        let mut all = vec![Samples::default(); contenders];
        for turn in (0..turns).take_while(|&turn| self.repeats.is_some() || turn < FEWEST_TURNS || clock() < end) {
            let count = self.repeats.map(|repeats| (repeats.max(1) + turn) / turns);
            for (contender, samples) in all.iter_mut().enumerate() {
                let times = repeat(contender, count, self.seconds / MOST_TURNS as f64)?;
                // The first run finds another contender's data in the caches. If runs are long, that is negligible.
                let times = if count.is_none() && times.len() > 1 { &times[1..] } else { &times };
                samples.runs.extend(times);
                samples.turns.push(median(times));
            }
        }
        Ok(all)
    }
}

impl Samples {
    /// Sums up these times.
    pub fn timing(&self) -> Timing {
        let runs = sorted(&self.runs);
        let (repeats, last) = (runs.len(), runs.len() - 1);
        let seconds = median(&self.turns);
        Timing {
            seconds,
            interval: interval(&self.turns),
            p99_seconds: (repeats >= RUNS_FOR_A_PERCENTILE).then(|| runs[(repeats * 99).div_ceil(100) - 1]),
            spread: (repeats > 1).then(|| (runs[last - last / 4] - runs[last / 4]) / seconds),
            repeats,
        }
    }

    /// Compares each turn with the same one of a contender that took turns with this one.
    pub fn lead_over(&self, other: &Samples) -> Lead {
        let ratios: Vec<f64> = self.turns.iter().zip(&other.turns).map(|(own, other)| other / own).collect();
        Lead::new(median(&ratios), interval(&ratios))
    }
}

impl Lead {
    /// Judges a ratio by its interval.
    pub fn new(ratio: f64, interval: Option<[f64; 2]>) -> Lead {
        let verdict = match interval {
            Some([low, _]) if low > 1.0 => Verdict::Faster,
            Some([_, high]) if high < 1.0 => Verdict::Slower,
            Some(_) => Verdict::Same,
            None => Verdict::Unknown,
        };
        Lead { ratio, interval, verdict }
    }
}

/// There must be at least one value.
pub fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Each value falls below the true median as a coin falls on heads. So the interval that leaves out `k` values at each
/// end misses it only with twice the chance of at most `k` heads.
fn interval(values: &[f64]) -> Option<[f64; 2]> {
    let count = values.len();
    let mut of_exactly = 0.5f64.powi(count as i32);
    let mut of_at_most = 0.0;
    let is_confident = |&heads: &usize| {
        of_at_most += of_exactly;
        of_exactly *= (count - heads) as f64 / (heads + 1) as f64;
        2.0 * of_at_most <= 1.0 - CONFIDENCE
    };
    let left_out = (0..count).take_while(is_confident).last()?;
    let values = sorted(values);
    Some([values[left_out], values[count - 1 - left_out]])
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::random::Rng;

    /// Contenders that need these times, on a clock of the test's own. The machine is three times as slow in every other
    /// second, each run varies by a tenth, and one in twenty is interrupted.
    fn on_a_busy_machine(seed: u64, budget: Budget, needs: [f64; 2]) -> Vec<Samples> {
        let mut rng = Rng::new(seed);
        let now = Cell::new(2.0 * rng.uniform());
        let run = |contender: usize| {
            let load = if now.get() % 2.0 < 1.0 { 1.0 } else { 3.0 };
            let interruption = if rng.below(20) == 0 { 4.0 } else { 1.0 };
            let seconds = needs[contender] * load * interruption * (0.9 + 0.2 * rng.uniform());
            now.set(now.get() + seconds);
            Ok(seconds)
        };
        budget.take_turns_by(&|| now.get(), 2, run).unwrap()
    }

    fn leads(seconds: f64, needs: [f64; 2]) -> impl Iterator<Item = Lead> {
        (0..200).map(move |seed| {
            let samples = on_a_busy_machine(seed, Budget { warmup: None, repeats: None, seconds }, needs);
            samples[0].lead_over(&samples[1])
        })
    }

    #[test]
    fn a_planted_difference_lies_inside_the_interval() {
        for seconds in [0.1, 3.0] {
            let holds = |lead: &Lead| lead.interval.is_some_and(|[low, high]| (low..=high).contains(&1.5));
            assert!(leads(seconds, [0.002, 0.003]).filter(holds).count() >= 185);
        }
        let is_sharp =
            |lead: &Lead| lead.verdict == Verdict::Faster && lead.interval.is_some_and(|[_, high]| high < 1.6);
        assert!(leads(3.0, [0.002, 0.003]).filter(is_sharp).count() >= 185);
    }

    #[test]
    fn two_copies_of_one_model_have_no_lead() {
        for seconds in [0.1, 3.0] {
            assert!(leads(seconds, [0.002; 2]).filter(|lead| lead.verdict == Verdict::Same).count() >= 185);
        }
    }

    #[test]
    fn intervals_have_the_ranks_of_the_sign_tests_table() {
        let ranks = |count: usize| interval(&(1..=count).rev().map(|rank| rank as f64).collect::<Vec<_>>());
        let expected = [None, Some([1.0, 6.0]), Some([2.0, 9.0]), Some([6.0, 15.0])];
        assert_eq!([FEWEST_TURNS - 1, FEWEST_TURNS, 10, 20].map(ranks), expected);
    }

    #[test]
    fn counts_are_exact_and_a_statistic_has_the_runs_that_it_needs() {
        let timing = |warmup, repeats| {
            let mut calls = 0.0;
            let count = |_| {
                calls += 1.0;
                Ok(calls)
            };
            Budget { warmup, repeats, seconds: 0.0 }.take_turns(1, count).unwrap()[0].timing()
        };
        let alone = Timing { seconds: 3.0, interval: None, p99_seconds: None, spread: None, repeats: 1 };
        assert_eq!(timing(Some(2), Some(1)), alone);
        let six = Timing { seconds: 4.5, interval: Some([2.0, 7.0]), spread: Some(3.0 / 4.5), repeats: 6, ..alone };
        assert_eq!(timing(None, None), six);
        assert_eq!(timing(Some(0), Some(99)).p99_seconds, None);
        let many = timing(Some(0), Some(201));
        assert_eq!((many.p99_seconds, many.repeats), (Some(199.0), 201));
    }
}
