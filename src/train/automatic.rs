//! The shape and the recipe that suit a text. They follow from sizes, and from timing only under a deadline.
//!
//! All depends on the tokens that the run will see, epochs included. `docs/recipes.md` has the rules and their results.

use crate::data::Dataset;
use crate::error::Result;
use crate::model::{Config, Layer, Layers};
use crate::settings::Recipe;

/// One size of model, with what it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(super) struct Size {
    width: usize,
    blocks: usize,
    /// A wider model needs a larger batch to pay for Muon's own products.
    batch_tokens: usize,
    /// With fewer tokens than these, the size before it makes better use of the time.
    pub fewest_tokens: u64,
}

const fn size(width: usize, blocks: usize, batch_tokens: usize, fewest_tokens: u64) -> Size {
    Size { width, blocks, batch_tokens, fewest_tokens }
}

pub(super) const SIZES: [Size; 11] = [
    size(32, 2, 256, 0),
    size(48, 2, 512, 60_000),
    size(64, 3, 512, 150_000),
    size(96, 3, 1024, 500_000),
    size(128, 6, 2048, 2_500_000),
    size(192, 6, 2048, 12_000_000),
    size(256, 7, 2048, 25_000_000),
    size(384, 8, 16_384, 70_000_000),
    size(512, 10, 16_384, 150_000_000),
    size(768, 12, 32_768, 350_000_000),
    size(1024, 16, 32_768, 900_000_000),
];
/// Every step updates all of a tied table, which costs too much beyond this many words for each channel.
const TIED_WORDS_PER_CHANNEL: usize = 400;
/// Beyond this many epochs, a model only learns its text by heart.
pub(super) const MOST_EPOCHS: u64 = 40;
/// A CPU trains on at most this many tokens in all, which takes an hour or two on two cores.
const CPU_TOKENS: u64 = 30_000_000;

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Circumstances {
    pub training_tokens: u64,
    pub vocab_size: usize,
    pub is_gpu: bool,
}

impl Circumstances {
    pub fn of(dataset: &Dataset, is_gpu: bool) -> Circumstances {
        Circumstances { training_tokens: dataset.train().tokens(), vocab_size: dataset.vocabulary().len(), is_gpu }
    }

    /// How many tokens a run without a deadline sees, epochs included.
    fn tokens_to_see(self) -> u64 {
        // A book repays many epochs, and a large corpus few.
        let epochs = (500.0 / (self.training_tokens as f64).cbrt()).round().clamp(4.0, MOST_EPOCHS as f64) as u64;
        let affordable = if self.is_gpu { u64::MAX } else { CPU_TOKENS };
        (epochs * self.training_tokens).min(affordable)
    }
}

/// Returns blocks that remember, trained by Muon for as many epochs as suit the corpus.
pub(super) fn for_corpus(circumstances: Circumstances) -> Result<(Config, Recipe)> {
    let tokens = circumstances.tokens_to_see();
    let size = Size::for_corpus(circumstances);
    let mut recipe = size.recipe(tokens as f64, circumstances)?;
    match tokens / circumstances.training_tokens {
        0 => recipe.steps = Some(tokens / recipe.batch_tokens as u64),
        epochs => recipe.epochs = Some(epochs),
    }
    Ok((size.shape(circumstances)?, recipe))
}

impl Size {
    pub fn for_corpus(circumstances: Circumstances) -> Size {
        let tokens = circumstances.tokens_to_see();
        SIZES.into_iter().rfind(|size| size.fewest_tokens <= tokens).unwrap_or(SIZES[0])
    }

    pub fn shape(self, circumstances: Circumstances) -> Result<Config> {
        let Size { width, blocks, .. } = self;
        let vocab_size = circumstances.vocab_size;
        let mut config = Config::preset("ptb-fast")?;
        config.embed = width;
        config.layers = Layers::Gcnn(vec![Layer::remembering(width, 2, width / 2); blocks]);
        config.tied = vocab_size <= TIED_WORDS_PER_CHANNEL * width;
        config.cutoffs = if config.tied { vec![1000, 4000, 12_000, 50_000] } else { vec![2000, 10_000, 50_000] };
        // A cutoff pays only if most words lie beyond it.
        config.fit_cutoffs(vocab_size / 2);
        Ok(config)
    }

    /// Returns the recipe for a model that will see about so many `tokens`. It has no length yet.
    pub fn recipe(self, tokens: f64, circumstances: Circumstances) -> Result<Recipe> {
        let epochs = (tokens / circumstances.training_tokens as f64).clamp(1.0, MOST_EPOCHS as f64);
        let rounded = |value: f64| (1000.0 * value).round() as f32 / 1000.0;
        Ok(Recipe {
            window: self.width.next_power_of_two().max(64),
            batch_tokens: self.batch_tokens,
            epochs: None,
            lr: rounded((1.5 / self.width as f64).min(0.02)),
            // Only a text that comes again can be learnt by heart.
            dropout: rounded(0.075 * (epochs / 2.0).max(1.0).ln()),
            weight_decay: rounded(0.02 * epochs),
            mode: Recipe::default().mode,
            ..Recipe::for_preset("ptb-fast")?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circumstances(training_tokens: u64, is_gpu: bool) -> Circumstances {
        Circumstances { training_tokens, vocab_size: 30_000, is_gpu }
    }

    #[test]
    fn width_grows_with_the_corpus_as_far_as_the_device_allows() {
        let chosen = |tokens, is_gpu| {
            let (config, recipe) = for_corpus(circumstances(tokens, is_gpu)).unwrap();
            config.network(30_000).unwrap();
            recipe.check().unwrap();
            (config.embed, recipe.epochs, recipe.steps)
        };
        assert_eq!(chosen(1, false), (32, Some(40), None));
        assert_eq!(chosen(56_000, false), (96, Some(13), None));
        assert_eq!(chosen(2_000_000, false), (128, Some(4), None));
        assert_eq!(chosen(100_000_000, false), (256, None, Some(14_648)));
        assert_eq!(chosen(100_000_000, true), (768, Some(4), None));
    }
}
