//! Chrome's trace event format, which Perfetto opens.

use std::fmt;
use std::io::{self, BufWriter, Write};

use dltop_analysis::resolve::{Context, Event, MemoryEvent, ResolvedOp};
use dltop_analysis::{Definitions, Summary, text, time};
use dltop_trace::{GenerationalMap, OpId, Sample, SampleFlags, StreamId, TimeKind, Timestamp};
use foldhash::HashMap;
use serde_json::{Value, json};

use crate::stream::{self, Stream};
use crate::{Format, Survey};

pub(crate) const START: &str =
    r#"{"otherData":{"producer":"dltop"},"displayTimeUnit":"ns","traceEvents":["#;
/// An arrow starts no more than about this many ops back.
const REMEMBERED_OPS: usize = 1 << 17;
/// The duration that each op is given in a trace that has no clock.
const NOMINAL_NS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Steps,
    Thread(u32),
    /// Named ranges need not nest with ops.
    Ranges(u32),
    Device(u32, u32),
    /// By the kernel's number for the thread.
    Samples(u32),
}

struct Track {
    id: usize,
    /// The start and end of the last slice.
    last: (u64, u64),
    /// The end of the last top-level op. The start of a fused op can lie before it.
    floor: u64,
}

pub(crate) struct Chrome<W: Write> {
    out: BufWriter<W>,
    events: u64,
    tracks: HashMap<(u64, Lane), Track>,
    /// The top-level ops of each process so far.
    op_counts: HashMap<u64, u64>,
    /// The track and start of each recent op.
    ops: GenerationalMap<(u64, OpId), (usize, u64)>,
}

/// Nanoseconds, written as microseconds with nothing lost.
struct Microseconds(u64);

impl fmt::Display for Microseconds {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// JSON with nothing in it that a terminal would obey. JSON itself escapes only the first 32
/// control characters.
struct Plain(Value);

impl fmt::Display for Plain {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for part in self.0.to_string().split_inclusive(text::is_command) {
            let command = part.chars().next_back().filter(|&last| text::is_command(last));
            out.write_str(part.trim_end_matches(text::is_command))?;
            command.map_or(Ok(()), |command| write!(out, "\\u{:04x}", u32::from(command)))?;
        }
        Ok(())
    }
}

impl<W: Write> Format for Chrome<W> {
    fn begin(&mut self, stream: &Stream) -> io::Result<()> {
        self.name(stream, 0, "process_name", &stream.title())
    }

    fn event(
        &mut self,
        stream: &Stream,
        event: &Event,
        definitions: &Definitions,
    ) -> io::Result<()> {
        let (lane, category, name, start, duration_ns) = match *event {
            Event::Op(op) => return self.op(stream, op, definitions),
            _ if !stream.is_timed => return Ok(()),
            Event::NestedOp(op) => {
                (Lane::Thread(op.thread.0), "op", op.name, op.start, op.duration_ns)
            }
            Event::DeviceWait(it) => {
                (Lane::Thread(it.thread.0), "wait", it.name, it.start, it.duration_ns)
            }
            Event::Range(it) => {
                (Lane::Ranges(it.thread.0), "range", it.name, it.start, it.duration_ns)
            }
            Event::Kernel(kernel) => {
                let (lane, kind) =
                    (Lane::Device(kernel.device, kernel.stream), text::kernel_kind(kernel.kind));
                let mut details = json!({ "op": kernel.op.map(|op| op.0) });
                if kernel.timed_ns().is_none() {
                    details["too_short_to_time"] = true.into();
                }
                let label = (kind, stream.name(kernel.name), details);
                let place = self.slice(
                    stream,
                    lane,
                    label,
                    kernel.start.0,
                    kernel.timed_ns().unwrap_or(0),
                )?;
                return kernel.op.map_or(Ok(()), |op| self.arrow(stream, "launch", op, place));
            }
            Event::StepEnded(step) if !stream.step_goes_on => {
                let Some(index) = stream.step else { return Ok(()) };
                let name = format!("step {index}");
                let label = ("step", name.as_str(), json!({}));
                let duration_ns = step.end.ns_since(step.start);
                return self.slice(stream, Lane::Steps, label, step.start.0, duration_ns).map(drop);
            }
            Event::Memory(&MemoryEvent { time, live_bytes: Some(bytes), .. }) => {
                return self.memory(stream, time, bytes);
            }
            _ => return Ok(()),
        };
        self.slice(stream, lane, (category, stream.name(name), json!({})), start.0, duration_ns)
            .map(drop)
    }

