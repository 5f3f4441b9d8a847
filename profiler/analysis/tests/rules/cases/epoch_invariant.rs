use std::ops::Range;

use dltop_trace::{Fact, Sketch};

use crate::check::{check, only_finding};
use crate::script::*;

/// The batch of these samples enters a frozen layer. `drift` is added to each result.
#[track_caller]
fn encode_and_learn(weights: &Tensor, samples: Range<u64>, drift: f32) {
    let hashes = Fact::Samples { input: 0, hashes: samples.clone().collect() };
    let sketches = samples.map(|it| Sketch { projection: it as f32 + drift, norm: 1.0 }).collect();
    let features = op("linear", [&random(&[16, 64]), weights]).showing(hashes).run();
    op("linear", [&features]).showing(Fact::Results { input: 0, sketches }).run().print();
}

#[test]
fn samples_that_come_round_again_with_their_results() {
    let summary = check(|| {
        let [fixed, mixing, updated, fed_anew] = [(); 4].map(|()| weight(&[64, 64]));
        // loop
        for step in training(24) {
            let first = step % 6 * 16;
            encode_and_learn(&fixed, first..first + 16, 0.0); // waste: epoch-invariant cache-results
            encode_and_learn(&mixing, first..first + 16, step as f32); // quiet: epoch-invariant
            encode_and_learn(&updated, first..first + 16, 0.0); // quiet: epoch-invariant
            encode_and_learn(&fed_anew, step * 16..step * 16 + 16, 0.0); // quiet: epoch-invariant
            updated.add_(&random(&[64, 64]));
        }
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.kept_bytes, f64::from(96 * 64 * 4));
    // 18 of the 23 measured steps come after the first epoch.
    assert!((finding.paid_ns - 100_000.0 * 18.0 / 23.0).abs() < 1.0, "{}", finding.paid_ns);
}
