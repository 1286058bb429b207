//! The same batches give the same bits.

use gcnn::{Device, Engine, Gate, StepReport};

use super::support::{Design, Platform, Random, Sequence, Specimen, batch, bits, parameter_bits, step_with_dropout};
use super::{Case, cases};

pub(super) fn cases(device: Device) -> Vec<Case> {
    let mut all = cases![whatever_ran_before];
    if device == Device::Cpu {
        all.extend(cases![any_number_of_threads]);
    } else {
        all.extend(cases![with_branches_or_without]);
    }
    all
}

/// Scores, takes two steps, and scores again.
fn run(engine: &mut Engine, sequences: &[Sequence]) -> (Vec<u32>, [StepReport; 2], Vec<u64>, Vec<u32>) {
    let batch = batch(sequences);
    let step = step_with_dropout(0.2);
    let before = bits(&engine.score(&batch).unwrap());
    let reports = [(); 2].map(|()| engine.step(&batch, &step).unwrap());
    assert!(reports.iter().all(|report| report.applied));
    (before, reports, parameter_bits(engine), bits(&engine.score(&batch).unwrap()))
}

fn whatever_ran_before(platform: &Platform) {
    for (design, larger) in [(Design::typical(), &[200, 90][..]), (Design::recurrent(), &[18; 9])] {
        let specimen = Specimen::new(design);
        let sequences = specimen.sequences(&[15, 1, 12, 14]);
        for setup in platform.usual() {
            let mut used = specimen.engine(setup);
            let mut random = Random::new(7);
            for (lengths, dropout) in [(larger, 0.5), (&[2], 0.0), (&[14, 12, 1, 15], 0.2)] {
                let other = batch(&random.sequences(lengths, 0..specimen.design.vocab_size));
                used.score(&other).unwrap();
                used.gradients(&other, &step_with_dropout(dropout)).unwrap();
            }
            assert!(run(&mut used, &sequences) == run(&mut specimen.engine(setup), &sequences), "{setup}");
        }
    }
}

fn with_branches_or_without(platform: &Platform) {
    for (design, lengths) in [(Design::typical(), &[200, 90][..]), (Design::recurrent(), &[6; 3])] {
        let specimen = Specimen::new(design);
        let sequences = specimen.sequences(lengths);
        let [with, without] = [true, false].map(|forks| {
            let setup = platform.automatic.with(|options| options.branches = Some(forks));
            run(&mut specimen.engine(&setup), &sequences)
        });
        assert!(with == without);
    }
}

fn any_number_of_threads(platform: &Platform) {
    let mut design = Design::new(3000, &[400, 1200]);
    let x = design.embed(70);
    let x = design.block(x, &[(150, 3)], Gate::Glu);
    design.lstm(x, 80);
    let specimen = Specimen::new(design);
    for lengths in [&[300, 1, 77, 200, 40][..], &[6]] {
        let sequences = specimen.sequences(lengths);
        for setup in platform.usual() {
            let [one, two, seven] = [1, 2, 7].map(|threads| {
                let setup = setup.with(|options| options.threads = Some(threads));
                run(&mut specimen.engine(&setup), &sequences)
            });
            assert!(one == two && one == seven, "{setup}, sequences of {lengths:?}");
        }
    }
}
