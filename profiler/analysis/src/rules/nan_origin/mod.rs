//! The rule `nan-origin`: the first NaN that the program does not replace.
//!
//! The watched process says why each result is not finite. This follows those results from op to
//! op: backwards to the infinity that caused a NaN, and forwards to see whether the NaN is used.

mod advice;
mod origin;
mod unwatched;

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use dltop_frameworks::ops;
use dltop_trace::{
    Capabilities, Cause, GenerationalMap, NameId, OpFlags, OpId, Phase, Role, Slot, Statistics,
};

pub use origin::{FlawedOp, NanOrigin, TensorStatistics};

use super::{
    Category, Detector, FindingBuilder, Lifetime, Needs, Page, ProcessView, Rule, Scale, Spec,
};
use crate::definitions::Definitions;
use crate::resolve::{Context, Event, ResolvedOp};
use crate::timeline::Part;
use crate::{Evidence, Finding, OpSpan, Site};

const RULE: Rule = Rule(&Spec {
    category: Category::Fault,
    needs: Needs::STATISTICS,
    needs_of_imports: Some(Capabilities::empty()),
    subject: "NaN",
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "nan-origin",
    about: "An op makes a NaN, or one comes in with the data.",
    needs: "`--watch nan`, for the op",
    fires: "The run was recorded with `--watch nan`, and an op's result has a NaN that its inputs \
            did not. A backward op is shown at its forward line. If an infinity led to it, the ops \
            back to the first overflow are shown too. Only a process's first such NaN is a finding. \
            Without that option, the first loss or gradient that is not finite is, with its step and layer.",
    quiet: "Infinities alone, such as a mask's. What is left over in memory from `empty`. A \
            backward pass that overflows under a gradient scaler. A NaN that `where`, `nan_to_num`, \
            `masked_fill` or the like replaces before it goes anywhere else, and one in the data \
            that nothing computes with.",
    saving: "None: it is a fault and not waste, so it ranks first, and fails a check that names no \
             threshold.",
    before: "probabilities = scores.exp() / scores.exp().sum(-1, keepdim=True)",
    after: "probabilities = scores.softmax(-1)",
};

/// The maximum number of results that are remembered from one step.
const MAX_RESULTS: usize = 1 << 16;
const MAX_LIVE_SOURCES: usize = 64;
/// How many of a chain's latest ops are kept, besides its first.
const MAX_LATEST_OPS: usize = 6;

/// The ops that an infinity has passed through.
#[derive(Clone)]
struct InfChain {
    /// Its first op, and its latest ops.
    ops: Vec<Arc<FlawedOp>>,
    length: u64,
}

/// Where a NaN began.
struct Source {
    op: Arc<FlawedOp>,
    chain: Option<InfChain>,
}

/// Memory that may hold a NaN.
#[derive(Clone)]
struct Tainted {
    source: Arc<Source>,
    /// The first op that computed it, or with it.
    first_use: Option<Arc<FlawedOp>>,
    /// Whether an op has computed with the NaN, and none has passed it on or replaced it since.
    is_live: bool,
}

/// The live results that have their NaN from one source.
#[derive(Clone)]
struct Live {
    first: Tainted,
    count: u64,
}

#[derive(Clone)]
pub(super) struct NanOrigins {
    is_watched: bool,
    forward_names: GenerationalMap<OpId, NameId>,
    nans: GenerationalMap<OpId, Tainted>,
    infs: GenerationalMap<OpId, InfChain>,
    /// By the source's op.
    live: BTreeMap<OpId, Live>,
    last_op: OpId,
    /// The last op before the step under way.
    before_step: OpId,
    revisions: Revisions,
}

/// Only the latest revisions of steps are kept.
const MAX_REVISIONS: usize = 256;

/// The revisions of steps that came after some ops had noted theirs: each range of ops, with the
/// step that it has proved to be in.
#[derive(Clone, Default)]
struct Revisions(VecDeque<(RangeInclusive<OpId>, Option<u64>)>);

impl Revisions {
    fn add(&mut self, after: OpId, last: OpId, step: Option<u64>) {
        self.0.truncate(MAX_REVISIONS - 1);
        self.0.push_front((OpId(after.0.saturating_add(1))..=last, step));
    }

    fn with_final_step(&self, op: &FlawedOp) -> FlawedOp {
        let revised = self.0.iter().find(|(ops, _)| ops.contains(&op.id));
        FlawedOp { step: revised.map_or(op.step, |&(_, step)| step), ..op.clone() }
    }
}

impl Default for NanOrigins {
    fn default() -> Self {
        Self {
            is_watched: false,
            forward_names: GenerationalMap::new(MAX_RESULTS),
            nans: GenerationalMap::new(MAX_RESULTS),
            infs: GenerationalMap::new(MAX_RESULTS),
            live: BTreeMap::new(),
            last_op: OpId::default(),
            before_step: OpId::default(),
            revisions: Revisions::default(),
        }
    }
}

impl Detector for NanOrigins {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Op(op) => {
                self.last_op = op.id;
                self.is_watched |= op.measured.is_some();
                if self.is_watched && !op.is_view() {
                    self.op(op, context.step, &context.definitions);
                }
            }
            Event::StepBegan(_) => {
                self.before_step = self.last_op;
                self.forward_names.age();
            }
            Event::StepsWithdrawn | Event::StepsJoined(_) => {
                if let Event::StepsWithdrawn = event {
                    self.revisions.add(OpId(0), self.last_op, None);
                }
                self.revisions.add(self.before_step, self.last_op, context.step);
            }
            _ => {}
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let earliest = self.live.values().next();
        let origin = earliest.and_then(|live| finding(&live.first, &self.revisions, builder));
        Vec::from_iter(origin.or_else(|| unwatched::finding(builder)))
    }

    /// A NaN spreads from process to process. Those that only received it lose their findings, if
    /// another process shows where it began.
    fn check_run(processes: &mut [ProcessView<'_, ()>]) {
        let mut findings = processes.iter().flat_map(|it| &it.summary.findings);
        if findings.any(|it| it.nan_origin().is_some()) {
            for ProcessView { summary, .. } in processes.iter_mut() {
                summary.findings.retain(|it| it.rule != RULE || it.nan_origin().is_some());
            }
        }
        let nans = || {
            processes.iter().flat_map(|ProcessView { summary, .. }| {
                let origins = summary.findings.iter().filter_map(Finding::nan_origin);
                origins.map(|origin| (summary.role, origin.cause))
            })
        };
        // A NaN that a worker has made reaches its parent as data.
        let began_in_a_worker = nans().any(|(role, _)| role.is_worker());
        let was_received = |role: Role, cause| {
            cause == Cause::Unseen || cause == Cause::Data && began_in_a_worker && !role.is_worker()
        };
        if nans().all(|(role, cause)| was_received(role, cause)) {
            return;
        }
        for ProcessView { summary, .. } in processes {
            let role = summary.role;
            summary.findings.retain(|finding| {
                finding.nan_origin().is_none_or(|origin| !was_received(role, origin.cause))
            });
        }
    }
}

fn finding(
    tainted: &Tainted,
    revisions: &Revisions,
    builder: &FindingBuilder<'_>,
) -> Option<Finding> {
    let Source { op, chain } = &*tainted.source;
    let copy = |op: &Arc<FlawedOp>| revisions.with_final_step(op);
    let origin = NanOrigin {
        cause: op.nan,
        op: copy(op),
        chain: chain.iter().flat_map(|chain| &chain.ops).map(copy).collect(),
        chain_length: chain.as_ref().map_or(0, |chain| chain.length),
        first_use: tainted.first_use.as_ref().map(copy),
    };
    let site = |op: &FlawedOp| {
        Some(Site { redundant: 0.0, ..Site::of_cause(op.place()?.clone(), &op.name) })
    };
    let first = site(op)?;
    let first_use = origin.first_use.as_ref().and_then(site);
    let spans = vec![OpSpan { place: first.place.clone(), op: op.name.clone() }];
    let second = first_use.filter(|site| !site.place.same_line(&first.place));
    let sites = [first].into_iter().chain(second).collect();
    let Scale { pid, capabilities, .. } = *builder.scale;
    Some(Finding {
        spans,
        scope: op.scope.clone(),
        includes_backward: op.is_backward,
        ..Finding::new(RULE, Evidence::new(1, origin), sites, op.stack.clone(), pid, capabilities)
    })
}

impl NanOrigins {
    fn op(&mut self, op: &ResolvedOp, step: Option<u64>, definitions: &Definitions) {
        if op.phase != Phase::Backward {
            self.forward_names.insert(op.id, op.name);
        }
        let measured = op.measured.as_deref();
        let has_nan = measured.is_some_and(|it| it.nan != Cause::Absent);
        let name = definitions.op(op.name);
        self.follow_inputs(op, name, has_nan);
        let Some(measured) = measured.filter(|it| has_nan || it.inf != Cause::Absent) else {
            return;
        };

        let forward = op.forward.and_then(|id| self.forward_names.get(id).copied());
        // Some backward ops have no forward op, and so no stack.
        let stack = op.stack.or(op.backward_call);
        let at = Arc::new(FlawedOp::new(op, measured, step, stack, forward, definitions));
        let inputs_with = |count: fn(&Statistics) -> u64| -> Vec<OpId> {
            let has = |at| measured.of(Slot::Input(at)).is_some_and(|input| count(input) > 0);
            op.inputs
                .iter()
                .zip(0..)
                .filter(|&(_, at)| has(at))
                .map(|(it, _)| it.producer)
                .collect()
        };
        let chains =
            inputs_with(Statistics::infs).into_iter().filter_map(|id| self.infs.get(id).cloned());
        // An overflow explains more than a mask beside it.
        let chain = chains.min_by_key(|chain| (!chain.ops[0].inf.is_computed(), chain.ops[0].id));
        if measured.inf != Cause::Absent {
            self.infs.insert(op.id, InfChain::extended(chain.clone(), at.clone()));
        }
        let nan_inputs = inputs_with(|input| input.nans);
        let tainted = if measured.begins_nan() {
            let source = Arc::new(Source { op: at.clone(), chain });
            let tainted = Tainted { source, first_use: None, is_live: false };
            nan_inputs.iter().for_each(|&input| self.nans.insert(input, tainted.clone()));
            Some(tainted)
        } else {
            let read = nan_inputs.iter().filter_map(|&input| self.nans.get(input).cloned());
            let first = read.min_by_key(|each| each.source.op.id);
            if measured.nan == Cause::Passed { first } else { None }
        };
        if let Some(Tainted { source, first_use, .. }) = tainted {
            let computes = measured.nan.is_computed() || !ops::only_moves_values(name);
            let first_use = first_use.or(computes.then_some(at));
            let tainted = Tainted { source, is_live: first_use.is_some(), first_use };
            self.count(&tainted);
            nan_inputs.into_iter().for_each(|input| self.clear_taint(input));
            self.nans.insert(op.id, tainted);
        }
    }

    /// Follows the NaNs and infinities in an op's inputs. One may survive a write that does not
    /// show it, because the op wrote only a part of that memory.
    fn follow_inputs(&mut self, op: &ResolvedOp, name: &str, has_nan: bool) {
        for input in &op.inputs {
            let is_written = input.is_written();
            if let Some(chain) = self.infs.get(input.producer).cloned()
                && is_written
            {
                self.infs.insert(op.id, chain);
            }
            let Some(tainted) = self.nans.get(input.producer).cloned() else { continue };
            if op.flags.contains(OpFlags::HOST_READ) && tainted.is_live {
                // The program has read it as a number, which no later op can replace.
                self.count(&tainted);
            } else if !has_nan && ops::replaces_nans(name) {
                self.clear_taint(input.producer);
            } else if !has_nan && is_written {
                self.nans.remove(input.producer);
                self.nans.insert(op.id, tainted);
            }
        }
    }

    fn count(&mut self, tainted: &Tainted) {
        if tainted.is_live {
            let new = || Live { first: tainted.clone(), count: 0 };
            self.live.entry(tainted.source.op.id).or_insert_with(new).count += 1;
        }
        if self.live.len() > MAX_LIVE_SOURCES {
            self.live.pop_last();
        }
    }

    /// An op's result has been passed on or replaced, so it is no longer live.
    fn clear_taint(&mut self, producer: OpId) {
        let Some(tainted) = self.nans.get(producer).filter(|it| it.is_live) else { return };
        tainted.is_live = false;
        let id = tainted.source.op.id;
        match self.live.get_mut(&id) {
            Some(live) if live.count > 1 => live.count -= 1,
            _ => _ = self.live.remove(&id),
        }
    }
}

impl InfChain {
    fn extended(earlier: Option<Self>, op: Arc<FlawedOp>) -> Self {
        let mut chain = earlier.unwrap_or(Self { ops: Vec::new(), length: 0 });
        if chain.ops.len() > MAX_LATEST_OPS {
            chain.ops.remove(1);
        }
        chain.ops.push(op);
        chain.length += 1;
        chain
    }
}
