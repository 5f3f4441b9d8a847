//! Converts a job's JSON into the records of its process, and reports their blind spots.

use dltop_trace::{Author, BlindSpot, Capabilities, Process, Record, Role, StreamId};

use crate::chrome::{Dialect, Events, StepSpans};
use crate::error::Cause;
use crate::execution::{Lineage, Nodes};
use crate::input::{Format, Input, Opened};
use crate::json::{Collector, Header, Losses};
use crate::replay::{Context, Replay};
use crate::texts::StringTable;
use crate::{Error, Progress};

const NO_IDENTITY: &str = "This kind of trace does not say which tensors are equal, so repeated work cannot be found in it.";
const ADD_IDENTITY: &str = "A torch.profiler trace does not say which tensors are equal. To find repeated work, give the execution trace of the same process too, or run `dltop report -- CMD`.";
const NO_TIMES: &str = "An execution trace has no times, so findings rank by their share of the results' bytes. Give the torch.profiler trace of the same run too.";
const NO_NUMBERS: &str = "An execution trace leaves out the Python numbers in `x * 2` and the like, so such ops and those after them are never taken for repeats.";
const NO_FRAMES: &str = "The trace has no Python frames: `<op>:N` stands for the ops like the one with that id. `with_stack=True` records frames.";
const NO_LINES: &str =
    "The trace has no source, so no loop is named, and a line may be the first of its function.";
const NOT_JOINED: &str = "An execution trace and a torch.profiler trace have one process id, but do not hold the same whole run of ops, so they were read apart.";
const HOST_MEMORY: &str = "The figures of memory are the device's; the host's are left out.";
const NO_KERNELS: &str = "MXNet's times for ops on a GPU are counted as the host's.";
const CAPPED: &str =
    "The trace has a million events, at which its profiler silently stops recording.";
const TOO_MANY_NAMES: &str =
    "The trace has too many different names or shapes: the later ones are not told apart.";

type Sink<'a> = &'a mut dyn FnMut(StreamId, Record);

/// The process gets the stream `first_stream`. An execution trace that is not joined to it gets the
/// next stream.
pub(crate) fn convert(
    input: &mut Input,
    nodes: Option<&mut Input>,
    first_stream: u64,
    progress: &Progress,
    sink: Sink<'_>,
) -> Result<(), Error> {
    let (events, nodes) = match input.format {
        Format::Nodes(_) => (None, Some(input)),
        _ => (Some(input), nodes),
    };
    let mut execution_trace = None;
    if let Some(input) = nodes {
        let mut nodes = Nodes::default();
        let (header, losses) = read(input, &mut nodes, progress, sink)?;
        nodes.finish();
        progress.release(losses.stored_bytes);
        execution_trace = Some((input, header, Some(nodes)));
    }
    if let Some(input) = events {
        let mut events = Events::default();
        events.nodes = execution_trace.as_mut().and_then(|(.., nodes)| nodes.take());
        let (header, losses) = read(input, &mut events, progress, sink)?;
        // One of the two may have been recorded for longer than the other.
        let Events { found, missing, .. } = events;
        let unmatched = events
            .nodes
            .take_if(|nodes| found == 0 || found * 10 < nodes.ops().min(found + missing) * 9);
        if let Some(unmatched) = unmatched {
            emit_blind_spot(NOT_JOINED, sink);
            if let Some((.., nodes)) = &mut execution_trace {
                *nodes = Some(unmatched);
            }
        }
        replay_events(events, header, &losses, StreamId(first_stream), progress, sink)
            .map_err(|cause| Error::new(&input.path, cause))?;
    }
    let Some((input, header, Some(nodes))) = execution_trace else { return Ok(()) };
    replay_nodes(nodes, header, StreamId(first_stream + 1), progress, sink)
        .map_err(|cause| Error::new(&input.path, cause))
}

fn read(
    input: &mut Input,
    collector: &mut impl Collector,
    progress: &Progress,
    sink: Sink<'_>,
) -> Result<(Header, Losses), Error> {
    let read = match input.open()? {
        Opened::Json(document) => document.read(collector, progress),
        _ => Err(Cause::Foreign("it changed while it was being read")),
    };
    let (header, losses) = read.map_err(|cause| Error::new(&input.path, cause))?;
    losses.records(&input.name()).into_iter().for_each(|it| sink(StreamId::SESSION, it));
    Ok((header, losses))
}

