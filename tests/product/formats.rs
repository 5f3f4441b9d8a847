//! Every format is read back by a tool that is not ours, from a trace full of markup.

use dltop_trace::Record;
use serde_json::json;

use crate::support::{Sandbox, in_repository, line_of, list};
use crate::traces::rewrite;

const MARKUP: &str = "<img src=x>&\"]]>|`*[a](b)*```{0}%0A,::@me";

fn with_hostile_trace() -> Sandbox {
    let (sandbox, _) = Sandbox::with_program("read_formats.py");
    rewrite(&sandbox, "decoder.dltrace", |record| match record {
        Record::Name(name) if name.text.ends_with("decoder.py") => {
            name.text = format!("/src/{MARKUP}\n::error::x.py").into();
        }
        Record::Name(name) if name.text.ends_with("linear") => {
            name.text = format!("{MARKUP}\x1b[2J\u{ffff}").into();
        }
        Record::Source(source) => {
            source.text = source.text.replace("# the keys", &format!("# {MARKUP}\x1b[2J")).into();
        }
        _ => {}
    });
    sandbox
}

#[test]
fn independent_tools_read_every_format_and_names_stay_text() {
    let sandbox = with_hostile_trace();
    let commands = [
        ("report", "report --all", 0),
        ("check", "check --max-redundant-ops 0 --max-peak-bytes 1", 1),
    ];
    for (name, command, status) in commands {
        for format in ["text", "json", "markdown", "html", "sarif", "junit", "github"] {
            let ran = sandbox
                .run(&format!("dltop {command} --format {format} decoder.dltrace"))
                .exits(status)
                .omits("\x1b");
            sandbox.write(&format!("{name}.{format}"), ran.out);
        }
    }
    for format in ["json", "sarif", "junit"] {
        sandbox.write(
            &format!("none.{format}"),
            sandbox.run(&format!("dltop check --format {format} -- false")).exits(3).out,
        );
    }
    let mut reader = sandbox.command("python read_formats.py");
    crate::support::Ran::of(reader.arg(in_repository("docs/report.schema.json")).arg(MARKUP))
        .exits(0)
        .prints("all read");
}

#[test]
fn annotations_come_largest_first_at_paths_in_the_repository() {
    let sandbox = Sandbox::new();
    sandbox.write("models/decoder.py", "");
    let moved_by = |lines: u32, checkout: &'static str| {
        rewrite(&sandbox, "decoder.dltrace", |record| match record {
            Record::Name(name) if name.text.ends_with("decoder.py") => {
                name.text = format!("{checkout}/models/decoder.py").into();
            }
            Record::Source(source) if source.text.contains("the keys") => {
                source.text = ("\n".repeat(lines as usize) + &source.text).into();
            }
            Record::Frame(frame) if frame.location.owner == dltop_trace::Owner::User => {
                frame.location.line += lines;
            }
            Record::StepEnd(end) => end.loop_line = end.loop_line.map(|line| line + lines),
            _ => {}
        });
        sandbox.run("dltop check --deny repeated-op --format sarif decoder.dltrace").exits(1).json()
            ["runs"][0]["results"]
            .clone()
    };
    let (here, there) = (moved_by(0, "/home/a/project"), moved_by(9, "/builds/7"));
    assert_eq!(list(&here).len(), 2);
    for (here, there) in list(&here).iter().zip(list(&there)) {
        assert_eq!(here["partialFingerprints"], there["partialFingerprints"]);
        assert_eq!(
            there["locations"][0]["physicalLocation"]["artifactLocation"]["uri"],
            "models/decoder.py"
        );
        assert_ne!(here["locations"], there["locations"]);
    }
    let report = sandbox.report("decoder.dltrace");
    let annotations =
        sandbox.run("dltop check --deny repeated-op --format github decoder.dltrace").exits(1).out;
    assert!(report["findings"][0]["share"].as_f64() > report["findings"][1]["share"].as_f64());
    for (finding, annotation) in list(&report["findings"]).iter().zip(annotations.lines()) {
        let level = if finding["rule"] == "repeated-op" { "error" } else { "warning" };
        assert!(
            annotation.starts_with(&format!("::{level} file=models/decoder.py,line=")),
            "{annotation}"
        );
    }
}

