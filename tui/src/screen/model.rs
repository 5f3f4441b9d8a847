//! All that the screens show.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dltop_analysis::{Finding, ProcessSummary, Summary};
use dltop_explore::{Breakdown, StepView, StoredInterval, TraceStore};
use dltop_trace::debug::{Breakpoint, Number, Paused, Window};
use dltop_trace::{OpId, Slot, StreamId};

use super::keys::Focus;
use super::output::Output;
use super::widgets::Listings;
use super::work::{Derived, State, Update};

/// A live step stays this long at least, so that it can be read.
const STEP_REFRESH: Duration = Duration::from_secs(1);

/// A stream, an interval of it, and how many findings and which end of the run it was marked with.
type StepKey = (StreamId, StoredInterval, usize, bool);

pub struct Model {
    pub summary: Arc<Summary>,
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
    /// The latest summary, while the screen is frozen.
    held: Option<Arc<Summary>>,
    breakdown: Derived<(u64, Option<StreamId>), Breakdown>,
    step: Derived<StepKey, Result<StepView, String>>,
    step_came: Instant,
}

impl Model {
    pub fn new(is_replay: bool, store: Result<TraceStore, String>) -> Self {
        Self {
            summary: Arc::default(),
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
            breakdown: Derived::default(),
            step: Derived::default(),
            step_came: Instant::now(),
        }
    }

    pub fn update(&mut self, update: Update) {
        self.state = update.state;
        self.held = update.summary.or(self.held.take());
        self.freeze(self.is_frozen);
    }

    pub fn freeze(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
        if !is_frozen && let Some(summary) = self.held.take() {
            // Of the workers that have ended, only some stay listed.
            let lists = |summary: &Summary, stream| in_view(summary, Some(stream)).next().is_some();
            self.narrowed.take_if(|&mut only| {
                !self.is_replay && lists(&self.summary, only) && !lists(&summary, only)
            });
            self.summary = summary;
            self.version += 1;
        }
    }

    /// Starts the work that a screen needs, and returns whether any result has arrived.
    pub fn catch_up(&mut self, screen: Focus) -> bool {
        let has_step = self.step.poll();
        if has_step {
            self.step_came = Instant::now();
        }
        let has_output = !self.is_frozen && self.output.as_mut().is_some_and(Output::read_more);
        let has_changed = has_step | has_output | self.breakdown.poll() | self.listings.poll();
        if !matches!(screen, Focus::Findings | Focus::Graph | Focus::Processes | Focus::Inspector) {
            let (summary, narrowed) = (&self.summary, self.narrowed);
            self.breakdown.want((self.version, narrowed), || {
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
        let is_fresh = |((shown, at, ..), _): (&StepKey, _)| {
            *shown == stream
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
        match self.narrowed {
            Some(_) => self.processes().next(),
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
        match self.breakdown.get().filter(|((_, narrowed), _)| *narrowed == self.narrowed) {
            Some((_, breakdown)) if breakdown.by_op.whole().calls > 0 => Ok(breakdown),
            _ if self.summary.totals.ops == 0 => Err(self.why_no_ops()),
            Some(((version, _), _)) if *version == self.version => {
                Err("This process has run no op.")
            }
            _ => Err("Adding up…"),
        }
    }

    pub fn why_no_ops(&self) -> &'static str {
        match (self.is_over(), self.is_replay) {
            (true, _) => dltop_report::phrases::NO_OPS,
            (false, true) => "Reading…",
            (false, false) => "Waiting for the first op.",
        }
    }

    /// The interval that is to be shown.
    pub fn interval(&self) -> Option<StoredInterval> {
        let (store, stream) = (self.store.as_ref().ok()?, self.process()?.stream);
        match self.pinned {
            Some(number) => store.interval(stream, number),
            None => store.latest(stream),
        }
    }

    /// The interval that has been read, or why there is none to show.
    pub fn step(&self) -> Result<(StoredInterval, &StepView), String> {
        self.store.as_ref().map_err(|why| format!("Steps cannot be kept to look at: {why}."))?;
        let stream = self.process().map(|process| process.stream);
        match self.step.get().filter(|((shown, ..), _)| Some(*shown) == stream) {
            Some(((_, interval, ..), step)) => Ok((*interval, step.as_ref().as_ref()?)),
            None if self.interval().is_some() => Err("Reading the step…".to_owned()),
            None if self.summary.totals.ops > 0 => Err("This process has run no op.".to_owned()),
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
