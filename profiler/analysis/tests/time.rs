//! The account of time, on seeded runs whose truth is known.

use dltop_analysis::Analysis;
use dltop_analysis::time::Account;
use dltop_trace::format::Item;
use dltop_trace::{
    ActivityId, Capabilities, CountedSteps, End, Process, Record, Role, Sample, SampleFlags,
    StepBegin, StepCause, StepEnd, StreamId, ThreadId, ThreadState, TimeKind, Timestamp,
};

const MS: u64 = 1_000_000;

/// What a step does, in order, with the probe's own time among that of the ops.
#[derive(Clone, Copy)]
struct Shape {
    ops_ns: u64,
    overhead_ns: u64,
    python_ns: u64,
}

/// Analyses steps whose samples come `late_ns` after they were taken, beside a thread that sleeps.
fn account(steps: &[Shape], is_captured: bool, late_ns: u64) -> Account {
    let (thread, activity, cause) = (Some(ThreadId(1)), ActivityId(0), StepCause::Optimizer);
    let mut records = Vec::<(u64, Record)>::new();
    let (mut start, mut sampled, mut random) = (0, 0, 1_u64);
    for (index, &Shape { ops_ns, overhead_ns, python_ns }) in (0..).zip(steps) {
        let end = start + ops_ns + overhead_ns + python_ns;
        let time = Timestamp(end);
        if is_captured || index == 0 {
            records.push((start, StepBegin { index, time: Timestamp(start) }.into()));
            let step = StepEnd {
                overhead_ns,
                thread,
                activity: Some(activity),
                ..StepEnd::new(cause, time)
            };
            records.push((end, step.into()));
        } else {
            let (duration_ns, stack, loop_line) = (Some(end - start), None, None);
            let counted = CountedSteps {
                index,
                steps: 1,
                duration_ns,
                activity,
                cause,
                stack,
                loop_line,
                time,
                thread,
            };
            records.push((end, counted.into()));
        }
        loop {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let taken = (sampled + MS / 2 + (random >> 33) % MS).max(start + 1);
            if taken > end {
                break;
            }
            let (kind, flags) = match taken <= end - python_ns {
                true => (TimeKind::Ops, SampleFlags::IN_OP),
                false => (TimeKind::Python, SampleFlags::HOLDS_GIL),
            };
            let (state, start, duration_ns) =
                (ThreadState::Running, Timestamp(sampled), taken - sampled);
            let sample = Sample {
                thread,
                os_thread: 1,
                stack: None,
                kind,
                state,
                flags,
                start,
                duration_ns,
            };
            let (thread, kind, state) = (Some(ThreadId(0)), TimeKind::Other, ThreadState::Sleeping);
            records.push((taken + late_ns, sample.into()));
            records.push((taken, Sample { thread, kind, state, ..sample }.into()));
            sampled = taken;
        }
        start = end;
    }
    records.sort_by_key(|(written, _)| *written);

    let process = Process {
        pid: 1,
        rank: None,
        role: Role::Main,
        command: Vec::new(),
        framework: "script".to_owned(),
        started_unix_ns: 0,
        capabilities: Capabilities::SAMPLES,
    };
    let all =
        [process.into(), op()].into_iter().chain(records.into_iter().map(|(_, record)| record));
    let mut analysis = Analysis::default();
    for record in all.chain([End { failure: None, time: Timestamp(start) }.into()]) {
        analysis.feed(Item::Record(StreamId(1), &record));
    }
    analysis.summary().processes[0].main_time().unwrap().clone()
}

/// Counted steps count only once an op has been seen.
fn op() -> Record {
    let (
        id,
        name,
        thread,
        stack,
        scope,
        flags,
        value,
        forward,
        inputs,
        outputs,
        start,
        duration_ns,
    ) = Default::default();
    let phase = dltop_trace::Phase::Forward;
    dltop_trace::Op {
        id,
        name,
        thread,
        stack,
        scope,
        phase,
        flags,
        value,
        forward,
        inputs,
        outputs,
        start,
        duration_ns,
    }
    .into()
}

fn python_share(account: &Account) -> f64 {
    let whole_ns: f64 = account.kinds().iter().map(|(_, time_ns)| time_ns).sum();
    assert!((whole_ns / account.wall_ns - 1.0).abs() < 1e-9, "the kinds do not add up");
    account.share(account.time_ns(|entry| entry.kind == TimeKind::Python))
}

#[test]
fn the_kinds_add_up_to_the_steps_after_the_warm_up_however_late_the_samples_come() {
    let shape = Shape { ops_ns: 14 * MS, overhead_ns: 0, python_ns: 6 * MS };
    let mut steps = [shape; 201];
    steps[0].python_ns = 5000 * MS;
    for (is_captured, late_ns) in [(true, 0), (true, 900 * MS), (false, 0), (false, 900 * MS)] {
        let account = account(&steps, is_captured, late_ns);
        assert_eq!((account.steps, account.wall_ns), (200, 4e9));
        assert!((python_share(&account) - 0.3).abs() < 0.02, "{}", python_share(&account));
    }
}

#[test]
fn the_probe_s_own_time_comes_off_the_ops() {
    let account = account(
        &[Shape { ops_ns: 10 * MS, overhead_ns: 20 * MS, python_ns: 10 * MS }; 101],
        true,
        0,
    );
    assert_eq!(account.wall_ns, 2e9);
    assert!((python_share(&account) - 0.5).abs() < 0.02, "{}", python_share(&account));
}

#[test]
fn the_slowest_step_is_set_beside_the_others_even_with_more_samples_than_are_kept() {
    let mut steps = [Shape { ops_ns: 18 * MS, overhead_ns: 0, python_ns: 2 * MS }; 51];
    steps[17].python_ns = 60_000 * MS;
    let account = account(&steps, true, 0);
    assert_eq!(account.slowest.as_ref().unwrap().index, 17);
    let first = &account.excess()[0];
    assert_eq!(first.what, "Python");
    assert!((first.slowest_ns / 60e9 - 1.0).abs() < 0.001, "{first:?}");
}
