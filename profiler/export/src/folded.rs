//! Folded stacks, for flame graphs: frames parted by `;`, a space, and nanoseconds of self time.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use dltop_analysis::{Summary, text};
use dltop_trace::{NameId, Op, Phase, Record, StackId, StreamId, ThreadId};
use foldhash::HashMap;

use crate::stream::{self, Stream};
use crate::{Format, Survey};

/// Ops deeper inside others count as this deep, which bounds the work for each.
const DEEPEST: u16 = 256;

/// An op and those inside it, down to one: the outermost, and the number of the rest.
type Path = (NameId, Option<usize>);

/// The ended ops of one depth whose parent has not ended.
#[derive(Default)]
struct Level {
    depth: u16,
    duration_ns: u64,
    weights: HashMap<usize, u64>,
}

#[derive(Default)]
struct Process {
    paths: Vec<Path>,
    numbers: HashMap<Path, usize>,
    threads: HashMap<ThreadId, Vec<Level>>,
    /// The time of the spans inside the op that comes next.
    nested_ns: u64,
    weights: HashMap<(Option<StackId>, Option<NameId>, Phase, usize), u64>,
}

pub(crate) struct Folded<W> {
    out: W,
    processes: HashMap<u64, Process>,
    /// For each process's title, its lines.
    lines: BTreeMap<String, BTreeMap<String, u64>>,
}

impl<W: Write> Folded<W> {
    pub fn new(out: W) -> Self {
        Self { out, processes: HashMap::default(), lines: BTreeMap::new() }
    }

    fn close(&mut self, stream: &Stream) {
        let Some(process) = self.processes.remove(&stream.number) else { return };
        for (&(stack, scope, phase, path), &weight) in
            process.weights.iter().filter(|(_, it)| **it > 0)
        {
            let mut frames: Vec<_> = (stream.own_frames(stack))
                .map(|at| {
                    let function = at.function.map_or("", |function| stream.name(function));
                    format!("{function} ({}:{})", stream.name(at.file), at.line)
                })
                .collect();
            frames.push(stream::phase(phase).to_owned());
            frames.reverse();
            frames.extend(scope.map(|scope| stream.name(scope).to_owned()));
            let ops =
                std::iter::successors(Some(process.paths[path]), |it| Some(process.paths[it.1?]));
            frames.extend(ops.map(|(name, _)| stream.name(name).to_owned()));
            let frames = frames.iter().map(|frame| text::harmless(frame.trim()).replace(';', ","));
            let lines = self.lines.entry(stream.title()).or_default();
            add(lines.entry(frames.collect::<Vec<_>>().join(";")).or_default(), weight);
        }
    }
}

impl<W: Write> Format for Folded<W> {
    fn record(&mut self, stream: &Stream, record: &Record) -> io::Result<()> {
        let process = self.processes.entry(stream.number).or_default();
        match *record {
            Record::InnerOp(op) if op.depth <= DEEPEST => {
                let weights = process.end(stream, op.name, op.thread, op.depth, op.duration_ns);
                let levels = process.threads.entry(op.thread).or_default();
                let mut level = levels.pop_if(|it| it.depth == op.depth).unwrap_or_default();
                level.depth = op.depth;
                add(&mut level.duration_ns, op.duration_ns);
                weights
                    .into_iter()
                    .for_each(|(path, it)| add(level.weights.entry(path).or_default(), it));
                levels.push(level);
            }
            Record::Nested(nested) => process.nested_ns = nested.duration_ns,
            Record::Op(Op { name, thread, stack, scope, phase, duration_ns, .. }) => {
                let duration_ns =
                    duration_ns.saturating_sub(std::mem::take(&mut process.nested_ns));
                for (path, weight) in process.end(stream, name, thread, 0, duration_ns) {
                    add(process.weights.entry((stack, scope, phase, path)).or_default(), weight);
                }
            }
            Record::End(_) => self.close(stream),
            _ => {}
        }
        Ok(())
    }

    fn finish(
        &mut self,
        streams: &HashMap<StreamId, Stream>,
        _: &Summary,
        _: &Survey,
    ) -> io::Result<()> {
        streams.values().for_each(|stream| self.close(stream));
        let mut out = BufWriter::new(&mut self.out);
        for (title, lines) in &self.lines {
            let root = if self.lines.len() > 1 { format!("{title};") } else { String::new() };
            lines
                .iter()
                .try_for_each(|(frames, weight)| writeln!(out, "{root}{frames} {weight}"))?;
        }
        out.flush()
    }
}

impl Process {
    /// The weight of each path from an op that has ended. With no clock, each call weighs one.
    fn end(
        &mut self,
        stream: &Stream,
        name: NameId,
        thread: ThreadId,
        depth: u16,
        mut self_ns: u64,
    ) -> Vec<(usize, u64)> {
        let (levels, mut inner) = (self.threads.entry(thread).or_default(), Vec::new());
        while let Some(level) = levels.pop_if(|level| level.depth > depth) {
            self_ns = self_ns.saturating_sub(level.duration_ns);
            inner.extend(level.weights.into_iter().map(|(path, weight)| (Some(path), weight)));
        }
        inner.push((None, if stream.is_timed { self_ns } else { 1 }));
        let mut number = |path: Path| {
            *self.numbers.entry(path).or_insert_with(|| {
                self.paths.push(path);
                self.paths.len() - 1
            })
        };
        inner.into_iter().map(|(rest, weight)| (number((name, rest)), weight)).collect()
    }
}

fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}
