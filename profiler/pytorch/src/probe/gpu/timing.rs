//! Times each top-level op on its stream, by an event before it and one after.
//!
//! Nothing here waits, for the device or for another thread: an op that would have to is not timed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use dltop_pytorch_core::{Device, Event, Name, Sink, TopLevelOp};
use dltop_record::Recorder;
use dltop_trace::spans::{Begun, Ended, Span, Spans};
use dltop_trace::{Kernel, KernelKind, NameId, Timestamp};

use super::parts::{IS_BUSY, TIMES};
use crate::probe::encoder::Encoder;
use crate::sys::Failure;
use crate::sys::cuda::{Event as DeviceEvent, Stream, StreamId};

/// Torch has about a hundred streams for each device, and programs use a few.
const MAX_STREAMS: usize = 256;
/// Far more than a device queues.
const MAX_PENDING: usize = 1 << 13;
/// An op reads the times of at most so many earlier ones, so that none is held up for long.
const MAX_READ: usize = 8;
/// Even a device that keeps up has not reached the events of the last few ops.
const IN_FLIGHT: usize = 4;
/// By how much the device's clock may seem to have run ahead of the host's.
const SLACK_NS: u64 = 2_000_000;

/// One stream of one device. Its position is its number in the trace.
static LANES: [OnceLock<Lane>; MAX_STREAMS] = [const { OnceLock::new() }; MAX_STREAMS];

struct Lane {
    stream: StreamId,
    spans: Mutex<Spans<DeviceEvent, Label>>,
}

/// A kernel whose times are not known yet.
pub struct Launch {
    name: Name,
    kernel: Kernel,
    /// The recording that it belongs to.
    epoch: u64,
}

/// `None` for an op that proved to launch nothing.
type Label = Option<Launch>;

/// The timing of the op that a thread is in.
#[derive(Default)]
pub struct Timer {
    begun: Option<(usize, Begun<DeviceEvent>)>,
    ended: Option<(usize, Ended<DeviceEvent>)>,
    /// The events of ops that went untimed, which wait to go back to their lanes.
    unended: Vec<(usize, Begun<DeviceEvent>)>,
    unkept: Vec<(usize, Ended<DeviceEvent>)>,
    /// Earlier ops, which the device has run.
    finished: Vec<Span<Label>>,
}

impl Timer {
    /// Comes just before an op on `device`, on which it may have a tensor. Returns whether the op is
    /// only being captured into a graph.
    pub fn begin(&mut self, recorder: &Recorder, device: Device, has_tensor: bool) -> bool {
        self.unkept.extend(self.ended.take());
        let mut is_captured = false;
        attempt(|| {
            let Some(index) = device.cuda_index() else { return Ok(()) };
            let Some(stream) = Stream::current(index, has_tensor)? else { return Ok(()) };
            is_captured = stream.is_capturing()?;
            if is_captured {
                return Ok(());
            }
            let (number, lane) = lane_of(&stream)?;
            let Ok(mut spans) = lane.spans.try_lock() else { return Ok(()) };
            self.return_events(number, &mut spans);
            read(&mut spans, &stream, recorder, MAX_READ, &mut self.finished)?;
            if spans.pending() < MAX_PENDING {
                self.begun = Some((number, spans.begin(&stream, recorder.now().0)?));
            }
            Ok(())
        });
        is_captured
    }

    /// It comes before any new event is taken from the lane, so few are ever left waiting.
    fn return_events(&mut self, lane: usize, spans: &mut Spans<DeviceEvent, Label>) {
        for (_, begun) in self.unended.extract_if(.., |(number, _)| *number == lane) {
            spans.abandon(begun);
        }
        for (_, ended) in self.unkept.extract_if(.., |(number, _)| *number == lane) {
            spans.keep(ended, None);
        }
    }

