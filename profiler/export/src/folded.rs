//! Folded stacks, for flame graphs: frames parted by `;`, a space, and nanoseconds of self time.
//!
//! A process whose kernels were timed gives those, under the code that launched them.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use dltop_analysis::resolve::{Context, Event};
use dltop_analysis::{Definitions, Summary, text, time};
use dltop_trace::{NameId, Phase, Sample, SampleFlags, StackId, StreamId, ThreadId};
use foldhash::HashMap;

use crate::stream::{self, Stream};
use crate::{Format, Survey};

/// The time of ops deeper than this counts for the op around them at this depth. That bounds the
/// work for each op.
const MAX_DEPTH: u16 = 256;

/// An op and those inside it, down to one: the outermost, and the number of the rest.
type Path = (NameId, Option<usize>);

/// A stack, a module and a phase.
type SiteKey = (Option<StackId>, Option<NameId>, Phase);

/// The ended ops of one depth whose parent has not ended.
#[derive(Default)]
struct Level {
    depth: u16,
    weights: HashMap<usize, u64>,
}

/// What launched a kernel, and the kernel's name.
type KernelKey = (Option<(SiteKey, NameId)>, NameId);

#[derive(Default)]
struct Process {
    paths: Vec<Path>,
    numbers: HashMap<Path, usize>,
    threads: HashMap<ThreadId, Thread>,
    sites: HashMap<SiteKey, Site>,
    /// The sampled time outside ops, by its line of the output.
    sampled: HashMap<(Option<StackId>, &'static str), (String, u64)>,
    /// The same for the time of kernels, by their site, their op and their name.
    kernels: HashMap<KernelKey, (String, u64)>,
}

struct Site {
    /// The frames above a top-level op, as they are written.
    frames: String,
    /// The weight of each path below those.
    weights: HashMap<usize, u64>,
}

#[derive(Default)]
struct Thread {
    levels: Vec<Level>,
    too_deep_ns: u64,
}

pub(crate) struct Folded<W> {
    out: W,
    /// Whether to give the host's time even where kernels were timed.
    is_of_host: bool,
    processes: HashMap<u64, Process>,
    /// For each process's title, its lines.
    lines: BTreeMap<String, BTreeMap<String, u64>>,
}

impl<W: Write> Folded<W> {
    pub fn new(out: W, is_of_host: bool) -> Self {
        Self { out, is_of_host, processes: HashMap::default(), lines: BTreeMap::new() }
    }

    fn close(&mut self, stream: &Stream) {
        let Some(mut process) = self.processes.remove(&stream.number) else { return };
        if !process.kernels.is_empty() {
            process.sampled.clear();
            process.sites.clear();
        }
        for (line, weight) in process.sampled.values().chain(process.kernels.values()) {
            add(
                self.lines.entry(stream.title()).or_default().entry(line.clone()).or_default(),
                *weight,
            );
        }
        for Site { frames, weights } in process.sites.values() {
            for (&path, &weight) in weights.iter().filter(|(_, weight)| **weight > 0) {
                let mut line = frames.clone();
                let mut next = Some(path);
                while let Some((name, rest)) = next.map(|path| process.paths[path]) {
                    line.extend([";", &escape(stream.name(name))]);
                    next = rest;
                }
                add(self.lines.entry(stream.title()).or_default().entry(line).or_default(), weight);
            }
        }
    }
}

impl<W: Write> Format for Folded<W> {
    fn begin(&mut self, _: &Stream) -> io::Result<()> {
        Ok(())
    }

