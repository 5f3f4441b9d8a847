//! Works out one interval's time on the device, and what each piece of the host's work adds to it.

use std::collections::BTreeMap;

use dltop_trace::{ActivityId, KernelKind, KernelTiming, NameId, OpId, Phase, StackId};
use foldhash::HashMap;

use super::DeviceTime;
use super::periods::Periods;
use super::queue::{Entry, Outlook, Replay, What, Work};

/// Past this many, a new key is not counted.
const MAX_KEYS: usize = 1 << 17;

/// What a [`Gain`] is the sum for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// An op at a stack, or with no name the backward ops of all at that stack.
    Op(StackId, Option<NameId>),
    /// The samples at a stack.
    Samples(StackId),
    /// The waits for batches.
    Input(Option<ActivityId>),
    /// The kernels that a stack launches in an activity.
    Kernels(Option<ActivityId>, StackId),
}

/// What some work costs, and what leaving it out would gain.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gain {
    /// On the host, as the rules count it.
    pub host_ns: u64,
    pub device_ns: u64,
    /// The gain if only the host's part went.
    pub exposed_ns: u64,
    /// The gain if all of it went.
    pub critical_ns: u64,
}

impl Gain {
    pub fn add(&mut self, other: Self) {
        self.host_ns = self.host_ns.saturating_add(other.host_ns);
        self.device_ns = self.device_ns.saturating_add(other.device_ns);
        self.exposed_ns = self.exposed_ns.saturating_add(other.exposed_ns);
        self.critical_ns = self.critical_ns.saturating_add(other.critical_ns);
    }
}

pub(super) type Gains = HashMap<Key, Gain>;

/// A piece of the host's work.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub start: u64,
    pub end: u64,
    pub kind: PieceKind,
}

#[derive(Clone, Copy)]
pub(super) enum PieceKind {
    Op {
        id: OpId,
        is_on_host: bool,
        /// Its key and its time, if the rules may charge it.
        charged: Option<(Key, u64)>,
        /// How long it waited for the device, and a hash of the call of the function that it is in.
        wait: Option<(u64, u64)>,
    },
    Sample(StackId),
    Input,
}

/// A step, or what lies between two, beside the replay of its queue and the next step's.
pub(super) struct Window<'a> {
    /// When it began and ended on the device.
    pub from: u64,
    pub to: u64,
    pub activity: Option<ActivityId>,
    /// The recorder's own time on the host.
    pub overhead_ns: u64,
    pub entries: &'a [Entry],
    /// How many of those are its own.
    pub own: usize,
    pub pieces: &'a [Piece],
    pub replay: &'a Replay,
}

