//! An estimate of the memory that training takes, from shapes alone.

use super::cores::choose;
use super::plan::goal_of;
use super::product::arithmetic::Arithmetic;
use super::product::packed::{Direction, Packed};
use super::product::toom_cook::Algorithm;
use super::simd::{Isa, Packet, packets_for};
use super::softmax::chunk_rows;
use crate::backend::{Learn, MAX_BATCH_ROWS, Optimizer, Options, Store};
use crate::error::Result;
use crate::tape::program::{Buffer, Core, Program};
use crate::tape::{Network, Op};
use crate::tensor::{Field, Weights};

/// The estimate for one precision.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Footprint {
    isa: Isa,
    arithmetic: Arithmetic,
}

impl Footprint {
    pub fn of(options: &Options) -> Result<Footprint> {
        let (isa, arithmetic) = choose(options)?;
        Ok(Footprint { isa, arithmetic })
    }

    /// Counts values, gradients, what `optimizer` keeps and works in, and the packed copies that training and validation take.
    pub fn parameter_bytes(self, network: &Network, optimizer: Optimizer) -> usize {
        let mut packets = 0;
        let mut largest_direction = 0;
        for (id, weights) in network.weights.iter().enumerate() {
            let matrix = packets_for(weights.len(Field::Matrix));
            packets += (3 + usize::from(optimizer.keeps(Store::Squares, network, id, Field::Matrix))) * matrix;
            if optimizer.orthogonalizes(network, id) {
                largest_direction = largest_direction.max(matrix);
            }
            if weights.is_multiplied {
                let copy =
                    |algorithm, direction| Packed::packets(&self.isa, self.arithmetic, weights, algorithm, direction);
                let training = self.algorithm(weights);
                packets += copy(training, Direction::Forward) + copy(training, Direction::Backward);
                if training.toom_cook().is_some() {
                    packets += copy(Algorithm::direct(weights), Direction::Forward);
                }
            }
        }
        // Muon has a direction on its side in f32. Its iterate, two squares and the operands' encodings are no larger.
        packets += largest_direction + 5 * self.arithmetic.storage().packed(largest_direction);
        packets * size_of::<Packet>()
    }

    /// The algorithm for a large batch, which is the one that takes more memory.
    fn algorithm(self, weights: &Weights) -> Algorithm {
        Algorithm::for_training(weights, self.arithmetic, std::iter::once(MAX_BATCH_ROWS))
    }

    /// The widest operand that a convolution or an LSTM encodes.
    fn operand_packets_per_row(self, network: &Network) -> usize {
        let encoded = |weights: &Weights| {
            let algorithm = self.algorithm(weights);
            let packets = packets_for(weights.inputs.max(weights.outputs())).div_ceil(self.arithmetic.per_word());
            match algorithm {
                Algorithm::Direct { .. } if !self.arithmetic.is_scaled() => 0,
                Algorithm::Direct { .. } => packets,
                Algorithm::ToomCook(_) => packets * algorithm.products() / algorithm.outputs(),
            }
        };
        let layers = network.ops.iter().flat_map(Op::products).map(|id| &network.weights[id]);
        layers.map(encoded).max().unwrap_or(0)
    }

    /// Counts the most buffers that are live at once, with what scans and LSTMs keep and the softmax's chunk.
    pub fn pass_bytes(self, network: &Network, rows: usize, learn: Option<&Learn>) -> usize {
        let program = Program::new(network, goal_of(learn));
        let mut packets = rows * (self.peak_packets_per_row(network, &program) + self.operand_packets_per_row(network));
        if learn.is_some() {
            packets += self.softmax_packets(network, rows);
        }
        packets * size_of::<Packet>()
    }

    fn peak_packets_per_row(self, network: &Network, program: &Program) -> usize {
        let format = self.arithmetic.storage();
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
            live += fused.forward().map_or(0, |forward| self.kept_packets_per_row(network, forward.core));
            peak = peak.max(live);
            live -= freed;
        }
        peak
    }

    /// What `core` keeps for the backward pass, besides the program's buffers.
    fn kept_packets_per_row(self, network: &Network, core: Core) -> usize {
        let format = self.arithmetic.storage();
        match core {
            Core::Lstm { weights, .. } => {
                // It keeps four gates and the output, and the cell in f32.
                let packets = packets_for(network.weights[weights.recurrent].inputs);
                format.packed(5 * packets) + packets
            }
            Core::Scan { weights, gate, .. } => gate.parts() * packets_for(network.weights[weights].width),
            Core::Embed { .. } | Core::Conv { .. } | Core::Pointwise { .. } => 0,
        }
    }

    /// The largest chunk of exponentials with its encoding, and the gradient of the softmax's input in f32.
    fn softmax_packets(self, network: &Network, rows: usize) -> usize {
        let format = self.arithmetic.storage();
        let softmax = &network.softmax;
        let mut largest_chunk = 0;
        for cluster in softmax.tails.iter().map(|tail| tail.words).chain([softmax.head]) {
            let entries = network.weights[cluster].width;
            let chunk = chunk_rows(entries).min(rows) * format.packed(packets_for(entries));
            largest_chunk = largest_chunk.max(chunk);
        }
        if self.arithmetic.is_scaled() {
            largest_chunk += largest_chunk / self.arithmetic.per_word();
        }
        largest_chunk + rows * packets_for(network.widths[softmax.input])
    }
}
