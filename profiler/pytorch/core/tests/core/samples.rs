//! Line tables, kinds of time, and the pace of sampling.

use dltop_pytorch_core::SourceFile;
use dltop_pytorch_core::samples::{LineTable, Pace, Purpose, Sighting, Span};
use dltop_trace::ThreadState::{Blocked, Running, Sleeping, WaitingForGil};
use dltop_trace::TimeKind::*;
use dltop_trace::{Owner, Timestamp};

/// One function's tables from Python 3.10 and 3.12, with what `co_lines` and `co_positions` say.
#[test]
#[rustfmt::skip]
fn line_tables_read_as_python_reads_them() {
    let old = LineTable::of_lines(b"\x08\x01\x02\x01\x06\x01\x04\xff\x08\x06", 1);
    let new = LineTable::of_locations(b"\x80\x00\xd8\x08\x09\x88\x41\x89\x05\x80\x41\xdc\x08\x09\xd8\x08\x09\xf0\x00\x00\x4d\x02\x4e\x02\xf7\x00\x00\x4d\x02\x50\x02\xf1\x00\x00\x4d\x02\x50\x02\xf3\x03\x02\x09\x06\x80\x41\xf0\x0c\x00\x0d\x0e\x88\x71\x88\x36\x80\x4d", 1);
    type Position = (i32, u32, u32, u32);
    let cases: [(_, &[Position]); 2] = [
        (old, &[(0, 2, 0, 0), (8, 3, 0, 0), (10, 4, 0, 0), (16, 3, 0, 0), (20, 9, 0, 0)]),
        (new, &[(0, 1, 1, 1), (2, 2, 9, 10), (4, 2, 13, 14), (6, 2, 9, 14), (10, 2, 5, 6), (12, 3, 9, 10), (22, 4, 9, 10), (24, 4, 141, 142), (26, 4, 141, 144), (46, 3, 9, 0), (54, 3, 5, 6), (56, 9, 13, 14), (58, 9, 16, 17), (60, 9, 12, 18), (62, 9, 5, 18)]),
    ];
    for (table, spans) in cases {
        for &(offset, line, column, end_column) in spans {
            assert_eq!(table.at(offset), Some(Span { line, column, end_column }), "at {offset}");
        }
        assert_eq!([table.at(-8), table.at(4000)], [None; 2]);
    }
}

#[test]
fn a_stack_and_a_state_have_one_kind() {
    const SAVE: (&str, &str) = ("/serialization.py", "save");
    const FETCH: (&str, &str) = ("/utils/data/dataloader.py", "__next__");
    const MODULE: (&str, &str) = ("/nn/modules/module.py", "_call_impl");
    const OWN: (&str, &str) = ("", "forward");
    const COMPILE: (&str, &str) = ("/_dynamo/convert_frame.py", "_compile");
    // The frames, the state, whether it holds the GIL, is at an op, and who collects.
    let cases: &[(&[_], _, _, _, _, _)] = &[
        (&[OWN], Running, true, true, None, Python),
        (&[OWN], Running, false, true, None, Ops),
        (&[OWN], Blocked, false, true, None, Ops),
        (&[OWN], WaitingForGil, false, true, None, Python),
        (&[OWN, MODULE], Running, false, false, None, Ops),
        (&[MODULE, OWN], Running, false, false, None, Python),
        (&[MODULE, OWN], Sleeping, false, false, None, Other),
        (&[OWN], Running, true, false, Some(true), Collector),
        (&[OWN], WaitingForGil, false, false, Some(false), Collector),
        (&[OWN], Running, false, true, Some(false), Ops),
        (&[FETCH, OWN], Blocked, false, false, None, Input),
        (&[OWN, SAVE], Running, true, false, Some(true), Checkpoint),
        (&[("/storage.py", "__reduce__"), SAVE], Running, true, false, None, Python),
        (&[FETCH, COMPILE], Running, true, false, Some(true), Compile),
    ];
    for &(frames, state, holds_gil, is_at_an_op, collects, kind) in cases {
        let purpose = Purpose::of_stack(frames.iter().map(|&(path, function)| {
            let (name, path_in_torch) = (path.to_owned(), path.to_owned());
            let (text, outline) = Default::default();
            Purpose::of(
                &SourceFile { name, path_in_torch, owner: Owner::User, text, outline },
                function,
            )
        }));
        let collection = collects.map(|is_own| (is_own, false));
        let sighting = Sighting {
            purpose,
            state,
            holds_gil,
            is_at_an_op,
            has_open_collective: false,
            collection,
        };
        assert_eq!(sighting.classify().0, kind, "{frames:?} {state:?}");
    }
}

