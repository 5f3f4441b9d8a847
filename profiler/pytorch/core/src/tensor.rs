//! Tensors and their storages, as plain data.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

/// A `c10::Device`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Device {
    /// Its `c10::DeviceType`.
    pub kind: u8,
    /// Its index, or -1 for the current device of that type.
    pub index: i8,
}

impl Device {
    /// The type of main memory.
    pub const CPU: u8 = 0;
    /// The type of an NVIDIA GPU.
    pub const CUDA: u8 = 1;
    const META: u8 = 14;

    /// Whether its tensors are in main memory.
    #[inline]
    pub fn is_cpu(self) -> bool {
        self.kind == Self::CPU
    }

    /// Whether it has memory of its own.
    #[inline]
    pub fn is_accelerator(self) -> bool {
        !matches!(self.kind, Self::CPU | Self::META)
    }

    /// Its index, if it is an NVIDIA GPU.
    pub fn cuda_index(self) -> Option<i8> {
        (self.kind == Self::CUDA).then_some(self.index)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Self::CPU => out.write_str("cpu"),
            Self::CUDA => write!(out, "cuda:{}", self.index),
            kind => write!(out, "device{kind}:{}", self.index as u8),
        }
    }
}

/// An element type.
#[derive(Clone, Debug, PartialEq)]
pub struct DType {
    /// Torch's number for it.
    pub number: u16,
    /// The size of one element.
    pub bytes: u8,
    /// Its name in traces: `f32`.
    pub name: String,
}

/// A strided tensor's type, and its position in its storage.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorMeta {
    /// The element type.
    pub dtype: &'static DType,
    /// Where its memory is.
    pub device: Device,
    /// The index of its first element in the storage.
    pub offset: u64,
    /// The length of each axis.
    pub shape: SmallVec<[u64; 5]>,
    /// The stride of each axis, in elements.
    pub strides: SmallVec<[i64; 5]>,
}

impl TensorMeta {
    /// The number of elements.
    #[inline]
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> u64 {
        self.elements() * u64::from(self.dtype.bytes)
    }

    /// The bytes of its storage from its first element to its last.
    pub fn span(&self) -> Range<usize> {
        let reach = |(&length, &stride): (&u64, &i64)| length.saturating_sub(1) * stride as u64;
        let last: u64 = self.shape.iter().zip(&self.strides).map(reach).sum();
        let count = if self.shape.contains(&0) { 0 } else { last + 1 };
        let size = u64::from(self.dtype.bytes);
        (self.offset * size) as usize..((self.offset + count) * size) as usize
    }
}

/// A storage at one moment. The default stands for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct StorageInfo {
    /// The address of its `StorageImpl`, which identifies it while a [`WeakHandle`] is held.
    pub address: usize,
    /// The address of its memory.
    pub data: usize,
    /// The size of that memory.
    pub capacity: usize,
    /// Whether NumPy, a buffer or a mapped file owns the memory, which can then change with no op.
    pub is_foreign: bool,
}

/// A tensor at one moment.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// The address of its `TensorImpl`.
    pub address: usize,
    /// Whether autograd tracks it.
    pub requires_grad: bool,
    /// Whether it is sparse. It then has neither a storage nor a `meta`.
    pub is_sparse: bool,
    /// Its storage.
    pub storage: StorageInfo,
    /// `None` unless it is an ordinary strided tensor, whose memory holds its values as they are.
    pub meta: Option<TensorMeta>,
}

/// A weak reference to a storage, which keeps another storage from reusing its address. The core
/// never drops one, since that can take the GIL: see [`State::dead`](crate::State::dead).
pub trait WeakHandle {
    /// Whether torch has freed the storage.
    fn is_dead(&self) -> bool;
}
