//! The analysis of a whole run, over all its processes.

mod findings;

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::format::Item;
use dltop_trace::{Outcome, Record, Role, SessionEnd, StreamId};
use foldhash::HashMap;

use crate::process::{Digest, ProcessAnalysis};
use crate::rules::{input_wait, nan_origin};
use crate::{OpTotal, ProcessSummary, Summary, device, text};

const MOST_BLIND_SPOTS: usize = 64;
const MOST_FLAWS: usize = 1024;

enum Stream {
    Open(Box<ProcessAnalysis>),
    /// A job may start processes without end, so only the results of an ended one are kept.
    Ended(Box<Digest>),
}

/// How to analyse.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The first steps of each process, which figures per step leave out. 1 by default.
    pub warm_up_steps: u64,
    /// Whether to keep [`ProcessSummary::usage`](crate::ProcessSummary::usage). Not by default.
    pub usage: bool,
    /// Whether to keep [`ProcessSummary::profile`]. Not by default.
    pub profile: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { warm_up_steps: 1, usage: false, profile: false }
    }
}

/// Reads a run's records in order, and can sum them up at any moment.
#[derive(Default)]
pub struct Analysis {
    options: Options,
    streams: BTreeMap<StreamId, Stream>,
    command: Vec<Arc<str>>,
    attached: bool,
    open_sessions: u64,
    end: Option<SessionEnd>,
    blind_spots: Vec<Arc<str>>,
    flaws: Vec<String>,
    lost_events: u64,
    damaged_bytes: u64,
}

impl Analysis {
    /// An analysis that has read nothing.
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// Takes in the next thing read from a trace.
    pub fn feed(&mut self, item: Item) {
        match item {
            Item::Record(stream, record) => self.record(stream, record),
            // A viewer that joins another starts in the middle of the stream.
            Item::LateStart(..) if self.attached => {}
            Item::LateStart(stream, events) | Item::Gap(stream, events) => {
                self.lost_events = self.lost_events.saturating_add(events);
                if let Some(Stream::Open(process)) = self.streams.get_mut(&stream) {
                    process.gap();
                }
            }
            Item::Damage(bytes) => self.damaged_bytes = self.damaged_bytes.saturating_add(bytes),
        }
    }

    /// Says that nothing more will come, so that what is missing can be named.
    pub fn finish(&mut self) {
        if self.open_sessions > 0 || self.end.is_none() && self.streams.is_empty() {
            self.flaws.push("the trace is cut short".to_owned());
        }
        let left = self.end.as_ref().is_some_and(|end| end.outcome == Outcome::Detached);
        let has_steps =
            |stream: &Stream| matches!(stream, Stream::Ended(it) if it.process.steps > 0);
        let some_ended = self.streams.values().any(has_steps);
        for stream in self.streams.values_mut() {
            let Stream::Open(process) = stream else { continue };
            process.gap();
            let digest = process.digest();
            // Programs kill the helpers that they are done with.
            let is_helper =
                digest.process.role == Role::Worker || digest.process.steps == 0 && some_ended;
            if !left && self.open_sessions == 0 && !is_helper {
                self.flaws.push(format!("the recording of process {} has no end", process.pid()));
            }
            *stream = Stream::Ended(Box::new(digest));
        }
        self.open_sessions = 0;
    }

    /// Takes in the finished analysis of other processes, so that files can be read side by side.
    /// Gives `false`, and changes nothing, if both hold one stream: its parts must be read in turn.
    pub fn merge(&mut self, other: Self) -> bool {
        if other.streams.keys().any(|stream| self.streams.contains_key(stream)) {
            return false;
        }
        self.streams.extend(other.streams);
        if self.command.is_empty() {
            self.command = other.command;
        }
        other.end.into_iter().for_each(|end| self.set_end(end));
        other.blind_spots.iter().for_each(|sentence| add_once(&mut self.blind_spots, sentence));
        other.flaws.into_iter().for_each(|flaw| self.add_flaw(flaw));
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        self.damaged_bytes = self.damaged_bytes.saturating_add(other.damaged_bytes);
        true
    }

