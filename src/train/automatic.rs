//! The shape and the recipe that suit a text. They follow from sizes, and from timing only under a deadline.
//!
//! All depends on the tokens that the run will see, epochs included. `docs/recipes.md` has the rules and their results.

use crate::data::Dataset;
use crate::error::Result;
use crate::model::{Config, Layer, Layers};
use crate::settings::Recipe;

/// Each width has about twice the arithmetic of the one before.
pub(super) const WIDTHS: [usize; 11] = [32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024];
/// A model is given at least this many tokens times its width cubed. With fewer, a narrower one takes the time.
const TOKENS_PER_CUBED_WIDTH: f64 = 0.6;
/// A softmax of up to this many words for each channel costs about as much as the layers, so it is full and tied.
const TIED_WORDS_PER_CHANNEL: usize = 40;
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
}

/// Returns projected blocks, trained by Muon for as many epochs as suit the corpus.
pub(super) fn for_corpus(circumstances: Circumstances) -> Result<(Config, Recipe)> {
    let Circumstances { training_tokens, is_gpu, .. } = circumstances;
    // A book repays many epochs, and a large corpus few.
    let epochs = (500.0 / (training_tokens as f64).cbrt()).round().clamp(4.0, MOST_EPOCHS as f64) as u64;
    let affordable = if is_gpu { u64::MAX } else { CPU_TOKENS };
    let tokens = (epochs * training_tokens).min(affordable);
    let width = WIDTHS.into_iter().rfind(|&width| tokens_needed(width) <= tokens as f64).unwrap_or(WIDTHS[0]);
    let mut recipe = recipe_for(width, tokens as f64, circumstances)?;
    match epochs.min(affordable / training_tokens) {
        0 => recipe.steps = Some(tokens / recipe.batch_tokens as u64),
        epochs => recipe.epochs = Some(epochs),
    }
    Ok((shape_of(width, circumstances)?, recipe))
}

/// Returns the fewest tokens on which a model of this width is worth training.
pub(super) fn tokens_needed(width: usize) -> f64 {
    TOKENS_PER_CUBED_WIDTH * (width as f64).powi(3)
}

pub(super) fn shape_of(width: usize, circumstances: Circumstances) -> Result<Config> {
    let vocab_size = circumstances.vocab_size;
    let blocks = (width.ilog2() as usize).saturating_sub(3).max(width / 64);
    let taps = if width < 192 { 3 } else { 4 };
    let mut config = Config::preset("small")?;
    config.embed = width;
    config.layers = Layers::Gcnn(vec![Layer::projected(width, taps, width / 2); blocks]);
    config.weight_norm = false;
    config.tied = vocab_size <= TIED_WORDS_PER_CHANNEL * width;
    config.cutoffs = vec![2000, 10_000, 50_000];
    config.fit_cutoffs(vocab_size);
    Ok(config)
}

/// Returns the recipe for a model of this `width` that will see about so many `tokens`. It has no length yet.
pub(super) fn recipe_for(width: usize, tokens: f64, circumstances: Circumstances) -> Result<Recipe> {
    let epochs = (tokens / circumstances.training_tokens as f64).clamp(1.0, MOST_EPOCHS as f64);
    // A wider model needs a larger batch to pay for Muon's own products.
    let tokens_per_channel = if width <= 256 { 8 } else { 32 };
    let rounded = |value: f64| (1000.0 * value).round() as f32 / 1000.0;
    Ok(Recipe {
        window: 64.max(width / 2).next_power_of_two(),
        batch_tokens: (tokens_per_channel * width).next_power_of_two(),
        epochs: None,
        lr: rounded((1.5 / width as f64).min(0.02)),
        // Only a text that comes again can be learnt by heart.
        dropout: rounded(0.075 * epochs.ln()),
        weight_decay: rounded(0.02 * epochs),
        mode: Recipe::default().mode,
        ..Recipe::for_preset("ptb-fast")?
    })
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
        assert_eq!(chosen(2_000_000, false), (192, Some(4), None));
        assert_eq!(chosen(100_000_000, false), (256, None, Some(14_648)));
        assert_eq!(chosen(100_000_000, true), (768, Some(4), None));
    }
}
