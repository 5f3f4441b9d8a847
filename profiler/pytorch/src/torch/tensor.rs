//! Reads a `TensorImpl` and its `StorageImpl`. Torch's own accessors are not used: they can
//! materialise a copy-on-write tensor, log errors, or call into Python.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{mem, slice};

use smallvec::SmallVec;

use super::Torch;
use crate::peek::{Direct, Memory};

/// The reference counts that follow the vtable pointer of every `intrusive_ptr_target`.
pub(super) const STRONG: usize = 8;
pub(super) const WEAK: usize = 12;
/// The top bit of the weak count is a flag in later versions.
pub(super) const WEAK_MASK: u32 = u32::MAX >> 1;

/// Sizes and strides lie within the tensor up to this rank, and behind a pointer above it.
pub(super) const INLINE_RANK: usize = 5;
// These follow the rank, in bytes from it.
pub(super) const OFFSET: usize = 88;
pub(super) const ELEMENTS: usize = 96;
pub(super) const DTYPE: usize = 104;
pub(super) const DEVICE: usize = 106;
pub(super) const KEYS: usize = 112;
/// This follows a storage's size, in bytes from it.
pub(super) const RESIZABLE: usize = 9;

pub(super) struct Layout {
    /// Sparse, nested, quantised, batched and undefined tensors are of other classes.
    pub plain_class: usize,
    pub storage: usize,
    pub rank: usize,
    /// The dispatch keys of subclasses and of lazily negated or conjugated views.
    pub unusual_keys: usize,
    /// The name and size of each dtype, by its number.
    pub dtypes: Vec<Option<(String, u8)>>,
    pub data: usize,
    pub capacity: usize,
}

/// A tensor that is alive for `'a`.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    torch: &'a Torch,
    memory: Direct,
    address: usize,
}

/// The storage of a tensor that is alive for `'a`.
#[derive(Clone, Copy)]
pub struct Storage<'a> {
    layout: &'a Layout,
    memory: Direct,
    address: usize,
}

/// Which elements of its storage a tensor is made of.
#[derive(Clone, PartialEq)]
pub struct Extent {
    pub dtype: u16,
    pub element_bytes: u8,
    /// The device's type and index.
    pub device: [u8; 2],
    pub offset: u64,
    pub shape: SmallVec<[u64; 5]>,
    pub strides: SmallVec<[i64; 5]>,
}

impl Extent {
    pub fn is_on_host(&self) -> bool {
        self.device[0] == super::CPU
    }

    pub fn device_name(&self) -> String {
        match self.device {
            [super::CPU, _] => "cpu".to_owned(),
            [super::CUDA, index] => format!("cuda:{index}"),
            [kind, index] => format!("device{kind}:{index}"),
        }
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The bytes of its storage from its first element to its last.
    pub fn span(&self) -> std::ops::Range<usize> {
        let reach = |(&length, &stride): (&u64, &i64)| length.saturating_sub(1) * stride as u64;
        let last: u64 = self.shape.iter().zip(&self.strides).map(reach).sum();
        let count = if self.shape.contains(&0) { 0 } else { last + 1 };
        let size = u64::from(self.element_bytes);
        (self.offset * size) as usize..((self.offset + count) * size) as usize
    }
}

impl Torch {
    pub fn dtype_name(&self, extent: &Extent) -> &str {
        self.tensors.dtypes[usize::from(extent.dtype)].as_ref().map_or("?", |(name, _)| name)
    }

    /// A storage that is still alive.
    ///
    /// # Safety
    ///
    /// It must be one of an op whose callback is running, so that the op's caller holds it for as
    /// long as the result is used.
    pub unsafe fn storage(&self, weak: &WeakStorage) -> Option<Storage<'_>> {
        // SAFETY: the object is in being, and only calibrated offsets are read.
        let memory = unsafe { Direct::new() };
        (!weak.is_dead()).then_some(Storage { layout: &self.tensors, memory, address: weak.0 })
    }

    /// # Safety
    ///
    /// `address` must be a `TensorImpl` that lives as long as the result.
    pub unsafe fn tensor(&self, address: usize) -> Option<Tensor<'_>> {
        // SAFETY: the caller's contract. Only calibrated offsets are read.
        Tensor::new(self, unsafe { Direct::new() }, address)
    }
}

impl<'a> Tensor<'a> {
    /// `None` for the undefined tensor, which stands for an argument left out.
    pub(super) fn new(torch: &'a Torch, memory: Direct, address: usize) -> Option<Self> {
        // It alone has no references: it is a static object.
        (address != 0 && memory.half_word(address + STRONG) > 0).then_some(Self {
            torch,
            memory,
            address,
        })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn requires_grad(&self) -> bool {
        // SAFETY: the tensor is alive, and the function only reads it.
        unsafe { (self.torch.functions.requires_grad)(self.address) }
    }

    pub fn storage(&self) -> Option<Storage<'a>> {
        let (layout, memory) = (&self.torch.tensors, self.memory);
        let address = memory.word(self.address + layout.storage);
        (address != 0).then_some(Storage { layout, memory, address })
    }

