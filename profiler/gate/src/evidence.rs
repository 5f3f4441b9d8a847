//! Whether a run shows enough for a verdict.

use std::collections::BTreeSet;

use dltop_analysis::{Needs, ProcessSummary, Rule, Summary};
use dltop_trace::{Capabilities, Outcome, Role};

use crate::scope::runs_tests;
use crate::{Budget, Measure, Review};

/// Why a run cannot answer these budgets, a clause each.
pub(crate) fn objections_to(review: &Review<'_>, budgets: &[Budget]) -> Vec<String> {
    let summary = review.summary;
    let mut objections = objections(summary);
    let processes: Vec<_> = model_processes(summary).collect();
    let suite: Vec<_> = processes.iter().copied().filter(|process| runs_tests(process)).collect();
    for budget in budgets {
        let objection = processes.iter().find_map(|it| missing_evidence(it, budget, &suite));
        if let Some(objection) = objection.filter(|new| !objections.contains(new)) {
            objections.push(objection);
        }
    }
    let known =
        review.baseline.iter().flat_map(|baseline| baseline.lines.keys()).map(|(_, rule)| *rule);
    let mut rules = budgets.iter().filter_map(|budget| budget.rule).chain(known);
    let is_too_short = |process: &&ProcessSummary| match runs_tests(process) {
        true => !suite.iter().any(|worker| worker.shows_invariants()),
        false => !process.shows_invariants(),
    };
    if let Some(rule) = rules.find(|rule| rule.needs(Needs::CONSECUTIVE_STEPS))
        && processes.iter().any(is_too_short)
    {
        objections.push(format!("{} cannot be judged on so few steps", rule.name()));
    }
    // A loss that is not finite shows without them.
    let needs_statistics = budgets.iter().any(|budget| {
        budget.needs(Needs::STATISTICS) && !budget.rule.is_some_and(|rule| is_found(rule, summary))
    });
    if needs_statistics && checked_processes(summary).any(|process| !process.watches_nan) {
        objections.push("no tensor was looked at; record with `--watch nan`".to_owned());
    }
    objections.extend(mismatch_of_source(review));
    objections
}

/// Whether a run has steps enough to show work that repeats from one to the next.
pub(crate) fn shows_invariants(summary: &Summary) -> bool {
    let suite = summary.processes.iter().filter(|process| runs_tests(process));
    summary.lead().into_iter().chain(suite).any(ProcessSummary::shows_invariants)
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

/// Why a process's trace cannot answer a budget, if it cannot. `suite` has those that run tests.
fn missing_evidence(
    process: &ProcessSummary,
    budget: &Budget,
    suite: &[&ProcessSummary],
) -> Option<String> {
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
        // Which worker gets a suite's long tests is chance, and must not decide the verdict.
        let is_made_up_for = |gap: &(Rule, &str)| {
            gap.1 == dltop_analysis::TOO_FEW_STEPS
                && runs_tests(process)
                && suite.iter().any(|worker| !worker.unchecked.contains(gap))
        };
        let mut gaps = process.unchecked.iter();
        let (_, why) = gaps.find(|gap| is_about(gap.0) && !is_made_up_for(gap))?;
        Some(format!("{} cannot be judged: {why}", budget.rule.map_or("waste", Rule::name)))
    })
}

/// Whether a run was recorded with the options that a rule needs.
pub(crate) fn was_recorded_for(rule: Rule, summary: &Summary) -> bool {
    if rule.needs(Needs::A_FAILURE) {
        return is_found(rule, summary);
    }
    !rule.needs(Needs::STATISTICS)
        || summary.processes.iter().any(|process| process.watches_nan)
        || is_found(rule, summary)
}

pub(crate) fn is_found(rule: Rule, summary: &Summary) -> bool {
    summary.findings.iter().any(|it| it.rule == rule && !it.is_deliberate())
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

/// The processes that budgets apply to. A launcher with no steps, beside a process that has some,
/// has nothing to be measured by.
pub(crate) fn checked_processes(summary: &Summary) -> impl Iterator<Item = &ProcessSummary> {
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
