//! Training steps: clipping, each optimiser's rule, decay, and the weights that the next pass sees.

use gcnn::Optimizer::{AdamW, Muon, Nesterov};
use gcnn::{Device, Gate, Precision, Step};

use super::oracle::{Optimizer, is_hidden_matrix};
use super::support::compare::{assert_relative, assert_tensors};
use super::support::{
    Design, Platform, Random, Sequence, Setup, Specimen, Tensors, batch, change, parameter_bits, read_gradients,
    read_parameters, step_with_dropout,
};
use super::{Case, cases};

/// Given the gradient, an update is f32 arithmetic on every backend. A change is the difference of two rounded values.
const CHANGE_TOLERANCE: f64 = 1e-3;

pub(super) fn cases() -> Vec<Case> {
    cases![
        clipped_with_decay,
        unclipped,
        clip_above_the_norm,
        without_momentum_or_weight_norm,
        lstm,
        tied_embedding,
        long_rows,
        untouched_rows_and_tails_decay_and_coast,
        whole_run_follows_the_oracle,
        non_finite_step_changes_nothing,
        adamw,
        muon,
        muon_on_an_lstm_a_scan_and_a_tied_embedding,
        muon_on_stacks_of_several_tiles,
        rows_that_are_not_looked_up_for_long_keep_moving,
        another_optimizer_starts_afresh,
    ]
}

/// One step for each learning rate.
fn schedule(rates: &[f32], change: impl Fn(&mut Step)) -> Vec<Step> {
    let step = |&lr: &f32| {
        let mut step = step_with_dropout(0.0);
        step.lr = lr;
        step.momentum = 0.9;
        change(&mut step);
        step
    };
    rates.iter().map(step).collect()
}

fn batches(design: &Design, count: usize, lengths: &[usize]) -> Vec<Vec<Sequence>> {
    let mut random = Random::new(4);
    (0..count).map(|_| random.sequences(lengths, 0..design.vocab_size)).collect()
}

/// Checks each step in two halves, so that bf16's error in the gradient cannot hide one in the update: the gradient
/// against the oracle's at the engine's own parameters, and the change against the oracle's for the engine's gradient.
fn check_steps(platform: &Platform, design: &Design, batches: &[Vec<Sequence>], steps: &[Step]) {
    for setup in platform.usual() {
        let mut specimen = Specimen::new(design.clone());
        let mut engine = specimen.engine(setup);
        let mut optimizer = Optimizer::default();
        let tolerance = setup.tolerance();
        for (index, (sequences, step)) in batches.iter().zip(steps).enumerate() {
            let what = |part| format!("{setup}, step {}, {part}", index + 1);
            let (loss, expected) = specimen.gradients(sequences, step, index as u64);
            let gradients = read_gradients(&mut engine, &batch(sequences), step);
            assert_tensors(&what("gradients"), &gradients, &expected, tolerance.gradient);

            let mut updated = specimen.parameters.clone();
            let norm = optimizer.update(&mut updated, &gradients, step);
            let report = engine.step(&batch(sequences), step).unwrap();
            assert!(report.applied, "{}", what("not applied"));
            assert_relative(&what("the loss"), report.loss, loss, tolerance.loss);
            assert_relative(&what("the norm"), report.grad_norm, norm, 1e-4);
            let actual = read_parameters(&mut engine);
            let [actual_change, expected_change] = [&actual, &updated].map(|after| change(&specimen.parameters, after));
            // Muon's iterations are products, and round as those do.
            let is_iterated = |(name, _): &(String, _)| step.optimizer == Muon && is_hidden_matrix(name);
            let [actual_parts, expected_parts]: [(Tensors, Tensors); 2] =
                [actual_change, expected_change].map(|changes| changes.into_iter().partition(is_iterated));
            assert_tensors(&what("directions"), &actual_parts.0, &expected_parts.0, tolerance.direction);
            assert_tensors(&what("changes"), &actual_parts.1, &expected_parts.1, CHANGE_TOLERANCE);
            specimen.parameters = actual;
        }
    }
}

