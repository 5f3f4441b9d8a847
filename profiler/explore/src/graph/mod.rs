//! A step's dataflow, folded: modules, functions and loops hold the sites that ran ops.

mod cut;
mod fold;
mod groups;
mod paths;

use dltop_analysis::{Place, StepTrace};
use dltop_trace::Phase;

pub use cut::{Cut, Item};

use crate::Mark;

/// The position of the node that holds all others.
pub const ROOT: usize = 0;

/// A step's dataflow. Views are left out: edges pass through them.
#[derive(Debug)]
#[non_exhaustive]
pub struct FoldedGraph {
    /// Its nodes, each after its parent.
    pub nodes: Vec<Node>,
    /// Each pair of a producer site and a site that reads it, sorted.
    pub edges: Vec<(usize, usize)>,
    sites: Vec<Option<usize>>,
}

/// What a [`Node`] stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A batch of sibling nodes that would be too many to draw side by side.
    #[default]
    Batch,
    /// A call of a function.
    Function,
    /// The passes of a loop.
    Loop,
    /// A module or a span, or several in a row that run the same ops.
    Module,
    /// A part of a step.
    Phase,
    /// The calls of one op at one call stack.
    Site,
}

/// Some ops of a step, which it names by their positions in [`StepTrace::ops`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Node {
    /// Identifies the node, here and in other steps of the process.
    pub key: u64,
    /// What it stands for.
    pub kind: Kind,
    /// Its name.
    pub title: String,
    /// Its line.
    pub place: Option<Place>,
    /// The position of its parent.
    pub parent: usize,
    /// The positions of its children, in the order in which they first ran.
    pub children: Vec<usize>,
    /// A site's calls.
    pub calls: Vec<usize>,
    /// Its first op.
    pub first: usize,
    /// Its last op, whose result stands for its own.
    pub last: usize,
    /// How often it ran in the step.
    pub times: usize,
    /// The number of its ops.
    pub ops: usize,
    /// Their time.
    pub duration_ns: u64,
    /// The size of their results.
    pub bytes: u64,
    /// How many of them have each [`Mark`].
    pub marked: [usize; 4],
}

impl Node {
    /// The marks on its ops, each with the number of ops that have it.
    pub fn marks(&self) -> impl Iterator<Item = (Mark, usize)> + use<> {
        Mark::ALL.into_iter().zip(self.marked).filter(|(_, count)| *count > 0)
    }
}

impl FoldedGraph {
    pub(crate) fn new(trace: &StepTrace, marks: &[Option<Mark>]) -> Self {
        let nodes = fold::fold(trace, marks);
        let mut sites = vec![None; trace.ops.len()];
        for (site, node) in nodes.iter().enumerate() {
            node.calls.iter().for_each(|&op| sites[op] = Some(site));
        }
        let mut edges = Vec::new();
        for (op, reader) in trace.ops.iter().zip(&sites) {
            let producers = op.inputs.iter().filter_map(|input| sites[input.from?]);
            edges.extend(producers.filter_map(|producer| Some((producer, (*reader)?))));
        }
        edges.sort_unstable();
        edges.dedup();
        Self { nodes, edges, sites }
    }

    /// The site of an op of this step. A view has none.
    pub fn site_of(&self, op: usize) -> Option<usize> {
        self.sites.get(op).copied().flatten()
    }

    /// A node and its ancestors, up to the root.
    pub fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&at| (at != ROOT).then(|| self.nodes[at].parent))
    }

    /// The node that has a key.
    pub fn find(&self, key: u64) -> Option<usize> {
        self.nodes.iter().position(|node| node.key == key)
    }

    fn phase(&self, node: usize, trace: &StepTrace) -> Phase {
        trace.ops[self.nodes[node].first].phase
    }
}
