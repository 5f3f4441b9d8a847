//! Real jobs of several ranks over gloo: who is slow, who is stuck, and at which line.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use crate::support::{Running, Sandbox, eventually, in_repository, line_of, list};
use crate::terminal::Terminal;

/// A command in a process group of its own, all of which ends with the test.
struct Jobs(Running);

impl Jobs {
    fn start(sandbox: &Sandbox, line: &str) -> Self {
        let log = File::create(sandbox.path("training.log")).unwrap();
        let mut command = sandbox.command(line);
        command.stderr(log.try_clone().unwrap()).stdout(log).process_group(0);
        Self(Running(command.spawn().unwrap()))
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0.0), Signal::KILL);
    }
}

/// The process ids of each job that `ranks.py` has printed, by rank.
fn jobs(printed: &str) -> BTreeMap<String, Vec<u32>> {
    let job = |line: &str| serde_json::from_str(&line[line.find("[\"")?..]).ok();
    printed.lines().filter_map(job).collect()
}

/// The findings of one rule, by the job that they are in.
fn by_job<'a>(
    report: &'a Value,
    rule: &str,
    jobs: &'a BTreeMap<String, Vec<u32>>,
) -> BTreeMap<&'a str, &'a Value> {
    let findings = list(&report["findings"]).iter().filter(|it| it["rule"] == rule);
    let has = |finding: &Value, pids: &[u32]| {
        list(&finding["pids"]).iter().any(|it| pids.iter().any(|pid| it == pid))
    };
    let of_jobs = |finding| {
        jobs.iter()
            .filter(move |(_, pids)| has(finding, pids))
            .map(move |(name, _)| (&**name, finding))
    };
    findings.flat_map(of_jobs).collect()
}

fn lines(finding: &Value) -> Vec<usize> {
    list(&finding["sites"]).iter().map(|site| site["line"].as_u64().unwrap() as usize).collect()
}

