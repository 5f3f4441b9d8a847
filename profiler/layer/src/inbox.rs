//! Events that wait to be translated, which another thread does.
//!
//! The program's thread only copies an event's fields, and takes the backtrace if one is needed.

use std::fmt::Debug;
use std::mem;
use std::sync::Arc;

use dltop_record::thread_id;
use dltop_trace::{GenerationalMap, OpFlags, ThreadId, Timestamp};
use foldhash::HashSet;
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata};

use crate::backtraces::Backtraces;
use crate::fields::EventKind;
use crate::translate::MAX_REMEMBERED;

/// An event, or the end of an entry into a span.
pub(crate) struct Arrival {
    pub metadata: &'static Metadata<'static>,
    pub subject: Subject,
    pub thread: ThreadId,
    pub time: Timestamp,
    /// The names of the spans around an op.
    pub scope: Option<String>,
    /// The return addresses of its thread, if its line has whole stacks.
    pub callers: Option<Arc<[usize]>>,
    /// It is no packed field, as an event's must lose a debugger's pauses before the clock moves on.
    pub duration_ns: u64,
    /// The layer's time on the program's thread.
    pub cost_ns: u64,
    /// How many of the batch's bytes hold its fields.
    length: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Event(EventKind),
    Span,
}

impl Arrival {
    #[inline]
    pub fn new(metadata: &'static Metadata<'static>, subject: Subject, time: Timestamp) -> Self {
        let thread = thread_id();
        let (scope, callers, duration_ns, cost_ns, length) = Default::default();
        Self { metadata, subject, thread, time, scope, callers, duration_ns, cost_ns, length }
    }
}

/// Arrivals in their order.
#[derive(Default)]
pub(crate) struct Batch {
    /// The recording that they belong to.
    pub epoch: u64,
    arrivals: Vec<Arrival>,
    /// For each field its index, its [`Tag`] and its value.
    fields: Vec<u8>,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        self.fields.len() + self.arrivals.len() * size_of::<Arrival>()
    }

    /// Empties it, and gives `each` the arrivals with their fields.
    pub fn drain(&mut self, mut each: impl FnMut(Arrival, Packed<'_>)) {
        let mut rest = &self.fields[..];
        for arrival in self.arrivals.drain(..) {
            let (bytes, metadata);
            ((bytes, rest), metadata) = (rest.split_at(arrival.length), arrival.metadata);
            each(arrival, Packed { metadata, bytes });
        }
        self.fields.clear();
    }
}

pub(crate) struct Inbox {
    pub batch: Batch,
    /// The identities of the latest ops, and the lines and columns at which one has come again.
    identities: GenerationalMap<u128, ()>,
    traced: HashSet<(u64, u64)>,
    backtraces: Backtraces,
}

impl Default for Inbox {
    fn default() -> Self {
        let (batch, traced, backtraces) = Default::default();
        Self { batch, identities: GenerationalMap::new(MAX_REMEMBERED), traced, backtraces }
    }
}

impl Inbox {
    /// Forgets what is left of an earlier recording.
    #[inline]
    pub fn follow_epoch(&mut self, epoch: u64) {
        if self.batch.epoch != epoch {
            self.batch = Batch { epoch, ..Batch::default() };
            self.identities.clear();
        }
    }

    /// Copies the fields of the event that is arriving. Returns `false` for an op whose tensors are
    /// about to be shown, which cannot wait.
    #[inline]
    pub fn copy(&mut self, event: &Event<'_>, kind: EventKind, arrival: &mut Arrival) -> bool {
        let start = self.batch.fields.len();
        let mut packer = Packer { bytes: &mut self.batch.fields, seen: Seen::default() };
        event.record(&mut packer);
        let Seen { place, identity, flags, duration_ns, is_backward, is_inspected } = packer.seen;
        arrival.duration_ns = duration_ns;
        if is_inspected {
            self.batch.fields.truncate(start);
        }
        arrival.length = self.batch.fields.len() - start;

        let begins_tracing = match kind {
            EventKind::Op if is_backward => return !is_inspected,
            EventKind::Op => !flags.contains(OpFlags::VIEW) && self.has_seen(identity),
            EventKind::Load | EventKind::Step => true,
            EventKind::Wait | EventKind::Training => false,
            _ => return true,
        };
        if kind == EventKind::Step {
            self.identities.age();
        }
        if begins_tracing {
            self.traced.insert(place);
        }
        if self.traced.contains(&place) {
            arrival.callers = Some(self.backtraces.take());
        }
        !is_inspected
    }

