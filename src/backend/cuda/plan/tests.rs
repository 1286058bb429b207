//! What an H100 is given for the paper's models. None of it needs a GPU.

use crate::backend::cuda::preview::{Preview, preview};
use crate::backend::profile::KernelTime;
use crate::backend::{Optimizer, Options, flops};
use crate::bench::{Size, Tokens};
use crate::data::Batch;
use crate::model::Config;
use crate::settings::Preset;
use crate::tape::Network;

pub(super) fn network(preset: &str) -> Network {
    let preset = Preset::named(preset).unwrap();
    preset.config().network(preset.benchmark.vocab_size).unwrap()
}

pub(super) fn batch(network: &Network, batch: usize, length: usize) -> Batch {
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
fn blocks_are_fused_for_scoring_many_tokens_or_few() {
    let network = network("gcnn-8b");
    let fused = |sequences, learns| {
        let (launches, _) = plan_for_h100(&network, &batch(&network, sequences, 20), learns);
        [count(&launches, "bottleneck"), count(&launches, "bottleneck_cluster")]
    };
    assert_eq!([fused(750, false), fused(1, false)], [[6, 0], [6, 6]]);
    assert_eq!([fused(100, false), fused(750, true)], [[0, 0]; 2]);
}

#[test]
fn a_sentence_of_gcnn_8b_takes_22_launches_with_its_upload() {
    let network = network("gcnn-8b");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 1, 21), false);
    assert_eq!([count(&launches, "transfer_upload"), count(&launches, "transfer_prefetch")], [1, 1]);
    assert!(launches.len() <= 22, "{}", launches.len());
}

#[test]
fn muons_launches_do_not_grow_with_depth() {
    let launches = |blocks: usize| {
        let config = Config {
            layers: format!("[P(192,3,96)]*{blocks}").parse().unwrap(),
            embed: 128,
            cutoffs: Vec::new(),
            ..Config::preset("ptb-fast").unwrap()
        };
        let network = config.network(10_000).unwrap();
        preview(&network, &batch(&network, 100, 20), Some(Optimizer::Muon), &Options::default()).unwrap().launches
    };
    assert!(launches(6).len() <= 90, "{}", launches(6).len());
    assert_eq!(count(&launches(24), "muon"), count(&launches(6), "muon"));
}

#[test]
fn a_wide_head_is_never_rewritten() {
    let network = network("gcnn-14");
    let (launches, _) = plan_for_h100(&network, &batch(&network, 32, 1024), true);
    let of_head = launches.iter().filter(|launch| launch.layer.ends_with(".head"));
    let names: Vec<_> = of_head.map(|launch| launch.kernel.trim_end_matches("_sm90_128x256")).collect();
    assert_eq!(names[1..], ["softmax_scales", "softmax_wgrad", "softmax_dgrad"]);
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
    let tails = [2, 3, 4].map(|branch| [(branch, false), (branch, true)]).concat();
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
