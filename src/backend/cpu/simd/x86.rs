//! AVX2 and AVX-512 vectors, and what every x86-64 processor has.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::must_cast;

use super::packet::{HalfPacket, LANES, Packet};
use super::tile_shape::TileShape;
use super::vector::vector;
use super::x86_integers::{ymm, zmm};

vector!(Avx2([__m256; 2]) {
    tile: TileShape::AVX2,
    splat: _mm256_set1_ps,
    add: _mm256_add_ps,
    sub: _mm256_sub_ps,
    mul: _mm256_mul_ps,
    div: _mm256_div_ps,
    max: _mm256_max_ps,
    min: _mm256_min_ps,
    zip_low: _mm256_unpacklo_ps,
    zip_high: _mm256_unpackhi_ps,
    mul_add: |a, b, c| _mm256_fmadd_ps(a, b, c),
    shift_to_exponent: |x| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x))),
    low_halves: |x| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(x))),
    high_halves: |x| _mm256_castsi256_ps(_mm256_and_si256(_mm256_castps_si256(x), _mm256_set1_epi32(!0xffff))),
    integers_to_floats: |x| _mm256_cvtepi32_ps(_mm256_castps_si256(x)),
    sqrt: |x| _mm256_sqrt_ps(x),
}
    vector!(@dot dot_int16, 2, ymm::dot_int16, ymm::fused_dot_int16);
    vector!(@dot dot_int8, 2, ymm::dot_int8, ymm::fused_dot_int8);
    vector!(@binary max_magnitude, 2, ymm::max_magnitude);
    vector!(@binary join_low_bits, 2, ymm::join_low_bits);

    #[inline(always)]
    fn from_quads(quads: [[f32; 4]; 4]) -> Self {
        let [a, b, c, d]: [__m128; 4] = must_cast(quads);
        // SAFETY: this type is only used where its instructions were detected.
        Self(unsafe { [_mm256_set_m128(b, a), _mm256_set_m128(d, c)] })
    }

    #[inline(always)]
    fn pairs(low: HalfPacket, high: HalfPacket) -> Self {
        let [low, high]: [__m256i; 2] = must_cast([low, high]);
        // SAFETY: as above.
        unsafe {
            let a = _mm256_unpacklo_epi16(low, high);
            let b = _mm256_unpackhi_epi16(low, high);
            Self(must_cast([_mm256_permute2x128_si256::<0x20>(a, b), _mm256_permute2x128_si256::<0x31>(a, b)]))
        }
    }

    #[inline(always)]
    fn widen(halves: HalfPacket) -> Self {
        let [a, b]: [__m128i; 2] = must_cast(halves);
        // SAFETY: as above.
        Self(must_cast(unsafe { [_mm256_cvtepu16_epi32(a), _mm256_cvtepu16_epi32(b)] })).low_halves()
    }
);

