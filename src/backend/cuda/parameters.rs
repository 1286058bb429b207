//! The parameter store on the device.

use std::sync::Arc;

use super::abi::{Address, Matrix, Slab, Span};
use super::driver::{Memory, Stream};
use super::packing::{Packing, Placement};
use super::tiles::{TICKETS, WIDEST_TILE};
use crate::backend::{Optimizer, Store};
use crate::error::Result;
use crate::tape::{MAX_TAILS, WeightsId};
use crate::tensor::{Field, Weights};

/// The most launches that run side by side: the softmax's head and every tail.
pub const BRANCHES: usize = 1 + MAX_TAILS;

/// What outlives a batch. The arrays that only training needs are null until it starts.
#[derive(Clone, Copy, Debug, Default)]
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
    /// This is null until an optimiser uses AdamW.
    pub squares: Address,
    /// The rows of each matrix that Muon iterates on, and a row of zeros. They are null until it runs.
    pub muon_spans: Address,
    pub muon_zeros: Address,
}

pub struct Parameters {
    stream: Arc<Stream>,
    pub packing: Packing,
    pub addresses: Addresses,
    memory: Vec<Memory>,
    /// Whether the host has written values since the bf16 copy was made.
    pub stale: bool,
}

/// The sizes of `values`, `packed`, `slabs` and `tickets`.
pub fn scoring_bytes(packing: &Packing) -> [usize; 4] {
    let slabs = packing.slabs.len() * size_of::<Slab>();
    // A product reads a whole tile of its bias, even if that is the last of the values.
    let values = packing.values + WIDEST_TILE;
    [4 * values, Matrix::ELEMENT_BYTES * packing.packed_values, slabs, 4 * BRANCHES * TICKETS]
}

/// The sizes of `gradients`, `momentum`, `touched`, `statistics` and `updates`. The last of the statistics carries the
/// loss between passes.
fn gradient_bytes(packing: &Packing) -> [usize; 5] {
    [4 * packing.values, 4 * packing.values, 4 * packing.slabs.len(), 8 * (packing.slabs.len() + 1), 8]
}

/// The sizes of `muon_spans` and `muon_zeros`.
fn muon_bytes(packing: &Packing) -> [usize; 2] {
    let longest_row = packing.placements.iter().map(|placement| placement.sides().0).max().unwrap_or(0);
    [packing.placements.len() * size_of::<Span>(), Matrix::ELEMENT_BYTES * longest_row]
}

/// What training with `optimizer` adds to the store.
pub fn training_bytes(packing: &Packing, optimizer: Optimizer) -> usize {
    let squares = if optimizer.uses_adamw() { 4 * packing.values } else { 0 };
    let muon = if optimizer == Optimizer::Muon { muon_bytes(packing).iter().sum() } else { 0 };
    gradient_bytes(packing).iter().sum::<usize>() + squares + muon
}

impl Parameters {
    pub fn new(stream: Arc<Stream>, packing: Packing) -> Result<Parameters> {
        let mut store =
            Parameters { stream, packing, addresses: Addresses::default(), memory: Vec::new(), stale: false };
        let [values, packed, slabs, tickets] = store.allocate(scoring_bytes(&store.packing), "the model")?;
        store.addresses = Addresses { values, packed, slabs, tickets, ..store.addresses };
        store.stream.upload(slabs, &store.packing.slabs)?;
        Ok(store)
    }

    /// Allocates what gradients need, and what `optimizer` does.
    pub fn prepare_to_train(&mut self, optimizer: Optimizer) -> Result<()> {
        const PURPOSE: &str = "the optimiser";
        if self.addresses.gradients == 0 {
            let [gradients, momentum, touched, statistics, updates] =
                self.allocate(gradient_bytes(&self.packing), PURPOSE)?;
            self.addresses = Addresses { gradients, momentum, touched, statistics, updates, ..self.addresses };
        }
        if optimizer.uses_adamw() && self.addresses.squares == 0 {
            [self.addresses.squares] = self.allocate([4 * self.packing.values], PURPOSE)?;
        }
        if optimizer == Optimizer::Muon && self.addresses.muon_spans == 0 {
            let [muon_spans, muon_zeros] = self.allocate(muon_bytes(&self.packing), PURPOSE)?;
            let span = |placement: &Placement| Span { first: 0, count: placement.sides().0 as i32 };
            self.stream.upload(muon_spans, &self.packing.placements.iter().map(span).collect::<Vec<_>>())?;
            self.addresses = Addresses { muon_spans, muon_zeros, ..self.addresses };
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
