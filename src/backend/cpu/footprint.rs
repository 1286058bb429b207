//! An estimate of the memory that training takes, from shapes alone.

use super::cores::choose;
use super::plan::goal_of;
use super::row::Format;
use super::simd::{Packet, packets_for};
use super::softmax::chunk_rows;
use crate::backend::{Learn, Options};
use crate::error::Result;
use crate::tape::Network;
use crate::tape::program::{Buffer, FusedOp, Program};
use crate::tensor::Field;

/// The estimate for one precision.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Footprint(Format);

impl Footprint {
    pub fn of(options: &Options) -> Result<Footprint> {
        let (_, format) = choose(options)?;
        Ok(Footprint(format))
    }

    /// Counts values, gradients and momentum, and two packed copies of all but the embedding.
    pub fn parameter_bytes(self, network: &Network) -> usize {
        let Footprint(format) = self;
        let mut words = 0;
        for weights in &network.weights {
            let packed_words = if weights.role.is_multiplied() { format.packed(2) } else { 0 };
            words += (3 + packed_words) * weights.len(Field::Matrix);
        }
        words * size_of::<f32>()
    }

    /// Counts the most buffers that are live at once, with what the LSTMs keep and the softmax's chunk.
    pub fn pass_bytes(self, network: &Network, rows: usize, learn: Option<&Learn>) -> usize {
        let program = Program::new(network, goal_of(learn));
        let mut packets = rows * self.peak_packets_per_row(network, &program);
        if learn.is_some() {
            packets += self.softmax_packets(network, rows);
        }
        packets * size_of::<Packet>()
    }

    fn peak_packets_per_row(self, network: &Network, program: &Program) -> usize {
        let Footprint(format) = self;
        let packets_of = |buffer: Buffer| {
            let shape = program.buffers[buffer];
            format.packed(shape.parts * packets_for(shape.width))
        };
        let mut freed = vec![0; program.fused_ops.len()];
        for (buffer, last_use) in program.last_uses().into_iter().enumerate() {
            freed[last_use] += packets_of(buffer);
        }
        let mut live = 0;
        let mut peak = 0;
        for (fused, freed) in program.fused_ops.iter().zip(freed) {
            live += fused.writes().into_iter().map(packets_of).sum::<usize>();
            live += self.kept_packets_per_row(network, fused);
            peak = peak.max(live);
            live -= freed;
        }
        peak
    }

    /// What `fused` keeps for the backward pass, besides the program's buffers.
    fn kept_packets_per_row(self, network: &Network, fused: &FusedOp) -> usize {
        let Footprint(format) = self;
        match fused {
            FusedOp::Lstm { weights, .. } => {
                // It keeps four gates and the output, and the cell in f32.
                let packets = packets_for(network.weights[weights.recurrent].inputs);
                format.packed(5 * packets) + packets
            }
            FusedOp::Embed { .. }
            | FusedOp::Conv { .. }
            | FusedOp::Pointwise { .. }
            | FusedOp::Softmax { .. }
            | FusedOp::ConvBackward { .. }
            | FusedOp::LstmBackward { .. }
            | FusedOp::PointwiseBackward { .. }
            | FusedOp::EmbedBackward { .. } => 0,
        }
    }

    /// The largest chunk of exponentials, and the gradient of the softmax's input in f32.
    fn softmax_packets(self, network: &Network, rows: usize) -> usize {
        let Footprint(format) = self;
        let softmax = &network.softmax;
        let mut largest_chunk = 0;
        for cluster in softmax.tails.iter().map(|tail| tail.words).chain([softmax.head]) {
            let entries = network.weights[cluster].width;
            let chunk = chunk_rows(entries).min(rows) * format.packed(packets_for(entries));
            largest_chunk = largest_chunk.max(chunk);
        }
        largest_chunk + rows * packets_for(network.widths[softmax.input])
    }
}
