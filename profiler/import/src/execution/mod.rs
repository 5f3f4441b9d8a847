//! PyTorch's execution traces: a tree of calls with their tensors, and no times.

mod call;
mod lineage;
mod nodes;
mod piece;
mod schema;
mod values;

pub(crate) use lineage::Lineage;
pub(crate) use nodes::Nodes;
pub(crate) use values::ResolvedCall;
