use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_head_that_no_optimiser_has_gets_both_remedies() {
    let summary = check(|| {
        for step in training(6) {
            let head = Weight { is_optimized: false, ..trained("model.head.weight", 1.0) };
            update(&[trained("model.body.weight", step as f32), head]); // waste: untrained-parameter manual
        }
    });
    let advice = only_finding(&summary).advice();
    assert_eq!(advice.title, "no optimiser updates `model.head`");
    assert!(
        advice.suggestion.contains("give them to an optimiser")
            && advice.suggestion.contains("requires_grad_(False)")
    );
}

#[test]
fn a_teacher_that_follows_and_heads_that_take_turns_are_left_alone() {
    check(|| {
        for step in training(12) {
            let teacher =
                Weight { is_optimized: false, ..trained("model.teacher.weight", step as f32) };
            let idle = Weight { gradient: None, ..trained("model.second_head.weight", 1.0) };
            update(&[trained("model.body.weight", step as f32), teacher, idle]); // quiet: untrained-parameter
        }
    });
}

#[test]
fn the_op_that_cuts_the_graph_is_named() {
    let summary = check(|| {
        let [encoder, head] = [(); 2].map(|()| weight(&[8, 8]).trainable());
        for step in training(8) {
            let features = random(&[4, 8]).linear(&encoder);
            result_of("model.encoder", &features, 1.0);
            let indices = op("argmax", [&features]).run_without_gradient(); // waste: untrained-parameter manual
            let loss = indices.linear(&head).sum();
            op("mm", [&indices]).differentiating(&loss).run().print();
            loss.print();
            let cut = Weight { gradient: None, ..trained("model.encoder.weight", 1.0) };
            update(&[cut, trained("model.head.weight", step as f32)]);
        }
    });
    assert_eq!(only_finding(&summary).advice().title, "no gradient reaches `model.encoder`");
}
