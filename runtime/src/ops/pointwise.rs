//! What the elementwise ops share.

use std::sync::Arc;

use dltop_trace::OpFlags;
use smallvec::SmallVec;

use crate::call::Call;
use crate::error::{OpError, Result};
use crate::fusion::{self, Argument, Formula, UNUSED};
use crate::layout::{self, Axes, Layout};
use crate::{DType, Tensor};

mod sealed {
    #[derive(Clone, Copy)]
    pub enum OperandRef<'a> {
        Tensor(&'a crate::Tensor),
        Value(f32),
        Index(i64),
    }
}
pub(super) use sealed::OperandRef;

/// A tensor, which is broadcast, or one number.
pub trait Operand {
    #[doc(hidden)]
    fn as_operand(&self) -> OperandRef<'_>;
}

impl Operand for Tensor {
    fn as_operand(&self) -> OperandRef<'_> {
        OperandRef::Tensor(self)
    }
}

impl Operand for f32 {
    fn as_operand(&self) -> OperandRef<'_> {
        OperandRef::Value(*self)
    }
}

impl Operand for i64 {
    fn as_operand(&self) -> OperandRef<'_> {
        OperandRef::Index(*self)
    }
}

impl<T: Operand> Operand for &T {
    fn as_operand(&self) -> OperandRef<'_> {
        T::as_operand(self)
    }
}

impl<'a> OperandRef<'a> {
    #[inline]
    pub(super) fn argument(self) -> Argument<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Argument::Tensor(tensor),
            Self::Value(value) => Argument::Constant(value),
            Self::Index(index) => Argument::Constant(index as f32),
        }
    }

    /// As a tensor, for an op on `other`.
    #[track_caller]
    pub(super) fn to_tensor_like(self, other: &Tensor) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Index(index) if other.dtype() == DType::F32 => other.number(index as f32),
            Self::Index(index) => other.number(index),
            Self::Value(value) => other.number(value),
        }
    }
}

impl Argument<&Tensor> {
    /// The copy that a backward function saves.
    #[inline]
    pub(super) fn saved(self) -> Argument<Tensor> {
        match self {
            Self::Tensor(tensor) => Argument::Tensor(tensor.saved()),
            Self::Constant(value) => Argument::Constant(value),
        }
    }
}

impl Operand for Argument<Tensor> {
    fn as_operand(&self) -> OperandRef<'_> {
        match self {
            Self::Tensor(tensor) => OperandRef::Tensor(tensor),
            Self::Constant(value) => OperandRef::Value(*value),
        }
    }
}

/// Runs `formula` as the op `name`. The gradient's positions count the tensors among `arguments`,
/// of which there is at least one.
#[inline]
#[track_caller]
pub(super) fn pointwise<G>(
    name: &'static str,
    formula: Formula,
    arguments: [Argument<&Tensor>; 3],
    gradient: impl FnOnce(&Tensor) -> G,
) -> Result<Tensor>
where
    G: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
{
    let mut inputs = SmallVec::<[&Tensor; 3]>::new();
    let mut constants = [0; 3];
    for (argument, constant) in arguments.iter().zip(&mut constants) {
        match *argument {
            Argument::Tensor(tensor) => inputs.push(tensor),
            Argument::Constant(_) => *constant = argument.as_number(),
        }
    }
    let call = Call::new(name, &inputs).arguments(&constants).flags(OpFlags::ELEMENTWISE);
    call.commutative(formula.is_commutative()).flops(formula.cost().into()).run(
        || fusion::elementwise(inputs[0].device(), formula, &arguments, check(formula, &inputs)?),
        gradient,
    )
}

/// Runs a formula of two arguments in the backward pass, where no gradient is recorded.
pub(super) fn backward_formula(
    name: &'static str,
    formula: Formula,
    x: impl Operand,
    y: impl Operand,
) -> Result<Tensor> {
    let arguments = [x.as_operand().argument(), y.as_operand().argument(), UNUSED];
    pointwise(name, formula, arguments, |_| |gradient: &Tensor, _| gradient.full_like(0.0))
}

/// Sums a gradient over the axes along which `input` was broadcast.
#[inline]
pub(super) fn unbroadcast(gradient: Tensor, input: &Layout) -> Result<Tensor> {
    if gradient.shape().iter().eq(input.shape()) {
        Ok(gradient)
    } else {
        gradient.sum_to(input.shape())
    }
}

#[inline]
fn check(formula: Formula, inputs: &[&Tensor]) -> Result<Arc<Layout>, OpError> {
    for (position, input) in inputs.iter().enumerate() {
        let is_mask = formula == Formula::Select && position == 0;
        input.dtype().expect(if is_mask { DType::Bool } else { DType::F32 })?;
    }
    joint_layout(inputs)
}

/// The layout of an elementwise result: that of the inputs with its shape, if they agree.
#[inline(always)]
pub(super) fn joint_layout(inputs: &[&Tensor]) -> Result<Arc<Layout>, OpError> {
    let first = &inputs[0].layout;
    let is_plain = first.is_dense() && first.offset() == 0;
    if is_plain && inputs[1..].iter().all(|input| input.layout.same_layout_as(first)) {
        return Ok(first.clone());
    }
    mixed_layout(inputs).map(Arc::new)
}

fn mixed_layout(inputs: &[&Tensor]) -> Result<Layout, OpError> {
    let stretch = |shape: Axes, input: &&Tensor| layout::broadcast_shapes(&shape, input.shape());
    let shape = inputs.iter().try_fold(Axes::new(), stretch)?;
    let mut agreed: Option<Layout> = None;
    for input in inputs.iter().filter(|input| input.shape() == &shape[..]) {
        let own = input.layout.with_same_axis_order(&shape)?;
        if agreed.as_ref().is_some_and(|agreed| !agreed.same_layout_as(&own)) {
            return Layout::dense(&shape);
        }
        agreed = Some(own);
    }
    agreed.map_or_else(|| Layout::dense(&shape), Ok)
}
