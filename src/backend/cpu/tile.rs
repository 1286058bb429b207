//! The one matrix-product loop: a block of sums in cache, advanced tile by tile in registers.
//!
//! The left operand is a slice per row, wherever it lives. The right one is *panels*: 16 columns, stored as one packet
//! for each step of the sum. A step is one word of each: a value in f32, or a pair in bf16. Every sum is a single chain
//! of multiply-adds in order, so no choice of tiles, blocks or threads changes a bit of it.

use super::row::Format;
use super::simd::{Isa, Packet, prefetch, vectorized};

const MAX_TILE_ROWS: usize = 6;
/// How many steps of the sum one turn of the inner loop takes.
const UNROLL: usize = 4;
/// A lone tile on long panels prefetches this many packets ahead of itself, rather than the next group.
const STREAM_LEAD: usize = 16;

/// One stretch of a block's sums.
pub(super) struct Slab<'a> {
    /// At least `depth` words for each row of the block.
    pub rows: &'a [&'a [f32]],
    /// `depth` packets of each panel, `panel_stride` apart.
    pub panels: &'a [Packet],
    pub panel_stride: usize,
    pub depth: usize,
    /// What every row starts from, in the first slab.
    pub start: Option<&'a [Packet]>,
    /// Where the panels of the next slab begin. They are only prefetched.
    pub next: *const Packet,
}

/// Rows of `packets` packets of sums, `stride` apart.
pub(super) struct Block<'a> {
    pub sums: &'a mut [Packet],
    pub packets: usize,
    pub stride: usize,
}

impl Block<'_> {
    pub fn row(&mut self, row: usize) -> &mut [Packet] {
        &mut self.sums[row * self.stride..][..self.packets]
    }

    /// Adds `slab`'s product. A group of panels stays in the first-level cache while all rows pass by it.
    pub fn advance(&mut self, isa: &Isa, format: Format, slab: &Slab) {
        // Tiles are of nearly equal height, since a short one has too few sums to hide the multiply-add's latency.
        let tiles = slab.rows.len().div_ceil(isa.tile.rows);
        let height = slab.rows.len() / tiles;
        // This many tiles have one more row, and come first.
        let taller = slab.rows.len() % tiles;
        let (tall, short) = slab.rows.split_at(taller * (height + 1));
        let widest = isa.tile.widest(height + usize::from(taller > 0));
        // By the end of the last tile, the next group has been prefetched.
        let pace = (UNROLL * size_of::<Packet>()).div_ceil(tiles);
        let kernels = tiles_for(format);
        let mut packet = 0;
        while packet < self.packets {
            let log_width = widest.min(self.packets - packet).ilog2() as usize;
            let end = packet + (1 << log_width);
            let panels = &slab.panels[packet * slab.panel_stride..];
            let next = match (tiles, end < self.packets) {
                (1, _) if slab.depth > 2 * STREAM_LEAD => panels[STREAM_LEAD..].as_ptr(),
                (_, true) => slab.panels[end * slab.panel_stride..].as_ptr(),
                (_, false) => slab.next,
            };
            let start = slab.start.map(|start| &start[packet..]);
            let mut group = Slab { rows: tall, panels, start, next, ..*slab };
            if taller > 0 {
                group.next = kernels[height][log_width](isa, &group, pace, &mut self.sums[packet..], self.stride);
            }
            group.rows = short;
            let sums = &mut self.sums[tall.len() * self.stride + packet..];
            kernels[height - 1][log_width](isa, &group, pace, sums, self.stride);
            packet = end;
        }
    }
}

type Tiles = fn(&Isa, &Slab, usize, &mut [Packet], usize) -> *const Packet;

const fn widths<const ROWS: usize, const PER_WORD: usize>() -> [Tiles; 3] {
    [tiles::<ROWS, 1, PER_WORD>, tiles::<ROWS, 2, PER_WORD>, tiles::<ROWS, 4, PER_WORD>]
}

const fn heights<const N: usize>() -> TileTable {
    [widths::<1, N>(), widths::<2, N>(), widths::<3, N>(), widths::<4, N>(), widths::<5, N>(), widths::<6, N>()]
}

/// The kernels of one format, by their height less one and the logarithm of their width.
type TileTable = [[Tiles; 3]; MAX_TILE_ROWS];

fn tiles_for(format: Format) -> &'static TileTable {
    static F32: TileTable = heights::<1>();
    static BF16: TileTable = heights::<2>();
    match format {
        Format::F32 => &F32,
        Format::Bf16 => &BF16,
    }
}