fn check_schedule(platform: &Platform, design: &Design, steps: &[Step]) {
    check_steps(platform, design, &batches(design, steps.len(), &[18, 1, 12, 15]), steps);
}

fn clipped_with_decay(platform: &Platform) {
    let settings = |step: &mut Step| {
        step.clip = 0.3;
        step.weight_decay = 0.01;
        step.dropout = 0.2;
    };
    check_schedule(platform, &Design::typical(), &schedule(&[1.0, 2.0, 0.25, 0.5], settings));
}

fn unclipped(platform: &Platform) {
    check_schedule(platform, &Design::typical(), &schedule(&[0.2, 0.05, 0.3], |step| step.clip = 0.0));
}

fn clip_above_the_norm(platform: &Platform) {
    check_schedule(platform, &Design::typical(), &schedule(&[0.2, 0.2], |step| step.clip = 100.0));
}

fn without_momentum_or_weight_norm(platform: &Platform) {
    let mut design = Design::new(50, &[]);
    design.weight_norm = false;
    let x = design.embed(13);
    design.block(x, &[(35, 3)], Gate::Tanh);
    let settings = |step: &mut Step| {
        step.momentum = 0.0;
        step.clip = 0.5;
    };
    check_schedule(platform, &design, &schedule(&[1.0, 0.5], settings));
}

fn lstm(platform: &Platform) {
    let settings = |step: &mut Step| {
        step.clip = 0.2;
        step.weight_decay = 0.01;
        step.dropout = 0.1;
    };
    check_schedule(platform, &Design::recurrent(), &schedule(&[2.0, 1.0, 3.0], settings));
}

/// Every word has a gradient, looked up or not, and the softmax must see what the lookup does.
fn tied_embedding(platform: &Platform) {
    let settings = |step: &mut Step| {
        step.clip = 0.3;
        step.weight_decay = 0.05;
        step.dropout = 0.2;
    };
    check_schedule(platform, &Design::tied(300, 40, &[120]), &schedule(&[1.0, 2.0, 0.5], settings));
}

/// Normalised rows of 21 and of 4,515 weights, and a normalised full softmax.
fn long_rows(platform: &Platform) {
    let mut design = Design::new(33, &[]);
    let x = design.embed(7);
    let x = design.conv(x, 301, 3, Gate::Glu);
    design.conv(x, 9, 15, Gate::Glu);
    let settings = |step: &mut Step| {
        step.clip = 0.5;
        step.weight_decay = 0.01;
    };
    check_schedule(platform, &design, &schedule(&[0.5, 1.0], settings));
}

fn untouched_rows_and_tails_decay_and_coast(platform: &Platform) {
    let design = Design::typical();
    let mut random = Random::new(5);
    let batches = [0..90, 0..20, 0..20, 50..90].map(|ids| random.sequences(&[30, 25], ids));
    let settings = |step: &mut Step| {
        step.clip = 0.3;
        step.weight_decay = 0.02;
    };
    let steps = schedule(&[1.0, 0.5, 1.0, 1.0], settings);
    check_steps(platform, &design, &batches, &steps);
}

/// Steps at which the tables have a rate of their own, and the gradient is clipped.
fn adaptive_steps(optimizer: gcnn::Optimizer, rates: &[f32]) -> Vec<Step> {
    schedule(rates, |step| {
        step.optimizer = optimizer;
        step.betas = [0.8, 0.95];
        step.table_lr_scale = 3.0;
        step.clip = 0.3;
        step.weight_decay = 0.1;
        step.dropout = 0.1;
    })
}

/// The second batch leaves out words and a tail, whose means must still move them.
fn adamw(platform: &Platform) {
    let mut random = Random::new(5);
    let batches = [0..90, 0..20, 0..90].map(|ids| random.sequences(&[30, 25], ids));
    check_steps(platform, &Design::typical(), &batches, &adaptive_steps(AdamW, &[0.01, 0.02, 0.01]));
}