    fn sample(&mut self, stream: &Stream, sample: &Sample, context: &Context) -> io::Result<()> {
        // Between windows there are no ops to show the time in ops.
        let is_unseen_op =
            sample.kind == TimeKind::Ops && !sample.flags.contains(SampleFlags::CAPTURED);
        if !context.is_outside_ops(sample) && !is_unseen_op {
            return Ok(());
        }
        let what = time::what(sample.kind, sample.state);
        let line = context
            .definitions
            .own_location(sample.stack)
            .map(|at| (stream.name(at.file), at.line));
        let name = match line {
            Some((file, line)) => {
                format!("{what} {}:{line}", file.rsplit('/').next().unwrap_or(file))
            }
            None => what.to_owned(),
        };
        let arguments = json!({
            "kind": time::kind_key(sample.kind),
            "state": time::state_key(sample.state),
            "line": line.map(|(file, line)| format!("{file}:{line}")),
        });
        let (lane, label) = (Lane::Samples(sample.os_thread), ("sample", &*name, arguments));
        self.slice(stream, lane, label, sample.start.0, sample.duration_ns).map(drop)
    }

    fn finish(&mut self, _: &HashMap<StreamId, Stream>, _: &Summary, _: &Survey) -> io::Result<()> {
        writeln!(self.out, "{}\n]}}", if self.events == 0 { START } else { "" })?;
        self.out.flush()
    }
}

impl<W: Write> Chrome<W> {
    pub fn new(out: W) -> Self {
        let (events, tracks, op_counts) = Default::default();
        Self {
            out: BufWriter::new(out),
            events,
            tracks,
            op_counts,
            ops: GenerationalMap::new(REMEMBERED_OPS),
        }
    }

    fn op(
        &mut self,
        stream: &Stream,
        op: &ResolvedOp,
        definitions: &Definitions,
    ) -> io::Result<()> {
        let mut arguments = json!({ "id": op.id.0, "phase": stream::phase(op.phase) });
        let location = definitions.own_location(op.stack);
        let line = location.map(|at| format!("{}:{}", stream.name(at.file), at.line));
        let inputs = (!op.inputs.is_empty()).then(|| stream::input_types(op));
        let scope = op.scope.map(|scope| stream.name(scope).to_owned());
        for (key, value) in [("line", line), ("scope", scope), ("inputs", inputs)] {
            if let Some(value) = value {
                arguments[key] = value.into();
            }
        }
        let repeated = op.repeated_op();
        if let Some(first) = repeated {
            arguments["repeats"] = first.0.into();
        }
        // Perfetto colours a slice by its name.
        let name = format!(
            "{}{}",
            stream.name(op.name),
            if repeated.is_some() { " (repeat)" } else { "" }
        );
        let label = (if repeated.is_some() { "op,repeat" } else { "op" }, name.as_str(), arguments);
        let ops = self.op_counts.entry(stream.number).or_default();
        *ops += 1;
        let (start, duration_ns) = if stream.is_timed {
            (op.start.0, op.duration_ns)
        } else {
            (*ops * NOMINAL_NS, NOMINAL_NS)
        };
        let place = self.slice(stream, Lane::Thread(op.thread.0), label, start, duration_ns)?;
        let track = self.tracks.entry((stream.number, Lane::Thread(op.thread.0)));
        track.and_modify(|track| track.floor = track.last.1);

        if !op.is_view() {
            let mut producers: Vec<_> = op.inputs.iter().map(|input| input.producer).collect();
            producers.sort_unstable();
            producers.dedup();
            for producer in producers {
                self.arrow(stream, "dataflow", producer, place)?;
            }
        }
        self.ops.insert((stream.number, op.id), place);
        Ok(())
    }

