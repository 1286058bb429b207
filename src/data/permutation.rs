//! A seeded shuffle of any length that takes no memory.

use crate::random::{derive, mix};

/// A Feistel network on the fewest even number of bits that hold `0..length`. A result past the end is put through
/// again, on average fewer than four times; it must come back, since it lies on a cycle with the index.
pub(super) struct Permutation {
    length: u64,
    half_bits: u32,
    keys: [u64; 8],
}

impl Permutation {
    pub fn new(length: u64, seed: u64) -> Permutation {
        let half_bits = length.next_power_of_two().ilog2().div_ceil(2);
        Permutation { length, half_bits, keys: std::array::from_fn(|round| derive(seed, round as u64)) }
    }

    /// What stands at `index` after the shuffle.
    pub fn at(&self, mut index: u64) -> u64 {
        assert!(index < self.length, "index {index} is outside a permutation of {}", self.length);
        let mask = (1 << self.half_bits) - 1;
        loop {
            let mut left = index >> self.half_bits;
            let mut right = index & mask;
            for key in self.keys {
                let mixed = left.wrapping_add(mix(right ^ key)) & mask;
                left = right;
                right = mixed;
            }
            index = left << self.half_bits | right;
            if index < self.length {
                return index;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_appears_once() {
        for length in (1..70).chain([255, 256, 257, 4097]) {
            let permutation = Permutation::new(length, length);
            let mut values: Vec<u64> = (0..length).map(|index| permutation.at(index)).collect();
            values.sort_unstable();
            assert!(values.into_iter().eq(0..length));
        }
    }

    #[test]
    fn every_pair_is_equally_likely_to_come_first() {
        const LENGTH: usize = 10;
        let mut counts = [[0.0f64; LENGTH]; LENGTH];
        for seed in 0..90_000 {
            let permutation = Permutation::new(LENGTH as u64, seed);
            counts[permutation.at(0) as usize][permutation.at(1) as usize] += 1.0;
        }
        let pairs = (0..LENGTH).flat_map(|a| (0..LENGTH).filter(move |&b| b != a).map(move |b| (a, b)));
        let chi_squared: f64 = pairs.map(|(a, b)| (counts[a][b] - 1000.0).powi(2) / 1000.0).sum();
        assert!(chi_squared < 136.0, "{chi_squared} is past the 99.9th percentile for 89 degrees of freedom");
    }
}
