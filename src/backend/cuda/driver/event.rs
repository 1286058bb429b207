//! Points in a stream's work, to wait for and to time.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::library::{Status, check};
use super::stream::{Owned, Stream};
use crate::error::Result;

pub type Event = Owned<sys::CUevent>;

impl Stream {
    /// The time that the device spends on what `enqueue` puts on the stream.
    pub fn seconds_of(self: &Arc<Self>, enqueue: impl FnOnce() -> Result<()>) -> Result<f64> {
        let (start, end) = (self.event()?, self.event()?);
        start.record()?;
        enqueue()?;
        end.record()?;
        end.seconds_since(&start)
    }

    pub fn event(self: &Arc<Self>) -> Result<Event> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe {
            driver!(cuEventCreate(&mut event, 0))?;
            Ok(self.own(event, function!(cuEventDestroy_v2(_))?))
        }
    }

    /// Later work waits for `event`, as it was last recorded.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { driver!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }
}

impl Event {
    pub fn record(&self) -> Result<()> {
        self.record_on(&self.stream)
    }

    pub fn record_on(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { driver!(cuEventRecord(self.raw, stream.raw)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { driver!(cuEventSynchronize(self.raw)) }
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { function!(cuEventQuery(_))?(self.raw) } {
            Status::NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    pub fn seconds_since(&self, start: &Event) -> Result<f64> {
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is to a live local.
        unsafe { driver!(cuEventElapsedTime(&mut milliseconds, start.raw, self.raw))? };
        Ok(f64::from(milliseconds) / 1e3)
    }
}
