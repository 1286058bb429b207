//! The launch of a fused bottleneck block.

use super::planner::{Planner, row_bytes};
use crate::backend::cuda::abi::{ActivateArgs, BottleneckArgs, padded};
use crate::backend::cuda::blocks::{Block, Fusion};
use crate::backend::cuda::driver::Grid;
use crate::backend::cuda::kernels::Kernel;
use crate::backend::profile::{Pass, Work};
use crate::tensor::Field;

impl Planner<'_> {
    pub(super) fn bottleneck(&mut self, block: &Block, fusion: Fusion) {
        let [narrow, middle, widen] = &block.layers;
        let input = self.buffers[narrow.input];
        let rows = self.batch_rows();
        let layers = [narrow, middle, widen].map(|layer| layer.weights);
        let [narrow_bias, middle_bias, widen_bias] = layers.map(|id| self.bias(id, self.context.addresses.values));
        let operands = layers.map(|id| self.operand(id));
        let weights = layers.map(|id| &self.context.network.weights[id]);
        let args = BottleneckArgs {
            tokens: rows.span,
            input_columns: input.columns,
            output_columns: padded(weights[2].width) as i32,
            taps: weights[1].taps as i32,
            narrow_gate: narrow.gate.into(),
            middle_gate: middle.gate.into(),
            narrow_bias,
            middle_bias,
            widen_bias,
            widen: ActivateArgs { gate: widen.gate.into(), ..self.activate(&widen.emit) },
        };

        let tiles = |rows: usize| fusion.tile_count(rows, weights[1].taps);
        let values: usize = weights.iter().map(|weights| weights.len(Field::Matrix)).sum();
        let mut padded_values = 0;
        for operand in operands {
            let outputs = (operand.rows as usize).next_multiple_of(128);
            let depth = (operand.columns as usize).next_multiple_of(64);
            padded_values += outputs * depth;
        }
        let cluster = block.cluster_blocks(self.context.network);
        let (grid, input_reads) = match fusion {
            // The narrow layer reads the input once for every 256 of its outputs.
            Fusion::Tiles => (self.grid(tiles(rows.capacity), 1).into(), operands[0].rows as usize / 256),
            Fusion::Clusters => (Grid { blocks: tiles(rows.capacity) * cluster, cluster }, cluster),
        };
        let input_bytes = fusion.tile_rows() * row_bytes(&[input]) * input_reads;
        // A skip that is the input counts once.
        let other_input = if args.widen.skip.data == input.data { 0 } else { 2 * weights[0].inputs };
        let bytes_per_tile = 2 * padded_values + input_bytes;
        let work = Work {
            flops: 2 * (rows.tokens * values) as u64,
            issued_flops: 2 * (tiles(rows.live) * fusion.tile_rows() * padded_values) as u64,
            bytes: (2 * values + rows.tokens * (other_input + args.widen.row_bytes())) as u64,
            issued_bytes: (tiles(rows.live) * bytes_per_tile + rows.live * args.widen.row_bytes()) as u64,
        };
        let kernel = Kernel::Bottleneck(fusion, args, [input, operands[0], operands[1], operands[2]]);
        self.push(kernel, grid, Some(narrow.weights), Pass::Forward, work);
    }
}
