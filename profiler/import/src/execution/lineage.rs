//! Follows the calls of an execution trace in order, and works out what each read and made.

use dltop_trace::{Escape, GenerationalMap, Identity, ValueId};

use super::nodes::Nodes;
use super::values::{MAX_REMEMBERED, ResolvedCall, Values};
use crate::names::Role;

pub(crate) struct Lineage {
    pub nodes: Nodes,
    next_node: usize,
    values: Values,
    computations: GenerationalMap<Identity, ValueId>,
    /// Calls that are resolved but not yet requested. Across threads, ops end in a different order.
    ready: GenerationalMap<usize, ResolvedCall>,
}

impl Lineage {
    pub fn new(nodes: Nodes) -> Self {
        let computations = GenerationalMap::new(MAX_REMEMBERED);
        let ready = GenerationalMap::new(1 << 12);
        Self { nodes, next_node: 0, values: Values::default(), computations, ready }
    }

    /// Resolves a call, after every earlier one, whether or not those are ever requested.
    pub fn resolve(&mut self, link: u64, name: &str) -> Option<ResolvedCall> {
        let wanted = self.nodes.find(link, name)?;
        while self.next_node <= wanted {
            self.follow(self.next_node);
            self.next_node += 1;
        }
        let resolved = self.ready.get(wanted).map(std::mem::take);
        self.ready.remove(wanted);
        resolved
    }

    /// Takes the escapes that were found since the last call.
    pub fn escapes(&mut self) -> Vec<Escape> {
        std::mem::take(&mut self.values.escapes)
    }

    fn follow(&mut self, index: usize) {
        let call = self.nodes.all[index].call.take();
        let (node, values) = (&self.nodes.all[index], &mut self.values);
        let mut follows_gap = node.role(&self.nodes.names) == Some(Role::Compiled);
        while self.nodes.gaps.pop_if(|gap| *gap < node.id).is_some() {
            follows_gap = true;
        }
        values.invalidate_before(node, follows_gap, &mut self.computations);
        if let Some(call) = call {
            let resolved =
                values.call(node, &call, self.nodes.schemas[&node.schema], &mut self.computations);
            self.ready.insert(index, resolved);
        }
    }
}
