//! Numbers a process's collective calls, and keeps the latest and those that are not over.

use std::collections::VecDeque;

use dltop_trace::{CallId, Collective, CollectiveKind, GroupId, StalledCall};
use foldhash::HashMap;

/// A GPU's ranks run ahead of their device, so the call that hangs need not be the last.
const LATEST_IN_A_GROUP: usize = 64;
const MAX_OPEN: usize = 1024;
/// Gloo starts a call at once if it has no other. One that it has not started by now never will.
const MAX_DELAY_NS: u64 = 2_000_000_000;

/// What is numbered apart: a group's collectives, or its sends to one peer, or its receives.
type Series = (GroupId, Option<(CollectiveKind, Option<u32>)>);

#[derive(Default)]
pub struct Ledger {
    /// The oldest first.
    latest: HashMap<Series, VecDeque<StalledCall>>,
    /// The calls whose ends will be seen, each with the address of its range once Gloo works on it.
    open: VecDeque<(Collective, Option<usize>)>,
}

impl Ledger {
    /// Gives a call its number.
    pub fn begin(&mut self, collective: &mut Collective, shows_end: bool) {
        let CallId { group, kind, peer, .. } = collective.call;
        let between = kind.is_between_two().then_some((kind, peer));
        let latest = self.latest.entry((group, between)).or_default();
        collective.call.sequence = latest.back().map_or(0, |it| it.collective.call.sequence) + 1;
        if latest.len() == if between.is_some() { 1 } else { LATEST_IN_A_GROUP } {
            latest.pop_front();
        }
        let is_open = shows_end.then_some(false);
        latest.push_back(StalledCall { collective: *collective, is_open });
        if shows_end {
            if self.open.iter().all(|(it, range)| range.is_none() || it.call.kind.is_between_two())
            {
                let is_recent = |it: &Collective| collective.time.ns_since(it.time) < MAX_DELAY_NS;
                self.open.retain(|(it, range)| range.is_some() || is_recent(it));
            }
            if self.open.len() == MAX_OPEN {
                self.open.pop_front();
            }
            self.open.push_back((*collective, None));
        }
    }

    /// Gloo begins a send or a receive within its call. Other work begins on Gloo's own threads, in the
    /// order of the calls, and nothing else says which call it is for.
    pub fn start_work(&mut self, range: usize, kind: CollectiveKind, within: Option<CallId>) {
        let is_its_call = |call: CallId| match within {
            Some(within) => call == within && call.kind == kind,
            None if call.kind == CollectiveKind::ReduceScatter => {
                matches!(kind, CollectiveKind::ReduceScatter | CollectiveKind::AllReduce)
            }
            None => call.kind == kind,
        };
        let mut waiting = self.open.iter_mut().filter(|(_, range)| range.is_none());
        if let Some((_, slot)) = waiting.find(|(it, _)| is_its_call(it.call)) {
            *slot = Some(range);
        }
    }

    pub fn end_work(&mut self, range: usize) -> Option<Collective> {
        let at = self.open.iter().position(|(_, own)| *own == Some(range))?;
        self.open.remove(at).map(|(collective, _)| collective)
    }

    pub fn end_call(&mut self, call: CallId) -> Option<Collective> {
        let at = self.open.iter().position(|(it, _)| it.call == call)?;
        self.open.remove(at).map(|(collective, _)| collective)
    }

    pub fn is_any_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// The oldest comes first.
    pub fn latest(&self) -> Vec<StalledCall> {
        let open = self.open.iter().map(|&(collective, _)| collective);
        let is_listed =
            |it: &&StalledCall| open.clone().any(|open| open.call == it.collective.call);
        let mut calls =
            Vec::from_iter(self.latest.values().flatten().filter(|it| !is_listed(it)).copied());
        calls.extend(open.map(|collective| StalledCall { collective, is_open: Some(true) }));
        calls.sort_by_key(|it| it.collective.time);
        calls
    }
}
