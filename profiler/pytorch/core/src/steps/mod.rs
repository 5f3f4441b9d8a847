//! Finds the activities and the steps of a program that marks none.
//!
//! | File | Job |
//! |---|---|
//! | [`scope`] | Lists what may have steps on a stack: loops, a request's handler, a test |
//! | [`walk`] | Works out which of those a thread has left, or gone round in |
//! | [`evidence`] | Says what an op or a call shows |
//! | [`follow`] | Acts on both |
//! | [`roles`] | Decides what a scope's passes are |
//! | [`pass`], [`doubts`] | Open and close passes, and join those that prove to be parts of one |
//! | [`tasks`] | Tells apart the coroutines that take turns on one thread |
//! | [`test_phases`] | Starts afresh for each test |
//! | [`ledger`] | Writes the steps of all threads as one sequence |
//!
//! The finder also runs between the [`windows`] of a sampled recording, on calls and [`samples`].

mod activity;
mod doubts;
mod evidence;
mod follow;
mod ledger;
mod pass;
mod roles;
mod samples;
mod scope;
mod tasks;
mod test_phases;
mod walk;
mod windows;

use std::mem;

use dltop_trace::{ActivityId, OpId, ThreadId, Timestamp};
use foldhash::HashMap;

pub(crate) use evidence::is_update;
pub use evidence::{Evidence, Observation};
pub use scope::NamedStep;
pub use test_phases::TestPhase;

use crate::event::{Now, Sink};
use crate::path::CallPath;
use crate::stack::FrameFlags;
use activity::Activities;
use ledger::Ledger;
use scope::{Scope, Scopes, Setting};
use tasks::{Tasks, Turn};
use test_phases::RunningTest;
use walk::Walk;

/// Past this many threads, those that are in no scope are forgotten.
const MAX_THREADS: usize = 256;

/// The step finder has news. The thread that brought it gathers what
/// [`State::mark_steps`](crate::State::mark_steps) needs, which is slow, and then calls that.
#[derive(Clone, Copy)]
pub struct StepBoundary {
    /// The depth of a frame with whose return the thread leaves all its steps. No op need follow
    /// that, so the caller watches the frame, and then calls [`Steps::leave`].
    pub anchor: Option<usize>,
}

/// What has happened that bears on more than steps.
#[derive(Default)]
pub(crate) struct News {
    /// The activity of the last step that was captured whole.
    pub captured: Option<ActivityId>,
    /// Whether the program, between windows, has begun something that none has shown.
    pub wants_window: bool,
}

/// What all threads have in common.
#[derive(Default)]
struct Shared {
    /// A data loader's worker has no steps.
    is_enabled: bool,
    named: Option<NamedStep>,
    activities: Activities,
    ledger: Ledger,
    /// Whether a pass has run a model. From then on, one that runs none is no step.
    has_model: bool,
    has_backward: bool,
    stepping_activities: usize,
    /// Whether each [lone call](scope::lone_call) has come again.
    lone_calls: HashMap<Scope, bool>,
    /// Whether the program was running before the recording began.
    began_late: bool,
    is_capturing: bool,
    /// Counts the windows and the pauses between them.
    period: u64,
    last_op: OpId,
    news: News,
}

/// One thread's state and the shared one, at one moment.
struct Finder<'a> {
    walk: &'a mut Walk,
    others: [&'a [Walk]; 2],
    shared: &'a mut Shared,
    time: Timestamp,
}

/// The step finder. All threads share it.
#[derive(Default)]
pub struct Steps {
    shared: Shared,
    walks: Vec<Walk>,
    /// The position of the thread that was looked up last.
    latest: usize,
    test: Option<RunningTest>,
    tasks: Tasks,
    /// Autograd's thread for a device, and the thread that began the last backward pass.
    autograd_thread: Option<ThreadId>,
    backward_thread: ThreadId,
}

impl Steps {
    /// With `named`, only that loop or function has steps. `began_late` says that the program has
    /// been running unseen.
    pub fn new(is_enabled: bool, named: Option<NamedStep>, began_late: bool) -> Self {
        let shared =
            Shared { is_enabled, named, began_late, is_capturing: true, ..Shared::default() };
        Self { shared, ..Self::default() }
    }

    /// How many steps have ended.
    pub fn finished(&self) -> u64 {
        self.shared.ledger.finished
    }

    /// The index of the step under way, or else of the next.
    pub fn index(&self) -> u64 {
        self.shared.ledger.next_index()
    }

    /// How many activities have ended a step.
    pub fn activities(&self) -> usize {
        self.shared.stepping_activities
    }

