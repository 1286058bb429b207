//! The dropout masks, restated: a change to them changes every seeded run, and so must fail a test.

#[derive(Clone, Copy)]
pub struct Masks {
    key: u64,
    /// How many of the 65,536 levels of a channel's hash drop it.
    dropped_levels: u32,
}

impl Masks {
    pub const NONE: Masks = Masks { key: 0, dropped_levels: 0 };

    pub fn new(rate: f32, seed: u64, steps_taken: u64) -> Masks {
        Masks { key: substream(seed, steps_taken), dropped_levels: (f64::from(rate) * 65_536.0).round() as u32 }
    }

    /// What the `site`th dropout multiplies one channel of the token at `position` by.
    pub fn factor(&self, site: usize, position: usize, channel: usize) -> f64 {
        let counter = (site * 65_536 + channel / 2) as u32;
        let row_key = substream(self.key, position as u64) as u32 | 1;
        let mut hash = row_key.wrapping_add(counter.wrapping_mul(0x9e37_79b9));
        for (shift, multiplier) in [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)] {
            hash = (hash ^ (hash >> shift)).wrapping_mul(multiplier);
        }
        let level = [hash % 65_536, hash / 65_536][channel % 2];
        if level < self.dropped_levels { 0.0 } else { 65_536.0 / f64::from(65_536 - self.dropped_levels) }
    }
}

fn substream(seed: u64, index: u64) -> u64 {
    splitmix(splitmix(seed.wrapping_add(0x9e37_79b9_7f4a_7c15)) ^ index)
}

fn splitmix(state: u64) -> u64 {
    let rounds = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
    rounds.into_iter().fold(state, |hash, (shift, multiplier)| (hash ^ (hash >> shift)).wrapping_mul(multiplier))
}
