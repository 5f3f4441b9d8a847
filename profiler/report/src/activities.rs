//! How a run's time divides among its activities and its set-up.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use dltop_analysis::{Activity, ActivityKind, Place, ProcessSummary, Summary, text};
use dltop_trace::Capabilities;
use serde_json::{Value, json};

use crate::table::Table;

const MAX_ROWS: usize = 8;
const PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p95", 0.95), ("p99", 0.99)];

/// An activity, and the process that stands for all that have it.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub process: &'a ProcessSummary,
    pub activity: &'a Activity,
    processes: usize,
}

/// The activities of some processes, with what they have in common listed once.
pub(crate) struct Activities<'a> {
    pub rows: Vec<Row<'a>>,
    /// Of the processes that the rows come from.
    set_up_ns: f64,
    whole_ns: f64,
    is_timed: bool,
}

impl<'a> Activities<'a> {
    /// Those of the lowest rank and of the processes that have none. A parent may only evaluate
    /// what its children train, and a suite's tests may be spread over workers.
    pub fn of_run(summary: &'a Summary) -> Self {
        let with_steps = || summary.processes.iter().filter(|process| process.steps > 0);
        let lowest = with_steps().filter_map(|process| process.rank).min();
        Self::of(with_steps().filter(|process| process.rank.is_none() || process.rank == lowest))
    }

    pub fn of(processes: impl IntoIterator<Item = &'a ProcessSummary>) -> Self {
        let mut rows: Vec<Row<'a>> = Vec::new();
        let mut positions = HashMap::new();
        for process in processes {
            let mut occurrences = HashMap::<_, u32>::new();
            for activity in &process.activities {
                let line = |at: &'a Option<Place>| at.as_ref().map(|at| (&at.file, at.line));
                let Activity { kind, test, site, user_site, .. } = activity;
                let key = (*kind as u8, test, line(site), line(user_site));
                let occurrence = occurrences.entry(key).or_default();
                *occurrence += 1;
                let position = *positions.entry((key, *occurrence)).or_insert(rows.len());
                let Some(row) = rows.get_mut(position) else {
                    rows.push(Row { process, activity, processes: 1 });
                    continue;
                };
                row.processes += 1;
                let claim = |process: &ProcessSummary, of: &Activity| {
                    (!process.role.is_worker(), process.rank.is_some(), of.steps)
                };
                if claim(process, activity) > claim(row.process, row.activity) {
                    (row.process, row.activity) = (process, activity);
                }
            }
        }
        let mut seen = HashSet::new();
        let listed = rows.iter().map(|row| row.process).filter(|it| seen.insert(it.stream));
        let set_up_ns: f64 = listed.map(|process| process.set_up_ns as f64).sum();
        let in_steps_ns: f64 = rows.iter().map(|row| row.activity.total_ns as f64).sum();
        let is_timed = !rows.is_empty()
            && rows.iter().all(|row| !row.process.capabilities.contains(Capabilities::UNTIMED));
        Self { rows, set_up_ns, whole_ns: (set_up_ns + in_steps_ns).max(1.0), is_timed }
    }

