//! The rule `hang`: a job that makes no progress. `crate::ranks` works out who holds it up.

use dltop_trace::{Capabilities, Owner};

use super::sampled::site;
use super::{Category, Detector, FindingBuilder, Needs, Page, ProcessView, Rule, Spec};
use crate::finding::Details;
use crate::ranks::{Cause, Party, Standstill, State};
use crate::{Advice, Evidence, Finding, Place};

const RULE: Rule = Rule(&Spec {
    category: Category::Fault,
    needs: Needs::CLOCK,
    needs_of_imports: Some(Capabilities::STALLS),
    subject: "stall",
    counts_calls: false,
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "hang",
    about: "A job makes no progress.",
    needs: "PyTorch",
    fires: "No op, module call or collective has begun for 7 s and ten usual steps, and a training \
            loop sleeps or is blocked, a loader's worker does not deliver, a rank is missing from a \
            collective, or the ranks' calls do not match. A process that computes outside torch, \
            or has not yet had a step, gets two minutes. This rule depends on the clock.",
    quiet: "Compiling, saving, a rank that evaluates while the others wait, an idle server or \
            notebook, and a debugger's pause. A stall that ends is withdrawn, unless the job fails \
            in that step.",
    saving: "None: it is a fault and not waste, so it ranks first.",
    before: "if not usable(batch):\n    continue",
    after: "ok = torch.tensor(int(usable(batch)))\ndist.all_reduce(ok, dist.ReduceOp.MIN)\nif not ok:\n    continue",
};

/// Further parties are counted.
const MAX_PARTIES: usize = 6;

#[derive(Clone, Default)]
pub(super) struct Hangs;

impl Detector for Hangs {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.scale.capabilities.contains(Capabilities::STALLS) {
            builder.unchecked.push((RULE, "the trace does not show where a process stands still"));
        }
        Vec::new()
    }

    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let standstills = processes.first().map(|it| it.standstills).unwrap_or_default();
        for standstill in standstills.iter().filter(|it| it.is_hang) {
            // A worker's finding is its parent's.
            let mains = standstill.parties.iter().filter(|party| !party.are_workers);
            let stream = mains.flat_map(|party| &party.streams).next();
            let Some(owner) = processes.iter_mut().find(|it| Some(&it.summary.stream) == stream)
            else {
                continue;
            };
            let mut lines = Vec::<Place>::new();
            for line in standstill.parties.iter().take(MAX_PARTIES).filter_map(Party::line) {
                if !lines.iter().any(|known| known.same_line(line)) {
                    lines.push(line.clone());
                }
            }
            // A dump may have no frames.
            if lines.is_empty() {
                lines.push(Place::of_rank(
                    standstill.parties[0].ranks.first().copied().unwrap_or(0),
                ));
            }
            let first = standstill.parties.iter().find(|party| party.line().is_some());
            let frames = first.and_then(|party| party.threads.first()).map(|it| it.frames.clone());
            let mut stack = frames.unwrap_or_else(|| lines[..1].to_vec());
            stack.retain(|frame| frame.owner != Owner::Framework);
            let process = &mut *owner.summary;
            let evidence = Evidence::new(process.steps, Standstill::clone(standstill));
            let sites = lines.into_iter().map(site).collect();
            let finding =
                Finding::new(RULE, evidence, sites, stack, process.pid, process.capabilities);
            process.findings.push(finding);
        }
    }
}

impl Details for Standstill {
    fn advice(&self, finding: &Finding) -> Advice {
        let sentence = |party: &Party| format!("{} {}", party.who(), party.doing());
        let label = |place: &Place| {
            let is_there = |it: &&Party| it.line().is_some_and(|line| line.same_line(place));
            let there = self.parties.iter().filter(is_there).take(2).map(sentence);
            Vec::from_iter(there).join("; ")
        };
        let first = Some(label(&finding.site().place)).filter(|it| !it.is_empty());
        let (hint, suggestion) = self.remedy();
        let mut advice =
            Advice::new(self.headline(), first.unwrap_or_else(|| sentence(&self.parties[0])))
                .help(hint, suggestion);
        for site in &finding.sites[1..] {
            advice = advice.mark(&site.place, &label(&site.place));
        }
        for party in self.parties.iter().take(MAX_PARTIES) {
            if party.line().is_none() {
                advice = advice.note("where", sentence(party));
            }
            // A GPU's call returns at once, and its rank waits at some later line.
            let frames = party.threads.first().map(|thread| &thread.frames);
            let is_left =
                |at: &&Place| frames.is_some_and(|all| !all.iter().any(|it| it.same_line(at)));
            let made_at = party.call.as_ref().and_then(|call| call.site.as_ref());
            advice = advice.mark(made_at.filter(is_left), "the call was made here");
        }
        match self.duration_ns {
            Some(_) => advice.note("evidence", format!("no progress{}", self.lasting())),
            None if !finding.capabilities.contains(Capabilities::UNTIMED) => {
                advice.note("evidence", "these are the last calls of a job that failed")
            }
            None => advice.note("assumes", "the dumps were written while the job stood still"),
        }
    }
}

impl Standstill {
    fn remedy(&self) -> (&'static str, &'static str) {
        match (self.cause, self.parties[0].state) {
            (Cause::Mismatch | Cause::Deadlock, _) | (Cause::MissingRank, State::Exited) => (
                "make the same calls in every rank",
                "every rank must make the same calls in the same order: look for a branch, a skipped \
                 batch or a number of batches that differs between the ranks",
            ),
            (Cause::Transport, _) => (
                "check the network",
                "the ranks agree on the call, so check the network, the devices and any rank that is \
                 not in this trace",
            ),
            (_, State::Absent) => (
                "look at the other ranks",
                "give dltop the files of those ranks too, or run `dltop dump` on their machines",
            ),
            (_, State::Silent | State::Idle) => (
                "look at those ranks",
                "read those ranks' output and their machines' logs, or run `dltop dump` there",
            ),
            _ if self.parties[0].are_workers || self.cause == Cause::Worker => (
                "find what the batch waits for",
                "find what the batch waits for: if the workers are forked, it may be a lock or a \
                 thread pool of their parent's, which `multiprocessing_context=\"spawn\"` avoids",
            ),
            _ => (
                "find what this line waits for",
                "find what this line waits for, and give that wait a timeout",
            ),
        }
    }
}
