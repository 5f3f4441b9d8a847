//! Times each top-level op on its stream, by an event before it and one after.
//!
//! Nothing here waits, for the device or for another thread: an op that would have to is not timed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use dltop_record::{Recorder, Writer};
use dltop_trace::spans::{Begun, Ended, Span, Spans};
use dltop_trace::{Kernel, KernelKind, NameId, OpId, Timestamp};

use super::driver::Stream;
use super::{Device, IS_BUSY, TIMES};
use crate::Failure;

/// Torch has about a hundred streams for each device, and programs use a few.
const MOST_STREAMS: usize = 256;
/// Far more than a device queues.
const MOST_PENDING: usize = 1 << 13;
/// An op reads the times of at most so many earlier ones, so that none is held up for long.
const MOST_READ: usize = 8;
/// Even a device that keeps up has not reached the events of the last few ops.
const IN_FLIGHT: usize = 4;
/// By how much the device's clock may seem to have run ahead of the host's.
const SLACK_NS: u64 = 2_000_000;

/// One stream of one device. Its position is its number in the trace.
static LANES: [OnceLock<Lane>; MOST_STREAMS] = [const { OnceLock::new() }; MOST_STREAMS];

struct Lane {
    device: i8,
    handle: usize,
    spans: Mutex<Spans<usize, Label>>,
}

/// A kernel without its times, and the recording that it belongs to.
type Label = Option<(Kernel, u64)>;

/// The timing of the op that a thread is in.
#[derive(Default)]
pub struct Timer {
    begun: Option<(usize, Begun<usize>)>,
    ended: Option<(usize, Ended<usize>)>,
    /// The events of ops that went untimed, which wait to go back to their lanes.
    unended: Vec<(usize, Begun<usize>)>,
    unkept: Vec<(usize, Ended<usize>)>,
    /// Earlier ops, which the device has run.
    finished: Vec<Span<Label>>,
}

impl Timer {
    /// Comes just before an op on `device`, on which it may have a tensor. Gives whether the op is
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
            self.give_back(number, &mut spans);
            read(&mut spans, &stream, recorder, MOST_READ, &mut self.finished)?;
            if spans.pending() < MOST_PENDING {
                self.begun = Some((number, spans.begin(&stream, recorder.now().0)?));
            }
            Ok(())
        });
        is_captured
    }

    /// It comes before any new event is taken from the lane, so few are ever left waiting.
    fn give_back(&mut self, lane: usize, spans: &mut Spans<usize, Label>) {
        self.unended.extract_if(.., |it| it.0 == lane).for_each(|(_, it)| spans.abandon(it));
        self.unkept.extract_if(.., |it| it.0 == lane).for_each(|(_, it)| spans.keep(it, None));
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
            match Stream::current(lane.device, true)? {
                Some(stream) if stream.handle == lane.handle && !stream.is_capturing()? => {
                    self.ended = Some((number, spans.end(&stream, begun)?));
                }
                _ => spans.abandon(begun),
            }
            Ok(())
        });
    }

    /// Follows the op's record. An op that proved to be a view has no `kind` of kernel.
    pub fn write(&mut self, writer: &mut Writer, op: OpId, name: NameId, kind: Option<KernelKind>) {
        if let Some((number, _)) = self.ended
            && let Some(lane) = LANES[number].get()
            && let Ok(mut spans) = lane.spans.try_lock()
            && let Some((_, ended)) = self.ended.take()
        {
            let (device, stream, start) = (lane.device as u32, number as u32, Timestamp(0));
            let kernel =
                |kind| Kernel { name, kind, device, stream, op: Some(op), start, duration_ns: 0 };
            spans.keep(ended, kind.map(|kind| (kernel(kind), writer.epoch())));
        }
        write_finished(writer, &mut self.finished);
    }
}

/// Writes what the devices have run by now, as the program ends.
pub fn write_the_rest(recorder: &Recorder, writer: &mut Writer) {
    let mut finished = Vec::new();
    for lane in LANES.iter().map_while(OnceLock::get) {
        // The lane's own stream may be gone, and its events do not need it.
        attempt(|| match (Stream::enter(lane.device, true)?, lane.spans.try_lock()) {
            (Some(stream), Ok(mut spans)) => {
                read(&mut spans, &stream, recorder, MOST_PENDING, &mut finished)
            }
            _ => Ok(()),
        });
    }
    write_finished(writer, &mut finished);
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
    let Stream { device, handle, .. } = *stream;
    let new = || Lane { device, handle, spans: Mutex::default() };
    let mut lanes = LANES.iter().map(|lane| lane.get_or_init(new)).enumerate();
    let found = lanes.find(|(_, lane)| (lane.device, lane.handle) == (device, handle));
    found.ok_or_else(|| format!("the program has more than {MOST_STREAMS} streams"))
}

/// Reads up to `most` times, and checks each against the host's clock.
fn read(
    spans: &mut Spans<usize, Label>,
    stream: &Stream,
    recorder: &Recorder,
    most: usize,
    finished: &mut Vec<Span<Label>>,
) -> Result<(), Failure> {
    for _ in 0..most {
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

fn write_finished(writer: &mut Writer, finished: &mut Vec<Span<Label>>) {
    for Span { label, start_ns, duration_ns } in finished.drain(..) {
        if let Some((kernel, _)) = label.filter(|(_, epoch)| *epoch == writer.epoch()) {
            writer.emit(Kernel { start: Timestamp(start_ns), duration_ns, ..kernel });
        }
    }
}
