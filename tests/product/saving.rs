//! What a saved trace holds, and what it never takes the place of.

use std::fs;

use dltop_trace::Record;
use serde_json::Value;

use crate::support::{DEMO, DLTOP, PYTHON, Ran, Sandbox, in_repository, list};
use crate::traces::{counts, records};

fn is_named_as_a_blind_spot(report: &Value, words: &str) -> bool {
    list(&report["blind_spots"]).iter().any(|spot| spot.as_str().unwrap().contains(words))
}

#[test]
fn a_failed_command_never_destroys_an_earlier_trace() {
    let sandbox = Sandbox::with_trace("decoder");
    let earlier = fs::read(sandbox.path("t.dltrace")).unwrap();
    let is_whole = || assert!(fs::read(sandbox.path("t.dltrace")).unwrap() == earlier);
    sandbox.write("crash.sh", format!("{DLTOP} demo --train --steps 4; exit 3"));
    sandbox.write("interrupted.sh", "exit 130");
    for command in ["record", "run"] {
        sandbox.run(&format!("dltop {command} -o t.dltrace -- ./absent")).refuses("cannot run");
        sandbox.run(&format!("dltop {command} -o t.dltrace -- false")).exits(1);
        sandbox.run(&format!("dltop {command} -o t.dltrace -- true")).exits(2);
        sandbox.run(&format!("dltop {command} -o t.dltrace -- sh interrupted.sh")).exits(130);
        is_whole();
        assert!(!sandbox.path("t.dltrace.partial").exists());

        let ran = sandbox.run(&format!("dltop {command} -o t.dltrace -- sh crash.sh")).exits(3);
        assert!(ran.err.contains("this run is in t.dltrace.failed"), "{}", ran.err);
        is_whole();
        assert_eq!(sandbox.report("t.dltrace.failed")["steps"], 4);
    }
    sandbox.run("dltop attach 2147483647 --steps 1 -o t.dltrace").refuses("no process");
    is_whole();
    sandbox.run("dltop export --format chrome -o t.json t.dltrace").exits(0);
    let export = sandbox.read("t.json");
    sandbox.run("dltop export --format chrome -o t.json -- false").refuses("the command failed");
    assert!(sandbox.read("t.json") == export);

    sandbox.write("train.py", "precious");
    sandbox.run("dltop record -o train.py -- touch ran").refuses("train.py is not a dltop trace");
    assert!(!sandbox.path("ran").exists());

    // With nothing to lose, a failed run is saved as asked. One that is stopped has not failed.
    sandbox.run("dltop record -o new.dltrace -- sh crash.sh").exits(3);
    assert_eq!(sandbox.report("new.dltrace")["steps"], 4);
    sandbox.write("interrupted.sh", format!("{DLTOP} demo --train --steps 5; exit 130"));
    sandbox.run("dltop record -o t.dltrace -- sh interrupted.sh").exits(130);
    assert_eq!(sandbox.report("t.dltrace")["steps"], 5);
}

#[test]
fn a_trace_without_source_has_the_same_findings() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    sandbox.write("decoder.py", source + "PASSWORD = 'swordfish'  # swordfish\n");
    let inline = format!("{} decoder.py  # swordfish", *PYTHON);
    let mut record = sandbox.command("dltop record --no-source -o torch.dltrace -- sh -c");
    Ran::of(record.arg(inline)).exits(0);
    sandbox.run(&format!("dltop record --no-source -o rust.dltrace -- {DEMO}")).exits(0);

    let stored = in_repository("traces/decoder.dltrace");
    let lines = |report: &Value| {
        let mut findings: Vec<_> = (list(&report["findings"]).iter())
            .filter(|it| it["rule"] == "repeated-op" || it["rule"] == "step-invariant")
            .map(|it| {
                format!("{} {} {}", it["sites"][0]["line"], it["loop"]["line"], it["suggestion"])
            })
            .collect();
        findings.sort();
        (report["steps"].clone(), findings)
    };
    let report = sandbox.report("torch.dltrace");
    assert_eq!(lines(&report), lines(&sandbox.report(stored.to_str().unwrap())));
    assert!(lines(&report).1.len() == 2 && is_named_as_a_blind_spot(&report, "no source"));
    let with_source = sandbox.report(&format!("-- {DEMO}"));
    assert_eq!(counts(&sandbox.report("rust.dltrace")), counts(&with_source));

    let baseline = in_repository("traces/decoder.baseline.toml");
    let check =
        sandbox.run(&format!("dltop check --baseline {} torch.dltrace", baseline.display()));
    check.exits(3).prints("only one was made with source");
    let diff = sandbox.run(&format!("dltop diff {} torch.dltrace", stored.display())).exits(0);
    diff.prints("matched by their numbers").prints("no finding is new").omits("different programs");

    for (trace, code) in [("torch.dltrace", "self.key("), ("rust.dltrace", "self.key.forward")] {
        let all = format!("{:?}", records(&sandbox.path(trace)));
        assert!(!all.contains(code) && !all.contains("swordfish"), "{trace}");
        sandbox.run(&format!("dltop report {trace}")).exits(0).prints("repeated-op").omits(code);
    }
}

