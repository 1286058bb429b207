//! Tells whether weights have diverged, before they replace any that are saved.
//!
//! A step's loss cannot tell, since it is taken before the update. Nor can validation, which a run may lack and which
//! also worsens when a model learns its text by heart. So the weights score a fixed sample of the training text, and
//! are judged by the lowest such loss at the run's *milestones*. Those are the same steps however often it is resumed.

use super::parts::Divider;
use crate::backend::Engine;
use crate::data::{Batch, Batches, Cursor};
use crate::error::{Error, Result};
use crate::ranks::Team;

/// The sample is the run's first batches, up to the one that reaches this many targets.
const SAMPLE_TARGETS: usize = 1024;
/// Sound weights may lose this share of what they had learnt, as after a rise in the learning rate.
const TOLERATED_SHARE: f64 = 0.75;
/// They may always lose this many nats a token.
const TOLERATED_NATS: f64 = 0.5;
/// But they are never more than this much worse than guessing, or than a start that was worse than that.
const NATS_OVER_GUESSING: f64 = 0.25;
/// Weights that are this many nats worse still are taken never to recover.
const HOPELESS_NATS: f64 = 2.0;

/// Milestones come ever further apart, up to a limit.
pub(super) fn is_milestone(step: u64) -> bool {
    (step >= 16 && step.is_power_of_two()) || step.is_multiple_of(1024)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Sound,
    /// The weights are not to be saved, but training may yet mend them.
    Doubtful,
    Hopeless,
}

/// The first batches of a run, which fit the device because it trains on them.
pub(super) struct Sample(Vec<Batch>);

impl Sample {
    pub fn draw(batches: &Batches) -> Result<Sample> {
        let mut sample = Vec::new();
        let mut cursor = Cursor::default();
        let mut targets = 0;
        while targets < SAMPLE_TARGETS && cursor.epoch == 0 {
            let batch = sample.push_mut(Batch::new());
            cursor = batches.fill(cursor, batch)?;
            targets += batch.target_count();
        }
        Ok(Sample(sample))
    }

    /// Returns the mean loss without dropout, with the same bits on every rank.
    pub fn loss(&self, engine: &mut Engine, divider: &Divider, team: &Team) -> Result<f64> {
        let mut part = Batch::new();
        let mut logprob = 0.0;
        for batch in &self.0 {
            for pass in 0..divider.passes(batch) {
                divider.fill(batch, team.rank, pass, &mut part);
                logprob += match engine.score(&part) {
                    Err(Error::NotFinite) => f64::NAN,
                    scores => scores?.into_iter().map(f64::from).sum::<f64>(),
                };
            }
        }
        let targets: usize = self.0.iter().map(Batch::target_count).sum();
        Ok(-team.sum(logprob)? / targets as f64)
    }
}

/// What the sample's losses so far say of the next one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Health {
    /// The loss of giving every word the same probability.
    guessing: f64,
    lowest: f64,
}

impl Health {
    /// A new adaptive softmax is worse than guessing on rare words, so `lowest` counts even if it is higher.
    pub fn new(vocab_size: usize, lowest: Option<f64>) -> Health {
        let guessing = (vocab_size as f64).ln();
        Health { guessing, lowest: lowest.unwrap_or(guessing) }
    }

    pub fn judge(&self, loss: f64) -> Condition {
        if loss <= self.ceiling() {
            Condition::Sound
        } else if self.is_hopeless(loss) {
            Condition::Hopeless
        } else {
            Condition::Doubtful
        }
    }

    /// Returns whether weights, though they may be sound, are plainly worse than the run has had.
    pub fn is_setback(&self, loss: f64) -> bool {
        loss > self.lowest + TOLERATED_NATS
    }

    pub fn is_hopeless(&self, loss: f64) -> bool {
        loss.is_nan() || loss > self.ceiling() + HOPELESS_NATS
    }

    /// Says what is wrong with a `loss` that was not judged sound.
    pub fn symptom(&self, loss: f64) -> String {
        if !loss.is_finite() {
            return "the loss is not finite".to_owned();
        }
        let verdict = if loss > self.guessing { "is worse than" } else { "is little better than" };
        let Health { guessing, lowest } = self;
        format!("the training loss has risen from {lowest:.2} to {loss:.2}, which {verdict} guessing ({guessing:.2})")
    }

    fn ceiling(&self) -> f64 {
        let learnt = self.guessing - self.lowest;
        let tolerated = self.lowest + TOLERATED_NATS.max(TOLERATED_SHARE * learnt);
        tolerated.min(self.lowest.max(self.guessing) + NATS_OVER_GUESSING)
    }
}

#[cfg(test)]
mod tests {
    use super::Condition::{Doubtful, Hopeless, Sound};
    use super::*;

    fn judge<const N: usize>(lowest: f64, losses: [f64; N]) -> [Condition; N] {
        losses.map(|loss| Health { guessing: 8.0, lowest }.judge(loss))
    }

    #[test]
    fn weights_may_lose_three_quarters_of_what_they_had_learnt() {
        assert_eq!(judge(4.0, [6.9, 7.1, 9.1]), [Sound, Doubtful, Hopeless]);
        assert_eq!(judge(7.6, [8.05, 8.15]), [Sound, Doubtful]);
        assert_eq!(judge(4.0, [f64::NAN, f64::INFINITY]), [Hopeless; 2]);
    }

    #[test]
    fn only_a_start_that_was_worse_than_guessing_may_stay_so() {
        assert_eq!(judge(8.0, [8.2, 8.3, 10.3]), [Sound, Doubtful, Hopeless]);
        assert_eq!(judge(12.0, [12.2, 12.3]), [Sound, Doubtful]);
    }
}
