//! Decides, at the end of a step, which of its ops were redundant.

use std::mem;

use dltop_trace::{OpFlags, OpId, Phase, ValueId};
use foldhash::HashMap;

use super::mutations::{self, Writer};
use super::site::{SiteIndex, SiteState, Source};
use super::{Repeat, Repeats, verdict};
use crate::StepFigures;
use crate::definitions::Definitions;
use crate::graph::{Graph, Node, Operand, StepInterval};
use crate::nesting::{self, Entries, Level};
use crate::rules::tally::Cost;
use crate::timeline::Part;

/// A computation of a value.
#[derive(Clone)]
struct Instance {
    site: SiteIndex,
    entries: Entries,
    mutation_hash: Option<u64>,
    is_written: bool,
    /// Its time, or for a cache hit, the time of the computation that was cached.
    forward_ns: u64,
    backward_ns: u64,
}

/// What is remembered of the interval before.
#[derive(Clone, Default)]
pub(super) struct Earlier {
    was_step: bool,
    by_site: HashMap<(SiteIndex, ValueId), Instance>,
    by_value: HashMap<ValueId, Instance>,
    sites: Vec<(OpId, SiteIndex)>,
    updates: Vec<OpId>,
}

impl Earlier {
    pub fn site_of(&self, op: OpId) -> Option<SiteIndex> {
        self.sites.binary_search_by_key(&op, |(id, _)| *id).ok().map(|found| self.sites[found].1)
    }
}

/// One site's redundant calls in one interval.
#[derive(Clone, Copy, Default)]
struct SiteRepeats {
    /// Those that repeat a call of the same step.
    within: Cost,
    /// Those that repeat a call of the step before.
    across: Cost,
}