/// The design has wide and tall matrices, normalised and not. With fewer tokens than a matrix has rows, the iterations
/// would fill its empty directions with magnified rounding.
fn muon(platform: &Platform) {
    let mut design = Design::new(90, &[20, 50]);
    let x = design.embed(24);
    let x = design.block(x, &[(40, 1)], Gate::Glu);
    design.weight_norm = false;
    design.block(x, &[(20, 3)], Gate::Glu);
    let steps = adaptive_steps(Muon, &[0.01, 0.02, 0.01]);
    check_steps(platform, &design, &batches(&design, steps.len(), &[120, 60]), &steps);
}

fn muon_on_an_lstm_a_scan_and_a_tied_embedding(platform: &Platform) {
    let steps = adaptive_steps(Muon, &[0.01, 0.02]);
    for design in [Design::recurrent(), Design::remembering(), Design::tied(70, 20, &[30])] {
        check_steps(platform, &design, &batches(&design, steps.len(), &[8; 16]), &steps);
    }
}

/// Two layers have one shape, whose shorter side takes three tiles. The oracle would be slow, so the CPU stands in.
fn muon_on_stacks_of_several_tiles(platform: &Platform) {
    let mut design = Design::new(600, &[]);
    design.weight_norm = false;
    let x = design.embed(260);
    let x = design.block(x, &[(260, 1)], Gate::Tanh);
    design.block(x, &[(260, 1)], Gate::Tanh);
    let specimen = Specimen::new(design);
    let batch = batch(&specimen.sequences(&[600]));
    let step = adaptive_steps(Muon, &[0.01])[0];
    let changes = |setup: &Setup| -> Tensors {
        let mut engine = specimen.engine(setup);
        engine.step(&batch, &step).unwrap();
        change(&specimen.parameters, &read_parameters(&mut engine))
            .into_iter()
            .filter(|(name, _)| is_hidden_matrix(name))
            .collect()
    };
    let expected = changes(&platform.automatic.with(|options| {
        options.device = Device::Cpu;
        options.precision = Precision::F32;
    }));
    let has_stacks = |setup: &&Setup| {
        ["sm80_128x128", "sm90_128x256", "sm90_128x64"].contains(&setup.0.variant.as_deref().unwrap_or_default())
    };
    for setup in platform.variants.iter().filter(has_stacks).chain(platform.usual().get(1..).unwrap_or_default()) {
        assert_tensors(&setup.to_string(), &changes(setup), &expected, setup.tolerance().direction);
    }
}

/// A GPU puts off their steps until they are needed. Whenever that is, it must come to the same bits.
fn rows_that_are_not_looked_up_for_long_keep_moving(platform: &Platform) {
    let mut design = Design::new(100, &[]);
    let x = design.embed(200);
    design.linear(x, 8);
    let specimen = Specimen::new(design);
    let mut random = Random::new(7);
    let ids = |index: usize| if index.is_multiple_of(18) { 0..100 } else { 0..10 + 10 * (index % 3) };
    let batches: Vec<_> = (0..21).map(|index| batch(&random.sequences(&[30], ids(index)))).collect();
    let rates: Vec<f32> = (0..batches.len()).map(|index| 0.002 * (1 + index % 4) as f32).collect();
    for optimizer in [Nesterov, AdamW] {
        let [mut watched, mut left_alone] = [(); 2].map(|()| specimen.engine(&platform.automatic));
        let mut expected = specimen.parameters.clone();
        let mut oracle = Optimizer::default();
        for (batch, step) in batches.iter().zip(adaptive_steps(optimizer, &rates)) {
            oracle.update(&mut expected, &read_gradients(&mut watched, batch, &step), &step);
            assert_eq!(watched.step(batch, &step).unwrap(), left_alone.step(batch, &step).unwrap());
        }
        assert!(parameter_bits(&mut watched) == parameter_bits(&mut left_alone), "{optimizer}");
        let [actual, expected] =
            [&read_parameters(&mut left_alone), &expected].map(|end| change(&specimen.parameters, end));
        assert_tensors(&format!("{optimizer}"), &actual, &expected, CHANGE_TOLERANCE);
    }
}

