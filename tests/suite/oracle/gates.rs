//! The formula of each gate, restated.

use gcnn::Gate;

/// A function of one pre-activation.
#[derive(Clone, Copy)]
pub enum Curve {
    Identity,
    Sigmoid,
    Tanh,
    Relu,
}

/// A gate is `value(A)`, or `value(A) ⊗ factor(B)`.
#[derive(Clone, Copy)]
pub struct Formula {
    pub value: Curve,
    pub factor: Option<Curve>,
}

impl Formula {
    // Outside its crate, a match on `Gate` must have a wildcard. This lint fails once the wildcard covers a gate.
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    pub fn of(gate: Gate) -> Formula {
        match gate {
            Gate::Glu => Formula { value: Curve::Identity, factor: Some(Curve::Sigmoid) },
            Gate::Gtu => Formula { value: Curve::Tanh, factor: Some(Curve::Sigmoid) },
            Gate::Bilinear => Formula { value: Curve::Identity, factor: Some(Curve::Identity) },
            Gate::Relu => Formula { value: Curve::Relu, factor: None },
            Gate::Tanh => Formula { value: Curve::Tanh, factor: None },
            Gate::Linear => Formula { value: Curve::Identity, factor: None },
            // A gate that is added here belongs in `GATES` too, which gives it its cases.
            _ => panic!("the oracle has no formula for {gate:?}"),
        }
    }

    /// How many pre-activations make one channel.
    pub fn halves(self) -> usize {
        if self.factor.is_some() { 2 } else { 1 }
    }
}
