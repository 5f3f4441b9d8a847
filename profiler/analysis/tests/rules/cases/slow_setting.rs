use dltop_trace::SettingKind::{AnomalyMode, TooManyThreads};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_setting_is_shown_though_its_cost_is_unknown() {
    let summary = check(|| {
        for _ in steps(4) {
            runs_under(TooManyThreads, Some((8, 2))); // waste: slow-setting manual
            random(&[8]).print();
        }
    });
    let finding = only_finding(&summary);
    assert!(finding.is_worth_showing() && !finding.has_cost());
    assert_eq!(finding.advice().title, "ops are split over 8 threads, on 2 cores");
}

#[test]
fn a_setting_of_one_step_is_left_alone() {
    check(|| {
        for step in steps(6) {
            for _ in 0..if step == 3 { 2 } else { 0 } {
                runs_under(AnomalyMode, None); // quiet: slow-setting
            }
            random(&[8]).print();
        }
    });
}
