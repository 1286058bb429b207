//! The two limits that kernels are judged against: multiply-adds in registers, and reading memory.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cores::{self, Cores};
use super::memory::Memory;
use super::row::Format;
use super::simd::{LANES, Packet, vectorized};
use crate::backend::{DeviceInfo, Options};
use crate::error::Result;

/// Each thread streams far more than a core can keep in cache, up to a limit for all threads.
const STREAMED_PACKETS: usize = (256 << 20) / size_of::<Packet>();
const MOST_STREAMED_PACKETS: usize = 8 * STREAMED_PACKETS;
const TASK_PACKETS: usize = 1 << 16;
const TURNS: usize = 1 << 18;

/// What a CPU can do at best.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peak {
    /// The processor and the kernels that were measured.
    pub info: DeviceInfo,
    /// The rate of multiplications and additions in registers.
    pub flops_per_second: f64,
    /// The rate of reading memory.
    pub bytes_per_second: f64,
}

/// Measures the CPU's limits. Each rate is the best within `seconds`.
pub fn peak(options: &Options, seconds: f64) -> Result<Peak> {
    let (isa, format) = cores::choose(options)?;
    let meter = Arc::default();
    let cores = Cores::new(isa, format, cores::threads(options)?, &meter)?;
    let pool = &cores.pool;
    let threads = cores.pool.threads();
    let best_rate = |amount: usize, tasks, task: &(dyn Fn(usize) -> f32 + Sync)| {
        let start = Instant::now();
        let mut shortest = Duration::MAX;
        while shortest == Duration::MAX || start.elapsed().as_secs_f64() < seconds {
            let start = Instant::now();
            pool.run(tasks, &|index, _| _ = black_box(task(index)));
            shortest = shortest.min(start.elapsed());
        }
        (amount * tasks) as f64 / shortest.as_secs_f64()
    };

    // Without its own instruction, bf16 is multiplied as f32.
    let in_pairs = match format {
        Format::F32 => false,
        Format::Bf16 => isa.has_bf16(),
    };
    let products_per_lane = if in_pairs { 2 } else { 1 };
    let flops = 2 * products_per_lane * LANES * chains(isa.tile.registers) * TURNS;
    let flops_per_second = best_rate(flops, 8 * threads, &|_| multiply_add(&isa, in_pairs));

    let mut memory = Memory::new(&meter, (threads * STREAMED_PACKETS).min(MOST_STREAMED_PACKETS))?;
    // Pages that were never written are all the same page.
    pool.split_mut(memory.as_mut(), TASK_PACKETS, TASK_PACKETS, &|_, packets| packets.fill([1.0; LANES]));
    let task = |index: usize| read(&isa, memory.packets(index * TASK_PACKETS..(index + 1) * TASK_PACKETS));
    let bytes_per_second = best_rate(TASK_PACKETS * size_of::<Packet>(), memory.len() / TASK_PACKETS, &task);
    Ok(Peak { info: cores.describe(), flops_per_second, bytes_per_second })
}

/// How many independent sums it takes to hide the instruction's latency.
const fn chains(registers: usize) -> usize {
    registers * 3 / 4
}

vectorized! {
    fn multiply_add<V>(in_pairs: bool) -> f32 {
        let factor = V::splat(black_box(1.0));
        let mut sums = [V::splat(0.0); chains(32)];
        let sums = &mut sums[..const { chains(V::TILE.registers) }];
        for sum in sums.iter_mut() {
            *sum = V::load(&black_box([0.0; LANES]));
        }
        for _ in 0..TURNS {
            for sum in sums.iter_mut() {
                if V::HAS_BF16 && in_pairs {
                    *sum = factor.dot_pairs(factor, *sum);
                } else {
                    *sum = sum.mul_add(factor, factor);
                }
            }
        }
        let mut total = V::splat(0.0);
        for &sum in sums.iter() {
            total = total + sum;
        }
        total.sum()
    }

    /// Reads four streams at once, as a tile reads its panels.
    fn read<V>(packets: &[Packet]) -> f32 {
        let quarter = packets.len() / 4;
        let mut sums = [V::splat(0.0); 4];
        for packet in 0..quarter {
            for (stream, sum) in sums.iter_mut().enumerate() {
                *sum = *sum + V::load(&packets[stream * quarter + packet]);
            }
        }
        (sums[0] + sums[1] + sums[2] + sums[3]).sum()
    }
}
