//! The tile of sums that fits each instruction set's registers.

#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cpu) struct TileShape {
    pub rows: usize,
    /// How many packets the vector registers hold.
    pub registers: usize,
    /// How far a tile runs along the sum, so that its weights stay in the first-level cache.
    pub depth: usize,
}

impl TileShape {
    pub const PLAIN: TileShape = TileShape { rows: 2, registers: 4, depth: 256 };
    /// A sixth row would make the compiler spill registers.
    #[cfg(target_arch = "aarch64")]
    pub const NEON: TileShape = TileShape { rows: 5, registers: 8, depth: 256 };
    #[cfg(target_arch = "x86_64")]
    pub const AVX2: TileShape = TileShape { rows: 6, registers: 8, depth: 256 };
    #[cfg(target_arch = "x86_64")]
    pub const AVX512: TileShape = TileShape { rows: 6, registers: 32, depth: 128 };

    /// The most panels in a tile of `rows` rows. The registers hold the sums, a packet of each panel, and the row's
    /// value.
    pub const fn widest(&self, rows: usize) -> usize {
        // A single row needs no panel twice, so it keeps none in a register.
        let per_panel = if rows > 1 { rows + 1 } else { 1 };
        match (self.registers - 1) / per_panel {
            0..2 => 1,
            2..4 => 2,
            _ => 4,
        }
    }
}
