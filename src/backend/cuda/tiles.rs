//! The compiled variants of the matrix product: its tiles, and the epilogues that follow them.

/// Which of a convolution's three products; `kernels/core/schedule.cuh` defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Forward,
    Dgrad,
    Wgrad,
}

/// A product with its epilogue. Each but Muon's is compiled for every tile that serves its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProductKind {
    ConvForward,
    ConvForwardGated,
    ConvDgrad,
    ConvWgrad,
    SoftmaxLogits,
    LstmForward,
    LstmBackward,
    MuonSymmetric,
    MuonApply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MainLoop {
    /// `gemm_sm80.cuh`: a block for each job, and two blocks on an SM.
    Portable,
    /// The same with one block on an SM, which only some cards have the shared memory for.
    PortableLarge,
    /// `gemm_sm90.cuh`: a block for each SM, whose two consumers share every tile.
    Cooperative,
    /// The same, but each consumer finishes one tile while the other multiplies the next.
    PingPong,
    /// Cooperative, with two blocks to a tile. Only a tuning table picks it, since its gain cannot be counted.
    Multicast,
    /// `gemm_few_tokens.cuh`: a cluster for each tile, with a block for each split.
    FewTokens,
}

#[derive(Debug, PartialEq)]
pub struct Tile {
    pub name: &'static str,
    pub main_loop: MainLoop,
    pub rows: usize,
    pub columns: usize,
    /// How much of the reduction one stage holds.
    pub depth: usize,
    /// The share of the tensor cores' peak that its main loop is taken to reach.
    pub efficiency: f64,
}

const fn tile(name: &'static str, main_loop: MainLoop, [rows, columns, depth]: [usize; 3], efficiency: f64) -> Tile {
    Tile { name, main_loop, rows, columns, depth, efficiency }
}

/// This is the same list as in `kernels/core/gemm.cuh`.
pub static TILES: [Tile; 12] = [
    tile("sm80_128x128", MainLoop::Portable, [128, 128, 32], 0.5),
    tile("sm80_128x64", MainLoop::Portable, [128, 64, 32], 0.38),
    tile("sm80_32x64", MainLoop::Portable, [32, 64, 64], 0.2),
    tile("sm90_128x256", MainLoop::Cooperative, [128, 256, 64], 1.0),
    tile("sm90_128x224", MainLoop::Cooperative, [128, 224, 64], 1.0),
    tile("sm90_128x192", MainLoop::Cooperative, [128, 192, 64], 1.0),
    tile("sm90_128x128", MainLoop::PingPong, [128, 128, 64], 0.95),
    tile("sm90_128x64", MainLoop::Cooperative, [128, 64, 64], 0.85),
    tile("sm90_32x64", MainLoop::FewTokens, [32, 64, 64], 0.28),
    tile("sm90_256x256_multicast", MainLoop::Multicast, [256, 256, 64], 1.0),
    tile("sm90_256x224_multicast", MainLoop::Multicast, [256, 224, 64], 1.0),
    tile("sm80_128x256", MainLoop::PortableLarge, [128, 256, 64], 0.6),
];

/// The tiles that `kernels/muon_products.cu` has, and the one that `kernels/softmax_products.cu` has.
pub const MUON_TILES: [&str; 3] = ["sm80_128x128", "sm90_128x256", "sm90_128x64"];
pub const SCALING_TILE: &str = "sm90_128x256";

/// Three stages of the large portable tile.
pub const LARGE_TILE_SHARED_BYTES: usize = 144 << 10;
/// No card is sure to launch a larger cluster.
pub const MAX_CLUSTER_BLOCKS: usize = 8;

/// A tile starts from this many values of the bias at most, however few columns are left.
pub const WIDEST_TILE: usize = 256;
/// On Hopper, a wider tile is computed only this wide at the end of a row, if that covers it.
const LAST_COLUMNS: usize = 192;

/// Each warp of a tile whose splits meet in global memory needs a ticket counter. Every branch of a plan has this many.
pub const TICKETS: usize = 4096;

impl ProductKind {
    /// Its kernels' name, without the tile.
    pub fn stem(self) -> &'static str {
        match self {
            ProductKind::ConvForward => "conv_forward",
            ProductKind::ConvForwardGated => "conv_forward_gated",
            ProductKind::ConvDgrad => "conv_dgrad",
            ProductKind::ConvWgrad => "conv_wgrad",
            ProductKind::SoftmaxLogits => "softmax_logits",
            ProductKind::LstmForward => "lstm_forward",
            ProductKind::LstmBackward => "lstm_backward",
            ProductKind::MuonSymmetric => "muon_symmetric",
            ProductKind::MuonApply => "muon_apply",
        }
    }

    pub fn form(self) -> Form {
        match self {
            ProductKind::ConvForward | ProductKind::ConvForwardGated => Form::Forward,
            ProductKind::SoftmaxLogits | ProductKind::LstmForward | ProductKind::MuonSymmetric => Form::Forward,
            ProductKind::ConvDgrad | ProductKind::LstmBackward | ProductKind::MuonApply => Form::Dgrad,
            ProductKind::ConvWgrad => Form::Wgrad,
        }
    }
}

impl Tile {
    pub fn is_hopper(&self) -> bool {
        !matches!(self.main_loop, MainLoop::Portable | MainLoop::PortableLarge)
    }

    /// Whether its blocks walk through several jobs.
    pub fn is_persistent(&self) -> bool {
        match self.main_loop {
            MainLoop::Cooperative | MainLoop::PingPong | MainLoop::Multicast => true,
            MainLoop::Portable | MainLoop::PortableLarge | MainLoop::FewTokens => false,
        }
    }

    /// How many blocks work on one job.
    pub fn blocks(&self) -> usize {
        if self.main_loop == MainLoop::Multicast { 2 } else { 1 }
    }

    /// How many blocks are launched as one cluster.
    pub fn cluster(&self, splits: usize) -> usize {
        if self.main_loop == MainLoop::FewTokens { splits } else { self.blocks() }
    }

    /// The width of one warp's accumulators.
    pub fn strip_columns(&self) -> usize {
        if self.is_hopper() { self.columns } else { 64 }
    }

    pub fn serves(&self, form: Form) -> bool {
        match form {
            // Forward epilogues take a gate's two halves, 64 columns, at a time.
            Form::Forward => self.columns.is_multiple_of(64),
            Form::Dgrad | Form::Wgrad => self.main_loop != MainLoop::FewTokens,
        }
    }

    /// How many columns are multiplied for a result of this width.
    pub fn issued_columns(&self, columns: usize) -> usize {
        let before_last = (columns - 1) / self.columns * self.columns;
        let is_narrow = self.is_hopper() && columns - before_last <= LAST_COLUMNS;
        let last = if is_narrow { LAST_COLUMNS.min(self.columns) } else { self.columns };
        before_last + last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_tile_of_a_row_is_no_wider_than_it_has_to_be() {
        let issued = |name: &str, columns| TILES.iter().find(|tile| tile.name == name).unwrap().issued_columns(columns);
        assert_eq!([1728, 1760, 1792, 32].map(|columns| issued("sm90_128x256", columns)), [1728, 1792, 1792, 192]);
        assert_eq!(issued("sm90_128x224", 864), 864);
        assert_eq!(issued("sm90_128x128", 160), 256);
        assert!(TILES.iter().all(|tile| tile.columns <= WIDEST_TILE));
    }
}
