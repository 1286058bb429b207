//! NEON vectors.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::must_cast;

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
    integers_to_floats: |x| vcvtq_f32_s32(vreinterpretq_s32_f32(x)),
    sqrt: |x| vsqrtq_f32(x),
}
    vector!(@dot dot_int16, 4, dot_int16, dot_int16);
    vector!(@dot dot_int8, 4, dot_int8, fused_dot_int8);
);

#[inline]
#[target_feature(enable = "neon")]
fn dot_int16(values: float32x4_t, weights: float32x4_t, sums: float32x4_t) -> float32x4_t {
    let [a, b]: [int16x8_t; 2] = must_cast([values, weights]);
    let pairs = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
    must_cast(vaddq_s32(must_cast(sums), pairs))
}

/// No byte is −128, so the sum of two products fits 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn dot_int8(values: float32x4_t, weights: float32x4_t, sums: float32x4_t) -> float32x4_t {
    let [a, b]: [int8x16_t; 2] = must_cast([values, weights]);
    let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    must_cast(vpadalq_s16(must_cast(sums), pairs))
}

/// Rust has no stable intrinsic for `sdot`.
///
/// # Safety
/// The processor must have the dot-product extension.
#[inline(always)]
unsafe fn fused_dot_int8(values: float32x4_t, weights: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            ".arch_extension dotprod",
            "sdot {sums:v}.4s, {values:v}.16b, {weights:v}.16b",
            sums = inout(vreg) sums, values = in(vreg) values, weights = in(vreg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
