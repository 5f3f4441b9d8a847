//! Gathers the sites that share a cause into one finding.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_frameworks::layers::{self, DerivedWeight};
use dltop_trace::{ActivityId, Capabilities, Frame, Location, NameId, Phase, StackId};
use foldhash::{HashMap, HashSet};

use super::advice::Repetition;
use super::blame::Blame;
use super::site::{SiteIndex, SiteState, Source};
use super::verdict::{Cause, Verdict};
use super::{Repeat, Repeats, rebinding};
use crate::definitions::Definitions;
use crate::rules::tally::{ByActivity, Cost};
use crate::rules::{FindingBuilder, Scale};
use crate::{Evidence, Finding, Origin, Place, Read, Remedy, Site};

const MAX_READS: usize = 4;

/// Sites can share a finding only if they share this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Fix {
    Hoist(NameId, u32),
    KeepUntilChanged(NameId, u32),
    /// The lines at which the paths of two callers part.
    Share([(NameId, u32); 2]),
    Keep,
    Deliberate,
}

/// A site whose repeats are waste.
struct Member<'a> {
    site: &'a SiteState,
    verdict: Verdict,
    /// The line that it is reported at, and the stack up to that line.
    location: Location,
    call: StackId,
    fix: (Repeat, Fix),
    activity: Option<ActivityId>,
    cost: Cost,
}

pub(super) fn findings(repeats: &Repeats, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
    let FindingBuilder { definitions, scale, .. } = *builder;
    let sites = &repeats.sites;
    let mut context = Context { sites, sites_in_call: HashMap::default(), definitions, scale };
    let mut blame = Blame::new(sites, definitions, scale);
    let mut members = Vec::new();
    for (site, verdict) in repeats.verdicts(scale.part) {
        let caller = blame.caller(site, &verdict);
        if caller.is_none() || !blame.feeds_a_written_result(site) {
            members.push(context.member(site, verdict, caller));
        }
    }
    context.count_sites_in_calls(&members);
    builder.claim(members.iter().map(|member| member.site.key()));
    groups(&members).into_values().map(|group| context.finding(group, builder)).collect()
}

