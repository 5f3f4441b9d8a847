//! Parquet tables, at `TABLE/rank=R/process-N.parquet`.

/// The cells of a row, after the two that every table starts with.
macro_rules! row {
    ($stream:expr, $($cell:expr),* $(,)?) => {
        [Cell::from($stream.number), Cell::from($stream.pid), $(Cell::from($cell)),*]
    };
}

mod layers;
mod table;

use std::io;
use std::path::{Path, PathBuf};

use dltop_analysis::resolve::{Context, Event, MemoryChange, MemoryEvent, NestedOp, ResolvedOp};
use dltop_analysis::{Definitions, Finding, Summary, text, time};
use dltop_trace::{Heap, Parameter, Sample, StreamId, Timestamp};
use foldhash::HashMap;

use crate::stream::{self, Stream};
use crate::{Format, Survey};
use table::{Cell, Table};

pub(crate) const TABLES: [&str; 6] =
    ["ops", "allocations", "kernels", "layers", "samples", "findings"];

const OPS: &str = "step:int64 thread:int64 name:text depth:int64 start_ns:int64 duration_ns:int64 \
                   id:int64 phase:text scope:text file:text line:int64 function:text inputs:text \
                   outputs:text result_bytes:int64 is_view:boolean repeats:int64 forward:int64";
const ALLOCATIONS: &str = "step:int64 thread:int64 time_ns:int64 is_free:boolean block:int64 \
                           bytes:int64 heap:text live_bytes:int64";
const KERNELS: &str =
    "op:int64 name:text kind:text device:int64 stream:int64 start_ns:int64 duration_ns:int64";
const SAMPLES: &str = "step:int64 thread:int64 os_thread:int64 start_ns:int64 duration_ns:int64 \
                       kind:text state:text file:text line:int64 function:text";
const FINDINGS: &str = "rule:text title:text suggestion:text file:text line:int64 function:text \
                        loop_line:int64 share:double memory_share:double paid_ns:double \
                        redundant_ops:double redundant_bytes:double deliberate:boolean";

pub(crate) struct Tables {
    folder: PathBuf,
    /// The first five tables of each process that has not ended, and its parameters that await their update.
    open: HashMap<u64, ([Table; 5], Vec<Parameter>)>,
}

impl Tables {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: HashMap::default() }
    }

    fn create(&self, stream: &Stream, table: usize) -> io::Result<Table> {
        let (rank, columns) = (
            stream.rank.unwrap_or(0),
            [OPS, ALLOCATIONS, KERNELS, layers::COLUMNS, SAMPLES, FINDINGS][table],
        );
        let path = format!("{}/rank={rank}/process-{}.parquet", TABLES[table], stream.number);
        Table::create(&self.folder.join(path), &format!("process:int64 pid:int64 {columns}"))
    }

    fn close(&mut self, stream: &Stream) -> io::Result<()> {
        self.open
            .remove(&stream.number)
            .into_iter()
            .flat_map(|(tables, _)| tables)
            .try_for_each(Table::close)
    }
}

impl Format for Tables {
    fn begin(&mut self, stream: &Stream) -> io::Result<()> {
        let create = |table| self.create(stream, table);
        let tables = [create(0)?, create(1)?, create(2)?, create(3)?, create(4)?];
        self.open.insert(stream.number, (tables, Vec::new()));
        Ok(())
    }

    fn event(
        &mut self,
        stream: &Stream,
        event: &Event,
        definitions: &Definitions,
    ) -> io::Result<()> {
        let Some(([ops, allocations, kernels, layers, _], pending)) =
            self.open.get_mut(&stream.number)
        else {
            return Ok(());
        };
        match *event {
            Event::Op(op) => push_op(ops, stream, op, definitions),
            Event::NestedOp(&NestedOp { name, thread, depth, start, duration_ns, .. }) => {
                let (name, start) = (stream.name(name), when(stream, start));
                let known = row![
                    stream,
                    stream.step,
                    thread.0,
                    name,
                    u32::from(depth),
                    start,
                    start.and(Some(duration_ns))
                ];
                ops.push(known.into_iter().chain(std::iter::repeat_with(|| Cell::Null)))
            }
            Event::Memory(memory) => push_block(allocations, stream, memory),
            Event::Kernel(it) => {
                let (op, name, kind) =
                    (it.op.map(|op| op.0), stream.name(it.name), text::kernel_kind(it.kind));
                kernels.push(row![
                    stream,
                    op,
                    name,
                    kind,
                    it.device,
                    it.stream,
                    when(stream, it.start),
                    it.timed_ns()
                ])
            }
            Event::Ended(_) => self.close(stream),
            _ => layers::push(layers, pending, stream, event, definitions),
        }
    }

