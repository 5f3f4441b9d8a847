//! Sums, means and maxima.

use crate::Tensor;
use crate::call::{Call, Made};
use crate::error::{Refusal, Result};
use crate::layout::{self, Layout};

impl Tensor {
    /// The sum of all elements.
    #[track_caller]
    pub fn sum(&self) -> Result<Self> {
        self.sum_to(&[])
    }

    /// The mean of all elements.
    #[track_caller]
    pub fn mean(&self) -> Result<Self> {
        self.sum()?.scale((self.layout().elements() as f32).recip())
    }

    /// Sums over each axis that `shape` lacks or has with length one: the inverse of broadcasting.
    #[track_caller]
    pub fn sum_to(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        Call::new("sum", &[self]).sizes(shape).run(
            || sum(self, shape),
            |_| {
                let shape = self.layout().shape.clone();
                move |gradient: &Self, _| gradient.broadcast_to(&shape)
            },
        )
    }

    /// The position of the greatest element along the last axis; of equals, the first.
    #[track_caller]
    pub fn argmax(&self) -> Result<Self> {
        let dense = self.contiguous()?;
        Call::new("argmax", &[&dense]).run_constant(|| {
            let Some((&width @ 1.., rows)) = dense.shape().split_last() else {
                return Err("it needs a last axis that is not empty".to_owned());
            };
            let values = dense.dense_elements::<f32>()?;
            Made::dense(rows, |positions: &mut [i64], _| {
                for (position, row) in positions.iter_mut().zip(values.chunks_exact(width)) {
                    let better =
                        |best: usize, at: usize| if row[at] > row[best] { at } else { best };
                    *position = (1..width).fold(0, better) as i64;
                }
            })
        })
    }
}

fn sum(input: &Tensor, shape: &[usize]) -> Result<Made, Refusal> {
    let stretched = Layout::dense(shape).broadcast(input.shape())?;
    let values = input.elements::<f32>()?;
    Made::dense(shape, |sums: &mut [f32], _| {
        sums.fill(0.0);
        layout::for_each_run([&stretched, input.layout()], |run| {
            let (sums, values) = (&mut sums[run.starts[0]..], &values[run.starts[1]..]);
            match run.strides {
                [1, 1] => sums.iter_mut().zip(&values[..run.length]).for_each(|(sum, v)| *sum += v),
                // In double precision: a long f32 sum stops growing.
                [0, from] => {
                    let total: f64 = (0..run.length).map(|at| f64::from(values[at * from])).sum();
                    sums[0] += total as f32;
                }
                [to, from] => (0..run.length).for_each(|at| sums[at * to] += values[at * from]),
            }
        });
    })
}
