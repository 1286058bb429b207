//! The embedding lookup and its gradient.

use super::planner::{Planner, row_bytes, traffic};
use crate::backend::cuda::abi::{Address, BatchWords, EmbeddingGradientArgs, Matrix, Source, Table};
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::packing::Placement;
use crate::backend::cuda::upload::Count;
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tape::program::{Buffer, Emit};

impl Planner<'_> {
    pub(super) fn embed(&mut self, table: WeightsId, emit: &Emit) {
        let placement = &self.context.packing.placements[table];
        let rows = self.batch_rows();
        // Before scoring, the backend has had all slabs catch up.
        if self.shape.task.learns() && placement.packed.is_none() {
            let kernel = Kernel::EmbeddingCatchUp(self.table_args(placement), self.batch_words(placement));
            let work = traffic(0, 16 * self.most_touched_values(placement));
            self.push(kernel, self.grid(rows.capacity, 16), Some(table), Pass::Update, work);
        }
        let args = self.activate(emit);
        let source = Source {
            tokens: rows.span,
            matrix: Matrix::new(0, placement.rows, placement.columns),
            table: self.table(table, self.context.addresses.values),
            rows: self.uploaded(|upload| upload.inputs, 0),
        };
        let bytes = 4 * placement.columns + args.row_bytes();
        self.pointwise(Kernel::PointwiseForward(source, args), rows, source.matrix, bytes, Some(table), Pass::Forward);
    }

    pub(super) fn embed_backward(&mut self, gradient: Buffer, table: WeightsId) {
        let placement = &self.context.packing.placements[table];
        let table_args = self.table_args(placement);
        let gradient = self.buffers[gradient];
        let tokens = self.layout.tokens;
        // The kernel adds: to a tied softmax's wgrad, or else to what is left once the last batch's gradient has gone.
        let is_tied = self.context.network.softmax.is_tied_to(table);
        if is_tied {
            self.join();
        } else if !self.accumulates() {
            let work = traffic(0, 4 * self.most_touched_values(placement));
            self.push(Kernel::Update("clear", table_args), placement.slabs.len(), Some(table), Pass::Wgrad, work);
        }
        let args = EmbeddingGradientArgs {
            words: self.batch_words(placement),
            gradient,
            table_gradient: self.table(table, self.context.addresses.gradients),
            touched: if is_tied { 0 } else { table_args.touched },
        };
        let read = tokens * row_bytes(&[gradient]);
        let written = 4 * tokens.min(self.context.network.vocab_size) * placement.columns;
        let work = traffic(read + written, read + 2 * written);
        self.push(Kernel::EmbeddingGradient(args), self.grid(self.shape.rows, 16), Some(table), Pass::Wgrad, work);
    }

    /// The matrices of the embedding `table` in one of the f32 arrays.
    fn table(&self, table: WeightsId, array: Address) -> Table {
        let mut found = Table { matrices: [0; _], first_words: [i32::MAX; _] };
        for (index, (id, words)) in self.context.network.tables(table).into_iter().enumerate() {
            found.matrices[index] = array + 4 * self.context.packing.placements[id].matrix as u64;
            found.first_words[index] = words.start as i32;
        }
        found
    }

    fn batch_words(&self, table: &Placement) -> BatchWords {
        BatchWords {
            distinct: self.span(Count::DistinctWords),
            sorted_rows: self.uploaded(|upload| upload.sorted_rows, 0),
            word_starts: self.uploaded(|upload| upload.word_starts, 0),
            inputs: self.uploaded(|upload| upload.inputs, 0),
            words_per_slab: table.rows_per_slab() as i32,
        }
    }
}
