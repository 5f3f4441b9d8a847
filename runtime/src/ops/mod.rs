//! The ops, each with its checks and its gradient. Their kernels are in the back ends.

mod arithmetic;
mod attention;
mod compare;
mod concat;
mod convert;
mod convolution;
mod create;
mod dropout;
mod functions;
mod gather;
mod linalg;
mod matmul;
mod norm;
mod operators;
mod pointwise;
mod pooling;
mod ranking;
mod reduce;
mod softmax;
mod view;
mod window;
mod write;

pub(crate) use compare::Relation;
pub use pointwise::Operand;
pub(crate) use pooling::Pooling;
pub use window::Window;
pub(crate) use window::WindowSpec;
