//! Sixteen-lane vectors, and the run-time choice of the instructions behind them.
//!
//! A kernel is written once, over [`Vector`], inside [`vectorized!`], which compiles it for every instruction set.

#[cfg(target_arch = "x86_64")]
pub(super) mod amx;
mod isa;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
mod packet;
pub(super) mod plain;
#[cfg(test)]
mod tests;
mod tile_shape;
mod vector;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_integers;

#[cfg(not(target_arch = "x86_64"))]
use plain as baseline;
#[cfg(target_arch = "x86_64")]
use x86 as baseline;

pub(super) use baseline::{prefetch, processor_name};
pub(super) use isa::{ByteCode, Instructions, Isa};
pub(super) use packet::{HalfPacket, LANES, Packet, packets_for};
#[cfg(test)]
pub(super) use tile_shape::TileShape;
pub(super) use vector::{COARSE_SERIES, FINE_SERIES, ROUNDER, SUBNORMAL_GUARD, Vector};

/// Turns `fn name<V>(arguments)` into `fn name(isa, arguments)`, which runs the body compiled for `isa`, with `V` as
/// its [`Vector`]. Types follow `V` after semicolons, and constants after commas.
macro_rules! vectorized {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$vector:ident $(; $kind:ident: $bound:ident)* $(, const $constant:ident: usize)*>
            ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$attribute])*
        $visibility fn $name<$($kind: $bound,)* $(const $constant: usize),*>(
            isa: &$crate::backend::cpu::simd::Isa,
            $($argument: $type),*
        ) $(-> $result)? {
            use $crate::backend::cpu::simd;

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters, reason = "some loops are left to the compiler to vectorise")]
            fn generic<$vector: simd::Vector $(, $kind: $bound)* $(, const $constant: usize)*>(
                $($argument: $type),*
            ) $(-> $result)? $body

            #[inline(never)]
            fn plain<$($kind: $bound,)* $(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::plain::Plain $(, $kind)* $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2<$($kind: $bound,)* $(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx2 $(, $kind)* $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512bw")]
            fn avx512<$($kind: $bound,)* $(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx512 $(, $kind)* $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512bf16,avx512bw")]
            fn avx512bf16<$($kind: $bound,)* $(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx512Bf16 $(, $kind)* $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "neon")]
            fn neon<$($kind: $bound,)* $(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::neon::Neon $(, $kind)* $(, $constant)*>($($argument),*)
            }

            match isa.instructions() {
                simd::Instructions::Plain => plain::<$($kind,)* $($constant),*>($($argument),*),
                #[cfg(target_arch = "x86_64")]
                // SAFETY: an `Isa` only holds instructions that were detected.
                simd::Instructions::Avx2 => unsafe { avx2::<$($kind,)* $($constant),*>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                simd::Instructions::Avx512 => unsafe { avx512::<$($kind,)* $($constant),*>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                simd::Instructions::Avx512Bf16 => unsafe { avx512bf16::<$($kind,)* $($constant),*>($($argument),*) },
                #[cfg(target_arch = "aarch64")]
                // SAFETY: as above.
                simd::Instructions::Neon => unsafe { neon::<$($kind,)* $($constant),*>($($argument),*) },
            }
        }
    )*};
}
pub(super) use vectorized;
