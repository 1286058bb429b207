//! Points in a stream's work, to wait for and to time.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::library::check;
use super::stream::{Owned, Stream};
use crate::error::Result;

pub type Event = Owned<sys::CUevent>;

impl Stream {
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
        // SAFETY: the event and its stream are live.
        unsafe { driver!(cuEventRecord(self.raw, self.stream.raw)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { driver!(cuEventSynchronize(self.raw)) }
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { function!(cuEventQuery(_))?(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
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
