use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn independent_small_calls_over_the_rows_of_one_tensor() {
    let summary = check(|| {
        let parameters = [(); 10].map(|()| weight(&[1, 16]));
        for _ in steps(3) {
            let (points, pictures) = (random(&[10, 16]), random(&[10, 1 << 20]));
            // loop
            for row in 0..10 {
                points.rows(row..row + 1).map("exp").print(); // waste: unbatched-loop batch
            }
            let mut state = random(&[1, 16]);
            for row in 0..10 {
                state = points.rows(row..row + 1).zip("mul", &state); // quiet: unbatched-loop
            }
            for row in 0..10 {
                pictures.rows(row..row + 1).map("exp").print(); // quiet: unbatched-loop
            }
            for parameter in &parameters {
                parameter.add_(&state); // quiet: unbatched-loop
            }
            for row in [3, 0, 7, 8, 2, 9, 5, 1, 6, 4] {
                points.rows(row..row + 1).map("sin").print(); // quiet: unbatched-loop
            }
        }
    });
    // Nine of the ten calls go.
    assert!((only_finding(&summary).paid_ns - 900_000.0).abs() < 1000.0);
}

#[test]
fn the_reads_in_such_a_loop_stay_with_their_own_rule() {
    check(|| {
        for _ in steps(3) {
            let points = random(&[10, 16]);
            // loop
            for row in 0..10 {
                let sum = points.rows(row..row + 1).sum(); // waste: unbatched-loop batch
                sum.item(); // waste: host-sync read-once
            }
        }
    });
}
