//! The adaptive and the full softmax, one cluster at a time over the rows that have a target in it.
//!
//! The product's epilogue reduces each *group* of logits to its maximum and its sum of exponentials, so scoring stores
//! no logits. Learning keeps the exponentials of a chunk of rows, and rescales them to the logits' gradient.

use super::exponentials::{GROUP, GROUP_PACKETS, exponentiate, log_sum, to_gradient};
use super::memory::{Matrix, span};
use super::parameters::ParameterSet;
use super::pass::{Context, Execution};
use super::pointwise::add_floats;
use super::product::weight_gradient::Outer;
use super::product::windows::Windows;
use super::row::{Format, Row};
use super::simd::{Isa, LANES, Packet, packets_for};
use super::state;
use crate::backend::Carried;
use crate::backend::profile::Pass;
use crate::data::NO_TARGET;
use crate::error::Result;
use crate::tape::program::{Backprop, Buffer};

/// How many rows of `floats` floats to hold at once: what stays in the last-level cache, but enough to pay for
/// streaming the weights, as long as that stays under a fixed limit.
pub(super) fn chunk_rows(floats: usize) -> usize {
    const CACHED_FLOATS: usize = 1 << 20;
    const EFFICIENT_ROWS: usize = 256;
    const MOST_FLOATS: usize = 1 << 26;
    let wanted = (CACHED_FLOATS / floats).max(EFFICIENT_ROWS);
    wanted.min(MOST_FLOATS / floats).max(1)
}

/// A row of the batch, and which of a cluster's entries it should predict.
#[derive(Clone, Copy)]
struct Pick {
    row: usize,
    entry: usize,
    /// The index of its target among the batch's.
    target: usize,
}

/// Where a cluster puts the gradient of each pick's input.
#[derive(Clone, Copy)]
enum InputGradient<'a> {
    WrittenByRow(&'a Matrix<'a>),
    /// The matrix is in f32.
    AddedByRow(&'a Matrix<'a>),
    WrittenByPick(&'a Matrix<'a>),
}

impl InputGradient<'_> {
    /// # Safety
    /// Nothing else may use that part of the pick's row meanwhile.
    unsafe fn put(self, isa: &Isa, index: usize, pick: Pick, first: usize, d: &[Packet]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                InputGradient::WrittenByRow(target) => target.write(isa, pick.row, first, d),
                InputGradient::AddedByRow(target) => {
                    add_floats(isa, target.part_mut(pick.row, span(first, d.len())).words, d.as_flattened())
                }
                InputGradient::WrittenByPick(target) => target.write(isa, index, first, d),
            }
        }
    }
}

