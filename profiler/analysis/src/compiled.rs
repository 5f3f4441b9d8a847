//! The regions that a process has compiled: their time, their lines and their compilations.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_frameworks::dynamo::Guard;
use dltop_trace::{Compilation, CompileOutcome, Location, NameId, Owner, RegionFlags, StackId};

use crate::resolve::{Context, Event};
use crate::{Definitions, Place, text};

/// Further regions are left out, and further compilations are only added to their region's totals.
const MAX_ENTRIES: usize = 1 << 12;
const MAX_LINES: usize = 256;
/// The probe records no more.
const MAX_GUARDS: usize = 8;

/// What `torch.compile` has done in one process.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Compiled {
    /// The regions, the one that ran longest first.
    pub regions: Vec<Region>,
    /// The compilations, in their order.
    pub compilations: Vec<CompilationSummary>,
}

/// A function that is compiled as a whole, or what remains of one after a graph break.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Region {
    /// Its first line. It is not known of every region that was compiled before an attach.
    pub function: Option<Place>,
    /// Whether that line is a graph break's.
    pub is_resumed: bool,
    /// The first line seen to call it.
    pub call: Option<Place>,
    /// The first line and the number of the last of each stretch whose ops are in its graphs.
    pub lines: Vec<(Place, u32)>,
    /// Its calls and times.
    pub figures: RegionFigures,
}

/// The totals of a [`Region`]. Only the calls in captured steps count, and all compilations.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RegionFigures {
    /// Its calls.
    pub calls: u64,
    /// Their time, without the regions that they called.
    pub forward_ns: u64,
    /// The runs of its backward graph.
    pub backward_calls: u64,
    /// Their time.
    pub backward_ns: u64,
    /// How often it was compiled. A backward graph does not count.
    pub versions: u64,
    /// The time that the compiler spent on it, forward and backward.
    pub compile_ns: u64,
    /// Whether it has reached the recompile limit.
    pub is_at_limit: bool,
}

/// One compilation of a [`Region`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompilationSummary {
    /// The region's first line.
    pub function: Place,
    /// The line that led to it, and the innermost one of the user's own on the way there.
    pub call: Option<Place>,
    /// See `call`.
    pub user_site: Option<Place>,
    /// Whether it was of the backward graph.
    pub is_backward: bool,
    /// How often the region was compiled before.
    pub version: u32,
    /// What came of it.
    pub outcome: CompileOutcome,
    /// The guard that failed in each earlier version, from the one that was used last.
    pub guards: Vec<Guard>,
    /// How long it took.
    pub duration_ns: u64,
}

impl Region {
    /// `forward`, or `forward after line 12`.
    pub fn name(&self) -> String {
        match &self.function {
            Some(at) if self.is_resumed => format!("{} after line {}", name_of(at), at.line),
            Some(at) if at.owner == Owner::Framework => format!("torch's {}", name_of(at)),
            Some(at) => name_of(at).to_owned(),
            None => "(unknown)".to_owned(),
        }
    }

    /// Its first line, or else the line that calls it.
    pub fn place(&self) -> Option<&Place> {
        let own = self.function.as_ref().filter(|at| at.owner != Owner::Framework);
        own.or(self.call.as_ref()).or(self.function.as_ref())
    }
}

impl RegionFigures {
    /// The time that it ran, forward and backward.
    pub fn running_ns(&self) -> u64 {
        self.forward_ns.saturating_add(self.backward_ns)
    }
}

pub(crate) fn name_of(function: &Place) -> &str {
    function.function.as_deref().unwrap_or("?")
}

/// Tells a region from the others in its process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RegionKey {
    file: NameId,
    line: u32,
    function: Option<NameId>,
    is_resumed: bool,
    is_unnamed: bool,
}

/// The stack of a record about a region, taken apart.
#[derive(Clone, Copy)]
pub(crate) struct RegionStack {
    pub key: RegionKey,
    pub function: Option<Location>,
    pub call: Option<StackId>,
}

impl RegionStack {
    pub fn of(stack: StackId, flags: RegionFlags, definitions: &Definitions) -> Option<Self> {
        let frame = definitions.frames(Some(stack)).next()?;
        let Location { file, line, function, .. } = frame.location;
        let is_unnamed = flags.contains(RegionFlags::UNNAMED);
        let is_resumed = flags.contains(RegionFlags::RESUMED);
        Some(Self {
            key: RegionKey { file, line, function, is_resumed, is_unnamed },
            function: (!is_unnamed).then_some(frame.location),
            call: if is_unnamed { Some(stack) } else { frame.caller },
        })
    }
}

pub(crate) fn guards(compilation: &Compilation) -> Vec<Guard> {
    compilation.guards.iter().take(MAX_GUARDS).map(|it| Guard::parse(&text::harmless(it))).collect()
}