/// The earlier computation that makes a call redundant.
#[derive(Clone, Copy)]
enum Original<'a> {
    /// In this step, by the same site.
    Own(&'a Instance),
    /// In this step, by another site; and the same site's in the step before, if there is one.
    Others(&'a Instance, Option<&'a Instance>),
    LastStep(&'a Instance),
}

impl Repeats {
    /// Counts a graph's ops towards their sites, and adds the waste among them to its figures.
    pub(super) fn count_interval(&mut self, graph: &mut Graph, definitions: &Definitions) {
        let sites: Vec<_> = graph.nodes.iter().map(|node| self.site(node, definitions)).collect();
        let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
        for edge in inputs.filter(|edge| edge.is_written() && edge.from.is_none()) {
            self.note_later_change(edge.producer);
        }
        let waste = self.compare(graph, &sites, &mutations::writers(graph, &sites, definitions));
        self.add_to_tallies(&waste, graph.interval.part, &mut graph.interval.figures);
    }

    fn compare(
        &mut self,
        graph: &Graph,
        sites: &[Option<SiteIndex>],
        writers: &[Writer],
    ) -> HashMap<SiteIndex, SiteRepeats> {
        let interval = &graph.interval;
        let earlier = mem::take(&mut self.earlier);
        self.latest.clear();
        let is_step = interval.is_step();
        let follows_step = is_step && earlier.was_step;
        let mut by_site: HashMap<(SiteIndex, ValueId), Instance> = HashMap::default();
        let mut by_value: HashMap<ValueId, Instance> = HashMap::default();
        let mut redundant = vec![false; graph.nodes.len()];
        let mut waste: HashMap<SiteIndex, SiteRepeats> = HashMap::default();

        for (position, (call, mutation_hash)) in
            graph.nodes.iter().zip(mutations::mutation_hashes(graph, sites)).enumerate()
        {
            let Some(index) = sites[position] else { continue };
            // An evaluation at the end of one step may compute what the next step starts with.
            let elsewhere = earlier.by_value.get(&call.value).filter(|it| {
                follows_step
                    && it.site != index
                    && !it.is_written
                    && !self.sites[it.site].changed_later
            });
            let site = &mut self.sites[index];
            site.count(call, graph.number, interval.part, follows_step);
            site.tallies[interval.part as usize].activity = interval.activity;

            // A repeated write in place is redundant only if the op that made its target was.
            let target_is_redundant = |edge: &Operand| edge.from.is_some_and(|at| redundant[at]);
            let replaceable = mutation_hash.is_some()
                && !call.is_trivial()
                && !call.flags.contains(OpFlags::IMPURE)
                && call.inputs.iter().filter(|edge| edge.is_written()).all(target_is_redundant);
            let equal =
                |instance: &&Instance| replaceable && instance.mutation_hash == mutation_hash;
            let key = (index, call.value);
            let is_written = writers[position] != Writer::Nobody;
            let same_value = by_site.get(&key).or_else(|| earlier.by_site.get(&key));
            site.has_diverging_writes |= same_value.is_some_and(|it| {
                (it.is_written || is_written) && it.mutation_hash != mutation_hash
            });
            site.is_written_by_a_caller |= writers[position] == Writer::Caller;
            let last_step =
                if follows_step { earlier.by_site.get(&key).filter(equal) } else { None };
            let original =
                match (by_site.get(&key).filter(equal), by_value.get(&call.value).filter(equal)) {
                    (Some(own), _) => Some(Original::Own(own)),
                    (None, Some(other)) => Some(Original::Others(other, last_step)),
                    (None, None) => last_step.map(Original::LastStep).or_else(|| {
                        let other = elsewhere.filter(equal).filter(|_| site.comparable)?;
                        site.repeats_the_step_before = true;
                        Some(Original::Others(other, None))
                    }),
                };

            let hit = call.flags.contains(OpFlags::CACHE_HIT);
            let (forward_ns, backward_ns) = match original.map(Original::instance) {
                Some(earlier) if hit => (earlier.forward_ns, earlier.backward_ns),
                _ => (call.duration_ns, call.backward_ns),
            };
            site.follow_loops(call, original, interval);
            if original.is_some() || site.deliberate && !call.is_trivial() {
                redundant[position] = true;
                // If the first result had no backward pass, the kept one will have this one's.
                let keeps_backward =
                    original.is_some_and(|it| it.instance().backward_ns == 0) && !site.deliberate;
                let backward_ns = if keeps_backward { 0 } else { backward_ns };
                let duration_ns = forward_ns.saturating_add(backward_ns);
                let (paid_ns, absorbed_ns) = if hit { (0, duration_ns) } else { (duration_ns, 0) };
                let includes_backward = backward_ns > 0;
                let cost =
                    Cost { ops: 1, paid_ns, absorbed_ns, bytes: call.bytes(), includes_backward };
                let repeats = waste.entry(index).or_default();
                if site.deliberate {
                    repeats.within.add(cost);
                } else if let Some(Original::LastStep(_)) = original {
                    repeats.across.add(cost);
                    self.latest.push((call.id, Repeat::AcrossSteps));
                } else {
                    repeats.within.add(cost);
                    self.latest.push((call.id, Repeat::WithinStep));
                }
                if site.repeated.note(graph.number) {
                    let read = |edge: &Operand| {
                        (source(edge, graph, sites, &earlier), edge.tensor.clone())
                    };
                    site.reads = call.inputs.iter().map(read).collect();
                    for upstream in site.upstream().collect::<Vec<_>>() {
                        self.sites[upstream].makes_only_zeros = false;
                    }
                }
            }
            if !self.sites[index].deliberate {
                let entries = call.entries.clone();
                let instance = Instance {
                    site: index,
                    entries,
                    mutation_hash,
                    is_written,
                    forward_ns,
                    backward_ns,
                };
                by_value.insert(call.value, instance.clone());
                by_site.insert(key, instance);
            }
        }

        let sites =
            graph.nodes.iter().zip(sites).filter_map(|(call, site)| Some((call.id, (*site)?)));
        let updates =
            graph.nodes.iter().filter(|call| is_update(call)).map(|call| call.id).collect();
        self.earlier =
            Earlier { was_step: is_step, by_site, by_value, sites: sites.collect(), updates };
        waste
    }

    /// Adds each site's repeats to its tally, and those that are waste to the interval's figures.
    fn add_to_tallies(
        &mut self,
        waste: &HashMap<SiteIndex, SiteRepeats>,
        part: Part,
        figures: &mut StepFigures,
    ) {
        for (&index, &SiteRepeats { within, across }) in waste {
            let tally = &mut self.sites[index].tallies[part as usize];
            tally.within.add(within);
            tally.across.add(across);
            tally.max_within = tally.max_within.max(within.ops);
            tally.max_within_and_across = tally.max_within_and_across.max(within.ops + across.ops);
            let site = &self.sites[index];
            if site.deliberate {
                continue;
            }
            let Some(verdict) = verdict::of(site, part, &self.sites) else { continue };
            let mut cost = within;
            if verdict.repeat == Repeat::AcrossSteps {
                cost.add(across);
            }
            figures.redundant_ops += cost.ops;
            figures.avoidable_ns = figures.avoidable_ns.saturating_add(cost.paid_ns);
            figures.absorbed_ns = figures.absorbed_ns.saturating_add(cost.absorbed_ns);
        }
    }
}

impl<'a> Original<'a> {
    fn instance(self) -> &'a Instance {
        match self {
            Self::Own(instance) | Self::Others(instance, _) | Self::LastStep(instance) => instance,
        }
    }
}

