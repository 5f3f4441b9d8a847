//! Ends a thread's step when its handler or its cell has returned, which no op shows.
//!
//! An idle server or notebook would otherwise keep its last step open, and a request on one thread
//! would seem to overlap the next on another.

use std::sync::Mutex;

use dltop_pytorch_core::Now;
use dltop_trace::ThreadId;

use super::lock::lock;
use super::process::Probe;
use crate::sys::python::Anchor;

/// A request looks at this many other threads, which takes some system calls for each.
const CHECKED_BY_A_REQUEST: usize = 4;

/// For each thread that is in a step's scope, that scope's frame. The oldest comes first. No other
/// lock is taken while this one is held.
#[derive(Default)]
pub struct Anchors(Mutex<Vec<(ThreadId, Anchor)>>);

impl Anchors {
    pub fn set(&self, thread: ThreadId, anchor: Option<Anchor>) {
        let mut anchors = lock(&self.0);
        anchors.retain(|(other, _)| *other != thread);
        anchors.extend(anchor.map(|anchor| (thread, anchor)));
    }

    /// If `thread` is about to begin a request, ends those that other threads have finished.
    #[inline]
    pub fn check_before_a_request(&self, probe: &Probe, thread: ThreadId) {
        let anchors = lock(&self.0);
        if anchors.iter().all(|(other, _)| *other != thread) {
            let oldest = anchors.iter().take(CHECKED_BY_A_REQUEST).copied().collect();
            drop(anchors);
            self.check(probe, oldest);
        }
    }

    pub fn check_all(&self, probe: &Probe) {
        let all = lock(&self.0).clone();
        self.check(probe, all);
        probe.write_between_windows(|state, sink| {
            let now = Now { thread: ThreadId::default(), time: probe.recorder.now() };
            if state.steps.leave_idle_tasks(now.time) {
                state.mark_steps(sink, probe, false, now);
            }
        });
    }

    fn check(&self, probe: &Probe, anchors: Vec<(ThreadId, Anchor)>) {
        let Some(memory) = probe.stacks.memory() else { return };
        for (thread, anchor) in anchors {
            let checked = probe.recorder.now();
            if !probe.host.python.has_left(memory, &anchor) {
                continue;
            }
            probe.write_between_windows(|state, sink| {
                // Under one lock, so that no request begins with the anchor gone and its step open.
                lock(&self.0).retain(|each| *each != (thread, anchor));
                let time = probe.recorder.now();
                state.steps.leave(thread, checked, time);
                state.mark_steps(sink, probe, false, Now { thread, time });
            });
        }
    }
}
