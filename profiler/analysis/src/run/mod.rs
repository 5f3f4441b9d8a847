//! The analysis of a whole run, over all its processes.

mod findings;
mod shares;
mod streams;

use std::sync::Arc;

use dltop_trace::format::Item;
use dltop_trace::{Outcome, Record, SessionEnd, StreamId};
use foldhash::HashMap;

use crate::process::Digest;
use crate::profile::{Granularity, by_op, spans};
use crate::ranks::{Run, Standstill};
use crate::resolve::{Context, Event, RunEvent};
use crate::{Needs, Summary, device, ranks, rules, text};
pub(crate) use findings::merge as merge_findings;
use streams::{Streams, Unended};

const MAX_BLIND_SPOTS: usize = 64;
const MAX_FLAWS: usize = 1024;

const KILLED_HELPERS: &str =
    "Some workers were killed, or outlived the command: their last ops are missing.";
const LATE_START: &str = "The start of the run is not in the trace: what happened only then is not \
                          found, and no leak is looked for, as the steps that are gone may show the \
                          memory being freed.";

/// How to analyse.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The first steps of each activity, which figures per step leave out. 1 by default.
    pub warm_up_steps: u64,
    /// How much of the [profile](crate::ProcessSummary::profile) to keep. None of it by default.
    pub profile: Granularity,
}

impl Default for Options {
    fn default() -> Self {
        Self { warm_up_steps: 1, profile: Granularity::Ops }
    }
}

