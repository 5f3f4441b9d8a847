//! Groups a step's ops by their paths.
//!
//! A trace does not say at which frame a module was entered. So at each level an op is grouped by its
//! next function or loop if all ops of that module call share it, and otherwise by the module.

use std::collections::hash_map::Entry;

use dltop_analysis::StepTrace;
use dltop_trace::Phase;
use foldhash::HashMap;

use super::Kind;
use super::paths::{Paths, Segment};
use crate::key;

/// Outside a loop, a group that is entered up to this often is drawn once for each entry, so that
/// edges point forwards.
const MAX_UNROLLED: usize = 4;

/// Some ops whose paths begin alike.
pub(super) struct Group<'a> {
    pub segment: Segment<'a>,
    /// For a row of modules that run the same ops, the name of the last.
    pub last_name: Option<&'a str>,
    pub ops: Vec<usize>,
    /// How many times it was entered.
    pub entries: usize,
    pub depth: Depth,
}

/// How much of its ops' paths a group has used up.
#[derive(Clone, Copy)]
pub(super) struct Depth {
    pub code: usize,
    pub modules: usize,
}

pub(super) struct Grouper<'a> {
    pub trace: &'a StepTrace,
    pub paths: Paths<'a>,
}

impl<'a> Grouper<'a> {
    pub fn split(&self, group: &Group<'a>) -> Vec<Group<'a>> {
        let Depth { code, modules } = group.depth;
        let next_segments = |op: usize| {
            let path = self.paths.of(op);
            (path.code.get(code), path.modules.get(modules).copied())
        };
        // For each call of a module, the segment that all its ops share. The backward pass leaves and
        // enters a module at any time, so there all calls count as one.
        let is_backward = self.trace.ops[group.ops[0]].phase == Phase::Backward;
        let (mut shared, mut calls) = (HashMap::default(), Vec::new());
        // For each module, the one op that it consists of.
        let mut only = HashMap::default();
        for (call, ops) in
            group.ops.chunk_by(|&a, &b| next_segments(a).1 == next_segments(b).1).enumerate()
        {
            let call = if is_backward { 0 } else { call };
            calls.extend(ops.iter().map(|_| call));
            for &at in ops {
                let (segment, Some(module)) = next_segments(at) else { break };
                let is_innermost = self.paths.of(at).modules.len() == modules + 1;
                agree(shared.entry((module, call)), segment.map(|segment| segment.key));
                agree(only.entry(module), is_innermost.then(|| &self.trace.ops[at].full_name));
            }
        }
        let mut calls = calls.into_iter();
        let parts = partition(&group.ops, |at| {
            let ((segment, module), call) = (next_segments(at), calls.next().unwrap_or_default());
            match (segment, module.map(|name| (name, (shared[&(name, call)], only[name])))) {
                (Some(&segment), None | Some((_, (Some(_), _)))) => {
                    (segment, Depth { code: code + 1, modules })
                }
                // A module of one op, such as a dropout, is often called from several lines.
                (_, Some((name, (_, only)))) if only.is_none() || is_number(name) => {
                    let segment =
                        Segment { key: key(1, name), kind: Kind::Module, name, place: None };
                    (segment, Depth { code, modules: modules + 1 })
                }
                (_, module) => {
                    let op = &self.trace.ops[at];
                    // With no stack, nothing says that two calls are passes of a loop.
                    let is_in_the_model =
                        op.phase == Phase::Forward || op.forward_position.is_some();
                    let alone =
                        (op.stack.is_none() && is_in_the_model).then(|| at - self.trace.first);
                    let key = key(2, (self.site(at), module.map(|(name, _)| name), alone));
                    (Segment { key, kind: Kind::Site, name: "", place: None }, group.depth)
                }
            }
        });
        self.roll_up(parts, &group.ops)
    }

    /// Joins numbered modules in a row that run the same ops, as a model's layers do.
    fn roll_up(&self, parts: Vec<Group<'a>>, ops: &[usize]) -> Vec<Group<'a>> {
        let signature = |part: &Group<'_>| {
            let sum = || part.ops.iter().fold(0, |sum: u64, &op| sum.wrapping_add(self.site(op)));
            (part.segment.kind == Kind::Module && is_number(part.segment.name)).then(sum)
        };
        let (mut rolled, mut last) = (Vec::<Group<'a>>::new(), None);
        for part in parts {
            let own = signature(&part);
            match rolled.last_mut() {
                Some(alike) if own.is_some() && own == last => {
                    alike.last_name = Some(part.segment.name);
                    alike.ops.extend(part.ops);
                }
                _ => rolled.push(part),
            }
            last = own;
        }
        for part in rolled.iter_mut().filter(|part| part.last_name.is_some()) {
            part.ops.sort_unstable();
            part.entries = entries(&part.ops, ops).len();
        }
        rolled
    }

    fn site(&self, op: usize) -> u64 {
        let op = &self.trace.ops[op];
        key(0, (op.stack, &op.full_name))
    }
}

/// Keeps the value while every call gives the same one, and `None` once two differ.
fn agree<K, T: Copy + PartialEq>(entry: Entry<'_, K, Option<T>>, value: Option<T>) {
    entry.or_insert(value).take_if(|agreed| Some(*agreed) != value);
}

/// Groups ops by their next segment, in the order in which the segments first appear.
pub(super) fn partition<'a>(
    ops: &[usize],
    mut segment_of: impl FnMut(usize) -> (Segment<'a>, Depth),
) -> Vec<Group<'a>> {
    let (mut parts, mut positions, mut last) = (Vec::new(), HashMap::default(), None);
    for &op in ops {
        let (segment, depth) = segment_of(op);
        let position = *positions.entry(segment.key).or_insert_with(|| {
            parts.push(Group { segment, last_name: None, ops: Vec::new(), entries: 0, depth });
            parts.len() - 1
        });
        parts[position].ops.push(op);
        parts[position].entries += usize::from(last.replace(position) != Some(position));
    }
    parts
}

/// The unbroken runs that `some` has among `all`.
fn entries<'a>(some: &'a [usize], all: &[usize]) -> Vec<&'a [usize]> {
    some.chunk_by(|a, b| all.binary_search(a).is_ok_and(|at| all.get(at + 1) == Some(b))).collect()
}

pub(super) fn unroll<'a>(parts: Vec<Group<'a>>, ops: &[usize]) -> Vec<Group<'a>> {
    let few = |part: &Group<'_>| (2..=MAX_UNROLLED).contains(&part.entries);
    let mut unrolled = Vec::new();
    for part in parts {
        if !few(&part) || matches!(part.segment.kind, Kind::Loop | Kind::Site) {
            unrolled.push(part);
            continue;
        }
        for (run, number) in entries(&part.ops, ops).into_iter().zip(0..) {
            let segment = Segment { key: key(part.segment.key, number), ..part.segment };
            unrolled.push(Group { segment, ops: run.to_vec(), entries: 1, ..part });
        }
    }
    unrolled.sort_by_key(|part| part.ops[0]);
    unrolled
}

fn is_number(name: &str) -> bool {
    name.parse::<u64>().is_ok()
}
