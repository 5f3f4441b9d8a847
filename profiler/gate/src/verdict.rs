//! Checks a run against its budgets.

use std::collections::{BTreeMap, BTreeSet};

use dltop_analysis::profile::Cost;
use dltop_analysis::{Finding, Needs, Place, ProcessSummary, Rule, StepFigures, Summary};
use dltop_trace::{Capabilities, Outcome, Role};

use crate::{Budget, Measure, Review};

const MAX_BLAMED: usize = 5;

/// A line's part in a [`Reading`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blame {
    /// The line.
    pub place: Place,
    /// Its part. For peak memory, what all tensors held while it ran.
    pub value: f64,
}

/// A budget against one process.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The budget.
    pub budget: Budget,
    /// What was measured.
    pub value: f64,
    /// The baseline's figure, where that is above the limit and so takes its place.
    pub known: Option<f64>,
    /// The process.
    pub pid: u32,
    /// Its rank.
    pub rank: Option<u32>,
    /// The lines with the greatest parts, greatest first.
    pub blame: Vec<Blame>,
}

impl Reading {
    /// Whether the process keeps to the budget.
    pub fn passes(&self) -> bool {
        // Sums of means are off in their last bits, which must not fail a run that is at its limit.
        self.value <= self.known.unwrap_or(self.budget.limit) * (1.0 + 1e-12)
    }
}

/// What the gate decides.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// The budgets that applied.
    pub budgets: Vec<Budget>,
    /// Whether they are the defaults.
    pub by_default: bool,
    /// Each budget for each rank, in its worst process. There are none if there is an objection.
    pub readings: Vec<Reading>,
    /// Why the evidence allows no verdict, a clause each.
    pub objections: Vec<String>,
}

impl Verdict {
    /// The exit status of `dltop check`.
    pub fn status(&self) -> u8 {
        if self.objections.is_empty() {
            u8::from(!self.readings.iter().all(Reading::passes))
        } else {
            3
        }
    }
}

/// Checks each rank of a run against each budget. The run's analysis must have kept its sites for the
/// budgets on memory to blame any line.
pub fn evaluate(review: &Review<'_>, budgets: &[Budget]) -> Verdict {
    let mut verdict = Verdict {
        budgets: budgets.to_vec(),
        objections: objections(review.summary),
        ..Verdict::default()
    };
    if review.baseline.is_some() && !budgets.iter().any(|budget| budget.measure.is_of_findings()) {
        verdict.budgets.push(Budget::new(Measure::RedundantOps, None, 0.0));
        let is_found = |rule: &Rule| review.entries.iter().any(|entry| entry.finding.rule == *rule);
        let others = Rule::all().filter(|rule| !rule.finds_repeats() && !rule.needs(Needs::CLOCK));
        verdict.budgets.extend(others.filter(is_found).map(Budget::deny));
    } else if budgets.is_empty() {
        verdict.budgets = Budget::DEFAULTS.to_vec();
        verdict.by_default = true;
        let faults = Rule::all().filter(|&it| {
            it.is_fault() && !it.needs(Needs::CLOCK) && was_recorded_for(it, review.summary)
        });
        verdict.budgets.extend(faults.map(Budget::deny));
    }
    verdict.budgets.sort_by_key(|budget| (budget.measure, budget.rule));
    for budget in &verdict.budgets {
        let objection =
            model_processes(review.summary).find_map(|process| missing_evidence(process, budget));
        if let Some(objection) = objection.filter(|new| !verdict.objections.contains(new)) {
            verdict.objections.push(objection);
        }
    }
    let known =
        review.baseline.iter().flat_map(|baseline| baseline.lines.keys()).map(|(_, rule)| *rule);
    let mut rules = verdict.budgets.iter().filter_map(|budget| budget.rule).chain(known);
    if let Some(rule) = rules.find(|rule| rule.needs(Needs::CONSECUTIVE_STEPS))
        && model_processes(review.summary).any(|process| !process.shows_invariants())
    {
        verdict.objections.push(format!("{} cannot be judged on so few steps", rule.name()));
    }
    let needs_statistics = verdict.budgets.iter().any(|budget| budget.needs(Needs::STATISTICS));
    if needs_statistics && checked_processes(review.summary).any(|process| !process.watches_nan) {
        verdict.objections.push("no tensor was looked at; record with `--watch nan`".to_owned());
    }
    verdict.objections.extend(mismatch_of_source(review));
    if verdict.objections.is_empty() {
        verdict.readings = readings(review, &verdict.budgets);
    }
    verdict
}

/// A line is known by its code, or by its number if there is no source. The two never match.
fn mismatch_of_source(review: &Review<'_>) -> Option<String> {
    let known = review.baseline.iter().flat_map(|baseline| baseline.lines.keys());
    let known: BTreeSet<_> = known.map(|(line, _)| line.has_code()).collect();
    let sites = review.entries.iter().flat_map(|entry| &entry.finding.sites);
    let found: BTreeSet<_> = sites.map(|site| site.place.text().is_some()).collect();
    let differ = !known.is_empty() && !found.is_empty() && known.is_disjoint(&found);
    differ.then(|| "of the baseline and the trace, only one was made with source".to_owned())
}

