//! The activities and steps of real programs of many shapes, in full and under sampling.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use crate::support::{Running, Sandbox, eventually, line_of, list};

/// Runs every program of `activities.py`. Gives each one's name, its true and its found numbers of
/// training and inference steps, and how many were captured.
fn counts(capture: &str, scale: u32) -> Vec<(String, [u64; 2], [u64; 2], u64)> {
    let (sandbox, _) = Sandbox::with_program("activities.py");
    let line =
        format!("dltop record --capture {capture} -o t.dltrace -- python activities.py {scale}");
    let (printed, report) = (sandbox.run(&line).exits(0).out, sandbox.report("t.dltrace"));
    assert_eq!(report["complete"], true, "{}", report["flaws"]);
    let of_program = |line: &str| {
        let (name, pid, training, inference): (String, u32, u64, u64) =
            serde_json::from_str(line).unwrap();
        let process = list(&report["processes"]).iter().find(|it| it["pid"] == pid).unwrap();
        let steps = |kind: &str| -> u64 {
            let of_kind = list(&process["activities"]).iter().filter(|it| it["kind"] == kind);
            of_kind.map(|activity| activity["steps"].as_u64().unwrap()).sum()
        };
        let captured = process["captured_steps"].as_u64().unwrap();
        (name, [training, inference], [steps("training"), steps("inference")], captured)
    };
    let counts = Vec::from_iter(printed.lines().map(of_program));
    assert!(counts.len() > 15, "{printed}");
    counts
}

#[test]
fn each_program_has_the_steps_that_it_counts_itself() {
    let mut wrong = counts("all", 12);
    wrong.retain(|(_, truth, found, _)| truth != found);
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn sampling_finds_the_same_steps() {
    let mut counts = counts("sampled", 400);
    let is_sampled = |(_, truth, _, captured): &&(_, [u64; 2], _, u64)| {
        *captured < truth.iter().sum::<u64>() * 3 / 4
    };
    assert!(counts.iter().filter(is_sampled).count() >= 5, "{counts:?}");
    counts.retain(|(_, truth, found, _)| {
        truth.iter().zip(found).any(|(a, b)| a.abs_diff(*b) > a / 20)
    });
    assert!(counts.is_empty(), "{counts:?}");
}

/// Attaches to the idle server, sends it so many requests, and gives the report.
fn attach(sandbox: &Sandbox, server: &Running, flags: &str, requests: u32) -> Value {
    eventually(|| (sandbox.spools() == 0).then_some(()).ok_or("it is still watched".into()));
    let line = format!("dltop attach {} {flags} -o t.dltrace", server.0.id());
    let mut dltop = Running(sandbox.command(&line).spawn().unwrap());
    sandbox.is_recorded_to("t.dltrace");
    for _ in 0..requests {
        UnixStream::connect(sandbox.path("socket")).unwrap().read_to_end(&mut Vec::new()).unwrap();
    }
    let status = eventually(|| dltop.0.try_wait().unwrap().ok_or("it waits for a step".into()));
    assert!(status.success());
    sandbox.report("t.dltrace")
}

#[test]
fn a_servers_requests_are_steps_even_if_no_other_follows() {
    let (sandbox, source) = Sandbox::with_program("server.py");
    let log = File::create(sandbox.path("training.log")).unwrap();
    let server = Running(sandbox.command("python server.py").stdout(log).spawn().unwrap());
    sandbox.logs("serving");

    let report = attach(&sandbox, &server, "--steps 6", 6);
    let [activity] = list(&report["activities"]) else { panic!("{}", report["activities"]) };
    assert_eq!((&activity["kind"], &activity["steps"]), (&"inference".into(), &6.into()));
    assert_eq!(activity["site"]["function"], "handle");
    let finding = &report["findings"][0];
    assert_eq!(finding["rule"], "step-invariant");
    assert_eq!(finding["sites"][0]["line"], line_of(&source, "# the index"));

    let flags = format!("--steps 6 --step server.py:{}", line_of(&source, "def embed"));
    assert_eq!(attach(&sandbox, &server, &flags, 3)["steps"], 6);
}
