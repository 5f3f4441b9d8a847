//! A copy of a run on disk, with an index of its steps.
//!
//! A [`StoreWriter`] adds to it as the run is read. Other threads read steps from it, save it, or
//! [play](Player) it again.

mod cursor;
mod player;
mod read;
mod search;
mod track;
mod writer;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dltop_trace::format::{ChunkKind, Piece, Scanner};
use dltop_trace::spool::{PartName, Spool};
use dltop_trace::{ActivityId, OpId, StreamId};

pub use player::Player;
pub use search::{Hit, Search};
pub use track::Track;
pub use writer::StoreWriter;

use cursor::IndexChange;

/// A stream keeps this many intervals in the index, the latest. Only a store with no cap gets so far.
const MAX_INTERVALS: usize = 1 << 18;

/// A handle to a store. Its files go when the last handle does.
#[derive(Clone)]
pub struct TraceStore(Arc<Shared>);

struct Shared {
    folder: Spool,
    index: Mutex<Index>,
    readers: Mutex<BTreeMap<StreamId, read::Reader>>,
}

#[derive(Default)]
struct Index {
    streams: BTreeMap<StreamId, StreamIndex>,
    /// Why the store ends early, if it does.
    failure: Option<String>,
}

/// One stream's part of the index. Chunks and intervals keep their numbers when older ones go.
#[derive(Default)]
struct StreamIndex {
    chunks: VecDeque<StoredChunk>,
    intervals: VecDeque<StoredInterval>,
    /// Whether its earliest intervals have left the index, though their chunks may be kept.
    has_too_many_steps: bool,
    /// Before this position, what looks like a step is set-up.
    last_withdrawal: Position,
}

#[derive(Clone, Copy)]
struct StoredChunk {
    /// Counts the chunks of all streams.
    number: u64,
    name: PartName,
    kind: ChunkKind,
    offset: u64,
    size: u64,
}

/// A place between two records of a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    chunk: u64,
    /// The records of that chunk that lie before it.
    records: usize,
}

const END: Position = Position { chunk: u64::MAX, records: 0 };

/// A step, a part of a very long one, or the ops between two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredInterval {
    /// Counts the intervals of its stream.
    pub number: usize,
    /// The number of steps that were finished before it, if it is in one.
    pub step: Option<u64>,
    /// The activity of that step, once the step has ended.
    pub activity: Option<ActivityId>,
    /// Its top-level ops so far.
    pub ops: u64,
    /// The time from its first op to the end of its last.
    pub duration_ns: u64,
    /// Whether it has ended.
    pub is_closed: bool,
    /// Whether nothing is missing between it and the one before.
    adjoins: bool,
    start: Position,
    /// Where it was closed. Between two windows, that is well before the next one starts.
    end: Position,
    first_op: OpId,
    /// The bytes in live tensors at its start.
    live_bytes: u64,
}

impl StoredInterval {
    /// Its name: `step 3`.
    pub fn name(&self) -> String {
        self.step.map_or("outside steps".to_owned(), |step| format!("step {step}"))
    }
}

impl TraceStore {
    /// The intervals of a stream that are in the store. Their numbers are consecutive.
    pub fn with_intervals<T>(
        &self,
        stream: StreamId,
        look: impl FnOnce(&VecDeque<StoredInterval>) -> T,
    ) -> T {
        look(
            self.index()
                .streams
                .get(&stream)
                .map_or(&VecDeque::new(), |indexed| &indexed.intervals),
        )
    }

    /// The last whole step, or failing that, the last interval.
    pub fn latest(&self, stream: StreamId) -> Option<StoredInterval> {
        self.track(stream, None).latest()
    }

    /// The recorded step nearest to the one with this index.
    pub fn step(&self, stream: StreamId, step: u64) -> Option<StoredInterval> {
        self.track(stream, None).step(step)
    }

    /// The interval that now holds what this one did. Joining steps gives their numbers to others.
    pub fn find_again(&self, stream: StreamId, old: &StoredInterval) -> Option<StoredInterval> {
        let same = self.track(stream, None).nearest(old.number);
        same.filter(|it| it.first_op == old.first_op)
            .or_else(|| self.interval_with(stream, old.first_op))
    }

    /// The interval that holds an op, if that is still in the store.
    pub fn interval_with(&self, stream: StreamId, op: OpId) -> Option<StoredInterval> {
        self.with_intervals(stream, |all| all.iter().rfind(|each| each.first_op <= op).copied())
    }

    /// Why the store stops short of the run, if it does.
    pub fn failure(&self) -> Option<String> {
        self.index().failure.clone()
    }

    /// A sentence for the user, if the store holds steps that its index has dropped.
    pub fn blind_spot(&self) -> Option<&'static str> {
        let sentence = "The run has too many steps: the earliest count in every figure, but cannot \
                        be opened or searched.";
        self.index().streams.values().any(|indexed| indexed.has_too_many_steps).then_some(sentence)
    }

    /// Calls `each` with every chunk, in the order of arrival.
    pub fn copy<E: From<io::Error>>(
        &self,
        mut each: impl FnMut(&Piece) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut chunks: Vec<_> =
            self.index().streams.values().flat_map(|indexed| &indexed.chunks).copied().collect();
        chunks.sort_unstable_by_key(|stored| stored.number);
        chunks.iter().try_for_each(|stored| each(&self.load(stored)?))
    }

    fn load(&self, stored: &StoredChunk) -> io::Result<Piece> {
        let mut file = File::open(stored.name.path_in(self.0.folder.path()))?;
        file.seek(io::SeekFrom::Start(stored.offset))?;
        let piece = Scanner::new(file.take(stored.size)).next_piece()?;
        Ok(piece.unwrap_or(Piece::Damage(stored.size)))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.0.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StreamIndex {
    fn apply(&mut self, change: IndexChange) {
        match change {
            IndexChange::Put(interval) => {
                while self.intervals.pop_back_if(|last| last.number >= interval.number).is_some() {}
                if self.intervals.len() == MAX_INTERVALS {
                    self.intervals.pop_front();
                    self.has_too_many_steps = true;
                }
                self.intervals.push_back(interval);
            }
            IndexChange::Withdrawal(position) => self.last_withdrawal = position,
            IndexChange::Relabel(numbers, step, activity) => {
                let newest_first = self.intervals.iter_mut().rev();
                for interval in newest_first.take_while(|each| each.number >= numbers.start) {
                    if numbers.contains(&interval.number) {
                        (interval.step, interval.activity) = (step, activity);
                    }
                }
            }
        }
    }

    fn interval(&self, number: usize) -> Option<&StoredInterval> {
        self.intervals.get(number.checked_sub(self.intervals.front()?.number)?)
    }

    fn end_of(&self, number: usize) -> Position {
        self.interval(number + 1).map_or(END, |next| next.start)
    }

    /// The chunks from the one with this number on.
    fn chunks_from(&self, number: u64) -> impl Iterator<Item = &StoredChunk> {
        self.chunks.range(self.chunks.partition_point(|stored| stored.number < number)..)
    }
}
