//! The rule `epoch-invariant`: fixed weights meet the same samples again in a later epoch.

mod pass;
mod seen;

use std::collections::BTreeMap;

use dltop_trace::StackId;
use serde::Serialize;

use super::tally::{Cause, Cost, fraction_of};
use super::{Detector, FindingBuilder, Lifetime, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::Graph;
use crate::nesting::Level;
use crate::timeline::Part;
use crate::{Advice, Finding, Remedy, text};
use seen::Seen;

const RULE: Rule = Rule(&Spec::new(PAGE));

const PAGE: Page = Page {
    name: "epoch-invariant",
    about: "Fixed weights meet the same samples again in a later epoch.",
    needs: "One epoch and a few steps with no gap, on PyTorch",
    fires: "A frozen encoder or a teacher feeds training, and its samples come round again with the \
            same results, in the same batches or in others. The probe hashes part of each sample as \
            it enters the model, and compares 64 numbers of each result.",
    quiet: "Augmented inputs, even with as few variants as a flip gives. Weights that change, as a \
            momentum teacher's do. Dropout, and normalisation by the batch. Samples that are drawn \
            with replacement. A sampled run sees too few samples, and says so.",
    saving: "The measured time of the model's ops, for the samples that it has met before. The \
             first epoch saves nothing, so the saving grows with the number of epochs.",
    before: "for epoch in range(n):\n    for x, y in loader:\n        train(head, encoder(x), y)",
    after: "features = TensorDataset(encode_all(encoder, data), labels)\n\
            for epoch in range(n):\n    for f, y in DataLoader(features):\n        train(head, f, y)",
};

/// Each model costs a table of samples.
const MAX_MODELS: usize = 16;
/// By how much of their norm two sketches may differ by rounding: with four bytes or more, and with fewer.
const TOLERANCE: f32 = 1e-3;
const HALF_TOLERANCE: f32 = 5e-2;

/// A sampled run says what it needs if a frozen model takes this much of its captured steps.
const MIN_SHARE_TO_ASK: f64 = 0.1;
const SAMPLED: &str = "A frozen model takes much of a step. Steps were left out, so whether it meets the \
                       same samples again is not known: record over an epoch with `--capture all`.";

#[derive(Clone, Default)]
struct State {
    seen: Seen,
    /// The hash of its weights' values, since the last gap.
    weights: Option<u64>,
    /// How often that has changed. Once may be the set-up of a first call.
    changes: u64,
    /// The time of all its passes in the measured steps.
    total_ns: u64,
    result_bytes: u64,
    the_loop: Option<Level>,
}

#[derive(Clone, Default)]
pub(super) struct EpochInvariants {
    /// By the stack at which batches enter the model.
    causes: BTreeMap<StackId, Cause<State>>,
    is_after_a_gap: bool,
}

impl Detector for EpochInvariants {
    const RULES: &[Rule] = &[RULE];
    /// The warm-up's samples come round again too.
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    fn can_check(&self, graph: &Graph) -> bool {
        graph.interval.part == Part::LaterSteps
    }

    fn note_callers(&mut self, graph: &Graph, definitions: &Definitions) {
        self.meet(graph, definitions, false);
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.meet(graph, definitions, true);
    }

    fn gap(&mut self) {
        self.is_after_a_gap = !self.causes.is_empty();
    }

    fn withdraw_steps(&mut self) {
        self.causes.values_mut().for_each(|cause| cause.sites.clear());
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.require_content(RULE) {
            return Vec::new();
        }
        let fixed = self.causes.values().filter(|cause| cause.state.changes <= 1);
        let (cycled, others): (Vec<_>, Vec<_>) = fixed.partition(|it| it.state.seen.has_cycled());
        let is_costly = |cause: &&Cause<State>| {
            cause.state.total_ns as f64 >= MIN_SHARE_TO_ASK * builder.scale.duration_ns as f64
        };
        let is_sampled = builder.activities.iter().any(|it| it.captured_steps < it.steps);
        if is_sampled && others.iter().any(is_costly) {
            builder.blind_spots.push(SAMPLED);
        }
        let finding = |cause: &Cause<State>| {
            let State { ref seen, result_bytes, the_loop, .. } = cause.state;
            let cache_bytes = seen.distinct().saturating_mul(result_bytes);
            let details = Recurring {
                samples: seen.distinct(),
                met_again: seen.known,
                cache_bytes,
                is_sampled,
            };
            Some(Finding {
                remedy: Remedy::CacheResults,
                the_loop: builder.loop_place(the_loop),
                kept_bytes: cache_bytes as f64,
                ..builder.finding_at_calls(RULE, cause, details)?
            })
        };
        cycled.into_iter().filter_map(finding).collect()
    }
}

impl EpochInvariants {
    fn meet(&mut self, graph: &Graph, definitions: &Definitions, is_measured: bool) {
        for pass in pass::passes(graph, definitions) {
            if self.causes.len() >= MAX_MODELS && !self.causes.contains_key(&pass.entry) {
                continue;
            }
            let cause = self.causes.entry(pass.entry).or_default();
            let state = &mut cause.state;
            if state.weights.replace(pass.weights).is_some_and(|old| old != pass.weights) {
                state.changes += 1;
                state.seen = Seen::default();
            }
            let tolerance = if pass.is_half_precision { HALF_TOLERANCE } else { TOLERANCE };
            let known = state.seen.meet(pass.hashes.iter().copied().zip(pass.sketches), tolerance);
            state.result_bytes = state.result_bytes.max(pass.result_bytes);
            let times = pass.nodes.iter().map(|&position| graph.nodes[position].duration_ns);
            state.total_ns =
                times.filter(|_| is_measured).fold(state.total_ns, u64::saturating_add);
            if known == 0.0 || !is_measured {
                continue;
            }
            state.the_loop = graph.interval.step_loops.iter().rev().take(2).next_back().copied();
            for node in pass.nodes.iter().map(|&position| &graph.nodes[position]) {
                let [time, bytes] =
                    [node.duration_ns, node.bytes()].map(|it| fraction_of(it, known));
                cause.charge(graph, node, Cost::paid(time, bytes));
            }
        }
        // The last graph before a gap is checked after it. Every value then gets a new number.
        if std::mem::take(&mut self.is_after_a_gap) {
            self.causes.values_mut().for_each(|cause| cause.state.weights = None);
        }
    }
}

#[derive(Clone, Debug, Serialize)]
struct Recurring {
    /// The different samples. Past 16,384 it is an estimate.
    samples: u64,
    met_again: u64,
    cache_bytes: u64,
    /// Whether steps were left out, which may have had other samples.
    is_sampled: bool,
}

impl Details for Recurring {
    fn advice(&self, finding: &Finding) -> Advice {
        let samples = text::plural(self.samples, "sample");
        let suggestion = format!(
            "compute these results once, above {}, and look each up by its sample's index; a cache \
             for the {samples} takes {}",
            finding.loop_name(),
            text::bytes(self.cache_bytes as f64),
        );
        let evidence = format!(
            "{} came back and gave the same results, within rounding; no op on the way is random, \
             and none of its weights changed",
            text::plural(self.met_again, "sample"),
        );
        Advice::new(
            "fixed weights meet the same samples in every epoch",
            format!("it has seen these {samples} before"),
        )
        .help("cache its results", suggestion)
        .mark(finding.the_loop(), "the samples come round again")
        .note("evidence", evidence)
        .note_if(
            self.is_sampled,
            "note",
            "steps were left out, so there may be more samples, a larger cache and a larger saving",
        )
        .note("assumes", "the model stays frozen, and no augmentation is turned on later")
    }
}
