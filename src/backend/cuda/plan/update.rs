//! The launches that end a backward pass, and the one that makes the bf16 copy after the host has written parameters.

use super::planner::{Planner, traffic};
use crate::backend::Optimizer;
use crate::backend::cuda::abi::UpdateArgs;
use crate::backend::cuda::kernels::{Kernel, Launch};
use crate::backend::cuda::packing::{Packing, Placement};
use crate::backend::cuda::parameters::Addresses;
use crate::backend::profile::{KernelTime, Pass, Work};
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
        settings: 0,
        report: 0,
    }
}

pub fn pack_launch(packing: &Packing, addresses: Addresses) -> Launch {
    let kernel = Kernel::Update("pack", store_args(packing, addresses));
    let description = KernelTime::new(kernel.name(), "", Pass::Update, Work::default());
    Launch { kernel, grid: packing.slabs.len().into(), waits_for: Vec::new(), description }
}

impl Planner<'_> {
    pub(super) fn update_args(&self) -> UpdateArgs {
        let store = store_args(self.context.packing, self.context.addresses);
        UpdateArgs { settings: self.settings(), report: self.io.result, ..store }
    }

    /// How much of an embedding's gradient is in flagged slabs, if no two tokens share one.
    pub(super) fn most_touched_values(&self, table: &Placement) -> usize {
        (self.layout.tokens * table.rows_per_slab()).min(table.rows) * table.columns
    }

    /// Ends a backward pass: with the update, or by keeping its loss for the next pass.
    pub(super) fn end_pass(&mut self, update: Option<Optimizer>) {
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
            let values = weights.len(Field::Matrix);
            let padded_values = placement.rows * placement.row_len();
            let mut gradients = values;
            let mut padded_gradients = padded_values;
            let mut packed_bytes = 2;
            if !weights.role.is_multiplied() {
                // An embedding has no bf16 copy, and a gradient only where it was looked up.
                gradients = values.min(self.layout.tokens * weights.inputs);
                padded_gradients = self.most_touched_values(placement);
                packed_bytes = 0;
            }
            let sweep = |bytes_per_value: usize| {
                let needed = 4 * gradients + bytes_per_value * values;
                let issued = 4 * padded_gradients + bytes_per_value * padded_values;
                traffic(needed, issued)
            };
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
