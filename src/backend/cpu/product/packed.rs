//! The copies of a matrix that products read, with the normalisation folded in and the taps mixed for their algorithm.
//!
//! Products see a matrix's outputs as *columns*, in which the parts take turns packet by packet: 16 values, their 16
//! gates, the next 16 values. So whatever one channel's gate or cell needs is in the same block.

use std::ops::Range;
use std::sync::Arc;

use super::arithmetic::{Arithmetic, SumLayout};
use super::columns::{MOST_PANELS, Terms};
use super::encode::encode_row;
use super::gemm::{Panels, panel_stride};
use super::scratch::Scratch;
use super::toom_cook::{Algorithm, MAX_POINTS, mix_rows};
use super::transpose::finish_panel;
use crate::backend::cpu::cores::Cores;
use crate::backend::cpu::memory::{Memory, Meter, pairs, span};
use crate::backend::cpu::reduce::inverse_norm;
use crate::backend::cpu::row::{Format, Row};
use crate::backend::cpu::simd::{Isa, LANES, Packet, packets_for};
use crate::error::Result;
use crate::tensor::Weights;

/// How many packets of columns the outputs of `weights` take.
pub fn output_packets(weights: &Weights) -> usize {
    weights.parts * packets_for(weights.width)
}

/// The outputs in one packet of columns.
pub fn outputs_in(weights: &Weights, packet: usize) -> Range<usize> {
    let Weights { parts, width, .. } = *weights;
    let channel = packet / parts * LANES;
    let part = packet % parts;
    span(part * width + channel, LANES.min(width - channel))
}

/// The output in one column, or `None` for padding.
pub fn output_at(weights: &Weights, column: usize) -> Option<usize> {
    outputs_in(weights, column / LANES).nth(column % LANES)
}

/// The parameters that are packed, in row order, from `first_output` on. Fields that the weights lack may be empty.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub weights: &'a Weights,
    pub first_output: usize,
    pub matrix: &'a [f32],
    pub gains: &'a [f32],
    pub biases: &'a [f32],
}

impl<'a> Source<'a> {
    fn row(&self, output: usize) -> &'a [f32] {
        let row_len = self.weights.row_len();
        &self.matrix[span((output - self.first_output) * row_len, row_len)]
    }

    fn taps(&self, output: usize) -> impl DoubleEndedIterator<Item = &'a [f32]> + use<'a> {
        self.row(output).chunks_exact(self.weights.inputs)
    }
}

/// Which product a copy serves.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The copy is `[packet of columns][product][input]`, and then the columns' biases and their normalising factors.
    Forward,
    /// The copy is `[packet of inputs][product][column]`, with the taps reversed.
    Backward,
}

pub struct Packed {
    memory: Memory,
    count: usize,
    algorithm: Algorithm,
    sum: SumLayout,
    is_biased: bool,
    /// Whether it holds the parameters' present values.
    pub is_current: bool,
}

impl Packed {
    pub fn new(
        cores: &Cores,
        meter: &Arc<Meter>,
        weights: &Weights,
        algorithm: Algorithm,
        direction: Direction,
    ) -> Result<Packed> {
        let (count, sum) = Packed::shape(&cores.isa, cores.arithmetic, weights, direction);
        let memory = Memory::new(meter, Packed::packets(&cores.isa, cores.arithmetic, weights, algorithm, direction))?;
        let is_biased = weights.biased && direction == Direction::Forward;
        Ok(Packed { memory, count, algorithm, sum, is_biased, is_current: false })
    }

    /// The number of panels, and what each sums over.
    fn shape(isa: &Isa, arithmetic: Arithmetic, weights: &Weights, direction: Direction) -> (usize, SumLayout) {
        let columns = output_packets(weights);
        match direction {
            Direction::Forward => (columns, SumLayout::new(isa, arithmetic, weights.inputs)),
            Direction::Backward => {
                let terms = (columns - 1) * LANES + outputs_in(weights, columns - 1).len();
                (packets_for(weights.inputs), SumLayout::new(isa, arithmetic, terms))
            }
        }
    }

    /// The memory that a copy takes.
    pub fn packets(
        isa: &Isa,
        arithmetic: Arithmetic,
        weights: &Weights,
        algorithm: Algorithm,
        direction: Direction,
    ) -> usize {
        let (count, sum) = Packed::shape(isa, arithmetic, weights, direction);
        let has_column_values = direction == Direction::Forward && (weights.biased || weights.normalized);
        count * (panel_stride(algorithm, &sum) + if has_column_values { 2 } else { 0 })
    }

    fn stride(&self) -> usize {
        panel_stride(self.algorithm, &self.sum)
    }

    fn biases(&self) -> Range<usize> {
        span(self.count * self.stride(), self.count)
    }

    fn factors(&self) -> Range<usize> {
        span(self.biases().end, self.count)
    }

