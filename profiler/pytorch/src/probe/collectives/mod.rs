//! Records the collective calls of each group of ranks, in windows and between them.
//!
//! Calls are counted also while nobody watches, so that the ranks' numbers agree whenever one joins.

mod ends;
mod ledger;

use std::cell::Cell;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use dltop_pytorch_core::{CallPath, FrameFlags};
use dltop_trace::{
    CallId, Collective, CollectiveEnd, CollectiveKind, GroupId, Process, StalledCall,
};
use serde::Deserialize;

use super::lifecycle::{self, Setup};
use super::lock::lock;
use super::process::{PROBE, Probe};
use super::thread::on_thread;
use crate::sys::torch::{Backend, BackendCall, BackendObserver, Callback, Scope};
use ledger::Ledger;

/// The process's rank plus one, once a group has said it. A forked worker inherits it.
static RANK: AtomicU32 = AtomicU32::new(0);
/// Whether torch has the callback that sees Gloo's work end. A forked child inherits both.
static SEES_ENDS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The call that the thread's backend is carrying out. A backend may build one from others.
    static CALLING: Cell<Option<CallId>> = const { Cell::new(None) };
}

/// What `python/_dltop/groups.py` says of a backend.
#[derive(Deserialize)]
pub struct Description {
    name: String,
    description: String,
    backend: String,
    members: Vec<u32>,
    rank: u32,
    job: u32,
    is_new: bool,
}

#[derive(Default)]
pub struct Collectives {
    groups: AtomicU32,
    /// No other lock is taken under it.
    ledger: Mutex<Ledger>,
}

struct Group {
    /// A forked child has its parent's groups, which are not its own.
    probe: &'static Probe,
    id: GroupId,
    members: Vec<u32>,
    shows_ends: bool,
}

/// A call that has not returned.
struct Calling {
    probe: &'static Probe,
    call: CallId,
    is_blocking: bool,
    /// Whether its work goes on after it.
    goes_on: bool,
}

pub fn watch(backend: Backend, description: Description) {
    let Description { name, description, backend: kind, members, rank, job, is_new } = description;
    RANK.store(rank + 1, Relaxed);
    let Some(probe) = lifecycle::start() else { return };
    probe.recorder.write(dltop_record::Writer::revise_process);
    let shows_ends = kind == "gloo";
    if shows_ends && !SEES_ENDS.swap(true, Relaxed) {
        let _setup = Setup::lock();
        probe.host.torch.functions.add(Callback::new::<ends::Ranges>(Scope::User));
    }
    let id = GroupId(probe.collectives.groups.fetch_add(1, Relaxed));
    let group = Group { probe, id, members: members.clone(), shows_ends };
    probe.recorder.define_group(dltop_trace::Group {
        id,
        name,
        description,
        backend: kind,
        members,
        job,
        is_counted_whole: is_new,
    });
    backend.watch(Box::leak(Box::new(group)));
}

/// The process group knows the rank better than the environment does.
pub fn revise(process: &mut Process) {
    process.rank = RANK.load(Relaxed).checked_sub(1).or(process.rank);
}

impl Collectives {
    /// Whether a call is under way that a blocked thread may be waiting for.
    pub fn is_any_open(&self) -> bool {
        lock(&self.ledger).is_any_open()
    }

    /// The calls that are not over, and each group's latest.
    pub fn latest(&self) -> Vec<StalledCall> {
        lock(&self.ledger).latest()
    }
}

impl BackendObserver for Group {
    type Guard = Option<Calling>;

    fn calling(&'static self, call: &BackendCall) -> Self::Guard {
        let probe = self.probe;
        if CALLING.get().is_some() || !PROBE.get().is_some_and(|own| ptr::eq(own, probe)) {
            return None;
        }
        let mut calling = None;
        probe.guarded(|| {
            let id = self.begin(call);
            CALLING.set(Some(id));
            calling =
                Some(Calling { probe, call: id, is_blocking: call.is_blocking, goes_on: false });
        });
        calling
    }

    fn returned(guard: &mut Self::Guard) {
        if let Some(calling) = guard {
            calling.goes_on = !calling.is_blocking;
        }
    }
}

impl Group {
    fn begin(&self, call: &BackendCall) -> CallId {
        let probe = self.probe;
        probe.sampler.note_progress();
        let peer = call.peer.and_then(|peer| self.members.get(peer).copied());
        let mut collective = Collective {
            call: CallId { group: self.id, kind: call.kind, sequence: 0, peer },
            bytes: call.bytes,
            bucket: None,
            stack: None,
            time: probe.recorder.now(),
        };
        if probe.recorder.is_recording() {
            on_thread(probe, |thread| {
                let path = thread.context.look_aside(probe);
                let is_in_backward = probe.host.torch.functions.backward_pass().is_some();
                if call.kind == CollectiveKind::AllReduce && is_in_backward && is_the_reducer(path)
                {
                    collective.bucket = Some(call.data as u64);
                }
                let stack = path.stack();
                collective.stack = probe
                    .write_between_windows(|_, sink| stack.map(|stack| sink.stack(stack)))
                    .flatten();
            });
        }
        lock(&probe.collectives.ledger).begin(&mut collective, self.shows_ends);
        probe.recorder.write(|writer| writer.emit(collective));
        collective.call
    }
}

impl Drop for Calling {
    fn drop(&mut self) {
        CALLING.set(None);
        if !self.goes_on {
            self.probe.guarded(|| end(self.probe, |ledger| ledger.end_call(self.call)));
        }
    }
}

fn end(probe: &Probe, find: impl FnOnce(&mut Ledger) -> Option<Collective>) {
    let ended = find(&mut lock(&probe.collectives.ledger));
    if let Some(Collective { call, time: start, .. }) = ended {
        probe.sampler.note_progress();
        let duration_ns = probe.recorder.now().ns_since(start);
        probe.recorder.write(|writer| writer.emit(CollectiveEnd { call, start, duration_ns }));
    }
}

/// The reducer is native. A layer's own collective has a frame of that layer's, and so has a
/// communication hook's, whose tensor does not tell which bucket it is of.
fn is_the_reducer(path: &CallPath) -> bool {
    path.nodes.last().is_none_or(|node| {
        path.flags().contains(FrameFlags::STARTING_BACKWARD)
            && matches!(
                &*node.stack.file.path_in_torch,
                "/autograd/graph.py" | "/autograd/__init__.py"
            )
    })
}
