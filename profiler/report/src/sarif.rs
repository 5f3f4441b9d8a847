//! The report as SARIF 2.1.0, for code scanning.

use std::fmt::Write;
use std::ops::Range;

use dltop_analysis::{Place, Rule};
use dltop_gate::{Entry, Reading, Standing};
use dltop_patch::Change;
use serde_json::{Value, json};

use crate::{Report, UNTRIED, line_hash, phrases};

/// The rule of a result that stands for a budget on memory, which no finding accounts for.
const MEMORY_RULE: &str = "memory-budget";
/// A message with more links than this cannot be read.
const MAX_RELATED: usize = 10;

impl Report<'_> {
    /// The findings as results, at paths from the root of the repository.
    pub fn sarif(&self) -> Value {
        let rules: Value = Rule::all().map(rule).chain([memory_rule()]).collect();
        // Known findings stay, or a service would close their alerts as fixed.
        let is_listed =
            |entry: &&Entry| entry.standing != Standing::Suppressed && self.is_large_enough(entry);
        let findings = self.review.entries.iter().filter(is_listed).map(|entry| self.result(entry));
        let readings = || self.verdict.iter().flat_map(|verdict| &verdict.readings);
        let results: Value =
            findings.chain(readings().filter_map(|reading| self.memory_result(reading))).collect();

        let objections = self.objections();
        let notice = |level, text: &str| json!({ "level": level, "message": message(text) });
        let mut notices: Vec<_> =
            objections.iter().map(|objection| notice("error", objection)).collect();
        notices.extend(readings().map(|each| notice("note", &phrases::reading(self.review, each))));
        let notes = phrases::notes(self.review);
        notices.extend(notes.iter().map(|(kind, note)| notice("note", &format!("{kind}: {note}"))));
        json!({
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{
                "tool": { "driver": { "name": "dltop", "version": env!("CARGO_PKG_VERSION"), "rules": rules } },
                "invocations": [{ "executionSuccessful": objections.is_empty(), "toolExecutionNotifications": notices }],
                "columnKind": "utf16CodeUnits",
                "results": results,
            }],
        })
    }

    fn result(&self, entry: &Entry) -> Value {
        let finding = &entry.finding;
        let advice = finding.advice();
        let (file, anchor) = phrases::anchor(self.review, entry);
        let marks = advice.marks.iter().map(|(place, label)| (place, label.as_str()));
        let sites = finding.sites.iter().map(|site| (&site.place, "redundant work"));
        let the_loop = finding.the_loop().map(|place| (place, "the loop to take it out of"));
        let mut places: Vec<(&Place, &str)> = Vec::new();
        for (place, label) in marks.chain(the_loop).chain(sites) {
            let is_new = !place.same_line(anchor) && !places.iter().any(|it| it.0.same_line(place));
            if is_new && places.len() < MAX_RELATED {
                places.push((place, label));
            }
        }
        // GitHub shows a related location only where the message links to it.
        let mut text = escaped(&phrases::message(self.review, entry));
        let mut related = Vec::new();
        for ((place, label), id) in places.into_iter().zip(1..) {
            let position = escaped(&phrases::position(self.review, place));
            let _ = write!(text, " [{position}]({id}): {}.", escaped(label));
            let mut location = location(&self.review.project.path(&place.file), place);
            location["id"] = id.into();
            location["message"] = message(label);
            related.push(location);
        }
        let mut result = json!({
            "ruleId": finding.rule.name(),
            "ruleIndex": Rule::all().position(|rule| rule == finding.rule),
            "level": if self.fails(entry) { "error" } else if entry.standing.counts() { "warning" } else { "note" },
            "message": { "text": text },
            "locations": [location(&file, anchor)],
            "relatedLocations": related,
            "partialFingerprints": fingerprints(&entry.fingerprint, anchor),
        });
        if let Some((patch, changes)) = self.suggested_change(finding) {
            let changes =
                changes.iter().map(|it| artifact_change(&self.review.project.path(&it.path), it));
            let description = message(&format!("Fix: {}. {UNTRIED}", patch.summary));
            result["fixes"] = json!([{ "description": description, "artifactChanges": Value::from_iter(changes) }]);
        }
        if !finding.tests.is_empty() {
            result["properties"] = json!({ "tests": finding.tests });
        }
        match entry.standing {
            Standing::New => result["baselineState"] = "new".into(),
            Standing::Worse => result["baselineState"] = "updated".into(),
            _ if self.review.baseline.is_some() => result["baselineState"] = "unchanged".into(),
            _ => {}
        }
        result
    }

    fn memory_result(&self, reading: &Reading) -> Option<Value> {
        if reading.passes() || reading.budget.measure.is_of_findings() {
            return None;
        }
        let blamed = reading.blame.first()?;
        let mut fingerprint =
            format!("{}:{}", reading.budget.measure.threshold(), reading.rank.unwrap_or(0));
        fingerprint.extend(reading.test.as_ref().map(|test| format!(":{test}")));
        Some(json!({
            "ruleId": MEMORY_RULE,
            "ruleIndex": Rule::all().count(),
            "level": "error",
            "message": message(&phrases::reading(self.review, reading)),
            "locations": [location(&self.review.project.path(&blamed.place.file), &blamed.place)],
            "partialFingerprints": fingerprints(&fingerprint, &blamed.place),
        }))
    }
}

