//! Makes the nodes of a folded graph from nested groups of ops: names them, counts and sums them.

use std::mem;

use dltop_analysis::{Place, StepTrace};
use dltop_trace::Phase;

use super::groups::{Depth, Group, Grouper, partition, unroll};
use super::paths::{Paths, Segment};
use super::{Kind, Node, ROOT};
use crate::{Mark, key};

/// More children than this are split into batches.
const MAX_CHILDREN: usize = 40;
const BATCHES: usize = 12;

/// A node with its children, before it has a position.
struct Draft {
    node: Node,
    children: Vec<Draft>,
    /// How many passes of its parent its call count implies, or 0 if it implies none.
    passes: usize,
}

pub(super) fn fold(trace: &StepTrace, marks: &[Option<Mark>]) -> Vec<Node> {
    let ops: Vec<_> = trace.own().filter(|&at| !trace.ops[at].is_view()).collect();
    let grouper = Grouper { trace, paths: Paths::new(trace, &ops) };
    let phases =
        partition(&ops, |op| (grouper.paths.of(op).code[0], Depth { code: 1, modules: 0 }));
    let mut children = Vec::new();
    for phase in unroll(phases, &ops) {
        // The forward pass is what people came for, so it starts unfolded.
        if trace.ops[phase.ops[0]].phase == Phase::Forward {
            let (entry, is_repeated) = (phase.segment.key, phase.entries > 1);
            for mut child in grouper.children(phase, is_repeated) {
                child.node.key = key(entry, child.node.key);
                children.push(child);
            }
        } else {
            // The backward pass jumps between modules, so a module that it enters again stays one box.
            children.push(grouper.draft(phase, true));
        }
    }
    children.sort_by_key(|child| child.node.first);
    let node = Node { title: "step".to_owned(), kind: Kind::Phase, times: 1, ..Node::default() };
    let mut nodes = Vec::new();
    place(Draft { node, children: in_batches(children), passes: 1 }, ROOT, &mut nodes);
    sum_up(&mut nodes, trace, marks);
    nodes
}

impl<'a> Grouper<'a> {
    fn draft(&self, group: Group<'a>, is_repeated: bool) -> Draft {
        let (key, entries, first) = (group.segment.key, group.entries, group.ops[0]);
        let mut chain = vec![(group.segment, group.last_name)];
        let mut inside = self.descend(group, &mut chain);
        let is_rolled =
            chain.iter().any(|(segment, last)| segment.kind == Kind::Loop || last.is_some());
        let (kind, mut title, place) = name(&chain);
        let mut node = Node { key, kind, first, place: place.cloned(), ..Node::default() };
        let (mut children, phase) = (Vec::new(), self.trace.ops[first].phase);
        let passes = if kind == Kind::Site {
            let op = &self.trace.ops[first];
            let modules = &self.paths.of(first).modules[inside.depth.modules..];
            title = [title.as_str(), &modules.join(".")].join(".").trim_matches('.').to_owned();
            title = [&title, op.short_name()].join(if title.is_empty() { "" } else { ": " });
            node.times = inside.ops.len();
            node.place = op.place().cloned();
            node.calls = mem::take(&mut inside.ops);
            // One forward op may have several backward ones at a site.
            let mut forward: Vec<_> =
                node.calls.iter().filter_map(|&at| self.trace.ops[at].forward_position).collect();
            forward.dedup();
            if phase == Phase::Backward { forward.len() } else { node.times }
        } else {
            children = self.children(inside, is_repeated || is_rolled || entries > 1);
            let entries = if phase == Phase::Forward { entries } else { 1 };
            node.times = times(&children).max(entries);
            if is_rolled && node.times.is_multiple_of(entries) {
                entries * usize::from(phase == Phase::Forward)
            } else {
                node.times
            }
        };
        Draft { node: Node { title, ..node }, children: in_batches(children), passes }
    }

    /// Follows a group for as long as its ops stay together, and adds the segments to `chain`.
    fn descend(
        &self,
        mut group: Group<'a>,
        chain: &mut Vec<(Segment<'a>, Option<&'a str>)>,
    ) -> Group<'a> {
        while group.segment.kind != Kind::Site {
            let Ok([only]) = <[_; 1]>::try_from(self.split(&group)) else { break };
            // A phase with a single site keeps a box of its own.
            if only.segment.kind == Kind::Site && chain[0].0.kind == Kind::Phase {
                break;
            }
            chain.push((only.segment, only.last_name));
            group = only;
        }
        group
    }

    fn children(&self, group: Group<'a>, is_repeated: bool) -> Vec<Draft> {
        let parts = self.split(&group);
        let parts = if is_repeated { parts } else { unroll(parts, &group.ops) };
        parts.into_iter().map(|part| self.draft(part, is_repeated)).collect()
    }
}

