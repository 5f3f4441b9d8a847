use dltop_trace::CollectiveKind::{AllReduce, Send};

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn one_layer_leaves_the_others_behind() {
    let summary = check(|| {
        job(2, |rank| {
            begin_with(&[trained("model.body.weight", 0.5), trained("model.norm.weight", 0.5)]);
            for step in training(8) {
                let own = step as f32 + if step < 3 { 0.0 } else { rank as f32 };
                let (body, norm) =
                    (trained("model.body.weight", step as f32), trained("model.norm.weight", own));
                update(&[body, norm]); // waste: rank-divergence manual
            }
        });
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.advice().title, "the weights of `model.norm` drift apart in ranks 0 and 1");
    assert_eq!(finding.first_step, Some(3));
}

#[test]
fn shards_and_the_stages_of_a_pipeline_differ_on_purpose() {
    for (kind, apart) in [(AllReduce, 1.0), (Send, 0.0)] {
        check(|| {
            job(2, |rank| {
                begin_with(&[trained("model.weight", 0.5 + apart * rank as f32)]);
                begin(kind, None, None);
                for step in training(8) {
                    update(&[trained("model.weight", (step + 9 * u64::from(rank)) as f32)]); // quiet: rank-divergence
                }
            });
        });
    }
}
