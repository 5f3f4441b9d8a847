//! The rule `input-wait`: steps that wait for their data.

use std::collections::BTreeMap;

use dltop_frameworks::ops;
use dltop_trace::{ActivityId, Capabilities, NameId, Role, TimeKind};
use serde::Serialize;

use super::sampled::{self, Suspect};
use super::tally::{self, Cause, Cost, Longest};
use super::{Detector, FindingBuilder, Needs, Page, ProcessView, Rule, Spec, Spent};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, SiteKey};
use crate::time::{Account, Entry, LineTime, is_the_loaders};
use crate::{Advice, Evidence, Finding, Place, Remedy, text};

const RULE: Rule = Rule(&Spec {
    spent: Spent::OnInput,
    needs: Needs::CLOCK,
    needs_of_imports: Some(Capabilities::empty()),
    subject: "next batch",
    counts_calls: false,
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "input-wait",
    about: "Steps wait for their data.",
    needs: "Four steps",
    fires: "A third of the steps or more, and at least three, spend a tenth of their time and at \
            least 2 ms waiting for a batch. Samples of the loader and its workers name the slow line \
            in the dataset or the collate function. This rule depends on the clock.",
    quiet: "The first batch of each epoch. A wait that other findings, in the loader or its \
            workers, account for. Only a loader's waits are seen, not a plain generator's.",
    saving: "The measured wait, less what those findings claim. All of it goes only if there are \
             idle cores to load on.",
    before: "loader = DataLoader(dataset, batch_size=64)",
    after: "loader = DataLoader(dataset, batch_size=64, num_workers=4)",
};

const MIN_WAIT_NS: u64 = 2_000_000;
const MIN_SHARE: f64 = 0.1;
const MIN_STEPS: u64 = 3;
const MAX_SLOW_LINES: usize = 3;
/// Of the time in making batches.
const MIN_SHARE_OF_A_LINE: f64 = 0.15;
const MIN_SHARE_OF_ROWS: f64 = 0.8;

#[derive(Clone, Default)]
struct State {
    long_waits: u64,
    longest: Longest,
    has_workers: Option<bool>,
}

#[derive(Clone, Default)]
pub(super) struct InputWaits {
    by_loop: BTreeMap<Option<ActivityId>, Cause<State>>,
}

impl Detector for InputWaits {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn can_check(&self, graph: &Graph) -> bool {
        graph.follows_a_step
    }

    fn check(&mut self, graph: &Graph, _: &Definitions) {
        let wait = graph.wait;
        let interval = &graph.interval;
        if wait.duration_ns == 0 {
            return;
        }
        let Some(stack) = wait.stack.or(interval.stack) else { return };
        let Some(cause) = tally::entry(&mut self.by_loop, interval.activity) else { return };
        let site = SiteKey { stack, op: NameId::default() };
        cause.charge_at(graph, site, Cost::paid(wait.duration_ns, 0));
        let long_ns = MIN_WAIT_NS.max(tally::fraction_of(interval.figures.duration_ns, MIN_SHARE));
        cause.state.long_waits += u64::from(wait.duration_ns >= long_ns);
        cause.state.longest.add(wait.duration_ns);
        cause.state.has_workers = wait.has_workers;
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_steps(RULE, MIN_STEPS);
        self.by_loop.values().filter_map(|cause| finding(cause, builder)).collect()
    }

    /// Divides each wait among the findings that cause it. A worker's waste costs a step no more
    /// than the step waits, and `input-wait` keeps what is left.
    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let (workers, mains): (Vec<_>, Vec<_>) = (processes.iter_mut())
            .map(|process| &mut *process.summary)
            .partition(|process| process.role.is_worker());
        let max_wait_share = (mains.iter())
            .map(|main| main.measured.input_ns as f64 / main.measured.duration_ns.max(1) as f64)
            .fold(0.0, f64::max);
        let in_loaders = workers.iter().filter(|worker| worker.role == Role::Worker);
        let workers_time = Account::sum(in_loaders.map(|worker| &*worker.beside_steps));
        let mut in_workers = 0.0_f64;
        if max_wait_share > 0.0 {
            for worker in workers {
                worker.findings.iter_mut().for_each(|finding| finding.share *= max_wait_share);
                in_workers = in_workers.max(worker.findings.iter().map(|it| it.share).sum());
            }
        }
        for main in mains {
            let in_loader = main.findings.iter().filter(|finding| finding.is_in_input);
            let explained = in_workers + in_loader.map(|finding| finding.share).sum::<f64>();
            main.findings.retain_mut(|finding| {
                if finding.rule != RULE || explained == 0.0 {
                    return true;
                }
                let fraction = explained / finding.share;
                finding.reduce(fraction);
                fraction < 0.5
            });
            for finding in main.findings.iter_mut().filter(|finding| finding.rule == RULE) {
                let Some(mut waits) = finding.evidence.details::<Waits>().cloned() else {
                    continue;
                };
                let activity = main.activities.iter().find(|it| Some(it.id) == finding.activity);
                if let Some(own) = activity.and_then(|activity| activity.telling_time()) {
                    let all_ns = own.per_step(own.time_ns(|it| it.kind == TimeKind::Input)) as u64;
                    waits.restart_ns =
                        Some(all_ns.saturating_sub(waits.wait_ns)).filter(|&rest_ns| {
                            waits.has_workers == Some(true) && rest_ns > waits.wait_ns
                        });
                    finding.evidence = Evidence::new(finding.evidence.steps, waits.clone());
                }
                let account = match waits.has_workers {
                    Some(true) => workers_time.as_ref(),
                    _ => activity.and_then(|activity| activity.time.as_deref()),
                };
                account.into_iter().for_each(|account| explain(finding, waits.clone(), account));
            }
        }
    }
}

