//! The unit in which rows are stored and computed.

pub(in crate::backend::cpu) const LANES: usize = 16;

/// Sixteen channels, which fill one cache line. Rows are whole packets, and the channels past a row's width are zero.
pub(in crate::backend::cpu) type Packet = [f32; LANES];

/// The same channels in bf16.
pub(in crate::backend::cpu) type HalfPacket = [u16; LANES];

pub(in crate::backend::cpu) fn packets_for(floats: usize) -> usize {
    floats.div_ceil(LANES)
}
