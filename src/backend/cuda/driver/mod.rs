//! The unsafe layer over the driver: a device, its stream, and owners for what the driver allocates.
//!
//! It sits on cudarc's raw bindings because plans address one arena by offset, launch with attributes and pass tensor
//! maps, none of which cudarc's typed slices and launch builder can express.

use cudarc::driver::sys;

use crate::error::{Error, Result};

#[macro_use]
mod library;
mod context;
mod event;
mod launch;
mod memory;
mod stream;
mod tensor_map;

pub use context::Context;
pub use event::Event;
pub use launch::{Function, Graph, Grid, Module};
use library::check;
pub use memory::{Memory, Pinned};
pub use stream::Stream;
pub use tensor_map::{Boxes, TensorMap, tensor_map};

/// The CUDA version that the calls below need, as 1000 · major + 10 · minor.
const OLDEST_DRIVER: i32 = 12_000;

/// The CUDA version that the driver supports, and how many devices it has.
pub fn probe() -> Result<(i32, usize)> {
    let mut version = 0;
    let mut count = 0;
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

/// Runs `work` on a thread that another framework uses. Its context is restored, and a capture that it has begun does
/// not forbid loading a kernel, which waits only for a stream of our own.
pub fn unnoticed<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    probe()?;
    let mut context = std::ptr::null_mut();
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: each pointer is to a live local.
    unsafe {
        driver!(cuCtxGetCurrent(&mut context))?;
        driver!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    }
    let result = work();
    // SAFETY: as above, and the context is the caller's, or null.
    let restored =
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(driver!(cuCtxSetCurrent(context))) };
    result.and_then(|value| restored.map(|()| value))
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
