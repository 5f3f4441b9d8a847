//! Cells, in IPython and in real kernels.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Ran, Running, Sandbox, eventually, list};
use crate::terminal::Terminal;

const SET_UP: &str = "import torch
model, x, table = torch.nn.Linear(8, 8), torch.ones(4, 8), torch.rand(256, 256)
optimizer = torch.optim.SGD(model.parameters(), 0.01)";

/// A loop whose second line is wasteful, and says how many steps there are.
fn training(steps: u32) -> String {
    format!(
        "for step in range({steps}):
    loss = model(x).sum() + (table @ table).sum() / {steps}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()"
    )
}

fn function(steps: u32) -> String {
    format!("def train_{steps}():\n    {}", training(steps).replace('\n', "\n    "))
}

fn write_notebook(sandbox: &Sandbox, name: &str, cells: &[&str]) {
    let cell = |source| {
        json!({
            "cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": null
        })
    };
    let cells: Vec<_> = cells.iter().map(cell).collect();
    let notebook = json!({ "nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells });
    sandbox.write(name, notebook.to_string());
}

/// A command that keeps its history, settings and sockets in the sandbox.
fn command(sandbox: &Sandbox, line: &str) -> Command {
    let mut command = sandbox.command(line);
    for name in ["IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"] {
        command.env(name, sandbox.path("jupyter"));
    }
    command
}

/// Records cells in IPython, as `t.dltrace`. In `options`, `~` stands for a space.
fn record(options: &str, cells: &[&str]) -> Sandbox {
    let (sandbox, _) = Sandbox::with_program("cells.py");
    write_notebook(&sandbox, "n.ipynb", cells);
    let mut dltop = command(&sandbox, "dltop record -o t.dltrace");
    dltop.args(options.split_whitespace().map(|word| word.replace('~', " ")));
    Ran::of(dltop.args(["--", &crate::support::PYTHON, "cells.py", "n.ipynb"])).exits(0);
    sandbox
}

/// Each activity, as `FILE:LINE STEPS`.
fn loops(report: &Value) -> Vec<String> {
    let describe = |activity: &Value| {
        let (site, steps) = (&activity["site"], &activity["steps"]);
        format!("{}:{} {steps}", site["file"].as_str().unwrap_or("?"), site["line"])
    };
    list(&report["activities"]).iter().map(describe).collect()
}

/// Checks that the report quotes the wasteful line of the loop with this many steps, at this place.
#[track_caller]
fn quotes(report: &str, position: &str, steps: u32) {
    let (_, finding) = report.split_once(&format!("--> {position}")).expect(report);
    let line = finding.lines().find(|line| line.contains("table @ table")).expect(report);
    assert!(line.ends_with(&format!("/ {steps}")), "{position} has {line}");
}

#[test]
fn every_kind_of_cell_has_its_own_name_lines_and_text() {
    let cells = [
        function(5),
        format!("%%time\n{SET_UP}\n{}", training(6)),
        "train_5()".to_owned(),
        format!("\n\n%env A=1\n{}", training(7)),
        format!("%%time\n{}", training(8)),
        format!("%%time\n{}", training(9)),
        format!("%%time\n{}", function(10)),
        format!("%%capture\n{}", training(11)),
        format!("%%capture\n%%time\n\n{}\nloss.item()", training(12)),
        format!("import asyncio\n{}\n    await asyncio.sleep(0)", training(13)),
        "%time train_10()".to_owned(),
        training(14),
        training(14),
        format!("get_ipython().run_cell({:?});", training(15)),
    ];
    let expected = [
        ("Cell In[2]", 5, 6),
        ("Cell In[1]", 2, 5),
        ("Cell In[4]", 4, 7),
        ("Cell In[5]", 2, 8),
        ("Cell In[6]", 2, 9),
        ("Cell In[8]", 2, 11),
        ("Cell In[9]", 4, 12),
        ("Cell In[10]", 2, 13),
        ("Cell In[7]", 3, 10),
        ("Cell In[12]", 1, 14),
        ("Cell In[13]", 1, 14),
        ("Cell In[14] #2", 1, 15),
    ];
    let sandbox = record("", &cells.each_ref().map(String::as_str));
    let report = sandbox.report("t.dltrace");
    assert_eq!(
        loops(&report),
        expected.map(|(cell, line, steps)| format!("{cell}:{line} {steps}"))
    );
    assert_eq!(report["blind_spots"], json!([]));
    let text = sandbox.run("dltop report --all t.dltrace").exits(0).out;
    for (cell, line, steps) in expected {
        quotes(&text, &format!("{cell}:{}", line + 1), steps);
    }
}

#[test]
fn code_whose_text_is_not_known_is_given_no_other() {
    let cells = [
        &format!("%%time\n{}", function(5)),
        SET_UP,
        &format!("%%time\n{}\ntrain_5()", "# another cell\n".repeat(5)),
        // `exec` and `eval` see their caller as before.
        "def f(a):\n    exec('assert a == 1')\n    return eval('a + 1')\nassert f(1) == 2",
        "try: exec()\nexcept TypeError: pass",
    ];
    let sandbox = record("", &cells);
    let report = sandbox.run("dltop report --all t.dltrace").exits(0);
    report.prints("<timed exec>:3").prints("Some code has no source file").omits("another cell");
}

#[test]
fn cells_are_suppressed_baselined_masked_and_shown_as_files_are() {
    let secrets =
        "%%time\n%env HF_TOKEN=swordfish\n%env DB_PASSWORD swordfish\nAPI_KEY = 'swordfish'";
    let accepted = training(6).replace("/ 6", "/ 6  # dltop: ignore[step-invariant]");
    let sandbox = record("", &[SET_UP, &format!("{secrets}\n{accepted}"), &training(7)]);
    let stored = crate::secrets::stored(&sandbox, "t.dltrace");
    assert!(stored.contains("API_KEY = '*********'") && !stored.contains("swordfish"));
    sandbox
        .run("dltop check t.dltrace")
        .exits(1)
        .prints("--> Cell In[3]:2")
        .omits("--> Cell In[2]");
    let sarif = sandbox.run("dltop report --format sarif t.dltrace").exits(0);
    sarif.prints("Cell%20In%5B3%5D");
    sandbox.run("dltop check --write-baseline base.toml t.dltrace").exits(0);

    let mut terminal = Terminal::open(&sandbox, "env EDITOR=false dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    terminal.after("2\r", &["leads to", "Cell In[", "(table @ table).sum()"]);
    terminal.after("e", &["is a notebook's cell"]);

    // A baseline outlasts a cell that is put in above.
    let moved = record("", &[SET_UP, "pass", "pass", &training(7)]);
    moved.write("base.toml", sandbox.read("base.toml"));
    moved.run("dltop check --baseline base.toml t.dltrace").exits(0);
}

#[test]
fn a_cell_can_name_the_step_and_be_left_out_of_the_trace() {
    let epochs = format!("%%time\nfor epoch in range(3):\n {}", training(4).replace('\n', "\n "));
    let sandbox = record("--no-source --step Cell~In[2]:2", &[SET_UP, &epochs, &training(5)]);
    assert_eq!(loops(&sandbox.report("t.dltrace")), ["Cell In[2]:2 3"]);
    assert!(!crate::secrets::stored(&sandbox, "t.dltrace").contains("table @ table"));
}

#[test]
fn notebooks_that_jupyter_executes_are_whole_and_kept_apart() {
    let sandbox = Sandbox::new();
    write_notebook(&sandbox, "a.ipynb", &[SET_UP, &training(6)]);
    // The probe looks for cells that have ended every 100 ms, and this one only waits.
    let waiting = training(7).replace("loss.back", "await asyncio.sleep(0.15); loss.back");
    write_notebook(&sandbox, "b.ipynb", &[&format!("import asyncio\n{SET_UP}"), &waiting]);
    let line = "dltop record -o t.dltrace -- python -m jupyter execute a.ipynb b.ipynb";
    Ran::of(&mut command(&sandbox, line)).exits(0);
    let report = sandbox.report("t.dltrace");
    assert_eq!(report["complete"], true, "{}", report["flaws"]);
    let steps: Vec<_> = list(&report["processes"]).iter().map(|each| &each["steps"]).collect();
    assert_eq!(steps, [6, 7]);
    let files = list(&report["findings"]).iter().map(|finding| &finding["sites"][0]["file"]);
    let mut files: Vec<_> = files.filter_map(Value::as_str).collect();
    files.sort_unstable();
    assert_eq!(files, ["Cell In[2]", "kernel 2/Cell In[2]"]);
    sandbox.run("dltop check t.dltrace").exits(1).prints("/ 6").prints("/ 7");
}

#[test]
fn a_kernel_is_joined_while_idle_and_while_busy_and_can_be_interrupted() {
    let (sandbox, _) = Sandbox::with_program("kernel.py");
    let log = File::create(sandbox.path("training.log")).unwrap();
    let mut client = command(&sandbox, "python -u kernel.py");
    let mut client = Running(client.stdin(Stdio::piped()).stdout(log).spawn().unwrap());
    let mut input = client.0.stdin.take().unwrap();
    let mut run = |cell: &str| writeln!(input, "{}", json!(cell)).unwrap();
    run(&format!("import os; print(os.getpid())\n{SET_UP}"));
    run(&function(6));
    sandbox.logs("In[2]: ok");
    let pid: i32 = sandbox.read("training.log").lines().next().unwrap().parse().unwrap();

    // The last step ends with its cell, though no op follows.
    let line = format!("dltop attach {pid} --steps 6 -o idle.dltrace");
    let mut dltop = Running(sandbox.command(&line).spawn().unwrap());
    sandbox.is_recorded_to("idle.dltrace");
    run("train_6()");
    eventually(|| dltop.0.try_wait().unwrap().ok_or("it waits for a step".into()));
    assert_eq!(loops(&sandbox.report("idle.dltrace")), ["Cell In[2]:2 6"]);

    run(&format!("%%time\nprint('training', flush=True)\n{}", training(1_000_000_000)));
    sandbox.logs("training");
    let report = sandbox.run(&format!("dltop attach {pid} --steps 6")).exits(0).out;
    quotes(&report, "Cell In[4]:4", 1_000_000_000);

    let _watching = Running(sandbox.command(&line.replace(" 6 ", " 999999 ")).spawn().unwrap());
    eventually(|| (sandbox.spools() > 0).then_some(()).ok_or("it is not attached".into()));
    kill_process(Pid::from_raw(pid).unwrap(), Signal::INT).unwrap();
    sandbox.logs("In[4]: KeyboardInterrupt");
    run("train_6()");
    sandbox.logs("In[5]: ok");
    drop(input);
    assert!(client.0.wait().unwrap().success());
}
