//! The waste that a project has already, so that only more of it fails.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::path::Path;

use dltop_analysis::Rule;
use dltop_trace::{quantity, secrets};
use toml::de::DeTable;

use crate::document::{Document, Error, Key, Value};
use crate::{LineKey, Measure, rule_named};

const VERSION: u32 = 1;

const MEMORY_KEYS: [(&str, Measure); 3] = [
    ("allocations", Measure::Allocations),
    ("allocated-bytes", Measure::AllocatedBytes),
    ("peak-bytes", Measure::PeakBytes),
];

/// The maximum of redundant ops in a step, by line and rule. Unlike a mean, that does not move with
/// the number of steps.
pub(crate) type Lines = BTreeMap<(LineKey, Rule), f64>;

/// What a run may have without failing. Its text holds no line number, time or local path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    pub(crate) lines: Lines,
    pub(crate) memory: BTreeMap<Measure, f64>,
}

impl Baseline {
    /// Reads one that `to_string` wrote.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let document = Document::read(path)?;
        let foreign = "it is not a dltop baseline; `--write-baseline` makes one";
        let table = match document.parse() {
            Err(error) if document.text.contains("dltop-baseline") => return Err(error),
            parsed => parsed.map_err(|_| Error::about(path, foreign))?,
        };
        let (key, value) =
            table.get_key_value("dltop-baseline").ok_or_else(|| Error::about(path, foreign))?;
        let version = document.quantity(key, value, quantity::count)?;
        if version > VERSION.into() {
            let problem = format!(
                "it has format {version}, and this dltop reads up to {VERSION}, so upgrade it"
            );
            return Err(Error::about(path, problem));
        }
        let mut baseline = Self::default();
        for (key, value) in &table {
            match &**key.get_ref() {
                "dltop-baseline" => {}
                "memory" => baseline.read_memory(&document, document.table(key, value)?)?,
                "line" => document
                    .items(value)
                    .iter()
                    .try_for_each(|line| baseline.read_line(&document, key, line))?,
                _ => return Err(document.unknown_key(key, ["dltop-baseline", "memory", "line"])),
            }
        }
        Ok(baseline)
    }

    /// Whether a file is meant to be one, even if a merge has broken it.
    pub fn is_one(path: &Path) -> bool {
        Document::read(path)
            .is_ok_and(|file| file.text.lines().any(|line| line.starts_with("dltop-baseline")))
    }

    /// The number of lines in it.
    pub fn line_count(&self) -> usize {
        self.lines.len()
    }

    fn read_memory(&mut self, document: &Document, table: &DeTable<'_>) -> Result<(), Error> {
        for (key, value) in table {
            let known = MEMORY_KEYS.iter().find(|(name, _)| key.get_ref() == name);
            let &(_, measure) = known
                .ok_or_else(|| document.unknown_key(key, MEMORY_KEYS.map(|(name, _)| name)))?;
            self.memory.insert(measure, document.quantity(key, value, |text| measure.limit(text))?);
        }
        Ok(())
    }

    fn read_line(
        &mut self,
        document: &Document,
        key: &Key<'_>,
        line: &Value<'_>,
    ) -> Result<(), Error> {
        const KEYS: [&str; 5] = ["file", "function", "code", "rule", "redundant-ops"];
        let table = document.table(key, line)?;
        if let Some(unknown) = table.keys().find(|key| !KEYS.contains(&&**key.get_ref())) {
            return Err(document.unknown_key(unknown, KEYS));
        }
        let field = |name| {
            table
                .get_key_value(name)
                .ok_or_else(|| document.error(line, format!("`{name}` is missing")))
        };
        let text = |name| {
            field(name).and_then(|(key, value)| document.string(key, value)).map(str::to_owned)
        };
        let file = text("file")?;
        let function = text("function")?;
        let code = text("code")?;
        // The code of a trace is masked, and that of an older baseline is not.
        let name = LineKey { file, function, code: secrets::mask_source(&code).unwrap_or(code) };
        let rule = field("rule").and_then(|(key, value)| {
            rule_named(document.string(key, value)?).map_err(|why| document.error(value, why))
        })?;
        let ops = field("redundant-ops")
            .and_then(|(key, value)| document.quantity(key, value, quantity::count))?;
        // A merge may leave a line twice.
        let known = self.lines.entry((name, rule)).or_default();
        *known = known.max(ops);
        Ok(())
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "# The waste that `dltop check --baseline` lets pass. `--write-baseline` renews it."
        )?;
        writeln!(out, "dltop-baseline = {VERSION}")?;
        let memory = MEMORY_KEYS
            .iter()
            .filter_map(|(name, measure)| Some((name, self.memory.get(measure)?)));
        for (position, (name, value)) in memory.enumerate() {
            let heading = if position == 0 { "\n[memory]\n" } else { "" };
            writeln!(out, "{heading}{name} = {}", round_up(*value))?;
        }
        for ((LineKey { file, function, code }, rule), ops) in &self.lines {
            writeln!(out, "\n[[line]]")?;
            for (name, text) in
                [("file", &**file), ("function", function), ("code", code), ("rule", rule.name())]
            {
                writeln!(out, "{name} = {}", quoted(text))?;
            }
            writeln!(out, "redundant-ops = {}", round_up(*ops))?;
        }
        Ok(())
    }
}

/// Two decimals, and never less, so that a run passes its own baseline.
pub(crate) fn round_up(value: f64) -> f64 {
    let nearest = (value * 100.0).round() / 100.0;
    if nearest >= value { nearest } else { ((value * 100.0).round() + 1.0) / 100.0 }
}

fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            _ if character.is_control() => _ = write!(quoted, "\\u{:04X}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}
