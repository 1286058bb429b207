//! What an H100 is given for the paper's models. None of it needs a GPU.

use crate::backend::cuda::blocks::Blocks;
use crate::backend::cuda::kernels::{Epilogue, Kernel, Launch};
use crate::backend::cuda::layout::{Layout, Task};
use crate::backend::cuda::plan::plan_without_device;
use crate::backend::cuda::preview::{Preview, preview};
use crate::backend::cuda::target::Target;
use crate::backend::profile::KernelTime;
use crate::backend::{Optimizer, Options, flops};
use crate::bench::{Size, Tokens};
use crate::data::Batch;
use crate::model::Preset;
use crate::tape::Network;

fn network(preset: &str) -> Network {
    let preset = Preset::named(preset).unwrap();
    preset.config().network(preset.benchmark.vocab_size).unwrap()
}

fn batch(network: &Network, batch: usize, length: usize) -> Batch {
    Tokens::new(network.vocab_size).batch(Size { batch, length })
}

fn plan_for_h100(network: &Network, batch: &Batch, learns: bool) -> (Vec<KernelTime>, usize) {
    let Preview { launches, bytes, .. } =
        preview(network, batch, learns.then_some(Optimizer::Nesterov), &Options::default()).unwrap();
    (launches, bytes)
}

fn count(launches: &[KernelTime], prefix: &str) -> usize {
    launches.iter().filter(|launch| launch.kernel.starts_with(prefix)).count()
}

#[test]
fn tensor_cores_are_given_at_most_a_fifth_more_than_is_needed() {
    for (preset, learns) in [("gcnn-14", true), ("gcnn-14", false), ("gcnn-8b", true), ("gcnn-8b", false)] {
        let network = network(preset);
        let batch = batch(&network, 32, 256);
        let (launches, _) = plan_for_h100(&network, &batch, learns);
        let needed = if learns { flops::training(&network, &batch) } else { flops::forward(&network, &batch) };
        assert_eq!(launches.iter().map(|launch| launch.work.flops).sum::<u64>(), needed, "{preset}");
        let ratio = launches.iter().map(|launch| launch.work.issued_flops).sum::<u64>() as f64 / needed as f64;
        assert!((1.0..=1.2).contains(&ratio), "{preset}, learning {learns}: {ratio}");
    }
}

#[test]
fn gcnn_14_trains_in_4_2_gigabytes_and_narrow_tails_add_no_logits() {
    let network = network("gcnn-14");
    let (_, usual) = plan_for_h100(&network, &batch(&network, 32, 256), true);
    assert!(usual <= 4_220_000_000, "{usual}");

    // The logits of 8,192 rows in the tail of 180,000 words would take 2.9 GB.
    let mut all_in_one_tail = Batch::new();
    for _ in 0..32 {
        all_in_one_tail.push(&[20_000; 256], &[20_000; 256]).unwrap();
    }
    let (_, worst) = plan_for_h100(&network, &all_in_one_tail, true);
    assert!(worst < usual + 100_000_000, "{worst} against {usual}");
}

#[test]
fn a_layer_is_three_products_and_no_other_pass() {
    let network = network("gcnn-14");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 32, 256), true);
    let of_layer: Vec<_> = launches.iter().filter(|launch| launch.layer == "decoder.convolutions.5").collect();
    assert_eq!(of_layer.len(), 3);
    // The embedding's lookup, and the gather of the tails' rows.
    assert_eq!(count(&launches, "pointwise"), 2);
}

#[test]
fn blocks_are_fused_for_scoring_many_tokens_only() {
    let network = network("gcnn-8b");
    let fused =
        |sequences, learns| count(&plan_for_h100(&network, &batch(&network, sequences, 20), learns).0, "bottleneck");
    assert_eq!([fused(750, false), fused(1, false), fused(750, true)], [6, 0, 0]);
}

#[test]
fn fused_blocks_spare_short_sentences_the_gap_rows() {
    let network = network("gcnn-8b");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 750, 20), false);
    let widest = launches.iter().find(|launch| launch.layer == "decoder.convolutions.21").unwrap().work;
    assert_eq!(widest.issued_flops, widest.flops / 15_000 * 15_104);
}

#[test]
fn a_tail_without_a_target_is_skipped() {
    let network = network("gcnn-8b");
    let mut sentence = Batch::new();
    sentence.push(&[2, 7, 50_000], &[7, 50_000, 2]).unwrap();
    let (launches, _) = plan_for_h100(&network, &sentence, false);
    let tails: Vec<_> =
        launches.iter().filter_map(|launch| launch.layer.split_once(".tail.")).map(|(_, tail)| tail).collect();
    assert_eq!(tails, ["1.0", "1.2"]);
}

