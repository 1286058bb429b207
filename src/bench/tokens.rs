//! Random text with Zipf's law, so that an adaptive softmax's tails get as much work as they do on real text.

use serde::{Deserialize, Serialize};

use crate::backend::MAX_BATCH_ROWS;
use crate::data::Batch;
use crate::error::{Result, ensure_setting};
use crate::random::Rng;

/// `batch` sequences of `length` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// The number of sequences.
    pub batch: usize,
    /// The tokens in each.
    pub length: usize,
}

impl Size {
    /// The tokens of the whole batch.
    pub fn tokens(self) -> usize {
        self.batch.saturating_mul(self.length)
    }

    /// Refuses a size that no batch can have.
    pub fn check(self) -> Result<()> {
        let Size { batch, length } = self;
        let found = format_args!("{batch} × {length}");
        let fits = (1..=MAX_BATCH_ROWS).contains(&self.tokens());
        ensure_setting!(fits, "measuring", "batch" = found, "such that it holds 1 to {MAX_BATCH_ROWS} tokens");
        Ok(())
    }
}

/// Draws ids with p ∝ 1 / (id + 1).
pub struct Tokens {
    /// The summed weight of the ids up to each one.
    cumulative: Vec<f64>,
    rng: Rng,
}

impl Tokens {
    /// Starts the same sequence of ids each time.
    pub fn new(vocab_size: usize) -> Tokens {
        let sums = (1..=vocab_size).scan(0.0, |sum, rank| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        });
        Tokens { cumulative: sums.collect(), rng: Rng::new(1) }
    }

    /// Returns the next id.
    pub fn draw(&mut self) -> u32 {
        let (total, bounds) = self.cumulative.split_last().expect("a vocabulary is never empty");
        let point = self.rng.uniform() * total;
        bounds.partition_point(|&bound| bound <= point) as u32
    }

    /// Every row has a target.
    pub fn batch(&mut self, size: Size) -> Batch {
        let mut batch = Batch::new();
        for _ in 0..size.batch {
            let ids: Vec<u32> = (0..=size.length).map(|_| self.draw()).collect();
            batch.push_at(batch.rows() as u64, &ids[..size.length], &ids[1..]);
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_follow_zipfs_law() {
        let mut tokens = Tokens::new(4);
        let mut counts = [0i32; 4];
        let batch = tokens.batch(Size { batch: 250, length: 100 });
        batch.targets.iter().for_each(|&id| counts[id as usize] += 1);
        for (count, expected) in counts.into_iter().zip([12_000, 6000, 4000, 3000]) {
            assert!((count - expected).abs() < 300, "{counts:?}");
        }
        assert_ne!(tokens.batch(Size { batch: 250, length: 100 }), batch);
    }
}
