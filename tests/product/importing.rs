//! Other tools' traces: real ones from torch.profiler, and made-up ones from GPUs.

use std::fs::{self, File};

use dltop_trace::format::{self, FILE_HEADER, Piece};
use serde_json::{Value, json};

use crate::support::{Ran, Sandbox, in_repository, line_of, list};

/// Four steps of 1,000 µs. In each, a rank computes for `work` µs on two streams that overlap, and
/// communicates from 50 µs before the end of that until the 800th.
pub fn gpu_rank(rank: u32, work: u64) -> String {
    let mut events = Vec::new();
    for step in 0..4 {
        let mut span = |category,
                        name: &str,
                        (pid, tid): (u32, u32),
                        start: u64,
                        dur: u64,
                        launch: u64| {
            let (ts, args) =
                (5000 + step * 1000 + start, json!({"correlation": step * 10 + launch}));
            events.push(json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}));
        };
        span("user_annotation", &format!("ProfilerStep#{}", step + 10), (9, 9), 0, 1000, 0);
        span("python_function", "/home/alice/train.py(3): main", (9, 9), 1, 990, 0);
        span("cpu_op", "aten::mm", (9, 9), 10, 50, 0);
        (1..4).for_each(|launch| {
            span("cuda_runtime", "cudaLaunchKernel", (9, 9), 10 * launch + 5, 5, launch);
        });
        span("cuda_runtime", "cudaStreamSynchronize", (9, 9), 700, 110, 4);
        span("kernel", "gemm", (0, 7), 100, work, 1);
        span("kernel", "relu", (0, 8), 120, 30, 2);
        span("kernel", "ncclDevKernel_AllReduce", (0, 9), 50 + work, 750 - work, 3);
    }
    json!({"traceEvents": events, "host_name": "node7", "distributedInfo": {"rank": rank}})
        .to_string()
}

fn rules(report: &Value) -> Vec<&str> {
    list(&report["findings"]).iter().map(|finding| finding["rule"].as_str().unwrap()).collect()
}

#[test]
fn real_profiles_give_the_findings_that_they_can_support_and_no_others() {
    let (sandbox, source) = Sandbox::with_program("profiled.py");
    let linears: u64 = sandbox.run("python profiled.py").exits(0).out.trim().parse().unwrap();
    let [kineto, nodes, joined] =
        ["wasteful.pt.json", "wasteful.et.json", "wasteful.et.json wasteful.pt.json"]
            .map(|it| sandbox.report(it));
    for report in [&kineto, &nodes, &joined] {
        let linear = list(&report["ops"]).iter().find(|op| op["name"] == "aten::linear").unwrap();
        assert_eq!(
            json!([linear["calls"], report["steps"], report["complete"]]),
            json!([linears, 8, true])
        );
        assert_eq!(list(&report["processes"]).len(), 1);
    }
    assert_eq!((rules(&kineto), &kineto["totals"]["redundant_ops"]), (vec![], &Value::Null));
    sandbox.run("dltop check wasteful.pt.json").exits(3).prints("which tensors are equal");
    sandbox.run("dltop report wasteful.pt.json").exits(0).omits("nothing worth hoisting");
    for report in [&nodes, &joined] {
        assert_eq!(
            (rules(report), &report["totals"]["redundant_ops"]),
            (vec!["repeated-op"], &32.into())
        );
    }
    assert_eq!(joined["totals"]["ops"], kineto["totals"]["ops"]);
    let finding = &joined["findings"][0];
    // Older profilers give only the first line of each function.
    let has_call_lines = sandbox.read("wasteful.pt.json").contains("CallFrom");
    let mark = if has_call_lines { "# waste" } else { "def wasteful" };
    assert_eq!(finding["user_site"]["line"], line_of(&source, mark));
    assert!(finding["share"].as_f64() > Some(0.0));
    sandbox
        .run("dltop report wasteful.et.json")
        .exits(0)
        .prints("`linear`")
        .prints("outside torch's dispatcher");

    for input in ["look_alikes.et.json", "look_alikes.et.json look_alikes.pt.json"] {
        assert_eq!(sandbox.report(input)["findings"], json!([]), "{input}");
    }
    // One process wrote these two, at different times.
    assert_eq!(list(&sandbox.report("look_alikes.et.json wasteful.pt.json")["processes"]).len(), 2);

    assert_eq!(rules(&sandbox.report("invariant.et.json")), ["step-invariant"]);

    let starved = sandbox.report("starved.pt.json");
    let mut found = rules(&starved);
    found.sort_unstable();
    assert_eq!(found, ["input-wait", "memory-growth"]);
    sandbox.run("dltop check --deny input-wait starved.pt.json").exits(1);
    for (budget, why) in [
        ("--max-wasted-share 0.9", "has no times"),
        ("--deny memory-growth", "does not show all tensor memory"),
        ("--deny host-sync", "cannot rule out host-sync"),
    ] {
        sandbox.run(&format!("dltop check {budget} wasteful.et.json")).exits(3).prints(why);
    }
    sandbox
        .run("dltop diff wasteful.pt.json wasteful.et.json")
        .prints("new run does not record times");

    let mut sorted: Value = serde_json::from_str(&sandbox.read("invariant.et.json")).unwrap();
    sorted.sort_all_objects();
    sandbox.write("sorted.json", format!("{sorted:#}"));
    assert_eq!(rules(&sandbox.report("sorted.json")), ["step-invariant"]);
}

