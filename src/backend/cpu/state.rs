//! What a segment carries to its continuation, as one block of words.

use std::ops::Range;
use std::sync::Arc;

use super::memory::{Memory, Meter, span};
use super::row::{Format, Row, RowMut, copy};
use super::simd::{Isa, Packet, packets_for};
use crate::backend::Carried;
use crate::error::{Result, ensure};
use crate::tape::{Network, WeightsId};

/// Where each row of a state lies.
pub(super) struct StateLayout {
    /// One slot for each row, with the softmax's last input at the end.
    slots: Vec<Slot>,
    /// Each of the network's weights that owns any slots has them from this one on.
    first_slots: Vec<Option<usize>>,
}

/// The place of one row in a state.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    first_word: usize,
    pub packets: usize,
    format: Format,
}

impl Slot {
    fn words(self) -> Range<usize> {
        span(self.first_word, self.format.words(0..self.packets).len())
    }

    pub fn part(self, packets: Range<usize>) -> Slot {
        Slot { first_word: self.first_word + self.format.words(packets.clone()).start, packets: packets.len(), ..self }
    }

    pub fn of(self, state: &Memory) -> Row<'_> {
        Row { words: state.floats(self.words()), format: self.format }
    }

    /// # Safety
    /// As for [`Memory::packets_mut`].
    pub unsafe fn of_mut(self, state: &Memory) -> RowMut<'_> {
        // SAFETY: the caller's promise.
        let words = unsafe { state.floats_mut(self.words()) };
        RowMut { words, format: self.format }
    }
}

impl StateLayout {
    pub fn new(network: &Network, format: Format) -> StateLayout {
        let mut layout = StateLayout { slots: Vec::new(), first_slots: vec![None; network.weights.len()] };
        for carry in network.carries() {
            layout.first_slots[carry.owner].get_or_insert(layout.slots.len());
            for _ in 0..carry.rows {
                layout.push(carry.width, if carry.is_running_sum { Format::F32 } else { format });
            }
        }
        layout.push(network.widths[network.softmax.input], format);
        layout
    }

    fn push(&mut self, width: usize, format: Format) {
        let first_word = self.slots.last().map_or(0, |slot| slot.words().end);
        self.slots.push(Slot { first_word, packets: packets_for(width), format });
    }

    /// A convolution's rows are its last inputs, oldest first, and then its scan's `m`. An LSTM's recurrent weights have
    /// `h` and `c`.
    pub fn row(&self, weights: WeightsId, row: usize) -> Slot {
        self.slots[self.first_slots[weights].expect("the weights carry rows") + row]
    }

    /// The softmax's last input.
    pub fn output(&self) -> Slot {
        self.slots[self.slots.len() - 1]
    }

    pub fn allocate(&self, meter: &Arc<Meter>) -> Result<Memory> {
        Memory::new(meter, packets_for(self.output().words().end))
    }

    /// Writes every row in f32, so that any precision can import it.
    pub fn export(&self, isa: &Isa, state: &Carried) -> Vec<u8> {
        let mut bytes = Vec::new();
        for slot in &self.slots {
            let mut packets = vec![Packet::default(); slot.packets];
            copy(isa, slot.of(open(state)), RowMut::of(&mut packets));
            bytes.extend_from_slice(bytemuck::cast_slice(&packets));
        }
        bytes
    }

    pub fn import(&self, isa: &Isa, meter: &Arc<Meter>, bytes: &[u8]) -> Result<Carried> {
        let expected = self.slots.iter().map(|slot| slot.packets).sum::<usize>() * size_of::<Packet>();
        ensure!(bytes.len() == expected, "a state of this model has {expected} bytes, not {}", bytes.len());
        let packets = bytemuck::pod_collect_to_vec::<_, Packet>(bytes);
        let state = self.allocate(meter)?;
        let mut first = 0;
        for slot in &self.slots {
            // SAFETY: nothing else has the new state yet.
            let target = unsafe { slot.of_mut(&state) };
            copy(isa, Row::of(&packets[span(first, slot.packets)]), target);
            first += slot.packets;
        }
        Ok(Arc::new(state))
    }
}

pub(super) fn open(state: &Carried) -> &Memory {
    state.downcast_ref().expect("a state goes back to the backend that made it")
}
