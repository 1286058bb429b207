//! The one matrix-product loop: a block of sums in cache, advanced tile by tile in registers.
//!
//! The left operand is a slice per row, wherever it lives. The right one is *panels*: 16 columns, stored as one packet
//! for each step of the sum. Floats are summed in a single chain, in order, and integers exactly. So no choice of tiles,
//! blocks or threads changes a bit of the result.

use super::arithmetic::Arithmetic;
use super::simd::{Isa, Packet, prefetch, vectorized};
use super::step::{Step, with_step};

/// The rows of AMX's tile.
pub(super) const AMX_ROWS: usize = 32;
const MAX_TILE_ROWS: usize = 6;
/// How many steps of the sum one turn of the inner loop takes.
const UNROLL: usize = 4;
/// A lone tile on long panels prefetches this many packets ahead of itself, rather than the next group.
const STREAM_LEAD: usize = 16;

/// One stretch of a block's sums.
pub(super) struct Slab<'a> {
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
    /// What every row starts from, in the first slab.
    pub start: Option<&'a [Packet]>,
    /// Where the panels of the next slab begin. They are only prefetched.
    pub next: *const Packet,
}

#[cfg(target_arch = "x86_64")]
impl Slab<'_> {
    /// AMX stores whole tiles of sums, which a few rows do not repay. Vectors give the same integers, but
    /// would round bf16's sums in another order.
    fn suits_amx(&self, isa: &Isa) -> bool {
        self.arithmetic.runs_on_amx(isa) && !(self.arithmetic.is_scaled() && self.rows.len() <= isa.tile.rows)
    }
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

    /// Adds `slab`'s product.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn advance(&mut self, isa: &Isa, slab: &Slab, scratch: &mut [Packet]) {
        #[cfg(target_arch = "x86_64")]
        if slab.suits_amx(isa) {
            return super::tile_amx::advance(isa, self, slab, scratch);
        }
        let kernels = with_step!(isa, slab.arithmetic, S => &const { heights::<S>() });
        self.advance_in_vectors(&isa.without_bf16(), kernels, slab);
    }

    /// A group of panels stays in the first-level cache while all rows pass by it.
    fn advance_in_vectors(&mut self, isa: &Isa, kernels: &TileTable, slab: &Slab) {
        // Tiles are of nearly equal height, since a short one has too few sums to hide the multiply-add's latency.
        let tiles = slab.rows.len().div_ceil(isa.tile.rows);
        let height = slab.rows.len() / tiles;
        // This many tiles have one more row, and come first.
        let taller = slab.rows.len() % tiles;
        let (tall, short) = slab.rows.split_at(taller * (height + 1));
        let widest = isa.tile.widest(height + usize::from(taller > 0));
        // By the end of the last tile, the next group has been prefetched.
        let pace = (UNROLL * size_of::<Packet>()).div_ceil(tiles);
        let mut packet = 0;
        while packet < self.packets {
            let log_width = widest.min(self.packets - packet).ilog2() as usize;
            let end = packet + (1 << log_width);
            let panels = &slab.panels[packet * slab.panel_stride..];
            let next = match (tiles, end < self.packets) {
                // A lone tile waits for memory, so it looks a whole slab ahead, unless its slab is the whole sum.
                (1, _) if slab.arithmetic.is_scaled() => slab.next.wrapping_add(packet * slab.panel_stride),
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

const fn widths<S: Step, const ROWS: usize>() -> [Tiles; 3] {
    [tiles::<S, ROWS, 1>, tiles::<S, ROWS, 2>, tiles::<S, ROWS, 4>]
}

const fn heights<S: Step>() -> TileTable {
    [widths::<S, 1>(), widths::<S, 2>(), widths::<S, 3>(), widths::<S, 4>(), widths::<S, 5>(), widths::<S, 6>()]
}

/// The kernels of one arithmetic, by their height less one and the logarithm of their width.
type TileTable = [[Tiles; 3]; MAX_TILE_ROWS];

vectorized! {
    /// Advances a column of tiles. Each turn prefetches `pace` bytes more of the next panels, and the result says how
    /// far that got.
    #[allow(clippy::needless_range_loop, reason = "the indices name registers")]
    fn tiles<V; S: Step, const ROWS: usize, const PANELS: usize>(
        slab: &Slab,
        pace: usize,
        sums: &mut [Packet],
        stride: usize,
    ) -> *const Packet {
        // The condition is constant, so that tiles which would spill take no time to compile.
        if const { V::BORROWS_TILES || ROWS > V::TILE.rows || PANELS > V::TILE.widest(ROWS) } {
            unreachable!("a tile is chosen to fit the registers");
        }
        let Slab { depth, panel_stride, mut next, .. } = *slab;
        // As in `c += a · b`, `a` is the tile's rows, `b` its panels and `c` its sums.
        let mut b: [&[Packet]; PANELS] = [&[]; PANELS];
        for panel in 0..PANELS {
            b[panel] = &slab.panels[panel * panel_stride..][..depth + usize::from(S::IS_SCALED)];
        }
        let start = slab.start.map(|start| &start[..PANELS]);
        // The halves of a pair take turns where they must be widened. Unless the compiler is kept from seeing that both
        // read the same words, it holds them all in between, and spills the sums.
        let again = if S::TAKES_TURNS { std::hint::black_box(0) } else { 0 };
        for (tile, rows) in slab.rows.as_chunks::<ROWS>().0.iter().enumerate() {
            let sums = &mut sums[tile * ROWS * stride..][..(ROWS - 1) * stride + PANELS];
            let (before, before_stride) = match start {
                Some(start) => (start.as_ptr(), 0),
                None => (sums.as_ptr(), stride),
            };
            let mut a: [&[f32]; ROWS] = [&[]; ROWS];
            let mut c = [[V::splat(0.0); PANELS]; ROWS];
            for row in 0..ROWS {
                a[row] = &rows[row][slab.first..][..depth];
                for panel in 0..PANELS {
                    c[row][panel] = if S::HAS_OFFSET {
                        V::splat(rows[row][slab.scale_at + 1])
                    } else if S::IS_SCALED {
                        V::splat(0.0)
                    } else {
                        // SAFETY: `start` and `sums` were cut to exactly these packets.
                        V::load(unsafe { &*before.add(row * before_stride + panel) })
                    };
                }
            }

            // These are macros because a closure would be compiled without the vector instructions.
            macro_rules! sweep {
                ($k:expr, $half:literal) => {
                    for row in 0..ROWS {
                        // SAFETY: k is below `depth`, and every slice in `a` and `b` is that long.
                        let value = V::splat(unsafe { *a[row].get_unchecked($k) });
                        for panel in 0..PANELS {
                            // SAFETY: as above.
                            let weights = V::load(unsafe { b[panel].get_unchecked($k) });
                            c[row][panel] = S::add($half, value, weights, c[row][panel]);
                        }
                    }
                };
            }
            macro_rules! multiply_add {
                ($k:expr) => {
                    sweep!($k, 0);
                    if const { S::TAKES_TURNS } {
                        sweep!($k + again, 1);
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

            if const { S::IS_SCALED } {
                for row in 0..ROWS {
                    let row_scale = V::splat(rows[row][slab.scale_at]);
                    for panel in 0..PANELS {
                        let scaled = c[row][panel].integers_to_floats() * V::load(&b[panel][depth]);
                        // SAFETY: as where floats load these.
                        let sum = V::load(unsafe { &*before.add(row * before_stride + panel) });
                        c[row][panel] = scaled.mul_add(row_scale, sum);
                    }
                }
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
