//! Scaled dot-product attention.

use crate::call::{Call, composite};
use crate::device::kernel;
use crate::error::{OpError, Result, require};
use crate::layout::{self, Layout};
use crate::{DType, Tensor};

impl Tensor {
    /// For each of these queries, `[..., length, width]`, the mean of `values` weighted by the
    /// softmax of its scaled products with `keys`. With `causal`, query `i` sees keys up to `i`.
    ///
    /// The weights are never all in memory at once, neither now nor for the gradient.
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, causal: bool) -> Result<Self> {
        composite("attention", &[self, keys, values], || {
            let batch = check(self, keys, values)?;
            let (groups, heads) = batch.split_at(batch.len().min(1));
            let [groups, heads] = [groups, heads].map(|axes| axes.iter().product());
            let as_heads = |part: &Self| {
                let matrix = &part.shape()[part.rank() - 2..];
                let shape = [&batch[..], matrix].concat();
                let whole =
                    if part.shape() == shape { part.clone() } else { part.broadcast_to(&shape)? };
                whole.reshape(&[groups, heads, matrix[0], matrix[1]])
            };
            let result = attend([&as_heads(self)?, &as_heads(keys)?, &as_heads(values)?], causal)?;
            Ok(result.reshape(&[&batch[..], &result.shape()[2..]].concat())?)
        })
    }

    /// As [`Tensor::attention`], where each query sees only the keys that `visible` marks. That
    /// mask is broadcast to `[..., queries, keys]`. A query that sees none gives zeros.
    #[track_caller]
    pub fn masked_attention(&self, keys: &Self, values: &Self, visible: &Self) -> Result<Self> {
        composite("masked_attention", &[self, keys, values, visible], || {
            check(self, keys, values)?;
            let width = self.shape()[self.rank() - 1] as f32;
            let scores = self.matmul(&keys.transpose(-1, -2)?)?.mul(width.sqrt().recip())?;
            let weights = visible.choose_between(scores, f32::MIN)?.softmax()?;
            Ok(visible.choose_between(weights, 0.0)?.matmul(values)?)
        })
    }
}

/// The leading axes that all three broadcast to.
fn check(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<layout::Axes, OpError> {
    let ([first @ .., _, width], [second @ .., length, key_width], [third @ .., value_length, _]) =
        (queries.shape(), keys.shape(), values.shape())
    else {
        return Err("each needs at least two axes".into());
    };
    require!(width == key_width, "the queries have width {width}, and the keys {key_width}");
    require!(length == value_length, "there are {length} keys and {value_length} values");
    require!(*length > 0 && *width > 0, "the keys are empty");
    [queries, keys, values].iter().try_for_each(|part| part.dtype().expect(DType::F32))?;
    layout::broadcast_shapes(&layout::broadcast_shapes(first, second)?, third)
}

/// Each part is `[groups, heads, length, width]`.
fn attend(parts: [&Tensor; 3], causal: bool) -> Result<Tensor> {
    let [queries, keys, values] = parts;
    Call::new("attention", &parts).arguments(&[causal.into()]).flops(4 * keys.shape()[2]).run_joint(
        || {
            let layout = layout_for(queries, values.shape()[3])?;
            kernel!(queries.device(), attention::forward(parts, causal, layout))
        },
        |_| {
            let saved = parts.map(Tensor::saved);
            move |gradient: &Tensor| {
                let [queries, keys, values] = &saved;
                let inputs = [queries, keys, values, gradient];
                let call = Call::new("attention_backward", &inputs);
                let like =
                    |part: &Tensor| layout_for(part, part.shape()[3]).map_err(|it| call.error(it));
                call.run_backward_kernel(
                    [like(queries)?, like(keys)?, like(values)?],
                    |grads, layouts| {
                        kernel!(
                            gradient.device(),
                            attention::backward(inputs, causal, grads, layouts)
                        )
                    },
                )
            }
        },
    )
}

/// Heads that were cut from rows stay side by side, so that joining them again copies nothing.
fn layout_for(part: &Tensor, width: usize) -> Result<Layout, OpError> {
    let order = if part.strides()[1] < part.strides()[2] { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
    Layout::ordered(&layout::with_length(part.shape(), 3, width), order.into_iter())
}
