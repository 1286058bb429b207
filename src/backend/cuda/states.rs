//! States stay on the device, in slots of a pool. A batch names its segments' slots by address, so the pool can grow
//! without disturbing a graph.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::abi::{Address, Matrix, padded};
use super::driver::{Memory, Stream};
use crate::backend::Carried;
use crate::error::Result;
use crate::tape::Network;

const CHUNK_BYTES: usize = 1 << 20;

/// Where things are within a state, in bytes. The softmax's input comes first.
#[derive(Debug)]
pub struct StateLayout {
    /// For each of the network's weights, where the rows start that it carries, one after another.
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl StateLayout {
    pub fn new(network: &Network) -> StateLayout {
        let mut bytes = padded(network.widths[network.softmax.input]) * Matrix::ELEMENT_BYTES;
        let mut offsets = vec![0; network.weights.len()];
        for carry in network.carries() {
            if offsets[carry.owner] == 0 {
                offsets[carry.owner] = bytes;
            }
            let element_bytes = if carry.is_running_sum { size_of::<f32>() } else { Matrix::ELEMENT_BYTES };
            bytes += carry.rows * padded(carry.width) * element_bytes;
        }
        StateLayout { offsets, bytes }
    }
}

pub struct StatePool {
    stream: Arc<Stream>,
    slot_bytes: usize,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    chunks: Vec<Memory>,
    free: Vec<Address>,
}

/// Its slot is free once it is dropped. Work that still reads it is ahead, on the one stream, of any that reuses it.
struct PooledState {
    address: Address,
    pool: Arc<StatePool>,
}

impl StatePool {
    pub fn new(stream: Arc<Stream>, slot_bytes: usize) -> Arc<StatePool> {
        Arc::new(StatePool { stream, slot_bytes, slots: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>) -> Result<Carried> {
        let mut slots = self.lock();
        if slots.free.is_empty() {
            let count = CHUNK_BYTES.div_ceil(self.slot_bytes);
            let chunk = self.stream.allocate(count * self.slot_bytes, "keeping more states")?;
            slots.free.extend((0..count).map(|index| chunk.address() + (index * self.slot_bytes) as u64));
            slots.chunks.push(chunk);
        }
        let address = slots.free.pop().expect("just refilled");
        Ok(Arc::new(PooledState { address, pool: self.clone() }))
    }

    pub fn bytes(&self) -> usize {
        self.lock().chunks.iter().map(|chunk| chunk.bytes).sum()
    }

    fn lock(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn address_of(state: &Carried) -> Address {
    state.downcast_ref::<PooledState>().expect("a state goes back to the backend that made it").address
}

impl Drop for PooledState {
    fn drop(&mut self) {
        self.pool.lock().free.push(self.address);
    }
}
