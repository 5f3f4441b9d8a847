//! The probe, in unmodified PyTorch programs.

use std::collections::{BTreeMap, BTreeSet};

use dltop_trace::Record;
use serde_json::Value;

use crate::support::{Ran, Sandbox, line_of, list};

/// Each finding's rule, its lines and its loop.
fn findings(report: &Value) -> BTreeSet<(String, Vec<usize>, Option<usize>)> {
    let line = |place: &Value| place["line"].as_u64().map(|line| line as usize);
    let describe = |finding: &Value| {
        let lines: BTreeSet<_> = list(&finding["sites"]).iter().filter_map(line).collect();
        (
            finding["rule"].as_str().unwrap().to_owned(),
            Vec::from_iter(lines),
            line(&finding["loop"]),
        )
    };
    list(&report["findings"])
        .iter()
        .filter(|finding| finding["deliberate"] == false)
        .map(describe)
        .collect()
}

fn repeats(report: &Value) -> BTreeSet<(String, Vec<usize>, Option<usize>)> {
    findings(report)
        .into_iter()
        .filter(|(rule, ..)| rule == "repeated-op" || rule == "step-invariant")
        .collect()
}

#[test]
fn both_rules_name_the_line_and_the_loop_and_the_mended_form_is_quiet() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let line = |mark| line_of(&source, mark);
    let report = sandbox.report("-- python decoder.py");
    let expected = [
        ("repeated-op".to_owned(), vec![line("# the keys")], Some(line("for _ in range(LENGTH)"))),
        (
            "step-invariant".to_owned(),
            vec![line("# the positions")],
            Some(line("for _ in range(STEPS)")),
        ),
    ];
    assert_eq!(findings(&report), expected.into());
    assert_eq!((&report["steps"], &report["complete"]), (&12.into(), &true.into()));
    assert!(report["findings"][0]["evidence"]["confirmed_steps"].as_u64() > Some(0));
    assert!(
        report["totals"]["allocations"].as_u64() > Some(0)
            && report["totals"]["cache_hits"].is_null()
    );
    sandbox.run("dltop check --max-redundant-ops 0 -- python decoder.py --fixed").exits(0);
}

#[test]
fn work_that_only_looks_repeated_is_left_alone() {
    let (sandbox, source) = Sandbox::with_program("look_alikes.py");
    let report = sandbox.report("-- python look_alikes.py");
    // The one true repeat shows that the rules were at work.
    let lines: Vec<_> = repeats(&report).into_iter().flat_map(|(_, lines, _)| lines).collect();
    assert_eq!(lines, [line_of(&source, "# truly repeated")]);
    assert!(list(&report["findings"]).iter().any(|finding| finding["deliberate"] == true));
}

#[test]
fn watching_changes_no_bit() {
    let (sandbox, _) = Sandbox::with_program("every_kind.py");
    sandbox.write("theirs/sitecustomize.py", "print('their sitecustomize ran')");
    let run =
        |line| Ran::of(sandbox.command(line).env("PYTHONPATH", sandbox.path("theirs"))).exits(0);
    let (plain, watched) =
        (run("python every_kind.py"), run("dltop record -o t.dltrace -- python every_kind.py"));
    assert_eq!(watched.prints("their sitecustomize ran").prints("digest").out, plain.out);
    let report = sandbox.report("t.dltrace");
    assert!(
        report["complete"] == true && report["totals"]["ops"].as_u64() > Some(1000),
        "{}",
        report["flaws"]
    );
    assert!(report["blind_spots"].to_string().contains("sparse"));
    assert!(!report["blind_spots"].to_string().contains("GPU"), "a meta tensor is on no device");
}

#[test]
fn import_hooks_the_collector_and_a_sudden_exit_work_as_they_do_unwatched() {
    let (sandbox, _) = Sandbox::with_program("undisturbed.py");
    let ran = sandbox.run("timeout 200 dltop record -o t.dltrace -- python undisturbed.py");
    ran.exits(0).prints("]) True\nTrue\n");
    let report = sandbox.report("t.dltrace");
    assert!(report["complete"] == true && report["totals"]["ops"].as_u64() > Some(5), "{report}");
    let spots = report["blind_spots"].to_string();
    assert!(spots.contains("workers were killed") && !spots.contains("sparse"), "{spots}");
}

