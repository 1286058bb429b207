//! Sorts a batch's rows into the softmax's tails. The host knows the targets, so the device never has to.
//!
//! Which tail a word falls in is as good as random, so nothing here branches on it. Targets are read as `i32`, in
//! which [`NO_TARGET`] is -1 and lies below every cutoff.

use crate::data::NO_TARGET;
use crate::tape::{MAX_TAILS, Softmax};

const _: () = assert!(NO_TARGET as i32 == -1);

/// How many rows have a target, and how many of those are in each tail.
pub fn count_targets(softmax: &Softmax, targets: &[u32]) -> (usize, [usize; MAX_TAILS]) {
    let targets: &[i32] = bytemuck::cast_slice(targets);
    let at_least = |id: usize| targets.iter().map(|&target| u32::from(target >= id as i32)).sum::<u32>() as usize;
    let mut counts = [0; MAX_TAILS];
    let mut in_later_tails = 0;
    for (count, tail) in counts.iter_mut().zip(&softmax.tails).rev() {
        *count = at_least(tail.ids.start) - in_later_tails;
        in_later_tails += *count;
    }
    (at_least(0), counts)
}

/// The upload's arrays about tails. All tails' rows share one numbering, of *slots*. Everywhere, -1 is none.
pub struct TailLists<'a> {
    /// Each row's target. It comes in holding word ids, and a tail's words are replaced by that tail's class in the
    /// head.
    pub head_targets: &'a mut [i32],
    /// Each row's slot.
    pub slots: &'a mut [i32],
    /// Each slot's row.
    pub slot_rows: &'a mut [i32],
    /// Each slot's target, numbered within its tail.
    pub slot_targets: &'a mut [i32],
}

/// Rows are looked through this many at a time, so that the list of those in a tail stays on the stack.
const CHUNK_ROWS: usize = 256;

impl TailLists<'_> {
    /// `first_slots` has the number of each tail's first slot.
    pub fn fill(self, softmax: &Softmax, first_slots: [usize; MAX_TAILS]) {
        self.slots.fill(-1);
        self.slot_rows.fill(-1);
        self.slot_targets.fill(-1);
        let head_words = softmax.head_words as i32;
        let mut first_ids = [i32::MAX; MAX_TAILS + 1];
        for (first, tail) in first_ids.iter_mut().zip(&softmax.tails) {
            *first = tail.ids.start as i32;
        }
        let mut next_slots = first_slots;

        let mut in_tails = [0u8; CHUNK_ROWS];
        for (chunk, targets) in self.head_targets.chunks_mut(CHUNK_ROWS).enumerate() {
            // Every row is written to the list, and only those in a tail are not overwritten by the next.
            let mut count = 0;
            for (offset, &target) in targets.iter().enumerate() {
                in_tails[count % CHUNK_ROWS] = offset as u8;
                count += usize::from(target >= head_words);
            }
            for &offset in &in_tails[..count] {
                let target = &mut targets[usize::from(offset)];
                let tails_reached: u32 = first_ids.iter().map(|&first| u32::from(*target >= first)).sum();
                let tail = tails_reached as usize - 1;
                let row = chunk * CHUNK_ROWS + usize::from(offset);
                let slot = next_slots[tail];
                next_slots[tail] += 1;
                self.slots[row] = slot as i32;
                self.slot_rows[slot] = row as i32;
                self.slot_targets[slot] = *target - first_ids[tail];
                *target = head_words + tail as i32;
            }
        }
    }
}
