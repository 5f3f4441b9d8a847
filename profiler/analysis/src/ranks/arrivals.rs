//! Compares how late the ranks arrive at their collectives.
//!
//! A collective ends for all its ranks at about one moment, so the rank in which it takes least has
//! arrived last. That needs no clock that the ranks share.

use std::collections::BTreeMap;

use crate::ProcessSummary;

use super::GroupSummary;

/// How one rank arrives, beside the median of the others.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrivals {
    /// The collectives that were compared, and those at which it was behind.
    pub compared: u64,
    pub late: u64,
    /// The sum of the times by which it was behind, less those by which it was ahead.
    sum_ns: f64,
    sum_of_squares: f64,
}

impl Arrivals {
    /// How many standard deviations that sum lies above what chance gives equal ranks. It is the
    /// square root of the count, if the rank is always behind by the same time.
    pub fn significance(&self) -> f64 {
        self.sum_ns / self.sum_of_squares.sqrt().max(1.0)
    }
}

pub(crate) fn compare(ranks: &BTreeMap<u32, &ProcessSummary>) -> BTreeMap<u32, Arrivals> {
    let mut groups = BTreeMap::<_, Vec<(u32, &GroupSummary)>>::new();
    for (&rank, process) in ranks {
        for group in process.communication.groups.values().filter(|it| !it.durations.is_empty()) {
            groups.entry(&group.key).or_default().push((rank, group));
        }
    }
    let mut all = BTreeMap::<u32, Arrivals>::new();
    for members in groups.into_values() {
        let is_numbered = members.iter().all(|(_, group)| group.is_counted_whole);
        let fewest = members.iter().map(|(_, it)| it.durations.len()).min().unwrap_or(0);
        let mut calls = BTreeMap::<u64, Vec<(u64, u32)>>::new();
        for &(rank, group) in &members {
            // Numbers that began at an attach do not agree. Calls of equal rank in length stand in for pairs.
            let mut durations = Vec::from_iter(group.durations.iter().copied());
            if !is_numbered {
                durations.drain(..durations.len() - fewest);
                durations.sort_by_key(|&(_, duration_ns)| duration_ns);
                durations.iter_mut().zip(0..).for_each(|((sequence, _), at)| *sequence = at);
            }
            for (sequence, duration_ns) in durations {
                calls.entry(sequence).or_default().push((duration_ns, rank));
            }
        }
        for mut call in calls.into_values().filter(|call| call.len() > 1) {
            call.sort_unstable();
            let middle = call.len() / 2;
            for (at, &(duration_ns, rank)) in call.iter().enumerate() {
                let (others_ns, _) = call[if at < middle { middle } else { middle - 1 }];
                let late_ns = others_ns as f64 - duration_ns as f64;
                let arrivals = all.entry(rank).or_default();
                arrivals.compared += 1;
                arrivals.late += u64::from(late_ns > 0.0);
                arrivals.sum_ns += late_ns;
                arrivals.sum_of_squares += late_ns * late_ns;
            }
        }
    }
    all
}
