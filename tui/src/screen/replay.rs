//! Moving through a run's steps: by hand, or by playing them.

use std::time::{Duration, Instant};

use dltop_explore::StoredInterval;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::app::App;
use super::canvas::Canvas;
use super::dialogs::Question;
use super::keys::Command;
use super::theme;

/// A run that would flash by is at first slowed to take about this long, in nanoseconds.
const MIN_PLAY_NS: f64 = 8e9;
/// The maximum time for which playing shows an interval between steps.
const MAX_TIME_BETWEEN_STEPS: Duration = Duration::from_millis(500);
const SPEEDS: std::ops::RangeInclusive<i32> = -16..=12;

#[derive(Default)]
pub struct Replay {
    /// While it plays, when the interval on the screen appeared.
    playing: Option<Instant>,
    /// The power of two by which it is faster than the run was.
    speed: Option<i32>,
}

impl App {
    /// Returns whether the command was about moving between steps.
    pub fn move_in_time(&mut self, command: Command) -> bool {
        let here = self.model.interval().map(|interval| interval.number);
        match command {
            Command::Freeze => {
                self.model.freeze(!self.model.is_frozen);
                self.pin(if self.model.is_frozen { here } else { None });
            }
            Command::Play if !self.model.is_over() => self.say("the trace is still being read"),
            Command::Play if self.replay.playing.take().is_some() => {}
            Command::Play => {
                let is_at_end = self.model.pinned.is_none() || here == self.extent().map(|it| it.1);
                self.pin(if is_at_end { Some(0) } else { here });
                self.replay.playing = Some(Instant::now());
            }
            Command::Slower | Command::Faster => {
                let speed = self.speed() + if command == Command::Faster { 1 } else { -1 };
                self.replay.speed = Some(speed.clamp(*SPEEDS.start(), *SPEEDS.end()));
            }
            Command::EarlierStep => self.pin(self.neighbour(-1).or(here)),
            Command::LaterStep => self.pin(self.neighbour(1)),
            Command::Scrub(share) => self.scrub(share),
            Command::GoToStep => self.ask(Question::Step, String::new()),
            _ => return false,
        }
        true
    }

    /// The number of the next interval if `by` is 1, or of the one before if it is -1.
    pub fn neighbour(&self, by: isize) -> Option<usize> {
        let (track, here) = (self.model.track()?, self.model.interval()?.number);
        if by > 0 { track.after(here) } else { track.before(here) }.map(|it| it.number)
    }

    /// Shows the interval with this number, or with `None`, the latest step.
    pub fn pin(&mut self, number: Option<usize>) {
        self.replay.playing = None;
        self.model.pinned = number;
        self.model.pinned = number.and(self.model.interval()).map(|interval| interval.number);
        if self.model.is_replay && self.model.is_over() {
            let stream = self.model.process().map(|process| process.stream);
            self.reader.seek(stream.zip(self.model.pinned));
        }
    }

    /// Keeps a live step from being replaced while it is looked at.
    pub fn hold_step(&mut self) {
        if self.model.is_running() && self.model.pinned.is_none() {
            self.model.pinned = self.model.step().ok().map(|(interval, _)| interval.number);
        }
    }

    pub fn go_to_step(&mut self, step: u64) {
        let Some(interval) = self.model.track().and_then(|track| track.step(step)) else {
            return self.say("no step is recorded");
        };
        self.pin(Some(interval.number));
        if interval.step != Some(step) {
            let (why, nearest) = (self.why_not_shown(step), self.model.name_of(&interval));
            self.say(format!("step {step} {why}; the nearest is {nearest}"));
        }
    }

