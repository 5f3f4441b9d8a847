//! Attention, a band of queries at a time. Every tensor is `[groups, heads, length, width]`, and
//! every result has its groups outermost and dense rows.

use super::matmul::PRODUCTS_PER_NS;
use super::matrix::{Base, Matrix, Target, multiply};
use super::simd::{Source, each_vector, vectorized};
use super::{rows, scratch, threads};
use crate::call::Made;
use crate::error::Refusal;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::{DType, Device, Tensor};

/// The queries whose weights are in memory at once.
const BAND: usize = 32;

/// `parts` are the queries, the keys and the values.
pub(crate) fn forward(parts: [&Tensor; 3], causal: bool, layout: Layout) -> Result<Made, Refusal> {
    Made::new(Device::Cpu, DType::F32, layout, |output, layout| {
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
    slopes: [&mut Buffer; 3],
    layouts: &[Layout; 3],
) -> Result<(), Refusal> {
    let [for_queries, for_keys, for_values] = slopes;
    for sums in [&mut *for_keys, &mut *for_values] {
        sums.host_mut::<f32>()?.fill(0.0);
    }
    if inputs[3].elements() == 0 {
        return for_queries.host_mut::<f32>().map(|slopes| slopes.fill(0.0));
    }
    let job = Job::new(&inputs, causal)?;
    let mut workspace = scratch(job.parts() * 2 * job.band_values())?;
    let outputs = job
        .divide(for_queries, &layouts[0])?
        .zip(job.divide(for_keys, &layouts[1])?)
        .zip(job.divide(for_values, &layouts[2])?);
    let outputs = outputs.zip(workspace.host_mut::<f32>()?.chunks_mut(2 * job.band_values()));
    threads::for_each(
        outputs.enumerate(),
        |(part, (((for_queries, for_keys), for_values), workspace))| {
            let (weights, slopes) = workspace.split_at_mut(job.band_values());
            job.for_each_band(part, |band| {
                let weights = band.weights(weights);
                let gradient = job.matrix(3, band.head).rows(band.start, weights.size[0]);
                multiply(
                    band.target(for_values, &layouts[2], 0),
                    Base::Target,
                    weights.transposed(),
                    gradient,
                );
                let slopes = band.score_slopes(weights, gradient, slopes);
                multiply(
                    band.target(for_queries, &layouts[0], band.start),
                    Base::Zero,
                    slopes,
                    band.keys,
                );
                multiply(
                    band.target(for_keys, &layouts[1], 0),
                    Base::Target,
                    slopes.transposed(),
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
    share: usize,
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
    fn new(tensors: &[&'a Tensor], causal: bool) -> Result<Self, Refusal> {
        let inputs = tensors
            .iter()
            .map(|it| Ok((it.host()?, &*it.layout)))
            .collect::<Result<_, Refusal>>()?;
        let groups = tensors[0].shape()[0];
        let products = (tensors[0].elements() / groups).saturating_mul(2 * tensors[1].shape()[2]);
        Ok(Self {
            inputs,
            causal,
            groups,
            share: threads::share(groups, products / PRODUCTS_PER_NS),
        })
    }

    fn parts(&self) -> usize {
        self.groups.div_ceil(self.share)
    }

    fn band_values(&self) -> usize {
        BAND * self.inputs[1].1.shape()[2]
    }

    fn divide<'b>(
        &self,
        output: &'b mut Buffer,
        layout: &Layout,
    ) -> Result<std::slice::ChunksMut<'b, f32>, Refusal> {
        Ok(output.host_mut()?.chunks_mut(self.share * layout.strides()[0]))
    }

    fn matrix(&self, input: usize, [group, head]: [usize; 2]) -> Matrix<'a> {
        let (values, layout) = self.inputs[input];
        let (shape, strides) = (layout.shape(), layout.strides());
        let values = &values[layout.offset() + group * strides[0] + head * strides[1]..];
        Matrix { values, size: [shape[2], shape[3]], strides: [strides[2], strides[3]] }
    }

    fn for_each_band(&self, part: usize, mut visit: impl FnMut(&Band<'a>)) {
        let (first, heads) = (part * self.share, self.inputs[0].1.shape()[1]);
        for head in (first..self.groups.min(first + self.share))
            .flat_map(|group| (0..heads).map(move |head| [group, head]))
        {
            let [queries, keys, values] = [0, 1, 2].map(|input| self.matrix(input, head));
            for start in (0..queries.size[0]).step_by(BAND) {
                let count = BAND.min(queries.size[0] - start);
                let seen = if self.causal { keys.size[0].min(start + count) } else { keys.size[0] };
                let (queries, keys, values) =
                    (queries.rows(start, count), keys.rows(0, seen), values.rows(0, seen));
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
        let ([count, seen], scale) = ([self.queries.size[0], self.keys.size[0]], self.scale());
        let weights = &mut workspace[..count * seen];
        multiply(
            Target { values: weights, stride: seen },
            Base::Zero,
            self.queries,
            self.keys.transposed(),
        );
        vectorized!(|simd| {
            // One step for all rows before the next, so that the processor overlaps the rows.
            let mut figures = [0.0; BAND];
            for (query, row) in weights.chunks_exact_mut(seen).enumerate().filter(|_| self.causal) {
                row[seen.min(self.start + query + 1)..].fill(f32::NEG_INFINITY);
            }
            for (top, row) in figures.iter_mut().zip(weights.chunks_exact(seen)) {
                *top = rows::greatest(simd, row);
            }
            for (figure, row) in figures.iter_mut().zip(weights.chunks_exact_mut(seen)) {
                *figure = rows::exponentials(simd, Source::Target, *figure, scale, row).recip();
            }
            for (&factor, row) in figures.iter().zip(weights.chunks_exact_mut(seen)) {
                rows::scale(simd, row, factor);
            }
        });
        Matrix::dense(weights, [count, seen])
    }

    /// The gradient for the products of queries and keys.
    fn score_slopes<'b>(
        &self,
        weights: Matrix<'_>,
        gradient: Matrix<'_>,
        workspace: &'b mut [f32],
    ) -> Matrix<'b> {
        let ([count, seen], scale) = (weights.size, self.scale());
        let slopes = &mut workspace[..count * seen];
        multiply(
            Target { values: slopes, stride: seen },
            Base::Zero,
            gradient,
            self.values.transposed(),
        );
        vectorized!(|simd| for (slopes, weights) in
            slopes.chunks_exact_mut(seen).zip(weights.values.chunks_exact(seen))
        {
            let mean = rows::dot(simd, slopes, weights);
            each_vector!(simd, seen, |at| {
                let slope = (at.load(slopes) - mean) * at.load(weights) * scale;
                at.store(slopes, slope);
            });
        });
        Matrix::dense(slopes, weights.size)
    }
}
