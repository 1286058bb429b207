//! The one matrix-product loop: a block of sums in cache, advanced tile by tile in registers.
//!
//! The left operand is a slice per row, wherever it lives. The right one is *panels*: 16 columns, stored as one packet
//! for each step of the sum. Floats are summed in a single chain, in order, and integers exactly. So no choice of tiles,
//! blocks or threads changes a bit of the result.

use super::block::{Block, Factors};
use super::step::{Step, with_step};
use crate::backend::cpu::simd::{Isa, Packet, prefetch, vectorized};

const MAX_TILE_ROWS: usize = 6;
/// How many steps of the sum one turn of the inner loop takes.
const UNROLL: usize = 4;
/// A lone tile on long panels prefetches this many packets ahead of itself, rather than the next group.
const STREAM_LEAD: usize = 16;
/// Processors foresee one stream in each page of memory, which holds this many packets.
const PAGE_PACKETS: usize = 4096 / size_of::<Packet>();

/// Adds the product of `factors` to `block`. A group of panels stays in the first-level cache while all rows pass by it.
pub fn advance(isa: &Isa, block: &mut Block, factors: &Factors) {
    let kernels = with_step!(isa, factors.arithmetic, S => &const { heights::<S>() });
    let isa = &isa.without_bf16();
    // Tiles are of nearly equal height, since a short one has too few sums to hide the multiply-add's latency.
    let tiles = factors.rows.len().div_ceil(isa.tile.rows);
    let height = factors.rows.len() / tiles;
    // This many tiles have one more row, and come first.
    let taller = factors.rows.len() % tiles;
    let (tall, short) = factors.rows.split_at(taller * (height + 1));
    // A lone tile waits for memory, so it reads panels that share a page one after another.
    let is_one_stream = tiles == 1 && factors.arithmetic.is_scaled() && 2 * factors.panel_stride <= PAGE_PACKETS;
    let widest = if is_one_stream { 1 } else { isa.tile.widest(height + usize::from(taller > 0)) };
    // By the end of the last tile, the next group has been prefetched.
    let pace = (UNROLL * size_of::<Packet>()).div_ceil(tiles);
    let mut packet = 0;
    while packet < block.packets {
        let log_width = widest.min(block.packets - packet).ilog2() as usize;
        let end = packet + (1 << log_width);
        let panels = &factors.panels[packet * factors.panel_stride..];
        let next = what_to_prefetch(factors, tiles == 1, packet, (end < block.packets).then_some(end));
        let start = factors.start.map(|start| &start[packet..]);
        let mut group = Factors { rows: tall, panels, start, next, ..*factors };
        if taller > 0 {
            group.next = kernels[height][log_width](isa, &group, pace, &mut block.sums[packet..], block.stride);
        }
        group.rows = short;
        let sums = &mut block.sums[tall.len() * block.stride + packet..];
        kernels[height - 1][log_width](isa, &group, pace, sums, block.stride);
        packet = end;
    }
}

/// Returns where to prefetch from while the group of panels at `packet` is multiplied.
#[inline]
fn what_to_prefetch(factors: &Factors, is_lone_tile: bool, packet: usize, next_group: Option<usize>) -> *const Packet {
    let panel = |packet: usize| factors.panels[packet * factors.panel_stride..].as_ptr();
    // A lone tile waits for memory, so it looks a whole stretch ahead, unless its stretch is the whole sum.
    if is_lone_tile && factors.arithmetic.is_scaled() {
        factors.next.wrapping_add(packet * factors.panel_stride)
    } else if is_lone_tile && factors.depth > 2 * STREAM_LEAD {
        panel(packet).wrapping_add(STREAM_LEAD)
    } else {
        next_group.map_or(factors.next, panel)
    }
}

type Tiles = fn(&Isa, &Factors, usize, &mut [Packet], usize) -> *const Packet;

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
        factors: &Factors,
        pace: usize,
        sums: &mut [Packet],
        stride: usize,
    ) -> *const Packet {
        // The condition is constant, so that tiles which would spill take no time to compile.
        if const { V::BORROWS_TILES || ROWS > V::TILE.rows || PANELS > V::TILE.widest(ROWS) } {
            unreachable!("a tile is chosen to fit the registers");
        }
        let Factors { depth, panel_stride, mut next, .. } = *factors;
        // As in `c += a · b`, `a` is the tile's rows, `b` its panels and `c` its sums.
        let mut b: [&[Packet]; PANELS] = [&[]; PANELS];
        for panel in 0..PANELS {
            b[panel] = &factors.panels[panel * panel_stride..][..depth + usize::from(S::IS_SCALED)];
        }
        let start = factors.start.map(|start| &start[..PANELS]);
        // The halves of a pair take turns where they must be widened. Unless the compiler is kept from seeing that both
        // read the same words, it holds them all in between, and spills the sums.
        let again = if S::TAKES_TURNS { std::hint::black_box(0) } else { 0 };
        for (tile, rows) in factors.rows.as_chunks::<ROWS>().0.iter().enumerate() {
            let sums = &mut sums[tile * ROWS * stride..][..(ROWS - 1) * stride + PANELS];
            let (before, before_stride) = match start {
                Some(start) => (start.as_ptr(), 0),
                None => (sums.as_ptr(), stride),
            };
            let mut a: [&[f32]; ROWS] = [&[]; ROWS];
            let mut c = [[V::splat(0.0); PANELS]; ROWS];
            for row in 0..ROWS {
                a[row] = &rows[row][factors.first..][..depth];
                for panel in 0..PANELS {
                    c[row][panel] = if S::HAS_OFFSET {
                        V::splat(rows[row][factors.scale_at + 1])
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
                    let row_scale = V::splat(rows[row][factors.scale_at]);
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
