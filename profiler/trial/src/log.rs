//! What a run's harness has written.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::Deserialize;

use crate::Timed;

/// What a value is, which decides how it is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    /// A weight, or the random state.
    State,
    Variable,
    /// A variable that is a plain number, which may well be a time.
    Number,
    /// A patch may change how many there are of these two.
    Output,
    Read,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Value {
    pub kind: Kind,
    pub name: String,
    pub shape: Vec<u64>,
    pub checksum: u32,
    pub sums: [f64; 3],
    pub norm: f64,
    /// That of its type, or 0 for whole numbers.
    pub epsilon: f64,
}

#[derive(Deserialize)]
struct Line {
    step: u64,
    began_ns: Option<u64>,
    ended_ns: Option<u64>,
    peak_bytes: Option<u64>,
    #[serde(default)]
    has_ended: bool,
    #[serde(default)]
    has_more: bool,
    #[serde(default)]
    is_an_old_build: bool,
    #[serde(flatten)]
    value: Option<Value>,
}

/// One process that has steps.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rank {
    pub values: BTreeMap<u64, Vec<Value>>,
    /// The steps that had more outputs and reads than were written down.
    pub crowded: Vec<u64>,
    pub step_ns: Vec<u64>,
    pub peak_bytes: u64,
    /// Whether the program came to its own end.
    pub has_ended: bool,
    is_an_old_build: bool,
}

/// The steps, results and output of one run.
#[derive(Clone, Debug, Default)]
pub struct Log {
    pub(crate) ranks: BTreeMap<String, Rank>,
    pub(crate) stdout: String,
    stderr: String,
}

impl Log {
    /// Reads a run's folder.
    pub fn read(folder: &Path) -> io::Result<Self> {
        let text = |path: &Path| {
            Ok::<_, io::Error>(String::from_utf8_lossy(&fs::read(path)?).into_owned())
        };
        let mut log = Self {
            stdout: text(&folder.join("stdout"))?,
            stderr: text(&folder.join("stderr"))?,
            ..Self::default()
        };
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "jsonl") {
                let rank = path.file_stem().unwrap_or_default().to_string_lossy();
                log.ranks.insert(rank.into_owned(), Rank::read(&text(&path)?));
            }
        }
        Ok(log)
    }

    /// The steps that all its ranks finished.
    pub fn steps(&self) -> usize {
        self.ranks.values().map(|rank| rank.step_ns.len()).min().unwrap_or(0)
    }

    /// Whether it ran a compiled program that was built before the run began.
    pub fn is_an_old_build(&self) -> bool {
        self.ranks.values().any(|rank| rank.is_an_old_build)
    }

    /// The times of its first rank's steps, and the greatest peak of any.
    pub fn timed(&self) -> Timed {
        Timed {
            step_ns: self
                .ranks
                .values()
                .next()
                .map(|rank| rank.step_ns.clone())
                .unwrap_or_default(),
            peak_bytes: self.ranks.values().map(|rank| rank.peak_bytes).max().unwrap_or(0),
        }
    }

    /// The last line of its errors that says something, as a traceback's does.
    pub fn last_error(&self) -> &str {
        let lines = || self.stderr.lines().rev().map(str::trim).filter(|line| !line.is_empty());
        lines()
            .find(|line| line.contains("Error"))
            .or(lines().next())
            .unwrap_or("it printed no error")
    }
}

impl Rank {
    /// The last line may be cut short.
    pub fn read(text: &str) -> Self {
        let (mut rank, mut began_ns) = (Self::default(), None);
        for line in text.lines().filter_map(|line| serde_json::from_str::<Line>(line).ok()) {
            rank.step_ns
                .extend(line.ended_ns.zip(began_ns).map(|(end, start)| end.saturating_sub(start)));
            began_ns = line.began_ns.or(began_ns);
            rank.peak_bytes = rank.peak_bytes.max(line.peak_bytes.unwrap_or(0));
            rank.has_ended |= line.has_ended;
            rank.is_an_old_build |= line.is_an_old_build;
            rank.crowded.extend(line.has_more.then_some(line.step));
            if let Some(value) = line.value {
                rank.values.entry(line.step).or_default().push(value);
            }
        }
        rank
    }
}
