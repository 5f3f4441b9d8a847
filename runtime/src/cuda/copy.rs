//! Copies between layouts, and to and from the program.

use super::driver::gpu;
use super::faults;
use super::map::Map;
use super::view::View;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::{Buffer, zeroed};
use crate::{Element, Tensor};

pub(crate) fn fill(output: &mut Buffer, value: f32) -> Result<(), OpError> {
    fill_view(&View::whole(output, &[output.length()])?, value)
}

pub(super) fn fill_view(output: &View<'_>, value: f32) -> Result<(), OpError> {
    Map { constants: &[value], ..Map::new("fill", &[output]) }.run("v0 = c0;")
}

pub(crate) fn upload(bytes: &[u8], output: &mut Buffer) -> Result<(), OpError> {
    gpu()?.upload(bytes, output.address()?)
}

pub(crate) fn download<T: Element>(tensor: &Tensor) -> Result<Vec<T>, OpError> {
    let source = View::typed(tensor, T::DTYPE)?.dense()?;
    let count = tensor.elements();
    let mut stored = zeroed::<T::Stored>(count)?;
    if count > 0 {
        gpu()?.download(source.address(), bytemuck::cast_slice_mut(&mut stored))?;
    }
    faults::check(gpu()?)?;
    Ok(stored.into_iter().map(T::from_stored).collect())
}

/// The memory of a computed tensor from its first element to its last, for a debugger. It launches
/// nothing and emits no event, and leaves any fault for the program's next read to report.
pub(crate) fn peek(tensor: &Tensor) -> Result<Vec<u8>, OpError> {
    if tensor.elements() == 0 {
        return Ok(Vec::new());
    }
    let axes = tensor.shape().iter().zip(tensor.strides());
    let last: usize = axes.map(|(length, stride)| (length - 1) * stride).sum();
    let mut bytes = zeroed((last + 1) * tensor.dtype().bytes())?;
    gpu()?.read(View::of(tensor)?.address(), &mut bytes).map(|()| bytes)
}

/// Copies `source`, broadcast, to the places of `output` that `layout` names.
pub(crate) fn copy_into(
    source: &Tensor,
    output: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    between(&View::typed(source, output.dtype())?, &View::new(output, layout)?)
}

pub(super) fn between(source: &View<'_>, target: &View<'_>) -> Result<(), OpError> {
    Map::new("copy", &[target, source]).run("v0 = v1;")
}
