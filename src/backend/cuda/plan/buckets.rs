//! The all-reduces of a plan, each of which sums one bucket of the gradient over ranks.

use crate::backend::cuda::abi::Address;
use crate::backend::cuda::nccl::Operation;

/// An all-reduce in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    /// How many launches come before it.
    pub after: usize,
    pub address: Address,
    pub count: usize,
    pub operation: Operation,
}

#[derive(Default)]
pub struct Reductions {
    pub arrays: Vec<Reduction>,
    /// The first launch that reads their results.
    pub needed_by: usize,
    /// The values at the end of the gradients that are in a bucket.
    pub(super) reduced: usize,
}
