//! Results that outlive their steps until Python's collector frees them: only cycles held them.

use serde::Serialize;

use super::{Kept, MIN_PLAIN_BYTES, MIN_RISES, RULE};
use crate::finding::Details;
use crate::graph::Graph;
use crate::rules::FindingBuilder;
use crate::rules::tally::{Cause, Cost};
use crate::{Advice, Finding, text};

/// What the collector has freed of one step loop's results.
#[derive(Clone, Default)]
pub(super) struct Cycles {
    /// Its steps are the intervals in which the collector has freed some.
    cause: Cause<()>,
    bytes: u64,
    /// The graphs that made them, and the latest of those. A collection frees the oldest first.
    steps: u64,
    latest_steps: Vec<u64>,
    /// What it has freed in the latest of its intervals, and the maximum of that.
    latest_bytes: u64,
    most_bytes: u64,
    /// Whether it has run within the loop. After it, the program may have dropped a whole list.
    ran_in_loop: bool,
}

/// So many steps are told apart within one collection.
const MAX_STEPS: usize = 1 << 12;

impl Cycles {
    pub fn add(&mut self, graph: &Graph, kept: &Kept, bytes: u64) {
        let Some(site) = kept.site else { return };
        if self.cause.steps.latest != graph.number {
            self.latest_bytes = 0;
            self.latest_steps.clear();
        }
        if let Some(waste) = self.cause.charge_at(graph, site, Cost::paid(0, bytes)) {
            waste.activity = kept.activity;
        }
        if let Err(at) = self.latest_steps.binary_search(&kept.graph)
            && self.latest_steps.len() < MAX_STEPS
        {
            self.latest_steps.insert(at, kept.graph);
            self.steps += 1;
        }
        self.bytes = self.bytes.saturating_add(bytes);
        self.latest_bytes = self.latest_bytes.saturating_add(bytes);
        self.most_bytes = self.most_bytes.max(self.latest_bytes);
        self.ran_in_loop |= graph.interval.activity == kept.activity || self.cause.steps.count > 1;
    }

    pub fn finding(&self, builder: &FindingBuilder<'_>) -> Option<Finding> {
        if self.steps < MIN_RISES || self.bytes / self.steps < MIN_PLAIN_BYTES || !self.ran_in_loop
        {
            return None;
        }
        let details =
            Cycle { held_by: "cycle", grown_bytes: self.most_bytes, collected_bytes: self.bytes };
        let mut finding = builder.finding_without_claim(RULE, &self.cause, details)?;
        finding.evidence.steps = self.steps;
        Some(Finding {
            redundant_bytes: self.bytes as f64 / self.steps as f64,
            memory_share: self.most_bytes as f64
                / builder.scale.peak_bytes.max(self.most_bytes) as f64,
            ..finding
        })
    }
}

#[derive(Debug, Serialize)]
struct Cycle {
    held_by: &'static str,
    /// The most that piled up between two collections.
    grown_bytes: u64,
    collected_bytes: u64,
}

impl Details for Cycle {
    fn advice(&self, finding: &Finding) -> Advice {
        let [each, most, all] =
            [finding.redundant_bytes, self.grown_bytes as f64, self.collected_bytes as f64]
                .map(text::bytes);
        let steps = text::plural(finding.evidence.steps, "step");
        Advice::new(
            format!("each step leaves {each} that only a reference cycle holds"),
            "allocates memory that waits for Python's collector",
        )
        .help(
            "break the cycle",
            "break the cycle that these results end up in, so that they are freed at once: look for \
             an inner function that calls itself, a kept exception, or an object that holds a bound \
             method or a closure of its own",
        )
        .note(
            "evidence",
            format!("the collector freed {all} that {steps} had left, and up to {most} at a time"),
        )
    }
}
