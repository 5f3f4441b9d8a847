//! Which value each storage holds.

use dltop_trace::{Alloc, Cause, Escape, EscapeKind, Free, Heap, OpId, ValueId};
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::confirm::Digest;
use crate::event::{Event, Now, Sink};
use crate::op::Contents;
use crate::tensor::{StorageInfo, WeakHandle};

/// How many tensors on one storage have their place in the autograd graph remembered.
const MAX_GRAPH_PLACES: usize = 16;
/// Blocks that the allocator's hook does not see are numbered from here.
const FIRST_UNWATCHED_BLOCK: u64 = 1 << 62;

/// Numbers ops, and values that arrive from outside.
#[derive(Default)]
pub(crate) struct OpIds(u64);

impl OpIds {
    pub fn last(&self) -> OpId {
        OpId(self.0)
    }

    #[inline]
    pub fn next(&mut self) -> OpId {
        self.0 += 1;
        OpId(self.0)
    }
}

#[derive(Clone, Copy)]
struct UnwatchedBlock {
    number: u64,
    bytes: u64,
}

/// What is known of one storage.
#[derive(Default)]
pub(crate) struct Tracked {
    /// The address of its memory, which can be replaced without an op.
    pub data: usize,
    pub contents: Contents,
    /// For each tensor on it that needs a gradient, its address and the value whose gradient that
    /// is. Two tensors with equal contents can replace each other only if those values agree.
    graph_places: SmallVec<[(usize, ValueId); 1]>,
    /// Its bytes as its producer left them, until they are next read.
    pub fresh_digest: Option<Digest>,
    /// Whether code outside torch has been given its memory, and may write there at any time.
    pub is_exposed: bool,
    /// Whether an op has read or exported it since its memory came to be shared.
    pub is_known_as_shared: bool,
    /// Whether an op has made or read it in this recording, so that its memory is counted.
    pub is_counted: bool,
    /// Whether an op has initialised or updated it as a weight, in this recording.
    pub is_known_as_parameter: bool,
    /// Whether a tensor on it has been a leaf of the autograd graph.
    pub is_weight: bool,
    /// Whether an update has written it.
    pub is_trained: bool,
    /// The cause of a NaN in it that no op has computed. Known only while debugging.
    nan_cause: Option<Cause>,
    unwatched: Option<UnwatchedBlock>,
}

impl Tracked {
    /// Gives it a value equal to no other.
    pub fn renew(&mut self, ids: &mut OpIds) {
        let id = ids.next();
        self.contents = Contents { producer: id, value: id.as_value(), ..Contents::default() };
        self.fresh_digest = None;
    }

    pub fn escape(&self, sink: &mut impl Sink, kind: EscapeKind) {
        sink.push(Event::Escape(Escape { producer: self.contents.producer, kind }));
    }

    /// Its bytes have changed without an op.
    pub fn overwrite(&mut self, sink: &mut impl Sink, ids: &mut OpIds) {
        self.escape(sink, EscapeKind::Overwritten);
        self.renew(ids);
    }

    /// The place in the graph of a tensor that needs a gradient. If no op gave it one, it is a leaf.
    pub fn graph_place(&mut self, sink: &mut impl Sink, ids: &mut OpIds, tensor: usize) -> ValueId {
        if let Some(at) = self.graph_places.iter().position(|&(known, _)| known == tensor) {
            let (_, place) = self.graph_places[at];
            self.graph_places[at..].rotate_left(1);
            return place;
        }
        self.escape(sink, EscapeKind::BecameLeaf);
        self.is_weight = true;
        let place = ids.next().as_value();
        self.set_graph_place(tensor, Some(place));
        place
    }

    /// Every result must come through here, as it may have the address of a freed tensor.
    pub fn set_graph_place(&mut self, tensor: usize, place: Option<ValueId>) {
        self.graph_places.retain(|(known, _)| *known != tensor);
        if self.graph_places.len() == MAX_GRAPH_PLACES {
            self.graph_places.remove(0);
        }
        self.graph_places.extend(place.map(|place| (tensor, place)));
    }
}

/// The storages that ops have used, by their addresses. A method that takes `weak` calls it for a
/// handle if the storage is new.
pub struct Storages<W> {
    by_address: HashMap<usize, (W, Tracked)>,
    pub(crate) ids: OpIds,
    /// How many there may be before the freed ones are next removed.
    sweep_at: usize,
    unwatched_blocks: u64,
}

impl<W: WeakHandle> Storages<W> {
    pub(crate) fn new() -> Self {
        Self { by_address: HashMap::default(), ids: OpIds(0), sweep_at: 0, unwatched_blocks: 0 }
    }

    /// Code outside torch uses a storage. With `may_write_later`, it keeps access to the memory.
    pub fn escape(
        &mut self,
        sink: &mut impl Sink,
        storage: StorageInfo,
        weak: impl FnOnce() -> W,
        kind: EscapeKind,
        may_write_later: bool,
    ) {
        let (tracked, ids) = self.read(storage, weak);
        tracked.is_exposed |= may_write_later;
        match kind {
            EscapeKind::Overwritten => tracked.overwrite(sink, ids),
            _ => tracked.escape(sink, kind),
        }
    }

