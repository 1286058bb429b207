//! The unsafe layer over the driver: a device, its stream, and owners for what the driver allocates.
//!
//! It sits on cudarc's raw bindings because plans address one arena by offset, launch with attributes and pass tensor
//! maps, none of which cudarc's typed slices and launch builder can express.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Error, Result};

#[macro_use]
mod library;
mod context;
mod event;
mod launch;
mod memory;
mod tensor_map;

use context::Context;
pub use event::Event;
pub use launch::{Function, Graph, Grid, Module};
pub use memory::{Memory, Pinned};
pub use tensor_map::{Boxes, tensor_map};

/// Turns the result of the driver's function `call` into ours.
fn check(call: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    if code == CUresult::CUDA_ERROR_STUB_LIBRARY {
        let advice = "take the folder `stubs` off the library path";
        return Err(Error::Device(format!(
            "the CUDA toolkit's stub was loaded in place of the NVIDIA driver: {advice}"
        )));
    }
    let mut text = null();
    // SAFETY: the driver sets the pointer to a static text, or leaves it null.
    let text = unsafe {
        function!(cuGetErrorString(_, _))?(code, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::Device(format!("the CUDA driver failed in {call}: {text} ({code:?})")))
}

/// The calls below need this; as 1000 · major + 10 · minor.
const OLDEST_DRIVER: i32 = 12_000;

/// The CUDA version that the driver supports, and how many devices it has.
pub fn probe() -> Result<(i32, usize)> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: each pointer is to a live local.
    unsafe {
        driver!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            let supported = version_text(version);
            return Err(Error::Device(format!("the NVIDIA driver supports CUDA {supported}, and 12.0 is needed")));
        }
        driver!(cuInit(0))?;
        driver!(cuDeviceGetCount(&mut count))?;
    }
    Ok((version, count as usize))
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A stream on a device's primary context. All of an engine's work goes through it, in order.
pub struct Stream {
    pub context: Arc<Context>,
    raw: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context, and `Stream::bind` does that.
unsafe impl Send for Stream {}
// SAFETY: as above; the driver locks internally.
unsafe impl Sync for Stream {}

type Destroy<T> = unsafe extern "C" fn(T) -> CUresult;

/// A driver object that is destroyed when dropped.
pub struct Owned<T: Copy> {
    raw: T,
    destroy: Destroy<T>,
    stream: Arc<Stream>,
}

// SAFETY: as for `Stream`.
unsafe impl<T: Copy> Send for Owned<T> {}

impl Stream {
    /// Call [`probe`] first.
    pub fn open(index: usize) -> Result<Arc<Stream>> {
        let context = Context::of(index)?;
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Arc::new(Stream { context, raw }))
    }

    /// Another stream on this device, whose blocks are scheduled ahead of this one's.
    pub fn sibling(&self) -> Result<Arc<Stream>> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, -1))? };
        Ok(Arc::new(Stream { context: self.context.clone(), raw }))
    }

    /// For libraries that take a `cudaStream_t`.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Must come first on any thread that uses the stream or what it owns.
    pub fn bind(&self) -> Result<()> {
        self.context.bind()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    fn own<T: Copy>(self: &Arc<Self>, raw: T, destroy: Destroy<T>) -> Owned<T> {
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
        if self.bind().and_then(|()| self.synchronize()).is_err() {
            self.context.stop_keeping();
        }
        // SAFETY: everything that uses the stream holds it, so nothing does any more.
        let _ = unsafe { driver!(cuStreamDestroy_v2(self.raw)) };
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // A failure here means that the context is lost, which the call that met it has reported.
        if self.stream.bind().is_ok() {
            let _ = self.stream.synchronize();
            // SAFETY: the object is ours, and no work that uses it is left.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}