#[test]
fn only_the_first_launch_and_those_at_a_fork_or_join_are_not_dependent() {
    let network = network("gcnn-8b");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 750, 20), false);
    assert!(!launches[0].dependent && launches[1..].iter().all(|launch| launch.dependent && launch.branch == 0));

    let mut sentence = Batch::new();
    sentence.push(&[2, 7, 9, 9], &[7, 5000, 50_000, 500_000]).unwrap();
    let (launches, _) = plan_for_h100(&network, &sentence, false);
    let softmax: Vec<_> =
        launches[launches.len() - 8..].iter().map(|launch| (launch.branch, launch.dependent)).collect();
    let tails = [1, 2, 3].map(|branch| [(branch, false), (branch, true)]).concat();
    assert_eq!(softmax, [tails, vec![(0, true), (0, false)]].concat());
}

#[test]
fn a_sentence_runs_on_the_kernel_for_a_few_tokens_and_a_batchs_tail_on_wgmma() {
    let network = network("gcnn-8b");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 1, 21), false);
    assert_eq!(count(&launches, "conv_forward_gated_sm90_32x64"), count(&launches, "conv_forward_gated"));
    let (launches, _) = plan_for_h100(&network, &batch(&network, 750, 20), false);
    assert_eq!([count(&launches, "softmax_tail_score_sm90_128"), count(&launches, "softmax_tail_score_32")], [1, 1]);
}

/// The memory in the arena that a launch on a branch writes, as a start and a least length.
fn written(launch: &Launch) -> Vec<(u64, usize)> {
    let matrix = |matrix: crate::backend::cuda::abi::Matrix| (matrix.data, matrix.bytes());
    match &launch.kernel {
        Kernel::Product(_, gemm, epilogue) => {
            let outputs = match epilogue {
                Epilogue::Activate(args) => vec![matrix(args.plain)],
                Epilogue::Backprop(args) => vec![matrix(args.sum), matrix(args.preactivation_gradient)],
                Epilogue::Logits(args) => vec![matrix(args.exponentials), (args.parts, 8)],
                Epilogue::Wgrad(_) | Epilogue::LstmForward(_) | Epilogue::LstmBackward(_) => vec![],
            };
            [outputs, vec![(gemm.partials, 4), (gemm.tickets, 4)]].concat()
        }
        Kernel::NarrowTail(_, args) | Kernel::HopperTail(_, args) => {
            vec![(args.scores.parts, 8), (args.expectations, 4)]
        }
        other => panic!("{} is not expected beside another launch", other.name()),
    }
}

/// The simulator runs one kernel at a time, so it would not see two branches share their partial sums or tickets.
#[test]
fn launches_that_run_side_by_side_write_different_memory() {
    let network = network("gcnn-14");
    for (hopper, sequences) in [(true, 1), (true, 8), (false, 1), (false, 8)] {
        let target = Target { hopper, branches: Some(true), ..Target::h100() };
        let task = Task::Learn { dropout: true, accumulate: false, update: Some(Optimizer::Nesterov) };
        let batch = batch(&network, sequences, 200);
        let layout = Layout::new(&network, &target, &Blocks::new(&network, &target), &batch, task, false);
        let launches = plan_without_device(&network, &target, &layout).0.launches;

        // A fork begins where a side branch follows the main one, and ends at the next launch that waits for it.
        let is_aside = |index: usize| launches[index].description.branch > 0;
        let mut compared = 0;
        for first in (1..launches.len()).filter(|&index| is_aside(index) && !is_aside(index - 1)) {
            let main = (first..).find(|&index| !is_aside(index)).unwrap();
            let aside = &launches[first..main];
            let beside = &launches[main];
            let next_main = launches[main + 1..].iter().position(|launch| launch.description.branch == 0).unwrap();
            let until_then = &launches[main + 1..=main + 1 + next_main];
            let is_awaited = |branch| until_then.iter().any(|next| next.waits_for.contains(&branch));
            assert!(aside.iter().all(|launch| is_awaited(launch.description.branch)));

            for launch in aside {
                let others =
                    aside.iter().chain([beside]).filter(|other| other.description.branch != launch.description.branch);
                for (other_start, other_bytes) in others.flat_map(written) {
                    for (start, bytes) in written(launch).into_iter().filter(|&(start, _)| start != 0) {
                        let is_apart = start + bytes as u64 <= other_start || other_start + other_bytes as u64 <= start;
                        assert!(is_apart, "{:?}", launch.description);
                        compared += 1;
                    }
                }
            }
        }
        assert!(compared > 100);
    }
}
