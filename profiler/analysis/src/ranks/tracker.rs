//! Follows one process's collectives and stalls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use dltop_trace::{
    Collective, CollectiveKind, ExitCause, Group, GroupId, MarkKind, Owner, StalledCall,
    StalledThread, ThreadState, TimeKind, Timestamp,
};
use serde::{Serialize, Serializer};

use crate::resolve::{Context, Event, StallPicture};
use crate::{Place, text, time};

const MAX_GROUPS: usize = 4096;
/// The ranks are compared by the durations of each group's latest calls.
const KEPT_DURATIONS: usize = 1024;
/// A failed job's ranks are compared by their last calls.
const KEPT_CALLS: usize = 8;
/// The lines at which earlier stalls ended.
const MAX_LINES: usize = 64;

/// A process's part in its job's collectives, and where it has stalled.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Communication {
    /// Its process groups.
    pub groups: BTreeMap<GroupId, GroupSummary>,
    /// Its latest picture, and whether it has made progress since.
    pub(super) latest: Option<(Arc<Stalled>, bool)>,
    /// Its longest stall that no whole step has followed.
    pub(super) longest: Option<Arc<Stalled>>,
    /// Its last collectives, as a picture with no threads.
    pub(super) last_calls: Option<Arc<Stalled>>,
    /// The longest stall that has ended at each line.
    pub(super) survived: Vec<(Place, u64)>,
    /// Tells its job from others in the trace, if it has a group.
    pub(super) job: Option<u32>,
    pub(super) began_unix_ns: u64,
    /// The time of its last event.
    pub(super) last_heard: Timestamp,
    pub(super) exit: Option<ExitCause>,
    pub(super) has_ended: bool,
    /// Whether dltop's debugger has paused another process, since this one's last step.
    pub(super) has_paused_peer: bool,
}

impl Communication {
    /// Whether it has collectives whose ends were seen, so that its arrivals can be compared.
    pub fn has_durations(&self) -> bool {
        self.groups.values().any(|group| !group.durations.is_empty())
    }
}

/// One process group, as one of its ranks sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupSummary {
    /// What to call it: `the default group`, `group 3 (mesh_tp)`.
    pub title: Arc<str>,
    /// Its ranks.
    pub members: Arc<[u32]>,
    /// Its calls of each kind, by the kind's name.
    pub calls: BTreeMap<&'static str, CallTotal>,
    pub(super) key: GroupKey,
    pub(super) is_counted_whole: bool,
    /// The number of its latest collective, and when that was made.
    pub(super) latest: (u64, Timestamp),
    /// The numbers and durations of its latest collectives after the first step.
    pub(super) durations: VecDeque<(u64, u64)>,
}

/// What is the same in each of a group's ranks: its name, its backend, and how many groups had both before.
pub(super) type GroupKey = (Arc<str>, Arc<str>, usize);

impl GroupSummary {
    /// Its name in torch.
    pub fn name(&self) -> &str {
        &self.key.0
    }

    /// `gloo`, `nccl`.
    pub fn backend(&self) -> &str {
        &self.key.1
    }
}

/// Some collective calls.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CallTotal {
    /// How many.
    pub calls: u64,
    /// Their size.
    pub bytes: u64,
    /// Their time from call to end, if their backend shows their ends.
    pub duration_ns: Option<u64>,
}

/// One picture of a process.
#[derive(Debug)]
pub(super) struct Stalled {
    pub duration_ns: u64,
    pub time: Timestamp,
    pub parent: u32,
    /// The one that runs the model comes first.
    pub threads: Vec<Thread>,
    /// Each with its innermost line outside the framework.
    pub calls: Vec<(StalledCall, Option<Place>)>,
}

/// One of Python's threads, at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Thread {
    /// The kernel's number for it.
    pub id: u32,
    /// Its frames, outermost first. Most of the framework's may be left out.
    pub frames: Vec<Place>,
    /// The op that it is in, if that was seen to start.
    pub op: Option<Arc<str>>,
    /// What its time goes to.
    #[serde(serialize_with = "kind_key")]
    pub kind: TimeKind,
    /// Whether it runs or waits.
    #[serde(serialize_with = "state_key")]
    pub state: ThreadState,
    /// Whether it has lately used a core for more than polling.
    #[serde(rename = "busy")]
    pub is_busy: bool,
    #[serde(skip)]
    pub(super) has_moved: bool,
    /// The first lines of the loops that it is in, outermost first.
    #[serde(skip)]
    pub(super) loops: Vec<Place>,
}

