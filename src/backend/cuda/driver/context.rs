//! A device's primary context, which all of this process's engines on that device share.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::library::check;
use crate::error::Result;

pub struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context, and the driver locks
// internally.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// A context is slow to make, so each is kept for as long as the process lives. A new one would not even recover
    /// from a fault.
    pub fn of(index: usize) -> Result<Arc<Context>> {
        static KEPT: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = kept.get(&index) {
            return Ok(context.clone());
        }
        let mut device = 0;
        let mut raw = null_mut();
        // SAFETY: each pointer is to a live local.
        unsafe {
            driver!(cuDeviceGet(&mut device, index as i32))?;
            driver!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(kept.entry(index).or_insert(Arc::new(Context { device, raw })).clone())
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxSetCurrent(self.raw)) }
    }

    pub fn device_name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the length that it is given, which leaves the last NUL.
        unsafe { driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn capability(&self) -> Result<(i32, i32)> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((major, minor))
    }

    pub fn sm_count(&self) -> Result<usize> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize)
    }

    /// The most shared memory that a block can have.
    pub fn shared_bytes(&self) -> Result<usize> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize)
    }

    pub fn memory_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuDeviceTotalMem_v2(&mut bytes, self.device))? };
        Ok(bytes)
    }

    fn attribute(&self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value)
    }
}
