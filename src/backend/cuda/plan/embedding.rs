//! The embedding lookup and its gradient.

use super::planner::{Planner, row_bytes, traffic};
use crate::backend::cuda::abi::{EmbeddingGradientArgs, Matrix, Source, UpdateArgs};
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::upload::Count;
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tape::program::{Buffer, Emit};

impl Planner<'_> {
    pub(super) fn embed(&mut self, table: WeightsId, emit: &Emit) {
        let placement = &self.context.packing.placements[table];
        let rows = self.batch_rows();
        let args = self.activate(emit);
        let source = Source {
            tokens: rows.span,
            matrix: Matrix::new(0, placement.rows, placement.columns),
            table: self.context.addresses.values + 4 * placement.matrix as u64,
            rows: self.uploaded(|upload| upload.inputs, 0),
        };
        let bytes = 4 * placement.columns + args.row_bytes();
        self.pointwise(Kernel::PointwiseForward(source, args), rows, source.matrix, bytes, Some(table), Pass::Forward);
    }

    pub(super) fn embed_backward(&mut self, gradient: Buffer, table: WeightsId) {
        let placement = &self.context.packing.placements[table];
        let all = self.update_args();
        let touched = all.touched + 4 * placement.slabs.start as u64;
        let gradient = self.buffers[gradient];
        let tokens = self.layout.tokens;
        // The kernel adds, so the last batch's gradient must go first. A tied softmax has already replaced it.
        if !self.accumulates() && !self.context.network.softmax.is_tied_to(table) {
            let slabs = all.slabs + size_of_val(&self.context.packing.slabs[..placement.slabs.start]) as u64;
            let kernel = Kernel::Update("clear", UpdateArgs { slabs, touched, ..all });
            let work = traffic(0, 4 * self.most_touched_values(placement));
            self.push(kernel, placement.slabs.len(), Some(table), Pass::Wgrad, work);
        }
        let args = EmbeddingGradientArgs {
            words: self.span(Count::DistinctWords),
            sorted_rows: self.uploaded(|upload| upload.sorted_rows, 0),
            word_starts: self.uploaded(|upload| upload.word_starts, 0),
            inputs: self.uploaded(|upload| upload.inputs, 0),
            gradient,
            table_gradient: self.matrix_gradient(table),
            touched,
            words_per_slab: placement.rows_per_slab() as i32,
        };
        let read = tokens * row_bytes(&[gradient]);
        let written = 4 * tokens.min(placement.rows) * placement.columns;
        let work = traffic(read + written, read + 2 * written);
        self.push(Kernel::EmbeddingGradient(args), self.grid(self.shape.rows, 16), Some(table), Pass::Wgrad, work);
    }
}
