//! One step, ready to be looked at.

use dltop_analysis::{Finding, StepTrace};
use dltop_trace::OpFlags;
use foldhash::HashMap;

use crate::{Flame, FoldedGraph, Mark, lanes};

/// One step, or an interval between steps. It names ops by their positions in [`StepTrace::ops`].
#[derive(Debug)]
#[non_exhaustive]
pub struct StepView {
    /// Its ops.
    pub trace: StepTrace,
    /// Why each stands out, if it does.
    pub marks: Vec<Option<Mark>>,
    /// Its ops in time.
    pub flame: Flame,
    /// Its dataflow.
    pub graph: FoldedGraph,
    readers: Vec<Vec<usize>>,
    backward: HashMap<usize, Vec<usize>>,
}

impl StepView {
    /// Arranges a step of the process that has these findings.
    pub fn new(trace: StepTrace, findings: &[Finding]) -> Self {
        let marks: Vec<_> = trace.ops.iter().map(|op| Mark::of(op, findings)).collect();
        let mut readers = vec![Vec::new(); trace.ops.len()];
        let mut backward = HashMap::<_, Vec<_>>::default();
        for (at, op) in trace.ops.iter().enumerate().filter(|(_, op)| !op.is_view()) {
            for producer in op.inputs.iter().filter_map(|input| input.from) {
                if readers[producer].last() != Some(&at) {
                    readers[producer].push(at);
                }
            }
            if let Some(forward) = op.forward_position {
                backward.entry(forward).or_default().push(at);
            }
        }
        let (flame, graph) = (lanes::flame(&trace, &marks), FoldedGraph::new(&trace, &marks));
        Self { trace, marks, flame, graph, readers, backward }
    }

    /// The ops that read an op's results.
    pub fn readers(&self, op: usize) -> &[usize] {
        &self.readers[op]
    }

    /// The ops that compute the gradients of a forward op, or the forward op of a backward one.
    pub fn counterparts(&self, op: usize) -> &[usize] {
        self.backward.get(&op).map_or(self.trace.ops[op].forward_position.as_slice(), Vec::as_slice)
    }

    /// The earliest op that computed what this one did: in this step, or else in the one before.
    pub fn original(&self, op: usize) -> Option<usize> {
        let (ops, first) = (&self.trace.ops, self.trace.first.min(op));
        let is_equal = |&at: &usize| ops[at].value == ops[op].value && !ops[at].is_view();
        if ops[op].repeats() { (first..op).chain(0..first).find(is_equal) } else { None }
    }

    /// The op in whose pass a fused one ran.
    pub fn fused_into(&self, op: usize) -> Option<usize> {
        let mut chain = std::iter::successors(Some(op), |&at| self.readers[at].first().copied());
        chain.find(|&at| !self.trace.ops[at].flags.contains(OpFlags::FUSED)).filter(|&at| at != op)
    }

    /// The ops of this step that a finding of its process is about.
    pub fn ops_of(&self, finding: &Finding) -> Vec<usize> {
        let is_at_a_site = |&at: &usize| {
            let op = &self.trace.ops[at];
            !op.is_view() && op.is_at_a_site_of(finding)
        };
        self.trace.own().filter(is_at_a_site).collect()
    }
}
