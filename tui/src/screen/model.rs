//! All that the screens show.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dltop_analysis::ranks::Standstill;
use dltop_analysis::{Finding, ProcessSummary, Summary};
use dltop_explore::{Breakdown, StepView, StoredInterval, TraceStore, Track};
use dltop_trace::debug::{Breakpoint, Number, Paused, Window};
use dltop_trace::{OpId, Slot, StreamId};

use super::keys::Focus;
use super::names;
use super::output::Output;
use super::view::{Pick, View};
use super::widgets::Listings;
use super::work::{Derived, State, Update};

/// A live step stays this long at least, so that it can be read.
const STEP_REFRESH: Duration = Duration::from_secs(1);

/// A stream, an interval of it, and how many findings and which end of the run it was marked with.
type StepKey = (StreamId, StoredInterval, usize, bool);

/// The process and the activity that the user has picked.
type Narrowing = (Option<StreamId>, Option<Pick>);

pub struct Model {
    /// The run at the replay's position, narrowed to the activity that the user has picked.
    pub summary: Arc<Summary>,
    pub view: View,
    pub state: State,
    pub is_replay: bool,
    pub is_frozen: bool,
    pub store: Result<TraceStore, String>,
    pub output: Option<Output>,
    pub listings: Listings,
    /// The one process to show, if the user has picked one.
    pub narrowed: Option<StreamId>,
    /// The number of the interval to show, if that is not the latest step.
    pub pinned: Option<usize>,
    /// The op that the Graph and the inspector are at.
    pub op: Option<OpId>,
    pub filter: String,
    pub shows_small_findings: bool,
    pub breakpoints: Vec<Breakpoint>,
    /// Each breakpoint that has stopped the program, once for each stop.
    pub stops: Vec<Breakpoint>,
    pub pauses: BTreeMap<u32, Paused>,
    /// The process that has been told to run an op or a step, and has not stopped since.
    pub stepping: Option<u32>,
    pub values: Option<(Slot, Window, Vec<Vec<Number>>)>,
    /// Counts the summaries.
    version: u64,
    /// The latest summary, while the screen is frozen, and whether a replay made it.
    held: Option<(Arc<Summary>, bool)>,
    /// The pinned interval as it last was, with its stream.
    anchor: Option<(StreamId, StoredInterval)>,
    breakdown: Derived<(u64, Narrowing), Breakdown>,
    step: Derived<StepKey, Result<StepView, String>>,
    step_came: Instant,
}

impl Model {
    pub fn new(is_replay: bool, store: Result<TraceStore, String>) -> Self {
        Self {
            summary: Arc::default(),
            view: View::default(),
            state: State::Reading(None),
            is_replay,
            is_frozen: false,
            store,
            output: None,
            listings: Listings::default(),
            narrowed: None,
            pinned: None,
            op: None,
            filter: String::new(),
            shows_small_findings: false,
            breakpoints: Vec::new(),
            stops: Vec::new(),
            pauses: BTreeMap::new(),
            stepping: None,
            values: None,
            version: 0,
            held: None,
            anchor: None,
            breakdown: Derived::default(),
            step: Derived::default(),
            step_came: Instant::now(),
        }
    }

    pub fn update(&mut self, update: Update) {
        let is_replayed = self.is_over();
        self.state = update.state;
        self.held = update.summary.map(|summary| (summary, is_replayed)).or(self.held.take());
        self.freeze(self.is_frozen);
    }

    pub fn freeze(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
        if !is_frozen && let Some((summary, is_replayed)) = self.held.take() {
            // Of the workers that have ended, only some stay listed.
            let lists = |summary: &Summary, stream| in_view(summary, Some(stream)).next().is_some();
            self.narrowed.take_if(|&mut only| {
                !self.is_replay && lists(&self.summary, only) && !lists(&summary, only)
            });
            self.summary = self.view.take_in(summary, is_replayed);
            self.version += 1;
        }
    }

    /// Shows one activity, or with `None`, all.
    pub fn pick(&mut self, pick: Option<Pick>) {
        self.summary = self.view.narrow(pick);
        self.narrowed.take_if(|only| pick.is_some() && self.view.only_in(*only).is_none());
        self.version += 1;
    }

    fn narrowing(&self) -> Narrowing {
        (self.narrowed, self.view.picked())
    }

    /// Keeps the pin on the same ops when their step is joined with others.
    fn follow_joins(&mut self) {
        let stream = self.process().map(|process| process.stream);
        if let (Ok(store), Some((own, old))) = (&self.store, self.anchor)
            && (Some(own), Some(old.number)) == (stream, self.pinned)
        {
            self.pinned = store.find_again(own, &old).map(|now| now.number).or(self.pinned);
        }
        self.anchor = self.pinned.and_then(|_| stream.zip(self.interval()));
    }

