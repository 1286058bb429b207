//! Dropout masks, as a pure function of the seed, the step, the token's position in its corpus, the site and the
//! channel. They are never stored, and every backend computes the same ones; `kernels/core/dropout.cuh` is the twin of
//! [`pair_bits`].

use crate::random::derive;

/// The masks of one training step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dropout {
    key: u64,
    /// A channel is kept if its 16 random bits are at least this.
    pub threshold: u32,
}

/// How many values a channel's 16 random bits can take.
const LEVELS: f32 = 65_536.0;

impl Dropout {
    pub const OFF: Dropout = Dropout { key: 0, threshold: 0 };

    pub fn new(rate: f32, seed: u64, step: u64) -> Dropout {
        let threshold = (rate * LEVELS).round().min(LEVELS - 1.0) as u32;
        Dropout { key: derive(seed, step), threshold }
    }

    pub fn is_on(&self) -> bool {
        self.threshold > 0
    }

    /// What kept channels are multiplied by.
    pub fn scale(&self) -> f32 {
        LEVELS / (LEVELS - self.threshold as f32)
    }

    /// The key of the token at `position`. It is never zero, which leaves that value to mark a row without a token.
    pub fn row_key(&self, position: u64) -> u32 {
        derive(self.key, position) as u32 | 1
    }
}

/// The random bits of channels `2·pair` (low half) and `2·pair + 1` (high half).
#[inline(always)]
pub(crate) fn pair_bits(row_key: u32, site: u32, pair: u32) -> u32 {
    let counter = (site << 16) + pair;
    let mut bits = row_key.wrapping_add(counter.wrapping_mul(0x9e37_79b9));
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
    bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
    bits ^ (bits >> 16)
}
