//! Runs a case, and compares its findings with the comments in its source.

use std::collections::BTreeSet;
use std::fs;
use std::panic::Location;

use dltop_analysis::{Analysis, Finding, Rule, Summary};
use dltop_trace::Record;
use dltop_trace::format::Item;

use crate::script;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Runs a script through the analysis. The comments in the calling test must describe exactly
/// what is found:
///
/// | Comment | The line is |
/// |---|---|
/// | `// waste: RULE REMEDY` | A site of a finding, whose remedy is of this kind |
/// | `// loop` | Just above the loop of a finding |
/// | `// quiet: RULE` | A look-alike, which runs and is no site of that rule |
#[track_caller]
pub fn check(script: impl FnOnce()) -> Summary {
    let case = Location::caller();
    let source = fs::read_to_string(format!("{ROOT}/{}", case.file())).unwrap();
    let mut analysis = Analysis::default();
    let mut lines_run = BTreeSet::new();
    for (stream, record) in script::record(case.file(), &source, script) {
        if let Record::Frame(frame) = &record {
            lines_run.insert(frame.location.line);
        }
        analysis.feed(Item::Record(stream, &record));
    }
    analysis.finish();
    let summary = analysis.summary();
    assert_eq!(summary.flaws, [""; 0]);

    let mut found = BTreeSet::new();
    for finding in &summary.findings {
        let mark = format!("waste: {} {}", finding.rule.name(), remedy_kind(finding));
        found.extend(finding.sites.iter().map(|site| (site.place.line, mark.clone())));
        found.extend(finding.the_loop().map(|place| (place.line - 1, "loop".to_owned())));
        let advice = finding.advice();
        let words = [&advice.title, &advice.label, &advice.hint, &advice.suggestion];
        assert!(words.iter().all(|text| !text.is_empty()), "{advice:?}");
    }
    let mut expected = BTreeSet::new();
    for (line, comment) in comments_of_test(&source, case.line()) {
        if comment.starts_with("quiet: ") {
            assert!(lines_run.contains(&line), "line {line} is marked quiet, but never ran");
        } else if comment.starts_with("waste: ") || comment == "loop" {
            expected.insert((line, comment.to_owned()));
        }
    }
    assert_eq!(found, expected, "found, and marked");
    summary
}

/// The only finding of a run.
#[track_caller]
pub fn only_finding(summary: &Summary) -> &Finding {
    let [finding] = &summary.findings[..] else { panic!("{} findings", summary.findings.len()) };
    finding
}

/// The kind of a finding's remedy, which the docs must describe.
fn remedy_kind(finding: &Finding) -> String {
    let remedy = serde_json::to_value(&finding.remedy).unwrap();
    let kind = remedy["kind"].as_str().unwrap();
    let docs = fs::read_to_string(format!("{ROOT}/docs/rules.md")).unwrap();
    assert!(docs.contains(&format!("\n| `{kind}` |")), "docs/rules.md lacks the remedy `{kind}`");
    kind.to_owned()
}

/// The comments at the ends of the lines of the top-level function around a line.
fn comments_of_test(source: &str, line: u32) -> Vec<(u32, &str)> {
    let lines: Vec<_> = (1..).zip(source.lines()).collect();
    let start = lines[..line as usize].iter().rposition(|(_, text)| text.starts_with("fn "));
    let body = lines[start.unwrap()..].iter().take_while(|(_, text)| *text != "}");
    body.filter_map(|&(number, text)| Some((number, text.split_once("// ")?.1))).collect()
}

#[test]
fn every_rule_has_a_case_where_it_fires_and_one_where_it_stays_quiet() {
    let folder = format!("{ROOT}/profiler/analysis/tests/rules/cases");
    let modules = fs::read_to_string(format!("{folder}/mod.rs")).unwrap();
    for rule in Rule::all().map(Rule::name) {
        let module = rule.replace('-', "_");
        assert!(modules.contains(&format!("mod {module};")), "cases/mod.rs lacks {module}");
        let cases = fs::read_to_string(format!("{folder}/{module}.rs")).unwrap();
        for mark in [format!("// waste: {rule} "), format!("// quiet: {rule}\n")] {
            assert!(cases.contains(&mark), "cases/{module}.rs has no `{mark}`");
        }
    }
}