    pub fn panels(&self) -> Panels<'_> {
        let Packed { count, algorithm, sum, .. } = *self;
        let packets = self.memory.packets(0..count * self.stride());
        let bias = self.is_biased.then(|| self.memory.packets(self.biases()));
        Panels { packets, count, stride: self.stride(), algorithm, sum, bias }
    }

    /// Some packets of one product's part of a panel.
    ///
    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[expect(clippy::mut_from_ref)]
    unsafe fn part_mut(&self, panel: usize, product: usize, packets: &Range<usize>) -> &mut [Packet] {
        let first = panel * self.stride() + product * self.sum.panel_packets() + packets.start;
        // SAFETY: the caller's promise.
        unsafe { self.memory.packets_mut(span(first, packets.len())) }
    }

    /// Fills a forward copy, on all threads.
    pub fn pack_forward(&mut self, cores: &Cores, source: Source) {
        cores.pool.split(self.count, LANES * source.weights.row_len(), &|packets, scratch| {
            for packet in packets {
                // SAFETY: `self` is borrowed exclusively, and tasks have different packets.
                unsafe { self.pack_columns(&cores.isa, source, packet, scratch) };
            }
        });
        self.is_current = true;
    }

    /// Fills the panel of one packet of columns in a forward copy.
    ///
    /// # Safety
    /// Nothing else may use that panel meanwhile.
    pub unsafe fn pack_columns(&self, isa: &Isa, source: Source, packet: usize, scratch: &mut [Packet]) {
        let Scratch { mixed, words, .. } = Scratch::of(scratch);
        let arithmetic = self.sum.arithmetic;
        let outputs = outputs_in(source.weights, packet);
        let mut factors = [1.0; LANES];
        if source.weights.normalized {
            for (factor, output) in factors.iter_mut().zip(outputs.clone()) {
                *factor = source.gains[output - source.first_output] * inverse_norm(isa, source.row(output));
            }
            // SAFETY: these factors belong to the panel.
            unsafe { self.memory.packets_mut(span(self.factors().start + packet, 1))[0] = factors };
        }
        if self.is_biased {
            // SAFETY: and so do these biases.
            let biases = unsafe { self.memory.floats_mut(span((self.biases().start + packet) * LANES, outputs.len())) };
            biases.copy_from_slice(&source.biases[span(outputs.start - source.first_output, outputs.len())]);
        }

        for (first, mix) in self.algorithm.mixes(|form| &form.weights) {
            for stretch in self.sum.stretches() {
                // Each output's words become a row of 16 × 16 squares, which are then turned on their side.
                let square_packets = stretch.step_packets().len() * LANES;
                let values = stretch.term_packets();
                let mut scales = [[0.0; LANES]; MAX_POINTS];
                if outputs.len() < LANES {
                    words[..mix.outputs * square_packets].fill([0.0; LANES]);
                }
                for (column, output) in outputs.clone().enumerate() {
                    let mut taps: [&[f32]; MAX_POINTS] = [&[]; _];
                    for (tap, weights) in taps.iter_mut().zip(source.taps(output).skip(first)) {
                        *tap = weights;
                    }
                    mix_rows(isa, mix, &taps, values.clone(), factors[column], mixed);
                    for (point, values) in mixed.chunks(values.len()).take(mix.outputs).enumerate() {
                        let target = &mut words[point * square_packets + column..];
                        let scaling = encode_row(isa, arithmetic, isa.weight_bytes, Row::of(values), target, LANES);
                        scales[point][column] = scaling.scale;
                    }
                }
                for (point, squares) in words.chunks(square_packets).take(mix.outputs).enumerate() {
                    // SAFETY: the caller's promise.
                    let panel = unsafe { self.part_mut(packet, first + point, &stretch.in_panel) };
                    finish_panel(isa, squares, scales[point], stretch.steps.len(), panel);
                }
            }
        }
    }

    /// Fills a backward copy, on all threads. Normalised weights take their factors from a current `forward` one.
    pub fn pack_backward(&mut self, cores: &Cores, source: Source, forward: Option<&Packed>) {
        let weights = source.weights;
        let forward = weights.normalized.then(|| forward.expect("the forward copy is packed first"));
        let factors = forward.map(|forward| forward.memory.packets(forward.factors()).as_flattened());
        let groups = self.count.div_ceil(MOST_PANELS);
        cores.pool.run(self.sum.stretches().len() * groups, &|task, scratch| {
            let mixed = Scratch::of(scratch).mixed;
            let stretch = self.sum.stretch(task / groups);
            let first_panel = task % groups * MOST_PANELS;
            let panels = first_panel..self.count.min(first_panel + MOST_PANELS);
            let mut sources = Vec::with_capacity(stretch.terms.len() * weights.taps);
            for column in stretch.terms.clone() {
                match output_at(weights, column) {
                    Some(output) => sources.extend(source.taps(output).rev()),
                    None => sources.resize(sources.len() + weights.taps, cores.zeros().words),
                }
            }
            let starts: Vec<usize> = (0..sources.len()).step_by(weights.taps).collect();
            let scales = factors.map(|factors| &factors[stretch.terms.clone()]);
            for (first, mix) in self.algorithm.mixes(|form| &form.weights) {
                let sources = &sources[first..];
                let terms = Terms { sources, format: Format::F32, starts: &starts, count: starts.len(), mix, scales };
                // SAFETY: `self` is borrowed exclusively, and tasks have different stretches or panels.
                let part = |(panel, product)| unsafe { self.part_mut(panel, product, &stretch.in_panel) };
                let parts = pairs(panels.clone(), span(first, mix.outputs)).map(part);
                terms.encode(&cores.isa, self.sum.arithmetic, panels.clone(), mixed, parts);
            }
        });
        self.is_current = true;
    }
}
