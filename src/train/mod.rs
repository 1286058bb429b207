//! Training.
//!
//! A [`Job`] does all that `gcnn train` does, from a text to a saved model. Beneath it, a [`Run`] trains a model that
//! you have made by a [`Recipe`], and keeps the result and all that it takes to go on.

mod automatic;
mod base;
mod checkpoint;
mod compare;
mod curves;
mod deadline;
mod events;
mod fit;
mod folder;
mod health;
mod job;
mod journal;
mod metrics;
mod pace;
mod parts;
mod plan;
mod plateaus;
mod policy;
mod record;
mod result;
mod run;
mod signals;
mod stepper;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;
mod validation;

pub use compare::{Against, Comparison, Row};
pub use events::{Ending, Event, Summary};
pub use job::{Job, Outcome, Ready};
pub use metrics::{StepMetrics, Validation};
pub use plan::Plan;
pub use result::{RunInfo, RunResult, Status};
pub use run::Run;

pub use crate::settings::{Recipe, RecipeChanges, Schedule};
