//! Numbers near the ends of a format's range. A T4 multiplies in f16, which has far less of one than bf16.

use gcnn::{Device, Gate, Optimizer, Precision};

use super::support::compare::{assert_logprobs, assert_tensors};
use super::support::{
    Design, Platform, Random, Sequence, Specimen, batch, parameter_bits, read_gradients, read_parameters,
    step_with_dropout, widen,
};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_large_batchs_small_gradients_do_not_vanish,
        a_huge_activation_is_never_a_wrong_score,
        a_huge_gradient_is_never_a_wrong_step
    ]
}

fn scale(specimen: &mut Specimen, name: &str, factor: f64) {
    specimen.parameters.get_mut(name).unwrap().data.iter_mut().for_each(|value| *value *= factor);
}

/// A trained model is sure of most words, so most of its gradients are tiny. Copies of a few sequences have the mean
/// gradient of those, with the loss scaled as for 32,768 tokens.
fn a_large_batchs_small_gradients_do_not_vanish(platform: &Platform) {
    let mut design = Design::new(120, &[24]);
    let x = design.embed(16);
    design.block(x, &[(32, 2)], Gate::Glu);
    let mut specimen = Specimen::new(design);
    let mut random = Random::new(3);
    let text: Vec<Sequence> = random.sequences(&[64; 4], 0..120);
    let mut trainer = specimen.engine(&platform.automatic.with(|options| {
        options.device = Device::Cpu;
        options.precision = Precision::F32;
    }));
    let mut step = step_with_dropout(0.0);
    step.optimizer = Optimizer::AdamW;
    step.lr = 0.01;
    let loss = (0..40).map(|_| trainer.step(&batch(&text), &step).unwrap().loss).last().unwrap();
    assert!(loss < 2.0, "the model has not learnt: {loss}");
    specimen.parameters = read_parameters(&mut trainer);

    // Near a minimum the tokens' gradients cancel, so these are a part of the text only.
    let part = &text[..1];
    let (_, expected) = specimen.gradients(part, &step, 0);
    let copies: Vec<Sequence> = part.iter().cycle().take(32_768 / 64).cloned().collect();
    let actual = read_gradients(&mut specimen.engine(&platform.automatic), &batch(&copies), &step);
    assert_tensors("gradients", &actual, &expected, platform.automatic.tolerance().gradient);
}

/// One channel is past f16's range and its weights undo that. As an infinity it would saturate the gate unnoticed.
fn a_huge_activation_is_never_a_wrong_score(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    design.weight_norm = false;
    let x = design.embed(1);
    design.conv(x, 20, 1, Gate::Gtu);
    let mut specimen = Specimen::new(design);
    specimen.parameters.get_mut("embedding0.weight").unwrap().data.fill(131_072.0);
    scale(&mut specimen, "conv1.weight", 1.0 / 131_072.0);
    let sequences = specimen.sequences(&[30]);
    let scores = specimen.engine(&platform.automatic).score(&batch(&sequences)).unwrap_or_default();
    if scores.iter().any(|score| score.is_finite()) {
        let tolerance = platform.automatic.tolerance().logprob;
        assert_logprobs("scores", &widen(&scores), &specimen.logprobs(&sequences), tolerance);
    }
}

/// Tiny activations under huge weights have ordinary logits, and huge gradients.
fn a_huge_gradient_is_never_a_wrong_step(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    design.weight_norm = false;
    let x = design.embed(16);
    design.linear(x, 20);
    let mut specimen = Specimen::new(design);
    for (name, factor) in [("linear1.weight", 1.0 / 4096.0), ("linear1.bias", 1.0 / 4096.0), ("output.weight", 4096.0)]
    {
        scale(&mut specimen, name, factor);
    }
    let sequences = specimen.sequences(&[30]);
    let step = step_with_dropout(0.0);
    let mut engine = specimen.engine(&platform.automatic);
    let gradients = read_gradients(&mut engine, &batch(&sequences), &step);
    let before = parameter_bits(&mut engine);
    if engine.step(&batch(&sequences), &step).unwrap().applied {
        let (_, expected) = specimen.gradients(&sequences, &step, 0);
        assert_tensors("gradients", &gradients, &expected, platform.automatic.tolerance().gradient);
    } else {
        assert!(parameter_bits(&mut engine) == before, "a skipped step changed the parameters");
    }
}
