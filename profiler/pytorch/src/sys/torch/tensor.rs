//! Reads a `TensorImpl`. Torch's own accessors are not used: they can materialise a copy-on-write
//! tensor, log errors, or call into Python.

use dltop_pytorch_core::{DType, Device, TensorInfo, TensorMeta};
use smallvec::SmallVec;

use super::Torch;
use super::storage::{STRONG, Storage};
use crate::sys::peek::{Direct, Memory};
use crate::sys::python::Gil;

/// Sizes and strides lie within the tensor up to this rank, and behind a pointer above it.
const INLINE_RANK: usize = 5;
// These follow the rank, in bytes from it.
pub(super) const OFFSET: usize = 88;
pub(super) const ELEMENTS: usize = 96;
pub(super) const DTYPE: usize = 104;
pub(super) const DEVICE: usize = 106;
pub(super) const KEYS: usize = 112;

pub(super) struct Layout {
    /// Sparse, nested, quantised, batched and undefined tensors are of other classes.
    pub plain_class: usize,
    pub sparse_classes: Vec<usize>,
    pub storage: usize,
    pub rank: usize,
    /// The dispatch keys of subclasses and of lazily negated or conjugated views.
    pub unusual_keys: usize,
    /// By their numbers.
    pub dtypes: Vec<Option<DType>>,
}

/// A tensor that is alive for `'a`.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    torch: &'static Torch,
    memory: Direct<'a>,
    address: usize,
}

impl<'a> Tensor<'a> {
    /// `None` for the undefined tensor, which stands for an argument that was left out.
    ///
    /// # Safety
    ///
    /// `address` must be null, or a `TensorImpl` that is alive for `'a`.
    pub(in crate::sys) unsafe fn new(torch: &'static Torch, address: usize) -> Option<Self> {
        // SAFETY: only calibrated offsets are read, from the tensor and from what it keeps alive.
        let memory = unsafe { Direct::new() };
        // The undefined tensor alone has no references: it is a static object.
        let is_defined = address != 0 && memory.half_word(address + STRONG) > 0;
        is_defined.then_some(Self { torch, memory, address })
    }

    /// Tells it from the other live tensors.
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline(always)]
    pub fn info(&self) -> TensorInfo {
        let meta = self.read_meta();
        let (layout, memory) = (&self.torch.tensors, self.memory);
        TensorInfo {
            address: self.address,
            is_sparse: meta.is_none() && layout.sparse_classes.contains(&memory.word(self.address)),
            // SAFETY: the tensor is alive, and the function only reads it.
            requires_grad: unsafe { (self.torch.functions.requires_grad)(self.address) },
            storage: self.storage().map(|storage| storage.info()).unwrap_or_default(),
            meta,
        }
    }

    /// Its `grad`, which only a backward pass changes without the GIL. None may be running.
    pub fn gradient(&self, _: Gil<'a>) -> Option<Self> {
        // SAFETY: the function returns the address of an `at::Tensor` that this one holds, or of an
        // undefined one. That is a pointer to a `TensorImpl`, which it keeps alive.
        unsafe {
            let held = (self.torch.functions.gradient)(self.address);
            Self::new(self.torch, self.memory.word(held))
        }
    }

    pub fn storage(&self) -> Option<Storage<'a>> {
        let Self { torch, memory, .. } = *self;
        let address = memory.word(self.address + torch.tensors.storage);
        (address != 0).then(|| Storage {
            layout: &torch.storages,
            memory,
            address,
            device: self.device(),
        })
    }

    /// `None` unless it is an ordinary strided tensor, whose memory holds its values as they are.
    pub fn meta(&self) -> Option<TensorMeta> {
        self.read_meta()
    }

    /// Inlined, it is built where it is kept.
    #[inline(always)]
    fn read_meta(&self) -> Option<TensorMeta> {
        let (layout, memory) = (&self.torch.tensors, self.memory);
        let fields = self.address + layout.rank;
        if memory.word(self.address) != layout.plain_class
            || memory.word(fields + KEYS) & layout.unusual_keys != 0
            || self.storage()?.info().data == 0 && memory.word(fields + ELEMENTS) > 0
        {
            return None;
        }
        let dtype = u16::from_ne_bytes(memory.bytes(fields + DTYPE));
        let Axes { sizes, strides, rank } = axes(&memory, fields);
        Some(TensorMeta {
            dtype: layout.dtypes.get(usize::from(dtype))?.as_ref()?,
            device: self.device(),
            offset: memory.word(fields + OFFSET) as u64,
            shape: self.words(sizes, rank, |word| word as u64),
            strides: self.words(strides, rank, |word| word as i64),
        })
    }

    fn device(&self) -> Device {
        let [kind, index] = self.memory.bytes(self.address + self.torch.tensors.rank + DEVICE);
        Device { kind, index: index as i8 }
    }

    /// Up to [`INLINE_RANK`], the tensor has room for that many, so all are copied with no loop.
    #[inline(always)]
    fn words<T>(
        &self,
        start: usize,
        rank: usize,
        convert: fn(usize) -> T,
    ) -> SmallVec<[T; INLINE_RANK]> {
        let word = |axis| convert(self.memory.word(start + 8 * axis));
        match rank {
            ..=INLINE_RANK => {
                SmallVec::from_buf_and_len([word(0), word(1), word(2), word(3), word(4)], rank)
            }
            _ => (0..rank).map(word).collect(),
        }
    }
}

/// The addresses of a tensor's sizes and strides, and how many there are.
pub(super) struct Axes {
    pub sizes: usize,
    pub strides: usize,
    pub rank: usize,
}

/// `fields` is the address of the tensor's rank.
pub(super) fn axes(memory: &impl Memory, fields: usize) -> Axes {
    let rank = memory.word(fields);
    if rank <= INLINE_RANK {
        return Axes { sizes: fields + 8, strides: fields + 8 + 8 * INLINE_RANK, rank };
    }
    let sizes = memory.word(fields + 8);
    Axes { sizes, strides: sizes.wrapping_add(rank.wrapping_mul(8)), rank }
}
