//! The rule `recompile`: `torch.compile` compiles a function again and again.
//!
//! Whether it fires rests on counts of steps alone. Times only give its cost.

mod advice;
mod cost;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use dltop_frameworks::dynamo::{Guard, Varied};
use dltop_trace::{
    ActivityId, Capabilities, Compilation, CompileOutcome, RangeKind, RegionFlags, Timestamp,
};

use super::tally::{IntervalCount, Line};
use super::{
    Detector, EndedSteps, FindingBuilder, Lifetime, Needs, Page, Rule, Spec, Spent, TOO_FEW_STEPS,
};
use crate::compiled::{self, RegionKey, RegionStack};
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Definitions, Evidence, Finding, Remedy, Site};
use advice::Recompiles;
use cost::LaterSteps;

const RULE: Rule = Rule(&Spec {
    spent: Spent::InStalls,
    needs: Needs::empty(),
    subject: "compilation",
    counts_calls: false,
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "recompile",
    about: "`torch.compile` compiles a function again and again, or gives up on it.",
    needs: "Five steps",
    fires: "After the warm-up, one kind of change makes a function compile again in several steps: \
            two for a list's length, or for a shape under `dynamic=False`; four for other shapes; \
            and three for the rest. Or the function reaches the recompile limit, at any time, and \
            runs uncompiled from then on.",
    quiet: "The recompilations by which shapes and numbers become dynamic. Switches between \
            training and evaluation, gradients or autocast. Whatever is compiled in an activity's \
            warm-up, such as layers that share their code. The JSON report lists all of those.",
    saving: "The measured time of the recompilations after the warm-up, with their backward \
             graphs. One of them may remain, to make a shape dynamic. What running uncompiled \
             costs is not measured.",
    before: "step = torch.compile(step)\nfor number in range(1000):\n    step(batch, history)\n    \
             history.append(batch)",
    after: "for number in range(1000):\n    step(batch, history[-1])",
};

/// The warm-up, and the most steps that any kind of change needs.
const MIN_STEPS: u64 = 5;
const MAX_ENTRIES: usize = 1 << 12;

/// A region, the line that calls it, and what changes.
type Key = (RegionKey, Option<Line>, Varied);

/// The recompilations of one [`Key`].
#[derive(Clone)]
struct Tally {
    stack: RegionStack,
    /// The latest that failed. There is none if Dynamo has met another instance of a module.
    guard: Option<Guard>,
    is_static: bool,
    count: u64,
    /// How many versions the region had as it reached the limit.
    limit: Option<u32>,
    /// After the warm-up: the steps that had any, and their number and time in each activity.
    steps: IntervalCount,
    later: BTreeMap<ActivityId, (u64, u64)>,
}

impl Tally {
    fn is_too_often(&self, varied: Varied, steps: u64) -> bool {
        let needed = match varied {
            Varied::Mode => u64::MAX,
            Varied::Shape if self.is_static => 2,
            // Two axes that become dynamic in turn, and a length of 1, take three.
            Varied::Shape => 4,
            Varied::Length => 2,
            _ => 3,
        };
        self.limit.is_some() || steps >= needed
    }
}

/// A compilation whose step has not ended.
#[derive(Clone)]
struct Pending {
    /// `None` for a region's first version.
    key: Option<Key>,
    is_backward: bool,
    start: Timestamp,
    duration_ns: u64,
}

#[derive(Clone, Default)]
pub(super) struct Recompilations {
    tallies: BTreeMap<Key, Tally>,
    pending: Vec<Pending>,
    /// What each version was compiled for. Its backward graph comes later.
    causes: BTreeMap<(RegionKey, u32), Key>,
    /// The modes whose change has already explained a version of a region.
    modes: BTreeSet<(RegionKey, String)>,
    later_steps: BTreeMap<ActivityId, LaterSteps>,
    /// Counts the calls of [`Detector::steps_ended`], and the steps.
    endings: u64,
    steps: u64,
    uses_the_compiler: bool,
}

impl Detector for Recompilations {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Compilation(compilation) => self.add(compilation, &context.definitions),
            Event::Range(range) => self.uses_the_compiler |= range.kind == RangeKind::Compiled,
            _ => {}
        }
    }

    fn steps_ended(&mut self, steps: &EndedSteps) {
        self.endings += 1;
        self.steps = self.steps.saturating_add(steps.count);
        let mut compile_ns = 0_u64;
        for each in self.pending.extract_if(.., |each| each.start <= steps.end) {
            let end = Timestamp(each.start.0.saturating_add(each.duration_ns));
            if steps.part != Part::LaterSteps || steps.start.is_some_and(|start| end < start) {
                continue;
            }
            compile_ns = compile_ns.saturating_add(each.duration_ns);
            let Some(tally) = each.key.and_then(|key| self.tallies.get_mut(&key)) else { continue };
            let (count, time_ns) = tally.later.entry(steps.activity).or_default();
            *time_ns = time_ns.saturating_add(each.duration_ns);
            if !each.is_backward {
                *count += 1;
                tally.steps.note(self.endings);
            }
        }
        if steps.part == Part::LaterSteps {
            self.later_steps.entry(steps.activity).or_default().add(steps, compile_ns);
        }
    }

    fn withdraw_steps(&mut self) {
        self.steps = 0;
        self.later_steps.clear();
        for tally in self.tallies.values_mut() {
            (tally.steps, tally.later) = Default::default();
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if self.uses_the_compiler
            && !builder.scale.capabilities.contains(Capabilities::COMPILATIONS)
        {
            builder.unchecked.push((RULE, super::NO_COMPILATIONS));
        }
        let causes = self.causes();
        if self.uses_the_compiler && self.steps < MIN_STEPS && causes.is_empty() {
            builder.unchecked.push((RULE, TOO_FEW_STEPS));
        }
        causes.iter().filter_map(|cause| self.finding(cause, builder)).collect()
    }
}

