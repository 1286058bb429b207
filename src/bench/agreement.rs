//! Checks what a device computes against what the CPU backend does, for `gcnn doctor` and the benchmarks.

use crate::backend::{Device, DeviceInfo, Engine, Kernels, Optimizer, Options, Part, Precision, Step, Store};
use crate::data::Batch;
use crate::error::Result;
use crate::random::derive;
use crate::tape::{Gate, Network, Op};
use crate::tensor::{Field, Init, Weights};

/// Tensors are compared in pieces of this many values, so that one wrong tile is not lost in the norm of all.
const PIECE: usize = 256;

/// What an engine computed.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub(crate) logprobs: Vec<f32>,
    pub(crate) tensors: Vec<Vec<f32>>,
}

/// The CPU in f32, against which an engine on `device` is checked. To check the CPU itself, its plain kernels.
pub fn reference_options(device: &DeviceInfo, threads: Option<usize>) -> Options {
    let kernels = if device.device == "cpu" { Kernels::Portable } else { Kernels::Auto };
    Options { device: Device::Cpu, precision: Precision::F32, threads, kernels, ..Options::default() }
}

/// The largest [`Outcome::error`] that rounding explains.
pub fn tolerance(device: &DeviceInfo) -> f64 {
    tolerance_of(device.precision)
}

/// The same for a number format by its name. A peer may also have f16.
pub(super) fn tolerance_of(precision: &str) -> f64 {
    match precision {
        "f32" => 1e-3,
        "int16" => 0.02,
        "int8" => 0.3,
        _ => 0.1,
    }
}

/// An engine whose activations and logits are near 1, where a fault shows; a new model's are near 0. Each value is
/// drawn from ±`bound` and passed through `round(value, bound)`.
pub(crate) fn lively_engine(network: Network, options: &Options, round: fn(f32, f32) -> f32) -> Result<Engine> {
    let mut engine = Engine::blank(network, options)?;
    liven(&mut engine, round, &|_, _| 1.0)?;
    Ok(engine)
}

/// `scale` gives a factor for a field of the weights with some index.
fn liven(engine: &mut Engine, round: fn(f32, f32) -> f32, scale: &dyn Fn(usize, Field) -> f32) -> Result<()> {
    let _limit = engine.limit_threads()?;
    for (id, weights) in engine.network().weights.clone().into_iter().enumerate() {
        for field in weights.fields() {
            let (middle, bound) = match field {
                Field::Matrix if !weights.is_multiplied => (0.0, 1.5),
                Field::Matrix => (0.0, matrix_bound(&weights)),
                Field::Gain => (1.3, 0.4),
                Field::Bias => (0.0, 0.5),
            };
            let inputs = weights.len(field) / weights.outputs();
            let drawn = Weights::matrix("", weights.outputs(), inputs, Init::Uniform { bound });
            let mut values = drawn.initial_matrix(derive(id as u64, field as u64), 0.0);
            let factor = scale(id, field);
            values.iter_mut().for_each(|value| *value = factor * (middle + round(*value, bound as f32)));
            engine.write(Store::Values, &weights.tensor_name(field), &weights.file_shape(field), &values)?;
        }
    }
    Ok(())
}

/// Makes a [`lively_engine`] of a network of any depth. A unit that does not saturate, or a block that is added without
/// scaling, would make the activations grow from layer to layer, so its weights are smaller.
pub(crate) fn tame(engine: &mut Engine) -> Result<()> {
    const SCALE: f32 = 0.3;
    let network = engine.shared_network();
    let grows = |op: &Op, id: usize| {
        let Op::Conv { weights, gate, .. } = *op else { return false };
        let saturates = match gate {
            Gate::Glu | Gate::Gtu | Gate::Tanh => true,
            Gate::Bilinear | Gate::Relu | Gate::Linear => false,
        };
        let own = &network.weights[weights];
        let ends_a_block = own.init == Init::Uniform { bound: 0.0 };
        weights == id && (ends_a_block || (own.is_transposed && !own.feeds_scan && !saturates))
    };
    liven(engine, unrounded, &|id, field| {
        let sets_size = field == if network.weights[id].normalized { Field::Gain } else { Field::Matrix };
        if sets_size && network.ops.iter().any(|op| grows(op, id)) { SCALE } else { 1.0 }
    })
}

