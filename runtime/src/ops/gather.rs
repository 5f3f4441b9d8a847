//! Picking elements by index.

use crate::Tensor;
use crate::call::{Call, KernelOutput};
use crate::device::kernel;
use crate::error::{OpError, Result, require};

impl Tensor {
    /// The rows of this `[rows, width]` table that `indices` name, as `[..., width]`.
    #[track_caller]
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        self.take("embedding", 0, indices, self.rank() == 2)
    }

    /// The positions of `axis` that `indices` name. The axes of `indices` take its place.
    #[track_caller]
    pub fn index_select(&self, axis: isize, indices: &Self) -> Result<Self> {
        self.take("index_select", axis, indices, true)
    }

    /// For each element of `indices`, the one here that it names along `axis`, at its own position
    /// along the others. The result has the shape of `indices`.
    #[track_caller]
    pub fn gather(&self, axis: isize, indices: &Self) -> Result<Self> {
        let gather = || -> Result<KernelOutput, OpError> {
            let axis = self.layout.axis(axis)?;
            let fits =
                |other: usize| other == axis || indices.shape()[other] <= self.shape()[other];
            require!(
                indices.rank() == self.rank() && (0..self.rank()).all(fits),
                "the indices need as many axes, and none but axis {axis} may be longer"
            );
            kernel!(self.device(), index::gather(self, axis, indices))
        };
        Call::new("gather", &[self, indices]).arguments(&[axis as usize]).run_cumulative(
            gather,
            |_| {
                let (input, indices) = (self.layout.clone(), indices.saved());
                move |gradient: &Self, _, earlier| {
                    let mut sum = gradient.grad_or_zeros(earlier, input.shape())?;
                    sum.modify(
                        &Call::new("scatter_add", &[gradient, &indices]),
                        |_| Ok(()),
                        |sum, whole| {
                            kernel!(
                                gradient.device(),
                                index::scatter_add(
                                    gradient,
                                    whole.axis(axis)?,
                                    &indices,
                                    sum,
                                    whole
                                )
                            )
                        },
                    )?;
                    Ok(sum)
                }
            },
        )
    }

    #[track_caller]
    fn take(
        &self,
        name: &'static str,
        axis: isize,
        indices: &Self,
        has_rank: bool,
    ) -> Result<Self> {
        let take = || -> Result<KernelOutput, OpError> {
            require!(has_rank, "the table needs two axes");
            let (axis, own) = (self.layout.axis(axis)?, self.shape());
            let shape = [&own[..axis], indices.shape(), &own[axis + 1..]].concat();
            kernel!(self.device(), index::take(self, axis, indices, &shape))
        };
        Call::new(name, &[self, indices]).arguments(&[axis as usize]).run_cumulative(take, |_| {
            let (table, indices) = (self.layout.clone(), indices.saved());
            move |gradient: &Self, _, earlier| {
                let inputs = [gradient, &indices];
                let mut sum = gradient.grad_or_zeros(earlier, table.shape())?;
                sum.modify(
                    &Call::new("index_add", &inputs),
                    |_| Ok(()),
                    |sum, whole| {
                        kernel!(
                            gradient.device(),
                            index::add_at(gradient, whole.axis(axis)?, &indices, sum, whole)
                        )
                    },
                )?;
                Ok(sum)
            }
        })
    }
}
