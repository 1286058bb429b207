//! Seeded parameters and tokens.

use std::ops::Range;

use gcnn::Network;
use gcnn::data::Batch;

use super::{Tensors, Values};

/// Knuth's 64-bit linear congruential generator.
pub struct Random(u64);

/// One segment of a batch. The targets belong to the last inputs.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub inputs: Vec<u32>,
    pub targets: Vec<u32>,
}

pub fn batch(sequences: &[Sequence]) -> Batch {
    let mut batch = Batch::new();
    for sequence in sequences {
        batch.push(&sequence.inputs, &sequence.targets).unwrap();
    }
    batch
}

impl Random {
    pub fn new(seed: u64) -> Random {
        Random(seed.wrapping_mul(0x2545_f491_4f6c_dd1d))
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        low + (high - low) * f64::from((self.0 >> 32) as u32) / 4_294_967_296.0
    }

    pub fn pick(&mut self, range: Range<usize>) -> usize {
        self.between(range.start as f64, range.end as f64) as usize
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.pick(0..last + 1));
        }
    }

    pub fn tokens(&mut self, count: usize, ids: Range<usize>) -> Vec<u32> {
        (0..count).map(|_| self.pick(ids.clone()) as u32).collect()
    }

    /// Sequences in which every row has a target.
    pub fn sequences(&mut self, lengths: &[usize], ids: Range<usize>) -> Vec<Sequence> {
        let mut tokens = |length| self.tokens(length, ids.clone());
        lengths.iter().map(|&length| Sequence { inputs: tokens(length), targets: tokens(length) }).collect()
    }

    /// Parameters unlike a new model's: no bias is zero, no gain is its row's norm, and activations stay near 1 so that
    /// every gate is curved. Each is exact in bf16, for the sake of `Design::exact_relu`.
    pub fn parameters(&mut self, network: &Network) -> Tensors {
        let draw = |(name, shape): (String, Vec<usize>)| {
            let fan_in = if shape.len() == 3 { shape[0] * shape[1] } else { shape[shape.len() - 1] };
            let with_norm = |norm: f64| {
                let bound = norm * (3.0 / fan_in as f64).sqrt();
                (-bound, bound)
            };
            let (low, high) = match name.rsplit('.').next().unwrap() {
                _ if name.contains("embed") => (-1.5, 1.5),
                "bias" | "bias_ih" | "bias_hh" => (-0.5, 0.5),
                "weight_g" => (0.7, 1.7),
                "weight_v" => with_norm(0.5),
                "weight_ih" | "weight_hh" => with_norm(1.5),
                _ => with_norm(1.2),
            };
            let exact = |_| {
                let bits = (self.between(low, high) as f32).to_bits();
                f64::from(f32::from_bits(bits & 0xffff_0000))
            };
            let data = (0..shape.iter().product()).map(exact).collect();
            (name, Values { shape, data })
        };
        network.parameters().into_iter().map(draw).collect()
    }
}
