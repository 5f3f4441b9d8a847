use dltop_trace::TimeKind::Ops;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn the_ranks_that_arrive_last_are_named_at_the_line_where_they_differ() {
    let summary = check(|| {
        job(5, |rank| {
            let delay = [0, 60, 0, 50, 0][rank as usize];
            for _ in training(13) {
                spend(Ops, 39); // quiet: straggler
                spend(Ops, delay); // waste: straggler manual
                all_reduce(None, 61 - delay);
            }
        });
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.advice().title, "the other ranks wait 60.0 ms a step for ranks 1 and 3");
    assert_eq!((finding.share, summary.slowest_rank.unwrap().rank), (0.6, 1));
}

#[test]
fn ranks_that_take_turns_or_differ_little_give_none() {
    let by_turns: fn(u32, u64) -> u64 = |rank, step| 80 * u64::from(step % 2 == u64::from(rank));
    let once: fn(u32, u64) -> u64 = |rank, step| 900 * u64::from((rank, step) == (1, 9));
    for delay in [by_turns, once, |rank, _| 8 * u64::from(rank)] {
        check(|| {
            job(2, |rank| {
                for step in training(80) {
                    spend(Ops, 90 + delay(rank, step)); // quiet: straggler
                    all_reduce(None, 1 + delay(0, step).max(delay(1, step)) - delay(rank, step));
                }
            });
        });
    }
}