#[test]
fn a_gpus_time_counts_overlaps_once() {
    let sandbox = Sandbox::new();
    sandbox.write("gpu.json", gpu_rank(0, 400));
    let report = sandbox.report("gpu.json");
    assert_eq!(
        json!([report["totals"]["gpu_kernels"], report["totals"]["gpu_kernel_ns"]]),
        json!([12, 3_120_000])
    );
    let step = json!({
        "duration_ns": 1_000_000, "busy_ns": 700_000, "idle_ns": 300_000, "communication_ns": 350_000,
        "exposed_communication_ns": 300_000, "waits": 1, "wait_ns": 110_000, "step": 12, "steps": 1,
        "forward_ns": 400_000, "backward_ns": 0, "optimizer_ns": 0, "queued_ns": 780_000,
        "starved_ns": 220_000, "starved_for_input_ns": 0,
    });
    assert_eq!(report["processes"][0]["device"]["steps"][2], step);
    assert_eq!(
        report["kernels"][0],
        json!({"name": "gemm", "kind": "compute", "calls": 4, "duration_ns": 1_600_000, "too_short": 0, "unplaced": 0})
    );
    for format in ["text", "markdown"] {
        let ran = sandbox.run(&format!("dltop report --format {format} gpu.json")).exits(0);
        ran.prints("GPU busy 70%, idle 30%; communication 35%")
            .prints("gemm")
            .prints("cudaStreamSynchronize");
    }
    let piped = Ran::of(
        sandbox
            .command("dltop report --format json -")
            .stdin(File::open(sandbox.path("gpu.json")).unwrap()),
    );
    assert_eq!(piped.exits(0).json()["kernels"], report["kernels"]);
}

#[test]
fn a_folder_of_256_ranks_names_the_slowest_and_the_one_that_is_missing() {
    let sandbox = Sandbox::new();
    for rank in 0..256 {
        let work = if rank == 201 { 600 } else { 300 + u64::from(rank % 5) };
        sandbox.write(
            &format!("job/rank{rank}.json"),
            if rank == 17 { String::new() } else { gpu_rank(rank, work) },
        );
    }
    sandbox.write("job/config.json", r#"{"learning_rate": 0.1}"#);
    sandbox.write("job/train.log", "step 1\n");
    let report = sandbox.report("job");
    let slowest = json!({
        "rank": 201, "ranks": 255, "own_ns": 900_000, "median_own_ns": 602_000, "steps": 3,
        "slowest_in_steps": 3, "sees_communication": true,
    });
    assert_eq!(report["slowest_rank"], slowest);
    assert_eq!(report["flaws"], json!(["rank17.json was left out: the file is empty"]));
    sandbox.run("dltop report job").exits(0).prints("slowest of 255 ranks: rank 201");
}

#[test]
fn a_folder_of_native_ranks_names_those_that_were_killed() {
    let sandbox = Sandbox::new();
    let trace = fs::read(in_repository("traces/decoder.dltrace")).unwrap();
    sandbox.write("job/0.dltrace", "an earlier run");
    let earlier = File::options().write(true).open(sandbox.path("job/0.dltrace")).unwrap();
    earlier.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    sandbox.write("job/0.dltrace.partial", &trace[..trace.len() - 9]);
    sandbox.write("job/1.dltrace", "");
    let report = sandbox.report("job");
    let flaws = ["1.dltrace was left out: the file is empty", "the trace is cut short"];
    assert_eq!((&report["flaws"], list(&report["processes"]).len()), (&json!(flaws), 1));
}

#[test]
fn machines_that_share_a_pid_share_their_findings() {
    let sandbox = Sandbox::new();
    let (one, mut other) = (in_repository("traces/decoder.dltrace"), FILE_HEADER.to_vec());
    let mut scanner = format::open(&one).unwrap();
    while let Some(Piece::Chunk(mut chunk)) = scanner.next_piece().unwrap() {
        chunk.header.stream.0 /= 2;
        chunk.write_to(&mut other).unwrap();
    }
    sandbox.write("job/a.dltrace", fs::read(one).unwrap());
    sandbox.write("job/b.dltrace", other);
    let (alone, both) = (sandbox.report("job/a.dltrace"), sandbox.report("job"));
    assert_eq!((list(&both["processes"]).len(), rules(&both)), (2, rules(&alone)));
}

/// The idle shares are Holistic Trace Analysis's, as `benches/run hta` prints them.
#[test]
fn real_gpu_traces_are_divided_as_by_hta() {
    let folder = in_repository("../shared/traces");
    if !folder.exists() {
        return eprintln!("skipped: there is no {}", folder.display());
    }
    let sandbox = Sandbox::new();
    sandbox.write("dltop.toml", "warm-up-steps = 0");
    for (name, bound, idle) in [
        ("2022-a100-nccl", "device", 0.164),
        ("h100-bert", "launch", 0.935),
        ("b200-nccl", "launch", 0.872),
    ] {
        let report = sandbox.report(&format!("{}/kineto-{name}.json.gz", folder.display()));
        let device = &report["processes"][0]["device"];
        let [idle_ns, whole_ns] =
            ["idle_ns", "duration_ns"].map(|it| device["measured"][it].as_f64().unwrap());
        assert!((idle_ns / whole_ns - idle).abs() < 0.02, "{name}: {}", device["measured"]);
        assert_eq!(device["bound"], bound, "{name}");
    }
}
