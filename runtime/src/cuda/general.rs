//! Conversions, comparisons and arithmetic on indices.

use std::sync::Arc;

use super::map::Map;
use super::view::View;
use crate::call::KernelOutput;
use crate::error::{BadInput, OpError};
use crate::fusion::Formula;
use crate::layout::Layout;
use crate::ops::Relation;
use crate::{DType, Device, Tensor};

pub(crate) fn convert(input: &Tensor, dtype: DType) -> Result<KernelOutput, OpError> {
    let body = match (input.dtype(), dtype) {
        (_, DType::Bool) => "v0 = v1 != 0;",
        (DType::F32, DType::I64) => "v0 = truncate_to_index(v1);",
        _ => "v0 = v1;",
    };
    KernelOutput::new(
        Device::Cuda,
        dtype,
        input.layout.with_same_axis_order(input.shape())?,
        |output, layout| {
            Map::new("convert", &[&View::new(output, layout)?, &View::of(input)?]).run(body)
        },
    )
}

pub(crate) fn relate(
    relation: Relation,
    left: &Tensor,
    right: &Tensor,
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    let body = match relation {
        Relation::Equal => "v0 = v1 == v2;",
        Relation::NotEqual => "v0 = v1 != v2;",
        Relation::Less => "v0 = v1 < v2;",
        Relation::LessEqual => "v0 = v1 <= v2;",
        Relation::Greater => "v0 = v1 > v2;",
        Relation::GreaterEqual => "v0 = v1 >= v2;",
        Relation::And => "v0 = v1 && v2;",
        Relation::Or => "v0 = v1 || v2;",
    };
    KernelOutput::new(Device::Cuda, DType::Bool, layout, |output, layout| {
        let operands = [&View::new(output, layout)?, &View::of(left)?, &View::of(right)?];
        Map::new("relate", &operands).run(body)
    })
}

/// Arithmetic on indices, which wraps around.
pub(crate) fn on_indices(
    formula: Formula,
    left: &Tensor,
    right: &Tensor,
    layout: Arc<Layout>,
) -> Result<KernelOutput, OpError> {
    let left = View::typed(left, DType::I64)?;
    let right = View::typed(right, DType::I64)?;
    let (body, bad_input) = match formula {
        Formula::Add => ("v0 = (u64)v1 + (u64)v2;", None),
        Formula::Sub => ("v0 = (u64)v1 - (u64)v2;", None),
        Formula::Mul => ("v0 = (u64)v1 * (u64)v2;", None),
        _ => ("v0 = floor_divide(v1, v2, fault, check);", Some(BadInput::Divisor)),
    };
    KernelOutput::new(Device::Cuda, DType::I64, layout, |output, layout| {
        Map { bad_input, ..Map::new("on_indices", &[&View::new(output, layout)?, &left, &right]) }
            .run(body)
    })
}
