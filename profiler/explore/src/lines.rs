//! What each line of each file cost, and which lines it calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_analysis::Place;
use dltop_analysis::profile::Cost;
use dltop_trace::Owner;

use crate::{Branch, Sampled, Tree};

/// A file that led to ops.
#[derive(Debug)]
#[non_exhaustive]
pub struct File {
    /// Its costliest line.
    pub place: Place,
    /// The time of the ops that it led to.
    pub total_ns: u64,
    /// The sampled time of the steps that it led to.
    pub in_steps_ns: u64,
    /// Its lines that led to ops or samples, by their numbers.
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
    /// The same for the sampled time of the steps, whose `ops` are kinds of time. A backward pass
    /// counts at the line that starts it.
    pub in_steps: Option<Box<Line>>,
    /// And for that of other threads and of workers.
    pub beside_steps: Option<Box<Line>>,
}

impl Line {
    fn new(place: &Place) -> Self {
        let (through, ops, callees, in_steps, beside_steps) = Default::default();
        Self { place: place.clone(), through, ops, callees, in_steps, beside_steps }
    }

    /// The lines that it has led to, by its ops or in samples.
    pub fn all_callees(&self) -> Vec<(Place, u64)> {
        let sampled = [&self.in_steps, &self.beside_steps].into_iter().flatten();
        let mut all = Vec::<(Place, u64)>::new();
        for callee in sampled.flat_map(|line| &line.callees).chain(&self.callees) {
            if all.iter().all(|(known, _)| !known.same_line(&callee.0)) {
                all.push(callee.clone());
            }
        }
        all
    }
}

pub(crate) fn files(by_stack: &Tree) -> Vec<File> {
    let branches = &by_stack.branches;
    let mut files = BTreeMap::<Arc<str>, File>::new();
    for branch in branches.iter().skip(1).filter(|branch| !branch.is_op) {
        let Some(place) = &branch.place else { continue };
        let callers = || {
            let parent = |branch: &&Branch| (branch.parent > 0).then(|| &branches[branch.parent]);
            std::iter::successors(parent(&branch), parent).filter_map(|each| each.place.as_ref())
        };
        let new_file =
            || File { place: place.clone(), total_ns: 0, in_steps_ns: 0, lines: BTreeMap::new() };
        let file = files.entry(place.file.clone()).or_insert_with(new_file);
        let line = file.lines.entry(place.line).or_insert_with(|| Line::new(place));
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

/// Adds the lines that samples have met, and puts the steps' costliest first.
pub(crate) fn add_samples(all: &mut Vec<File>, sampled: &Sampled) {
    for (tree, is_of_steps) in [(&sampled.steps, true), (&sampled.beside, false)] {
        for File { place, total_ns, lines, .. } in files(tree) {
            let at =
                all.iter().position(|known| known.place.file == place.file).unwrap_or(all.len());
            if at == all.len() {
                all.push(File {
                    place: place.clone(),
                    total_ns: 0,
                    in_steps_ns: 0,
                    lines: BTreeMap::new(),
                });
            }
            let file = &mut all[at];
            if is_of_steps {
                (file.place, file.in_steps_ns) = (place, total_ns);
            }
            for (number, line) in lines {
                let known = file.lines.entry(number).or_insert_with(|| Line::new(&line.place));
                let slot = if is_of_steps { &mut known.in_steps } else { &mut known.beside_steps };
                *slot = Some(line.into());
            }
        }
    }
    all.sort_by_key(|file| (file.place.owner != Owner::User, Reverse(file.in_steps_ns)));
}

fn add<T: Clone>(list: &mut Vec<(T, u64)>, item: &T, time: u64, is_same: fn(&T, &T) -> bool) {
    match list.iter_mut().find(|(known, _)| is_same(known, item)) {
        Some((_, sum)) => *sum = sum.saturating_add(time),
        None => list.push((item.clone(), time)),
    }
}
