//! The paper's comparison of a GCNN's and an LSTM's speed at test time (its Table 4), and two cases that it lacks.

use std::hint::black_box;

use serde::{Deserialize, Serialize};

use super::throughput::Workload;
use super::{Budget, Size, Timing, Tokens};
use crate::backend::Options;
use crate::data::{Dataset, Vocabulary};
use crate::error::Result;
use crate::model::{Config, Model};

/// The ids that come before a vocabulary's words.
pub const MARKERS: usize = Vocabulary::UNK as usize + 1;

/// What is scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Case {
    /// 750 sequences of 20 tokens
    Throughput,
    /// One sequence of 15,000 tokens
    Responsiveness,
    /// One sentence of 20 words and its end
    Sentence,
    /// One generated token: a state advances, and gives the whole distribution
    Token,
    /// Every batch size at every length
    Sweep,
}

/// The paper's tokens a second, on an unnamed processor and an unnamed GPU of 2016.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Published {
    /// The rate on the processor, where the paper gives one.
    pub cpu: Option<u32>,
    /// The rate on the GPU.
    pub gpu: u32,
}

impl Case {
    /// `None` for the sweep, whose sizes are the user's.
    pub fn size(self) -> Option<Size> {
        let (batch, length) = match self {
            Case::Throughput => (750, 20),
            Case::Responsiveness => (1, 15_000),
            Case::Sentence => (1, 21),
            Case::Token => (1, 1),
            Case::Sweep => return None,
        };
        Some(Size { batch, length })
    }

    /// Returns the paper's rates for a preset, if it has them.
    pub fn published(self, preset: &str) -> Option<Published> {
        let (cpu, gpu, responsiveness) = match preset {
            "lstm-2048" => (169, 45_622, 2282),
            "gcnn-9" => (121, 29_116, 29_116),
            "gcnn-8b" => (179, 45_878, 45_878),
            _ => return None,
        };
        match self {
            Case::Throughput => Some(Published { cpu: Some(cpu), gpu }),
            Case::Responsiveness => Some(Published { cpu: None, gpu: responsiveness }),
            Case::Sentence | Case::Token | Case::Sweep => None,
        }
    }

    /// Times this case at `size`.
    pub fn measure(self, model: &mut Model, size: Size, budget: Budget) -> Result<Timing> {
        if self != Case::Token {
            return Ok(Workload::Scoring.measure(model.engine(), size, budget)?.timing);
        }
        let mut tokens = Tokens::new(model.vocabulary().len());
        let mut state = model.start()?;
        let generate = |&token: &u32| {
            state = model.advance([(&state, token)])?.remove(0);
            black_box(model.distribution(&state)?);
            Ok(())
        };
        budget.time(|| tokens.draw(), generate)
    }
}

/// A model with random weights, whose words are numbers.
pub fn random_model(config: Config, vocab_size: usize, options: &Options) -> Result<Model> {
    let words: String = (MARKERS..vocab_size).map(|id| format!("{id}\n")).collect();
    Model::new(config, Dataset::from_text(&words, None)?.vocabulary().clone(), options)
}