impl Recompilations {
    fn add(&mut self, compilation: &Compilation, definitions: &Definitions) {
        let &Compilation { flags, version, outcome, start, duration_ns, .. } = compilation;
        let Some(stack) = RegionStack::of(compilation.stack, flags, definitions) else { return };
        self.uses_the_compiler = true;
        let is_backward = flags.contains(RegionFlags::BACKWARD);
        let is_limit = outcome == CompileOutcome::Limit;
        let key = if is_backward {
            self.causes.remove(&(stack.key, version))
        } else if (version > 0 || is_limit) && self.tallies.len() < MAX_ENTRIES {
            Some(self.count(compilation, stack, definitions))
        } else {
            None
        };
        if !flags.contains(RegionFlags::EARLIER) && !is_limit && self.pending.len() < MAX_ENTRIES {
            self.pending.push(Pending { key, is_backward, start, duration_ns });
        }
    }

    fn count(
        &mut self,
        compilation: &Compilation,
        stack: RegionStack,
        definitions: &Definitions,
    ) -> Key {
        let is_limit = compilation.outcome == CompileOutcome::Limit;
        let guard = self.telling_guard(stack.key, compiled::guards(compilation), is_limit);
        let varied = guard.as_ref().map_or(Varied::Object, |guard| guard.varied);
        let key = (stack.key, Line::of(stack.call, definitions), varied);
        let tally = self.tallies.entry(key).or_insert_with(|| Tally {
            stack,
            guard: None,
            is_static: false,
            count: 0,
            limit: None,
            steps: IntervalCount::default(),
            later: BTreeMap::new(),
        });
        tally.guard = guard;
        tally.is_static |= compilation.flags.contains(RegionFlags::STATIC_SHAPES);
        if is_limit {
            tally.limit.get_or_insert(compilation.version);
        } else {
            tally.count += 1;
            if self.causes.len() >= MAX_ENTRIES {
                self.causes.clear();
            }
            self.causes.insert((stack.key, compilation.version), key);
        }
        key
    }

    /// The guard that explains a compilation. The version that ran last may be for another mode,
    /// though there is one for this mode too, which has failed for the true reason.
    fn telling_guard(
        &mut self,
        region: RegionKey,
        guards: Vec<Guard>,
        is_limit: bool,
    ) -> Option<Guard> {
        let first = guards.first()?;
        let is_new_mode = first.varied == Varied::Mode
            && !is_limit
            && self.modes.len() < MAX_ENTRIES
            && self.modes.insert((region, first.subject.as_ref().unwrap_or(&first.text).clone()));
        let other = guards.iter().find(|guard| guard.varied != Varied::Mode);
        Some(other.filter(|_| !is_new_mode).unwrap_or(first).clone())
    }

