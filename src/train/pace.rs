//! How fast a run goes. Nothing that is trained depends on it.

use std::mem;
use std::time::{Duration, Instant};

/// The time left is estimated after this many steps or this much time, whichever comes first.
const STEPS_FOR_ESTIMATE: usize = 20;
const TIME_FOR_ESTIMATE: Duration = Duration::from_secs(2);

/// The work of some steps. A step's time is that of submitting it and of collecting it, whichever of the two a device
/// works in.
#[derive(Clone, Copy, Default)]
pub(super) struct Effort {
    pub tokens: u64,
    pub flops: f64,
    pub time: Duration,
}

pub(super) struct Pace {
    /// The step at which the recipe's epochs or steps end.
    pub last_step: u64,
    lap_start: Instant,
    since_logged: Effort,
    /// The times of the first steps, until they have given their estimate.
    first_steps: Option<Vec<Duration>>,
}

impl Pace {
    pub fn new(last_step: u64) -> Pace {
        Pace { last_step, lap_start: Instant::now(), since_logged: Effort::default(), first_steps: Some(Vec::new()) }
    }

    /// Returns the time since the last call.
    pub fn lap(&mut self) -> Duration {
        mem::replace(&mut self.lap_start, Instant::now()).elapsed()
    }

    /// Adds a step that has just been collected. Returns the tokens and the TFLOP a second since the last logged step.
    pub fn add(&mut self, submitting: Effort, is_logged: bool) -> (f64, f64) {
        let time = submitting.time + self.lap();
        if let Some(times) = &mut self.first_steps {
            times.push(time);
        }
        self.since_logged.tokens += submitting.tokens;
        self.since_logged.flops += submitting.flops;
        self.since_logged.time += time;
        let Effort { tokens, flops, time } = self.since_logged;
        if is_logged {
            self.since_logged = Effort::default();
        }
        (tokens as f64 / time.as_secs_f64(), flops / 1e12 / time.as_secs_f64())
    }

    /// Returns the seconds that the steps after `step` will take, once, as soon as enough have been seen. The first
    /// steps are slow, since they allocate, so it goes by the lower median.
    pub fn take_estimate(&mut self, step: u64) -> Option<f64> {
        let is_enough = |times: &mut Vec<Duration>| {
            let has_taken_long = times.len() >= 2 && times.iter().sum::<Duration>() >= TIME_FOR_ESTIMATE;
            has_taken_long || times.len() >= STEPS_FOR_ESTIMATE
        };
        let mut times = self.first_steps.take_if(is_enough)?;
        times.sort();
        Some(times[(times.len() - 1) / 2].as_secs_f64() * self.last_step.saturating_sub(step) as f64)
    }
}
