//! The six units of the paper's gating study.

use serde::{Deserialize, Serialize};

/// What a convolution does with its pre-activations: a value `A`, and for the first three also a gate `B`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gate {
    /// A ⊗ σ(B)
    #[default]
    Glu,
    /// tanh(A) ⊗ σ(B)
    Gtu,
    /// A ⊗ B
    Bilinear,
    /// max(A, 0)
    Relu,
    /// tanh(A)
    Tanh,
    /// A
    Linear,
}

impl Gate {
    /// How many pre-activations make one output channel.
    pub(crate) fn parts(self) -> usize {
        match self {
            Gate::Glu | Gate::Gtu | Gate::Bilinear => 2,
            Gate::Relu | Gate::Tanh | Gate::Linear => 1,
        }
    }

    /// Whether its derivative depends on the pre-activations, which training must then keep.
    pub(crate) fn needs_preactivations(self) -> bool {
        match self {
            Gate::Glu | Gate::Gtu | Gate::Bilinear | Gate::Relu | Gate::Tanh => true,
            Gate::Linear => false,
        }
    }

    /// The initial weights' variance times their fan-in: the inverse of what the unit does to a small variance.
    pub(crate) fn init_gain(self) -> f64 {
        match self {
            Gate::Glu | Gate::Gtu => 4.0,
            Gate::Relu => 2.0,
            Gate::Bilinear | Gate::Tanh | Gate::Linear => 1.0,
        }
    }
}
