//! The bytes of each holder and kind: now, at the run's peak, and at the peak of the step under way.
//!
//! What a block was held for often shows only later. So it can be moved at those peaks too.

use std::sync::Arc;

use crate::memory::{Holder, Kinds, MemoryKind, Picture};

/// What a peak is the peak of.
#[derive(Clone, Copy)]
pub(crate) enum Span {
    Run,
    Step,
}

/// A holder's row, and a kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cell {
    pub row: u32,
    pub kind: MemoryKind,
}

/// The moments of the two peaks. Moments count the changes.
pub(super) type Peaks = [u64; 2];

/// Copying every row at each new peak would be slow while memory climbs. A row instead saves its
/// figures when they first change after a peak.
#[derive(Default)]
struct Row {
    holder: Arc<Holder>,
    now: Kinds,
    saved: [Kinds; 2],
    saved_for: Peaks,
    is_listed: bool,
}

impl Row {
    fn at(&self, span: usize, peaks: Peaks) -> Kinds {
        if self.saved_for[span] == peaks[span] { self.saved[span] } else { self.now }
    }
}

#[derive(Default)]
pub(super) struct Levels {
    rows: Vec<Row>,
    /// The rows that may have memory now, or have had it in this step.
    listed: Vec<u32>,
    total: u64,
    moment: u64,
    peaks: Peaks,
    peak_bytes: [u64; 2],
    step_began: u64,
}

impl Levels {
    pub fn add_row(&mut self, holder: Holder) -> u32 {
        self.rows.push(Row { holder: Arc::new(holder), ..Row::default() });
        self.rows.len() as u32 - 1
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn moment(&self) -> u64 {
        self.moment
    }

    pub fn peaks(&self) -> Peaks {
        self.peaks
    }

    pub fn has_peaked_in_step(&self) -> bool {
        self.peaks[Span::Run as usize] > self.step_began
    }

    pub fn get(&self, cell: Cell) -> u64 {
        self.rows[cell.row as usize].now[cell.kind]
    }

    /// Returns the moment from which the bytes count.
    #[inline]
    pub fn raise(&mut self, cell: Cell, bytes: u64) -> u64 {
        let level = &mut self.touch(cell.row).now[cell.kind];
        *level = level.saturating_add(bytes);
        self.total = self.total.saturating_add(bytes);
        self.moment += 1;
        for span in 0..2 {
            if self.total > self.peak_bytes[span] {
                (self.peak_bytes[span], self.peaks[span]) = (self.total, self.moment);
            }
        }
        self.moment
    }

    #[inline]
    pub fn lower(&mut self, cell: Cell, bytes: u64) {
        let level = &mut self.touch(cell.row).now[cell.kind];
        let bytes = bytes.min(*level);
        *level -= bytes;
        self.total = self.total.saturating_sub(bytes);
    }

    /// Moves bytes now, and at each peak since the moment `since`.
    #[inline]
    pub fn shift(&mut self, from: Cell, to: Cell, bytes: u64, since: u64) {
        if from != to {
            self.shift_at_peaks(from, to, bytes, self.peaks.map(|peak| since <= peak));
            let level = &mut self.touch(from.row).now[from.kind];
            let bytes = bytes.min(*level);
            *level -= bytes;
            let level = &mut self.touch(to.row).now[to.kind];
            *level = level.saturating_add(bytes);
        }
    }

    /// Moves bytes at some of the peaks alone.
    #[inline]
    pub fn shift_at_peaks(&mut self, from: Cell, to: Cell, bytes: u64, which: [bool; 2]) {
        for span in (0..2).filter(|&span| which[span]) {
            let level = &mut self.touch(from.row).saved[span][from.kind];
            let bytes = bytes.min(*level);
            if bytes > 0 {
                *level -= bytes;
                let level = &mut self.touch(to.row).saved[span][to.kind];
                *level = level.saturating_add(bytes);
            }
        }
    }

    pub fn begin_step(&mut self) {
        self.moment += 1;
        self.step_began = self.moment;
        let span = Span::Step as usize;
        (self.peak_bytes[span], self.peaks[span]) = (self.total, self.moment);
        self.listed.retain(|&row| {
            let row = &mut self.rows[row as usize];
            row.is_listed = row.now != Kinds::default();
            row.is_listed
        });
    }

    /// At a peak, or else now.
    pub fn picture(&self, span: Option<Span>) -> Picture {
        let mut rows = match span {
            Some(Span::Run) => (0..self.rows.len() as u32).collect(),
            _ => self.listed.clone(),
        };
        rows.sort_unstable();
        Picture::of(rows.into_iter().map(|row| &self.rows[row as usize]).filter_map(|row| {
            let kinds = span.map_or(row.now, |span| row.at(span as usize, self.peaks));
            (kinds != Kinds::default()).then(|| (row.holder.clone(), kinds))
        }))
    }

    /// A row that is about to change.
    #[inline]
    fn touch(&mut self, number: u32) -> &mut Row {
        let row = &mut self.rows[number as usize];
        for span in 0..2 {
            if row.saved_for[span] != self.peaks[span] {
                (row.saved[span], row.saved_for[span]) = (row.now, self.peaks[span]);
            }
        }
        if !std::mem::replace(&mut row.is_listed, true) {
            self.listed.push(number);
        }
        row
    }
}