#[test]
fn torchs_profiler_still_gets_the_arguments_of_inner_ops() {
    let (sandbox, _) = Sandbox::with_program("beside_the_profiler.py");
    let ran = sandbox.run("dltop record -o t.dltrace -- python beside_the_profiler.py");
    ran.exits(0).prints("'aten::as_strided': [4, 3]").prints("'aten::mm': [2, 3]");
}

#[test]
fn the_python_side_emits_events_from_any_thread_and_never_raises() {
    let (sandbox, _) = Sandbox::with_program("emits.py");
    sandbox.run("dltop record -o t.dltrace -- python emits.py").exits(0).prints("done");
    let (mut names, mut ranges) = (BTreeMap::new(), Vec::new());
    for (_, record) in crate::traces::records(&sandbox.path("t.dltrace")) {
        match record {
            Record::Name(name) => _ = names.insert(name.id, name.text),
            Record::Range(range) => ranges.push(range),
            _ => {}
        }
    }
    let ranges = ranges.iter().map(|it| (&*names[&it.name], it.thread.0, it.duration_ns));
    // Torch 2.4 puts a range of its own around a custom op.
    let ranges = ranges.filter(|(name, ..)| !name.starts_with("GeneratedBackwardFor_"));
    let expected =
        [("in an op", 0, 1000), ("in the collector", 0, 1000), ("on another thread", 1, 5_000_000)];
    assert_eq!(Vec::from_iter(ranges), expected);
    let report = sandbox.report("t.dltrace");
    assert!(
        report["complete"] == true && report["blind_spots"].to_string().contains("Python has said")
    );
}

#[test]
fn steps_and_workers_are_found_in_a_loop_over_epochs() {
    let (sandbox, source) = Sandbox::with_program("epochs.py");
    for method in ["fork", "spawn", "forkserver"] {
        let report = sandbox.report(&format!("-- python epochs.py {method}"));
        let roles: Vec<_> =
            list(&report["processes"]).iter().map(|process| &process["role"]).collect();
        assert_eq!(roles, ["main", "worker", "worker"]);
        assert_eq!((&report["steps"], &report["complete"]), (&8.into(), &true.into()), "{method}");
        let found = findings(&report).into_iter().filter(|(rule, ..)| rule != "input-wait");
        let lines: Vec<_> = found.flat_map(|(_, lines, _)| lines).collect();
        assert_eq!(lines, ["json.loads", "hann_window"].map(|mark| line_of(&source, mark)));
        let remedy = if method == "fork" {
            "if the parent never uses it"
        } else {
            "persistent_workers=True"
        };
        assert!(report["findings"].to_string().contains(remedy));
        assert!(!report.to_string().contains("has no source file"), "{method}");
    }
}

/// Checks a shape's steps, and that its findings are exactly the marked ones. Gives their advice.
#[track_caller]
fn advice_for(shape: &str, steps: u64) -> String {
    let (sandbox, source) = Sandbox::with_program("shapes.py");
    let report = sandbox.report(&format!("-- python shapes.py {shape}"));
    assert_eq!((&report["steps"], &report["complete"]), (&steps.into(), &true.into()));

    let body = source.lines().zip(1..).skip(line_of(&source, &format!("def {shape}(")));
    let body = body.take_while(|(line, _)| !line.starts_with("def "));
    let marked = body.filter_map(|(line, number)| {
        let name = line.split_once("# waste: ")?.1;
        Some((number, Some(line_of(&source, &format!("# above: {name}")))))
    });
    let found = repeats(&report)
        .into_iter()
        .flat_map(|(_, lines, the_loop)| lines.into_iter().map(move |line| (line, the_loop)));
    assert_eq!(found.collect::<BTreeSet<_>>(), marked.collect());
    list(&report["findings"]).iter().map(|finding| finding["suggestion"].to_string()).collect()
}

#[test]
fn nested_loops_with_no_op_between_them_are_told_apart() {
    assert!(advice_for("pairs", 12).contains("its 3 distinct results"));
}

#[test]
fn steps_are_found_without_an_optimiser_with_two_and_beside_a_pool() {
    advice_for("by_hand", 10);
    advice_for("adversarial", 7);
    advice_for("pooled", 5);
}

#[test]
fn neither_a_warm_up_call_nor_loading_weights_makes_a_step_loop() {
    advice_for("warmed_up", 5);
    advice_for("restarted", 6);
}

#[test]
fn advice_says_when_a_line_cannot_be_moved_as_it_stands() {
    let advice = advice_for("partly", 6);
    assert!(
        advice.contains("only the `linear` inside this call")
            && advice.contains("a name of its own"),
        "{advice}"
    );
}

