//! What changed between two runs.

mod render;
mod subject;
mod time;

use std::collections::BTreeMap;

use dltop_analysis::profile::{Cost, SiteCost};
use dltop_analysis::training::{self, Results};
use dltop_analysis::{Place, StepLoop, Summary};
use dltop_gate::{Entry, LineKey, Project, Review};
use dltop_trace::{Capabilities, Outcome, Role};
use subject::Subject;

/// With fewer measured steps than this, the spread of their times means little.
const ENOUGH_STEPS: usize = 5;

/// Two runs side by side. Each pair holds the old run's figure, then the new one's.
pub struct Diff<'a> {
    reviews: [&'a Review<'a>; 2],
    subjects: [Option<Subject<'a>>; 2],
    key: Key,
    times: [Option<Spread>; 2],
    totals: [Figures; 2],
    /// By op, by module and by line: the rows whose counts differ, the greatest change first.
    groups: [(&'static str, Vec<Row>); 3],
    findings: Vec<Change<'a>>,
    warnings: Vec<String>,
    results: Results,
}

/// An op, a module or a line, in both runs.
type Row = (String, [Figures; 2]);

/// How the lines of the two runs are named, so as to be matched.
type Key = fn(&Project, &Place) -> LineKey;

/// The quartiles of a run's step times, in nanoseconds.
#[derive(Clone, Copy)]
struct Spread {
    low: f64,
    median: f64,
    high: f64,
}

/// A [`Cost`] per step.
#[derive(Clone, Copy, Default, PartialEq)]
struct Figures {
    calls: f64,
    duration_ns: f64,
    device_ns: f64,
    result_bytes: f64,
    allocations: f64,
    allocated_bytes: f64,
    peak_bytes: f64,
}

/// A finding in the old run, the new one, or both.
struct Change<'a>([Option<&'a Entry>; 2]);

impl<'a> Diff<'a> {
    /// Compares the main activity of each run. Both analyses must have kept their full profiles.
    pub fn new(old: &'a Review<'a>, new: &'a Review<'a>) -> Self {
        let reviews = [old, new];
        let (subjects, differences) = subject::choose(reviews);
        let leads = subjects.each_ref().map(Option::as_ref);
        let is_mixed = has_source(leads[0]) != has_source(leads[1]);
        let key: Key = if is_mixed { Project::key_by_number } else { Project::key };
        let by_line = group(leads, |side, site| {
            Some(key(reviews[side].project, leads[side]?.process.profile.place(site)?))
        });
        let mut diff = Self {
            reviews,
            key,
            times: leads.map(|lead| Spread::of(lead?)),
            totals: leads.map(|lead| lead.map(Figures::of_whole).unwrap_or_default()),
            warnings: warnings([old.summary, new.summary], leads, &by_line),
            groups: [
                ("op", changed(group(leads, |_, site| Some(site.op.to_string())))),
                (
                    "module",
                    changed(group(leads, |_, site| site.scope.as_deref().map(str::to_owned))),
                ),
                (
                    "line",
                    changed(
                        by_line
                            .into_iter()
                            .map(|(key, pair)| (format!("{}: {}", key.file, key.code), pair)),
                    ),
                ),
            ],
            findings: changes(old, new, key),
            results: {
                let [old, new] = reviews.map(|it| {
                    it.summary.lead().map(|lead| lead.training.clone()).unwrap_or_default()
                });
                training::compare(&old, &new)
            },
            subjects,
        };
        diff.warnings.extend(differences);
        let mixed = "only one run has source, so lines are matched by their numbers";
        if is_mixed {
            diff.warnings.push(mixed.to_owned());
        }
        diff.findings.retain(|change| change.kind() != "unchanged");
        diff
    }

    /// Whether the middle halves of the two runs' step times lie apart.
    fn time_differs(&self) -> Option<bool> {
        let [old, new] = [self.times[0]?, self.times[1]?];
        let enough = |subject: &Subject<'_>| subject.times().len() >= ENOUGH_STEPS;
        self.subjects
            .iter()
            .flatten()
            .all(enough)
            .then_some(new.high < old.low || old.high < new.low)
    }
}

