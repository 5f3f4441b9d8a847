//! The CUDA back end and the probe's GPU part, with `tests/stand-in` in place of a GPU.

use std::collections::BTreeSet;
use std::process::Command;

use dltop_examples::DEMOS;
use dltop_trace::{Cause, Heap, KernelKind, OpFlags, Record};
use serde_json::Value;

use crate::support::{PYTHON, Ran, Sandbox, in_repository, line_of, list};

fn on_stand_in(sandbox: &Sandbox, kind: &str, line: &str) -> Command {
    let mut command = sandbox
        .command(&format!("{} {kind} {line}", in_repository("tests/stand-in/run").display()));
    command.env("DLTOP_TEST_PYTHON", &*PYTHON);
    command
}

fn records(sandbox: &Sandbox, trace: &str) -> Vec<Record> {
    crate::traces::records(&sandbox.path(trace)).into_iter().map(|(_, record)| record).collect()
}

fn figure(ran: Ran) -> f64 {
    ran.exits(0).out.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn every_demo_trains_as_it_does_on_the_cpu() {
    let sandbox = Sandbox::new();
    let others = ["elementwise --fixed", "batched-inverse --fixed", "warm-up --processes"];
    for demo in DEMOS.iter().map(|demo| demo.name).chain(others) {
        let train = format!("dltop demo {demo} --train --steps 3");
        let expected = figure(sandbox.run(&train));
        let mut on_gpu = on_stand_in(&sandbox, "runtime", &format!("{train} --device cuda"));
        let found = figure(Ran::of(on_gpu.env("STAND_IN_LOG", sandbox.path(demo))));
        assert!(
            (found - expected).abs() < 1e-4 * expected.abs().max(1.0),
            "{demo}: {found} != {expected}"
        );
        assert!(sandbox.read(demo).contains("launch "), "{demo} did not use the device");
    }
}

#[test]
fn a_recording_has_the_same_findings_and_gives_each_kernel_its_op() {
    let sandbox = Sandbox::new();
    let record = |device| {
        let line =
            format!("dltop record -o {device} -- dltop demo --train --steps 4 --device {device}");
        let mut command = on_stand_in(&sandbox, "runtime", &line);
        Ran::of(
            command
                .env("DLTOP_OPTIMIZE", "pool,plans,fusion")
                .env("STAND_IN_LOG", sandbox.path("log")),
        )
        .exits(0);
        let report = sandbox.report(device);
        let repeats = list(&report["findings"]).iter().filter(|it| it["rule"] == "repeated-op");
        (
            repeats.map(|it| it["sites"].clone()).collect::<Vec<_>>(),
            report["totals"]["redundant_ops"].clone(),
        )
    };
    let (expected, found) = (record("cpu"), record("cuda"));
    assert!(!expected.0.is_empty());
    assert_eq!(found, expected);

    let (mut ops, mut kernels, mut waits) = (BTreeSet::new(), 0, 0);
    for record in records(&sandbox, "cuda") {
        match record {
            Record::Op(op) => _ = ops.insert(op.id.0),
            Record::DeviceWait(_) => waits += 1,
            Record::Kernel(kernel) => {
                let has_op = kernel.op.is_some_and(|op| ops.contains(&op.0));
                assert!(has_op || kernel.kind == KernelKind::Copy, "{kernel:?}");
                kernels += 1;
            }
            _ => {}
        }
    }
    sandbox
        .run("dltop report cuda")
        .exits(0)
        .prints("\nsgemm ")
        .prints("\ncuStreamSynchronize ")
        .prints("\nGPU 0: utilisation")
        .omits("GPU busy");
    let log = sandbox.read("log");
    let queued = log.lines().filter(|line| {
        ["launch", "sgemm", "upload", "download"].iter().any(|it| line.starts_with(it))
    });
    assert!(
        (kernels..=kernels + 1).contains(&queued.count()),
        "only the last look for faults goes untold"
    );
    assert!(waits > 0 && waits * 50 < kernels, "{waits} waits for {kernels} kernels");
}

#[test]
fn a_missing_gpu_is_one_line() {
    let sandbox = Sandbox::new();
    for line in ["dltop demo --device cuda --train", "dltop demo --device cuda"] {
        // A machine that has a driver hides its GPUs.
        Ran::of(sandbox.command(line).env("CUDA_VISIBLE_DEVICES", "")).refuses("NVIDIA driver");
        Ran::of(on_stand_in(&sandbox, "runtime", line).env("STAND_IN_GPU", "none"))
            .refuses("sees no GPU");
    }
    assert!(sandbox.run("dltop demo --device tpu").exits(2).err.contains("cpu, cuda"));
}

#[test]
fn a_nan_on_the_gpu_is_traced_to_the_same_line() {
    let sandbox = Sandbox::new();
    let origin = |device| {
        let line = format!(
            "dltop report --format json --watch nan -- dltop demo nan --train --steps 9 --device {device}"
        );
        let report = Ran::of(&mut on_stand_in(&sandbox, "runtime", &line)).exits(0).json();
        findings(&report, "nan-origin")
    };
    assert_eq!(origin("cuda"), origin("cpu"));
    assert_eq!(origin("cpu").len(), 1);
}

/// The first line of each finding of a rule, in their order.
fn findings(report: &Value, rule: &str) -> Vec<usize> {
    let of_rule = list(&report["findings"]).iter().filter(|finding| finding["rule"] == rule);
    of_rule.map(|finding| finding["sites"][0]["line"].as_u64().unwrap() as usize).collect()
}

/// Records a case of `gpu.py` on a stand-in of the kind `gpu`.
fn watch_torch(case: &str, options: &str, gpu: &str) -> (Sandbox, String, Value) {
    watch_parts(case, options, gpu, "")
}

/// The same with these `parts` of the probe. The program's output is left in the file `out`.
fn watch_parts(case: &str, options: &str, gpu: &str, parts: &str) -> (Sandbox, String, Value) {
    let (sandbox, source) = Sandbox::with_program("gpu.py");
    let line = format!("dltop record -o trace{options} -- python gpu.py {case} --stand-in");
    let mut command = on_stand_in(&sandbox, "torch", &line);
    command
        .env("DLTOP_GPU", parts)
        .env("STAND_IN_GPU", gpu)
        .env("STAND_IN_LOG", sandbox.path("log"));
    let ran = Ran::of(&mut command).exits(0);
    assert!(!ran.err.contains("dltop: recording stopped"), "{}", ran.err);
    std::fs::write(sandbox.path("out"), &ran.out).unwrap();
    let report = sandbox.report("trace");
    assert_eq!(report["complete"], true);
    (sandbox, source, report)
}

#[test]
fn pytorch_is_timed_on_its_device_and_its_findings_rank_by_that() {
    let (sandbox, source, report) = watch_torch("train", "", "");
    let expected =
        ["on the device", "to launch"].map(|mark| line_of(&source, &format!("# costly {mark}")));
    assert_eq!(findings(&report, "repeated-op"), expected, "{report}");
    assert!(!report["blind_spots"].to_string().contains("stood down"), "{}", report["blind_spots"]);

    let records = records(&sandbox, "trace");
    let ops =
        || records.iter().filter_map(|it| if let Record::Op(op) = it { Some(op) } else { None });
    assert!(ops().any(|op| op.flags.contains(OpFlags::CONFIRMED)));
    // The stand-in fills a copy's target with NaN until the copy is known to be done.
    let losses = records.iter().filter(|it| matches!(it, Record::Loss(it) if it.value.is_finite()));
    let weight =
        records.iter().find_map(|it| if let Record::Parameter(it) = it { it.weight } else { None });
    assert!(
        losses.count() == 6 && weight.is_some_and(|it| it.rms.is_finite() && it.rms != 1.0),
        "{weight:?}"
    );
    let timed = |backward: bool| {
        let kernels =
            records.iter().filter_map(|it| if let Record::Kernel(it) = it { it.op } else { None });
        kernels
            .filter(|&id| ops().any(|op| op.id == id && op.forward.is_some() == backward))
            .count()
    };
    assert!(timed(false) > 200 && timed(true) > 50, "{} and {}", timed(false), timed(true));
    // The large tensors come from the system at first, and then from torch's pool.
    let large = records.iter().filter_map(|it| match it {
        Record::Alloc(alloc) if alloc.bytes == 4 << 23 => Some(alloc.from),
        _ => None,
    });
    let large: Vec<_> = large.collect();
    assert_eq!((large.len(), large[0], large[24]), (25, Heap::System, Heap::Pool));
    assert_eq!(named(&report["device_waits"], "cudaStreamSynchronize")["calls"], 6);
    assert!(!sandbox.read("log").contains("cupti"), "CUPTI is used unasked");
}

fn named<'a>(all: &'a Value, part: &str) -> &'a Value {
    let found = list(all).iter().find(|it| it["name"].as_str().unwrap().contains(part));
    found.unwrap_or_else(|| panic!("no {part} in {all}"))
}