    /// The one that stands for the run, chosen as a process's is. Workers only prepare data for a
    /// process that has steps, unless they train.
    pub fn main(&self) -> Option<Row<'a>> {
        self.rows.iter().rev().copied().max_by_key(|&Row { process, activity, .. }| {
            let trains = activity.kind == ActivityKind::Training;
            (activity.is_judged, trains, !process.role.is_worker(), activity.total_ns)
        })
    }

    /// The number of tests among them.
    pub fn tests(&self) -> u64 {
        let names = self.rows.iter().filter_map(|row| row.activity.test.as_ref());
        names.collect::<HashSet<_>>().len() as u64
    }

    pub fn set_up_share(&self) -> Option<f64> {
        self.is_timed.then(|| self.set_up_ns / self.whole_ns)
    }

    fn share(&self, activity: &Activity) -> Option<f64> {
        self.is_timed.then(|| activity.total_ns as f64 / self.whole_ns)
    }

    /// What the time outside steps is. A server spends it waiting, and so may a parent process.
    fn rest(&self) -> &'static str {
        let waits =
            self.has_several_processes() || self.rows.iter().any(|it| it.activity.is_requests);
        if waits { "set-up and waiting" } else { "set-up" }
    }

    fn has_several_processes(&self) -> bool {
        self.rows.iter().any(|row| row.process.stream != self.rows[0].process.stream)
    }

    /// The division in one line, if there is only one activity.
    pub fn line(&self) -> Option<String> {
        let [Row { activity, .. }] = self.rows[..] else { return None };
        let [own, rest] = [self.share(activity)?, self.set_up_share()?].map(text::percent);
        let mut line = format!("{}: {own} of the run, {} {rest}", name(activity), self.rest());
        let known = percentiles(activity)
            .into_iter()
            .filter_map(|(name, time)| Some(format!("{name} {}", text::duration(time? as f64))));
        let known: Vec<_> = known.collect();
        if activity.is_requests && !known.is_empty() {
            line += &format!("; a request takes {}", known.join(", "));
        }
        Some(line)
    }

    /// The division as a table, if there are several: the longest ones, or `all`.
    pub fn table(&self, all: bool) -> Option<Table> {
        if self.rows.len() < 2 {
            return None;
        }
        let mut rows = self.rows.clone();
        if rows.len() > MAX_ROWS || self.tests() > 0 {
            rows.sort_by_key(|row| Reverse(row.activity.total_ns));
        }
        let unlisted = rows.split_off(if all { rows.len() } else { rows.len().min(MAX_ROWS) });
        let header = ["activity", "loop", "processes", "steps", "captured", "step"];
        let names = PERCENTILES.map(|(name, _)| name);
        let mut table = Table::new(&[&header[..], &names, &["share"]].concat()).with_names(2);
        let is_sampled = rows.iter().any(|row| row.activity.captured_steps < row.activity.steps);
        let is_shared = rows.iter().any(|row| row.processes > 1);
        let time = |time: Option<f64>| {
            time.filter(|_| self.is_timed).map(text::duration).unwrap_or_default()
        };
        let percent = |share: Option<f64>| share.map(text::percent).unwrap_or_default();
        for Row { activity, processes, .. } in rows {
            let mut cells = vec![
                label(activity),
                position(activity).unwrap_or_default(),
                if is_shared { processes.to_string() } else { String::new() },
                activity.steps.to_string(),
                if is_sampled { activity.captured_steps.to_string() } else { String::new() },
                time(activity.step_ns),
            ];
            cells.extend(percentiles(activity).map(|(_, time_ns)| {
                time(time_ns.filter(|_| activity.is_requests).map(|it| it as f64))
            }));
            cells.push(percent(self.share(activity)));
            table.0.push(cells);
        }
        let mut add_rest = |name: String, share| {
            let mut cells = vec![name];
            cells.resize(table.0[0].len() - 1, String::new());
            cells.push(percent(share));
            table.0.push(cells);
        };
        if !unlisted.is_empty() {
            let share = unlisted.iter().map(|row| self.share(row.activity)).sum();
            add_rest(format!("and {} more", unlisted.len()), share);
        }
        if self.is_timed {
            add_rest(self.rest().to_owned(), self.set_up_share());
        }
        Some(table.without_empty_columns())
    }

    pub fn json(&self) -> Value {
        let row = |&Row { process, activity, processes }: &Row<'_>| {
            let mut row = identity_json(activity);
            let timed = |time: Option<u64>| Value::from(time.filter(|_| self.is_timed));
            row["user_site"] = line_json(activity.user_site.as_ref());
            row["requests"] = activity.is_requests.into();
            row["pid"] = process.pid.into();
            row["processes"] = processes.into();
            row["steps"] = activity.steps.into();
            row["captured_steps"] = activity.captured_steps.into();
            row["step_ns"] = timed(activity.step_ns.map(|time| time as u64));
            for (name, time_ns) in percentiles(activity) {
                row["percentiles"][format!("{name}_ns")] = timed(time_ns);
            }
            row["share"] = self.share(activity).into();
            row["time"] = activity.telling_time().map(crate::time::kinds_json).into();
            row
        };
        self.rows.iter().map(row).collect()
    }
}

/// The process that has the run's main activity.
pub(crate) fn main_process(summary: &Summary) -> Option<&ProcessSummary> {
    Activities::of_run(summary).main().map(|main| main.process).or(summary.lead())
}

/// What tells an activity from the others, for programs.
pub(crate) fn identity_json(activity: &Activity) -> Value {
    json!({ "kind": activity.kind, "test": activity.test, "site": line_json(activity.site.as_ref()) })
}

fn line_json(place: Option<&Place>) -> Value {
    place.map(|it| json!({ "file": it.file, "line": it.line, "function": it.function })).into()
}

/// `training at train.py:31`.
pub(crate) fn name(activity: &Activity) -> String {
    let position = position(activity).map(|position| format!(" at {position}"));
    label(activity) + &position.unwrap_or_default()
}

/// Its test's name, or else its kind.
fn label(activity: &Activity) -> String {
    match &activity.test {
        Some(test) => test.to_string(),
        None if activity.is_requests => format!("{} requests", activity.kind),
        None => activity.kind.to_string(),
    }
}

/// Its loop, and if that is a library's, the user's line that leads there.
fn position(activity: &Activity) -> Option<String> {
    match (&activity.site, &activity.user_site) {
        (Some(site), Some(own)) if !site.same_line(own) => Some(format!("{site} from {own}")),
        (site, own) => site.as_ref().or(own.as_ref()).map(Place::to_string),
    }
}

fn percentiles(activity: &Activity) -> [(&'static str, Option<u64>); 3] {
    PERCENTILES.map(|(name, share)| (name, activity.percentile(share)))
}
