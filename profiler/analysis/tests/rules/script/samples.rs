//! What a sampler of Python's stacks would record of a script.

use std::panic::Location;

use dltop_trace::{
    Capabilities, Collection, Mark, MarkKind, Range, RangeKind, Sample, SampleFlags, SettingKind,
    SlowSetting, ThreadState, TimeKind,
};

use super::recorder::{THREAD, with};

pub const MS: u64 = 1_000_000;

/// Spends some milliseconds at the calling line, with a sample in each.
#[track_caller]
pub fn spend_as(kind: TimeKind, state: ThreadState, flags: SampleFlags, milliseconds: u64) {
    for _ in 0..milliseconds {
        sample(kind, state, flags, MS);
    }
}

/// Spends some time at the calling line, with one sample at its end.
#[track_caller]
fn sample(kind: TimeKind, state: ThreadState, mut flags: SampleFlags, duration_ns: u64) {
    let at = Location::caller();
    with(|recorder| {
        recorder.process.capabilities |= Capabilities::SAMPLES;
        flags.set(
            SampleFlags::CAPTURED,
            recorder.gpu.is_some() || flags.contains(SampleFlags::CAPTURED),
        );
        let (thread, stack) = (Some(THREAD), Some(recorder.stack(at)));
        let start = recorder.spend(duration_ns);
        recorder.push(Sample {
            thread,
            os_thread: 1,
            stack,
            kind,
            state,
            flags,
            start,
            duration_ns,
        });
    });
}

#[track_caller]
pub fn spend(kind: TimeKind, milliseconds: u64) {
    let flags = if kind == TimeKind::Ops { SampleFlags::IN_OP } else { SampleFlags::empty() };
    spend_as(kind, ThreadState::Running, flags, milliseconds);
}

#[track_caller]
pub fn collect(is_forced: bool, freed: u64, milliseconds: u64) {
    let start = with(|recorder| recorder.now());
    let flags = if is_forced { SampleFlags::FORCED } else { SampleFlags::empty() };
    spend_as(TimeKind::Collector, ThreadState::Running, flags, milliseconds);
    with(|recorder| {
        recorder.push(Collection { is_forced, freed, start, duration_ns: milliseconds * MS });
    });
}

/// Waits while `make` makes a batch in this process.
#[track_caller]
pub fn fetch(make: impl FnOnce()) {
    let at = Location::caller();
    let start = with(|recorder| {
        let stack = Some(recorder.stack(at));
        recorder.push(Mark { thread: THREAD, stack, kind: MarkKind::Fetch });
        recorder.now()
    });
    super::call(make);
    with(|recorder| {
        let (name, duration_ns) = (recorder.name("next batch"), recorder.now().ns_since(start));
        recorder.push(Range { name, thread: THREAD, kind: RangeKind::Input, start, duration_ns });
    });
}

/// Says that a setting which the calling line has made is in force.
#[track_caller]
pub fn runs_under(kind: SettingKind, threads_and_cores: Option<(u32, u32)>) {
    let at = Location::caller();
    with(|recorder| {
        let stack = Some(recorder.stack(at));
        recorder.push(SlowSetting { kind, stack, threads_and_cores });
    });
}

/// Spends some milliseconds in Python at the calling line, with one sample at their end.
#[track_caller]
pub fn spend_unseen(milliseconds: u64) {
    sample(TimeKind::Python, ThreadState::Running, SampleFlags::empty(), milliseconds * MS);
}
