//! Copies between layouts, and to and from the program.

use std::ops::Deref;

use super::walk::{Run, Walk};
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::{Buffer, Stored, with_stored};
use crate::{Device, Element, Tensor};

pub(crate) fn fill(output: &mut Buffer, value: f32) -> Result<(), OpError> {
    output.host_mut().map(|values| values.fill(value))
}

pub(crate) fn upload(bytes: &[u8], output: &mut Buffer) -> Result<(), OpError> {
    with_stored!(output.dtype(), T => {
        bytemuck::cast_slice_mut(output.host_mut::<T>()?).copy_from_slice(bytes);
    });
    Ok(())
}

pub(crate) fn download<T: Element>(tensor: &Tensor) -> Result<Vec<T>, OpError> {
    let (source, count) = (tensor.host::<T::Stored>()?, tensor.elements());
    let mut elements = Vec::new();
    elements
        .try_reserve_exact(count)
        .map_err(|_| format!("cannot allocate memory for {count} elements"))?;
    if tensor.layout.is_dense() {
        elements
            .extend(source[tensor.layout.offset()..][..count].iter().map(|&it| T::from_stored(it)));
    } else {
        elements.resize(count, T::default());
        let order: Vec<_> = (0..tensor.rank()).collect();
        Walk::in_order([&tensor.layout], &order).read(source, 0, &mut elements, T::from_stored);
    }
    Ok(elements)
}

/// Copies `source`, broadcast, to the places of `output` that `layout` names.
pub(crate) fn copy_into(
    source: &Tensor,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    let walk = Walk::new([layout, &source.layout.broadcast(layout.shape())?]);
    with_stored!(output.dtype(), T => {
        let (output, source) = (output.host_mut::<T>()?, source.host::<T>()?);
        walk.runs(|Run { starts, strides, length }| {
            let (output, source) = (&mut output[starts[0]..], &source[starts[1]..]);
            match strides {
                [1, 1] => output[..length].copy_from_slice(&source[..length]),
                [1, 0] => output[..length].fill(source[0]),
                [to, from] => (0..length).for_each(|at| output[at * to] = source[at * from]),
            }
        });
    });
    Ok(())
}

/// A tensor's elements without gaps: borrowed if they are laid out so already, or else copied.
pub(super) enum Arranged<'a, T> {
    Borrowed(&'a [T]),
    Copied(Buffer),
}

/// The elements of `tensor`, broadcast and arranged in `layout`, which has no gaps.
#[inline]
pub(super) fn arranged<'a, T: Stored>(
    tensor: &'a Tensor,
    layout: &Layout,
) -> Result<Arranged<'a, T>, OpError> {
    let own = tensor.host::<T>()?;
    if tensor.layout.same_layout_as(layout) {
        return Ok(Arranged::Borrowed(&own[tensor.layout.offset()..][..layout.elements()]));
    }
    let mut copy = Buffer::uninit(Device::Cpu, T::DTYPE, layout.elements())?;
    copy_into(tensor, &mut copy, layout)?;
    Ok(Arranged::Copied(copy))
}

/// The elements of `tensor` in row-major order.
#[inline]
pub(super) fn dense<T: Stored>(tensor: &Tensor) -> Result<Arranged<'_, T>, OpError> {
    if tensor.layout.is_dense() {
        return arranged(tensor, &tensor.layout);
    }
    arranged(tensor, &Layout::dense(tensor.shape())?)
}

impl<T: Stored> Deref for Arranged<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Borrowed(values) => values,
            // It was made for elements of this type.
            Self::Copied(buffer) => buffer.host().unwrap_or_default(),
        }
    }
}