fn finding(cause: &Cause<State>, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let State { long_waits, longest, has_workers } = cause.state;
    let checked_steps = builder.basis.steps(cause.activity);
    if long_waits < MIN_STEPS || long_waits * 3 < checked_steps {
        return None;
    }
    let total_ns = cause.sites.values().map(|it| it.cost.paid_ns).fold(0, u64::saturating_add);
    let wait_ns = total_ns.saturating_sub(longest.stall_ns()) / checked_steps;
    let details = Waits {
        wait_ns,
        long_waits,
        checked_steps,
        has_workers,
        slow_lines: Vec::new(),
        fetches_rows: false,
        restart_ns: None,
    };
    let mut finding = builder.finding_without_claim(RULE, cause, details)?;
    // The first step of an epoch is not checked, but its time is part of the run's.
    let measured = builder.scale.steps.get(&finding.activity)?;
    let share = finding.paid_ns * measured.steps as f64 / builder.scale.duration_ns.max(1) as f64;
    finding.share = share.min(finding.share);
    finding.reduce(longest.stall_ns() as f64 / (finding.paid_ns * checked_steps as f64).max(1.0));
    // A wait is no op.
    finding.sites.iter_mut().for_each(|site| site.op = None);
    Some(Finding { remedy: Remedy::AddWorkers, spans: Vec::new(), ..finding })
}

/// Adds what the samples of making a batch show.
fn explain(finding: &mut Finding, mut waits: Waits, account: &Account) {
    let mut making = Suspect::new(account, |entry| entry.kind == TimeKind::Input);
    let whole_ns = making.time_ns();
    // Indexing a tensor, and the loader's own loops over rows.
    let is_bookkeeping = |entry: &&&Entry| match &entry.stack.innermost {
        Some(innermost) => is_the_loaders(innermost),
        None => entry.stack.line().and_then(Place::text).is_some_and(ops::only_indexes),
    };
    let bookkeeping_ns: f64 =
        making.entries.iter().filter(is_bookkeeping).map(|it| it.time_ns).sum();
    if !making.is_seen_well() {
        return;
    }
    waits.fetches_rows = bookkeeping_ns >= whole_ns * MIN_SHARE_OF_ROWS;
    // With no frame of the dataset's, a sample stands at whichever line started the loader.
    making.entries.retain(|entry| {
        entry.stack.callee.as_ref().is_none_or(|callee| {
            !is_the_loaders(callee) && !callee.file.contains("/multiprocessing/")
        })
    });
    let lines = LineTime::group(making.entries, |it| it.in_dataset.as_ref().or(it.line()));
    let slow = lines.into_iter().take(MAX_SLOW_LINES).map(|line| {
        let stack = &line.entries[0].stack;
        let callee = match stack.line().filter(|at| !at.same_line(line.place)) {
            Some(in_library) => Some(in_library.to_string()),
            None => stack.callee_name(),
        };
        SlowLine { site: line.place.clone(), share: line.time_ns / whole_ns, callee }
    });
    waits.slow_lines = slow.filter(|line| line.share >= MIN_SHARE_OF_A_LINE).collect();
    finding.sites.extend(waits.slow_lines.iter().map(|line| sampled::site(line.site.clone())));
    if waits.fetches_rows {
        finding.remedy = Remedy::SliceBatches;
    }
    finding.evidence = Evidence::new(finding.evidence.steps, waits);
}