impl Execution<'_> {
    pub fn softmax(&self, input: Buffer, backprop: Option<&Backprop>) -> Result<Vec<f32>> {
        let Context { network, cores, arena, parameter_sets, layout, .. } = self.context;
        let softmax = &network.softmax;
        let x = self.buffer(input);
        self.carry(layout.output(), &|last| x.row(last));

        let mut head = Vec::new();
        let mut tails = vec![Vec::new(); softmax.tails.len()];
        for (row, &word) in self.batch.targets.iter().enumerate() {
            if word == NO_TARGET {
                continue;
            }
            let mut pick = Pick { row, entry: word as usize, target: head.len() };
            if let Some(tail) = softmax.tail_of(word) {
                tails[tail].push(Pick { entry: pick.entry - softmax.tails[tail].ids.start, ..pick });
                // The head predicts the tail's class in place of the word.
                pick.entry = softmax.head_words + tail;
            }
            head.push(pick);
        }
        let mut logprobs = vec![0.0; head.len()];
        let d_x = backprop.map(|_| self.matrix(x.packets, Format::F32)).transpose()?;
        // The head writes the gradient of every row that has a target, so only the others need clearing.
        if let Some(d_x) = &d_x {
            for row in (0..self.batch.rows()).filter(|&row| self.batch.targets[row] == NO_TARGET) {
                // SAFETY: no job is running.
                let unused = unsafe { d_x.part_mut(row, 0..x.packets) };
                unused.words.fill(0.0);
            }
        }
        let head_gradient = d_x.as_ref().map(InputGradient::WrittenByRow);
        let head_input = |pick: usize| x.row(head[pick].row);
        self.cluster(&parameter_sets[softmax.head], &head, &head_input, head_gradient, &mut logprobs)?;

        for (tail, picks) in softmax.tails.iter().zip(&tails) {
            if picks.is_empty() && backprop.is_none() {
                continue;
            }
            let words = &parameter_sets[tail.words];
            let d_x = d_x.as_ref().map(InputGradient::AddedByRow);
            let Some(projection) = tail.projection.map(|id| &parameter_sets[id]) else {
                self.cluster(words, picks, &|pick| x.row(picks[pick].row), d_x, &mut logprobs)?;
                continue;
            };
            let input = &Windows::of_rows(picks.iter().map(|pick| x.row(pick.row)));
            let name = &projection.weights.name;
            let narrow = || arena.matrix(picks.len(), projection.output_packets(), cores.format);
            let projected = narrow()?;
            let d_projected = backprop.map(|_| narrow()).transpose()?;
            self.context.try_timed("softmax_projection", name, Pass::Forward, || {
                // SAFETY: an epilogue has its part of the row to itself.
                let store =
                    |pick, first, sums: &mut [Packet]| unsafe { projected.write(&cores.isa, pick, first, sums) };
                self.context.forward(projection, input, 1, &store)
            })?;
            let gradient = d_projected.as_ref().map(InputGradient::WrittenByPick);
            self.cluster(words, picks, &|pick| projected.row(pick), gradient, &mut logprobs)?;

            let (Some(d_x), Some(d_projected)) = (d_x, &d_projected) else { continue };
            let gradient = &Windows::of_matrix(d_projected);
            self.context.try_timed("softmax_projection", name, Pass::Wgrad, || {
                self.context.weight_gradient(projection, &Outer { gradient, input }, self.accumulates())
            })?;
            self.context.try_timed("softmax_projection", name, Pass::Dgrad, || {
                self.context.input_gradient(projection, gradient, &|pick, first, d| {
                    // SAFETY: an epilogue has its part of the row to itself, and picks have different rows.
                    unsafe { d_x.put(&cores.isa, pick, picks[pick], first, d) };
                })
            })?;
        }
        if let (Some(d_x), Some(backprop)) = (&d_x, backprop) {
            self.pointwise_backward(d_x, self.width(input), backprop);
        }
        Ok(logprobs)
    }

    /// Adds each pick's log-probability to `logprobs`. With `d_input`, it also computes the gradients.
    fn cluster<'r>(
        &self,
        parameters: &ParameterSet,
        picks: &[Pick],
        input: &dyn Fn(usize) -> Row<'r>,
        d_input: Option<InputGradient>,
        logprobs: &mut [f32],
    ) -> Result<()> {
        let Context { cores, arena, .. } = self.context;
        let isa = &cores.isa;
        let name = &parameters.weights.name;
        let entries = parameters.weights.width;
        // A row's summary is each group's maximum and sum, then the picked logit.
        let logit_at = 2 * entries.div_ceil(GROUP);
        let most_rows = chunk_rows(if d_input.is_some() { entries } else { logit_at + 1 });
        // Learning visits even an empty cluster once, to clear its gradients.
        let fewest_chunks = usize::from(d_input.is_some());
        let chunks = picks.len().div_ceil(most_rows).max(fewest_chunks);
        let rows = picks.len().div_ceil(chunks.max(1));
        let summaries = arena.matrix(rows, packets_for(logit_at + 1), Format::F32)?;
        let kept = d_input.map(|_| arena.matrix(rows, parameters.output_packets(), cores.format)).transpose()?;
        let loss_scale = self.learn.map_or(0.0, |learn| learn.loss_scale);

        for chunk in 0..chunks {
            let start = chunk * picks.len() / chunks;
            let end = (chunk + 1) * picks.len() / chunks;
            let picks = &picks[start..end];
            let input = &Windows::of_rows((start..end).map(input));
            self.context.try_timed("softmax", name, Pass::Forward, || {
                let mut work = self.context.forward(parameters, input, GROUP_PACKETS, &|pick, first, logits| {
                    let column = first * LANES;
                    let group = first / GROUP_PACKETS;
                    let entry_in_group = picks[pick].entry.checked_sub(column);
                    let logit = entry_in_group.and_then(|at| logits.as_flattened().get(at));
                    // SAFETY: an epilogue has its group of the row to itself, and only one group holds the pick.
                    unsafe {
                        if let Some(&logit) = logit {
                            summaries.floats_mut(pick, span(logit_at, 1))[0] = logit;
                        }
                        let summary = exponentiate(isa, cores.arithmetic, logits, entries - column);
                        summaries.floats_mut(pick, span(2 * group, 2)).copy_from_slice(&summary);
                        if let Some(kept) = &kept {
                            kept.write(isa, pick, first, logits);
                        }
                    }
                })?;
                let mut results = vec![0.0; picks.len()];
                let floats = if kept.is_some() { entries } else { LANES * logit_at };
                cores.pool.split_mut(&mut results, 1, floats, &|first, results| {
                    for (pick, result) in (first..).zip(results) {
                        let summary = summaries.row(pick).words;
                        let (groups, _) = summary[..logit_at].as_chunks();
                        let total = log_sum(isa, groups);
                        *result = (f64::from(summary[logit_at]) - total) as f32;
                        if let Some(kept) = &kept {
                            // SAFETY: tasks have different picks.
                            let row = unsafe { kept.part_mut(pick, 0..kept.packets) };
                            let scale = loss_scale * self.loss_weights.get(picks[pick].row).unwrap_or(&1.0);
                            // The target's p − 1 comes from its log-probability, since it cancels when the model is
                            // sure.
                            let picked = (picks[pick].entry, result.exp_m1() * scale);
                            to_gradient(isa, row, groups, total, scale, picked);
                        }
                    }
                });
                for (pick, result) in picks.iter().zip(results) {
                    logprobs[pick.target] += result;
                }
                if kept.is_none() {
                    let unstored = self.context.buffer_traffic(picks.len() * (entries - 1)).bytes;
                    work.bytes -= unstored;
                    work.issued_bytes -= unstored;
                }
                Ok(work)
            })?;

            let (Some(kept), Some(d_input)) = (&kept, d_input) else { continue };
            let gradient = &Windows::of_rows((0..picks.len()).map(|pick| kept.row(pick)));
            self.context.try_timed("softmax", name, Pass::Dgrad, || {
                self.context.input_gradient(parameters, gradient, &|pick, first, d| {
                    // SAFETY: an epilogue has its part of the row to itself, and picks have different rows.
                    unsafe { d_input.put(isa, start + pick, picks[pick], first, d) };
                })
            })?;
            self.context.try_timed("softmax", name, Pass::Wgrad, || {
                self.context.weight_gradient(parameters, &Outer { gradient, input }, chunk > 0 || self.accumulates())
            })?;
        }
        Ok(())
    }
}

