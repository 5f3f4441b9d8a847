//! Attention, a band of queries at a time. Every tensor is `[groups, heads, length, width]`, and
//! every result has its groups outermost and dense rows.

use super::matmul::PRODUCTS_PER_NS;
use super::matrix::{Base, Matrix, Target, multiply};
use super::simd::{Source, each_wide_vector, vectorized};
use super::{copy, rows, scratch, threads};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Device, Tensor};

/// The queries whose weights are in memory at once.
const BAND: usize = 32;

/// `parts` are the queries, the keys and the values.
pub(crate) fn forward(
    parts: [&Tensor; 3],
    causal: bool,
    layout: Layout,
) -> Result<KernelOutput, OpError> {
    KernelOutput::new(Device::Cpu, DType::F32, layout, |output, layout| {
        let job = Job::new(&parts, causal)?;
        let mut workspace = scratch(job.parts() * job.band_values())?;
        let outputs = job
            .divide(output, layout)?
            .zip(workspace.host_mut::<f32>()?.chunks_mut(job.band_values()));
        threads::for_each(outputs.enumerate(), |(part, (output, weights))| {
            job.for_each_band(part, |band| {
                let weights = band.weights(weights);
                multiply(band.target(output, layout, band.start), Base::Zero, weights, band.values);
            });
        });
        Ok(())
    })
}

/// `inputs` are the queries, the keys, the values and the result's gradient.
pub(crate) fn backward(
    inputs: [&Tensor; 4],
    causal: bool,
    grads: [&mut Buffer; 3],
    layouts: &[Layout; 3],
) -> Result<(), OpError> {
    let [query_grads, key_grads, value_grads] = grads;
    if inputs[3].elements() == 0 {
        let all = [query_grads, key_grads, value_grads];
        return all.into_iter().try_for_each(|grads| copy::fill(grads, 0.0));
    }
    let job = Job::new(&inputs, causal)?;
    let mut workspace = scratch(job.parts() * 2 * job.band_values())?;
    let outputs = job
        .divide(query_grads, &layouts[0])?
        .zip(job.divide(key_grads, &layouts[1])?)
        .zip(job.divide(value_grads, &layouts[2])?);
    let outputs = outputs.zip(workspace.host_mut::<f32>()?.chunks_mut(2 * job.band_values()));
    threads::for_each(
        outputs.enumerate(),
        |(part, (((query_grads, key_grads), value_grads), workspace))| {
            let (weights, grads) = workspace.split_at_mut(job.band_values());
            key_grads.fill(0.0);
            value_grads.fill(0.0);
            job.for_each_band(part, |band| {
                let weights = band.weights(weights);
                let gradient = job.matrix(3, band.head).rows(band.start, weights.size[0]);
                multiply(
                    band.target(value_grads, &layouts[2], 0),
                    Base::Target,
                    weights.transposed(),
                    gradient,
                );
                let grads = band.score_grads(weights, gradient, grads);
                multiply(
                    band.target(query_grads, &layouts[0], band.start),
                    Base::Zero,
                    grads,
                    band.keys,
                );
                multiply(
                    band.target(key_grads, &layouts[1], 0),
                    Base::Target,
                    grads.transposed(),
                    band.queries,
                );
            });
        },
    );
    Ok(())
}

struct Job<'a> {
    inputs: Vec<(&'a [f32], &'a Layout)>,
    causal: bool,
    groups: usize,
    /// The groups that each thread takes.
    per_thread: usize,
}

/// Some queries of one head, with the keys and values that any of them sees.
struct Band<'a> {
    /// Its group and head.
    head: [usize; 2],
    /// Its group's position among those of its thread.
    own_group: usize,
    start: usize,
    causal: bool,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
}

