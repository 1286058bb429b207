//! The settings of scoring and evaluating.

use crate::backend::MAX_BATCH_ROWS;
use crate::data::Mode;
use crate::error::{Result, ensure_setting};

/// Just under one wave of fused bottleneck blocks on an H100.
pub(super) const DEFAULT_BATCH_TOKENS: usize = 16_000;

/// How text is scored. Start from `Scoring::default()`, which does as the commands do, and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scoring {
    /// Whether each line starts afresh.
    pub mode: Mode,
    /// The most tokens that are computed at once. It bounds memory, and changes scores only by rounding.
    pub batch_tokens: usize,
    /// What a score charges for an unknown word. An evaluation gives figures of both kinds.
    pub oov: Oov,
    /// Whether a score also has that of each word, with its place in the text.
    pub words: bool,
    /// Whether a score also tells which tokens were the likeliest. That takes a step for each token of a line.
    pub likeliest: bool,
}

/// What a word outside the vocabulary costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Oov {
    /// The unknown token and the word's spelling, so that a score is the probability of the text.
    #[default]
    Spell,
    /// The unknown token alone, as the benchmarks count it. That favours text with unknown words.
    Unk,
}

impl Default for Scoring {
    fn default() -> Scoring {
        Scoring {
            mode: Mode::Auto,
            batch_tokens: DEFAULT_BATCH_TOKENS,
            oov: Oov::Spell,
            words: false,
            likeliest: false,
        }
    }
}

impl Scoring {
    /// Refuses what scoring would, without a model.
    pub fn check(&self) -> Result<()> {
        let tokens = self.batch_tokens;
        ensure_setting!(
            (1..=MAX_BATCH_ROWS).contains(&tokens),
            "scoring",
            "batch_tokens" = tokens,
            "1 to {MAX_BATCH_ROWS}"
        );
        Ok(())
    }
}