#[test]
fn what_the_device_hides_costs_nothing_and_every_wait_is_seen() {
    let (sandbox, source, report) = watch_torch("hidden", "", "throttled");
    let device = &report["processes"][0]["device"];
    assert_eq!([&device["source"], &device["bound"]], ["events", "device"], "{report}");
    assert!(device["measured"]["busy_ns"].is_null() && device["measured"]["idle_ns"].is_null());
    let lines = |marks: &[&str]| BTreeSet::from_iter(marks.iter().map(|it| line_of(&source, it)));
    let found = |rule| BTreeSet::from_iter(findings(&report, rule));
    assert_eq!(found("host-sync"), lines(&["# a blocking upload", "# a download"]), "{report}");
    assert_eq!(found("step-invariant"), lines(&["# the same in every step"]));
    assert_eq!(findings(&report, "memory-growth"), [line_of(&source, "# pinned and kept")]);
    let input = list(&report["findings"]).iter().find(|it| it["rule"] == "input-wait").unwrap();
    let [paid, host] = ["paid_ns", "host_ns"].map(|it| input["per_step"][it].as_u64().unwrap());
    assert!(paid * 3 < host, "{input}");

    let gpu = &device["gpus"][0];
    assert_eq!(gpu["throttled_by"][0], "power", "{gpu}");
    assert_eq!(gpu["memory_total_bytes"], 16_u64 << 30);
    let [used, all] =
        ["allocated", "reserved"].map(|it| gpu[format!("peak_{it}_bytes")].as_u64().unwrap());
    assert!(4 << 26 < used && used < all, "{gpu}");
    let ran = sandbox.run("dltop report trace").exits(0);
    assert!(ran.out.replace("\n  ", " ").contains("GPU 0 is throttled"), "{}", ran.out);
    ran.prints("verdict: the GPU limits this run")
        .prints("\naten::cos_ ")
        .prints("too short to time")
        .prints("GPU wait")
        .omits("GPU busy");
    sandbox.write("report.json", report.to_string());
    let mut validate = sandbox.command("python -m jsonschema -i report.json");
    Ran::of(validate.arg(in_repository("docs/report.schema.json"))).exits(0);
}

