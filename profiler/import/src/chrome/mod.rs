//! Chrome's trace event format, which Kineto, ONNX Runtime, XLA, MXNet and many others write.

mod collect;
mod dialect;
mod fields;
mod piece;
mod step_spans;

pub(crate) use collect::Events;
pub(crate) use dialect::Dialect;
pub(crate) use piece::EventPiece;
pub(crate) use step_spans::StepSpans;
