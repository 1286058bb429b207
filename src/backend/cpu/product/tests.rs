//! The three products of one matrix, in every arithmetic, algorithm and instruction set, against sums in f64.

use std::sync::Mutex;

use super::weight_gradient::Outer;
use super::windows::Windows;
use crate::backend::cpu::memory::Matrix;
use crate::backend::cpu::simd::{LANES, Packet, packets_for};
use crate::backend::cpu::*;
use crate::random::Rng;
use crate::tape::{Gate, Tape};

/// Each sum has several stretches of integers, and ends inside a packet.
const INPUTS: usize = 275;
const OUTPUTS: usize = 261;
const CONVOLUTION: WeightsId = 1;

/// Gives the value at a row and a channel, from a number drawn between −1 and 1.
type Pattern = fn(usize, usize, f32) -> f32;

const ORDINARY: Pattern = |_, _, drawn| drawn;
/// Equal terms make the largest sums of integers.
const EQUAL: Pattern = |_, _, _| -0.7;
const OUTLIERS: Pattern = |row, channel, drawn| if (row * 31 + channel) % 97 == 0 { 1e4 * drawn } else { drawn };
const ZEROS: Pattern = |row, channel, drawn| if row % 3 == 0 || channel < 150 { 0.0 } else { drawn };
/// The squares of these are not normal floats.
const HUGE: Pattern = |_, _, drawn| 1e25 * drawn;
const TINY: Pattern = |_, _, drawn| 1e-25 * drawn;

fn draw(pattern: Pattern, seed: u64, rows: usize, channels: usize) -> Vec<Vec<f32>> {
    let mut rng = Rng::new(seed);
    let mut value = |row, channel| pattern(row, channel, 2.0 * rng.uniform() as f32 - 1.0);
    (0..rows).map(|row| (0..channels).map(|channel| value(row, channel)).collect()).collect()
}

/// One sequence through one convolution. Weights have a row for each tap of each output.
struct Case {
    taps: usize,
    weights: Vec<Vec<f32>>,
    inputs: Vec<Vec<f32>>,
    gradients: Vec<Vec<f32>>,
}

impl Case {
    fn new(taps: usize, tokens: usize, [weights, inputs, gradients]: [Pattern; 3]) -> Case {
        Case {
            taps,
            weights: draw(weights, 1, OUTPUTS * taps, INPUTS),
            inputs: draw(inputs, 2, tokens, INPUTS),
            gradients: draw(gradients, 3, tokens, OUTPUTS),
        }
    }

    /// The outputs, the inputs' gradient and the weights' gradient.
    fn expected(&self) -> [Vec<f64>; 3] {
        let tokens = self.inputs.len();
        let mut results = [tokens * OUTPUTS, tokens * INPUTS, self.weights.len() * INPUTS].map(|len| vec![0.0; len]);
        for token in 0..tokens {
            for (row, weights) in self.weights.iter().enumerate() {
                let output = row / self.taps;
                let Some(read) = token.checked_sub(self.taps - 1 - row % self.taps) else { continue };
                let gradient = f64::from(self.gradients[token][output]);
                for (channel, (&weight, &input)) in weights.iter().zip(&self.inputs[read]).enumerate() {
                    results[0][token * OUTPUTS + output] += f64::from(weight) * f64::from(input);
                    results[1][read * INPUTS + channel] += f64::from(weight) * gradient;
                    results[2][row * INPUTS + channel] += f64::from(input) * gradient;
                }
            }
        }
        results
    }

    /// The same from the backend, as far as the arithmetic learns.
    fn actual(&self, isa: Isa, arithmetic: Arithmetic, by_toom_cook: bool) -> Vec<Vec<f32>> {
        let mut tape = Tape::new(2).unwrap();
        tape.set_weight_norm(false);
        let x = tape.embed("embedding", INPUTS).unwrap();
        let x = tape.conv("convolution", x, OUTPUTS, self.taps, Gate::Linear).unwrap();
        let mut cpu = Cpu::new(Arc::new(tape.softmax("output", x).unwrap()), isa, arithmetic, 2).unwrap();
        cpu.write(Store::Values, CONVOLUTION, Field::Matrix, &self.weights.concat()).unwrap();
        let parameters = &mut cpu.parameter_sets[CONVOLUTION];
        let length = if by_toom_cook { 10_000 } else { 1 };
        let algorithm = Algorithm::for_training(&parameters.weights, arithmetic, std::iter::once(length));
        assert_eq!(algorithm.toom_cook().is_some(), by_toom_cook);
        let learns = arithmetic != Arithmetic::Int8;
        parameters.prepare(&cpu.cores, &cpu.arena.meter, learns.then_some(algorithm)).unwrap();
        parameters.reserve(&cpu.cores, &cpu.arena.meter, Store::Gradients).unwrap();

        let context = cpu.context();
        let parameters = &cpu.parameter_sets[CONVOLUTION];
        let tokens = self.inputs.len();
        let [inputs, gradients] = [&self.inputs, &self.gradients].map(|rows| stored(&context, rows));
        let zeros = cpu.cores.zeros();
        let [input, gradient] = [(&inputs, self.taps - 1), (&gradients, 0)].map(|(matrix, lead)| {
            let mut windows = Windows::default();
            let sources = std::iter::repeat_n(zeros, lead).chain((0..tokens).map(|row| matrix.row(row)));
            windows.push_segment(algorithm, tokens, sources, zeros);
            windows
        });
        let mut results = vec![collect(tokens, OUTPUTS, |keep| context.forward(parameters, &input, 1, keep))];
        if learns {
            results.push(collect(tokens, INPUTS, |keep| context.input_gradient(parameters, &gradient, keep)));
            context.weight_gradient(parameters, &Outer { gradient: &gradient, input: &input }, false).unwrap();
            results.push(parameters.read(Store::Gradients, Field::Matrix));
        }
        results
    }

