//! The three ways to turn a gradient into a step. `docs/training.md` has their equations.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::tape::{Network, WeightsId};
use crate::tensor::Field;

/// AdamW adds this to the root of a mean square before it divides by it.
pub(crate) const ADAMW_EPSILON: f32 = 1e-8;

/// Each of Muon's iterations is `X ← a·X + (b·A + c·A·A)·X`, with `A = X·Xᵀ` and these `[a, b, c]`. From a norm of 1,
/// they bring all but the smallest singular values to between about 0.7 and 1.2.
pub(crate) const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
pub(crate) const NEWTON_SCHULZ_ITERATIONS: usize = 5;
/// A direction whose norm is smaller than this is divided by this.
pub(crate) const SMALLEST_DIRECTION: f32 = 1e-7;

/// How a gradient changes the parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum), value(rename_all = "lower"))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// The paper's: gradient descent with Nesterov's momentum
    #[default]
    Nesterov,
    /// Adam, with its weight decay apart from the gradient
    AdamW,
    /// Orthogonalised momentum for the hidden matrices, and AdamW for the rest
    Muon,
}

impl Optimizer {
    /// Whether it has a momentum besides AdamW's.
    pub fn uses_momentum(self) -> bool {
        match self {
            Optimizer::Nesterov | Optimizer::Muon => true,
            Optimizer::AdamW => false,
        }
    }

    /// Whether any parameter takes AdamW's steps.
    pub fn uses_adamw(self) -> bool {
        match self {
            Optimizer::Nesterov => false,
            Optimizer::AdamW | Optimizer::Muon => true,
        }
    }

    /// Whether the matrix of `weights` takes Muon's steps.
    pub(crate) fn orthogonalizes(self, network: &Network, weights: WeightsId) -> bool {
        self == Optimizer::Muon && !network.weights[weights].is_table
    }

    /// Whether it keeps anything in `store` for this field from one step to the next.
    pub(crate) fn keeps(self, store: Store, network: &Network, weights: WeightsId, field: Field) -> bool {
        match store {
            Store::Values | Store::Momentum => true,
            Store::Gradients => false,
            Store::Squares => self.uses_adamw() && !(field == Field::Matrix && self.orthogonalizes(network, weights)),
        }
    }
}

/// The factor of an orthogonalised direction. It gives the step about the size of one of AdamW's, so that one learning
/// rate serves both.
pub(crate) fn muon_scale(network: &Network, weights: WeightsId) -> f32 {
    let weights = &network.weights[weights];
    0.2 * (weights.outputs().max(weights.row_len()) as f32).sqrt()
}

/// The operations that orthogonalise a matrix with these sides. Of an iteration's three products, the first two are
/// symmetric and need only half of their results.
pub(crate) fn muon_flops(rows: usize, columns: usize) -> u64 {
    let (short, long) = (rows.min(columns), rows.max(columns));
    (NEWTON_SCHULZ_ITERATIONS * short * short * (3 * long + short)) as u64
}

impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Optimizer::Nesterov => "nesterov",
            Optimizer::AdamW => "adamw",
            Optimizer::Muon => "muon",
        })
    }
}
