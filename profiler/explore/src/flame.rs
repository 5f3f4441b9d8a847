//! Bars in rows: a flame chart of one step, or a flame graph of a run.

use std::sync::Arc;

use dltop_analysis::profile::Cost;
use dltop_trace::{Phase, TimeKind};

use crate::{Mark, Tree};

/// Bars in rows, each beneath the bar that holds it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Flame {
    /// The rows, from the top. None is empty.
    pub rows: Vec<Row>,
    /// Where the last bar ends.
    pub length_ns: u64,
}

/// One row of a [`Flame`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Row {
    /// The thread or stream that begins with this row, if one does.
    pub heading: Option<String>,
    /// Its bars, in order.
    pub bars: Vec<Bar>,
}

/// An interval of time with a name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bar {
    /// Where it starts.
    pub start_ns: u64,
    /// Its length.
    pub length_ns: u64,
    /// Its name.
    pub label: Arc<str>,
    /// What kind of thing it is.
    pub tint: Tint,
    /// In a step, the position of its op or its first op. In a run, that of its branch.
    pub item: Option<usize>,
}

/// What kind of thing a [`Bar`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tint {
    /// A module, a frame or a range.
    Group,
    /// Work in a part of a step.
    Work(Phase),
    /// An op that stands out.
    Marked(Mark),
    /// An op inside a marked op.
    Within(Mark),
    /// Sampled time of one kind.
    Time(TimeKind),
    /// A wait, or an exchange with other ranks.
    Waiting,
}

impl Bar {
    /// Where it ends.
    pub fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.length_ns)
    }
}

impl Row {
    /// The position of the bar at a moment, or else of the nearest.
    pub fn nearest(&self, moment_ns: u64) -> usize {
        let after = self.bars.partition_point(|bar| bar.start_ns <= moment_ns);
        let distance = |&at: &usize| {
            let bar = &self.bars[at];
            bar.start_ns.saturating_sub(moment_ns).max(moment_ns.saturating_sub(bar.end_ns()))
        };
        (after.saturating_sub(1)..self.bars.len().min(after + 1)).min_by_key(distance).unwrap_or(0)
    }
}

impl Flame {
    /// Where kernels were timed, a bar is as long as those, and not as their launches.
    pub(crate) fn of(tree: &Tree) -> Self {
        let is_on_device = tree.whole().device_ns > 0;
        let length = |cost: &Cost| if is_on_device { cost.device_ns } else { cost.total_ns };
        let mut flame = Self { rows: Vec::new(), length_ns: length(tree.whole()) };
        let mut level = if flame.length_ns > 0 { vec![(0, 0)] } else { Vec::new() };
        while !level.is_empty() {
            let (mut bars, mut below) = (Vec::new(), Vec::new());
            for (position, start_ns) in level {
                let branch = &tree.branches[position];
                let is_most = |some: u64| some * 2 > branch.cost.calls;
                let tint = match branch.phase {
                    _ if let Some(kind) = branch.kind => Tint::Time(kind),
                    _ if branch.is_op && is_most(branch.cost.cache_hits) => {
                        Tint::Marked(Mark::CacheHit)
                    }
                    _ if branch.is_op && is_most(branch.cost.repeats) => Tint::Marked(Mark::Repeat),
                    Some(phase) if branch.is_op || branch.parent == 0 => Tint::Work(phase),
                    None if branch.is_op => Tint::Work(Phase::Forward),
                    _ => Tint::Group,
                };
                let function = branch.place.as_ref().and_then(|place| place.function.as_deref());
                let is_frame = branch.phase.is_some() && branch.parent > 0 && !branch.is_op;
                let label = match function {
                    Some(function) if is_frame => format!("{function} {}", branch.label).into(),
                    _ => branch.label.clone(),
                };
                let length_ns = length(&branch.cost);
                bars.push(Bar { start_ns, length_ns, label, tint, item: Some(position) });
                branch.children.iter().fold(start_ns, |start_ns, &child| {
                    if !is_on_device || tree.branches[child].cost.device_ns > 0 {
                        below.push((child, start_ns));
                    }
                    start_ns.saturating_add(length(&tree.branches[child].cost))
                });
            }
            flame.rows.push(Row { heading: None, bars });
            level = below;
        }
        flame
    }
}

/// What to call a part of a step.
pub fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Backward => "backward",
        Phase::Optimizer => "optimiser",
        Phase::Input => "input",
        _ => "forward",
    }
}
