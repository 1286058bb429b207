//! Aligned memory that threads write in disjoint parts, and its reuse from step to step.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapMut;

use super::row::{Format, Row, RowMut, copy};
use super::simd::{Isa, LANES, Packet, prefetch};
use crate::error::{Error, Result};

/// The size of a huge page. From here on, memory is mapped rather than taken from the heap.
const MAPPED_BYTES: usize = 2 << 20;

/// An arena's block serves matrices down to this many times smaller.
const SIMILAR: usize = 4;

/// Counts the bytes that one backend holds.
#[derive(Default)]
pub(super) struct Meter {
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl Meter {
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

/// A run of packets that start at zero, and take no physical memory until they are touched.
pub(super) struct Memory {
    start: *mut Packet,
    /// The number of packets.
    len: usize,
    owner: Owner,
    meter: Arc<Meter>,
}

#[expect(dead_code, reason = "held only to be freed")]
enum Owner {
    Heap(Vec<f32>),
    Mapped(MmapMut),
    Caller,
}

// SAFETY: it owns what `start` points at.
unsafe impl Send for Memory {}
// SAFETY: writing through a shared reference is unsafe, and its callers rule out races.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(meter: &Arc<Meter>, packets: usize) -> Result<Memory> {
        let bytes = packets.saturating_mul(size_of::<Packet>());
        let refused = || Error::Device(format!("out of memory: the system refused {} MB more", bytes >> 20));
        let (start, owner) = if bytes < MAPPED_BYTES {
            // One more packet leaves room to align the start.
            let mut floats = bytemuck::try_zeroed_vec::<f32>((packets + 1) * LANES).map_err(|()| refused())?;
            let start = floats.as_mut_ptr().map_addr(|address| address.next_multiple_of(size_of::<Packet>()));
            (start.cast(), Owner::Heap(floats))
        } else {
            let mut map = MmapMut::map_anon(bytes).map_err(|_| refused())?;
            // This is only a hint, which saves page faults at load and TLB misses later.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            (map.as_mut_ptr().cast(), Owner::Mapped(map))
        };
        let held = meter.held.fetch_add(bytes, Relaxed) + bytes;
        meter.peak.fetch_max(held, Relaxed);
        Ok(Memory { start, len: packets, owner, meter: meter.clone() })
    }

    /// # Safety
    /// `floats` outlives the result, which touches none past its end, and writes only if the caller may.
    pub unsafe fn borrowing(floats: *mut [f32]) -> Memory {
        let len = floats.len().div_ceil(LANES);
        let meter = Meter { held: AtomicUsize::new(len * size_of::<Packet>()), ..Meter::default() };
        Memory { start: floats.cast(), len, owner: Owner::Caller, meter: Arc::new(meter) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn packets(&self, range: Range<usize>) -> &[Packet] {
        // SAFETY: the part is in bounds, and whoever writes promises that nobody reads.
        unsafe { &*part(self.start, self.len, range) }
    }

    #[inline]
    pub fn floats(&self, range: Range<usize>) -> &[f32] {
        // SAFETY: as in `packets`.
        unsafe { &*part(self.start.cast(), self.len * LANES, range) }
    }

    pub fn as_mut(&mut self) -> &mut [Packet] {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.packets_mut(0..self.len) }
    }

    /// # Safety
    /// Nothing else may read or write this part while the result lives.
    #[inline]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn packets_mut(&self, range: Range<usize>) -> &mut [Packet] {
        // SAFETY: the part is in bounds, and the caller has it alone.
        unsafe { &mut *part(self.start, self.len, range) }
    }

    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[inline]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn floats_mut(&self, range: Range<usize>) -> &mut [f32] {
        // SAFETY: the part is in bounds, and the caller has it alone.
        unsafe { &mut *part(self.start.cast(), self.len * LANES, range) }
    }
}

#[inline]
fn part<T>(start: *mut T, len: usize, range: Range<usize>) -> *mut [T] {
    assert!(range.start <= range.end && range.end <= len);
    std::ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.end - range.start)
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.meter.held.fetch_sub(self.len * size_of::<Packet>(), Relaxed);
    }
}

