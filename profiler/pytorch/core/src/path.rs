//! Where one thread is: its frames, the loops that they run, and how far each loop has come.
//!
//! If no op runs between two entries into an inner loop, the call stacks look as if that loop had
//! simply continued. Only the loops' iterators show that the outer one has begun another pass.

use std::sync::Arc;
use std::{mem, ptr};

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
pub(crate) fn levels(nodes: &[&'static Node]) -> impl DoubleEndedIterator<Item = Level> {
    nodes.iter().enumerate().flat_map(levels_of)
}

/// Those of them that are outside the framework, from the frame at depth `from` on.
pub(crate) fn user_levels(nodes: &[&'static Node], from: usize) -> impl Iterator<Item = Level> {
    let frames = (from..).zip(&nodes[from..]);
    frames.filter(|(_, node)| node.owner != Owner::Framework).flat_map(levels_of)
}

fn levels_of(
    (depth, &node): (usize, &&'static Node),
) -> impl DoubleEndedIterator<Item = Level> + use<> {
    node.loops.iter().map(move |&source_loop| {
        let file = ptr::from_ref(node.stack.file).addr();
        Level { depth, caller: node.stack.caller, file, source_loop }
    })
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
    /// The positions of the first nodes, side by side so that they compare quickly.
    positions: Vec<Position>,
    /// How many of the nodes are those that `running` was worked out from.
    followed: usize,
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
        self.positions.extend(self.nodes[self.positions.len()..].iter().map(|it| it.position));
        let kept = self.positions.iter().zip(positions).take_while(|(old, new)| old == new).count();
        self.moved_forwards = match (self.positions.get(kept), positions.get(kept)) {
            (Some(old), Some(new)) => old.code == new.code && old.offset < new.offset,
            _ => false,
        };
        self.nodes.truncate(kept);
        self.positions.truncate(kept);
        self.followed = self.followed.min(kept);
    }

    /// How far a loop has come. `read` reads the iterator of the frame at a depth, given what lies
    /// beneath it on that frame's value stack.
    fn progress(&self, level: Level, read: impl Fn(usize, Held) -> Option<i64>) -> Progress {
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
        let followed = mem::replace(&mut self.followed, self.nodes.len());
        let mut kept = self.running.partition_point(|each| each.level.depth < followed);
        let mut count = kept;
        for level in user_levels(&self.nodes, followed) {
            if self.running.get(count).is_some_and(|each| each.level == level) {
                kept += 1;
            } else {
                self.running.truncate(count);
                self.running.push(RunningLoop { level, progress: Progress::Unknown });
            }
            count += 1;
        }
        self.running.truncate(count);
        let was_in_header = self.running.iter().any(|each| each.progress == Progress::InHeader);
        if self.moved_forwards && !was_in_header && count == kept {
            return None;
        }

        let mut advanced = None;
        for index in 0..count {
            let progress = self.progress(self.running[index].level, &read);
            let known = &mut self.running[index];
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
