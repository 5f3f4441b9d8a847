//! Memory allocated from the system, on any device.

use crate::Device;
use crate::cuda::driver::{DeviceMemory, gpu};
use crate::error::OpError;

const WORD: usize = size_of::<u64>();

/// Main memory starts on a cache line, so that no vector straddles two.
pub(super) const LINE: usize = 64;

pub(super) enum Region {
    /// A line longer than its size, to have room for alignment.
    Host(Box<[u64]>),
    /// All work on the GPU runs in the order of its launch, so the pool can hand this out again
    /// while kernels that use it are still queued.
    Cuda(Box<DeviceMemory>),
}

impl Region {
    /// `size` bytes, or `None` if the device has too few left.
    pub fn allocate(device: Device, size: usize) -> Result<Option<Self>, OpError> {
        Ok(match device {
            Device::Cpu => bytemuck::allocation::try_zeroed_slice_box((size + LINE) / WORD)
                .ok()
                .map(Self::Host),
            Device::Cuda => gpu()?.allocate(size)?.map(|memory| Self::Cuda(memory.into())),
        })
    }

    #[inline]
    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Cuda(_) => Device::Cuda,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Host(memory) => size_of_val(&**memory) - LINE,
            Self::Cuda(memory) => memory.bytes,
        }
    }

    #[inline]
    pub fn words(&self) -> Option<&[u64]> {
        let Self::Host(memory) = self else { return None };
        Some(&memory[padding(memory)..])
    }

    #[inline]
    pub fn words_mut(&mut self) -> Option<&mut [u64]> {
        let Self::Host(memory) = self else { return None };
        let padding = padding(memory);
        Some(&mut memory[padding..])
    }

    pub fn address(&self) -> Option<u64> {
        let Self::Cuda(memory) = self else { return None };
        Some(memory.address)
    }
}

/// What is left of a block whose memory the pool has taken.
impl Default for Region {
    #[inline]
    fn default() -> Self {
        Self::Host(Box::default())
    }
}

#[inline]
fn padding(memory: &[u64]) -> usize {
    memory.as_ptr().addr().wrapping_neg() % LINE / WORD
}
