//! Breakpoints: their syntax, and the ops that they match.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Op, OpFlags, OpId, OpStatistics, quantity};

/// A condition on an op. A program stops once that op has run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Breakpoint {
    /// `nan`: a NaN first appears.
    Nan,
    /// `inf`: an infinity first appears, other than in a mask.
    Inf,
    /// `op:NAME`, with or without its namespace: that op, or the op that it runs inside.
    Op(String),
    /// `FILE:LINE`: any frame of the op's stack is at that line.
    Line {
        /// The path, or its end.
        file: String,
        /// The line, from 1.
        line: u32,
    },
    /// `module:PATH`: the path of the op's module has these parts in a row.
    Module(String),
    /// `step:N`: the op is in the step with this index.
    Step(u64),
    /// `redundant`: the op repeats an earlier one.
    Redundant,
    /// `alloc>SIZE`: the op allocated more bytes than this.
    Alloc(u64),
}

/// Everything that breakpoints test about an op, whether it has just run or is read from a trace.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpFacts<'a> {
    /// Its name: `aten::linear`.
    pub name: &'a str,
    /// The names of the ops that ran inside it.
    pub inner: &'a [&'a str],
    /// The file and line of each frame of its stack.
    pub frames: &'a [(&'a str, u32)],
    /// The path of its module or span.
    pub module: Option<&'a str>,
    /// The index of its step, as [`StepBegin`](crate::StepBegin) gives it.
    pub step: Option<u64>,
    /// For a backward op, its forward op.
    pub forward: Option<OpId>,
    /// Whether it only makes a view.
    pub is_view: bool,
    /// Whether it repeats an earlier op.
    pub is_redundant: bool,
    /// The bytes that it allocated, from the system or from a pool.
    pub allocated_bytes: u64,
    /// See [`OpStatistics::begins_nan`].
    pub begins_nan: bool,
    /// See [`OpStatistics::begins_inf`].
    pub begins_inf: bool,
}

impl OpFacts<'_> {
    /// Fills in the facts that these two records hold. The caller fills in the rest.
    pub fn of(op: &Op, measured: Option<&OpStatistics>) -> Self {
        Self {
            is_redundant: op.repeats() && op.flags.trusts_repeat(),
            forward: op.forward,
            is_view: op.flags.contains(OpFlags::VIEW),
            begins_nan: measured.is_some_and(OpStatistics::begins_nan),
            begins_inf: measured.is_some_and(OpStatistics::begins_inf),
            ..Self::default()
        }
    }
}

impl Breakpoint {
    /// Whether the breakpoint matches an op. [`BreakpointTracker`](super::BreakpointTracker) picks the matches to stop at.
    pub fn matches(&self, op: &OpFacts<'_>) -> bool {
        match self {
            Self::Nan => op.begins_nan,
            Self::Inf => op.begins_inf,
            Self::Op(wanted) => [op.name].iter().chain(op.inner).any(|name| {
                name == wanted || name.split_once("::").is_some_and(|(_, bare)| bare == wanted)
            }),
            Self::Line { file, line } => {
                op.frames.iter().any(|(path, at)| at == line && is_same_file(file, path))
            }
            Self::Module(wanted) => op.module.is_some_and(|path| {
                let starts = path.match_indices('.').map(|(dot, _)| dot + 1);
                let mut rests = starts.chain([0]).filter_map(|at| path[at..].strip_prefix(wanted));
                rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
            }),
            Self::Step(index) => op.step == Some(*index),
            Self::Redundant => op.is_redundant,
            Self::Alloc(max_bytes) => op.allocated_bytes > *max_bytes,
        }
    }

    /// Whether the breakpoint needs the statistics of tensors.
    pub fn needs_statistics(&self) -> bool {
        matches!(self, Self::Nan | Self::Inf)
    }
}

/// Either path may be a suffix of the other: Rust's frames hold paths from the workspace's root.
fn is_same_file(typed: &str, frame: &str) -> bool {
    let [typed, frame] = [typed, frame].map(|path| {
        let from_here = path.rsplit_once("../").map_or(path, |(_, rest)| rest);
        Path::new(from_here.trim_start_matches("./"))
    });
    frame.ends_with(typed)
        || typed.is_absolute() && frame.file_name().is_some() && typed.ends_with(frame)
}