    /// Notes that a thread worked until `now`, and that the probe then took `overhead_ns`.
    #[inline]
    pub fn active_until(&mut self, now: Now, overhead_ns: u64) {
        if let Some(walk) = self.waiting_for(now.thread) {
            walk.last_activity = now.time;
            walk.late_overhead_ns = overhead_ns;
            walk.overhead_ns += overhead_ns;
        }
    }

    /// Notes that a thread has been compiling until `now`.
    pub fn compiled_until(&mut self, now: Now) {
        self.active_until(now, 0);
        if let Some(pass) = self.waiting_for(now.thread).and_then(|walk| walk.pass.as_mut()) {
            pass.is_long = true;
        }
    }

    /// Notes time that the probe took on `thread` before the program's work.
    #[inline]
    pub fn charge(&mut self, thread: ThreadId, overhead_ns: u64) {
        if let Some(walk) = self.waiting_for(thread) {
            walk.overhead_ns += overhead_ns;
        }
    }

    /// Follows a thread to `path`.
    #[inline]
    pub fn observe(
        &mut self,
        path: &CallPath,
        observation: Observation<'_>,
        time: Timestamp,
    ) -> Option<StepBoundary> {
        // A loader's transforms may be modules too.
        let is_in_fetch =
            observation != Observation::Fetch && path.flags().contains(FrameFlags::FETCHING);
        if !self.shared.is_enabled || path.nodes.is_empty() || is_in_fetch {
            return None;
        }
        let thread = path.thread;
        if observation == Observation::Backward {
            self.backward_thread = thread;
            self.shared.has_backward = true;
        }
        let test_setting = self.test.as_mut().map(|test| test.setting(path));
        let turn = self.follow_task(path, observation, time);
        let mut finder = self.finder(Now { thread: self.tasks.alias(thread), time });
        finder.walk.is_resumed = turn == Turn::Resumed;
        let has_unseen_loop = finder.walk.has_unseen_loop;
        let mut scopes = match &finder.shared.named {
            Some(named) => named.scopes(path),
            None => {
                scope::scopes(path, test_setting.unwrap_or(Setting::Program { has_unseen_loop }))
            }
        };
        if test_setting.is_none()
            && scopes.iter().all(|it| it.scope == Scope::Unseen || !it.may_infer)
        {
            finder.add_repeated_call(&mut scopes, path, observation);
        }
        let has_begun = match observation {
            Observation::Sample => finder.follow_sample(&scopes, path),
            _ => finder.follow(&scopes, path, observation),
        };
        if !finder.shared.is_capturing {
            finder.shared.news.wants_window |= finder.is_unfamiliar(observation);
        }
        finder.boundary(path, has_begun)
    }

    /// Notes that an optimiser's step, which was observed at `path`, has ended.
    pub fn optimizer_ended(&mut self, path: &CallPath, time: Timestamp) -> Option<StepBoundary> {
        let Shared { is_enabled, named, .. } = &self.shared;
        if !is_enabled || named.is_some() || self.test.is_some() || path.nodes.is_empty() {
            return None;
        }
        let mut finder = self.finder(Now { thread: self.tasks.alias(path.thread), time });
        finder.end_update(path);
        finder.boundary(path, false)
    }

    /// Ends a thread's steps where their work ended, as its anchor was gone at the time `checked`.
    /// If the thread has been seen since, its next observation asks for a new anchor.
    pub fn leave(&mut self, thread: ThreadId, checked: Timestamp, time: Timestamp) {
        let mut finder = self.finder(Now { thread, time });
        finder.walk.anchor = None;
        if finder.walk.last_seen <= checked {
            finder.leave_all_but(0);
            finder.announce_doubts();
        }
    }

    /// Notes that the program begins a notebook's cell. The loops that follow are seen from their start.
    pub fn note_fresh_start(&mut self) {
        self.shared.began_late = false;
    }

    /// Ends every thread's steps, as their loops are over.
    pub fn leave_all(&mut self, time: Timestamp) {
        for at in 0..self.walks.len() {
            self.leave(self.walks[at].thread, Timestamp(u64::MAX), time);
        }
    }

