//! What one process has loaded, at which stacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{Load, LoadCause, NameId, Owner, Phase, StackId};

use super::{MAX_RESOURCES, MIN_RUN};
use crate::Place;
use crate::definitions::Definitions;
use crate::graph::typical::Window;
use crate::rules::tally;
use crate::timeline::Part;

/// The loads of one file at one stack.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub version: u64,
    pub has_changed: bool,
    pub loads: u64,
    /// The loads of the earlier workers that are counted with this one. The times include theirs.
    pub folded_loads: u64,
    /// The loads that came straight after one of the same file.
    pub in_a_row: u64,
    pub duration_ns: u64,
    /// The part of that which fell in steps after the warm-up.
    pub measured_ns: u64,
    pub bytes: u64,
    /// The loads that the runtime saved by sharing one copy.
    pub shared: u64,
    /// The time that those would have taken.
    pub shared_ns: u64,
    pub is_resource: bool,
    pub is_unused: bool,
    latest: Window,
}

#[derive(Clone, Default)]
struct AtStack {
    by_resource: BTreeMap<NameId, Tally>,
    last: Option<NameId>,
    is_in_a_step: bool,
    is_in_input: bool,
    the_loop: Option<Place>,
}

/// The loads of one process.
#[derive(Clone, Default)]
pub(super) struct Loads(BTreeMap<StackId, AtStack>);

/// What one process loaded at one stack, in terms that hold in any other.
#[derive(Clone)]
pub(crate) struct Loaded {
    pub(super) stack: Vec<Place>,
    pub(super) the_loop: Option<Place>,
    pub(super) is_in_a_step: bool,
    pub(super) is_in_input: bool,
    pub(super) files: Vec<(Arc<str>, Tally)>,
    /// Whether it goes through many files. `files` then has only those that it read in a row.
    pub(super) reads_samples: bool,
}

impl Loaded {
    /// The user's line and its caller. A forked worker's outer frames are its parent's, which differ
    /// by epoch.
    pub(super) fn path(&self) -> Vec<(&Arc<str>, u32)> {
        let own = self.stack.iter().rev().position(|at| at.owner == Owner::User).unwrap_or(0);
        self.stack.iter().rev().skip(own).take(2).map(|at| (&at.file, at.line)).collect()
    }

    /// Counts an earlier worker's loads of the same files, if they were made on the same path.
    pub(super) fn absorb(&mut self, earlier: &Self) -> bool {
        let shares_a_file = |(file, _): &(_, _)| self.files.iter().any(|(own, _)| own == file);
        if self.path() != earlier.path() || !earlier.files.iter().any(shares_a_file) {
            return false;
        }
        self.reads_samples |= earlier.reads_samples;
        for (file, own) in &mut self.files {
            let Some((_, more)) = earlier.files.iter().find(|(other, _)| other == file) else {
                continue;
            };
            own.has_changed |= more.has_changed || more.loads > 0 && more.version != own.version;
            own.folded_loads += more.loads + more.folded_loads;
            own.duration_ns = own.duration_ns.saturating_add(more.duration_ns);
            own.shared += more.shared;
            own.shared_ns = own.shared_ns.saturating_add(more.shared_ns);
        }
        true
    }
}

impl Loads {
    pub fn add(&mut self, load: &Load, part: Part, definitions: &Definitions) {
        let Some(stack) = load.stack else { return };
        let Some(at) = tally::entry(&mut self.0, stack) else { return };
        if at.last.is_none() {
            at.the_loop =
                definitions.levels(stack).first().map(|level| definitions.loop_place(level));
        }
        at.is_in_a_step = part != Part::OutsideSteps;
        at.is_in_input = load.phase == Phase::Input;
        let follows_itself = at.last.replace(load.resource) == Some(load.resource);
        let Some(tally) = tally::entry(&mut at.by_resource, load.resource) else { return };
        tally.is_resource = load.cause != LoadCause::Read;
        if load.cause == LoadCause::Shared {
            tally.shared += 1;
            tally.shared_ns = tally.shared_ns.saturating_add(load.duration_ns);
            return;
        }
        tally.has_changed |= tally.loads > 0 && tally.version != load.version;
        tally.version = load.version;
        tally.bytes = load.bytes;
        tally.is_unused = load.cause == LoadCause::WarmUp;
        tally.loads += 1;
        let duration_ns = tally.latest.add(load.duration_ns);
        if part == Part::LaterSteps {
            tally.measured_ns = tally.measured_ns.saturating_add(duration_ns);
        }
        tally.in_a_row += u64::from(follows_itself);
        tally.duration_ns = tally.duration_ns.saturating_add(duration_ns);
    }

    pub fn used(&mut self, resource: NameId) {
        let tallies = self.0.values_mut().filter_map(|at| at.by_resource.get_mut(&resource));
        tallies.for_each(|tally| tally.is_unused = false);
    }

    pub fn list(&self, definitions: &Definitions) -> Vec<Loaded> {
        let describe = |(&stack, at): (&StackId, &AtStack)| {
            let reads_samples = at.by_resource.len() > MAX_RESOURCES;
            let files = at
                .by_resource
                .iter()
                .filter(|(_, tally)| !reads_samples || tally.in_a_row >= MIN_RUN);
            Loaded {
                stack: definitions.own_places(stack),
                the_loop: at.the_loop.clone(),
                is_in_a_step: at.is_in_a_step,
                is_in_input: at.is_in_input,
                files: files.map(|(&name, &tally)| (definitions.name(name), tally)).collect(),
                reads_samples,
            }
        };
        self.0.iter().map(describe).filter(|loaded| !loaded.stack.is_empty()).collect()
    }
}
