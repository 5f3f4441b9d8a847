//! The summaries of a run that the screens draw from, and their narrowing to one activity.

use std::sync::Arc;

use dltop_analysis::{Activity, ProcessSummary, Summary};
use dltop_trace::{ActivityId, StreamId};

/// An activity of one process.
pub type Pick = (StreamId, ActivityId);

#[derive(Default)]
pub struct View {
    /// All that has been read. A replay's later activities are only in this.
    run: Arc<Summary>,
    /// The run at the replay's position.
    so_far: Arc<Summary>,
    /// The activity that was picked, and then the like one of each other process.
    only: Vec<Pick>,
    /// Each process that has several activities on show, with its main one alone.
    headlines: Vec<ProcessSummary>,
}

impl View {
    /// `is_replayed` says that the summary is of a run that has been read before.
    pub fn take_in(&mut self, summary: Arc<Summary>, is_replayed: bool) -> Arc<Summary> {
        if !is_replayed {
            self.run = summary.clone();
        }
        self.so_far = summary;
        self.narrow(self.picked())
    }

    /// Returns what the screens are to show. An activity that is no more leaves them all on show.
    pub fn narrow(&mut self, pick: Option<Pick>) -> Arc<Summary> {
        self.only = pick.and_then(|pick| self.with_the_like(pick)).unwrap_or_default();
        let shown = match self.only.is_empty() {
            true => self.so_far.clone(),
            false => self.so_far.of_activities(&self.only).into(),
        };
        let several = shown.processes.iter().filter(|process| process.activities.len() > 1);
        self.headlines = several.filter_map(|it| it.of_activity(it.main_activity()?.id)).collect();
        shown
    }

    fn with_the_like(&self, (stream, id): Pick) -> Option<Vec<Pick>> {
        let picked = self.in_the_run(stream)?.activity(id)?;
        let like = |process: &ProcessSummary| {
            // One loop is two activities if it has two callers, and ranks number those alike.
            let like = process.activities.iter().filter(|other| other.is_like(picked));
            Some((process.stream, like.min_by_key(|other| other.id != id)?.id))
        };
        let others = self.run.processes.iter().filter(|process| process.stream != stream);
        Some([(stream, id)].into_iter().chain(others.filter_map(like)).collect())
    }

    pub fn picked(&self) -> Option<Pick> {
        self.only.first().copied()
    }

    /// The activity that a process is narrowed to.
    pub fn only_in(&self, stream: StreamId) -> Option<ActivityId> {
        self.only.iter().find(|(own, _)| *own == stream).map(|(_, id)| *id)
    }

    pub fn activity(&self) -> Option<&Activity> {
        self.picked().and_then(|(stream, id)| self.in_the_run(stream)?.activity(id))
    }

    pub fn run(&self) -> &Arc<Summary> {
        &self.run
    }

    pub fn in_the_run(&self, stream: StreamId) -> Option<&ProcessSummary> {
        self.run.processes.iter().find(|process| process.stream == stream)
    }

    /// A process that is on show, with all its activities so far.
    pub fn widened<'a>(&'a self, process: &'a ProcessSummary) -> &'a ProcessSummary {
        self.so_far.processes.iter().find(|it| it.stream == process.stream).unwrap_or(process)
    }

    /// A process that is on show, with one activity: a mean over several would describe no step.
    pub fn headline<'a>(&'a self, process: &'a ProcessSummary) -> &'a ProcessSummary {
        self.headlines.iter().find(|it| it.stream == process.stream).unwrap_or(process)
    }

    /// The activity of that headline, if its process has others to tell it from.
    pub fn subject<'a>(&'a self, process: &'a ProcessSummary) -> Option<&'a Activity> {
        self.headline(process).activities.first().filter(|_| self.has_several(process.stream))
    }

    pub fn has_several(&self, stream: StreamId) -> bool {
        self.in_the_run(stream).is_some_and(|process| process.activities.len() > 1)
    }
}