#[test]
fn sarif_has_what_github_reads() {
    let sandbox = Sandbox::new();
    rewrite(&sandbox, "decoder.dltrace", |record| {
        if let Record::Source(source) = record {
            // As many bytes as before, and fewer characters.
            source.text = source.text.replace("keys = self.key(", "éés= self.key(").into();
        }
    });
    let run =
        &sandbox.run("dltop report --format sarif decoder.dltrace").exits(0).json()["runs"][0];
    let result = &run["results"][0];
    let rule = &run["tool"]["driver"]["rules"][result["ruleIndex"].as_u64().unwrap() as usize];
    assert_eq!([&rule["id"], &result["ruleId"]], ["repeated-op"; 2]);
    assert!(rule["fullDescription"]["text"].as_str().unwrap().contains("runs again"));
    assert!(rule["help"]["markdown"].as_str().unwrap().contains("### After\n\n```python\nkeys ="));
    assert!(rule["help"]["text"].as_str().unwrap().contains("It stays quiet on"));
    let region = json!({ "startLine": 29, "startColumn": 22, "endLine": 29, "endColumn": 38 });
    assert_eq!(result["locations"][0]["physicalLocation"]["region"], region);
    let hash = result["partialFingerprints"]["primaryLocationLineHash"].as_str().unwrap();
    assert!(hash.ends_with(":1") && result["message"]["text"].to_string().contains("py:27](1)"));
}

#[test]
fn every_rule_has_a_page() {
    let sandbox = Sandbox::new();
    let list = sandbox.run("dltop explain").exits(0).out;
    let rules: Vec<_> = list
        .lines()
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert!(rules.contains(&"dead-result") && rules.len() >= 10, "{list}");
    for rule in rules {
        sandbox
            .run(&format!("dltop explain {rule}"))
            .exits(0)
            .prints("It stays quiet on")
            .prints(&format!("ignore[{rule}]"));
    }
    sandbox.run("dltop explain host_sync").refuses("did you mean `host-sync`?");
}

#[test]
fn a_report_divides_the_run_among_activities_and_leads_with_the_training() {
    let (sandbox, source) = Sandbox::with_program("validates.py");
    let [training, validation] =
        ["# trains", "# validates"].map(|mark| format!("validates.py:{}", line_of(&source, mark)));
    for form in ["--alone", "--child"] {
        sandbox.run(&format!("dltop record -o t -- python validates.py 8 30 {form}")).exits(0);
        let headline = format!("training at {training}: 8 steps, ");
        sandbox.run("dltop report t").prints(&headline).prints(&validation).prints("\nset-up");
        sandbox
            .run("dltop report --format markdown t")
            .prints(&headline)
            .prints(&format!("| inference | {validation} | 30 |"));
        sandbox.run("dltop check t").exits(1).prints("7 training steps and 29 inference steps");

        let report = sandbox.report("t");
        let activities = list(&report["activities"]);
        let of_kind = |kind| activities.iter().find(|it| it["kind"] == kind).unwrap();
        assert_eq!([&of_kind("training")["steps"], &of_kind("inference")["steps"]], [8, 30]);
        // Each step holds the sleep of the next, so the last has none.
        assert!(of_kind("inference")["step_ns"].as_f64() > Some(2e7 * 28.0 / 29.0));
        let shares = activities.iter().map(|it| &it["share"]).chain([&report["set_up_share"]]);
        assert!((shares.map(|it| it.as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-9);
        let repeat = list(&report["findings"]).iter().find(|it| it["rule"] == "repeated-op");
        let repeat = repeat.unwrap();
        assert_eq!(repeat["activity"]["site"], of_kind("training")["site"]);
        if form == "--alone" {
            assert_eq!(report["processes"][0]["activities"], report["activities"]);
            assert!(repeat["activity_share"].as_f64() > repeat["share"].as_f64());
            sandbox.run("dltop report --all t").prints("% of a training step: ");
        }
    }
}

#[test]
fn requests_have_the_percentiles_that_were_measured() {
    let (sandbox, _) = Sandbox::with_program("validates.py");
    sandbox.run("dltop record -o t -- python validates.py 0 30 --serve").exits(0);
    sandbox.run("dltop report t").prints("set-up and waiting").prints(", p95 ").omits("p99");
    let percentiles = &sandbox.report("t")["activities"][0]["percentiles"];
    assert!(percentiles["p50_ns"].is_u64() && percentiles["p99_ns"].is_null(), "{percentiles}");
}
