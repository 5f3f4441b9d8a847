//! Which value each storage holds, and which computations have been seen.
//!
//! Values are numbered: a computation is its op, its arguments and its inputs' numbers, and it
//! gets the number of the first op that did it. Addresses and version counters play no part.

use std::collections::hash_map::Entry;

use dltop_record::{Writer, thread_id};
use dltop_trace::{
    Alloc, Cause, Escape, EscapeKind, Free, Heap, Identity, OpId, Recent, StackId, Timestamp,
    ValueId,
};
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::confirm::Digest;
use crate::torch::{Storage, WeakStorage};

/// The computations and autograd nodes that one generation remembers.
const REMEMBERED: usize = 1 << 18;
/// The views of one storage whose place in the autograd graph is remembered.
const MOST_PLACES: usize = 16;
/// Blocks that the allocator's hook does not see are numbered from here, by their storage.
const UNWATCHED_BLOCKS: u64 = 1 << 62;

/// What a storage holds.
#[derive(Clone, Copy, Default)]
pub struct Contents {
    /// The op that made or last wrote it, and which of its results it is.
    pub producer: (OpId, u32),
    /// The computation whose result it equals, and which result.
    pub value: (ValueId, u32),
    pub doubtful: bool,
}

pub struct Tracked {
    handle: WeakStorage,
    /// A storage can be given other memory with no op to show it.
    data: usize,
    pub contents: Contents,
    /// For each tensor on it that needs a gradient, the value whose gradient that is. Two tensors
    /// with equal contents stand in for each other only if these agree.
    places: SmallVec<[(usize, ValueId); 1]>,
    /// Its bytes as its producer left them, until they are next read.
    pub fresh_digest: Option<Digest>,
    /// Whether code outside torch has been given its memory, and may write there at any time.
    pub is_exposed: bool,
    /// Whether an op has read it, or has handed it out, since its memory came to be shared.
    pub is_known_as_shared: bool,
    /// What a NaN in it is, if no op has put that there. Known only while debugging.
    pub unexplained: Option<Cause>,
    /// The number and size of its block, if the allocator's hook has not seen that.
    unwatched: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub struct Computation {
    pub value: ValueId,
    pub stack: Option<StackId>,
    /// Of its foreign inputs and its first result, when they were last looked at.
    pub hash: Option<u64>,
}

/// The op that made an autograd node.
#[derive(Clone, Copy)]
pub struct Forward {
    pub op: OpId,
    pub stack: Option<StackId>,
    pub identity: Option<Identity>,
}

pub struct Lineage {
    storages: HashMap<usize, Tracked>,
    /// How many there may be before the dead are next swept out.
    sweep_at: usize,
    unwatched_blocks: u64,
    pub computations: Recent<Identity, Computation>,
    pub nodes: Recent<(u64, u64), Forward>,
    /// Set once code has run that writes tensors unseen.
    pub doubts_everything: bool,
    pub last_backward: Option<i32>,
}

impl Default for Lineage {
    fn default() -> Self {
        Self {
            storages: HashMap::default(),
            sweep_at: 0,
            unwatched_blocks: 0,
            computations: Recent::new(REMEMBERED),
            nodes: Recent::new(REMEMBERED),
            doubts_everything: false,
            last_backward: None,
        }
    }
}

impl Lineage {
    pub fn knows(&self, storage: Storage<'_>) -> bool {
        self.storages.contains_key(&storage.address())
    }

    pub fn at(&mut self, address: usize) -> Option<&mut Tracked> {
        self.storages.get_mut(&address)
    }

    /// What is known of a storage. One that is new here holds a value from outside.
    pub fn read(&mut self, writer: &mut Writer, storage: Storage<'_>) -> &mut Tracked {
        let tracked = self.track(storage);
        if tracked.contents.producer.0 == OpId::default() || tracked.data != storage.data() {
            tracked.arrive(writer);
            tracked.data = storage.data();
        }
        tracked
    }

    /// Notes that an op made or wrote a storage.
    pub fn write(&mut self, storage: Storage<'_>, contents: Contents) -> &mut Tracked {
        let tracked = self.track(storage);
        (tracked.data, tracked.contents, tracked.fresh_digest) = (storage.data(), contents, None);
        tracked
    }

