//! The plan that a card would be given, without running it.

use super::blocks::Blocks;
use super::device::Gpu;
use super::layout::{Layout, Task};
use super::parameters;
use super::plan::plan_without_device;
use super::target::{Abilities, Target, h100};
use crate::backend::profile::KernelTime;
use crate::backend::tuning::{Card, Tuning};
use crate::backend::{Device, Kernels, Optimizer, Options, Precision};
use crate::data::Batch;
use crate::error::{Error, Result, ensure};
use crate::tape::Network;

/// What a card would be given for one batch.
pub struct Preview {
    /// The card that it is for.
    pub card: Card,
    /// The hash of the table that it follows.
    pub tuning: Option<String>,
    /// The launches, in order.
    pub launches: Vec<KernelTime>,
    /// The device memory that the parameters and the plan take.
    pub bytes: usize,
}

/// The plan for scoring `batch`, or for a training step with dropout by `optimizer`. It is for the GPU that `options` name. With
/// `Device::Auto` it needs no GPU, and is for the tuning table's card or else for an H100.
pub fn preview(network: &Network, batch: &Batch, optimizer: Option<Optimizer>, options: &Options) -> Result<Preview> {
    let (card, target) = card_and_target(options)?;
    let task = optimizer.map_or(Task::Score, |_| Task::Learn { dropout: true, accumulate: false, update: optimizer });
    let layout = Layout::new(network, &target, &Blocks::new(network, &target), batch, task, false);
    let (plan, packing) = plan_without_device(network, &target, &layout);
    let training = optimizer.map_or(0, |optimizer| parameters::training_bytes(&packing, optimizer));
    Ok(Preview {
        card,
        tuning: target.tuning.map(|table| table.hash()),
        bytes: plan.arena_bytes + parameters::scoring_bytes(&packing).iter().sum::<usize>() + training,
        launches: plan.launches.into_iter().map(|launch| launch.description).collect(),
    })
}

fn card_and_target(options: &Options) -> Result<(Card, Target)> {
    let is_bf16 = matches!(options.precision, Precision::Auto | Precision::Bf16);
    ensure!(is_bf16, "a plan is a GPU's, which computes in bf16 and not in {}", options.precision.name());
    match options.device {
        Device::Cpu => Err(Error::Invalid("a plan is a GPU's, and the cpu has none: profile it instead".into())),
        Device::Cuda(index) => Gpu::open(index, options).map(|gpu| (gpu.card, gpu.target)),
        Device::Auto => {
            let mut card = match &options.tuning {
                Some(path) => Tuning::open(path)?.card,
                None => h100(),
            };
            if options.kernels == Kernels::Portable {
                card.kernels = "portable".into();
            }
            let target = Target::new(&card, Abilities::assumed(&card), options)?;
            Ok((card, target))
        }
    }
}
