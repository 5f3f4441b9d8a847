//! Reading and adding by index.

use super::map::Map;
use super::view::View;
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::layout::{self, Layout};
use crate::memory::Buffer;
use crate::{DType, Tensor};

/// About as many threads as keep a large GPU busy.
const ADDERS: usize = 1 << 16;

/// The slices of `table` along `axis` that `indices` name, as `shape`.
pub(crate) fn take(
    table: &Tensor,
    axis: usize,
    indices: &Tensor,
    shape: &[usize],
) -> Result<KernelOutput, OpError> {
    let (whole, part) = around(table.shape(), axis, indices.elements());
    let indices = along_middle(indices, &part)?;
    KernelOutput::dense(table, shape, |output, _| {
        pick(&View::whole(output, &part)?, &View::of(table)?.reshape(&whole)?, 1, &indices)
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
    let (whole, part) = around(layout.shape(), axis, indices.elements());
    let terms = View::of(slices)?.reshape(&part)?;
    scatter(&View::whole(sums, &whole)?, &terms, 1, &along_middle(indices, &part)?)
}

pub(crate) fn gather(
    input: &Tensor,
    axis: usize,
    indices: &Tensor,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(input, indices.shape(), |output, layout| {
        pick(
            &View::new(output, layout)?,
            &View::of(input)?,
            axis,
            &View::typed(indices, DType::I64)?,
        )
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
    scatter(&View::new(sums, layout)?, &View::of(terms)?, axis, &View::of(indices)?)
}

/// `shape` as `[outer, length, inner]` around `axis`, and the same with `count` for that length.
fn around(shape: &[usize], axis: usize, count: usize) -> ([usize; 3], [usize; 3]) {
    let outer = shape[..axis].iter().product();
    let inner = shape[axis + 1..].iter().product();
    ([outer, shape[axis], inner], [outer, count, inner])
}

/// `indices` in row-major order along the middle axis of `shape`.
fn along_middle<'a>(indices: &'a Tensor, shape: &[usize; 3]) -> Result<View<'a>, OpError> {
    View::typed(indices, DType::I64)?.reshape(&[shape[1], 1])?.broadcast(shape)
}

/// The first position of `axis`, and as many of each other axis as `shape` has.
fn firsts<'a>(view: &View<'a>, axis: usize, shape: &[usize]) -> View<'a> {
    let lengths = layout::with_length(shape, axis, 1).into_iter().enumerate();
    lengths.fold(view.clone(), |view, (axis, length)| view.narrow(axis, 0, length))
}

fn pick(
    output: &View<'_>,
    table: &View<'_>,
    axis: usize,
    indices: &View<'_>,
) -> Result<(), OpError> {
    let numbers = &[table.shape()[axis], table.layout.strides()[axis]];
    let operands = [output, &firsts(table, axis, output.shape()), indices];
    Map { numbers, bad_input: Some(BadInput::Index), ..Map::new("gather", &operands) }
        .run("v0 = is_within(v2, n0, fault, check) ? (&v1)[v2 * n1] : 0;")
}

/// Atomic additions would come in any order, and so give different bits in each run. Instead,
/// several threads read each row of indices, and each adds only to the places that are its own.
fn scatter(
    sums: &View<'_>,
    terms: &View<'_>,
    axis: usize,
    indices: &View<'_>,
) -> Result<(), OpError> {
    let (length, count) = (sums.shape()[axis], indices.shape()[axis]);
    let rows = indices.layout.elements() / count.max(1);
    if rows == 0 {
        return Ok(());
    }
    let owners = 1 << (ADDERS / rows).min(length).max(1).ilog2();
    let shape = [&[owners], &layout::with_length(indices.shape(), axis, 1)[..]].concat();
    let [to, from, by] = [sums, terms, indices].map(|view| view.layout.strides()[axis]);
    let [sums, terms, indices] = [sums, terms, indices].map(|it| firsts(it, axis, indices.shape()));
    let numbers = &[length, count, rows, owners, to, from, by];
    let operands = [&sums.broadcast(&shape)?, &terms, &indices];
    Map { numbers, by_rows: true, ..Map::new("scatter_add", &operands) }
        .run("add_own_terms({&v0, n4}, {&v1, n5}, {&v2, n6}, n0, n1, i / n2, n3);")
}
