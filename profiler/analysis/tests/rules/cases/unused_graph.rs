use crate::check::{check, only_finding};
use crate::script::*;

/// Each of its five results has 64 KiB.
#[track_caller]
fn model(weights: &Tensor) -> Tensor {
    random(&[256, 64]).linear(weights).map("tanh").map("exp").map("sin").map("cos")
}

#[test]
fn a_graph_that_is_freed_with_no_backward_pass() {
    let summary = check(|| {
        let (trained, frozen) = (weight(&[64, 64]).trainable(), weight(&[64, 64]));
        for _ in steps(5) {
            model(&trained).print(); // waste: unused-graph no-grad
            model(&frozen).print(); // quiet: unused-graph
            let result = model(&trained); // quiet: unused-graph
            op("cos_backward", [&result]).differentiating(&result).run().print();
        }
    });
    // Without the graph, only an op's input and its result would be alive.
    assert_eq!(only_finding(&summary).redundant_bytes, f64::from(3 << 16));
}
