//! The scan of a gate that remembers. Each channel of each segment is one chain of multiply-adds, so results do not
//! depend on how the work is cut.
//!
//! A row of pre-activations has packets of `a`, `f` and perhaps `g` in turn. The scan makes *units* of them, which are
//! `m` and perhaps `g` in turn, and so are what the gate expects of a convolution.

use std::ops::Range;

use super::gate;
use super::memory::Matrix;
use super::pass::{Context, Execution};
use super::pointwise::emit_sweeps;
use super::row::{Format, Row, RowMut, copy};
use super::simd::{LANES, Packet, SUBNORMAL_GUARD, Vector, packets_for, vectorized};
use crate::backend::profile::Pass;
use crate::error::Result;
use crate::tape::program::{Buffer, Emit};
use crate::tape::{Gate, WeightsId};

/// A task takes whole segments, with about this many values.
const TASK_VALUES: usize = 1 << 13;
/// The most packets of channels that a task takes. Their working rows stay in the first-level cache.
const MOST_PACKETS: usize = 32;
/// The backward pass asks for the row that is this many before its own. Processors do not foresee rows in reverse.
const ROWS_BEHIND: usize = 4;

/// The packets that some packets of channels take in a row of several `parts`.
fn spread(packets: &Range<usize>, parts: usize) -> Range<usize> {
    packets.start * parts..packets.end * parts
}

/// Where a task finds each of its packets in a row of pre-activations, counting from its first.
#[derive(Clone, Copy)]
struct Spacing {
    between_packets: usize,
    between_parts: usize,
}

impl Spacing {
    #[inline(always)]
    fn of(self, packet: usize, part: usize) -> usize {
        packet * self.between_packets + part * self.between_parts
    }

    /// What a row has from the first part of some packets of channels to their last.
    fn covering(self, packets: &Range<usize>, parts: usize) -> Range<usize> {
        self.of(packets.start, 0)..self.of(packets.end - 1, parts - 1) + 1
    }
}

impl<'a> Execution<'a> {
    fn spacing(&self, width: usize, parts: usize) -> Spacing {
        match self.has_whole_parts {
            true => Spacing { between_packets: 1, between_parts: packets_for(width) },
            false => Spacing { between_packets: parts, between_parts: 1 },
        }
    }

    /// When learning, this returns each row's units.
    pub fn scan(&self, input: Buffer, weights: WeightsId, gate: Gate, emit: &Emit) -> Result<Option<Matrix<'a>>> {
        let Context { network, cores, layout, .. } = self.context;
        let isa = &cores.isa;
        let width = self.width(input);
        let parts = gate.parts();
        let spacing = self.spacing(width, parts + 1);
        let state_row = network.weights[weights].taps - 1;
        let kept = self.learn.map(|_| self.matrix(parts * packets_for(width), Format::F32)).transpose()?;
        self.context.timed("scan", &network.weights[weights].name, Pass::Forward, || {
            self.for_each_chain(width, Pass::Forward, |segment, packets, scratch| {
                let (memory, rest) = scratch.split_at_mut(packets.len());
                let units = &mut rest[..parts * packets.len()];
                copy(isa, self.carried(segment, weights, state_row).part(packets.clone()), RowMut::of(memory));
                for row in self.batch.segments[segment].rows.clone() {
                    remember(isa, self.read(input, row, spacing.covering(&packets, parts + 1)), spacing, memory, units);
                    if let Some(kept) = &kept {
                        // SAFETY: tasks have different segments or different channels.
                        unsafe { kept.write(isa, row, parts * packets.start, units) };
                    }
                    gate::forward(isa, gate, units);
                    // SAFETY: as above.
                    unsafe { self.emit(emit, row, packets.start, &mut units[..packets.len()]) };
                }
                if let Some(state) = self.state_after(segment) {
                    // SAFETY: as above, and nothing reads this state during the run.
                    let target = unsafe { layout.row(weights, state_row).part(packets).of_mut(state) };
                    copy(isa, Row::of(memory), target);
                }
            });
            let values = self.batch.rows() * width;
            let mut work = self.context.buffer_traffic(values * (parts + 1 + emit_sweeps(emit)));
            work += Context::traffic(if kept.is_some() { values * parts } else { 0 });
            work
        });
        Ok(kept)
    }

    pub fn scan_backward(
        &self,
        units: &Matrix,
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        result: Buffer,
    ) {
        let isa = &self.context.cores.isa;
        let width = self.width(input);
        let parts = gate.parts();
        let spacing = self.spacing(width, parts + 1);
        self.context.timed("scan", &self.context.network.weights[weights].name, Pass::Dgrad, || {
            self.for_each_chain(width, Pass::Dgrad, |segment, packets, scratch| {
                let (d_memory, rest) = scratch.split_at_mut(packets.len());
                let (d_output, rest) = rest.split_at_mut(packets.len());
                let (d_units, rest) = rest.split_at_mut(parts * packets.len());
                let d_parts = &mut rest[..(parts + 1) * packets.len()];
                let own_spacing = self.spacing(packets.len() * LANES, parts + 1);
                d_memory.fill([0.0; LANES]);
                for row in self.batch.segments[segment].rows.clone().rev() {
                    let soon = row.saturating_sub(ROWS_BEHIND);
                    units.prefetch(soon, spread(&packets, parts));
                    self.buffer(input).prefetch(soon, spacing.covering(&packets, parts + 1));
                    let units = units.part(row, spread(&packets, parts));
                    copy(isa, self.buffer(gradient).part(row, packets.clone()), RowMut::of(d_output));
                    gate::backward(isa, gate, units, d_output, RowMut::of(d_units));
                    let preactivations = self.buffer(input).part(row, spacing.covering(&packets, parts + 1));
                    let mut reverse = |target| {
                        remember_backward(isa, preactivations, [spacing, own_spacing], units, d_units, d_memory, target)
                    };
                    if !self.has_whole_parts {
                        // SAFETY: tasks have different segments or different channels.
                        reverse(unsafe { self.buffer(result).part_mut(row, spread(&packets, parts + 1)) });
                        continue;
                    }
                    // Other tasks' channels lie between this one's parts.
                    reverse(RowMut::of(d_parts));
                    for (part, values) in d_parts.chunks(packets.len()).enumerate() {
                        // SAFETY: as above.
                        unsafe { self.buffer(result).write(isa, row, spacing.of(packets.start, part), values) };
                    }
                }
            });
            let values = self.batch.rows() * width;
            let mut work = self.context.buffer_traffic(values * (1 + 2 * (parts + 1)));
            work += Context::traffic(values * parts);
            work
        });
    }

    /// Calls `task` for each segment and for some of its packets of channels at a time, with scratch memory. Where there
    /// are few segments, the threads share the channels. The backward pass takes a task's segments last to first.
    fn for_each_chain(&self, width: usize, pass: Pass, task: impl Fn(usize, Range<usize>, &mut [Packet]) + Sync) {
        let pool = &self.context.cores.pool;
        let segments = self.batch.segments.len();
        let wanted = (self.batch.rows() * width).div_ceil(TASK_VALUES);
        let runs = wanted.min(segments);
        let packets = packets_for(width);
        let bands = pool.threads().min(wanted).div_ceil(runs).clamp(packets.div_ceil(MOST_PACKETS), packets);
        let share = |total: usize, index: usize, count: usize| total * index / count..total * (index + 1) / count;
        pool.run(runs * bands, &|index, scratch| {
            let mut own = share(segments, index / bands, runs);
            while let Some(segment) = if pass == Pass::Forward { own.next() } else { own.next_back() } {
                task(segment, share(packets, index % bands, bands), scratch);
            }
        });
    }
}

