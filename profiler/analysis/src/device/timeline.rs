//! Holds a process's latest launches and host work, until the kernels of their steps are all known.

use std::collections::{BTreeMap, VecDeque};

use dltop_trace::ActivityId;

use super::DeviceTime;
use super::path::{Gains, Piece, Window};
use super::queue::{BLOCKED_NS, Entry, Queue, What};
use crate::timeline::{self, Part};

/// Samples and kernels are written within this time.
const LATEST_NS: u64 = 2_000_000_000;
/// With more launches and pieces, or more intervals, the older ones are settled as they are.
const MAX_HELD: usize = 1 << 18;
const MAX_INTERVALS: usize = 1 << 13;
const MAX_ACTIVITIES: usize = 1 << 12;

/// A step, or what lies between two.
#[derive(Clone, Copy, Default)]
pub(super) struct Interval {
    pub start: u64,
    pub end: u64,
    /// The index and the activity of a step.
    pub step: Option<(u64, ActivityId)>,
    pub part: Part,
    pub overhead_ns: u64,
}

#[derive(Clone, Copy)]
struct Held {
    interval: Interval,
    /// Whether some of its kernels will never be known.
    is_incomplete: bool,
    /// Whether what came just before it is not in the trace.
    follows_a_gap: bool,
}

/// The sums of the intervals that have been settled.
#[derive(Clone, Default)]
pub(super) struct Sums {
    /// By part of the run, for each activity and under `None` for all.
    pub times: BTreeMap<(Part, Option<ActivityId>), DeviceTime>,
    pub steps: VecDeque<(u64, DeviceTime)>,
    pub gains: [Gains; 3],
}

#[derive(Clone, Default)]
pub(super) struct Timeline {
    entries: Vec<Entry>,
    pieces: Vec<Piece>,
    intervals: VecDeque<Held>,
    /// The start of the interval under way, and whether it follows a gap.
    open: Option<(u64, bool)>,
    /// The end of the host's latest work, and the time of the latest launch whose kernel is known.
    now: u64,
    last_launch: u64,
    /// Kernels that were launched before this may be lost.
    lost_until: u64,
    /// When an interval was last cut for its length.
    cut_at: u64,
    queue: Queue,
    /// The end of the last settled interval, on the device.
    device_until: u64,
    sums: Sums,
}

impl Timeline {
    pub fn add_entry(&mut self, entry: Entry) {
        if matches!(entry.what, What::Kernel(_) | What::Mark) {
            self.last_launch = self.last_launch.max(entry.at);
        }
        // A kernel may come after its window has ended.
        if entry.at >= self.now {
            self.open.get_or_insert((entry.at, true));
            self.now = entry.at;
        }
        self.entries.push(entry);
        self.make_room();
    }

    /// A sample comes late, so it says nothing of the time.
    pub fn add_sample(&mut self, piece: Piece) {
        self.pieces.push(piece);
        self.make_room();
    }

    pub fn add_piece(&mut self, piece: Piece) {
        self.open.get_or_insert((piece.start, true));
        self.now = self.now.max(piece.end);
        self.add_sample(piece);
    }

    pub fn end_step(&mut self, step: Interval) {
        let (start, follows_a_gap) = self.open.unwrap_or((step.start, true));
        if follows_a_gap {
            self.open = Some((start.min(step.start), true));
        }
        self.close(Interval { end: step.start, ..Interval::default() });
        self.close(if step.start < self.cut_at {
            Interval { end: step.end, ..Interval::default() }
        } else {
            step
        });
        self.now = self.now.max(step.end);
        let is_due =
            |held: &Held, age_ns| held.interval.end.saturating_add(age_ns) < self.last_launch;
        if self.intervals.front().is_some_and(|oldest| is_due(oldest, LATEST_NS * 3 / 2)) {
            // The last of them is left, as a step is settled with the next in view.
            self.settle(
                self.intervals
                    .partition_point(|held| is_due(held, LATEST_NS))
                    .min(self.intervals.len().saturating_sub(2)),
            );
        }
        self.make_room();
    }

    /// Nothing is known from here until the next op.
    pub fn gap(&mut self) {
        self.close(Interval { end: self.now.saturating_add(1), ..Interval::default() });
        self.open = None;
    }

    /// Some of the kernels that have not come never will.
    pub fn lose_kernels(&mut self) {
        let unfinished =
            self.intervals.iter_mut().rev().take_while(|it| it.interval.end > self.last_launch);
        unfinished.for_each(|held| held.is_incomplete = true);
        self.lost_until = self.now;
    }

    pub fn withdraw_steps(&mut self) {
        for Held { interval, .. } in &mut self.intervals {
            (interval.step, interval.part) = (None, Part::OutsideSteps);
        }
        self.sums.times.retain(|(part, _), _| *part == Part::OutsideSteps);
        self.sums.steps.clear();
        self.sums.gains[Part::WarmUp as usize..].fill_with(Gains::default);
    }

