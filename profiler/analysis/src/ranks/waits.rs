//! Works out which call a stalled rank waits in, and for whom.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{CollectiveKind, StalledCall, ThreadState, TimeKind};
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::tracker::{GroupKey, GroupSummary, Stalled, Thread};
use crate::{Place, ProcessSummary};

/// A rank that is alive has written events for as long as another has waited for it, less this.
const MAX_LAG_NS: u64 = 5_000_000_000;

/// What a loop that polls a call's work asks it.
const IS_COMPLETED: &str = "is_completed";

/// A collective call that a rank waits in.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Call {
    /// `all_reduce`. Where only the stack is known, the function that the program has called.
    pub name: Arc<str>,
    /// Its group, for people.
    pub group: Option<Arc<str>>,
    /// Its number in that group, if the ranks' numbers agree.
    pub sequence: Option<u64>,
    /// Its size.
    pub bytes: Option<u64>,
    /// For a send or a receive, the other rank.
    pub peer: Option<u32>,
    /// Where it was made.
    pub site: Option<Place>,
}

impl Call {
    /// Whether it takes what one rank hands out, as the ranks of a server do between requests.
    pub(super) fn takes_orders(&self) -> bool {
        use CollectiveKind::{Broadcast, Receive, Scatter};
        matches!(CollectiveKind::named(&self.name), Some(Broadcast | Receive | Scatter))
    }
}

#[derive(Clone)]
pub(super) struct Wait {
    pub call: Call,
    /// The ranks that have not made the call. `None` if only the stack shows the wait.
    pub missing: Option<Arc<[u32]>>,
    /// Whether another rank has made another call in its place.
    pub is_mismatched: bool,
    /// Its group, and how long the rank has waited in it.
    group: Option<(GroupKey, u64)>,
}

impl Wait {
    /// Whether a rank that is waited for has written nothing for much of that time.
    pub fn finds_silent(&self, other: &ProcessSummary) -> bool {
        let Some((key, waited_ns)) = &self.group else { return false };
        let other = &other.communication;
        other.groups.values().any(|group| {
            let (sequence, time) = group.latest;
            group.key == *key
                && sequence > 0
                && other.last_heard.ns_since(time).saturating_add(MAX_LAG_NS) < *waited_ns
        })
    }
}

/// What must be equal in the calls that the ranks make together.
type Signature = (CollectiveKind, u64);

/// One group, as all its ranks have it.
#[derive(Default)]
struct Ledger {
    /// The number of each rank's latest collective.
    latest: HashMap<u32, u64>,
    /// The ranks that are in a collective.
    open: HashSet<u32>,
    /// The first signature of each number, or `None` once they differ.
    signatures: HashMap<u64, Option<Signature>>,
    /// The number of the latest send or receive of each rank with each peer.
    between: HashMap<(u32, CollectiveKind, Option<u32>), u64>,
    has_partial_counts: bool,
    /// The ranks that have not made the collective of each number.
    missing: HashMap<u64, Arc<[u32]>>,
}

pub(super) struct Ledgers(BTreeMap<GroupKey, Ledger>);

impl Ledgers {
    pub fn of<'a>(
        ranks: impl Iterator<Item = (u32, &'a ProcessSummary, Option<&'a Stalled>)>,
    ) -> Self {
        let mut ledgers = BTreeMap::<_, Ledger>::new();
        for (rank, process, stalled) in ranks {
            let groups = &process.communication.groups;
            for group in groups.values() {
                let ledger = ledgers.entry(group.key.clone()).or_default();
                ledger.has_partial_counts |= !group.is_counted_whole;
                // After a failure a rank may have gone on, so only its picture counts.
                ledger.latest.insert(rank, if stalled.is_some() { 0 } else { group.latest.0 });
            }
            for (call, _) in stalled.iter().flat_map(|stalled| &stalled.calls) {
                let group = groups.get(&call.collective.call.group);
                if let Some(ledger) = group.and_then(|group| ledgers.get_mut(&group.key)) {
                    ledger.add(rank, call);
                }
            }
        }
        Self(ledgers)
    }

    /// What a stalled rank waits in, if it waits for others.
    pub fn wait_of(
        &mut self,
        rank: u32,
        process: &ProcessSummary,
        stalled: &Stalled,
    ) -> Option<Wait> {
        let thread = stalled.threads.first();
        let mut first_open = None;
        for (call, site) in &stalled.calls {
            let Some(group) = process.communication.groups.get(&call.collective.call.group) else {
                continue;
            };
            if call.is_open == Some(false) || thread.is_some_and(|it| !may_wait(it, call.is_open)) {
                continue;
            }
            let (missing, is_mismatched) = self.0.get_mut(&group.key)?.judge(rank, call, group);
            let is_unmatched = is_mismatched || !missing.is_empty();
            let wait = || {
                let (id, bytes) = (call.collective.call, call.collective.bytes);
                let is_numbered = group.is_counted_whole && !id.kind.is_between_two();
                let waited_ns = stalled.time.ns_since(call.collective.time);
                Wait {
                    call: Call {
                        name: id.kind.name().into(),
                        group: Some(group.title.clone()),
                        sequence: is_numbered.then_some(id.sequence),
                        bytes: Some(bytes).filter(|&bytes| bytes > 0),
                        peer: id.peer,
                        site: site.clone(),
                    },
                    missing: Some(missing.clone()),
                    is_mismatched,
                    group: Some((group.key.clone(), waited_ns)),
                }
            };
            if is_unmatched {
                return Some(wait());
            }
            if call.is_open == Some(true) {
                first_open.get_or_insert_with(wait);
            }
        }
        first_open.or_else(|| by_stack(thread?, process.has_only_stalls()))
    }
}