impl<'a> Job<'a> {
    fn new(tensors: &[&'a Tensor], causal: bool) -> Result<Self, OpError> {
        let inputs = tensors
            .iter()
            .map(|it| Ok((it.host()?, &*it.layout)))
            .collect::<Result<_, OpError>>()?;
        let groups = tensors[0].shape()[0];
        let products = (tensors[0].elements() / groups).saturating_mul(2 * tensors[1].shape()[2]);
        Ok(Self {
            inputs,
            causal,
            groups,
            per_thread: threads::items_per_thread(groups, products / PRODUCTS_PER_NS),
        })
    }

    fn parts(&self) -> usize {
        self.groups.div_ceil(self.per_thread)
    }

    fn band_values(&self) -> usize {
        BAND * self.inputs[1].1.shape()[2]
    }

    fn divide<'b>(
        &self,
        output: &'b mut Buffer,
        layout: &Layout,
    ) -> Result<std::slice::ChunksMut<'b, f32>, OpError> {
        Ok(output.host_mut()?.chunks_mut(self.per_thread * layout.strides()[0]))
    }

    fn matrix(&self, input: usize, [group, head]: [usize; 2]) -> Matrix<'a> {
        let (values, layout) = self.inputs[input];
        let (shape, strides) = (layout.shape(), layout.strides());
        let values = &values[layout.offset() + group * strides[0] + head * strides[1]..];
        Matrix { values, size: [shape[2], shape[3]], strides: [strides[2], strides[3]] }
    }

    fn for_each_band(&self, part: usize, mut visit: impl FnMut(&Band<'a>)) {
        let first = part * self.per_thread;
        let heads = self.inputs[0].1.shape()[1];
        for head in (first..self.groups.min(first + self.per_thread))
            .flat_map(|group| (0..heads).map(move |head| [group, head]))
        {
            let [queries, keys, values] = [0, 1, 2].map(|input| self.matrix(input, head));
            for start in (0..queries.size[0]).step_by(BAND) {
                let count = BAND.min(queries.size[0] - start);
                let seen = if self.causal { keys.size[0].min(start + count) } else { keys.size[0] };
                let queries = queries.rows(start, count);
                let keys = keys.rows(0, seen);
                let values = values.rows(0, seen);
                visit(&Band {
                    head,
                    own_group: head[0] - first,
                    start,
                    causal: self.causal,
                    queries,
                    keys,
                    values,
                });
            }
        }
    }
}

impl Band<'_> {
    /// Its head's rows from `row` on, in its thread's part of a result.
    fn target<'b>(&self, part: &'b mut [f32], layout: &Layout, row: usize) -> Target<'b> {
        let strides = layout.strides();
        let start = self.own_group * strides[0] + self.head[1] * strides[1] + row * strides[2];
        Target { values: &mut part[start..], stride: strides[2] }
    }

    fn scale(&self) -> f32 {
        (self.queries.size[1] as f32).sqrt().recip()
    }

    fn weights<'b>(&self, workspace: &'b mut [f32]) -> Matrix<'b> {
        let [count, seen] = [self.queries.size[0], self.keys.size[0]];
        let scale = self.scale();
        let weights = &mut workspace[..count * seen];
        multiply(
            Target { values: weights, stride: seen },
            Base::Zero,
            self.queries,
            self.keys.transposed(),
        );
        vectorized!(|simd| {
            // One step for all rows before the next, so that the processor overlaps the rows.
            let mut row_values = [0.0; BAND];
            if self.causal {
                for (query, row) in weights.chunks_exact_mut(seen).enumerate() {
                    row[seen.min(self.start + query + 1)..].fill(f32::NEG_INFINITY);
                }
            }
            for (max, row) in row_values.iter_mut().zip(weights.chunks_exact(seen)) {
                *max = rows::max(simd, row);
            }
            for (value, row) in row_values.iter_mut().zip(weights.chunks_exact_mut(seen)) {
                *value = rows::exponentials(simd, Source::Target, *value, scale, row).recip();
            }
            for (&factor, row) in row_values.iter().zip(weights.chunks_exact_mut(seen)) {
                rows::scale(simd, row, factor);
            }
        });
        Matrix::dense(weights, [count, seen])
    }

    /// The gradient for the products of queries and keys.
    fn score_grads<'b>(
        &self,
        weights: Matrix<'_>,
        gradient: Matrix<'_>,
        workspace: &'b mut [f32],
    ) -> Matrix<'b> {
        let ([count, seen], scale) = (weights.size, self.scale());
        let grads = &mut workspace[..count * seen];
        multiply(
            Target { values: grads, stride: seen },
            Base::Zero,
            gradient,
            self.values.transposed(),
        );
        vectorized!(|simd| for (grads, weights) in
            grads.chunks_exact_mut(seen).zip(weights.values.chunks_exact(seen))
        {
            let mean = rows::dot(simd, grads, weights);
            each_wide_vector!(simd, seen, |at| {
                let grad = (at.load(grads) - mean) * at.load(weights) * scale;
                at.store(grads, grad);
            });
        });
        Matrix::dense(grads, weights.size)
    }
}
