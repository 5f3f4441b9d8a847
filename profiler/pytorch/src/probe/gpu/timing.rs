//! Times each top-level op on its stream, by an event before it and one after, unless kernels are traced.
//!
//! Nothing here waits, for the device or for another thread: an op that would have to is not timed.

use std::sync::atomic::{AtomicI8, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use dltop_pytorch_core::{Device, Event, Name, Sink, TopLevelOp};
use dltop_record::Recorder;
use dltop_trace::spans::{Begun, Ended, Span, Spans};
use dltop_trace::{Kernel, KernelKind, KernelTiming, MarkKind, NameId, QueueMark, Timestamp};

use super::parts::{self, IS_BUSY, KERNELS, TIMES};
use super::waits;
use crate::probe::encoder::Encoder;
use crate::probe::process::Probe;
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
/// The device of the last op, or -1.
static LAST_DEVICE: AtomicI8 = AtomicI8::new(-1);

struct Lane {
    stream: StreamId,
    spans: Mutex<Spans<DeviceEvent, Label>>,
}

/// A kernel whose times are not known yet.
struct Launch {
    name: Name,
    kernel: Kernel,
    /// The recording that it belongs to.
    epoch: u64,
}

enum Label {
    Op(Launch),
    /// A [`QueueMark`] on this device.
    Mark(u32),
    /// An op that proved to launch nothing.
    Nothing,
}

/// The timing of the op that a thread is in.
#[derive(Default)]
pub struct Timer {
    begun: Option<(usize, Begun<DeviceEvent>)>,
    ended: Option<(usize, Ended<DeviceEvent>)>,
    /// How long the thread had waited for devices as the op began.
    waited_before_ns: u64,
    /// The events of ops that went untimed, which wait to go back to their lanes.
    unended: Vec<(usize, Begun<DeviceEvent>)>,
    unkept: Vec<(usize, Ended<DeviceEvent>)>,
    /// Earlier ops, which the device has run.
    finished: Vec<Span<Label>>,
}

impl Timer {
    /// Comes just before an op on `device`, on which it may have a tensor. Returns whether the op is
    /// only being captured into a graph.
    pub fn begin(&mut self, probe: &Probe, device: Device, has_tensor: bool) -> bool {
        let recorder = &probe.recorder;
        self.unkept.extend(self.ended.take());
        let mut is_captured = false;
        attempt(|| {
            let Some(index) = device.cuda_index() else { return Ok(()) };
            let Some(stream) = Stream::current(index, has_tensor)? else { return Ok(()) };
            is_captured = stream.is_capturing()?;
            if is_captured {
                return Ok(());
            }
            LAST_DEVICE.store(stream.id().device, Relaxed);
            if probe.gpus.monitor.add(stream.id().device) {
                waits::watch(probe);
            }
            if probe.gpus.tracer.resume(probe) {
                return stream.is_idle().map(|is_idle| IS_BUSY.store(!is_idle, Relaxed));
            }
            if !TIMES.is_on() {
                return Ok(());
            }
            self.waited_before_ns = waits::waited_ns();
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
            spans.keep(ended, Label::Nothing);
        }
    }

    /// Comes just after the op.
    pub fn end(&mut self, now: Timestamp) {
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
                    let waited_ns = waits::waited_ns() - self.waited_before_ns;
                    self.ended = Some((number, spans.end(&stream, begun, now.0, waited_ns)?));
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
                    device: lane.stream.device as u32,
                    stream: number as u32,
                    op: Some(op.id),
                    ..Kernel::new(NameId::default(), kind, KernelTiming::Events)
                };
                Launch { name: op.name.clone(), kernel, epoch: sink.epoch() }
            });
            spans.keep(ended, launch.map_or(Label::Nothing, Label::Op));
        }
        write_finished(sink, &mut self.finished);
    }
}

/// Notes how far the device is behind, where kernels may have been launched with no op.
pub fn mark_queue(probe: &Probe) {
    let device = LAST_DEVICE.load(Relaxed);
    if device < 0 || !probe.is_capturing() {
        return;
    }
    attempt(|| {
        let Some(stream) = Stream::current(device, true)? else { return Ok(()) };
        if stream.is_capturing()? || probe.gpus.tracer.resume(probe) || !TIMES.is_on() {
            return Ok(());
        }
        let (lane, now_ns) = (lane_of(&stream)?.1, probe.recorder.now().0);
        if let Ok(mut spans) = lane.spans.try_lock()
            && spans.pending() < MAX_PENDING
        {
            let begun = spans.begin(&stream, now_ns)?;
            let ended = spans.end(&stream, begun, now_ns, 0)?;
            spans.keep(ended, Label::Mark(device as u32));
        }
        Ok(())
    });
}

/// Writes the last times as the program ends, after waiting up to `patience` for the devices.
pub fn write_the_rest(probe: &Probe, patience: Duration) {
    let (mut finished, mut is_whole, started) = (Vec::new(), true, Instant::now());
    for lane in LANES.iter().map_while(OnceLock::get) {
        let mut is_drained = false;
        attempt(|| {
            // The lane's own stream may be gone, and its events do not need it.
            let (Some(stream), Ok(mut spans)) =
                (Stream::enter(lane.stream.device, true)?, lane.spans.try_lock())
            else {
                return Ok(());
            };
            loop {
                read(&mut spans, &stream, &probe.recorder, MAX_PENDING, &mut finished)?;
                is_drained = spans.pending() == 0;
                if is_drained || started.elapsed() > patience {
                    return Ok(());
                }
                std::thread::sleep(started.elapsed() / 8);
            }
        });
        is_whole &= is_drained;
    }
    probe.write_between_windows(|_, sink| {
        write_finished(sink, &mut finished);
        if !is_whole {
            sink.push(Event::Mark {
                thread: probe.now().thread,
                stack: None,
                kind: MarkKind::KernelsLost,
            });
        }
    });
}

fn attempt(body: impl FnOnce() -> Result<(), Failure>) {
    if parts::may_time()
        && let Err(failure) = body()
    {
        TIMES.stand_down(&failure);
        if KERNELS.is_on() {
            KERNELS.stand_down(&failure);
        }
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

fn write_finished(sink: &mut Encoder<'_>, finished: &mut Vec<Span<Label>>) {
    for Span { label, start_ns, duration_ns, launched_ns, timing } in finished.drain(..) {
        let (launched, start) = (Timestamp(launched_ns), Timestamp(start_ns));
        match label {
            Label::Op(Launch { name, kernel, epoch }) if epoch == sink.epoch() => {
                let (timing, launched) = (Some(timing), Some(launched));
                sink.push(Event::Kernel(
                    name,
                    None,
                    Kernel { start, duration_ns, timing, launched, ..kernel },
                ));
            }
            Label::Mark(device) => {
                sink.push(Event::QueueMark(QueueMark { device, launched, reached: start }));
            }
            _ => {}
        }
    }
}
