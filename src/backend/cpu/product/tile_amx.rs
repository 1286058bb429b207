//! The matrix-product loop on AMX, whose tile is 32 rows by two panels.
//!
//! A register's rows must be evenly spaced, so each *band* of rows is first copied side by side. It then stays in the
//! first-level cache while the stretch's panels stream past it from the second.

use super::arithmetic::LONGEST_STRETCH;
use super::block::{AMX_ROWS, Block, Factors};
use crate::backend::cpu::memory::{span, stride_for};
use crate::backend::cpu::simd::amx::Amx;
use crate::backend::cpu::simd::x86::Avx512;
use crate::backend::cpu::simd::{Isa, LANES, Packet, Vector, prefetch};

/// The distance between the copied rows.
const BAND_STRIDE: usize = stride_for(LONGEST_STRETCH / LANES);

/// AMX stores whole tiles of sums, which a few rows do not repay. Vectors give the same integers, but would round
/// bf16's sums in another order.
pub fn suits(isa: &Isa, factors: &Factors) -> bool {
    factors.arithmetic.runs_on_amx(isa) && !(factors.arithmetic.is_scaled() && factors.rows.len() <= isa.tile.rows)
}

/// Adds the product of `factors` to `block`, which has room for whole bands.
pub fn advance(block: &mut Block, factors: &Factors, scratch: &mut [Packet]) {
    let amx = Amx::new(factors.depth.min(LANES));
    let run = if factors.arithmetic.is_scaled() { bands::<true> } else { bands::<false> };
    // SAFETY: AMX is only detected together with AVX-512.
    unsafe { run(&amx, block, factors, scratch) }
}

#[target_feature(enable = "avx512bw")]
fn bands<const IN_BYTES: bool>(amx: &Amx, block: &mut Block, factors: &Factors, scratch: &mut [Packet]) {
    let (copies, integers) = scratch.split_at_mut(AMX_ROWS * BAND_STRIDE);
    let band_count = factors.rows.len().div_ceil(AMX_ROWS);
    let rows_ahead_per_tile = AMX_ROWS.div_ceil(block.packets.div_ceil(2));
    // Between them, the bands prefetch all of the next stretch's panels.
    let pace = factors.depth.min(LANES).div_ceil(band_count);
    let turns = factors.depth.div_ceil(LANES);
    for (index, rows) in factors.rows.chunks(AMX_ROWS).enumerate() {
        for (row, copy) in rows.iter().zip(copies.chunks_mut(BAND_STRIDE)) {
            amx.stage(&row[span(factors.first, factors.filled)], copy);
        }
        let next_rows = &factors.rows[index * AMX_ROWS + rows.len()..];
        let mut next_rows = next_rows.chunks(rows_ahead_per_tile);
        for packet in (0..block.packets).step_by(2) {
            // A lone band reads each weight once, so it looks only as far ahead as its own next tile.
            let panels_ahead = if band_count == 1 && packet + 2 < block.packets {
                factors.panels[(packet + 2) * factors.panel_stride..].as_ptr()
            } else if band_count == 1 {
                factors.next
            } else {
                factors.next.wrapping_add(packet * factors.panel_stride + index * pace * turns)
            };
            let rows_ahead = next_rows.next().unwrap_or_default();
            let tile = Tile { amx, factors, rows, copies, packet, rows_ahead, panels_ahead, pace };
            let sums = &mut block.sums[index * AMX_ROWS * block.stride + packet..];
            match (rows.len() > LANES, packet + 1 < block.packets) {
                (true, true) => tile.advance::<IN_BYTES, true, true>(sums, block.stride, integers),
                (true, false) => tile.advance::<IN_BYTES, true, false>(sums, block.stride, integers),
                (false, true) => tile.advance::<IN_BYTES, false, true>(sums, block.stride, integers),
                (false, false) => tile.advance::<IN_BYTES, false, false>(sums, block.stride, integers),
            }
        }
    }
}

