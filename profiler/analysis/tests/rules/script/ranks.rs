//! What the ranks of a job would record: their collectives, and where they stand still.

use std::panic::Location;

use dltop_trace::{
    BackwardEnd, CallId, Capabilities, Collective, CollectiveEnd, CollectiveKind, Group, GroupId,
    Mark, MarkKind, Outcome, Resumed, Role, SampleFlags, SessionEnd, Stall, StalledCall,
    StalledThread, ThreadState, TimeKind,
};

use super::recorder::{THREAD, record_child, with};
use super::{MS, Tensor, op, spend_as};

/// Runs the ranks of one job, each on a clock of its own. The recording then leaves them running.
pub fn job(size: u32, script: impl Fn(u32)) {
    job_with(0..size, size, Outcome::Detached, script);
}

/// The same with only some ranks in the trace. Any outcome but `Detached` is a failure.
pub fn job_with(
    ranks: impl Iterator<Item = u32>,
    size: u32,
    outcome: Outcome,
    script: impl Fn(u32),
) {
    for rank in ranks {
        record_child(Role::Main, || {
            with(|recorder| {
                recorder.process.rank = Some(rank);
                recorder.process.capabilities |= Capabilities::COLLECTIVES | Capabilities::STALLS;
                recorder.spend(u64::from(rank) * 1_000_000 * MS);
                recorder.goes_on = outcome == Outcome::Detached;
                let [name, description, backend] = ["0", "default_pg", "gloo"].map(str::to_owned);
                let (id, members) = (GroupId(0), (0..size).collect());
                recorder.push(Group {
                    id,
                    name,
                    description,
                    backend,
                    members,
                    job: 0,
                    is_counted_whole: true,
                });
            });
            script(rank);
        });
    }
    with(|recorder| {
        recorder.push(SessionEnd { outcome, code: (outcome != Outcome::Detached).into() });
    });
}

/// Makes a call. `is_open` is `None` for a backend that does not show its end.
#[track_caller]
pub fn begin(kind: CollectiveKind, bucket: Option<u64>, is_open: Option<bool>) -> Collective {
    let at = Location::caller();
    with(|recorder| {
        let call = CallId {
            group: GroupId(0),
            kind,
            sequence: recorder.calls.len() as u64 + 1,
            peer: None,
        };
        let stack = Some(recorder.stack(at));
        let collective = Collective { call, bytes: 4096, bucket, stack, time: recorder.now() };
        recorder.calls.push(StalledCall { collective, is_open });
        recorder.push(collective);
        collective
    })
}

/// Makes a call that takes so many milliseconds.
#[track_caller]
pub fn all_reduce(bucket: Option<u64>, milliseconds: u64) {
    let Collective { call, time: start, .. } =
        begin(CollectiveKind::AllReduce, bucket, Some(false));
    spend_as(TimeKind::Communication, ThreadState::Blocked, SampleFlags::empty(), milliseconds);
    with(|recorder| recorder.push(CollectiveEnd { call, start, duration_ns: milliseconds * MS }));
}

/// A backward pass that reduces one bucket, if it has one. Returns the gradient.
#[track_caller]
pub fn backward_into(bucket: Option<u64>, loss: &Tensor) -> Tensor {
    backward_waiting(bucket, loss, 5)
}

/// The same, with the milliseconds that the reduction takes.
#[track_caller]
pub fn backward_waiting(bucket: Option<u64>, loss: &Tensor, milliseconds: u64) -> Tensor {
    let at = Location::caller();
    with(|recorder| {
        let stack = Some(recorder.stack(at));
        recorder.push(Mark { thread: THREAD, stack, kind: MarkKind::Backward });
    });
    let gradient = op("gradient", [loss]).run();
    all_reduce(bucket, milliseconds);
    gradient.export();
    with(|recorder| recorder.push(BackwardEnd { thread: THREAD }));
    gradient
}

/// Stands at the calling line for some seconds. A thread that is running is busy.
#[track_caller]
pub fn stand(kind: TimeKind, state: ThreadState, seconds: u64) {
    let at = Location::caller();
    with(|recorder| {
        recorder.process.capabilities |= Capabilities::STALLS;
        let (since, stack) = (recorder.spend(seconds * 1000 * MS), Some(recorder.stack(at)));
        let (thread, is_busy) = (Some(THREAD), state == ThreadState::Running);
        recorder.push(StalledThread {
            thread,
            os_thread: 1,
            stack,
            op: None,
            kind,
            state,
            is_busy,
            has_moved: false,
        });
        recorder.calls.clone().into_iter().for_each(|call| recorder.push(call));
        recorder.push(Stall { since, time: recorder.now(), parent: 0 });
    });
}

/// Waits in a call for some seconds, and is still there.
#[track_caller]
pub fn wait_in(kind: CollectiveKind, seconds: u64) {
    begin(kind, None, Some(true));
    stand(TimeKind::Communication, ThreadState::Blocked, seconds);
}

pub fn resume() {
    with(|recorder| recorder.push(Resumed { time: recorder.now() }));
}
