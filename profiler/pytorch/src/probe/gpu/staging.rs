//! Copies small samples of tensors from a GPU, with no wait. They are collected once they have arrived.

use std::collections::VecDeque;
use std::ops::Range;

use dltop_trace::measure::Runs;
use dltop_trace::spans::Stream as _;

use super::parts::LAYERS;
use crate::sys::cuda::{Event, Pinned, Stream};
use crate::sys::{Failure, Storage};

/// A sample that finds no room is left out.
const RING_BYTES: usize = 16 << 20;

struct Transfer<T> {
    device: i8,
    /// Counted from the ring's first use, so it only rises.
    span: Range<usize>,
    done: Event,
    purpose: T,
}

/// `T` is what the caller keeps with each copy.
pub struct Staging<T> {
    ring: Option<Pinned>,
    next: usize,
    under_way: VecDeque<Transfer<T>>,
    /// With the device of each.
    spare_events: Vec<(i8, Event)>,
}

impl<T> Default for Staging<T> {
    fn default() -> Self {
        Self { ring: None, next: 0, under_way: VecDeque::new(), spare_events: Vec::new() }
    }
}

impl<T> Staging<T> {
    pub fn is_empty(&self) -> bool {
        self.under_way.is_empty()
    }

    /// Queues a copy of `runs` of the bytes in `span`, behind the work of torch's current stream.
    /// Returns whether it has.
    pub fn start(
        &mut self,
        storage: Storage<'_>,
        span: Range<usize>,
        runs: Runs,
        purpose: T,
    ) -> bool {
        let Some(device) = storage.device().cuda_index().filter(|_| LAYERS.is_on()) else {
            return false;
        };
        let length = runs.count * runs.length;
        let fits_before_the_end = self.next % RING_BYTES + length <= RING_BYTES;
        let start =
            if fits_before_the_end { self.next } else { self.next.next_multiple_of(RING_BYTES) };
        let oldest = self.under_way.front().map_or(start, |it| it.span.start);
        if start + length - oldest > RING_BYTES || !storage.holds(&span) {
            return false;
        }
        let queue = || -> Result<bool, Failure> {
            let Some(stream) = Stream::current(device, true)? else { return Ok(false) };
            if stream.is_capturing()? {
                return Ok(false);
            }
            let ring = match &mut self.ring {
                Some(ring) => ring,
                none => none.insert(stream.allocate_pinned(RING_BYTES)?),
            };
            let done = match self.spare_events.iter().rposition(|(own, _)| *own == device) {
                Some(at) => self.spare_events.swap_remove(at).1,
                None => stream.create_event()?,
            };
            stream.start_copy(&stream.locate(storage, span)?, runs, ring, start % RING_BYTES)?;
            stream.record(done)?;
            self.next = start + length;
            self.under_way.push_back(Transfer { device, span: start..self.next, done, purpose });
            Ok(true)
        };
        queue().inspect_err(|failure| LAYERS.stand_down(failure)).unwrap_or(false)
    }

    /// Hands over the copies that have arrived, the oldest first. One that has failed has no bytes.
    pub fn collect(&mut self, mut take: impl FnMut(T, Vec<u8>)) {
        while let Some(&Transfer { device, done, .. }) = self.under_way.front() {
            let has_arrived = Stream::enter(device, true)
                .and_then(|stream| stream.ok_or("its context has gone")?.has_reached(done))
                .inspect_err(|failure| LAYERS.stand_down(failure));
            let Some(Transfer { span, purpose, .. }) =
                self.under_way.pop_front_if(|_| has_arrived != Ok(false))
            else {
                return;
            };
            let start = span.start % RING_BYTES;
            let ring = self.ring.as_ref().filter(|_| has_arrived.is_ok());
            self.spare_events.push((device, done));
            take(
                purpose,
                ring.and_then(|ring| ring.read(start..start + span.len())).unwrap_or_default(),
            );
        }
    }
}
