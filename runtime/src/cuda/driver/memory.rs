//! The device's memory, and copies to and from it.

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::CUresult::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY};
use dltop_trace::KernelKind;

use super::{During, Gpu, opened};
use crate::error::OpError;

/// One allocation. Work that is already queued may go on using it after it is dropped.
pub(crate) struct DeviceMemory {
    pub address: u64,
    pub bytes: usize,
}

impl Gpu {
    /// Memory that is aligned to 256 bytes, or `None` if the device has too little left.
    pub fn allocate(&self, bytes: usize) -> Result<Option<DeviceMemory>, OpError> {
        self.bind()?;
        // SAFETY: the stream lives for ever, and only work that is queued on it later gets the address.
        let address = unsafe {
            match self.has_memory_pools {
                true => result::malloc_async(self.stream.0, bytes),
                false => result::malloc_sync(bytes),
            }
        };
        match address {
            // The driver reports an absurdly large size as an invalid value.
            Err(DriverError(CUDA_ERROR_OUT_OF_MEMORY | CUDA_ERROR_INVALID_VALUE)) => Ok(None),
            address => Ok(Some(DeviceMemory { address: address.during("cuMemAlloc")?, bytes })),
        }
    }

    fn free(&self, address: u64) -> Result<(), OpError> {
        self.bind()?;
        // SAFETY: `allocate` gave the address, and its owner is gone. Either way, the memory is
        // freed only after the work that is queued.
        unsafe {
            match self.has_memory_pools {
                true => result::free_async(address, self.stream.0),
                false => result::stream::synchronize(self.stream.0)
                    .and_then(|()| result::free_sync(address)),
            }
        }
        .during("cuMemFree")
    }

    /// Queues a copy of `bytes` to the device.
    pub fn upload(&self, bytes: &[u8], address: u64) -> Result<(), OpError> {
        self.enqueue("upload", KernelKind::Copy, || {
            // SAFETY: the driver checks the device's range. It has staged pageable memory by the
            // time that it returns, so `bytes` need not outlive the call.
            unsafe { result::memcpy_htod_async(address, bytes, self.stream.0) }.during("the upload")
        })
    }

    /// Waits for all that is queued, and copies from the device.
    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<(), OpError> {
        // The copy would do the waiting itself, but with the queue locked against other threads.
        self.synchronize()?;
        self.enqueue("download", KernelKind::Copy, || self.read(address, bytes))
    }

    /// Copies from the device and waits for the copy, without emitting any event.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), OpError> {
        self.bind()?;
        // SAFETY: the driver checks the device's range, and has filled `bytes` before this ends.
        unsafe {
            result::memcpy_dtoh_async(bytes, address, self.stream.0)
                .and_then(|()| result::stream::synchronize(self.stream.0))
        }
        .during("the download")
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // A device that has failed will report that at the next op.
        let _ = opened().map(|gpu| gpu.free(self.address));
    }
}
