//! Lines of a tensor's elements, read through the caller.

use std::borrow::Cow;
use std::ops::Range;

use crate::tensor::TensorMeta;

/// A line that spans more than this is not read.
const MAX_SPAN_BYTES: u64 = 16 << 20;

/// The storage of one tensor.
pub trait Memory {
    /// These of its bytes, if they can be read.
    fn bytes(&self, span: Range<usize>) -> Option<Cow<'_, [u8]>>;
    /// The element that `bytes` starts with.
    fn real(&self, bytes: &[u8]) -> f64;
}

pub(super) struct Elements<'a, M> {
    pub meta: &'a TensorMeta,
    pub memory: &'a M,
}

/// Elements at even distances.
pub(super) struct Line<'a, M> {
    pub length: u64,
    bytes: Cow<'a, [u8]>,
    stride_bytes: usize,
    size: usize,
    memory: &'a M,
}

impl<'a, M: Memory> Elements<'a, M> {
    pub fn stride(&self, axis: usize) -> u64 {
        self.meta.strides[axis] as u64
    }

    /// `start` counts elements from the tensor's first, and so does `stride`.
    pub fn line(&self, start: u64, stride: u64, length: u64) -> Option<Line<'a, M>> {
        let size = u64::from(self.meta.dtype.bytes);
        let first = (self.meta.offset + start) * size;
        let span = (length.checked_sub(1)? * stride + 1) * size;
        if span > MAX_SPAN_BYTES {
            return None;
        }
        let bytes = self.memory.bytes(first as usize..(first + span) as usize)?;
        let (stride_bytes, size) = ((stride * size) as usize, size as usize);
        Some(Line { length, bytes, stride_bytes, size, memory: self.memory })
    }
}

impl<M: Memory> Line<'_, M> {
    pub fn bytes_at(&self, index: u64) -> &[u8] {
        &self.bytes[index as usize * self.stride_bytes..][..self.size]
    }

    pub fn at(&self, index: u64) -> f64 {
        self.memory.real(self.bytes_at(index))
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        (0..self.length).map(|index| self.at(index))
    }

    /// The bytes from its first element to its last.
    pub fn span(&self) -> &[u8] {
        &self.bytes
    }

    /// How many elements at its end are equal to the last.
    pub fn final_run(&self) -> u64 {
        let last = self.bytes_at(self.length - 1);
        (0..self.length).rev().take_while(|&index| self.bytes_at(index) == last).count() as u64
    }
}
