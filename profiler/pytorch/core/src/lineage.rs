//! Value numbering: which computations have been seen, and whether an op repeats one.
//!
//! A computation is its op, its arguments and its inputs' numbers, and it gets the number of the
//! first op that did it. Addresses and version counters play no part.

use std::mem;

use dltop_trace::{EscapeKind, GenerationalMap, Identity, OpFlags, OpId, Phase, ValueId};

use crate::confirm::{Confirmer, DEVICE_READ_BYTES};
use crate::event::{Now, Sink};
use crate::op::TopLevelOp;
use crate::results;
use crate::schema::Kind;
use crate::stack::Stack;
use crate::storages::Storages;
use crate::tensor::WeakHandle;

/// How many computations, and how many autograd nodes, one generation remembers.
const MAX_REMEMBERED: usize = 1 << 18;

const UNUSUAL: &str = "Some tensors are nested, quantised, on the meta device or of a subclass. No \
                       repeat of an op on them is found.";
const SPARSE: &str = "Some tensors are sparse. No repeat of an op that makes one is found.";

/// Identifies an autograd node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AutogradNode {
    /// Its sequence number on the thread that made it.
    pub sequence: u64,
    /// Torch's number for that thread.
    pub thread: u64,
}

/// The op that made an autograd node.
#[derive(Clone, Copy, PartialEq)]
pub struct ForwardOp {
    /// Its number.
    pub id: OpId,
    /// Where it was called.
    pub stack: Option<&'static Stack>,
}

#[derive(Clone, Copy)]
struct Computation {
    value: ValueId,
    stack: &'static Stack,
    /// The hash of its shared inputs and its first result, when they were last checked.
    hash: Option<u64>,
}

/// The values in storages, and the computations that gave them.
pub struct Lineage<W> {
    /// What each storage holds.
    pub storages: Storages<W>,
    /// Set once code has run that writes tensors without an op.
    pub has_unseen_writers: bool,
    pub(crate) confirmer: Confirmer,
    computations: GenerationalMap<Identity, Computation>,
    nodes: GenerationalMap<AutogradNode, (ForwardOp, Option<Identity>)>,
    last_backward: Option<i32>,
}

impl<W: WeakHandle> Lineage<W> {
    pub(crate) fn new() -> Self {
        Self {
            storages: Storages::new(),
            has_unseen_writers: false,
            confirmer: Confirmer::default(),
            computations: GenerationalMap::new(MAX_REMEMBERED),
            nodes: GenerationalMap::new(MAX_REMEMBERED),
            last_backward: None,
        }
    }

    /// Notes that the backward pass `pass` runs a node, and returns the op that made the node. That
    /// frees the node's saved tensors, so the op's result can no longer replace a later one.
    pub fn run_node(&mut self, node: AutogradNode, pass: Option<i32>) -> Option<ForwardOp> {
        self.last_backward = pass;
        let (forward, identity) = *self.nodes.get(node)?;
        if let Some(identity) = identity {
            self.computations.remove(identity);
        }
        Some(forward)
    }

    /// Notes that the bytes of an op's argument no longer match its digest.
    pub fn note_stale(&mut self, sink: &mut impl Sink, op: &mut TopLevelOp, index: usize) {
        let address = op.arguments[index].tensor.storage.address;
        let Some(contents) = self.storages.overwrite(sink, address) else { return };
        for argument in op.arguments.iter_mut().filter(|it| it.tensor.storage.address == address) {
            argument.contents = contents;
        }
    }

    /// Looks up what each argument holds. Returns whether one may hide other tensors.
    pub(crate) fn read_arguments(
        &mut self,
        sink: &mut impl Sink,
        op: &mut TopLevelOp,
        weak: impl Fn(usize) -> W,
    ) -> bool {
        if op.hasher.is_some() && op.stack.is_none_or(|stack| self.confirmer.is_refuted(stack)) {
            op.set_impure();
        }
        if let Some(hasher) = &mut op.hasher {
            if op.context.in_custom_function {
                // Its graph is hidden, so any backward pass may have consumed its results.
                hasher.int(self.last_backward.map_or(-1, i64::from));
            }
            if op.context.has_tangents {
                hasher.int(self.storages.ids.next().0 as i64);
            }
        }
        // A backward formula reads its saved tensors through new ones, which are no new leaves.
        let records_gradients = op.context.modes.grad && op.context.phase != Phase::Backward;
        let context = op.context;
        let writes_weights = !context.modes.grad
            && !context.in_custom_function
            && !context.in_compiled_region
            && context.phase != Phase::Backward;
        let mut saw_unusual = false;
        for (index, argument) in op.arguments.iter_mut().enumerate() {
            let tensor = &argument.tensor;
            let storage = tensor.storage;
            let Some(meta) = &tensor.meta else {
                if storage.address == 0 || storage.data != 0 {
                    sink.blind_spot(if tensor.is_sparse { SPARSE } else { UNUSUAL });
                }
                saw_unusual = true;
                let known = self.storages.get(storage.address);
                argument.contents = known.map(|known| known.contents).unwrap_or_default();
                continue;
            };
            // A Python number arrives as a new tensor each time, so its bytes identify it.
            if argument.number.is_some() && self.storages.get(storage.address).is_none() {
                continue;
            }
            let (tracked, ids) = self.storages.read(storage, || weak(index));
            let is_shared = tracked.is_exposed || storage.is_foreign;
            if is_shared && !tracked.is_known_as_shared && meta.device.is_cpu() {
                tracked.is_known_as_shared = true;
                argument.wants_count = true;
            }
            argument.wants_count |= !mem::replace(&mut tracked.is_counted, true);
            if tensor.requires_grad && writes_weights && argument.is_written() {
                argument.is_new_parameter = !mem::replace(&mut tracked.is_known_as_parameter, true);
            }
            if tensor.requires_grad && records_gradients {
                let was_weight = tracked.is_weight;
                argument.graph_place = Some(tracked.graph_place(sink, ids, tensor.address));
                if tracked.is_weight && !was_weight {
                    op.reads_a_new_weight |=
                        mem::take(&mut tracked.contents.origin.is_from_gradient);
                }
            }
            argument.number = None;
            argument.is_weight = tracked.is_weight;
            argument.is_trained = tracked.is_trained;
            argument.contents = tracked.contents;
            argument.digest = tracked.fresh_digest.take();
            argument.is_shared = is_shared && op.hasher.is_some();
        }
        saw_unusual
    }

