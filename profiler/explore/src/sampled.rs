//! Samples of Python's stacks, arranged for the screens.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_analysis::profile::Cost;
use dltop_analysis::time::{self, Account, Entry, SampledStack};
use dltop_analysis::{Place, ProcessSummary};
use dltop_trace::{Sample, TimeKind};

use crate::{Bar, Branch, Flame, Tint, Tree};

/// A step's chart shows this many of a sample's frames, the innermost.
const FRAMES_IN_A_STEP: usize = 4;

/// The sampled time of some processes together.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Sampled {
    /// The steps after the warm-up: call stacks over what their time went to.
    pub steps: Tree,
    /// The same of the threads and the workers that have no steps.
    pub beside: Tree,
    /// The steps' innermost lines.
    pub by_line: Tree,
    /// The flame graph of `steps`, and below it that of `beside`.
    pub flame: Flame,
}

impl Sampled {
    /// `None` if no process has samples.
    pub(crate) fn of(processes: &[&ProcessSummary]) -> Option<Self> {
        let of_steps: Vec<_> = processes.iter().filter_map(|process| process.time()).collect();
        let steps = Account::sum(&of_steps).unwrap_or_default();
        // In a process with no steps, all its time is that of its one step.
        let others = processes.iter().filter(|it| it.steps > 0 || it.role.is_worker());
        let beside = Account::sum(others.map(|it| &*it.beside_steps)).unwrap_or_default();
        if steps.entries.is_empty() && beside.entries.is_empty() {
            return None;
        }
        let (by_line, steps, beside) = (by_line(&steps), by_stack(&steps), by_stack(&beside));
        let (mut flame, mut lower) = (Flame::of(&steps), Flame::of(&beside));
        let bars = lower.rows.iter_mut().flat_map(|row| &mut row.bars);
        bars.for_each(|bar| bar.item = bar.item.map(|item| item + steps.branches.len()));
        for (flame, heading) in [(&mut flame, "steps"), (&mut lower, "other threads and workers")] {
            flame.rows.iter_mut().take(1).for_each(|row| row.heading = Some(heading.to_owned()));
        }
        flame.length_ns = flame.length_ns.max(lower.length_ns);
        flame.rows.append(&mut lower.rows);
        Some(Self { steps, beside, by_line, flame })
    }

    /// The branch of a bar in the flame graph, and whether it is of the steps.
    pub fn branch(&self, item: usize) -> (&Branch, bool) {
        match item.checked_sub(self.steps.branches.len()) {
            Some(item) => (&self.beside.branches[item], false),
            None => (&self.steps.branches[item], true),
        }
    }
}

fn by_stack(account: &Account) -> Tree {
    let mut tree = Tree::default();
    for entry in &account.entries {
        let frame = entry.stack.frames.iter().fold(0, |parent, place| {
            let branch = tree.line(parent, place);
            tree.branches[branch].label = frame_label(place);
            branch
        });
        let label = leaf_label(entry.kind, entry.what(), &entry.stack);
        let place = entry.stack.line().cloned();
        let kind = Some(entry.kind);
        let leaf = tree.child(frame, label.clone(), || Branch {
            label,
            place,
            kind,
            is_op: true,
            ..Branch::default()
        });
        tree.branches[leaf].cost.add(&cost(entry));
    }
    tree.sum_up();
    tree.order();
    tree
}

fn by_line(account: &Account) -> Tree {
    let mut tree = Tree::default();
    for line in account.lines() {
        let branch = tree.line(0, line.place);
        let branch = &mut tree.branches[branch];
        line.entries.iter().for_each(|entry| branch.cost.add(&cost(entry)));
        branch.note = format!("{:<12}{}", line.parts()[0].0, branch.note).into();
    }
    for entry in account.entries.iter().filter(|entry| entry.stack.line().is_none()) {
        let branch = tree.heading(0, "(no line)");
        tree.branches[branch].cost.add(&cost(entry));
    }
    tree.sum_up();
    tree
}

/// The lanes of one step's samples: for each thread, what it did over its innermost frames.
pub(crate) fn lanes(samples: &[(Sample, Arc<SampledStack>)]) -> Vec<(String, Vec<Vec<Bar>>)> {
    let mut threads = BTreeMap::<_, Vec<Vec<Bar>>>::new();
    for (sample, stack) in samples {
        let rows =
            threads.entry((sample.thread.is_none(), sample.thread, sample.os_thread)).or_default();
        let frames = &stack.frames[stack.frames.len().saturating_sub(FRAMES_IN_A_STEP)..];
        let what = (time::what(sample.kind, sample.state).into(), Tint::Time(sample.kind));
        let frames = frames.iter().map(|place| (frame_label(place), Tint::Group));
        let callee = stack.callee_name().map(|name| (name.replace('`', "").into(), Tint::Group));
        let mut goes_on = true;
        for (depth, (label, tint)) in [what].into_iter().chain(frames).chain(callee).enumerate() {
            rows.resize_with(rows.len().max(depth + 1), Vec::new);
            let (start_ns, length_ns) = (sample.start.0, sample.duration_ns);
            match rows[depth]
                .last_mut()
                .filter(|it| goes_on && it.end_ns() == start_ns && it.label == label)
            {
                Some(last) => last.length_ns = last.length_ns.saturating_add(length_ns),
                None => {
                    goes_on = false;
                    rows[depth].push(Bar { start_ns, length_ns, label, tint, item: None });
                }
            }
        }
    }
    let lane = |((_, thread, os_thread), rows): ((bool, Option<dltop_trace::ThreadId>, u32), _)| {
        match thread {
            Some(thread) => (format!("thread {} outside ops, sampled", thread.0), rows),
            None => (format!("Python thread {os_thread}, sampled"), rows),
        }
    };
    threads.into_iter().map(lane).collect()
}

fn frame_label(place: &Place) -> Arc<str> {
    format!("{} {place}", place.function.as_deref().unwrap_or_default()).trim_start().into()
}

fn leaf_label(kind: TimeKind, what: &str, stack: &SampledStack) -> Arc<str> {
    match stack.callee_name().filter(|_| matches!(kind, TimeKind::Python | TimeKind::Other)) {
        Some(callee) => format!("{what}: {}", callee.replace('`', "")).into(),
        None => what.into(),
    }
}

/// Its calls are samples.
fn cost(entry: &Entry) -> Cost {
    let mut cost = Cost::default();
    (cost.calls, cost.self_ns, cost.total_ns) =
        (entry.samples, entry.time_ns as u64, entry.time_ns as u64);
    cost
}
