//! The rule `nan-origin`: the first NaN that the program does not get rid of.
//!
//! The watched process says why each result is not finite. This follows those results from op to
//! op: back, to the infinity that a NaN came of, and on, to see whether it goes anywhere.

mod advice;
mod origin;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{
    Cause, NameId, OpFlags, OpId, Phase, Recent, Role, Slot, Statistics, TensorFlags,
};

pub use origin::{FlawedOp, NanOrigin};

use super::Page;
use crate::definitions::Definitions;
use crate::resolve::{Context, Event, ResolvedOp};
use crate::{Finding, ProcessSummary};

pub(super) const PAGE: Page = Page {
    name: "nan-origin",
    about: "An op makes a NaN, or one comes in with the data.",
    fires: "The run was recorded with `--watch nan`, and an op's result has a NaN that its inputs \
            did not. A backward op is shown at its forward line. If an infinity led to it, the ops \
            back to the first overflow are shown too. Only a process's first such NaN is a finding.",
    quiet: "Infinities alone, such as a mask's. What is left over in memory from `empty`. A \
            backward pass that overflows under a gradient scaler. A NaN that `where`, `nan_to_num`, \
            `masked_fill` or the like replaces before it goes anywhere else, and one in the data \
            that nothing computes with.",
    saving: "None: it is a fault and not waste, so it ranks first, and fails a check that names no \
             threshold.",
    before: "probabilities = scores.exp() / scores.exp().sum(-1, keepdim=True)",
    after: "probabilities = scores.softmax(-1)",
};

const REMEMBERED: usize = 1 << 16;
const MOST_LIVE: usize = 64;
/// The ops of a chain that are kept after its first.
const LATEST_LINKS: usize = 6;

/// Ops that are there to take a NaN out, and those of the backward pass that mask a gradient.
const CLEANSING: &str = "where choose_between nan_to_num masked_fill index index_put nansum \
    nanmean nanmedian nanquantile fmax fmin threshold_backward hardtanh_backward relu_backward";
/// Ops that only move values.
const MOVING: &str = "to _to_copy type_as clone copy contiguous reshape flatten cat concat stack \
    pad repeat index index_select gather embedding pin_memory fill full full_like new_full \
    masked_fill index_put where choose_between assign assign_at from_slice trainable";

/// The ops by which an infinity has come.
#[derive(Clone)]
struct Trail {
    /// Its first op, and the latest.
    ops: Vec<Arc<FlawedOp>>,
    length: u64,
}

struct Source {
    at: Arc<FlawedOp>,
    trail: Option<Trail>,
}

/// Memory that may hold a NaN.
#[derive(Clone)]
struct Tainted {
    source: Arc<Source>,
    /// The first op that computed it, or with it.
    spread_at: Option<Arc<FlawedOp>>,
    /// Whether it has spread, and has been neither passed on nor replaced since.
    is_live: bool,
}

pub(crate) struct NanOrigins {
    pub is_watched: bool,
    forward_names: Recent<OpId, NameId>,
    nans: Recent<OpId, Tainted>,
    infs: Recent<OpId, Trail>,
    /// By a source's op: one of its live results, and how many there are.
    live: BTreeMap<OpId, (Tainted, u64)>,
}

impl Default for NanOrigins {
    fn default() -> Self {
        Self {
            is_watched: false,
            forward_names: Recent::new(REMEMBERED),
            nans: Recent::new(REMEMBERED),
            infs: Recent::new(REMEMBERED),
            live: BTreeMap::new(),
        }
    }
}

