//! The launches that end a backward pass, and those that bring the parameters up to date outside a plan.

use super::planner::{Planner, traffic};
use crate::backend::Optimizer;
use crate::backend::cuda::abi::{Address, BatchWords, Matrix, Slab, UpdateArgs};
use crate::backend::cuda::kernels::{Kernel, Launch};
use crate::backend::cuda::packing::{Packing, Placement};
use crate::backend::cuda::parameters::{Addresses, MOST_MISSED_UPDATES};
use crate::backend::profile::{Pass, Work};
use crate::tensor::Field;

fn store_args(packing: &Packing, addresses: Addresses) -> UpdateArgs {
    let Addresses { values, packed, slabs, gradients, momentum, squares, touched, statistics, updates, .. } = addresses;
    let slab_count = packing.slabs.len() as i32;
    UpdateArgs {
        slabs,
        slab_count,
        values,
        gradients,
        momentum,
        squares,
        packed,
        touched,
        statistics,
        updates,
        missed: addresses.missed,
        history: addresses.history,
        history_length: MOST_MISSED_UPDATES as i32,
        settings: 0,
        report: 0,
    }
}

/// Makes the bf16 copy after the host has written parameters.
pub fn pack_launch(packing: &Packing, addresses: Addresses) -> Launch {
    Launch::alone(Kernel::Update("pack", store_args(packing, addresses)), packing.slabs.len())
}

/// Makes up for every update that a slab of an embedding has missed.
pub fn catch_up_launch(packing: &Packing, addresses: Addresses) -> Launch {
    Launch::alone(Kernel::EmbeddingCatchUp(store_args(packing, addresses), BatchWords::default()), packing.slabs.len())
}

impl Planner<'_> {
    pub(super) fn update_args(&self) -> UpdateArgs {
        let store = store_args(self.context.packing, self.context.addresses);
        // Other ranks' words would have to catch up too, and all ranks together leave few slabs alone.
        let missed = if self.shape.reduces { 0 } else { store.missed };
        UpdateArgs { settings: self.settings(), report: self.io.result, missed, ..store }
    }

    /// The same for a kernel that takes only the slabs of one embedding.
    pub(super) fn table_args(&self, table: &Placement) -> UpdateArgs {
        let all = store_args(self.context.packing, self.context.addresses);
        let skip = |array: Address, entry_bytes: usize| array + (table.slabs.start * entry_bytes) as u64;
        UpdateArgs {
            slabs: skip(all.slabs, size_of::<Slab>()),
            touched: skip(all.touched, size_of::<u32>()),
            missed: skip(all.missed, size_of::<u32>()),
            ..all
        }
    }

    /// How much of an embedding's gradient is in flagged slabs, if no two tokens share one.
    pub(super) fn most_touched_values(&self, table: &Placement) -> usize {
        (self.layout.tokens * table.rows_per_slab()).min(table.rows) * table.columns
    }

    /// Ends a backward pass: with the update, or by keeping its loss for the next pass.
    pub(super) fn end_pass(&mut self, update: Option<Optimizer>) {
        self.join();
        let args = self.update_args();
        if self.accumulates() {
            self.push(Kernel::Update("add_loss", args), 1, None, Pass::Update, Work::default());
        }
        if self.shape.reduces {
            self.reduce_flags_and_loss();
        }
        if let Some(optimizer) = update {
            self.update(optimizer);
        } else {
            self.push(Kernel::Update("keep_loss", args), 1, None, Pass::Update, Work::default());
        }
    }

    fn update(&mut self, optimizer: Optimizer) {
        let network = self.context.network;
        let mut directions = Work::default();
        let mut norms = Work::default();
        let mut step = Work::default();
        for (id, (weights, placement)) in network.weights.iter().zip(&self.context.packing.placements).enumerate() {
            // The true values are needed, and the padded ones are issued.
            let mut values = weights.len(Field::Matrix);
            let mut padded_values = placement.rows * placement.row_len();
            let packed_bytes = if weights.is_multiplied { Matrix::ELEMENT_BYTES } else { 0 };
            if weights.has_sparse_gradient {
                values = values.min(self.layout.tokens * weights.inputs);
                padded_values = self.most_touched_values(placement);
            }
            // Every sweep also reads the gradient.
            let sweep = |bytes: usize| traffic((4 + bytes) * values, (4 + bytes) * padded_values);
            norms += sweep(if weights.normalized { 4 } else { 0 });
            // The values, and each array that the optimiser keeps, are read and written.
            if optimizer.orthogonalizes(network, id) {
                directions += sweep(16);
                step += sweep(8 + packed_bytes);
            } else {
                step += sweep(if optimizer.uses_adamw() { 24 } else { 16 } + packed_bytes);
            }
        }
        let args = self.update_args();
        let slabs = self.context.packing.slabs.len();
        self.push(Kernel::Update("norms", args), slabs, None, Pass::Update, norms);
        self.push(Kernel::Update("clip", args), 1, None, Pass::Update, traffic(0, 8 * slabs));
        let pass = match optimizer {
            Optimizer::Nesterov => "step",
            Optimizer::AdamW => "adamw",
            Optimizer::Muon => {
                self.push(Kernel::Update("directions", args), slabs, None, Pass::Update, directions);
                self.orthogonalize_all();
                "muon"
            }
        };
        self.push(Kernel::Update(pass, args), slabs, None, Pass::Update, step);
    }
}
