//! Decides what each live block of tensor memory is held for, and by which line and module.
//!
//! The source names parameters, and the gradients and state that it finds beside them. Any other
//! block gets a kind from the op that allocated it, which its fate then confirms or corrects:
//!
//! | Allocated by | Counts as | Unless |
//! |---|---|---|
//! | A forward op that autograd records | Activations, until its backward pass ends | It was freed before that pass |
//! | Another forward op | Other | A backward pass frees it, which shows that it was saved |
//! | A backward op | Gradients | That pass frees it |
//! | An optimiser | Its state | That update frees it |

mod levels;
mod rows;

use std::mem;
use std::ops::RangeInclusive;

use dltop_trace::{Alloc, Free, Heap, Holding, OpId, Phase, Purpose, ThreadId};
use foldhash::{HashMap, HashSet};

pub(crate) use levels::Span;
use levels::{Cell, Levels, Peaks};
use rows::{Key, Rows};

use super::ResolvedOp;
use crate::Definitions;
use crate::memory::{MemoryKind, Picture, Provenance};

/// Blocks past this many count as unrecorded.
const MAX_BLOCKS: usize = 1 << 20;
/// Of the forward blocks since the last backward pass, at most so many are corrected by the next.
const MAX_PENDING: usize = 1 << 16;
/// So many blocks wait for an op of their own thread.
const MAX_WAITING: usize = 64;
const MAX_EARLY_FREES: usize = 1 << 10;

/// Why a block has its kind.
#[derive(Clone, Copy, PartialEq)]
enum Ground {
    None,
    Forward(OpId),
    Backward,
    Update,
    /// The source has said so.
    Named,
}

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    /// The moment from which it counts.
    since: u64,
    cell: Cell,
    ground: Ground,
    counts_as_live: bool,
}

/// A block that counted as an activation at a peak, and was freed outside a backward pass.
struct FreedEarly {
    op: OpId,
    cell: Cell,
    bytes: u64,
    /// The peaks as it was freed, and at which of them it was alive.
    peaks: Peaks,
    was_alive: [bool; 2],
}

pub(crate) struct Holdings {
    levels: Levels,
    rows: Rows,
    blocks: HashMap<u64, Block>,
    /// What no op has claimed yet, and what only the gauges show.
    unclaimed: Cell,
    unrecorded: Cell,
    /// The size of the known blocks that the gauges leave out.
    ungauged_bytes: u64,
    /// The allocations since the last op, with their threads and heaps.
    new_blocks: Vec<(u64, ThreadId, Heap)>,
    /// An op's events are written as it ends, so another thread's free can overtake them.
    early_frees: HashSet<u64>,
    activations: Vec<u64>,
    freed_early: Vec<FreedEarly>,
    /// In a backward pass, the forward ops that it has reached.
    backward: Option<Option<RangeInclusive<OpId>>>,
    /// The moments at which a backward pass and an update last ended, and the gauges were last read.
    backward_ended: u64,
    update_ended: u64,
    gauged: u64,
    has_lost_events: bool,
    last_step: Picture,
}

impl Default for Holdings {
    fn default() -> Self {
        let (mut levels, mut rows) = (Levels::default(), Rows::default());
        let mut cell = |provenance| {
            let key = Key { provenance, ..Key::default() };
            Cell {
                row: rows.find(key, &mut levels, &Definitions::default()),
                kind: MemoryKind::Other,
            }
        };
        Self {
            unclaimed: cell(Provenance::Allocated),
            unrecorded: cell(Provenance::Unrecorded),
            levels,
            rows,
            blocks: HashMap::default(),
            ungauged_bytes: 0,
            new_blocks: Vec::new(),
            early_frees: HashSet::default(),
            activations: Vec::new(),
            freed_early: Vec::new(),
            backward: None,
            backward_ended: 0,
            update_ended: 0,
            gauged: 0,
            has_lost_events: false,
            last_step: Picture::default(),
        }
    }
}

impl Holdings {
    /// At a peak, or else now.
    pub fn picture(&self, span: Option<Span>) -> Picture {
        self.levels.picture(span)
    }