    /// Checks each result's relative error. With Toom-Cook, only the arithmetics that use it take part.
    fn check(&self, what: &str, by_toom_cook: bool, slack: f64) {
        let expected = self.expected();
        for (isa, arithmetic, limit) in setups(by_toom_cook) {
            for (pass, (actual, expected)) in
                self.actual(isa, arithmetic, by_toom_cook).iter().zip(&expected).enumerate()
            {
                let squares = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>();
                let wrong = squares(&mut actual.iter().zip(expected).map(|(&a, b)| f64::from(a) - b));
                let error = (wrong / squares(&mut expected.iter().copied())).sqrt();
                assert!(error <= slack * limit, "{what}, {} in {arithmetic:?}, pass {pass}: {error:e}", isa.name);
            }
        }
    }
}

/// Each instruction set and arithmetic, with the error that it may have on ordinary values.
fn setups(by_toom_cook: bool) -> impl Iterator<Item = (Isa, Arithmetic, f64)> {
    let limits: &[_] = if by_toom_cook {
        &[(Arithmetic::F32, 4e-6), (Arithmetic::Int16, 1e-3)]
    } else {
        &[(Arithmetic::F32, 2e-6), (Arithmetic::Bf16, 3e-3), (Arithmetic::Int16, 2e-4), (Arithmetic::Int8, 1e-2)]
    };
    let of_isa = move |isa| limits.iter().map(move |&(arithmetic, limit)| (isa, arithmetic, limit));
    Isa::available().into_iter().flat_map(of_isa)
}

fn stored<'a>(context: &Context<'a>, rows: &[Vec<f32>]) -> Matrix<'a> {
    let packets = packets_for(rows[0].len());
    let matrix = context.arena.matrix(rows.len(), packets, context.cores.format).unwrap();
    for (index, row) in rows.iter().enumerate() {
        let mut padded = vec![[0.0; LANES]; packets];
        padded.as_flattened_mut()[..row.len()].copy_from_slice(row);
        // SAFETY: nothing else has the matrix yet.
        unsafe { matrix.write(&context.cores.isa, index, 0, &padded) };
    }
    matrix
}

/// What a `product` hands to its epilogue.
fn collect<T>(rows: usize, channels: usize, product: impl FnOnce(super::gemm::Epilogue) -> Result<T>) -> Vec<f32> {
    let result = Mutex::new(vec![f32::NAN; rows * channels]);
    let keep = |row: usize, first: usize, sums: &mut [Packet]| {
        let mut result = result.lock().unwrap();
        let own = &mut result[row * channels..][first * LANES..channels];
        own.iter_mut().zip(sums.as_flattened()).for_each(|(kept, &sum)| *kept = sum);
    };
    product(&keep).unwrap();
    result.into_inner().unwrap()
}

#[test]
fn each_arithmetic_has_its_stated_error() {
    // One row is a lone tile, and 300 are two stretches of a weight gradient.
    for (taps, tokens) in [(1, 1), (2, 37), (1, 300)] {
        Case::new(taps, tokens, [ORDINARY; 3]).check(&format!("{taps} taps, {tokens} tokens"), false, 1.0);
    }
}

#[test]
fn toom_cook_has_its_stated_error_at_each_number_of_taps() {
    for taps in 3..=6 {
        Case::new(taps, 23, [ORDINARY; 3]).check(&format!("{taps} taps"), true, 1.0);
    }
}

#[test]
fn no_values_overflow_a_sum_or_lose_their_scale() {
    for (what, patterns) in [
        ("equal", [EQUAL; 3]),
        ("outliers", [OUTLIERS; 3]),
        ("zeros", [ZEROS; 3]),
        ("huge inputs", [ORDINARY, HUGE, TINY]),
        ("huge weights", [HUGE, TINY, ORDINARY]),
    ] {
        Case::new(1, 40, patterns).check(what, false, 3.0);
        Case::new(3, 14, patterns).check(what, true, 3.0);
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_every_result_that_it_enters() {
    for poison in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for by_toom_cook in [false, true] {
            let mut case = Case::new(3, 8, [ORDINARY; 3]);
            case.inputs[2][270] = poison;
            case.gradients[5][7] = poison;
            case.weights[100][100] = poison;
            let expected = case.expected();
            for (isa, arithmetic, _) in setups(by_toom_cook) {
                for (actual, expected) in case.actual(isa, arithmetic, by_toom_cook).iter().zip(&expected) {
                    let is_hidden = |(actual, expected): (&f32, &f64)| actual.is_finite() && !expected.is_finite();
                    assert!(!actual.iter().zip(expected).any(is_hidden), "{poison}, {} in {arithmetic:?}", isa.name);
                }
            }
        }
    }
}
