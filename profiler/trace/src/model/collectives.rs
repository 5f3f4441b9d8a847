//! The calls by which the ranks of a job exchange tensors.

use serde::{Deserialize, Serialize};

use super::{GroupId, StackId, Timestamp};

/// Some ranks that make collective calls together, through one backend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// The number that stands for it.
    pub id: GroupId,
    /// Its name, which is the same in each of its ranks.
    pub name: String,
    /// What the program calls it, or nothing.
    pub description: String,
    /// `gloo`, `nccl`.
    pub backend: String,
    /// Its ranks in the job.
    pub members: Vec<u32>,
    /// A hash of where its ranks met, which tells jobs that run side by side apart. 0 if unknown.
    pub job: u32,
    /// Whether its calls are counted from its first on. Only then do the ranks' numbers agree.
    pub is_counted_whole: bool,
}

/// A rank makes a collective call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collective {
    /// Which call it is.
    pub call: CallId,
    /// The size of the tensors that it is given first: those that it fills, or sends.
    pub bytes: u64,
    /// If it reduces a bucket of `DistributedDataParallel`'s gradients, a number for that bucket.
    pub bucket: Option<u64>,
    /// Where it is made.
    pub stack: Option<StackId>,
    /// When.
    pub time: Timestamp,
}

/// Tells a call from the others of its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId {
    /// Its group.
    pub group: GroupId,
    /// What it does.
    pub kind: CollectiveKind,
    /// Its number in the group, from 1. Sends to each peer, and receives from each, are counted apart.
    pub sequence: u64,
    /// For a send or a receive, the other rank in the job, unless any will do.
    pub peer: Option<u32>,
}

/// A [`Collective`] is over. Only a backend that works on the host shows that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CollectiveEnd {
    /// The call.
    pub call: CallId,
    /// When it was made.
    pub start: Timestamp,
    /// How long it has taken, with the wait for the other ranks.
    pub duration_ns: u64,
}

open_enum! {
    /// What a [`Collective`] does.
    CollectiveKind {
        /// Every rank gets the sum, or the like, of all.
        AllReduce = 0,
        /// Every rank gets one rank's.
        Broadcast = 1,
        /// One rank gets the sum.
        Reduce = 2,
        /// Every rank gets every rank's.
        AllGather = 3,
        /// One rank gets every rank's.
        Gather = 4,
        /// Each rank gets a part of one rank's.
        Scatter = 5,
        /// Each rank gets a part of the sum.
        ReduceScatter = 6,
        /// Each rank gets a part of every rank's.
        AllToAll = 7,
        /// Every rank waits for all.
        Barrier = 8,
        /// A tensor goes to one rank.
        Send = 9,
        /// A tensor comes from one rank.
        Receive = 10,
    }
}

/// Each kind with its name in `torch.distributed`. A name comes before those that it starts with.
const NAMES: [(CollectiveKind, &str); 11] = [
    (CollectiveKind::AllReduce, "all_reduce"),
    (CollectiveKind::Broadcast, "broadcast"),
    (CollectiveKind::ReduceScatter, "reduce_scatter"),
    (CollectiveKind::Reduce, "reduce"),
    (CollectiveKind::AllGather, "all_gather"),
    (CollectiveKind::Gather, "gather"),
    (CollectiveKind::Scatter, "scatter"),
    (CollectiveKind::AllToAll, "all_to_all"),
    (CollectiveKind::Barrier, "barrier"),
    (CollectiveKind::Send, "send"),
    (CollectiveKind::Receive, "recv"),
];

impl CollectiveKind {
    /// The kind of a function or a method, however torch spells it: `_allgather_base`, `all_gather_object`.
    pub fn named(name: &str) -> Option<Self> {
        let letters = |text: &str| text.replace('_', "").to_ascii_lowercase();
        let name = letters(name);
        let name = name.trim_start_matches("sparse").trim_start_matches("monitored");
        NAMES.iter().find(|(_, known)| name.starts_with(&letters(known))).map(|&(kind, _)| kind)
    }

    /// Its name in `torch.distributed`.
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(kind, _)| *kind == self).map_or("collective", |(_, name)| name)
    }

    /// Whether it is between two ranks, so that the rest of its group take no part.
    pub fn is_between_two(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}