    /// At the peak of the last step that has ended.
    pub fn last_step(&self) -> &Picture {
        &self.last_step
    }

    pub fn bytes(&self) -> u64 {
        self.levels.total()
    }

    /// A number that changes with each new peak of the run.
    pub fn moment_of_peak(&self) -> u64 {
        self.levels.peaks()[Span::Run as usize]
    }

    /// Whether the run's peak has come since a step last began.
    pub fn has_peaked_in_step(&self) -> bool {
        self.levels.has_peaked_in_step()
    }

    #[inline]
    pub(super) fn allocate(&mut self, alloc: &Alloc, definitions: &Definitions) {
        self.mend();
        let &Alloc { thread, block: number, bytes, from, .. } = alloc;
        if from == Heap::Unwatched
            || !self.early_frees.is_empty() && self.early_frees.remove(&number)
        {
            return;
        }
        if self.blocks.len() == MAX_BLOCKS {
            self.levels.raise(self.unrecorded, if from.counts_as_live() { bytes } else { 0 });
            return;
        }
        let mut cell = self.unclaimed;
        if !matches!(from, Heap::System | Heap::Pool) {
            cell.row =
                self.row(Key { provenance: provenance(from), ..Key::default() }, definitions);
        }
        if !matches!(from, Heap::Mapped | Heap::Earlier | Heap::Inherited)
            && self.new_blocks.len() < MAX_BLOCKS
        {
            self.new_blocks.push((number, thread, from));
        }
        let since = self.levels.raise(cell, bytes);
        let counts_as_live = from.counts_as_live();
        self.insert(number, Block { bytes, since, cell, ground: Ground::None, counts_as_live });
    }

    #[inline]
    pub(super) fn free(&mut self, free: &Free) {
        self.mend();
        let Some(block) = self.blocks.remove(&free.block) else {
            return self.free_unknown(free);
        };
        let Block { bytes, since, cell, ground, .. } = block;
        let kind = match ground {
            Ground::Forward(_) if self.backward.is_some() => MemoryKind::Activations,
            Ground::Backward if since > self.backward_ended => MemoryKind::Other,
            Ground::Update if since > self.update_ended => MemoryKind::Other,
            _ => cell.kind,
        };
        let peaks = self.levels.peaks();
        let was_alive = peaks.map(|peak| since <= peak);
        if kind != cell.kind {
            self.levels.shift_at_peaks(cell, Cell { kind, ..cell }, bytes, was_alive);
        }
        self.release(block);
        if let Ground::Forward(op) = ground
            && kind == MemoryKind::Activations
            && self.backward.is_none()
            && was_alive.contains(&true)
        {
            if self.freed_early.len() == MAX_PENDING {
                self.freed_early.drain(..MAX_PENDING / 2);
            }
            self.freed_early.push(FreedEarly { op, cell, bytes, peaks, was_alive });
        }
    }

