//! Elements on the device, as a kernel is given them.

use std::marker::PhantomData;
use std::rc::Rc;

use super::copy;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Device, Tensor};

/// Part of a tensor's memory, or of a workspace that lives as long as its views.
///
/// A workspace goes back to the pool while its kernels are still queued. That is sound because
/// whatever reuses it is queued behind them.
#[derive(Clone)]
pub(super) struct View<'a> {
    base: u64,
    pub dtype: DType,
    pub layout: Layout,
    workspace: Option<Rc<Buffer>>,
    borrowed: PhantomData<&'a Buffer>,
}

impl<'a> View<'a> {
    pub fn new(buffer: &'a Buffer, layout: &Layout) -> Result<Self, OpError> {
        let base = buffer.address()?;
        let dtype = buffer.dtype();
        let layout = layout.clone();
        Ok(Self { base, dtype, layout, workspace: None, borrowed: PhantomData })
    }

    /// All of `buffer`, as `shape`.
    pub fn whole(buffer: &'a Buffer, shape: &[usize]) -> Result<Self, OpError> {
        Self::new(buffer, &Layout::dense(shape)?)
    }

    pub fn of(tensor: &'a Tensor) -> Result<Self, OpError> {
        Self::new(tensor.storage.buffer()?, &tensor.layout)
    }

    /// As [`View::of`], for a tensor that must hold `dtype`.
    pub fn typed(tensor: &'a Tensor, dtype: DType) -> Result<Self, OpError> {
        tensor.dtype().expect(dtype)?;
        Self::of(tensor)
    }

    /// The values of `tensor` in row-major order.
    pub fn values(tensor: &'a Tensor) -> Result<Self, OpError> {
        Self::typed(tensor, DType::F32)?.dense()
    }

    /// A workspace of values in row-major order.
    pub fn scratch(shape: &[usize]) -> Result<Self, OpError> {
        Self::workspace(DType::F32, Layout::dense(shape)?)
    }

    pub fn workspace(dtype: DType, layout: Layout) -> Result<Self, OpError> {
        let buffer = Buffer::uninit(Device::Cuda, dtype, layout.elements())?;
        let (base, workspace) = (buffer.address()?, Some(Rc::new(buffer)));
        Ok(Self { base, dtype, layout, workspace, borrowed: PhantomData })
    }

    /// The address of its first element.
    pub fn address(&self) -> u64 {
        self.base + (self.layout.offset() * self.dtype.bytes()) as u64
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The same memory, seen another way.
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, workspace: self.workspace.clone(), ..*self }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self, OpError> {
        Ok(self.with(self.layout.broadcast(shape)?))
    }

    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Self {
        self.with(self.layout.slice(axis, start, length, 1))
    }

    /// The axes that `axes` lists, in that order.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.with(self.layout.select(axes))
    }

    /// With its last two axes swapped.
    pub fn transposed(&self) -> Self {
        let rank = self.shape().len();
        self.select((0..rank - 2).chain([rank - 1, rank - 2]))
    }

    /// Its elements as `shape`, which has as many. It copies only if strides cannot express that.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, OpError> {
        match self.layout.reshape(shape) {
            Some(layout) => Ok(self.with(layout)),
            None => Ok(self.copied(Layout::dense(self.shape())?)?.with(Layout::dense(shape)?)),
        }
    }

    /// Its elements, broadcast and arranged in `layout`, which has no gaps: itself, or else a copy.
    pub fn arranged(&self, layout: &Layout) -> Result<Self, OpError> {
        match self.layout.same_layout_as(layout) {
            true => Ok(self.clone()),
            false => self.copied(layout.clone()),
        }
    }

    pub fn dense(&self) -> Result<Self, OpError> {
        self.arranged(&Layout::dense(self.shape())?)
    }

    pub fn copied(&self, layout: Layout) -> Result<Self, OpError> {
        let copy = Self::workspace(self.dtype, layout)?;
        copy::between(self, &copy).map(|()| copy)
    }
}