#[test]
fn cupti_gives_every_kernel_its_line_and_makes_way_for_torchs_profiler() {
    let (sandbox, source, report) = watch_parts("traced", "", "", "all");
    assert_eq!(sandbox.read("out"), "1\n");
    assert!(report["blind_spots"].to_string().contains("own profiler has taken CUPTI"), "{report}");
    for (name, kind, calls) in
        [("triton_poi", "compute", 6), ("nccl", "communication", 6), ("sin_kernel", "compute", 6)]
    {
        let kernel = named(&report["kernels"], name);
        assert_eq!(
            (&kernel["kind"], &kernel["calls"], &kernel["unplaced"]),
            (&kind.into(), &calls.into(), &0.into()),
            "{kernel}"
        );
    }
    assert_eq!(named(&report["kernels"], "triton_poi")["duration_ns"], 600_000_000);
    let device = &report["processes"][0]["device"];
    assert_eq!([&device["source"], &device["bound"]], ["traced", "device"], "{report}");
    assert_eq!(device["steps"][2]["exposed_communication_ns"], 30_000_000, "{device}");

    sandbox.run("dltop export --format folded -o stacks trace").exits(0);
    let stacks = sandbox.read("stacks");
    for (mark, rest) in [
        ("# as Triton launches", "(outside ops);triton_poi_fused_all_reduce_0 600000000"),
        ("# a replay", "(graph replay);vectorized_elementwise_kernel"),
    ] {
        assert!(stacks.contains(&format!("gpu.py:{});{rest}", line_of(&source, mark))), "{stacks}");
    }
    sandbox.run("dltop export --format folded-host -o host trace").exits(0);
    assert!(sandbox.read("host").contains(";GPU wait "));
}

