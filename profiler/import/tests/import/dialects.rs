//! What counts as an op, a kernel or a step for each producer.

use dltop_trace::{Heap, KernelKind, Phase, Record, StepCause};
use serde_json::{Value, json};

use crate::support::{Read, read};

fn span(
    category: &str,
    name: &str,
    (pid, tid): (u32, u32),
    (ts, dur): (u64, u64),
    args: Value,
) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args})
}

fn process(pid: u32, name: &str) -> Value {
    json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
}

fn of(events: Value) -> Read {
    read(json!({ "traceEvents": events }).to_string()).unwrap()
}

fn steps(read: &Read) -> usize {
    read.records.iter().filter(|record| matches!(record, Record::StepEnd(_))).count()
}

/// Each kernel's kind, and the name of the op that launched it.
fn launches(read: &Read) -> Vec<(KernelKind, Option<&str>)> {
    let mut ops = std::collections::HashMap::new();
    let mut launches = Vec::new();
    for record in &read.records {
        match record {
            Record::Op(op) => _ = ops.insert(op.id, read.names[&op.name].as_str()),
            Record::Kernel(kernel) => launches.push((kernel.kind, kernel.op.map(|op| ops[&op]))),
            _ => {}
        }
    }
    launches
}

#[test]
fn kineto_ties_kernels_to_top_level_ops_under_old_and_new_names() {
    for [op, runtime, kernel, copy] in [
        ["cpu_op", "cuda_runtime", "kernel", "gpu_memcpy"],
        ["Operator", "Runtime", "Kernel", "Memcpy"],
    ] {
        let host = |category, name, time, args| span(category, name, (9, 9), time, args);
        let device = |category, name, time, correlation: u32| {
            span(category, name, (0, 7), time, json!({"correlation": correlation, "device": 0}))
        };
        let read = of(json!([
            device(kernel, "lost its times", (0, 0), 8),
            device(kernel, "gemm", (130, 50), 1),
            // Its clock is ahead of the host's.
            device(kernel, "ncclKernel_AllReduce", (205, 9), 2),
            device(copy, "Memcpy HtoD", (400, 9), 3),
            host(op, "aten::addmm", (110, 30), json!({"External id": 2})),
            host(op, "aten::linear", (100, 50), json!({"External id": 1, "Sequence number": 4})),
            host(runtime, "cudaLaunchKernel", (120, 5), json!({"correlation": 1})),
            host(op, "AddmmBackward0", (200, 40), json!({"External id": 3, "Sequence number": 5})),
            host(op, "aten::mm", (202, 30), json!({"External id": 4})),
            host(runtime, "cudaLaunchKernel", (210, 5), json!({"correlation": 2})),
            host(runtime, "cudaGraphLaunch", (300, 5), json!({"correlation": 3})),
            span("gpu_user_annotation", "covers", (0, 7), (130, 300), json!({})),
        ]));
        assert_eq!(read.op_names(), ["aten::addmm", "aten::linear", "aten::mm", "AddmmBackward0"]);
        let expected = [
            (KernelKind::Compute, None),
            (KernelKind::Compute, Some("aten::linear")),
            (KernelKind::Communication, Some("aten::mm")),
            (KernelKind::Copy, None),
        ];
        assert_eq!(launches(&read), expected);
        let ops: Vec<_> = read
            .records
            .iter()
            .filter_map(|it| if let Record::Op(op) = it { Some(op) } else { None })
            .collect();
        assert_eq!(
            (ops[0].start.0, ops[1].phase, ops[1].forward),
            (0, Phase::Backward, Some(ops[0].id))
        );
    }
}

