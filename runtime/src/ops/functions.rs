//! Elementwise functions of one tensor.

use super::pointwise::{OperandRef, backward_formula, pointwise};
use crate::fusion::{Argument, Formula, UNUSED};
use crate::{Result, Tensor};

/// Which tensor a function saves to compute its gradient.
#[derive(Clone, Copy)]
enum Saved {
    Input,
    Output,
}

impl Tensor {
    /// The negative of each value or index.
    #[track_caller]
    pub fn neg(&self) -> Result<Self> {
        self.product("neg", OperandRef::Index(-1))
    }

    /// The square of each element.
    #[track_caller]
    pub fn square(&self) -> Result<Self> {
        self.product("square", OperandRef::Tensor(self))
    }

    /// One over each element.
    #[track_caller]
    pub fn recip(&self) -> Result<Self> {
        self.dividing("recip", 1.0)
    }

    /// Each element to the power of `exponent`.
    #[track_caller]
    pub fn powf(&self, exponent: f32) -> Result<Self> {
        let arguments = [Argument::Tensor(self), Argument::Constant(exponent), UNUSED];
        pointwise("powf", Formula::Pow, arguments, |_| {
            let base = self.saved();
            move |gradient: &Self, _| match exponent {
                0.0 => gradient.full_like(0.0),
                _ => gradient.mul(base.powf(exponent - 1.0)?.mul(exponent)?),
            }
        })
    }

    /// The absolute value of each element.
    #[track_caller]
    pub fn abs(&self) -> Result<Self> {
        self.function("abs", Formula::Abs, Saved::Input, |gradient, x| gradient.mul(x.sign()?))
    }

    /// -1, 0 or 1, as each element is negative, zero or positive.
    #[track_caller]
    pub fn sign(&self) -> Result<Self> {
        self.function("sign", Formula::Sign, Saved::Output, |gradient, _| gradient.full_like(0.0))
    }

    /// The square root of each element.
    #[track_caller]
    pub fn sqrt(&self) -> Result<Self> {
        self.function("sqrt", Formula::Sqrt, Saved::Output, |gradient, y| gradient.div(y.mul(2.0)?))
    }

    /// The exponential of each element.
    #[track_caller]
    pub fn exp(&self) -> Result<Self> {
        self.function("exp", Formula::Exp, Saved::Output, |gradient, y| gradient.mul(y))
    }

    /// The natural logarithm of each element.
    #[track_caller]
    pub fn log(&self) -> Result<Self> {
        self.function("log", Formula::Log, Saved::Input, |gradient, x| gradient.div(x))
    }

    /// The sine of each element.
    #[track_caller]
    pub fn sin(&self) -> Result<Self> {
        self.function("sin", Formula::Sin, Saved::Input, |gradient, x| gradient.mul(x.cos()?))
    }

    /// The cosine of each element.
    #[track_caller]
    pub fn cos(&self) -> Result<Self> {
        self.function("cos", Formula::Cos, Saved::Input, |gradient, x| {
            gradient.mul(x.sin()?)?.neg()
        })
    }

    /// The hyperbolic tangent of each element.
    #[track_caller]
    pub fn tanh(&self) -> Result<Self> {
        self.function("tanh", Formula::Tanh, Saved::Output, |gradient, y| {
            backward_formula("tanh_backward", Formula::TanhBackward, gradient, y)
        })
    }

    /// The logistic function of each element.
    #[track_caller]
    pub fn sigmoid(&self) -> Result<Self> {
        self.function("sigmoid", Formula::Sigmoid, Saved::Output, |gradient, y| {
            backward_formula("sigmoid_backward", Formula::SigmoidBackward, gradient, y)
        })
    }

    /// Each element, or zero in place of a negative one.
    #[track_caller]
    pub fn relu(&self) -> Result<Self> {
        self.function("relu", Formula::Relu, Saved::Output, |gradient, y| {
            backward_formula("relu_backward", Formula::ReluBackward, gradient, y)
        })
    }

    /// Each element times its normal cumulative probability: the exact GELU, not the one by `tanh`.
    #[track_caller]
    pub fn gelu(&self) -> Result<Self> {
        self.function("gelu", Formula::Gelu, Saved::Input, |gradient, x| {
            backward_formula("gelu_backward", Formula::GeluBackward, gradient, x)
        })
    }

    /// Each element times its logistic function.
    #[track_caller]
    pub fn silu(&self) -> Result<Self> {
        self.mul(self.sigmoid()?)
    }

    #[track_caller]
    fn function(
        &self,
        name: &'static str,
        formula: Formula,
        saves: Saved,
        backward: fn(&Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        pointwise(name, formula, [Argument::Tensor(self), UNUSED, UNUSED], |output| {
            let saved = match saves {
                Saved::Input => self.saved(),
                Saved::Output => output.saved(),
            };
            move |gradient: &Self, _| backward(gradient, &saved)
        })
    }
}
