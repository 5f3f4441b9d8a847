//! Which line a repeat is reported at: its own, unless keeping its result there would break
//! another caller of that line.

use dltop_trace::{Frame, Location, NameId};
use foldhash::HashMap;

use super::Repeat;
use super::site::SiteState;
use super::verdict::{self, Cause, Verdict};
use crate::definitions::Definitions;
use crate::nesting::Level;
use crate::rules::Scale;
use crate::rules::callers::Callers;
use crate::timeline::Part;

/// A remedy, with all that decides which other callers of its op it would break.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Hoist {
    location: Location,
    op: NameId,
    repeat: Repeat,
    /// The file and the number of the loop to leave.
    the_loop: Option<(NameId, u32)>,
    has_new_values: bool,
}

pub(super) struct Blame<'a> {
    sites: &'a [SiteState],
    definitions: &'a Definitions,
    scale: &'a Scale,
    by_line: HashMap<(NameId, u32), Vec<&'a SiteState>>,
    broken_callers: HashMap<Hoist, Callers>,
}

impl<'a> Blame<'a> {
    pub fn new(sites: &'a [SiteState], definitions: &'a Definitions, scale: &'a Scale) -> Self {
        let mut by_line = HashMap::<_, Vec<_>>::default();
        for site in sites.iter().filter(|site| !site.deliberate) {
            by_line.entry((site.location.file, site.location.line)).or_default().push(site);
        }
        Self { sites, definitions, scale, by_line, broken_callers: HashMap::default() }
    }

    /// Whether the site's line also makes a result that this caller writes changing data into.
    /// The call cannot be hoisted then, and the line is needed as it is.
    pub fn feeds_a_written_result(&self, site: &SiteState) -> bool {
        let caller = |site: &SiteState| {
            self.definitions.own_frames(Some(site.stack)).next().map(|frame| frame.caller)
        };
        let is_needed = |other: &&SiteState| {
            other.is_written_by_a_caller
                && caller(other) == caller(site)
                && verdict::of(other, self.scale.part, self.sites).is_none()
        };
        let on_the_line = self.by_line.get(&(site.location.file, site.location.line));
        on_the_line.is_some_and(|sites| sites.iter().any(is_needed))
    }

    /// The call to report a repeat at, if it is not the site's own line.
    pub fn caller(&mut self, site: &SiteState, verdict: &Verdict) -> Option<Frame> {
        let the_loop = match verdict.cause {
            // These remedies are at the callers already.
            Cause::ComputedBy(_) | Cause::Deliberate => return None,
            Cause::Invariant(level) | Cause::SeldomChanges(level) => Some(loop_key(&level)),
            Cause::Unplaced => None,
        };
        let &SiteState { location, op, has_new_values, .. } = site;
        let hoist = Hoist { location, op, repeat: verdict.repeat, the_loop, has_new_values };
        let on_the_line = self.by_line.get(&(location.file, location.line))?;
        let callers = self.broken_callers.entry(hoist).or_insert_with(|| {
            // Callers that write into the line's result each need their own.
            let is_written = on_the_line.iter().any(|other| other.is_written_by_a_caller);
            let breaks = |other: &&&SiteState| is_written || hoist.breaks(other, self.sites);
            let stacks = on_the_line.iter().filter(breaks).map(|other| other.stack);
            Callers::new(stacks, self.definitions, self.scale.capabilities)
        });
        callers.parting_frame(site.stack, self.definitions)
    }
}

impl Hoist {
    /// Whether `other` runs the same op for results that the remedy would not keep.
    fn breaks(&self, other: &SiteState, sites: &[SiteState]) -> bool {
        let repeats_as_much = |part| {
            verdict::of(other, part, sites).is_some_and(|it| {
                it.repeat == Repeat::AcrossSteps
                    || self.repeat == Repeat::WithinStep
                        && !matches!(it.cause, Cause::ComputedBy(_))
            })
        };
        // A call before the loop, which computed what the repeats go on computing.
        let came_first = !self.has_new_values && other.ran.count == 1;
        let passes = other.levels.iter().zip(&other.within.0);
        let mut passes = passes.filter(|(level, _)| Some(loop_key(level)) == self.the_loop);
        let is_steady_in_the_loop = self.repeat == Repeat::WithinStep
            && passes.any(|(_, passes)| passes.results <= passes.entries);
        (other.location, other.op) == (self.location, self.op)
            && other.has_new_values
            && !came_first
            && !is_steady_in_the_loop
            && ![Part::LaterSteps, Part::WarmUp, Part::OutsideSteps]
                .into_iter()
                .any(repeats_as_much)
    }
}

fn loop_key(level: &Level) -> (NameId, u32) {
    (level.file, level.found.number)
}
