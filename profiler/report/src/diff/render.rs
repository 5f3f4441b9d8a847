//! A comparison as text, Markdown and JSON.

use dltop_analysis::text;
use dltop_analysis::training::Results;
use serde_json::{Value, json};

use super::{Change, Diff, Figures, Row, Spread};
use crate::json::ActivityIndex;
use crate::table::Table;
use crate::{activities, log, markdown, phrases};

const TOP_ROWS: usize = 10;
const MAX_NAME_CHARS: usize = 56;

impl Diff<'_> {
    /// The comparison for a terminal, with the greatest changes or with `all`.
    pub fn text(&self, all: bool) -> String {
        log::inert(&self.blocks(all, Table::text, |lines| lines.join("\n")).join("\n\n")) + "\n"
    }

    /// The same as Markdown.
    pub fn markdown(&self, all: bool) -> String {
        format!(
            "## dltop: what changed\n\n{}\n",
            self.blocks(all, Table::markdown, markdown::bullets).join("\n\n")
        )
    }

    /// The comparison for programs. Each pair is `{"old", "new"}`, and figures are per step.
    pub fn json(&self) -> Value {
        let pair = |[old, new]: [Value; 2]| json!({ "old": old, "new": new });
        let spread =
            |Spread { low, median, high }| json!({ "q1": low, "median": median, "q3": high });
        let figures = |each: Figures| {
            json!({
                "calls": each.calls,
                "duration_ns": each.duration_ns,
                "device_ns": each.device_ns,
                "allocations": each.allocations,
                "allocated_bytes": each.allocated_bytes,
                "peak_bytes": each.peak_bytes,
            })
        };
        let indexes = self.reviews.map(|review| ActivityIndex::of(review.summary));
        let finding = |change: &Change<'_>| {
            let [old, new] = [0, 1]
                .map(|side| change.0[side].map(|it| crate::json::finding(it, &indexes[side])));
            json!({ "change": change.kind(), "old": old, "new": new })
        };
        let mut diff = json!({
            "schema": 1,
            "comparable": self.all_warnings().next().is_none(),
            "warnings": Vec::from_iter(self.all_warnings()),
            "results": self.results,
            "activity": pair(self.subjects.each_ref().map(|it| {
                it.as_ref().and_then(|it| it.activity).map(activities::identity_json).into()
            })),
            "step_ns": pair(self.times.map(|time| time.map(spread).into())),
            "step_time_differs": self.time_differs(),
            "totals": pair(self.totals.map(figures)),
            "findings": self.findings.iter().map(finding).collect::<Value>(),
        });
        self.add_time_json(&mut diff);
        for (kind, rows) in &self.groups {
            let row = |(name, [old, new]): &Row| json!({ "name": name, "old": figures(*old), "new": figures(*new) });
            diff[format!("by_{kind}")] = rows.iter().map(row).collect();
        }
        diff
    }

    fn blocks(
        &self,
        all: bool,
        table: fn(&Table) -> String,
        list: fn(Vec<String>) -> String,
    ) -> Vec<String> {
        let commands = ["old", "new"]
            .iter()
            .zip(self.reviews)
            .map(|(name, run)| format!("{name}: {}", run.summary.command.join(" ")));
        let warnings = self.all_warnings().map(|warning| format!("warning: {warning}"));
        let mut blocks = vec![
            list(commands.chain(self.compared()).chain(self.sameness()).chain(warnings).collect()),
            table(&self.totals_table()),
        ];
        let mut findings: Vec<_> =
            self.findings.iter().map(|change| self.describe(change)).collect();
        if findings.is_empty() {
            findings.push("no finding is new, gone or changed".to_owned());
        }
        blocks.push(list(findings));
        blocks.extend(self.time_table(all).as_ref().map(table));
        let groups = self.groups.iter().filter(|(_, rows)| !rows.is_empty());
        blocks.extend(groups.map(|(kind, rows)| table(&group_table(kind, rows, all))));
        blocks
    }

    fn all_warnings(&self) -> impl Iterator<Item = String> {
        let of_results = match &self.results {
            Results::Different { difference } => {
                Some(format!("the runs compute different results: {difference}"))
            }
            _ => None,
        };
        of_results.into_iter().chain(self.warnings.iter().cloned())
    }

    /// How the results compare, unless a warning says that.
    fn sameness(&self) -> Option<String> {
        let said = |how, figures| {
            format!("results: {how}, in {} of the first steps", text::plural(figures, "figure"))
        };
        match self.results {
            Results::Identical { figures } => Some(said("identical", figures)),
            Results::WithinRounding { figures } => Some(said("equal within 1%", figures)),
            Results::Unknown { reason } => Some(format!("results: not compared, as {reason}")),
            _ => None,
        }
    }

    /// Whose steps the figures are of, if there is a choice.
    fn compared(&self) -> Option<String> {
        self.subjects.iter().flatten().find(|subject| subject.is_one_of_several)?;
        let activities = self.subjects.iter().flatten().filter_map(|subject| subject.activity);
        let mut names: Vec<_> = activities.map(activities::name).collect();
        names.dedup();
        Some(format!("compared: {}", names.join(", then ")))
    }

    fn totals_table(&self) -> Table {
        let mut table = Table::new(&["per step", "old", "new", "change"]);
        if let [Some(old), Some(new)] = self.times {
            let noise = match self.time_differs() {
                Some(true) => "",
                Some(false) => " (within the spread)",
                None => " (too few steps)",
            };
            let change = change(old.median, new.median) + noise;
            table.0.push(vec![
                "time, median".to_owned(),
                text::duration(old.median),
                text::duration(new.median),
                change,
            ]);
            let [old, new] = [old, new].map(|time| {
                format!("{} to {}", text::duration(time.low), text::duration(time.high))
            });
            table.0.push(vec!["time, middle half".to_owned(), old, new, String::new()]);
        }
        self.add_time_rows(&mut table);
        let mut row = |name: &str, [old, new]: [f64; 2], write: fn(f64) -> String| {
            table.0.push(vec![name.to_owned(), write(old), write(new), change(old, new)]);
        };
        let leads = self.subjects.each_ref().map(Option::as_ref);
        row("top-level ops", self.totals.map(|each| each.calls), text::count);
        row(
            "redundant ops",
            leads.map(|lead| {
                lead.map_or(0.0, |lead| lead.steps.per_step(lead.steps.figures.redundant_ops))
            }),
            text::count,
        );
        if leads.iter().all(|lead| lead.is_some_and(|lead| lead.process.peak_bytes.is_some())) {
            row("allocations", self.totals.map(|each| each.allocations), text::count);
            row("bytes allocated", self.totals.map(|each| each.allocated_bytes), text::bytes);
            row("peak memory", self.totals.map(|each| each.peak_bytes), text::bytes);
        }
        table
    }

    fn describe(&self, change: &Change<'_>) -> String {
        let present = || change.0.iter().flatten().map(|entry| &entry.finding);
        let sizes = present().map(|finding| {
            if !finding.has_cost() {
                return finding.advice().title;
            }
            let has_ops = finding.redundant_ops > 0.0 && finding.site().op.is_some();
            if !has_ops && finding.redundant_bytes == 0.0 {
                return phrases::share(finding);
            }
            let (ops, bytes) =
                (text::counted(finding.redundant_ops, "op"), text::bytes(finding.redundant_bytes));
            format!("{ops}, {bytes}, {}", phrases::share(finding))
        });
        let sizes = sizes.collect::<Vec<_>>().join(" → ");
        let describe = |finding: &dltop_analysis::Finding| {
            let at = phrases::position(self.reviews[1], &finding.site().place);
            let tests = phrases::tests(finding).map(|it| format!(", in {it}")).unwrap_or_default();
            let op = finding.site().op.as_ref().map(|_| format!(" `{}`", finding.op()));
            let (kind, rule) = (change.kind(), finding.rule.name());
            format!("{kind}: {rule}{} at {at}{tests}: {sizes}", op.unwrap_or_default())
        };
        present().next_back().map(describe).unwrap_or_default()
    }
}