fn rule(rule: Rule) -> Value {
    let page = rule.page();
    let mut text = Vec::new();
    let mut markdown = Vec::new();
    let prose = [
        ("It fires when", page.fires),
        ("It stays quiet on", page.quiet),
        ("The saving", page.saving),
    ];
    for (heading, body) in prose {
        text.push(format!("{heading}: {body}"));
        markdown.push(format!("### {heading}\n\n{body}"));
    }
    for (heading, code) in [("Before", page.before), ("After", page.after)] {
        text.push(format!("{heading}:\n{code}"));
        markdown.push(format!("### {heading}\n\n```python\n{code}\n```"));
    }
    let accept = format!("To accept one, end its line with `# dltop: ignore[{}]`.", page.name);
    let [text, markdown] = [text, markdown].map(|parts| parts.join("\n\n") + "\n\n" + &accept);
    descriptor(page.name, page.about, &format!("{} {}", page.about, page.fires), &text, &markdown)
}

fn memory_rule() -> Value {
    let about = "A step uses more memory than its budget allows.";
    let full = "The peak, the allocations or the allocated bytes of a step are past the limit given \
                to `dltop check`. The alert is at the line with the greatest part in that.";
    let help = "Use less memory at the lines named, or raise the limit. `dltop diff` shows which \
                lines have changed since an earlier trace.";
    descriptor(MEMORY_RULE, about, full, help, help)
}

fn descriptor(id: &str, about: &str, full: &str, text: &str, markdown: &str) -> Value {
    // Braces make placeholders in these too.
    let [about, full, text, markdown] = [about, full, text, markdown].map(doubled_braces);
    json!({
        "id": id,
        "name": id,
        "shortDescription": { "text": about },
        "fullDescription": { "text": full },
        "help": { "text": text, "markdown": markdown },
        "defaultConfiguration": { "level": "warning" },
        "properties": { "tags": ["performance"] },
    })
}

/// GitHub reads only the line's hash. Without source, dltop's own fingerprint takes its place.
fn fingerprints(own: &str, place: &Place) -> Value {
    let of_line = place.source.as_deref().and_then(|source| line_hash::of(source, place.line));
    json!({ "primaryLocationLineHash": of_line.as_deref().unwrap_or(own), "dltop/v1": own })
}

/// The place's expression, or else its whole line. Columns count UTF-16 units, from 1.
fn region(place: &Place) -> Value {
    let line = place.line.max(1);
    let (start, end) = match place.text() {
        Some(text) => {
            let indent = text.len() - text.trim_start().len();
            let start = (place.column as usize).checked_sub(1).unwrap_or(indent);
            let end = (place.end_column as usize).checked_sub(1).filter(|&end| end > start);
            let column =
                |at| text[..text.floor_char_boundary(at)].encode_utf16().count() as u32 + 1;
            (column(start), column(end.unwrap_or(text.len())))
        }
        None => (place.column.max(1), place.end_column),
    };
    json!({ "startLine": line, "startColumn": start, "endLine": line, "endColumn": end.max(start + 1) })
}

fn artifact_change(file: &str, change: &Change) -> Value {
    let replacement = |(lines, text): (Range<usize>, String)| {
        let whole_lines = json!({ "startLine": lines.start + 1, "startColumn": 1, "endLine": lines.end + 1, "endColumn": 1 });
        json!({ "deletedRegion": whole_lines, "insertedContent": { "text": text } })
    };
    let replacements = Value::from_iter(change.replacements().into_iter().map(replacement));
    json!({ "artifactLocation": artifact(file), "replacements": replacements })
}

fn location(file: &str, place: &Place) -> Value {
    json!({ "physicalLocation": { "artifactLocation": artifact(file), "region": region(place) } })
}

fn artifact(file: &str) -> Value {
    let mut uri = String::new();
    for byte in file.bytes() {
        match byte {
            b'/' | b'-' | b'_' | b'.' | b'~' => uri.push(byte.into()),
            _ if byte.is_ascii_alphanumeric() => uri.push(byte.into()),
            _ => _ = write!(uri, "%{byte:02X}"),
        }
    }
    json!({ "uri": uri, "uriBaseId": "%SRCROOT%" })
}

fn message(text: &str) -> Value {
    json!({ "text": escaped(text) })
}

/// In SARIF's plain text, brackets make links and braces make placeholders.
fn escaped(text: &str) -> String {
    doubled_braces(&text.replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]"))
}

fn doubled_braces(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}