/// A new engine that [`tame`] has filled.
pub(crate) fn tame_engine(network: Network, options: &Options) -> Result<Engine> {
    let mut engine = Engine::blank(network, options)?;
    tame(&mut engine)?;
    Ok(engine)
}

/// For [`lively_engine`]: leaves values as they are drawn.
pub(crate) fn unrounded(value: f32, _bound: f32) -> f32 {
    value
}

/// A [`lively_engine`] whose first layer's pre-activations stay well clear of ReLU's kink. Otherwise rounding could put
/// one on the other side, which would change a term of the gradient outright.
pub(crate) fn engine_clear_of_the_kink(network: Network, options: &Options) -> Result<Engine> {
    let mut engine = lively_engine(network.clone(), options, coarse)?;
    for weights in network.weights.iter().filter(|weights| weights.is_transposed) {
        // Embeddings are whole numbers, so sums are multiples of the weights' unit. The biases move them between two.
        let unit = coarse_unit(matrix_bound(weights) as f32);
        let name = weights.tensor_name(Field::Bias);
        let mut biases = engine.parameter(&name)?;
        biases.values.iter_mut().for_each(|bias| *bias = ((*bias / unit).round() + 0.5) * unit);
        engine.set_parameter(&name, &biases)?;
    }
    Ok(engine)
}

fn coarse(value: f32, bound: f32) -> f32 {
    (value / coarse_unit(bound)).round() * coarse_unit(bound)
}

fn coarse_unit(bound: f32) -> f32 {
    bound.log2().floor().exp2()
}

fn matrix_bound(weights: &Weights) -> f64 {
    (4.0 / weights.row_len() as f64).sqrt()
}

impl Outcome {
    pub(crate) fn scores(engine: &mut Engine, batch: &Batch) -> Result<Outcome> {
        Ok(Outcome { logprobs: engine.score(batch)?, tensors: Vec::new() })
    }

    pub(crate) fn gradients(engine: &mut Engine, batch: &Batch, dropout: f32) -> Result<Outcome> {
        let gradients = engine.gradients(batch, &Step { dropout, ..Step::default() })?;
        Ok(Outcome { logprobs: Vec::new(), tensors: gradients.into_values().map(|array| array.values).collect() })
    }

    /// How a step on each of `batches` changes each parameter, and the scores after them. The last step has two passes.
    pub(crate) fn updates(engine: &mut Engine, [first, last]: [&Batch; 2], optimizer: Optimizer) -> Result<Outcome> {
        let names: Vec<String> = engine.network().parameters().into_iter().map(|(name, _)| name).collect();
        let mut tensors = names.iter().map(|name| Ok(engine.parameter(name)?.values)).collect::<Result<Vec<_>>>()?;
        let step = match optimizer {
            Optimizer::Nesterov => Step { lr: 0.2, weight_decay: 1e-3, ..Step::default() },
            // AdamW takes a whole step along a gradient that is only rounding, unless that is far below its epsilon.
            Optimizer::AdamW | Optimizer::Muon => Step { optimizer, lr: 0.01, clip: 1e-7, ..Step::default() },
        };
        engine.step(first, &step)?;
        for is_first in [true, false] {
            let part = Part { targets: 2 * last.target_count(), is_first, is_last: !is_first };
            engine.submit(last, &mut [], &step, part)?;
        }
        engine.collect()?;
        for (name, before) in names.iter().zip(&mut tensors) {
            before.iter_mut().zip(engine.parameter(name)?.values).for_each(|(value, after)| *value = after - *value);
        }
        Ok(Outcome { logprobs: engine.score(last)?, tensors })
    }

