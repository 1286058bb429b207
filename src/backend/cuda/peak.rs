//! The two limits that kernels are judged against: the tensor cores' rate, and that of copying memory.

use super::device::Gpu;
use super::kernels::{Kernel, Kernels, Launch};
use crate::backend::profile::{Peak, best_rate};
use crate::error::Result;

/// As in `peak.cu`.
const THREADS: usize = 256;
/// A launch is lengthened until it takes this long, beside which starting it is negligible.
const LONG_ENOUGH_SECONDS: f64 = 0.005;
/// Each sum is exact in f32 up to here.
const MOST_TURNS: i32 = 1 << 15;
/// Twice this is several times any L2 cache.
const COPIED_BYTES: usize = 256 << 20;

/// One of the kernels of `peak.cu`.
struct Instruction {
    name: &'static str,
    blocks_per_sm: usize,
    /// A thread's multiply-adds in one turn.
    per_turn: usize,
}

const MMA: Instruction = Instruction { name: "mma", blocks_per_sm: 2, per_turn: 8 * 4 * 16 };
const WGMMA: Instruction = Instruction { name: "wgmma", blocks_per_sm: 1, per_turn: 128 * 64 };

impl Gpu {
    /// Each rate is the best within `seconds`. A copy counts the bytes that it reads and those that it writes.
    pub fn peak(&self, seconds: f64) -> Result<Peak> {
        let instruction = if self.target.hopper { WGMMA } else { MMA };
        let mut kernels = Kernels::new(self.stream.clone());
        let mut turns = 1;
        let flops_per_second = best_rate(seconds, || {
            loop {
                let (counts, taken) = self.multiply(&mut kernels, &instruction, turns)?;
                if turns == MOST_TURNS || taken > LONG_ENOUGH_SECONDS {
                    return Ok(2.0 * counts.into_iter().map(f64::from).sum::<f64>() / taken);
                }
                turns *= 2;
            }
        })?;
        let [source, target] = [(); 2].map(|()| self.stream.allocate_zeros(COPIED_BYTES, "measuring its memory"));
        let (source, target) = (source?, target?);
        let bytes_per_second = best_rate(seconds, || {
            Ok(2.0 * COPIED_BYTES as f64 / self.stream.seconds_of(|| self.stream.copy(&target, &source))?)
        })?;
        Ok(Peak { flops_per_second, bytes_per_second })
    }

    /// Runs each kernel briefly, and returns the worst relative error of a count, and the kernels' names.
    pub fn check_peak(&self) -> Result<(f64, Vec<String>)> {
        const TURNS: i32 = 2;
        let mut kernels = Kernels::new(self.stream.clone());
        let mut errors = Vec::new();
        for instruction in [MMA].into_iter().chain(self.target.hopper.then_some(WGMMA)) {
            let expected = (instruction.per_turn * TURNS as usize) as f64;
            let (counts, _) = self.multiply(&mut kernels, &instruction, TURNS)?;
            errors.extend(counts.into_iter().map(|count| (f64::from(count) / expected - 1.0).abs()));
        }
        Ok((errors.into_iter().max_by(f64::total_cmp).unwrap_or(f64::NAN), kernels.names()))
    }

    /// Returns the multiply-adds that each thread has counted, and the time that they took.
    fn multiply(&self, kernels: &mut Kernels, instruction: &Instruction, turns: i32) -> Result<(Vec<f32>, f64)> {
        self.stream.bind()?;
        let blocks = instruction.blocks_per_sm * self.target.sm_count;
        let counts = self.stream.allocate(blocks * THREADS * size_of::<f32>(), "measuring its arithmetic")?;
        let launch = [Launch::alone(Kernel::Peak(instruction.name, counts.address(), turns), blocks)];
        let ready = kernels.prepare(&launch)?;
        let seconds = self.stream.seconds_of(|| ready[0].enqueue(&self.stream, false))?;
        Ok((self.stream.download(counts.address(), blocks * THREADS)?, seconds))
    }
}
