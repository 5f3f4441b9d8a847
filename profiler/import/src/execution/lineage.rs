//! Follows the calls of an execution trace in order, and hands out what each read and made.

use dltop_trace::{Escape, Identity, Recent, ValueId};

use super::nodes::Nodes;
use super::values::{Flow, REMEMBERED, Values};
use crate::names::Role;

pub(crate) struct Lineage {
    pub nodes: Nodes,
    next_node: usize,
    values: Values,
    computations: Recent<Identity, ValueId>,
    /// The calls that have been followed and not asked for, as threads end in another order.
    ready: Recent<usize, Flow>,
}

impl Lineage {
    pub fn new(nodes: Nodes) -> Self {
        let (computations, ready) = (Recent::new(REMEMBERED), Recent::new(1 << 12));
        Self { nodes, next_node: 0, values: Values::default(), computations, ready }
    }

    /// Follows every call up to this one, whether or not it is ever asked for.
    pub fn flow(&mut self, link: u64, name: &str) -> Option<Flow> {
        let wanted = self.nodes.find(link, name)?;
        while self.next_node <= wanted {
            self.follow(self.next_node);
            self.next_node += 1;
        }
        let flow = self.ready.get(wanted).map(std::mem::take);
        self.ready.remove(wanted);
        flow
    }

    /// What has become of results since this was last asked.
    pub fn escapes(&mut self) -> Vec<Escape> {
        std::mem::take(&mut self.values.escapes)
    }

    fn follow(&mut self, index: usize) {
        let call = self.nodes.all[index].call.take();
        let (node, values) = (&self.nodes.all[index], &mut self.values);
        let mut is_cut_off = node.role(&self.nodes.names) == Some(Role::Compiled);
        while self.nodes.gaps.pop_if(|gap| *gap < node.id).is_some() {
            is_cut_off = true;
        }
        values.reach(node, is_cut_off, &mut self.computations);
        if let Some(call) = call {
            let flow =
                values.call(node, &call, self.nodes.schemas[&node.schema], &mut self.computations);
            self.ready.insert(index, flow);
        }
    }
}
