//! Works out which calls of an execution trace compute the same value.
//!
//! The trace's tensor ids are addresses, which are reused, and a write leaves them as they are. So
//! each storage holds a numbered value, which every result and every write replaces. Whatever the
//! trace leaves in doubt is a new value.

use dltop_trace::{
    Escape, EscapeKind, GenerationalMap, Identity, IdentityHasher, Input, LayoutId, OpFlags, OpId,
    Output, TensorFlags, ValueId,
};
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::call::{Call, Tensor};
use super::nodes::Node;
use super::schema::{Effect, Schema};

pub(super) const MAX_REMEMBERED: usize = 1 << 18;
const MAX_VIEWS: usize = 32;

/// What a call read and made. Its ids are the lineage's own, and its layouts those of the nodes.
#[derive(Default)]
pub(crate) struct ResolvedCall {
    pub id: OpId,
    pub value: ValueId,
    pub flags: OpFlags,
    pub inputs: SmallVec<[Input; 3]>,
    pub outputs: SmallVec<[Output; 1]>,
    /// A hash of its arguments that are not tensors.
    pub constants: u64,
}

#[derive(Default)]
struct Storage {
    producer: OpId,
    output: u32,
    value: ValueId,
    /// The tensors on this storage, most recently used last, each with the identity of the view ops
    /// that made it. Old schemas have no strides, so only this tells a matrix from its transpose.
    views: SmallVec<[(u64, Identity); 1]>,
    /// An op made it without autograd, and nothing has shown that it may have become a leaf.
    is_known_non_leaf: bool,
    is_exposed: bool,
}

#[derive(Default)]
pub(super) struct Values {
    storages: HashMap<u64, Storage>,
    /// The storage on which each tensor id was last seen.
    storage_of_tensor: HashMap<u64, u64>,
    last_id: u64,
    pub escapes: Vec<Escape>,
    /// The computations that autograd has recorded since the last backward pass, and the values
    /// that they read which may be trained.
    recorded: Vec<Identity>,
    trainable: Vec<(u64, ValueId)>,
}

impl Values {
    /// Forgets what is no longer valid at `node`. If it `follows_gap` (missing nodes or compiled
    /// code), any tensor may have been written.
    pub fn invalidate_before(
        &mut self,
        node: &Node,
        follows_gap: bool,
        computations: &mut GenerationalMap<Identity, ValueId>,
    ) {
        if follows_gap || self.storages.len() > MAX_REMEMBERED * 2 {
            self.storages.retain(|_, storage| storage.is_exposed);
            self.storage_of_tensor.clear();
        }
        if node.is_backward || self.recorded.len() > MAX_REMEMBERED {
            // The pass frees what the graph saved, and an optimiser's kernels may be unseen.
            self.recorded.drain(..).for_each(|identity| computations.remove(identity));
            self.renew_trainable_values();
        }
    }

    pub fn call(
        &mut self,
        node: &Node,
        call: &Call,
        schema: Schema,
        computations: &mut GenerationalMap<Identity, ValueId>,
    ) -> ResolvedCall {
        let mut hasher = IdentityHasher::new("");
        hasher.int(node.schema.into()).input(call.constants);
        hasher.bool(node.sequence.is_some()).bool(node.has_grad_fn);
        let mut view = hasher.clone();
        let mut inputs = SmallVec::new();
        for tensor in &call.inputs {
            let (input, view_identity) = self.read(tensor, node);
            hasher.int(input.value.0 as i64).int(input.output.into()).input(view_identity);
            hasher.int(tensor.layout.into()).int(tensor.offset as i64);
            view.input(view_identity);
            inputs.push(input);
        }
        // Autocast shows only in the results' types.
        call.outputs.iter().for_each(|tensor| _ = hasher.int(tensor.layout.into()));

        let id = self.next_id();
        let mut flags = schema.flags;
        flags.set(
            OpFlags::IMPURE,
            flags.contains(OpFlags::IMPURE)
                || call.varies
                || node.may_write_unseen
                || node.is_backward,
        );
        let mut value = id.as_value();
        if !flags.contains(OpFlags::IMPURE) {
            let identity = hasher.finish();
            value = computations.get(identity).map_or(value, |first| *first);
            computations.insert(identity, value);
            if node.has_grad_fn {
                self.recorded.push(identity);
            }
        }

        let is_new_view = schema.effect == Effect::Detaches || flags.contains(OpFlags::IMPURE);
        let view = if is_new_view { Identity::fresh() } else { view.finish() };
        let read: HashSet<_> = call.inputs.iter().map(|it| it.storage).collect();
        let mut outputs = SmallVec::<[Output; 1]>::new();
        let written = call.inputs.iter().filter(|tensor| tensor.is_written);
        for (position, tensor) in written.chain(&call.outputs).enumerate() {
            self.note_storage(tensor);
            let storage = self.storages.entry(tensor.storage).or_default();
            let is_new = !read.contains(&tensor.storage);
            if is_new {
                *storage = Storage::default();
            }
            if is_new || tensor.is_written {
                storage.producer = id;
                storage.output = outputs.len() as u32;
                storage.value = value;
                storage.is_known_non_leaf =
                    !node.has_grad_fn && (is_new || storage.is_known_non_leaf);
                let mut flags = TensorFlags::empty();
                flags.set(TensorFlags::WRITTEN, tensor.is_written);
                flags.set(TensorFlags::REQUIRES_GRAD, node.has_grad_fn && tensor.is_float);
                outputs.push(Output { layout: LayoutId(tensor.layout), flags });
            }
            // `to` and `contiguous` often return their input.
            if is_new
                || tensor.is_written
                || call.inputs.first().is_none_or(|it| it.id != tensor.id)
            {
                storage.set_view(
                    tensor.id,
                    if is_new { Identity::from_bits(0) } else { view.output(position) },
                );
            }
        }
        if schema.effect == Effect::Exposes {
            for tensor in call.inputs.iter().chain(&call.outputs) {
                let storage = self.storages.entry(tensor.storage).or_default();
                storage.is_exposed = true;
                self.escapes
                    .push(Escape { producer: storage.producer, kind: EscapeKind::Exported });
            }
        }
        flags.set(OpFlags::VIEW, outputs.is_empty() && !call.outputs.is_empty());
        ResolvedCall {
            id,
            value,
            flags,
            inputs,
            outputs,
            constants: call.constants.to_bits() as u64,
        }
    }

