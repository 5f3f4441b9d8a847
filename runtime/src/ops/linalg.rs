//! Batched linear systems, by elimination with partial pivoting.

use super::pointwise::unbroadcast;
use crate::call::{Call, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::{DType, Tensor, layout};

impl Tensor {
    /// The inverse of each matrix of `[..., n, n]`. A pivot of at most 2.4e-7 times the largest
    /// magnitude in both its row and its column is an error, even if the matrix is regular.
    /// Rounding can also hide that a matrix is singular: its inverse is then huge.
    #[track_caller]
    pub fn inverse(&self) -> Result<Self> {
        Call::new("inverse", &[self]).flops(2 * self.shape().last().unwrap_or(&0)).run(
            || {
                square(self)?;
                kernel!(self.device(), linalg::eliminate(self, None, self.shape()))
            },
            |inverse| {
                let inverse = inverse.saved();
                move |gradient: &Self, _| {
                    let transposed = inverse.transpose(-1, -2)?;
                    transposed.matmul(gradient)?.matmul(&transposed)?.neg()
                }
            },
        )
    }

    /// The `x` for which these matrices, `[..., n, n]`, times `x` give `right`, which is
    /// `[..., n, columns]` or one vector. The leading axes broadcast.
    #[track_caller]
    pub fn solve(&self, right: &Self) -> Result<Self> {
        if right.rank() == 1 {
            return composite("solve", &[self, right], || {
                Ok(self.solve(&right.unsqueeze(1)?)?.squeeze(-1)?)
            });
        }
        Call::new("solve", &[self, right])
            .flops(self.shape().last().map_or(0, |&n| n.saturating_mul(n)))
            .run_joint(
                || {
                    let (batch, size) = square(self)?;
                    let [right_batch @ .., rows, columns] = right.shape() else {
                        return Err("the right-hand side needs at least one axis".into());
                    };
                    require!(*rows == size, "the right-hand side has {rows} rows, not {size}");
                    right.dtype().expect(DType::F32)?;
                    let mut shape = layout::broadcast_shapes(batch, right_batch)?;
                    shape.extend([size, *columns]);
                    kernel!(self.device(), linalg::eliminate(self, Some(right), &shape))
                },
                |solution| {
                    let matrices = self.saved();
                    let solution = solution.saved();
                    let right = right.layout.clone();
                    move |gradient: &Self| {
                        let right_grad = matrices.transpose(-1, -2)?.solve(gradient)?;
                        let matrix_grads =
                            right_grad.matmul(&solution.transpose(-1, -2)?)?.neg()?;
                        [(matrix_grads, &matrices.layout), (right_grad, &right)]
                            .into_iter()
                            .map(|(grad, input)| unbroadcast(grad, input))
                            .collect()
                    }
                },
            )
    }
}

/// The leading axes and the size of square matrices.
fn square(matrices: &Tensor) -> Result<(&[usize], usize), OpError> {
    matrices.dtype().expect(DType::F32)?;
    match matrices.shape() {
        [batch @ .., rows, columns] if rows == columns => Ok((batch, *rows)),
        _ => Err("it needs square matrices".into()),
    }
}
