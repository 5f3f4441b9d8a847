//! Matrix products.

use crate::call::{Call, KernelOutput, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::layout::{self, Layout};
use crate::{DType, Tensor};

use super::pointwise::unbroadcast;

impl Tensor {
    /// The product of `[..., m, k]` and `[..., k, n]`. The leading axes broadcast. A vector on the
    /// left counts as a row and one on the right as a column, and the result lacks that axis.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        match (self.rank(), other.rank()) {
            (1.., 1) => composite("matmul", &[self, other], || {
                Ok(self.matmul(&other.unsqueeze(1)?)?.squeeze(-1)?)
            }),
            (1, 2..) => composite("matmul", &[self, other], || {
                Ok(self.unsqueeze(0)?.matmul(other)?.squeeze(-2)?)
            }),
            _ => product("matmul", &[self, other]),
        }
    }

    /// Maps `[..., k]` to `[..., n]` by a weight of `[k, n]` and a bias of `[n]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: &Self) -> Result<Self> {
        let inputs = [self, weight, bias];
        match self.rank() {
            1 => composite("linear", &inputs, || {
                Ok(self.unsqueeze(0)?.linear(weight, bias)?.squeeze(0)?)
            }),
            _ => product("linear", &inputs),
        }
    }

    /// All axes but the last as one.
    fn rows(&self) -> Result<Self> {
        let (leading, width) = self.shape().split_at(self.rank() - 1);
        self.reshape(&[leading.iter().product(), width[0]])
    }
}

/// `inputs` are the two factors, and perhaps a bias.
#[track_caller]
fn product(name: &'static str, inputs: &[&Tensor]) -> Result<Tensor> {
    let (left, right) = (inputs[0], inputs[1]);
    let depth = left.shape().last().copied().unwrap_or(0);
    Call::new(name, inputs).flops(2 * depth).run_cumulative(
        || multiply(left, right, inputs.get(2).copied()),
        |_| {
            let layouts = [left.layout.clone(), right.layout.clone()];
            // Each factor is kept only if the other one needs a gradient.
            let factors = [(right, left), (left, right)]
                .map(|(kept, of)| of.requires_grad().then(|| kept.saved()));
            move |gradient: &Tensor, position: usize, earlier: Option<Tensor>| {
                let grad = match (position, factors.get(position).and_then(Option::as_ref)) {
                    (0, Some(right)) => {
                        unbroadcast(gradient.matmul(&right.transpose(-1, -2)?)?, &layouts[0])?
                    }
                    (_, Some(left)) if layouts[1].shape().len() == 2 => {
                        return add_product(
                            earlier,
                            &left.rows()?.transpose(0, 1)?,
                            &gradient.rows()?,
                        );
                    }
                    (_, Some(left)) => {
                        unbroadcast(left.transpose(-1, -2)?.matmul(gradient)?, &layouts[1])?
                    }
                    (_, None) => gradient.sum_to(&layouts[1].shape()[1..])?,
                };
                let Some(mut sum) = earlier else { return Ok(grad) };
                sum.accumulate(grad).map(|()| sum)
            }
        },
    )
}

/// A weight that is used many times accumulates its gradient in one buffer.
fn add_product(earlier: Option<Tensor>, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let Some(mut sum) = earlier else { return left.matmul(right) };
    sum.modify(
        &Call::new("add_matmul", &[left, right]),
        |_| Ok(()),
        |sum, _| kernel!(left.device(), matmul::add_product(left, right, sum)),
    )?;
    Ok(sum)
}

fn multiply(left: &Tensor, right: &Tensor, bias: Option<&Tensor>) -> Result<KernelOutput, OpError> {
    if let Some(bias) = bias {
        let fits = left.rank() > 0 && right.rank() == 2 && bias.shape() == &right.shape()[1..];
        require!(fits, "it needs shapes [..., k], [k, n] and [n]");
        bias.dtype().expect(DType::F32)?;
    }
    let result = || {
        let ([left_batch @ .., m, k], [right_batch @ .., inner, n]) = (left.shape(), right.shape())
        else {
            return Err("each needs at least one axis".into());
        };
        require!(k == inner, "the inner lengths {k} and {inner} differ");
        [left, right].iter().try_for_each(|factor| factor.dtype().expect(DType::F32))?;
        let mut shape = layout::broadcast_shapes(left_batch, right_batch)?;
        shape.extend([*m, *n]);
        Layout::dense(&shape)
    };
    kernel!(left.device(), matmul::product(left, right, bias, result))
}
