use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_chain_that_nothing_reads_is_one_finding() {
    let summary = check(|| {
        let total = weight(&[8, 16]);
        for _ in steps(6) {
            let batch = random(&[8, 16]);
            let spare = batch.map("exp"); // waste: dead-result skip
            spare.map("sin"); // waste: dead-result skip
            batch.map("cos").print(); // quiet: dead-result
            total.add_(&batch.map("tanh")); // quiet: dead-result
        }
    });
    assert_eq!(only_finding(&summary).advice().title, "nothing reads the result of `sin`");
}

#[test]
fn a_result_that_the_next_step_reads_is_alive() {
    check(|| {
        let mut last = weight(&[8, 16]);
        for _ in steps(6) {
            last.sum().item();
            last = random(&[8, 16]).map("exp"); // quiet: dead-result
        }
    });
}

#[test]
fn a_product_of_which_a_small_slice_is_read() {
    let summary = check(|| {
        let head = weight(&[2048, 64]);
        for _ in steps(6) {
            let logits = random(&[16, 64]).linear(&head); // waste: dead-result slice-first
            logits.rows(15..16).sum().item();
            let halves = random(&[16, 64]).linear(&head); // quiet: dead-result
            halves.rows(0..8).sum().item();
            let sums = op("cumsum", [&random(&[16, 2048])]).run(); // quiet: dead-result
            sums.rows(15..16).sum().item();
        }
    });
    assert!(only_finding(&summary).advice().title.starts_with("only 6.2% of the result"));
}

#[test]
fn a_line_that_another_caller_needs_is_reported_at_the_wasteful_caller() {
    fn both(batch: &Tensor) -> (Tensor, Tensor) {
        let scores = batch.map("exp");
        let weights = batch.map("sin"); // quiet: dead-result
        (scores, weights)
    }
    let summary = check(|| {
        for _ in steps(6) {
            let (scores, weights) = call(|| both(&random(&[8, 16])));
            scores.zip("mul", &weights).print();
            let (scores, _) = call(|| both(&random(&[8, 16]))); // waste: dead-result skip
            scores.print();
        }
    });
    let finding = only_finding(&summary);
    assert!(finding.advice().suggestion.ends_with("other callers need that line as it is"));
    assert!(finding.spans[0].place.text().unwrap().contains("let weights"));
}

#[test]
fn too_few_steps_leave_the_rule_unchecked() {
    let summary = check(|| {
        for _ in steps(3) {
            let batch = random(&[8, 16]);
            batch.map("exp"); // quiet: dead-result
            batch.sum().item();
        }
    });
    let unchecked = &summary.lead().unwrap().unchecked;
    assert!(unchecked.iter().any(|(rule, _)| rule.name() == "dead-result"));
}
