//! A device's stream, and the owner of whatever the driver allocates for it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::context::Context;
use super::library::{Status, check};
use crate::error::Result;

/// A stream on a device's primary context. All of an engine's work goes through it, in order.
pub struct Stream {
    pub context: Arc<Context>,
    pub(super) raw: sys::CUstream,
    is_borrowed: bool,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context, and `Stream::bind` does that.
unsafe impl Send for Stream {}
// SAFETY: as above; the driver locks internally.
unsafe impl Sync for Stream {}

pub(super) type Destroy<T> = unsafe extern "C" fn(T) -> Status;

/// A driver object that is destroyed when dropped.
pub struct Owned<T: Copy> {
    pub(super) raw: T,
    destroy: Destroy<T>,
    pub(super) stream: Arc<Stream>,
}

// SAFETY: as for `Stream`.
unsafe impl<T: Copy> Send for Owned<T> {}

impl Stream {
    /// Call [`probe`](super::probe) first.
    pub fn open(index: usize) -> Result<Arc<Stream>> {
        let context = Context::of(index)?;
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Arc::new(Stream { context, raw, is_borrowed: false }))
    }

    /// Another stream on this device, whose blocks are scheduled ahead of this one's.
    pub fn sibling(&self) -> Result<Arc<Stream>> {
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, -1))? };
        Ok(Arc::new(Stream { context: self.context.clone(), raw, is_borrowed: false }))
    }

    /// Another framework's stream on this device, which is neither waited for nor destroyed.
    ///
    /// # Safety
    /// `handle` is a `CUstream` that outlives the result.
    pub unsafe fn borrowed(&self, handle: u64) -> Stream {
        Stream { context: self.context.clone(), raw: handle as sys::CUstream, is_borrowed: true }
    }

    /// The raw stream, for libraries that take a `cudaStream_t`.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// This must come first on any thread that uses the stream or what it owns.
    pub fn bind(&self) -> Result<()> {
        self.context.bind()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    pub(super) fn own<T: Copy>(self: &Arc<Self>, raw: T, destroy: Destroy<T>) -> Owned<T> {
        Owned { raw, destroy, stream: self.clone() }
    }

    /// Runs `work` in the range that `ncu --profile-from-start off` looks at.
    pub fn under_profiler(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.synchronize()?;
        // SAFETY: neither call has arguments.
        unsafe {
            driver!(cuProfilerStart())?;
            work().and_then(|()| self.synchronize()).and(driver!(cuProfilerStop()))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_borrowed {
            return;
        }
        let _ = self.bind().and_then(|()| self.synchronize());
        // SAFETY: everything that uses the stream holds it, so nothing does any more.
        let _ = unsafe { driver!(cuStreamDestroy_v2(self.raw)) };
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // A failure here means that a kernel has faulted, which the call that met it has reported.
        if self.stream.bind().is_ok() {
            let _ = self.stream.synchronize();
            // SAFETY: the object is ours, and no work that uses it is left.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}
