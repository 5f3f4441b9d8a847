//! Narrowing the screens to one process or one activity, and keeping the step on show within it.

use dltop_trace::StreamId;

use super::app::App;
use super::model::Model;
use super::view::Pick;

impl App {
    pub fn narrow(&mut self, stream: Option<StreamId>) {
        self.change_view(|model| {
            if stream.is_some_and(|stream| model.view.only_in(stream).is_none()) {
                model.pick(None);
            }
            model.narrowed = stream;
        });
    }

    pub fn narrow_to_next_process(&mut self) {
        let mut streams = self.model.summary.processes.iter().map(|process| process.stream);
        if self.model.narrowed.is_some() {
            streams.find(|&stream| Some(stream) == self.model.narrowed);
        }
        self.narrow(streams.next());
    }

    /// Shows one activity, or with `None`, all.
    pub fn pick(&mut self, pick: Option<Pick>) {
        self.change_view(|model| model.pick(pick));
    }

    /// Shows an interval, and with it all activities if it lies outside the one on show.
    pub fn pin_anywhere(&mut self, number: usize) {
        let nearest = self.model.track().and_then(|track| track.nearest(number));
        if nearest.is_none_or(|nearest| nearest.number != number) {
            self.widen();
        }
        self.pin(Some(number));
    }

    /// Shows all activities of the process that is on show.
    pub fn widen(&mut self) {
        if self.model.view.picked().is_some() {
            let stream = self.stream();
            self.model.pick(None);
            if self.stream() != stream {
                self.model.narrowed = stream;
            }
            self.say("all activities are shown again");
        }
    }

    /// Stays at the step on show, or goes to the nearest that is left.
    fn change_view(&mut self, change: impl FnOnce(&mut Model)) {
        let (stream, shown) = (self.stream(), self.model.interval());
        change(&mut self.model);
        let pinned = self.model.pinned.and(shown);
        if self.stream() != stream {
            let like = pinned.and_then(|interval| self.model.track()?.step(interval.step?));
            self.model.op = None;
            self.pin(like.map(|interval| interval.number));
        } else if self.model.interval() != shown {
            self.model.op = None;
            self.pin(self.model.pinned);
        }
    }

    fn stream(&self) -> Option<StreamId> {
        self.model.process().map(|process| process.stream)
    }
}
