//! Batched matrix products, by cuBLAS.

use std::sync::Arc;

use super::copy;
use super::driver::{Factor, Gemm, gpu};
use super::view::View;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{self, Layout};
use crate::memory::Buffer;
use crate::plan::planned;
use crate::{DType, Device, Tensor};

struct Plan {
    layout: Arc<Layout>,
    /// The left factor as one tall matrix, if all share their right factor and its strides allow.
    tall: Option<Layout>,
}

/// `result` checks the factors and returns the layout of their product, if there is no plan yet.
pub(crate) fn product(
    left: &Tensor,
    right: &Tensor,
    bias: Option<&Tensor>,
    result: impl Fn() -> Result<Layout, OpError>,
) -> Result<KernelOutput, OpError> {
    let plan = planned("matmul", &[], &[left, right], || {
        let layout = result()?.into();
        Ok(Plan {
            layout,
            tall: left.layout.as_one_left_factor(&right.layout).map(Layout::rebased),
        })
    })?;
    KernelOutput::new(Device::Cuda, DType::F32, plan.layout.clone(), |output, layout| {
        let mut target = View::new(output, layout)?;
        let mut left = View::of(left)?;
        if let Some(tall) = &plan.tall {
            target = View::whole(output, &[tall.shape()[0], right.shape()[1]])?;
            left = left.with(tall.clone().starting_at(left.layout.offset()));
        }
        if let Some(bias) = bias {
            copy::between(&View::of(bias)?, &target)?;
        }
        multiply(&target, bias.is_some(), 1.0, &left, &View::of(right)?)
    })
}

/// Adds the product of two matrices to `sums`, which is row-major.
pub(crate) fn add_product(left: &Tensor, right: &Tensor, sums: &mut Buffer) -> Result<(), OpError> {
    let sums = View::whole(sums, &[left.shape()[0], right.shape()[1]])?;
    multiply(&sums, true, 1.0, &View::of(left)?, &View::of(right)?)
}

/// Writes `scale * left * right` to `target`, or adds it. The factors' leading axes are broadcast
/// to those of `target`, whose matrices must be evenly spaced and have dense rows.
pub(super) fn multiply(
    target: &View<'_>,
    adds: bool,
    scale: f32,
    left: &View<'_>,
    right: &View<'_>,
) -> Result<(), OpError> {
    let shape = target.shape();
    let depth = left.shape()[left.shape().len() - 1];
    let rank = shape.len();
    if target.layout.elements() == 0 || depth == 0 {
        return if adds { Ok(()) } else { copy::fill_view(target, 0.0) };
    }
    let (_left, b) = readable(&left.broadcast(&layout::with_length(shape, rank - 1, depth))?)?;
    let (_right, a) = readable(&right.broadcast(&layout::with_length(shape, rank - 2, depth))?)?;
    let c = factor(&target.layout, target.address()).filter(|it| !it.transposed);
    // To cuBLAS, a row-major matrix is its own transpose. So ask it for the transposed product: the
    // right factor's transpose times the left factor's.
    gpu()?.multiply(&Gemm {
        m: shape[rank - 1],
        n: shape[rank - 2],
        k: depth,
        batch: shape[..rank - 2].iter().product(),
        alpha: scale,
        beta: adds.into(),
        a,
        b,
        c: c.ok_or("cuBLAS cannot write this layout")?,
    })
}

/// `matrices` itself if cuBLAS can read it, or else a copy, which must be kept until the product is
/// queued.
fn readable<'a>(matrices: &View<'a>) -> Result<(View<'a>, Factor), OpError> {
    if let Some(factor) = factor(&matrices.layout, matrices.address()) {
        return Ok((matrices.clone(), factor));
    }
    let copy = matrices.copied(Layout::dense(matrices.shape())?)?;
    let factor = factor(&copy.layout, copy.address()).ok_or("cuBLAS cannot read this layout")?;
    Ok((copy, factor))
}

/// How cuBLAS finds the transposes of these matrices, if it can. They are not empty.
fn factor(matrices: &Layout, address: u64) -> Option<Factor> {
    let shape = matrices.shape();
    let strides = matrices.strides();
    let rank = matrices.shape().len();
    let batch = matrices.select(0..rank - 2);
    let stride = batch.reshape(&[batch.elements()])?.strides()[0];
    // The stride of an axis of length one means nothing, but cuBLAS checks it all the same.
    let leading = |lines: usize, along: usize| {
        let distance = if shape[lines] == 1 { shape[along] } else { strides[lines] };
        ((shape[along] == 1 || strides[along] == 1) && distance >= shape[along]).then_some(distance)
    };
    let (transposed, leading) = match leading(rank - 2, rank - 1) {
        Some(leading) => (false, leading),
        None => (true, leading(rank - 1, rank - 2)?),
    };
    Some(Factor { address, transposed, leading, stride })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cublas_reads_rows_columns_and_repeats_in_place_and_nothing_else() {
        let seen =
            |layout: Layout| factor(&layout, 0).map(|it| (it.transposed, it.leading, it.stride));
        let batch = Layout::dense(&[2, 3, 4, 5]).unwrap();
        assert_eq!(seen(batch.clone()), Some((false, 5, 20)));
        assert_eq!(seen(batch.select([0, 1, 3, 2])), Some((true, 5, 20)));
        assert_eq!(seen(batch.slice(3, 1, 2, 1)), Some((false, 5, 20)));
        assert_eq!(seen(batch.select([2, 3]).broadcast(&[7, 4, 5]).unwrap()), Some((false, 5, 0)));
        assert_eq!(seen(batch.select([0, 3, 2]).slice(1, 0, 1, 1)), Some((true, 5, 60)));
        assert_eq!(seen(batch.slice(3, 0, 2, 2)), None, "gaps in both rows and columns");
        assert_eq!(seen(batch.select([1, 0, 2, 3])), None, "unevenly spaced matrices");
        assert_eq!(seen(batch.select([3]).broadcast(&[4, 5]).unwrap()), None, "rows that overlap");
    }
}
