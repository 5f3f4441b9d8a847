//! Training that is silently wrong, and the Layers screen.

use std::collections::BTreeMap;
use std::process::Command;

use crate::exporting::READERS;
use crate::support::{Ran, Sandbox, in_repository, list};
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

const SELF_REPORTING: &str = "import json, torch
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
optimizer, weight = torch.optim.SGD(model.parameters(), lr=0.25), model[0].weight
for step in range(6):
    before, result = weight.detach().clone(), model(torch.randn(8, 16))
    loss = result.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
figures = {'model.0.weight weight_norm': weight.norm(), 'model.0.weight gradient_norm': weight.grad.norm(),
           'model.0.weight update_norm': (weight - before).norm(), 'model.2 activation_rms': loss.sqrt()}
print(json.dumps({name: value.item() for name, value in figures.items()}))
";

#[test]
fn the_exported_figures_of_layers_are_those_that_torch_computes() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", SELF_REPORTING);
    let expected = sandbox.run("dltop record -o run -- python train.py").exits(0).json();
    sandbox.run("dltop export --format parquet -o tables run").exits(0);
    let mut reader = Command::new(&*READERS);
    reader.arg(in_repository("tests/programs/read_exports.py")).arg("layers");
    let read = Ran::of(reader.arg(sandbox.path("tables")).arg("5")).exits(0).json();
    assert_eq!(expected.as_object().unwrap().len(), 4);
    for (name, value) in expected.as_object().unwrap() {
        let ratio = read[name].as_f64().zip(value.as_f64()).map(|(ours, theirs)| ours / theirs);
        assert!(ratio.is_some_and(|it| (it - 1.0).abs() < 1e-4), "{name}: {value}, in {read}");
    }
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