    fn event(
        &mut self,
        stream: &Stream,
        event: &Event,
        definitions: &Definitions,
    ) -> io::Result<()> {
        let process = self.processes.entry(stream.number).or_default();
        match event {
            Event::NestedOp(op) if op.depth > MAX_DEPTH => {
                add(&mut process.threads.entry(op.thread).or_default().too_deep_ns, op.self_ns);
            }
            Event::NestedOp(op) => {
                let weights = process.end(stream, op.name, op.thread, op.depth, op.self_ns);
                let levels = &mut process.threads.entry(op.thread).or_default().levels;
                let mut level = levels.pop_if(|it| it.depth == op.depth).unwrap_or_default();
                level.depth = op.depth;
                for (path, weight) in weights {
                    add(level.weights.entry(path).or_default(), weight);
                }
                levels.push(level);
            }
            Event::Op(op) => {
                let weights = process.end(stream, op.name, op.thread, 0, op.self_ns);
                let key = (op.stack, op.scope, op.phase);
                let site = process.sites.entry(key);
                let new = || Site {
                    frames: frames(stream, key, definitions),
                    weights: HashMap::default(),
                };
                let totals = &mut site.or_insert_with(new).weights;
                for (path, weight) in weights {
                    add(totals.entry(path).or_default(), weight);
                }
            }
            Event::Kernel(kernel)
                if !self.is_of_host
                    && let Some(time_ns @ 1..) = kernel.timed_ns() =>
            {
                let origin = kernel.origin.map(|it| ((it.stack, it.scope, it.phase), it.name));
                let new = || {
                    let mut line = match origin {
                        Some((site, op)) => format!(
                            "{};{}",
                            frames(stream, site, definitions),
                            escape(stream.name(op))
                        ),
                        None => "outside ops".to_owned(),
                    };
                    // Events give a kernel the name of its op.
                    if origin.is_none_or(|(_, op)| op != kernel.name) {
                        line.extend([";", &escape(&text::kernel(stream.name(kernel.name)))]);
                    }
                    (line, 0)
                };
                add(
                    &mut process.kernels.entry((origin, kernel.name)).or_insert_with(new).1,
                    time_ns,
                );
            }
            Event::Gap => process.threads.clear(),
            Event::Ended(_) | Event::Restarted => self.close(stream),
            _ => {}
        }
        Ok(())
    }

    /// Ops are only in windows, so the samples between those are left out too.
    fn sample(&mut self, stream: &Stream, sample: &Sample, context: &Context) -> io::Result<()> {
        if context.is_outside_ops(sample) && sample.flags.contains(SampleFlags::CAPTURED) {
            let what = time::what(sample.kind, sample.state);
            let new = || {
                let calls = calls(stream, "outside ops", sample.stack, &context.definitions);
                (format!("{};{what}", calls.join(";")), 0)
            };
            let process = self.processes.entry(stream.number).or_default();
            add(
                &mut process.sampled.entry((sample.stack, what)).or_insert_with(new).1,
                sample.duration_ns,
            );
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
        self_ns: u64,
    ) -> Vec<(usize, u64)> {
        let thread = self.threads.entry(thread).or_default();
        let self_ns = self_ns.saturating_add(std::mem::take(&mut thread.too_deep_ns));
        let mut inner = Vec::new();
        while let Some(level) = thread.levels.pop_if(|level| level.depth > depth) {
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

/// The phase, the Python frames and the module of an op.
fn frames(stream: &Stream, (stack, scope, phase): SiteKey, definitions: &Definitions) -> String {
    let mut frames = calls(stream, stream::phase(phase), stack, definitions);
    frames.extend(scope.map(|scope| escape(stream.name(scope))));
    frames.join(";")
}

/// `root`, and then the frames of a stack that are outside the framework.
fn calls(
    stream: &Stream,
    root: &str,
    stack: Option<StackId>,
    definitions: &Definitions,
) -> Vec<String> {
    let calls = definitions.own_frames(stack).map(|frame| {
        let at = &frame.location;
        let function = at.function.map_or("", |function| stream.name(function));
        escape(&format!("{function} ({}:{})", stream.name(at.file), at.line))
    });
    let mut frames: Vec<_> = calls.collect();
    frames.push(root.to_owned());
    frames.reverse();
    frames
}

fn escape(frame: &str) -> String {
    text::harmless(frame.trim()).replace(';', ",")
}

fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}
