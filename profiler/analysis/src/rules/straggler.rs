//! The rule `straggler`: the rank that the others wait for, and the lines at which it differs.

use std::collections::BTreeMap;

use dltop_trace::{Capabilities, StreamId, TimeKind};
use serde::Serialize;

use super::sampled::site;
use super::{
    Category, Detector, FindingBuilder, NO_COLLECTIVES, Page, ProcessView, Rule, Spec, Spent,
};
use crate::finding::Details;
use crate::ranks::{self, arrivals};
use crate::time::{Account, LineTime, SampledStack};
use crate::{Advice, Evidence, Finding, Place, ProcessSummary, text};

const RULE: Rule =
    Rule(&Spec { spent: Spent::OnRanks, category: Category::Time, ..Spec::sampled(PAGE, "rank") });

const PAGE: Page = Page {
    name: "straggler",
    about: "Ranks wait for one that is slower.",
    needs: "Eight steps of two ranks",
    fires: "A rank arrives at collectives after the median of the others, more often than chance \
            explains, and those wait for a tenth of their time longer than it does. The finding has \
            the lines at which it takes longer than they do. This rule depends on the clock.",
    quiet: "Ranks that take turns at being last, and less than half a second of waiting in all. \
            NCCL's calls end on the device, so they are not compared.",
    saving: "The sampled time that the median rank waits in collectives, less the straggler's own.",
    before: "if rank == 0:\n    upload(metrics)",
    after: "if rank == 0:\n    background.submit(upload, metrics)",
};

const MIN_SHARE: f64 = 0.1;
const MIN_TOTAL_NS: f64 = 500e6;
/// Equal ranks reach this in one run of some hundreds, and seldom with such a share.
const MIN_SIGNIFICANCE: f64 = 2.5;
const MAX_LINES: usize = 4;
/// The lines are compared with those of this many other ranks.
const MAX_PEERS: usize = 15;

#[derive(Clone, Default)]
pub(super) struct Stragglers;

/// The ranks that hold the others up. The figures are those of the slowest.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Straggling {
    /// The ranks.
    pub ranks: Vec<u32>,
    /// The slowest of them.
    pub slowest: u32,
    /// How much longer than it the median rank waits in a step.
    pub wait_ns: u64,
    /// The collectives that were compared, and those at which it was behind the median rank.
    collectives: u64,
    late_at: u64,
    lines: Vec<Difference>,
}

/// The time that a line takes in a step.
#[derive(Debug, Serialize)]
struct Difference {
    site: Place,
    /// What most of it goes to.
    what: &'static str,
    own_ns: u64,
    others_ns: u64,
}

/// A rank with the sampled time of its steps, and of what lies between them.
struct Rank<'a> {
    number: u32,
    process: &'a ProcessSummary,
    time: Account,
    /// The steps of its main activity.
    steps: f64,
    wait_ns: f64,
}

impl Detector for Stragglers {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.scale.capabilities.contains(Capabilities::COLLECTIVES | Capabilities::SAMPLES) {
            builder.unchecked.push((RULE, NO_COLLECTIVES));
        }
        Vec::new()
    }

    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let attempts = ranks::attempts(processes.iter().map(|it| &*it.summary));
        for (stream, finding) in Vec::from_iter(attempts.iter().filter_map(find)) {
            if let Some(process) = processes.iter_mut().find(|it| it.summary.stream == stream) {
                // What only says where time goes, at the same line, has the same cause.
                let findings = &mut process.summary.findings;
                findings.retain(|it| {
                    it.rule.claims_a_saving() || !finding.has_site_at(&it.site().place)
                });
                findings.push(finding);
            }
        }
    }
}

