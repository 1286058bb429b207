//! NEON vectors.

use std::arch::aarch64::*;

use super::tile_shape::TileShape;
use super::vector::vector;

vector!(Neon([float32x4_t; 4]) {
    tile: TileShape::NEON,
    splat: vdupq_n_f32,
    add: vaddq_f32,
    sub: vsubq_f32,
    mul: vmulq_f32,
    div: vdivq_f32,
    max: vmaxq_f32,
    min: vminq_f32,
    zip_low: vzip1q_f32,
    zip_high: vzip2q_f32,
    mul_add: |a, b, c| vfmaq_f32(c, a, b),
    shift_to_exponent: |x| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x))),
    low_halves: |x| vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(x))),
    high_halves: |x| vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(x), vdupq_n_u32(!0xffff))),
});
