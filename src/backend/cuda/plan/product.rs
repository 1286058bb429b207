//! Launches of the matrix product: the tile, the split, and an account of the work.

use super::planner::{Planner, Rows, row_bytes};
use crate::backend::cuda::abi::{Address, BackpropArgs, Gemm, Matrix, WgradArgs};
use crate::backend::cuda::cost::{Estimate, Problem};
use crate::backend::cuda::driver::Grid;
use crate::backend::cuda::kernels::{Epilogue, Kernel};
use crate::backend::cuda::target::{Target, Tiling};
use crate::backend::cuda::tiles::{Form, MainLoop, ProductKind, Tile};
use crate::backend::profile::{KernelTime, Pass, Variants, Work};
use crate::backend::tuning::Choice;
use crate::tape::WeightsId;
use crate::tensor::Field;

/// A product whose tile has been chosen. Some epilogues need to know that first.
pub(super) struct Product {
    pub tile: &'static Tile,
    pub gemm: Gemm,
    weights: WeightsId,
    kind: ProductKind,
    learns: bool,
    rows: Rows,
    /// Whether it shares the SMs with another launch, so that a persistent grid would divide its work unevenly.
    has_company: bool,
}

fn problem(kind: ProductKind, learns: bool, gemm: &Gemm, rows: usize) -> Problem {
    let columns = gemm.columns as usize;
    let taps = gemm.taps as usize;
    let width = gemm.a.columns as usize;
    match kind.form() {
        Form::Wgrad => Problem { kind, learns, rows: width, columns, results: taps, depth: rows, reductions: 1 },
        Form::Forward | Form::Dgrad => {
            Problem { kind, learns, rows, columns, results: 1, depth: width, reductions: taps }
        }
    }
}

