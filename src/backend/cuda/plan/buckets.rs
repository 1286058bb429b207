//! What a plan exchanges with other ranks: each bucket of the gradient, and Muon's results.

use crate::backend::cuda::abi::Address;
use crate::backend::cuda::nccl::Operation;

/// A collective in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Collective {
    /// How many launches come before it.
    pub after: usize,
    pub address: Address,
    pub count: usize,
    pub operation: Operation,
    /// Whether the next launch waits for it, and so for those before it.
    pub is_awaited: bool,
}