    /// Comes just after the op.
    pub fn end(&mut self) {
        let Some((number, begun)) = self.begun.take() else { return };
        attempt(|| {
            let Some(lane) = LANES[number].get() else { return Ok(()) };
            let Ok(mut spans) = lane.spans.try_lock() else {
                self.unended.push((number, begun));
                return Ok(());
            };
            // A custom op may have changed streams, or begun a capture.
            match Stream::current(lane.stream.device, true)? {
                Some(stream) if stream.id() == lane.stream && !stream.is_capturing()? => {
                    self.ended = Some((number, spans.end(&stream, begun)?));
                }
                _ => spans.abandon(begun),
            }
            Ok(())
        });
    }

    /// Follows the op's record. An op that proved to be a view has no `kind` of kernel.
    pub fn write(&mut self, sink: &mut Encoder<'_>, op: &TopLevelOp, kind: Option<KernelKind>) {
        if let Some((number, _)) = self.ended
            && let Some(lane) = LANES[number].get()
            && let Ok(mut spans) = lane.spans.try_lock()
            && let Some((_, ended)) = self.ended.take()
        {
            let launch = kind.map(|kind| {
                let kernel = Kernel {
                    name: NameId::default(),
                    kind,
                    device: lane.stream.device as u32,
                    stream: number as u32,
                    op: Some(op.id),
                    start: Timestamp::default(),
                    duration_ns: 0,
                };
                Launch { name: op.name.clone(), kernel, epoch: sink.epoch() }
            });
            spans.keep(ended, launch);
        }
        write_finished(sink, &mut self.finished);
    }
}

/// What the devices have run by now, as the program ends.
pub fn read_the_rest(recorder: &Recorder) -> Vec<Span<Label>> {
    let mut finished = Vec::new();
    for lane in LANES.iter().map_while(OnceLock::get) {
        // The lane's own stream may be gone, and its events do not need it.
        attempt(|| match (Stream::enter(lane.stream.device, true)?, lane.spans.try_lock()) {
            (Some(stream), Ok(mut spans)) => {
                read(&mut spans, &stream, recorder, MAX_PENDING, &mut finished)
            }
            _ => Ok(()),
        });
    }
    finished
}

fn attempt(body: impl FnOnce() -> Result<(), Failure>) {
    if TIMES.is_on()
        && let Err(failure) = body()
    {
        TIMES.stand_down(&failure);
        IS_BUSY.store(false, Relaxed);
    }
}

fn lane_of(stream: &Stream) -> Result<(usize, &'static Lane), Failure> {
    let new = || Lane { stream: stream.id(), spans: Mutex::default() };
    let mut lanes = LANES.iter().map(|lane| lane.get_or_init(new)).enumerate();
    let found = lanes.find(|(_, lane)| lane.stream == stream.id());
    found.ok_or_else(|| format!("the program has more than {MAX_STREAMS} streams"))
}

/// Reads up to `limit` times, and checks each against the host's clock.
fn read(
    spans: &mut Spans<DeviceEvent, Label>,
    stream: &Stream,
    recorder: &Recorder,
    limit: usize,
    finished: &mut Vec<Span<Label>>,
) -> Result<(), Failure> {
    for _ in 0..limit {
        let Some(span) = spans.next(stream, recorder.now().0)? else {
            IS_BUSY.store(spans.pending() > IN_FLIGHT, Relaxed);
            break;
        };
        if span.duration_ns - span.duration_ns / 64
            > recorder.now().0.saturating_sub(span.start_ns) + SLACK_NS
        {
            return Err("an op seems to have run for longer than it has existed".into());
        }
        finished.push(span);
    }
    Ok(())
}

pub fn write_finished(sink: &mut Encoder<'_>, finished: &mut Vec<Span<Label>>) {
    for Span { label, start_ns, duration_ns } in finished.drain(..) {
        if let Some(Launch { name, kernel, .. }) = label.filter(|it| it.epoch == sink.epoch()) {
            sink.push(Event::Kernel(
                name,
                Kernel { start: Timestamp(start_ns), duration_ns, ..kernel },
            ));
        }
    }
}
