//! Hands out ranges of one allocation while a plan is made, so that a dead buffer's memory serves later ones.

use std::collections::BTreeMap;

use super::abi::Address;

const ALIGNMENT: u64 = 256;

pub struct Arena {
    base: Address,
    /// The start and end of each range in use.
    used: BTreeMap<Address, Address>,
    high_water: Address,
}

impl Arena {
    pub fn new(base: Address) -> Arena {
        Arena { base, used: BTreeMap::new(), high_water: base }
    }

    /// Takes the lowest gap that fits.
    pub fn take(&mut self, bytes: usize) -> Address {
        let bytes = (bytes.max(1) as u64).next_multiple_of(ALIGNMENT);
        let mut start = self.base;
        for (&next, &end) in &self.used {
            if start + bytes <= next {
                break;
            }
            start = end;
        }
        self.used.insert(start, start + bytes);
        self.high_water = self.high_water.max(start + bytes);
        start
    }

    pub fn release(&mut self, start: Address) {
        self.used.remove(&start).expect("a range is released once");
    }

    /// How large the allocation must be.
    pub fn bytes(&self) -> usize {
        (self.high_water - self.base) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_ranges_merge_and_are_reused_only_where_they_fit() {
        let mut arena = Arena::new(1024);
        let [a, b, c] = [100, 300, 256].map(|bytes| arena.take(bytes));
        assert_eq!([a, b, c], [1024, 1280, 1792]);
        arena.release(b);
        assert_eq!(arena.take(513), 2048);
        arena.release(a);
        assert_eq!(arena.take(768), 1024);
        assert_eq!(arena.bytes(), 1792);
    }
}
