//! The account of memory and its rules, on real PyTorch.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::{PYTHON, Ran, Running, Sandbox, in_repository, line_of, list};
use crate::terminal::Terminal;

const MIB: f64 = (1 << 20) as f64;

/// Parameters, gradients, optimiser state, activations and the rest, in whole MiB.
fn kinds(memory: &Value) -> [u64; 5] {
    let kinds = ["parameters", "gradients", "optimizer", "activations", "other"];
    kinds.map(|kind| (memory[kind].as_f64().unwrap() / MIB).round() as u64)
}

/// The process of a scenario, and its findings about memory.
fn scenario<'a>(sandbox: &Sandbox, report: &'a Value, name: &str) -> (&'a Value, Vec<&'a Value>) {
    let pids = sandbox.read("pids");
    let pid = pids.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    let process = list(&report["processes"]).iter().find(|it| it["pid"] == json!(pid)).unwrap();
    let is_its_own = |finding: &&Value| {
        ["memory-growth", "out-of-memory"].iter().any(|rule| finding["rule"] == *rule)
            && list(&finding["pids"]).contains(&json!(pid))
    };
    (process, list(&report["findings"]).iter().filter(is_its_own).collect())
}

#[track_caller]
fn only_one<'a>(findings: &[&'a Value], source: &str, mark: &str) -> &'a Value {
    let [finding] = findings else { panic!("{findings:#?}") };
    assert_eq!(finding["sites"][0]["line"], line_of(source, mark), "{finding:#}");
    &finding["evidence"]["details"]
}

#[test]
fn memory_has_its_kinds_and_its_faults_are_told_apart() {
    let (sandbox, source) = Sandbox::with_program("memory.py");
    let names = "kinds mapped cycle outside as_arrays buffers_that_fill search refused";
    sandbox.run(&format!("dltop record -o t.dltrace -- python memory.py {names}")).exits(0);
    let report = sandbox.report("t.dltrace");
    let of = |name| scenario(&sandbox, &report, name);

    // The peak is at the end of the forward pass, while the last step's gradients are still there.
    let memory = &report["memory"];
    assert_eq!(kinds(&memory["last_seen"]), [0; 5]);
    assert_eq!(kinds(memory), [2, 2, 4, 3, 2], "{memory:#}");
    let module = list(&memory["modules"]).iter().find(|it| it["module"] == "Sequential.0").unwrap();
    assert_eq!(kinds(module), [1, 1, 2, 1, 0]);
    assert_eq!(list(&memory["lines"])[0]["site"]["line"], line_of(&source, "# forward"));
    assert!(memory["resident"].as_f64().unwrap() > 100.0 * MIB);
    sandbox
        .run("dltop report t.dltrace")
        .exits(0)
        .prints("saved activations")
        .prints("outside torch");

    // A frozen weight has no state. Budgets count NumPy's table, and not the mapped weights.
    let (mapped, _) = of("mapped");
    let own = kinds(&mapped["memory"]);
    assert_eq!((own[0], own[2]), (2, 2));
    assert!(own[4] >= 5, "{own:?}");
    let allocated = (mapped["peak_bytes"].as_f64().unwrap() / MIB).round() as u64;
    assert_eq!(allocated, own.iter().sum::<u64>() - 2);

    for name in ["kinds", "mapped", "buffers_that_fill"] {
        assert_eq!(of(name).1, [&Value::Null; 0], "{name}");
    }
    assert_eq!(only_one(&of("cycle").1, &source, "# in a cycle")["held_by"], "cycle");
    assert_eq!(only_one(&of("as_arrays").1, &source, "# arrays")["has_escaped"], true);
    let outside = of("outside").1;
    assert_eq!(only_one(&outside, &source, "# the loop")["held_by"], "outside-torch");
    assert_eq!((outside[0]["per_step"]["redundant_bytes"].as_f64().unwrap() / MIB).round(), 16.0);

    let search = only_one(&of("search").1, &source, "batch = ");
    assert_eq!((&search["survived"], &search["failures"]), (&json!(true), &json!(2)));
    let refused = only_one(&of("refused").1, &source, "# too much");
    assert_eq!(
        (&refused["survived"], &refused["requested_bytes"]),
        (&json!(false), &json!(1u64 << 47))
    );
    assert_eq!(kinds(&refused["held"]), [2, 2, 4, 3, 1]);
}

#[test]
fn a_gpu_s_refusal_and_growing_pinned_memory_are_found() {
    let (sandbox, source) = Sandbox::with_program("memory.py");
    let stand_in = in_repository("tests/stand-in/run");
    let line =
        format!("{} torch dltop record -o t.dltrace -- python memory.py gpu", stand_in.display());
    Ran::of(sandbox.command(&line).env("DLTOP_TEST_PYTHON", &*PYTHON)).exits(0);
    let report = sandbox.report("t.dltrace");
    let gpu = scenario(&sandbox, &report, "gpu").1;
    let refused = only_one(&gpu[..1], &source, "# too much for the GPU");
    assert_eq!((&refused["device"], kinds(&refused["held"])), (&json!("cuda:0"), [4, 4, 0, 4, 0]));
    only_one(&gpu[1..], &source, "# pinned");
}

#[test]
fn tensors_from_before_attaching_have_their_kinds_each_time() {
    let (sandbox, _) = Sandbox::with_program("memory.py");
    let log = File::create(sandbox.path("training.log")).unwrap();
    let job = Running(sandbox.command("python memory.py job").stdout(log).spawn().unwrap());
    sandbox.logs("step 2");
    for _ in 0..2 {
        sandbox.run(&format!("dltop attach {} --steps 4 -o t.dltrace", job.0.id())).exits(0);
        let memory = &sandbox.report("t.dltrace")["memory"];
        assert_eq!(kinds(list(&memory["steps"]).last().unwrap()), [2, 2, 4, 3, 10], "{memory:#}");
        let earlier = list(&memory["lines"]).iter().find(|it| it["provenance"] == "earlier");
        let [parameters, _, state, _, other] = kinds(earlier.unwrap());
        assert!((parameters, state) == (2, 4) && other >= 9, "{memory:#}");
    }
}

#[test]
fn a_killed_run_has_its_last_picture_and_no_verdict_on_who_killed_it() {
    let (sandbox, _) = Sandbox::with_program("memory.py");
    sandbox.run("dltop record -o t.dltrace -- python memory.py killed");
    assert_eq!(kinds(&sandbox.report("t.dltrace")["memory"]["last_seen"]), [2, 2, 4, 3, 1]);
    let report = sandbox.run("dltop report t.dltrace").prints("by line, last seen");
    report.prints("SIGKILL ended the command").omits("out-of-memory");
    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    terminal.after("5", &["Alive at the peak, in step", "activations", "loss = net(batch)"]);
    terminal.after("vv", &["module", "Sequential"]);
    terminal.after("v", &["Each process's memory", "outside torch"]);
}
