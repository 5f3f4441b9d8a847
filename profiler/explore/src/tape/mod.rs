//! A copy of a run on disk, with an index of its steps.
//!
//! A [`Winder`] adds to it as the run is read. Other threads read steps from it, save it, or
//! [play](Player) it again.

mod player;
mod read;
mod search;
mod winder;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dltop_trace::StreamId;
use dltop_trace::format::{ChunkKind, Piece, Scanner};
use dltop_trace::spool::{PartName, Spool};

pub use player::Player;
pub use search::{Hit, Search};
pub use winder::Winder;

/// A handle to a tape. Its files go when the last handle does.
#[derive(Clone)]
pub struct Tape(Arc<Shared>);

struct Shared {
    folder: Spool,
    index: Mutex<Index>,
    readers: Mutex<BTreeMap<StreamId, read::Reader>>,
}

#[derive(Default)]
struct Index {
    tracks: BTreeMap<StreamId, Track>,
    /// Why the tape ends early, if it does.
    failure: Option<String>,
}

/// One stream's part of a tape. Chunks and stretches keep their numbers when older ones go.
#[derive(Default)]
struct Track {
    chunks: VecDeque<Stored>,
    stretches: VecDeque<Stretch>,
    /// Whether its earliest stretches have left the index, though their chunks may be kept.
    has_too_many_steps: bool,
}

#[derive(Clone, Copy)]
struct Stored {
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
pub struct Stretch {
    /// Counts the stretches of its stream.
    pub number: usize,
    /// The number of steps that were finished before it, if it is in one.
    pub step: Option<u64>,
    /// Its top-level ops so far.
    pub ops: u64,
    /// The time from its first op to the end of its last.
    pub duration_ns: u64,
    /// Whether it has ended.
    pub is_closed: bool,
    /// Whether nothing is missing between it and the one before.
    adjoins: bool,
    start: Position,
    /// What tensors held at its start.
    live_bytes: u64,
}

impl Stretch {
    /// What to call it: `step 3`.
    pub fn name(&self) -> String {
        self.step.map_or("outside steps".to_owned(), |step| format!("step {step}"))
    }
}

impl Tape {
    /// The stretches of a stream that are on the tape. They are numbered without a break.
    pub fn with_stretches<T>(
        &self,
        stream: StreamId,
        look: impl FnOnce(&VecDeque<Stretch>) -> T,
    ) -> T {
        look(self.index().tracks.get(&stream).map_or(&VecDeque::new(), |track| &track.stretches))
    }

    /// The stretch with this number, or the nearest that is on the tape.
    pub fn stretch(&self, stream: StreamId, number: usize) -> Option<Stretch> {
        self.with_stretches(stream, |all| {
            all.get(number.saturating_sub(all.front()?.number)).or(all.back()).copied()
        })
    }

    /// The last whole step, or failing that, the last stretch.
    pub fn latest(&self, stream: StreamId) -> Option<Stretch> {
        self.with_stretches(stream, |all| {
            all.iter().rfind(|each| each.is_closed && each.step.is_some()).or(all.back()).copied()
        })
    }

    /// The recorded step nearest to the one that `step` others preceded.
    pub fn step(&self, stream: StreamId, step: u64) -> Option<Stretch> {
        self.with_stretches(stream, |all| {
            let steps = all.iter().rev().filter_map(|each| Some((each.step?.abs_diff(step), each)));
            steps.min_by_key(|(distance, _)| *distance).map(|(_, each)| *each)
        })
    }

    /// Why the tape stops short of the run, if it does.
    pub fn failure(&self) -> Option<String> {
        self.index().failure.clone()
    }

    /// What cannot be looked at, though the tape holds it.
    pub fn blind_spot(&self) -> Option<&'static str> {
        let sentence = "The run has too many steps: the earliest count in every figure, but cannot \
                        be opened or searched.";
        self.index().tracks.values().any(|track| track.has_too_many_steps).then_some(sentence)
    }

    /// Hands over every chunk, in the order in which they came.
    pub fn copy<E: From<io::Error>>(
        &self,
        mut each: impl FnMut(&Piece) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut chunks: Vec<_> =
            self.index().tracks.values().flat_map(|track| &track.chunks).copied().collect();
        chunks.sort_unstable_by_key(|stored| stored.number);
        chunks.iter().try_for_each(|stored| each(&self.load(stored)?))
    }

    fn load(&self, stored: &Stored) -> io::Result<Piece> {
        let mut file = File::open(stored.name.path_in(self.0.folder.path()))?;
        file.seek(io::SeekFrom::Start(stored.offset))?;
        let piece = Scanner::new(file.take(stored.size)).next_piece()?;
        Ok(piece.unwrap_or(Piece::Damage(stored.size)))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.0.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Track {
    fn stretch(&self, number: usize) -> Option<&Stretch> {
        self.stretches.get(number.checked_sub(self.stretches.front()?.number)?)
    }

    fn end_of(&self, number: usize) -> Position {
        self.stretch(number + 1).map_or(END, |next| next.start)
    }

    /// The chunks from the one with this number on.
    fn chunks_from(&self, number: u64) -> impl Iterator<Item = &Stored> {
        self.chunks.range(self.chunks.partition_point(|stored| stored.number < number)..)
    }
}
