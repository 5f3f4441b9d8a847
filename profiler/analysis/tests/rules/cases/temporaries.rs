use crate::check::{check, only_finding};
use crate::script::*;

const LARGE: &[u64] = &[256, 512];

#[test]
fn each_chain_gets_its_fused_or_in_place_form() {
    let summary = check(|| {
        let mean = weight(LARGE);
        for _ in steps(4) {
            let [x, y] = [random(LARGE), random(LARGE)];
            mean.copy_(&mean.scale(0.75).zip("add", &x.scale(0.25))); // waste: temporaries fuse
            x.zip("mul", &y).zip("add", &mean).print(); // waste: temporaries fuse
            y.map("sigmoid").zip("mul", &y).print(); // waste: temporaries fuse
            x.map("abs").map("sqrt").print(); // waste: temporaries fuse
        }
    });
    let mut findings = summary.findings;
    findings.sort_by_key(|finding| finding.site().place.line);
    let hints: Vec<_> = findings.iter().map(|finding| finding.advice().hint).collect();
    assert_eq!(hints, ["use lerp_", "use addcmul", "use F.silu", "use sqrt_"]);
}

#[test]
fn results_that_are_small_read_twice_or_saved_by_autograd_are_left_alone() {
    check(|| {
        let trained = weight(LARGE).trainable();
        for _ in steps(4) {
            random(&[16, 16]).map("abs").map("sqrt").print(); // quiet: temporaries
            let twice = random(LARGE).map("sin"); // quiet: temporaries
            twice.map("exp").print();
            twice.sum().print();
            random(LARGE).zip("mul", &trained).map("exp").print(); // quiet: temporaries
        }
    });
}

#[test]
fn the_runtime_fuses_a_chain_by_itself() {
    let summary = check(|| {
        on_the_runtime();
        for _ in steps(4) {
            random(LARGE).map("abs").map("sqrt").print(); // waste: temporaries enable
        }
    });
    assert!(only_finding(&summary).advice().suggestion.contains("`fusion` in DLTOP_OPTIMIZE"));
}
