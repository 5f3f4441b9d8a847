//! The stream of a process that is only looked at from outside: where it stands while it stands still.

use std::collections::HashMap;
use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use dltop_inject::{Observer, Part, Relative, Root, SeenThread};
use dltop_pytorch_core::samples::{Purpose, Sighting};
use dltop_pytorch_core::{Description, SourceFile};
use dltop_trace::format::{Chunks, Piece};
use dltop_trace::{
    Capabilities, End, Location, Numbering, Owner, Process, Record, Resumed, Role, Source, StackId,
    Stall, StalledThread, StreamId, ThreadState, TimeKind, Timestamp,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A process stands still after this long, and is pictured again as often at first.
pub const STILL: Duration = Duration::from_millis(600);
/// Later pictures come after this fraction of the time so far.
const LATER: u32 = 16;

pub struct Outside {
    relative: Relative,
    observer: Observer,
    stream: Stream,
    began: Instant,
    /// The latest look, and when the main thread, or one in a model, last worked its way to another line.
    threads: Vec<SeenThread>,
    last_look: Instant,
    since: Instant,
    /// When the threads' doings were last summed up, with each one's processor time then and whether it has moved.
    stock: (Instant, HashMap<u32, (u64, bool)>),
    is_stalled: bool,
}

impl Outside {
    pub fn open(relative: Relative) -> Result<Self, dltop_inject::Error> {
        let mut observer = Observer::open(relative.pid)?;
        let (threads, now) = (observer.look(), Instant::now());
        let mut outside = Self {
            relative,
            observer,
            stream: Stream { id: StreamId::random(), pid: relative.pid, ..Stream::default() },
            began: now,
            threads,
            last_look: now,
            since: now,
            stock: (now, HashMap::new()),
            is_stalled: false,
        };
        outside.take_stock();
        Ok(outside)
    }

    /// Looks again, if that is due. Returns how long the process has stood still, unless it has ended.
    pub fn look(&mut self) -> Option<Duration> {
        if self.last_look.elapsed() >= LOOK_INTERVAL {
            let before = mem::replace(&mut self.threads, self.observer.look());
            self.last_look = Instant::now();
            for (thread, at) in self.threads.iter().zip(0..) {
                let earlier = before.iter().find(|it| it.id == thread.id);
                let has_moved = earlier.is_none_or(|it| !lines(it).eq(lines(thread)));
                self.stock.1.entry(thread.id).or_insert((thread.processor_ns, false)).1 |=
                    has_moved;
                // A loop that polls moves too, but hardly runs.
                let has_run = earlier.is_none_or(|it| it.processor_ns < thread.processor_ns);
                // A server's main thread may sleep while others run its model.
                if has_moved && has_run && (at == 0 || is_in_a_model(thread)) {
                    self.since = self.last_look;
                }
            }
        }
        self.threads.first().map(|_| self.last_look - self.since)
    }

    /// Whether a signal or a debugger has stopped it, so that its probe cannot answer.
    pub fn is_stopped(&self) -> bool {
        self.threads.first().is_some_and(|thread| thread.state == ThreadState::Unknown)
    }

    /// Whether its main thread is making a batch.
    pub fn is_fetching(&self) -> bool {
        let main = self.threads.first();
        main.is_some_and(|thread| self.stream.kind(thread) == TimeKind::Input)
    }

    /// Writes a picture if it has stood still for `patience` and one is due, or that it has gone on.
    pub fn follow(&mut self, patience: Duration) {
        let (still, age) = (self.last_look - self.since, self.stock.0.elapsed());
        if still < patience {
            if mem::take(&mut self.is_stalled) {
                self.stream.push(Resumed { time: self.time(self.since) });
            }
            if age > 2 * STILL {
                self.take_stock();
            }
        } else if !self.is_stalled || age >= STILL.max(still / LATER) {
            self.take_picture();
        }
    }

    pub fn take_picture(&mut self) {
        if self.stream.numbering.is_empty() {
            self.describe();
        }
        let elapsed_ns = self.stock.0.elapsed().as_nanos() as u64;
        for thread in &self.threads {
            let (before_ns, has_moved) =
                self.stock.1.get(&thread.id).copied().unwrap_or((thread.processor_ns, true));
            let stalled = StalledThread {
                thread: None,
                os_thread: thread.id,
                stack: thread
                    .frames
                    .iter()
                    .fold(None, |caller, it| Some(self.stream.stack(caller, it))),
                op: None,
                kind: self.stream.kind(thread),
                state: thread.state,
                is_busy: StalledThread::is_work(
                    thread.processor_ns.saturating_sub(before_ns),
                    elapsed_ns,
                ),
                has_moved,
            };
            self.stream.push(stalled);
        }
        let [since, time] = [self.since, self.last_look].map(|it| self.time(it));
        self.stream.push(Stall { since, time, parent: self.relative.parent });
        self.is_stalled = true;
        self.take_stock();
    }

    /// Ends its stream, if that has begun.
    pub fn end(&mut self) {
        if !self.stream.numbering.is_empty() {
            self.stream.push(End { failure: None, time: self.time(Instant::now()) });
        }
    }

    /// What has been written since the last call.
    pub fn drain(&mut self) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut each = |piece| pieces.push(piece);
        let mut chunks = Chunks::new(&mut each);
        chunks.resume(self.stream.id, self.stream.events);
        for record in self.stream.records.drain(..) {
            self.stream.events += u64::from(!record.is_definition());
            chunks.push(self.stream.id, record);
        }
        chunks.finish()?;
        Ok(pieces)
    }

    fn describe(&mut self) {
        let Relative { pid, part, rank, .. } = self.relative;
        let began = SystemTime::now() - self.began.elapsed();
        self.stream.push(Process {
            pid,
            rank,
            role: if part == Part::Worker { Role::Worker } else { Role::Main },
            command: Vec::new(),
            framework: "seen from outside".to_owned(),
            started_unix_ns: began
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_nanos() as u64,
            capabilities: Capabilities::STALLS | Capabilities::ONLY_STALLS,
        });
    }

    fn take_stock(&mut self) {
        let threads = self.threads.iter().map(|thread| (thread.id, (thread.processor_ns, false)));
        self.stock = (Instant::now(), threads.collect());
    }

    fn time(&self, instant: Instant) -> Timestamp {
        Timestamp((instant - self.began).as_nanos() as u64)
    }
}

