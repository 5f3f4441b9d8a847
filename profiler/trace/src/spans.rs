//! Times work on a GPU with an event before it and one after it, without waiting for either.

use std::collections::VecDeque;

/// A stream of a GPU, which reaches its events in the order in which they were recorded.
pub trait Stream {
    /// A place in the stream that the device stamps with its time.
    type Event: Copy;
    /// The driver's error.
    type Error;

    /// An event that can be recorded any number of times.
    fn create_event(&self) -> Result<Self::Event, Self::Error>;
    /// Queues `event` after all the work submitted to the stream so far.
    fn record(&self, event: Self::Event) -> Result<(), Self::Error>;
    /// Whether the device has reached `event`.
    fn has_reached(&self, event: Self::Event) -> Result<bool, Self::Error>;
    /// The time between two events that it has reached.
    fn milliseconds(&self, from: Self::Event, to: Self::Event) -> Result<f32, Self::Error>;
}

/// The spans of one stream whose times are yet to be read, each with a label of the type `T`.
pub struct Spans<E, T> {
    pending: VecDeque<(Begun<E>, E, T)>,
    free_events: Vec<E>,
    /// The start of the last span that was read, and when that was by the host's clock.
    anchor: Option<Begun<E>>,
}

/// The start of a span.
#[derive(Clone, Copy)]
pub struct Begun<E> {
    event: E,
    host_ns: u64,
}

/// A span whose start and end events have both been recorded.
pub struct Ended<E>(Begun<E>, E);

/// A span that the device has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<T> {
    /// The label that was given to [`Spans::keep`].
    pub label: T,
    /// When it started, by the host's clock.
    pub start_ns: u64,
    /// How long it lasted, by the device's clock.
    pub duration_ns: u64,
}

impl<E, T> Default for Spans<E, T> {
    fn default() -> Self {
        Self { pending: VecDeque::new(), free_events: Vec::new(), anchor: None }
    }
}

impl<E: Copy, T> Spans<E, T> {
    /// Starts a span. `now_ns` is the host's clock.
    pub fn begin<S: Stream<Event = E>>(
        &mut self,
        stream: &S,
        now_ns: u64,
    ) -> Result<Begun<E>, S::Error> {
        Ok(Begun { event: self.record_event(stream)?, host_ns: now_ns })
    }

    /// Ends a span.
    pub fn end<S: Stream<Event = E>>(
        &mut self,
        stream: &S,
        begun: Begun<E>,
    ) -> Result<Ended<E>, S::Error> {
        Ok(Ended(begun, self.record_event(stream)?))
    }

    /// Keeps a span until the device has run it.
    pub fn keep(&mut self, Ended(begun, end): Ended<E>, label: T) {
        self.pending.push_back((begun, end, label));
    }

    /// Forgets a span that will not be ended.
    pub fn abandon(&mut self, begun: Begun<E>) {
        self.free_events.push(begun.event);
    }

    /// How many spans are kept and not yet read.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Removes and returns the oldest span, if the device has run it.
    ///
    /// The host's and the device's clocks share no origin. A span's start is the previous span's
    /// start plus the gap that the device measured, clamped so that the span starts no earlier than
    /// its `begin` call and ends by now. Each span that begins on an idle device thus
    /// resynchronises the clocks.
    pub fn next<S: Stream<Event = E>>(
        &mut self,
        stream: &S,
        now_ns: u64,
    ) -> Result<Option<Span<T>>, S::Error> {
        let Some(&(begun, end, _)) = self.pending.front() else { return Ok(None) };
        if !stream.has_reached(end)? {
            return Ok(None);
        }
        let between = |from, to| stream.milliseconds(from, to).map(|it| f64::from(it) * 1e6);
        let duration_ns = between(begun.event, end)?.round() as u64;
        let by_device = match self.anchor {
            Some(anchor) => {
                anchor.host_ns.saturating_add_signed(between(anchor.event, begun.event)? as i64)
            }
            None => 0,
        };
        let start_ns = by_device.min(now_ns.saturating_sub(duration_ns)).max(begun.host_ns);
        let previous = self.anchor.replace(Begun { event: begun.event, host_ns: start_ns });
        self.free_events.extend(previous.map(|previous| previous.event).into_iter().chain([end]));
        Ok(self.pending.pop_front().map(|(.., label)| Span { label, start_ns, duration_ns }))
    }

    fn record_event<S: Stream<Event = E>>(&mut self, stream: &S) -> Result<E, S::Error> {
        let event = self.free_events.pop().map_or_else(|| stream.create_event(), Ok)?;
        stream.record(event).map(|()| event)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const MS: u64 = 1_000_000;

    /// Its clock is in milliseconds, and far from the host's.
    #[derive(Default)]
    struct Device {
        stamps: RefCell<Vec<u64>>,
        busy_until: Cell<u64>,
        reached: Cell<u64>,
    }

    impl Stream for Device {
        type Event = usize;
        type Error = ();

        fn create_event(&self) -> Result<usize, ()> {
            self.stamps.borrow_mut().push(0);
            Ok(self.stamps.borrow().len() - 1)
        }

        fn record(&self, event: usize) -> Result<(), ()> {
            self.stamps.borrow_mut()[event] = self.busy_until.get();
            Ok(())
        }

        fn has_reached(&self, event: usize) -> Result<bool, ()> {
            Ok(self.stamps.borrow()[event] <= self.reached.get())
        }

        fn milliseconds(&self, from: usize, to: usize) -> Result<f32, ()> {
            assert_eq!(self.has_reached(to), Ok(true));
            Ok((self.stamps.borrow()[to] - self.stamps.borrow()[from]) as f32)
        }
    }

    #[test]
    fn queued_work_follows_the_work_before_it_and_events_are_used_again() {
        let (device, mut spans) = (Device::default(), Spans::default());
        for round in 0..100 {
            let (host_ms, device_ms) = (100 * round, 100 * round + 7000);
            device.busy_until.set(device_ms);
            for (label, duration_ms) in [(0, 30), (1, 20)] {
                let begun = spans.begin(&device, (host_ms + label) * MS).unwrap();
                device.busy_until.set(device.busy_until.get() + duration_ms);
                let ended = spans.end(&device, begun).unwrap();
                spans.keep(ended, label);
            }
            let mut read = |ms| {
                device.reached.set(device_ms + ms);
                let span = spans.next(&device, (host_ms + ms) * MS).unwrap()?;
                Some((span.label, span.start_ns / MS - host_ms, span.duration_ns / MS))
            };
            assert_eq!(
                [29, 40, 49, 90].map(&mut read),
                [None, Some((0, 0, 30)), None, Some((1, 30, 20))]
            );
        }
        assert_eq!(device.stamps.borrow().len(), 5);
    }
}