    /// All that is known so far.
    pub fn summary(&self) -> Summary {
        let mut digests: Vec<Digest> = (self.streams.values())
            .map(|stream| match stream {
                Stream::Open(process) => process.digest(),
                Stream::Ended(digest) => (**digest).clone(),
            })
            .collect();
        digests.sort_by_key(|Digest { process, .. }| {
            (process.role != Role::Main, process.rank, process.pid)
        });

        findings::judge_loads(&mut digests);

        let mut summary = Summary {
            command: self.command.clone(),
            end: self.end,
            blind_spots: self.blind_spots.clone(),
            lost_events: self.lost_events,
            flaws: self.flaws(),
            ..Summary::default()
        };
        let mut ops: HashMap<Arc<str>, OpTotal> = HashMap::default();
        for digest in digests {
            summary.totals.add(digest.totals);
            summary.processes.push(digest.process);
            summary.sources.extend(digest.sources);
            for op in digest.ops {
                ops.entry(op.name.clone()).and_modify(|total| total.add(&op)).or_insert(op);
            }
            digest
                .blind_spots
                .iter()
                .for_each(|sentence| add_once(&mut summary.blind_spots, sentence));
        }
        summary.ops = ops.into_values().collect();
        summary
            .ops
            .sort_by(|a, b| (b.self_ns, b.calls, &a.name).cmp(&(a.self_ns, a.calls, &b.name)));
        let devices = || summary.processes.iter().filter_map(|process| process.device.as_ref());
        summary.kernels = device::merge_kernels(devices().flat_map(|device| &device.kernels));
        summary.device_waits = device::merge_waits(devices().flat_map(|device| &device.waits));
        summary.slowest_rank = device::slowest_rank(&summary.processes);
        input_wait::share_out(&mut summary.processes);
        summary.processes.iter_mut().for_each(ProcessSummary::spread_waste);
        summary.findings = findings::merge(&summary.processes);
        let workers = summary.processes.iter().filter(|process| process.role == Role::Worker);
        nan_origin::drop_echoes(
            &mut summary.findings,
            &workers.map(|worker| worker.pid).collect::<Vec<_>>(),
        );
        summary
    }

    fn flaws(&self) -> Vec<String> {
        let mut flaws = self.flaws.clone();
        if self.lost_events > 0 {
            flaws.push(format!("{} lost", text::plural(self.lost_events, "event")));
        }
        if self.damaged_bytes > 0 {
            flaws.push(format!("{} damaged", text::bytes(self.damaged_bytes as f64)));
        }
        flaws
    }

    fn record(&mut self, id: StreamId, record: Record) {
        match record {
            Record::SessionBegin(begin) => {
                self.set_command(&begin.command);
                self.attached |= begin.attached;
                self.open_sessions += 1;
            }
            Record::SessionEnd(end) => {
                self.open_sessions = self.open_sessions.saturating_sub(1);
                self.set_end(end);
            }
            Record::Flaw(flaw) => {
                self.lost_events = self.lost_events.saturating_add(flaw.lost_events);
                self.add_flaw(text::harmless(&flaw.text));
            }
            Record::BlindSpot(spot) => add_once(&mut self.blind_spots, &text::harmless(&spot.text)),
            Record::Process(process) => {
                self.set_command(&process.command);
                let open =
                    || Stream::Open(Box::new(ProcessAnalysis::new(id, process, self.options)));
                self.streams.entry(id).or_insert_with(open);
            }
            record => {
                let Some(stream) = self.streams.get_mut(&id) else {
                    // The chunk that introduced this process was lost.
                    self.lost_events = self.lost_events.saturating_add(1);
                    return;
                };
                let Stream::Open(process) = stream else { return };
                let Record::End(end) = record else { return process.feed(record) };
                if let Some(failure) = &end.failure {
                    let (pid, failure) = (process.pid(), text::harmless(failure));
                    self.flaws.push(format!("process {pid} stopped recording: {failure}"));
                }
                process.end(end.time);
                *stream = Stream::Ended(Box::new(process.digest()));
            }
        }
    }

    /// Of several traces, a failure in any stands.
    fn set_end(&mut self, end: SessionEnd) {
        if self.end.as_ref().is_none_or(|earlier| earlier.code == 0) {
            self.end = Some(end);
        }
    }

    fn add_flaw(&mut self, flaw: String) {
        if self.flaws.len() < MOST_FLAWS && !self.flaws.contains(&flaw) {
            self.flaws.push(flaw);
        }
    }

    fn set_command(&mut self, command: &[String]) {
        if self.command.is_empty() {
            self.command = command.iter().map(|word| text::harmless(word).into()).collect();
        }
    }
}

fn add_once(sentences: &mut Vec<Arc<str>>, sentence: &str) {
    if sentences.len() < MOST_BLIND_SPOTS && !sentences.iter().any(|known| **known == *sentence) {
        sentences.push(sentence.into());
    }
}
