//! Muon's orthogonalisation: fifteen products for each stack of matrices, however many it holds.

use super::planner::{Planner, traffic};
use crate::backend::cuda::abi::{Address, Gemm, IterateArgs, Matrix, MuonArgs, MuonMatrix};
use crate::backend::cuda::cost::Problem;
use crate::backend::cuda::kernels::{Epilogue, Kernel};
use crate::backend::cuda::nccl::Operation;
use crate::backend::cuda::stacks::{Stack, TILE_ROWS};
use crate::backend::cuda::tiles::{MUON_TILES, ProductKind, Tile};
use crate::backend::optimizer::{NEWTON_SCHULZ, NEWTON_SCHULZ_ITERATIONS, SMALLEST_DIRECTION};
use crate::backend::profile::{Pass, Work};

/// The values in one of the squares that `muon.cu` moves.
const SQUARE_VALUES: usize = 32 * 32;
/// A stack with fewer values than this for each SM leaves some idle, and runs beside the others.
const VALUES_TO_FILL_AN_SM: usize = 1 << 17;

impl Planner<'_> {
    /// Replaces each hidden matrix's direction, which lies in its gradient, with its orthogonalised form.
    pub(super) fn orthogonalize_all(&mut self) {
        let stacks = self.context.stacks;
        let share_bytes = stacks.share * Matrix::ELEMENT_BYTES;
        // Each iteration writes the other buffer.
        let buffers = [(); 2].map(|()| self.arena.take(stacks.ranks * share_bytes));
        let results = buffers[NEWTON_SCHULZ_ITERATIONS % 2];
        self.move_matrices("load", stacks.own_matrices.clone(), buffers[0]);

        let enough = self.context.target.sm_count * VALUES_TO_FILL_AN_SM;
        // The largest stack stays on the main branch, so it is planned last.
        for (index, stack) in stacks.own.iter().enumerate().rev() {
            let forks = index > 0 && self.forks(|| stack.members.len() * stack.rows * stack.columns < enough);
            self.aside(forks, |planner| planner.orthogonalize(stack, buffers));
        }
        self.join();
        if self.shape.reduces && share_bytes > 0 {
            self.exchange(results, share_bytes, Operation::GatherBytes).is_awaited = true;
        }
        self.move_matrices("store", 0..stacks.matrices.len(), results);
    }

    fn move_matrices(&mut self, pass: &'static str, which: std::ops::Range<usize>, iterates: Address) {
        let addresses = self.context.addresses;
        let matrices = &self.context.stacks.matrices[which.clone()];
        let values = |matrix: &MuonMatrix| matrix.iterate_rows as usize * matrix.iterate_columns as usize;
        let Some(largest) = matrices.iter().map(values).max() else { return };
        let args = MuonArgs {
            matrices: addresses.muon_matrices + (which.start * size_of::<MuonMatrix>()) as u64,
            matrix_count: matrices.len() as i32,
            directions: addresses.gradients,
            iterates,
            statistics: addresses.statistics,
            smallest_norm: SMALLEST_DIRECTION,
        };
        let blocks = matrices.len() * self.grid(largest / SQUARE_VALUES, 2);
        let moved = |values: usize| values * (size_of::<f32>() + Matrix::ELEMENT_BYTES);
        let unpadded = matrices.iter().map(|matrix| matrix.rows as usize * matrix.row_length as usize).sum();
        let work = traffic(moved(unpadded), moved(matrices.iter().map(values).sum()));
        self.push(Kernel::Muon(pass, args), blocks, None, Pass::Update, work);
    }

    fn orthogonalize(&mut self, stack: &Stack, buffers: [Address; 2]) {
        let rows = stack.members.len() * stack.rows;
        let offset = (stack.first * Matrix::ELEMENT_BYTES) as u64;
        let [mut x, mut next] = buffers.map(|buffer| Matrix::new(buffer + offset, rows, stack.columns));
        let [gram, factor] = [(); 2].map(|()| self.matrix(rows, stack.rows));
        let sum = |scale, addend_scale, addend, result| IterateArgs {
            side: stack.rows as i32,
            scale,
            addend_scale,
            addend,
            result,
        };
        let [a, b, c] = NEWTON_SCHULZ;
        for _ in 0..NEWTON_SCHULZ_ITERATIONS {
            self.multiply_stacks(stack, x, x, Epilogue::MuonSymmetric(sum(1.0, 0.0, Matrix::default(), gram)));
            self.multiply_stacks(stack, gram, gram, Epilogue::MuonSymmetric(sum(c, b, gram, factor)));
            self.multiply_stacks(stack, factor, x, Epilogue::MuonApply(sum(1.0, a, x, next)));
            std::mem::swap(&mut x, &mut next);
        }
        for matrix in [gram, factor] {
            self.release(matrix.data);
        }
    }

    /// A symmetric product is `a · bᵀ`, and the other `a · b`.
    fn multiply_stacks(&mut self, stack: &Stack, a: Matrix, b: Matrix, epilogue: Epilogue) {
        let kind = epilogue.kind();
        let is_symmetric = kind == ProductKind::MuonSymmetric;
        let columns = if is_symmetric { stack.rows } else { stack.columns };
        let depth = a.columns as usize;
        let jobs = |tile: &Tile| {
            let in_row = |row: usize| if is_symmetric { row + TILE_ROWS } else { columns }.div_ceil(tile.columns);
            stack.members.len() * (0..stack.rows).step_by(TILE_ROWS).map(in_row).sum::<usize>()
        };
        let tile = self.stack_tile(|tile| {
            let rows = jobs(tile) * TILE_ROWS;
            Problem { kind, learns: false, rows, columns: tile.columns, results: 1, depth, reductions: 1 }
        });

        let (jobs, sides) = (jobs(tile), stack.members.iter().map(|&id| &self.context.network.weights[id]));
        let needed = sides.map(|weights| {
            let short = weights.outputs().min(weights.row_len());
            let long = weights.outputs().max(weights.row_len());
            // Half of a symmetric result is needed. Only the factor's product does without the long side.
            match epilogue {
                Epilogue::MuonSymmetric(IterateArgs { addend: Matrix { data: 0, .. }, .. }) => short * short * long,
                Epilogue::MuonSymmetric(_) => short * short * short,
                _ => 2 * short * short * long,
            }
        });
        let result_bytes = Matrix::new(0, a.rows as usize, columns).bytes();
        let loaded_bytes = jobs * (TILE_ROWS + tile.columns) * depth * Matrix::ELEMENT_BYTES;
        let work = Work {
            flops: needed.sum::<usize>() as u64,
            issued_flops: 2 * (jobs * TILE_ROWS * tile.columns * depth) as u64,
            ..traffic(a.bytes() + b.bytes() + result_bytes, loaded_bytes + result_bytes)
        };
        let gemm = Gemm { a, b, columns: columns as i32, taps: 1, splits: 1, ..Gemm::default() };
        let blocks = if tile.is_persistent() { self.grid(jobs, 1) } else { jobs };
        self.push(Kernel::Product(tile, gemm, epilogue), blocks, Some(stack.members[0]), Pass::Update, work);
    }

    /// No tuning table knows these products, so the formula picks their tile unless the caller has.
    fn stack_tile(&self, problem: impl Fn(&Tile) -> Problem) -> &'static Tile {
        let target = self.context.target;
        let is_compiled = |tile: &&Tile| MUON_TILES.contains(&tile.name);
        let cycles = |tile: &Tile| problem(tile).estimate(tile, 1).cycles(target.sm_count);
        let cheapest = || target.tiles().filter(is_compiled).min_by(|a, b| cycles(a).total_cmp(&cycles(b)));
        target.forced_tile.filter(is_compiled).or_else(cheapest).expect("every card has the portable tile")
    }
}