impl Spread {
    fn of(subject: &Subject<'_>) -> Option<Self> {
        let mut times = subject.times();
        times.sort_unstable();
        let last = times.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let at = last as f64 * share;
            let (below, above) =
                (times[at.floor() as usize] as f64, times[at.ceil() as usize] as f64);
            below + (above - below) * at.fract()
        };
        Some(Self { low: quantile(0.25), median: quantile(0.5), high: quantile(0.75) })
    }
}

impl Figures {
    fn new(cost: &Cost, steps: &StepLoop) -> Self {
        Self {
            calls: steps.per_step(cost.calls),
            duration_ns: steps.per_step(cost.total_ns),
            device_ns: steps.per_step(cost.device_ns),
            result_bytes: steps.per_step(cost.result_bytes),
            allocations: steps.per_step(cost.allocations),
            allocated_bytes: steps.per_step(cost.allocated_bytes),
            peak_bytes: cost.high_water_bytes as f64,
        }
    }

    fn of_whole(subject: &Subject<'_>) -> Self {
        let mut cost = Cost::default();
        subject.sites.iter().for_each(|site| cost.add(&site.measured));
        cost.allocations = subject.steps.figures.allocations;
        cost.allocated_bytes = subject.steps.figures.allocated_bytes;
        cost.high_water_bytes = subject.peak_bytes;
        Self::new(&cost, &subject.steps)
    }

    fn counts(&self) -> [f64; 4] {
        [self.calls, self.allocations, self.allocated_bytes, self.result_bytes]
    }
}

impl Change<'_> {
    fn kind(&self) -> &'static str {
        let size = |entry: &Entry| (entry.finding.redundant_ops, entry.finding.redundant_bytes);
        match self.0 {
            [Some(old), Some(new)] if size(old) == size(new) => "unchanged",
            [Some(_), Some(_)] => "changed",
            [Some(_), None] => "gone",
            [None, _] => "new",
        }
    }
}

fn has_source(subject: Option<&Subject<'_>>) -> bool {
    let mut calls = subject.into_iter().flat_map(|it| &it.process.profile.calls);
    calls.any(|call| call.place.source.is_some())
}

