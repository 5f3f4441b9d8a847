//! The largest and smallest elements along an axis.

use super::launch::{Grid, Source};
use super::view::View;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{self, Layout};
use crate::{DType, Device, Tensor};

static RANK: Source = Source(include_str!("kernels/rank.cu"));

/// The positions of the `count` largest or smallest elements along `axis`, in order.
pub(crate) fn rank(
    input: &Tensor,
    axis: usize,
    count: usize,
    largest: bool,
) -> Result<KernelOutput, OpError> {
    let layout = Layout::dense(&layout::with_length(input.shape(), axis, count))?;
    KernelOutput::new(Device::Cuda, DType::I64, layout, |output, layout| {
        let (length, inner) = (input.shape()[axis], layout.strides()[axis]);
        let rows = layout.elements() / count;
        let name = match input.dtype() {
            DType::F32 => "rank_values",
            DType::I64 => "rank_indices",
            DType::Bool => "rank_flags",
        };
        let output = View::new(output, layout)?;
        let input = View::of(input)?.dense()?;
        let grid = Grid::rows(rows, length);
        RANK.launch(name, grid, &[&output, &input, &rows, &length, &inner, &count, &largest])
    })
}
