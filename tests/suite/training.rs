//! A GPU's first steps on real text follow the CPU's, through the whole trainer and with dropout on.

use std::ops::ControlFlow;

use gcnn::data::{Dataset, PrepareOptions};
use gcnn::train::{Event, Recipe, Run, StepMetrics};
use gcnn::{Config, Device, Model, Options, Precision};

use super::support::compare::assert_relative;
use super::support::{Platform, Random, shared_folder, write_parameters};
use super::{Case, cases};

pub(super) fn cases(device: Device) -> Vec<Case> {
    if device == Device::Cpu { Vec::new() } else { cases![small_follows_the_cpu, carried_states_follow_the_cpu] }
}

fn small_follows_the_cpu(platform: &Platform) {
    let treebank = shared_folder().join("data/ptb/train.txt");
    let dataset = if treebank.exists() {
        Dataset::temporary(&PrepareOptions::new([treebank]), drop)
    } else {
        Dataset::built_in()
    };
    let mut recipe = Recipe::for_preset("small").unwrap();
    recipe.window = 48;
    recipe.batch_tokens = 96;
    let initialize = |model: &mut Model| model.engine().initialize(recipe.seed, recipe.dropout).unwrap();
    compare(platform, Config::preset("small").unwrap(), &dataset.unwrap(), &recipe, initialize);
}

/// Windows are short and the weights large, so that a state that is lost or mixed up between batches shows.
fn carried_states_follow_the_cpu(platform: &Platform) {
    let mut config = Config::preset("lstm-small").unwrap();
    config.embed = 12;
    config.cutoffs = vec![30];
    let mut recipe = Recipe::for_preset("lstm-small").unwrap();
    recipe.window = 3;
    recipe.batch_tokens = 45;
    for layers in ["LSTM[20,33]", "[R(20,2,33)]*2"] {
        config.layers = layers.parse().unwrap();
        compare(platform, config.clone(), &Dataset::built_in().unwrap(), &recipe, |model| {
            let parameters = Random::new(1).parameters(model.engine().network());
            write_parameters(model.engine(), &parameters);
        });
    }
}

fn compare(
    platform: &Platform,
    mut config: Config,
    dataset: &Dataset,
    recipe: &Recipe,
    initialize: impl Fn(&mut Model),
) {
    assert!(recipe.dropout > 0.0);
    config.fit_cutoffs(dataset.vocabulary().len());
    let train = |options: &Options| {
        let folder = tempfile::tempdir().unwrap();
        let mut steps = Vec::<StepMetrics>::new();
        let mut model = Model::new(config.clone(), dataset.vocabulary().clone(), options).unwrap();
        initialize(&mut model);
        // Breaking off spares the validation that a finished run ends with. The steps in flight still end.
        let report = |event: &Event| {
            if let Event::Stepped(step) = event {
                steps.push(*step);
            }
            if steps.len() < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        Run::create(folder.path().join("run")).unwrap().train(&mut model, dataset, recipe, report).unwrap();
        steps
    };
    let mut cpu = Options::default();
    cpu.device = Device::Cpu;
    cpu.precision = Precision::F32;
    let actual = train(&platform.automatic.0);
    let expected = train(&cpu);
    let tolerance = platform.automatic.tolerance();
    assert!(actual.len() >= 3 && actual.len() == expected.len(), "{actual:?} against {expected:?}");
    for (actual, StepMetrics { step, loss, grad_norm, .. }) in actual.into_iter().zip(expected) {
        assert_relative(&format!("the loss of step {step}"), actual.loss, loss, tolerance.loss);
        assert_relative(&format!("the norm of step {step}"), actual.grad_norm, grad_norm, tolerance.grad_norm);
    }
}
