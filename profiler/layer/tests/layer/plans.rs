//! The rule `plan-rebuild`, where no example shows it.

use std::num::NonZeroUsize;

use dltop_analysis::Finding;
use dltop_runtime::{Generator, Mechanism, end_step, set_plan_capacity};

use crate::watch;

/// The rule's findings on softmaxes of these lengths in each step, with room for two plans.
fn findings(lengths: impl Iterator<Item = usize> + Clone) -> Option<Vec<Finding>> {
    let (summary, _) = watch(|| {
        dltop_layer::init();
        Mechanism::Plans.set(true);
        set_plan_capacity(NonZeroUsize::new(2).unwrap());
        let mut generator = Generator::new(0);
        for _ in 0..5 {
            for length in lengths.clone() {
                generator.normal(&[length], 1.0).unwrap().softmax().unwrap();
            }
            end_step();
        }
    })?;
    Some(
        summary
            .findings
            .into_iter()
            .filter(|finding| finding.rule.name() == "plan-rebuild")
            .collect(),
    )
}

#[test]
fn plans_that_the_cache_cannot_hold_are_paid_for() {
    let Some(findings) = findings((5..8).cycle().take(60)) else { return };
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert_eq!((finding.redundant_ops, finding.absorbed_ns), (57.0, 0.0));
    assert!(finding.advice().suggestion.contains("set_plan_capacity"));
}

#[test]
fn calls_whose_signatures_differ_rebuild_nothing() {
    let Some(findings) = findings(5..100) else { return };
    assert!(findings.is_empty(), "{findings:#?}");
}
