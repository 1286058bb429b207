//! The full and the adaptive softmax: widths, word counts, and how many rows fall in each tail.

use gcnn::Gate;

use super::support::{Design, Platform, Random, Sequence, Specimen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    cases![
        full_over_several_tiles,
        full_over_two_words,
        tied_to_the_embedding,
        tails_tied_to_the_embedding,
        clusters_of_one_word,
        tails_of_width_200_50_12_3,
        tails_of_width_128_32_8_2,
        tails_of_width_65_16_4_1,
        counts_in_a_wide_tail,
        counts_in_narrow_tails,
        counts_in_a_tail_of_width_128,
        many_words_in_a_tail_of_width_96,
        many_words_and_few_rows,
        far_apart_logits,
        every_variant,
    ]
}

fn specimen(width: usize, vocab_size: usize, cutoffs: &[usize]) -> Specimen {
    let mut design = Design::new(vocab_size, cutoffs);
    let x = design.embed(16);
    design.conv(x, width, 2, Gate::Glu);
    Specimen::new(design)
}

/// Sequences with `counts[c]` targets in cluster `c`, in no order. A cluster's first two targets are its end words.
fn with_counts(specimen: &Specimen, counts: &[usize]) -> Vec<Sequence> {
    let mut random = Random::new(counts.iter().fold(0, |seed, &count| seed * 1000 + count as u64));
    let mut targets = Vec::new();
    for (ids, &count) in specimen.design.clusters().into_iter().zip(counts) {
        let ends = [ids.end as u32 - 1, ids.start as u32];
        targets.extend(ends.into_iter().chain(random.tokens(count, ids)).take(count));
    }
    random.shuffle(&mut targets);
    let ids = 0..specimen.design.vocab_size;
    let sequence = |part: &[u32]| Sequence { inputs: random.tokens(part.len(), ids.clone()), targets: part.to_vec() };
    targets.chunks(100).map(sequence).collect()
}

fn check_counts<const CLUSTERS: usize>(platform: &Platform, specimen: &Specimen, batches: &[[usize; CLUSTERS]]) {
    let batches: Vec<_> = batches.iter().map(|counts| with_counts(specimen, counts)).collect();
    specimen.check_batches(platform.usual(), &batches, 0.0);
}

fn full_over_several_tiles(platform: &Platform) {
    check_counts(platform, &specimen(70, 777, &[]), &[[140]]);
}

fn full_over_two_words(platform: &Platform) {
    check_counts(platform, &specimen(20, 2, &[]), &[[40]]);
}

/// The table's gradient has a share from the softmax and one from the lookup, and none from the batch before.
fn tied_to_the_embedding(platform: &Platform) {
    let specimen = Specimen::new(Design::tied(333, 37, &[]));
    let batches = [with_counts(&specimen, &[140]), with_counts(&specimen, &[9])];
    specimen.check_batches(platform.usual(), &batches, 0.25);
}

/// A tail without targets still has a gradient from the lookup.
fn tails_tied_to_the_embedding(platform: &Platform) {
    let specimen = Specimen::new(Design::tied(333, 37, &[31, 200]));
    let batches = [[60, 45, 35], [9, 0, 1]].map(|counts| with_counts(&specimen, &counts));
    specimen.check_batches(platform.usual(), &batches, 0.25);
}

/// The first tail's class is all that there is to learn about its word, so its own gradients are zero.
fn clusters_of_one_word(platform: &Platform) {
    let specimen = specimen(32, 30, &[1, 2]);
    specimen.check_scores(platform.usual(), &[90]);
}

fn tails_of_width_200_50_12_3(platform: &Platform) {
    check_counts(platform, &specimen(800, 900, &[61, 330, 600, 770]), &[[20, 30, 25, 20, 25]]);
}

fn tails_of_width_128_32_8_2(platform: &Platform) {
    check_counts(platform, &specimen(512, 700, &[126, 383, 511, 640]), &[[20, 30, 25, 20, 25]]);
}

fn tails_of_width_65_16_4_1(platform: &Platform) {
    check_counts(platform, &specimen(260, 400, &[28, 157, 220, 353]), &[[20, 30, 25, 20, 25]]);
}

/// Batches of one shape share a plan, so that what a full tail leaves behind is there for an emptier one to trip on.
fn counts_in_a_wide_tail(platform: &Platform) {
    let batches = [140, 129, 128, 127, 1, 0, 33].map(|count| [140 - count, count]);
    check_counts(platform, &specimen(520, 90, &[20]), &batches);
}

fn counts_in_narrow_tails(platform: &Platform) {
    let batches = [[200, 0], [0, 200], [129, 65], [128, 64], [127, 63], [63, 129], [1, 127], [0, 1], [0, 0], [17, 15]];
    let batches = batches.map(|[first, second]| [200 - first - second, first, second]);
    check_counts(platform, &specimen(140, 250, &[20, 150]), &batches);
}

/// Hopper streams such a tail in steps of 128 rows, of which the second half may hold none.
fn counts_in_a_tail_of_width_128(platform: &Platform) {
    let specimen = specimen(512, 300, &[20]);
    let batches = [260, 193, 192, 129, 128, 64, 1, 0].map(|count| [260 - count, count]);
    assert_uses_hoppers_tail(platform, &specimen, &batches[0]);
    check_counts(platform, &specimen, &batches);
}

/// Each block takes several jobs, and each job more steps than there are stages. The logits grow from word to word, so
/// that what has been summed must be scaled down again and again.
fn many_words_in_a_tail_of_width_96(platform: &Platform) {
    let mut specimen = specimen(340, 2700, &[20]);
    let words = specimen.parameters.get_mut("output.tail.0.2.weight").unwrap();
    let count = words.data.len() as f64;
    for (index, weight) in words.data.iter_mut().enumerate() {
        *weight *= 0.2 + index as f64 / count;
    }
    assert_uses_hoppers_tail(platform, &specimen, &[5, 650]);
    check_counts(platform, &specimen, &[[5, 650], [5, 40]]);
}

fn assert_uses_hoppers_tail(platform: &Platform, specimen: &Specimen, counts: &[usize]) {
    let sequences = with_counts(specimen, counts);
    for (learns, kernel) in [(false, "tail_score_sm90"), (true, "tail_expect_sm90"), (true, "tail_words_sm90")] {
        let launches = specimen.count_kernels(&platform.automatic, &sequences, learns, kernel);
        assert_eq!(launches, usize::from(platform.is_hopper()), "{kernel}");
    }
}

/// A GPU splits each cluster's words between its blocks, and merges their sums.
fn many_words_and_few_rows(platform: &Platform) {
    check_counts(platform, &specimen(64, 7000, &[1500, 4100]), &[[8, 7, 6]]);
}

/// All logits of a row are far above, or far below, what an exponential can take without its maximum subtracted.
fn far_apart_logits(platform: &Platform) {
    for shift in [120.0, -120.0] {
        let mut specimen = specimen(24, 300, &[]);
        for bias in &mut specimen.parameters.get_mut("output.bias").unwrap().data {
            *bias += shift;
        }
        specimen.check_scores(platform.usual(), &[30]);
    }
}

fn every_variant(platform: &Platform) {
    let specimen = specimen(520, 620, &[270, 540]);
    specimen.check_batches(&platform.variants, &[with_counts(&specimen, &[70, 50, 20])], 0.0);
}
