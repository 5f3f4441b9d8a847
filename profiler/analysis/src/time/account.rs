//! The time of some steps, by kind and by stack.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{Owner, SampleFlags, ThreadState, TimeKind};
use foldhash::HashMap;

use super::kinds::{self, KINDS};
use super::tally::{Key, Rows, Sum};
use crate::{Definitions, Place};

/// Python's time at a call is the overhead of its ops, if those take at least this share of it.
const MIN_OPS_OF_DISPATCH: f64 = 0.25;
/// Shares are shown only from this effective number of samples on.
const MIN_SAMPLES: f64 = 12.0;

/// A sample's frames.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SampledStack {
    /// Those outside the framework, outermost first. Decorators are passed over.
    pub frames: Vec<Place>,
    /// The frame of the framework's that the last of those has called.
    pub callee: Option<Place>,
    /// The innermost frame, if that is the framework's.
    pub innermost: Option<Place>,
    /// The innermost line of the user's own that a `DataLoader` has called.
    pub(crate) in_dataset: Option<Place>,
}

impl SampledStack {
    /// The innermost line outside the framework.
    pub fn line(&self) -> Option<&Place> {
        self.frames.last()
    }

    /// The innermost line of the user's own code.
    pub fn user_line(&self) -> Option<&Place> {
        self.frames.iter().rfind(|frame| frame.owner == Owner::User)
    }

    /// The source of its line, from the start of the expression that runs.
    pub(crate) fn expression(&self) -> Option<&str> {
        self.line().and_then(|at| at.text()?.get(at.column.checked_sub(1)? as usize..))
    }

    /// The function of the framework's that was called, with its module: `json.dumps`.
    pub fn callee_name(&self) -> Option<String> {
        let callee = self.callee.as_ref()?;
        if callee.file.starts_with("<frozen importlib") {
            return Some("an import".to_owned());
        }
        let path = callee.file.trim_end_matches(".py").trim_end_matches("/__init__");
        let module = match path.rsplit_once("-packages/") {
            Some((_, within)) => within.split('/').next(),
            None => path.rsplit('/').next(),
        };
        let function = callee.function.as_deref()?;
        Some(match module.filter(|module| !module.starts_with('<')) {
            Some(module) => format!("`{function}` of {module}"),
            None => format!("`{function}`"),
        })
    }
}

/// Whether a frame is in the code of torch's `DataLoader`.
pub(crate) fn is_the_loaders(frame: &Place) -> bool {
    frame.file.contains("/torch/utils/data/")
}

/// The time at one stack, of one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Where.
    pub stack: Arc<SampledStack>,
    /// What it went to.
    pub kind: TimeKind,
    /// Whether the thread ran or waited.
    pub state: ThreadState,
    /// More about it.
    pub flags: SampleFlags,
    /// Whether it is Python's overhead on ops: calling modules, and reading arguments.
    pub is_dispatch: bool,
    /// How long.
    pub time_ns: f64,
    /// The samples that this rests on.
    pub samples: u64,
    /// The sum of its samples' weights, and that of their squares.
    weights: [f64; 2],
    /// The first and the last step that it was seen in.
    pub(crate) steps: [u64; 2],
}

impl Entry {
    /// How many samples of equal weight some entries are worth. One long sample outweighs many short ones.
    pub(crate) fn effective_samples<'a>(entries: impl IntoIterator<Item = &'a Self>) -> f64 {
        let add =
            |[sum, squares]: [f64; 2], it: &Self| [sum + it.weights[0], squares + it.weights[1]];
        let [sum, squares] = entries.into_iter().fold([0.0; 2], add);
        sum * sum / squares.max(1.0)
    }

    /// Whether it is in a native call without the GIL, at a line that no window has seen run an op.
    pub(crate) fn is_native(&self) -> bool {
        (self.kind, self.state) == (TimeKind::Python, ThreadState::Running)
            && !self.flags.contains(SampleFlags::HOLDS_GIL)
            && self.stack.callee.is_none()
    }

    fn is_an_unseen_op(&self) -> bool {
        self.is_native()
            && !self.flags.contains(SampleFlags::CAPTURED)
            && self.stack.expression().is_some_and(dltop_frameworks::ops::calls_torch)
    }

    /// Its kind or its state, for people.
    pub fn what(&self) -> &'static str {
        kinds::what(self.kind, self.state)
    }
}

/// Where the time of some steps went. Its entries add up to that time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Account {
    /// The time on the clock, less the probe's own.
    pub wall_ns: f64,
    /// The part of it that lay between steps, as a checkpoint after an epoch does.
    pub between_ns: f64,
    /// The steps.
    pub steps: u64,
    /// The longest first.
    pub entries: Vec<Entry>,
    /// The slowest of the steps.
    pub slowest: Option<Box<SlowestStep>>,
    /// How often state was saved.
    pub(crate) saves: u64,
}

/// The slowest step of an [`Account`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SlowestStep {
    /// Its index.
    pub index: u64,
    /// Its own account.
    pub time: Account,
}

