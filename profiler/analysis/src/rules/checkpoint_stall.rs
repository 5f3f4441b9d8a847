//! The rule `checkpoint-stall`: steps that wait while state is saved.

use dltop_trace::TimeKind;
use serde::Serialize;

use super::sampled::Suspect;
use super::{Detector, FindingBuilder, Page, Rule, Spec, Spent};
use crate::finding::Details;
use crate::{Advice, Finding, text};

const RULE: Rule = Rule(&Spec { spent: Spent::InStalls, ..Spec::sampled(PAGE, "checkpoint") });

const PAGE: Page = Page {
    name: "checkpoint-stall",
    about: "Steps wait while state is saved.",
    needs: "Four steps",
    fires: "Saving takes 5% of the time from the warm-up to the last step, in steps or between them. \
            It knows `torch.save`, `torch.distributed.checkpoint`, safetensors, and the saving of \
            transformers, Accelerate and Lightning. This rule depends on the clock.",
    quiet: "A single checkpoint, one after the last step, and saving on another thread.",
    saving: "The sampled time in saving. Saving half as often gains half of it.",
    before: "for epoch in range(100):\n    train()\n    torch.save(model.state_dict(), path)",
    after: "for epoch in range(100):\n    train()\n    if epoch % 10 == 9:\n        torch.save(model.state_dict(), path)",
};

const MIN_SHARE: f64 = 0.05;

#[derive(Clone, Default)]
pub(super) struct CheckpointStalls;

impl Detector for CheckpointStalls {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.of_each_account(RULE, |builder, activity, account| {
            let suspect = Suspect::new(account, |entry| entry.kind == TimeKind::Checkpoint);
            if account.saves < 2 || suspect.share() < MIN_SHARE || !suspect.recurs() {
                return Vec::new();
            }
            let details = Saves { saves: account.saves, total_ns: suspect.time_ns() as u64 };
            Vec::from_iter(builder.sampled_finding(RULE, activity, &suspect, details))
        })
    }
}

#[derive(Debug, Serialize)]
struct Saves {
    /// Those that a sample fell in.
    saves: u64,
    total_ns: u64,
}

impl Details for Saves {
    fn advice(&self, finding: &Finding) -> Advice {
        let total = text::duration(self.total_ns as f64);
        let steps = text::plural(finding.evidence.steps, "step");
        Advice::new(format!("steps wait {total} in all while state is saved"), "nothing trains meanwhile")
            .help(
                "save less often, or in the background",
                "save less often, leave out the weights that do not train, or copy the state and \
                 write the copy on another thread, as `torch.distributed.checkpoint.async_save` does",
            )
            .note("evidence", format!("at least {} in {steps}", text::plural(self.saves, "save")))
            .note("assumes", "more work may be lost to a crash if it is saved less often")
    }
}
