//! The small numbers by which records refer to each other. Each is valid within one stream.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $inner);
    };
}

id! {
    /// One recording of one process. A pid would not do: it is reused, also across machines.
    StreamId(u64)
}
id! {
    /// Refers to a [`Name`](super::Name).
    NameId(u32)
}
id! {
    /// A call stack: refers to its innermost [`Frame`](super::Frame).
    StackId(u32)
}
id! {
    /// Refers to a [`Layout`](super::Layout). A later segment may redefine the number.
    LayoutId(u32)
}
id! {
    /// An activity: the steps of one loop, of one kind of request or of one test.
    ActivityId(u32)
}
id! {
    /// Refers to a [`Group`](super::Group).
    GroupId(u32)
}
id! {
    /// A thread, numbered in the order of appearance.
    ThreadId(u32)
}
id! {
    /// A top-level op, or a value that came from outside any op. Ids increase in the order of the
    /// records.
    OpId(u64)
}
id! {
    /// A value number: the id of the first op that computed the value. Equal numbers are equal
    /// values by lineage.
    ValueId(u64)
}
id! {
    /// Nanoseconds since [`Process::started_unix_ns`](super::Process::started_unix_ns).
    Timestamp(u64)
}

impl StreamId {
    /// The stream of dltop itself, which opens and closes a saved trace.
    pub const SESSION: Self = Self(0);

    /// An id that no other stream has, here or on another machine.
    pub fn random() -> Self {
        // A forked child inherits the hasher's keys, so the pid and the time go in too.
        let seed = (std::process::id(), SystemTime::now());
        Self(RandomState::new().hash_one(seed).max(1))
    }
}

impl OpId {
    /// The number of the value that this op is the first to compute.
    pub fn as_value(self) -> ValueId {
        ValueId(self.0)
    }
}

impl Timestamp {
    /// Nanoseconds from `earlier` to this time, or zero when it is not earlier.
    pub fn ns_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}
