//! The streams that turn a plan's branches into those of a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::driver::{Event, Stream};
use super::kernels::Ready;
use crate::error::Result;

pub struct BranchStreams {
    /// There is one for each branch, and the first is the engine's own.
    streams: Vec<Arc<Stream>>,
    /// There is one for each launch that another branch waits for.
    events: Vec<Event>,
}

fn awaited(launches: &[Ready]) -> BTreeSet<usize> {
    launches.iter().flat_map(|ready| ready.launch.waits_for.iter().copied()).collect()
}

impl BranchStreams {
    pub fn new(main: Arc<Stream>) -> BranchStreams {
        BranchStreams { streams: vec![main], events: Vec::new() }
    }

    /// Makes the streams and events that `launches` need. That cannot be done during a capture.
    pub fn provide_for(&mut self, launches: &[Ready]) -> Result<()> {
        let main = self.streams[0].clone();
        let last = launches.iter().map(|ready| ready.launch.description.branch).max().unwrap_or(0);
        for _ in self.streams.len()..=last {
            // A side branch has the longest blocks, which should start first, and a sibling has the higher priority.
            self.streams.push(main.sibling()?);
        }
        for _ in self.events.len()..awaited(launches).len() {
            self.events.push(main.event()?);
        }
        Ok(())
    }

    pub fn enqueue(&self, launches: &[Ready]) -> Result<()> {
        let ended: BTreeMap<usize, &Event> = awaited(launches).into_iter().zip(&self.events).collect();
        for (index, ready) in launches.iter().enumerate() {
            let stream = &self.streams[ready.launch.description.branch];
            for earlier in &ready.launch.waits_for {
                stream.follow(ended[earlier])?;
            }
            ready.enqueue(stream, true)?;
            if let Some(event) = ended.get(&index) {
                event.record_on(stream)?;
            }
        }
        Ok(())
    }
}
