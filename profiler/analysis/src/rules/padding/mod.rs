//! The rule `padding`: most of a batch is padding that nothing reads.

mod region;

use std::collections::BTreeMap;

use dltop_trace::{Padding, StackId};
use serde::Serialize;

use super::sequences::{is_quadratic, saved_ns};
use super::tally::{self, Cause, Cost, fraction_of};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::Graph;
use crate::{Advice, Finding, Remedy, text};
use region::padding_of;

const RULE: Rule = Rule(&Spec::new(PAGE));

const PAGE: Page = Page {
    name: "padding",
    about: "Most of a batch is padding that nothing reads.",
    needs: "Three steps, on PyTorch",
    fires: "Half of all positions or more are padding. Either attention's mask hides them from every \
            query, or they repeat one token at the end of a causal model's input and the loss \
            ignores as many targets.",
    quiet: "Zeros that are data. What a causal mask or a sliding window hides. Padding that is read, \
            by a mean or a maximum over positions, by attention with no mask, or by a layer that \
            looks ahead. Packed and nested sequences, and compiled code.",
    saving: "The padding's part of the measured time of the ops on the batch, forward and backward, \
             less what reading the weights and making the calls would still cost. Attention \
             shrinks with the square. For bucketing, sequences of one length are taken to meet.",
    before: "batch = tokenizer(texts, padding=\"max_length\", max_length=512)",
    after: "batch = tokenizer(texts, padding=\"longest\")",
};

const MIN_BATCHES: u64 = 2;

#[derive(Clone, Default)]
struct State {
    batches: u64,
    /// Sums over those batches.
    positions: u64,
    used: u64,
    length: u64,
    longest: u64,
    is_masked: bool,
    is_read: bool,
    /// What bucketing would save. The cause itself has what padding to the longest would.
    bucketed: Cause<()>,
}

#[derive(Clone, Default)]
pub(super) struct Paddings {
    /// By the stack of the op at which the padding was measured.
    causes: BTreeMap<StackId, Cause<State>>,
}

impl Detector for Paddings {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    /// On a GPU only some steps are read, and they stand for the others.
    fn can_check(&self, graph: &Graph) -> bool {
        graph.nodes.iter().any(|node| padding_of(node).is_some())
            || graph.nodes.iter().all(|node| node.is_on_host())
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        let measured = graph.nodes.iter().enumerate();
        let mut measured: Vec<_> =
            measured.filter_map(|(at, node)| Some((at, node.stack?, padding_of(node)?))).collect();
        // A mask that hides something says more than tokens do, and they than one that does not.
        measured.sort_by_key(|(.., it)| (it.used == it.sequences * it.length, !it.is_masked));
        let mut taken = vec![false; if measured.is_empty() { 0 } else { graph.nodes.len() }];
        for (start, stack, padding) in measured {
            let region = region::around(graph, start, padding.length, &mut taken);
            if region.is_empty() {
                continue;
            }
            let Some(cause) = tally::entry(&mut self.causes, stack) else { continue };
            cause.state.add(&padding);
            if padding.used == padding.sequences * padding.length {
                continue;
            }
            cause.state.is_read |= !region::ignores(graph, &region, &padding, definitions);
            let mean = padding.used as f64 / padding.sequences as f64;
            for node in region.into_iter().map(|position| &graph.nodes[position]) {
                let power = 1 + i32::from(is_quadratic(node, padding.length, definitions));
                let cost = |length: f64| {
                    let kept = (length / padding.length as f64).powi(power);
                    let time = node.duration_ns.saturating_add(node.backward_ns);
                    let bytes = fraction_of(node.bytes(), 1.0 - kept);
                    let cost = Cost::paid(saved_ns(node, time, kept, definitions), bytes);
                    Cost { includes_backward: node.backward_ns > 0, ..cost }
                };
                cause.charge(graph, node, cost(padding.longest as f64));
                cause.state.bucketed.charge(graph, node, cost(mean));
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.require_content(RULE) {
            return Vec::new();
        }
        let padded = self.causes.values().filter(|Cause { state, .. }| {
            state.batches >= MIN_BATCHES && state.used * 2 <= state.positions && !state.is_read
        });
        padded.filter_map(|cause| finding(cause, builder)).collect()
    }
}

impl State {
    fn add(&mut self, padding: &Padding) {
        self.batches += 1;
        self.positions += padding.sequences * padding.length;
        self.used += padding.used;
        self.length += padding.length;
        self.longest += padding.longest;
        self.is_masked |= padding.is_masked;
    }
}

fn finding(cause: &Cause<State>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let state = &cause.state;
    let steps = builder.basis.steps(cause.activity) as f64;
    let [to_the_longest_ns, by_bucketing_ns] = [&cause.sites, &state.bucketed.sites]
        .map(|sites| sites.values().map(|it| it.cost.paid_ns as f64).sum::<f64>() / steps);
    let mean = |sum: u64| sum as f64 / state.batches as f64;
    let details = Padded {
        padded_share: 1.0 - state.used as f64 / state.positions as f64,
        length: mean(state.length),
        longest: mean(state.longest),
        is_masked: state.is_masked,
        batches: state.batches,
        bucketing_gain: by_bucketing_ns / to_the_longest_ns.max(1.0),
    };
    // By counts, so that every run gives the same advice.
    Some(if details.longest <= 0.75 * details.length {
        Finding { remedy: Remedy::PadToLongest, ..builder.finding_at_calls(RULE, cause, details)? }
    } else {
        let finding = builder.finding_at_calls(RULE, &state.bucketed, details)?;
        Finding { remedy: Remedy::Bucket, ..finding }
    })
}

#[derive(Clone, Debug, Serialize)]
struct Padded {
    padded_share: f64,
    /// The mean length of a batch, and of its longest sequence.
    length: f64,
    longest: f64,
    is_masked: bool,
    batches: u64,
    /// What bucketing would save, over what padding to the longest would.
    bucketing_gain: f64,
}

impl Details for Padded {
    fn advice(&self, finding: &Finding) -> Advice {
        let (length, longest) = (self.length.round(), self.longest.round());
        let advice = Advice::new(
            format!("{} of each batch is padding", text::percent(self.padded_share)),
            format!("it gets {length} positions, and the longest sequence has about {longest}"),
        );
        let advice = match finding.remedy {
            Remedy::Bucket => advice.help(
                "bucket by length",
                "batch sequences of like length together, or pack several into a row; that changes \
                 which samples meet",
            ),
            _ => advice.help(
                "pad to the longest",
                format!(
                    "pad each batch only to its longest sequence, as `padding=\"longest\"` or \
                     `pad_sequence` does; batching by length as well would save {} a step in all",
                    text::duration(finding.paid_ns * self.bucketing_gain),
                ),
            ),
        };
        let sign = match self.is_masked {
            true => "attention's mask hides those positions from every query",
            false => {
                "they repeat one token, nothing looks ahead at them, and the loss ignores them"
            }
        };
        advice
            .note("evidence", format!("in the {} batches that were read, {sign}", self.batches))
            .note("assumes", "no later op needs this length, or reads the results at the padding")
    }
}