impl Thread {
    /// Its innermost line of the user's own, or else outside the framework, or else of any code.
    pub fn line(&self) -> Option<&Place> {
        let of = |owner| self.frames.iter().rfind(|frame| frame.owner == owner);
        of(Owner::User).or(of(Owner::Library)).or(self.frames.last())
    }

    /// The frames of the framework's that its own code has called.
    pub fn callees(&self) -> &[Place] {
        let own = self.frames.iter().rposition(|frame| frame.owner != Owner::Framework);
        &self.frames[own.map_or(0, |last| last + 1)..]
    }

    /// Whether its innermost loop is a `while` whose condition has this text.
    pub(super) fn polls(&self, text: &str) -> bool {
        let header = self.loops.last().and_then(Place::text).unwrap_or_default();
        header.trim_start().starts_with("while") && header.contains(text)
    }

    fn of(thread: &StalledThread, Context { definitions, .. }: &Context) -> Self {
        let &StalledThread { os_thread: id, stack, op, kind, state, is_busy, has_moved, .. } =
            thread;
        let mut frames =
            Vec::from_iter(definitions.frames(stack).map(|it| definitions.place(&it.location)));
        // A forked worker's outer frames are its parent's.
        let start = frames.iter().position(|it| it.function.as_deref() == Some("_worker_loop"));
        frames.truncate(start.map_or(usize::MAX, |at| at + 1));
        frames.reverse();
        let levels = stack.map(|stack| definitions.levels(stack)).unwrap_or_default();
        let own = levels.iter().filter(|level| level.owner != Owner::Framework);
        let loops = own.map(|level| definitions.loop_place(level)).collect();
        let op = op.map(|name| definitions.name(name));
        Self { id, frames, op, kind, state, is_busy, has_moved, loops }
    }
}

fn line(call: &Collective, Context { definitions, .. }: &Context) -> Option<Place> {
    definitions.own_location(call.stack).map(|at| definitions.place(&at))
}

fn kind_key<S: Serializer>(kind: &TimeKind, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(time::kind_key(*kind))
}

fn state_key<S: Serializer>(state: &ThreadState, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(time::state_key(*state))
}

#[derive(Clone, Default)]
pub(crate) struct Tracker {
    seen: Communication,
    last_calls: VecDeque<Collective>,
    has_steps: bool,
    /// The steps that have ended since the longest stall. An error ends the one that it is raised in.
    steps_since_longest: u64,
}