#[test]
fn steps_whose_kernels_were_lost_are_not_called_idle() {
    let (_, _, report) = watch_parts("traced", "", "dropping", "all");
    assert!(report["blind_spots"].to_string().contains("CUPTI lost some kernels"), "{report}");
    for step in list(&report["processes"][0]["device"]["steps"]) {
        assert!(step["busy_ns"].as_u64() > Some(130_000_000), "{step}");
    }
}

#[test]
fn a_driver_that_fails_the_probe_leaves_launch_times_and_lineage_and_is_named() {
    let (_, _, report) = watch_parts("train", "", "nsight,broken", "all");
    assert_eq!(findings(&report, "repeated-op").len(), 2);
    let spots = report["blind_spots"].to_string();
    assert!(spots.contains("stood down: another tool, such as Nsight"), "{spots}");
    assert!(spots.contains("stood down: NVML"), "{spots}");
    assert!(spots.contains("stood down: cuEventElapsedTime"), "{spots}");
    assert!(spots.contains("stood down: two copies of one tensor differ"), "{spots}");
}

#[test]
fn a_stream_that_never_ends_holds_the_program_up_only_once() {
    let (_, _, report) = watch_torch("train", "", "stuck");
    assert!(report["blind_spots"].to_string().contains("a stream was busy for over"), "{report}");
}

#[test]
fn unseen_writes_and_graphs_give_no_false_finding_and_a_capture_is_left_alone() {
    let (sandbox, _, report) = watch_torch("unseen", "", "");
    assert_eq!(list(&report["findings"]).len(), 0, "{report}");
    assert!(report["blind_spots"].to_string().contains("CUDA graphs"), "{report}");
    let is_refuted =
        |it: &Record| matches!(it, Record::Op(op) if op.flags.contains(OpFlags::REFUTED));
    assert!(records(&sandbox, "trace").iter().any(is_refuted));
}

#[test]
fn a_nan_in_pytorch_is_read_from_the_device() {
    let (_, source, report) = watch_torch("nan", " --watch nan", "");
    assert_eq!(
        findings(&report, "nan-origin"),
        [line_of(&source, "# the first sight")],
        "{report}"
    );
}

#[test]
fn a_wait_for_the_device_stops_no_other_thread_and_no_result_is_read_early() {
    let (sandbox, _, report) = watch_torch("waits", " --watch nan", "");
    let spots = report["blind_spots"].to_string();
    assert!(!spots.contains("stood down") && !spots.contains("busy with other work"), "{spots}");
    assert!(spots.contains("over 256 MiB"), "{spots}");
    let has_nan = |it: &Record| matches!(it, Record::OpStatistics(it) if it.nan != Cause::Absent);
    assert!(!records(&sandbox, "trace").iter().any(has_nan), "{report}");
}

#[test]
fn uploads_are_checked_only_when_due_and_autograds_thread_counts_as_overhead() {
    let (sandbox, _, _) = watch_torch("upload", "", "");
    // Up to eight steps are due. Each has two uploads, which are copied back twice.
    let copies = sandbox.read("log").lines().filter(|line| *line == "copy 4000").count();
    assert!((8..=33).contains(&copies), "{copies} copies");
    let overheads = records(&sandbox, "trace").into_iter().filter_map(|it| match it {
        Record::StepEnd(end) => Some(end.overhead_ns),
        _ => None,
    });
    // No op is recorded and timed in less than half a microsecond.
    let overheads: Vec<_> = overheads.collect();
    assert!(overheads.iter().rev().take(2).all(|&ns| ns > 2000 * 500), "{overheads:?}");
}

#[test]
fn the_doctor_tries_both_gpu_paths_and_says_that_they_are_unproven() {
    let sandbox = Sandbox::new();
    Ran::of(&mut on_stand_in(&sandbox, "runtime", "dltop doctor true"))
        .exits(0)
        .prints("ok  cuda    the runtime computes on Stand-in for a GPU")
        .prints("have not run on hardware");
    Ran::of(
        on_stand_in(&sandbox, "torch", "dltop doctor python")
            .env("DLTOP_GPU", "times,reads,device"),
    )
    .exits(0)
    .prints("ok  memory")
    .prints("no  gpu     Stand-in for a GPU. GPU memory is not counted.")
    .prints("no  cuda    the runtime is on the CPU only: the NVIDIA driver sees no GPU")
    .omits("launch");
}
