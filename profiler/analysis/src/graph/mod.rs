//! The dataflow of one interval of a run: a step, or what lies between steps.
//!
//! A [`Builder`] adds ops as they come. A graph is closed when its interval ends. It still
//! records the uses of its results until the next interval has ended too.

mod accumulators;
mod builder;
pub(crate) mod needs;
pub(crate) mod typical;

use std::cell::OnceCell;
use std::ops::Deref;

use dltop_trace::{ActivityId, OpId, StackId};

pub(crate) use crate::resolve::{Operand, SiteKey, Workspace};
pub(crate) use builder::Builder;

use crate::nesting::{Entries, Level};
use crate::resolve::ResolvedOp;
use crate::timeline::Part;
use crate::{Definitions, StepFigures};
use needs::Need;

/// A step, or what lies between two steps. Its ops are checked together.
#[derive(Clone, Default)]
pub(crate) struct StepInterval {
    pub part: Part,
    /// The loop of which it is a pass, and those around that.
    pub step_loops: Vec<Level>,
    pub activity: Option<ActivityId>,
    /// A stack inside that loop.
    pub stack: Option<StackId>,
    pub figures: StepFigures,
    pub peak_bytes: u64,
}

impl StepInterval {
    pub fn is_step(&self) -> bool {
        self.part != Part::OutsideSteps
    }
}

bitflags::bitflags! {
    /// How a result was used, besides what the edges of its graph show.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct UseFlags: u16 {
        /// It was handed out, or changed, in a way that no op shows.
        const ESCAPED = 1;
        /// It was read outside the framework.
        const READ_OUTSIDE = 1 << 1;
        /// An op of the next interval read it.
        const READ_LATER = 1 << 2;
        /// That op recorded a gradient for it.
        const CARRIES_A_GRAPH = 1 << 3;
        /// An op of the next interval wrote all of it anew.
        const REPLACED_LATER = 1 << 4;
        /// A backward pass ran through it.
        const DIFFERENTIATED = 1 << 5;
        /// It was stored as the gradient of a leaf.
        const GRADIENT = 1 << 6;
        /// It allocated memory of its own.
        const ALLOCATED = 1 << 7;
        /// It is a gradient, and the next interval added another to it.
        const ACCUMULATED_LATER = 1 << 8;
        /// It was the last to add to a gradient, which has been freed since.
        const FREED_GRADIENT = 1 << 9;

        const USED_ELSEWHERE =
            Self::ESCAPED.bits() | Self::READ_OUTSIDE.bits() | Self::READ_LATER.bits() | Self::ACCUMULATED_LATER.bits();
    }
}

/// A top-level op that is no view, with what its graph has learned of it.
#[derive(Clone)]
pub(crate) struct Node {
    /// Its `duration_ns` becomes the host's time without waits for a device, or that of a typical
    /// call if it stalled. On a GPU, `device::charge` later turns costs into those on the critical path.
    pub op: ResolvedOp,
    pub entries: Entries,
    /// The time of the backward ops that it caused.
    pub backward_ns: u64,
    /// How many of those are no views.
    pub backward_ops: u32,
    /// How much of the memory that it allocated is still in use.
    pub held_bytes: u64,
    /// When the last of it was freed.
    pub freed: Option<Freed>,
    pub uses: UseFlags,
    /// Where its result was detached from its graph.
    pub detached_at: Option<StackId>,
}

/// A moment, as the position of the next op to end: in a node's own graph, or in the one after.
#[derive(Clone, Copy)]
pub(crate) enum Freed {
    Before(u32),
    InTheNextBefore(u32),
}

impl Deref for Node {
    type Target = ResolvedOp;

    fn deref(&self) -> &ResolvedOp {
        &self.op
    }
}

impl Node {
    /// Whether a later op's write through `edge` replaces all that this op wrote. Of memory that
    /// it wrote in place, other ops may be replacing other parts.
    pub fn is_replaced_by(&self, edge: &Operand) -> bool {
        let covers = |own: &Operand| {
            (own.offset, &own.tensor.shape, &own.tensor.strides)
                == (edge.offset, &edge.tensor.shape, &edge.tensor.strides)
        };
        edge.is_replaced()
            && edge.tensor.elements >= self.elements()
            && self.inputs.iter().filter(|own| own.is_written()).all(covers)
    }