/// The time at one line.
#[derive(Debug)]
#[non_exhaustive]
pub struct LineTime<'a> {
    /// The line.
    pub place: &'a Place,
    /// How long.
    pub time_ns: f64,
    /// Its entries, the longest first.
    pub entries: Vec<&'a Entry>,
}

impl<'a> LineTime<'a> {
    /// Groups entries, the longest first, by the line that `line` gives for each.
    pub fn group(
        entries: impl IntoIterator<Item = &'a Entry>,
        line: impl Fn(&'a SampledStack) -> Option<&'a Place>,
    ) -> Vec<Self> {
        let mut lines = BTreeMap::new();
        for entry in entries {
            let Some(place) = line(&entry.stack) else { continue };
            let new = || Self { place, time_ns: 0.0, entries: Vec::new() };
            let line = lines.entry((place.line, &place.file)).or_insert_with(new);
            line.time_ns += entry.time_ns;
            line.entries.push(entry);
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        lines.sort_by(|a, b| b.time_ns.total_cmp(&a.time_ns));
        lines
    }

    /// What its time went to, the longest first.
    pub fn parts(&self) -> Vec<(&'static str, f64)> {
        let mut parts = BTreeMap::<_, f64>::new();
        self.entries.iter().for_each(|it| *parts.entry(it.what()).or_default() += it.time_ns);
        let mut parts: Vec<_> = parts.into_iter().collect();
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        parts
    }
}

/// What the slowest step spent at a line, beside what a usual one does.
#[derive(Debug)]
#[non_exhaustive]
pub struct Excess<'a> {
    /// The line, if it has one.
    pub place: Option<&'a Place>,
    /// What the time went to.
    pub what: &'static str,
    /// In the slowest step.
    pub slowest_ns: f64,
    /// The mean of the others.
    pub usual_ns: f64,
}

impl Account {
    /// Scales the samples to the time on the clock. The probe works as ops start and end, so its own
    /// time comes off theirs. A loader's many small ops take their part by their number.
    pub(super) fn of(sum: &Sum, definitions: &Definitions) -> Option<Self> {
        let is_in_op = |key: &Key| key.flags.contains(SampleFlags::IN_OP);
        let sampled_ns = Some(sum.rows.sum_ns(|_| true) as f64).filter(|&it| it > 0.0)?;
        let wall_ns = sum.wall_ns.saturating_sub(sum.overhead_ns) as f64;
        let is_input = |key: &Key| key.kind == TimeKind::Input;
        let share =
            |is_counted: &dyn Fn(&Key) -> bool| sum.rows.sum_ns(is_counted) as f64 / sampled_ns;
        let [in_input, in_ops] = [share(&is_input), share(&|key| is_in_op(key) && !is_input(key))];
        let of_wall = |time_ns: u64| time_ns as f64 / sum.wall_ns.max(1) as f64;
        let of_input = of_wall(sum.input_overhead_ns).min(in_input * 0.9);
        let of_ops =
            of_wall(sum.overhead_ns.saturating_sub(sum.input_overhead_ns)).min(in_ops * 0.9);
        let scale = wall_ns / sampled_ns / (1.0 - of_input - of_ops);
        let left = |key: &Key| match key {
            _ if is_input(key) => 1.0 - of_input / in_input,
            _ if is_in_op(key) => 1.0 - of_ops / in_ops,
            _ => 1.0,
        };
        let mut rows: Vec<_> = sum.rows.0.iter().collect();
        rows.sort_by_key(|(key, _)| key.order());
        let entries = rows.into_iter().map(|(key, row)| Entry {
            stack: definitions.sampled_stack(key.stack),
            kind: if KINDS.contains(&key.kind) { key.kind } else { TimeKind::Other },
            state: key.state,
            flags: key.flags,
            is_dispatch: false,
            time_ns: row.time_ns as f64 * scale * left(key),
            samples: row.samples,
            weights: [row.time_ns as f64, row.variance],
            steps: row.steps,
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|a, b| b.time_ns.total_cmp(&a.time_ns));
        for entry in entries.iter_mut().filter(|entry| entry.is_an_unseen_op()) {
            (entry.kind, entry.flags) = (TimeKind::Ops, entry.flags | SampleFlags::IN_OP);
        }
        mark_dispatch(&mut entries);
        let &Sum { between_ns, steps, saves, .. } = sum;
        Some(Self { wall_ns, between_ns: between_ns as f64, steps, entries, slowest: None, saves })
    }

    /// Samples as they are, for one step.
    pub(super) fn of_rows(rows: &Rows, definitions: &Definitions) -> Self {
        let sum =
            Sum { rows: rows.clone(), wall_ns: rows.sum_ns(|_| true), steps: 1, ..Sum::default() };
        Self::of(&sum, definitions).unwrap_or_default()
    }

    /// Several as one, if there are any. It has no slowest step.
    pub fn sum<'a>(accounts: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut all = Self::default();
        for account in accounts {
            all.wall_ns += account.wall_ns;
            all.between_ns += account.between_ns;
            all.steps = all.steps.saturating_add(account.steps);
            all.entries.extend_from_slice(&account.entries);
        }
        all.entries.sort_by(|a, b| b.time_ns.total_cmp(&a.time_ns));
        (!all.entries.is_empty()).then_some(all)
    }

