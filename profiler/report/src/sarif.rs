//! The report as SARIF 2.1.0, for code scanning.

use std::fmt::Write;

use dltop_analysis::{Place, Rule};
use dltop_gate::{Entry, Reading, Standing};
use serde_json::{Value, json};

use crate::{Report, phrases};

/// The rule of a result that stands for a budget on memory, which no finding accounts for.
const MEMORY_RULE: &str = "memory-budget";

impl Report<'_> {
    /// The findings as results, at paths from the root of the repository.
    pub fn sarif(&self) -> Value {
        let rule = |id: &str, about: &str| json!({ "id": id, "shortDescription": { "text": about }, "properties": { "tags": ["performance"] } });
        let rules = Rule::ALL.iter().map(|each| rule(each.name(), each.about()));
        let rules: Value = rules
            .chain([rule(MEMORY_RULE, "A step uses more memory than its budget allows.")])
            .collect();
        // Known findings stay, or a service would close their alerts as fixed.
        let is_listed = |entry: &&Entry<'_>| {
            entry.standing != Standing::Suppressed && self.is_large_enough(entry)
        };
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
                "results": results,
            }],
        })
    }

    fn result(&self, entry: &Entry<'_>) -> Value {
        let (finding, (file, anchor)) = (entry.finding, phrases::anchor(self.review, entry));
        let sites = finding.sites.iter().map(|site| (&site.place, "redundant work"));
        let related =
            sites.chain(finding.the_loop().map(|place| (place, "the loop to take it out of")));
        let related = related.enumerate().map(|(id, (place, label))| {
            let mut location = location(&self.review.project.path(&place.file), place);
            (location["id"], location["message"]) = (id.into(), message(label));
            location
        });
        let mut result = json!({
            "ruleId": finding.rule.name(),
            "level": if self.fails(entry) { "error" } else if entry.standing.counts() { "warning" } else { "note" },
            "message": message(&phrases::message(self.review, entry)),
            "locations": [location(&file, anchor)],
            "relatedLocations": related.collect::<Value>(),
            "partialFingerprints": { "dltop/v1": entry.fingerprint },
        });
        match entry.standing {
            Standing::New => result["baselineState"] = "new".into(),
            Standing::Worse => result["baselineState"] = "updated".into(),
            _ if self.review.baseline.is_some() => result["baselineState"] = "unchanged".into(),
            _ => {}
        }
        result
    }

    fn memory_result(&self, reading: &Reading) -> Option<Value> {
        let blamed = reading
            .blame
            .first()
            .filter(|_| !reading.passes() && !reading.budget.measure.is_of_findings())?;
        let fingerprint =
            format!("{}:{}", reading.budget.measure.threshold(), reading.rank.unwrap_or(0));
        Some(json!({
            "ruleId": MEMORY_RULE,
            "level": "error",
            "message": message(&phrases::reading(self.review, reading)),
            "locations": [location(&self.review.project.path(&blamed.place.file), &blamed.place)],
            "partialFingerprints": { "dltop/v1": fingerprint },
        }))
    }
}

fn location(file: &str, place: &Place) -> Value {
    let mut uri = String::new();
    for byte in file.bytes() {
        match byte {
            b'/' | b'-' | b'_' | b'.' | b'~' => uri.push(byte.into()),
            _ if byte.is_ascii_alphanumeric() => uri.push(byte.into()),
            _ => _ = write!(uri, "%{byte:02X}"),
        }
    }
    let artifact = json!({ "uri": uri, "uriBaseId": "%SRCROOT%" });
    json!({ "physicalLocation": { "artifactLocation": artifact, "region": { "startLine": place.line.max(1) } } })
}

/// In SARIF's plain text, brackets make links and braces make placeholders.
fn message(text: &str) -> Value {
    let text = text.replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}
