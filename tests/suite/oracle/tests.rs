//! Checks of the oracle and of the comparison, on which all other cases rest.

use super::{Masks, Optimizer, Pass, is_hidden_matrix};
use crate::suite::support::compare::{Tolerance, assert_relative, difference};
use crate::suite::support::{Design, GATES, Random, Sequence, Specimen, Tensors, Values, change, fixtures_folder};

pub const ALL: [(&str, fn()); 5] = [
    ("optimizers_match_pytorchs", optimizers_match_pytorchs),
    ("gradients_match_finite_differences", gradients_match_finite_differences),
    ("probabilities_sum_to_one", probabilities_sum_to_one),
    ("masks_drop_their_share", masks_drop_their_share),
    ("comparison_sees_small_faults", comparison_sees_small_faults),
];

/// What `make_optimizers.py` has recorded.
#[derive(serde::Deserialize)]
struct PyTorchSteps {
    rates: Vec<f32>,
    table_lr_scale: f32,
    momentum: f32,
    betas: [f32; 2],
    weight_decay: f32,
    start: Tensors,
    gradients: Vec<Tensors>,
    adamw: Tensors,
    muon: Tensors,
}

fn optimizers_match_pytorchs() {
    let file = std::fs::read(fixtures_folder().join("optimizers.json")).unwrap();
    let recorded: PyTorchSteps = serde_json::from_slice(&file).unwrap();
    for (kind, expected) in [(gcnn::Optimizer::AdamW, &recorded.adamw), (gcnn::Optimizer::Muon, &recorded.muon)] {
        let mut step = gcnn::Step::default();
        step.optimizer = kind;
        step.table_lr_scale = recorded.table_lr_scale;
        step.momentum = recorded.momentum;
        step.betas = recorded.betas;
        step.weight_decay = recorded.weight_decay;
        step.clip = 0.0;
        let mut optimizer = Optimizer::default();
        let mut parameters = recorded.start.clone();
        for (&lr, gradients) in recorded.rates.iter().zip(&recorded.gradients) {
            step.lr = lr;
            optimizer.update(&mut parameters, gradients, &step);
        }
        let actual = change(&recorded.start, &parameters);
        for (name, expected) in change(&recorded.start, expected) {
            // PyTorch iterates in bf16.
            let tolerance = if kind == gcnn::Optimizer::Muon && is_hidden_matrix(&name) { 0.03 } else { 1e-6 };
            assert_eq!(difference(&actual[&name], &expected, tolerance), None, "{kind}, {name}");
        }
    }
}

fn every_operation(cutoffs: &[usize]) -> Specimen {
    let mut design = Design::new(11, cutoffs);
    let mut x = design.embed(3);
    for gate in GATES {
        design.weight_norm = !design.weight_norm;
        x = design.block(x, &[(4, 2)], gate);
    }
    let x = design.scanned_conv(x, 3, 2, gcnn::Gate::Glu);
    let x = design.lstm(x, 3);
    design.linear(x, 16);
    Specimen::new(design)
}

fn gradients_match_finite_differences() {
    const NUDGE: f64 = 1e-6;
    let [tied, tied_tails] = [&[][..], &[3, 7]].map(|cutoffs| Specimen::new(Design::tied(11, 3, cutoffs)));
    for specimen in [every_operation(&[]), every_operation(&[3, 7]), tied, tied_tails] {
        let mut sequences = specimen.sequences(&[5, 1, 4]);
        sequences[0].targets.truncate(3);
        let masks = Masks::new(0.25, 7, 3);
        let gradients = Pass::new(&specimen.design, &specimen.parameters, &sequences, masks).gradients();
        assert!(gradients.keys().eq(specimen.parameters.keys()));

        for (name, gradient) in &gradients {
            let loss = |index: usize, nudge: f64| {
                let mut nudged = specimen.parameters.clone();
                nudged.get_mut(name).unwrap().data[index] += nudge;
                Pass::new(&specimen.design, &nudged, &sequences, masks).loss()
            };
            assert!(gradient.data.iter().any(|slope| slope.abs() > 1e-5), "{name} has no effect");
            for (index, slope) in gradient.data.iter().enumerate() {
                let measured = (loss(index, NUDGE) - loss(index, -NUDGE)) / (2.0 * NUDGE);
                assert!((slope - measured).abs() < 1e-8, "{name}[{index}] is {slope}, not {measured}");
            }
        }
    }
}

fn probabilities_sum_to_one() {
    for specimen in [every_operation(&[]), every_operation(&[3, 7]), Specimen::new(Design::tied(11, 3, &[3, 7]))] {
        let endings: Vec<_> = (0..11).map(|word| Sequence { inputs: vec![4, 9, 2], targets: vec![word] }).collect();
        let total = specimen.logprobs(&endings).into_iter().map(f64::exp).sum();
        assert_relative("the total probability", total, 1.0, 1e-12);
    }
}

fn masks_drop_their_share() {
    let mask = |seed, step, site| -> Vec<f64> {
        (0..40_000).map(|at| Masks::new(0.2, seed, step).factor(site, at / 200, at % 200)).collect()
    };
    let first = mask(1, 0, 0);
    assert_relative("the mean factor", first.iter().sum::<f64>() / 40_000.0, 1.0, 0.01);
    for other in [mask(2, 0, 0), mask(1, 1, 0), mask(1, 0, 1)] {
        let both_dropped = first.iter().zip(other).filter(|&(a, b)| a + b == 0.0).count();
        assert_relative("the share that two masks drop", both_dropped as f64 / 40_000.0, 0.04, 0.1);
    }
}

fn comparison_sees_small_faults() {
    const SIZE: usize = 900;
    let mut random = Random::new(3);
    let expected =
        Values { shape: vec![SIZE, SIZE], data: (0..SIZE * SIZE).map(|_| random.between(-1.0, 1.0)).collect() };
    let is_seen = |factor: fn(usize, usize) -> f64| {
        let data = expected.data.iter().enumerate().map(|(at, value)| value * factor(at / SIZE, at % SIZE)).collect();
        difference(&Values { shape: vec![SIZE, SIZE], data }, &expected, Tolerance::BF16.gradient).is_some()
    };
    assert!(!is_seen(|_, _| 1.01));
    assert!(is_seen(|_, _| 1.05));
    assert!(is_seen(|row, _| f64::from(row != 500)));
    assert!(is_seen(|_, column| f64::from(column != SIZE - 1)));
    assert!(is_seen(|row, column| f64::from(row < 896 || column < 896)));
    assert!(is_seen(|row, column| if (row, column) == (7, 7) { f64::NAN } else { 1.0 }));
}
