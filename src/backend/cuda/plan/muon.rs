//! Muon's orthogonalisation, as launches of the layers' own products.
//!
//! Their epilogues give `(product + addend) · scale`. With `s = c / b`, an iteration is three of those:
//!
//! ```text
//! gram   = (X·Xᵀ + 0) · s                      which is s·A
//! factor = (gram·gram + gram) · b / (a·s)      which is (b·A + c·A·A) / a
//! X      = (factor·X + X) · a
//! ```

use super::planner::{Planner, Rows, gradient_into, store_into, traffic};
use crate::backend::cuda::abi::{ActivateArgs, BackpropArgs, Matrix, MuonArgs, Span};
use crate::backend::cuda::kernels::{Epilogue, Kernel};
use crate::backend::cuda::parameters::BRANCHES;
use crate::backend::optimizer::{NEWTON_SCHULZ, NEWTON_SCHULZ_ITERATIONS, SMALLEST_DIRECTION};
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tensor::Field;

/// The side of the squares that `muon.cu` moves.
const SIDE: usize = 32;

impl Planner<'_> {
    /// Replaces each hidden matrix's direction, which lies in its gradient, with its orthogonalised form.
    pub(super) fn orthogonalize_all(&mut self) {
        let network = self.context.network;
        let mut hidden: Vec<WeightsId> = (0..network.weights.len()).filter(|&id| !network.is_table(id)).collect();
        // One matrix's products are too small to fill a card, so those of about one size run side by side.
        hidden.sort_by_key(|&id| self.context.packing.placements[id].sides());
        let forks = self.forks(|| true);
        for group in hidden.chunks(BRANCHES) {
            for (index, &weights) in group.iter().enumerate() {
                self.aside(forks && index + 1 < group.len(), |planner| planner.orthogonalize(weights));
            }
            self.join();
        }
    }

    fn orthogonalize(&mut self, weights: WeightsId) {
        let addresses = self.context.addresses;
        let placement = &self.context.packing.placements[weights];
        let (short, long) = placement.sides();
        let [mut x, mut next, gram, factor] = [long, long, short, short].map(|width| self.matrix(short, width));
        let args = MuonArgs {
            direction: self.matrix_gradient(weights),
            rows: placement.rows as i32,
            row_length: placement.row_len() as i32,
            iterate: x,
            statistics: addresses.statistics + 8 * placement.slabs.start as u64,
            slab_count: placement.slabs.len() as i32,
            smallest_norm: SMALLEST_DIRECTION,
        };
        let grid = self.grid(short / SIDE * (long / SIDE), 4);
        let moving = traffic(6 * self.context.network.weights[weights].len(Field::Matrix), 6 * short * long);
        self.push(Kernel::Muon("load", args), grid, Some(weights), Pass::Update, moving);

        let span = addresses.muon_spans + (weights * size_of::<Span>()) as u64;
        let rows = Rows { span, capacity: short, typical: short, live: short, tokens: short };
        // Every row of this one is the same row of zeros. Without an addend, the epilogue would not scale.
        let zeros = Matrix { data: addresses.muon_zeros, pitch: 0, ..gram };
        let [a, b, c] = NEWTON_SCHULZ;
        let s = c / b;
        for _ in 0..NEWTON_SCHULZ_ITERATIONS {
            let to_gram = ActivateArgs { skip: zeros, scale: s, ..store_into(gram) };
            self.multiply_for_update(weights, rows, x, x, Epilogue::Activate(to_gram));
            let to_factor = ActivateArgs { skip: gram, scale: b / (a * s), ..store_into(factor) };
            self.multiply_for_update(weights, rows, gram, gram, Epilogue::Activate(to_factor));
            let to_next = BackpropArgs { addend: x, scale: a, ..gradient_into(next) };
            self.multiply_for_update(weights, rows, factor, x, Epilogue::Backprop(to_next));
            std::mem::swap(&mut x, &mut next);
        }
        self.push(Kernel::Muon("store", MuonArgs { iterate: x, ..args }), grid, Some(weights), Pass::Update, moving);
        for matrix in [x, next, gram, factor] {
            self.release(matrix.data);
        }
    }
}
