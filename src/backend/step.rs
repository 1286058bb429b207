//! The settings of one training step.

use super::Optimizer;
use crate::error::{Result, ensure_setting};

/// The settings of a training step. Start from `Step::default()`, the paper's optimiser without dropout.
///
/// With `g` the gradient times `min(1, clip / (‖g‖ + 1e-6))`, Nesterov's step is:
///
/// ```text
/// u ← momentum·u + g
/// p ← p·(1 − lr·weight_decay) − lr·(g + momentum·u)
/// ```
///
/// That is fairseq's, with `u` kept in units of the gradient so that a change of `lr` rescales nothing. Muon
/// orthogonalises the same direction. If `‖g‖` or the loss is not finite, nothing changes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// How the gradient changes the parameters. A change of optimiser forgets what the last one has gathered.
    pub optimizer: Optimizer,
    /// The learning rate.
    pub lr: f32,
    /// The momentum of Nesterov's step, and of Muon's.
    pub momentum: f32,
    /// The rates at which AdamW's means of the gradient and of its square forget.
    pub betas: [f32; 2],
    /// AdamW multiplies the learning rate by this for the matrices that have a row for each word.
    pub table_lr_scale: f32,
    /// The largest gradient norm; 0 is no limit.
    pub clip: f32,
    /// Each step multiplies the parameters by `1 − lr · weight_decay`.
    pub weight_decay: f32,
    /// The share of channels that each dropout removes.
    pub dropout: f32,
    /// With the number of steps taken, it decides the dropout masks.
    pub seed: u64,
}

impl Default for Step {
    fn default() -> Step {
        Step {
            optimizer: Optimizer::Nesterov,
            lr: 1.0,
            momentum: 0.99,
            betas: [0.9, 0.99],
            table_lr_scale: 1.0,
            clip: 0.1,
            weight_decay: 0.0,
            dropout: 0.0,
            seed: 1,
        }
    }
}

impl Step {
    pub(crate) fn check(&self) -> Result<()> {
        let magnitudes = [
            ("lr", "a learning rate", self.lr),
            ("table_lr_scale", "a factor", self.table_lr_scale),
            ("clip", "a norm", self.clip),
            ("weight_decay", "a decay", self.weight_decay),
        ];
        for (name, kind, value) in magnitudes {
            ensure_setting!(value.is_finite() && value >= 0.0, "training", name = value, "{kind} of 0 or more");
        }
        check_share("momentum", self.momentum)?;
        self.betas.into_iter().try_for_each(|beta| check_share("betas", beta))?;
        check_share("dropout", self.dropout)
    }
}

pub(super) fn check_share(name: &'static str, value: f32) -> Result<()> {
    ensure_setting!((0.0..1.0).contains(&value), "training", name = value, "at least 0 and below 1");
    Ok(())
}
