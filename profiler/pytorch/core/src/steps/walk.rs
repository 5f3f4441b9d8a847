//! One thread's way through its scopes: which it has left, and which has begun another pass.

use std::ptr;

use dltop_trace::{Owner, ThreadId, Timestamp};

use super::doubts::Doubt;
use super::evidence::{Evidence, Observation};
use super::pass::Pass;
use super::scope::{Running, Scope};
use crate::op::Name;
use crate::path::{CallPath, Level, Progress, levels};
use crate::stack::{FrameFlags, Node, Stack};

/// Tells an observation from the others in its pass.
#[derive(PartialEq)]
struct Key {
    stack: Option<&'static Stack>,
    modules: u64,
    op: Option<Name>,
    /// Without columns, as in Python 3.10, only the instructions tell two calls on one line apart.
    /// A loop's frame is left out, since the test of a `while` is compiled twice.
    instructions: i32,
}

impl Key {
    fn new(path: &CallPath, observation: Observation<'_>) -> Self {
        let op = if let Observation::Op(name, _) = observation { Some(name.clone()) } else { None };
        let vague =
            path.nodes.iter().filter(|it| it.stack.place.column == 0 && it.loops.is_empty());
        let instructions = vague.fold(0_i32, |hash, it| hash.rotate_left(7) ^ it.position.offset);
        Self { stack: path.stack(), modules: path.modules, op, instructions }
    }
}

/// One run of a scope, from the first thing seen in it to the last.
pub(super) struct Entry {
    pub running: Running,
    /// Where its frame stood as it was entered, or for a handler, as it ran the model.
    pub stack: &'static Stack,
    /// When it was entered, and the thread's overhead then.
    pub start: (Timestamp, u64),
    /// The passes that have ended.
    pub passes: u64,
    /// What the current pass has done, outside any step loop within it.
    pub evidence: Evidence,
    /// Whether a step loop has run within the current pass.
    pub holds_steps: bool,
    /// Whether the rest of the current pass belongs to no step.
    pub is_spent: bool,
    /// Whether the recording began within the current pass.
    pub is_partial: bool,
    /// Whether it is a step loop that runs, this once, in the middle of another step.
    pub is_enclosed: bool,
    /// The line at which the first pass began, and the code that was called there.
    first_callee: (u32, usize),
    /// When one of these comes again, another pass has begun.
    first_op: Option<Key>,
    first_call: Option<Key>,
    ops: u64,
}

impl Entry {
    pub fn new(
        running: Running,
        path: &CallPath,
        start: (Timestamp, u64),
        is_partial: bool,
    ) -> Self {
        Self {
            running,
            stack: path.nodes[running.depth].stack,
            start,
            passes: 0,
            evidence: Evidence::empty(),
            holds_steps: false,
            is_spent: false,
            is_partial,
            is_enclosed: false,
            first_callee: callee(path, running.depth),
            first_op: None,
            first_call: None,
            ops: 0,
        }
    }

    pub fn scope(&self) -> Scope {
        self.running.scope
    }

    pub fn is_loop(&self) -> bool {
        matches!(self.scope(), Scope::Loop(_) | Scope::Unseen)
    }

    /// How the pass that begins at `path` differs from those before it.
    pub fn change(&self, path: &CallPath) -> Change {
        let (line, code) = callee(path, self.running.depth);
        let is_another = |call: &Key| call.stack == path.stack() && call.modules != path.modules;
        if line == self.first_callee.0 && code != self.first_callee.1 {
            Change::Function
        } else if self.first_call.as_ref().is_some_and(is_another) {
            Change::Module
        } else {
            Change::None
        }
    }

    pub fn begin_next_pass(&mut self) {
        self.passes += 1;
        self.evidence = Evidence::empty();
        self.holds_steps = false;
        self.is_spent = false;
        self.is_partial = false;
        self.first_op = None;
        self.first_call = None;
        self.ops = 0;
    }
}

/// What a line calls in one pass that it did not call in another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    None,
    /// As in a loop over callbacks.
    Function,
    /// As in a loop over layers.
    Module,
}