/// A band and the panels from `packet` on. It is `TALL` if it has more than 16 rows, and `WIDE` if it has two panels.
///
/// ```text
///          panel 6   panel 7
/// rows 4   sums 0    sums 1
/// rows 5   sums 2    sums 3
/// ```
struct Tile<'a> {
    amx: &'a Amx,
    factors: &'a Factors<'a>,
    rows: &'a [&'a [f32]],
    copies: &'a [Packet],
    packet: usize,
    /// Each turn prefetches a packet of each of these rows, and `pace` packets of two panels.
    rows_ahead: &'a [&'a [f32]],
    panels_ahead: *const Packet,
    pace: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn advance<const IN_BYTES: bool, const TALL: bool, const WIDE: bool>(
        &self,
        sums: &mut [Packet],
        stride: usize,
        integers: &mut [Packet],
    ) {
        let amx = self.amx;
        // This runs a method on each register of sums that the tile has, at its place among rows `$stride` apart.
        macro_rules! each_register {
            ($method:ident, $packets:expr, $stride:expr, $($mutable:tt)?) => {{
                amx.$method::<0>(&$($mutable)? $packets[..], $stride);
                if WIDE {
                    amx.$method::<1>(&$($mutable)? $packets[1..], $stride);
                }
                if TALL {
                    amx.$method::<2>(&$($mutable)? $packets[LANES * $stride..], $stride);
                }
                if TALL && WIDE {
                    amx.$method::<3>(&$($mutable)? $packets[LANES * $stride + 1..], $stride);
                }
            }};
        }
        match self.factors.start {
            _ if IN_BYTES => {
                amx.clear::<0>();
                amx.clear::<1>();
                amx.clear::<2>();
                amx.clear::<3>();
            }
            Some(start) => {
                let same_row = 0;
                each_register!(load, start[self.packet..], same_row,);
            }
            None => each_register!(load, sums, stride,),
        }
        self.multiply::<IN_BYTES, TALL, WIDE>();
        if IN_BYTES {
            each_register!(store, integers, 2, mut);
            if WIDE {
                self.add_scaled::<2>(integers, sums, stride)
            } else {
                self.add_scaled::<1>(integers, sums, stride)
            }
        } else {
            each_register!(store, sums, stride, mut);
        }
    }

    #[inline(always)]
    fn multiply<const IN_BYTES: bool, const TALL: bool, const WIDE: bool>(&self) {
        let Tile { amx, factors, copies, .. } = *self;
        let panels = &factors.panels[self.packet * factors.panel_stride..];
        for turn in 0..factors.depth.div_ceil(LANES) {
            // The registers are not renamed, so each load comes as long after its register's last use as it can.
            amx.load::<4>(&copies[turn..], BAND_STRIDE);
            amx.stream::<6>(&panels[turn * LANES..]);
            amx.multiply_add::<0, 4, 6>(IN_BYTES);
            if WIDE {
                amx.stream::<7>(&panels[factors.panel_stride + turn * LANES..]);
                amx.multiply_add::<1, 4, 7>(IN_BYTES);
            }
            if TALL {
                amx.load::<5>(&copies[LANES * BAND_STRIDE + turn..], BAND_STRIDE);
                amx.multiply_add::<2, 5, 6>(IN_BYTES);
            }
            if TALL && WIDE {
                amx.multiply_add::<3, 5, 7>(IN_BYTES);
            }
            for row in self.rows_ahead {
                prefetch(row.as_ptr().wrapping_add(factors.first + turn * LANES).cast());
            }
            for packet in span(turn * self.pace, self.pace) {
                prefetch(self.panels_ahead.wrapping_add(packet));
                prefetch(self.panels_ahead.wrapping_add(factors.panel_stride + packet));
            }
        }
    }

    /// Adds a tile of `integers`, two packets to a row, to the `sums` with the scales of its rows and columns.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices name registers")]
    fn add_scaled<const PANELS: usize>(&self, integers: &[Packet], sums: &mut [Packet], stride: usize) {
        let factors = self.factors;
        let mut column_scales = [Avx512::splat(0.0); PANELS];
        for panel in 0..PANELS {
            column_scales[panel] =
                Avx512::load(&factors.panels[(self.packet + panel) * factors.panel_stride + factors.depth]);
        }
        for (index, (row, integers)) in self.rows.iter().zip(integers.as_chunks::<2>().0).enumerate() {
            let row_scale = Avx512::splat(row[factors.scale_at]);
            let offset = Avx512::splat(row[factors.scale_at + 1]);
            let sums = &mut sums[span(index * stride, PANELS)];
            for panel in 0..PANELS {
                let before = match factors.start {
                    Some(start) => Avx512::load(&start[self.packet + panel]),
                    None => Avx512::load(&sums[panel]),
                };
                let scaled =
                    Avx512::load(&integers[panel]).add_integers(offset).integers_to_floats() * column_scales[panel];
                sums[panel] = scaled.mul_add(row_scale, before).packet();
            }
        }
    }
}
