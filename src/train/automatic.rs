//! The shape and the recipe of a job that names neither. They follow from sizes, never from timing.

use std::path::Path;

use super::folder::RecipeFile;
use super::recipe::Recipe;
use crate::backend::Optimizer;
use crate::error::Result;
use crate::model::{Config, Description, Layers};

/// Below this many tokens, `small` learns a text by heart before it learns its language.
const BOOK_TOKENS: u64 = 300_000;
/// From this many tokens, `small` is too small. A larger model would take a CPU weeks, so only a GPU gets one.
const LARGE_TOKENS: u64 = 20_000_000;
/// A CPU trains on at most this many tokens in all, which takes `small` an hour or two on two cores.
const CPU_TOKENS: u64 = 60_000_000;
/// On a CPU, a long epoch is validated this often, so that the schedule has something to go by.
const CPU_VALIDATION_TOKENS: u64 = 4_000_000;
const MOST_EPOCHS: u64 = 40;
const PATIENCE: u64 = 3;
/// At the rate that it was trained at, a model forgets more than a little new text teaches it.
const FINE_TUNING_SHARE: f32 = 0.1;

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Circumstances {
    pub training_tokens: u64,
    pub vocab_size: usize,
    pub validates: bool,
    pub is_gpu: bool,
}

/// With validation text, training goes on for as long as that improves.
pub(super) fn for_corpus(circumstances: Circumstances) -> Result<(Config, Recipe)> {
    let Circumstances { training_tokens, vocab_size, validates, is_gpu } = circumstances;
    let preset = if is_gpu && training_tokens >= LARGE_TOKENS { "gcnn-8" } else { "small" };
    let mut config = Config::preset(preset)?;
    let mut recipe = Recipe::for_preset(preset)?;
    if training_tokens < BOOK_TOKENS {
        config.embed = 64;
        config.layers = "[(128,4)]*2".parse()?;
        recipe = Recipe { window: 64, batch_tokens: 512, epochs: Some(10), momentum: 0.95, dropout: 0.3, ..recipe };
    }
    config.cutoffs = vec![2000, 10_000, 50_000];
    config.fit_cutoffs(vocab_size);
    if validates {
        recipe.epochs = Some(MOST_EPOCHS);
        recipe.patience = Some(PATIENCE);
    }
    if !is_gpu {
        shorten_for_a_cpu(&mut recipe, training_tokens);
    }
    Ok((config, recipe))
}

fn shorten_for_a_cpu(recipe: &mut Recipe, training_tokens: u64) {
    let steps_for = |tokens: u64| tokens / recipe.batch_tokens as u64;
    match CPU_TOKENS / training_tokens {
        0 => {
            recipe.epochs = None;
            recipe.steps = Some(steps_for(CPU_TOKENS));
        }
        affordable => recipe.epochs = recipe.epochs.min(Some(affordable)),
    }
    if training_tokens > CPU_VALIDATION_TOKENS {
        recipe.valid_every = Some(steps_for(CPU_VALIDATION_TOKENS));
    }
}

/// Returns the recipe that the model in `folder` was trained with, at a rate for fine-tuning. What counts steps of the
/// old corpus is left out. A model that is not a run gets the recipe of its kind, in its own mode.
pub(super) fn for_fine_tuning(
    folder: &Path,
    model: &Description,
    optimizer: Option<Optimizer>,
    validates: bool,
) -> Result<Recipe> {
    let usual = match model.config.layers {
        Layers::Gcnn(_) => Recipe::for_preset("small")?,
        Layers::Lstm(_) => Recipe::for_preset("lstm-small")?,
    };
    let file = RecipeFile::open(folder)?;
    let origin = file.as_ref().and_then(|file| file.origin.as_ref());
    let was_fine_tuned = origin.is_some_and(|origin| origin.init.is_some());
    let own = file.map_or_else(|| usual.clone(), |file| file.recipe);
    let optimizer = optimizer.unwrap_or(own.optimizer);
    let rate_is_low = was_fine_tuned && optimizer == own.optimizer;
    let own = own.with_optimizer(optimizer);
    Ok(Recipe {
        mode: model.mode,
        lr: if rate_is_low { own.lr } else { FINE_TUNING_SHARE * own.lr },
        // Without validation nothing would end a long run before it has learnt the new text by heart.
        epochs: if validates { own.epochs.or(usual.epochs) } else { usual.epochs },
        steps: None,
        patience: validates.then(|| own.patience.unwrap_or(PATIENCE)),
        warmup: 0,
        valid_every: None,
        save_every: None,
        ..own
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(training_tokens: u64, is_gpu: bool) -> (Config, Recipe) {
        for_corpus(Circumstances { training_tokens, vocab_size: 30_000, validates: true, is_gpu }).unwrap()
    }

    #[test]
    fn a_large_corpus_gets_a_model_and_a_length_that_suit_the_device() {
        let layers = |preset| Config::preset(preset).unwrap().layers;
        let (config, recipe) = choose(21_000_000, true);
        assert_eq!((config.layers, recipe.epochs), (layers("gcnn-8"), Some(40)));
        let (config, recipe) = choose(21_000_000, false);
        assert_eq!((config.layers, recipe.epochs, recipe.valid_every), (layers("small"), Some(2), Some(1953)));
        let (_, recipe) = choose(800_000_000, false);
        assert_eq!((recipe.epochs, recipe.steps), (None, Some(29_296)));
        assert_eq!(choose(1_000_000, false), choose(1_000_000, true));
    }
}
