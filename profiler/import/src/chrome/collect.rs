//! Gathers the pieces of a file: renumbers their names, and pairs each `B` with its `E`.

use foldhash::{HashMap, HashSet};

use super::StepSpans;
use super::dialect::Evidence;
use super::piece::EventPiece;
use crate::error::Cause;
use crate::event::{Event, Kind};
use crate::execution::Nodes;
use crate::json::{Collector, token};
use crate::order::Sorter;
use crate::texts::StringTable;

/// Threads beyond this many are merged into the last one.
const MAX_CATEGORIES: usize = 8;
const MAX_THREADS: usize = 1 << 16;
const MAX_OPEN_SPANS: usize = 1 << 20;

/// All the events of a file.
#[derive(Default)]
pub(crate) struct Events {
    pub sorter: Sorter,
    pub names: StringTable,
    /// Each is the JSON `[dimensions, types, strides]` of an op's arguments.
    pub shapes: StringTable,
    /// The process id of each thread, as an index into `names`.
    pub processes: Vec<u32>,
    pub pid: Option<u64>,
    /// The earliest start.
    pub origin: Option<i64>,
    /// The execution trace that may be of the same run, and how many ops were and were not found in
    /// it.
    pub nodes: Option<Nodes>,
    pub found: u64,
    pub missing: u64,
    pub step_spans: StepSpans,
    /// The spans that have begun and not ended.
    pub unclosed: usize,
    /// The first few categories of events that are on a device which is not known.
    pub of_other_devices: std::collections::BTreeSet<String>,
    pub(super) evidence: Evidence,
    pub(super) hosts: HashSet<u32>,
    threads: HashMap<[u32; 2], u32>,
    open: HashMap<u32, Vec<Event>>,
}

impl Collector for Events {
    type Piece<'a> = EventPiece<'a>;

    fn take(&mut self, piece: EventPiece<'_>) -> Result<(), Cause> {
        let names: Vec<_> = piece.names.all.iter().map(|name| self.name(name)).collect();
        let shapes: Vec<_> = piece.shapes.all.iter().map(|parts| self.shape(parts)).collect();
        let threads: Vec<_> = piece.threads.all.iter().map(|ids| self.thread(ids)).collect();
        for [pid, name] in piece.process_names {
            let pid = self.name(pid);
            if name.starts_with(b"/host:") {
                self.hosts.insert(pid);
            }
            self.evidence.note_process(name);
        }
        self.evidence.kineto |= piece.evidence.kineto;
        self.evidence.onnx_runtime |= piece.evidence.onnx_runtime;
        self.pid = self.pid.or(piece.pid);
        let room = MAX_CATEGORIES.saturating_sub(self.of_other_devices.len());
        let categories = piece.of_other_devices.iter().take(room);
        self.of_other_devices
            .extend(categories.map(|name| token::text(name).chars().take(40).collect::<String>()));

        for (phase, mut event) in piece.events {
            event.thread = threads[event.thread as usize];
            event.name = names[event.name as usize];
            match &mut event.kind {
                Kind::Operator { shapes: local, .. } => *local = shapes[*local as usize],
                Kind::Python { called_from } => *called_from = names[*called_from as usize],
                _ => {}
            }
            match phase {
                b'B' => {
                    self.unclosed += 1;
                    let open = self.open.entry(event.thread).or_default();
                    if self.unclosed <= MAX_OPEN_SPANS {
                        open.push(event);
                    }
                }
                b'E' => {
                    if let Some(begun) = self.open.get_mut(&event.thread).and_then(Vec::pop) {
                        self.unclosed -= 1;
                        let duration = event.start.saturating_sub(begun.start).max(0) as u64;
                        self.add(Event { duration, ..begun })?;
                    }
                }
                _ => self.add(event)?,
            }
        }
        Ok(())
    }
}

impl Events {
    fn add(&mut self, event: Event) -> Result<(), Cause> {
        // A kernel whose times were lost starts at zero, decades before the rest.
        if (event.start, event.duration) != (0, 0) {
            self.origin = Some(self.origin.map_or(event.start, |origin| origin.min(event.start)));
        }
        self.evidence.note(&event.kind);
        if let (Some(nodes), Kind::Operator { link, .. }) = (&self.nodes, event.kind) {
            match nodes.find(link, self.names.get(event.name)) {
                Some(_) => self.found += 1,
                None => self.missing += 1,
            }
        } else if let Kind::Span { .. } = event.kind {
            self.step_spans.note(&event, self.names.get(event.name));
        }
        self.sorter.push(event)
    }

    fn name(&mut self, raw: &[u8]) -> u32 {
        self.names.number(&token::text(raw))
    }

    fn shape(&mut self, parts: &[&[u8]; 3]) -> u32 {
        let parts = parts.map(|part| if part.is_empty() { b"[]" } else { part });
        self.shapes.number(&format!("[{}]", String::from_utf8_lossy(&parts.join(&b','))))
    }

    fn thread(&mut self, ids: &[&[u8]; 2]) -> u32 {
        let ids = ids.map(|id| self.name(id));
        if self.processes.len() < MAX_THREADS && !self.threads.contains_key(&ids) {
            self.threads.insert(ids, self.processes.len() as u32);
            self.processes.push(ids[0]);
        }
        self.threads.get(&ids).copied().unwrap_or(MAX_THREADS as u32 - 1)
    }
}