fn replay_events(
    events: Events,
    header: Header,
    losses: &Losses,
    stream: StreamId,
    progress: &Progress,
    sink: Sink<'_>,
) -> Result<(), Cause> {
    let dialect = Dialect::of(&events, &header);
    let evidence = dialect.evidence;
    let is_pytorch = dialect.is_pytorch();
    let is_joined = events.nodes.is_some();
    let has_memory = is_pytorch && (evidence.host_memory || evidence.device_memory);
    let unclosed =
        format!("Some spans began and never ended ({}), and are not counted.", events.unclosed);
    let categories = Vec::from_iter(events.of_other_devices.iter().map(|it| format!("`{it}`")));
    let left_out = format!(
        "Events of an unknown device are left out, so times are the host's: {}.",
        categories.join(", ")
    );
    let spots = [
        (is_pytorch && !categories.is_empty(), &*left_out),
        (!is_pytorch, NO_IDENTITY),
        (is_pytorch && !is_joined, ADD_IDENTITY),
        (is_joined, NO_NUMBERS),
        (is_pytorch && !evidence.python && (is_joined || has_memory), NO_FRAMES),
        (is_pytorch && evidence.python, NO_LINES),
        (has_memory && evidence.host_memory && evidence.device_memory, HOST_MEMORY),
        (dialect.hides_gpu_work(), NO_KERNELS),
        (dialect.has_silent_event_cap() && losses.kept.abs_diff(1_000_000) <= 1000, CAPPED),
        (events.names.has_overflowed || events.shapes.has_overflowed, TOO_MANY_NAMES),
        (events.unclosed > 0, &unclosed),
    ];
    spots
        .iter()
        .filter(|(holds, _)| *holds)
        .for_each(|(_, sentence)| emit_blind_spot(sentence, sink));

    let mut capabilities = Capabilities::IMPORTED;
    capabilities.set(Capabilities::IDENTITY, is_joined);
    capabilities.set(Capabilities::ALLOCATIONS, has_memory);
    capabilities.set(Capabilities::KERNELS, evidence.kernels);
    let first_pid = || events.names.get(*events.processes.first()?).parse().ok();
    let pid = events.pid.or_else(first_pid);
    let origin = events.origin.unwrap_or(0);
    let framework =
        format!("{}{}", dialect.name(), if is_joined { " with its execution trace" } else { "" });
    let started = header.base_ns.saturating_add(origin).max(0) as u64;
    emit_process(Header { pid, ..header }, framework, capabilities, started, stream, sink);

    let Events { sorter, names, shapes, nodes, step_spans, .. } = events;
    let context = Context {
        dialect,
        names,
        shapes,
        lineage: nodes.map(Lineage::new),
        step_spans,
        origin: Some(origin),
    };
    let mut emit = |record| sink(stream, record);
    let mut replay = Replay::new(context, &mut emit);
    let (period, mut done) = (sorter.len().div_ceil(100).max(1), 0);
    sorter.for_each(|event| {
        replay.event(event);
        done += 1;
        if done < period {
            return Ok(());
        }
        done = 0;
        progress.release(losses.stored_bytes / 100);
        progress.check()
    })?;
    replay.finish();
    Ok(())
}

fn replay_nodes(
    mut nodes: Nodes,
    header: Header,
    stream: StreamId,
    progress: &Progress,
    sink: Sink<'_>,
) -> Result<(), Cause> {
    [NO_TIMES, NO_NUMBERS, NO_FRAMES]
        .into_iter()
        .for_each(|sentence| emit_blind_spot(sentence, sink));
    let version = header.schema.as_deref().and_then(|schema| schema.split('-').next());
    let framework = format!("execution trace {}", version.unwrap_or_default());
    emit_process(
        header,
        framework,
        Capabilities::IMPORTED | Capabilities::IDENTITY | Capabilities::UNTIMED,
        0,
        stream,
        sink,
    );
    nodes.index_by_node_id();
    let (count, names) = (nodes.len(), nodes.names.clone());
    let lineage = Some(Lineage::new(nodes));
    let context = Context {
        dialect: Dialect::of_nodes(),
        names,
        shapes: StringTable::default(),
        lineage,
        step_spans: StepSpans::default(),
        origin: None,
    };
    let mut emit = |record| sink(stream, record);
    let mut replay = Replay::new(context, &mut emit);
    for index in 0..count {
        replay.node(index);
        progress.check()?;
    }
    replay.finish();
    Ok(())
}

fn emit_process(
    header: Header,
    framework: String,
    capabilities: Capabilities,
    started_unix_ns: u64,
    stream: StreamId,
    sink: Sink<'_>,
) {
    let Header { pid, rank, host, user, .. } = header;
    let pid = pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0);
    let process = Process {
        pid,
        rank,
        role: Role::Main,
        command: Vec::new(),
        framework,
        started_unix_ns,
        capabilities,
    };
    sink(stream, process.into());
    sink(stream, Author { host, user }.into());
}

fn emit_blind_spot(sentence: &str, sink: Sink<'_>) {
    sink(StreamId::SESSION, BlindSpot { text: sentence.into() }.into());
}
