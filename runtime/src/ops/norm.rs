//! Layer norm and batch norm.

use smallvec::smallvec;

use crate::autograd::InputGrads;
use crate::call::{Call, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::layout::{Axes, Layout};
use crate::{DType, Tensor};

const FLOPS: usize = 6;

impl Tensor {
    /// Gives each row along the last axis mean 0 and variance 1, then scales and shifts it.
    #[track_caller]
    pub fn layer_norm(&self, weight: &Self, bias: &Self, epsilon: f32) -> Result<Self> {
        let arguments = [epsilon.to_bits() as usize];
        Call::new("layer_norm", &[self, weight, bias]).arguments(&arguments).flops(FLOPS).run_joint(
            || {
                self.check_per_position(self.layout.axis(-1)?, &[weight, bias])?;
                kernel!(self.device(), layer_norm::forward(self, weight, bias, epsilon))
            },
            |_| {
                let (input, weight) = (self.saved(), weight.saved());
                move |gradient: &Self| {
                    let inputs = [gradient, &input, &weight];
                    let call = Call::new("layer_norm_backward", &inputs);
                    let dense =
                        |like: &Self| Layout::dense(like.shape()).map_err(|it| call.error(it));
                    call.run_backward_kernel(
                        [dense(&input)?, dense(&weight)?, dense(&weight)?],
                        |grads, _| {
                            kernel!(input.device(), layer_norm::backward(inputs, epsilon, grads))
                        },
                    )
                }
            },
        )
    }

    /// Gives each channel of `[batch, channels, ...]` mean 0 and variance 1 over this batch, then
    /// scales and shifts it. The second result has two rows: the means, and the variances without
    /// Bessel's correction.
    #[track_caller]
    pub fn batch_norm(&self, weight: &Self, bias: &Self, epsilon: f32) -> Result<(Self, Self)> {
        composite("batch_norm", &[self, weight, bias], || {
            let channels = self.check_per_position(self.layout.axis(1)?, &[weight, bias])?;
            let each = self.elements() / channels.max(1);
            require!(each > 1, "it needs more than one value for each channel");
            let moments = Call::new("batch_moments", &[self])
                .flops(each)
                .run_constant(|| kernel!(self.device(), batch_norm::moments(self)))?;
            let (mean, variance) = (moments.select(0, 0)?, moments.select(0, 1)?);
            Ok((standardize([self, weight, bias, &mean, &variance], epsilon, true)?, moments))
        })
    }

    /// As [`Tensor::batch_norm`], with a given mean and variance for each channel, as in inference.
    /// No gradient flows to those.
    #[track_caller]
    pub fn batch_norm_by(
        &self,
        mean: &Self,
        variance: &Self,
        weight: &Self,
        bias: &Self,
        epsilon: f32,
    ) -> Result<Self> {
        standardize([self, weight, bias, &mean.detach(), &variance.detach()], epsilon, false)
    }

    /// The length of `axis`, if each of `vectors` has one value for each of its positions.
    fn check_per_position(&self, axis: usize, vectors: &[&Self]) -> Result<usize, OpError> {
        self.dtype().expect(DType::F32)?;
        let length = self.shape()[axis];
        for vector in vectors {
            vector.dtype().expect(DType::F32)?;
            require!(vector.shape() == [length], "all but the first need the shape [{length}]");
        }
        Ok(length)
    }
}

/// With `training`, the mean and the variance are those of the input, and pass its gradient on.
#[track_caller]
fn standardize(inputs: [&Tensor; 5], epsilon: f32, training: bool) -> Result<Tensor> {
    let [input, weight, _, mean, variance] = inputs;
    let arguments = [epsilon.to_bits() as usize, training.into()];
    Call::new("batch_norm", &inputs).arguments(&arguments).flops(FLOPS).run_joint(
        || {
            input.check_per_position(input.layout.axis(1)?, &inputs[1..])?;
            kernel!(input.device(), batch_norm::standardize(inputs, epsilon, training))
        },
        |_| {
            let saved = [input, weight, mean, variance].map(Tensor::saved);
            move |gradient: &Tensor| standardize_backward(gradient, &saved, epsilon, training)
        },
    )
}

fn standardize_backward(
    gradient: &Tensor,
    [input, weight, mean, variance]: &[Tensor; 4],
    epsilon: f32,
    training: bool,
) -> Result<InputGrads> {
    let mut per_channel: Axes = smallvec![1; input.rank() - 1];
    per_channel[0] = weight.elements();
    let spread = |vector: &Tensor| vector.reshape(&per_channel);
    let deviation = spread(variance)?.add(epsilon)?.sqrt()?;
    let standard = || input.sub(spread(mean)?)?.div(&deviation);
    let weight_grad = gradient.mul(standard()?)?.sum_to(&per_channel)?;
    let bias_grad = gradient.sum_to(&per_channel)?;
    let mut centred = gradient.clone();
    if training {
        let each = (input.elements() / weight.elements()) as f32;
        centred =
            centred.sub(bias_grad.div(each)?)?.sub(standard()?.mul(weight_grad.div(each)?)?)?;
    }
    let input_grad = centred.mul(spread(weight)?.div(&deviation)?)?;
    Ok(smallvec![
        input_grad,
        weight_grad.reshape(weight.shape())?,
        bias_grad.reshape(weight.shape())?
    ])
}
