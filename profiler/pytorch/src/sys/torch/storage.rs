//! Reads a `StorageImpl` and its bytes, and holds weak references to it.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{mem, slice};

use dltop_pytorch_core::{Device, StorageInfo, WeakHandle};

use crate::sys::peek::{self, Direct, Memory};

/// The reference counts that follow the vtable pointer of every `intrusive_ptr_target`.
pub(super) const STRONG: usize = 8;
pub(super) const WEAK: usize = 12;
/// The top bit of the weak count is a flag in later versions.
pub(super) const WEAK_MASK: u32 = u32::MAX >> 1;
/// This follows a storage's size, in bytes from it.
pub(super) const RESIZABLE: usize = 9;

/// These follow the address of a storage's memory: the function that frees it, and its argument.
pub(super) const DELETER: usize = 8;
pub(super) const DELETED: usize = 16;

pub(super) struct Layout {
    pub data: usize,
    pub capacity: usize,
    /// The function that frees what the allocator of main memory hands out, if it was found.
    pub cpu_deleter: Option<usize>,
}

/// A storage that is alive for `'a`.
#[derive(Clone, Copy)]
pub struct Storage<'a> {
    pub(super) layout: &'static Layout,
    pub(super) memory: Direct<'a>,
    pub(super) address: usize,
    /// That of the tensor which it was found through.
    pub(super) device: Device,
}

impl<'a> Storage<'a> {
    pub fn info(&self) -> StorageInfo {
        let capacity = self.address + self.layout.capacity;
        StorageInfo {
            address: self.address,
            data: self.memory.word(self.address + self.layout.data),
            capacity: self.memory.word(capacity),
            is_foreign: self.memory.byte(capacity + RESIZABLE) == 0,
        }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether it is known to have come from the allocator of main memory that is watched.
    #[inline]
    pub fn is_torchs(&self) -> bool {
        let deleter = self.memory.word(self.address + self.layout.data + DELETER);
        self.layout.cpu_deleter == Some(deleter)
    }

    /// Whether it has these bytes. An op may have resized it.
    pub fn holds(&self, span: &Range<usize>) -> bool {
        self.start_of(span).is_some()
    }

    /// These of its bytes, if they are in main memory that torch owns. Other code's memory may be
    /// unmapped, so that needs [`Storage::copy_to`].
    pub fn bytes(&self, span: Range<usize>) -> Option<&'a [u8]> {
        if !self.device.is_cpu() || self.info().is_foreign {
            return None;
        }
        let start = self.start_of(&span)?;
        // SAFETY: the span lies within a live CPU storage. Another thread may be writing to it, as
        // it may while the op itself reads; any bytes will do for a hash or for statistics.
        Some(unsafe { slice::from_raw_parts(start as *const u8, span.len()) })
    }

    /// Fills `buffer` from main memory at `offset`, through the kernel. Returns whether it could.
    pub fn copy_to(&self, offset: usize, buffer: &mut [u8]) -> bool {
        let start = self.start_of(&(offset..offset.wrapping_add(buffer.len())));
        self.device.is_cpu() && start.is_some_and(|start| peek::copy(start, buffer))
    }

    /// Whether its memory is a mapped file or shared memory. It reads `/proc`.
    pub fn is_mapped(&self) -> bool {
        peek::is_mapped(self.info().data)
    }

    pub fn downgrade(&self) -> WeakStorage {
        let weak = WeakStorage(self.address);
        weak.count(WEAK).fetch_add(1, Ordering::Relaxed);
        weak
    }

    /// The address of these bytes, on whatever device, if it has them.
    pub(in crate::sys) fn start_of(&self, span: &Range<usize>) -> Option<usize> {
        let StorageInfo { data, capacity, .. } = self.info();
        (data != 0 && span.start <= span.end && span.end <= capacity).then(|| data + span.start)
    }
}

/// A weak reference to a storage. Torch frees the data as usual, but no other storage can have
/// this one's address while it is held.
///
/// Dropping it can take the GIL, so it must not be dropped under a lock.
pub struct WeakStorage(usize);

impl WeakStorage {
    pub fn address(&self) -> usize {
        self.0
    }

    fn count(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: calibration found the counts here, and a weak reference keeps the object allocated.
        unsafe { AtomicU32::from_ptr((self.0 + offset) as *mut u32) }
    }
}

impl WeakHandle for WeakStorage {
    fn is_dead(&self) -> bool {
        self.count(STRONG).load(Ordering::Relaxed) == 0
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
