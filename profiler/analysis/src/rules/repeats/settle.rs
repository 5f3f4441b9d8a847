//! Decides, at the end of a step, which of its ops were redundant.

use std::mem;

use dltop_trace::{OpFlags, OpId, Phase, ValueId};
use foldhash::HashMap;

use super::fates::Writer;
use super::site::{SiteIndex, SiteState, Source};
use super::{Repeats, fates, verdict};
use crate::definitions::Definitions;
use crate::graph::{Edge, Graph, Node, Stretch};
use crate::nesting::{self, Entries, Level};
use crate::rules::tally::Cost;
use crate::timeline::Part;
use crate::{Rule, StepFigures};

/// A computation of a value.
#[derive(Clone)]
struct Instance {
    site: SiteIndex,
    entries: Entries,
    fate: Option<u64>,
    is_written: bool,
    /// What it took, or for a cache hit, what the computation behind it took.
    forward_ns: u64,
    backward_ns: u64,
}

/// What is remembered of the stretch before.
#[derive(Default)]
pub(super) struct Earlier {
    was_step: bool,
    by_site: HashMap<(SiteIndex, ValueId), Instance>,
    sites: Vec<(OpId, SiteIndex)>,
    updates: Vec<OpId>,
}

impl Earlier {
    pub fn site_of(&self, op: OpId) -> Option<SiteIndex> {
        self.sites.binary_search_by_key(&op, |(id, _)| *id).ok().map(|found| self.sites[found].1)
    }
}

/// The earlier computation that makes a call redundant.
#[derive(Clone, Copy)]
enum Repeat<'a> {
    /// In this step, by the same site.
    Own(&'a Instance),
    /// In this step, by another site; and the same site's in the step before, if there is one.
    Others(&'a Instance, Option<&'a Instance>),
    LastStep(&'a Instance),
}

impl Repeats {
    /// Counts a graph's ops towards their sites, and adds the waste among them to its figures.
    pub fn settle(&mut self, graph: &mut Graph, definitions: &Definitions) {
        let sites: Vec<_> = graph.nodes.iter().map(|node| self.site(node, definitions)).collect();
        let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
        for edge in inputs.filter(|edge| edge.is_written() && edge.from.is_none()) {
            self.used_otherwise(edge.producer);
        }
        let waste = self.compare(graph, &sites, &fates::writers(graph, definitions));
        self.book(&waste, graph.stretch.part, &mut graph.stretch.figures);
    }

    /// For each site, its repeats within the step and of the step before.
    fn compare(
        &mut self,
        graph: &Graph,
        sites: &[Option<SiteIndex>],
        writers: &[Writer],
    ) -> HashMap<SiteIndex, [Cost; 2]> {
        let (stretch, earlier) = (&graph.stretch, mem::take(&mut self.earlier));
        self.latest.clear();
        let is_step = stretch.is_step();
        let follows_step = is_step && earlier.was_step;
        let mut by_site: HashMap<(SiteIndex, ValueId), Instance> = HashMap::default();
        let mut by_value: HashMap<ValueId, Instance> = HashMap::default();
        let mut redundant = vec![false; graph.nodes.len()];
        let mut waste: HashMap<SiteIndex, [Cost; 2]> = HashMap::default();

        for (position, (call, fate)) in graph.nodes.iter().zip(fates::of(graph, sites)).enumerate()
        {
            let Some(index) = sites[position] else { continue };
            let site = &mut self.sites[index];
            site.count(call, graph.number, stretch.part, follows_step);
            site.step_loop = if is_step { stretch.step_loop } else { site.step_loop };

            // Writing the same into the same is waste only if making the target was.
            let target_is_redundant = |edge: &Edge| edge.from.is_some_and(|at| redundant[at]);
            let replaceable = fate.is_some()
                && !call.is_trivial()
                && !call.flags.contains(OpFlags::IMPURE)
                && call.inputs.iter().filter(|edge| edge.is_written()).all(target_is_redundant);
            let equal = |instance: &&Instance| replaceable && instance.fate == fate;
            let key = (index, call.value);
            let is_written = writers[position] != Writer::Nobody;
            let same_value = by_site.get(&key).or_else(|| earlier.by_site.get(&key));
            site.has_diverging_writes |=
                same_value.is_some_and(|it| (it.is_written || is_written) && it.fate != fate);
            site.is_written_by_a_caller |= writers[position] == Writer::ACaller;
            let last_step = earlier.by_site.get(&key).filter(equal).filter(|_| follows_step);
            let repeat =
                match (by_site.get(&key).filter(equal), by_value.get(&call.value).filter(equal)) {
                    (Some(own), _) => Some(Repeat::Own(own)),
                    (None, Some(other)) => Some(Repeat::Others(other, last_step)),
                    (None, None) => last_step.map(Repeat::LastStep),
                };

            let hit = call.flags.contains(OpFlags::CACHE_HIT);
            let (forward_ns, backward_ns) = match repeat.map(Repeat::instance) {
                Some(original) if hit => (original.forward_ns, original.backward_ns),
                _ => (call.duration_ns, call.backward_ns),
            };
            site.follow_loops(call, repeat, stretch);
            if repeat.is_some() || site.deliberate && !call.is_trivial() {
                redundant[position] = true;
                // If the first result had no backward pass, the kept one will have this one's.
                let keeps_backward =
                    repeat.is_some_and(|it| it.instance().backward_ns == 0) && !site.deliberate;
                let backward_ns = if keeps_backward { 0 } else { backward_ns };
                let duration_ns = forward_ns.saturating_add(backward_ns);
                let (paid_ns, absorbed_ns) = if hit { (0, duration_ns) } else { (duration_ns, 0) };
                let includes_backward = backward_ns > 0;
                let cost =
                    Cost { ops: 1, paid_ns, absorbed_ns, bytes: call.bytes(), includes_backward };
                let across = matches!(repeat, Some(Repeat::LastStep(_))) && !site.deliberate;
                self.latest.extend((!site.deliberate).then_some((call.id, across)));
                waste.entry(index).or_default()[usize::from(across)].add(cost);
                if site.repeated.note(graph.number) {
                    let read =
                        |edge: &Edge| (source(edge, graph, sites, &earlier), edge.tensor.clone());
                    site.reads = call.inputs.iter().map(read).collect();
                    for upstream in site.upstream().collect::<Vec<_>>() {
                        self.sites[upstream].is_blank = false;
                    }
                }
            }
            if !self.sites[index].deliberate {
                let entries = call.entries.clone();
                let instance =
                    Instance { site: index, entries, fate, is_written, forward_ns, backward_ns };
                by_value.insert(call.value, instance.clone());
                by_site.insert(key, instance);
            }
        }

        let sites =
            graph.nodes.iter().zip(sites).filter_map(|(call, site)| Some((call.id, (*site)?)));
        let updates =
            graph.nodes.iter().filter(|call| is_update(call)).map(|call| call.id).collect();
        self.earlier = Earlier { was_step: is_step, by_site, sites: sites.collect(), updates };
        waste
    }

    /// Adds each site's repeats, within the step and of the step before, to its tally.
    fn book(
        &mut self,
        waste: &HashMap<SiteIndex, [Cost; 2]>,
        part: Part,
        figures: &mut StepFigures,
    ) {
        for (&index, &[mut cost, across]) in waste {
            let tally = &mut self.sites[index].tallies[part as usize];
            tally.within.add(cost);
            tally.across.add(across);
            tally.most = [tally.most[0].max(cost.ops), tally.most[1].max(cost.ops + across.ops)];
            let site = &self.sites[index];
            match verdict::of(site, part, &self.sites).filter(|_| !site.deliberate) {
                Some(verdict) if verdict.rule == Rule::StepInvariant => cost.add(across),
                Some(_) => {}
                None => continue,
            }
            figures.redundant_ops += cost.ops;
            figures.avoidable_ns = figures.avoidable_ns.saturating_add(cost.paid_ns);
            figures.absorbed_ns = figures.absorbed_ns.saturating_add(cost.absorbed_ns);
        }
    }
}

impl<'a> Repeat<'a> {
    fn instance(self) -> &'a Instance {
        match self {
            Self::Own(instance) | Self::Others(instance, _) | Self::LastStep(instance) => instance,
        }
    }
}