impl SiteState {
    fn count(&mut self, call: &Node, interval: u64, part: Part, follows_step: bool) {
        let tally = &mut self.tallies[part as usize];
        let last_ran = self.ran.latest;
        if self.ran.note(interval) {
            self.comparable = follows_step && last_ran + 1 == interval;
            mem::swap(&mut self.entries, &mut self.earlier_entries);
            tally.intervals += 1;
            tally.comparable_steps += u64::from(self.comparable);
        }
        self.entries = call.entries.clone();
        self.scope = call.scope;
        tally.calls += 1;
        tally.bytes = tally.bytes.saturating_add(call.bytes());
        if call.flags.contains(OpFlags::CONFIRMED) {
            self.confirmed.note(interval);
        }
        self.has_new_values |= call.value == call.id.as_value();
        self.doubtful |= call.flags.contains(OpFlags::DOUBTFUL);
        self.refuted |= call.flags.contains(OpFlags::REFUTED);
    }

    /// Notes which loop went round between a call and the one that it repeats.
    fn follow_loops(
        &mut self,
        call: &Node,
        original: Option<Original<'_>>,
        interval: &StepInterval,
    ) {
        let entries = &call.entries;
        let tally = &mut self.tallies[interval.part as usize];
        let shared = |earlier: &Instance| nesting::innermost_shared(&earlier.entries, entries);
        self.within.ran(entries, !matches!(original, Some(Original::Own(_))));
        let last_step = match original {
            Some(Original::Own(own)) => {
                let is_inner = |&level: &usize| {
                    let around =
                        |outer: &Level| self.levels.get(level).is_none_or(|at| at.is(outer));
                    !interval.step_loops.iter().any(around)
                };
                // If the stack has only its innermost frame, assume that frame's innermost loop.
                let level =
                    if entries.is_empty() { self.levels.len().checked_sub(1) } else { shared(own) };
                if let Some(level) = level.filter(is_inner) {
                    self.within.repeated(level, entries);
                }
                return;
            }
            Some(Original::Others(other, last_step)) => {
                self.original = Some(other.site);
                tally.of_other_sites += 1;
                last_step
            }
            Some(Original::LastStep(last_step)) => Some(last_step),
            None => None,
        };
        self.within.changed(entries, &[]);
        tally.comparable_results += u64::from(self.comparable);
        match last_step {
            Some(last_step) => {
                tally.unchanged_results += 1;
                if let Some(level) = shared(last_step) {
                    self.across.repeated(level, entries);
                }
            }
            None => {
                self.across
                    .changed(entries, if self.comparable { &self.earlier_entries } else { &[] });
            }
        }
    }
}

fn source(edge: &Operand, graph: &Graph, sites: &[Option<SiteIndex>], earlier: &Earlier) -> Source {
    match edge.from.map(|position| (sites[position], &graph.nodes[position])) {
        Some((Some(site), _)) => Source::Site(site),
        Some((None, producer)) if is_update(producer) => Source::Optimizer,
        None if earlier.updates.binary_search(&edge.producer).is_ok() => Source::Optimizer,
        _ => Source::Earlier,
    }
}

fn is_update(call: &Node) -> bool {
    call.phase == Phase::Optimizer && call.writes()
}