impl NanOrigins {
    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        match event {
            Event::Op(op) => {
                self.is_watched |= op.measured.is_some();
                if self.is_watched && !op.is_view() {
                    self.op(op, context.step, &context.definitions);
                }
            }
            Event::StepBegan(_) if self.is_watched => self.forward_names.age(),
            _ => {}
        }
    }

    pub fn finding(&self, pid: u32) -> Option<Finding> {
        let (Tainted { source, spread_at, .. }, _) = self.live.values().next()?;
        let trail = source.trail.as_ref();
        let chain = trail.iter().flat_map(|trail| &trail.ops).map(|op| (**op).clone()).collect();
        let chain_length = trail.map_or(0, |trail| trail.length);
        let origin = NanOrigin { op: (*source.at).clone(), chain, chain_length };
        advice::finding(origin, spread_at.as_deref(), pid)
    }

    fn op(&mut self, op: &ResolvedOp, step: Option<u64>, definitions: &Definitions) {
        if op.phase != Phase::Backward {
            self.forward_names.insert(op.id, op.name);
        }
        let measured = op.measured.as_deref();
        let has_nan = measured.as_ref().is_some_and(|it| it.nan != Cause::Absent);
        let name = definitions.op(op.name).trim_end_matches('_');
        self.follow_inputs(op, name, has_nan);
        let Some(measured) = measured.filter(|it| has_nan || it.inf != Cause::Absent) else {
            return;
        };

        let forward = op.forward.and_then(|id| self.forward_names.get(id).copied());
        // Some backward ops have no forward op, and so no stack.
        let stack = op.stack.or(op.backward_call);
        let at = Arc::new(FlawedOp::new(op, measured, step, (stack, forward), definitions));
        let with = |count: fn(&Statistics) -> u64| -> Vec<OpId> {
            let has = |at| measured.of(Slot::Input(at)).is_some_and(|input| count(input) > 0);
            op.inputs
                .iter()
                .zip(0..)
                .filter(|&(_, at)| has(at))
                .map(|(it, _)| it.producer)
                .collect()
        };
        let trails = with(Statistics::infs).into_iter().filter_map(|id| self.infs.get(id).cloned());
        // An overflow explains more than a mask beside it.
        let trail = trails.min_by_key(|trail| (!trail.ops[0].inf.is_computed(), trail.ops[0].id));
        if measured.inf != Cause::Absent {
            self.infs.insert(op.id, Trail::through(trail.clone(), at.clone()));
        }
        let readings = with(|input| input.nans);
        let tainted = if measured.begins_nan() {
            let source = Arc::new(Source { at: at.clone(), trail });
            let tainted = Tainted { source, spread_at: None, is_live: false };
            readings.iter().for_each(|&input| self.nans.insert(input, tainted.clone()));
            Some(tainted)
        } else {
            let read = readings.iter().filter_map(|&input| self.nans.get(input).cloned());
            let first = read.min_by_key(|each| each.source.at.id);
            first.filter(|_| measured.nan == Cause::Passed)
        };
        if let Some(Tainted { source, spread_at, .. }) = tainted {
            let computes = measured.nan.is_computed() || !is_among(name, MOVING);
            let spread_at = spread_at.or(computes.then_some(at));
            let tainted = Tainted { source, is_live: spread_at.is_some(), spread_at };
            self.count(&tainted);
            readings.into_iter().for_each(|input| self.settle(input));
            self.nans.insert(op.id, tainted);
        }
    }

    /// Follows what is in an op's inputs and need not be in its results: a write may be to a part.
    fn follow_inputs(&mut self, op: &ResolvedOp, name: &str, has_nan: bool) {
        for input in &op.inputs {
            let is_written = input.flags.contains(TensorFlags::WRITTEN);
            if let Some(trail) = self.infs.get(input.producer).filter(|_| is_written).cloned() {
                self.infs.insert(op.id, trail);
            }
            let Some(tainted) = self.nans.get(input.producer).cloned() else { continue };
            if op.flags.contains(OpFlags::HOST_READ) && tainted.is_live {
                // The program has it as a number, which no op takes back.
                self.count(&tainted);
            } else if !has_nan && is_among(name, CLEANSING) {
                self.settle(input.producer);
            } else if !has_nan && is_written {
                self.nans.remove(input.producer);
                self.nans.insert(op.id, tainted);
            }
        }
    }

    fn count(&mut self, tainted: &Tainted) {
        if tainted.is_live {
            self.live.entry(tainted.source.at.id).or_insert_with(|| (tainted.clone(), 0)).1 += 1;
        }
        if self.live.len() > MOST_LIVE {
            self.live.pop_last();
        }
    }

    /// What an op made has been passed on or replaced, so it no longer counts by itself.
    fn settle(&mut self, producer: OpId) {
        let Some(tainted) = self.nans.get(producer).filter(|it| it.is_live) else { return };
        tainted.is_live = false;
        let id = tainted.source.at.id;
        match self.live.get_mut(&id) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => _ = self.live.remove(&id),
        }
    }
}

impl Trail {
    fn through(earlier: Option<Self>, op: Arc<FlawedOp>) -> Self {
        let mut trail = earlier.unwrap_or(Self { ops: Vec::new(), length: 0 });
        if trail.ops.len() > LATEST_LINKS {
            trail.ops.remove(1);
        }
        trail.ops.push(op);
        trail.length += 1;
        trail
    }
}

/// A NaN spreads from rank to rank, so those that only received it add nothing to its origin.
pub(crate) fn drop_echoes(processes: &mut [ProcessSummary]) {
    let nans = || {
        processes.iter().flat_map(|process| {
            let causes = process.findings.iter().filter_map(|it| Some(it.nan.as_ref()?.op.nan));
            causes.map(|cause| (process.role, cause))
        })
    };
    // What a worker has made reaches its parent as data.
    let has_bad_batches = nans().any(|(role, _)| role.is_worker());
    let is_echo = |role: Role, cause| {
        cause == Cause::Unseen || cause == Cause::Data && has_bad_batches && !role.is_worker()
    };
    if nans().all(|(role, cause)| is_echo(role, cause)) {
        return;
    }
    for ProcessSummary { role, findings, .. } in processes {
        findings.retain(|it| it.nan.as_ref().is_none_or(|nan| !is_echo(*role, nan.op.nan)));
    }
}

fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|each| each == name)
}