fn find(job: &BTreeMap<u32, &ProcessSummary>) -> Option<(StreamId, Finding)> {
    let arrivals = arrivals::compare(job);
    arrivals.values().find(|it| it.significance() >= MIN_SIGNIFICANCE)?;
    let mut ranks = Vec::from_iter(job.iter().filter_map(|(&number, it)| Rank::new(number, it)));
    ranks.sort_by(|a, b| a.wait_ns.total_cmp(&b.wait_ns));
    let usual = ranks.get(ranks.len() / 2)?;
    let step_ns = usual.time.wall_ns / usual.steps;
    let is_straggler = |rank: &&Rank<'_>| {
        let lost_ns = usual.wait_ns - rank.wait_ns;
        lost_ns >= step_ns * MIN_SHARE
            && lost_ns * rank.steps >= MIN_TOTAL_NS
            && arrivals.get(&rank.number).is_some_and(|it| it.significance() >= MIN_SIGNIFICANCE)
    };
    let slowest = ranks.iter().find(is_straggler)?;
    let peers = &ranks[ranks.len() / 2..];
    let (lines, stack) = slowest.differences(&peers[..peers.len().min(MAX_PEERS)])?;
    let mut numbers = Vec::from_iter(ranks.iter().filter(is_straggler).map(|it| it.number));
    numbers.sort_unstable();
    let (process, lost_ns) = (slowest.process, usual.wait_ns - slowest.wait_ns);
    let sites = lines.iter().map(|line| site(line.site.clone())).collect();
    let details = Straggling {
        ranks: numbers,
        slowest: slowest.number,
        wait_ns: lost_ns as u64,
        collectives: arrivals[&slowest.number].compared,
        late_at: arrivals[&slowest.number].late,
        lines,
    };
    let evidence = Evidence::new(slowest.steps as u64, details);
    let share = (lost_ns / step_ns).min(1.0);
    let finding = Finding {
        activity: process.main_activity().map(|activity| activity.id),
        share,
        activity_share: share,
        paid_ns: lost_ns,
        is_of_all_steps: true,
        ..Finding::new(RULE, evidence, sites, stack, process.pid, process.capabilities)
    };
    Some((process.stream, finding))
}

impl<'a> Rank<'a> {
    fn new(number: u32, process: &'a ProcessSummary) -> Option<Self> {
        let (time, steps) = (process.time()?, process.main_time()?.steps.max(1) as f64);
        let wait_ns = time.time_ns(|entry| entry.kind == TimeKind::Communication) / steps;
        Some(Self { number, process, time, steps, wait_ns })
    }

    fn own_lines(&self) -> Vec<LineTime<'_>> {
        let own = self.time.entries.iter().filter(|entry| entry.kind != TimeKind::Communication);
        LineTime::group(own, SampledStack::line)
    }

    /// The lines at which it takes longer than the median of its peers, and the stack of the first.
    fn differences(&self, peers: &[Self]) -> Option<(Vec<Difference>, Vec<Place>)> {
        let theirs = Vec::from_iter(peers.iter().map(|peer| (peer.steps, peer.own_lines())));
        let compare = |line: &LineTime<'_>| {
            let in_peer = |(steps, lines): &(f64, Vec<LineTime<'_>>)| {
                let same = lines.iter().find(|it| it.place.same_line(line.place));
                same.map_or(0, |it| (it.time_ns / steps) as u64)
            };
            let mut times = Vec::from_iter(theirs.iter().map(in_peer));
            times.sort_unstable();
            let difference = Difference {
                site: line.place.clone(),
                what: line.parts()[0].0,
                own_ns: (line.time_ns / self.steps) as u64,
                others_ns: times[times.len() / 2],
            };
            (difference, line.entries[0].stack.frames.clone())
        };
        let excess = |it: &Difference| it.own_ns.saturating_sub(it.others_ns);
        let mut lines = Vec::from_iter(self.own_lines().iter().take(8 * MAX_LINES).map(compare));
        lines.sort_by_key(|(line, _)| !excess(line));
        let (greatest, stack) = lines.first().map(|(line, stack)| (excess(line), stack.clone()))?;
        let lines = lines.into_iter().map(|(line, _)| line).take(MAX_LINES);
        Some((lines.filter(|line| excess(line) >= greatest / 5).collect(), stack))
    }
}

impl Details for Straggling {
    fn advice(&self, _: &Finding) -> Advice {
        let label = |line: &Difference| {
            let [own, others] = [line.own_ns, line.others_ns].map(|it| text::duration(it as f64));
            let others = if line.others_ns == 0 { "none" } else { &others };
            format!("{}: {own} a step in rank {}, {others} in the others", line.what, self.slowest)
        };
        let who = ranks::list("rank", &self.ranks);
        let title = format!(
            "the other ranks wait {} a step for {who}",
            text::duration(self.wait_ns as f64)
        );
        let advice = Advice::new(title, self.lines.first().map(label).unwrap_or_default()).help(
            format!("even out the work of {who}"),
            "spread this work evenly over the ranks, or move it out of the steps; if it is the same \
             work in all, look at that rank's machine",
        );
        let advice =
            self.lines.iter().skip(1).fold(advice, |advice, it| advice.mark(&it.site, &label(it)));
        let calls = text::plural(self.collectives, "collective");
        advice.note(
            "evidence",
            format!("rank {} arrived late at {} of {calls}", self.slowest, self.late_at),
        )
    }
}
