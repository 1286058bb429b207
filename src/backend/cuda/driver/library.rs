//! Finds the driver's functions, and checks their results.
//!
//! cudarc supplies their types but does not load them. It would try `libcuda.so` first, and where the toolkit's stub
//! of that name is on the library path, that hides a working driver.

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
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

/// A `CUresult` as the driver returns it. cudarc's enum lacks the codes of later drivers, and must never hold one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(u32);

impl Status {
    const SUCCESS: Status = Status(CUresult::CUDA_SUCCESS as u32);
    const STUB_LIBRARY: Status = Status(CUresult::CUDA_ERROR_STUB_LIBRARY as u32);
    pub const OUT_OF_MEMORY: Status = Status(CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);
    pub const NOT_READY: Status = Status(CUresult::CUDA_ERROR_NOT_READY as u32);

    /// Whether `cuda.h` says that the process must be started again after it.
    fn is_fault(self) -> bool {
        matches!(self.0, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

/// The type of one of cudarc's wrappers, which says what the driver's function of that name takes.
pub trait Wrapper {
    type Foreign: Copy;
}

macro_rules! wrappers {
    () => {
        impl Wrapper for unsafe fn() -> CUresult {
            type Foreign = unsafe extern "C" fn() -> Status;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> CUresult {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> Status;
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
pub fn check(call: &str, code: Status) -> Result<()> {
    if code == Status::SUCCESS {
        return Ok(());
    }
    if code == Status::STUB_LIBRARY {
        let advice = "take the folder `stubs` off the library path";
        return Err(Error::Device(format!(
            "the CUDA toolkit's stub was loaded in place of the NVIDIA driver: {advice}"
        )));
    }
    let advice = if code.is_fault() { ". After this fault, only a new process can use the GPU" } else { "" };
    Err(Error::Device(format!("the CUDA driver failed in {call}: {} (code {}){advice}", describe(code), code.0)))
}

fn describe(code: Status) -> String {
    type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
    let mut text = null();
    // SAFETY: the type is that of `cuda.h`, and the driver sets the pointer to a static text or leaves it null.
    unsafe {
        if let Ok(Ok(describe)) = library().map(|library| library.get::<Describe>("cuGetErrorString")) {
            describe(code, &mut text);
        }
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_of_later_drivers_are_reported_and_a_fault_asks_for_a_new_process() {
        for (code, is_fault) in [(36, false), (226, true), (700, true), (721, true), (916, false)] {
            let message = check("cuInit", Status(code)).unwrap_err().to_string();
            assert!(message.contains(&format!("(code {code})")), "{message}");
            assert_eq!(message.contains("new process"), is_fault, "{message}");
        }
    }
}
