//! What the rules judge together: one test, or all of a process that lies outside its tests.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{Capabilities, NameId};
use foldhash::HashMap;

use super::activities::Activities;
use super::coverage::Coverage;
use crate::graph::SiteKey;
use crate::resolve::Context;
use crate::rules::{Detectors, FindingBuilder, Longest, Repeat, Scale};
use crate::time::Account;
use crate::timeline::Part;
use crate::{Activity, Finding, Needs, Period, Rule, StepFigures, StepLoop};

/// The tests past this many are counted, and not listed.
const MAX_ACTIVITIES: usize = 1 << 17;

/// What is kept apart for each [`Part`] of a run.
#[derive(Clone, Default)]
pub(super) struct PartOfRun {
    pub figures: StepFigures,
    pub peak_bytes: u64,
    pub coverage: Coverage,
}

#[derive(Clone, Default)]
pub(super) struct Judged {
    pub test: Option<Arc<str>>,
    pub detectors: Detectors,
    pub activities: Activities,
    pub training: crate::training::Tracker,
    pub parts: [PartOfRun; 3],
}

/// What the rules make of one [`Judged`], or of several.
#[derive(Clone, Default)]
pub(super) struct Outcome {
    pub part: Part,
    pub activities: Vec<Activity>,
    pub steps: u64,
    pub captured_steps: u64,
    pub measured: StepLoop,
    pub measured_peak_bytes: u64,
    /// All that was recorded, in steps or not.
    pub whole: StepFigures,
    pub overhead_ns: u64,
    pub findings: Vec<Finding>,
    pub unchecked: Vec<(Rule, &'static str)>,
    pub blind_spots: Vec<&'static str>,
    /// The redundant ops of each name, and the sites whose repeats are waste.
    pub redundant_ops: HashMap<NameId, u64>,
    pub wasteful_sites: HashMap<SiteKey, Repeat>,
}

impl Judged {
    /// `beside_steps` is the work of the threads that have no steps.
    pub fn outcome(&self, beside_steps: &Account, context: &Context) -> Outcome {
        let Context { process, definitions, .. } = context;
        let part = self.activities.measured_part();
        let activities = self.activities.list(self.test.as_ref(), definitions);
        let judged = || activities.iter().filter(|activity| activity.is_judged);
        let waste = self.detectors.repeats().waste(part);
        let figures = StepFigures {
            redundant_ops: waste.ops,
            avoidable_ns: waste.paid_ns,
            absorbed_ns: waste.absorbed_ns,
            ..self.parts[part as usize].figures
        };
        let measured = StepLoop { steps: judged().map(|it| it.measured.steps).sum(), figures };
        let mut steps: BTreeMap<_, _> = judged().map(|it| (Some(it.id), it.measured)).collect();
        steps.insert(None, StepLoop { steps: measured.steps.max(1), figures });

        let is_a_worker_without_steps = process.role.is_worker() && part == Part::OutsideSteps;
        let scale = Scale {
            pid: process.pid,
            capabilities: process.capabilities,
            part,
            period: if is_a_worker_without_steps { Period::Worker } else { Period::Step },
            steps,
            duration_ns: figures.duration_ns.saturating_add(waste.absorbed_ns),
            peak_bytes: context.peak_bytes,
        };
        let mut builder = FindingBuilder::new(
            definitions,
            &scale,
            &activities,
            beside_steps,
            &self.training.training,
        );
        let mut findings = self.detectors.findings(&mut builder);
        let dilution = dilution(judged(), scale.duration_ns);
        let result_bytes = measured.per_step(figures.result_bytes).max(1.0);
        for finding in &mut findings {
            finding.dilution = if finding.is_of_all_steps { 1.0 } else { dilution };
            finding.tests.extend(self.test.clone());
            // A trace with no times can only rank findings by their bytes.
            if process.capabilities.contains(Capabilities::IMPORTED | Capabilities::UNTIMED) {
                finding.memory_share = (finding.redundant_bytes / result_bytes).min(1.0);
            }
        }
        let mut whole = StepFigures::default();
        self.parts.iter().for_each(|part| whole.add(&part.figures));
        let overflow =
            self.detectors.repeats().overflowed.then_some(
                "The program has too many call stacks: the later ones were not looked at.",
            );
        let FindingBuilder { unchecked, blind_spots, .. } = builder;
        let mut outcome = Outcome {
            part,
            steps: activities.iter().map(|activity| activity.steps).sum(),
            captured_steps: activities.iter().map(|activity| activity.captured_steps).sum(),
            measured,
            measured_peak_bytes: self.parts[part as usize].peak_bytes,
            whole,
            overhead_ns: self.activities.overhead_ns(),
            findings,
            unchecked: self.unchecked(part).chain(unchecked).collect(),
            blind_spots: overflow.into_iter().chain(blind_spots).collect(),
            redundant_ops: waste.ops_by_name,
            wasteful_sites: waste.sites,
            activities,
        };
        for activity in outcome.activities.iter_mut().filter(|activity| activity.is_judged) {
            let cost = waste.by_activity.get(&Some(activity.id)).copied().unwrap_or_default();
            let figures = &mut activity.measured.figures;
            (figures.redundant_ops, figures.avoidable_ns) = (cost.ops, cost.paid_ns);
            figures.absorbed_ns = cost.absorbed_ns;
        }
        outcome
    }