fn another_optimizer_starts_afresh(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    let batch = batch(&specimen.sequences(&[20]));
    let [mut used, mut fresh] = [(); 2].map(|()| specimen.engine(&platform.automatic));
    let step = |optimizer, lr| {
        let mut step = adaptive_steps(optimizer, &[lr])[0];
        step.dropout = 0.0;
        step
    };
    for optimizer in [AdamW, Nesterov] {
        used.step(&batch, &step(optimizer, 0.0)).unwrap();
    }
    for engine in [&mut used, &mut fresh] {
        engine.step(&batch, &step(AdamW, 0.01)).unwrap();
    }
    assert!(parameter_bits(&mut used) == parameter_bits(&mut fresh));
}

/// Nothing but steps runs on the engine here, and the oracle never sees its numbers.
fn whole_run_follows_the_oracle(platform: &Platform) {
    let settings = |step: &mut Step| {
        step.clip = 0.2;
        step.weight_decay = 1e-3;
        step.dropout = 0.2;
    };
    let steps = schedule(&[0.5, 1.0, 1.0, 0.25, 0.5], settings);
    let start = Specimen::new(Design::typical());
    let mut end = Specimen::new(Design::typical());
    let batches = batches(&start.design, steps.len(), &[40, 3, 27]);
    let mut optimizer = Optimizer::default();
    let mut reports = Vec::new();
    for (index, (sequences, step)) in batches.iter().zip(&steps).enumerate() {
        let (loss, gradients) = end.gradients(sequences, step, index as u64);
        reports.push((loss, optimizer.update(&mut end.parameters, &gradients, step)));
    }

    for setup in platform.usual() {
        let mut engine = start.engine(setup);
        let tolerance = setup.tolerance();
        for ((sequences, step), &(loss, norm)) in batches.iter().zip(&steps).zip(&reports) {
            let report = engine.step(&batch(sequences), step).unwrap();
            assert_relative(&format!("{setup}: the loss"), report.loss, loss, tolerance.loss);
            assert_relative(&format!("{setup}: the norm"), report.grad_norm, norm, tolerance.grad_norm);
        }
        let [actual, expected] = [&read_parameters(&mut engine), &end.parameters].map(|p| change(&start.parameters, p));
        assert_tensors(&format!("{setup}, changes"), &actual, &expected, tolerance.gradient.max(CHANGE_TOLERANCE));
    }
}

/// The steps after it show that the momentum is untouched, and that no NaN is left in a buffer.
fn non_finite_step_changes_nothing(platform: &Platform) {
    let mut specimen = Specimen::new(Design::typical());
    let last_word = specimen.design.vocab_size - 1;
    *specimen.parameters.get_mut("embedding0.weight").unwrap().data.last_mut().unwrap() = f64::INFINITY;
    let mut random = Random::new(6);
    let [first, mut poisoned, same_shape, smaller] =
        [&[40, 20][..], &[40, 20], &[25, 35], &[9]].map(|lengths| random.sequences(lengths, 0..last_word));
    for sequence in &mut poisoned {
        sequence.inputs.fill(last_word as u32);
    }
    let nesterov = schedule(&[1.0], |step| step.weight_decay = 0.01)[0];
    // Muon also has AdamW's count of updates to keep. The two engines' masks would differ.
    let mut muon = adaptive_steps(Muon, &[0.01])[0];
    muon.dropout = 0.0;

    for (setup, step) in platform.usual().iter().map(|setup| (setup, nesterov)).chain([(&platform.automatic, muon)]) {
        let mut engine = specimen.engine(setup);
        let mut spared = specimen.engine(setup);
        assert_eq!(engine.step(&batch(&first), &step).unwrap(), spared.step(&batch(&first), &step).unwrap());
        let report = engine.step(&batch(&poisoned), &step).unwrap();
        assert!(!report.applied, "{setup}: {report:?}");
        assert!(parameter_bits(&mut engine) == parameter_bits(&mut spared), "{setup}: the parameters changed");
        for sequences in [&same_shape, &smaller] {
            let report = engine.step(&batch(sequences), &step).unwrap();
            assert!(report.applied, "{setup}: {report:?}");
            assert_eq!(report, spared.step(&batch(sequences), &step).unwrap(), "{setup}");
        }
        assert!(parameter_bits(&mut engine) == parameter_bits(&mut spared), "{setup}: later steps differ");
    }
}
