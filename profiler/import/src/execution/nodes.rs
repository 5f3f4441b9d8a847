//! All the nodes of an execution trace, as a tree in the order in which they began.

use std::mem;

use foldhash::{HashMap, HashSet};

use super::call::Call;
use super::piece::NodePiece;
use super::schema::{Schema, bit};
use crate::error::Cause;
use crate::event::{Event, Kind};
use crate::json::{Collector, token};
use crate::names::Role;
use crate::texts::{NONE, StringTable};

#[derive(Default)]
pub(crate) struct Node {
    /// Ids increase as nodes begin. `last` is the highest id among this node and its descendants.
    pub(super) id: u64,
    pub(super) last: u64,
    pub(super) parent: u64,
    pub(super) link: u64,
    pub(super) sequence: Option<u64>,
    pub(super) thread: u16,
    pub(super) name: u32,
    pub(super) schema: u32,
    /// It is a call, and neither a named range nor a node of the backward graph.
    pub(super) is_function: bool,
    /// Only a node that is not inside an op keeps its call.
    pub(super) call: Option<Box<Call>>,
    pub(super) is_inside_op: bool,
    pub(super) is_backward: bool,
    /// It is, or is inside, code that can write tensors unseen.
    pub(super) may_write_unseen: bool,
    /// Autograd recorded it.
    pub(super) has_grad_fn: bool,
}

impl Node {
    /// The node's role, unless it is a dispatcher op.
    pub(super) fn role(&self, names: &StringTable) -> Option<Role> {
        (self.schema == NONE).then(|| Role::of_range(names.get(self.name), self.sequence))
    }
}

#[derive(Default)]
pub(crate) struct Nodes {
    pub(super) all: Vec<Node>,
    pub names: StringTable,
    /// Each is the JSON `[shape, type, strides, device]` of a tensor.
    pub layouts: StringTable,
    pub(super) schemas: HashMap<u32, Schema>,
    /// The ids after which nodes are missing, highest first.
    pub(super) gaps: Vec<u64>,
    max_id: u64,
    by_link: HashMap<u64, usize>,
    /// For each node that has not been read yet, its descendants that still have their calls.
    inside: HashMap<u64, Vec<usize>>,
}

impl Collector for Nodes {
    type Piece<'a> = NodePiece<'a>;

    fn take(&mut self, piece: NodePiece<'_>) -> Result<(), Cause> {
        let names: Vec<_> =
            piece.names.all.iter().map(|name| self.names.number(&token::text(name))).collect();
        let layout = |parts: &[&[u8]; 4]| {
            let [shape, kind, strides, device] = parts.map(String::from_utf8_lossy);
            let strides = if strides.is_empty() { "[]" } else { &strides };
            self.layouts.number(&format!("[{shape},{kind:?},{strides},{device:?}]"))
        };
        let layouts: Vec<_> = piece.layouts.all.iter().map(layout).collect();
        for node in piece.nodes {
            let Some(mut node) = node else {
                self.gaps.push(self.max_id);
                continue;
            };
            node.name = names[node.name as usize];
            node.schema = names[node.schema as usize];
            if let Some(call) = &mut node.call {
                let tensors = call.inputs.iter_mut().chain(&mut call.outputs);
                tensors.for_each(|tensor| tensor.layout = layouts[tensor.layout as usize]);
                // Past the limit, different shapes and names share a number.
                call.varies |= self.layouts.has_overflowed || self.names.has_overflowed;
            }
            self.add(node);
        }
        Ok(())
    }
}

impl Nodes {
    /// Adds a node. Nodes are written as they end, so its descendants are known: an op inherits
    /// their writes and their randomness, and their calls are dropped.
    fn add(&mut self, mut node: Node) {
        let mut inside = self.inside.remove(&node.id).unwrap_or_default();
        let role = node.role(&self.names);
        let is_range = role.is_some_and(|role| !node.is_function || role == Role::Backward);
        node.call.take_if(|call| is_range || role.is_some() && call.inputs.is_empty());
        if let Some(call) = &mut node.call {
            let parse = || Schema::parse(self.names.get(node.schema));
            let schema = *self.schemas.entry(node.schema).or_insert_with(parse);
            call.varies |= schema.varies(call.zeros, call.rounded);
            let mut written = HashSet::default();
            for index in inside.extract_if(.., |_| role.is_none()) {
                let Some(inner) = self.all[index].call.take() else { continue };
                let known = self.schemas[&self.all[index].schema];
                // Inner ops are given computed numbers, which are equal if the outer op's are.
                call.varies |= self.all[index].schema != NONE && known.varies(inner.zeros, 0);
                written.extend(inner.inputs.iter().filter(|it| it.is_written).map(|it| it.storage));
            }
            let writes = schema.writes(call.zeros);
            for input in &mut call.inputs {
                input.is_written =
                    writes & bit(input.position.into()) != 0 || written.contains(&input.storage);
            }
            inside.push(self.all.len());
        }
        let siblings = self.inside.entry(node.parent).or_default();
        if siblings.len() < inside.len() {
            mem::swap(siblings, &mut inside);
        }
        siblings.append(&mut inside);
        self.max_id = self.max_id.max(node.id);
        self.all.push(node);
    }

