//! Where a tensor's elements live.

mod element;
mod pool;
mod region;
mod storage;

pub use element::{DType, Element};
pub(crate) use element::{Stored, with_stored};
pub use pool::set_pool_limit;
pub(crate) use pool::{end_step, release_idle, totals};
pub(crate) use storage::{Contents, Origin, Storage};

use crate::error::OpError;
use crate::{Device, device};
use pool::Block;

/// Memory for elements of one type, for a result or as a kernel's workspace.
///
/// It owns its block, and returns it to the pool when it is dropped. A kernel only ever borrows
/// from it, so nothing can use the memory after that.
pub(crate) struct Buffer {
    memory: Memory,
    length: usize,
    dtype: DType,
    device: Device,
}

enum Memory {
    /// A loss or an index is no larger than a pointer to it would be, and needs no block.
    Inline([u64; 2]),
    Block(Block),
}

impl Buffer {
    /// Allocates `length` elements, whose values are whatever the memory held before.
    #[inline]
    pub fn uninit(device: Device, dtype: DType, length: usize) -> Result<Self, OpError> {
        Self::uninit_for_deferred(None, device, dtype, length)
    }

    /// As [`Buffer::uninit`], but charged to the deferred op with the serial number `owner`.
    #[inline]
    pub fn uninit_for_deferred(
        owner: Option<u64>,
        device: Device,
        dtype: DType,
        length: usize,
    ) -> Result<Self, OpError> {
        let memory = match length.saturating_mul(dtype.bytes()) {
            bytes if bytes <= size_of::<[u64; 2]>() && device == Device::Cpu => {
                Memory::Inline([0; 2])
            }
            bytes => Memory::Block(Block::allocate(device, bytes, owner)?),
        };
        Ok(Self { memory, length, dtype, device })
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    #[inline]
    pub fn length(&self) -> usize {
        self.length
    }

    /// Where its elements start, for a kernel of the GPU.
    pub fn address(&self) -> Result<u64, OpError> {
        match &self.memory {
            Memory::Block(block) => {
                block.region().address().ok_or_else(device::mixed_devices_error)
            }
            Memory::Inline(_) => Err(device::mixed_devices_error()),
        }
    }

    /// Its elements, for a kernel of the CPU.
    #[inline]
    pub fn host<T: Stored>(&self) -> Result<&[T], OpError> {
        self.dtype.expect(T::DTYPE)?;
        let words = match &self.memory {
            Memory::Inline(words) => words,
            Memory::Block(block) => {
                block.region().words().ok_or_else(device::mixed_devices_error)?
            }
        };
        Ok(&bytemuck::cast_slice(words)[..self.length])
    }

    #[inline]
    pub fn host_mut<T: Stored>(&mut self) -> Result<&mut [T], OpError> {
        self.dtype.expect(T::DTYPE)?;
        let words = match &mut self.memory {
            Memory::Inline(words) => words,
            Memory::Block(block) => {
                block.region_mut().words_mut().ok_or_else(device::mixed_devices_error)?
            }
        };
        Ok(&mut bytemuck::cast_slice_mut(words)[..self.length])
    }
}

/// Main memory that belongs to no tensor, for elements on their way to or from a device.
pub(crate) fn zeroed<T: Stored>(count: usize) -> Result<Vec<T>, OpError> {
    bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| format!("cannot allocate memory for {count} elements").into())
}