/// Why a process's trace cannot answer a budget, if it cannot.
fn missing_evidence(process: &ProcessSummary, budget: &Budget) -> Option<String> {
    let lacks = |needed: Capabilities| {
        let missing = needed.difference(process.capabilities);
        if missing.contains(Capabilities::ALLOCATIONS) {
            Some("the trace does not show all tensor memory".to_owned())
        } else if missing.contains(Capabilities::IDENTITY) {
            Some("the trace does not say which tensors are equal".to_owned())
        } else {
            (!missing.is_empty()).then(|| "the trace lacks events that the rule reads".to_owned())
        }
    };
    let needs_times = budget.measure == Measure::WastedShare || budget.needs(Needs::CLOCK);
    if needs_times && process.capabilities.contains(Capabilities::UNTIMED) {
        return Some("the trace has no times".to_owned());
    }
    if !budget.measure.is_of_findings() {
        return lacks(Capabilities::ALLOCATIONS);
    }
    let lacking = match budget.rule {
        Some(rule) if process.capabilities.contains(Capabilities::IMPORTED) => {
            match rule.needs_of_imports() {
                Some(needed) => lacks(needed),
                // Such a trace shows only some cases of this rule, so it can fail a check and not pass.
                None if process.findings.iter().any(|finding| finding.rule == rule) => None,
                None => Some(format!("another tool's trace cannot rule out {}", rule.name())),
            }
        }
        _ => lacks(Capabilities::IDENTITY),
    };
    lacking.or_else(|| {
        let is_about = |rule: Rule| budget.rule.map_or(rule.finds_repeats(), |only| only == rule);
        let (_, why) = process.unchecked.iter().find(|(rule, _)| is_about(*rule))?;
        Some(format!("{} cannot be judged: {why}", budget.rule.map_or("waste", Rule::name)))
    })
}

/// Whether a run was recorded with the options that a rule needs.
pub(crate) fn was_recorded_for(rule: Rule, summary: &Summary) -> bool {
    !rule.needs(Needs::STATISTICS) || summary.processes.iter().any(|process| process.watches_nan)
}

/// Why a run allows no verdict, whatever the budgets are.
pub(crate) fn objections(summary: &Summary) -> Vec<String> {
    let mut objections = Vec::new();
    match summary.end.as_ref().map(|end| (end.outcome, end.code)) {
        Some((Outcome::Exited, code)) if code != 0 => {
            objections.push(format!("the command exited with status {code}"));
        }
        Some((Outcome::Signalled, code)) => {
            objections.push(format!("signal {code} ended the command"));
        }
        _ => {}
    }
    objections.extend(summary.flaws.iter().cloned());
    let killed = summary.killed_helper;
    objections.extend(
        killed.map(|pid| format!("the recording of process {pid} has no end, as if it was killed")),
    );
    if summary.processes.iter().any(|process| process.is_sampled) {
        objections.push("the trace was sampled; record with `--capture all`".to_owned());
    }
    if checked_processes(summary).next().is_none() {
        let is_busy_worker = |process: &ProcessSummary| {
            process.role == Role::Worker && process.measured.working_ops > 0
        };
        objections.push(match summary.processes.iter().any(is_busy_worker) {
            true => {
                "only a data loader's workers ran ops, and they have no steps to judge".to_owned()
            }
            false => "no ops were seen".to_owned(),
        });
    }
    objections
}

/// The worst figure for each measure of memory.
pub(crate) fn memory_figures(summary: &Summary) -> BTreeMap<Measure, f64> {
    let seeing = || {
        checked_processes(summary)
            .filter(|process| process.capabilities.contains(Capabilities::ALLOCATIONS))
    };
    let worst = |&measure: &Measure| {
        Some((measure, seeing().map(|each| memory(each, measure)).reduce(f64::max)?))
    };
    Measure::LIMITED.iter().filter(|measure| !measure.is_of_findings()).filter_map(worst).collect()
}

/// The processes that budgets apply to. A launcher with no steps, beside a process that has some,
/// has nothing to be measured by.
fn checked_processes(summary: &Summary) -> impl Iterator<Item = &ProcessSummary> {
    let has_steps = summary.processes.iter().any(|it| it.role == Role::Main && it.steps > 0);
    summary.processes.iter().filter(move |process| {
        let counts = match process.role {
            Role::Main => process.steps > 0 || !has_steps,
            role => role == Role::PoolWorker,
        };
        counts && process.measured.working_ops > 0
    })
}

/// The checked processes that run the model, and so must show all that a budget needs. The others only
/// start a pool, or prepare data in one.
fn model_processes(summary: &Summary) -> impl Iterator<Item = &ProcessSummary> {
    let lead_is_a_worker = summary.lead().is_some_and(|lead| lead.role.is_worker());
    let has_main = !lead_is_a_worker && checked_processes(summary).any(|it| it.role == Role::Main);
    let has_steps = summary.steps() > 0;
    checked_processes(summary).filter(move |process| {
        if has_main { process.role == Role::Main } else { process.steps > 0 || !has_steps }
    })
}