    /// Propagates each node's context from its ancestors, once all nodes have been read.
    pub fn finish(&mut self) {
        self.inside = HashMap::default();
        self.gaps.reverse();
        self.all.sort_by_key(|node| node.id);
        let parent_of = |all: &[Node], index: usize| {
            all[..index].binary_search_by_key(&all[index].parent, |node| node.id).ok()
        };
        for index in 0..self.all.len() {
            let parent = parent_of(&self.all, index).map(|parent| &self.all[parent]);
            let (is_inside_op, is_backward, may_write_unseen) = parent
                .map_or_else(Default::default, |it| {
                    (it.is_inside_op || it.schema != NONE, it.is_backward, it.may_write_unseen)
                });
            let node = &mut self.all[index];
            let role = node.role(&self.names);
            node.is_inside_op = is_inside_op;
            node.is_backward = is_backward || role == Some(Role::Backward);
            node.may_write_unseen = may_write_unseen
                || role.is_some_and(|role| role == Role::Compiled || node.call.is_some());
            if is_inside_op {
                node.call = None;
            }
        }
        // Autograd's sequence number increases after an op that it recorded.
        let mut next_sequence = HashMap::default();
        for index in (0..self.all.len()).rev() {
            let node = &mut self.all[index];
            if node.call.is_some()
                && !node.is_backward
                && let Some(sequence) = node.sequence
            {
                let next = next_sequence.insert(node.thread, sequence);
                node.has_grad_fn = next.is_some_and(|next| next > sequence);
                // Nothing shows whether the last call was recorded, so it is never a repeat.
                node.may_write_unseen |= next.is_none();
            }
            let last = node.last;
            if let Some(parent) = parent_of(&self.all, index) {
                self.all[parent].last = self.all[parent].last.max(last);
            }
        }
        self.index_by(|node| node.link);
    }

    fn index_by(&mut self, link: fn(&Node) -> u64) {
        self.by_link = self.all.iter().map(link).zip(0..).collect();
    }

    /// The position of the node for an op of a Kineto trace.
    pub fn find(&self, link: u64, name: &str) -> Option<usize> {
        let has_same_name = |&index: &usize| **self.names.get(self.all[index].name) == *name;
        self.by_link.get(&link).copied().filter(has_same_name)
    }

    pub fn ops(&self) -> u64 {
        self.all.iter().filter(|node| node.schema != NONE).count() as u64
    }

    /// Makes the nodes findable by their own ids, which are the links of [`Nodes::event`].
    pub fn index_by_node_id(&mut self) {
        self.index_by(|node| node.id);
        self.separate_steps();
    }

    /// A range that outlasts a step makes the trace nest all later steps in that step. So end each
    /// step where its thread's next step begins, and extend the last one to the latest end.
    fn separate_steps(&mut self) {
        let mut latest = HashMap::<u16, usize>::default();
        for index in 0..self.all.len() {
            let Node { id, thread, last, .. } = self.all[index];
            if let Some(Role::Step(_)) = self.all[index].role(&self.names)
                && let Some(before) = latest.insert(thread, index)
            {
                let reach = mem::replace(&mut self.all[before].last, id.saturating_sub(1));
                self.all[index].last = last.max(reach);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// A node as an event, with ids for its times. `None` for a root.
    pub fn event(&self, index: usize) -> Option<Event> {
        let &Node { id, last, sequence, thread, name, schema, .. } = &self.all[index];
        let kind = match schema {
            NONE if self.names.get(name).starts_with("[pytorch|profiler|") => return None,
            NONE => Kind::Annotation { link: id, sequence },
            _ => Kind::Operator { shapes: NONE, link: id, sequence },
        };
        let start = id.try_into().ok()?;
        let duration = last.saturating_sub(id).saturating_add(1);
        Some(Event { start, duration, thread: thread.into(), name, kind })
    }
}
