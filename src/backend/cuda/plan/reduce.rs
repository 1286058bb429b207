//! When each part of the gradient can be summed over ranks.
//!
//! The backward pass finishes the flat array of gradients from its end, so a bucket is a range that ends where the last
//! one began. Buckets depend on the network alone.

use super::buckets::Collective;
use super::planner::Planner;
use crate::backend::cuda::abi::{Address, Report};
use crate::backend::cuda::nccl::{Operation, blocks_set_by_environment};
use crate::backend::cuda::target::Target;
use crate::tape::program::{Backward, FusedOp};
use crate::tape::{Network, Tail, WeightsId};

/// A bucket is closed at this many values, which is enough to reach the links' bandwidth, or for a small model at this
/// share of the whole.
const BUCKET_VALUES: usize = 8 << 20;
const SMALL_MODEL_BUCKETS: usize = 8;

/// The SMs that are left to NCCL. A persistent grid that counted on one of them would run a second wave.
pub fn reserved_sms(target: &Target) -> usize {
    (target.sm_count / 16).max(blocks_set_by_environment()).clamp(1, target.sm_count.div_ceil(2))
}

/// The last of the weights whose gradients `fused` writes.
fn last_written(network: &Network, fused: &FusedOp) -> Option<WeightsId> {
    match *fused {
        FusedOp::Softmax { .. } => {
            let of_tails = network.softmax.tails.iter().flat_map(Tail::products);
            of_tails.chain([network.softmax.head]).max()
        }
        FusedOp::Backward(Backward::Embed { table, .. }) => network.tables(table).into_iter().map(|(id, _)| id).max(),
        FusedOp::Backward(Backward::Conv { weights, .. }) => Some(weights),
        FusedOp::Backward(Backward::Lstm { weights, .. }) => Some(weights.input.max(weights.recurrent)),
        FusedOp::Backward(Backward::Scan { .. } | Backward::Pointwise { .. }) | FusedOp::Forward(_) => None,
    }
}

impl Planner<'_> {
    /// Closes a bucket if there is enough that none of the `remaining` fused operations will write.
    pub(super) fn reduce_finished(&mut self, remaining: &[FusedOp]) {
        let network = self.context.network;
        let packing = self.context.packing;
        let unfinished = remaining.iter().filter_map(|fused| last_written(network, fused)).max();
        let first_finished = unfinished.map_or(0, |last| last + 1);
        let start = match packing.placements.get(first_finished) {
            Some(placement) => placement.matrix,
            None => packing.values,
        };
        let count = packing.values - self.reduced_values - start;
        let enough = if remaining.is_empty() { 1 } else { BUCKET_VALUES.min(packing.values / SMALL_MODEL_BUCKETS) };
        if count >= enough {
            self.exchange(self.context.addresses.gradients + 4 * start as u64, count, Operation::SumF32);
            self.reduced_values += count;
            self.context.target = self.beside_nccl;
        }
    }

    /// Reduces what else the update reads: which slabs of an embedding have a gradient, and the loss, so that all ranks
    /// skip a step together.
    pub(super) fn reduce_flags_and_loss(&mut self) {
        self.exchange(self.context.addresses.touched, self.context.packing.slabs.len(), Operation::MaxI32);
        self.exchange(self.io.result + std::mem::offset_of!(Report, loss) as u64, 1, Operation::SumF64).is_awaited =
            true;
    }

    pub(super) fn exchange(&mut self, address: Address, count: usize, operation: Operation) -> &mut Collective {
        self.collectives.push_mut(Collective {
            after: self.launches.len(),
            address,
            count,
            operation,
            is_awaited: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Optimizer;
    use crate::backend::cuda::blocks::Blocks;
    use crate::backend::cuda::kernels::Launch;
    use crate::backend::cuda::layout::{Layout, PlanShape, Task};
    use crate::backend::cuda::plan::plan_without_device;
    use crate::backend::profile::Pass;
    use crate::data::Batch;
    use crate::settings::Preset;

    #[test]
    fn buckets_cover_each_gradient_once_after_it_is_written_whatever_the_batch() {
        let target = Target::h100();
        for preset in Preset::all() {
            let network = preset.config().network(preset.benchmark.vocab_size).unwrap();
            let [few, many] = [1, 2048].map(|tokens| {
                let mut batch = Batch::new();
                for _ in 0..tokens {
                    batch.push(&[2; 16], &[5; 16]).unwrap();
                }
                let task = Task::Learn { dropout: true, accumulate: false, update: Some(Optimizer::Nesterov) };
                let mut layout = Layout::new(&network, &target, &Blocks::new(&network, &target), &batch, task, false);
                layout.shape = PlanShape { reduces: true, ..layout.shape };
                let (plan, packing) = plan_without_device(&network, &target, &layout);
                let is_in_line = |launch: &Launch| !launch.description.dependent && launch.description.branch == 0;
                assert!(plan.launches.iter().all(is_in_line), "NCCL's SMs must stay free");

                let mut end = packing.values;
                let mut counts = Vec::new();
                for bucket in plan.collectives.iter().filter(|array| array.operation == Operation::SumF32) {
                    let start = bucket.address as usize / 4;
                    assert_eq!(start + bucket.count, end);
                    for launch in plan.launches[bucket.after..].iter().filter(|l| l.description.pass == Pass::Wgrad) {
                        let id = network.weights.iter().position(|weights| weights.name == launch.description.layer);
                        assert!(packing.placements[id.unwrap()].matrix < start, "{:?}", launch.description);
                    }
                    end = start;
                    counts.push(bucket.count);
                }
                assert!(end == 0 && counts.len() > 1, "{}: {counts:?}", preset.name);
                counts
            });
            assert_eq!(few, many);
            if preset.name == "gcnn-14b" {
                // As docs/many-gpus.md has them: buckets, bytes, and the bytes of the last.
                assert_eq!(
                    [many.len(), 4 * many.iter().sum::<usize>(), 4 * many[many.len() - 1]],
                    [18, 1_683_087_360, 426_377_216]
                );
            }
        }
    }
}
