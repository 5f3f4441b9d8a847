//! Softmax, and the loss that goes with it.

use crate::call::Call;
use crate::device::kernel;
use crate::error::{Result, require};
use crate::{Tensor, layout};

/// An exponential, a sum and a product.
const FLOPS: usize = 16;

impl Tensor {
    /// Turns each row of scores along the last axis into probabilities.
    #[track_caller]
    pub fn softmax(&self) -> Result<Self> {
        self.softmax_along(-1)
    }

    /// Turns the scores along `axis` into probabilities.
    #[track_caller]
    pub fn softmax_along(&self, axis: isize) -> Result<Self> {
        self.normalize_scores("softmax", axis, false, |gradient, probabilities, totals| {
            let weighted = gradient.mul(probabilities)?.sum_to(totals)?;
            gradient.sub(weighted)?.mul(probabilities)
        })
    }

    /// The logarithms of [`Tensor::softmax`], which do not underflow.
    #[track_caller]
    pub fn log_softmax(&self) -> Result<Self> {
        self.log_softmax_along(-1)
    }

    /// The logarithms of [`Tensor::softmax_along`], which do not underflow.
    #[track_caller]
    pub fn log_softmax_along(&self, axis: isize) -> Result<Self> {
        self.normalize_scores("log_softmax", axis, true, |gradient, logarithms, totals| {
            gradient.sub(logarithms.exp()?.mul(gradient.sum_to(totals)?)?)
        })
    }

    /// The mean negative log-likelihood of `targets`, of shape `[...]`, under these scores, of
    /// shape `[..., classes]`.
    #[track_caller]
    pub fn cross_entropy(&self, targets: &Self) -> Result<Self> {
        Call::new("cross_entropy", &[self, targets])
            .flops(FLOPS.saturating_mul(self.elements()))
            .run(
                || {
                    let fits =
                        self.shape().split_last().is_some_and(|(_, rows)| rows == targets.shape());
                    require!(fits, "it needs shapes [..., classes] and [...]");
                    kernel!(self.device(), softmax::cross_entropy(self, targets))
                },
                |_| {
                    let (scores, targets) = (self.saved(), targets.saved());
                    move |gradient: &Self, _| {
                        Call::new("cross_entropy_backward", &[gradient, &scores, &targets])
                            .run_constant(|| {
                                kernel!(
                                    scores.device(),
                                    softmax::cross_entropy_backward(gradient, &scores, &targets)
                                )
                            })
                    }
                },
            )
    }

    /// `backward` takes the gradient, the result and the shape of sums along the axis.
    #[track_caller]
    fn normalize_scores(
        &self,
        name: &'static str,
        axis: isize,
        logarithmic: bool,
        backward: fn(&Self, &Self, &[usize]) -> Result<Self>,
    ) -> Result<Self> {
        let found = self.layout.axis(axis);
        let along = found.as_ref().map_or(usize::MAX, |&axis| axis);
        Call::new(name, &[self]).arguments(&[along]).flops(FLOPS).run(
            || kernel!(self.device(), softmax::softmax(name, self, found?, logarithmic)),
            |result| {
                let result = result.saved();
                let totals = layout::with_length(self.shape(), along, 1);
                move |gradient: &Self, _| backward(gradient, &result, &totals)
            },
        )
    }
}