    /// Returns the slice's track and start.
    fn slice(
        &mut self,
        stream: &Stream,
        lane: Lane,
        (category, name, mut arguments): (&str, &str, Value),
        start: u64,
        duration_ns: u64,
    ) -> io::Result<(usize, u64)> {
        let (mut start, new_id) = (start.saturating_add(stream.offset_ns), self.tracks.len() + 1);
        let track = self.tracks.entry((stream.number, lane)).or_insert(Track {
            id: new_id,
            last: (0, 0),
            floor: 0,
        });
        let (id, mut end) = (track.id, start.saturating_add(duration_ns));
        // A duration leaves the recorder's own work out, yet a slice must hold those inside it, and
        // keep clear of the one before it.
        if !matches!(lane, Lane::Device(..)) {
            start = start.max(track.floor);
            start = if start > track.last.0 { start.max(track.last.1) } else { start };
            end = end.max(start).max(track.last.1);
        }
        if end - start != duration_ns {
            arguments["duration_ns"] = duration_ns.into();
        }
        track.last = (start, end);
        if id == new_id {
            let title = match lane {
                Lane::Steps => "steps".to_owned(),
                Lane::Thread(thread) => format!("thread {thread}"),
                Lane::Ranges(thread) => format!("thread {thread} ranges"),
                Lane::Samples(thread) => format!("Python thread {thread}, sampled"),
                Lane::Device(device, stream) => format!("GPU {device} stream {stream}"),
            };
            self.name(stream, id, "thread_name", &title)?;
        }
        let (name, duration) = (Plain(name.into()), Microseconds(end - start));
        let arguments = Plain(arguments);
        let rest =
            format_args!(r#""cat":"{category}","name":{name},"dur":{duration},"args":{arguments}"#);
        self.write_event(stream, 'X', (id, start), rest).map(|()| (id, start))
    }

    fn arrow(
        &mut self,
        stream: &Stream,
        kind: &str,
        from: OpId,
        to: (usize, u64),
    ) -> io::Result<()> {
        let Some(&mut from) = self.ops.get((stream.number, from)) else { return Ok(()) };
        let id = self.events;
        self.write_event(
            stream,
            's',
            from,
            format_args!(r#""cat":"{kind}","name":"{kind}","id":{id}"#),
        )?;
        self.write_event(
            stream,
            'f',
            to,
            format_args!(r#""cat":"{kind}","name":"{kind}","id":{id},"bp":"e""#),
        )
    }

    fn memory(&mut self, stream: &Stream, time: Timestamp, live: u64) -> io::Result<()> {
        let time = time.0.saturating_add(stream.offset_ns);
        self.write_event(
            stream,
            'C',
            (0, time),
            format_args!(r#""name":"tensors","args":{{"bytes":{live}}}"#),
        )
    }

    fn name(&mut self, stream: &Stream, track: usize, what: &str, name: &str) -> io::Result<()> {
        self.write_event(
            stream,
            'M',
            (track, 0),
            format_args!(r#""name":"{what}","args":{}"#, json!({ "name": name })),
        )
    }

    fn write_event(
        &mut self,
        stream: &Stream,
        phase: char,
        (track, time): (usize, u64),
        rest: fmt::Arguments<'_>,
    ) -> io::Result<()> {
        let before = if self.events == 0 { START } else { "," };
        self.events += 1;
        let (process, time) = (stream.number + 1, Microseconds(time));
        write!(
            self.out,
            "{before}\n{{\"ph\":\"{phase}\",\"pid\":{process},\"tid\":{track},\"ts\":{time},{rest}}}"
        )
    }
}
