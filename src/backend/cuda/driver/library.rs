//! Finds the driver's functions, and checks their results.
//!
//! cudarc supplies their types but does not load them. It would try `libcuda.so` first, and where the toolkit's stub
//! of that name is on the library path, that hides a working driver.

use std::ffi::CStr;
use std::ptr::null;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::error::{Error, Result};

/// The names that the driver's own packages install.
const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading runs only the driver's initialisers.
    let loaded = LIBRARY.get_or_init(|| unsafe { Library::new(FILE) }.ok());
    loaded.as_ref().ok_or_else(|| Error::Device(format!("no NVIDIA driver was found ({FILE} cannot be loaded)")))
}

/// The type of one of cudarc's wrappers, which says what the driver's function of that name takes.
pub trait Wrapper {
    type Foreign: Copy;
}

macro_rules! wrappers {
    () => {
        impl Wrapper for unsafe fn() -> CUresult {
            type Foreign = unsafe extern "C" fn() -> CUresult;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> CUresult {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        wrappers!($($rest)*);
    };
}
wrappers!(A B C D E F G H I J K L);

/// # Safety
/// `name` is that of `_wrapper`.
pub unsafe fn find<W: Wrapper>(_wrapper: W, name: &str) -> Result<W::Foreign> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library()?.get::<W::Foreign>(name) };
    symbol
        .map(|function| *function)
        .map_err(|_| Error::Device(format!("the NVIDIA driver is too old: it lacks {name}")))
}

/// The driver's function of this name, as a `Result`. There is one token between the brackets for each argument.
macro_rules! function {
    ($name:ident($($argument:tt),*)) => {{
        let wrapper: unsafe fn($(function!(@any $argument)),*) -> _ = sys::$name;
        $crate::backend::cuda::driver::library::find(wrapper, stringify!($name))
    }};
    (@any $argument:tt) => { _ };
}

/// Calls the driver, and turns a failure into an error that names the call.
macro_rules! driver {
    ($name:ident($($argument:expr),* $(,)?)) => {
        function!($name($($argument),*)).and_then(|call| check(stringify!($name), call($($argument),*)))
    };
}

/// Turns the result of the driver's function `call` into ours.
pub fn check(call: &str, code: CUresult) -> Result<()> {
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