#[derive(Clone, Debug, Serialize)]
struct SlowLine {
    site: Place,
    /// Of the time in making batches.
    share: f64,
    callee: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
struct Waits {
    /// A step's whole wait, with the part that other findings explain.
    wait_ns: u64,
    long_waits: u64,
    checked_steps: u64,
    has_workers: Option<bool>,
    slow_lines: Vec<SlowLine>,
    /// Whether the time goes into taking rows one by one and stacking them again.
    fetches_rows: bool,
    /// What starting the workers for each epoch adds to a mean step, if that exceeds `wait_ns`.
    restart_ns: Option<u64>,
}

impl Details for Waits {
    fn advice(&self, finding: &Finding) -> Advice {
        let idioms = finding.framework().idioms();
        let title = format!("a step waits {} for its batch", text::duration(self.wait_ns as f64));
        let mut advice = Advice::new(title, "the model is idle until the batch comes");
        for SlowLine { site, share, callee } in &self.slow_lines {
            let callee = callee.as_ref().map(|callee| format!(", in {callee}")).unwrap_or_default();
            advice =
                advice.mark(site, &format!("{} of making a batch{callee}", text::percent(*share)));
        }
        let steps = text::plural(self.checked_steps, "step");
        let evidence =
            format!("a long wait in {} of {steps}, first batches left out", self.long_waits);
        let advice = advice.note("evidence", evidence);
        if let Some(restart_ns) = self.restart_ns {
            let time = text::duration(restart_ns as f64);
            let also = format!("starting the workers for each epoch costs {time} a step more");
            let help = "pass `persistent_workers=True`, so that they start once; workers then keep \
                        their first copy of the dataset";
            return advice.note("also", also).help("keep the workers between epochs", help);
        }
        if self.fetches_rows {
            let help = "the time goes into taking rows one by one and stacking them again, which \
                        more workers do not mend: index whole batches, as `data[indices]` for \
                        `indices` in `torch.randperm(len(data)).split(batch_size)`";
            return advice
                .help("slice whole batches", help)
                .note("assumes", "the data is in memory");
        }
        let advice = match (self.has_workers, idioms.add_workers, idioms.raise_workers) {
            (Some(false), Some(add_workers), _) => advice.help("load in workers", add_workers),
            (Some(true), _, Some(raise_workers)) => advice.help(
                "add workers",
                format!(
                    "its workers cannot keep up: {raise_workers} if there are idle cores, or make \
                     each item cheaper to load"
                ),
            ),
            _ => advice.help(
                "add workers",
                "give the loader more workers, or make each item cheaper to load",
            ),
        };
        let mut advice = advice;
        if let Some(slowest) = self.slow_lines.first().filter(|line| line.share >= 0.5) {
            let line = finding.near(&slowest.site);
            advice.hint = format!("speed up {line}, or {}", advice.hint);
            advice.suggestion = format!(
                "make {line} cheaper, or do its work once ahead of the run; or {}",
                advice.suggestion
            );
        }
        let assumption = "there are idle cores to load on; workers each get a copy of the \
                          dataset, and their own random numbers";
        advice.note("assumes", assumption)
    }
}