fn callee(path: &CallPath, depth: usize) -> (u32, usize) {
    let called = path.nodes.get(depth + 1).filter(|node| node.owner != Owner::Framework);
    (path.nodes[depth].stack.place.line, called.map_or(0, |node| node.position.code))
}

/// How a thread has moved since it was last seen.
pub(super) struct Movement {
    /// How many of its entries go on.
    pub kept: usize,
    /// By how many passes the innermost of those has advanced.
    pub passes: u64,
}

/// All that the step finder knows of one thread.
#[derive(Default)]
pub(super) struct Walk {
    pub thread: ThreadId,
    /// Outermost first.
    pub entries: Vec<Entry>,
    pub pass: Option<Pass>,
    /// In the order of their steps.
    pub doubts: Vec<Doubt>,
    /// Whether an optimiser has stepped in no loop that can be seen.
    pub has_unseen_loop: bool,
    /// Whether it is a task that goes on with a request which has been counted.
    pub is_resumed: bool,
    /// Whether only iterators have shown that what looked like another pass was none.
    pub has_false_jumps: bool,
    /// The loop just inside the open pass at its last call.
    pub loop_of_last_call: Option<Scope>,
    /// The frames at the last observation.
    previous: Vec<&'static Node>,
    /// The frame that the thread is watched for leaving: see [`StepBoundary`](super::StepBoundary).
    pub anchor: Option<usize>,
    /// The window or pause in which it was last observed.
    pub period: u64,
    /// When it was last observed, and when its last op ended.
    pub last_seen: Timestamp,
    pub last_activity: Timestamp,
    /// The probe's own time on this thread, and the part of it that came after the last activity.
    pub overhead_ns: u64,
    pub late_overhead_ns: u64,
}

impl Walk {
    pub fn new(thread: ThreadId, period: u64) -> Self {
        Self { thread, period, ..Self::default() }
    }

    pub fn is_new(&self) -> bool {
        self.previous.is_empty()
    }

    /// Compares the entries with the `scopes` that are running now.
    #[inline]
    pub fn movement(
        &mut self,
        scopes: &[Running],
        path: &CallPath,
        observation: Observation<'_>,
    ) -> Movement {
        let pairs = || self.entries.iter().map(|entry| &entry.running).zip(scopes);
        let is_same = |(old, new): &(&Running, &Running)| {
            old.scope == new.scope && (old.depth == new.depth || old.scope == Scope::Test)
        };
        let kept = pairs().take_while(is_same).count();
        // If its iterator has not moved, a loop has at most begun anew, within one that has.
        let at_or_around = |index: usize| {
            let may_have_moved = |&at: &usize| match (self.entries[at].running, scopes[at]) {
                (_, Running { scope: Scope::Test | Scope::Unseen, .. }) => false,
                (old, new) => {
                    !matches!(new.progress, Progress::At(_)) || old.progress != new.progress
                }
            };
            (0..=index).rfind(may_have_moved).map(|at| Movement { kept: at + 1, passes: 1 })
        };
        for (index, (old, new)) in pairs().take(kept).enumerate() {
            match (old.progress, new.progress) {
                (Progress::At(before), Progress::At(now)) if now > before => {
                    return Movement { kept: index + 1, passes: now.abs_diff(before) };
                }
                (Progress::At(before), Progress::At(now)) if now < before => {
                    let around = index.checked_sub(1).and_then(at_or_around);
                    return around.unwrap_or(Movement { kept: index, passes: 0 });
                }
                _ => {}
            }
        }
        let has_recurred = || kept == scopes.len() && self.recurs(kept, path, observation);
        let went_round = self.jumped_in(kept, path).or_else(|| has_recurred().then(|| kept - 1));
        let movement = went_round.and_then(at_or_around);
        let is_call = !matches!(observation, Observation::Op(..));
        self.has_false_jumps |= is_call && went_round.is_some() && movement.is_none();
        movement.unwrap_or(Movement { kept, passes: 0 })
    }

