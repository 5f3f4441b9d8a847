//! Builds graphs from a process's events.

use std::mem;

use dltop_trace::{
    Cast, Escape, EscapeKind, Heap, Input, MarkKind, Op, OpFlags, OpId, Phase, Plan, RangeKind,
    Record, Scalars, Sees, StackId, TensorFlags, ThreadId,
};
use foldhash::HashMap;

use super::blocks::Blocks;
use super::device_times::DeviceTimes;
use super::typical::TypicalTimes;
use super::{Edge, Fate, Graph, Node, Release, Stretch};
use crate::definitions::Definitions;
use crate::nesting::{Entries, MOST_THREADS, Threads, keep_threads};

/// A stretch with more ops than this is closed in parts.
const MOST_NODES: usize = 1 << 17;
const MOST_CASTS: usize = 64;
/// A view that takes longer than this has stalled.
const VIEW_NS: u64 = 20_000;

#[derive(Default)]
pub(crate) struct Builder {
    current: Graph,
    /// The last graph that was closed.
    previous: Option<Graph>,
    closed: u64,
    ended_an_epoch: bool,
    threads: Threads,
    blocks: Blocks,
    device_times: DeviceTimes,
    typical_times: TypicalTimes,
    /// What has been said of the op that is about to end.
    scalars: Option<Scalars>,
    casts: Vec<Cast>,
    plans: HashMap<ThreadId, Plan>,
    backward_call: Option<StackId>,
    /// The thread of the last op, and of the last one of the model.
    last_thread: ThreadId,
    model_thread: Option<ThreadId>,
}