#[test]
fn a_derived_weight_gets_the_frameworks_own_remedy() {
    assert!(advice_for("normalised", 6).contains("parametrize.cached()"));
}

#[test]
fn a_backward_pass_that_the_kept_result_will_need_is_no_saving() {
    let (sandbox, _) = Sandbox::with_program("shapes.py");
    let ran = sandbox.run("dltop report --all -- python shapes.py detached_first").exits(0);
    ran.prints("repeats the other call").omits("forward and backward");
}

#[test]
fn a_validation_loop_does_not_water_a_budget_down() {
    let (sandbox, _) = Sandbox::with_program("shapes.py");
    let ran = sandbox.run("dltop check --max-redundant-ops 2 -- python shapes.py validated");
    ran.exits(1).prints("redundant ops per step: 3, limit 2");
}

#[test]
fn the_step_loop_can_be_named() {
    let (sandbox, source) = Sandbox::with_program("decoder.py");
    let named = |line| {
        sandbox.report(&format!("--capture all --step decoder.py:{line} -- python decoder.py"))
    };
    assert_eq!(named(line_of(&source, "for _ in range(LENGTH)"))["steps"], 12 * 8);
    assert!(named(1)["blind_spots"].to_string().contains("no op ran in a loop or a function at"));
}

/// Checks that the findings on `rules.py` are exactly its marked lines.
/// `instead` gives a word of one marked line, and the rule that names that line here.
#[track_caller]
fn finds_the_marked_lines(allocator_hook: &str, instead: Option<(&str, &str)>) {
    let (sandbox, source) = Sandbox::with_program("rules.py");
    let mut command = sandbox.command("dltop report --all --format json -- python rules.py");
    let report = Ran::of(command.env("DLTOP_ALLOCATOR_HOOK", allocator_hook)).exits(0).json();
    let marked = source.lines().zip(1..).filter_map(|(line, number)| {
        let marked = line.split_once("# waste: ")?.1;
        let rule = instead.filter(|(word, _)| line.contains(word)).map_or(marked, |it| it.1);
        Some((number, rule.to_owned()))
    });
    let found = findings(&report)
        .into_iter()
        .flat_map(|(rule, lines, _)| lines.into_iter().map(move |line| (line, rule.clone())));
    assert_eq!(found.collect::<BTreeSet<_>>(), marked.collect());
    assert_eq!(report["totals"]["allocations"].is_null(), instead.is_some());

    let advice: String =
        list(&report["findings"]).iter().map(|each| each["suggestion"].to_string()).collect();
    let above = format!("allocate it once, above line {}", line_of(&source, "def scratch") + 2);
    for remedy in [
        "`lerp_`",
        "`addcmul`",
        "`F.silu`",
        "need_weights=False",
        "torch.bfloat16",
        "`num_workers`",
        &above,
    ] {
        assert!(advice.contains(remedy), "{remedy} is not in {advice}");
    }
}

#[test]
fn each_rule_fires_where_it_should_and_nowhere_else() {
    finds_the_marked_lines("1", None);
}

#[test]
fn waste_in_models_is_found_by_what_their_tensors_hold() {
    let (sandbox, source) = Sandbox::with_program("model_waste.py");
    let marked: BTreeSet<_> = (source.lines().zip(1..))
        .filter_map(|(line, number)| Some((number, line.split_once("# waste: ")?.1.to_owned())))
        .collect();
    let mut found = BTreeSet::new();
    for (rule, lines, _) in findings(&sandbox.report("-- python model_waste.py")) {
        // The older rules have `rules.py`. Here they count only where they are marked.
        let is_older = ["dead-result", "repeated-op"].contains(&&*rule);
        let sites = lines.into_iter().map(|line| (line, rule.clone()));
        let is_checked = marked.iter().any(|(_, it)| *it == rule);
        found.extend(sites.filter(|site| is_checked && (!is_older || marked.contains(site))));
    }
    assert_eq!(found, marked);
}

#[test]
fn the_rules_that_need_no_content_serve_the_runtime_too() {
    let report = Sandbox::new().report(&format!("-- {}", crate::runtime::command("wasteful")));
    let found = findings(&report);
    for rule in ["unused-graph", "unbatched-loop"] {
        let line = line_of(crate::runtime::SOURCE, &format!("// waste: {rule}"));
        assert!(found.iter().any(|it| it.0 == rule && it.1 == [line]), "{rule} in {found:?}");
    }
}

