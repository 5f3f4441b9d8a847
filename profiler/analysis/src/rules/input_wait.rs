//! The rule `input-wait`: steps that wait for their data.

use std::collections::BTreeMap;

use dltop_trace::NameId;

use super::judge::Judge;
use super::tally::{self, Cause, Cost, Longest};
use super::{Detector, Page};
use crate::definitions::Definitions;
use crate::graph::{Graph, SiteKey};
use crate::{Advice, Finding, ProcessSummary, Rule, text};

pub(super) const PAGE: Page = Page {
    name: "input-wait",
    about: "Steps wait for their data.",
    fires: "A third of the steps or more, and at least three, spend a tenth of their time and at \
            least 2 ms waiting for a batch. It alone among the rules depends on the clock.",
    quiet: "The first batch of each epoch. A wait that other findings, in the loader or its \
            workers, account for. Only a loader's waits are seen, not a plain generator's.",
    saving: "The measured wait, less what those findings claim. All of it goes only if there are \
             idle cores to load on.",
    before: "loader = DataLoader(dataset, batch_size=64)",
    after: "loader = DataLoader(dataset, batch_size=64, num_workers=4)",
};

const LEAST_WAIT_NS: u64 = 2_000_000;
const LEAST_SHARE: f64 = 0.1;
const LEAST_STEPS: u64 = 3;

#[derive(Default)]
struct Detail {
    long_waits: u64,
    longest: Longest,
    has_workers: Option<bool>,
}

#[derive(Default)]
pub(super) struct InputWaits {
    by_loop: BTreeMap<usize, Cause<Detail>>,
}

impl Detector for InputWaits {
    fn can_judge(&self, graph: &Graph) -> bool {
        graph.follows_a_step
    }

    fn review(&mut self, graph: &Graph, _: &Definitions) {
        let (wait, stretch) = (graph.wait, &graph.stretch);
        let Some(stack) = wait.stack.or(stretch.stack).filter(|_| wait.duration_ns > 0) else {
            return;
        };
        let Some(cause) = tally::entry(&mut self.by_loop, stretch.step_loop) else { return };
        cause.charge_at(
            graph,
            SiteKey { stack, op: NameId::default() },
            Cost::paid(wait.duration_ns, 0),
        );
        let is_long = wait.duration_ns
            >= LEAST_WAIT_NS.max(tally::part_of(stretch.figures.duration_ns, LEAST_SHARE));
        cause.detail.long_waits += u64::from(is_long);
        cause.detail.longest.add(wait.duration_ns);
        cause.detail.has_workers = wait.has_workers;
    }

    fn findings(&self, judge: &mut Judge<'_>) -> Vec<Finding> {
        judge.require_steps(Rule::InputWait, LEAST_STEPS);
        self.by_loop.values().filter_map(|cause| finding(cause, judge)).collect()
    }
}

fn finding(cause: &Cause<Detail>, judge: &Judge<'_>) -> Option<Finding> {
    let (long_waits, steps) = (cause.detail.long_waits, judge.basis.steps(cause.step_loop));
    if long_waits < LEAST_STEPS || long_waits * 3 < steps {
        return None;
    }
    let mut finding = judge.finding_beside(Rule::InputWait, cause)?;
    finding
        .reduce(cause.detail.longest.stall_ns() as f64 / (finding.paid_ns * steps as f64).max(1.0));
    finding.sites.iter_mut().for_each(|site| site.op = "next batch".into());
    let (suggestion, hint) = match cause.detail.has_workers.filter(|_| !judge.is_runtime()) {
        Some(false) => (
            "give the DataLoader workers (`num_workers`), so that batches are made while the model runs; an IterableDataset must then share its items out by `get_worker_info()`, or each worker yields them all",
            "load in workers",
        ),
        Some(true) => (
            "its workers cannot keep up: raise `num_workers` if there are idle cores, or make each item cheaper to load",
            "more or faster workers",
        ),
        None => (
            "give the loader more workers, or make each item cheaper to load",
            "more or faster workers",
        ),
    };
    let advice = Advice {
        title: format!("a step waits {} for its batch", text::duration(finding.paid_ns)),
        label: "the model is idle until the batch comes".to_owned(),
        suggestion: suggestion.to_owned(),
        hint: hint.to_owned(),
        notes: vec![
            ("evidence", format!("a long wait in {long_waits} of {}, first batches left out", text::plural(steps, "step"))),
            ("assumes", "there are idle cores to load on; workers each get a copy of the dataset, and their own random numbers".to_owned()),
        ],
        ..Advice::default()
    };
    Some(Finding { advice, ..finding })
}

/// Shares each wait out among the findings that cause it. A worker's waste costs a step no more
/// than the step waits, and `input-wait` keeps what is left.
pub(crate) fn share_out(processes: &mut [ProcessSummary]) {
    let waiting = |process: &ProcessSummary| {
        process.measured.input_ns as f64 / process.measured.duration_ns.max(1) as f64
    };
    let is_worker = |process: &ProcessSummary| process.role.is_worker();
    let longest = processes.iter().filter(|each| !is_worker(each)).map(waiting).fold(0.0, f64::max);
    let mut in_workers = 0.0_f64;
    for worker in processes.iter_mut().filter(|each| is_worker(each) && longest > 0.0) {
        worker.findings.iter_mut().for_each(|finding| finding.share *= longest);
        in_workers = in_workers.max(worker.findings.iter().map(|finding| finding.share).sum());
    }
    for process in processes.iter_mut().filter(|each| !is_worker(each)) {
        let own = process.findings.iter().filter(|finding| finding.is_in_input);
        let claimed = in_workers + own.map(|finding| finding.share).sum::<f64>();
        process.findings.retain_mut(|finding| {
            if finding.rule != Rule::InputWait || claimed == 0.0 {
                return true;
            }
            let part = claimed / finding.share;
            finding.reduce(part);
            part < 0.5
        });
    }
}