macro_rules! avx512 {
    ($name:ident $($item:item)*) => {
        vector!($name([__m512; 1]) {
            tile: TileShape::AVX512,
            splat: _mm512_set1_ps,
            add: _mm512_add_ps,
            sub: _mm512_sub_ps,
            mul: _mm512_mul_ps,
            div: _mm512_div_ps,
            max: _mm512_max_ps,
            min: _mm512_min_ps,
            zip_low: _mm512_unpacklo_ps,
            zip_high: _mm512_unpackhi_ps,
            mul_add: |a, b, c| _mm512_fmadd_ps(a, b, c),
            shift_to_exponent: |x| _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x))),
            low_halves: |x| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(x))),
            high_halves: |x| _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(x), _mm512_set1_epi32(!0xffff))),
            integers_to_floats: |x| _mm512_cvtepi32_ps(_mm512_castps_si512(x)),
            sqrt: |x| _mm512_sqrt_ps(x),
        }
            vector!(@dot dot_int16, 1, zmm::dot_int16, zmm::fused_dot_int16);
            vector!(@dot dot_int8, 1, zmm::dot_int8, zmm::fused_dot_int8);
            vector!(@binary max_magnitude, 1, zmm::max_magnitude);
            vector!(@binary join_low_bits, 1, zmm::join_low_bits);

            #[inline(always)]
            fn from_quads(quads: [[f32; 4]; 4]) -> Self {
                let [a, b, c, d]: [__m128; 4] = must_cast(quads);
                // SAFETY: this type is only used where its instructions were detected.
                unsafe {
                    let first_half = _mm512_insertf32x4::<1>(_mm512_castps128_ps512(a), b);
                    Self([_mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(first_half, c), d)])
                }
            }

            #[inline(always)]
            fn pairs(low: HalfPacket, high: HalfPacket) -> Self {
                // SAFETY: as above.
                unsafe {
                    let low = _mm512_cvtepu16_epi32(must_cast(low));
                    let high = _mm512_castps_si512(Self::widen(high).0[0]);
                    Self([_mm512_castsi512_ps(_mm512_or_si512(low, high))])
                }
            }

            #[inline(always)]
            fn widen(halves: HalfPacket) -> Self {
                // SAFETY: as above.
                Self([unsafe { _mm512_castsi512_ps(_mm512_cvtepu16_epi32(must_cast(halves))) }]).low_halves()
            }

            #[inline(always)]
            fn load_start(values: &[f32]) -> Self {
                let mask = (1u32 << values.len().min(LANES)) - 1;
                // SAFETY: as above, and the mask covers only `values`.
                Self([unsafe { _mm512_maskz_loadu_ps(mask as u16, values.as_ptr()) }])
            }

            #[inline(always)]
            fn low_16_bits(self) -> HalfPacket {
                // SAFETY: as above.
                must_cast(unsafe { _mm512_cvtepi32_epi16(must_cast(self.0)) })
            }

            #[inline(always)]
            fn low_8_bits(self) -> [u8; LANES] {
                // SAFETY: as above.
                must_cast(unsafe { _mm512_cvtepi32_epi8(must_cast(self.0)) })
            }

            #[inline(always)]
            fn sum(self) -> f32 {
                // SAFETY: as above.
                unsafe { _mm512_reduce_add_ps(self.0[0]) }
            }

            #[inline(always)]
            fn largest(self) -> f32 {
                // SAFETY: as above.
                unsafe { _mm512_reduce_max_ps(self.0[0]) }
            }

            #[inline(always)]
            fn largest_magnitude(self) -> f32 {
                // SAFETY: as above.
                f32::from_bits(unsafe { _mm512_reduce_max_epu32(must_cast(self.0)) })
            }

            $($item)*
        );
    };
}

avx512!(Avx512);

impl Avx512 {
    /// Adds lanes that hold 32-bit integers.
    #[inline(always)]
    pub fn add_integers(self, other: Avx512) -> Avx512 {
        // SAFETY: this type is only used where its instructions were detected.
        Avx512(must_cast(unsafe { _mm512_add_epi32(must_cast(self.0), must_cast(other.0)) }))
    }
}

avx512!(Avx512Bf16
    const BORROWS_TILES: bool = true;

    #[inline(always)]
    fn narrow(self) -> HalfPacket {
        // SAFETY: this type is only used where its instructions were detected.
        unsafe { transmute::<__m256bh, HalfPacket>(_mm512_cvtneps_pbh(self.0[0])) }
    }
);

/// Asks for a packet in the second-level cache. The address need not be valid.
#[inline(always)]
pub(in crate::backend::cpu) fn prefetch(packet: *const Packet) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(packet.cast()) }
}

pub(in crate::backend::cpu) fn processor_name() -> String {
    const BRAND_LEAVES: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];
    let words = BRAND_LEAVES.map(__cpuid).map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    String::from_utf8_lossy(bytemuck::bytes_of(&words)).trim_matches(['\0', ' ']).to_owned()
}