    /// Notes that a backward pass runs a node, and gives the op that made it. That frees what the
    /// node saved, so the op's result can no longer stand in for a later one.
    pub fn run_node(
        &mut self,
        node: (u64, u64),
        pass: Option<i32>,
    ) -> Option<(OpId, Option<StackId>)> {
        self.last_backward = pass;
        let forward = *self.nodes.get(node)?;
        forward.identity.into_iter().for_each(|identity| self.computations.remove(identity));
        Some((forward.op, forward.stack))
    }

    pub fn begin_generation(&mut self) {
        self.computations.age();
        self.nodes.age();
    }

    /// Records the memory of a new result, which the allocator's hook has not seen taken.
    pub fn take_unwatched(&mut self, writer: &mut Writer, storage: Storage<'_>, time: Timestamp) {
        let (block, bytes) = (UNWATCHED_BLOCKS + self.unwatched_blocks, storage.capacity() as u64);
        if let Some(tracked) =
            self.at(storage.address()).filter(|tracked| tracked.unwatched.is_none())
        {
            tracked.unwatched = Some((block, bytes));
            self.unwatched_blocks += 1;
            writer.emit(Alloc { thread: thread_id(), block, bytes, from: Heap::Unwatched, time });
        }
    }

    /// Hands over the references to storages that torch has let go of, once there may be many.
    pub fn sweep(&mut self, writer: &mut Writer, dead: &mut Vec<WeakStorage>, time: Timestamp) {
        if self.storages.len() <= self.sweep_at {
            return;
        }
        for (_, tracked) in self.storages.extract_if(|_, tracked| tracked.handle.is_dead()) {
            if let Some((block, bytes)) = tracked.unwatched {
                writer.emit(Free { thread: thread_id(), block, bytes, to: Heap::Unwatched, time });
            }
            dead.push(tracked.handle);
        }
        self.sweep_at = self.storages.len() * 2 + 256;
    }

    /// Only a sweep shows which unwatched blocks a step has given back.
    pub fn sweep_at_the_end_of_a_step(
        &mut self,
        writer: &mut Writer,
        dead: &mut Vec<WeakStorage>,
        time: Timestamp,
    ) {
        if self.unwatched_blocks > 0 {
            self.sweep_at = 0;
        }
        self.sweep(writer, dead, time);
    }

    /// What happened while nobody watched is unknown, so every value arrives anew.
    pub fn forget_all(&mut self) {
        self.computations.clear();
        self.nodes.clear();
        for tracked in self.storages.values_mut() {
            (tracked.contents, tracked.fresh_digest) = Default::default();
            tracked.places.clear();
        }
    }

    fn track(&mut self, storage: Storage<'_>) -> &mut Tracked {
        match self.storages.entry(storage.address()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Tracked {
                handle: storage.downgrade(),
                data: storage.data(),
                contents: Contents::default(),
                places: SmallVec::new(),
                fresh_digest: None,
                is_exposed: false,
                is_known_as_shared: false,
                unexplained: None,
                unwatched: None,
            }),
        }
    }
}

impl Tracked {
    /// Gives it a value equal to no other.
    pub fn arrive(&mut self, writer: &mut Writer) {
        let id = writer.next_op();
        self.contents = Contents { producer: (id, 0), value: (id.as_value(), 0), doubtful: false };
        self.fresh_digest = None;
    }

    pub fn escape(&self, writer: &mut Writer, kind: EscapeKind) {
        writer.emit(Escape { producer: self.contents.producer.0, kind });
    }

    /// The place in the graph of a tensor that needs a gradient. One that no op gave is a new leaf.
    pub fn place(&mut self, writer: &mut Writer, tensor: usize) -> ValueId {
        if let Some(at) = self.places.iter().position(|&(known, _)| known == tensor) {
            self.places[at..].rotate_left(1);
            return self.places[self.places.len() - 1].1;
        }
        self.escape(writer, EscapeKind::BecameLeaf);
        let place = writer.next_op().as_value();
        self.set_place(tensor, Some(place));
        place
    }

    /// Every result must come through here, as it may have the address of a tensor that has died.
    pub fn set_place(&mut self, tensor: usize, place: Option<ValueId>) {
        self.places.retain(|(known, _)| *known != tensor);
        if self.places.len() == MOST_PLACES {
            self.places.remove(0);
        }
        self.places.extend(place.map(|place| (tensor, place)));
    }
}
