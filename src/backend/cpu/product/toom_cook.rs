//! Toom-Cook's F(m, k), which gives m outputs of a k-tap convolution from m + k − 1 products in place of m · k.
//!
//! Think of the taps, and of the gradients of m outputs, as the coefficients of polynomials. Their product is the
//! gradient of m + k − 1 inputs, so its values at that many *points* determine it. The convolution is the transpose:
//!
//! ```text
//! outputs         = Aᵀ [ (G weights) · (Bᵀ inputs) ]         one matrix product for each point
//! weight gradient = Gᵀ [ (A gradients) · (Bᵀ inputs) ]       summed over tokens inside the brackets
//! ```

use std::ops::Range;
use std::sync::LazyLock;

use super::arithmetic::Arithmetic;
use crate::backend::cpu::simd::{LANES, Packet, Vector, vectorized};
use crate::tensor::Weights;

/// The finite points. The last one is always infinity, where a polynomial is its highest coefficient.
///
/// At 1 a polynomial is the sum of its coefficients. That point is first so that a bias can start the first product's
/// sums, as it does in a direct convolution.
const POINTS: [f64; 7] = [1.0, -1.0, 0.0, 2.0, -2.0, 0.5, -0.5];
pub const MAX_POINTS: usize = POINTS.len() + 1;

/// Each `(taps, outputs)` in use. More outputs would need points that magnify the rounding.
const FORMS: [(usize, usize); 4] = [(3, 4), (4, 4), (5, 4), (6, 3)];

/// Mixing and encoding a packet takes about as long as this many multiply-add instructions.
const MIX_COST: usize = 16;

/// A small matrix that turns a few rows into a few others, channel by channel.
#[derive(Debug, PartialEq)]
pub struct Mix {
    pub inputs: usize,
    pub outputs: usize,
    /// This is `[output][input]`, padded with zeros.
    coefficients: [[f32; MAX_POINTS]; MAX_POINTS],
}

static IDENTITY: Mix = Mix { inputs: 1, outputs: 1, coefficients: [[1.0; MAX_POINTS]; MAX_POINTS] };

impl Mix {
    fn new(outputs: usize, inputs: usize, coefficient: impl Fn(usize, usize) -> f64) -> Mix {
        let mut coefficients = [[0.0; MAX_POINTS]; MAX_POINTS];
        for (output, row) in coefficients[..outputs].iter_mut().enumerate() {
            for (input, value) in row[..inputs].iter_mut().enumerate() {
                *value = coefficient(output, input) as f32;
            }
        }
        Mix { inputs, outputs, coefficients }
    }

    fn transposed(&self) -> Mix {
        Mix::new(self.inputs, self.outputs, |output, input| self.coefficients[input][output].into())
    }

    /// Mixes the packet at `first` of the first rows, and writes output `o` times `scale` to `target[o · stride]`.
    #[inline(always)]
    pub fn apply<V: Vector>(&self, rows: &[&[f32]], first: usize, scale: V, target: &mut [Packet], stride: usize) {
        match self.inputs {
            1 => target[0] = (V::load_start(&rows[0][first..]) * scale).packet(),
            2..=4 => self.apply_padded::<V, 4>(rows, first, scale, target, stride),
            _ => self.apply_padded::<V, MAX_POINTS>(rows, first, scale, target, stride),
        }
    }

    /// A fixed number of inputs can stay in registers.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices name registers")]
    fn apply_padded<V: Vector, const INPUTS: usize>(
        &self,
        rows: &[&[f32]],
        first: usize,
        scale: V,
        target: &mut [Packet],
        stride: usize,
    ) {
        let rows = &rows[..self.inputs];
        let mut inputs = [V::splat(0.0); INPUTS];
        for input in 0..INPUTS {
            if let Some(row) = rows.get(input) {
                inputs[input] = V::load_start(&row[first..]);
            }
        }
        // Otherwise the compiler would spread every coefficient over a packet of the stack before a caller's loop.
        let all_coefficients = std::hint::black_box(&self.coefficients);
        for (output, coefficients) in all_coefficients[..self.outputs].iter().enumerate() {
            let mut sum = inputs[0] * V::splat(coefficients[0]);
            for input in 1..INPUTS {
                sum = inputs[input].mul_add(V::splat(coefficients[input]), sum);
            }
            target[output * stride] = (sum * scale).packet();
        }
    }
}

vectorized! {
    /// Mixes some `packets` of `rows`, and writes the outputs end to end, times `scale`.
    pub fn mix_rows<V>(mix: &Mix, rows: &[&[f32]], packets: Range<usize>, scale: f32, target: &mut [Packet]) {
        let stride = packets.len();
        for (index, packet) in packets.enumerate() {
            mix.apply(rows, packet * LANES, V::splat(scale), &mut target[index..], stride);
        }
    }
}

