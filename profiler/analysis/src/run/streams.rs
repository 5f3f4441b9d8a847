//! The processes of a run. A job may start workers without end, so only some are kept apart.

use std::collections::BTreeMap;

use dltop_trace::{Capabilities, Process, Record, Role, StreamId};
use foldhash::HashMap;

use super::Observer;
use crate::process::{Digest, ProcessAnalysis, Readings};
use crate::resolve::{Context, Event, Resolver, Sink};
use crate::{Options, rules};

/// Of the workers that have ended, the first this many and the latest this many are kept apart.
const KEPT_WORKERS: usize = 64;
/// A worker that is killed writes no end. Past this many, the longest silent is taken to have ended.
const MAX_OPEN_WORKERS: usize = 512;

const FOLDED: &str = "Of the workers that have ended, only the first 64 and the latest 64 are \
                      listed: the others count in the totals of ops and loads alone.";

/// A stream that has not ended.
pub(super) struct Open {
    id: StreamId,
    resolver: Resolver,
    analysis: Readings,
    /// How many processes had begun when its last record came.
    last_active: usize,
}

impl Open {
    pub fn process(&self) -> &Process {
        &self.resolver.context().process
    }

    #[inline]
    pub fn feed(&mut self, record: &Record, observer: &mut impl Observer) {
        self.resolver.feed(record, &mut sink(self.id, &mut self.analysis, observer));
    }

    pub fn gap(&mut self, observer: &mut impl Observer) {
        self.resolver.gap(&mut sink(self.id, &mut self.analysis, observer));
    }

    pub fn start_late(&mut self, observer: &mut impl Observer) {
        self.resolver.start_late(&mut sink(self.id, &mut self.analysis, observer));
    }

    /// The resolver is not told, so that it still finds the withdrawal that is to come.
    pub fn withdraw_steps(&mut self) {
        self.analysis.feed(Event::StepsWithdrawn, self.resolver.context());
    }

    fn digest(&self) -> Digest {
        self.analysis.main.digest(self.resolver.context())
    }
}

fn sink(id: StreamId, analysis: &mut Readings, observer: &mut impl Observer) -> impl Sink {
    move |event: Event<'_>, context: &Context| {
        observer(id, &event, context);
        analysis.feed(event, context);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Closing {
    Ended,
    FellSilent,
}

/// A process whose stream has no end. Programs kill the first two kinds when done with them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unended {
    LoaderWorker,
    /// It had no steps, as far as its stream goes, beside a process that had.
    Helper,
    Other,
}

#[derive(Default)]
pub(super) struct Streams {
    open: BTreeMap<StreamId, Box<Open>>,
    /// In the order in which they began.
    ended: Vec<Digest>,
    /// Every stream that is no longer open, whether or not it is kept apart.
    closed: HashMap<StreamId, Closing>,
    begun: usize,
}

