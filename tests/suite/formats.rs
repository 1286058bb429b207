//! The CPU's cheaper arithmetic in whole networks: 8-bit scores, and training by Toom-Cook.

use gcnn::{Device, Engine, Gate, Precision, Step};

use super::support::{Design, Platform, Random, Setup, Specimen, batch, bits};
use super::{Case, cases};

pub(super) fn cases(device: Device) -> Vec<Case> {
    if device != Device::Cpu {
        return cases![integers_are_refused_by_name];
    }
    cases![
        int8_scores_follow_the_oracle,
        int8_scores_do_not_depend_on_threads_and_int8_does_not_learn,
        toom_cook_follows_the_oracle,
        toom_cook_is_only_for_training_where_it_pays,
        no_score_depends_on_a_later_token,
        nothing_is_learnt_from_random_words,
    ]
}

/// A network that is wide enough for Toom-Cook, with each number of taps that it takes.
fn wide(taps: &[usize]) -> Specimen {
    let mut design = Design::new(50, &[]);
    let mut x = design.embed(100);
    for &taps in taps {
        x = design.block(x, &[(100, taps)], Gate::Glu);
    }
    Specimen::new(design)
}

fn uses_toom_cook(setup: &Setup) -> bool {
    matches!(setup.0.precision, Precision::F32 | Precision::Int16)
}

fn integers_are_refused_by_name(platform: &Platform) {
    for (precision, name) in [(Precision::Int8, "int8"), (Precision::Int16, "int16")] {
        let setup = platform.automatic.with(|options| options.precision = precision);
        let error = Engine::new(Design::typical().network().unwrap(), &setup.0).unwrap_err().to_string();
        assert!(error.contains(&format!("{name} needs the CPU")), "{error}");
    }
}

fn int8_scores_follow_the_oracle(platform: &Platform) {
    for design in [Design::typical(), Design::remembering(), Design::recurrent()] {
        Specimen::new(design).check_scores(&platform.for_scoring, &[40, 1, 9]);
    }
}

fn int8_scores_do_not_depend_on_threads_and_int8_does_not_learn(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    let batch = batch(&specimen.sequences(&[130, 3, 65]));
    for setup in &platform.for_scoring {
        let [mut one, mut seven] =
            [1, 7].map(|count| specimen.engine(&setup.with(|options| options.threads = Some(count))));
        assert_eq!(bits(&one.score(&batch).unwrap()), bits(&seven.score(&batch).unwrap()), "{setup}");
        let error = one.step(&batch, &Step::default()).unwrap_err().to_string();
        assert!(error.contains("int8 is only for scoring"), "{error}");
    }
}

/// The lengths leave each remainder of a window, and the shortest are shorter than one.
fn toom_cook_follows_the_oracle(platform: &Platform) {
    let specimen = wide(&[3, 4, 5, 6]);
    let lengths = [96, 1, 2, 3, 4, 5, 46, 71];
    let setups: Vec<Setup> = platform.variants.iter().filter(|setup| uses_toom_cook(setup)).cloned().collect();
    for setup in &setups {
        assert_eq!(specimen.count_kernels(setup, &specimen.sequences(&lengths), true, "toom_cook"), 3 * 4, "{setup}");
    }
    specimen.check(&setups, &lengths, 0.1);
}

fn toom_cook_is_only_for_training_where_it_pays(platform: &Platform) {
    let specimen = wide(&[4]);
    let long = specimen.sequences(&[200]);
    let single_tokens = specimen.sequences(&[1; 200]);
    for setup in &platform.variants {
        let count = |sequences, learns| specimen.count_kernels(setup, sequences, learns, "toom_cook");
        assert_eq!(count(&long, true), if uses_toom_cook(setup) { 3 } else { 0 }, "{setup}");
        assert_eq!([count(&long, false), count(&single_tokens, true)], [0, 0], "{setup}");
    }
}

/// Training has come first where it can, so that the packed copies for Toom-Cook exist.
fn no_score_depends_on_a_later_token(platform: &Platform) {
    const SHARED: usize = 101;
    let specimen = wide(&[4]);
    let mut sequences = specimen.sequences(&[200]);
    let first = batch(&sequences);
    sequences[0].inputs[SHARED..].reverse();
    let second = batch(&sequences);
    for setup in platform.variants.iter().chain(&platform.for_scoring) {
        let mut engine = specimen.engine(setup);
        if setup.0.precision != Precision::Int8 {
            engine.step(&first, &Step::default()).unwrap();
        }
        let [first, second] = [&first, &second].map(|batch| bits(&engine.score(batch).unwrap()));
        assert!(first[..SHARED] == second[..SHARED] && first != second, "{setup}");
    }
}

/// A window's later tokens reach its earlier outputs through rounding, which a model must not be able to read. Nor
/// may a scan let them through.
fn nothing_is_learnt_from_random_words(platform: &Platform) {
    const WORDS: usize = 4;
    let mut design = Design::new(WORDS, &[]);
    let x = design.embed(64);
    let x = design.block(x, &[(64, 4)], Gate::Glu);
    let remembered = design.scanned_conv(x, 64, 2, Gate::Glu);
    design.residual(remembered, x, 0.5);
    let setup = platform.automatic.with(|options| options.precision = Precision::Int16);
    let mut engine = Engine::new(design.network().unwrap(), &setup.0).unwrap();
    let mut random = Random::new(3);
    let mut fresh_batch = || {
        let words = random.tokens(513, 0..WORDS);
        let mut batch = gcnn::data::Batch::new();
        batch.push(&words[..512], &words[1..]).unwrap();
        batch
    };
    let mut step = Step::default();
    step.momentum = 0.9;
    assert!(engine.kernels(&fresh_batch(), Some(&step)).unwrap().iter().any(|kernel| kernel.contains("toom_cook")));
    let losses: Vec<f64> = (0..150).map(|_| engine.step(&fresh_batch(), &step).unwrap().loss).collect();
    let late = losses[100..].iter().sum::<f64>() / 50.0;
    assert!((0.0..0.02).contains(&(late - (WORDS as f64).ln() + 0.002)), "the loss is {late}");
}
