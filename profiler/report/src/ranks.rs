//! A job's collectives, and where its processes stand when it makes no progress.

use dltop_analysis::ranks::{Cause, GroupSummary, Party, Standstill, Thread, list};
use dltop_analysis::{Place, ProcessSummary, Summary, text};
use dltop_trace::Owner;
use serde_json::{Value, json};

use crate::table::Table;
use crate::{Style, log, wrap};

const MAX_ROWS: usize = 8;
/// A report shows the stacks of so many parties, and of each only the thread that runs the model.
const MAX_PARTIES: usize = 12;
/// Of a thread that runs none of the program's own code.
const MAX_FOREIGN_FRAMES: usize = 4;

/// `train.py:31 in main: loss.backward()`.
pub fn frame_line(frame: &Place) -> String {
    let function = frame.function.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
    let code = frame.text().map(|it| format!(": {}", it.trim())).unwrap_or_default();
    format!("{frame}{function}{code}")
}

/// A thread's frames, innermost first. Of the framework's, only the innermost and the one that the
/// program has called are kept.
pub fn frames(thread: &Thread) -> Vec<String> {
    let callees = thread.callees();
    let called = callees.iter().find(|it| it.function.as_deref() != Some("wrapper"));
    let innermost = callees.last().filter(|last| called.is_none_or(|it| !it.same_line(last)));
    let own = thread.frames.iter().rev().filter(|frame| frame.owner != Owner::Framework);
    if callees.len() == thread.frames.len() {
        return callees.iter().rev().take(MAX_FOREIGN_FRAMES).map(frame_line).collect();
    }
    innermost.into_iter().chain(called).chain(own).map(frame_line).collect()
}

/// Every party with all its threads, under what holds the job up.
pub fn dump(standstill: &Standstill, style: Style) -> String {
    let mut sections = vec![wrap(&standstill.headline(), style.width).join("\n")];
    sections.extend(standstill.parties.iter().map(|it| party(it, usize::MAX)));
    log::inert(&sections.join("\n\n"))
}

/// The part of a report that says where the job stands.
pub(crate) fn standstill_text(standstill: &Standstill, all: bool) -> String {
    let (parties, threads) = if all { (usize::MAX, usize::MAX) } else { (MAX_PARTIES, 1) };
    let mut lines = Vec::new();
    // The finding says all that there is.
    if standstill.is_hang
        && standstill.parties.len() < MAX_PARTIES / 2
        && standstill.parties.iter().all(|it| it.threads.is_empty())
    {
        return String::new();
    }
    if !standstill.is_hang && standstill.cause != Cause::None {
        lines.push(format!("standing still{}: {}", standstill.lasting(), standstill.headline()));
    }
    lines.extend(standstill.parties.iter().take(parties).map(|it| party(it, threads)));
    if let Some(more @ 1..) = standstill.parties.len().checked_sub(parties) {
        lines.push(format!(
            "and {}: `dltop report --all` shows them",
            text::plural(more as u64, "more group")
        ));
    }
    lines.join("\n")
}

fn party(party: &Party, max_threads: usize) -> String {
    let mut pids = party.pids.clone();
    pids.sort_unstable();
    let has_pids = !party.are_workers && !party.ranks.is_empty() && !pids.is_empty();
    let pids = if has_pids { format!(" ({})", list("pid", &pids)) } else { String::new() };
    let mut lines = vec![format!("{}{pids} {}", party.who(), party.doing())];
    let whose = if party.pids.len() > 1 { format!(" of {}", party.first()) } else { String::new() };
    for thread in party.threads.iter().take(max_threads) {
        if max_threads > 1 {
            lines.push(format!("  thread {}{whose} is {}", thread.id, thread.doing()));
        }
        lines.extend(frames(thread).iter().map(|frame| format!("    {frame}")));
    }
    lines.extend(
        party
            .line()
            .filter(|_| party.threads.is_empty())
            .map(|at| format!("    {}", frame_line(at))),
    );
    lines.join("\n")
}

/// A standstill for programs.
pub fn standstill_json(standstill: &Standstill) -> Value {
    let mut value = json!({ "headline": standstill.headline(), "hang": standstill.is_hang });
    if let (Value::Object(fields), Value::Object(more)) = (&mut value, json!(standstill)) {
        fields.extend(more);
    }
    value
}

/// The lowest rank's calls, the longest first.
pub(crate) fn table(summary: &Summary, all: bool) -> Option<Table> {
    let process = summary.processes.iter().find(|it| !it.communication.groups.is_empty())?;
    let groups = process.communication.groups.values().filter(|group| group.members.len() > 1);
    let mut rows =
        Vec::from_iter(groups.flat_map(|group| group.calls.iter().map(move |it| (group, it))));
    rows.sort_by_key(|(_, (_, total))| std::cmp::Reverse((total.duration_ns, total.bytes)));
    let hidden = if all { 0 } else { rows.len().saturating_sub(MAX_ROWS) };
    let title = format!("collectives of rank {}", process.rank?);
    let mut table =
        Table::new(&[&title, "in", "ranks", "calls", "size", "time to end"]).with_names(2);
    table.0.extend(rows[..rows.len() - hidden].iter().map(|(group, (kind, total))| {
        vec![
            (**kind).to_owned(),
            group.title.to_string(),
            group.members.len().to_string(),
            total.calls.to_string(),
            if total.bytes > 0 { text::bytes(total.bytes as f64) } else { String::new() },
            total.duration_ns.map(|it| text::duration(it as f64)).unwrap_or_default(),
        ]
    }));
    (!rows.is_empty()).then(|| table.without_empty_columns().and_more(hidden))
}

pub(crate) fn groups_json(process: &ProcessSummary) -> Value {
    let group = |group: &GroupSummary| {
        let calls = group.calls.iter().map(|(kind, total)| {
            json!({ "kind": kind, "calls": total.calls, "bytes": total.bytes, "duration_ns": total.duration_ns })
        });
        let calls: Value = calls.collect();
        json!({ "name": group.name(), "backend": group.backend(), "size": group.members.len(), "collectives": calls })
    };
    process.communication.groups.values().map(group).collect()
}