fn readings(review: &Review<'_>, budgets: &[Budget]) -> Vec<Reading> {
    let mut worst = BTreeMap::<_, Reading>::new();
    for process in &review.summary.processes {
        let is_checked =
            checked_processes(review.summary).any(|other| std::ptr::eq(other, process));
        let counted = review.counted(process);
        // A denied rule is denied in a data loader's workers too.
        let applies = |budget: &Budget| match budget.measure {
            Measure::Findings => is_checked || !counted.is_empty(),
            // A worker with no steps would have its whole life's allocations count as one step's.
            Measure::Allocations | Measure::AllocatedBytes if process.role.is_worker() => {
                is_checked && (process.steps > 0 || review.summary.steps() == 0)
            }
            _ => is_checked,
        };
        for (position, &budget) in budgets.iter().enumerate().filter(|(_, budget)| applies(budget))
        {
            let (value, mut blame) = match budget.measure.is_of_findings() {
                true => of_findings(process, budget, &counted),
                false => (memory(process, budget.measure), memory_blame(process, budget.measure)),
            };
            blame.retain(|each| each.value > 0.0);
            blame.sort_by(|a, b| {
                b.value.total_cmp(&a.value).then_with(|| line(&a.place).cmp(&line(&b.place)))
            });
            blame.truncate(MAX_BLAMED);
            let known =
                review.baseline.and_then(|baseline| baseline.memory.get(&budget.measure)).copied();
            let known = known.filter(|known| *known > budget.limit);
            let key = (position, process.rank);
            if worst.get(&key).is_none_or(|other| other.value < value) {
                worst.insert(
                    key,
                    Reading { budget, value, known, pid: process.pid, rank: process.rank, blame },
                );
            }
        }
    }
    worst.into_values().collect()
}

fn of_findings(
    process: &ProcessSummary,
    budget: Budget,
    counted: &[(&Finding, f64)],
) -> (f64, Vec<Blame>) {
    let blame = |&(finding, share): &(&Finding, f64)| {
        let steps = process.measured_of(finding.activity);
        let of_all = |part: f64, total: u64| part / steps.per_step(total.max(1));
        let value = match budget.measure {
            Measure::RedundantRatio => {
                of_all(finding.redundant_ops * share, steps.figures.working_ops)
            }
            Measure::RedundantBytesRatio => {
                of_all(finding.redundant_bytes * share, steps.figures.result_bytes)
            }
            Measure::WastedShare => finding.share * share,
            Measure::Findings => 1.0,
            _ => finding.redundant_ops * share,
        };
        // By count and not by time, so that every run blames the same line.
        let sites = finding.sites.iter();
        let worst = sites.max_by(|a, b| {
            a.max_redundant_ops.cmp(&b.max_redundant_ops).then(line(&b.place).cmp(&line(&a.place)))
        });
        Blame { place: worst.unwrap_or(finding.site()).place.clone(), value }
    };
    let of_rule = counted.iter().filter(|(finding, _)| budget.counts(finding.rule));
    // Each step loop is checked alone, or a long validation loop would water a training step down.
    let is_per_step = !matches!(budget.measure, Measure::Findings | Measure::WastedShare);
    let mut by_loop = BTreeMap::<_, Vec<Blame>>::new();
    for each in of_rule {
        by_loop.entry(each.0.activity.filter(|_| is_per_step)).or_default().push(blame(each));
    }
    let sums =
        by_loop.into_values().map(|all| (all.iter().map(|each| each.value).sum::<f64>(), all));
    sums.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}

fn memory(process: &ProcessSummary, measure: Measure) -> f64 {
    let worst = |figure: fn(&StepFigures) -> u64| {
        let judged = process.activities.iter().filter(|activity| activity.is_judged);
        let per_step = judged.map(|it| it.measured.per_step(figure(&it.measured.figures)));
        per_step.reduce(f64::max).unwrap_or_else(|| process.per_step(figure(&process.measured)))
    };
    match measure {
        Measure::Allocations => worst(|figures| figures.allocations),
        Measure::AllocatedBytes => worst(|figures| figures.allocated_bytes),
        _ => process.measured_peak_bytes as f64,
    }
}

fn memory_blame(process: &ProcessSummary, measure: Measure) -> Vec<Blame> {
    let mut by_line = BTreeMap::new();
    for site in process.profile.sites.iter().filter(|site| site.measured.calls > 0) {
        if let Some(place) = process.profile.place(site) {
            by_line.entry(line(place)).or_insert((place, Cost::default())).1.add(&site.measured);
        }
    }
    let blame = |(place, cost): (&Place, Cost)| Blame {
        place: place.clone(),
        value: match measure {
            Measure::Allocations => process.per_step(cost.allocations),
            Measure::AllocatedBytes => process.per_step(cost.allocated_bytes),
            _ => cost.high_water_bytes as f64,
        },
    };
    by_line.into_values().map(blame).collect()
}

fn line(place: &Place) -> (&str, u32) {
    (&place.file, place.line)
}
