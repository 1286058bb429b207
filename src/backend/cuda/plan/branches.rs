//! Launches that run side by side.
//!
//! Branch 0 is the main one. A side branch starts after all that the main one has been given so far, so it is planned
//! before the main branch's launches that are to run beside it. All side branches join at once.

use crate::backend::cuda::abi::Address;

pub(super) const MAIN: usize = 0;

#[derive(Default)]
pub(super) struct Branches {
    /// Where launches go now.
    pub current: usize,
    /// Whether the current branch has had no launch yet.
    pub is_new: bool,
    /// How many side branches have not been joined.
    pub open: usize,
    /// How many have been joined since the main branch's last launch, which has therefore not waited for them.
    pub joined: usize,
    /// Memory that a branch is done with, and that one beside it must not be given.
    pub held: Vec<Address>,
}

impl Branches {
    /// The other branches whose latest launches the next one must wait for.
    pub fn take_dependencies(&mut self) -> Vec<usize> {
        if self.current == MAIN {
            let joined = std::mem::take(&mut self.joined);
            return (1..=joined).collect();
        }
        if !self.is_new {
            return Vec::new();
        }
        // A new branch follows the main one, and those that the main one has joined but not yet waited for.
        self.is_new = false;
        (MAIN..=self.joined).filter(|&other| other != self.current).collect()
    }
}
