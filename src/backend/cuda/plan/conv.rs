//! A convolution's forward pass, with its history if there are states; and the epilogues that run alone.

use super::planner::{Planner, Rows, row_bytes, traffic};
use crate::backend::cuda::abi::{ActivateArgs, Address, BackpropArgs, CarryArgs, Matrix, Source, Table};
use crate::backend::cuda::kernels::{Epilogue, Kernel};
use crate::backend::cuda::layout::History;
use crate::backend::cuda::upload::Count;
use crate::backend::profile::Pass;
use crate::tape::program::{Buffer, Emit};
use crate::tape::{Gate, WeightsId};

impl Planner<'_> {
    pub(super) fn conv(&mut self, input: Buffer, weights: WeightsId, gate: Gate, keep: Option<Buffer>, emit: &Emit) {
        let input = self.with_history(self.buffers[input], weights);
        let args = ActivateArgs { gate: gate.into(), preactivations: self.optional(keep), ..self.activate(emit) };
        self.launch_forward(weights, self.batch_rows(), input, Epilogue::Activate(args));
    }

    /// Puts each segment's state where the product will find it, and saves the new one. Returns what to multiply.
    fn with_history(&mut self, input: Matrix, weights: WeightsId) -> Matrix {
        let history = self.context.network.weights[weights].taps - 1;
        let offset = self.context.states.offsets[weights];
        match self.shape.history {
            History::Gaps if history > 0 => {
                let starts = self.uploaded(|upload| upload.segment_starts, 0);
                let ends = self.uploaded(|upload| upload.segment_ends, 0);
                self.carry_rows(input, offset, history, starts, ends);
                input
            }
            History::Windows if history > 0 => {
                let row_len = self.operand(weights).columns;
                let data = self.scratch_matrix(self.shape.rows, row_len as usize).data;
                let window = Matrix { data, columns: row_len, pitch: row_len, ..input };
                let args = CarryArgs { window, ..self.carry_args(input, offset, history) };
                let blocks = (self.shape.segments * row_len as usize).div_ceil(1024);
                let bytes = 3 * row_bytes(&[window]);
                let work = traffic(0, self.layout.starts.len() * bytes);
                self.push(Kernel::CarryWindow(args), self.grid(blocks, 8), Some(weights), Pass::Forward, work);
                window
            }
            History::Zeros | History::Gaps | History::Windows => input,
        }
    }

    /// Loads `history` rows of each old state to end at `load_ends`, then saves those that end at `save_ends`. Either
    /// may be null.
    pub(super) fn carry_rows(
        &mut self,
        matrix: Matrix,
        offset: usize,
        history: usize,
        load_ends: Address,
        save_ends: Address,
    ) {
        let args = CarryArgs { load_ends, save_ends, ..self.carry_args(matrix, offset, history) };
        let copies = [load_ends, save_ends].iter().filter(|&&ends| ends != 0).count();
        let work = traffic(0, 2 * copies * self.layout.starts.len() * history * row_bytes(&[matrix]));
        self.push(Kernel::CarryRows(args), self.grid(self.shape.segments, 8), None, Pass::Forward, work);
    }

    fn carry_args(&self, matrix: Matrix, offset: usize, history: usize) -> CarryArgs {
        let segments = self.span(Count::Segments);
        let states = self.uploaded(|upload| upload.states, 0);
        CarryArgs { segments, states, offset: offset as i32, history: history as i32, matrix, ..CarryArgs::default() }
    }

    /// Applies `args` to `matrix`, whose rows are taken through the table `lookup` unless that is null.
    pub(super) fn pointwise_forward(&mut self, rows: Rows, matrix: Matrix, lookup: Address, args: ActivateArgs) {
        let source = Source { tokens: rows.span, matrix, table: Table::default(), rows: lookup };
        let bytes = row_bytes(&[matrix]) + args.row_bytes();
        self.pointwise(Kernel::PointwiseForward(source, args), rows, matrix, bytes, None, Pass::Forward);
    }

    pub(super) fn pointwise_backward(&mut self, matrix: Matrix, lookup: Address, args: BackpropArgs) {
        let rows = self.batch_rows();
        let source = Source { tokens: rows.span, matrix, table: Table::default(), rows: lookup };
        let bytes = row_bytes(&[matrix]) + args.row_bytes();
        self.pointwise(Kernel::PointwiseBackward(source, args), rows, matrix, bytes, None, Pass::Dgrad);
    }

    pub(super) fn pointwise(
        &mut self,
        kernel: Kernel,
        rows: Rows,
        source: Matrix,
        row_bytes: usize,
        layer: Option<WeightsId>,
        pass: Pass,
    ) {
        // Each of a block's four warps takes 16 × 64.
        let strips = rows.capacity.div_ceil(16) * (source.columns as usize).div_ceil(64);
        let grid = self.grid(strips.div_ceil(4), 20);
        let work = traffic(rows.tokens * row_bytes, rows.live * row_bytes);
        self.push(kernel, grid, layer, pass, work);
    }
}