    /// `None` unless it is an ordinary strided tensor, whose memory holds its values as they are.
    pub fn extent(&self) -> Option<Extent> {
        let (layout, memory) = (&self.torch.tensors, self.memory);
        let fields = self.address + layout.rank;
        if memory.word(self.address) != layout.plain_class
            || memory.word(fields + KEYS) & layout.unusual_keys != 0
            || self.storage()?.data() == 0 && memory.word(fields + ELEMENTS) > 0
        {
            return None;
        }
        let dtype = u16::from_ne_bytes(memory.bytes(fields + DTYPE));
        let &(_, element_bytes) = layout.dtypes.get(usize::from(dtype))?.as_ref()?;
        let (sizes, strides, rank) = axes(&memory, fields);
        Some(Extent {
            dtype,
            element_bytes,
            device: memory.bytes(fields + DEVICE),
            offset: memory.word(fields + OFFSET) as u64,
            shape: self.words(sizes, rank, |word| word as u64),
            strides: self.words(strides, rank, |word| word as i64),
        })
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
            ..=INLINE_RANK => SmallVec::from_buf_and_len(std::array::from_fn(word), rank),
            _ => (0..rank).map(word).collect(),
        }
    }

    /// These bytes of its storage, if that is main memory which torch owns.
    pub fn bytes(&self, extent: &Extent, span: std::ops::Range<usize>) -> Option<&'a [u8]> {
        self.storage()?.bytes(extent, span)
    }
}

/// Where a tensor's sizes and its strides are, and how many there are, given where its rank is.
pub(super) fn axes(memory: &impl Memory, fields: usize) -> (usize, usize, usize) {
    let rank = memory.word(fields);
    if rank <= INLINE_RANK {
        return (fields + 8, fields + 8 + 8 * INLINE_RANK, rank);
    }
    let sizes = memory.word(fields + 8);
    (sizes, sizes.wrapping_add(rank.wrapping_mul(8)), rank)
}

impl<'a> Storage<'a> {
    /// These of its bytes, if `extent`, which is that of a tensor on it, is in main memory and
    /// torch owns that. Others' memory may be unmapped, so only the kernel may read it.
    pub fn bytes(&self, extent: &Extent, span: std::ops::Range<usize>) -> Option<&'a [u8]> {
        let start = self.start_of(&span).filter(|_| extent.is_on_host() && !self.is_foreign())?;
        // SAFETY: the span lies within a live CPU storage. Another thread may be writing to it, as
        // it may while the op itself reads; any bytes will do for a hash or for numbers.
        Some(unsafe { slice::from_raw_parts(start as *const u8, span.len()) })
    }

    /// Where these of its bytes lie, on whatever device, if it has them.
    pub fn start_of(&self, span: &std::ops::Range<usize>) -> Option<usize> {
        (self.data() != 0 && span.end <= self.capacity()).then(|| self.data() + span.start)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn data(&self) -> usize {
        self.memory.word(self.address + self.layout.data)
    }

    pub fn capacity(&self) -> usize {
        self.memory.word(self.address + self.layout.capacity)
    }

    /// Whether it is shared with NumPy, a buffer or a mapped file, and so can change unseen.
    pub fn is_foreign(&self) -> bool {
        self.memory.byte(self.address + self.layout.capacity + RESIZABLE) == 0
    }

    pub fn downgrade(&self) -> WeakStorage {
        let weak = WeakStorage(self.address);
        weak.count(WEAK).fetch_add(1, Ordering::Relaxed);
        weak
    }
}

/// A weak reference to a storage. Torch frees the data as usual, but no other storage can take
/// this one's address while it is held.
///
/// Dropping it can take the GIL, so it must not be dropped under a lock.
pub struct WeakStorage(usize);

impl WeakStorage {
    pub fn address(&self) -> usize {
        self.0
    }

    pub fn is_dead(&self) -> bool {
        self.count(STRONG).load(Ordering::Relaxed) == 0
    }

    fn count(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: calibration found the counts here, and a weak reference keeps the object in being.
        unsafe { AtomicU32::from_ptr((self.0 + offset) as *mut u32) }
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        if self.count(WEAK).fetch_sub(1, Ordering::AcqRel) & WEAK_MASK == 1 {
            // SAFETY: this was the last reference, so the object is ours to delete, as
            // `weak_intrusive_ptr` does. The second virtual function is the deleting destructor.
            unsafe {
                let memory = Direct::new();
                let delete: unsafe extern "C" fn(usize) =
                    mem::transmute(memory.word(memory.word(self.0) + 8));
                delete(self.0);
            }
        }
    }
}
