//! Finds races between a dependent launch and the kernel before it, which may still be running.
//!
//! Until a warp has executed `griddepcontrol.wait`, or has synchronised with one that has, it must not touch what that
//! kernel writes, nor write what it reads.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::global_race::Writes;
use super::race::Access;
use super::registers::{Row, lanes};
use super::{Cx, Step, misuse};

/// Passes a kernel's accesses to a dependent launch.
#[derive(Default)]
pub struct Handoff {
    pub wanted: AtomicBool,
    accesses: Mutex<Option<(Writes, Reads)>>,
}

impl Handoff {
    pub fn accesses(&self) -> MutexGuard<'_, Option<(Writes, Reads)>> {
        self.accesses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The global memory that a launch has read. A dependent launch seldom writes early, so this is only a list.
#[derive(Default)]
pub struct Reads(Vec<Range<u64>>);

impl Reads {
    /// Past this many ranges, later reads are forgotten.
    const MAX_RANGES: usize = 1 << 22;

    fn add(&mut self, range: Range<u64>) {
        let has_room = self.0.len() < Reads::MAX_RANGES;
        match self.0.last_mut() {
            Some(last) if (last.start..=last.end).contains(&range.start) => last.end = last.end.max(range.end),
            _ if has_room => self.0.push(range),
            _ => {}
        }
    }

    fn overlap(&self, range: &Range<u64>) -> bool {
        self.0.iter().any(|read| read.start < range.end && range.start < read.end)
    }
}

impl Cx<'_> {
    /// Checks `size` bytes at the address of each lane in `mask`, and remembers reads for the next launch.
    pub(super) fn check_overlap(&mut self, addresses: &Row<u64>, size: u64, mask: u32, access: Access) -> Step {
        // Polling a flag is how two kernels that overlap may talk.
        if access == Access::StrongRead {
            return Ok(());
        }
        let ranges = || lanes(mask).map(|lane| (lane, addresses[lane]..addresses[lane] + size));
        if let Some(reads) = self.grid.reads.as_mut().filter(|_| !access.writes()) {
            ranges().for_each(|(_, range)| reads.add(range));
        }
        let Some((writes, reads)) = self.grid.predecessor.as_mut().filter(|_| !self.warp.clock.follows_predecessor)
        else {
            return Ok(());
        };
        for (lane, range) in ranges() {
            let (own, theirs) = match access.writes() {
                _ if writes.cover(range.start, size) => ("touches", "writes"),
                true if reads.overlap(&range) => ("writes", "reads"),
                _ => continue,
            };
            let report = format!(
                "global memory race: this dependent launch {own} {:#x}, which the kernel before it {theirs}, \
                 without griddepcontrol.wait",
                range.start
            );
            return Err(misuse(report).in_lane(lane));
        }
        Ok(())
    }
}