    /// The number of samples that it rests on, or of equal ones that are worth as much.
    pub fn samples(&self) -> u64 {
        let taken: u64 = self.entries.iter().map(|entry| entry.samples).sum();
        taken.min(Entry::effective_samples(&self.entries).round() as u64)
    }

    /// Whether it has samples enough for its shares to mean anything.
    pub fn is_telling(&self) -> bool {
        Entry::effective_samples(&self.entries) >= MIN_SAMPLES
    }

    /// Whether a tenth of its ops' time or more is in code that a compiler wrote.
    pub fn runs_compiled_code(&self) -> bool {
        let compiled_ns = self.time_ns(|entry| entry.flags.contains(SampleFlags::COMPILED));
        compiled_ns * 10.0 > self.time_ns(|entry| entry.kind == TimeKind::Ops)
    }

    /// What share of it a time is.
    pub fn share(&self, time_ns: f64) -> f64 {
        (time_ns / self.wall_ns.max(1.0)).min(1.0)
    }

    /// A time for each of its steps.
    pub fn per_step(&self, time_ns: f64) -> f64 {
        time_ns / self.steps.max(1) as f64
    }

    /// The time of some of its entries.
    pub fn time_ns(&self, is_wanted: impl Fn(&Entry) -> bool) -> f64 {
        self.entries.iter().filter(|entry| is_wanted(entry)).fold(0.0, |sum, it| sum + it.time_ns)
    }

    /// The time of each kind.
    pub fn kinds(&self) -> [(TimeKind, f64); KINDS.len()] {
        KINDS.map(|kind| (kind, self.time_ns(|entry| entry.kind == kind)))
    }

    /// Its innermost lines outside the framework, the longest first.
    pub fn lines(&self) -> Vec<LineTime<'_>> {
        LineTime::group(&self.entries, SampledStack::line)
    }

    /// What its slowest step did, with the greatest excess over a usual step first.
    pub fn excess(&self) -> Vec<Excess<'_>> {
        let Some(slowest) = &self.slowest else { return Vec::new() };
        fn key(entry: &Entry) -> (Option<(u32, &str)>, &'static str) {
            (entry.stack.line().map(|at| (at.line, &*at.file)), entry.what())
        }
        let mut rows = BTreeMap::new();
        for entry in &slowest.time.entries {
            let (place, what) = (entry.stack.line(), entry.what());
            let new = Excess { place, what, slowest_ns: 0.0, usual_ns: 0.0 };
            rows.entry(key(entry)).or_insert(new).slowest_ns += entry.time_ns;
        }
        for entry in &self.entries {
            rows.entry(key(entry)).and_modify(|row| row.usual_ns += entry.time_ns);
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        for row in &mut rows {
            row.usual_ns = (row.usual_ns - row.slowest_ns).max(0.0)
                / self.steps.saturating_sub(1).max(1) as f64;
        }
        rows.sort_by(|a, b| (b.slowest_ns - b.usual_ns).total_cmp(&(a.slowest_ns - a.usual_ns)));
        rows
    }
}

/// Marks Python's time at each call that leads to ops, unless those are short beside it.
fn mark_dispatch(entries: &mut [Entry]) {
    let is_python =
        |entry: &Entry| entry.kind == TimeKind::Python && entry.state != ThreadState::WaitingForGil;
    let call = |at: &Place| (Arc::as_ptr(&at.file).addr(), at.line, at.column, at.end_column);
    let mut calls = HashMap::<_, [f64; 2]>::default();
    for entry in &*entries {
        if entry.flags.contains(SampleFlags::IN_OP) {
            for frame in &entry.stack.frames {
                calls.entry(call(frame)).or_default()[0] += entry.time_ns;
            }
        } else if let Some(line) = entry.stack.line().filter(|_| is_python(entry)) {
            calls.entry(call(line)).or_default()[1] += entry.time_ns;
        }
    }
    for entry in entries.iter_mut().filter(|entry| is_python(entry)) {
        let times = entry.stack.line().and_then(|line| calls.get(&call(line)));
        let calls_a_module_or_an_optimiser = entry.stack.callee.as_ref().is_some_and(|callee| {
            callee.function.as_deref() == Some("_wrapped_call_impl")
                || callee.file.contains("/torch/optim/")
        });
        let formats = matches!(
            entry.stack.callee.as_ref().and_then(|callee| callee.function.as_deref()),
            Some("__repr__" | "__format__")
        );
        entry.is_dispatch = calls_a_module_or_an_optimiser
            || !formats && times.is_some_and(|[ops, python]| *ops >= python * MIN_OPS_OF_DISPATCH);
    }
}