    /// Numbers an op that has ended, and notes what it made and wrote.
    pub(crate) fn record(
        &mut self,
        sink: &mut impl Sink,
        op: &mut TopLevelOp,
        next_node: AutogradNode,
        weak: impl Fn(usize) -> W,
    ) {
        // An inner op may write a storage that is no argument. One unknown here was a temporary.
        for &address in &op.inner_writes {
            let is_argument = op.arguments.iter().any(|it| it.tensor.storage.address == address);
            if !is_argument && self.storages.overwrite(sink, address).is_some() {
                op.identity = None;
                op.flags |= OpFlags::OPAQUE;
            }
        }
        let is_view = op.flags.contains(OpFlags::VIEW);
        op.flags.set(OpFlags::IMPURE, op.identity.is_none() && !is_view);
        op.id = self.storages.ids.next();
        if op.device.is_some()
            && op.input_digest.is_some()
            && op.result_digest.is_none()
            && let Some(stack) = op.stack
        {
            // The waits for the device count, though they gave no hash.
            self.confirmer.charge(stack, DEVICE_READ_BYTES);
        }
        op.value = if is_view { op.id.as_value() } else { self.value_number(op) };
        let now = Now { thread: op.context.thread, time: op.start };
        results::track(&mut self.storages, sink, op, weak, now);

        let forward = ForwardOp { id: op.id, stack: op.stack };
        for sequence in op.context.first_node..next_node.sequence {
            self.nodes.insert(AutogradNode { sequence, ..next_node }, (forward, op.identity));
        }
        let kind = match op.kind {
            Kind::Export => EscapeKind::Exported,
            Kind::Import => EscapeKind::Overwritten,
            _ => return,
        };
        if let Some(argument) = op.arguments.first()
            && let Some(tracked) = self.storages.get(argument.tensor.storage.address)
        {
            tracked.escape(sink, kind);
        }
    }

    /// Forgets what the step that has just ended did not use.
    pub(crate) fn begin_step(&mut self) {
        self.computations.age();
        self.nodes.age();
        self.confirmer.begin_step();
    }

    /// No later op repeats an earlier one.
    pub(crate) fn forget_computations(&mut self) {
        self.computations.clear();
    }

    /// What happened while nobody watched is unknown.
    pub(crate) fn forget_all(&mut self) {
        self.computations.clear();
        self.nodes.clear();
        self.storages.forget_contents();
    }

    /// The number of what the op computed: an earlier op's, if lineage and bytes allow, or its own.
    fn value_number(&mut self, op: &mut TopLevelOp) -> ValueId {
        let Some((identity, stack)) = op.identity.zip(op.stack) else { return op.id.as_value() };
        let hash = op.input_digest.zip(op.result_digest.as_ref()).map(|(inputs, result)| {
            self.confirmer.charge(stack, inputs.cost_bytes + result.result_cost_bytes());
            inputs.with(result).hash
        });
        let own = Computation { value: op.id.as_value(), stack, hash };
        let Some(earlier) = self.computations.get(identity) else {
            self.computations.insert(identity, own);
            return own.value;
        };
        self.confirmer.suspect(earlier.stack);
        self.confirmer.suspect(stack);
        match earlier.hash.zip(hash) {
            Some((before, now)) if before != now => {
                op.flags |= OpFlags::REFUTED;
                self.confirmer.refute(stack);
                *earlier = own;
            }
            Some(_) => op.flags |= OpFlags::CONFIRMED,
            None => earlier.hash = earlier.hash.or(hash),
        }
        earlier.value
    }
}
