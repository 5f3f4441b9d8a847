use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_line_that_breaks_in_each_layer_is_one_finding_with_no_figure() {
    let summary = check(|| {
        for layer in 0..3 {
            let skipped = (layer == 0).then_some("encode");
            graph_break("Tensor.item\u{1b}", skipped); // waste: graph-break manual
        }
        graph_break("Call to `torch._dynamo.graph_break()`", None); // quiet: graph-break
        for _ in steps(3) {
            random(&[8, 16]).print();
        }
    });
    let finding = only_finding(&summary);
    assert!(finding.is_worth_showing() && !finding.has_cost());
    let advice = finding.advice();
    assert_eq!(advice.title, "reading a tensor's value into Python breaks the compiled graph");
    assert!(advice.notes.iter().any(|(_, note)| note.contains("`encode`")));
    assert!(advice.notes.iter().all(|(_, note)| !note.contains('\u{1b}')));
}
