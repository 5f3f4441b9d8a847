//! The greatest and least elements along an axis.

use super::launch::{Grid, Source};
use super::view::View;
use crate::call::Made;
use crate::error::Refusal;
use crate::layout::{self, Layout};
use crate::{DType, Device, Tensor};

static RANK: Source = Source(include_str!("kernels/rank.cu"));

/// The positions of the `count` greatest or least elements along `axis`, in order.
pub(crate) fn rank(
    input: &Tensor,
    axis: usize,
    count: usize,
    greatest: bool,
) -> Result<Made, Refusal> {
    let layout = Layout::dense(&layout::with_length(input.shape(), axis, count))?;
    Made::new(Device::Cuda, DType::I64, layout, |output, layout| {
        let (length, inner) = (input.shape()[axis], layout.strides()[axis]);
        let rows = layout.elements() / count;
        let name = match input.dtype() {
            DType::F32 => "rank_values",
            DType::I64 => "rank_indices",
            DType::Bool => "rank_flags",
        };
        let (output, input) = (View::new(output, layout)?, View::of(input)?.dense()?);
        let grid = Grid::rows(rows, length);
        RANK.launch(name, grid, &[&output, &input, &rows, &length, &inner, &count, &greatest])
    })
}
