//! What goes wrong in an op.

use std::panic::Location;

/// The result of an op.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An op was called wrongly. Its message names the op, the shapes and the caller's line.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}:{}: `{op}`{}: {problem}", caller.file(), caller.line(), list(shapes))]
pub struct Error {
    op: &'static str,
    shapes: Vec<Vec<usize>>,
    problem: String,
    caller: &'static Location<'static>,
}

impl Error {
    #[track_caller]
    pub(crate) fn new(op: &'static str, shapes: &[&[usize]], problem: impl Into<String>) -> Self {
        let shapes = shapes.iter().map(|shape| shape.to_vec()).collect();
        Self { op, shapes, problem: problem.into(), caller: crate::context::site() }
    }

    /// The op that failed.
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// Where the program called it.
    pub fn caller(&self) -> &'static Location<'static> {
        self.caller
    }
}

/// Why a kernel refused its inputs. The call around it adds the op, the shapes and the line.
pub(crate) type Refusal = String;

fn list(shapes: &[Vec<usize>]) -> String {
    let shapes: Vec<String> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
    if shapes.is_empty() { String::new() } else { format!(" of {}", shapes.join(" and ")) }
}
