//! The two limits that kernels are judged against: multiply-adds in registers, and reading memory.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use super::cores::{self, Cores};
use super::memory::Memory;
use super::product::step::{Step, with_step};
use super::simd::{LANES, Packet, vectorized};
use crate::backend::Options;
use crate::backend::profile::{Peak, best_rate};
use crate::error::Result;

/// Each thread streams far more than a core can keep in cache, up to a limit for all threads.
const STREAMED_PACKETS: usize = (256 << 20) / size_of::<Packet>();
const MOST_STREAMED_PACKETS: usize = 8 * STREAMED_PACKETS;
const TASK_PACKETS: usize = 1 << 16;
const TURNS: usize = 1 << 18;

/// Measures the CPU's limits. Each rate is the best within `seconds`.
pub fn peak(options: &Options, seconds: f64) -> Result<Peak> {
    let (isa, arithmetic) = cores::choose(options)?;
    let meter = Arc::default();
    let cores = Cores::new(isa, arithmetic, crate::threads::count(options.threads)?, &meter)?;
    let pool = &cores.pool;
    let threads = cores.pool.threads();
    let rate = |amount: usize, tasks: usize, task: &(dyn Fn(usize) -> f32 + Sync)| {
        best_rate(seconds, || {
            let start = Instant::now();
            pool.run(tasks, &|index, _| _ = black_box(task(index)));
            Ok((amount * tasks) as f64 / start.elapsed().as_secs_f64())
        })
    };

    // A step multiplies a word of one row with a packet.
    let step_flops = 2 * arithmetic.per_word() * LANES;
    let flops_per_second = match arithmetic {
        #[cfg(target_arch = "x86_64")]
        _ if arithmetic.runs_on_amx(&isa) => {
            let steps = 4 * LANES * LANES * TURNS;
            rate(step_flops * steps, 8 * threads, &|_| multiply_tiles(arithmetic.is_scaled()))
        }
        _ => {
            let steps = chains(isa.tile.registers) * TURNS;
            rate(step_flops * steps, 8 * threads, &|_| with_step!(isa, arithmetic, S => multiply_add::<S>(&isa)))
        }
    }?;

    let mut memory = Memory::new(&meter, (threads * STREAMED_PACKETS).min(MOST_STREAMED_PACKETS))?;
    // Pages that were never written are all the same page.
    pool.split_mut(memory.as_mut(), TASK_PACKETS, TASK_PACKETS, &|_, packets| packets.fill([1.0; LANES]));
    let task = |index: usize| read(&isa, memory.packets(index * TASK_PACKETS..(index + 1) * TASK_PACKETS));
    let bytes_per_second = rate(TASK_PACKETS * size_of::<Packet>(), memory.len() / TASK_PACKETS, &task)?;
    Ok(Peak { flops_per_second, bytes_per_second })
}

/// How many independent sums it takes to hide the instruction's latency.
const fn chains(registers: usize) -> usize {
    registers * 3 / 4
}

#[cfg(target_arch = "x86_64")]
fn multiply_tiles(in_bytes: bool) -> f32 {
    let amx = super::simd::amx::Amx::new(LANES);
    for _ in 0..TURNS {
        amx.multiply_add::<0, 4, 6>(in_bytes);
        amx.multiply_add::<1, 4, 7>(in_bytes);
        amx.multiply_add::<2, 5, 6>(in_bytes);
        amx.multiply_add::<3, 5, 7>(in_bytes);
    }
    0.0
}

vectorized! {
    fn multiply_add<V; S: Step>() -> f32 {
        let mut sums = [V::splat(0.0); chains(32)];
        let sums = &mut sums[..const { chains(V::TILE.registers) }];
        let factor = V::splat(black_box(1.0));
        for sum in sums.iter_mut() {
            *sum = V::load(&black_box([0.0; LANES]));
        }
        for _ in 0..TURNS {
            for sum in sums.iter_mut() {
                *sum = S::add(0, factor, factor, *sum);
                if S::TAKES_TURNS {
                    *sum = S::add(1, factor, factor, *sum);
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