/// Rounds what is nearly zero to zero, so that neither it nor its product with another such number is subnormal.
#[inline(always)]
fn flushed<V: Vector>(x: V) -> V {
    (x + V::splat(SUBNORMAL_GUARD)) - V::splat(SUBNORMAL_GUARD)
}

vectorized! {
    /// Moves `memory` on by one row of `preactivations`, and writes that row's `units`.
    fn remember<V>(preactivations: Row, spacing: Spacing, memory: &mut [Packet], units: &mut [Packet]) {
        let parts = units.len() / memory.len();
        for (index, memory) in memory.iter_mut().enumerate() {
            let a: V = preactivations.load(spacing.of(index, 0));
            let taken = flushed(preactivations.load::<V>(spacing.of(index, 1)).sigmoid());
            let m = V::load(memory);
            *memory = flushed(taken.mul_add(a - m, m)).packet();
            units[parts * index] = *memory;
            if parts == 2 {
                units[2 * index + 1] = preactivations.load::<V>(spacing.of(index, 2)).packet();
            }
        }
    }

    /// Writes the gradient of one row of `preactivations`. `d_memory` is what later rows give this row's `m`, and becomes
    /// what this row and they give the `m` before it.
    fn remember_backward<V>(
        preactivations: Row,
        spacings: [Spacing; 2],
        units: Row,
        d_units: &[Packet],
        d_memory: &mut [Packet],
        target: RowMut,
    ) {
        let parts = d_units.len() / d_memory.len();
        let [spacing, in_target] = spacings;
        let mut target = target;
        for (index, d_memory) in d_memory.iter_mut().enumerate() {
            let a: V = preactivations.load(spacing.of(index, 0));
            let taken = flushed(preactivations.load::<V>(spacing.of(index, 1)).sigmoid());
            let d_m = flushed(V::load(d_memory) + V::load(&d_units[parts * index]));
            let d_a = taken * d_m;
            target.store(in_target.of(index, 0), d_a);
            // (1 − σ(f)) · (a − m[t−1]) is a − m[t], so the row before is not needed.
            target.store(in_target.of(index, 1), d_a * (a - units.load(parts * index)));
            if parts == 2 {
                target.store(in_target.of(index, 2), V::load(&d_units[2 * index + 1]));
            }
            *d_memory = (d_m - d_a).packet();
        }
    }
}
