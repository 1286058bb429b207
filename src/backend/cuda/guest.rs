//! Runs operations as a guest of another framework: on its stream, and in a workspace that it has allocated.
//!
//! The workspace holds the packed matrices, the gradients, the counters and biases, and then each plan's arena.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::abi::{Address, Matrix};
use super::arena::Arena;
use super::device::Gpu;
use super::driver;
use super::kernels::Kernels;
use super::packing::Packing;
use super::parameters::Addresses;
use super::plan::{Context, NOWHERE, Plan, Stretch, plan_operation};
use super::stacks::Stacks;
use super::states::StateLayout;
use super::tiles::{TICKETS, WIDEST_TILE};
use crate::backend::Options;
use crate::backend::operation::{Call, Kind, Operation};
use crate::error::Result;
use crate::tape::Network;

/// A softmax takes so many logits at a time. Each stretch after the first reads and writes the words' gradient again.
const MOST_LOGITS: usize = 1 << 27;
/// A stretch has whole tiles, and no more rows than one block sorts in a few microseconds.
const STRETCH_ROWS: Range<usize> = 128..1 << 14;

/// Where an operation's parameters lie.
#[derive(Debug)]
pub(crate) struct OperationPlacement {
    packing: Packing,
    states: StateLayout,
    /// The biases come first, since they are the only values that are held in f32.
    bias_values: usize,
}

impl OperationPlacement {
    fn new(network: &Network) -> OperationPlacement {
        let mut packing = Packing::new(network);
        let mut bias_values = 0;
        for placement in &mut packing.placements {
            if let Some(bias) = &mut placement.bias {
                *bias = bias_values;
                bias_values += placement.rows.next_multiple_of(WIDEST_TILE);
            }
        }
        packing.placements.iter_mut().for_each(|placement| placement.matrix += bias_values);
        packing.values += bias_values;
        OperationPlacement { packing, states: StateLayout::new(network), bias_values }
    }
}

/// A device with the kernels that have been loaded on it.
pub(crate) struct Guest {
    pub(super) gpu: Gpu,
    pub(super) kernels: Kernels,
    pub most_logits: usize,
}

/// The plans of one call.
struct Plans {
    stretches: Vec<Plan>,
    /// The memory that starts at zero: the counters, the biases and the first upload.
    cleared: Range<Address>,
    workspace_bytes: usize,
}

impl Guest {
    pub fn open(index: usize, options: &Options) -> Result<Guest> {
        let gpu = Gpu::open(index, options)?;
        Ok(Guest { kernels: Kernels::new(gpu.stream.clone()), gpu, most_logits: MOST_LOGITS })
    }

    /// Hands `work` the process's guest on a device. It is never dropped, since that would wait for the device.
    pub fn with<T>(index: usize, work: impl FnOnce(&mut Guest) -> Result<T>) -> Result<T> {
        static GUESTS: Mutex<BTreeMap<usize, Guest>> = Mutex::new(BTreeMap::new());
        driver::unnoticed(|| match GUESTS.lock().unwrap_or_else(PoisonError::into_inner).entry(index) {
            Entry::Occupied(known) => work(known.into_mut()),
            Entry::Vacant(new) => work(new.insert(Guest::open(index, &Options::default())?)),
        })
    }

    pub fn workspace_bytes(&self, operation: &Operation, call: &Call) -> usize {
        self.plans(operation, call, NOWHERE).workspace_bytes
    }

    /// # Safety
    /// As for [`Operation::enqueue`].
    pub unsafe fn enqueue(
        &mut self,
        operation: &Operation,
        call: &Call,
        stream: u64,
        workspace: Address,
    ) -> Result<()> {
        self.gpu.stream.bind()?;
        // SAFETY: the caller's promise.
        let stream = unsafe { self.gpu.stream.borrowed(stream) };
        let Plans { stretches, cleared, .. } = self.plans(operation, call, workspace);
        stream.clear(cleared)?;
        for plan in &stretches {
            // No launch may overlap the one before: it could read parameters or an upload that are still being written.
            self.kernels.prepare(&plan.launches)?.iter().try_for_each(|ready| ready.enqueue(&stream, false))?;
        }
        Ok(())
    }

    fn plans(&self, operation: &Operation, call: &Call, workspace: Address) -> Plans {
        let network = &operation.network;
        let OperationPlacement { packing, states, bias_values } =
            operation.placement.get_or_init(|| OperationPlacement::new(network));
        let mut store = Arena::new(workspace);
        let addresses = Addresses {
            packed: store.take(Matrix::ELEMENT_BYTES * packing.packed_values),
            gradients: store.take(if call.learns() { 4 * packing.values } else { 0 }),
            tickets: store.take(4 * TICKETS),
            values: store.take(4 * (bias_values + WIDEST_TILE)),
            ..Addresses::default()
        };
        let arena = workspace + store.bytes() as u64;
        let target = &self.gpu.target;
        let stacks = &Stacks::default();
        let context =
            Context { network, packing, states, target, stacks, addresses, mailbox: None, lists_candidates: false };

        let rows = match operation.kind {
            Kind::Convolution(_) | Kind::Scan(_) => call.tokens,
            Kind::Softmax => {
                let most = (self.most_logits / network.vocab_size).clamp(STRETCH_ROWS.start, STRETCH_ROWS.end);
                call.tokens.div_ceil(call.tokens.div_ceil(most)).next_multiple_of(STRETCH_ROWS.start)
            }
        };
        let plan = |first: usize| {
            let tokens = &(first..call.tokens.min(first + rows));
            plan_operation(context, Stretch { operation, call, tokens }, arena)
        };
        let stretches: Vec<Plan> = (0..call.tokens).step_by(rows).map(plan).collect();
        Plans {
            cleared: addresses.tickets..arena + stretches[0].io.upload.bytes as u64,
            workspace_bytes: store.bytes() + stretches.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0),
            stretches,
        }
    }
}