impl Streams {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.closed.is_empty()
    }

    /// Opens a stream, unless it is known. Returns `None` if it has been closed.
    pub fn open(&mut self, id: StreamId, options: Options) -> Option<&mut Open> {
        if !self.holds(id) {
            self.begun += 1;
            let analysis = ProcessAnalysis::new(id, options);
            let open = Open {
                id,
                resolver: Resolver::default(),
                analysis: Readings::new(analysis),
                last_active: 0,
            };
            self.open.insert(id, Box::new(open));
        }
        self.get(id)
    }

    /// An open stream, which this marks as active.
    #[inline]
    pub fn get(&mut self, id: StreamId) -> Option<&mut Open> {
        let open = self.open.get_mut(&id)?;
        open.last_active = self.begun;
        Some(open)
    }

    /// Closes the worker that has been silent longest, if too many are open.
    pub fn close_a_silent_worker(&mut self) {
        let workers = self.open.values().filter(|open| open.process().role.is_worker());
        if workers.clone().count() > MAX_OPEN_WORKERS
            && let Some(silent) = workers.min_by_key(|open| open.last_active).map(|open| open.id)
        {
            self.close(silent);
            self.closed.insert(silent, Closing::FellSilent);
        }
    }

    /// Whether a stream has been read to its end, so that more of it can only be a second copy.
    pub fn has_ended(&self, id: StreamId) -> bool {
        self.closed.get(&id) == Some(&Closing::Ended)
    }

    /// Keeps only the results of a stream.
    pub fn close(&mut self, id: StreamId) {
        let Some(mut open) = self.open.remove(&id) else { return };
        open.gap(&mut |_, _, _| {});
        let digest = open.digest();
        let at = self.ended.partition_point(|other| other.began_unix_ns <= digest.began_unix_ns);
        self.ended.insert(at, digest);
        self.closed.insert(id, Closing::Ended);
        self.fold_a_worker();
    }

    /// Closes every stream, and returns the processes whose streams had no end.
    pub fn close_all(&mut self) -> Vec<(u32, Unended)> {
        let some_ended = self.ended.iter().any(|digest| digest.process.steps > 0);
        let kind = |open: &Open| match open.process().role {
            Role::Worker => Unended::LoaderWorker,
            Role::Main if !open.analysis.main.has_steps() && some_ended => Unended::Helper,
            _ => Unended::Other,
        };
        let open = self.open.values().filter(|open| {
            !open.analysis.main.is_between_tasks()
                && !open.process().capabilities.contains(Capabilities::ONLY_STALLS)
        });
        let missed = open.map(|open| (open.process().pid, kind(open))).collect();
        while let Some(&id) = self.open.keys().next() {
            self.close(id);
        }
        missed
    }

    /// Returns `false`, and changes nothing, if both hold one stream.
    pub fn merge(&mut self, other: Self) -> bool {
        if other.open.keys().chain(other.closed.keys()).any(|&id| self.holds(id)) {
            return false;
        }
        self.open.extend(other.open);
        self.closed.extend(other.closed);
        self.ended.extend(other.ended);
        self.ended.sort_by_key(|digest| digest.began_unix_ns);
        true
    }

    /// Every process that is kept apart, those that run the model first.
    pub fn digests(&self) -> Vec<Digest> {
        let open = self.open.values().map(|open| open.digest());
        let mut digests: Vec<_> = open.chain(self.ended.iter().cloned()).collect();
        digests.sort_by_key(|Digest { process, .. }| {
            (process.role != Role::Main, process.rank, process.pid, process.stream)
        });
        digests
    }

    pub fn blind_spot(&self) -> Option<&'static str> {
        (self.closed.len() > self.ended.len()).then_some(FOLDED)
    }

    pub fn holds(&self, id: StreamId) -> bool {
        self.open.contains_key(&id) || self.closed.contains_key(&id)
    }

    /// Merges a surplus worker into a later worker of the same parent. A worker stays if no later one
    /// has all its findings, so no finding is lost.
    fn fold_a_worker(&mut self) {
        let is_worker = |&at: &usize| self.ended[at].process.role.is_worker();
        let workers: Vec<_> = (0..self.ended.len()).filter(is_worker).collect();
        let middle = workers.get(KEPT_WORKERS..workers.len().saturating_sub(KEPT_WORKERS));
        let with_successor = |&at: &usize| {
            let siblings = self.later_siblings(at);
            let has_its_findings =
                |&&successor: &&usize| self.ended[successor].has_findings_of(&self.ended[at]);
            Some((at, *siblings.iter().find(has_its_findings)?, siblings))
        };
        // The earlier workers were tried before, and had to stay.
        let mut latest = middle.unwrap_or_default().iter().rev().take(KEPT_WORKERS);
        let Some((at, successor, siblings)) = latest.find_map(with_successor) else {
            return;
        };
        let worker = self.ended.remove(at);
        // The removal has moved each later one down.
        self.ended[successor - 1].add_counts(&worker);
        let later = self.ended.iter_mut().enumerate();
        let later = later.filter(|(index, _)| siblings.binary_search(&(index + 1)).is_ok());
        let mut later: Vec<_> = later.map(|(_, sibling)| &mut sibling.shared).collect();
        rules::fold_worker(&worker.shared, &mut later);
    }

    /// The ended workers of its rank that began after one, and before that rank's next main process.
    fn later_siblings(&self, worker: usize) -> Vec<usize> {
        let Digest { process, began_unix_ns: began, .. } = &self.ended[worker];
        let open = self.open.values().map(|open| open.process());
        let open = open.map(|it| (it.role, it.rank, it.started_unix_ns));
        let ended =
            self.ended.iter().map(|it| (it.process.role, it.process.rank, it.began_unix_ns));
        let next_main = (open.chain(ended))
            .filter(|(role, rank, start)| {
                (*role, *rank) == (Role::Main, process.rank) && start > began
            })
            .map(|(_, _, start)| start)
            .min();
        let is_sibling = |&at: &usize| {
            let other = &self.ended[at];
            (other.process.role, other.process.rank) == (process.role, process.rank)
                && next_main.is_none_or(|start| other.began_unix_ns < start)
        };
        (worker + 1..self.ended.len()).filter(is_sibling).collect()
    }
}
