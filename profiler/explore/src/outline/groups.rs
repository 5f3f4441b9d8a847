//! Parts a step's ops by the way that each has come.
//!
//! Nothing says at which frame a module was entered. So at each level an op goes by its next turn
//! in the code if all ops of that call of its next module do, and otherwise by the module.

use std::collections::hash_map::Entry;

use dltop_analysis::StepTrace;
use dltop_trace::Phase;
use foldhash::HashMap;

use super::Kind;
use super::paths::{Paths, Turn};
use crate::key;

/// Outside a loop, what runs again up to this often is drawn each time, so that edges lead onwards.
const MAX_UNROLLED: usize = 4;

/// Some ops that have come the same way.
pub(super) struct Group<'a> {
    pub turn: Turn<'a>,
    /// For modules that are alike, the name of the last.
    pub last_name: Option<&'a str>,
    pub ops: Vec<usize>,
    /// How many times it was entered.
    pub entries: usize,
    /// How many turns in the code, and how many modules, lie behind it.
    pub depth: (usize, usize),
}

pub(super) struct Folder<'a> {
    pub trace: &'a StepTrace,
    pub paths: Paths<'a>,
}

impl<'a> Folder<'a> {
    pub fn split(&self, group: &Group<'a>) -> Vec<Group<'a>> {
        let (turns, modules) = group.depth;
        let ways = |op: usize| {
            let path = self.paths.of(op);
            (path.code.get(turns), path.modules.get(modules).copied())
        };
        // For each call of a module, the turn that all its ops take. The backward pass leaves and
        // enters a module as it pleases, so there all calls count as one.
        let is_backward = self.trace.ops[group.ops[0]].phase == Phase::Backward;
        let (mut shared, mut calls) = (HashMap::default(), Vec::new());
        // For each module, the one op that it consists of.
        let mut only = HashMap::default();
        for (call, ops) in group.ops.chunk_by(|&a, &b| ways(a).1 == ways(b).1).enumerate() {
            let call = if is_backward { 0 } else { call };
            calls.extend(ops.iter().map(|_| call));
            for &at in ops {
                let (turn, Some(module)) = ways(at) else { break };
                let is_innermost = self.paths.of(at).modules.len() == modules + 1;
                agree(shared.entry((module, call)), turn.map(|turn| turn.key));
                agree(only.entry(module), is_innermost.then(|| &self.trace.ops[at].full_name));
            }
        }
        let mut calls = calls.into_iter();
        let parts = parts(&group.ops, |at| {
            let ((turn, module), call) = (ways(at), calls.next().unwrap_or_default());
            match (turn, module.map(|name| (name, (shared[&(name, call)], only[name])))) {
                (Some(&turn), None | Some((_, (Some(_), _)))) => (turn, (turns + 1, modules)),
                // A module of one op, such as a dropout, is often called from several lines.
                (_, Some((name, (_, only)))) if only.is_none() || is_number(name) => {
                    let turn = Turn { key: key(1, name), kind: Kind::Module, name, place: None };
                    (turn, (turns, modules + 1))
                }
                (_, module) => {
                    let op = &self.trace.ops[at];
                    // With no stack, nothing says that two calls are passes of a loop.
                    let is_in_the_model =
                        op.phase == Phase::Forward || op.forward_position.is_some();
                    let alone =
                        (op.stack.is_none() && is_in_the_model).then(|| at - self.trace.first);
                    let key = key(2, (self.site(at), module.map(|(name, _)| name), alone));
                    (Turn { key, kind: Kind::Site, name: "", place: None }, group.depth)
                }
            }
        });
        self.roll_up(parts, &group.ops)
    }

    /// Joins numbered modules in a row that run the same ops, as a model's layers do.
    fn roll_up(&self, parts: Vec<Group<'a>>, ops: &[usize]) -> Vec<Group<'a>> {
        let likeness = |part: &Group<'_>| {
            let sum = || part.ops.iter().fold(0, |sum: u64, &op| sum.wrapping_add(self.site(op)));
            (part.turn.kind == Kind::Module && is_number(part.turn.name)).then(sum)
        };
        let (mut rolled, mut last) = (Vec::<Group<'a>>::new(), None);
        for part in parts {
            let own = likeness(&part);
            match rolled.last_mut().filter(|_| own.is_some() && own == last) {
                Some(alike) => {
                    alike.last_name = Some(part.turn.name);
                    alike.ops.extend(part.ops);
                }
                None => rolled.push(part),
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

/// Keeps what all have said, until one says otherwise.
fn agree<K, T: Copy + PartialEq>(entry: Entry<'_, K, Option<T>>, said: Option<T>) {
    entry.or_insert(said).take_if(|agreed| Some(*agreed) != said);
}

/// Parts ops by the turn that each takes, in the order in which the turns are first taken.
pub(super) fn parts<'a>(
    ops: &[usize],
    mut way: impl FnMut(usize) -> (Turn<'a>, (usize, usize)),
) -> Vec<Group<'a>> {
    let (mut parts, mut positions, mut last) = (Vec::new(), HashMap::default(), None);
    for &op in ops {
        let (turn, depth) = way(op);
        let position = *positions.entry(turn.key).or_insert_with(|| {
            parts.push(Group { turn, last_name: None, ops: Vec::new(), entries: 0, depth });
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
        if !few(&part) || matches!(part.turn.kind, Kind::Loop | Kind::Site) {
            unrolled.push(part);
            continue;
        }
        for (run, number) in entries(&part.ops, ops).into_iter().zip(0..) {
            let turn = Turn { key: key(part.turn.key, number), ..part.turn };
            unrolled.push(Group { turn, ops: run.to_vec(), entries: 1, ..part });
        }
    }
    unrolled.sort_by_key(|part| part.ops[0]);
    unrolled
}

fn is_number(name: &str) -> bool {
    name.parse::<u64>().is_ok()
}
