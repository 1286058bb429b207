//! A design with numbers in it, and its comparison with the oracle.

use gcnn::data::Batch;
use gcnn::{Array, Device, Engine, Step};

use super::compare::{assert_logprobs, assert_tensors};
use super::{Design, Random, Sequence, Setup, Tensors, batch, step_with_dropout, widen};
use crate::suite::oracle::{Masks, Pass};

pub struct Specimen {
    pub design: Design,
    pub parameters: Tensors,
}

impl Specimen {
    pub fn new(design: Design) -> Specimen {
        Specimen { parameters: Random::new(1).parameters(&design.network().unwrap()), design }
    }

    pub fn engine(&self, setup: &Setup) -> Engine {
        let mut engine = Engine::new(self.design.network().unwrap(), &setup.0).unwrap();
        write_parameters(&mut engine, &self.parameters);
        engine
    }

    /// How many of the kernels that score `sequences`, or learn from them, have `part` in their names.
    pub fn count_kernels(&self, setup: &Setup, sequences: &[Sequence], learns: bool, part: &str) -> usize {
        let mut engine = Engine::new(self.design.network().unwrap(), &setup.0).unwrap();
        let step = learns.then(|| step_with_dropout(0.1));
        let kernels = engine.kernels(&batch(sequences), step.as_ref()).unwrap();
        kernels.iter().filter(|kernel| kernel.contains(part)).count()
    }

    /// Random sequences of these lengths, over the whole vocabulary.
    pub fn sequences(&self, lengths: &[usize]) -> Vec<Sequence> {
        Random::new(2).sequences(lengths, 0..self.design.vocab_size)
    }

    /// The oracle's scores.
    pub fn logprobs(&self, sequences: &[Sequence]) -> Vec<f64> {
        Pass::new(&self.design, &self.parameters, sequences, Masks::NONE).logprobs()
    }

    /// The oracle's loss and gradients for the step that follows `steps_taken` others.
    pub fn gradients(&self, sequences: &[Sequence], step: &Step, steps_taken: u64) -> (f64, Tensors) {
        let masks = Masks::new(step.dropout, step.seed, steps_taken);
        let pass = Pass::new(&self.design, &self.parameters, sequences, masks);
        (pass.loss(), pass.gradients())
    }

    /// Checks the scores and gradients of random sequences of these lengths.
    pub fn check(&self, setups: &[Setup], lengths: &[usize], dropout: f32) {
        self.check_batches(setups, &[self.sequences(lengths)], dropout);
    }

    /// Checks the scores and gradients of each batch in turn, on one engine for each setup.
    pub fn check_batches(&self, setups: &[Setup], batches: &[Vec<Sequence>], dropout: f32) {
        let step = step_with_dropout(dropout);
        let expect = |sequences: &Vec<Sequence>| (self.logprobs(sequences), self.gradients(sequences, &step, 0).1);
        let expected: Vec<_> = batches.iter().map(expect).collect();
        for setup in setups {
            if setup.0.device != Device::Cpu
                && let Some(tile) = &setup.0.variant
            {
                assert!(self.count_kernels(setup, &batches[0], true, tile) > 0, "{setup} is not used");
            }
            let mut engine = self.engine(setup);
            let tolerance = setup.tolerance();
            for (index, (sequences, (logprobs, gradients))) in batches.iter().zip(&expected).enumerate() {
                let what = format!("{setup}, batch {index}");
                let batch = batch(sequences);
                assert_logprobs(&what, &widen(&engine.score(&batch).expect(&what)), logprobs, tolerance.logprob);
                let actual = read_gradients(&mut engine, &batch, &step);
                assert_tensors(&format!("{what}, gradients"), &actual, gradients, tolerance.gradient);
            }
        }
    }

    /// Checks only the scores of random sequences of these lengths.
    pub fn check_scores(&self, setups: &[Setup], lengths: &[usize]) {
        let sequences = self.sequences(lengths);
        let expected = self.logprobs(&sequences);
        for setup in setups {
            let what = setup.to_string();
            let tolerance = setup.tolerance();
            let actual = self.engine(setup).score(&batch(&sequences)).expect(&what);
            assert_logprobs(&what, &widen(&actual), &expected, tolerance.logprob);
        }
    }
}

pub fn write_parameters(engine: &mut Engine, parameters: &Tensors) {
    for (name, values) in parameters {
        let narrowed = values.data.iter().map(|&value| value as f32).collect();
        engine.set_parameter(name, &Array::new(&values.shape, narrowed).unwrap()).unwrap();
    }
}

pub fn read_gradients(engine: &mut Engine, batch: &Batch, step: &Step) -> Tensors {
    engine.gradients(batch, step).unwrap().iter().map(|(name, array)| (name.clone(), array.into())).collect()
}

pub fn parameter_bits(engine: &mut Engine) -> Vec<u64> {
    read_parameters(engine).into_values().flat_map(|values| values.data).map(f64::to_bits).collect()
}

pub fn read_parameters(engine: &mut Engine) -> Tensors {
    let names = engine.network().parameters().into_iter().map(|(name, _)| name);
    names.map(|name| (name.clone(), (&engine.parameter(&name).unwrap()).into())).collect()
}