    /// The worst of each log-probability's absolute error and each piece of a tensor's relative error. It is infinite
    /// if anything is not a number.
    pub fn error(&self, expected: &Outcome) -> f64 {
        let scores = self.logprobs.iter().zip(&expected.logprobs).map(|(a, b)| f64::from((a - b).abs()));
        let tensors = self.tensors.iter().zip(&expected.tensors).flat_map(|(a, b)| piece_errors(a, b));
        let missing = (self.lengths() != expected.lengths()).then_some(f64::INFINITY);
        let errors = scores.chain(tensors).chain(missing);
        errors.fold(0.0, |worst, error| if error.is_nan() { f64::INFINITY } else { worst.max(error) })
    }

    fn lengths(&self) -> Vec<usize> {
        self.tensors.iter().chain([&self.logprobs]).map(Vec::len).collect()
    }
}

/// A piece that is small by cancellation is judged by the size of its whole tensor's values.
fn piece_errors(actual: &[f32], expected: &[f32]) -> impl Iterator<Item = f64> {
    fn mean_square(values: impl ExactSizeIterator<Item = f32>) -> f64 {
        let count = values.len() as f64;
        values.map(|value| f64::from(value).powi(2)).sum::<f64>() / count
    }
    /// Some gradients are zero but for rounding, such as that of a normalised row of one weight.
    const NEGLIGIBLE: f64 = 1e-16;
    let floor = mean_square(expected.iter().copied()).max(NEGLIGIBLE);
    actual.chunks(PIECE).zip(expected.chunks(PIECE)).map(move |(actual, expected)| {
        let error = mean_square(actual.iter().zip(expected).map(|(a, b)| a - b));
        (error / mean_square(expected.iter().copied()).max(floor)).sqrt()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{Size, Tokens};
    use crate::model::Config;
    use crate::settings::Preset;

    /// Otherwise `gcnn tune` would blame a kernel for what is only rounding.
    #[test]
    fn rounding_stays_within_the_tolerance_in_a_deep_network_of_every_gate() {
        let batch = Tokens::new(50).batch(Size { batch: 4, length: 128 });
        let errors = [Gate::Glu, Gate::Gtu, Gate::Bilinear, Gate::Relu, Gate::Tanh, Gate::Linear].map(|gate| {
            let layers = "[(32,3)]*24".parse().unwrap();
            let config =
                Config { embed: 32, layers, gate, cutoffs: vec![], ..Preset::named("small").unwrap().config() };
            let [exact, rounded] = [Precision::F32, Precision::Bf16].map(|precision| {
                let options = Options { device: Device::Cpu, precision, ..Options::default() };
                let mut engine = tame_engine(config.network(50).unwrap(), &options).unwrap();
                [Outcome::scores(&mut engine, &batch).unwrap(), Outcome::gradients(&mut engine, &batch, 0.2).unwrap()]
            });
            (gate, rounded[0].error(&exact[0]), rounded[1].error(&exact[1]))
        });
        assert!(errors.iter().all(|&(_, scores, gradients)| scores.max(gradients) < 0.1), "{errors:?}");
    }

    #[test]
    fn one_wrong_score_or_piece_is_the_error() {
        let expected = Outcome { logprobs: vec![-3.0; 1000], tensors: vec![vec![0.0; 5], vec![2.0; 1000 * PIECE]] };
        let error = |spoil: fn(&mut Outcome)| {
            let mut actual = expected.clone();
            spoil(&mut actual);
            actual.error(&expected)
        };
        assert_eq!(error(|_| ()), 0.0);
        assert_eq!(error(|outcome| outcome.logprobs[999] = -3.5), 0.5);
        assert_eq!(error(|outcome| outcome.tensors[1][PIECE..][..PIECE / 4].fill(0.0)), 0.5);
        assert_eq!(error(|outcome| outcome.logprobs[0] = f32::NAN), f64::INFINITY);
        assert_eq!(error(|outcome| outcome.tensors[0][4] = f32::NAN), f64::INFINITY);
        assert_eq!(error(|outcome| outcome.logprobs.truncate(999)), f64::INFINITY);
        assert_eq!(error(|outcome| outcome.tensors[1].truncate(999)), f64::INFINITY);
    }
}
