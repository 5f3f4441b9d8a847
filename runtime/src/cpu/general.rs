//! Conversions, comparisons and arithmetic on indices, for any strides, on `ndarray`.

use std::sync::Arc;

use ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder, StrideShape, Zip};

use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::fusion::Formula;
use crate::layout::Layout;
use crate::memory::{Buffer, Stored, with_stored};
use crate::ops::Relation;
use crate::{DType, Device, Tensor};

pub(crate) fn convert(input: &Tensor, dtype: DType) -> Result<KernelOutput, OpError> {
    fn map<T: Stored, U: Stored>(
        input: &Tensor,
        function: impl Fn(T) -> U,
    ) -> Result<KernelOutput, OpError> {
        KernelOutput::new(
            Device::Cpu,
            U::DTYPE,
            input.layout.with_same_axis_order(input.shape())?,
            |output, layout| {
                let input = view(input, layout.shape())?;
                view_mut(output, layout)?.zip_mut_with(&input, |place, &it| *place = function(it));
                Ok(())
            },
        )
    }
    match (input.dtype(), dtype) {
        (DType::F32, DType::I64) => map(input, |value: f32| value as i64),
        (DType::F32, _) => map(input, |value: f32| u8::from(value != 0.0)),
        (DType::I64, DType::F32) => map(input, |index: i64| index as f32),
        (DType::I64, _) => map(input, |index: i64| u8::from(index != 0)),
        (DType::Bool, DType::F32) => map(input, |flag: u8| f32::from(flag)),
        (DType::Bool, _) => map(input, |flag: u8| i64::from(flag)),
    }
}

pub(crate) fn relate(
    relation: Relation,
    left: &Tensor,
    right: &Tensor,
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    with_stored!(left.dtype(), T => pairwise(left, right, layout, |a: T, b: T| {
        u8::from(match relation {
            Relation::Equal => a == b,
            Relation::NotEqual => a != b,
            Relation::Less => a < b,
            Relation::LessEqual => a <= b,
            Relation::Greater => a > b,
            Relation::GreaterEqual => a >= b,
            Relation::And => a != T::default() && b != T::default(),
            Relation::Or => a != T::default() || b != T::default(),
        })
    }))
}

/// Arithmetic on indices, which wraps around.
pub(crate) fn on_indices(
    formula: Formula,
    left: &Tensor,
    right: &Tensor,
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    left.dtype().expect(DType::I64)?;
    right.dtype().expect(DType::I64)?;
    let divides = formula == Formula::Div && layout.elements() > 0;
    if divides && view::<i64>(right, right.shape())?.iter().any(|&it| it == 0) {
        return Err(BadInput::Divisor.to_error(0, 0));
    }
    pairwise(left, right, layout, |a: i64, b: i64| match formula {
        Formula::Add => a.wrapping_add(b),
        Formula::Sub => a.wrapping_sub(b),
        Formula::Mul => a.wrapping_mul(b),
        _ => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)),
    })
}

fn pairwise<T: Stored, U: Stored>(
    left: &Tensor,
    right: &Tensor,
    layout: Arc<Layout>,
    function: impl Fn(T, T) -> U,
) -> Result<KernelOutput, OpError> {
    KernelOutput::new(Device::Cpu, U::DTYPE, layout, |output, layout| {
        let left = view(left, layout.shape())?;
        let right = view(right, layout.shape())?;
        let all = Zip::from(view_mut(output, layout)?).and(left).and(right);
        all.for_each(|place, &a, &b| *place = function(a, b));
        Ok(())
    })
}

/// `tensor`, which is not empty, broadcast to `shape`.
pub(super) fn view<'a, T: Stored>(
    tensor: &'a Tensor,
    shape: &[usize],
) -> Result<ArrayViewD<'a, T>, OpError> {
    let layout = tensor.layout.broadcast(shape)?;
    let values = &tensor.host()?[layout.offset()..];
    ArrayViewD::from_shape(strided(&layout), values).map_err(|error| error.to_string().into())
}

pub(super) fn view_mut<'a, T: Stored>(
    buffer: &'a mut Buffer,
    layout: &Layout,
) -> Result<ArrayViewMutD<'a, T>, OpError> {
    ArrayViewMutD::from_shape(strided(layout), buffer.host_mut()?)
        .map_err(|error| error.to_string().into())
}

fn strided(layout: &Layout) -> StrideShape<IxDyn> {
    IxDyn(layout.shape()).strides(IxDyn(layout.strides()))
}
