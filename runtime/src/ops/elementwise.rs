//! Arithmetic and functions of each element. Two inputs broadcast as in NumPy.

use crate::call::{Call, Made};
use crate::error::{Refusal, Result};
use crate::{Tensor, layout};

impl Tensor {
    /// The sum of each pair of elements.
    #[track_caller]
    pub fn add(&self, other: &Self) -> Result<Self> {
        Call::new("add", &[self, other]).commutative().run(
            || zip(self, other, |a, b| a + b),
            |_| {
                let shapes = [self, other].map(|input| input.layout().shape.clone());
                move |gradient: &Self, input: usize| gradient.sum_to(&shapes[input])
            },
        )
    }

    /// The difference of each pair of elements.
    #[track_caller]
    pub fn sub(&self, other: &Self) -> Result<Self> {
        Call::new("sub", &[self, other]).run(
            || zip(self, other, |a, b| a - b),
            |_| {
                let shapes = [self, other].map(|input| input.layout().shape.clone());
                move |gradient: &Self, input: usize| {
                    let summed = gradient.sum_to(&shapes[input])?;
                    if input == 0 { Ok(summed) } else { summed.scale(-1.0) }
                }
            },
        )
    }

    /// The product of each pair of elements.
    #[track_caller]
    pub fn mul(&self, other: &Self) -> Result<Self> {
        Call::new("mul", &[self, other]).commutative().run(
            || zip(self, other, |a, b| a * b),
            |_| {
                let factors = [self.detach(), other.detach()];
                move |gradient: &Self, input: usize| {
                    gradient.mul(&factors[1 - input])?.sum_to(factors[input].shape())
                }
            },
        )
    }

    /// Each element times `factor`.
    #[track_caller]
    pub fn scale(&self, factor: f32) -> Result<Self> {
        Call::new("scale", &[self]).arguments(|recipe| recipe.float(factor.into())).run(
            || zip(self, self, |a, _| a * factor),
            |_| move |gradient: &Self, _| gradient.scale(factor),
        )
    }

    /// The hyperbolic tangent of each element.
    #[track_caller]
    pub fn tanh(&self) -> Result<Self> {
        self.activate(["tanh", "tanh_backward"], f32::tanh, |result| 1.0 - result * result)
    }

    /// The logistic function of each element.
    #[track_caller]
    pub fn sigmoid(&self) -> Result<Self> {
        let logistic = |value: f32| (1.0 + (-value).exp()).recip();
        self.activate(["sigmoid", "sigmoid_backward"], logistic, |result| result * (1.0 - result))
    }

    /// Each element, or zero in place of a negative one.
    #[track_caller]
    pub fn relu(&self) -> Result<Self> {
        let rectify = |value| if value < 0.0 { 0.0 } else { value };
        self.activate(["relu", "relu_backward"], rectify, |result| f32::from(result > 0.0))
    }

    /// Applies a function whose `slope` follows from its result.
    #[track_caller]
    fn activate(
        &self,
        [name, backward_name]: [&'static str; 2],
        function: impl Fn(f32) -> f32,
        slope: impl Fn(f32) -> f32 + Send + Sync + 'static,
    ) -> Result<Self> {
        Call::new(name, &[self]).run(
            || zip(self, self, |value, _| function(value)),
            |result| {
                let result = result.detach();
                move |gradient: &Self, _| {
                    Call::new(backward_name, &[gradient, &result])
                        .run_constant(|| zip(gradient, &result, |g, result| g * slope(result)))
                }
            },
        )
    }
}

fn zip(left: &Tensor, right: &Tensor, combine: impl Fn(f32, f32) -> f32) -> Result<Made, Refusal> {
    let shape = layout::broadcast_shapes(left.shape(), right.shape())?;
    let layouts = [left.layout().broadcast(&shape)?, right.layout().broadcast(&shape)?];
    let (left, right) = (left.elements::<f32>()?, right.elements::<f32>()?);
    Made::dense(&shape, |result: &mut [f32], dense| {
        layout::for_each_run([dense, &layouts[0], &layouts[1]], |run| {
            let result = result[run.starts[0]..][..run.length].iter_mut();
            let (left, right) = (&left[run.starts[1]..], &right[run.starts[2]..]);
            // The first three cases are the last with known strides, which lets them vectorise.
            match [run.strides[1], run.strides[2]] {
                [1, 1] => result.zip(left).zip(right).for_each(|((c, &a), &b)| *c = combine(a, b)),
                [1, 0] => result.zip(left).for_each(|(c, &a)| *c = combine(a, right[0])),
                [0, 1] => result.zip(right).for_each(|(c, &b)| *c = combine(left[0], b)),
                [a, b] => result.enumerate().for_each(|(at, c)| {
                    *c = combine(left[at * a], right[at * b]);
                }),
            }
        });
    })
}