impl Builder {
    pub fn feed(&mut self, record: &Record, definitions: &mut Definitions, sees: Sees) {
        match record {
            Record::Op(op) => self.op(op, definitions, sees),
            Record::Alloc(alloc) if alloc.from != Heap::Borrowed => self.blocks.take(*alloc),
            Record::Free(free) if free.to != Heap::Borrowed => {
                let Some(owner) = self.blocks.give_back(free.block) else {
                    if self.blocks.precedes_the_trace(free.block) {
                        let bytes = &mut self.current.released_from_before;
                        *bytes = bytes.saturating_add(free.bytes);
                    }
                    return;
                };
                let has_room = self.current.released.len() < MOST_NODES;
                match self.node(owner) {
                    Some(node) => {
                        node.held_bytes = node.held_bytes.saturating_sub(free.bytes);
                        if node.held_bytes == 0 && node.fate.contains(Fate::GRADIENT) {
                            self.current.emptied.insert(owner);
                        }
                    }
                    None if has_room => self.current.released.push(Release {
                        op: owner,
                        bytes: free.bytes,
                        before: self.current.nodes.len(),
                    }),
                    None => {}
                }
            }
            &Record::Escape(Escape { producer, kind }) => {
                if self.node(producer).is_none() && self.current.read_outside.len() < MOST_NODES {
                    self.current.read_outside.push(producer);
                }
                self.note(
                    producer,
                    if kind == EscapeKind::Read { Fate::READ_OUTSIDE } else { Fate::ESCAPED },
                );
            }
            Record::Kernel(kernel) => {
                if let Some((op, duration_ns)) = self.device_times.learn(kernel) {
                    self.retime(op, duration_ns);
                }
            }
            Record::Scalars(scalars) => self.scalars = Some(scalars.clone()),
            Record::Cast(cast) if self.casts.len() < MOST_CASTS => self.casts.push(*cast),
            Record::Plan(plan) => _ = self.plans.insert(plan.thread, *plan),
            Record::LoopEntry(entry) => self.threads.enter_anew(entry, definitions),
            Record::Range(range)
                if range.kind == RangeKind::Input && self.runs_the_model(range.thread) =>
            {
                let wait = &mut self.current.wait;
                wait.duration_ns = wait.duration_ns.saturating_add(range.duration_ns);
            }
            Record::Range(range) if range.kind == RangeKind::Compiled => {
                self.current.has_hidden_calls = true;
            }
            Record::Mark(mark) => match mark.kind {
                MarkKind::GraphReplay => self.current.has_hidden_calls = true,
                MarkKind::Backward => self.backward_call = mark.stack,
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

    /// Says that the trace lacks the start of the process.
    pub fn start_late(&mut self) {
        self.blocks.start_late();
    }

    pub fn is_full(&self) -> bool {
        self.current.nodes.len() >= MOST_NODES
    }

    /// Notes where the thread of the last op has gone since.
    pub fn follow(&mut self, stack: StackId, definitions: &mut Definitions, sees: Sees) {
        self.threads.follow(self.last_thread, stack, definitions, sees);
    }

    /// Closes the graph under way. Gives it, and the one before it, which will learn no more.
    pub fn close(&mut self, stretch: Stretch) -> (&mut Graph, Option<Graph>) {
        self.closed += 1;
        self.forget_idle_threads();
        let mut graph = Graph { stretch, number: self.closed, ..mem::take(&mut self.current) };
        graph.index_readers();
        let mut before = self.previous.take();
        if let Some(before) = &mut before {
            let (old, new) = (&before.stretch, &graph.stretch);
            graph.follows_a_step = old.is_step() && new.is_step() && old.step_loop == new.step_loop;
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

    /// Takes the last graph that was closed for no step after all.
    pub fn discount_last(&mut self) {
        if let Some(previous) = &mut self.previous {
            previous.stretch = Stretch { figures: previous.stretch.figures, ..Stretch::default() };
        }
    }

    /// Notes a stretch with no op, such as the fetch that finds a loader empty and ends an epoch.
    pub fn skip_idle_stretch(&mut self) {
        self.ended_an_epoch |= mem::take(&mut self.current.wait).duration_ns > 0;
    }

    /// Threads come and go, and no record says when one has gone.
    fn forget_idle_threads(&mut self) {
        if self.blocks.threads() > MOST_THREADS {
            let stays = |thread| thread == self.last_thread || Some(thread) == self.model_thread;
            self.blocks.retain(stays);
            self.threads.retain(stays);
            keep_threads(&mut self.plans, |thread, _| stays(thread));
        }
    }

    fn runs_the_model(&self, thread: ThreadId) -> bool {
        self.model_thread.is_none_or(|model| model == thread)
    }

    fn node(&mut self, op: OpId) -> Option<&mut Node> {
        let mut graphs = [Some(&mut self.current), self.previous.as_mut()].into_iter().flatten();
        graphs.find_map(|graph| graph.position(op).map(|position| &mut graph.nodes[position]))
    }

    fn note(&mut self, op: OpId, fate: Fate) {
        if let Some(node) = self.node(op) {
            node.fate |= fate;
        }
    }

    /// Gives an op its time on a device, in place of the time of its call.
    fn retime(&mut self, op: OpId, duration_ns: u64) {
        let Some(node) = self.node(op) else { return };
        let former_ns = mem::replace(&mut node.duration_ns, duration_ns);
        let forward = node.forward.filter(|_| node.is_formula());
        if let Some(forward) = forward.and_then(|op| self.node(op)) {
            forward.backward_ns =
                forward.backward_ns.saturating_sub(former_ns).saturating_add(duration_ns);
        }
    }

    fn op(&mut self, op: &Op, definitions: &mut Definitions, sees: Sees) {
        let (held_bytes, workspaces) = self.blocks.claim(op.thread, op.id);
        let scalars = self.scalars.take().filter(|scalars| scalars.thread == op.thread);
        let casts = mem::take(&mut self.casts);
        let plan = if self.plans.is_empty() { None } else { self.plans.remove(&op.thread) };
        let is_backward = op.phase == Phase::Backward;
        self.last_thread = op.thread;
        if op.phase == Phase::Forward {
            self.model_thread = Some(op.thread);
        }
        let entries = match op.stack {
            // A backward op has the stack of its forward op, not of the code that is running.
            Some(stack) if !is_backward => self.threads.follow(op.thread, stack, definitions, sees),
            _ => Entries::default(),
        };
        let is_formula = is_backward && !op.flags.contains(OpFlags::DELIBERATE);
        if let Some(forward) = op.forward.filter(|_| is_formula).and_then(|op| self.node(op)) {
            forward.fate |= Fate::DIFFERENTIATED;
            if op.flags.contains(OpFlags::VIEW) {
                forward.backward_ns =
                    forward.backward_ns.saturating_add(op.duration_ns.min(VIEW_NS));
            }
        }
        // No forward op stands behind the storing of a leaf's gradient.
        let stores_gradient = is_formula && op.forward.is_none();
        if op.flags.contains(OpFlags::VIEW) {
            let detaches = |input: &&Input| {
                input.flags.contains(TensorFlags::REQUIRES_GRAD)
                    && !is_backward
                    && definitions.op(op.name) == "detach"
            };
            if let Some(node) =
                op.inputs.first().filter(detaches).and_then(|input| self.node(input.producer))
            {
                node.detached_at = op.stack;
            }
            let mut fate = Fate::empty();
            fate.set(Fate::GRADIENT, stores_gradient);
            fate.set(Fate::READ_OUTSIDE, op.flags.contains(OpFlags::OPAQUE));
            op.inputs
                .iter()
                .filter(|_| !fate.is_empty())
                .for_each(|input| self.note(input.producer, fate));
            return;
        }
        if self.current.nodes.last().is_some_and(|last| last.id >= op.id) {
            return op.inputs.iter().for_each(|input| self.note(input.producer, Fate::ESCAPED));
        }

        let mut fate = Fate::empty();
        fate.set(Fate::GRADIENT, stores_gradient);
        fate.set(Fate::TOOK_MEMORY, held_bytes > 0);
        let inputs = op.inputs.iter().zip(0..).map(|(input, position)| Edge {
            producer: input.producer,
            from: self.current.position(input.producer),
            output: input.output,
            value: input.value,
            offset: input.offset,
            tensor: definitions.tensor(input.layout),
            flags: input.flags,
            cast_ns: casts
                .iter()
                .find(|cast| cast.input == position)
                .map_or(0, |cast| cast.duration_ns),
        });
        let mut node = Node {
            id: op.id,
            name: op.name,
            stack: op.stack,
            scope: op.scope,
            phase: op.phase,
            flags: op.flags,
            value: op.value,
            entries,
            inputs: inputs.collect(),
            outputs: op
                .outputs
                .iter()
                .map(|each| (definitions.tensor(each.layout), each.flags))
                .collect(),
            scalars: scalars
                .map(|scalars| scalars.values.into_iter().collect())
                .unwrap_or_default(),
            duration_ns: op.duration_ns,
            backward_ns: 0,
            forward: op.forward,
            backward_call: self.backward_call.filter(|_| is_backward),
            workspaces,
            plan,
            held_bytes,
            fate,
            detached_at: None,
        };
        node.duration_ns = self.typical_times.of(&node);
        if let Some(forward) = op.forward.filter(|_| is_formula).and_then(|op| self.node(op)) {
            forward.backward_ns = forward.backward_ns.saturating_add(node.duration_ns);
        }
        if let Some(previous) = &mut self.previous {
            note_later_uses(previous, &node);
        }
        let expected_ns = self.device_times.expect(&node);
        self.current.nodes.push(node);
        if let Some(duration_ns) = expected_ns {
            self.retime(op.id, duration_ns);
        }
    }
}

fn note_later_uses(earlier: &mut Graph, reader: &Node) {
    for edge in reader.inputs.iter().filter(|edge| edge.from.is_none()) {
        let Some(position) = earlier.position(edge.producer) else { continue };
        let producer = &mut earlier.nodes[position];
        let is_replaced = producer.is_replaced_by(edge);
        producer.fate |= match reader.fate.contains(Fate::GRADIENT) && edge.is_written() {
            _ if is_replaced => Fate::REPLACED_LATER,
            true => Fate::ADDED_TO_LATER,
            false => Fate::READ_LATER,
        };
        if edge.flags.contains(TensorFlags::REQUIRES_GRAD)
            && reader.needs_gradient()
            && producer.phase == Phase::Forward
        {
            producer.fate |= Fate::CARRIES_A_GRAPH;
        }
    }
}
