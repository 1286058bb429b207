//! What the planner knows of one cluster of the softmax, whichever kernels score it.

use super::planner::{Planner, Rows};
use crate::backend::cuda::abi::ClusterScores;
use crate::backend::cuda::parts::Parts;
use crate::tape::WeightsId;

/// The head or a tail: `hidden` times the word vectors in `weights`.
#[derive(Clone, Copy)]
pub(super) struct ClusterPlan {
    /// Its index among the upload's clusters.
    pub index: usize,
    pub weights: WeightsId,
    pub rows: Rows,
    pub scores: ClusterScores,
}

impl Planner<'_> {
    /// Divides the cluster's log-sum-exp into `parts`, and takes memory for their results.
    pub(super) fn set_parts(&mut self, cluster: &mut ClusterPlan, parts: Parts) {
        self.io.parts[cluster.index] = parts;
        cluster.scores.parts = self.scratch_bytes(8 * parts.capacity(cluster.rows.capacity));
    }
}
