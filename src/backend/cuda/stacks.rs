//! Which rank orthogonalises each of Muon's matrices, and where it lies among the iterates.
//!
//! A rank's matrices of one padded shape lie one below the other as a *stack*, so that each stage of the iteration is
//! one launch for all of them. Every rank has an equal share of one buffer, which a single all-gather then completes.

use std::cmp::Reverse;
use std::ops::Range;

use super::abi::MuonMatrix;
use super::packing::Packing;
use crate::tape::{Network, WeightsId};

/// An iterate's rows are padded to whole tiles, and its columns to whole cache lines.
pub const TILE_ROWS: usize = 128;
const LINE_COLUMNS: usize = 64;

#[derive(Debug)]
pub struct Stack {
    pub members: Vec<WeightsId>,
    /// The padded size of each, which is never taller than it is wide but for that padding.
    pub rows: usize,
    pub columns: usize,
    /// Its first value among the iterates.
    pub first: usize,
}

#[derive(Debug, Default)]
pub struct Stacks {
    /// All ranks' matrices, in the order of the ranks.
    pub matrices: Vec<MuonMatrix>,
    /// This rank's among those, and its stacks.
    pub own_matrices: Range<usize>,
    pub own: Vec<Stack>,
    /// The values in each rank's share of the iterates.
    pub share: usize,
    pub ranks: usize,
}

impl Stacks {
    pub fn new(network: &Network, packing: &Packing, own_rank: usize, ranks: usize) -> Stacks {
        let shape = |id: WeightsId| {
            let (short, long) = packing.placements[id].sides();
            (short.next_multiple_of(TILE_ROWS), long.next_multiple_of(LINE_COLUMNS))
        };
        let values = |id| shape(id).0 * shape(id).1;
        let work = |id| shape(id).0 * values(id);

        // The largest matrix that is left goes to the rank with the least work so far.
        let mut hidden: Vec<WeightsId> =
            (0..network.weights.len()).filter(|&id| !network.weights[id].is_table).collect();
        hidden.sort_by_key(|&id| Reverse((work(id), shape(id))));
        let mut by_rank = vec![(0, Vec::new()); ranks];
        for id in hidden {
            let (load, members) = by_rank.iter_mut().min_by_key(|(load, _)| *load).expect("there is a rank");
            *load += work(id);
            members.push(id);
        }

        let shares = by_rank.iter().map(|(_, members)| members.iter().copied().map(values).sum());
        let mut stacks = Stacks { share: shares.max().unwrap_or(0), ranks, ..Stacks::default() };
        for (rank, (_, members)) in by_rank.iter().enumerate() {
            if rank == own_rank {
                stacks.own_matrices = stacks.matrices.len()..stacks.matrices.len() + members.len();
            }
            let mut first = rank * stacks.share;
            for alike in members.chunk_by(|&a, &b| shape(a) == shape(b)) {
                let (rows, columns) = shape(alike[0]);
                if rank == own_rank {
                    stacks.own.push(Stack { members: alike.to_vec(), rows, columns, first });
                }
                for placement in alike.iter().map(|&id| &packing.placements[id]) {
                    stacks.matrices.push(MuonMatrix {
                        direction: placement.matrix as i64,
                        iterate: first as i64,
                        rows: placement.rows as i32,
                        row_length: placement.row_len() as i32,
                        iterate_rows: rows as i32,
                        iterate_columns: columns as i32,
                        first_slab: placement.slabs.start as i32,
                        slab_count: placement.slabs.len() as i32,
                    });
                    first += rows * columns;
                }
            }
        }
        stacks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Preset;

    #[test]
    fn ranks_share_the_work_out_and_no_iterates_overlap() {
        let preset = Preset::named("wikitext-103").unwrap();
        let network = preset.config().network(preset.vocab_size()).unwrap();
        let packing = Packing::new(&network);
        let work = |stacks: &Stacks| -> usize {
            stacks.own.iter().map(|stack| stack.members.len() * stack.rows * stack.rows * stack.columns).sum()
        };
        let alone = Stacks::new(&network, &packing, 0, 1);
        let shared = (0..8).map(|rank| Stacks::new(&network, &packing, rank, 8)).collect::<Vec<_>>();
        assert_eq!(shared.iter().map(work).sum::<usize>(), work(&alone));
        assert!(shared.iter().all(|stacks| 7 * work(stacks) < work(&alone)));
        assert_eq!(shared[0].matrices.len(), alone.matrices.len());
        for pair in shared[0].matrices.windows(2) {
            assert!(pair[0].iterate + i64::from(pair[0].iterate_rows * pair[0].iterate_columns) <= pair[1].iterate);
        }
    }
}
