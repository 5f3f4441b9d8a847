//! How the time of two runs differs in all, by kind and by line.

use std::collections::BTreeMap;

use dltop_analysis::text;
use dltop_analysis::time::{self, Account};
use serde_json::{Value, json};

use super::Diff;
use super::render::change;
use crate::table::Table;

const TOP_LINES: usize = 6;
const MAX_NAME_CHARS: usize = 64;
/// A line is listed if its time has changed by this share of the longer step.
const MIN_CHANGE: f64 = 0.02;
const MIN_SAMPLES: f64 = 3.0;

impl Diff<'_> {
    /// Adds the rows that a median hides: a few slow steps show in the mean and the total.
    pub(super) fn add_time_rows(&self, table: &mut Table) {
        let mut row = |name: &str, pair: Option<[f64; 2]>| {
            let Some([old, new]) = pair else { return };
            let [before, after] = [old, new].map(text::duration);
            table.0.push(vec![name.to_owned(), before, after, change(old, new)]);
        };
        let Some([old, new]) = both(self.subjects.each_ref().map(|it| it.as_ref()?.activity))
        else {
            return;
        };
        if self.times.iter().all(Option::is_some) {
            row("time, mean", both([old.step_ns, new.step_ns]));
            let steps = match [old.steps, new.steps] {
                [old, new] if old == new => text::plural(old, "step"),
                [old, new] => format!("{old} and {new} steps"),
            };
            row(
                &format!("time, total of {steps}"),
                Some([old.total_ns as f64, new.total_ns as f64]),
            );
        }
        let Some(accounts) = self.accounts() else { return };
        for kind in time::KINDS {
            let pair = accounts.map(|it| it.per_step(it.time_ns(|entry| entry.kind == kind)));
            let name = format!("time, {}", time::kind_name(kind));
            table.0.extend(sampled_row(name, pair, accounts));
        }
    }

    /// The lines whose sampled time has changed most, or `all` that have.
    pub(super) fn time_table(&self, all: bool) -> Option<Table> {
        let (lines, accounts) = (self.changed_lines()?, self.accounts()?);
        let mut table = Table::new(&["time by line", "old", "new", "change"]);
        for (name, pair) in lines.iter().take(if all { usize::MAX } else { TOP_LINES }) {
            let name = name.chars().take(if all { usize::MAX } else { MAX_NAME_CHARS }).collect();
            table.0.extend(sampled_row(name, *pair, accounts));
        }
        let unlisted = lines.len() + 1 - table.0.len();
        (!lines.is_empty()).then(|| table.and_more(unlisted))
    }

    pub(super) fn add_time_json(&self, diff: &mut Value) {
        let pair = |[old, new]: [Value; 2]| json!({ "old": old, "new": new });
        let activities =
            [0, 1].map(|side| self.times[side].and(self.subjects[side].as_ref()?.activity));
        diff["mean_step_ns"] = pair(activities.map(|it| it.and_then(|it| it.step_ns).into()));
        diff["total_ns"] = pair(activities.map(|it| it.map(|it| it.total_ns).into()));
        diff["time"] = pair(
            activities
                .map(|it| it.and_then(|it| it.telling_time()).map(crate::time::kinds_json).into()),
        );
        let line = |(name, [old, new]): &(String, [f64; 2])| json!({ "name": name, "old": old, "new": new });
        diff["time_by_line"] =
            self.changed_lines().map(|lines| Value::from_iter(lines.iter().map(line))).into();
    }

    fn accounts(&self) -> Option<[&Account; 2]> {
        both(self.subjects.each_ref().map(|it| it.as_ref()?.activity?.telling_time()))
    }

    /// Each line's time per step, the greatest change first.
    fn changed_lines(&self) -> Option<Vec<(String, [f64; 2])>> {
        let accounts = self.accounts()?;
        let mut lines = BTreeMap::<_, [f64; 2]>::new();
        for (side, account) in accounts.into_iter().enumerate() {
            for line in account.lines() {
                let key = (self.key)(self.reviews[side].project, line.place);
                lines.entry(key).or_default()[side] += account.per_step(line.time_ns);
            }
        }
        let size = |[old, new]: [f64; 2]| (new - old).abs();
        let step_ns = accounts.iter().map(|it| it.per_step(it.wall_ns)).fold(0.0, f64::max);
        let least_ns = accounts.map(resolution_ns).into_iter().fold(step_ns * MIN_CHANGE, f64::max);
        let changed = lines.into_iter().filter(|(_, pair)| size(*pair) >= least_ns);
        let mut lines: Vec<_> =
            changed.map(|(key, pair)| (format!("{}: {}", key.file, key.code), pair)).collect();
        lines.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
        Some(lines)
    }
}

/// The least time in a step that an account's samples can tell from none.
fn resolution_ns(account: &Account) -> f64 {
    account.per_step(account.wall_ns) * MIN_SAMPLES / account.samples().max(1) as f64
}

/// A time below its resolution has no figure, and a row needs one.
fn sampled_row(name: String, times_ns: [f64; 2], accounts: [&Account; 2]) -> Option<Vec<String>> {
    let floors_ns = accounts.map(resolution_ns);
    let known = [0, 1].map(|side| Some(times_ns[side]).filter(|&it| it >= floors_ns[side]));
    let [old, new] = [0, 1].map(|side| {
        known[side].map_or(format!("under {}", text::duration(floors_ns[side])), text::duration)
    });
    let change = both(known).map(|[old, new]| change(old, new)).unwrap_or_default();
    (known != [None; 2]).then(|| vec![name, old, new, change])
}

fn both<T>([old, new]: [Option<T>; 2]) -> Option<[T; 2]> {
    Some([old?, new?])
}