    /// Starts the work that a screen needs, and returns whether any result has arrived.
    pub fn catch_up(&mut self, screen: Focus) -> bool {
        self.follow_joins();
        let has_step = self.step.poll();
        if has_step {
            self.step_came = Instant::now();
        }
        let has_output = !self.is_frozen && self.output.as_mut().is_some_and(Output::read_more);
        let has_changed = has_step | has_output | self.breakdown.poll() | self.listings.poll();
        if !matches!(
            screen,
            Focus::Findings | Focus::Graph | Focus::Processes | Focus::Layers | Focus::Inspector
        ) {
            let (summary, narrowed) = (&self.summary, self.narrowed);
            self.breakdown.want((self.version, self.narrowing()), || {
                let summary = summary.clone();
                move || Breakdown::of(in_view(&summary, narrowed))
            });
        }
        if matches!(screen, Focus::Memory | Focus::Timeline | Focus::Graph | Focus::Inspector) {
            self.want_step();
        }
        has_changed
    }

    fn want_step(&mut self) {
        let (Ok(store), Some(process), Some(interval)) =
            (&self.store, self.process(), self.interval())
        else {
            return;
        };
        let (stream, findings) = (process.stream, process.findings.clone());
        let is_flowing = !self.is_over() && !self.is_paused();
        let is_fresh = |(key @ (_, at, ..), _): (&StepKey, _)| {
            self.is_on_track(key)
                && self.pinned.is_none_or(|_| at.number == interval.number)
                && self.step_came.elapsed() < STEP_REFRESH
        };
        if is_flowing && self.step.get().is_some_and(is_fresh) {
            return;
        }
        self.step.want((stream, interval, findings.len(), is_flowing), || {
            let store = store.clone();
            move || match store.read(stream, interval.number) {
                Ok(trace) => Ok(StepView::new(trace, &findings)),
                Err(error) => Err(format!("Cannot read {}: {error}.", interval.name())),
            }
        });
    }

    pub fn is_busy(&self) -> bool {
        self.step.is_busy() || self.breakdown.is_busy() || self.listings.is_busy()
    }

    /// The process whose steps are shown.
    pub fn process(&self) -> Option<&ProcessSummary> {
        match self.narrowed.or(self.view.picked().map(|(stream, _)| stream)) {
            Some(stream) => in_view(&self.summary, Some(stream)).next(),
            None => self.summary.lead(),
        }
    }

    /// The processes whose costs are shown.
    pub fn processes(&self) -> impl Iterator<Item = &ProcessSummary> {
        in_view(&self.summary, self.narrowed)
    }

    /// Their findings, the greatest first.
    pub fn all_findings(&self) -> Vec<&Finding> {
        let mut findings: Vec<_> = match self.narrowed {
            Some(_) => self.processes().flat_map(|process| &process.findings).collect(),
            None => self.summary.findings.iter().collect(),
        };
        findings.sort_by(|a, b| b.weight().total_cmp(&a.weight()));
        findings
    }

    /// The findings that the filter and the size limit let through.
    pub fn findings(&self) -> Vec<&Finding> {
        let mut findings = self.all_findings();
        findings.retain(|finding| {
            let texts = finding
                .sites
                .iter()
                .flat_map(|site| [&*site.place.file, site.op.as_deref().unwrap_or(finding.op())]);
            let texts = texts.chain(finding.tests.iter().map(|test| &**test));
            (self.shows_small_findings || finding.is_worth_showing())
                && self.matches(texts.chain([finding.rule.name()]).chain(finding.scope.as_deref()))
        });
        findings
    }

    /// Whether any of the texts holds the filter, in any case.
    pub fn matches<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> bool {
        let filter = self.filter.to_lowercase();
        filter.is_empty() || texts.into_iter().any(|text| text.to_lowercase().contains(&filter))
    }