    fn sample(&mut self, stream: &Stream, sample: &Sample, context: &Context) -> io::Result<()> {
        let Some(([.., samples], _)) = self.open.get_mut(&stream.number) else { return Ok(()) };
        let at = context.definitions.own_location(sample.stack);
        samples.push(row![
            stream,
            stream.step,
            sample.thread.map(|thread| thread.0),
            sample.os_thread,
            when(stream, sample.start),
            sample.duration_ns,
            time::kind_key(sample.kind),
            time::state_key(sample.state),
            at.map(|at| stream.name(at.file)),
            at.map(|at| at.line),
            at.and_then(|at| at.function).map(|function| stream.name(function)),
        ])
    }

    fn finish(
        &mut self,
        streams: &HashMap<StreamId, Stream>,
        summary: &Summary,
        survey: &Survey,
    ) -> io::Result<()> {
        streams.values().try_for_each(|stream| self.close(stream))?;
        for process in &summary.processes {
            let Some(stream) = streams.get(&process.stream) else { continue };
            let mut table = self.create(stream, 5)?;
            process
                .findings
                .iter()
                .try_for_each(|it| push_finding(&mut table, stream, it, survey))?;
            table.close()?;
        }
        Ok(())
    }
}

fn when(stream: &Stream, time: Timestamp) -> Option<u64> {
    stream.is_timed.then(|| time.0.saturating_add(stream.offset_ns))
}

fn push_block(table: &mut Table, stream: &Stream, memory: &MemoryEvent) -> io::Result<()> {
    let (thread, is_free, block, bytes, heap) = match memory.change {
        MemoryChange::Alloc(it) => (it.thread, false, it.block, it.bytes, it.from),
        MemoryChange::Free(it, _) => (it.thread, true, it.block, it.bytes, it.to),
        MemoryChange::Gauges(_) => return Ok(()),
    };
    let heap = match heap {
        Heap::System => "system",
        Heap::Pool => "pool",
        Heap::Borrowed => "borrowed",
        Heap::Mapped => "mapped",
        Heap::Earlier => "earlier",
        Heap::Inherited => "inherited",
        Heap::Pinned => "pinned",
        _ => "unwatched",
    };
    let (step, time) = (stream.step, when(stream, memory.time));
    table.push(row![stream, step, thread.0, time, is_free, block, bytes, heap, memory.live_bytes])
}

fn push_op(
    table: &mut Table,
    stream: &Stream,
    op: &ResolvedOp,
    definitions: &Definitions,
) -> io::Result<()> {
    let (at, start) = (definitions.own_location(op.stack), when(stream, op.start));
    table.push(row![
        stream,
        stream.step,
        op.thread.0,
        stream.name(op.name),
        0_u32,
        start,
        start.and(Some(op.duration_ns)),
        op.id.0,
        stream::phase(op.phase),
        op.scope.map(|scope| stream.name(scope)),
        at.map(|at| stream.name(at.file)),
        at.map(|at| at.line),
        at.and_then(|at| at.function).map(|function| stream.name(function)),
        stream::input_types(op).as_str(),
        stream::output_types(op).as_str(),
        op.result_bytes(),
        op.is_view(),
        op.repeated_op().map(|first| first.0),
        op.forward.map(|forward| forward.0),
    ])
}

fn push_finding(
    table: &mut Table,
    stream: &Stream,
    finding: &Finding,
    survey: &Survey,
) -> io::Result<()> {
    let place = &finding.site().place;
    let advice = finding.advice();
    let [title, suggestion, file] =
        [&*advice.title, &*advice.suggestion, &*place.file].map(|text| survey.clean(text));
    table.push(row![
        stream,
        finding.rule.name(),
        &*title,
        &*suggestion,
        &*file,
        place.line,
        place.function.as_deref(),
        finding.the_loop().map(|place| place.line),
        finding.share,
        finding.memory_share,
        finding.paid_ns,
        finding.redundant_ops,
        finding.redundant_bytes,
        finding.is_deliberate(),
    ])
}
