//! Using a trained model: perplexity, scores of lines, incremental states, decoders, rescoring and generated text.

mod evaluate;
mod evaluation_text;
mod generate;
mod lines;
mod next_word;
mod packer;
pub mod rescore;
mod sampling;
mod scored_text;
mod scoring;
mod state;
#[cfg(test)]
mod tests;
mod tree;
mod word_scorer;

pub use evaluate::Evaluation;
pub use evaluation_text::TextToEvaluate;
pub use generate::{Generated, Generation, Generator};
pub use lines::{Line, Score, WordScore};
pub use sampling::Sampling;
pub use scored_text::{Label, ScoredText, TextScores, TextToScore};
pub use scoring::{Oov, Scoring};
pub use state::{Next, State};
pub use word_scorer::{Prefix, WordScorer};
