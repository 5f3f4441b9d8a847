use dltop_analysis::{Origin, Remedy};
use dltop_trace::OpFlags;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_result_that_the_loop_never_changes_is_hoisted() {
    let summary = check(|| {
        let key = weight(&[16, 16]);
        for _ in steps(4) {
            let memory = random(&[8, 16]);
            let mut state = random(&[8, 16]);
            // loop
            for _ in 0..5 {
                let keys = memory.linear(&key).map("tanh"); // waste: repeated-op hoist
                state = state.linear(&key).zip("add", &keys); // quiet: repeated-op
            }
            state.print();
        }
    });
    let finding = only_finding(&summary);
    assert_eq!((finding.redundant_ops, finding.paid_ns), (8.0, 800_000.0));
    assert!(matches!(finding.remedy, Remedy::Hoist { distinct_results: 1, needs_new_name: false }));

    let [linear, tanh] = &finding.spans[..] else { panic!("{:?}", finding.spans) };
    for span in [linear, tanh] {
        let code = &span.place.text().unwrap()[span.place.column as usize - 1..];
        assert!(code.starts_with(if &*span.op == "tanh" { "map(" } else { "linear(" }), "{code}");
    }
    let [memory, key] = &finding.reads[..] else { panic!("{:?}", finding.reads) };
    assert!(matches!(&memory.origin, Origin::Line(at) if at.text().unwrap().contains("memory =")));
    assert!(matches!(key.origin, Origin::Earlier) && &*key.tensor == "f32[16, 16]");
}

#[test]
fn results_that_an_inner_loop_varies_are_precomputed() {
    let summary = check(|| {
        for _ in steps(4) {
            let documents = random(&[3, 16]);
            // loop
            for _ in 0..4 {
                let query = random(&[1, 16]);
                for row in 0..3 {
                    let document = documents.rows(row..row + 1);
                    let embedded = document.map("tanh"); // waste: repeated-op hoist
                    query.zip("mul", &embedded).print();
                }
            }
        }
    });
    assert!(only_finding(&summary).advice().suggestion.contains("its 3 distinct results"));
}

#[test]
fn a_result_that_seldom_changes_is_kept_until_it_does() {
    check(|| {
        for _ in steps(4) {
            let table = random(&[8, 16]);
            // loop
            for pass in 0..16 {
                if pass == 8 {
                    table.add_(&random(&[8, 16]));
                }
                table.map("exp").print(); // waste: repeated-op keep-until-changed
            }
        }
    });
}

#[test]
fn the_second_of_two_callers_can_share_the_first_s_result() {
    fn embed(batch: &Tensor) -> Tensor {
        batch.map("tanh") // waste: repeated-op share
    }
    let summary = check(|| {
        for _ in steps(4) {
            let batch = random(&[8, 16]);
            let real = call(|| embed(&batch));
            let again = call(|| embed(&batch));
            real.zip("mul", &again).print();
        }
    });
    let finding = only_finding(&summary);
    let Remedy::Share { first, second } = &finding.remedy else { panic!("{:?}", finding.remedy) };
    assert!(first.text().unwrap().contains("real") && second.text().unwrap().contains("again"));
    assert_eq!(finding.stack.iter().map(|at| at.line).next(), Some(second.line));
}

#[test]
fn equal_results_that_cannot_stand_in_for_each_other_are_left_alone() {
    check(|| {
        for _ in steps(4) {
            let batch = random(&[8, 16]);
            for _ in 0..4 {
                let written = batch.map("exp"); // quiet: repeated-op
                written.add_(&random(&[8, 16]));
                written.print();
                batch.map("sin").export(); // quiet: repeated-op
                op("cos", [&batch]).flags(OpFlags::REFUTED).run().print(); // quiet: repeated-op
                op("tan", [&batch]).flags(OpFlags::DOUBTFUL).run().print(); // quiet: repeated-op
            }
        }
    });
}

#[test]
fn a_stall_is_no_saving() {
    let summary = check(|| {
        for step in steps(6) {
            let batch = random(&[8, 16]);
            // loop
            for pass in 0..3 {
                let time = if (step, pass) == (3, 1) { 500_000_000 } else { 100_000 };
                op("exp", [&batch]).takes(time).run().print(); // waste: repeated-op hoist
            }
        }
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.paid_ns, 200_000.0);
    assert!(finding.share < 0.01 && finding.is_worth_showing(), "{}", finding.share);
}

#[test]
fn in_another_tool_s_trace_the_advice_names_what_it_assumes() {
    let summary = check(|| {
        imported();
        for _ in steps(4) {
            let batch = random(&[8, 16]);
            // loop
            for _ in 0..3 {
                batch.map("exp").print(); // waste: repeated-op hoist
            }
        }
    });
    let notes = only_finding(&summary).advice().notes;
    let note = |wanted| &notes.iter().find(|(heading, _)| *heading == wanted).unwrap().1;
    assert!(note("evidence").starts_with("an execution trace's tensor ids: lineage"));
    assert!(note("assumes").starts_with("nothing wrote these tensors"));
}

#[test]
fn an_evaluation_computes_what_the_next_step_starts_with() {
    let summary = check(|| {
        let (features, weights) = (weight(&[8, 16]), weight(&[16, 16]));
        for _ in training(6) {
            features.linear(&weights).print(); // waste: repeated-op share
            weights.add_(&random(&[16, 16]));
            features.linear(&weights).print(); // quiet: repeated-op
        }
    });
    assert!(only_finding(&summary).advice().suggestion.contains("in the next step"));
}