/// The matrices of one F(m, k).
#[derive(Debug, PartialEq)]
pub struct ToomCook {
    /// Bᵀ.
    pub inputs: Mix,
    /// G.
    pub weights: Mix,
    /// A.
    pub gradients: Mix,
    /// Aᵀ.
    pub outputs: Mix,
    /// Gᵀ.
    pub weight_gradients: Mix,
}

impl ToomCook {
    fn new(taps: usize, outputs: usize) -> ToomCook {
        let points = outputs + taps - 1;
        let finite = &POINTS[..points - 1];
        // Each point has the polynomial that is zero at all other finite points.
        let others = |point: usize| finite.iter().enumerate().filter(move |&(other, _)| other != point);
        let polynomial = |point| others(point).fold(vec![1.0], |product, (_, &root)| with_root(&product, root));
        let power = |point: usize, degree: usize, terms: usize| match finite.get(point) {
            Some(at) => at.powi(degree as i32),
            None => f64::from(degree + 1 == terms),
        };
        // Lagrange's interpolation divides by that polynomial's value at the point itself.
        let divisor = |point: usize| match finite.get(point) {
            Some(at) => others(point).map(|(_, root)| at - root).product(),
            None => 1.0,
        };
        let weights = Mix::new(points, taps, |point, tap| power(point, tap, taps) / divisor(point));
        let gradients = Mix::new(points, outputs, |point, output| power(point, output, outputs));
        ToomCook {
            inputs: Mix::new(points, points, |point, input| polynomial(point).get(input).copied().unwrap_or(0.0)),
            outputs: gradients.transposed(),
            weight_gradients: weights.transposed(),
            weights,
            gradients,
        }
    }

    fn for_taps(taps: usize) -> Option<&'static ToomCook> {
        static ALL: LazyLock<[ToomCook; 4]> = LazyLock::new(|| FORMS.map(|(k, m)| ToomCook::new(k, m)));
        ALL.iter().find(|form| form.weights.inputs == taps)
    }
}

/// Multiplies a polynomial, lowest power first, by `x − root`.
fn with_root(polynomial: &[f64], root: f64) -> Vec<f64> {
    let raised = [0.0].iter().chain(polynomial);
    let padded = polynomial.iter().chain(&[0.0]);
    raised.zip(padded).map(|(raised, own)| raised - root * own).collect()
}

/// How a matrix's taps become products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Direct { taps: usize },
    ToomCook(&'static ToomCook),
}

impl Algorithm {
    pub fn direct(weights: &Weights) -> Algorithm {
        Algorithm::Direct { taps: weights.taps }
    }

    /// The cheaper way to learn from segments of these lengths.
    pub fn for_training(
        weights: &Weights,
        arithmetic: Arithmetic,
        lengths: impl Iterator<Item = usize> + Clone,
    ) -> Algorithm {
        let direct = Algorithm::direct(weights);
        let form = match arithmetic {
            Arithmetic::F32 | Arithmetic::Int16 => ToomCook::for_taps(weights.taps),
            // The mixes magnify rounding about fourfold, for which these have no room.
            Arithmetic::Bf16 | Arithmetic::Int8 => None,
        };
        let Some(toom_cook) = form.map(Algorithm::ToomCook) else { return direct };

        // Costs are multiply-adds for each pass. Packing the weights costs a mix of each.
        let mix = MIX_COST * arithmetic.per_word();
        let matrix = weights.inputs * weights.outputs();
        let cost = |algorithm: Algorithm, mixed_channels: usize| {
            let windows: usize = lengths.clone().map(|length| length.div_ceil(algorithm.outputs())).sum();
            algorithm.products() * (windows * (matrix + mix * mixed_channels) + mix * matrix)
        };
        if cost(toom_cook, weights.inputs + weights.outputs()) < cost(direct, 0) { toom_cook } else { direct }
    }

    pub fn toom_cook(self) -> Option<&'static ToomCook> {
        match self {
            Algorithm::Direct { .. } => None,
            Algorithm::ToomCook(form) => Some(form),
        }
    }

    /// How many matrix products a window takes, which is also how many rows it reads.
    pub fn products(self) -> usize {
        match self {
            Algorithm::Direct { taps } => taps,
            Algorithm::ToomCook(form) => form.inputs.outputs,
        }
    }

    /// How many rows a window gives.
    pub fn outputs(self) -> usize {
        self.toom_cook().map_or(1, |form| form.outputs.outputs)
    }

    /// The mixes that make all products' operands, each with the index of its first input and of its first product.
    pub fn mixes(self, pick: fn(&ToomCook) -> &Mix) -> impl Iterator<Item = (usize, &'static Mix)> + Clone {
        let (count, mix) = match self {
            Algorithm::Direct { taps } => (taps, &IDENTITY),
            Algorithm::ToomCook(form) => (1, pick(form)),
        };
        (0..count).map(move |first| (first, mix))
    }

    /// The mix that makes the other operand of a weight gradient. Direct taps all share it.
    pub fn gradient_mix(self) -> &'static Mix {
        self.toom_cook().map_or(&IDENTITY, |form| &form.gradients)
    }
}
