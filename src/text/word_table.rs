//! Words numbered in order of arrival. They share one allocation, so a million load quickly and stay in little memory.
//!
//! A look-up in a large table spends its time on cache misses. So a slot holds a short word itself, which leaves one
//! miss, and [`WordTable::look_up`] has many of those under way at once.

use std::array;
use std::hint::black_box;

use xxhash_rust::xxh3::xxh3_64;

/// The longest word that its key spells out.
const SHORT_BYTES: usize = 15;
/// How many words are looked up together.
const GROUP: usize = 64;

#[derive(Clone)]
pub(crate) struct WordTable {
    text: String,
    /// Word `id` is `text[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<usize>,
    /// Open addressing with linear probing: a power of two long, and at most half full.
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Slot {
    key: u128,
    id: u32,
}

const VACANT: Slot = Slot { key: 0, id: u32::MAX };

impl WordTable {
    pub fn with_capacity(words: usize) -> WordTable {
        WordTable { text: String::new(), bounds: vec![0], slots: vec![VACANT; (2 * words + 2).next_power_of_two()] }
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn word(&self, id: u32) -> &str {
        &self.text[self.bounds[id as usize]..self.bounds[id as usize + 1]]
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.bounds.windows(2).map(|bounds| &self.text[bounds[0]..bounds[1]])
    }

    pub fn id(&self, word: &str) -> Option<u32> {
        self.id_by_key(word, key(word))
    }

    /// Calls `found` with each of `words` and its id, in order.
    pub fn look_up<'a>(&self, words: &[&'a str], mut found: impl FnMut(&'a str, Option<u32>)) {
        for group in words.chunks(GROUP) {
            let keys = self.fetch(group);
            for (word, key) in group.iter().zip(keys) {
                found(word, self.id_by_key(word, key));
            }
        }
    }

    /// Gives `word` the next id. If it had one already, look-ups find the new one.
    pub fn push(&mut self, word: &str) -> u32 {
        if 2 * self.len() >= self.slots.len() {
            self.grow();
        }
        let slot = Slot { key: key(word), id: self.len() as u32 };
        let index = self.slot_of(word, slot.key);
        self.slots[index] = slot;
        self.text.push_str(word);
        self.bounds.push(self.text.len());
        slot.id
    }

    /// The id of `word`, which is added if it is new.
    pub fn intern(&mut self, word: &str) -> u32 {
        self.id(word).unwrap_or_else(|| self.push(word))
    }

    /// Interns each of `words` in order.
    pub fn intern_all<'a>(&mut self, words: impl Iterator<Item = &'a str>) -> Vec<u32> {
        let mut ids = Vec::new();
        for group in Vec::from_iter(words).chunks(GROUP) {
            self.fetch(group);
            ids.extend(group.iter().map(|word| self.intern(word)));
        }
        ids
    }

    /// Brings the slots of a group of words into the cache, by loads that do not wait for each other. Returns its keys.
    fn fetch(&self, group: &[&str]) -> [u128; GROUP] {
        let keys = array::from_fn(|index| group.get(index).map_or(0, |word| key(word)));
        black_box(keys.map(|key| self.home(key)).map(|index| self.slots[index]));
        keys
    }

    #[inline]
    fn id_by_key(&self, word: &str, key: u128) -> Option<u32> {
        let id = self.slots[self.slot_of(word, key)].id;
        (id != VACANT.id).then_some(id)
    }

    /// The slot that holds `word`, or the vacant one where it belongs.
    #[inline]
    fn slot_of(&self, word: &str, key: u128) -> usize {
        self.probe(key, |slot| { slot.key } == key && (word.len() <= SHORT_BYTES || self.word(slot.id) == word))
    }

    #[inline]
    fn probe(&self, key: u128, matches: impl Fn(Slot) -> bool) -> usize {
        let mut index = self.home(key);
        while self.slots[index].id != VACANT.id && !matches(self.slots[index]) {
            index = (index + 1) & (self.slots.len() - 1);
        }
        index
    }

    /// Where probing starts.
    #[inline]
    fn home(&self, key: u128) -> usize {
        xxh3_64(&key.to_le_bytes()) as usize & (self.slots.len() - 1)
    }

    fn grow(&mut self) {
        let larger = vec![VACANT; 2 * self.slots.len()];
        let old_slots = std::mem::replace(&mut self.slots, larger);
        for slot in old_slots.into_iter().filter(|slot| slot.id != VACANT.id) {
            let index = self.probe(slot.key, |_| false);
            self.slots[index] = slot;
        }
    }
}

/// A short word's key has its length in the top byte, and below that all of its bytes, read by loads that overlap. A
/// longer word's key is its hash.
#[inline]
fn key(word: &str) -> u128 {
    let bytes = word.as_bytes();
    let length = word.len();
    let (low, high) = if length > SHORT_BYTES {
        (xxh3_64(bytes), 0)
    } else if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        (u64::from_le_bytes(first), u64::from_le_bytes(last) >> 8)
    } else if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        (u32::from_le_bytes(first).into(), u32::from_le_bytes(last).into())
    } else if let (Some(&first), Some(&last)) = (bytes.first(), bytes.last()) {
        (u16::from_le_bytes([first, last]).into(), bytes[length / 2].into())
    } else {
        (0, 0)
    };
    (length.min(SHORT_BYTES + 1) as u128) << 120 | u128::from(high) << 64 | u128::from(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_that_differ_in_their_length_or_in_any_one_byte_have_their_own_ids() {
        let mut words = Vec::new();
        for length in 0..40 {
            words.push("\0".repeat(length));
            words.extend((0..length).map(|at| "\0".repeat(at) + "a" + &"\0".repeat(length - at - 1)));
        }
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let known = words.len() as u32 - 50;
        let mut table = WordTable::with_capacity(0);
        for _ in 0..2 {
            assert_eq!(table.intern_all(words[..known as usize].iter().copied()), Vec::from_iter(0..known));
        }
        let mut found = Vec::new();
        table.look_up(&words, |word, id| found.push((word, id)));
        assert!(found.into_iter().eq(words.into_iter().zip((0..).map(|id| (id < known).then_some(id)))));
    }
}
