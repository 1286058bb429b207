//! A block of sums, and the parts of both operands by which it advances.

use super::arithmetic::Arithmetic;
use crate::backend::cpu::simd::Packet;

/// The rows of AMX's tile.
pub const AMX_ROWS: usize = 32;

/// What one stretch of a block's sums multiplies.
pub struct Factors<'a> {
    pub arithmetic: Arithmetic,
    /// The words of each row of the block.
    pub rows: &'a [&'a [f32]],
    /// The stretch starts at this word of a row.
    pub first: usize,
    /// A row has this many words for it. Only AMX has more steps than that.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub filled: usize,
    /// Where a row of integers has the stretch's scale, and then its offset.
    pub scale_at: usize,
    /// `depth` packets of each panel, `panel_stride` apart, and after integers their scales.
    pub panels: &'a [Packet],
    pub panel_stride: usize,
    pub depth: usize,
    /// What every row starts from, in the first stretch.
    pub start: Option<&'a [Packet]>,
    /// Where the panels of the next stretch begin. They are only prefetched.
    pub next: *const Packet,
}

/// Rows of `packets` packets of sums, `stride` apart.
pub struct Block<'a> {
    pub sums: &'a mut [Packet],
    pub packets: usize,
    pub stride: usize,
}

impl Block<'_> {
    pub fn row(&mut self, row: usize) -> &mut [Packet] {
        &mut self.sums[row * self.stride..][..self.packets]
    }
}