impl Planner<'_> {
    pub(super) fn operand(&self, weights: WeightsId) -> Matrix {
        self.context.packing.placements[weights].operand(self.context.addresses.packed)
    }

    pub(super) fn bias(&self, weights: WeightsId, array: Address) -> Address {
        self.context.packing.placements[weights].bias.map_or(0, |offset| array + 4 * offset as u64)
    }

    pub(super) fn matrix_gradient(&self, weights: WeightsId) -> Address {
        self.context.addresses.gradients + 4 * self.context.packing.placements[weights].matrix as u64
    }

    /// Chooses a tile for `input ∗ weights + bias`. An input as wide as all taps together is a window, and is not
    /// shifted.
    pub(super) fn forward(&self, kind: ProductKind, weights: WeightsId, rows: Rows, input: Matrix) -> Product {
        let placement = &self.context.packing.placements[weights];
        let b = self.operand(weights);
        let taps = if input.columns as usize > placement.columns { 1 } else { placement.taps as i32 };
        let bias = self.bias(weights, self.context.addresses.values);
        self.choose(kind, weights, rows, Gemm { a: input, b, bias, columns: b.rows, taps, ..Gemm::default() })
    }

    /// Chooses and launches a forward product whose epilogue does not depend on the tile.
    pub(super) fn launch_forward(&mut self, weights: WeightsId, rows: Rows, input: Matrix, epilogue: Epilogue) {
        let product = self.forward(epilogue.kind(), weights, rows, input);
        self.launch(&product, epilogue);
    }

    /// Chooses a tile for the input's gradient, `gradient · weights`.
    pub(super) fn dgrad(&self, kind: ProductKind, weights: WeightsId, rows: Rows, gradient: Matrix) -> Product {
        self.backward(kind, weights, rows, gradient, self.operand(weights))
    }

    /// Chooses a tile for the weights' gradient, `gradientᵀ · input`.
    pub(super) fn wgrad(&self, weights: WeightsId, rows: Rows, gradient: Matrix, input: Matrix) -> Product {
        self.backward(ProductKind::ConvWgrad, weights, rows, gradient, input)
    }

    pub(super) fn launch_wgrad(&mut self, product: &Product) {
        let args = WgradArgs {
            weights: self.matrix_gradient(product.weights),
            pitch: self.context.packing.placements[product.weights].row_len() as i32,
            bias: self.bias(product.weights, self.context.addresses.gradients),
            accumulate: self.accumulates().into(),
        };
        self.launch(product, Epilogue::Wgrad(args));
    }

    /// Launches both gradients of a layer, from that of its pre-activations.
    pub(super) fn backward_products(
        &mut self,
        weights: WeightsId,
        rows: Rows,
        gradient: Matrix,
        input: Matrix,
        backprop: BackpropArgs,
    ) {
        self.launch_both(self.both_gradients(weights, rows, gradient, input), backprop);
    }

    /// Chooses the tiles of wgrad and dgrad.
    pub(super) fn both_gradients(
        &self,
        weights: WeightsId,
        rows: Rows,
        gradient: Matrix,
        input: Matrix,
    ) -> [Product; 2] {
        [self.wgrad(weights, rows, gradient, input), self.dgrad(ProductKind::ConvDgrad, weights, rows, gradient)]
    }

    /// Neither reads what the other writes, so dgrad can fill the SMs that wgrad's last wave leaves idle. A brief wgrad
    /// is not even joined, since only the update needs it, and so a small model's chain of launches is its dgrads alone.
    pub(super) fn launch_both(&mut self, [wgrad, dgrad]: [Product; 2], backprop: BackpropArgs) {
        let sm_count = self.context.target.sm_count;
        let is_brief = wgrad.estimate().is_brief(sm_count);
        let forks = self.forks(|| is_brief || wgrad.estimate().gains_from_company(&dgrad.estimate(), sm_count));
        self.aside(forks, |planner| planner.launch_wgrad(&wgrad));
        self.launch(&Product { has_company: forks && !is_brief, ..dgrad }, Epilogue::Backprop(backprop));
        if !is_brief {
            self.join();
        }
    }

    fn backward(&self, kind: ProductKind, weights: WeightsId, rows: Rows, a: Matrix, b: Matrix) -> Product {
        let placement = &self.context.packing.placements[weights];
        let columns = placement.columns as i32;
        let taps = placement.taps as i32;
        self.choose(kind, weights, rows, Gemm { a, b, columns, taps, ..Gemm::default() })
    }

    fn choose(&self, kind: ProductKind, weights: WeightsId, rows: Rows, gemm: Gemm) -> Product {
        let learns = self.shape.task.learns();
        let typical = problem(kind, learns, &gemm, rows.typical);
        let max_rows = problem(kind, learns, &gemm, rows.capacity).rows;
        let key = self.key(kind.stem(), weights, rows);
        let (tile, splits) = self.context.target.choose(&typical, max_rows, &key);
        let tap_pitch = self.context.packing.placements[weights].tap_pitch as i32;
        let gemm = Gemm { tokens: rows.span, settings: self.settings(), tap_pitch, splits: splits as i32, ..gemm };
        Product { tile, gemm, weights, kind, learns, rows, has_company: false }
    }

    pub(super) fn launch(&mut self, product: &Product, epilogue: Epilogue) {
        let pass = match product.kind.form() {
            Form::Forward => Pass::Forward,
            Form::Dgrad => Pass::Dgrad,
            Form::Wgrad => Pass::Wgrad,
        };
        let work = self.product_work(product, &epilogue);
        let variants = self.variants(product);
        self.push_product(product, epilogue, pass, work).variants = Some(variants);
    }

    fn push_product(&mut self, product: &Product, epilogue: Epilogue, pass: Pass, work: Work) -> &mut KernelTime {
        let Product { tile, gemm, weights, kind, rows, .. } = *product;
        assert_eq!(kind, epilogue.kind());
        let jobs = product.problem(rows.capacity).tiles(tile) * gemm.splits as usize;
        let partial_bytes = jobs * product.partial_bytes();
        let partials = if partial_bytes > 0 { self.arena.take(partial_bytes) } else { 0 };
        let kernel = Kernel::Product(tile, Gemm { partials, tickets: self.tickets(), ..gemm }, epilogue);
        if partials != 0 {
            // Only later launches can be given this memory.
            self.release(partials);
        }
        self.push(kernel, product.grid(jobs, self.context.target), Some(weights), pass, work)
    }

    fn variants(&self, product: &Product) -> Variants {
        let Product { tile, gemm, weights, kind, rows, .. } = *product;
        let choice = |(tile, splits): Tiling| Choice { variant: tile.name.to_owned(), splits };
        let mut candidates = Vec::new();
        if self.context.lists_candidates {
            let max_rows = product.problem(rows.capacity).rows;
            let tilings = self.context.target.candidates(&product.problem(rows.typical), max_rows);
            candidates.extend(tilings.into_iter().map(choice));
        }
        Variants { key: self.key(kind.stem(), weights, rows), chosen: choice((tile, gemm.splits as usize)), candidates }
    }

    fn product_work(&self, product: &Product, epilogue: &Epilogue) -> Work {
        let Product { tile, ref gemm, rows, .. } = *product;
        let form = product.kind.form();
        let weights = &self.context.network.weights[product.weights];
        let outputs = weights.outputs();
        let inputs = weights.inputs;
        let matrix = weights.len(Field::Matrix);
        let issued = product.problem(rows.live);
        let tiles = issued.tiles(tile);
        let steps = issued.steps(tile);
        let row_tiles = issued.rows.div_ceil(tile.rows);
        let columns = tile.issued_columns(issued.columns) * issued.results;

        let result_row_bytes = match epilogue {
            Epilogue::Activate(args) => args.row_bytes(),
            Epilogue::Backprop(args) => args.row_bytes(),
            Epilogue::Wgrad(_) => 0,
            Epilogue::MuonSymmetric(_) | Epilogue::MuonApply(_) => unreachable!("Muon counts its own work"),
            Epilogue::Logits(args) => row_bytes(&[args.exponentials]) + 8 * args.part_count as usize,
            // The cells are f32, read and written.
            Epilogue::LstmForward(args) => row_bytes(&[args.preactivations]) + 6 * row_bytes(&[args.output]),
            Epilogue::LstmBackward(args) => {
                2 * row_bytes(&[args.preactivations]) + 7 * row_bytes(&[args.output_gradient])
            }
        };
        let result_bytes = |rows: usize, true_columns: usize| rows * result_row_bytes * true_columns / issued.columns;
        let bytes = match form {
            Form::Forward => 2 * (rows.tokens * inputs + matrix) + result_bytes(rows.tokens, outputs),
            Form::Dgrad => 2 * (rows.tokens * outputs + matrix) + result_bytes(rows.tokens, inputs),
            Form::Wgrad => 2 * rows.tokens * (inputs + outputs) + 4 * matrix,
        };
        let loads = 2 * (tiles * tile.rows + row_tiles * columns) * steps * tile.depth;
        let stores = match form {
            Form::Wgrad => 4 * issued.rows * issued.columns * issued.results,
            Form::Forward | Form::Dgrad => rows.live * result_row_bytes,
        };
        let partials = 2 * tiles * gemm.splits as usize * product.partial_bytes();

        // Hopper's persistent loop skips the empty half of a stage.
        let depth = if tile.is_persistent() { issued.depth * issued.reductions } else { steps * tile.depth };
        let bias_columns = if form == Form::Wgrad { 8 } else { 0 };
        // A wgmma takes 64 rows, however few the tile has.
        let tile_rows = if tile.is_hopper() { tile.rows.max(64) } else { tile.rows };
        Work {
            flops: 2 * (rows.tokens * matrix) as u64,
            issued_flops: 2 * (row_tiles * tile_rows * (columns + bias_columns) * depth) as u64,
            bytes: if rows.tokens == 0 && form != Form::Wgrad { 0 } else { bytes as u64 },
            issued_bytes: (loads + stores + partials) as u64,
        }
    }
}