fn group<K: Ord>(
    leads: [Option<&Subject<'_>>; 2],
    key: impl Fn(usize, &SiteCost) -> Option<K>,
) -> BTreeMap<K, [Figures; 2]> {
    let mut sums = BTreeMap::<K, [Cost; 2]>::new();
    for (side, lead) in leads.into_iter().enumerate() {
        for site in lead.into_iter().flat_map(|lead| &lead.sites) {
            if let Some(key) = key(side, site) {
                let sum = &mut sums.entry(key).or_default()[side];
                let device_ns = sum.device_ns;
                sum.add(&site.measured);
                // Kernels come late, so they are known only for all of a site's calls.
                let share = site.measured.calls as f64 / site.cost.calls.max(1) as f64;
                sum.device_ns =
                    device_ns.saturating_add((site.cost.device_ns as f64 * share) as u64);
            }
        }
    }
    let per_step = |sums: [Cost; 2]| {
        [0, 1].map(|side| {
            leads[side].map(|lead| Figures::new(&sums[side], &lead.steps)).unwrap_or_default()
        })
    };
    sums.into_iter().map(|(key, sums)| (key, per_step(sums))).collect()
}

fn changed(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    let mut rows: Vec<_> =
        rows.into_iter().filter(|(_, [old, new])| old.counts() != new.counts()).collect();
    let size = |[old, new]: &[Figures; 2]| (new.duration_ns - old.duration_ns).abs();
    rows.sort_by(|a, b| size(&b.1).total_cmp(&size(&a.1)));
    rows
}

/// Pairs the findings that have one fingerprint, or else one rule and a line in common.
fn changes<'a>(old: &'a Review<'a>, new: &'a Review<'a>, key: Key) -> Vec<Change<'a>> {
    let lines = |entry: &Entry| {
        entry.finding.sites.iter().map(|site| key(new.project, &site.place)).collect::<Vec<_>>()
    };
    let mut unpaired: Vec<_> = old.entries.iter().map(|entry| (entry, lines(entry))).collect();
    let mut changes: Vec<_> = new.entries.iter().map(|entry| Change([None, Some(entry)])).collect();
    for exactly in [true, false] {
        for (Change([paired, _]), entry) in
            changes.iter_mut().zip(&new.entries).filter(|(change, _)| change.0[0].is_none())
        {
            let own = lines(entry);
            let fits = |(other, theirs): &(&Entry, Vec<LineKey>)| match exactly {
                true => other.fingerprint == entry.fingerprint,
                false => {
                    other.finding.rule == entry.finding.rule
                        && theirs.iter().any(|line| own.iter().any(|mine| mine.matches(line)))
                }
            };
            *paired = unpaired.iter().position(fits).map(|at| unpaired.remove(at).0);
        }
    }
    changes.extend(unpaired.into_iter().map(|(entry, _)| Change([Some(entry), None])));
    changes
}

/// Why the runs may not be comparable, a clause each.
fn warnings(
    summaries: [&Summary; 2],
    subjects: [Option<&Subject<'_>>; 2],
    by_line: &BTreeMap<LineKey, [Figures; 2]>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    for ((name, summary), subject) in ["old", "new"].into_iter().zip(summaries).zip(subjects) {
        warnings.extend(
            summary.flaws.iter().map(|flaw| format!("the {name} run is incomplete: {flaw}")),
        );
        let failure =
            summary.end.as_ref().filter(|end| end.code != 0 || end.outcome == Outcome::Signalled);
        warnings
            .extend(failure.map(|end| format!("the {name} run {}", crate::phrases::outcome(end))));
        if let Some(capabilities) = summary.lead().map(|lead| lead.capabilities) {
            let unknown = [
                (capabilities.contains(Capabilities::UNTIMED), "times"),
                (!capabilities.contains(Capabilities::IDENTITY), "repeats"),
                (!capabilities.contains(Capabilities::ALLOCATIONS), "memory"),
            ];
            let warning = |(_, what)| {
                format!("the {name} run does not record {what}, so its zeros there mean nothing")
            };
            warnings.extend(unknown.into_iter().filter(|(holds, _)| *holds).map(warning));
        }
        match subject {
            _ if summary.totals.ops == 0 => warnings.push(format!("the {name} run has no ops")),
            Some(subject) if subject.activity.is_none() => {
                warnings.push(format!("the {name} run has no steps, and counts as one"));
            }
            Some(subject) if subject.times().len() < ENOUGH_STEPS => {
                warnings.push(format!(
                    "the {name} run has too few steps to show how their times spread"
                ));
            }
            _ => {}
        }
    }
    let mut differ = |what: &str, describe: &dyn Fn(&Summary) -> String| {
        let [old, new] = summaries.map(describe);
        if old != new {
            warnings.push(format!("the runs differ in {what}: {old}, then {new}"));
        }
    };
    differ("their framework", &|run| {
        run.lead().map_or("none".to_owned(), |lead| lead.framework.to_string())
    });
    differ("their number of processes", &|run| {
        run.processes.iter().filter(|each| each.role == Role::Main).count().to_string()
    });

    let working =
        || by_line.values().filter(|pair| pair.iter().any(|side| side.result_bytes > 0.0));
    let shared = || working().filter(|[old, new]| old.calls > 0.0 && new.calls > 0.0);
    let steady = || shared().filter(|[old, new]| old.calls == new.calls);
    let resized = steady()
        .filter(|[old, new]| (new.result_bytes - old.result_bytes).abs() > 0.1 * old.result_bytes);
    if shared().count() * 3 < working().count() {
        warnings
            .push("the runs have few lines in common: they may be different programs".to_owned());
    } else if resized.count() * 2 > steady().count() {
        warnings.push(
            "most lines work on tensors of another size: the batch or the model may differ"
                .to_owned(),
        );
    }
    warnings
}
