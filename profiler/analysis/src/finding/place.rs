//! The places in a program that a finding points at.

use std::fmt;
use std::sync::Arc;

use dltop_trace::Owner;
use serde::{Serialize, Serializer};

const RANK: &str = "<rank>";

/// A line of a program, or an expression on it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Place {
    /// The path of the file, as the program knew it.
    pub file: Arc<str>,
    /// The line, from 1.
    pub line: u32,
    /// The function around it, where known.
    pub function: Option<Arc<str>>,
    /// The byte in that line at which the expression starts, from 1; 0 when unknown.
    #[serde(serialize_with = "null_if_zero")]
    pub column: u32,
    /// The byte in that line just past the expression; 0 when unknown.
    #[serde(serialize_with = "null_if_zero")]
    pub end_column: u32,
    /// Whose code it is.
    #[serde(serialize_with = "owner_name")]
    pub owner: Owner,
    /// The text of the file, if the trace holds it.
    #[serde(skip)]
    pub source: Option<Arc<str>>,
}

impl Place {
    /// The last part of the path.
    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }

    /// Whether both are on one line of one file.
    pub fn same_line(&self, other: &Self) -> bool {
        self.line == other.line && self.file == other.file
    }

    /// Whether it is a library's line that only passes a call on, as a decorator's does.
    pub fn only_forwards(&self) -> bool {
        self.owner == Owner::Library
            && self.text().is_some_and(|it| it.ends_with("*args, **kwargs)"))
    }

    /// Stands for a rank whose line is not known.
    pub(crate) fn of_rank(rank: u32) -> Self {
        let (function, column, end_column, source) = Default::default();
        Self {
            file: RANK.into(),
            line: rank,
            function,
            column,
            end_column,
            owner: Owner::Library,
            source,
        }
    }

    /// Whether it only stands for a rank, and so is no line to show.
    pub fn is_a_rank(&self) -> bool {
        &*self.file == RANK
    }

    /// Whether it is in a notebook's cell, which has a name such as `Cell In[3]` and no file.
    pub fn is_in_a_cell(&self) -> bool {
        ["Cell In[", "Cell #"].iter().any(|start| self.file_name().starts_with(start))
    }

    /// The text of the line.
    pub fn text(&self) -> Option<&str> {
        self.source.as_deref()?.lines().nth(self.line.checked_sub(1)? as usize)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file_name(), self.line)
    }
}

fn null_if_zero<S: Serializer>(column: &u32, out: S) -> Result<S::Ok, S::Error> {
    std::num::NonZero::new(*column).serialize(out)
}

fn owner_name<S: Serializer>(owner: &Owner, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(match owner {
        Owner::User => "user",
        Owner::Library => "library",
        _ => "framework",
    })
}

/// A line that does redundant work.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Site {
    /// The innermost frame outside the framework, or the call that leads to it if other callers
    /// need that line as it is.
    #[serde(flatten)]
    pub place: Place,
    /// Its costliest op, without the namespace. A load or a wait has none.
    pub op: Option<Arc<str>>,
    /// How often it calls that op, for each step of its finding's loop.
    #[serde(skip)]
    pub calls: f64,
    /// How many of those calls are redundant.
    #[serde(skip)]
    pub redundant: f64,
    /// The maximum of its redundant ops, of all kinds, in one step.
    #[serde(skip)]
    pub max_redundant_ops: u64,
}

impl Site {
    /// A line that causes the waste with one call, and does none of the work itself.
    pub(crate) fn of_cause(place: Place, op: &str) -> Self {
        Self { place, op: Some(op.into()), calls: 1.0, redundant: 1.0, max_redundant_ops: 1 }
    }
}

/// An expression whose op is part of the waste. One line may have several.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpSpan {
    /// The expression, in the innermost frame outside the framework.
    #[serde(flatten)]
    pub place: Place,
    /// The op, without the namespace.
    pub op: Arc<str>,
}

/// A tensor that the redundant work starts from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Read {
    /// Its type: `f32[32, 128]`.
    pub tensor: Arc<str>,
    /// Where it comes from.
    #[serde(flatten)]
    pub origin: Origin,
}

/// Where a [`Read`] comes from.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "origin", content = "site", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Origin {
    /// This line computes it in the same step.
    Line(Place),
    /// The optimiser writes it between steps.
    Optimizer,
    /// No op of this step or the last made it.
    Earlier,
}