    /// The rules that read the model's ops, if those could not all be compared.
    fn unchecked(&self, part: Part) -> impl Iterator<Item = (Rule, &'static str)> {
        let overflowed = self.detectors.repeats().overflowed;
        let overflow = overflowed.then_some("the program has too many call stacks");
        let gap = self.parts[part as usize].coverage.gap().or(overflow);
        Rule::all().filter(|rule| rule.needs(Needs::OPS)).filter_map(move |rule| Some((rule, gap?)))
    }
}

impl Outcome {
    /// Takes in a test's. What has no steps beside something that has is set-up, of which only the
    /// faults count.
    pub fn add(&mut self, mut other: Self) {
        let has_steps = [self.steps > 0, other.steps > 0];
        self.whole.add(&other.whole);
        if !has_steps[1] {
            return self
                .findings
                .extend(other.findings.into_iter().filter(|it| it.rule.is_fault()));
        }
        if !has_steps[0] {
            self.findings.retain(|finding| finding.rule.is_fault());
            other.findings.append(&mut self.findings);
            return *self = Self { whole: self.whole, ..other };
        }
        self.part = self.part.max(other.part);
        self.steps += other.steps;
        self.captured_steps += other.captured_steps;
        self.measured.steps += other.measured.steps;
        self.measured.figures.add(&other.measured.figures);
        self.measured_peak_bytes = self.measured_peak_bytes.max(other.measured_peak_bytes);
        self.overhead_ns = self.overhead_ns.saturating_add(other.overhead_ns);
        // A rule that needs several steps is satisfied by any test that has them.
        let is_too_short = |(_, why): &(Rule, &str)| *why == crate::rules::TOO_FEW_STEPS;
        self.unchecked.retain(|it| !is_too_short(it) || other.unchecked.contains(it));
        other.unchecked.retain(|it| !is_too_short(it) && !self.unchecked.contains(it));
        self.unchecked.append(&mut other.unchecked);
        other.blind_spots.retain(|sentence| !self.blind_spots.contains(sentence));
        self.blind_spots.append(&mut other.blind_spots);
        for (name, ops) in other.redundant_ops {
            *self.redundant_ops.entry(name).or_default() += ops;
        }
        self.wasteful_sites.extend(other.wasteful_sites);
        if self.activities.len() < MAX_ACTIVITIES {
            self.activities.append(&mut other.activities);
            self.findings.append(&mut other.findings);
        } else if self.unchecked.len() < Rule::all().count() {
            self.unchecked = Rule::all().map(|rule| (rule, "the run has too many tests")).collect();
        }
    }
}

/// By what factor one stalled step has shrunk every share of the steps' `duration_ns`.
fn dilution<'a>(activities: impl Iterator<Item = &'a Activity>, duration_ns: u64) -> f64 {
    let stall_ns = |activity: &Activity| {
        let captured = activity.timeline.iter().rev().filter(|step| !step.is_skipped);
        let mut longest = Longest::default();
        let measured = captured.take(activity.measured.steps as usize);
        measured.for_each(|step| longest.add(step.figures.duration_ns));
        longest.stall_ns()
    };
    let stall_ns = activities.map(stall_ns).max().unwrap_or(0);
    duration_ns as f64 / duration_ns.saturating_sub(stall_ns).max(1) as f64
}
