//! Training.
//!
//! A [`Job`] does all that `gcnn train` does, from a text to a saved model. Beneath it, a [`Run`] trains a model that
//! you have made by a [`Recipe`], and keeps the result and all that it takes to go on.

mod automatic;
mod checkpoint;
mod deadline;
mod events;
mod fit;
mod folder;
mod health;
mod job;
mod metrics;
mod pace;
mod parts;
mod recipe;
mod recipe_changes;
mod record;
mod run;
mod schedule;
mod settle;
mod signals;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;
mod validation;

pub use events::{Ending, Event, Summary};
pub use job::{Job, Outcome, Ready};
pub use metrics::{StepMetrics, Validation};
pub use recipe::Recipe;
pub use recipe_changes::RecipeChanges;
pub use run::Run;
pub use schedule::Schedule;