    /// Gives an op the new blocks of the threads that work for it.
    #[inline]
    pub(super) fn claim(
        &mut self,
        op: &ResolvedOp,
        is_its_thread: impl Fn(ThreadId) -> bool,
        definitions: &Definitions,
    ) {
        if let (Some(reached), Some(forward)) = (&mut self.backward, op.forward) {
            let (first, last) =
                reached.take().map_or((forward, forward), RangeInclusive::into_inner);
            *reached = Some(first.min(forward)..=last.max(forward));
        }
        if self.new_blocks.is_empty() {
            return;
        }
        let (kind, ground) = match op.phase {
            Phase::Backward if op.is_formula() => (MemoryKind::Gradients, Ground::Backward),
            // Checkpointing computes them again.
            Phase::Backward => (MemoryKind::Activations, Ground::Forward(op.id)),
            Phase::Optimizer => (MemoryKind::Optimizer, Ground::Update),
            Phase::Forward if op.needs_gradient() => {
                (MemoryKind::Activations, Ground::Forward(op.id))
            }
            Phase::Forward => (MemoryKind::Other, Ground::Forward(op.id)),
            _ => (MemoryKind::Other, Ground::None),
        };
        let key = Key {
            stack: op.stack.or(op.backward_call),
            module: op.scope,
            provenance: Provenance::Allocated,
            is_on_device: op.outputs.iter().any(|(tensor, _)| !tensor.is_on_host),
        };
        let row = self.row(key, definitions);
        let mut new_blocks = mem::take(&mut self.new_blocks);
        for (number, _, from) in new_blocks.extract_if(.., |&mut (_, by, _)| is_its_thread(by)) {
            let (cell, ground) = match provenance(from) {
                Provenance::Allocated => (Cell { row, kind }, ground),
                provenance => {
                    let row = self.row(Key { provenance, is_on_device: false, ..key }, definitions);
                    (Cell { row, kind: MemoryKind::Other }, Ground::None)
                }
            };
            let block = self.blocks.get_mut(&number).filter(|it| it.ground != Ground::Named);
            let Some(block) = block else { continue };
            self.levels.shift(block.cell, cell, block.bytes, block.since);
            (block.cell, block.ground) = (cell, ground);
            if cell.kind == MemoryKind::Activations {
                if self.activations.len() == MAX_PENDING {
                    self.activations.retain(|number| self.blocks.contains_key(number));
                    self.activations
                        .drain(..self.activations.len().saturating_sub(MAX_PENDING / 2));
                }
                self.activations.push(number);
            }
        }
        // What is left at the peaks were its workspaces.
        if new_blocks.is_empty() && self.levels.get(self.unclaimed) == 0 {
            let own = Cell { row, kind: MemoryKind::Other };
            self.levels.shift_at_peaks(self.unclaimed, own, u64::MAX, [true; 2]);
        }
        // Another thread's blocks wait for its op. If that never comes, they keep no line.
        new_blocks.drain(..new_blocks.len().saturating_sub(MAX_WAITING));
        self.new_blocks = new_blocks;
    }

    pub(super) fn name(&mut self, holding: &Holding, definitions: &Definitions) {
        self.mend();
        let &Holding { block: number, bytes, from, purpose, module, is_on_device } = holding;
        let Some(block) = self.blocks.get(&number).copied().or_else(|| self.adopt(bytes, from))
        else {
            return;
        };
        let named = match purpose {
            Purpose::Parameter => MemoryKind::Parameters,
            Purpose::Gradient => MemoryKind::Gradients,
            Purpose::OptimizerState => MemoryKind::Optimizer,
            _ => MemoryKind::Other,
        };
        // An optimiser's state may refer to a parameter, which stays one.
        let kind = if block.ground == Ground::Named { named.min(block.cell.kind) } else { named };
        let mut key = self.rows.key(block.cell.row);
        if from != Heap::System {
            key.provenance = provenance(from);
        }
        let key = Key { module: module.or(key.module), is_on_device, ..key };
        let cell = Cell { row: self.row(key, definitions), kind };
        self.levels.shift(block.cell, cell, block.bytes, block.since);
        if self.blocks.insert(number, Block { cell, ground: Ground::Named, ..block }).is_none() {
            self.count_in(block);
        }
    }

    /// Gauges are absolute. What the known blocks do not explain was allocated unseen.
    pub(super) fn measure(&mut self, live_bytes: u64) {
        self.mend();
        let unrecorded = self.levels.get(self.unrecorded);
        let known =
            self.levels.total().saturating_sub(self.ungauged_bytes).saturating_sub(unrecorded);
        self.levels.lower(self.unrecorded, unrecorded);
        self.gauged = self.levels.raise(self.unrecorded, live_bytes.saturating_sub(known));
    }

    pub(super) fn begin_step(&mut self) {
        self.levels.begin_step();
    }

    pub(super) fn end_step(&mut self) {
        let picture = self.picture(Some(Span::Step));
        // Most steps are alike, and can share one.
        if !picture.equals(&self.last_step) {
            self.last_step = picture;
        }
    }

    pub(super) fn begin_backward(&mut self) {
        self.backward.get_or_insert(None);
    }