fn is_in_a_model(thread: &SeenThread) -> bool {
    let folders = ["/torch/nn/", "/torch/autograd/", "/torch/optim/"];
    thread.frames.iter().any(|frame| folders.iter().any(|it| frame.file.contains(it)))
}

fn lines(thread: &SeenThread) -> impl Iterator<Item = (&str, u32)> {
    thread.frames.iter().map(|frame| (&*frame.file, frame.line))
}

/// The records that are yet to be packed, and the numbers that have been given.
#[derive(Default)]
struct Stream {
    id: StreamId,
    pid: u32,
    records: Vec<Record>,
    events: u64,
    numbering: Numbering,
}

impl Stream {
    fn push(&mut self, record: impl Into<Record>) {
        self.records.push(record.into());
    }

    fn kind(&self, thread: &SeenThread) -> TimeKind {
        let purpose = |frame: &Description| {
            let in_torch =
                frame.file.rsplit_once("-packages/torch/").map(|(_, path)| format!("/{path}"));
            let file = SourceFile {
                name: frame.file.clone(),
                path_in_torch: in_torch.unwrap_or_default(),
                owner: Owner::of_python_file(&frame.file),
                text: None,
                outline: Arc::default(),
            };
            Purpose::of(&file, &frame.function)
        };
        let sighting = Sighting {
            purpose: Purpose::of_stack(thread.frames.iter().map(purpose)),
            state: thread.state,
            holds_gil: thread.state == ThreadState::Running,
            is_at_an_op: false,
            has_open_collective: false,
            collection: None,
        };
        sighting.classify().0
    }

    fn stack(&mut self, caller: Option<StackId>, frame: &Description) -> StackId {
        let &Description { line, column, end_column, .. } = frame;
        let (owner, is_new) =
            (Owner::of_python_file(&frame.file), !self.numbering.has_name(&frame.file));
        let mut name = |text| self.numbering.name(text, |it| self.records.push(it));
        let (file, function) = (name(&frame.file), Some(name(&frame.function)));
        if is_new && owner != Owner::Framework {
            let found = Root::of(self.pid).and_then(|root| root.find(Path::new(&*frame.file)));
            let started = dltop_record::start_of(self.pid);
            let text = found.ok().and_then(|it| dltop_record::read_source(&it.path(), started));
            self.records.extend(text.map(|text| Source { file, text }.into()));
        }
        let location = Location { file, function, line, column, end_column, owner };
        self.numbering.stack(caller, location, |it| self.records.push(it))
    }
}
