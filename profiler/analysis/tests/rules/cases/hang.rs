use dltop_analysis::Summary;
use dltop_analysis::ranks::State;
use dltop_trace::CollectiveKind::{AllReduce, Barrier, Broadcast};
use dltop_trace::Outcome;
use dltop_trace::ThreadState::{Blocked, Running, Sleeping};
use dltop_trace::TimeKind::{Checkpoint, Compile, Ops, Other, Python};

use crate::check::{check, only_finding};
use crate::script::*;

fn train(step_milliseconds: u64) {
    for _ in training(3) {
        spend(Ops, step_milliseconds);
        all_reduce(None, 1);
    }
}

fn title(summary: &Summary) -> String {
    only_finding(summary).advice().title
}

#[test]
fn one_of_many_ranks_is_named_whatever_their_clocks_say() {
    let summary = check(|| {
        job(1024, |rank| {
            train(1);
            match rank {
                700 => stand(Other, Sleeping, 8), // waste: hang manual
                _ => wait_in(AllReduce, 8),       // waste: hang manual
            }
        });
    });
    assert_eq!(title(&summary), "rank 700 is missing from all_reduce #4 of 4.0 KiB");
    let parties = &summary.standstill.unwrap().parties;
    assert_eq!(
        Vec::from_iter(parties.iter().map(|it| it.who())),
        ["rank 700", "ranks 0-699 and 701-1023"]
    );
}

#[test]
fn what_healthy_jobs_do_is_no_hang() {
    for (kind, state, seconds, step_milliseconds) in [
        (Other, Sleeping, 6, 1),
        (Other, Sleeping, 19, 2000),
        (Python, Running, 100, 1),
        (Checkpoint, Blocked, 900, 1),
        (Compile, Running, 900, 1),
    ] {
        let summary = check(|| {
            job(2, |rank| {
                train(step_milliseconds);
                match rank {
                    0 => stand(kind, state, seconds), // quiet: hang
                    _ => wait_in(Barrier, seconds),
                }
            });
        });
        assert_eq!(
            summary.standstill.unwrap().headline(),
            "rank 0 is missing from barrier #4 of 4.0 KiB"
        );
    }
}

#[test]
fn a_server_s_ranks_may_wait_for_a_request() {
    check(|| {
        job(2, |rank| {
            steps(3).for_each(|_| all_reduce(None, 1));
            match rank {
                0 => stand(Other, Blocked, 900), // quiet: hang
                _ => wait_in(Broadcast, 900),
            }
        });
    });
}

#[test]
fn set_up_may_be_slow() {
    check(|| {
        job(2, |rank| if rank == 0 { stand(Other, Blocked, 60) } else { wait_in(Barrier, 60) });
    });
}

#[test]
fn a_rank_that_works_on_is_no_hang() {
    check(|| {
        job(2, |rank| {
            train(1);
            match rank {
                0 => spend(Ops, 9000), // quiet: hang
                _ => wait_in(Barrier, 9),
            }
        });
    });
}

#[test]
fn a_rank_whose_events_stop_is_silent() {
    let summary = check(|| {
        job(2, |rank| {
            train(1);
            if rank == 1 {
                wait_in(AllReduce, 9); // waste: hang manual
            }
        });
    });
    assert_eq!(summary.standstill.unwrap().parties[0].state, State::Silent);
}

#[test]
fn ranks_that_are_not_in_the_trace_are_blamed_once_the_job_has_failed() {
    let wait = |_| {
        train(1);
        wait_in(AllReduce, 30); // waste: hang manual
    };
    let summary = check(|| job_with(0..2, 4, Outcome::Exited, wait));
    assert_eq!(title(&summary), "ranks 2 and 3 are missing from all_reduce #4 of 4.0 KiB");
}

#[test]
fn ranks_that_are_not_in_the_trace_may_be_at_work() {
    check(|| {
        job_with(0..2, 4, Outcome::Detached, |_| {
            train(1);
            wait_in(AllReduce, 30); // quiet: hang
        });
    });
}

#[test]
fn a_device_s_ranks_run_ahead_and_their_first_difference_is_found() {
    let summary = check(|| {
        job(4, |rank| {
            train(1);
            begin(if rank == 3 { Broadcast } else { AllReduce }, None, None);
            (0..rank).for_each(|_| _ = begin(AllReduce, None, None));
            stand(Ops, Running, 8); // waste: hang manual
        });
    });
    let expected = "rank 3 in broadcast #4 of 4.0 KiB, ranks 0-2 in all_reduce #4 of 4.0 KiB";
    assert_eq!(title(&summary), format!("the calls do not match: {expected}"));
}

#[test]
fn a_stall_that_ends_is_withdrawn_and_may_come_again() {
    check(|| {
        job(1, |_| {
            for step in training(9) {
                if step % 4 == 2 {
                    stand(Other, Blocked, 10 + step); // quiet: hang
                }
                if step == 6 {
                    return;
                }
                resume();
                spend(Ops, 1);
            }
        });
    });
}

#[test]
fn a_stall_that_ends_in_an_error_stays() {
    let summary = check(|| {
        job_with(0..1, 1, Outcome::Exited, |_| {
            for step in training(4) {
                spend(Ops, 1);
                if step == 3 {
                    stand(Other, Blocked, 15); // waste: hang manual
                    resume();
                }
            }
        });
    });
    assert_eq!(title(&summary), "rank 0 is blocked");
}

#[test]
fn a_program_may_idle_after_its_training() {
    check(|| {
        job(1, |_| {
            train(1);
            stand(Other, Sleeping, 900); // quiet: hang
        });
    });
}

#[test]
fn the_last_calls_of_a_failed_job_are_compared() {
    let summary = check(|| {
        job_with(0..2, 2, Outcome::Exited, |rank| {
            train(1);
            begin([AllReduce, Broadcast][rank as usize], None, Some(true)); // waste: hang manual
        });
    });
    assert_eq!(
        title(&summary),
        "the calls do not match: rank 0 in all_reduce #4 of 4.0 KiB, rank 1 in broadcast #4 of 4.0 KiB"
    );
}

#[test]
fn a_job_that_fails_between_matching_calls_has_not_hung() {
    check(|| {
        job_with(0..2, 2, Outcome::Exited, |rank| {
            train(1);
            (0..rank).for_each(|_| _ = begin(AllReduce, None, Some(true))); // quiet: hang
        });
    });
}
