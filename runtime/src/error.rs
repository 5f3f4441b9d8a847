//! The errors of ops.

use std::panic::Location;

use crate::context::{self, Site};

/// The result of an op.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An op was called wrongly. Its message names the op, the shapes and the caller's line.
#[derive(Clone, thiserror::Error)]
#[error("{}:{}: `{}`{}: {}", .0.caller.file(), .0.caller.line(), .0.op, list(&.0.shapes), .0.problem)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    op: &'static str,
    shapes: Vec<Vec<usize>>,
    problem: String,
    caller: Site,
}

impl Error {
    #[track_caller]
    pub(crate) fn new(op: &'static str, shapes: &[&[usize]], problem: impl Into<String>) -> Self {
        Self::at(context::site(), op, shapes, problem.into())
    }

    #[cold]
    pub(crate) fn at(caller: Site, op: &'static str, shapes: &[&[usize]], problem: String) -> Self {
        let shapes = shapes.iter().map(|shape| shape.to_vec()).collect();
        Self(Box::new(Details { op, shapes, problem, caller }))
    }

    /// The op that failed.
    pub fn op(&self) -> &'static str {
        self.0.op
    }

    /// What was wrong.
    pub fn problem(&self) -> &str {
        &self.0.problem
    }

    /// Where the program called it.
    pub fn caller(&self) -> &'static Location<'static> {
        self.0.caller
    }
}

/// Shows the message, which is what `unwrap` and a `main` that returns an error should print.
impl std::fmt::Debug for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, out)
    }
}

/// Why an op failed. The call around it adds the op, the shapes and the line.
#[derive(Clone, Debug)]
pub(crate) struct OpError(pub Box<str>);

impl From<String> for OpError {
    fn from(problem: String) -> Self {
        Self(problem.into())
    }
}

impl From<&str> for OpError {
    fn from(problem: &str) -> Self {
        Self(problem.into())
    }
}

/// An inner op's error is reported as the outer op's, which is the one that the program called.
impl From<Error> for OpError {
    fn from(error: Error) -> Self {
        error.0.problem.into()
    }
}

impl From<OpError> for String {
    fn from(cause: OpError) -> Self {
        cause.0.into()
    }
}

/// Returns an [`OpError`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::OpError::from(format!($($message)+)));
        }
    };
}
pub(crate) use require;

fn list(shapes: &[Vec<usize>]) -> String {
    const MAX_SHOWN: usize = 8;
    let mut shown: Vec<_> =
        shapes.iter().take(MAX_SHOWN).map(|shape| format!("{shape:?}")).collect();
    if shapes.len() > MAX_SHOWN {
        shown.push(format!("{} more", shapes.len() - MAX_SHOWN));
    }
    if shown.is_empty() { String::new() } else { format!(" of {}", shown.join(" and ")) }
}

/// Bad input that only a kernel can see.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BadInput {
    Index,
    Divisor,
    Singular,
}

impl BadInput {
    /// `value` is the index or the number of the matrix, and `limit` how many there are.
    #[cold]
    pub fn to_error(self, value: i64, limit: usize) -> OpError {
        match self {
            Self::Index => format!("index {value} is not in 0..{limit}").into(),
            Self::Divisor => "a divisor is 0".into(),
            Self::Singular if limit == 1 => "the matrix is singular".into(),
            Self::Singular => format!("matrix {value} of {limit} is singular").into(),
        }
    }
}
