//! The one fusion rule of this backend's own: three layers of a residual bottleneck block as one kernel.

use super::abi::padded;
use super::target::Target;
use super::tiles::MainLoop;
use crate::tape::program::{Buffer, Core, Emit, Forward, FusedOp, Goal, Program};
use crate::tape::{Gate, Network, WeightsId};

/// Those that the kernels are compiled for.
const INNER_WIDTHS: [usize; 2] = [128, 256];

/// The two kernels that run a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fusion {
    /// `bottleneck.cu`, for many tokens: an SM takes each tile of rows.
    Tiles,
    /// `bottleneck_cluster.cu`, for a few: a cluster does.
    Clusters,
}

/// A convolution whose gate has two halves, which is the only kind that the kernel takes.
#[derive(Clone, Copy, Debug)]
pub struct GatedConv {
    pub input: Buffer,
    pub weights: WeightsId,
    pub gate: Gate,
    pub emit: Emit,
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The index of its first fused operation in the program for scoring.
    pub first_op: usize,
    /// The narrowing, the middle and the widening layer.
    pub layers: [GatedConv; 3],
}

/// The blocks of one network that one target can fuse.
pub struct Blocks {
    pub fusable: Vec<Block>,
    /// The most taps that any layer has.
    taps: usize,
    /// The blocks of the largest cluster that any needs.
    largest_cluster: usize,
}

impl Fusion {
    pub fn tile_rows(self) -> usize {
        match self {
            Fusion::Tiles => 128,
            Fusion::Clusters => 64,
        }
    }

    /// Tiles overlap by the rows that only feed the middle layer's `taps`.
    pub fn tile_count(self, rows: usize, taps: usize) -> usize {
        rows.div_ceil(self.tile_rows() + 1 - taps)
    }
}

impl Block {
    /// Each block of a cluster computes 32 of the inner channels.
    pub fn cluster_blocks(&self, network: &Network) -> usize {
        padded(network.weights[self.layers[0].weights].width) / 32
    }
}

impl Blocks {
    pub fn new(network: &Network, target: &Target) -> Blocks {
        let fusable = if target.hopper { find_blocks(network) } else { Vec::new() };
        let taps = network.most_taps();
        let largest_cluster = fusable.iter().map(|block| block.cluster_blocks(network)).max().unwrap_or(1);
        Blocks { fusable, taps, largest_cluster }
    }

    /// How to fuse all blocks when scoring this many tokens without states. `chosen` overrides whether to.
    pub fn fusion(&self, target: &Target, tokens: usize, chosen: Option<bool>) -> Option<Fusion> {
        let clusters = target.resident_clusters(self.largest_cluster);
        let fits_one_wave = Fusion::Clusters.tile_count(tokens, self.taps) <= clusters;
        let forced = target.forced_tile.map(|tile| tile.main_loop == MainLoop::FewTokens && clusters > 0);
        let fusion = if forced.unwrap_or(fits_one_wave) { Fusion::Clusters } else { Fusion::Tiles };

        // Fusing keeps two activations out of memory, but a tile of rows is then one SM's work, with all the weights to
        // read. Separate layers have many more tiles, so they win where these would leave SMs idle.
        let tiles = Fusion::Tiles.tile_count(tokens, self.taps);
        let fills_its_waves = 3 * tiles >= 2 * tiles.next_multiple_of(target.sm_count);
        let pays = if fusion == Fusion::Clusters { fits_one_wave } else { fills_its_waves };
        (!self.fusable.is_empty() && chosen.unwrap_or(pays)).then_some(fusion)
    }
}

fn find_blocks(network: &Network) -> Vec<Block> {
    let program = Program::new(network, Goal::Score);
    let last_uses = program.last_uses();
    let mut blocks = Vec::new();
    let mut next = 0;
    while next < program.fused_ops.len() {
        match block_at(network, &program, &last_uses, next) {
            Some(block) => {
                next += block.layers.len();
                blocks.push(block);
            }
            None => next += 1,
        }
    }
    blocks
}

fn gated_conv(fused: &FusedOp) -> Option<GatedConv> {
    let Forward { core: Core::Conv { input, weights, gate, .. }, emit } = *fused.forward()? else { return None };
    (gate.parts() == 2).then_some(GatedConv { input, weights, gate, emit })
}

fn block_at(network: &Network, program: &Program, last_uses: &[usize], first_op: usize) -> Option<Block> {
    let layer = |index: usize| gated_conv(program.fused_ops.get(first_op + index)?);
    let layers = [layer(0)?, layer(1)?, layer(2)?];
    let feeds_only_the_next = |index: usize| {
        let next = layers[index + 1];
        layers[index].emit == Emit { plain: Some(next.input), ..Emit::default() }
            && last_uses[next.input] == first_op + index + 1
            && next.emit.residual.is_none_or(|residual| residual.skip != next.input)
    };
    let [narrow, middle, widen] = layers.map(|layer| &network.weights[layer.weights]);
    let inner = padded(narrow.width);
    let has_pointwise_ends = narrow.taps == 1 && widen.taps == 1;
    let has_compiled_width = INNER_WIDTHS.contains(&inner) && padded(middle.width) == inner;
    let is_chain = feeds_only_the_next(0) && feeds_only_the_next(1);
    (has_pointwise_ends && has_compiled_width && is_chain).then_some(Block { first_op, layers })
}
