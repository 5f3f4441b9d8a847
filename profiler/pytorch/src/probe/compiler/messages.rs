//! What `python/_dltop/compiler.py` says of `torch.compile`.

use dltop_pytorch_core::Description;
use dltop_trace::CompileOutcome;
use serde::Deserialize;

/// Dynamo's number for a function, and for one version of it.
pub type CompileId = (u32, u32);

/// A compilation sends `Entered`, then one of the next three unless it is interrupted, then `Left`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Entered,
    Forward(Forward),
    Backward {
        id: CompileId,
        outcome: Outcome,
    },
    /// This torch does not keep its results where they were looked for.
    Unreadable,
    Left,
    /// These two are from before an attach.
    Earlier(Forward),
    EarlierBreaks(Vec<Break>),
}

#[derive(Deserialize)]
pub struct Forward {
    pub id: CompileId,
    pub function: Place,
    pub is_resumed: bool,
    pub outcome: Outcome,
    pub guards: Vec<String>,
    #[serde(default)]
    pub is_static: bool,
    #[serde(default)]
    pub breaks: Vec<Break>,
    #[serde(default)]
    pub lines: Vec<Lines>,
    /// Only an earlier one is timed by torch.
    #[serde(default)]
    pub duration_ns: u64,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Compiled,
    Skipped,
    Limit,
    Failed,
}

#[derive(Deserialize)]
pub struct Break {
    pub reason: String,
    /// From the function that was being compiled inwards.
    pub frames: Vec<Place>,
    pub skipped: Option<String>,
}

#[derive(Deserialize)]
pub struct Lines {
    pub first: Place,
    pub last_line: u32,
}

#[derive(Deserialize)]
pub struct Place {
    file: String,
    line: u32,
    function: String,
}

impl From<Place> for Description {
    fn from(Place { file, line, function }: Place) -> Self {
        Self { file, line, function, ..Self::default() }
    }
}

impl From<Outcome> for CompileOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Compiled => Self::Compiled,
            Outcome::Skipped => Self::Skipped,
            Outcome::Limit => Self::Limit,
            Outcome::Failed => Self::Failed,
        }
    }
}
