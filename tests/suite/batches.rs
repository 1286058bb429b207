//! Segments and rows: what each score may depend on, and what it may not.

use super::support::compare::assert_logprobs;
use super::support::{Design, Platform, Random, Sequence, Specimen, batch, bits, widen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    cases![
        context_only_rows,
        no_targets,
        one_token_segments,
        row_counts_around_a_tile,
        one_word_repeated,
        later_tokens_change_nothing,
        neighbours_change_nothing,
    ]
}

fn specimens() -> [Specimen; 3] {
    [Design::typical(), Design::remembering(), Design::recurrent()].map(Specimen::new)
}

fn context_only_rows(platform: &Platform) {
    for specimen in specimens() {
        let mut sequences = specimen.sequences(&[20, 6, 18, 9, 1, 15]);
        for (sequence, count) in sequences.iter_mut().zip([13, 0, 18, 1, 0, 14]) {
            sequence.targets.truncate(count);
        }
        specimen.check_batches(platform.usual(), &[sequences], 0.2);
    }
}

fn no_targets(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    for setup in platform.usual() {
        let mut engine = specimen.engine(setup);
        for sequences in [vec![], vec![Sequence { inputs: vec![5, 6, 7], targets: vec![] }]] {
            assert_eq!(engine.score(&batch(&sequences)).unwrap(), [0f32; 0], "{setup}");
        }
    }
}

fn one_token_segments(platform: &Platform) {
    for specimen in specimens() {
        specimen.check_batches(platform.usual(), &[specimen.sequences(&[1; 140]), specimen.sequences(&[1])], 0.2);
    }
}

/// With or without the gap rows that a backend may add, some of these end exactly at a tile's edge.
fn row_counts_around_a_tile(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    let batches = [257, 129, 128, 126, 125, 33, 32, 29, 2].map(|rows| specimen.sequences(&[rows]));
    specimen.check_batches(platform.usual(), &batches, 0.0);
}

/// One row of the embedding takes the gradient of nearly every token.
fn one_word_repeated(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    let mut sequences = specimen.sequences(&[300, 5]);
    sequences[0].inputs.fill(89);
    specimen.check_batches(platform.usual(), &[sequences], 0.2);
}

/// Replaces a sequence's tokens from `start` on. Targets stay in their clusters, so that the batch keeps its shape.
fn rewrite(design: &Design, sequence: &mut Sequence, start: usize) {
    let mut random = Random::new(start as u64);
    let clusters = design.clusters();
    for (input, target) in sequence.inputs.iter_mut().zip(&mut sequence.targets).skip(start) {
        *input = (*input + random.pick(1..design.vocab_size) as u32) % design.vocab_size as u32;
        let cluster = clusters.iter().find(|ids| ids.contains(&(*target as usize))).unwrap();
        *target = random.pick(cluster.clone()) as u32;
    }
}

fn later_tokens_change_nothing(platform: &Platform) {
    for (specimen, length) in specimens().into_iter().zip([150, 150, 20]) {
        let starts = if length == 150 { [1, 64, 127, 149] } else { [1, 2, 11, 19] };
        let original = specimen.sequences(&[length]);
        for setup in platform.usual() {
            let mut engine = specimen.engine(setup);
            let before = bits(&engine.score(&batch(&original)).unwrap());
            for start in starts {
                let mut changed = original.clone();
                rewrite(&specimen.design, &mut changed[0], start);
                let after = bits(&engine.score(&batch(&changed)).unwrap());
                let first_change = before.iter().zip(&after).position(|(before, after)| before != after);
                assert_eq!(first_change, Some(start), "{setup}: the first score that changed");
            }
        }
    }
}

fn neighbours_change_nothing(platform: &Platform) {
    for specimen in specimens() {
        let original = specimen.sequences(&[21, 14, 8]);
        let mut changed = original.clone();
        for neighbour in [0, 2] {
            rewrite(&specimen.design, &mut changed[neighbour], 0);
        }
        for setup in platform.usual() {
            let mut engine = specimen.engine(setup);
            let [among, among_others, alone] =
                [&original[..], &changed, &original[1..2]].map(|sequences| engine.score(&batch(sequences)).unwrap());
            assert_eq!(bits(&among[21..35]), bits(&among_others[21..35]), "{setup}: beside other tokens");
            let what = format!("{setup}, alone");
            assert_logprobs(&what, &widen(&alone), &widen(&among[21..35]), setup.tolerance().logprob);
        }
    }
}
