//! The instruction sets that kernels are compiled for, and which of them this processor has.

use super::tile_shape::TileShape;

/// The instructions behind a [`Vector`](super::Vector).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::cpu) enum Instructions {
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// The same, with one instruction that rounds to bf16.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// How weights are stored in 8 bits, which depends on what the instructions can multiply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::cpu) struct ByteCode {
    /// The largest magnitude.
    pub limit: f32,
    /// This is added to each weight, to make it unsigned.
    pub offset: f32,
}

impl ByteCode {
    pub const SIGNED: ByteCode = ByteCode { limit: 127.0, offset: 0.0 };
    /// VNNI multiplies an unsigned byte with a signed one.
    #[cfg(target_arch = "x86_64")]
    const UNSIGNED: ByteCode = ByteCode { limit: 127.0, offset: 128.0 };
    /// `vpmaddubsw` does too, but saturates the sum of two products at 16 bits, so the weights give up a bit.
    #[cfg(target_arch = "x86_64")]
    const SEVEN_BITS: ByteCode = ByteCode { limit: 63.0, offset: 64.0 };
}

/// An instruction set that this processor has, and the tiles that suit its registers.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cpu) struct Isa {
    pub name: &'static str,
    /// These three are private, since holding a value is the proof that its instructions were detected.
    instructions: Instructions,
    has_dot_products: bool,
    has_amx: bool,
    pub tile: TileShape,
    pub weight_bytes: ByteCode,
}

impl Isa {
    pub const PLAIN: Isa = Isa {
        name: "plain",
        instructions: Instructions::Plain,
        has_dot_products: false,
        has_amx: false,
        tile: TileShape::PLAIN,
        weight_bytes: ByteCode::SIGNED,
    };

    /// The instruction sets of this processor, fastest first.
    pub fn available() -> Vec<Isa> {
        let mut available = vec![Isa::PLAIN];
        #[cfg(target_arch = "x86_64")]
        available.extend(Isa::of_x86());
        #[cfg(target_arch = "aarch64")]
        available.extend(Isa::of_arm());
        available.reverse();
        available
    }

    #[cfg(target_arch = "x86_64")]
    fn of_x86() -> impl Iterator<Item = Isa> {
        let weight_bytes = ByteCode::SEVEN_BITS;
        let avx2 =
            Isa { name: "avx2", instructions: Instructions::Avx2, tile: TileShape::AVX2, weight_bytes, ..Isa::PLAIN };
        let avx512 = Isa { name: "avx512", instructions: Instructions::Avx512, tile: TileShape::AVX512, ..avx2 };
        let with_vnni = |name, isa| Isa { name, has_dot_products: true, weight_bytes: ByteCode::UNSIGNED, ..isa };
        let amx = Isa { instructions: Instructions::Avx512Bf16, has_amx: true, ..with_vnni("amx", avx512) };

        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let has_avx512 = is_x86_feature_detected!("avx512bw");
        let has_avx512_vnni = has_avx512 && is_x86_feature_detected!("avx512vnni");
        let candidates = [
            has_avx2.then_some(avx2),
            (has_avx2 && is_x86_feature_detected!("avxvnni")).then_some(with_vnni("avxvnni", avx2)),
            has_avx512.then_some(avx512),
            has_avx512_vnni.then_some(with_vnni("avx512vnni", avx512)),
            (has_avx512_vnni && is_x86_feature_detected!("avx512bf16") && super::amx::is_usable()).then_some(amx),
        ];
        candidates.into_iter().flatten()
    }

    #[cfg(target_arch = "aarch64")]
    fn of_arm() -> impl Iterator<Item = Isa> {
        use std::arch::is_aarch64_feature_detected;

        let neon = Isa { name: "neon", instructions: Instructions::Neon, tile: TileShape::NEON, ..Isa::PLAIN };
        let with_dot_products = Isa { name: "neondot", has_dot_products: true, ..neon };
        let candidates = [
            is_aarch64_feature_detected!("neon").then_some(neon),
            is_aarch64_feature_detected!("dotprod").then_some(with_dot_products),
        ];
        candidates.into_iter().flatten()
    }

    #[inline(always)]
    pub fn instructions(&self) -> Instructions {
        self.instructions
    }

    /// Whether one instruction multiplies integers and adds them to a sum: VNNI, or Arm's `sdot`.
    pub fn has_dot_products(&self) -> bool {
        self.has_dot_products
    }

    /// Whether Intel's matrix unit multiplies bf16 and 8-bit integers.
    pub fn has_amx(&self) -> bool {
        self.has_amx
    }

    /// Whether pairs of 16-bit integers are multiplied faster than floats.
    pub fn has_fast_int16(&self) -> bool {
        cfg!(target_arch = "x86_64") && self.instructions != Instructions::Plain
    }

    /// The same set with tiles for integers. Without VNNI their products need a register, which AVX2 cannot spare.
    pub fn for_integers(self) -> Isa {
        #[cfg(target_arch = "x86_64")]
        if self.instructions == Instructions::Avx2 && !self.has_dot_products {
            let rows = self.tile.rows.min(TileShape::AVX2.rows - 1);
            return Isa { tile: TileShape { rows, ..self.tile }, ..self };
        }
        self
    }

    /// The same set without its rounding to bf16. Register tiles never round, so one build of them serves both.
    pub fn without_bf16(&self) -> Isa {
        #[cfg(target_arch = "x86_64")]
        if self.instructions == Instructions::Avx512Bf16 {
            return Isa { instructions: Instructions::Avx512, ..*self };
        }
        *self
    }
}