/// What to call a node that stands for a chain of segments: by its modules, its loop or its function.
fn name<'a>(chain: &[(Segment<'a>, Option<&'a str>)]) -> (Kind, String, Option<&'a Place>) {
    let of = |kind| chain.iter().filter(move |(segment, _)| segment.kind == kind);
    let module = |(segment, last): &(Segment<'_>, Option<&str>)| match last {
        Some(last) => format!("{}-{last}", segment.name),
        None => segment.name.to_owned(),
    };
    let modules = of(Kind::Module).map(module).collect::<Vec<_>>().join(".");
    let kind = chain.iter().map(|(segment, _)| segment.kind).max().unwrap_or_default();
    let named = of(kind).next_back().map(|(segment, _)| segment);
    let place = named.and_then(|segment| segment.place);
    let title = match (kind, named, place) {
        (Kind::Loop, _, Some(place)) => format!("loop at {place}"),
        (Kind::Function, Some(segment), _) => format!("{}()", segment.name),
        (Kind::Phase, Some(segment), _) => segment.name.to_owned(),
        _ => modules,
    };
    (kind, title, place.or(chain.iter().rev().find_map(|(segment, _)| segment.place)))
}

/// How often a group ran: as often as most of its children did.
fn times(children: &[Draft]) -> usize {
    let mut counts: Vec<_> =
        children.iter().map(|child| child.passes).filter(|&it| it > 0).collect();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts.chunk_by(usize::eq).max_by_key(|equal| equal.len()).map_or(1, |equal| equal[0])
}

fn in_batches(children: Vec<Draft>) -> Vec<Draft> {
    if children.len() <= MAX_CHILDREN {
        return children;
    }
    let (length, mut rest) = (children.len().div_ceil(BATCHES).max(BATCHES), children.into_iter());
    let batch = |number: usize| {
        let members: Vec<_> = rest.by_ref().take(length).collect();
        let (first, last) = (&members.first()?.node, &members.last()?.node);
        let end = |node: &Node, is_first| match node.title.split_once(" … ") {
            Some((start, end)) => if is_first { start } else { end }.to_owned(),
            None => node.title.clone(),
        };
        let title = format!("{} … {}", end(first, true), end(last, false));
        let (key, times, first) = (key(3, number), times(&members), first.first);
        let node = Node { key, title, times, first, ..Node::default() };
        Some(Draft { node, children: in_batches(members), passes: times })
    };
    (0..).map_while(batch).collect()
}

fn place(draft: Draft, parent: usize, nodes: &mut Vec<Node>) {
    let position = nodes.len();
    let key = nodes.get_mut(parent).map_or(0, |parent| {
        parent.children.push(position);
        key(parent.key, draft.node.key)
    });
    nodes.push(Node { key, parent, ..draft.node });
    draft.children.into_iter().for_each(|child| place(child, position, nodes));
}

fn sum_up(nodes: &mut [Node], trace: &StepTrace, marks: &[Option<Mark>]) {
    nodes[ROOT].first = nodes.get(1).map_or(0, |first| first.first);
    for position in (1..nodes.len()).rev() {
        let (before, [node, ..]) = nodes.split_at_mut(position) else { continue };
        for &at in &node.calls {
            let op = &trace.ops[at];
            node.ops += 1;
            node.last = at;
            node.duration_ns =
                node.duration_ns.saturating_add(op.duration_ns.saturating_sub(op.nested_ns));
            node.bytes = node.bytes.saturating_add(op.bytes());
            if let Some(mark) = marks[at] {
                node.marked[mark as usize] += 1;
            }
        }
        node.place = node.place.take().or_else(|| trace.ops[node.first].place().cloned());
        let parent = &mut before[node.parent];
        parent.ops += node.ops;
        parent.last = parent.last.max(node.last);
        parent.duration_ns = parent.duration_ns.saturating_add(node.duration_ns);
        parent.bytes = parent.bytes.saturating_add(node.bytes);
        parent.marked.iter_mut().zip(node.marked).for_each(|(sum, marked)| *sum += marked);
    }
}