#[test]
fn a_capped_trace_keeps_the_newest_steps_of_every_process() {
    const CAP: u64 = 256_000;
    let sandbox = Sandbox::new();
    // The first rank sleeps through the second's run, so all that it had written is dropped.
    sandbox.write(
        "job.sh",
        "RANK=0 \"$@\" --steps 60 > first.log & first=$!
         until grep -q step first.log; do sleep 0.02; done
         kill -STOP $first; RANK=1 \"$@\" --steps 70; kill -CONT $first; wait",
    );
    let job = "sh job.sh dltop demo --train";
    sandbox.run(&format!("dltop record -o t.dltrace --max-size {CAP} -- {job}")).exits(0);
    assert!((CAP / 3..=CAP).contains(&sandbox.path("t.dltrace").metadata().unwrap().len()));

    let records = records(&sandbox.path("t.dltrace"));
    let last_step = records.iter().rev().find_map(|(stream, record)| match record {
        Record::StepEnd(_) => Some(*stream),
        _ => None,
    });
    let steps: Vec<u64> = (records.iter())
        .filter_map(|(stream, record)| match record {
            Record::StepBegin(begin) if Some(*stream) == last_step => Some(begin.index),
            _ => None,
        })
        .collect();
    assert!(steps.len() > 10 && steps.iter().copied().eq(steps[0]..=60), "{steps:?}");

    let report = sandbox.report("t.dltrace");
    assert_eq!(report["complete"], false);
    assert!(
        report["steps"].as_u64().unwrap() < 100
            && is_named_as_a_blind_spot(&report, "start of the run")
    );
    let whole = sandbox.report(&format!("-- {DEMO}"));
    assert_eq!(counts(&report)[2], counts(&whole)[2]);
    sandbox.run("dltop check t.dltrace").exits(3).prints("--max-size kept only the newest steps");
}

#[test]
fn memory_and_a_nan_from_before_a_cap_are_not_forgotten() {
    let (sandbox, _) = Sandbox::with_program("ring.py");
    let ran =
        sandbox.run("dltop record --watch nan --max-size 256kB -o t.dltrace -- python ring.py");
    assert!(!ran.exits(0).err.contains("raise it"));
    let report = sandbox.report("t.dltrace");
    assert!(report["steps"].as_u64().unwrap() < 100, "{}", report["steps"]);
    let peak = report["processes"][0]["peak_bytes"].as_u64().unwrap();
    assert!((100 << 18..105 << 18).contains(&peak), "{peak}");
    assert!(list(&report["findings"]).iter().all(|finding| finding["rule"] != "memory-growth"));
    sandbox.run("dltop report t.dltrace").exits(0).prints("a NaN first showed in step 20");
}

#[test]
fn a_cap_says_when_no_step_fits_and_an_attach_says_that_it_kept_the_newest() {
    let sandbox = Sandbox::new();
    let long_steps = "import torch
x, optimizer = torch.zeros(2), torch.optim.SGD([torch.zeros(1)])
for step in range(4):
    for _ in range(40_000):
        x = x.sin()
    optimizer.step()";
    sandbox.write("long.py", long_steps);
    let ran = sandbox.run("dltop record --max-size 256kB -o t.dltrace -- python long.py").exits(0);
    assert_eq!(ran.err.matches("room for one step at most").count(), 1, "{}", ran.err);

    let job = sandbox.start_training();
    let attach = format!("dltop attach {} --steps 60 --max-size 256kB -o a.dltrace", job.0.id());
    let ran = sandbox.run(&attach).exits(0);
    assert_eq!(ran.err.trim(), "dltop: recorded 60 steps, and saved the newest to a.dltrace");
    assert!((1..60).contains(&sandbox.report("a.dltrace")["steps"].as_u64().unwrap()));
}

#[test]
fn a_cap_that_is_not_reached_changes_nothing_and_one_that_cannot_work_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("dltop record -o t.dltrace --max-size 1GB -- {DEMO}")).exits(0);
    assert_eq!(sandbox.report("t.dltrace")["complete"], true);
    sandbox.run("dltop record -o /dev/null --max-size 1GB -- true").refuses("needs a plain file");
    for (flags, why) in [("-o t --max-size 9kB", "256kB or more"), ("--max-size 1GB", "--output")] {
        let ran = sandbox.run(&format!("dltop run {flags} -- true")).exits(2);
        assert!(ran.err.contains(why), "{}", ran.err);
    }
}
