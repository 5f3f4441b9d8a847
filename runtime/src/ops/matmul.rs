//! Matrix products.

use crate::Tensor;
use crate::call::{Call, Made};
use crate::error::{Refusal, Result};
use crate::layout::{self, Layout};

impl Tensor {
    /// The product of `[..., m, k]` and `[..., k, n]`. The leading axes broadcast.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        Call::new("matmul", &[self, other]).run(
            || batched_product(self, other),
            |_| {
                let (left, right) = (self.detach(), other.detach());
                move |gradient: &Self, input| match input {
                    0 => gradient.matmul(&right.transpose(-1, -2)?)?.sum_to(left.shape()),
                    _ => left.transpose(-1, -2)?.matmul(gradient)?.sum_to(right.shape()),
                }
            },
        )
    }

    /// Maps `[..., k]` to `[..., n]` by a weight of `[k, n]` and a bias of `[n]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: &Self) -> Result<Self> {
        let (input, bias) = (self.contiguous()?, bias.contiguous()?);
        Call::new("linear", &[&input, weight, &bias]).run(
            || affine(&input, weight, &bias),
            |_| {
                let (input, weight) = (input.detach(), weight.detach());
                move |gradient: &Self, position| {
                    let (rows, [inputs, outputs]) = (rows(&input), Matrix::size(weight.layout()));
                    let gradient = gradient.reshape(&[rows, outputs])?;
                    match position {
                        0 => gradient.matmul(&weight.transpose(0, 1)?)?.reshape(input.shape()),
                        1 => input.reshape(&[rows, inputs])?.transpose(0, 1)?.matmul(&gradient),
                        _ => gradient.sum_to(&[outputs]),
                    }
                }
            },
        )
    }
}

/// The product of all axes but the last.
fn rows(input: &Tensor) -> usize {
    input.shape().iter().rev().skip(1).product()
}

fn batched_product(left: &Tensor, right: &Tensor) -> Result<Made, Refusal> {
    let ([left_batch @ .., m, k], [right_batch @ .., inner, n]) = (left.shape(), right.shape())
    else {
        return Err("each needs at least two axes".to_owned());
    };
    if k != inner {
        return Err(format!("the inner lengths {k} and {inner} differ"));
    }
    let batch = layout::broadcast_shapes(left_batch, right_batch)?;
    let left_starts = left.layout().leading(left_batch.len()).broadcast(&batch)?;
    let right_starts = right.layout().leading(right_batch.len()).broadcast(&batch)?;
    let (left_values, right_values) = (left.elements::<f32>()?, right.elements::<f32>()?);
    Made::dense(&[&batch[..], &[*m, *n]].concat(), |products: &mut [f32], dense| {
        if products.is_empty() || *k == 0 {
            return products.fill(0.0);
        }
        let starts = [&dense.leading(batch.len()), &left_starts, &right_starts];
        layout::for_each_element(starts, |[product, a, b]| {
            let left = Matrix::last_axes(&left_values[a..], left.layout());
            let right = Matrix::last_axes(&right_values[b..], right.layout());
            multiply(&mut products[product..][..m * n], false, left, right);
        });
    })
}

fn affine(input: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Made, Refusal> {
    let (leading, k, n) = match (input.shape(), weight.shape(), bias.shape()) {
        ([leading @ .., k], [inputs, n], [outputs]) if k == inputs && n == outputs => {
            (leading, *k, *n)
        }
        _ => return Err("it needs shapes [..., k], [k, n] and [n]".to_owned()),
    };
    let left = Matrix::last_axes(input.dense_elements()?, &Layout::dense(&[rows(input), k]));
    let right = Matrix::last_axes(&weight.elements()?[weight.layout().offset..], weight.layout());
    let bias = bias.dense_elements::<f32>()?;
    Made::dense(&[leading, &[n]].concat(), |result: &mut [f32], _| {
        result.chunks_exact_mut(n.max(1)).for_each(|row| row.copy_from_slice(bias));
        if !result.is_empty() && k > 0 {
            multiply(result, true, left, right);
        }
    })
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    values: &'a [f32],
    size: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    fn size(layout: &Layout) -> [usize; 2] {
        let rank = layout.shape.len();
        [layout.shape[rank - 2], layout.shape[rank - 1]]
    }

    fn last_axes(values: &'a [f32], layout: &Layout) -> Self {
        let rank = layout.shape.len();
        let strides = [layout.strides[rank - 2], layout.strides[rank - 1]];
        Self { values, size: Self::size(layout), strides }
    }

    /// Whether it has elements, and all of them lie in `values`.
    fn is_in_bounds(&self) -> bool {
        let last = |axis: usize| (self.size[axis] - 1) * self.strides[axis];
        !self.size.contains(&0) && last(0) + last(1) < self.values.len()
    }
}

/// Writes the product to the row-major `result`, or adds it to what is there.
fn multiply(result: &mut [f32], add: bool, left: Matrix<'_>, right: Matrix<'_>) {
    let ([m, k], [inner, n]) = (left.size, right.size);
    assert!(k == inner && result.len() == m * n && left.is_in_bounds() && right.is_in_bounds());
    // SAFETY: the assertion shows that every element that the sizes and strides reach lies within
    // its slice, and `result` is borrowed uniquely, so it overlaps neither input.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            result.as_mut_ptr(),
            1,
            n as isize,
            add,
            left.values.as_ptr(),
            left.strides[1] as isize,
            left.strides[0] as isize,
            right.values.as_ptr(),
            right.strides[1] as isize,
            right.strides[0] as isize,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
