//! The settings that a user asks for, over a recipe that supplies the rest.

use super::recipe::Recipe;
use super::schedule::Schedule;
use crate::backend::Optimizer;
use crate::data::Mode;
use crate::error::{Error, Result};

/// Changes to a [`Recipe`]. Each field that is set replaces the recipe's field of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the recipe describes each field")]
pub struct RecipeChanges {
    pub mode: Option<Mode>,
    pub window: Option<usize>,
    pub batch_tokens: Option<usize>,
    pub accumulate: Option<usize>,
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub patience: Option<u64>,
    pub optimizer: Option<Optimizer>,
    pub lr: Option<f32>,
    pub schedule: Option<Schedule>,
    pub hold: Option<f32>,
    pub warmup: Option<u64>,
    pub momentum: Option<f32>,
    pub betas: Option<[f32; 2]>,
    pub table_lr_scale: Option<f32>,
    pub clip: Option<f32>,
    pub weight_decay: Option<f32>,
    pub dropout: Option<f32>,
    pub seed: Option<u64>,
    pub log_every: Option<u64>,
    pub valid_every: Option<u64>,
    pub save_every: Option<u64>,
}

impl RecipeChanges {
    pub(super) fn set_length(&self) -> bool {
        self.epochs.is_some() || self.steps.is_some()
    }

    /// Whether these are settings of the paper's optimiser. A rate or a momentum is one unless another is named.
    pub(super) fn are_for_nesterov(&self) -> bool {
        let sets_a_rate = self.lr.is_some() || self.momentum.is_some();
        self.optimizer.map_or(sets_a_rate, |optimizer| optimizer == Optimizer::Nesterov)
    }

    /// Refuses a change that would have no effect on `recipe`, which these changes have made.
    pub(super) fn check_that_all_count(&self, recipe: &Recipe) -> Result<()> {
        let refuse = |name, reason| Err(Error::inapplicable("training", name, reason));
        if self.momentum.is_some() && !recipe.optimizer.uses_momentum() {
            return refuse("momentum", "the optimiser is adamw, whose momentum is the first of its betas");
        }
        let of_adamw = [("betas", self.betas.is_some()), ("table_lr_scale", self.table_lr_scale.is_some())];
        if let Some((name, _)) = of_adamw.into_iter().find(|&(_, is_set)| is_set && !recipe.optimizer.uses_adamw()) {
            return refuse(name, "it is for adamw and muon, and the optimiser is nesterov");
        }
        if self.hold.is_some() && recipe.schedule != Schedule::Linear {
            return refuse("hold", "it is for the linear schedule");
        }
        Ok(())
    }

    /// Returns `base` with these changes. Either of `epochs` and `steps` replaces both, and another optimiser brings
    /// [its own defaults](Recipe::with_optimizer).
    pub fn apply(&self, base: &Recipe) -> Recipe {
        let base = base.clone().with_optimizer(self.optimizer.unwrap_or(base.optimizer));
        Recipe {
            mode: self.mode.unwrap_or(base.mode),
            window: self.window.unwrap_or(base.window),
            batch_tokens: self.batch_tokens.unwrap_or(base.batch_tokens),
            accumulate: self.accumulate.unwrap_or(base.accumulate),
            epochs: if self.set_length() { self.epochs } else { base.epochs },
            steps: if self.set_length() { self.steps } else { base.steps },
            patience: self.patience.or(base.patience),
            optimizer: base.optimizer,
            lr: self.lr.unwrap_or(base.lr),
            schedule: self.schedule.unwrap_or(base.schedule),
            hold: self.hold.unwrap_or(base.hold),
            warmup: self.warmup.unwrap_or(base.warmup),
            momentum: self.momentum.unwrap_or(base.momentum),
            betas: self.betas.unwrap_or(base.betas),
            table_lr_scale: self.table_lr_scale.unwrap_or(base.table_lr_scale),
            clip: self.clip.unwrap_or(base.clip),
            weight_decay: self.weight_decay.unwrap_or(base.weight_decay),
            dropout: self.dropout.unwrap_or(base.dropout),
            seed: self.seed.unwrap_or(base.seed),
            log_every: self.log_every.unwrap_or(base.log_every),
            valid_every: self.valid_every.or(base.valid_every),
            save_every: self.save_every.or(base.save_every),
        }
    }
}
