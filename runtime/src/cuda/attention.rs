//! Attention, as products and a softmax over a band of queries at a time. Every tensor is
//! `[groups, heads, length, width]`.

use super::copy;
use super::launch::Grid;
use super::matmul::multiply;
use super::softmax::SOFTMAX;
use super::view::View;
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::{self, Layout};
use crate::memory::Buffer;
use crate::{DType, Device, Tensor};

/// `parts` are the queries, the keys and the values.
pub(crate) fn forward(
    parts: [&Tensor; 3],
    causal: bool,
    layout: Layout,
) -> Result<KernelOutput, OpError> {
    KernelOutput::new(Device::Cuda, DType::F32, layout, |output, layout| {
        let job = Job::new(parts, causal)?;
        let output = Staged::new(output, layout)?;
        for (start, count) in job.bands() {
            let band = output.dense.narrow(2, start, count);
            multiply(&band, false, 1.0, &job.weights(start, count)?, &job.values)?;
        }
        output.finish()
    })
}

/// `inputs` are the queries, the keys, the values and the result's gradient.
pub(crate) fn backward(
    inputs: [&Tensor; 4],
    causal: bool,
    grads: [&mut Buffer; 3],
    layouts: &[Layout; 3],
) -> Result<(), OpError> {
    let [queries, keys, values, gradient] = inputs;
    if gradient.elements() == 0 {
        return grads.into_iter().try_for_each(|grads| copy::fill(grads, 0.0));
    }
    let job = Job::new([queries, keys, values], causal)?;
    let gradient = View::values(gradient)?;
    let staged = |at: usize| Staged::new(grads[at], &layouts[at]);
    let query_grads = staged(0)?;
    let key_grads = staged(1)?;
    let value_grads = staged(2)?;
    for (start, count) in job.bands() {
        let weights = job.weights(start, count)?;
        let gradient = gradient.narrow(2, start, count);
        multiply(&value_grads.dense, start > 0, 1.0, &weights.transposed(), &gradient)?;
        let grads = View::scratch(weights.shape())?;
        let (grid, length) = rows(&weights);
        multiply(&grads, false, 1.0, &gradient, &job.values.transposed())?;
        SOFTMAX.launch("attention_slopes", grid, &[&grads, &weights, &grid.blocks, &length])?;
        multiply(&query_grads.dense.narrow(2, start, count), false, job.scale, &grads, &job.keys)?;
        let queries = job.queries.narrow(2, start, count);
        multiply(&key_grads.dense, start > 0, job.scale, &grads.transposed(), &queries)?;
    }
    [query_grads, key_grads, value_grads].into_iter().try_for_each(Staged::finish)
}

/// Its tensors are row-major, so that one call of cuBLAS serves all heads.
struct Job<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    causal: bool,
    scale: f32,
}

impl<'a> Job<'a> {
    fn new(parts: [&'a Tensor; 3], causal: bool) -> Result<Self, OpError> {
        let [queries, keys, values] = parts.map(View::values);
        let scale = (parts[0].shape()[3] as f32).sqrt().recip();
        Ok(Self { queries: queries?, keys: keys?, values: values?, causal, scale })
    }

    /// The first query of each band, and how many it has.
    fn bands(&self) -> impl Iterator<Item = (usize, usize)> {
        let weights_per_query: usize = self.keys.shape()[..3].iter().product();
        super::parts(self.queries.shape()[2], weights_per_query)
    }

    fn weights(&self, start: usize, count: usize) -> Result<View<'a>, OpError> {
        let queries = self.queries.narrow(2, start, count);
        let weights =
            View::scratch(&layout::with_length(queries.shape(), 3, self.keys.shape()[2]))?;
        multiply(&weights, false, self.scale, &queries, &self.keys.transposed())?;
        let (grid, length) = rows(&weights);
        let seen_by_first = if self.causal { start + 1 } else { length };
        let arguments = [grid.blocks, length, count, seen_by_first];
        SOFTMAX.launch("attention_weights", grid, &[&weights, &&arguments[..]]).map(|()| weights)
    }
}

/// A block for each query's weights, and how many those are.
fn rows(weights: &View<'_>) -> (Grid, usize) {
    let length = weights.shape()[3];
    (Grid::rows(weights.layout.elements() / length, length), length)
}

/// A result that is made in row-major order, and then copied if it needs another layout.
struct Staged<'a> {
    dense: View<'a>,
    result: Option<View<'a>>,
}

impl<'a> Staged<'a> {
    fn new(buffer: &'a Buffer, layout: &Layout) -> Result<Self, OpError> {
        let result = View::new(buffer, layout)?;
        Ok(match layout.is_dense() {
            true => Self { dense: result, result: None },
            false => Self { dense: View::scratch(layout.shape())?, result: Some(result) },
        })
    }

    fn finish(self) -> Result<(), OpError> {
        self.result.map_or(Ok(()), |result| copy::between(&self.dense, &result))
    }
}
