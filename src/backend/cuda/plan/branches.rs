//! Launches that run side by side.
//!
//! Branch 0 is the main one. A fork starts after all that the main branch has been given so far, so it is planned
//! before the main branch's launches that are to run beside it. Forks take the side branches in turn, and all join at
//! once.

use crate::backend::cuda::abi::Address;
use crate::backend::cuda::parameters::BRANCHES;

const MAIN: usize = 0;

#[derive(Default)]
pub(super) struct Branches {
    /// Where launches go now.
    pub current: usize,
    /// Whether the current fork has had no launch yet.
    is_new: bool,
    /// How many forks have not been joined.
    open: usize,
    /// Each branch's latest launch, unless that has been joined.
    latest: [Option<usize>; BRANCHES],
    /// The launches that have been joined since the main branch's last, which has therefore not waited for them.
    joined: Vec<usize>,
    /// Memory that a branch is done with, and that one beside it must not be given.
    held: Vec<Address>,
}

impl Branches {
    pub fn fork(&mut self) {
        assert_eq!(self.current, MAIN);
        self.current = 1 + self.open % (BRANCHES - 1);
        self.open += 1;
        self.is_new = true;
    }

    pub fn return_to_main(&mut self) {
        self.current = MAIN;
    }

    /// Later launches wait for all forks. Returns the memory that is free from then on.
    pub fn join(&mut self) -> Vec<Address> {
        self.joined.extend(self.latest[MAIN + 1..].iter_mut().filter_map(Option::take));
        self.open = 0;
        std::mem::take(&mut self.held)
    }

    /// Returns memory that the launches so far are the last to use, unless it has to wait for the join.
    pub fn release(&mut self, address: Address) -> Option<Address> {
        if self.open == 0 {
            return Some(address);
        }
        self.held.push(address);
        None
    }

    /// Adds the plan's launch of this index, and returns those on other branches that it must wait for.
    pub fn add(&mut self, launch: usize) -> Vec<usize> {
        self.latest[self.current] = Some(launch);
        if self.current == MAIN {
            std::mem::take(&mut self.joined)
        } else if std::mem::take(&mut self.is_new) {
            self.latest[MAIN].iter().chain(&self.joined).copied().collect()
        } else {
            Vec::new()
        }
    }
}