/// The range of `len` items from `start`.
#[inline]
pub(super) fn span(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

/// Each of `outer` with each of `inner` in turn.
pub(super) fn pairs(outer: Range<usize>, inner: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    outer.flat_map(move |first| inner.clone().map(move |second| (first, second)))
}

/// The distance between rows of `packets`. It avoids multiples of a large power of two, whose rows share cache sets.
pub(super) const fn stride_for(packets: usize) -> usize {
    if packets.is_multiple_of(8) { packets + 1 } else { packets }
}

/// Lends out matrices, and keeps their memory when they are dropped.
#[derive(Default)]
pub(super) struct Arena {
    pub meter: Arc<Meter>,
    /// The blocks that are not lent out, smallest first.
    free: Mutex<Vec<Memory>>,
}

impl Arena {
    /// Lends a matrix, whose contents are whatever the last user left.
    pub fn matrix(&self, rows: usize, packets: usize, format: Format) -> Result<Matrix<'_>> {
        let stride = stride_for(format.packed(packets));
        let needed = rows.saturating_mul(stride);
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        // Only blocks of a similar size count, or a small matrix could take the block that a large one needs next.
        let is_similar = |memory: &Memory| memory.len.max(needed) / SIMILAR <= memory.len.min(needed);
        let index = free.partition_point(|memory| memory.len < needed);
        let memory = if free.get(index).is_some_and(is_similar) {
            free.remove(index)
        } else {
            // Replacing a block bounds their number, and the slack lets batches vary a little in size.
            if free[..index].last().is_some_and(is_similar) {
                free.remove(index - 1);
            }
            Memory::new(&self.meter, needed.saturating_add(needed / 16))?
        };
        Ok(Matrix { memory: Some(memory), arena: self, rows, packets, format, stride })
    }

    /// Makes a dense matrix in f32 of a caller's memory.
    pub fn view(&self, memory: Memory, packets: usize) -> Matrix<'_> {
        Matrix {
            rows: memory.len / packets,
            memory: Some(memory),
            arena: self,
            packets,
            format: Format::F32,
            stride: packets,
        }
    }
}

/// Rows of `packets` packets each.
pub(super) struct Matrix<'a> {
    /// This is `None` only while the matrix is dropped.
    memory: Option<Memory>,
    arena: &'a Arena,
    pub rows: usize,
    pub packets: usize,
    format: Format,
    /// The distance between rows, in packets of memory.
    stride: usize,
}

impl Matrix<'_> {
    #[inline]
    fn memory(&self) -> &Memory {
        self.memory.as_ref().expect("a live matrix has memory")
    }

    /// All rows, and the distance between them.
    pub fn whole(&self) -> (&[Packet], usize) {
        (self.memory().packets(0..self.rows * self.stride), self.stride)
    }

    /// Asks for the same part of a later row. An epilogue visits short pieces of rows, which processors do not foresee.
    #[inline]
    pub fn prefetch_after(&self, row: usize, packets: Range<usize>) {
        const ROWS_AHEAD: usize = 2;
        self.prefetch(row + ROWS_AHEAD, packets);
    }

    /// Asks for part of a row, which need not exist.
    #[inline]
    pub fn prefetch(&self, row: usize, packets: Range<usize>) {
        let words = self.words(row, packets);
        for packet in words.start / LANES..words.end.div_ceil(LANES) {
            prefetch(self.memory().start.wrapping_add(packet));
        }
    }

    #[inline]
    fn words(&self, row: usize, packets: Range<usize>) -> Range<usize> {
        assert!(packets.end <= self.packets);
        let words = self.format.words(packets);
        span(row * self.stride * LANES + words.start, words.len())
    }

    #[inline]
    pub fn row(&self, row: usize) -> Row<'_> {
        self.part(row, 0..self.packets)
    }

    #[inline]
    pub fn part(&self, row: usize, packets: Range<usize>) -> Row<'_> {
        Row { words: self.memory().floats(self.words(row, packets)), format: self.format }
    }

    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[inline]
    pub unsafe fn part_mut(&self, row: usize, packets: Range<usize>) -> RowMut<'_> {
        // SAFETY: the caller's promise.
        let words = unsafe { self.memory().floats_mut(self.words(row, packets)) };
        RowMut { words, format: self.format }
    }

    /// A whole row of a matrix in f32.
    ///
    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[inline]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn packets_mut(&self, row: usize) -> &mut [Packet] {
        // SAFETY: the caller's promise.
        unsafe { self.floats_mut(row, 0..self.packets * LANES) }.as_chunks_mut().0
    }

    /// Single values of a matrix in f32.
    ///
    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[inline]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn floats_mut(&self, row: usize, floats: Range<usize>) -> &mut [f32] {
        assert!(self.format == Format::F32 && floats.end <= self.packets * LANES);
        // SAFETY: the caller's promise.
        unsafe { self.memory().floats_mut(span(row * self.stride * LANES + floats.start, floats.len())) }
    }

    /// Stores `values` in `row`, from packet `first` on.
    ///
    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[inline]
    pub unsafe fn write(&self, isa: &Isa, row: usize, first: usize, values: &[Packet]) {
        self.prefetch_after(row, span(first, values.len()));
        // SAFETY: the caller's promise.
        let target = unsafe { self.part_mut(row, span(first, values.len())) };
        copy(isa, Row::of(values), target);
    }
}

impl Drop for Matrix<'_> {
    fn drop(&mut self) {
        let mut free = self.arena.free.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(memory) = self.memory.take().filter(|memory| !matches!(memory.owner, Owner::Caller)) {
            let place = free.partition_point(|other| other.len < memory.len);
            free.insert(place, memory);
        }
    }
}