    fn why_not_shown(&self, step: u64) -> &'static str {
        let process = self.model.process().and_then(|it| self.model.view.in_the_run(it.stream));
        let (Ok(store), Some(process)) = (&self.model.store, process) else {
            return "is not recorded";
        };
        let nearest = store.step(process.stream, step).and_then(|interval| interval.step);
        let has_run = process.timeline.last().is_some_and(|last| step <= last.index);
        if nearest == Some(step) {
            "belongs to another activity"
        } else if has_run && process.captured_steps < process.steps {
            "was not captured"
        } else {
            "is not recorded"
        }
    }

    /// Goes to a share of the way through the run.
    fn scrub(&mut self, share: f64) {
        let Some(there) = self.model.track().and_then(|track| track.at_share(share)) else {
            return;
        };
        self.pin((share < 1.0).then_some(there.number));
    }

    /// Moves on by the intervals whose time has come. Returns whether there were any.
    pub fn play_on(&mut self) -> bool {
        let (Some(mut since), Some(here)) = (self.replay.playing, self.model.interval()) else {
            return false;
        };
        let pace = 2_f64.powi(-self.speed());
        let Some(track) = self.model.track() else { return false };
        let next = track.split(here.number, |_, mut rest| {
            let is_on = |each: &&StoredInterval| {
                let length = Duration::from_nanos((each.duration_ns as f64 * pace) as u64);
                let length =
                    if each.step.is_some() { length } else { length.min(MAX_TIME_BETWEEN_STEPS) };
                let is_over = since.elapsed() >= length;
                since += if is_over { length } else { Duration::ZERO };
                !is_over
            };
            (&mut rest).find(is_on).map(|each| each.number)
        });
        if next != Some(here.number) {
            self.pin(next);
            self.replay.playing = next.map(|_| since);
        }
        next != Some(here.number)
    }

    /// The numbers of the first and the last interval that can be shown.
    pub fn extent(&self) -> Option<(usize, usize)> {
        self.model.track()?.extent()
    }

    fn speed(&mut self) -> i32 {
        let Some(track) = self.model.track() else { return 0 };
        *self.replay.speed.get_or_insert_with(|| {
            let length: f64 = track.split(0, |_, all| {
                all.filter(|each| each.step.is_some()).map(|each| each.duration_ns as f64).sum()
            });
            ((length / MIN_PLAY_NS).log2().round() as i32).clamp(*SPEEDS.start(), 0)
        })
    }

    pub fn draw_scrubber(&self, canvas: &mut Canvas<'_>, area: Rect) {
        let (Some(intervals), Some(here)) = (self.model.track(), self.model.interval()) else {
            return;
        };
        let state = match (self.replay.playing, self.replay.speed) {
            (playing, Some(speed)) => {
                let sign = if playing.is_some() { "▶ playing" } else { "paused" };
                let times = 1_u32 << speed.unsigned_abs();
                format!("{sign} at {}{times}×", if speed < 0 { "1/" } else { "" })
            }
            _ if self.model.is_running() => "esc follows".to_owned(),
            _ if self.model.is_replay => "space plays".to_owned(),
            _ => String::new(),
        };
        let (name, share) = match self.model.pinned {
            Some(_) => (self.model.name_of(&here), intervals.share(here.number)),
            None => ("the end".to_owned(), 1.0),
        };
        let state = if self.model.pinned.is_some() { state } else { "space plays".to_owned() };
        let room = name.len().clamp(10, usize::from(area.width / 3).max(10));
        let widths = [Length(room as u16 + 2), Fill(1), Length(22)];
        let [left, track, right] = Layout::horizontal(widths).areas(area);
        let cells = usize::from(track.width.saturating_sub(1));
        let done = (share * cells as f64).round() as usize;
        let line = vec![
            "━".repeat(done).fg(theme::ACCENT),
            "●".fg(theme::ACCENT),
            "─".repeat(cells.saturating_sub(done)).dim(),
        ];
        canvas.line(format!(" {name}").bold(), left);
        canvas.line(line, track);
        canvas.line(Line::from(state + " ").right_aligned(), right);
        canvas.button(track, Command::Scrub(0.0));
    }
}