impl SiteState {
    fn count(&mut self, call: &Node, stretch: u64, part: Part, follows_step: bool) {
        let tally = &mut self.tallies[part as usize];
        let last_ran = self.ran.latest;
        if self.ran.note(stretch) {
            self.comparable = follows_step && last_ran + 1 == stretch;
            self.entries.swap(0, 1);
            tally.stretches += 1;
            tally.comparable_steps += u64::from(self.comparable);
        }
        (self.entries[0], self.scope) = (call.entries.clone(), call.scope);
        tally.calls += 1;
        tally.bytes = tally.bytes.saturating_add(call.bytes());
        if call.flags.contains(OpFlags::CONFIRMED) {
            self.confirmed.note(stretch);
        }
        self.has_new_values |= call.value == call.id.as_value();
        self.doubtful |= call.flags.contains(OpFlags::DOUBTFUL);
        self.refuted |= call.flags.contains(OpFlags::REFUTED);
    }

    /// Notes which loop went round between a call and the one that it repeats.
    fn follow_loops(&mut self, call: &Node, repeat: Option<Repeat<'_>>, stretch: &Stretch) {
        let (entries, tally) = (&call.entries, &mut self.tallies[stretch.part as usize]);
        let shared = |earlier: &Instance| nesting::innermost_shared(&earlier.entries, entries);
        self.within.ran(entries, !matches!(repeat, Some(Repeat::Own(_))));
        let last_step = match repeat {
            Some(Repeat::Own(own)) => {
                let is_inner = |&level: &usize| {
                    let around =
                        |outer: &Level| self.levels.get(level).is_none_or(|at| at.is(outer));
                    !stretch.step_loops.iter().any(around)
                };
                // With the innermost frame alone, the innermost loop in it is the one in sight.
                let in_sight = || self.levels.len().checked_sub(1).filter(|_| entries.is_empty());
                if let Some(level) = shared(own).or_else(in_sight).filter(is_inner) {
                    self.within.repeated(level, entries);
                }
                return;
            }
            Some(Repeat::Others(other, last_step)) => {
                self.original = Some(other.site);
                tally.of_other_sites += 1;
                last_step
            }
            Some(Repeat::LastStep(last_step)) => Some(last_step),
            None => None,
        };
        self.within.changed(entries, &[]);
        tally.chances += u64::from(self.comparable);
        match last_step {
            Some(last_step) => {
                tally.unchanged += 1;
                if let Some(level) = shared(last_step) {
                    self.across.repeated(level, entries);
                }
            }
            None => {
                self.across.changed(entries, if self.comparable { &self.entries[1] } else { &[] });
            }
        }
    }
}

fn source(edge: &Edge, graph: &Graph, sites: &[Option<SiteIndex>], earlier: &Earlier) -> Source {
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
