//! The parameter store on the device.

use std::sync::Arc;

use super::abi::{Address, Matrix, MuonMatrix, Settings, Slab};
use super::driver::{Memory, Stream};
use super::packing::Packing;
use super::stacks::Stacks;
use super::tiles::{TICKETS, WIDEST_TILE};
use crate::backend::{Optimizer, Store};
use crate::error::Result;
use crate::ranks::Team;
use crate::tape::{MAX_TAILS, Network, WeightsId};
use crate::tensor::{Field, Weights};

/// The most launches that run side by side: the softmax's head and every tail.
pub const BRANCHES: usize = 1 + MAX_TAILS;

/// After this many updates, all slabs of an embedding catch up with those that they have missed.
pub const MOST_MISSED_UPDATES: usize = 16;

/// What outlives a batch. The arrays that only training needs are null until it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Addresses {
    pub values: Address,
    pub packed: Address,
    pub slabs: Address,
    /// Each branch's counters for split reductions, which are zero between launches.
    pub tickets: Address,
    pub gradients: Address,
    pub momentum: Address,
    pub touched: Address,
    pub statistics: Address,
    /// The number of updates that have been applied.
    pub updates: Address,
    pub missed: Address,
    pub history: Address,
    /// This is null until an optimiser uses AdamW.
    pub squares: Address,
    /// This is null until Muon runs.
    pub muon_matrices: Address,
}

pub struct Parameters {
    stream: Arc<Stream>,
    pub packing: Packing,
    pub stacks: Stacks,
    pub addresses: Addresses,
    memory: Vec<Memory>,
    /// Whether the host has written values since the bf16 copy was made.
    pub stale: bool,
    /// How many updates have been started since all slabs caught up.
    pub lag: usize,
}

/// The sizes of `values`, `packed`, `slabs` and `tickets`.
pub fn scoring_bytes(packing: &Packing) -> [usize; 4] {
    let slabs = packing.slabs.len() * size_of::<Slab>();
    // A product reads a whole tile of its bias, even if that is the last of the values.
    let values = packing.values + WIDEST_TILE;
    [4 * values, Matrix::ELEMENT_BYTES * packing.packed_values, slabs, 4 * BRANCHES * TICKETS]
}

/// The sizes of `gradients`, `momentum`, `touched`, `missed`, `statistics`, `updates` and `history`. The last of the
/// statistics carries the loss between passes.
fn gradient_bytes(packing: &Packing) -> [usize; 7] {
    let [values, slabs] = [packing.values, packing.slabs.len()];
    [4 * values, 4 * values, 4 * slabs, 4 * slabs, 8 * (slabs + 1), 8, MOST_MISSED_UPDATES * size_of::<Settings>()]
}

/// What training with `optimizer` adds to the store.
pub fn training_bytes(packing: &Packing, optimizer: Optimizer) -> usize {
    let squares = if optimizer.uses_adamw() { 4 * packing.values } else { 0 };
    let muon = if optimizer == Optimizer::Muon { packing.placements.len() * size_of::<MuonMatrix>() } else { 0 };
    gradient_bytes(packing).iter().sum::<usize>() + squares + muon
}

impl Parameters {
    pub fn new(stream: Arc<Stream>, network: &Network) -> Result<Parameters> {
        let packing = Packing::new(network);
        let stacks = Stacks::new(network, &packing, 0, 1);
        let addresses = Addresses::default();
        let mut store = Parameters { stream, packing, stacks, addresses, memory: Vec::new(), stale: false, lag: 0 };
        let [values, packed, slabs, tickets] = store.allocate(scoring_bytes(&store.packing), "the model")?;
        store.addresses = Addresses { values, packed, slabs, tickets, ..store.addresses };
        store.stream.upload(slabs, &store.packing.slabs)?;
        Ok(store)
    }

    /// From now on, this rank orthogonalises only its share of Muon's matrices.
    pub fn share_out(&mut self, network: &Network, team: &Team) {
        self.stacks = Stacks::new(network, &self.packing, team.rank, team.size);
        self.addresses.muon_matrices = 0;
    }

    /// Allocates what gradients need, and what `optimizer` does.
    pub fn prepare_to_train(&mut self, optimizer: Optimizer) -> Result<()> {
        const PURPOSE: &str = "the optimiser";
        if self.addresses.gradients == 0 {
            let [gradients, momentum, touched, missed, statistics, updates, history] =
                self.allocate(gradient_bytes(&self.packing), PURPOSE)?;
            self.addresses =
                Addresses { gradients, momentum, touched, missed, statistics, updates, history, ..self.addresses };
        }
        if optimizer.uses_adamw() && self.addresses.squares == 0 {
            [self.addresses.squares] = self.allocate([4 * self.packing.values], PURPOSE)?;
        }
        if optimizer == Optimizer::Muon && self.addresses.muon_matrices == 0 {
            [self.addresses.muon_matrices] = self.allocate([size_of_val(&*self.stacks.matrices)], PURPOSE)?;
            self.stream.upload(self.addresses.muon_matrices, &self.stacks.matrices)?;
        }
        Ok(())
    }

    pub fn set_updates(&mut self, updates: u64) -> Result<()> {
        self.prepare_to_train(Optimizer::Nesterov)?;
        self.stream.upload(self.addresses.updates, &[updates])
    }

    fn allocate<const N: usize>(&mut self, sizes: [usize; N], purpose: &str) -> Result<[Address; N]> {
        let arrays =
            sizes.iter().map(|&bytes| self.stream.allocate_zeros(bytes, purpose)).collect::<Result<Vec<_>>>()?;
        let addresses = std::array::from_fn(|index| arrays[index].address());
        self.memory.extend(arrays);
        Ok(addresses)
    }

    pub fn bytes(&self) -> usize {
        self.memory.iter().map(|memory| memory.bytes).sum()
    }

    pub fn read(&mut self, store: Store, id: WeightsId, weights: &Weights, field: Field) -> Result<Vec<f32>> {
        let (address, len) = self.locate(store, id, field)?;
        let padded = self.stream.download::<f32>(address, len)?;
        let mut values = Vec::with_capacity(weights.len(field));
        for run in self.packing.placements[id].runs(weights, field) {
            values.extend_from_slice(&padded[run]);
        }
        Ok(values)
    }

    pub fn write(
        &mut self,
        store: Store,
        id: WeightsId,
        weights: &Weights,
        field: Field,
        mut values: &[f32],
    ) -> Result<()> {
        let (address, len) = self.locate(store, id, field)?;
        let mut padded = vec![0.0; len];
        for run in self.packing.placements[id].runs(weights, field) {
            let next = values.split_off(..run.len()).expect("the engine checks lengths");
            padded[run].copy_from_slice(next);
        }
        if store == Store::Values {
            self.stale = true;
        }
        self.stream.upload(address, &padded)
    }

    fn locate(&mut self, store: Store, id: WeightsId, field: Field) -> Result<(Address, usize)> {
        match store {
            Store::Values => {}
            Store::Gradients | Store::Momentum => self.prepare_to_train(Optimizer::Nesterov)?,
            Store::Squares => self.prepare_to_train(Optimizer::AdamW)?,
        }
        let array = match store {
            Store::Values => self.addresses.values,
            Store::Gradients => self.addresses.gradients,
            Store::Momentum => self.addresses.momentum,
            Store::Squares => self.addresses.squares,
        };
        let range = self.packing.placements[id].range(field);
        Ok((array + 4 * range.start as u64, range.len()))
    }
}
