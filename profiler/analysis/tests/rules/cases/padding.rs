use dltop_trace::{Fact, Padding};

use crate::check::check;
use crate::script::*;

/// Attention over eight sequences of 100 positions.
#[track_caller]
fn attend(longest: u64, used: u64, is_masked: bool) -> Tensor {
    let padding = Padding { is_masked, is_causal: false, length: 100, sequences: 8, longest, used };
    let batch = weight(&[8, 100, 16]);
    op("_transformer_encoder_layer_fwd", [&batch]).showing(Fact::Padding(padding)).run()
}

#[test]
fn the_remedy_depends_on_the_longest_sequence() {
    let summary = check(|| {
        for _ in steps(4) {
            attend(20, 80, true).print(); // waste: padding pad-to-longest
            attend(100, 200, true).print(); // waste: padding bucket
            attend(100, 600, true).print(); // quiet: padding
            attend(20, 80, false).print(); // quiet: padding
            let pooled = attend(20, 80, true); // quiet: padding
            op("mean", [&pooled]).shape(&[8, 16]).run().print();
        }
    });
    let savings: Vec<_> = summary.findings.iter().map(|it| it.paid_ns.round()).collect();
    assert_eq!(savings, [96_000.0 * 0.8, 96_000.0 * 0.75]);
}
