//! What is seen of `torch.compile`, and that it compiles the same when watched.

use std::collections::BTreeSet;
use std::fs::File;

use serde_json::{Value, json};

use crate::support::{Running, Sandbox, line_of, list};
use crate::terminal::Terminal;

/// Each finding's rule and line.
fn findings(report: &Value) -> BTreeSet<(&str, usize)> {
    let line = |finding: &Value| finding["sites"][0]["line"].as_u64().unwrap() as usize;
    list(&report["findings"]).iter().map(|it| (it["rule"].as_str().unwrap(), line(it))).collect()
}

/// The rule that each line ends with, if any.
fn marks(source: &str) -> BTreeSet<(&str, usize)> {
    let comments =
        source.lines().zip(1..).filter_map(|(text, line)| Some((text.split_once("  # ")?.1, line)));
    comments.filter(|(comment, _)| ["recompile", "graph-break"].contains(comment)).collect()
}

fn named<'a>(items: &'a Value, name: &str) -> &'a Value {
    list(items).iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

#[test]
fn compilations_are_explained_and_left_as_they_are() {
    let (sandbox, source) = Sandbox::with_program("compiled.py");
    // The second run shares the first one's cache, to which another key would add an entry.
    let alone = sandbox.run("python compiled.py").exits(0).omits("keys 0");
    let watched = sandbox.run("dltop record -o t.dltrace -- python compiled.py").exits(0);
    assert_eq!(watched.out, alone.out);

    let report = sandbox.report("t.dltrace");
    assert_eq!(findings(&report), marks(&source));
    let training = &report["activities"][0];
    assert_eq!((&training["kind"], &training["steps"]), (&"training".into(), &6.into()));
    let calls = |op| &named(&report["ops"], op)["calls"];
    // The compiler ran the first many times, and the second only it has run.
    assert_eq!(
        json!([calls("aten::tanh"), calls("aten::cos"), calls("aten::erfc")]),
        json!([6, null, 1])
    );

    let region = named(&report["compiled_regions"], "forward");
    assert_eq!(
        json!([region["calls"], region["backward_calls"], region["versions"]]),
        json!([6, 6, 3])
    );
    assert_eq!(region["lines"][0]["line"], line_of(&source, "hidden = nn.functional"));
    let compilations = list(&report["compilations"]);
    assert_eq!(compilations[0]["function"]["function"], "first_of_all");
    assert!(compilations.iter().any(|it| it["backward"] == true && it["version"] == 2));
    assert!(!report["compilations"].to_string().contains("private"));

    let text =
        sandbox.run("dltop report t.dltrace").exits(0).prints("blind spot: Regions compiled");
    let text = text.prints("as the shape of `x` changes").prints("now runs uncompiled");
    text.prints("printing or logging breaks").prints("`breaks_in_a_loop`");
    sandbox.run("dltop check --deny recompile t.dltrace").exits(1);
    sandbox.run("dltop export --format chrome -o t.json t.dltrace").exits(0);
    assert!(sandbox.read("t.json").contains("compiling the backward of forward"));

    let mut terminal = Terminal::open(&sandbox, "dltop t.dltrace");
    terminal.shows(&["REPLAY"]);
    terminal.after("3", &["region"]);
    terminal.after("vvvv", &["forward after line", "compiling", "3 versions"]);
}

#[test]
fn an_attach_learns_what_was_compiled_before_it() {
    let (sandbox, source) = Sandbox::with_program("compiled_job.py");
    let log = File::create(sandbox.path("training.log")).unwrap();
    let job = Running(sandbox.command("python compiled_job.py").stdout(log).spawn().unwrap());
    sandbox.logs("compiled");
    // The first reads Dynamo's own notes, and the second the probe's.
    for _ in 0..2 {
        sandbox.run(&format!("dltop attach {} --steps 4 -o t.dltrace", job.0.id())).exits(0);
        let report = sandbox.report("t.dltrace");
        assert_eq!(findings(&report), marks(&source));
        assert_eq!(list(&report["compilations"]).len(), 2);
    }
}
