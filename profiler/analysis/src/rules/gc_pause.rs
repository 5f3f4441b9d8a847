//! The rule `gc-pause`: steps that wait for Python's garbage collector.

use dltop_trace::{SampleFlags, TimeKind};
use serde::Serialize;

use super::sampled::Suspect;
use super::{Detector, FindingBuilder, Lifetime, Page, Rule, Spec, Spent};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Finding, text};

const RULE: Rule = Rule(&Spec { spent: Spent::InStalls, ..Spec::sampled(PAGE, "collection") });

const PAGE: Page = Page {
    name: "gc-pause",
    about: "Steps wait for Python's garbage collector.",
    needs: "Four steps",
    fires: "Collections that the program forces take 1% of the steps' time, or automatic ones 5%. \
            The line is the one that forces them, or that makes the objects which set them off. This \
            rule depends on the clock.",
    quiet: "One long collection, such as the first full one after the imports.",
    saving: "The sampled time in the collector.",
    before: "for batch in loader:\n    train(batch)\n    gc.collect()",
    after: "for batch in loader:\n    train(batch)",
};

const MIN_FORCED_SHARE: f64 = 0.01;
const MIN_AUTOMATIC_SHARE: f64 = 0.05;

/// The recorded collections of one kind, after the first step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Collections {
    is_forced: bool,
    count: u64,
    longest_ns: u64,
    freed_objects: u64,
}

#[derive(Clone, Default)]
pub(super) struct GcPauses {
    has_stepped: bool,
    /// Automatic and forced.
    collections: [Collections; 2],
}

impl Detector for GcPauses {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, part: Part, _: &Context) {
        match event {
            Event::StepEnded(_) => self.has_stepped = true,
            Event::Collection(collection) if self.has_stepped && part != Part::WarmUp => {
                let all = &mut self.collections[usize::from(collection.is_forced)];
                all.count += 1;
                all.longest_ns = all.longest_ns.max(collection.duration_ns);
                all.freed_objects = all.freed_objects.saturating_add(collection.freed);
            }
            _ => {}
        }
    }

    fn withdraw_steps(&mut self) {
        *self = Self::default();
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.of_each_account(RULE, |builder, activity, account| {
            let finding = |(is_forced, min_share): (bool, f64)| {
                let details = Collections { is_forced, ..self.collections[usize::from(is_forced)] };
                let suspect = Suspect::new(account, |entry| {
                    entry.kind == TimeKind::Collector
                        && entry.flags.contains(SampleFlags::FORCED) == is_forced
                });
                let without_longest_ns = suspect.time_ns() - details.longest_ns as f64;
                (suspect.recurs() && account.share(without_longest_ns) >= min_share)
                    .then(|| builder.sampled_finding(RULE, activity, &suspect, details))?
            };
            let kinds = [(true, MIN_FORCED_SHARE), (false, MIN_AUTOMATIC_SHARE)];
            kinds.into_iter().filter_map(finding).collect()
        })
    }
}

impl Details for Collections {
    fn advice(&self, finding: &Finding) -> Advice {
        let title =
            format!("a step waits {} for the garbage collector", text::duration(finding.paid_ns));
        let longest = text::duration(self.longest_ns as f64);
        let [count, freed] = [(self.count, "collection"), (self.freed_objects, "object")]
            .map(|(n, it)| text::plural(n, it));
        let freeze = "call `gc.freeze()` once before the loop, so that no collection visits the \
                      objects that exist by then";
        if !self.is_forced {
            let evidence = format!("{count} of 1 ms or more, the longest {longest}, freed {freed}");
            return Advice::new(title, "the objects made here set collections off")
                .help(
                    "freeze what lives on",
                    format!("{freeze}; keep many small records in arrays, not in lists and dicts"),
                )
                .note_if(self.count > 0, "evidence", &evidence);
        }
        let advice = Advice::new(title, "this forces a collection, which visits every object")
            .note("evidence", format!("{count}, the longest {longest}, freed {freed}"));
        match self.freed_objects {
            0 => advice.help("remove the collection", "remove the call: it has freed nothing"),
            _ => advice.help(
                "freeze, or collect less often",
                format!("{freeze}, or collect less often; what it frees may hold tensors, so watch the memory if you remove it"),
            ),
        }
    }
}
