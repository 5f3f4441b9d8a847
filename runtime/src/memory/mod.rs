//! Where a tensor's elements live.

mod pool;

use dltop_trace::Identity;

pub(crate) use pool::{Block, end_step, levels};

use crate::error::Refusal;
use crate::layout;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// Values.
    F32,
    /// Indices.
    I64,
}

impl DType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I64 => "i64",
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::I64 => 8,
        }
    }
}

/// Where a tensor lives and its ops run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    Cpu,
}

impl Device {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
        }
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Default + Send + Sync {}
    impl Sealed for f32 {}
    impl Sealed for i64 {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed {
    /// Its name at run time.
    const DTYPE: DType;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for i64 {
    const DTYPE: DType = DType::I64;
}

/// Elements of one type. Kernels reach them only through [`Buffer::elements`], which is where a
/// second device refuses and a deferred result is forced.
pub(crate) struct Buffer {
    block: Block,
    length: usize,
    dtype: DType,
}

impl Buffer {
    /// Room for `shape`, holding whatever was there before.
    pub fn dirty(dtype: DType, shape: &[usize]) -> Result<Self, Refusal> {
        let length = layout::count(shape)?;
        Ok(Self { block: Block::take(length * dtype.bytes())?, length, dtype })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> Device {
        Device::Cpu
    }

    pub fn bytes(&self) -> usize {
        self.length * self.dtype.bytes()
    }

    pub fn elements<T: Element>(&self) -> Result<&[T], Refusal> {
        self.expect::<T>()?;
        Ok(&bytemuck::cast_slice(self.block.words())[..self.length])
    }

    pub fn elements_mut<T: Element>(&mut self) -> Result<&mut [T], Refusal> {
        self.expect::<T>()?;
        Ok(&mut bytemuck::cast_slice_mut(self.block.words_mut())[..self.length])
    }

    fn expect<T: Element>(&self) -> Result<(), Refusal> {
        if self.dtype == T::DTYPE {
            return Ok(());
        }
        Err(format!("it needs {} elements, not {}", T::DTYPE.name(), self.dtype.name()))
    }
}

/// A buffer that tensors share, with its history.
pub(crate) struct Storage {
    pub buffer: Buffer,
    /// The serial number of the call that made or last wrote it.
    pub origin: u64,
    /// What that call computed.
    pub value: Identity,
}
