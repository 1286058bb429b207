//! The output layer. The head runs over all rows; each tail over its own, gathered and projected.

use super::cluster::ClusterPlan;
use super::narrow_tail::MAX_NARROW_WIDTH;
use super::planner::{Planner, Rows, gradient_into, row_bytes, store_into, traffic};
use super::product::Product;
use crate::backend::cuda::abi::*;
use crate::backend::cuda::kernels::{Epilogue, Kernel};
use crate::backend::cuda::layout::Task;
use crate::backend::cuda::parts::Parts;
use crate::backend::cuda::tiles::{ProductKind, SCALING_TILE};
use crate::backend::cuda::upload::Count;
use crate::backend::profile::Pass;
use crate::tape::WeightsId;
use crate::tape::program::{Backprop, Buffer};

/// What a cluster's forward pass leaves for its backward pass.
enum Kept {
    Exponentials { exponentials: Matrix, part_columns: usize },
    Narrow(NarrowTailArgs),
}

impl Planner<'_> {
    pub(super) fn softmax(&mut self, input: Buffer, backprop: Option<&Backprop>) {
        let softmax = &self.context.network.softmax;
        let input = self.buffers[input];
        if self.has_states() {
            self.carry_rows(input, 0, 1, 0, self.uploaded(|upload| upload.segment_ends, 0));
        }
        if self.shape.task == Task::Advance {
            return;
        }

        let slots = self.shape.slots();
        let width = input.columns as usize;
        let gathered = self.scratch_matrix(slots, width);
        if slots > 0 {
            let tokens = self.layout.tail_targets.iter().sum();
            let rows = Rows { span: self.span(Count::Slots), capacity: slots, typical: slots, live: slots, tokens };
            let slot_rows = self.uploaded(|upload| upload.slot_rows, 0);
            self.pointwise_forward(rows, input, slot_rows, store_into(gathered));
        }
        // With few rows no cluster fills the GPU, so the head and the tails run side by side.
        let forks = self.forks(|| self.shape.has_few_rows());
        let mut tails = Vec::new();
        for index in 0..softmax.tails.len() {
            if self.shape.tail_rows[index] > 0 {
                tails.push(self.aside(forks, |planner| planner.tail_logits(index, gathered)));
            }
        }
        let mut head = self.head(softmax.head, input);
        let head_kept = self.logits(&mut head, 0);
        self.join();
        let mut clusters = vec![head];
        clusters.extend(tails.iter().map(|&(cluster, _)| cluster));
        let Some(backprop) = backprop else {
            self.merge(&clusters, self.io.result);
            return;
        };

        let logprobs = self.kept_logprobs.unwrap_or_else(|| self.scratch_bytes(4 * self.shape.rows));
        self.merge(&clusters, logprobs);
        if self.kept_logprobs.is_none() {
            let loss = LossArgs { tokens: head.rows.span, settings: self.settings(), logprobs, report: self.io.result };
            let work = traffic(4 * head.rows.tokens, 4 * head.rows.live);
            self.push(Kernel::SoftmaxLoss(loss), 1, None, Pass::Forward, work);
        }

        // The tails' share of the input's gradient stays in slot order. The head's epilogue picks it up from there.
        let tails_share = self.scratch_matrix(slots, width);
        for (cluster, kept) in &tails {
            let own = |all: Matrix| all.slice_rows(cluster.scores.first_slot as usize, cluster.rows.capacity);
            let backprop = gradient_into(own(tails_share));
            let Some(projection) = softmax.tails[cluster.index - 1].projection else {
                self.cluster_backward(cluster, kept, backprop);
                continue;
            };
            let hidden_gradient = self.scratch_matrix(cluster.rows.capacity, cluster.scores.hidden.columns as usize);
            self.cluster_backward(cluster, kept, gradient_into(hidden_gradient));
            self.backward_products(projection, cluster.rows, hidden_gradient, own(gathered), backprop);
        }
        let mut backprop = self.backprop(backprop);
        if slots > 0 {
            backprop.addend = tails_share;
            backprop.addend_rows = self.uploaded(|upload| upload.slots, 0);
        }
        self.cluster_backward(&head, &head_kept, backprop);
    }

    /// The logits and log-sums of one cluster, for the rows in the batch's states. Each has the target 0.
    pub(super) fn distribution(&mut self, tail: Option<usize>) {
        let network = self.context.network;
        let rows = self.batch_rows();
        let mut hidden = self.matrix(rows.capacity, network.widths[network.softmax.input]);
        self.carry_rows(hidden, 0, 1, self.uploaded(|upload| upload.segment_ends, 0), 0);
        let mut weights = network.softmax.head;
        if let Some(tail) = tail.map(|index| &network.softmax.tails[index]) {
            hidden = self.project(tail.projection, rows, hidden);
            weights = tail.words;
        }
        let mut cluster = self.head(weights, hidden);
        cluster.scores.log_sums = self.io.result;
        self.io.logits = self.scratch_bytes(4 * rows.capacity * cluster.scores.words.rows as usize);
        self.logits(&mut cluster, self.io.logits);
        let logprobs = self.scratch_bytes(4 * rows.capacity);
        self.merge(&[cluster], logprobs);
    }

    fn head(&mut self, weights: WeightsId, hidden: Matrix) -> ClusterPlan {
        let rows = Rows { tokens: self.layout.targets, ..self.batch_rows() };
        self.cluster(0, weights, rows, hidden, self.uploaded(|upload| upload.head_targets, 0))
    }

    fn tail(&mut self, index: usize, gathered: Matrix) -> ClusterPlan {
        let tail = &self.context.network.softmax.tails[index];
        let first_slot = self.shape.first_slot(index);
        let capacity = self.shape.tail_rows[index];
        let rows = Rows {
            // A cluster starts with its span.
            span: self.uploaded(|upload| upload.clusters, 1 + index),
            capacity,
            typical: capacity * 3 / 4,
            live: self.layout.tail_live_rows(index),
            tokens: self.layout.tail_targets[index],
        };
        let hidden = self.project(tail.projection, rows, gathered.slice_rows(first_slot, capacity));
        let targets = self.uploaded(|upload| upload.slot_targets, first_slot);
        let mut cluster = self.cluster(1 + index, tail.words, rows, hidden, targets);
        cluster.scores.first_slot = first_slot as i32;
        cluster
    }

    fn tail_logits(&mut self, index: usize, gathered: Matrix) -> (ClusterPlan, Kept) {
        let mut cluster = self.tail(index, gathered);
        let words = &self.context.network.weights[cluster.weights];
        // The streaming kernels add no biases, which a tied tail has, and weigh all rows alike.
        let is_narrow = words.inputs <= MAX_NARROW_WIDTH && !words.biased && self.loss_weights.is_none();
        let kept =
            if is_narrow { Kept::Narrow(self.narrow_logits(&mut cluster)) } else { self.logits(&mut cluster, 0) };
        (cluster, kept)
    }

    fn project(&mut self, projection: Option<WeightsId>, rows: Rows, input: Matrix) -> Matrix {
        let Some(projection) = projection else { return input };
        let hidden = self.scratch_matrix(rows.capacity, self.context.network.weights[projection].width);
        self.launch_forward(projection, rows, input, Epilogue::Activate(store_into(hidden)));
        hidden
    }

    fn cluster(
        &mut self,
        index: usize,
        weights: WeightsId,
        rows: Rows,
        hidden: Matrix,
        targets: Address,
    ) -> ClusterPlan {
        let scores = ClusterScores {
            cluster: self.uploaded(|upload| upload.clusters, index),
            targets,
            log_sums: self.scratch_bytes(4 * rows.capacity),
            hidden,
            words: self.operand(weights),
            ..ClusterScores::default()
        };
        ClusterPlan { index, weights, rows, scores }
    }

    /// Scores a cluster with the matrix product. It also writes the f32 logits to `logits`, unless that is null.
    fn logits(&mut self, cluster: &mut ClusterPlan, logits: Address) -> Kept {
        let product = self.forward(ProductKind::SoftmaxLogits, cluster.weights, cluster.rows, cluster.scores.hidden);
        let columns = product.gemm.columns as usize;
        let part_columns = product.tile.strip_columns();
        let part_count = columns.div_ceil(part_columns);
        self.set_parts(cluster, Parts::Fixed(part_count));
        cluster.scores.target_logits = self.scratch_bytes(4 * cluster.rows.capacity);
        let exponentials = if self.shape.task.learns() {
            self.scratch_matrix(cluster.rows.capacity, columns)
        } else {
            Matrix::default()
        };
        let args = LogitsArgs {
            targets: cluster.scores.targets,
            entries: self.context.network.weights[cluster.weights].width as i32,
            parts: cluster.scores.parts,
            part_count: part_count as i32,
            target_logits: cluster.scores.target_logits,
            exponentials,
            logits,
        };
        self.launch(&product, Epilogue::Logits(args));
        Kept::Exponentials { exponentials, part_columns }
    }

    fn merge(&mut self, clusters: &[ClusterPlan], logprobs: Address) {
        let slots = self.uploaded(|upload| upload.slots, 0);
        let mut args = MergeArgs { cluster_count: clusters.len() as i32, slots, logprobs, ..MergeArgs::default() };
        let mut parts = 0;
        for (scores, cluster) in args.clusters.iter_mut().zip(clusters) {
            *scores = cluster.scores;
            parts += cluster.rows.tokens * self.io.parts[cluster.index].count(cluster.rows.live);
        }
        let work = traffic(4 * self.layout.targets, 4 * self.layout.live_rows + 8 * parts);
        // Each of a block's eight warps merges a row.
        let grid = self.grid(self.shape.rows.div_ceil(8), 32);
        self.push(Kernel::SoftmaxMerge(Box::new(args)), grid, None, Pass::Forward, work);
    }

    /// Makes the word vectors' gradient, and gives that of the cluster's input to `backprop`.
    fn cluster_backward(&mut self, cluster: &ClusterPlan, kept: &Kept, backprop: BackpropArgs) {
        let ClusterPlan { weights, rows, scores, .. } = *cluster;
        match *kept {
            Kept::Narrow(args) => {
                self.narrow_backward(cluster, NarrowTailArgs { hidden_gradient: backprop.sum, ..args })
            }
            Kept::Exponentials { exponentials, part_columns } => {
                let mut products = self.both_gradients(weights, rows, exponentials, scores.hidden);
                let part_columns = part_columns as i32;
                let settings = self.settings();
                let first_row = if cluster.index == 0 { 0 } else { self.shape.rows + scores.first_slot as usize };
                let loss_weights = self.loss_weights.map_or(0, |all| all + 4 * first_row as u64);
                let mut args =
                    LogitGradientArgs { scores, settings, part_columns, exponentials, part_scales: 0, loss_weights };
                let mut grid = self.grid(rows.capacity, 32);
                let mut row_traffic = 2 * row_bytes(&[exponentials]);
                // On this tile the products scale the exponentials themselves, all but the part with the target.
                if products.iter().all(|product| product.tile.name == SCALING_TILE) {
                    let scale_bytes = size_of::<f32>() * self.io.parts[cluster.index].count(rows.live);
                    args.part_scales = self.scratch_bytes(scale_bytes * rows.capacity);
                    for Product { gemm, .. } in &mut products {
                        *gemm = Gemm { part_scales: args.part_scales, part_columns, ..*gemm };
                    }
                    grid = self.grid(rows.capacity.div_ceil(8), 32);
                    row_traffic = 3 * scale_bytes + 2 * Matrix::ELEMENT_BYTES * part_columns as usize;
                }
                let work = traffic(0, rows.live * row_traffic);
                self.push(Kernel::SoftmaxGradient(args), grid, Some(weights), Pass::Dgrad, work);
                self.launch_both(products, backprop);
            }
        }
    }
}