    /// Whether it works on single numbers only, which is not worth hoisting.
    pub fn is_trivial(&self) -> bool {
        let elements = self.elements();
        elements == 0 || elements == 1 && self.inputs.iter().all(|each| each.tensor.elements <= 1)
    }

    /// Whether something besides the ops of its graph has used its result, or still may.
    pub fn outlives(&self) -> bool {
        self.held_bytes > 0 || self.uses.intersects(UseFlags::USED_ELSEWHERE)
    }
}

/// The wait for a step's batch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wait {
    pub duration_ns: u64,
    pub stack: Option<StackId>,
    /// Whether workers make the batches, where that is known.
    pub has_workers: Option<bool>,
}

/// Memory that an op of an older graph had allocated was freed.
#[derive(Clone)]
pub(crate) struct Release {
    pub op: OpId,
    pub bytes: u64,
    /// The position of the next op to end.
    pub before: usize,
    /// Whether Python's collector freed it.
    pub is_collected: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    /// In the order of their ids.
    pub nodes: Vec<Node>,
    pub interval: StepInterval,
    /// Counts the intervals, from 1.
    pub number: u64,
    /// Whether the interval before it is a step of the same epoch.
    pub follows_a_step: bool,
    /// Whether the interval after it is a step of the same loop.
    pub precedes_a_step: bool,
    /// Whether code ran, here or in the next interval, that may have read results unseen.
    pub has_unseen_reads: bool,
    /// Whether compiled code or a CUDA graph ran in it.
    pub has_hidden_calls: bool,
    pub wait: Wait,
    pub released: Vec<Release>,
    /// The bytes freed during it that were allocated before the start of the trace.
    pub released_from_before: u64,
    /// The ops of older graphs whose results were read outside the framework during it.
    pub read_outside: Vec<OpId>,
    /// For each node, where its part of `reads` ends.
    read_ends: Vec<u32>,
    /// Every edge within the graph, sorted by the node that it reads.
    reads: Vec<EdgeIndex>,
    needs: OnceCell<Vec<Need>>,
}

/// One input of one node.
#[derive(Clone, Copy, Default)]
struct EdgeIndex {
    reader: u32,
    input: u32,
}

impl Graph {
    pub fn position(&self, op: OpId) -> Option<usize> {
        let first = self.nodes.first()?.id;
        let last = self.nodes.last()?.id;
        if !(first..=last).contains(&op) {
            return None;
        }
        // Ids rise by one at least, which bounds how far from the end an op can be.
        let start = (self.nodes.len() - 1).saturating_sub((last.0 - op.0) as usize);
        Some(start + self.nodes[start..].binary_search_by_key(&op, |node| node.id).ok()?)
    }

    /// The position and the edge of each use of a node's results, in order.
    pub fn readers(
        &self,
        position: usize,
    ) -> impl ExactSizeIterator<Item = (usize, &Operand)> + Clone {
        let start = position.checked_sub(1).map_or(0, |before| self.read_ends[before]);
        let reads = self.reads[start as usize..self.read_ends[position] as usize].iter();
        reads.map(|&EdgeIndex { reader, input }| {
            (reader as usize, &self.nodes[reader as usize].inputs[input as usize])
        })
    }

    /// How much of each node's result is needed. It is computed once, so ask only when the next
    /// interval has ended too.
    pub fn needs(&self, definitions: &Definitions) -> &[Need] {
        self.needs.get_or_init(|| needs::of(self, definitions))
    }

    /// Sorts the edges by their producers, with a counting sort.
    fn index_readers(&mut self) {
        let edges = || {
            self.nodes.iter().zip(0..).flat_map(|(node, reader)| {
                let inputs = node.inputs.iter().zip(0..);
                inputs.filter_map(move |(edge, input)| {
                    Some((edge.from?, EdgeIndex { reader, input }))
                })
            })
        };
        let mut next = vec![0_u32; self.nodes.len()];
        edges().for_each(|(from, _)| next[from] += 1);
        let mut total = 0;
        for count in &mut next {
            total += std::mem::replace(count, total);
        }
        let mut reads = vec![EdgeIndex::default(); total as usize];
        for (from, read) in edges() {
            reads[next[from] as usize] = read;
            next[from] += 1;
        }
        self.read_ends = next;
        self.reads = reads;
    }
}
