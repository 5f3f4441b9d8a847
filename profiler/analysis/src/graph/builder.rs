//! Builds graphs from a process's events.

use std::mem;

use dltop_trace::{
    Escape, EscapeKind, Free, Heap, MarkKind, OpFlags, OpId, Phase, RangeKind, StackId,
    TensorFlags, ThreadId,
};

use super::accumulators::Accumulators;
use super::typical::TypicalTimes;
use super::{Freed, Graph, Node, Release, StepInterval, UseFlags};
use crate::nesting::{Entries, Threads};
use crate::resolve::{BlockOwner, Context, Event, MemoryChange, MemoryEvent, ResolvedOp};

/// An interval with more ops than this is closed in parts.
const MAX_NODES: usize = 1 << 17;
/// A view that takes longer than this has stalled.
const VIEW_NS: u64 = 20_000;

#[derive(Clone, Default)]
pub(crate) struct Builder {
    current: Graph,
    /// The last graph that was closed.
    previous: Option<Graph>,
    closed: u64,
    ended_an_epoch: bool,
    threads: Threads,
    accumulators: Accumulators,
    typical_times: TypicalTimes,
    /// The thread of the last op, and of the last one of the model.
    last_thread: ThreadId,
    model_thread: Option<ThreadId>,
}

impl Builder {
    /// Takes in any event but an op: see [`Builder::add_op`].
    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        match event {
            &Event::Memory(&MemoryEvent {
                change: MemoryChange::Free(free, owner),
                is_collected,
                ..
            }) if free.to != Heap::Borrowed => {
                self.release(free, owner, is_collected);
            }
            &Event::Escape(&Escape { producer, kind }) => {
                if self.node(producer).is_none() && self.current.read_outside.len() < MAX_NODES {
                    self.current.read_outside.push(producer);
                }
                self.note(
                    producer,
                    if kind == EscapeKind::Read {
                        UseFlags::READ_OUTSIDE
                    } else {
                        UseFlags::ESCAPED
                    },
                );
            }
            Event::LoopEntry(entry) => self.threads.enter_anew(entry, &context.definitions),
            Event::Range(range)
                if range.kind == RangeKind::Input && self.runs_the_model(range.thread) =>
            {
                let wait = &mut self.current.wait;
                wait.duration_ns = wait.duration_ns.saturating_add(range.duration_ns);
            }
            Event::Range(range) if range.kind == RangeKind::Compiled => {
                self.current.has_hidden_calls = true;
            }
            Event::Mark(mark) => match mark.kind {
                MarkKind::GraphReplay => self.current.has_hidden_calls = true,
                MarkKind::Fetch | MarkKind::FetchFromWorkers
                    if self.runs_the_model(mark.thread) =>
                {
                    self.current.wait.stack = mark.stack;
                    self.current.wait.has_workers = Some(mark.kind == MarkKind::FetchFromWorkers);
                }
                MarkKind::UnseenReads => self.current.has_unseen_reads = true,
                _ => {}
            },
            _ => {}
        }
    }

    pub fn is_full(&self) -> bool {
        self.current.nodes.len() >= MAX_NODES
    }

    /// Notes where the thread of the last op has gone since.
    pub fn follow(&mut self, stack: StackId, context: &Context) {
        self.threads.follow(self.last_thread, stack, context);
    }

    /// Closes the graph under way. Gives it, and the one before it, which will learn no more.
    pub fn close(&mut self, interval: StepInterval) -> (&mut Graph, Option<Graph>) {
        self.closed += 1;
        self.accumulators.end_interval();
        self.threads.forget_all_except(&[Some(self.last_thread), self.model_thread]);
        let mut graph = Graph { interval, number: self.closed, ..mem::take(&mut self.current) };
        graph.index_readers();
        let mut before = self.previous.take();
        if let Some(before) = &mut before {
            let (old, new) = (&before.interval, &graph.interval);
            graph.follows_a_step = old.is_step() && new.is_step() && old.activity == new.activity;
            before.precedes_a_step = graph.follows_a_step;
            graph.follows_a_step &= !mem::take(&mut self.ended_an_epoch);
            before.has_unseen_reads |= graph.has_unseen_reads;
            self.current.nodes.reserve(graph.nodes.len());
        }
        (self.previous.insert(graph), before)
    }

    /// Forgets the ops that came before a gap, but not who holds memory. Gives the last graph, and
    /// one with no ops for what has become of older results since.
    pub fn forget(&mut self) -> (Option<Graph>, Graph) {
        let Graph { released, read_outside, .. } = mem::take(&mut self.current);
        self.threads.leave_all();
        self.closed += 1;
        (
            self.previous.take(),
            Graph { released, read_outside, number: self.closed, ..Graph::default() },
        )
    }

    /// Notes that results of the last graph may be read by ops that no graph has.
    pub fn note_unseen_reads(&mut self) {
        if let Some(previous) = &mut self.previous {
            previous.has_unseen_reads = true;
        }
    }

    /// Takes the last graph that was closed for no step after all.
    pub fn withdraw_last(&mut self) {
        if let Some(previous) = &mut self.previous {
            previous.interval =
                StepInterval { figures: previous.interval.figures, ..StepInterval::default() };
        }
    }

    /// Notes an interval with no op, such as the fetch that finds a loader empty and ends an epoch.
    pub fn skip_idle_interval(&mut self) {
        self.ended_an_epoch |= mem::take(&mut self.current.wait).duration_ns > 0;
    }

    fn release(&mut self, free: Free, owner: BlockOwner, is_collected: bool) {
        let owner = match owner {
            BlockOwner::Op(owner) => owner,
            BlockOwner::BeforeTheTrace => {
                let bytes = &mut self.current.released_from_before;
                return *bytes = bytes.saturating_add(free.bytes);
            }
            BlockOwner::Nobody => return,
        };
        for writer in self.accumulators.last_writers(owner) {
            self.note(writer, UseFlags::FREED_GRADIENT);
        }
        let next = self.current.nodes.len() as u32;
        let is_current = self.current.nodes.first().is_some_and(|first| first.id <= owner);
        if let Some(node) = self.node(owner) {
            node.held_bytes = node.held_bytes.saturating_sub(free.bytes);
            if node.held_bytes == 0 {
                node.freed = Some(if is_current {
                    Freed::Before(next)
                } else {
                    Freed::InTheNextBefore(next)
                });
            }
        } else if self.current.released.len() < MAX_NODES {
            let before = self.current.nodes.len();
            self.current.released.push(Release {
                op: owner,
                bytes: free.bytes,
                before,
                is_collected,
            });
        }
    }

    fn runs_the_model(&self, thread: ThreadId) -> bool {
        self.model_thread.is_none_or(|model| model == thread)
    }

    fn node(&mut self, op: OpId) -> Option<&mut Node> {
        let mut graphs = [Some(&mut self.current), self.previous.as_mut()].into_iter().flatten();
        graphs.find_map(|graph| graph.position(op).map(|position| &mut graph.nodes[position]))
    }

    fn note(&mut self, op: OpId, uses: UseFlags) {
        if let Some(node) = self.node(op) {
            node.uses |= uses;
        }
    }

    /// Returns the time that the rules will charge for the op, unless it gets no node.
    pub fn add_op(&mut self, op: &ResolvedOp, context: &Context) -> Option<u64> {
        self.last_thread = op.thread;
        if op.phase == Phase::Forward {
            self.model_thread = Some(op.thread);
        }
        let entries = match op.stack {
            // A backward op has the stack of its forward op, not of the code that is running.
            Some(stack) if op.phase != Phase::Backward => {
                self.threads.follow(op.thread, stack, context)
            }
            _ => Entries::default(),
        };
        if let Some(forward) = self.differentiated_by(op) {
            forward.uses |= UseFlags::DIFFERENTIATED;
        }
        if op.is_view() {
            self.add_view(op, context);
            return None;
        }
        if self.current.nodes.last().is_some_and(|last| last.id >= op.id) {
            op.inputs.iter().for_each(|input| self.note(input.producer, UseFlags::ESCAPED));
            return None;
        }

        let held_bytes = op.memory.held_bytes;
        let mut uses = UseFlags::empty();
        uses.set(UseFlags::GRADIENT, stores_gradient(op));
        uses.set(UseFlags::ALLOCATED, held_bytes > 0);
        let mut node = Node {
            op: op.clone(),
            entries,
            backward_ns: 0,
            backward_ops: 0,
            freed: None,
            held_bytes,
            uses,
            detached_at: None,
        };
        for input in &mut node.op.inputs {
            input.from = self.current.position(input.producer);
        }
        if stores_gradient(op)
            && let Some(gradient) = op.inputs.iter().find(|input| input.is_written())
        {
            self.accumulators.add(gradient.producer, op.id);
        }
        if let Some(wait_ns) = op.wait_ns {
            // A cost of nothing could not be scaled.
            node.op.duration_ns = (op.duration_ns - wait_ns).max(1);
        }
        node.op.duration_ns = self.typical_times.of(&node);
        if let Some(forward) = self.differentiated_by(&node) {
            forward.backward_ns = forward.backward_ns.saturating_add(node.duration_ns);
            forward.backward_ops = forward.backward_ops.saturating_add(1);
        }
        if let Some(previous) = &mut self.previous {
            note_later_uses(previous, &node);
        }
        let duration_ns = node.duration_ns;
        self.current.nodes.push(node);
        Some(duration_ns)
    }

    /// A view gets no node. It only tells what becomes of its inputs.
    fn add_view(&mut self, view: &ResolvedOp, context: &Context) {
        if let Some(forward) = self.differentiated_by(view) {
            forward.backward_ns = forward.backward_ns.saturating_add(view.duration_ns.min(VIEW_NS));
        }
        if let Some(input) = view.inputs.first()
            && input.flags.contains(TensorFlags::REQUIRES_GRAD)
            && view.phase != Phase::Backward
            && context.definitions.op(view.name) == dltop_frameworks::ops::DETACH
            && let Some(node) = self.node(input.producer)
        {
            node.detached_at = view.stack;
        }
        let mut uses = UseFlags::empty();
        uses.set(UseFlags::GRADIENT, stores_gradient(view));
        uses.set(UseFlags::READ_OUTSIDE, view.flags.contains(OpFlags::OPAQUE));
        if !uses.is_empty() {
            view.inputs.iter().for_each(|input| self.note(input.producer, uses));
        }
    }

    /// The node whose gradient an op computes.
    fn differentiated_by(&mut self, op: &ResolvedOp) -> Option<&mut Node> {
        if op.is_formula() { self.node(op.forward?) } else { None }
    }
}

/// No forward op stands behind the storing of a leaf's gradient.
fn stores_gradient(op: &ResolvedOp) -> bool {
    op.is_formula() && op.forward.is_none()
}

fn note_later_uses(earlier: &mut Graph, reader: &Node) {
    for edge in reader.inputs.iter().filter(|edge| edge.from.is_none()) {
        let Some(position) = earlier.position(edge.producer) else { continue };
        let producer = &mut earlier.nodes[position];
        let is_replaced = producer.is_replaced_by(edge);
        producer.uses |= match reader.uses.contains(UseFlags::GRADIENT) && edge.is_written() {
            _ if is_replaced => UseFlags::REPLACED_LATER,
            true => UseFlags::ACCUMULATED_LATER,
            false => UseFlags::READ_LATER,
        };
        if edge.flags.contains(TensorFlags::REQUIRES_GRAD)
            && reader.needs_gradient()
            && producer.phase == Phase::Forward
        {
            producer.uses |= UseFlags::CARRIES_A_GRAPH;
        }
    }
}
