//! The loops that a call stack is running.

use std::sync::Arc;

use dltop_loops::Loop;
use dltop_trace::{NameId, Owner, StackId};

use crate::stacks::Node;

/// A loop, as one path of calls reaches it.
#[derive(Clone, Copy, PartialEq)]
pub struct Level {
    pub depth: usize,
    pub caller: Option<StackId>,
    pub file: NameId,
    pub found: Loop,
}

/// The loops around the last of `nodes`, outermost first.
pub fn levels(nodes: &[Arc<Node>]) -> impl Iterator<Item = Level> {
    nodes.iter().enumerate().flat_map(|(depth, node)| {
        let (caller, file) = (node.caller, node.location.file);
        node.loops.iter().map(move |&found| Level { depth, caller, file, found })
    })
}

/// Those of them that are outside the framework.
pub fn own_levels(nodes: &[Arc<Node>]) -> impl Iterator<Item = Level> {
    levels(nodes).filter(|level| nodes[level.depth].location.owner != Owner::Framework)
}
