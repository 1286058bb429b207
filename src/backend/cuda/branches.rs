//! The streams that turn a plan's branches into those of a graph.

use std::sync::Arc;

use super::driver::{Event, Stream};
use super::kernels::Ready;
use crate::error::Result;

/// A stream for each branch, with the event that others wait for. The first is the engine's own.
pub struct BranchStreams(Vec<(Arc<Stream>, Event)>);

impl BranchStreams {
    pub fn new(main: Arc<Stream>) -> Result<BranchStreams> {
        let reached = main.event()?;
        Ok(BranchStreams(vec![(main, reached)]))
    }

    /// Makes the streams that `launches` need. That cannot be done during a capture.
    pub fn provide_for(&mut self, launches: &[Ready]) -> Result<()> {
        let last = launches.iter().map(|ready| ready.launch.description.branch).max().unwrap_or(0);
        while self.0.len() <= last {
            // A side branch has the longest blocks, which should start first, and a sibling has the higher priority.
            let (main, _) = &self.0[0];
            let side = main.sibling()?;
            let reached = side.event()?;
            self.0.push((side, reached));
        }
        Ok(())
    }

    pub fn enqueue(&self, launches: &[Ready]) -> Result<()> {
        for ready in launches {
            let (stream, _) = &self.0[ready.launch.description.branch];
            for &other in &ready.launch.waits_for {
                let (_, reached) = &self.0[other];
                reached.record()?;
                stream.follow(reached)?;
            }
            ready.enqueue(stream, true)?;
        }
        Ok(())
    }
}