impl Product {
    fn problem(&self, rows: usize) -> Problem {
        problem(self.kind, self.learns, &self.gemm, rows)
    }

    fn estimate(&self) -> Estimate {
        self.problem(self.rows.typical).estimate(self.tile, self.gemm.splits as usize)
    }

    fn grid(&self, jobs: usize, target: &Target) -> Grid {
        let cluster = self.tile.cluster(self.gemm.splits as usize);
        if self.tile.main_loop == MainLoop::FewTokens {
            return Grid { blocks: jobs, cluster };
        }
        let loops = self.tile.is_persistent() && !self.has_company;
        let clusters = if loops { jobs.min(target.resident_clusters(cluster)) } else { jobs };
        Grid { blocks: clusters.max(1) * cluster, cluster }
    }

    /// The accumulators that one job leaves in global memory for its tile's other splits. In a weight gradient each
    /// strip has eight more columns, for the bias.
    fn partial_bytes(&self) -> usize {
        if self.gemm.splits == 1 || self.tile.main_loop == MainLoop::FewTokens {
            return 0;
        }
        let strips_across = self.tile.columns / self.tile.strip_columns();
        let bias_columns = if self.kind.form() == Form::Wgrad { 8 * strips_across } else { 0 };
        4 * self.tile.rows * (self.tile.columns + bias_columns)
    }
}