    /// The run's costs, or why there are none to show.
    pub fn breakdown(&self) -> Result<&Breakdown, &'static str> {
        match self.breakdown.get().filter(|((_, of), _)| *of == self.narrowing()) {
            Some((_, breakdown)) if breakdown.by_op.whole().calls > 0 => Ok(breakdown),
            _ if self.summary.totals.ops == 0 => Err(self.why_no_ops()),
            Some(((version, _), _)) if *version == self.version => Err(self.why_none_shown()),
            _ => Err("Adding up…"),
        }
    }

    pub fn why_no_ops(&self) -> &'static str {
        match (self.is_over(), self.is_replay) {
            _ if self.summary.has_only_stalls() => {
                "No op is seen. Processes shows where the job stands."
            }
            (true, _) => dltop_report::phrases::NO_OPS,
            (false, true) => "Reading…",
            (false, false) => "No op has run so far. A server runs none until a request comes.",
        }
    }

    /// Why there is no op to show of a run that has some.
    fn why_none_shown(&self) -> &'static str {
        match self.view.picked() {
            Some(_) => "No step of this activity is recorded.",
            None => "This process has run no op.",
        }
    }

    /// The intervals that can be shown.
    pub fn track(&self) -> Option<Track<'_>> {
        let stream = self.process()?.stream;
        Some(self.store.as_ref().ok()?.track(stream, self.view.only_in(stream)))
    }

    fn is_on_track(&self, (stream, interval, ..): &StepKey) -> bool {
        self.process().is_some_and(|process| process.stream == *stream)
            && self.track().is_some_and(|track| track.holds(interval))
    }

    /// `step 7`, or among several activities, `step 7 (training)`.
    pub fn name_of(&self, interval: &StoredInterval) -> String {
        let process = self.process().and_then(|process| self.view.in_the_run(process.stream));
        let several = process.filter(|process| process.activities.len() > 1);
        match several.and_then(|process| process.activity(interval.activity?)) {
            Some(activity) => format!("{} ({})", interval.name(), names::brief(activity)),
            None => interval.name(),
        }
    }

    /// The interval that is to be shown.
    pub fn interval(&self) -> Option<StoredInterval> {
        match self.pinned {
            Some(number) => self.track()?.nearest(number),
            None => self.track()?.latest(),
        }
    }

    /// The interval that has been read, or why there is none to show.
    pub fn step(&self) -> Result<(StoredInterval, &StepView), String> {
        self.store.as_ref().map_err(|why| format!("Steps cannot be kept to look at: {why}."))?;
        match self.step.get().filter(|(key, _)| self.is_on_track(key)) {
            Some(((_, interval, ..), step)) => Ok((*interval, step.as_ref().as_ref()?)),
            None if self.interval().is_some() => Err("Reading the step…".to_owned()),
            None if self.summary.totals.ops > 0 => Err(self.why_none_shown().to_owned()),
            None => Err(self.why_no_ops().to_owned()),
        }
    }

    /// The same, only if it is the one that was last asked for.
    pub fn current_step(&self) -> Option<(StoredInterval, &StepView)> {
        self.step()
            .ok()
            .filter(|(shown, _)| self.pinned.is_none() || Some(*shown) == self.interval())
    }

    /// The pause of the process that is shown.
    pub fn paused(&self) -> Option<(u32, &Paused)> {
        let stream = self.process().map(|process| process.stream);
        let own = self.pauses.iter().find(|(_, paused)| Some(paused.stream) == stream);
        let any = if self.stepping.is_none() { self.pauses.first_key_value() } else { None };
        own.or(any).map(|(&pid, paused)| (pid, paused))
    }

    /// Where the job stands, if it has hung, or its ranks or its loader hold it up just now.
    pub fn standstill(&self) -> Option<&Standstill> {
        self.view.run().standstill.as_deref().filter(|_| !self.is_paused())
    }

    pub fn is_paused(&self) -> bool {
        !self.pauses.is_empty()
    }

    pub fn is_over(&self) -> bool {
        !matches!(self.state, State::Reading(_))
    }

    pub fn is_running(&self) -> bool {
        !self.is_replay && !self.is_over()
    }

    pub fn can_search(&self) -> bool {
        self.is_over() && !self.breakpoints.is_empty()
    }

    pub fn has_an_op(&self) -> bool {
        self.op.is_some() || self.is_paused()
    }

    /// A pause lies in a step that has not ended, whose activity is not known yet.
    pub fn can_pick(&self) -> bool {
        let mut processes = self.view.run().processes.iter();
        let is_one = |of: &ProcessSummary| match (&of.activities[..], self.process()) {
            ([only], Some(shown)) => shown.activities.first().is_none_or(|it| it.is_like(only)),
            (all, _) => all.is_empty(),
        };
        !self.is_paused() && (self.view.picked().is_some() || !processes.all(is_one))
    }

    pub fn has_a_slowest_step(&self) -> bool {
        self.process()
            .and_then(ProcessSummary::main_time)
            .is_some_and(|it| it.slowest.is_some() && it.steps > 1)
    }

    pub fn has_switches(&self) -> bool {
        self.process().is_some_and(|process| !process.switches.is_empty())
    }
}

fn in_view(summary: &Summary, narrowed: Option<StreamId>) -> impl Iterator<Item = &ProcessSummary> {
    summary
        .processes
        .iter()
        .filter(move |process| narrowed.is_none_or(|only| only == process.stream))
}