    /// Notes the observation, once the entries are those of `scopes`. `is_whole` says whether every
    /// op of the current pass is seen.
    #[inline]
    pub fn arrive(
        &mut self,
        scopes: &[Running],
        path: &CallPath,
        observation: Observation<'_>,
        is_whole: bool,
    ) {
        let in_open_pass = self.pass.map(|pass| pass.entry);
        for (at, (entry, running)) in self.entries.iter_mut().zip(scopes).enumerate() {
            // Between windows, the step loop's last reading stands until its pass ends.
            let is_unread = running.progress == Progress::Unknown && in_open_pass == Some(at);
            let progress = if is_unread { entry.running.progress } else { running.progress };
            entry.running = Running { progress, ..*running };
        }
        let pairs = self.previous.iter().zip(&path.nodes);
        let kept = pairs.take_while(|(old, new)| ptr::eq(**old, **new)).count();
        self.previous.truncate(kept);
        self.previous.extend_from_slice(&path.nodes[kept..]);

        let Some(entry) = self.entries.last_mut() else { return };
        match observation {
            Observation::Op(..) if !is_whole && entry.first_call.is_some() => entry.first_op = None,
            Observation::Op(..) => {
                entry.ops += 1;
                // A window may begin inside an op, whose inner ops then look like top-level ones and
                // never recur. So such a pass picks a later op from time to time.
                if entry.first_op.is_none() || !is_whole && entry.ops.is_power_of_two() {
                    entry.first_op = Some(Key::new(path, observation));
                }
            }
            Observation::ModuleCall { .. } | Observation::Backward | Observation::OptimizerStep
                if entry.first_call.is_none() =>
            {
                entry.first_call = Some(Key::new(path, observation));
            }
            _ => {}
        }
    }

    /// The entry within which a frame has jumped backwards.
    fn jumped_in(&self, kept: usize, path: &CallPath) -> Option<usize> {
        let entries = &self.entries[..kept];
        let mut pairs = self.previous.iter().zip(&path.nodes);
        let depth = pairs.position(|(old, new)| !ptr::eq(*old, *new) && old.stack != new.stack)?;
        let handler = entries.iter().position(|it| matches!(it.scope(), Scope::Handler(..)));
        let (old, new) = (self.previous[depth], path.nodes[depth]);
        if let Some(handler) = handler.filter(|&at| depth < entries[at].running.depth) {
            return Some(handler);
        }
        // Code outside Python, such as autograd's engine, also calls a function again.
        let is_jump = old.position.code == new.position.code
            && new.position.offset < old.position.offset
            && new.owner != Owner::Framework
            && !new.flags.contains(FrameFlags::STARTING_BACKWARD);
        if !is_jump {
            return None;
        }
        let holds_both = |it: &Level| it.depth < depth || old.loops.contains(&it.source_loop);
        let innermost = levels(&path.nodes[..=depth]).rfind(holds_both);
        let is_inside =
            |at: &usize| innermost.is_none_or(|it| it.depth < entries[*at].running.depth);
        handler.filter(is_inside).or_else(|| {
            let scope = Scope::Loop(innermost?);
            entries.iter().position(|entry| entry.scope() == scope)
        })
    }

    /// Whether the innermost entry has come back to where its pass began. A loop around a single
    /// call need not move at all in any frame of the user's.
    fn recurs(&self, kept: usize, path: &CallPath, observation: Observation<'_>) -> bool {
        let Some(entry) = self.entries[..kept].last() else { return false };
        let first = match observation {
            Observation::Op(..) => &entry.first_op,
            Observation::ModuleCall { .. } | Observation::Backward | Observation::OptimizerStep => {
                &entry.first_call
            }
            _ => return false,
        };
        let Some(first) = first.as_ref().filter(|first| first.stack == path.stack()) else {
            return false;
        };
        // A loop of the framework's, inside the entry, would explain it too.
        let is_innermost = match (entry.scope(), levels(&path.nodes).next_back()) {
            (Scope::Loop(level), last) => last == Some(level),
            (_, last) => last.is_none_or(|level| level.depth < entry.running.depth),
        };
        is_innermost && !entry.evidence.is_empty() && *first == Key::new(path, observation)
    }
}