/// Joins members with one fix if one feeds the other, or if their lines touch.
fn groups<'a>(members: &'a [Member<'a>]) -> BTreeMap<usize, Vec<&'a Member<'a>>> {
    let mut parents: Vec<usize> = (0..members.len()).collect();
    let mut join = |a: usize, b: usize| {
        let a = root(&mut parents, a);
        let b = root(&mut parents, b);
        parents[a.max(b)] = a.min(b);
    };
    let by_site: HashMap<SiteIndex, usize> =
        members.iter().enumerate().map(|(at, member)| (member.site.index, at)).collect();
    let mut by_line = HashMap::default();
    for (at, member) in members.iter().enumerate() {
        let feeders = member.site.upstream().filter_map(|site| by_site.get(&site).copied());
        feeders.filter(|&other| members[other].fix == member.fix).for_each(|other| join(at, other));
        let Location { file, line, .. } = member.location;
        for line in [line, line.saturating_add(1)] {
            // These fixes are made where the callers stand, whatever lines they run.
            let is_callers = matches!(member.fix.1, Fix::Share(_) | Fix::Deliberate);
            let line = (!is_callers).then_some((file, line));
            join(at, *by_line.entry((member.fix, line)).or_insert(at));
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (at, member) in members.iter().enumerate() {
        groups.entry(root(&mut parents, at)).or_default().push(member);
    }
    groups
}

/// Finds a member's group in a union-find forest.
fn root(parents: &mut [usize], mut member: usize) -> usize {
    while parents[member] != member {
        parents[member] = parents[parents[member]];
        member = parents[member];
    }
    member
}

struct Context<'a> {
    sites: &'a [SiteState],
    sites_in_call: HashMap<StackId, usize>,
    definitions: &'a Definitions,
    scale: &'a Scale,
}

impl Context<'_> {
    fn member<'m>(
        &self,
        site: &'m SiteState,
        mut verdict: Verdict,
        caller: Option<Frame>,
    ) -> Member<'m> {
        if let (Some(caller), Cause::Invariant(level) | Cause::SeldomChanges(level)) =
            (caller, verdict.cause)
        {
            // A loop inside the call is the other callers' too, so the call cannot leave it.
            let mut around = self.definitions.frames(Some(caller.id));
            if !around.any(|frame| frame.caller == level.caller) {
                verdict.cause = Cause::Unplaced;
            }
        }
        Member {
            site,
            location: caller.map_or(site.location, |frame| frame.location),
            call: caller.map_or(site.own_stack, |frame| frame.id),
            fix: (verdict.repeat, self.fix(site, verdict.cause)),
            activity: site.tally(self.scale.part).activity,
            cost: site.cost(self.scale.part, verdict.repeat),
            verdict,
        }
    }

    /// Counts the sites, redundant or not, under each call that a member is reported at.
    fn count_sites_in_calls(&mut self, members: &[Member<'_>]) {
        let callers = members.iter().filter(|member| member.call != member.site.own_stack);
        let callers: HashSet<_> = callers.map(|member| member.call).collect();
        for site in self.sites.iter().filter(|site| site.tally(self.scale.part).calls > 0) {
            *self.sites_in_call.entry(site.own_stack).or_default() += 1;
            if !callers.is_empty() {
                let outer = self.definitions.own_frames(Some(site.own_stack)).skip(1);
                for frame in outer.filter(|frame| callers.contains(&frame.id)) {
                    *self.sites_in_call.entry(frame.id).or_default() += 1;
                }
            }
        }
    }

    fn fix(&self, site: &SiteState, cause: Cause) -> Fix {
        match cause {
            Cause::Invariant(level) => Fix::Hoist(level.file, level.found.number),
            Cause::SeldomChanges(level) => Fix::KeepUntilChanged(level.file, level.found.number),
            Cause::ComputedBy(first) => {
                Fix::Share(self.parting(&self.sites[first], site).map(|at| (at.file, at.line)))
            }
            Cause::Unplaced => Fix::Keep,
            Cause::Deliberate => Fix::Deliberate,
        }
    }

    /// The outermost frames in which the paths to two sites differ.
    fn parting(&self, first: &SiteState, second: &SiteState) -> [Location; 2] {
        let path = |site: &SiteState| {
            let frames = self.definitions.own_frames(Some(site.stack));
            frames.map(|frame| frame.location).collect::<Vec<_>>().into_iter().rev()
        };
        let differing = path(first).zip(path(second)).find(|(a, b)| a != b);
        differing.map_or([first.location, second.location], Into::into)
    }

    fn finding<'m>(&self, mut group: Vec<&'m Member<'m>>, builder: &FindingBuilder<'_>) -> Finding {
        let Scale { pid, capabilities, period, duration_ns, .. } = *self.scale;
        let definitions = self.definitions;
        let mut whole = Cost::default();
        group.iter().for_each(|member| whole.add(member.cost));
        let costs = ByActivity::from_iter(group.iter().map(|it| (it.activity, it.cost)));
        let (activity, cost) = costs.worst(|activity| self.steps(activity));
        let reads = self.reads(&group);
        let (sites, head) = self.lines(&mut group, activity);
        let per_step = |total: u64| total as f64 / self.steps(activity) as f64;

        let step_ops = self.scale.steps.get(&activity).map_or(0, |it| it.figures.working_ops);
        let is_derived_by =
            |way: &DerivedWeight| definitions.passes_through(head.site.stack, way.file());
        let derived_weight = DerivedWeight::ALL.into_iter().find(is_derived_by);
        let is_a_deep_copy = definitions.passes_through(head.site.stack, layers::DEEP_COPY);
        // An imported line may stand for a whole function, and so for several calls.
        // With no column, as from Python 3.10, two like calls on one line are one site.
        let may_be_several_calls = capabilities.contains(Capabilities::IMPORTED)
            || head.location.column == 0 && matches!(head.verdict.cause, Cause::Unplaced);
        let is_part_of_a_call =
            !may_be_several_calls && !is_a_deep_copy && self.is_part_of_a_call(&group, head);
        // With no column, the other work may be the rest of the user's line.
        let is_inside_the_framework = is_part_of_a_call
            && head.location.column > 0
            && derived_weight.is_none()
            && group.iter().all(|it| definitions.is_inside_framework(Some(it.site.stack)))
            && head.call == head.site.own_stack;
        let details = Repetition {
            lineage_is_proof: capabilities.contains(Capabilities::EVERY_WRITE),
            is_whole_step: cost.ops * 10 >= step_ops * 9 && sites.len() > 1,
            is_part_of_a_call,
            derived_weight,
            is_a_deep_copy,
            follows_the_step_before: head.site.repeats_the_step_before,
            is_a_whole_call: self.is_a_whole_call(&group, head),
            reads_shared_memory: group.iter().any(|member| member.site.doubtful),
        };
        let mut evidence = Evidence::new(head.site.repeated.count, details);
        evidence.confirmed_steps = head.site.confirmed.count.min(evidence.steps);

        let (remedy, the_loop) = self.remedy(&group, head, &sites);
        let stack = definitions.own_places(head.call);
        let mut finding = Finding {
            remedy,
            the_loop,
            activity,
            activities: costs.activities(),
            period,
            user_sites: definitions.user_places(group.iter().map(|member| member.call)),
            scope: head.site.scope.map(|scope| definitions.name(scope)),
            share: (whole.total_ns() as f64 / duration_ns.max(1) as f64).min(1.0),
            paid_ns: per_step(cost.paid_ns),
            absorbed_ns: per_step(cost.absorbed_ns),
            includes_backward: cost.includes_backward,
            redundant_ops: per_step(cost.ops),
            redundant_bytes: per_step(cost.bytes),
            kept_bytes: self.kept_bytes(&group),
            reads,
            is_inside_the_framework,
            is_in_input: head.site.phase == Phase::Input,
            ..Finding::new(head.verdict.repeat.rule(), evidence, sites, stack, pid, capabilities)
        };
        builder.set_ops(&mut finding, group.iter().map(|member| member.site.key()));
        finding
    }

    fn steps(&self, activity: Option<ActivityId>) -> u64 {
        self.scale.steps.get(&activity).map_or(1, |each| each.steps.max(1))
    }

    /// How many results of the costliest op have to be kept.
    fn results(&self, group: &[&Member<'_>], head: &Member<'_>) -> f64 {
        let key = |it: &Member<'_>| (it.location, it.site.location, it.site.op, it.activity);
        let alike = group.iter().filter(|member| key(member) == key(head));
        alike.map(|member| self.results_to_keep(member)).sum()
    }

    fn results_to_keep(&self, Member { site, verdict, .. }: &Member<'_>) -> f64 {
        let tally = site.tally(self.scale.part);
        let per_step = |count: u64| count as f64 / tally.intervals.max(1) as f64;
        match (verdict.repeat, verdict.cause) {
            (_, Cause::ComputedBy(_)) => per_step(tally.of_other_sites),
            (Repeat::WithinStep, Cause::SeldomChanges(_)) => 1.0,
            (Repeat::WithinStep, Cause::Invariant(level)) if tally.of_other_sites == 0 => {
                let passes =
                    site.levels.iter().zip(&site.within.0).find(|(each, _)| each.is(&level));
                passes.map_or(1.0, |(_, passes)| passes.results_per_entry().max(1.0))
            }
            _ => per_step(tally.calls - tally.within.ops),
        }
    }

    /// Whether the call at the first site also does work that is not redundant.
    fn is_part_of_a_call(&self, group: &[&Member<'_>], head: &Member<'_>) -> bool {
        let call = head.call;
        let is_inside = |member: &&&Member<'_>| {
            let mut frames = self.definitions.own_frames(Some(member.site.own_stack));
            frames.any(|frame| frame.id == call)
        };
        let redundant = group.iter().filter(is_inside).count();
        head.site.stack != call && self.sites_in_call.get(&call).is_some_and(|&all| all > redundant)
    }

    fn is_a_whole_call(&self, group: &[&Member<'_>], head: &Member<'_>) -> bool {
        let Cause::Invariant(level) = head.verdict.cause else { return false };
        let mut frames = self.definitions.frames(Some(head.site.stack));
        let Some(call) = frames.find(|frame| frame.caller == level.caller) else { return false };
        let members: HashSet<_> = group.iter().map(|member| member.site.index).collect();
        let is_under_it = |site: &SiteState| {
            let frames = self.definitions.frames(Some(site.stack));
            frames.take_while(|frame| frame.id >= call.id).any(|frame| frame.id == call.id)
        };
        // Ops on single numbers are never repeats, and change nothing.
        let others =
            self.sites.iter().filter(|site| !members.contains(&site.index) && site.has_new_values);
        !others.filter(|site| site.tally(self.scale.part).calls > 0).any(|site| {
            let tally = site.tally(self.scale.part);
            is_under_it(site) && tally.bytes > 8 * tally.calls
        })
    }

    /// The remedy for a group, and the loop that it is about.
    fn remedy(
        &self,
        group: &[&Member<'_>],
        head: &Member<'_>,
        sites: &[Site],
    ) -> (Remedy, Option<Place>) {
        match head.verdict.cause {
            Cause::Invariant(level) => {
                let the_loop = self.definitions.loop_place(&level);
                let distinct_results = self.results(group, head).round() as u64;
                let needs_new_name = rebinding::is_rebound_in(&the_loop, sites);
                (Remedy::Hoist { distinct_results, needs_new_name }, Some(the_loop))
            }
            Cause::SeldomChanges(level) => {
                (Remedy::KeepUntilChanged, Some(self.definitions.loop_place(&level)))
            }
            Cause::ComputedBy(first) => {
                let parting = self.parting(&self.sites[first], head.site);
                let [first, second] = parting.map(|at| self.definitions.place(&at));
                (Remedy::Share { first, second }, None)
            }
            Cause::Unplaced => (Remedy::Keep, None),
            Cause::Deliberate => (Remedy::Deliberate, None),
        }
    }

    /// The group's lines, the costliest first, and the costliest member on that first line. A line's
    /// counts are those of one activity: `worst`, if it runs there.
    fn lines<'m>(
        &self,
        group: &mut [&'m Member<'m>],
        worst: Option<ActivityId>,
    ) -> (Vec<Site>, &'m Member<'m>) {
        let line = |member: &Member<'_>| (member.location.file, member.location.line);
        let time = |members: &[&Member<'_>]| -> u128 {
            members.iter().map(|member| u128::from(member.cost.total_ns())).sum()
        };
        group.sort_by_key(|member| (line(member), member.site.op, Reverse(member.cost.total_ns())));
        let mut lines: Vec<_> = group.chunk_by(|a, b| line(a) == line(b)).collect();
        lines.sort_by_key(|members| Reverse(time(members)));
        let costliest_op = |all: &[&'m Member<'m>]| {
            let activity = all.iter().find(|it| it.activity == worst).unwrap_or(&all[0]).activity;
            let own: Vec<_> = all.iter().copied().filter(|it| it.activity == activity).collect();
            let ops = own.chunk_by(|a, b| a.site.op == b.site.op);
            ops.max_by_key(|members| time(members)).unwrap_or(&own).to_vec()
        };
        let sites = lines.iter().map(|all| self.site(all, &costliest_op(all))).collect();
        (sites, costliest_op(lines[0])[0])
    }

    /// Sums up `all` the members on one line, of which `costliest` are one op by different paths.
    fn site(&self, all: &[&Member<'_>], costliest: &[&Member<'_>]) -> Site {
        let tally = |member: &Member<'_>| *member.site.tally(self.scale.part);
        let beside = all.iter().filter(|member| member.activity == costliest[0].activity);
        let steps = beside.map(|member| tally(member).intervals).max().unwrap_or(1).max(1);
        let per_step = |members: &[&Member<'_>], count: &dyn Fn(&Member<'_>) -> u64| {
            members.iter().map(|member| count(member)).sum::<u64>() as f64 / steps as f64
        };
        Site {
            place: self.definitions.place(&costliest[0].location),
            op: Some(self.definitions.op(costliest[0].site.op).into()),
            calls: per_step(costliest, &|member| tally(member).calls),
            redundant: per_step(costliest, &|member| member.cost.ops),
            max_redundant_ops: all
                .iter()
                .map(|member| member.site.max_redundant_ops(self.scale.part, member.verdict.repeat))
                .sum(),
        }
    }

    /// The size of the results that the remedy keeps: those of the members that feed no other.
    fn kept_bytes(&self, group: &[&Member<'_>]) -> f64 {
        let inner: HashSet<_> = group.iter().flat_map(|member| member.site.upstream()).collect();
        let last = group.iter().filter(|member| !inner.contains(&member.site.index));
        last.map(|member| {
            let tally = member.site.tally(self.scale.part);
            tally.bytes as f64 / tally.calls.max(1) as f64 * self.results_to_keep(member)
        })
        .sum()
    }

    /// What the group reads from outside itself.
    fn reads(&self, group: &[&Member<'_>]) -> Vec<Read> {
        let own: HashSet<_> = group.iter().map(|member| member.site.index).collect();
        let mut distinct = Vec::new();
        for (source, tensor) in group.iter().flat_map(|member| &member.site.reads) {
            let inside = matches!(source, Source::Site(site) if own.contains(site));
            let read = (*source, tensor.text.clone());
            if !inside
                && tensor.elements > 1
                && distinct.len() < MAX_READS
                && !distinct.contains(&read)
            {
                distinct.push(read);
            }
        }
        let origin = |source| match source {
            Source::Site(site) => Origin::Line(self.definitions.place(&self.sites[site].location)),
            Source::Optimizer => Origin::Optimizer,
            Source::Earlier => Origin::Earlier,
        };
        distinct
            .into_iter()
            .map(|(source, tensor)| Read { tensor, origin: origin(source) })
            .collect()
    }
}