vectorized! {
    /// Advances a column of tiles. Each turn prefetches `pace` bytes more of the next panels, and the result says how
    /// far that got.
    #[allow(clippy::needless_range_loop, reason = "the indices name registers")]
    fn tiles<V, const ROWS: usize, const PANELS: usize, const PER_WORD: usize>(
        slab: &Slab,
        pace: usize,
        sums: &mut [Packet],
        stride: usize,
    ) -> *const Packet {
        // The condition is constant, so that tiles which would spill take no time to compile.
        if const { ROWS > V::TILE.rows || PANELS > V::TILE.widest(ROWS) } {
            unreachable!("a tile is chosen to fit the registers");
        }
        let Slab { depth, panel_stride, mut next, .. } = *slab;
        // As in `c += a · b`, `a` is the tile's rows, `b` its panels and `c` its sums.
        let mut b: [&[Packet]; PANELS] = [&[]; PANELS];
        for panel in 0..PANELS {
            b[panel] = &slab.panels[panel * panel_stride..][..depth];
        }
        let start = slab.start.map(|start| &start[..PANELS]);
        // The halves of a pair take turns where they must be widened. Unless the compiler is kept from seeing that both
        // read the same words, it holds them all in between, and spills the sums.
        let again = if PER_WORD == 2 && !V::HAS_BF16 { std::hint::black_box(0) } else { 0 };
        for (tile, a) in slab.rows.as_chunks::<ROWS>().0.iter().enumerate() {
            let mut a = *a;
            let sums = &mut sums[tile * ROWS * stride..][..(ROWS - 1) * stride + PANELS];
            let mut c = [[V::splat(0.0); PANELS]; ROWS];
            let (first, first_stride) = match start {
                Some(start) => (start.as_ptr(), 0),
                None => (sums.as_ptr(), stride),
            };
            for row in 0..ROWS {
                a[row] = &a[row][..depth];
                for panel in 0..PANELS {
                    // SAFETY: `start` and `sums` were cut to exactly these packets.
                    c[row][panel] = V::load(unsafe { &*first.add(row * first_stride + panel) });
                }
            }

            // These are macros because a closure would be compiled without the vector instructions.
            macro_rules! sweep {
                ($k:expr, |$value:ident, $weights:ident, $sum:ident| $next_sum:expr) => {
                    for row in 0..ROWS {
                        // SAFETY: k is below `depth`, the length of every slice in `a` and `b`.
                        let $value = V::splat(unsafe { *a[row].get_unchecked($k) });
                        for panel in 0..PANELS {
                            // SAFETY: as above.
                            let $weights = V::load(unsafe { b[panel].get_unchecked($k) });
                            let $sum = c[row][panel];
                            c[row][panel] = $next_sum;
                        }
                    }
                };
            }
            macro_rules! multiply_add {
                ($k:expr) => {
                    if const { PER_WORD == 1 } {
                        sweep!($k, |value, weights, sum| value.mul_add(weights, sum));
                    } else if const { V::HAS_BF16 } {
                        sweep!($k, |value, weights, sum| value.dot_pairs(weights, sum));
                    } else {
                        sweep!($k, |value, weights, sum| value.high_halves().mul_add(weights.high_halves(), sum));
                        sweep!($k + again, |value, weights, sum| value.low_halves().mul_add(weights.low_halves(), sum));
                    }
                };
            }
            for turn in 0..depth / UNROLL {
                for panel in 0..PANELS {
                    let ahead = next.wrapping_add(panel * panel_stride);
                    prefetch(ahead);
                    if pace > size_of::<Packet>() {
                        for packet in 1..UNROLL {
                            prefetch(ahead.wrapping_add(packet));
                        }
                    }
                }
                next = next.wrapping_byte_add(pace);
                multiply_add!(UNROLL * turn);
                multiply_add!(UNROLL * turn + 1);
                multiply_add!(UNROLL * turn + 2);
                multiply_add!(UNROLL * turn + 3);
            }
            for k in depth - depth % UNROLL..depth {
                multiply_add!(k);
            }

            for row in 0..ROWS {
                for panel in 0..PANELS {
                    // SAFETY: `sums` was cut to exactly these packets.
                    *unsafe { sums.get_unchecked_mut(row * stride + panel) } = c[row][panel].packet();
                }
            }
        }
        next
    }
}
