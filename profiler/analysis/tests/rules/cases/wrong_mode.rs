use dltop_trace::ModeFlags;

use crate::check::{check, only_finding};
use crate::script::*;

const TRAINING: ModeFlags = ModeFlags::TRAINING.union(ModeFlags::MOVES_STATISTICS);

#[test]
fn a_model_stays_in_evaluation_mode_after_its_validation() {
    let summary = check(|| {
        call_in_mode(TRAINING | ModeFlags::GRADIENTS);
        for step in training(8) {
            if step == 4 {
                call_in_mode(ModeFlags::empty());
                call_in_mode(ModeFlags::GRADIENTS); // waste: wrong-mode manual
            }
            update(&[trained("model.weight", step as f32)]);
        }
    });
    assert_eq!(only_finding(&summary).first_step, Some(4));
}

#[test]
fn a_validation_moves_the_statistics() {
    check(|| {
        training(4).for_each(|step| update(&[trained("model.weight", step as f32)]));
        call_in_mode(TRAINING | ModeFlags::IN_A_ROW); // waste: wrong-mode manual
    });
}

#[test]
fn an_attack_and_pseudo_labels_in_every_step_are_left_alone() {
    check(|| {
        for step in training(8) {
            call_in_mode(ModeFlags::GRADIENTS); // quiet: wrong-mode
            call_in_mode(TRAINING | ModeFlags::IN_A_ROW); // quiet: wrong-mode
            call_in_mode(TRAINING | ModeFlags::GRADIENTS);
            update(&[trained("model.weight", step as f32)]);
        }
    });
}
