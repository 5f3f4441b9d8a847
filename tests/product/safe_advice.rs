//! Advice is safe for every caller of its line, and figures mean what they say.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Sandbox, line_of, list};

fn at_line(report: &Value, line: usize) -> Option<&Value> {
    list(&report["findings"]).iter().find(|finding| finding["sites"][0]["line"] == line)
}

#[test]
fn a_finding_is_at_the_caller_that_wastes_and_unseen_uses_give_none() {
    let (sandbox, source) = Sandbox::with_program("callers.py");
    let report = sandbox.report("-- python callers.py");
    let with_steps = list(&report["processes"]).iter().filter(|it| it["steps"].as_u64() >= Some(8));
    assert_eq!((with_steps.count(), &report["complete"]), (4, &true.into()));
    let marked = (source.lines().zip(1..))
        .filter_map(|(line, number)| Some((number, line.split_once("# waste: ")?.1)));
    let found = list(&report["findings"]).iter().flat_map(|finding| {
        let rule = finding["rule"].as_str().unwrap();
        list(&finding["sites"]).iter().map(move |site| (site["line"].as_u64().unwrap(), rule))
    });
    assert_eq!(found.collect::<BTreeSet<_>>(), marked.collect());
    let dropped = at_line(&report, line_of(&source, "best, _ =")).unwrap();
    assert!(dropped["suggestion"].as_str().unwrap().contains("other callers need that line"));
}

#[test]
fn a_file_that_was_edited_after_python_read_it_is_not_believed() {
    let (sandbox, _) = Sandbox::with_program("edited.py");
    let ran = sandbox.run("dltop report --all -- python edited.py").exits(0);
    ran.prints("its file changed").prints("6 steps").prints("table.exp()").omits("importlib");
}

#[test]
fn ops_are_counted_as_torch_s_own_profiler_counts_them() {
    let sandbox = Sandbox::new();
    let program = "import json, torch
with torch.profiler.profile() as profile:
    for _ in range(5):
        torch.arange(64.0).view(8, 8).sum().item(), torch.ones(4).max(0), torch.eye(3)
profile.export_chrome_trace('t.json')
print(json.dumps({op.key: op.count for op in profile.key_averages() if 'aten::' in op.key}))";
    sandbox.write("nested.py", program);
    let expected = sandbox.run("dltop record -o t.dltrace -- python nested.py").exits(0).json();
    assert_eq!(expected["aten::sum"], 5);
    for trace in ["t.dltrace", "t.json"] {
        let report = sandbox.report(trace);
        let ops =
            list(&report["ops"]).iter().filter(|op| op["name"].to_string().contains("aten::"));
        let calls = ops.map(|op| (op["name"].as_str().unwrap(), op["calls"].clone()));
        assert_eq!(Value::from_iter(calls), expected, "{trace}");
    }
}

#[test]
fn the_figures_of_a_worker_without_steps_are_not_called_a_step_s() {
    let sandbox = Sandbox::new();
    let program = "import torch
model, table = torch.nn.Linear(8, 8), torch.randn(8, 8)
def collate(rows):
    return table.exp() * torch.randn(8)
options = dict(num_workers=1, collate_fn=collate, multiprocessing_context='fork')
for batch in torch.utils.data.DataLoader(range(20), **options):
    model(batch).sum().item()";
    sandbox.write("collate.py", program);
    let ran = sandbox.run("dltop report --all -- python collate.py").exits(0);
    let ran = ran.prints("20 times per worker").prints("of a step; per worker: ");
    let (_, findings) = ran.out.split_once("repeated-op: ").unwrap();
    assert!(!findings.contains("per step"), "{findings}");
}