fn group_table(kind: &str, rows: &[Row], all: bool) -> Table {
    let listed = &rows[..rows.len().min(if all { usize::MAX } else { TOP_ROWS })];
    let is_on_device = rows.iter().flat_map(|(_, pair)| pair).any(|each| each.device_ns > 0.0);
    let (time, time_ns): (_, fn(&Figures) -> f64) = match is_on_device {
        true => ("on the GPU", |each| each.device_ns),
        false => ("time", |each| each.duration_ns),
    };
    let mut table = Table::new(&[&format!("by {kind}"), "calls", time, "allocations", "peak"]);
    for (name, pair) in listed {
        let cell = |figure: fn(&Figures) -> f64, write: fn(f64) -> String| match pair
            .each_ref()
            .map(figure)
            .map(write)
        {
            [old, new] if old == new => old,
            [old, new] => format!("{old} → {new}"),
        };
        let surplus = if all { 0 } else { name.chars().count().saturating_sub(MAX_NAME_CHARS) };
        // A module is recognised by the end of its path, and a line by its start.
        let name = match (surplus, kind) {
            (0, _) => name.clone(),
            (_, "module") => ['…'].into_iter().chain(name.chars().skip(surplus + 1)).collect(),
            _ => name.chars().take(MAX_NAME_CHARS - 1).chain(['…']).collect(),
        };
        table.0.push(vec![
            name,
            cell(|each| each.calls, text::count),
            cell(time_ns, text::duration),
            cell(|each| each.allocations, text::count),
            cell(|each| each.peak_bytes, text::bytes),
        ]);
    }
    table.and_more(rows.len() - listed.len())
}

pub(super) fn change(old: f64, new: f64) -> String {
    match new - old {
        0.0 => "none".to_owned(),
        _ if old == 0.0 => "from none".to_owned(),
        rise => {
            format!("{}{}", if rise < 0.0 { '-' } else { '+' }, text::percent(rise.abs() / old))
        }
    }
}
