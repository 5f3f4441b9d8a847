use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn gradients_that_are_reduced_again_unread_are_waste() {
    let summary = check(|| {
        job(2, |rank| {
            for step in training(17) {
                // Neither the start nor the wait for rank 1 is the reduction's cost.
                let (loss, wait) =
                    (random(&[8]), if step == 1 { 900 } else { 6 - u64::from(rank) });
                let gradient = backward_waiting(Some(1), &loss, wait); // waste: redundant-collective manual
                if step % 4 == 0 {
                    gradient.item();
                }
            }
        });
    });
    let finding = only_finding(&summary);
    assert_eq!((finding.redundant_ops, finding.paid_ns), (0.75, 0.75 * 5e6));
}

#[test]
fn other_models_and_a_layer_s_own_collectives_are_left_alone() {
    for buckets in [[Some(1), Some(2)], [None, None]] {
        check(|| {
            job(2, |_| {
                for _ in training(9) {
                    let first = backward_into(buckets[0], &random(&[8])); // quiet: redundant-collective
                    let second = backward_into(buckets[1], &random(&[8]));
                    first.zip("add", &second).print();
                }
            });
        });
    }
}

#[test]
fn a_group_of_one_rank_exchanges_nothing() {
    check(|| job(1, |_| training(9).for_each(|_| _ = backward_into(Some(1), &random(&[8])))));
}