    /// Notes that a storage's memory is shared with other code. Returns whether that is news.
    pub fn mark_shared(&mut self, address: usize) -> bool {
        self.get(address).is_some_and(|it| !std::mem::replace(&mut it.is_known_as_shared, true))
    }

    /// How a storage may have come to hold a NaN that no op computed, if anything is known of that.
    pub fn nan_cause(&mut self, storage: StorageInfo) -> Option<Cause> {
        match self.get(storage.address) {
            Some(tracked) if tracked.nan_cause == Some(Cause::Unseen) => Some(Cause::Unseen),
            _ if storage.is_foreign => Some(Cause::Data),
            Some(tracked) if tracked.is_exposed => Some(Cause::Unseen),
            tracked => tracked?.nan_cause,
        }
    }

    /// Sets that, for the storage at `address`.
    pub fn set_nan_cause(&mut self, address: usize, cause: Option<Cause>) {
        if let Some(tracked) = self.get(address) {
            tracked.nan_cause = cause;
        }
    }

    pub(crate) fn get(&mut self, address: usize) -> Option<&mut Tracked> {
        self.by_address.get_mut(&address).map(|(_, tracked)| tracked)
    }

    /// What is known of a storage. One that is new here holds a value from outside.
    pub(crate) fn read(
        &mut self,
        storage: StorageInfo,
        weak: impl FnOnce() -> W,
    ) -> (&mut Tracked, &mut OpIds) {
        let new = || (weak(), Tracked::default());
        let (_, tracked) = self.by_address.entry(storage.address).or_insert_with(new);
        if tracked.contents.producer == OpId::default() || tracked.data != storage.data {
            tracked.renew(&mut self.ids);
            tracked.data = storage.data;
        }
        (tracked, &mut self.ids)
    }

    /// Notes that an op made or wrote a storage.
    pub(crate) fn write(
        &mut self,
        storage: StorageInfo,
        weak: impl FnOnce() -> W,
        contents: Contents,
    ) -> &mut Tracked {
        let new = || (weak(), Tracked::default());
        let (_, tracked) = self.by_address.entry(storage.address).or_insert_with(new);
        tracked.data = storage.data;
        tracked.contents = contents;
        tracked.is_counted = true;
        tracked
    }

    /// Notes a write that no argument shows. Returns what the storage holds now, if it is known here.
    pub(crate) fn overwrite(&mut self, sink: &mut impl Sink, address: usize) -> Option<Contents> {
        let (_, tracked) = self.by_address.get_mut(&address)?;
        tracked.overwrite(sink, &mut self.ids);
        Some(tracked.contents)
    }

    /// Records the memory of a new result, whose allocation the allocator's hook has not seen.
    pub(crate) fn allocate_unwatched(
        &mut self,
        sink: &mut impl Sink,
        storage: StorageInfo,
        now: Now,
    ) {
        let (block, bytes) =
            (FIRST_UNWATCHED_BLOCK + self.unwatched_blocks, storage.capacity as u64);
        if let Some(tracked) = self.get(storage.address)
            && tracked.unwatched.is_none()
        {
            tracked.unwatched = Some(UnwatchedBlock { number: block, bytes });
            self.unwatched_blocks += 1;
            let Now { thread, time } = now;
            sink.push(Event::Alloc(Alloc { thread, block, bytes, from: Heap::Unwatched, time }));
        }
    }

    /// Moves the handles of freed storages to `dead`, once there may be many.
    pub(crate) fn sweep(&mut self, sink: &mut impl Sink, dead: &mut Vec<W>, now: Now) {
        if self.by_address.len() <= self.sweep_at {
            return;
        }
        for (_, (handle, tracked)) in self.by_address.extract_if(|_, (handle, _)| handle.is_dead())
        {
            if let Some(UnwatchedBlock { number: block, bytes }) = tracked.unwatched {
                let Now { thread, time } = now;
                sink.push(Event::Free(Free { thread, block, bytes, to: Heap::Unwatched, time }));
            }
            dead.push(handle);
        }
        self.sweep_at = self.by_address.len() * 2 + 256;
    }

    /// Only a sweep shows which unwatched blocks a step has freed.
    pub(crate) fn sweep_after_step(&mut self, sink: &mut impl Sink, dead: &mut Vec<W>, now: Now) {
        if self.unwatched_blocks > 0 {
            self.sweep_at = 0;
        }
        self.sweep(sink, dead, now);
    }

    /// A new recording has been told of none of them.
    pub(crate) fn forget_counts(&mut self) {
        for (_, tracked) in self.by_address.values_mut() {
            (tracked.is_counted, tracked.is_known_as_shared) = (false, false);
            tracked.is_known_as_parameter = false;
        }
    }

    /// What happened while nobody watched is unknown, so every value arrives anew.
    pub(crate) fn forget_contents(&mut self) {
        for (_, tracked) in self.by_address.values_mut() {
            tracked.contents = Contents::default();
            tracked.fresh_digest = None;
            tracked.graph_places.clear();
        }
    }
}
