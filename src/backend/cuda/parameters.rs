//! The parameter store on the device.

use std::sync::Arc;

use super::abi::{Address, Matrix, Slab};
use super::driver::{Memory, Stream};
use super::packing::Packing;
use super::tiles::{TICKETS, WIDEST_TILE};
use crate::backend::Store;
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

/// The sizes of `gradients`, `momentum`, `touched` and `statistics`, whose last entry carries the loss between passes.
pub fn training_bytes(packing: &Packing) -> [usize; 4] {
    [4 * packing.values, 4 * packing.values, 4 * packing.slabs.len(), 8 * (packing.slabs.len() + 1)]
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

    pub fn prepare_to_train(&mut self) -> Result<()> {
        if self.addresses.gradients == 0 {
            let [gradients, momentum, touched, statistics] =
                self.allocate(training_bytes(&self.packing), "the optimiser")?;
            self.addresses = Addresses { gradients, momentum, touched, statistics, ..self.addresses };
        }
        Ok(())
    }

    fn allocate(&mut self, sizes: [usize; 4], purpose: &str) -> Result<[Address; 4]> {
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
        if store != Store::Values {
            self.prepare_to_train()?;
        }
        let array = match store {
            Store::Values => self.addresses.values,
            Store::Gradients => self.addresses.gradients,
            Store::Momentum => self.addresses.momentum,
        };
        let range = self.packing.placements[id].range(field);
        Ok((array + 4 * range.start as u64, range.len()))
    }
}