    /// Groups the tallies that share a region or a calling line: after a graph break, one change
    /// recompiles each region in turn. The first of each group is the one to speak of.
    fn causes(&self) -> Vec<Vec<(&Key, &Tally)>> {
        let mut steps = BTreeMap::<_, u64>::new();
        for (&(region, _, varied), tally) in &self.tallies {
            *steps.entry((region, varied)).or_default() += tally.steps.count;
        }
        let is_too_often = |&(&(region, _, varied), tally): &(&Key, &Tally)| {
            tally.is_too_often(varied, steps[&(region, varied)])
        };
        let counts = |(key, tally): &(&Key, &Tally)| {
            tally.limit.is_some() || key.2 != Varied::Mode && tally.steps.count > 0
        };
        let mut rest: Vec<_> = self.tallies.iter().filter(counts).collect();
        rest.sort_by_key(|each @ (key, tally)| {
            let is_named = tally.guard.as_ref().is_some_and(|guard| guard.subject.is_some());
            (Reverse((is_too_often(each), tally.limit.is_some(), tally.count, is_named)), **key)
        });
        let mut causes = Vec::new();
        while rest.first().is_some_and(is_too_often) {
            let mut cause = vec![rest.remove(0)];
            let mut next = 0;
            while let Some(&(&(region, line, _), _)) = cause.get(next) {
                cause.extend(
                    rest.extract_if(.., |(key, _)| {
                        key.0 == region || line.is_some() && key.1 == line
                    }),
                );
                next += 1;
            }
            causes.push(cause);
        }
        causes
    }

    fn finding(&self, cause: &[(&Key, &Tally)], builder: &FindingBuilder<'_>) -> Option<Finding> {
        let definitions = builder.definitions;
        let tallies = || cause.iter().map(|(_, tally)| *tally);
        let &(&(.., varied), first) = cause.first()?;
        let function = definitions.place(&first.stack.function?);
        let mut sites = Vec::<Site>::new();
        for tally in tallies() {
            // The call of a compilation from before an attach is not known.
            let place = builder.place(tally.stack.call).unwrap_or_else(|| function.clone());
            let count = tally.count.max(1);
            match sites.iter_mut().find(|site| site.place.same_line(&place)) {
                Some(site) => site.max_redundant_ops += count,
                None => {
                    let site = Site::of_cause(place, RULE.subject());
                    sites.push(Site { op: None, max_redundant_ops: count, ..site });
                }
            }
        }
        let later = || tallies().flat_map(|tally| &tally.later);
        let at_limit = tallies().find_map(|tally| Some((tally.stack.function?, tally.limit?)));
        let mut others: Vec<_> = cause.iter().map(|(key, _)| key.2).collect();
        others.retain(|other| *other != varied);
        others.sort_unstable();
        others.dedup();
        let details = Recompiles {
            varied,
            guard: first.guard.as_ref().map(|guard| guard.text.clone()),
            subject: first.guard.as_ref().and_then(|guard| guard.subject.clone()),
            axis: first.guard.as_ref().and_then(|guard| guard.axis),
            also_varied: others,
            has_static_shapes: first.is_static,
            regions: cause.iter().map(|(key, _)| key.0).collect::<BTreeSet<_>>().len(),
            recompilations: later().map(|(_, (count, _))| count).sum(),
            compile_ns: later().fold(0, |sum, (_, (_, time_ns))| time_ns.saturating_add(sum)),
            versions_at_limit: at_limit.map(|(_, versions)| versions),
            function,
        };
        let mut steps = BTreeMap::<_, u64>::new();
        for (key, tally) in cause {
            *steps.entry(key.0).or_default() += tally.steps.count;
        }
        let evidence = Evidence::new(steps.into_values().max().unwrap_or(0), details);
        let stack = first.stack.call.map(|call| definitions.own_places(call)).unwrap_or_default();
        let scale = builder.scale;
        let mut finding = Finding {
            remedy: match varied {
                Varied::Shape => Remedy::DynamicShapes,
                Varied::Number => Remedy::PassAsTensor,
                _ => Remedy::Manual,
            },
            user_sites: definitions.user_places(tallies().filter_map(|tally| tally.stack.call)),
            has_unmeasured_cost: at_limit.is_some(),
            ..Finding::new(RULE, evidence, sites, stack, scale.pid, scale.capabilities)
        };
        cost::charge(&mut finding, later().map(|(&id, &cost)| (id, cost)), &self.later_steps);
        Some(finding)
    }
}
