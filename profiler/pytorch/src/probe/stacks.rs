//! From Python's frames to the core's stacks. A new frame's file is read and parsed with no lock held.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use dltop_loops::Held;
use dltop_pytorch_core::{CallPath, Description, Event, SourceFile, Stack, StackTable};
use dltop_trace::Owner;
use foldhash::HashMap;

use super::cells;
use super::lock::{assert_unlocked, lock};
use super::sources::Sources;
use crate::sys::{Frames, ProcessMemory};

const TOO_MANY: &str = "The program has too many call stacks: the later ones are cut short.";
const NO_SOURCE: &str = "Some code has no source file, or its file changed after Python read it, so \
                         its loops cannot be named.";

/// No other lock is taken while one of these is held.
pub struct Stacks {
    sources: &'static Sources,
    /// Only the step finder needs the loops in the framework's files.
    finds_steps: bool,
    memory: Option<ProcessMemory>,
    table: Mutex<StackTable>,
    files: Mutex<HashMap<String, &'static SourceFile>>,
    has_lacked_source: AtomicBool,
}

impl Stacks {
    pub fn new(sources: &'static Sources, finds_steps: bool) -> Self {
        let (table, files, has_lacked_source) = Default::default();
        Self {
            sources,
            finds_steps,
            memory: ProcessMemory::open().ok(),
            table,
            files,
            has_lacked_source,
        }
    }

    /// Brings the nodes of `path` up to date with `frames`. Any blind spot goes into `events`.
    pub fn trace(&self, frames: Frames<'_>, path: &mut CallPath, events: &mut Vec<Event<'static>>) {
        let positions = frames.positions();
        path.keep_matching(positions);
        while path.nodes.len() < positions.len() {
            let table = lock(&self.table);
            table.extend(&mut path.nodes, positions);
            let depth = path.nodes.len();
            let Some(&position) = positions.get(depth) else { return };
            if table.is_full() {
                return events.push(Event::BlindSpot(TOO_MANY.into()));
            }
            drop(table);
            let mut place = frames.describe(depth);
            let file = self.locate(&mut place, position.line_table);
            if file.owner == Owner::User
                && file.text.is_none()
                && !starts_a_child(frames, depth)
                && !self.has_lacked_source.swap(true, Ordering::Relaxed)
            {
                events.push(Event::BlindSpot(NO_SOURCE.into()));
            }
            lock(&self.table).insert(path.nodes.last().copied(), position, place, file);
        }
    }

    /// The stack of a frame that the compiler has traced, and no thread has run.
    pub fn invent(&self, caller: Option<&'static Stack>, mut place: Description) -> &'static Stack {
        let file = self.locate(&mut place, 0);
        self.on_top_of(caller, file, &place)
    }

    pub fn on_top_of(
        &self,
        caller: Option<&'static Stack>,
        file: &'static SourceFile,
        place: &Description,
    ) -> &'static Stack {
        lock(&self.table).stack(caller, file, place)
    }

    /// Reads the iterator of a `for` loop. It takes several system calls.
    pub fn progress(&self, frames: Frames<'_>, depth: usize, beneath: Held) -> Option<i64> {
        assert_unlocked();
        frames.progress(self.memory.as_ref()?, depth, beneath)
    }

    pub fn memory(&self) -> Option<&ProcessMemory> {
        self.memory.as_ref()
    }

    /// The file of a place. If that is a notebook's cell, the place is put in the cell's terms.
    fn locate(&self, place: &mut Description, line_table: usize) -> &'static SourceFile {
        let cell = cells::lock().find(line_table, &place.file);
        if let Some(cell) = &cell {
            place.file.clone_from(&cell.name);
            place.line += cell.lines_before;
        }
        self.file(&place.file, || match &cell {
            Some(cell) => self.sources.load_cell(cell),
            None => self.sources.load(&place.file, self.finds_steps),
        })
    }

    fn file(&self, path: &str, load: impl FnOnce() -> SourceFile) -> &'static SourceFile {
        if let Some(file) = lock(&self.files).get(path) {
            return file;
        }
        let file = load();
        lock(&self.files).entry(path.to_owned()).or_insert_with(|| Box::leak(Box::new(file)))
    }
}

/// Whether the frame is the `python -c` with which `multiprocessing` starts a process. It has no loop.
fn starts_a_child(frames: Frames<'_>, depth: usize) -> bool {
    depth == 0
        && (frames.runs(1, "spawn_main", "/multiprocessing/spawn.py")
            || frames.runs(1, "main", "/multiprocessing/forkserver.py"))
}