impl Ledger {
    fn add(&mut self, rank: u32, &StalledCall { collective, is_open }: &StalledCall) {
        use CollectiveKind::{AllGather, AllReduce, Broadcast, Reduce};
        let call = collective.call;
        if call.kind.is_between_two() {
            let latest = self.between.entry((rank, call.kind, call.peer)).or_default();
            return *latest = call.sequence.max(*latest);
        }
        let latest = self.latest.entry(rank).or_default();
        *latest = call.sequence.max(*latest);
        if is_open == Some(true) {
            self.open.insert(rank);
        }
        let has_one_size = matches!(call.kind, AllReduce | Broadcast | Reduce | AllGather);
        let signature = (call.kind, if has_one_size { collective.bytes } else { 0 });
        self.signatures
            .entry(call.sequence)
            .or_insert(Some(signature))
            .take_if(|it| *it != signature);
    }

    /// The ranks that are missing from a call, and whether any has made another in its place.
    fn judge(&mut self, rank: u32, call: &StalledCall, group: &GroupSummary) -> (Arc<[u32]>, bool) {
        let (id, is_open) = (call.collective.call, call.is_open == Some(true));
        if self.has_partial_counts && !is_open {
            return Default::default();
        }
        if id.kind.is_between_two() {
            let answer = match id.kind {
                CollectiveKind::Send => CollectiveKind::Receive,
                _ => CollectiveKind::Send,
            };
            let has_answered = |peer: u32| {
                self.between.get(&(peer, answer, Some(rank))).is_some_and(|&it| it >= id.sequence)
            };
            let peers = group.members.iter().copied().filter(|&it| it != rank);
            let peers = peers.filter(|&it| id.peer.is_none_or(|peer| peer == it));
            return (peers.filter(|&it| is_open || !has_answered(it)).collect(), false);
        }
        let is_behind = |member: &u32| match self.has_partial_counts {
            true => !self.open.contains(member),
            false => self.latest.get(member).is_none_or(|&latest| latest < id.sequence),
        };
        let missing = || group.members.iter().copied().filter(is_behind).collect();
        let missing = self.missing.entry(id.sequence).or_insert_with(missing).clone();
        (missing, !self.has_partial_counts && self.signatures.get(&id.sequence) == Some(&None))
    }
}

/// Whether a thread may be waiting for a call. A GPU's call returns at once, and its thread waits in
/// some later op, where it may spin.
fn may_wait(thread: &Thread, is_open: Option<bool>) -> bool {
    let is_communicating = thread.kind == TimeKind::Communication || is_in_distributed(thread);
    match is_open {
        Some(_) => {
            is_communicating && thread.state == ThreadState::Blocked || thread.polls(IS_COMPLETED)
        }
        None => {
            let is_native = matches!(thread.kind, TimeKind::Ops | TimeKind::Python);
            !thread.has_moved && (is_communicating || is_native)
        }
    }
}

fn is_in_distributed(thread: &Thread) -> bool {
    thread.frames.last().is_some_and(is_of_distributed)
}

fn is_of_distributed(frame: &Place) -> bool {
    frame.file.contains("/torch/distributed/") && !frame.file.contains("/elastic/")
}

/// The wait that a stack shows, where no call was recorded. From outside, a backward pass that is
/// blocked is taken to wait for its gradients' reduction.
fn by_stack(thread: &Thread, is_from_outside: bool) -> Option<Wait> {
    let innermost = thread.frames.last()?;
    let functions = || {
        let callees = thread.callees().iter().filter(|frame| is_of_distributed(frame));
        callees.filter_map(|frame| frame.function.as_deref()).filter(|&name| name != "wrapper")
    };
    let name = match &*innermost.file {
        _ if is_from_outside && thread.polls(IS_COMPLETED) => IS_COMPLETED,
        _ if thread.state != ThreadState::Blocked => return None,
        _ if is_in_distributed(thread) => {
            functions().find(|name| CollectiveKind::named(name).is_some()).or(functions().next())?
        }
        _ if !is_from_outside => return None,
        file if file.contains("/torch/autograd/") => "backward",
        file if file.ends_with("/torch/nn/parallel/distributed.py") => "DistributedDataParallel",
        _ => Some("wait").filter(|_| innermost.text().is_some_and(|it| it.contains(".wait()")))?,
    };
    let call = Call { name: name.into(), site: thread.line().cloned(), ..Call::default() };
    Some(Wait { call, missing: None, is_mismatched: false, group: None })
}