impl Window<'_> {
    pub fn time(&self) -> DeviceTime {
        let within = |periods: &Periods| periods.within(self.from, self.to);
        let Replay { starved, disturbed, unknown, outlooks, .. } = self.replay;
        let [starved_ns, disturbed_ns, unknown_ns] = [starved, disturbed, unknown].map(within);
        let starved_in = |is_wanted: fn(&PieceKind) -> bool| {
            let pieces = self.pieces.iter().filter(|piece| is_wanted(&piece.kind));
            let each =
                pieces.map(|it| starved.within(it.start.max(self.from), it.end.min(self.to)));
            each.fold(0, u64::saturating_add).min(starved_ns)
        };
        let starved_for_input_ns = starved_in(|kind| matches!(kind, PieceKind::Input));
        let overhead_ns =
            self.overhead_ns.saturating_sub(disturbed_ns).min(starved_ns - starved_for_input_ns);
        let length_ns = (self.to - self.from).saturating_sub(disturbed_ns);
        let mut time = DeviceTime {
            steps: 1,
            duration_ns: length_ns.saturating_sub(overhead_ns),
            queued_ns: length_ns.saturating_sub(starved_ns).saturating_sub(unknown_ns),
            starved_ns: starved_ns - overhead_ns,
            starved_for_input_ns,
            starved_in_launches_ns: starved_in(|kind| {
                matches!(kind, PieceKind::Op { is_on_host: false, .. })
            }),
            starved_in_host_ops_ns: starved_in(|kind| {
                matches!(kind, PieceKind::Op { is_on_host: true, .. })
            }),
            ..DeviceTime::default()
        };
        let lead = |stretch: &[Outlook]| stretch.iter().map(|it| it.slack_ns.min(length_ns)).max();
        let mut leads = Vec::from_iter(
            outlooks[..self.own].chunk_by(|a, b| a.until == b.until).filter_map(lead),
        );
        // Steps repeat, so a last stretch that runs on into the next step is the same as the first.
        if leads.len() > 1 && outlooks[self.own - 1].until == outlooks[self.own].until {
            let last_ns = leads.pop().unwrap_or(0);
            leads[0] = leads[0].max(last_ns);
        }
        time.lead_ns = leads.into_iter().fold(0, u64::saturating_add);
        for wait in self.entries[..self.own].iter().filter(|it| matches!(it.what, What::Wait)) {
            time.waits += 1;
            time.wait_ns = time.wait_ns.saturating_add(wait.end - wait.at);
        }
        self.add_kernels(&mut time);
        time
    }

    fn add_kernels(&self, time: &mut DeviceTime) {
        let computes = |work: &Work| work.kind != KernelKind::Communication;
        let mut by_phase = [0.0; 3];
        let mut by_device = BTreeMap::<u32, u64>::new();
        for (work, duration_ns) in kernels(&self.entries[..self.own]) {
            time.kernels += 1;
            time.untraced += u64::from(work.timing != KernelTiming::Traced);
            let total_ns = by_device.entry(work.device).or_default();
            *total_ns = total_ns.saturating_add(duration_ns);
            let phase = match work.phase {
                Phase::Backward => 1,
                Phase::Optimizer => 2,
                _ => 0,
            };
            by_phase[phase] += if computes(work) { duration_ns as f64 } else { 0.0 };
        }
        // Kernels that run side by side share the time that they cover.
        let scale = self.covered(computes).min(time.queued_ns) as f64
            / by_phase.iter().sum::<f64>().max(1.0);
        [time.forward_ns, time.backward_ns, time.optimizer_ns] =
            by_phase.map(|it| (it * scale) as u64);

        let busiest = by_device.into_iter().max_by_key(|&(_, total_ns)| total_ns).map(|it| it.0);
        let is_on_it = |work: &Work| busiest.is_none_or(|device| device == work.device);
        time.busy_ns = self.covered(is_on_it);
        time.communication_ns = self.covered(|work| is_on_it(work) && !computes(work));
        time.exposed_communication_ns =
            time.busy_ns - self.covered(|work| is_on_it(work) && computes(work));
    }

    /// For how long some kernels ran. The next step's may start before this one's have ended.
    fn covered(&self, is_wanted: impl Fn(&Work) -> bool) -> u64 {
        let is_counted = |entry: &&Entry| {
            entry.start < self.to
                && entry
                    .work()
                    .is_some_and(|it| it.timing != KernelTiming::TooShort && is_wanted(it))
        };
        let periods: Periods =
            self.entries.iter().filter(is_counted).map(|it| (it.start, it.end)).collect();
        periods.within(self.from, self.to)
    }

    pub fn add_gains(&self, gains: &mut Gains) {
        let mut add = |key, gain| {
            if gains.len() < MAX_KEYS || gains.contains_key(&key) {
                gains.entry(key).or_default().add(gain);
            }
        };
        let mut device_times = HashMap::<_, u64>::default();
        let main_stream = MainStream::of(self.entries);
        for (work, duration_ns) in main_stream.exposed(self.entries) {
            let total_ns = device_times.entry(work.op).or_default();
            *total_ns = total_ns.saturating_add(duration_ns);
        }
        for (work, device_ns) in main_stream.exposed(&self.entries[..self.own]) {
            if let Some(stack) = work.stack {
                add(Key::Kernels(self.activity, stack), Gain { device_ns, ..Gain::default() });
            }
        }
        let Replay { starved, outlooks, .. } = self.replay;
        let bubbles = self.bubbles();
        // The pieces of one key share the time for which the queue runs dry before a synchronisation.
        let mut left = HashMap::<(Key, u64), u64>::default();
        for &Piece { start, end, kind } in self.pieces {
            let (key, host_ns, op) = match kind {
                PieceKind::Op { charged: None, .. } => continue,
                PieceKind::Op { id, charged: Some((key, host_ns)), .. } => (key, host_ns, Some(id)),
                PieceKind::Sample(stack) => (Key::Samples(stack), end - start, None),
                PieceKind::Input => (Key::Input(self.activity), end - start, None),
            };
            let first =
                self.entries.partition_point(|it| it.at < if op.is_some() { start } else { end });
            let is_its_own =
                |entry: &&Entry| op.is_some() && entry.work().is_some_and(|it| it.op == op);
            let outlook =
                outlooks[first + self.entries[first..].iter().take_while(is_its_own).count()];
            let mut starved_ns = starved.within(start, outlook.until);
            // A sample that outlasts the host's work between two waits stands for several such stretches.
            if matches!(kind, PieceKind::Sample(_)) && outlook.host_ns < host_ns {
                let own = starved.within(end.saturating_sub(outlook.host_ns), outlook.until);
                starved_ns = (own as f64 * host_ns as f64 / outlook.host_ns.max(1) as f64) as u64;
            }
            let left_ns = left.entry((key, outlook.until)).or_insert(starved_ns);
            let exposed_ns = host_ns.min(starved_ns).min(*left_ns);
            *left_ns -= exposed_ns;
            let device_ns = op.and_then(|_| device_times.get(&op)).copied().unwrap_or(0);
            let bubble_ns = op.and_then(|op| bubbles.get(&op)).copied().unwrap_or(0);
            let critical_ns =
                exposed_ns.saturating_add(device_ns).min(outlook.slack_ns.saturating_add(host_ns));
            add(
                key,
                Gain { host_ns, device_ns, exposed_ns, critical_ns: critical_ns.max(bubble_ns) },
            );
        }
    }

    /// For an op that waits, how long the queue then runs dry before the next such op of its function.
    /// Without those waits the host would be ahead by their sum, and could fill that much.
    fn bubbles(&self) -> HashMap<OpId, u64> {
        let waiting = self.pieces.iter().filter_map(|piece| match piece.kind {
            PieceKind::Op { id, wait: Some((wait_ns, function)), .. } => {
                Some((id, piece.end, wait_ns, function))
            }
            _ => None,
        });
        let (mut bubbles, mut lead_ns) = (HashMap::default(), 0_u64);
        for ((id, end, wait_ns, function), (_, next_end, _, next_function)) in
            waiting.clone().zip(waiting.skip(1))
        {
            lead_ns = if function == next_function { lead_ns.saturating_add(wait_ns) } else { 0 };
            let bubble_ns = self.replay.starved.within(end, next_end).min(lead_ns);
            lead_ns -= bubble_ns;
            bubbles.insert(id, bubble_ns);
        }
        bubbles
    }
}

