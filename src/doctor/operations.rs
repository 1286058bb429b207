//! Checks a GPU's operations on borrowed memory against the CPU's, both passes of each.

use crate::backend::Precision;
use crate::backend::cuda::Guest;
use crate::backend::operation::{Borrowed, Call, Cluster, Element, Kind, LAYER, Operation, Port};
use crate::bench::agreement::Outcome;
use crate::error::Result;
use crate::random::Rng;
use crate::tape::Gate;
use crate::tensor::Field;

const IGNORED: i64 = -100;

/// The tensors of a case, in order. The parameters follow, and then their gradients.
const STARTS: usize = 0;
const TARGETS: usize = 1;
const FIRST_PORT: usize = 2;
const FIRST_PARAMETER: usize = FIRST_PORT + 5;

/// An operation and a batch for it.
pub(super) struct Case {
    operation: Operation,
    lengths: Vec<usize>,
    /// The size of the output's gradient. A softmax may do without one.
    gradient: Option<f32>,
}

/// Cases that launch every kernel which only operations have.
pub(super) fn cases() -> Result<Vec<Case>> {
    let cluster = |words, projected, biased| Cluster { words, projected, biased };
    let softmax = || Operation::softmax(40, cluster(70, None, true), &[cluster(200, Some(10), false)]);
    Ok(vec![
        // This gradient is far too small for f16, unless it is scaled.
        Case {
            operation: Operation::convolution(20, 40, 3, Gate::Glu, true)?,
            lengths: vec![5, 0, 70, 1],
            gradient: Some(1e-7),
        },
        Case { operation: Operation::scan(40, Gate::Glu)?, lengths: vec![70, 70], gradient: Some(1.0) },
        Case { operation: softmax()?, lengths: vec![50], gradient: Some(1.0) },
        Case { operation: softmax()?, lengths: vec![50], gradient: None },
    ])
}

impl Case {
    /// The worst error of `guest`, as [`Outcome::error`] counts it.
    pub fn error(&self, guest: &mut Guest) -> Result<f64> {
        let mut expected = self.tensors();
        let mut found = expected.clone();
        for learns in [false, true] {
            let addresses: Vec<u64> = expected.iter_mut().map(|words| words.as_mut_ptr() as u64).collect();
            // SAFETY: `tensors` gives each the size that the call needs.
            unsafe {
                self.operation.run_on_cpu(&self.call(&addresses, learns), 1, Precision::F32)?;
                guest.rehearse(&self.operation, &mut found, |addresses| self.call(addresses, learns))?;
            }
        }
        Ok(self.outcome(&found).error(&self.outcome(&expected)))
    }

    fn tensors(&self) -> Vec<Vec<u32>> {
        let Operation { kind, network, .. } = &self.operation;
        let layer = &network.weights[LAYER];
        let tokens: usize = self.lengths.iter().sum();
        let mut rng = Rng::new(tokens as u64);
        let ends = self.lengths.iter().scan(0, |end, &length| {
            *end += length as u32;
            Some(*end)
        });
        let target = |token| if token % 7 == 3 { IGNORED } else { rng.below(network.vocab_size as u64) as i64 };
        let targets: Vec<i64> = (0..tokens).map(target).collect();
        let mut tensors = vec![[0].into_iter().chain(ends).collect(), bytemuck::cast_slice(&targets).to_vec()];

        let (inputs, outputs) = match kind {
            Kind::Convolution(_) => (layer.inputs, layer.width),
            Kind::Scan(_) => (layer.outputs(), layer.width),
            Kind::Softmax => (layer.inputs, 1),
        };
        let kept =
            if matches!(kind, Kind::Convolution(_)) { layer.parts * Port::Kept.part_len(layer.width) } else { 1 };
        let mut add = |len: usize, bound: f32| {
            tensors.push((0..len).map(|_| (bound * (2.0 * rng.uniform() as f32 - 1.0)).to_bits()).collect());
        };
        for (width, bound) in
            [(inputs, 1.5), (outputs, 0.0), (kept, 0.0), (outputs, self.gradient.unwrap_or(0.0)), (inputs, 0.0)]
        {
            add(tokens * width, bound);
        }
        // The gradients start as noise too, which they must replace.
        for (id, field) in self.operation.parameters().chain(self.operation.parameters()) {
            let weights = &network.weights[id];
            add(weights.len(field), if field == Field::Matrix { (4.0 / weights.row_len() as f32).sqrt() } else { 0.5 });
        }
        tensors
    }