#[test]
fn only_a_native_wait_is_for_an_open_collective() {
    for (purpose, state, kind) in [
        (Purpose::CALLS_OPS, Blocked, Communication),
        (Purpose::CALLS_OPS, Running, Ops),
        (Purpose::WAITS_IN_PYTHON, Blocked, Other),
        (Purpose::empty(), Sleeping, Other),
    ] {
        let (holds_gil, is_at_an_op, collection) = Default::default();
        let sighting = Sighting {
            purpose,
            state,
            holds_gil,
            is_at_an_op,
            has_open_collective: true,
            collection,
        };
        assert_eq!(sighting.classify().0, kind, "{purpose:?} {state:?}");
    }
}

#[test]
fn a_short_activity_gets_many_samples_and_a_long_run_keeps_its_budget() {
    // Each test of a suite is a new activity.
    for (cost_ns, activity_ns) in [(20_000, u64::MAX), (120_000, u64::MAX), (120_000, 10_000_000)] {
        let (mut pace, mut now, mut times) = (Pace::new(Timestamp(0), false), 0, Vec::new());
        while now < 60_000_000_000 {
            now += pace.next_ns(Timestamp(now), cost_ns, 1 + (now / activity_ns) as usize);
            times.push(now);
        }
        assert!(times.partition_point(|&time| time < 100_000_000) > 100);
        let share = (times.len() as u64 * cost_ns) as f64 / now as f64;
        assert!((0.003..0.0085).contains(&share), "{share}");
    }
}

#[test]
fn rounds_that_are_always_costly_keep_the_budget_and_one_leaves_no_hole() {
    let intervals = |cost_ns: &dyn Fn(usize) -> u64| {
        let (mut pace, mut now) = (Pace::new(Timestamp(0), false), 0);
        Vec::from_iter((0..2000).map(|round| {
            let interval_ns = pace.next_ns(Timestamp(now), cost_ns(round), 0);
            now += interval_ns;
            interval_ns
        }))
    };
    let share = 2000.0 * 1.7e6 / intervals(&|_| 1_700_000).iter().sum::<u64>() as f64;
    assert!(share < 0.007, "{share}");
    let once = intervals(&|round| if round == 500 { 90_000_000 } else { 20_000 });
    assert!(once.iter().all(|&it| it < 25_000_000));
    assert!(intervals(&|_| 90_000_000).iter().all(|&it| it < 500_000_000));
}

#[test]
fn a_worker_that_lives_for_a_short_epoch_gets_samples_enough() {
    let (mut pace, mut now) = (Pace::new(Timestamp(0), true), 0);
    for _ in 0..20 {
        now += pace.next_ns(Timestamp(now), 400_000, 0);
    }
    assert!(now < 150_000_000, "{now}");
}

#[test]
fn inductor_s_files_are_known_in_any_cache() {
    let name = "cazmr6nq4yb6ireboxyuvaawnmlcuyb7kd5ba6xdgxc7bsvqjhkx.py";
    let is_inductors = dltop_pytorch_core::compiler::is_inductors;
    assert!(is_inductors(&format!("/scratch/cache/az/{name}")));
    assert!(
        !is_inductors(&format!("/scratch/project/{name}")) && !is_inductors("/src/on/config.py")
    );
}
