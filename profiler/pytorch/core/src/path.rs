//! Where one thread is: its frames, the loops that they run, and how far each loop has come.
//!
//! If no op runs between two entries into an inner loop, the call stacks look as if that loop had
//! simply continued. Only the loops' iterators show that the outer one has begun another pass.

use std::ptr;
use std::sync::Arc;

use dltop_loops::{Held, Loop};
use dltop_trace::{Owner, ThreadId};

use crate::event::Event;
use crate::stack::{FrameFlags, Node, Position, Stack};

/// A loop, as one chain of callers reaches it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Level {
    /// The index of the frame that runs it, from the outermost.
    pub(crate) depth: usize,
    caller: Option<&'static Stack>,
    /// The address of its `SourceFile`.
    file: usize,
    pub(crate) source_loop: Loop,
}

/// The loops that `nodes` are running, outermost first.
pub(crate) fn levels(nodes: &[&'static Node]) -> impl Iterator<Item = Level> {
    nodes.iter().enumerate().flat_map(|(depth, node)| {
        node.loops.iter().map(move |&source_loop| {
            let file = ptr::from_ref(node.stack.file).addr();
            Level { depth, caller: node.stack.caller, file, source_loop }
        })
    })
}

/// Those of them that are outside the framework.
pub(crate) fn user_levels(nodes: &[&'static Node]) -> impl Iterator<Item = Level> {
    levels(nodes).filter(|level| nodes[level.depth].owner != Owner::Framework)
}

/// How far a loop has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Progress {
    /// A number that rises with each pass.
    At(i64),
    /// Its frame is in the loop's header, between two passes.
    InHeader,
    /// It has no iterator that can be read.
    Unknown,
}

struct RunningLoop {
    level: Level,
    progress: Progress,
}

/// Where a thread was when it was last looked at.
#[derive(Default)]
pub struct CallPath {
    /// The thread.
    pub thread: ThreadId,
    /// Its frames, outermost first.
    pub nodes: Vec<&'static Node>,
    /// A hash of the `nn.Module`s being called, or 0. It tells apart modules that share their code.
    pub modules: u64,
    /// The address of the innermost of those.
    pub module: usize,
    /// Its name.
    pub scope: Option<Arc<str>>,
    /// The address of the handler's frame, if a task of `asyncio` runs that.
    pub task: Option<usize>,
    /// The loops outside the framework, outermost first.
    running: Vec<RunningLoop>,
    /// Whether the outermost frame that has changed has only moved forwards in its code.
    moved_forwards: bool,
}

impl CallPath {
    /// The thread's stack, if it runs Python.
    #[inline]
    pub fn stack(&self) -> Option<&'static Stack> {
        self.nodes.last().map(|node| node.stack)
    }

    /// What its frames are doing.
    #[inline]
    pub fn flags(&self) -> FrameFlags {
        self.nodes.last().map(|node| node.flags).unwrap_or_default()
    }

    /// The depth of the frame that a server, a thread pool or a test runner has called.
    #[inline]
    pub fn handler(&self) -> Option<usize> {
        self.nodes.last()?.handler
    }

    /// The loops outside the framework, outermost first, as of [`Self::follow_loops`].
    #[inline]
    pub(crate) fn loops(&self) -> impl Iterator<Item = (Level, Progress)> {
        self.running.iter().map(|each| (each.level, each.progress))
    }

    pub(crate) fn last_progress(&self, level: Level) -> Progress {
        self.loops().find(|(each, _)| *each == level).map_or(Progress::Unknown, |(_, it)| it)
    }

    /// Drops the nodes that no longer match `positions`. The caller then adds the new ones.
    pub fn keep_matching(&mut self, positions: &[Position]) {
        let pairs = self.nodes.iter().zip(positions);
        let kept = pairs.take_while(|(node, position)| node.position == **position).count();
        self.moved_forwards = match (self.nodes.get(kept), positions.get(kept)) {
            (Some(old), Some(new)) => {
                old.position.code == new.code && old.position.offset < new.offset
            }
            _ => false,
        };
        self.nodes.truncate(kept);
    }

    /// How far a loop has come. `read` reads the iterator of the frame at a depth, given what lies
    /// beneath it on that frame's value stack.
    fn progress(&self, level: Level, read: impl Fn(usize, Held) -> Option<i64>) -> Progress {
        if !levels(&self.nodes).any(|each| each == level) {
            return Progress::Unknown;
        }
        let mut statements = self.nodes[level.depth].for_statements.iter();
        match statements.find(|it| it.number == level.source_loop.number).map(|it| it.beneath) {
            None => Progress::Unknown,
            Some(None) => Progress::InHeader,
            Some(Some(beneath)) => {
                read(level.depth, beneath).map_or(Progress::Unknown, Progress::At)
            }
        }
    }

    /// Works out which loop has begun another pass, once the nodes are up to date. `read` takes
    /// system calls, so it is not used while the thread moves forwards within the same loops.
    /// Returns a `LoopEntry` if the stacks alone would not show the new pass.
    pub fn follow_loops(
        &mut self,
        read: impl Fn(usize, Held) -> Option<i64>,
    ) -> Option<Event<'static>> {
        let pairs = self.running.iter().zip(user_levels(&self.nodes));
        let kept = pairs.take_while(|(old, new)| old.level == *new).count();
        self.running.truncate(kept);
        let was_in_header = self.running.iter().any(|each| each.progress == Progress::InHeader);
        if self.moved_forwards && !was_in_header && user_levels(&self.nodes).count() == kept {
            return None;
        }

        let mut advanced = None;
        for (index, level) in user_levels(&self.nodes).enumerate() {
            let progress = self.progress(level, &read);
            let Some(known) = self.running.get_mut(index) else {
                self.running.push(RunningLoop { level, progress });
                continue;
            };
            advanced = advanced.or(match (known.progress, progress) {
                (Progress::At(before), Progress::At(now)) if now > before => Some(index),
                // It has started again, so the loop around it has begun another pass.
                (Progress::At(before), Progress::At(now)) if now < before => index.checked_sub(1),
                _ => None,
            });
            known.progress = progress;
        }
        let index = advanced?;
        let inner = self.running[..kept].get(index + 1)?.level;
        let (stack, line) = (self.nodes[inner.depth].stack, inner.source_loop.line);
        Some(Event::LoopEntry { thread: self.thread, stack, line })
    }
}
