//! Training that is silently wrong, and the Layers screen.

use std::collections::BTreeMap;

use crate::support::{Sandbox, list};
use crate::terminal::Terminal;

#[test]
fn each_fault_is_named_at_its_line_under_sampling_too_and_healthy_training_has_none() {
    let (sandbox, source) = Sandbox::with_program("learning.py");
    let marks = (1..).zip(source.lines()).filter_map(|(line, text)| {
        let (rule, words) = text.split_once("  # ")?.1.split_once(": ")?;
        Some(((line, rule), words))
    });
    let expected: BTreeMap<_, _> = marks.collect();
    for capture in ["all", "sampled"] {
        sandbox
            .run(&format!("dltop record --capture {capture} -o {capture} -- python learning.py"))
            .exits(0);
        let report = sandbox.report(capture);
        let is_a_fault = |it: &&serde_json::Value| {
            dltop_analysis::Rule::all().any(|rule| rule.is_fault() && it["rule"] == rule.name())
        };
        let faults = list(&report["findings"]).iter().filter(is_a_fault);
        let found: BTreeMap<_, _> = faults
            .map(|it| {
                (
                    (it["sites"][0]["line"].as_u64().unwrap(), it["rule"].as_str().unwrap()),
                    it["title"].as_str().unwrap(),
                )
            })
            .collect();
        assert!(found.keys().eq(expected.keys()), "{capture}: {found:#?}");
        for (key, words) in &expected {
            assert!(found[key].contains(words), "{capture}: {} lacks {words}", found[key]);
        }
    }
    sandbox.run("dltop check --deny stale-gradient all").exits(1);
}

const RUNAWAY: &str = "import sys, torch
torch.manual_seed(0)
layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(5))
optimizer = torch.optim.SGD([{'params': it.parameters()} for it in layers], lr=0.01)
for step in range(24):
    optimizer.param_groups[3]['lr'] = 0.01 * 1.25**step
    hidden = x = torch.randn(64, 64)
    for layer in layers:
        hidden = hidden + layer(hidden).tanh()
        if sys.argv[1:] and layer is layers[0]:
            hidden = hidden.detach()
    optimizer.zero_grad()
    (hidden - x.roll(1, 1)).square().mean().backward()
    optimizer.step()
";

#[test]
fn the_screen_points_at_a_layer_that_runs_away_and_diff_at_one_that_has_stopped() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", RUNAWAY);
    sandbox.run("dltop record -o old -- python train.py").exits(0);
    let mut terminal = Terminal::of_size(&sandbox, "dltop old", 34, 130);
    terminal.shows(&["REPLAY"]);
    terminal.after("9", &["Loss", "Learning rate, SGD", "step 23", "look at layers.3: update up"]);
    terminal.after(">", &["▾unusual", "│ layers.3 "]);
    terminal.after("\r", &["layers.3  update up", "train.py:9", "Update over weight"]);
    terminal.after("\r", &["step 23 ›", "call 4 of 5"]);

    sandbox.run("dltop record -o new -- python train.py detached").exits(0);
    let mut terminal = Terminal::of_size(&sandbox, "dltop new", 34, 130);
    terminal.after("2", &["REPLAY", "no gradient reaches `layers.0`"]);
    terminal.after("d", &["step 0 › untrained-parameter", "Linear: linear"]);
    sandbox.run("dltop diff old old").exits(0).prints("results: identical").omits("warning");
    let warning =
        "warning: the runs compute different results: `layers.0.weight` is no longer trained";
    sandbox.run("dltop diff old new").exits(0).prints(warning);
}

#[test]
fn the_runtime_has_its_layers_live_and_a_hoist_keeps_its_results() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::of_size(&sandbox, "dltop demo attention", 34, 130);
    terminal.after("9", &["LIVE", "Learning rate, adamw", "▾ Sorter", "encoder", "activation"]);
    terminal.press("q");
    terminal.exits(0);
    for (name, form) in [("old", ""), ("new", " --fixed")] {
        sandbox
            .run(&format!("dltop record -o {name} -- dltop demo attention --train --steps 6{form}"))
            .exits(0);
    }
    sandbox.run("dltop diff old new").exits(0).prints("results: equal within 1%");
}
