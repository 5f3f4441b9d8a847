//! Tells apart the coroutines that take turns on one thread.
//!
//! Most handlers run their model without an `await` in between, and their thread is followed as one.
//! Once a handler has come back from an `await` after running a model, each of its tasks is followed
//! as a thread of its own. A task is known by its handler's frame.

use dltop_trace::{ThreadId, Timestamp};
use foldhash::{HashMap, HashSet};

use super::Steps;
use super::evidence::Observation;
use super::scope::{self, Scope};
use crate::path::CallPath;
use crate::stack::Node;

/// Past this many frames, all are forgotten.
const MAX_TASKS: usize = 4096;
/// Nothing shows a task's end, so its request ends once it has run no op for this long.
const IDLE_NS: u64 = 1_000_000_000;

/// What a task is doing as it is seen.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    /// Nothing that its walk does not know of.
    Usual,
    /// Going on with a request that has been ended as a step.
    Resumed,
}

struct Task {
    alias: ThreadId,
    /// Where it was last seen, and whether it had called a module by then.
    nodes: Vec<&'static Node>,
    has_called: bool,
}

#[derive(Default)]
pub(super) struct Tasks {
    by_frame: HashMap<usize, Task>,
    created: u32,
    last_frame: usize,
    /// The handlers that await in the middle of their work.
    suspending: HashSet<Scope>,
    /// Each thread that is running a task of one of those, with that task's alias.
    aliases: Vec<(ThreadId, ThreadId)>,
}

/// `None` for a task's alias.
pub(super) fn real(thread: ThreadId) -> Option<ThreadId> {
    (thread.0 <= u32::MAX / 2).then_some(thread)
}

impl Tasks {
    /// What the step finder knows a thread as, just now.
    #[inline]
    pub fn alias(&self, thread: ThreadId) -> ThreadId {
        self.aliases.iter().find(|(real, _)| *real == thread).map_or(thread, |&(_, alias)| alias)
    }
}

impl Steps {
    /// Ends the requests of tasks that have long been idle. Returns whether there were any.
    pub fn leave_idle_tasks(&mut self, time: Timestamp) -> bool {
        let idle = self.walks.iter().filter(|walk| {
            real(walk.thread).is_none()
                && walk.entries.len() == 1
                && time.ns_since(walk.last_seen) > IDLE_NS
        });
        let idle = Vec::from_iter(idle.map(|walk| walk.thread));
        idle.iter().for_each(|&task| self.leave(task, time, time));
        !idle.is_empty()
    }

    /// Works out which task a thread is running at `path`.
    #[inline]
    pub(super) fn follow_task(
        &mut self,
        path: &CallPath,
        observation: Observation<'_>,
        time: Timestamp,
    ) -> Turn {
        self.tasks.aliases.retain(|(real, _)| *real != path.thread);
        let (Some(frame), Some(depth), None) = (path.task, path.handler(), &self.test) else {
            return Turn::Usual;
        };
        let is_in =
            |steps: &Self, thread| steps.walk(thread).is_some_and(|it| !it.entries.is_empty());
        let goes_on = self.tasks.last_frame == frame && is_in(self, path.thread);
        let tasks = &mut self.tasks;
        tasks.last_frame = frame;
        if tasks.by_frame.len() >= MAX_TASKS {
            tasks.by_frame.clear();
        }
        let task = tasks.by_frame.entry(frame).or_insert_with(|| {
            tasks.created = (tasks.created + 1) % (u32::MAX / 2);
            Task { alias: ThreadId(u32::MAX - tasks.created), nodes: Vec::new(), has_called: false }
        });
        // A new task can have the frame of one that has ended. It starts from the top, though.
        let mut pairs =
            task.nodes.iter().zip(&path.nodes).skip(depth).map(|(a, b)| (a.position, b.position));
        let change = pairs.find(|(old, new)| old != new);
        let is_further =
            change.is_some_and(|(old, new)| old.code == new.code && old.offset < new.offset);
        let is_resumed = task.has_called && is_further;
        task.has_called = is_resumed
            || matches!(observation, Observation::ModuleCall { .. })
            || path.modules != 0;
        task.nodes.clone_from(&path.nodes);

        let (alias, handler) = (task.alias, scope::handler(path.nodes[depth]));
        if is_resumed && !goes_on && tasks.suspending.insert(handler) {
            self.leave(path.thread, time, time);
        }
        if !self.tasks.suspending.contains(&handler) {
            return Turn::Usual;
        }
        self.tasks.aliases.push((path.thread, alias));
        if is_resumed && !is_in(self, alias) { Turn::Resumed } else { Turn::Usual }
    }
}