    fn call(&self, addresses: &[u64], learns: bool) -> Call {
        let tensor = |&address: &u64| Borrowed { address, element: Element::F32 };
        let port = |port: Port| Some(tensor(&addresses[FIRST_PORT + port as usize]));
        let (parameters, gradients) = addresses[FIRST_PARAMETER..].split_at(self.operation.parameters().count());
        let are_equal = self.lengths.iter().all(|&length| length == self.lengths[0]);
        Call {
            tokens: self.lengths.iter().sum(),
            sequences: self.lengths.len(),
            starts: (!are_equal).then_some(addresses[STARTS]),
            targets: (self.operation.kind == Kind::Softmax).then_some(addresses[TARGETS]),
            ignored_target: IGNORED,
            input: port(Port::Input),
            output: port(Port::Output),
            kept: port(Port::Kept).filter(|_| matches!(self.operation.kind, Kind::Convolution(_))),
            output_gradient: port(Port::OutputGradient).filter(|_| learns && self.gradient.is_some()),
            input_gradient: port(Port::InputGradient).filter(|_| learns),
            parameters: parameters.iter().map(tensor).collect(),
            gradients: gradients.iter().filter(|_| learns).map(tensor).collect(),
        }
    }

    /// The output, and the gradients as if the output's were of size one.
    fn outcome(&self, tensors: &[Vec<u32>]) -> Outcome {
        let scaled = |words: &Vec<u32>, size: f32| words.iter().map(|&bits| f32::from_bits(bits) / size).collect();
        let of_parameters = &tensors[FIRST_PARAMETER + self.operation.parameters().count()..];
        let gradients = [&tensors[FIRST_PORT + Port::InputGradient as usize]].into_iter().chain(of_parameters);
        let mut results = vec![scaled(&tensors[FIRST_PORT + Port::Output as usize], 1.0)];
        results.extend(gradients.map(|words| scaled(words, self.gradient.unwrap_or(1.0))));
        Outcome { logprobs: Vec::new(), tensors: results }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Options;

    fn random_case(seed: u64) -> Result<Case> {
        let mut rng = Rng::new(seed);
        let mut up_to = |most: u64| 1 + rng.below(most) as usize;
        let gate = [Gate::Glu, Gate::Gtu, Gate::Bilinear, Gate::Tanh, Gate::Linear][seed as usize / 3 % 5];
        let operation = match seed % 3 {
            0 => Operation::convolution(up_to(300), up_to(100), up_to(5), gate, seed.is_multiple_of(2))?,
            1 => Operation::scan(up_to(150), gate)?,
            _ => {
                // The first tail has two words, so that some stretches have no target in it.
                let tails = [(2, Some(20)), (up_to(600), Some(up_to(128))), (up_to(300), None)];
                let tails = tails.map(|(words, projected)| Cluster { words, projected, biased: projected.is_none() });
                let head = Cluster { words: up_to(300), projected: None, biased: seed.is_multiple_of(2) };
                Operation::softmax(up_to(150), head, &tails[..seed as usize / 3 % 4])?
            }
        };
        let gradient = (seed % 3 < 2 || seed % 5 < 2).then_some([1e-7, 1.0, 1e4][up_to(3) - 1]);
        Ok(Case { operation, lengths: (0..up_to(4)).map(|_| up_to(120)).collect(), gradient })
    }

    fn guest() -> Guest {
        Guest::open(0, &Options::default()).unwrap()
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn random_operations_on_a_gpu_follow_the_cpu() {
        let mut guest = guest();
        guest.most_logits = 1;
        for seed in 0..24 {
            let error = random_case(seed).unwrap().error(&mut guest).unwrap();
            assert!(error < 0.03, "the error of case {seed} is {error}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_bad_target_on_a_gpu_gives_nan_for_its_token_alone() {
        let case = &cases().unwrap()[2];
        let mut tensors = case.tensors();
        bytemuck::cast_slice_mut::<_, i64>(&mut tensors[TARGETS])[..2].copy_from_slice(&[270, -1]);
        // SAFETY: as in `Case::error`.
        unsafe { guest().rehearse(&case.operation, &mut tensors, |addresses| case.call(addresses, false)).unwrap() };
        let logprobs: &[f32] = bytemuck::cast_slice(&tensors[FIRST_PORT + Port::Output as usize]);
        assert!(logprobs.iter().enumerate().all(|(token, logprob)| logprob.is_nan() == (token < 2)), "{logprobs:?}");
    }

    /// Small whole numbers are exact in every format.
    #[test]
    #[ignore = "needs a GPU"]
    fn a_gpu_reads_and_writes_halves() {
        let operation = Operation::convolution(2, 1, 1, Gate::Linear, false).unwrap();
        let pair = |low: u32, high: u32| high << 16 | low;
        // The tokens are [1, 2] and [3, 1] in f16, and the weights [2, 3] in bf16.
        let mut tensors = [vec![pair(0x3c00, 0x4000), pair(0x4200, 0x3c00)], vec![pair(0x4000, 0x4040)], vec![0]];
        let call = |addresses: &[u64]| Call {
            tokens: 2,
            sequences: 1,
            input: Some(Borrowed { address: addresses[0], element: Element::F16 }),
            parameters: vec![Borrowed { address: addresses[1], element: Element::Bf16 }],
            output: Some(Borrowed { address: addresses[2], element: Element::F16 }),
            ..Call::default()
        };
        // SAFETY: the tensors have the call's sizes.
        unsafe { guest().rehearse(&operation, &mut tensors, call).unwrap() };
        assert_eq!(tensors[2], [pair(0x4800, 0x4880)]);
    }
}
