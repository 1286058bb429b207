//! Launches that run side by side.
//!
//! Branch 0 is the main one. A side branch starts after all that the main one has been given so far, so it is planned
//! before the main branch's launches that are to run beside it. All side branches join at once.

use super::Planner;
use crate::backend::cuda::abi::Address;
use crate::backend::cuda::parameters::BRANCHES;
use crate::backend::cuda::tiles::TICKETS;

pub(super) const MAIN: usize = 0;

#[derive(Default)]
pub(super) struct Branches {
    /// Where launches go now.
    pub current: usize,
    /// Whether the current branch has had no launch yet.
    is_new: bool,
    /// How many side branches have not been joined.
    open: usize,
    /// How many have been joined since the main branch's last launch, which has therefore not waited for them.
    joined: usize,
    /// Memory that a branch is done with, and that one beside it must not be given.
    held: Vec<Address>,
}

impl Branches {
    /// The other branches whose latest launches the next one must wait for.
    pub fn take_dependencies(&mut self) -> Vec<usize> {
        if self.current == MAIN {
            return (1..=std::mem::take(&mut self.joined)).collect();
        }
        let earlier = if std::mem::take(&mut self.is_new) { 0..self.joined + 1 } else { 0..0 };
        earlier.filter(|&other| other != self.current).collect()
    }
}

impl Planner<'_> {
    /// Whether to use branches, where the formula's answer is `pays`. Beside NCCL there are none: its stream is one
    /// already, and must not lose SMs to another.
    pub(super) fn forks(&self, pays: impl FnOnce() -> bool) -> bool {
        !self.shape.reduces && self.shape.branches.unwrap_or_else(pays)
    }

    /// Plans `launches` on a new side branch if `forks`, and otherwise on the main one.
    pub(super) fn aside<T>(&mut self, forks: bool, launches: impl FnOnce(&mut Self) -> T) -> T {
        if !forks {
            return launches(self);
        }
        assert!(self.branches.current == MAIN && self.branches.open + 1 < BRANCHES);
        self.branches.open += 1;
        self.branches.current = self.branches.open;
        self.branches.is_new = true;
        let result = launches(self);
        self.branches.current = MAIN;
        result
    }

    /// Later launches wait for all side branches.
    pub(super) fn join(&mut self) {
        let Branches { open, joined, held, .. } = &mut self.branches;
        *joined = std::mem::take(open).max(*joined);
        held.drain(..).for_each(|address| self.arena.release(address));
    }

    /// Frees memory that the launches so far are the last to use.
    pub(super) fn release(&mut self, address: Address) {
        if self.branches.open > 0 { self.branches.held.push(address) } else { self.arena.release(address) }
    }

    /// The current branch's counters for split reductions.
    pub(super) fn tickets(&self) -> Address {
        self.context.addresses.tickets + (self.branches.current * TICKETS * size_of::<u32>()) as u64
    }
}