    /// The step that the user has named, if none was found there.
    pub fn missed_named_step(&self) -> Option<&NamedStep> {
        self.shared.named.as_ref().filter(|_| self.shared.is_enabled && self.finished() == 0)
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.shared.is_enabled
    }

    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.shared.ledger.events.is_empty()
    }

    /// Writes what has been found, and returns what follows from it.
    pub(crate) fn write_events(&mut self, sink: &mut impl Sink) -> News {
        self.shared.ledger.events.drain(..).for_each(|event| sink.push(event));
        mem::take(&mut self.shared.news)
    }

    /// Notes that `thread` runs backward ops on a device, for the thread that began the pass.
    pub(crate) fn note_autograd_thread(&mut self, thread: ThreadId) {
        self.autograd_thread = Some(thread).filter(|_| thread != self.backward_thread);
    }

    /// Notes what an op has shown, where its thread was last observed.
    #[inline]
    pub(crate) fn note(&mut self, now: Now, evidence: Evidence) {
        if self.shared.is_enabled && !evidence.is_empty() {
            self.finder(Now { thread: self.tasks.alias(now.thread), ..now }).note(evidence);
        }
    }

    /// Notes the latest op's number, and how many ops it was with those inside it.
    #[inline]
    pub(crate) fn count_ops(&mut self, thread: ThreadId, last: OpId, ops: u64) {
        self.shared.last_op = last;
        if let Some(pass) = self.waiting_for(thread).and_then(|walk| walk.pass.as_mut()) {
            pass.ops += ops;
        }
    }

    /// What a thread's open pass means for its next op.
    #[inline]
    pub(crate) fn position(&mut self, thread: ThreadId) -> Position {
        let Some(pass) = self.waiting_for(thread).and_then(|walk| walk.pass) else {
            return Position::default();
        };
        Position {
            after_backward: pass.evidence.contains(Evidence::BACKWARD).then_some(pass.op_before),
            inference: pass.activity.filter(|&id| !self.shared.activities[id].differentiates()),
        }
    }

    /// Notes that a backward pass depends on what the steps of `id` computed.
    #[inline]
    pub(crate) fn note_read(&mut self, id: ActivityId) {
        self.shared.activities[id].is_read = true;
    }

    fn walk(&self, thread: ThreadId) -> Option<&Walk> {
        self.walks.iter().find(|walk| walk.thread == thread)
    }

    #[inline]
    fn find(&mut self, thread: ThreadId) -> Option<usize> {
        if self.walks.get(self.latest).is_none_or(|walk| walk.thread != thread) {
            self.latest = self.walks.iter().position(|walk| walk.thread == thread)?;
        }
        Some(self.latest)
    }

    /// The thread whose step waits for the ops of `thread`.
    #[inline]
    fn waiting_for(&mut self, thread: ThreadId) -> Option<&mut Walk> {
        let is_autograd = self.autograd_thread == Some(thread);
        let thread = if is_autograd { self.backward_thread } else { thread };
        let at = self.find(self.tasks.alias(thread))?;
        Some(&mut self.walks[at])
    }

    #[inline]
    fn finder(&mut self, Now { thread, time }: Now) -> Finder<'_> {
        let at = self.find(thread).unwrap_or_else(|| {
            if self.walks.len() >= MAX_THREADS {
                self.walks.retain(|walk| !walk.entries.is_empty());
            }
            self.walks.push(Walk::new(thread, self.shared.period));
            self.walks.len() - 1
        });
        let (before, rest) = self.walks.split_at_mut(at);
        let (walk, after) = rest.split_at_mut(1);
        Finder { walk: &mut walk[0], others: [before, after], shared: &mut self.shared, time }
    }
}

/// What a thread's open pass means for an op.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    /// If the pass has run a backward pass, the last op before it began.
    pub after_backward: Option<OpId>,
    /// Its activity, if that runs no backward pass.
    pub inference: Option<ActivityId>,
}

impl Finder<'_> {
    /// From its second time on, a lone call is a request.
    fn add_repeated_call(
        &mut self,
        scopes: &mut Scopes,
        path: &CallPath,
        observation: Observation<'_>,
    ) {
        let shared = &mut *self.shared;
        let Some(call) = scope::lone_call(path).filter(|_| shared.named.is_none()) else { return };
        // A call with gradients, in a program that trains, is only a part of some step.
        if matches!(observation, Observation::ModuleCall { has_grad } if !has_grad || !shared.has_backward)
        {
            shared.lone_calls.entry(call.scope).and_modify(|again| *again = true).or_default();
        }
        if shared.lone_calls.get(&call.scope) == Some(&true) {
            scopes.insert(scopes.partition_point(|it| it.depth < call.depth), call);
        }
    }

    #[inline]
    fn boundary(&mut self, path: &CallPath, has_begun: bool) -> Option<StepBoundary> {
        let entries = &self.walk.entries;
        // A coroutine's frame is off the stack at each `await`, and its loops go on after that.
        let may_suspend = || {
            path.flags().contains(FrameFlags::IN_A_TASK) && entries.iter().any(walk::Entry::is_loop)
        };
        let outermost =
            entries.first().filter(|it| !matches!(it.scope(), Scope::Test | Scope::Unseen));
        let anchor = outermost
            .filter(|_| !may_suspend() && self.walk.thread == path.thread)
            .map(|entry| entry.running.depth);
        let has_news = has_begun
            | (mem::replace(&mut self.walk.anchor, anchor) != anchor)
            | !self.shared.ledger.events.is_empty()
            | self.shared.news.wants_window;
        has_news.then_some(StepBoundary { anchor })
    }
}