/// An error in a breakpoint's syntax. Its message shows the valid forms.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0}. A breakpoint is nan, inf, op:NAME, FILE:LINE, module:PATH, step:N, redundant or alloc>SIZE"
)]
pub struct ParseBreakpointError(&'static str);

impl FromStr for Breakpoint {
    type Err = ParseBreakpointError;

    fn from_str(text: &str) -> Result<Self, ParseBreakpointError> {
        parse(text.trim()).map_err(ParseBreakpointError)
    }
}

fn parse(text: &str) -> Result<Breakpoint, &'static str> {
    if text.contains(char::is_control) {
        return Err("it has a control character");
    }
    let (word, rest) = text.split_at(text.find([':', '>']).unwrap_or(text.len()));
    let sign = rest.chars().next();
    let argument = rest.get(1..).unwrap_or_default().trim();
    match (word.trim().to_ascii_lowercase().as_str(), sign) {
        ("nan", None) => Ok(Breakpoint::Nan),
        ("inf", None) => Ok(Breakpoint::Inf),
        ("redundant", None) => Ok(Breakpoint::Redundant),
        ("op", Some(':')) if !argument.is_empty() && !argument.contains(' ') => {
            Ok(Breakpoint::Op(argument.to_owned()))
        }
        ("op", _) => Err("it needs one op's name, as in op:softmax"),
        ("module", Some(':')) if argument.split('.').all(|part| !part.is_empty()) => {
            Ok(Breakpoint::Module(argument.to_owned()))
        }
        ("module", _) => Err("it needs a module's path, as in module:encoder.layer.3"),
        ("step", _) => match (sign, argument.replace('_', "").parse()) {
            (Some(':'), Ok(index)) => Ok(Breakpoint::Step(index)),
            _ => Err("it needs a whole number, as in step:100"),
        },
        ("alloc", None) => Err("it needs a size, and quotes in a shell, as in 'alloc>64MiB'"),
        ("alloc", _) => match (sign, quantity::size(argument)) {
            (Some('>'), Ok(bytes)) => Ok(Breakpoint::Alloc(bytes as u64)),
            _ => Err("it needs a size, as in 'alloc>64MiB'"),
        },
        // Without this test, `setp:5` would be a line of some file, and never be reached.
        _ if !text.contains(['.', '/', '<']) => Err("that is no kind of breakpoint"),
        _ => (text.rsplit_once(':'))
            .and_then(|(file, line)| Some((file.trim(), line.trim().parse().ok()?)))
            .filter(|(file, line)| Path::new(file).file_name().is_some() && *line > 0)
            .map(|(file, line)| Breakpoint::Line { file: file.to_owned(), line })
            .ok_or("it needs a file and a line, as in train.py:42"),
    }
}

impl fmt::Display for Breakpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nan => out.write_str("nan"),
            Self::Inf => out.write_str("inf"),
            Self::Op(name) => write!(out, "op:{name}"),
            Self::Line { file, line } => write!(out, "{file}:{line}"),
            Self::Module(path) => write!(out, "module:{path}"),
            Self::Step(index) => write!(out, "step:{index}"),
            Self::Redundant => out.write_str("redundant"),
            Self::Alloc(0) => out.write_str("alloc>0"),
            Self::Alloc(bytes) => {
                let power = (bytes.trailing_zeros() / 10).min(4);
                let unit = ["", "KiB", "MiB", "GiB", "TiB"][power as usize];
                write!(out, "alloc>{}{unit}", bytes >> (10 * power))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_people_type_it_and_reads_back_as_it_is_shown() {
        let cases = [
            (" NaN ", "nan"),
            ("Op: aten::add_", "op:aten::add_"),
            ("my dir/a:b.py:7", "my dir/a:b.py:7"),
            ("step.py:7", "step.py:7"),
            ("<string>:3", "<string>:3"),
            ("step:1_000", "step:1000"),
            ("alloc > 0.5 GiB", "alloc>512MiB"),
            ("alloc>1MB", "alloc>1000000"),
        ];
        for (typed, shown) in cases {
            let breakpoint: Breakpoint = typed.parse().unwrap();
            assert_eq!(breakpoint.to_string(), shown);
            assert_eq!(shown.parse(), Ok(breakpoint));
        }
        let wrong = "|nans|nan:1|op|op:|op>a|module:a.|setp:5|step:-1|step>3|alloc|alloc:3|alloc>x|\
                     a.py|a.py:0|a.py:x|.:3|op:\x1b[2J";
        for text in wrong.split('|') {
            let message = text.parse::<Breakpoint>().expect_err(text).to_string();
            assert!(message.ends_with("step:N, redundant or alloc>SIZE"), "{message}");
        }
    }

    #[test]
    fn names_and_paths_match_by_whole_parts() {
        let op = OpFacts {
            name: "aten::linear",
            inner: &["aten::addmm"],
            frames: &[("/home/me/src/train.py", 42), ("examples/nan.rs", 7)],
            module: Some("Bert.encoder.layer.31.attention"),
            allocated_bytes: 1024,
            ..OpFacts::default()
        };
        let holds = |text: &str| text.parse::<Breakpoint>().unwrap().matches(&op);
        let hits = "op:linear op:aten::linear op:addmm train.py:42 ./src/train.py:42 \
                    ../src/train.py:42 /repo/examples/nan.rs:7 module:Bert module:layer.31 alloc>1023";
        let misses = "op:line op:aten rain.py:42 train.py:7 test/train.py:42 /src/train.py:42 \
                      module:layer.3 module:coder alloc>1KiB step:0 nan inf redundant";
        hits.split_whitespace().for_each(|text| assert!(holds(text), "{text}"));
        misses.split_whitespace().for_each(|text| assert!(!holds(text), "{text}"));
    }
}
