use crate::check::{check, only_finding};
use crate::script::*;

fn layers(sizes: [f32; 3]) -> [Weight; 3] {
    let names = ["model.0.weight", "model.1.weight", "model.2.weight"];
    [0, 1, 2].map(|at| Weight { gradient: Some(sizes[at]), ..trained(names[at], 1.0) })
}

#[test]
fn the_layer_that_grew_first_is_named_though_another_ends_greater() {
    let summary = check(|| {
        for step in training(30) {
            let since = |first: i32| 3_f32.powi((step as i32 - first).max(0));
            backward_from(since(18));
            update(&layers([since(22).powi(3), since(18), since(22)])); // waste: gradient-explosion manual
        }
    });
    assert_eq!(
        only_finding(&summary).advice().title,
        "gradients explode from step 21 on, first in `model.1`"
    );
}

#[test]
fn a_spike_and_growth_without_a_growing_loss_are_left_alone() {
    for (is_a_spike, loss) in [(true, 1e6), (false, 1.0)] {
        check(|| {
            for step in training(30) {
                let is_high = step > 20 && !(is_a_spike && step > 25);
                backward_from(if is_high { loss } else { 1.0 });
                update(&layers([if is_high { 1e6 } else { 1.0 }; 3])); // quiet: gradient-explosion
            }
        });
    }
}
