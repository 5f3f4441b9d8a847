//! Gauss-Jordan elimination with partial pivoting, by a block of threads for each system.

use super::faults::Check;
use super::launch::{Grid, Source};
use super::view::View;
use crate::Tensor;
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::layout::{self, Layout};

static ELIMINATE: Source = Source(include_str!("kernels/eliminate.cu"));

/// The solutions for `right`, or else the inverses, as `shape`.
pub(crate) fn eliminate(
    matrices: &Tensor,
    right: Option<&Tensor>,
    shape: &[usize],
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(matrices, shape, |output, layout| {
        let (size, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        let square = Layout::dense(&layout::with_length(shape, shape.len() - 1, size))?;
        let output = View::new(output, layout)?;
        let matrices = View::of(matrices)?.arranged(&square)?;
        let given = right.map(|right| View::of(right)?.arranged(layout)).transpose()?;
        let count = layout.elements() / (size * columns);
        // The workspace is sized and allocated once for the batch. `eliminate.cu` says what it
        // holds.
        let workspace = View::scratch(&[count, size, size + columns + 3])?;
        let right = given.as_ref().unwrap_or(&matrices);
        let check = Check::new(BadInput::Singular)?;
        ELIMINATE.launch(
            "eliminate",
            Grid::rows(count, size * (size + columns)),
            &[
                &output,
                &workspace,
                &matrices,
                right,
                &given.is_none(),
                &count,
                &size,
                &columns,
                &check,
            ],
        )
    })
}