#[test]
fn slow_and_wasteful_jobs_are_told_from_their_look_alikes() {
    let (sandbox, source) = Sandbox::with_program("ranks.py");
    let names = "slow_rank taking_turns+ misplaced_no_sync with_no_sync clipping twins_by_hand sharded dumps";
    // A scheduler gives every rank of `torch.multiprocessing` the same variable.
    let line = format!("env SLURM_PROCID=7 dltop record -o t.dltrace -- python ranks.py {names}");
    let jobs = jobs(&sandbox.run(&line).exits(0).out);
    let report = sandbox.report("t.dltrace");
    assert_eq!((&report["complete"], &report["standstill"]), (&json!(true), &Value::Null));
    let process = |pid: u32| list(&report["processes"]).iter().find(|it| it["pid"] == pid).unwrap();
    for (rank, &pid) in jobs.values().flat_map(|pids| pids.iter().enumerate()) {
        assert_eq!(process(pid)["rank"], rank);
    }

    let stragglers = by_job(&report, "straggler", &jobs);
    assert_eq!(stragglers["slow_rank"]["evidence"]["details"]["ranks"], json!([2]));
    assert_eq!(lines(stragglers["slow_rank"])[0], line_of(&source, "# slow"));
    assert!(!stragglers.contains_key("taking_turns"), "{stragglers:?}");

    let redundant = by_job(&report, "redundant-collective", &jobs);
    assert_eq!(Vec::from_iter(redundant.keys()), [&"misplaced_no_sync"]);
    let finding = redundant["misplaced_no_sync"];
    assert_eq!(lines(finding), [line_of(&source, "# accumulates")]);
    assert_eq!(finding["evidence"]["details"], json!({"passes": 15, "redundant_passes": 11}));

    let calls = |job: &str, kind: &str| {
        let all =
            list(&process(jobs[job][0])["groups"]).iter().flat_map(|it| list(&it["collectives"]));
        let total = all.into_iter().find(|it| it["kind"] == kind).unwrap();
        assert!(total["duration_ns"].is_u64(), "{total}");
        [&total["calls"], &total["bytes"]].map(|it| it.as_u64().unwrap())
    };
    assert_eq!(calls("with_no_sync", "all_reduce"), [4, 4 * 2 * 64 * 65 * 4]);
    assert_eq!(calls("sharded", "reduce_scatter"), [5, 5 * 8 * 9 * 4 / 2]);
    assert_eq!(calls("sharded", "send"), [1, 8]);

    for form in ["pickle", "json"] {
        let report = sandbox.report(form);
        let [finding] = list(&report["findings"]) else { panic!("{report}") };
        let title = finding["title"].as_str().unwrap();
        assert!(title.starts_with("rank 1 is missing from all_reduce #"), "{title}");
    }
    assert_eq!(
        lines(&sandbox.report("pickle")["findings"][0]),
        [line_of(&source, "# in the dump")]
    );
    // As torch 2.9 writes one, whose recorder is off by default.
    sandbox.write("off/trace_0", r#"{"pg_config":{},"pg_status":{},"version":"2.10"}"#);
    sandbox.run("dltop report off").exits(0).prints("the flight recorder was off");
}

#[test]
fn hangs_are_found_while_the_trace_grows_and_survive_a_kill() {
    let (sandbox, source) = Sandbox::with_program("ranks.py");
    let hung = [
        ("asleep", "rank 2 is missing from all_reduce #", "# asleep"),
        ("both_receive", "the ranks wait for each other: ranks 0 and 1 in recv", "# receives"),
        ("in_a_subgroup", "rank 2 is missing from all_reduce #1 of 8 B in group 1", "# blocked"),
        ("mismatch", "the calls do not match: rank 0 in all_reduce #", "# the backward pass"),
        ("polls_its_work", "rank 1 is missing from all_reduce #", "# never calls"),
        ("recovers", "rank 1 is missing from all_reduce #", "# polls"),
        ("spins", "rank 1 is missing from all_reduce #", "# spins"),
        ("stuck_worker", "no batch comes from worker ", "# in the worker"),
    ];
    let names = hung.map(|(name, ..)| name).join(" ");
    fs::create_dir(sandbox.path("traces")).unwrap();
    let record = "dltop record --capture sampled -o traces/node.dltrace -- python ranks.py";
    let healthy = "evaluates saves stores awaits_a_helper at_a_prompt at_torchs_prompt serves";
    let running = Jobs::start(&sandbox, &format!("{record} {healthy} {names}"));
    sandbox.logs("stuck_worker");
    let jobs = jobs(&sandbox.read("training.log"));
    let terminal = Terminal::open(&sandbox, "dltop traces");
    let hang_in = |expected: BTreeSet<&str>| {
        eventually(|| {
            std::thread::sleep(std::time::Duration::from_millis(500));
            let report = sandbox.report("traces");
            let found =
                BTreeSet::from_iter(by_job(&report, "hang", &jobs).into_keys().map(str::to_owned));
            if found.iter().eq(&expected) { Ok(report) } else { Err(format!("{found:?}")) }
        })
    };
    let mut expected = BTreeSet::from(hung.map(|(name, ..)| name));
    let report = hang_in(expected.clone());
    let found = by_job(&report, "hang", &jobs);
    for (name, title, mark) in hung {
        assert!(found[name]["title"].as_str().unwrap().starts_with(title), "{}", found[name]);
        // A loop's thread may be at either of its two lines.
        assert!(lines(found[name])[0].abs_diff(line_of(&source, mark)) <= 1, "{}", found[name]);
    }
    terminal.shows(&["HUNG for"]);

    sandbox.write("go on", "");
    expected.remove("recovers");
    hang_in(expected.clone());
    drop(running);
    hang_in(expected);
    sandbox.run("dltop check --deny hang traces").exits(1);
}

#[test]
fn a_hung_job_that_dltop_did_not_start_is_seen_from_outside() {
    let (sandbox, source) = Sandbox::with_program("ranks.py");
    let running = Jobs::start(&sandbox, "python ranks.py asleep");
    sandbox.logs("asleep");
    let (launcher, ranks) = (running.0.0.id(), &jobs(&sandbox.read("training.log"))["asleep"]);
    let [asleep, waiting] = ["# asleep", "# the backward pass"]
        .map(|it| format!("ranks.py:{} in", line_of(&source, it)));
    eventually(|| {
        let dump = sandbox.run(&format!("dltop dump {launcher}")).exits(0).out;
        let shows = |text: &str| dump.contains(text);
        (shows("the other ranks wait for rank 2") && shows(&asleep))
            .then_some(())
            .ok_or(dump.clone())
    });
    let dump = sandbox.run(&format!("dltop dump --format json {}", ranks[0])).exits(0).json();
    let parties =
        list(&dump["parties"]).iter().map(|it| json!([it["ranks"], it["state"], it["suspect"]]));
    assert_eq!(
        parties.collect::<Value>(),
        json!([[[2], "sleeping", true], [[0, 1, 3], "waiting", false]])
    );

    let mut terminal = Terminal::of_size(&sandbox, &format!("dltop attach {launcher}"), 24, 80);
    terminal.shows(&["rank 2 sleeps", "rank 2 suspect", &asleep, &waiting]);
    kill_process(Pid::from_raw(ranks[2] as i32).unwrap(), Signal::STOP).unwrap();
    let attached = sandbox.run(&format!("dltop attach {launcher} --steps 5")).exits(0);
    attached
        .prints("hang: the other ranks wait for rank 2 in backward")
        .prints("rank 2 is stopped");
    terminal.shows(&["HUNG for"]);
    terminal.press("q");
    terminal.exits(0);
    sandbox
        .run(&format!("dltop dump {}", std::process::id() + (1 << 23)))
        .refuses("there is no process");
}

#[test]
fn the_dumps_of_a_staged_hang_name_the_two_ranks_that_are_missing() {
    let folder = in_repository("../shared/traces/flight-recorder");
    if !folder.exists() {
        return eprintln!("skipped: there is no {}", folder.display());
    }
    let ran = Sandbox::new().run(&format!("dltop report {}", folder.display())).exits(0);
    ran.prints("hang: ranks 9 and 14 are missing from all_to_all #45265");
}
