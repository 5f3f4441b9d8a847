//! Copies an op's arguments and results out of torch, as plain data.

use dltop_pytorch_core::{Constant, Kind, Schema, TopLevelOp};
use dltop_trace::TensorFlags;
use smallvec::SmallVec;

use crate::sys::torch::{Ending, Starting, Value};
use crate::sys::{Tensor, WeakStorage};

/// The tensors behind an op's `arguments` or `results`, in the same order.
pub type Tensors<'a> = SmallVec<[Tensor<'a>; 8]>;

pub fn read_arguments<'a>(
    op: &mut TopLevelOp,
    tensors: &mut Tensors<'a>,
    call: &Starting<'a>,
    schema: &Schema,
) {
    let is_zero = |&position: &usize| call.is_zero(position);
    if schema.is_random(is_zero) {
        op.set_impure();
    }
    // A view is never a repeat, so only its tensor matters.
    let wanted = if schema.kind == Kind::View { 1 } else { usize::MAX };
    let may_write = schema.may_write();
    for (position, value) in call.inputs().enumerate().take(wanted) {
        let access =
            if may_write { schema.access(position, is_zero) } else { TensorFlags::empty() };
        read_value(op, tensors, position, value, access);
    }
}

pub fn read_results<'a>(op: &mut TopLevelOp, tensors: &mut Tensors<'a>, call: &Ending<'a>) {
    if call.outputs().len() == 0 {
        op.set_impure();
    }
    for value in call.outputs() {
        value.for_each_tensor(&mut |tensor| {
            op.add_result(tensor.info());
            tensors.push(tensor);
        });
    }
    op.finish_results();
}

/// What the core calls for a handle to the storage of the tensor at an index.
pub fn weak_handles<'a>(tensors: &'a Tensors<'_>) -> impl Fn(usize) -> WeakStorage + Copy + 'a {
    |index| tensors[index].storage().expect("a strided tensor has a storage").downgrade()
}

fn read_value<'a>(
    op: &mut TopLevelOp,
    tensors: &mut Tensors<'a>,
    position: usize,
    value: Value<'a>,
    access: TensorFlags,
) {
    match value {
        Value::Constant(constant) => op.add_constant(position, constant),
        Value::Tensor(tensor) => {
            op.add_tensor(position, tensor.info(), access, |meta| {
                tensor.storage()?.bytes(meta.span())
            });
            tensors.push(tensor);
        }
        Value::List(items) => {
            op.add_constant(position, Constant::List(items.len()));
            for item in items {
                read_value(op, tensors, position, item, access);
            }
        }
    }
}
