//! Sixteen-lane vectors, and the run-time choice of the instructions behind them.
//!
//! A kernel is written once, over [`Vector`], inside [`vectorized!`], which compiles it for every instruction set.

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

#[cfg(not(target_arch = "x86_64"))]
use plain as baseline;
#[cfg(target_arch = "x86_64")]
use x86 as baseline;

pub(super) use baseline::{prefetch, processor_name};
pub(super) use packet::{HalfPacket, LANES, Packet, packets_for};
pub(super) use tile_shape::TileShape;
pub(super) use vector::{SUBNORMAL_GUARD, Vector};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Instructions {
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// An instruction set that this processor has, and the tiles that suit its registers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Isa {
    pub name: &'static str,
    /// This is private, since holding a value is the proof that its instructions were detected.
    instructions: Instructions,
    pub tile: TileShape,
}

impl Isa {
    pub const PLAIN: Isa = Isa { name: "plain", instructions: Instructions::Plain, tile: TileShape::PLAIN };

    /// The instruction sets of this processor, fastest first.
    pub fn available() -> Vec<Isa> {
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            if is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw") {
                available.push(Isa {
                    name: "avx512bf16",
                    instructions: Instructions::Avx512Bf16,
                    tile: TileShape::AVX512,
                });
            }
            if is_x86_feature_detected!("avx512f") {
                available.push(Isa { name: "avx512", instructions: Instructions::Avx512, tile: TileShape::AVX512 });
            }
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                available.push(Isa { name: "avx2", instructions: Instructions::Avx2, tile: TileShape::AVX2 });
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            available.push(Isa { name: "neon", instructions: Instructions::Neon, tile: TileShape::NEON });
        }
        available.push(Isa::PLAIN);
        available
    }

    /// Whether one instruction multiplies and adds pairs of bf16.
    pub fn has_bf16(&self) -> bool {
        match self.instructions {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512Bf16 => true,
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 | Instructions::Avx512 => false,
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => false,
            Instructions::Plain => false,
        }
    }

    #[inline(always)]
    pub fn instructions(&self) -> Instructions {
        self.instructions
    }
}

/// Turns `fn name<V>(arguments)` into `fn name(isa, arguments)`, which runs the body compiled for `isa`, with `V` as
/// its [`Vector`].
macro_rules! vectorized {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$vector:ident $(, const $constant:ident: usize)*>
            ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$attribute])*
        $visibility fn $name<$(const $constant: usize),*>(
            isa: &$crate::backend::cpu::simd::Isa,
            $($argument: $type),*
        ) $(-> $result)? {
            use $crate::backend::cpu::simd;

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters, reason = "some loops are left to the compiler to vectorise")]
            fn generic<$vector: simd::Vector $(, const $constant: usize)*>($($argument: $type),*) $(-> $result)? $body

            #[inline(never)]
            fn plain<$(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::plain::Plain $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2<$(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx2 $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            fn avx512<$(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx512 $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512bf16,avx512bw")]
            fn avx512bf16<$(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::x86::Avx512Bf16 $(, $constant)*>($($argument),*)
            }

            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "neon")]
            fn neon<$(const $constant: usize),*>($($argument: $type),*) $(-> $result)? {
                generic::<simd::neon::Neon $(, $constant)*>($($argument),*)
            }

            match isa.instructions() {
                simd::Instructions::Plain => plain::<$($constant),*>($($argument),*),
                #[cfg(target_arch = "x86_64")]
                // SAFETY: an `Isa` only holds instructions that were detected.
                simd::Instructions::Avx2 => unsafe { avx2::<$($constant),*>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                simd::Instructions::Avx512 => unsafe { avx512::<$($constant),*>($($argument),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                simd::Instructions::Avx512Bf16 => unsafe { avx512bf16::<$($constant),*>($($argument),*) },
                #[cfg(target_arch = "aarch64")]
                // SAFETY: as above.
                simd::Instructions::Neon => unsafe { neon::<$($constant),*>($($argument),*) },
            }
        }
    )*};
}
pub(super) use vectorized;
