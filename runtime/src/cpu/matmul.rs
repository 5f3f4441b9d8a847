//! Batched matrix products.

use std::sync::Arc;

use super::matrix::{self, Base, Matrix, Target};
use super::walk::Walk;
use super::{copy, threads};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::plan::planned;
use crate::{DType, Device, Tensor};

/// The products that a core sums in a nanosecond.
pub(super) const PRODUCTS_PER_NS: usize = 40;

struct Plan {
    layout: Arc<Layout>,
    /// The sizes of the left and the right factor, for one product.
    sizes: [[usize; 2]; 2],
    strides: [[usize; 2]; 2],
    /// Where the factors of each product start, from their tensors' first elements.
    starts: Walk<2>,
    products: usize,
    /// The products that each thread takes.
    per_thread: usize,
}

impl Plan {
    fn new(left: &Layout, right: &Layout, result: Layout) -> Result<Self, OpError> {
        let rank = result.shape().len();
        let mut batch = &result.shape()[..rank - 2];
        let n = result.shape()[rank - 1];
        let mut left = left.clone();
        if let Some(tall) = left.as_one_left_factor(right) {
            left = tall;
            batch = &[];
        }
        let last_two = |axes: &[usize]| [axes[axes.len() - 2], axes[axes.len() - 1]];
        let leading = |of: &Layout| of.select(0..of.shape().len() - 2).rebased().broadcast(batch);
        let order: Vec<_> = (0..batch.len()).collect();
        let sizes = [last_two(left.shape()), last_two(right.shape())];
        let products = batch.iter().product();
        Ok(Self {
            sizes,
            strides: [last_two(left.strides()), last_two(right.strides())],
            starts: Walk::in_order([&leading(&left)?, &leading(right)?], &order),
            products,
            per_thread: threads::items_per_thread(
                products,
                sizes[0][0].saturating_mul(row_ns(sizes[0][1], n)),
            ),
            layout: result.into(),
        })
    }
}

/// `result` checks the factors and returns the layout of their product, if there is no plan yet.
pub(crate) fn product(
    left: &Tensor,
    right: &Tensor,
    bias: Option<&Tensor>,
    result: impl Fn() -> Result<Layout, OpError>,
) -> Result<KernelOutput, OpError> {
    let plan = plan(left, right, result)?;
    KernelOutput::new(Device::Cpu, DType::F32, plan.layout.clone(), |output, _| {
        let bias = bias.map(copy::dense::<f32>).transpose()?;
        run(&plan, [left, right], bias.as_deref().map_or(Base::Zero, Base::Row), output)
    })
}

/// Adds the product of two matrices to `sums`, which is row-major.
pub(crate) fn add_product(left: &Tensor, right: &Tensor, sums: &mut Buffer) -> Result<(), OpError> {
    let plan = plan(left, right, || Layout::dense(&[left.shape()[0], right.shape()[1]]))?;
    run(&plan, [left, right], Base::Target, sums)
}

fn plan(
    left: &Tensor,
    right: &Tensor,
    result: impl Fn() -> Result<Layout, OpError>,
) -> Result<Arc<Plan>, OpError> {
    planned("matmul", &[], &[left, right], || Plan::new(&left.layout, &right.layout, result()?))
}

fn run(
    plan: &Plan,
    factors: [&Tensor; 2],
    base: Base<'_>,
    output: &mut Buffer,
) -> Result<(), OpError> {
    let output = output.host_mut::<f32>()?;
    let [[m, k], [_, n]] = plan.sizes;
    let values = [factors[0].host::<f32>()?, factors[1].host()?];
    let factor = |side: usize, start: usize| Matrix {
        values: if k == 0 { &[] } else { &values[side][factors[side].layout.offset() + start..] },
        size: plan.sizes[side],
        strides: if k == 0 { [0; 2] } else { plan.strides[side] },
    };
    if plan.products == 1 || output.is_empty() {
        multiply_shared(output, base, factor(0, 0), factor(1, 0));
        return Ok(());
    }
    threads::for_each(output.chunks_mut(plan.per_thread * m * n).enumerate(), |(part, output)| {
        let mut results = output.chunks_exact_mut(m * n);
        plan.starts.part(part * plan.per_thread, results.len(), |run| {
            for (step, values) in (0..run.length).zip(&mut results) {
                let [left, right] =
                    [0, 1].map(|side| factor(side, run.starts[side] + step * run.strides[side]));
                matrix::multiply(Target { values, stride: n }, base, left, right);
            }
        });
    });
    Ok(())
}

/// One product into a row-major `output`, whose rows are shared between threads.
pub(super) fn multiply_shared(
    output: &mut [f32],
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    // Each thread reads all of the right factor, which pays only with several tiles to use it on.
    const MIN_ROWS: usize = 12;
    let ([m, k], n) = (left.size, right.size[1].max(1));
    let rows = threads::items_per_thread(m, row_ns(k, n)).max(MIN_ROWS);
    threads::for_each(output.chunks_mut(rows * n).enumerate(), |(part, values)| {
        let left = left.rows(part * rows, values.len() / n);
        matrix::multiply(Target { values, stride: n }, base, left, right);
    });
}

/// A row with few columns or a short depth is bound by memory, not by its products.
fn row_ns(k: usize, n: usize) -> usize {
    k.max(4).saturating_mul(n.max(4)) / PRODUCTS_PER_NS + 1
}
