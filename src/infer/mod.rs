//! Using a trained model: perplexity, scores of lines, incremental states and generated text.

mod evaluate;
mod generate;
mod lines;
mod next_word;
mod packer;
mod scoring;
mod state;
#[cfg(test)]
mod tests;

pub use evaluate::Evaluation;
pub(crate) use generate::Generator;
pub use generate::{Generated, Sampling};
pub use lines::{Line, Score};
pub(crate) use lines::{LineScorer, Recipient};
pub use scoring::{Oov, Scoring};
pub use state::State;