/// See [`Backend::cluster_logprobs`](crate::backend::Backend::cluster_logprobs).
pub(super) fn cluster_logprobs(context: &Context, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>> {
    let Context { network, cores, arena, parameter_sets, layout, .. } = *context;
    let apply = |parameters: &ParameterSet, input: &Windows, format| {
        let output = arena.matrix(states.len(), parameters.output_packets(), format)?;
        // SAFETY: an epilogue has its part of the row to itself.
        let store = |row, first, sums: &mut [Packet]| unsafe { output.write(&cores.isa, row, first, sums) };
        context.forward(parameters, input, 1, &store)?;
        Result::<_>::Ok(output)
    };
    let last_rows = Windows::of_rows(states.iter().map(|state| layout.output().of(state::open(state))));
    let tail = tail.map(|index| &network.softmax.tails[index]);
    let projection = tail.and_then(|tail| tail.projection);
    let projected = projection.map(|id| apply(&parameter_sets[id], &last_rows, cores.format)).transpose()?;
    let parameters = &parameter_sets[tail.map_or(network.softmax.head, |tail| tail.words)];
    let logits = apply(parameters, &projected.as_ref().map_or(last_rows, Windows::of_matrix), Format::F32)?;
    let entries = parameters.weights.width;
    let mut logprobs = vec![0.0; states.len() * entries];
    cores.pool.split_mut(&mut logprobs, entries, entries, &|first, rows| {
        for (row, logprobs) in (first..).zip(rows.chunks_mut(entries)) {
            let summarize = |(group, packets): (usize, &[Packet])| {
                let copy = &mut [[0.0; LANES]; GROUP_PACKETS][..packets.len()];
                copy.copy_from_slice(packets);
                exponentiate(&cores.isa, cores.arithmetic, copy, entries - group * GROUP)
            };
            let logits = logits.row(row).words;
            let (packets, _) = logits.as_chunks();
            let groups: Vec<_> = packets.chunks(GROUP_PACKETS).enumerate().map(summarize).collect();
            let total = log_sum(&cores.isa, &groups);
            for (logprob, &logit) in logprobs.iter_mut().zip(logits) {
                *logprob = (f64::from(logit) - total) as f32;
            }
        }
    });
    Ok(logprobs)
}
