//! Memory on the device and pinned on the host, and copies between the two.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys;

use super::library::{Status, check};
use super::stream::{Owned, Stream};
use crate::backend::cuda::abi::Address;
use crate::error::{Error, Result};

/// Device memory.
pub struct Memory {
    allocation: Owned<Address>,
    pub bytes: usize,
}

/// Page-locked host memory, which graphs copy to and from, and which kernels can reach.
pub struct Pinned {
    allocation: Owned<*mut c_void>,
    pub device_address: Address,
    pub bytes: usize,
}

impl Stream {
    pub fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: each pointer is to a live local.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    /// `purpose` completes "needs N MB for …".
    pub fn allocate(self: &Arc<Self>, bytes: usize, purpose: &str) -> Result<Memory> {
        let mut address = 0;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: each pointer is to a live local.
        let destroy = unsafe {
            match function!(cuMemAlloc_v2(_, _))?(&mut address, bytes.max(1)) {
                Status::OUT_OF_MEMORY => driver!(cuMemGetInfo_v2(&mut free, &mut total))?,
                code => check("cuMemAlloc", code)?,
            }
            function!(cuMemFree_v2(_))?
        };
        if address == 0 {
            return Err(Error::OutOfMemory {
                operation: purpose.to_owned(),
                needed_bytes: bytes,
                free_bytes: free,
                is_gpu: true,
                remedy: crate::Remedy::SmallerBatches,
            });
        }
        Ok(Memory { allocation: self.own(address, destroy), bytes })
    }

    pub fn allocate_zeros(self: &Arc<Self>, bytes: usize, purpose: &str) -> Result<Memory> {
        let memory = self.allocate(bytes, purpose)?;
        self.clear(memory.address()..memory.address() + bytes as u64)?;
        Ok(memory)
    }

    /// Zeroes memory after all earlier work, and does not wait.
    pub fn clear(&self, range: Range<Address>) -> Result<()> {
        // SAFETY: the driver checks the range.
        unsafe { driver!(cuMemsetD8Async(range.start, 0, (range.end - range.start) as usize, self.raw)) }
    }

    /// Copies all of `source` after all earlier work, and does not wait.
    pub fn copy(&self, target: &Memory, source: &Memory) -> Result<()> {
        // SAFETY: the driver checks both ranges.
        unsafe { driver!(cuMemcpyDtoDAsync_v2(target.address(), source.address(), source.bytes, self.raw)) }
    }

    pub fn allocate_pinned(self: &Arc<Self>, bytes: usize) -> Result<Pinned> {
        let mut pointer = null_mut();
        let mut device_address = 0;
        // SAFETY: the driver returns `bytes` writable bytes, which are initialised before anything can read them.
        unsafe {
            driver!(cuMemHostAlloc(&mut pointer, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            let allocation = self.own(pointer, function!(cuMemFreeHost(_))?);
            pointer.write_bytes(0, bytes);
            driver!(cuMemHostGetDevicePointer_v2(&mut device_address, pointer, 0))?;
            Ok(Pinned { allocation, device_address, bytes })
        }
    }

    /// Copies after all earlier work, and waits.
    pub fn upload<T: Pod>(&self, target: Address, source: &[T]) -> Result<()> {
        // SAFETY: `source` outlives the copy, which ends before this returns. The driver checks `target`.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(target, source.as_ptr().cast(), size_of_val(source), self.raw))? };
        self.synchronize()
    }

    /// Copies after all earlier work, and waits.
    pub fn download<T: Pod>(&self, source: Address, count: usize) -> Result<Vec<T>> {
        let mut target: Vec<T> = bytemuck::zeroed_vec(count);
        // SAFETY: as for `upload`, and any bytes are a `T`.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), source, size_of_val(&*target), self.raw))? };
        self.synchronize()?;
        Ok(target)
    }

    /// The caller leaves `source` alone until the copy has run.
    pub fn start_upload(&self, target: Address, source: &Pinned, bytes: usize) -> Result<()> {
        assert!(bytes <= source.bytes);
        // SAFETY: the range is inside `source`, whose drop waits for the stream.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(target, source.allocation.raw, bytes, self.raw)) }
    }

    /// The caller leaves `target` alone until the copy has run.
    pub fn start_download(&self, target: &Pinned, source: Address, bytes: usize) -> Result<()> {
        assert!(bytes <= target.bytes);
        // SAFETY: the range is inside `target`, whose drop waits for the stream.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(target.allocation.raw, source, bytes, self.raw)) }
    }
}

impl Memory {
    pub fn address(&self) -> Address {
        self.allocation.raw
    }
}

impl Pinned {
    /// The caller must know that no copy of it is pending.
    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has `bytes` initialised bytes, and `&mut self` makes this the only reference.
        unsafe { std::slice::from_raw_parts_mut(self.allocation.raw.cast(), self.bytes) }
    }
}
