//! The one fusion rule of this backend's own: three layers of a residual bottleneck block as one kernel.

use super::abi::padded;
use super::target::Target;
use crate::tape::program::{Buffer, Emit, Goal, Program, Step};
use crate::tape::{Gate, Network, WeightsId};

/// As `kernels/bottleneck.cu` has them.
const INNER_WIDTHS: [usize; 2] = [128, 256];
pub const TILE_ROWS: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub input: Buffer,
    pub weights: WeightsId,
    pub gate: Gate,
    pub emit: Emit,
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// In the program for scoring.
    pub first_step: usize,
    /// Narrow, middle and widen.
    pub layers: [Layer; 3],
}

/// The blocks of one network that one target can fuse.
pub struct Blocks {
    fusable: Vec<Block>,
    /// The most that any layer has.
    taps: usize,
    sm_count: usize,
}

/// Tiles overlap by the rows that only feed the middle layer's `taps`.
pub fn tile_count(rows: usize, taps: usize) -> usize {
    rows.div_ceil(TILE_ROWS + 1 - taps)
}

impl Blocks {
    pub fn new(network: &Network, target: &Target) -> Blocks {
        let fusable = if target.hopper { find_blocks(network) } else { Vec::new() };
        let taps = network.weights.iter().map(|weights| weights.taps).max().unwrap_or(1);
        Blocks { fusable, taps, sm_count: target.sm_count }
    }

    /// Those to fuse when scoring this many tokens without states: all or none. `chosen` overrides the formula.
    pub fn to_fuse(&self, tokens: usize, chosen: Option<bool>) -> &[Block] {
        // Fusing keeps two activations out of memory, but a tile of rows is then one SM's work, with all the weights to
        // read. Separate layers have many more tiles, so they win where these would leave SMs idle.
        let tiles = tile_count(tokens, self.taps);
        let fills_its_waves = 3 * tiles >= 2 * tiles.next_multiple_of(self.sm_count);
        if chosen.unwrap_or(fills_its_waves) { &self.fusable } else { &[] }
    }
}

fn find_blocks(network: &Network) -> Vec<Block> {
    let program = Program::new(network, Goal::Score);
    let (last_uses, mut blocks, mut step) = (program.last_uses(), Vec::new(), 0);
    while step < program.steps.len() {
        let block = block_at(network, &program, &last_uses, step);
        step += block.map_or(1, |block| block.layers.len());
        blocks.extend(block);
    }
    blocks
}

fn block_at(network: &Network, program: &Program, last_uses: &[usize], first_step: usize) -> Option<Block> {
    let layer = |index: usize| match *program.steps.get(first_step + index)? {
        Step::Conv { input, weights, gate, emit, .. } if gate.parts() == 2 => {
            Some(Layer { input, weights, gate, emit })
        }
        _ => None,
    };
    let layers = [layer(0)?, layer(1)?, layer(2)?];
    let feeds_only_the_next = |index: usize| {
        let next = layers[index + 1];
        layers[index].emit == Emit { plain: Some(next.input), ..Emit::default() }
            && last_uses[next.input] == first_step + index + 1
            && next.emit.residual.is_none_or(|residual| residual.skip != next.input)
    };
    let [narrow, middle, widen] = layers.map(|layer| &network.weights[layer.weights]);
    let inner = padded(narrow.width);
    let fits = (narrow.taps, widen.taps) == (1, 1) && INNER_WIDTHS.contains(&inner) && padded(middle.width) == inner;
    (fits && feeds_only_the_next(0) && feeds_only_the_next(1)).then_some(Block { first_step, layers })
}
