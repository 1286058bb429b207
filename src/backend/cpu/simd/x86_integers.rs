//! Integer operations on one AVX2 or AVX-512 register, which is typed as floats like every other.
//!
//! The dot products are assembly. Integer sums may be reordered, and given intrinsics the compiler does so until a tile
//! no longer fits the registers. It also lets one build of a vector serve processors with and without VNNI.

/// Multiplying by these adds neighbouring 16-bit sums. They stay in memory, since an AVX2 tile has no register to spare.
#[repr(align(64))]
struct Ones(#[expect(dead_code, reason = "only assembly reads it")] [i16; 32]);
static ONES: Ones = Ones([1; 32]);

/// `$vnni` is the prefix that picks the encoding of the VNNI instructions.
macro_rules! dot_products {
    ($register:ty, $class:ident, $feature:literal, $vnni:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        pub fn dot_int16(values: $register, weights: $register, mut sums: $register) -> $register {
            // SAFETY: the instructions are those of this function's feature.
            unsafe {
                asm!(
                    "vpmaddwd {pairs}, {weights}, {values}",
                    "vpaddd {sums}, {sums}, {pairs}",
                    sums = inout($class) sums, values = in($class) values, weights = in($class) weights,
                    pairs = out($class) _,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }

        #[inline]
        #[target_feature(enable = $feature)]
        pub fn dot_int8(values: $register, weights: $register, mut sums: $register) -> $register {
            // SAFETY: as above, and `ONES` is as long as any register.
            unsafe {
                asm!(
                    "vpmaddubsw {pairs}, {weights}, {values}",
                    "vpmaddwd {pairs}, {pairs}, [{ones}]",
                    "vpaddd {sums}, {sums}, {pairs}",
                    sums = inout($class) sums, values = in($class) values, weights = in($class) weights,
                    pairs = out($class) _, ones = in(reg) &super::ONES,
                    options(pure, readonly, nostack, preserves_flags),
                );
            }
            sums
        }

        dot_products!(@fused fused_dot_int16, $register, $class, $feature, concat!($vnni, "vpdpwssd"));
        dot_products!(@fused fused_dot_int8, $register, $class, $feature, concat!($vnni, "vpdpbusd"));
    };
    (@fused $name:ident, $register:ty, $class:ident, $feature:literal, $instruction:expr) => {
        /// # Safety
        /// The processor must have VNNI for registers of this size.
        #[inline]
        #[target_feature(enable = $feature)]
        pub unsafe fn $name(values: $register, weights: $register, mut sums: $register) -> $register {
            // SAFETY: the caller's promise.
            unsafe {
                asm!(
                    concat!($instruction, " {sums}, {weights}, {values}"),
                    sums = inout($class) sums, values = in($class) values, weights = in($class) weights,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    };
}

pub(super) mod ymm {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use bytemuck::must_cast;

    dot_products!(__m256, ymm_reg, "avx2", "{{vex}} ");

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn max_magnitude(largest: __m256, other: __m256) -> __m256 {
        let magnitude = _mm256_and_si256(must_cast(other), _mm256_set1_epi32(i32::MAX));
        must_cast(_mm256_max_epi32(must_cast(largest), magnitude))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn join_low_bits(low: __m256, high: __m256) -> __m256 {
        must_cast(_mm256_blend_epi16::<0xaa>(must_cast(low), _mm256_slli_epi32::<16>(must_cast(high))))
    }
}

pub(super) mod zmm {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use bytemuck::must_cast;

    dot_products!(__m512, zmm_reg, "avx512bw", "");

    #[inline]
    #[target_feature(enable = "avx512bw")]
    pub fn max_magnitude(largest: __m512, other: __m512) -> __m512 {
        must_cast(_mm512_max_epi32(must_cast(largest), must_cast(_mm512_abs_ps(other))))
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    pub fn join_low_bits(low: __m512, high: __m512) -> __m512 {
        must_cast(_mm512_mask_blend_epi16(0xaaaa_aaaa, must_cast(low), _mm512_slli_epi32::<16>(must_cast(high))))
    }
}