/// Is shown each event, with its stream and the state of that stream's process.
pub trait Observer: FnMut(StreamId, &Event<'_>, &Context) {}

impl<F: FnMut(StreamId, &Event<'_>, &Context)> Observer for F {}

/// Reads a run's records in order, and can sum them up at any moment.
#[derive(Default)]
pub struct Analysis {
    options: Options,
    streams: Streams,
    command: Vec<Arc<str>>,
    attached: bool,
    lacks_its_start: bool,
    killed_helper: Option<u32>,
    open_sessions: u64,
    /// Whether a file stopped while its run went on.
    is_unfinished: bool,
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
    #[inline]
    pub fn feed(&mut self, item: Item) {
        self.feed_and_observe(item, &mut |_, _, _| {});
    }

    /// The same, and shows `observer` each event, so that it sees the run as the analysis does.
    #[inline]
    pub fn feed_and_observe(&mut self, item: Item, observer: &mut impl Observer) {
        match item {
            Item::Record(stream, record) => self.record(stream, record, observer),
            Item::LateStart(stream, events) => {
                if let Some(open) = self.streams.get(stream) {
                    open.start_late(observer);
                }
                // A viewer that joins another starts in the middle of the stream, and loses nothing.
                if !self.attached {
                    self.lose(events);
                    self.lacks_its_start = true;
                    add_once(&mut self.blind_spots, LATE_START);
                }
            }
            Item::Gap(stream, events) => {
                self.lose(events);
                if let Some(open) = self.streams.get(stream) {
                    open.gap(observer);
                }
            }
            Item::Damage(bytes) => self.damaged_bytes = self.damaged_bytes.saturating_add(bytes),
        }
    }

    /// Takes a stream's steps so far for set-up. A replay can know that before the stream shows it.
    pub fn withdraw_steps(&mut self, stream: StreamId) {
        if let Some(open) = self.streams.get(stream) {
            open.withdraw_steps();
        }
    }

    /// Says that nothing more will come, so that what is missing can be named.
    pub fn finish(&mut self) {
        if self.open_sessions > 0 || self.end.is_none() && self.streams.is_empty() {
            self.flaws.push("the trace is cut short".to_owned());
        }
        let left = self.end.as_ref().is_some_and(|end| end.outcome == Outcome::Detached);
        let should_have_ended = !left && self.open_sessions == 0;
        let mut unended = self.streams.close_all();
        if !should_have_ended {
            unended.clear();
        }
        let mut pids = Vec::new();
        for (pid, kind) in unended {
            if kind == Unended::Other {
                pids.push(pid);
            } else {
                add_once(&mut self.blind_spots, KILLED_HELPERS);
                self.killed_helper =
                    self.killed_helper.or((kind == Unended::Helper).then_some(pid));
            }
        }
        pids.sort_unstable();
        match pids[..] {
            [] => {}
            [pid] => self.add_flaw(format!("the recording of process {pid} has no end")),
            _ => self
                .add_flaw(format!("the recordings of {} have no end", ranks::list("pid", &pids))),
        }
        self.is_unfinished |= self.open_sessions > 0;
        self.open_sessions = 0;
    }

    /// Takes in the finished analysis of other processes, so that files can be read side by side.
    /// Returns `false`, and changes nothing, if both hold one stream: its parts must be read in turn.
    pub fn merge(&mut self, other: Self) -> bool {
        if !self.streams.merge(other.streams) {
            return false;
        }
        if self.command.is_empty() {
            self.command = other.command;
        }
        if let Some(end) = other.end {
            self.set_end(end);
        }
        other.blind_spots.iter().for_each(|sentence| add_once(&mut self.blind_spots, sentence));
        other.flaws.into_iter().for_each(|flaw| self.add_flaw(flaw));
        self.killed_helper = self.killed_helper.or(other.killed_helper);
        self.attached |= other.attached;
        self.is_unfinished |= other.is_unfinished;
        self.lacks_its_start |= other.lacks_its_start;
        self.lose(other.lost_events);
        self.damaged_bytes = self.damaged_bytes.saturating_add(other.damaged_bytes);
        true
    }

    /// All that is known so far.
    pub fn summary(&self) -> Summary {
        let mut digests = self.streams.digests();
        if self.lacks_its_start {
            for digest in &mut digests {
                digest.process.findings.retain(|it| !it.rule.needs(Needs::START_OF_RUN));
            }
        }
        // A process that is looked at from outside has a stream of its own, until its probe answers.
        let watched = digests.iter().filter(|it| !it.process.has_only_stalls());
        let watched: HashMap<_, _> = watched.map(|it| (it.process.pid, it.process.rank)).collect();
        digests.retain(|Digest { process, .. }| {
            let is_watched = |rank: &Option<u32>| process.rank.is_none_or(|it| Some(it) == *rank);
            !process.has_only_stalls() || !watched.get(&process.pid).is_some_and(is_watched)
        });
        // One machine's success does not end a job that goes on elsewhere.
        let goes_on = self.is_unfinished || self.open_sessions > 0;
        let end = self.end.filter(|end| !goes_on || end.code != 0);
        let run = Run { end, began_late: self.attached || self.lacks_its_start };
        let processes = Vec::from_iter(digests.iter().map(|digest| &digest.process));
        let standstills =
            Vec::from_iter(Standstill::all(&processes, run).into_iter().map(Arc::new));
        rules::check_run(&mut digests, self.end, &standstills);

        let mut summary = Summary {
            command: self.command.clone(),
            end,
            blind_spots: self.blind_spots.clone(),
            lost_events: self.lost_events,
            flaws: self.flaws(),
            killed_helper: self.killed_helper,
            standstill: standstills
                .into_iter()
                .filter(|it| it.is_telling())
                .max_by_key(|it| it.is_hang),
            began_late: run.began_late,
            ..Summary::default()
        };
        summary.ops = by_op::merge(digests.iter().flat_map(|digest| &digest.ops));
        let spots = digests.iter().flat_map(|digest| digest.blind_spots.iter().copied());
        spots
            .chain(self.streams.blind_spot())
            .for_each(|it| add_once(&mut summary.blind_spots, it));
        for digest in digests {
            summary.totals.add(digest.totals);
            summary.processes.push(digest.process);
            summary.sources.extend(digest.sources);
            summary.spans.extend(digest.spans);
        }
        summary.spans = spans::merge(summary.spans);
        let devices = || summary.processes.iter().filter_map(|process| process.device.as_ref());
        summary.kernels = device::merge_kernels(devices().flat_map(|device| &device.kernels));
        summary.device_waits = device::merge_waits(devices().flat_map(|device| &device.waits));
        device::charge(&mut summary.processes);
        summary.slowest_rank = ranks::slowest(&summary.processes);
        summary.processes.iter_mut().for_each(shares::settle);
        summary.findings = findings::merge(&summary.processes);
        if summary.standstill.is_none() && summary.has_only_stalls() {
            summary.standstill = Some(summary.picture().into());
        }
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

    #[inline]
    fn record(&mut self, id: StreamId, record: &Record, observer: &mut impl Observer) {
        if RunEvent::of(record).is_none()
            && let Some(open) = self.streams.get(id)
        {
            return open.feed(record, observer);
        }
        self.rare_record(id, record, observer);
    }

    #[cold]
    fn rare_record(&mut self, id: StreamId, record: &Record, observer: &mut impl Observer) {
        let mut end = None;
        match RunEvent::of(record) {
            Some(RunEvent::SessionBegan(begin)) => {
                self.set_command(&begin.command);
                self.attached |= begin.attached;
                return self.open_sessions += 1;
            }
            Some(RunEvent::SessionEnded(end)) => {
                self.open_sessions = self.open_sessions.saturating_sub(1);
                return self.set_end(end);
            }
            Some(RunEvent::Flaw(flaw)) => {
                self.lose(flaw.lost_events);
                return self.add_flaw(text::harmless(&flaw.text));
            }
            Some(RunEvent::BlindSpot(sentence)) => {
                return add_once(&mut self.blind_spots, &text::harmless(sentence));
            }
            Some(RunEvent::Process(process)) => {
                self.set_command(&process.command);
                if let Some(open) = self.streams.open(id, self.options) {
                    open.feed(record, observer);
                }
                return self.streams.close_a_silent_worker();
            }
            Some(RunEvent::ProcessEnded(ended)) => end = Some(ended),
            None => {}
        }

        if id != StreamId::SESSION && !self.streams.holds(id) {
            // The chunk that described it was lost. Its ops and steps still count, but as nothing
            // says what its recorder could see, no rule judges them.
            let flaw = "the description of a process is lost, with the names of its ops";
            self.add_flaw(flaw.to_owned());
            self.streams.open(id, self.options);
        }
        let Some(open) = self.streams.get(id) else {
            return self.lose(u64::from(!self.streams.has_ended(id)));
        };
        open.feed(record, observer);
        if let Some(end) = end {
            let pid = open.process().pid;
            self.streams.close(id);
            if let Some(failure) = end.failure.as_deref().map(text::harmless) {
                self.add_flaw(format!("process {pid} stopped recording: {failure}"));
            }
        }
    }

    fn lose(&mut self, events: u64) {
        self.lost_events = self.lost_events.saturating_add(events);
    }

    /// Of several traces, a failure in any stands.
    fn set_end(&mut self, end: SessionEnd) {
        if self.end.as_ref().is_none_or(|earlier| earlier.code == 0) {
            self.end = Some(end);
        }
    }

    fn add_flaw(&mut self, flaw: String) {
        if self.flaws.len() < MAX_FLAWS && !self.flaws.contains(&flaw) {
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
    if sentences.len() < MAX_BLIND_SPOTS && !sentences.iter().any(|known| **known == *sentence) {
        sentences.push(sentence.into());
    }
}
