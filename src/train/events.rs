//! What training tells its caller: events while it runs, and a summary at its end.

use super::metrics::{StepMetrics, Validation};
use crate::data::Progress;

/// What a callback hears while training runs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A [`Job`](super::Job) has read more of its text.
    Reading(Progress),
    /// Training begins. A run that is already finished has no events from here on.
    #[non_exhaustive]
    Started {
        /// The steps that are already done.
        step: u64,
        /// The step at which the recipe's epochs or steps end. In sentence mode, an epoch's steps are an estimate.
        last_step: u64,
        /// The learning rate of the next step, after the schedule and the warm-up.
        lr: f32,
    },
    /// The run's model was missing from its folder, and the checkpoint's later weights take its place.
    #[non_exhaustive]
    ModelLost {
        /// The step after which the lost model had been saved.
        step: u64,
    },
    /// A step has ended. Every step is reported, logged or not.
    Stepped(StepMetrics),
    /// The first steps have shown how fast the device is. This comes once.
    #[non_exhaustive]
    Estimated {
        /// The time that the remaining steps will take, without validations, unless training ends early.
        seconds: f64,
    },
    /// A validation has scored another batch.
    #[non_exhaustive]
    Validating {
        /// The lines that this rank has done.
        lines: u64,
    },
    /// A validation has ended.
    Validated(Validation),
    /// An error is about to end training, and the last good step has been saved.
    #[non_exhaustive]
    Rescued {
        /// The step of the new checkpoint.
        step: u64,
    },
}

/// Why training ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The recipe's epochs or steps are done.
    Completed,
    /// The recipe's patience has run out.
    NoImprovement,
    /// Plateaus have halved the learning rate until it can no longer matter.
    RateVanished,
    /// The callback or a signal asked to stop. The run is saved, and can be resumed.
    Interrupted,
}

/// Where a run stands.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why training ended.
    pub ending: Ending,
    /// The steps since the run began. Unsound ones that an interruption has dropped do not count.
    pub steps: u64,
    /// The steps that changed nothing, because the loss or the gradient was not finite.
    pub skipped_steps: u64,
    /// The step of the checkpoint that training went on from.
    pub resumed_from: Option<u64>,
    /// The step after which the run's model was saved. It is 0 if fine-tuning never improved on its start.
    pub model_step: u64,
    /// The validation perplexity of the run's model, if it was validated.
    pub valid_perplexity: Option<f64>,
}