    /// Adds an arrival, whose fields have just been copied if it has any.
    #[inline]
    pub fn push(&mut self, arrival: Arrival) {
        self.batch.arrivals.push(arrival);
    }

    /// Exchanges what has arrived for an empty batch.
    pub fn swap(&mut self, empty: &mut Batch) {
        empty.epoch = self.batch.epoch;
        mem::swap(&mut self.batch, empty);
    }

    fn has_seen(&mut self, identity: u128) -> bool {
        let has_seen = self.identities.get(identity).is_some();
        if !has_seen {
            self.identities.insert(identity, ());
        }
        has_seen
    }
}

/// The type of a field's value.
struct Tag;

impl Tag {
    const U64: u8 = 0;
    const U128: u8 = 1;
    const F64: u8 = 2;
    const BOOL: u8 = 3;
    const STR: u8 = 4;
    const BYTES: u8 = 5;
}

/// The fields that the program's thread needs.
#[derive(Default)]
struct Seen {
    place: (u64, u64),
    identity: u128,
    flags: OpFlags,
    duration_ns: u64,
    is_backward: bool,
    is_inspected: bool,
}

struct Packer<'a> {
    bytes: &'a mut Vec<u8>,
    seen: Seen,
}

impl Packer<'_> {
    /// Every value starts with a word, which for a string is its length.
    #[inline(always)]
    fn word(&mut self, field: &Field, tag: u8, word: u64) -> &mut Vec<u8> {
        self.bytes.extend_from_slice(&[field.index() as u8, tag]);
        self.bytes.extend_from_slice(&word.to_ne_bytes());
        self.bytes
    }
}

impl Visit for Packer<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "line" => self.seen.place.0 = value,
            "column" => self.seen.place.1 = value,
            "flags" => self.seen.flags = OpFlags::from_bits_retain(value as u32),
            "duration_ns" => return self.seen.duration_ns = value,
            "forward" => self.seen.is_backward = true,
            _ => {}
        }
        self.word(field, Tag::U64, value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.seen.identity = value;
        self.word(field, Tag::U128, 16).extend_from_slice(&value.to_ne_bytes());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.word(field, Tag::F64, value.to_bits());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.seen.is_inspected |= value && field.name() == "inspected";
        self.word(field, Tag::BOOL, value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.word(field, Tag::STR, value.len() as u64).extend_from_slice(value.as_bytes());
    }

    fn record_bytes(&mut self, field: &Field, value: &[u8]) {
        self.word(field, Tag::BYTES, value.len() as u64).extend_from_slice(value);
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}

/// The fields of an event that has waited.
pub(crate) struct Packed<'a> {
    metadata: &'static Metadata<'static>,
    bytes: &'a [u8],
}

impl Packed<'_> {
    /// As [`Event::record`].
    pub fn record(mut self, visitor: &mut impl Visit) {
        let mut fields = self.metadata.fields().iter();
        while let Some((&[index, tag, word @ ..], rest)) = self.bytes.split_first_chunk::<10>() {
            let Some(field) = fields.find(|field| field.index() == usize::from(index)) else {
                return;
            };
            let word = u64::from_ne_bytes(word);
            let has_more = matches!(tag, Tag::U128 | Tag::STR | Tag::BYTES);
            let more;
            (more, self.bytes) = rest.split_at(if has_more { word as usize } else { 0 });
            match tag {
                Tag::U64 => visitor.record_u64(&field, word),
                Tag::U128 => visitor.record_u128(&field, bytemuck::pod_read_unaligned(more)),
                Tag::F64 => visitor.record_f64(&field, f64::from_bits(word)),
                Tag::BOOL => visitor.record_bool(&field, word != 0),
                Tag::STR => visitor.record_str(&field, str::from_utf8(more).unwrap_or_default()),
                _ => visitor.record_bytes(&field, more),
            }
        }
    }
}