/// The name and the phase of each top-level op, and a `|` for each whole step that ends.
fn course(read: &Read) -> String {
    let word = |record: &Record| match record {
        Record::Op(op) if op.phase == Phase::Backward => Some(format!("<{}", read.names[&op.name])),
        Record::Op(op) => Some(read.names[&op.name].clone()),
        Record::StepEnd(end) if end.cause != StepCause::Abandoned => Some("|".to_owned()),
        _ => None,
    };
    read.records.iter().filter_map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_program_s_own_ranges_end_no_step_and_start_no_backward_pass() {
    let range = |name, time| span("user_annotation", name, (9, 9), time, json!({}));
    let op = |name, time| span("cpu_op", name, (9, 9), time, json!({}));
    let read = of(json!([
        range("ProfilerStep#3", (1, 99)),
        range("epoch", (5, 990)),
        range("ForwardBackward", (10, 80)),
        op("aten::mm", (20, 10)),
        op("MmBackward0", (40, 20)),
        op("aten::bmm", (45, 10)),
        range("ProfilerStep#4", (100, 100)),
        op("aten::exp", (120, 10)),
    ]));
    assert_eq!(course(&read), "aten::mm <aten::bmm | aten::exp |");
}

#[test]
fn an_execution_trace_s_steps_stay_apart_though_a_range_nests_them() {
    let none = json!({"values": [], "shapes": [], "types": []});
    let node = |(id, name, parent): (u64, &str, u64)| {
        let schema = if name.starts_with("aten") { "aten::f() -> ()" } else { "" };
        let attrs = json!([{"name": "op_schema", "value": schema}]);
        json!({"id": id, "name": name, "ctrl_deps": parent, "inputs": none, "outputs": none, "attrs": attrs})
    };
    // As torch 2.16 writes it.
    let nodes = [
        (3, "ProfilerStep#1", 2),
        (4, "epoch", 3),
        (5, "aten::mm", 4),
        (6, "ProfilerStep#2", 3),
        (7, "aten::exp", 6),
        (8, "ProfilerStep#3", 3),
        (9, "epoch", 3),
        (10, "aten::sin", 9),
    ];
    let read = read(json!({"schema": "1.1.1", "nodes": nodes.map(node)}).to_string()).unwrap();
    assert_eq!(course(&read), "aten::mm | aten::exp | aten::sin |");
}

#[test]
fn a_plain_trace_s_steps_are_found_inside_other_spans() {
    let plain = |name, time| span("", name, (1, 1), time, json!({}));
    let read = of(json!([
        plain("main", (1, 100)),
        plain("load", (2, 5)),
        plain("read", (3, 2)),
        plain("epoch", (10, 60)),
        plain("step", (10, 20)),
        plain("mm", (10, 15)),
        plain("kernel", (12, 5)),
        plain("step", (40, 20)),
        plain("exp", (42, 5)),
    ]));
    assert_eq!(course(&read), "load mm | exp |");
    assert_eq!(read.ops.len(), 9);
}

#[test]
fn each_gpu_has_reserves_and_live_memory_of_its_own() {
    let take = |ts: u64, device: u64, live: u64, reserved_mib: u64| {
        let args = json!({
            "Addr": ts, "Bytes": 10, "Total Allocated": live, "Total Reserved": reserved_mib << 20,
            "Device Type": 1, "Device Id": device,
        });
        json!({"ph": "i", "name": "[memory]", "pid": 9, "tid": 9, "ts": ts, "args": args})
    };
    let op = span("cpu_op", "aten::mm", (9, 9), (1, 9), json!({}));
    let read = of(json!([
        op,
        take(2, 0, 110, 2),
        take(3, 1, 510, 8),
        take(4, 0, 120, 2),
        take(5, 1, 520, 9)
    ]));
    let (mut heaps, mut levels) = (Vec::new(), Vec::new());
    for record in &read.records {
        match record {
            Record::Alloc(alloc) => heaps.push(alloc.from),
            Record::Gauges(gauges) => levels.push(gauges.live_bytes),
            _ => {}
        }
    }
    assert_eq!(
        (heaps, levels),
        (vec![Heap::Pool, Heap::Pool, Heap::Pool, Heap::System], vec![100, 610])
    );
}

#[test]
fn onnx_runtime_counts_nodes_by_their_ops() {
    let event = |category, name, time, args| span(category, name, (1, 1), time, args);
    let read = of(json!([
        event("Session", "session_initialization", (1, 5), json!({})),
        event("Node", "conv1_fence_before", (11, 0), json!({"op_name": "Conv"})),
        event("Node", "conv1_kernel_time", (12, 4), json!({"op_name": "Conv"})),
        event("Kernel", "implicit_gemm", (13, 2), json!({"op_name": "Conv", "stream": "7"})),
        event("Session", "model_run", (10, 9), json!({})),
    ]));
    assert_eq!((read.op_names(), steps(&read), launches(&read).len()), (vec!["Conv"], 1, 1));
}

#[test]
fn xla_counts_the_hosts_events_but_not_its_python_frames() {
    let read = of(json!([
        process(1, "/host:CPU"),
        process(2, "/device:GPU:0"),
        span("", "train", (1, 1), (1, 90), json!({"step_num": "4"})),
        span("", "$train.py:3 loss", (1, 1), (5, 50), json!({})),
        span("", "fusion", (1, 1), (10, 5), json!({"correlation_id": "6"})),
        span(
            "",
            "fusion_kernel",
            (2, 13),
            (20, 5),
            json!({"kernel_details": "regs:16", "correlation_id": "6"})
        ),
        span("", "jit_loss", (2, 99), (20, 5), json!({})),
        {},
    ]));
    assert_eq!((read.op_names(), steps(&read)), (vec!["fusion", "train"], 1));
    assert_eq!(launches(&read), [(KernelKind::Compute, Some("fusion"))]);
}

#[test]
fn pairs_count_once_and_only_if_they_are_closed() {
    let mark = |phase, name, ts| json!({"ph": phase, "cat": "operator", "name": name, "pid": 0, "tid": u64::MAX, "ts": ts});
    let marks = [
        mark("B", "Conv", 1),
        mark("b", "Conv", 1),
        mark("e", "Conv", 4),
        mark("E", "", 4),
        mark("B", "open", 9),
    ];
    let other = span("api", "MXNDArrayFree", (5, 5), (20, 1), json!({}));
    let plain = of(marks.iter().chain([&other]).cloned().collect());
    assert_eq!(plain.ops, [("Conv".to_owned(), 3000), ("MXNDArrayFree".to_owned(), 1000)]);
    let mxnet = of(marks.into_iter().chain([other, process(0, "cpu/0")]).collect());
    assert_eq!(mxnet.op_names(), ["Conv"]);
}

#[test]
fn a_tensor_whose_id_has_been_elsewhere_is_a_new_one() {
    let repeats = |calls: &[[[u64; 2]; 2]]| {
        let tensor = |[id, storage]: [u64; 2]| json!({"values": [[id, storage, 0, 9, 4, "cpu"]], "shapes": [[9]], "types": ["Tensor(float)"]});
        let node = |(&[input, output], id): (&[[u64; 2]; 2], u64)| {
            let schema = json!({"name": "op_schema", "value": "aten::exp(Tensor self) -> Tensor"});
            let attrs = json!([{"name": "rf_id", "value": id}, schema]);
            json!({"id": id, "name": "aten::exp", "ctrl_deps": 1, "inputs": tensor(input), "outputs": tensor(output), "attrs": attrs})
        };
        let nodes: Vec<_> = calls.iter().zip(10..).map(node).collect();
        let records = read(json!({"schema": "1.1.1", "nodes": nodes}).to_string()).unwrap().records;
        records.iter().filter(|record| matches!(record, Record::Op(op) if op.repeats())).count()
    };
    assert_eq!(repeats(&[[[5, 6], [7, 8]], [[9, 3], [7, 8]], [[5, 6], [7, 4]]]), 1);
    assert_eq!(repeats(&[[[5, 6], [7, 8]], [[7, 6], [5, 2]], [[5, 6], [7, 4]]]), 0);
}

#[test]
fn a_pageable_upload_waits_and_an_unknown_device_is_named() {
    let on_stream = |correlation: u32| json!({"correlation": correlation, "stream": 7});
    let read = of(json!([
        span("cpu_op", "aten::copy_", (1, 1), (10, 100), json!({"External id": 1})),
        span("cuda_runtime", "cudaMemcpyAsync", (1, 1), (12, 90), json!({"correlation": 1})),
        span("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", (0, 7), (80, 20), on_stream(1)),
        span("cuda_sync", "Stream Sync", (0, 7), (101, 2), on_stream(2)),
        span("mtia_ccp_events", "matmul", (9, 408), (30, 900), on_stream(3)),
    ]));
    let waits = read.records.iter().filter(|it| matches!(it, Record::DeviceWait(_)));
    assert_eq!(waits.count(), 1);
    let names_it = |it: &Record| matches!(it, Record::BlindSpot(it) if it.text.ends_with(": `mtia_ccp_events`."));
    assert!(read.records.iter().any(names_it));
}