impl Tracker {
    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        let seen = &mut self.seen;
        match *event {
            Event::Sample(sample) => seen.last_heard = seen.last_heard.max(sample.end()),
            Event::Group(group) => self.add_group(group),
            Event::Collective(collective) => {
                seen.last_heard = seen.last_heard.max(collective.time);
                let call = collective.call;
                let Some(group) = seen.groups.get_mut(&call.group) else { return };
                let total = group.calls.entry(call.kind.name()).or_default();
                total.calls += 1;
                total.bytes = total.bytes.saturating_add(collective.bytes);
                group.note(call.kind, call.sequence, collective.time);
                if !call.kind.is_between_two() {
                    self.last_calls.truncate(KEPT_CALLS - 1);
                    self.last_calls.push_front(*collective);
                }
            }
            Event::CollectiveEnded(end) => {
                let Some(group) = seen.groups.get_mut(&end.call.group) else { return };
                let total = &mut group.calls.entry(end.call.kind.name()).or_default().duration_ns;
                *total = Some(total.unwrap_or(0).saturating_add(end.duration_ns));
                if self.has_steps && !end.call.kind.is_between_two() {
                    if group.durations.len() == KEPT_DURATIONS {
                        group.durations.pop_front();
                    }
                    group.durations.push_back((end.call.sequence, end.duration_ns));
                }
            }
            Event::Stalled(picture) => self.add_picture(picture, context),
            Event::Resumed(_) => seen.latest.iter_mut().for_each(|(_, is_over)| *is_over = true),
            Event::StepEnded(_) => self.count_steps(1),
            Event::StepsCounted(counted) => self.count_steps(counted.steps),
            Event::Mark(mark) if mark.kind == MarkKind::PeerPaused => seen.has_paused_peer = true,
            Event::Exiting(cause) => seen.exit = Some(cause),
            Event::Ended(_) => seen.has_ended = true,
            _ => {}
        }
    }

    pub fn summary(&self, context: &Context) -> Communication {
        let with_line = |&(mut collective): &Collective| {
            // The ranks' parts of an all-gather may differ in size.
            if collective.call.kind == CollectiveKind::AllGather {
                collective.bytes = 0;
            }
            (StalledCall { collective, is_open: None }, line(&collective, context))
        };
        let last_calls = self.last_calls.front().map(|last| {
            let calls = self.last_calls.iter().rev().map(with_line).collect();
            Arc::new(Stalled {
                duration_ns: 0,
                time: last.time,
                parent: 0,
                threads: Vec::new(),
                calls,
            })
        });
        Communication {
            began_unix_ns: context.process.started_unix_ns,
            last_calls,
            ..self.seen.clone()
        }
    }

    fn add_group(&mut self, group: &Group) {
        self.seen.job.get_or_insert(group.job);
        let groups = &mut self.seen.groups;
        if groups.contains_key(&group.id) || groups.len() == MAX_GROUPS {
            return;
        }
        let [name, description, backend] =
            [&group.name, &group.description, &group.backend].map(|it| text::harmless(it));
        let title = match &*description {
            "default_pg" => "the default group".to_owned(),
            "" | "undefined" => format!("group {name}"),
            _ => format!("group {name} ({description})"),
        };
        let namesakes = groups.values().filter(|it| (it.name(), it.backend()) == (&name, &backend));
        let summary = GroupSummary {
            key: (name.as_str().into(), backend.as_str().into(), namesakes.count()),
            title: title.into(),
            members: group.members[..].into(),
            calls: BTreeMap::new(),
            is_counted_whole: group.is_counted_whole,
            latest: Default::default(),
            durations: VecDeque::new(),
        };
        groups.insert(group.id, summary);
    }

    fn add_picture(
        &mut self,
        StallPicture { stall, threads, calls }: &StallPicture,
        context: &Context,
    ) {
        let seen = &mut self.seen;
        seen.last_heard = seen.last_heard.max(stall.time);
        for StalledCall { collective, .. } in calls {
            if let Some(group) = seen.groups.get_mut(&collective.call.group) {
                group.note(collective.call.kind, collective.call.sequence, collective.time);
            }
        }
        let mut threads = Vec::from_iter(threads);
        threads.sort_by_key(|it| {
            (it.thread != Some(context.model_thread), it.os_thread != context.process.pid)
        });
        let stalled = Arc::new(Stalled {
            duration_ns: stall.time.ns_since(stall.since),
            time: stall.time,
            parent: stall.parent,
            threads: threads.into_iter().map(|thread| Thread::of(thread, context)).collect(),
            calls: calls.iter().map(|it| (*it, line(&it.collective, context))).collect(),
        });
        let before = seen.latest.replace((stalled.clone(), false));
        // A thread that has just moved may be on its way out, by an error.
        let is_settled = stalled.threads.first().is_none_or(|thread| !thread.has_moved);
        let before = before.filter(|(_, is_over)| !is_over).map(|(before, _)| before);
        if let Some(settled) = Some(stalled).filter(|_| is_settled).or(before)
            && seen.longest.as_ref().is_none_or(|it| it.duration_ns <= settled.duration_ns)
        {
            (seen.longest, self.steps_since_longest) = (Some(settled), 0);
        }
    }

    fn count_steps(&mut self, steps: u64) {
        let seen = &mut self.seen;
        (self.has_steps, seen.has_paused_peer) = (true, false);
        self.steps_since_longest = self.steps_since_longest.saturating_add(steps);
        let Some(stalled) = seen.longest.take_if(|_| self.steps_since_longest > 1) else { return };
        let Some(line) = stalled.threads.first().and_then(Thread::line) else { return };
        match seen.survived.iter().position(|(known, _)| known.same_line(line)) {
            Some(at) => seen.survived[at].1 = seen.survived[at].1.max(stalled.duration_ns),
            None if seen.survived.len() < MAX_LINES => {
                seen.survived.push((line.clone(), stalled.duration_ns));
            }
            None => {}
        }
    }
}

impl GroupSummary {
    fn note(&mut self, kind: CollectiveKind, sequence: u64, time: Timestamp) {
        if !kind.is_between_two() && sequence > self.latest.0 {
            self.latest = (sequence, time);
        }
    }
}