    pub(super) fn end_backward(&mut self) {
        self.backward_ended = self.levels.moment();
        let Some(reached) = self.backward.take().flatten() else { return };
        let peaks = self.levels.peaks();
        for FreedEarly { op, cell, bytes, peaks: then, was_alive } in self.freed_early.drain(..) {
            if reached.contains(&op) {
                let which = [0, 1].map(|span| was_alive[span] && then[span] == peaks[span]);
                self.levels.shift_at_peaks(
                    cell,
                    Cell { kind: MemoryKind::Other, ..cell },
                    bytes,
                    which,
                );
            }
        }
        // The graph has let go of what is left, so only the program keeps it.
        self.activations.retain(|number| {
            let Some(block) = self.blocks.get_mut(number) else { return false };
            let Ground::Forward(op) = block.ground else { return false };
            if reached.contains(&op) {
                let cell = Cell { kind: MemoryKind::Other, ..block.cell };
                self.levels.shift(block.cell, cell, block.bytes, u64::MAX);
                block.cell = cell;
            }
            !reached.contains(&op)
        });
        // A graph that is never differentiated must not be looked through for ever.
        self.activations.drain(..self.activations.len().saturating_sub(MAX_PENDING / 16));
    }

    pub(super) fn end_update(&mut self) {
        self.update_ended = self.levels.moment();
    }

    /// Sampling stops or resumes. The frees of known blocks are recorded meanwhile too.
    pub(super) fn pause(&mut self) {
        self.end_backward();
        self.end_update();
        self.new_blocks.clear();
    }

    /// Events may be lost here. If none follows, the last picture stands.
    pub(super) fn lose_events(&mut self) {
        self.has_lost_events = true;
    }

    /// Any block may have been freed among lost events, but those that were named seldom are.
    #[inline]
    fn mend(&mut self) {
        if mem::take(&mut self.has_lost_events) {
            let unnamed = self.blocks.extract_if(|_, block| block.ground != Ground::Named);
            for (_, block) in unnamed.collect::<Vec<_>>() {
                self.release(block);
                self.levels
                    .raise(self.unrecorded, if block.counts_as_live { block.bytes } else { 0 });
            }
        }
    }

    /// A block whose allocation the trace lacks. The gauges may have shown it already.
    fn adopt(&mut self, bytes: u64, from: Heap) -> Option<Block> {
        if self.blocks.len() == MAX_BLOCKS {
            return None;
        }
        let (cell, counts_as_live) = (self.unrecorded, from.counts_as_live());
        let shown = if counts_as_live { self.levels.get(cell).min(bytes) } else { 0 };
        let since =
            if shown < bytes { self.levels.raise(cell, bytes - shown) } else { self.gauged };
        Some(Block { bytes, since, cell, ground: Ground::None, counts_as_live })
    }

    fn free_unknown(&mut self, free: &Free) {
        if free.to.counts_as_live() {
            self.levels.lower(self.unrecorded, free.bytes);
        }
        if free.block > 0 && free.to != Heap::Unwatched {
            if self.early_frees.len() == MAX_EARLY_FREES {
                self.early_frees.clear();
            }
            self.early_frees.insert(free.block);
        }
    }

    #[inline]
    fn insert(&mut self, number: u64, block: Block) {
        self.count_in(block);
        if let Some(old) = self.blocks.insert(number, block) {
            self.release(old);
        }
    }

    #[inline]
    fn count_in(&mut self, block: Block) {
        if !block.counts_as_live {
            self.ungauged_bytes = self.ungauged_bytes.saturating_add(block.bytes);
        }
    }

    #[inline]
    fn release(&mut self, block: Block) {
        self.levels.lower(block.cell, block.bytes);
        if !block.counts_as_live {
            self.ungauged_bytes = self.ungauged_bytes.saturating_sub(block.bytes);
        }
    }

    #[inline]
    fn row(&mut self, key: Key, definitions: &Definitions) -> u32 {
        self.rows.find(key, &mut self.levels, definitions)
    }
}

fn provenance(heap: Heap) -> Provenance {
    match heap {
        Heap::Borrowed => Provenance::Borrowed,
        Heap::Mapped => Provenance::Mapped,
        Heap::Earlier | Heap::Inherited => Provenance::Earlier,
        Heap::Pinned => Provenance::Pinned,
        _ => Provenance::Allocated,
    }
}
