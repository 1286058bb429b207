//! Rows of channels as they are stored, in f32 or in bf16. Kernels compute in f32, and convert as they load and store.
//!
//! Either way a row is 32-bit *words*, typed as `f32`. A word holds a channel, or a pair.

use std::ops::Range;

use super::simd::{HalfPacket, LANES, Packet, Vector, vectorized};

/// The number format of a row in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    F32,
    Bf16,
}

impl Format {
    /// How many values a word holds.
    #[inline(always)]
    pub fn per_word(self) -> usize {
        match self {
            Format::F32 => 1,
            Format::Bf16 => 2,
        }
    }

    /// The words that `values` values take; or the packets of memory that so many packets take.
    #[inline(always)]
    pub fn packed(self, values: usize) -> usize {
        // Each arm divides by a constant, since inner loops call this.
        match self {
            Format::F32 => values,
            Format::Bf16 => values.div_ceil(2),
        }
    }

    /// Where `packets` of a row are among its words.
    #[inline(always)]
    pub fn words(self, packets: Range<usize>) -> Range<usize> {
        let per_packet = match self {
            Format::F32 => LANES,
            Format::Bf16 => LANES / 2,
        };
        packets.start * per_packet..packets.end * per_packet
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub words: &'a [f32],
    pub format: Format,
}

pub(super) struct RowMut<'a> {
    pub words: &'a mut [f32],
    pub format: Format,
}

impl<'a> Row<'a> {
    pub fn of(packets: &'a [Packet]) -> Row<'a> {
        Row { words: packets.as_flattened(), format: Format::F32 }
    }

    #[inline(always)]
    pub fn packets(self) -> usize {
        self.words.len() * self.format.per_word() / LANES
    }

    #[inline(always)]
    pub fn part(self, packets: Range<usize>) -> Row<'a> {
        Row { words: &self.words[self.format.words(packets)], ..self }
    }

    #[inline(always)]
    pub fn load<V: Vector>(self, packet: usize) -> V {
        match self.format {
            Format::F32 => V::load(&self.words.as_chunks().0[packet]),
            Format::Bf16 => V::widen(self.half_packet(packet)),
        }
    }

    /// One packet of a row that is in bf16, as it is stored.
    #[inline(always)]
    pub fn half_packet(self, packet: usize) -> HalfPacket {
        bytemuck::must_cast::<[f32; LANES / 2], _>(self.words.as_chunks().0[packet])
    }
}

impl<'a> RowMut<'a> {
    pub fn of(packets: &'a mut [Packet]) -> RowMut<'a> {
        RowMut { words: packets.as_flattened_mut(), format: Format::F32 }
    }

    #[inline(always)]
    pub fn shared(&self) -> Row<'_> {
        Row { words: self.words, format: self.format }
    }

    #[inline(always)]
    pub fn load<V: Vector>(&self, packet: usize) -> V {
        self.shared().load(packet)
    }

    #[inline(always)]
    pub fn store<V: Vector>(&mut self, packet: usize, values: V) {
        match self.format {
            Format::F32 => self.words.as_chunks_mut().0[packet] = values.packet(),
            Format::Bf16 => {
                self.words.as_chunks_mut::<{ LANES / 2 }>().0[packet] = bytemuck::must_cast(values.narrow())
            }
        }
    }
}

vectorized! {
    /// Copies a row, and converts it where the formats differ.
    pub(super) fn copy<V>(source: Row, target: RowMut) {
        let mut target = target;
        for packet in 0..source.packets() {
            target.store(packet, source.load::<V>(packet));
        }
    }
}