#[test]
fn only_workspaces_inside_kernels_need_the_allocator_hook() {
    // The loop over matrices can still be batched, though its workspaces are unseen.
    finds_the_marked_lines("0", Some(("eigvalsh", "unbatched-loop")));
}

#[test]
fn no_result_is_called_dead_beside_an_extension_that_could_read_it() {
    let sandbox = Sandbox::new();
    sandbox.write("kernels.c", "extern void *THPVariableClass __attribute__((weak));\nvoid *f(void) { return &THPVariableClass; }");
    sandbox.run("cc -shared -fPIC -o kernels.so kernels.c").exits(0);
    let program = "import ctypes, sys, torch\nfor path in sys.argv[1:]: ctypes.CDLL(path)\n\
                   for _ in range(6):\n    x = torch.randn(8, 8)\n    y = x.exp()\n    x.sum().item()\n";
    sandbox.write("program.py", program);
    assert_eq!(
        findings(&sandbox.report("-- python program.py")),
        [("dead-result".to_owned(), vec![5], None)].into()
    );
    // TVM FFI is known by its folder alone.
    sandbox.write("tvm_ffi/core.c", "int f(void) { return 0; }");
    sandbox.run("cc -shared -fPIC -o tvm_ffi/core.so tvm_ffi/core.c").exits(0);
    for library in ["./kernels.so", "./tvm_ffi/core.so"] {
        let report = sandbox.report(&format!("-- python program.py {library}"));
        assert!(findings(&report).is_empty(), "{library}");
        assert!(report["blind_spots"].to_string().contains("read tensors unseen"));
    }
}

#[test]
fn ranks_behind_a_shell_script_are_one_trace_with_one_finding_and_the_same_weights() {
    let (sandbox, source) = Sandbox::with_program("distributed.py");
    let launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1";
    sandbox.write("job.sh", format!("GLOO_SOCKET_IFNAME=lo \"$1\" {launcher} distributed.py"));
    let watched = sandbox.run("dltop record -o t.dltrace -- sh job.sh python").exits(0);
    // Some versions of gloo print a line for each rank first, in any order.
    let weights = |ran: Ran| ran.exits(0).prints("[[").out.lines().last().map(str::to_owned);
    assert_eq!(weights(watched), weights(sandbox.run("sh job.sh python")));
    let report = sandbox.report("t.dltrace");
    let ranks: Vec<_> = list(&report["processes"])
        .iter()
        .map(|each| (each["rank"].as_u64(), each["steps"].as_u64()))
        .collect();
    assert_eq!(ranks, [(Some(0), Some(6)), (Some(1), Some(6))]);
    let expected = (
        "step-invariant".to_owned(),
        vec![line_of(&source, "# the table")],
        Some(line_of(&source, "range(6)")),
    );
    assert_eq!(findings(&report), [expected].into());
    assert_eq!(list(&report["findings"][0]["pids"]).len(), 2);
}

#[test]
fn sampling_counts_the_steps_that_it_does_not_capture() {
    let (sandbox, _) = Sandbox::with_program("many_steps.py");
    for kind in ["training", "counted", "endless"] {
        sandbox
            .run(&format!(
                "dltop record --capture sampled -o t.dltrace -- python many_steps.py {kind}"
            ))
            .exits(0);
        let report = sandbox.report("t.dltrace");
        let [steps, captured] =
            ["steps", "captured_steps"].map(|name| report["processes"][0][name].as_u64().unwrap());
        // A counter is last read a little before the end, and ops are counted by a random sample.
        let expected = match kind {
            "counted" => 5900..=6000,
            "endless" => 5000..=7000,
            _ => 6000..=6000,
        };
        assert!(
            expected.contains(&steps) && (10..5000).contains(&captured),
            "{kind}: {captured} of {steps}"
        );
        assert_eq!(report["blind_spots"].to_string().contains("estimated"), kind == "endless");
        let warm_up = sandbox.report("--warm-up-steps 9000 t.dltrace")["blind_spots"].to_string();
        assert!(warm_up.contains("the warm-up's") && !report.to_string().contains("the warm-up's"));
        assert_eq!(
            (report["complete"].as_bool(), findings(&report).len()),
            (Some(true), 1),
            "{kind}"
        );
    }
    sandbox.run("dltop check t.dltrace").exits(3).prints("--capture all");
}