    /// The sums of all that is known. `has_ended` says that every kernel has come.
    pub fn sums(&self, has_ended: bool) -> Sums {
        let mut copy = self.clone();
        copy.close(Interval { end: self.last_launch, ..Interval::default() });
        if has_ended
            && let Some(last) =
                copy.intervals.iter().rfind(|it| it.interval.start <= self.last_launch)
        {
            copy.last_launch = copy.last_launch.max(last.interval.end);
        }
        copy.settle(copy.intervals.len());
        copy.sums
    }

    /// Ends the interval under way as `interval`, unless that leaves it empty.
    fn close(&mut self, interval: Interval) {
        let Some((start, follows_a_gap)) = self.open.filter(|(start, _)| *start < interval.end)
        else {
            return;
        };
        self.open = Some((interval.end, false));
        let is_incomplete = start < self.lost_until;
        self.intervals.push_back(Held {
            interval: Interval { start, ..interval },
            is_incomplete,
            follows_a_gap,
        });
    }

    #[inline]
    fn make_room(&mut self) {
        if self.intervals.len() > MAX_INTERVALS {
            self.settle(MAX_INTERVALS / 2);
        }
        if self.entries.len() + self.pieces.len() >= MAX_HELD {
            self.settle(self.intervals.len().div_ceil(2));
            if self.entries.len() + self.pieces.len() > MAX_HELD * 3 / 4 {
                self.cut_long_interval();
            }
        }
    }

    /// Settles the interval under way as no step. If it is one, its rest is not counted.
    #[cold]
    fn cut_long_interval(&mut self) {
        self.close(Interval { end: self.last_launch, ..Interval::default() });
        self.settle(self.intervals.len());
        if self.entries.len() + self.pieces.len() > MAX_HELD * 3 / 4 {
            self.entries.clear();
            self.pieces.clear();
            self.open = None;
        }
        self.cut_at = self.now;
    }

    fn settle(&mut self, count: usize) {
        self.entries.sort_by_key(|entry| (entry.at, entry.work().is_none()));
        self.pieces.sort_by_key(|piece| piece.start);
        let mut until = 0;
        for _ in 0..count {
            let Some(held) = self.intervals.pop_front() else { break };
            self.settle_one(held);
            until = held.interval.end;
        }
        self.entries.drain(..self.entries.partition_point(|entry| entry.at < until));
        self.pieces.drain(..self.pieces.partition_point(|piece| piece.start < until));
    }

    fn settle_one(&mut self, Held { interval, is_incomplete, follows_a_gap }: Held) {
        let Interval { start, end, step, part, overhead_ns } = interval;
        let next =
            self.intervals.iter().take(2).take_while(|it| !it.follows_a_gap && !it.is_incomplete);
        let mut horizon = end;
        for Held { interval, .. } in next {
            horizon = interval.end.min(self.last_launch).max(end);
            if interval.step.is_some() {
                break;
            }
        }
        let position = |time| self.entries.partition_point(|entry| entry.at < time);
        let entries = &self.entries[position(start)..position(horizon)];
        let own = position(end) - position(start);
        let kernels = || entries[..own].iter().filter(|entry| entry.work().is_some());
        if follows_a_gap {
            // The device may still be running what was launched unseen.
            let backlog = kernels().next().filter(|first| first.start - first.at >= BLOCKED_NS);
            self.device_until = backlog.map_or(start, |first| first.start);
            self.queue = Queue::default();
            self.queue.busy_until = self.device_until;
        }
        self.queue.skip_to(start);
        let replay = self.queue.replay(entries, own, horizon);
        let from = self.device_until.max(start);
        let to = kernels()
            .map(|kernel| kernel.end)
            .fold(from.max(end), u64::max)
            .max(replay.after.busy_until);
        (self.queue, self.device_until) = (replay.after, to);
        if is_incomplete || end > self.last_launch {
            return;
        }

        let piece = |time| self.pieces.partition_point(|piece| piece.start < time);
        let (pieces, activity) = (&self.pieces[piece(start)..piece(end)], step.map(|it| it.1));
        let window =
            Window { from, to, activity, overhead_ns, entries, own, pieces, replay: &replay };
        let time = window.time();
        let Sums { times, steps, gains } = &mut self.sums;
        window.add_gains(&mut gains[part as usize]);
        times.entry((part, None)).or_default().add(&time);
        if let Some((index, _)) = step {
            if times.len() < MAX_ACTIVITIES || times.contains_key(&(part, activity)) {
                times.entry((part, activity)).or_default().add(&time);
            }
            timeline::append(steps, (index, time));
        }
    }
}
