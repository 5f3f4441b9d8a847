//! Times work on a GPU with an event before it and one after it, without waiting for either.

use std::collections::VecDeque;

use crate::KernelTiming;

/// About what two events measure with nothing between them.
const RESOLUTION_NS: u64 = 2_000;
/// About how long a thread that has waited takes to wake, and to record the second event.
const WAKING_NS: u64 = 100_000;
/// A span is timed if it lasts this many times what may be wrong with it.
const MIN_OVER_ERROR: u64 = 4;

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
    pending: VecDeque<(Ended<E>, T)>,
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
#[derive(Clone, Copy)]
pub struct Ended<E> {
    begun: Begun<E>,
    event: E,
    host_ns: u64,
    waited_ns: u64,
}

/// A span that the device has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<T> {
    /// The label that was given to [`Spans::keep`].
    pub label: T,
    /// When it started, by the host's clock.
    pub start_ns: u64,
    /// How long it lasted, by the device's clock.
    pub duration_ns: u64,
    /// When the host began it.
    pub launched_ns: u64,
    /// Whether its length is that of its work. A device that reaches the first event early waits
    /// inside the span for the launch.
    pub timing: KernelTiming,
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

    /// Ends a span, within which the host has waited `waited_ns` for the device.
    pub fn end<S: Stream<Event = E>>(
        &mut self,
        stream: &S,
        begun: Begun<E>,
        now_ns: u64,
        waited_ns: u64,
    ) -> Result<Ended<E>, S::Error> {
        Ok(Ended { begun, event: self.record_event(stream)?, host_ns: now_ns, waited_ns })
    }

    /// Keeps a span until the device has run it.
    pub fn keep(&mut self, ended: Ended<E>, label: T) {
        self.pending.push_back((ended, label));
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
        let Some(&(ended, _)) = self.pending.front() else { return Ok(None) };
        let (begun, end) = (ended.begun, ended.event);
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
        let launched_ns = begun.host_ns;
        let launching_ns =
            ended.host_ns.saturating_sub(launched_ns).saturating_sub(ended.waited_ns);
        let error_ns = if ended.waited_ns > 0 { WAKING_NS } else { RESOLUTION_NS }
            + launching_ns.min(ended.host_ns.saturating_sub(start_ns));
        let timing = if duration_ns >= error_ns * MIN_OVER_ERROR {
            KernelTiming::Events
        } else {
            KernelTiming::TooShort
        };
        Ok(self.pending.pop_front().map(|(_, label)| Span {
            label,
            start_ns,
            duration_ns,
            launched_ns,
            timing,
        }))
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
                let ended = spans.end(&device, begun, (host_ms + label) * MS, 0).unwrap();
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

    #[test]
    fn a_span_that_is_mostly_its_launch_is_too_short_to_time() {
        use KernelTiming::{Events, TooShort};
        // The work ahead of it, the host's time in it, the host's wait within that, and its length.
        for (ahead, call, waited, length, expected) in [
            (0, 10, 0, 11, TooShort),
            (0, 10, 0, 50, Events),
            (20, 10, 0, 1, Events),
            (0, 50, 49, 50, Events),
            (20, 22, 20, 2, TooShort),
        ] {
            let (device, mut spans) = (Device::default(), Spans::default());
            for (work, call, waited) in [(ahead, 0, 0), (length, call, waited)] {
                let begun = spans.begin(&device, 0).unwrap();
                device.busy_until.set(device.busy_until.get() + work);
                let ended = spans.end(&device, begun, call * MS, waited * MS).unwrap();
                spans.keep(ended, ());
            }
            device.reached.set(u64::MAX);
            let [_, span] = [(); 2].map(|()| spans.next(&device, 100 * MS).unwrap().unwrap());
            assert_eq!(span.timing, expected, "{ahead} {call} {waited} {length}");
        }
    }
}
