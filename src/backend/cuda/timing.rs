//! Times kernels with CUDA events, for benchmarks.

use std::sync::Arc;

use super::abi::Address;
use super::driver::{Memory, Stream};
use super::kernels::{Kernel, Kernels, Ready};
use super::plan::{Context, Plan, plan};
use super::runner::{Runner, allocate_arena};
use super::upload::Contents;
use crate::backend::profile::{KernelSamples, KernelTime, Selection};
use crate::error::Result;

/// A repeated kernel cycles through copies of its activations that add up to several times any L2 cache.
const ROTATION_BYTES: usize = 256 << 20;
const MAX_COPIES: usize = 16;
/// The copies leave this much to the driver, for modules and graphs.
const SPARE_BYTES: usize = 256 << 20;
/// How often the graph of repeats is timed.
const SAMPLES: usize = 5;

fn upload(stream: &Stream, plan: &Plan, arena: Address, contents: &Contents) -> Result<()> {
    let mut words = vec![0u64; plan.io.upload.bytes / 8];
    plan.io.upload.write(bytemuck::cast_slice_mut(&mut words), contents, &plan.io.parts);
    stream.upload(arena, &words)
}

/// Runs a plan once, outside a graph, with an event between every two launches.
pub fn profile(
    stream: &Arc<Stream>,
    kernels: &mut Kernels,
    (plan, arena): (Plan, Address),
    contents: &Contents,
) -> Result<Vec<KernelTime>> {
    let ready = kernels.prepare(&plan.launches)?;
    let events = (0..=ready.len()).map(|_| stream.event()).collect::<Result<Vec<_>>>()?;
    upload(stream, &plan, arena, contents)?;
    events[0].record()?;
    for (launch, after) in ready.iter().zip(&events[1..]) {
        launch.enqueue(stream, false)?;
        after.record()?;
    }
    let mut times = Vec::new();
    for (launch, pair) in plan.launches.iter().zip(events.windows(2)) {
        let seconds = pair[1].seconds_since(&pair[0])?;
        times.push(KernelTime { seconds, ..launch.description.clone() });
    }
    Ok(times)
}

/// Runs a plan up to each chosen kernel, so that it has real inputs, and then times `repeats` launches of it as one
/// graph, a few times over. With no repeats it is launched once, for a profiler.
pub fn time_kernels(
    stream: &Arc<Stream>,
    runner: &mut Runner,
    context: Context,
    contents: &Contents,
    chosen: Selection,
    repeats: usize,
) -> Result<Vec<KernelSamples>> {
    let (first_plan, first_arena) = runner.plan(context, contents.layout)?;
    let bytes = first_plan.arena_bytes;
    let wanted = ROTATION_BYTES.div_ceil(bytes).clamp(2, MAX_COPIES).min(repeats.max(1));
    let room = stream.free_bytes()?.saturating_sub(SPARE_BYTES);
    let copies = wanted.min(1 + room / bytes);
    let other_arenas = (1..copies).map(|_| allocate_arena(stream, bytes)).collect::<Result<Vec<_>>>()?;
    let arenas: Vec<Address> = [first_arena].into_iter().chain(other_arenas.iter().map(Memory::address)).collect();
    let plans: Vec<Plan> = arenas.iter().map(|&arena| plan(context, contents.layout, arena)).collect();
    for (plan, &arena) in plans.iter().zip(&arenas) {
        upload(stream, plan, arena, contents)?;
    }
    let kernels = &mut runner.kernels;
    let ready: Vec<Vec<Ready>> = plans.iter().map(|plan| kernels.prepare(&plan.launches)).collect::<Result<_>>()?;

    let launches = plans[0].launches.iter().enumerate();
    let is_chosen: Vec<bool> = launches.clone().map(|(index, launch)| chosen(index, &launch.description)).collect();
    let needed = is_chosen.iter().rposition(|&is_chosen| is_chosen).map_or(0, |last| last + 1);
    let mut timed = Vec::new();
    for (index, launch) in launches.take(needed) {
        let enqueue = |count: usize| (0..count).try_for_each(|turn| ready[turn % copies][index].enqueue(stream, false));
        if !is_chosen[index] {
            enqueue(copies)?;
            continue;
        }
        let mut seconds = Vec::new();
        if repeats == 0 {
            stream.under_profiler(|| {
                seconds.push(stream.seconds_of(|| enqueue(1))?);
                Ok(())
            })?;
        } else {
            let graph = stream.capture(|| enqueue(repeats))?;
            stream.replay(&graph)?;
            for _ in 0..repeats.min(SAMPLES) {
                seconds.push(stream.seconds_of(|| stream.replay(&graph))? / repeats as f64);
            }
        }
        // It works in place, so repeating it has worn away the values that the next kernels are to be timed on.
        if matches!(launch.kernel, Kernel::SoftmaxGradient(_)) {
            for earlier in ready.iter().flat_map(|plan| &plan[..=index]) {
                earlier.enqueue(stream, false)?;
            }
        }
        timed.push(KernelSamples { launch: launch.description.clone(), seconds });
    }
    Ok(timed)
}