#[derive(Clone)]
struct Tally {
    stack: RegionStack,
    lines: Vec<(Location, u32)>,
    figures: RegionFigures,
}

#[derive(Clone, Default)]
pub(crate) struct Tracker {
    regions: BTreeMap<RegionKey, Tally>,
    compilations: Vec<CompilationSummary>,
}

impl Tracker {
    #[inline]
    pub fn observe(&mut self, event: &Event, context: &Context) {
        let definitions = &context.definitions;
        match event {
            Event::RegionCall(call) => {
                let Some(tally) = self.tally(call.stack, call.flags, definitions) else { return };
                let figures = &mut tally.figures;
                let (calls, time_ns) = match call.flags.contains(RegionFlags::BACKWARD) {
                    true => (&mut figures.backward_calls, &mut figures.backward_ns),
                    false => (&mut figures.calls, &mut figures.forward_ns),
                };
                (*calls, *time_ns) = (*calls + 1, time_ns.saturating_add(call.self_ns));
            }
            Event::CompiledLines(lines) => {
                if let Some(frame) = definitions.frames(Some(lines.stack)).next()
                    && let Some(region) = frame.caller
                    && let Some(tally) = self.tally(region, lines.flags, definitions)
                {
                    tally.add_lines(frame.location, lines.last_line);
                }
            }
            Event::Compilation(compilation) => self.add(compilation, definitions),
            _ => {}
        }
    }

    pub fn summary(&self, definitions: &Definitions) -> Compiled {
        let region = |Tally { stack, lines, figures }: &Tally| Region {
            function: stack.function.map(|at| definitions.place(&at)),
            is_resumed: stack.key.is_resumed,
            call: definitions.own_location(stack.call).map(|at| definitions.place(&at)),
            lines: lines.iter().map(|(first, last)| (definitions.place(first), *last)).collect(),
            figures: *figures,
        };
        let mut regions: Vec<_> = self.regions.values().map(region).collect();
        for Region { function, lines, .. } in &mut regions {
            let Some(function) = function else { continue };
            // Its own lines come first, and then the others in its file.
            lines.sort_by_key(|(at, _)| match at.file == function.file {
                true => (false, at.line < function.line, at.line),
                false => (true, at.owner != Owner::User, 0),
            });
        }
        regions.sort_by_key(|it| Reverse((it.figures.running_ns(), it.figures.compile_ns)));
        Compiled { regions, compilations: self.compilations.clone() }
    }

    fn add(&mut self, compilation: &Compilation, definitions: &Definitions) {
        let &Compilation { stack, flags, version, outcome, duration_ns, .. } = compilation;
        let is_backward = flags.contains(RegionFlags::BACKWARD);
        if let Some(Tally { figures, .. }) = self.tally(stack, flags, definitions) {
            figures.compile_ns = figures.compile_ns.saturating_add(duration_ns);
            figures.versions += u64::from(!is_backward && outcome == CompileOutcome::Compiled);
            figures.is_at_limit |= outcome == CompileOutcome::Limit;
        }
        if let Some(RegionStack { function: Some(function), call, .. }) =
            RegionStack::of(stack, flags, definitions)
            && self.compilations.len() < MAX_ENTRIES
        {
            self.compilations.push(CompilationSummary {
                function: definitions.place(&function),
                call: definitions.own_location(call).map(|at| definitions.place(&at)),
                user_site: definitions.user_places(call.into_iter()).pop(),
                is_backward,
                version,
                outcome,
                guards: guards(compilation),
                duration_ns,
            });
        }
    }

    fn tally(
        &mut self,
        stack: StackId,
        flags: RegionFlags,
        definitions: &Definitions,
    ) -> Option<&mut Tally> {
        let stack = RegionStack::of(stack, flags, definitions)?;
        if self.regions.len() >= MAX_ENTRIES && !self.regions.contains_key(&stack.key) {
            return None;
        }
        let new = || Tally { stack, lines: Vec::new(), figures: RegionFigures::default() };
        let tally = self.regions.entry(stack.key).or_insert_with(new);
        tally.stack.call = tally.stack.call.or(stack.call);
        Some(tally)
    }
}

impl Tally {
    /// Versions of one region mostly have the same lines.
    fn add_lines(&mut self, first: Location, last_line: u32) {
        let overlaps = |(known, known_last): &&mut (Location, u32)| {
            known.file == first.file && known.line <= last_line && first.line <= *known_last
        };
        if let Some((known, known_last)) = self.lines.iter_mut().find(overlaps) {
            (known.line, *known_last) = (known.line.min(first.line), last_line.max(*known_last));
        } else if self.lines.len() < MAX_LINES {
            self.lines.push((first, last_line));
        }
    }
}
