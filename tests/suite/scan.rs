//! The scan of a gate that remembers, forward and back through time.

use gcnn::{Device, Gate};

use super::support::compare::assert_logprobs;
use super::support::{Design, GATES, Platform, Sequence, Specimen, batch, bits, widen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    cases![
        every_gate,
        every_format,
        lengths_around_a_chunk,
        gates_fully_open_and_fully_shut,
        long_memories_cross_many_chunks,
        more_channels_than_a_task_takes,
        a_line_that_is_not_finite_spoils_no_other,
        a_nearly_shut_gate_does_not_drift,
    ]
}

const BIASES: &str = "scan1.bias";

/// An embedding, a scanned convolution without weight normalisation, and a softmax.
fn specimen(width: usize, taps: usize, gate: Gate) -> Specimen {
    let mut design = Design::new(20, &[]);
    design.weight_norm = false;
    let x = design.embed(8);
    design.scanned_conv(x, width, taps, gate);
    Specimen::new(design)
}

/// The same with a GLU, whose channels have these biases of `f` in turn.
fn with_biases(width: usize, biases: &[f64]) -> Specimen {
    let mut specimen = specimen(width, 2, Gate::Glu);
    let of_f = &mut specimen.parameters.get_mut(BIASES).unwrap().data[width..2 * width];
    of_f.iter_mut().zip(biases.iter().cycle()).for_each(|(bias, &new)| *bias = new);
    specimen
}

fn every_gate(platform: &Platform) {
    for gate in GATES {
        let mut specimen = specimen(35, 2, gate);
        if gate == Gate::Relu {
            // Half of the channels lie on each side of the kink, so that rounding moves none across it.
            let of_a = &mut specimen.parameters.get_mut(BIASES).unwrap().data[..35];
            of_a.iter_mut().zip([5.0, -5.0].into_iter().cycle()).for_each(|(bias, new)| *bias = new);
        }
        specimen.check(platform.usual(), &[30, 1, 9, 40], 0.0);
    }
}

fn every_format(platform: &Platform) {
    let specimen = Specimen::new(Design::remembering());
    specimen.check(&platform.variants, &[5, 1, 70, 17], 0.2);
}

/// A GPU's warp takes 8 rows and its block 64, of which one lies between two sequences.
fn lengths_around_a_chunk(platform: &Platform) {
    let specimen = with_biases(20, &[0.0, -3.0]);
    let lengths = [&[63][..], &[64], &[65], &[7, 8, 9, 36, 64, 1, 129], &[63, 63, 62, 65]];
    specimen.check_batches(platform.usual(), &lengths.map(|lengths| specimen.sequences(lengths)), 0.0);
}

fn gates_fully_open_and_fully_shut(platform: &Platform) {
    with_biases(24, &[1000.0, -1000.0, 0.0, 20.0, -20.0, -1.0]).check(platform.usual(), &[150, 1, 20], 0.0);
}

/// A GPU's block looks back over at most 32 chunks, and these sequences have up to 70.
fn long_memories_cross_many_chunks(platform: &Platform) {
    with_biases(6, &[-8.0, -6.0, -2.0]).check(platform.usual(), &[100, 4450, 2100], 0.0);
}

fn more_channels_than_a_task_takes(platform: &Platform) {
    specimen(550, 1, Gate::Glu).check(platform.usual(), &[70, 3], 0.0);
}

fn a_line_that_is_not_finite_spoils_no_other(platform: &Platform) {
    let mut specimen = specimen(20, 1, Gate::Glu);
    specimen.parameters.get_mut("embedding0.weight").unwrap().data[..8].fill(f64::NAN);
    let line =
        |first: u32, targets| Sequence { inputs: [vec![first], vec![5; 69]].concat(), targets: vec![6; targets] };
    for setup in platform.usual() {
        let mut engine = specimen.engine(setup);
        assert!(engine.score(&batch(&[line(0, 1)])).is_err(), "{setup}");
        let [clean, spoilt] = [1, 0].map(|first| engine.score(&batch(&[line(first, 0), line(2, 70)])).unwrap());
        assert_eq!(bits(&clean), bits(&spoilt), "{setup}");
    }
}

/// With one word repeated, `m` has a closed form, and a short sequence with a faster gate reaches the same value.
fn a_nearly_shut_gate_does_not_drift(platform: &Platform) {
    const WIDTH: usize = 16;
    let length = if platform.automatic.0.device == Device::Cpu { 1_000_000 } else { 10_000 };
    let with_gate = |taken: f64| {
        let mut specimen = specimen(WIDTH, 1, Gate::Glu);
        let rows = specimen.parameters.get_mut("scan1.weight").unwrap().data.chunks_mut(3 * WIDTH);
        rows.for_each(|row| row[WIDTH..2 * WIDTH].fill(0.0));
        specimen.parameters.get_mut(BIASES).unwrap().data[WIDTH..2 * WIDTH].fill((taken / (1.0 - taken)).ln());
        specimen
    };
    // The bias is exact in bf16.
    let taken = 1.0 / (1.0 + f64::from(length).ln().floor().exp());
    let reached = 1.0 - (1.0 - taken).powi(length);
    let repeated = |length| [Sequence { inputs: vec![3; length], targets: vec![4] }];
    let expected = with_gate(reached).logprobs(&repeated(1));
    for setup in platform.usual() {
        let actual = with_gate(taken).engine(setup).score(&batch(&repeated(length as usize))).unwrap();
        assert_logprobs(&setup.to_string(), &widen(&actual), &expected, setup.tolerance().logprob.max(1e-3));
    }
}
