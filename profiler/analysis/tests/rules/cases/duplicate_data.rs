use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn each_batch_comes_from_both_workers() {
    let summary = check(|| {
        for step in training(8) {
            batch(None, step / 2); // waste: duplicate-data manual
            batch(None, 7); // quiet: duplicate-data
            batch(None, step % 4); // quiet: duplicate-data
        }
    });
    assert_eq!(only_finding(&summary).first_step, Some(1));
}

#[test]
fn replicas_get_the_same_batches() {
    check(|| {
        job(2, |_| {
            begin_with(&[trained("model.weight", 0.5)]);
            for step in training(4) {
                batch(Some("model"), step); // waste: duplicate-data manual
                update(&[trained("model.weight", step as f32)]);
            }
        });
    });
}

#[test]
fn the_parts_of_one_model_need_the_same_batches() {
    check(|| {
        job(2, |rank| {
            begin_with(&[trained("model.weight", rank as f32)]);
            for step in training(4) {
                batch(Some("model"), step); // quiet: duplicate-data
                update(&[trained("model.weight", (step + 9 * u64::from(rank)) as f32)]);
            }
        });
    });
}
