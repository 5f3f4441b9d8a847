//! Layer norm. The gradient recomputes each row's moments, which is faster than storing them.

use super::launch::{Grid, Source};
use super::reduce;
use super::view::View;
use crate::Tensor;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::memory::Buffer;

static LAYER_NORM: Source = Source(include_str!("kernels/layer_norm.cu"));

pub(crate) fn forward(
    input: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    epsilon: f32,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(input, input.shape(), |output, layout| {
        let rows = input.elements() / weight.elements();
        let width = weight.elements();
        let views = [
            View::new(output, layout)?,
            View::values(input)?,
            View::values(weight)?,
            View::values(bias)?,
        ];
        LAYER_NORM.launch(
            "layer_norm",
            Grid::rows(rows, width),
            &[&&views[..], &rows, &width, &epsilon],
        )
    })
}

/// `inputs` are the gradient, the input and the weight. `grads` are for the input, the weight and
/// the bias.
pub(crate) fn backward(
    inputs: [&Tensor; 3],
    epsilon: f32,
    grads: [&mut Buffer; 3],
) -> Result<(), OpError> {
    let [gradient, input, weight] = inputs;
    let [input_grad, weight_grad, bias_grad] = grads;
    let rows = input.elements() / weight.elements().max(1);
    let width = weight.elements();
    let gradient = View::values(gradient)?.reshape(&[rows, width])?;
    let terms = View::scratch(&[rows, width])?;
    let input_grad = View::whole(input_grad, &[rows, width])?;
    let input = View::values(input)?;
    let weight = View::values(weight)?;
    LAYER_NORM.launch(
        "layer_norm_backward",
        Grid::rows(rows, width),
        &[&input_grad, &terms, &gradient, &input, &weight, &rows, &width, &epsilon],
    )?;
    reduce::divided_sum(&terms, &View::whole(weight_grad, &[width])?, 1.0)?;
    reduce::divided_sum(&gradient, &View::whole(bias_grad, &[width])?, 1.0)
}
