//! What each line of each file cost, and which lines it calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_analysis::Place;
use dltop_analysis::profile::Cost;
use dltop_trace::Owner;

use crate::{Branch, Tree};

/// A file that led to ops.
#[derive(Debug)]
#[non_exhaustive]
pub struct File {
    /// Its costliest line.
    pub place: Place,
    /// The time of the ops that it led to.
    pub total_ns: u64,
    /// Its lines that led to ops, by their numbers.
    pub lines: BTreeMap<u32, Line>,
}

/// A line that led to ops. A backward op counts at the line of its forward op.
#[derive(Debug)]
#[non_exhaustive]
pub struct Line {
    /// The line.
    pub place: Place,
    /// What all those ops cost.
    pub through: Cost,
    /// The ops that it called itself, each with its time, the longest first.
    pub ops: Vec<(Arc<str>, u64)>,
    /// The lines that it led to next, likewise.
    pub callees: Vec<(Place, u64)>,
}

pub(crate) fn files(by_stack: &Tree) -> Vec<File> {
    let branches = &by_stack.branches;
    let mut files = BTreeMap::<Arc<str>, File>::new();
    for branch in branches.iter().filter(|branch| !branch.is_op) {
        let Some(place) = &branch.place else { continue };
        let callers = || {
            let parent = |branch: &&Branch| (branch.parent > 0).then(|| &branches[branch.parent]);
            std::iter::successors(parent(&branch), parent).filter_map(|each| each.place.as_ref())
        };
        let new_file = || File { place: place.clone(), total_ns: 0, lines: BTreeMap::new() };
        let file = files.entry(place.file.clone()).or_insert_with(new_file);
        let line = file.lines.entry(place.line).or_insert_with(|| {
            let (through, ops, callees) = Default::default();
            Line { place: place.clone(), through, ops, callees }
        });
        // A recursive call has been counted at its outermost frame.
        if !callers().any(|caller| caller.file == place.file) {
            file.total_ns = file.total_ns.saturating_add(branch.cost.total_ns);
        }
        if !callers().any(|caller| caller.same_line(place)) {
            line.through.add(&branch.cost);
        }
        for child in branch.children.iter().map(|&at| &branches[at]) {
            let time = child.cost.total_ns;
            match &child.place {
                Some(callee) if !child.is_op && callee.same_line(place) => {}
                Some(callee) if !child.is_op => {
                    add(&mut line.callees, callee, time, Place::same_line);
                }
                _ => add(&mut line.ops, &child.label, time, Arc::eq),
            }
        }
    }
    let mut files: Vec<_> = files.into_values().collect();
    for file in &mut files {
        for line in file.lines.values_mut() {
            line.ops.sort_by_key(|(_, time)| Reverse(*time));
            line.callees.sort_by_key(|(_, time)| Reverse(*time));
        }
        if let Some(longest) = file.lines.values().max_by_key(|line| line.through.total_ns) {
            file.place = longest.place.clone();
        }
    }
    files.sort_by_key(|file| (file.place.owner != Owner::User, Reverse(file.total_ns)));
    files
}

fn add<T: Clone>(list: &mut Vec<(T, u64)>, item: &T, time: u64, is_same: fn(&T, &T) -> bool) {
    match list.iter_mut().find(|(known, _)| is_same(known, item)) {
        Some((_, sum)) => *sum = sum.saturating_add(time),
        None => list.push((item.clone(), time)),
    }
}