    fn read(&mut self, tensor: &Tensor, reader: &Node) -> (Input, Identity) {
        self.note_storage(tensor);
        let (unknown, mut number) = (self.next_id(), Storage::default());
        let is_number = tensor.may_be_wrapped_number && !tensor.is_written;
        let storage =
            if is_number { &mut number } else { self.storages.entry(tensor.storage).or_default() };
        let known = storage.views.iter().find(|(id, _)| *id == tensor.id).map(|(_, view)| *view);
        // A backward formula is given its saved tensors under new ids.
        let is_unknown_tensor =
            known.is_none() && (!reader.is_backward || storage.views.is_empty());
        let mut escape = |storage: &Storage, kind| {
            let has_producer = storage.producer != OpId::default();
            if has_producer {
                self.escapes.push(Escape { producer: storage.producer, kind });
            }
        };
        if is_unknown_tensor || storage.is_exposed {
            // Either the address has a new owner, or this is an alias that the trace does not show.
            escape(storage, EscapeKind::Overwritten);
            storage.producer = unknown;
            storage.output = 0;
            storage.value = unknown.as_value();
            storage.is_known_non_leaf = false;
        }
        if reader.has_grad_fn && tensor.is_float && !is_number {
            // `requires_grad_` leaves no node, and two leaves differ though their bytes are equal.
            if std::mem::take(&mut storage.is_known_non_leaf) {
                escape(storage, EscapeKind::BecameLeaf);
                storage.value = unknown.as_value();
            }
            self.trainable.push((tensor.storage, storage.value));
        }
        let view = known.unwrap_or_else(Identity::fresh);
        storage.set_view(tensor.id, view);
        let flags = if tensor.is_written { TensorFlags::WRITTEN } else { TensorFlags::empty() };
        let &mut Storage { producer, output, value, .. } = storage;
        (
            Input {
                producer,
                output,
                value,
                layout: LayoutId(tensor.layout),
                offset: tensor.offset,
                flags,
            },
            view,
        )
    }

    /// Records a tensor's storage. If its id was last on another storage, the old tensor is gone. A
    /// later tensor with both of the old ids, as happens with DLPack, then counts as unknown.
    fn note_storage(&mut self, tensor: &Tensor) {
        let before = self
            .storage_of_tensor
            .insert(tensor.id, tensor.storage)
            .filter(|&it| it != tensor.storage);
        if let Some(storage) = before.and_then(|before| self.storages.get_mut(&before)) {
            storage.views.retain(|(id, _)| *id != tensor.id);
        }
    }

    /// Gives a new value to whatever a backward pass may have computed a gradient for.
    fn renew_trainable_values(&mut self) {
        for (storage, value) in std::mem::take(&mut self.trainable) {
            let new = self.next_id().as_value();
            if let Some(storage) = self.storages.get_mut(&storage).filter(|it| it.value == value) {
                storage.value = new;
            }
        }
    }

    fn next_id(&mut self) -> OpId {
        self.last_id += 1;
        OpId(self.last_id)
    }
}

impl Storage {
    fn set_view(&mut self, tensor: u64, view: Identity) {
        self.views.retain(|(id, _)| *id != tensor);
        if self.views.len() == MAX_VIEWS {
            self.views.remove(0);
        }
        self.views.push((tensor, view));
    }
}
