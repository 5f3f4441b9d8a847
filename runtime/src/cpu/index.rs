//! Reading and adding by index.

use super::copy::{self, Arranged};
use super::rows;
use super::simd::vectorized;
use super::walk::Walk;
use crate::Tensor;
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::layout::Layout;
use crate::memory::{Buffer, with_stored};

/// The elements of `indices` in row-major order, if all are in `0..limit`.
pub(super) fn checked(indices: &Tensor, limit: usize) -> Result<Arranged<'_, i64>, OpError> {
    let indices = copy::dense::<i64>(indices)?;
    if let Some(&index) = indices.iter().find(|&&index| index as u64 >= limit as u64) {
        return Err(BadInput::Index.to_error(index, limit));
    }
    Ok(indices)
}

/// The slices of `table` along `axis` that `indices` name, as `shape`.
pub(crate) fn take(
    table: &Tensor,
    axis: usize,
    indices: &Tensor,
    shape: &[usize],
) -> Result<KernelOutput, OpError> {
    let (length, inner) = lengths(table.shape(), axis);
    let indices = checked(indices, length)?;
    KernelOutput::dense(table, shape, |output, _| {
        with_stored!(table.dtype(), T => {
            let table = copy::dense::<T>(table)?;
            let mut slices = output.host_mut::<T>()?.chunks_exact_mut(inner);
            for block in table.chunks_exact(length * inner) {
                for (&index, slice) in indices.iter().zip(&mut slices) {
                    slice.copy_from_slice(&block[index as usize * inner..][..inner]);
                }
            }
        });
        Ok(())
    })
}

/// The backward of [`take`]: adds each slice to `sums`, which is row-major, at its index.
pub(crate) fn add_at(
    slices: &Tensor,
    axis: usize,
    indices: &Tensor,
    sums: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    let (length, inner) = lengths(layout.shape(), axis);
    let indices = checked(indices, length)?;
    let slices = copy::dense::<f32>(slices)?;
    if slices.is_empty() {
        return Ok(());
    }
    let blocks = sums.host_mut::<f32>()?.chunks_exact_mut(length * inner);
    let mut slices = slices.chunks_exact(inner);
    vectorized!(|simd| for block in blocks {
        for (&index, slice) in indices.iter().zip(&mut slices) {
            rows::add_to(simd, &mut block[index as usize * inner..][..inner], slice);
        }
    });
    Ok(())
}

pub(crate) fn gather(
    input: &Tensor,
    axis: usize,
    indices: &Tensor,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(input, indices.shape(), |output, _| {
        with_stored!(input.dtype(), T => {
            let (output, values) = (output.host_mut::<T>()?, input.host::<T>()?);
            for_each_named(&input.layout, axis, indices, |at, place| output[at] = values[place])
        })
    })
}

/// The backward of [`gather`]: adds each term to `sums` at its index.
pub(crate) fn scatter_add(
    terms: &Tensor,
    axis: usize,
    indices: &Tensor,
    sums: &mut Buffer,
    layout: &Layout,
) -> Result<(), OpError> {
    let terms = copy::dense::<f32>(terms)?;
    let sums = sums.host_mut::<f32>()?;
    for_each_named(layout, axis, indices, |position, place| sums[place] += terms[position])
}

/// Visits each index's row-major position, with the place in `layout` that it names.
fn for_each_named(
    layout: &Layout,
    axis: usize,
    indices: &Tensor,
    mut visit: impl FnMut(usize, usize),
) -> Result<(), OpError> {
    let named = checked(indices, layout.shape()[axis])?;
    let mut firsts = layout.clone();
    for (other, &length) in indices.shape().iter().enumerate() {
        firsts = firsts.slice(other, 0, if other == axis { 1 } else { length }, 1);
    }
    let walk = Walk::new([&Layout::dense(indices.shape())?, &firsts.broadcast(indices.shape())?]);
    let stride = layout.strides()[axis];
    walk.places(|[position, first]| visit(position, first + named[position] as usize * stride));
    Ok(())
}

/// The length of `axis`, and the number of elements in each of its slices.
fn lengths(shape: &[usize], axis: usize) -> (usize, usize) {
    (shape[axis], shape[axis + 1..].iter().product())
}