/// The stream that computes the most on each device. Work beside it is hidden while it runs.
struct MainStream(BTreeMap<u32, (u32, Periods)>);

impl MainStream {
    fn of(entries: &[Entry]) -> Self {
        let mut totals = BTreeMap::<_, u64>::new();
        for (work, duration_ns) in kernels(entries).filter(|(it, _)| it.kind == KernelKind::Compute)
        {
            let total_ns = totals.entry((work.device, work.stream)).or_default();
            *total_ns = total_ns.saturating_add(duration_ns);
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by_key(|&(_, total_ns)| total_ns);
        let streams = BTreeMap::from_iter(totals.into_iter().map(|(queue, _)| queue));
        let periods = |(device, stream)| {
            let is_its = |it: &Work| {
                (it.device, it.stream) == (device, stream) && it.timing != KernelTiming::TooShort
            };
            let own = entries.iter().filter(|entry| entry.work().is_some_and(is_its));
            (device, (stream, own.map(|entry| (entry.start, entry.end)).collect()))
        };
        Self(streams.into_iter().map(periods).collect())
    }

    /// Each kernel with the part of its time that the main stream does not hide.
    fn exposed<'a>(&self, entries: &'a [Entry]) -> impl Iterator<Item = (&'a Work, u64)> {
        let timed = entries.iter().filter(|entry| entry.work().is_some());
        timed.zip(kernels(entries)).map(|(entry, (work, duration_ns))| {
            let main = self.0.get(&work.device).filter(|(stream, _)| *stream != work.stream);
            let hidden_ns = main.map_or(0, |(_, busy)| busy.within(entry.start, entry.end));
            (work, duration_ns.saturating_sub(hidden_ns))
        })
    }
}

/// Each kernel with its time, which is 0 if it was too short to time.
fn kernels(entries: &[Entry]) -> impl Iterator<Item = (&Work, u64)> {
    entries.iter().filter_map(|entry| {
        let work = entry.work()?;
        Some((
            work,
            if work.timing == KernelTiming::TooShort { 0 } else { entry.end - entry.start },
        ))
    })
}
