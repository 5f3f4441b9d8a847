//! Elementwise ops of two operands, which broadcast.

use std::sync::Arc;

use super::Operand;
use super::pointwise::{OperandRef, backward_formula, joint_layout, pointwise, unbroadcast};
use crate::call::Call;
use crate::device::kernel;
use crate::fusion::{Argument, Formula, UNUSED};
use crate::layout::Layout;
use crate::{DType, Result, Tensor};

impl Tensor {
    /// The sum of each pair of values or of indices.
    #[track_caller]
    pub fn add(&self, other: impl Operand) -> Result<Self> {
        self.sum_or_difference("add", Formula::Add, other.as_operand())
    }

    /// The difference of each pair of values or of indices.
    #[track_caller]
    pub fn sub(&self, other: impl Operand) -> Result<Self> {
        self.sum_or_difference("sub", Formula::Sub, other.as_operand())
    }

    /// The product of each pair of values or of indices.
    #[track_caller]
    pub fn mul(&self, other: impl Operand) -> Result<Self> {
        self.product("mul", other.as_operand())
    }

    /// Each element times `factor`.
    #[track_caller]
    pub fn scale(&self, factor: f32) -> Result<Self> {
        self.product("scale", OperandRef::Value(factor))
    }

    /// The quotient of each pair of values. The quotient of indices is rounded down.
    #[track_caller]
    pub fn div(&self, other: impl Operand) -> Result<Self> {
        if self.dtype() == DType::I64 {
            return self.on_indices("div", Formula::Div, other.as_operand());
        }
        let other = other.as_operand().argument();
        binary("div", Formula::Div, self, other, |quotient| {
            let (divisor, layouts) = (other.saved(), layouts(self, other));
            let quotient =
                other.tensor().is_some_and(Self::requires_grad).then(|| quotient.saved());
            move |gradient: &Self, position| {
                let scaled = gradient.div(&divisor)?;
                match &quotient {
                    Some(quotient) if position == 1 => {
                        unbroadcast_to(scaled.mul(quotient)?.neg()?, &layouts[1])
                    }
                    _ => unbroadcast_to(scaled, &layouts[0]),
                }
            }
        })
    }

    /// The greater of each pair. NaN wins, and equals share the gradient.
    #[track_caller]
    pub fn maximum(&self, other: impl Operand) -> Result<Self> {
        self.choose("maximum", Formula::Maximum, Formula::Above, other.as_operand())
    }

    /// The lesser of each pair. NaN wins, and equals share the gradient.
    #[track_caller]
    pub fn minimum(&self, other: impl Operand) -> Result<Self> {
        self.choose("minimum", Formula::Minimum, Formula::Above, other.as_operand())
    }

    /// Each element, held within `low` and `high`.
    #[track_caller]
    pub fn clamp(&self, low: f32, high: f32) -> Result<Self> {
        self.choose("clamp_min", Formula::Maximum, Formula::AtLeast, OperandRef::Value(low))?
            .choose("clamp_max", Formula::Minimum, Formula::AtLeast, OperandRef::Value(high))
    }

    /// `number` minus each element.
    #[track_caller]
    pub(super) fn subtracted_from(&self, number: f32) -> Result<Self> {
        let arguments = [Argument::Constant(number), Argument::Tensor(self), UNUSED];
        pointwise("sub", Formula::Sub, arguments, |_| |gradient: &Self, _| gradient.neg())
    }

    /// `number` over each element.
    #[track_caller]
    pub(super) fn dividing(&self, name: &'static str, number: f32) -> Result<Self> {
        let arguments = [Argument::Constant(number), Argument::Tensor(self), UNUSED];
        pointwise(name, Formula::Div, arguments, |quotient| {
            let (divisor, quotient) = (self.saved(), quotient.saved());
            move |gradient: &Self, _| gradient.mul(&quotient)?.div(&divisor)?.neg()
        })
    }

    #[track_caller]
    pub(super) fn product(&self, name: &'static str, other: OperandRef<'_>) -> Result<Self> {
        if self.dtype() == DType::I64 {
            return self.on_indices(name, Formula::Mul, other);
        }
        let other = other.argument();
        binary(name, Formula::Mul, self, other, |_| {
            // Each factor is kept only if the other one needs a gradient.
            let own = Argument::Tensor(self);
            let keep =
                |factor: Argument<&Self>, needed| if needed { factor } else { UNUSED }.saved();
            let other_needs = other.tensor().is_some_and(Self::requires_grad);
            let factors = [keep(other, self.requires_grad()), keep(own, other_needs)];
            let layouts = layouts(self, other);
            move |gradient: &Self, position: usize| match &layouts[position] {
                Some(layout) => unbroadcast(gradient.mul(&factors[position])?, layout),
                None => gradient.mul(&factors[position]),
            }
        })
    }

    #[track_caller]
    fn sum_or_difference(
        &self,
        name: &'static str,
        formula: Formula,
        other: OperandRef<'_>,
    ) -> Result<Self> {
        if self.dtype() == DType::I64 {
            return self.on_indices(name, formula, other);
        }
        let other = other.argument();
        binary(name, formula, self, other, |_| {
            let layouts = layouts(self, other);
            move |gradient: &Self, position: usize| {
                let gradient = unbroadcast_to(gradient.clone(), &layouts[position])?;
                if formula == Formula::Sub && position == 1 { gradient.neg() } else { Ok(gradient) }
            }
        })
    }

    /// `weight` says how much of the gradient goes to the first of two, if that is the greater.
    #[track_caller]
    fn choose(
        &self,
        name: &'static str,
        formula: Formula,
        weight: Formula,
        other: OperandRef<'_>,
    ) -> Result<Self> {
        let other = other.argument();
        binary(name, formula, self, other, |_| {
            let both = [Argument::Tensor(self.saved()), other.saved()];
            let layouts = layouts(self, other);
            move |gradient: &Self, position: usize| {
                let first = if formula == Formula::Maximum { position } else { 1 - position };
                let weights = backward_formula("is_above", weight, &both[first], &both[1 - first])?;
                unbroadcast_to(gradient.mul(weights)?, &layouts[position])
            }
        })
    }

    #[track_caller]
    fn on_indices(
        &self,
        name: &'static str,
        formula: Formula,
        other: OperandRef<'_>,
    ) -> Result<Self> {
        let other = other.to_tensor_like(self)?;
        Call::new(name, &[self, &other]).commutative(formula.is_commutative()).run_constant(|| {
            let layout = joint_layout(&[self, &other])?;
            kernel!(self.device(), general::on_indices(formula, self, &other, layout))
        })
    }
}

#[inline]
#[track_caller]
fn binary<G>(
    name: &'static str,
    formula: Formula,
    left: &Tensor,
    right: Argument<&Tensor>,
    gradient: impl FnOnce(&Tensor) -> G,
) -> Result<Tensor>
where
    G: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
{
    pointwise(name, formula, [Argument::Tensor(left), right, UNUSED], gradient)
}

/// Each operand's layout, if one of them may have been broadcast.
#[inline]
fn layouts(left: &Tensor, right: Argument<&Tensor>) -> [Option<Arc<Layout>>; 2] {
    match right.tensor().filter(|right| !left.shape().iter().eq(right.shape())) {
        Some(right) => [Some(left.layout.clone()), Some(right.layout.clone())],
        None => [None, None],
    }
}

#[inline]
fn unbroadcast_to(gradient: Tensor, operand: &Option<Arc<Layout>>) -> Result<Tensor> {
    match operand {
        Some(layout) => unbroadcast(gradient, layout),
        None => Ok(gradient),
    }
}
